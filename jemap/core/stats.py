"""From tokens to counts and sums, which are all that the posterior needs of them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.core.namespace import Array, namespace
from jemap.core.prior import Whitened
from jemap.groups import Groups

_WORTH_A_MATRIX = 1 << 12  # numbers, which take as long to add one by one as a sparse matrix takes to make


class Stats(NamedTuple):
    """The number and the sum of a speaker's tokens in each class. Those of two lots of tokens add."""

    counts: Float[Array, "*P C"]
    sums: Float[Array, "*P C D"]

    def plus(self, other: "Stats") -> "Stats":
        return Stats(self.counts + other.counts, self.sums + other.sums)

    def take(self, speakers: np.ndarray) -> "Stats":
        return Stats(self.counts[speakers], self.sums[speakers])

    def times(self, weight: Float[Array, ""]) -> "Stats":
        return Stats(weight * self.counts, weight * self.sums)


def accumulate(x: Float[Array, "T D"], shares: Float[Array, "T C"]) -> Stats:
    """`shares` says how much of each token goes to each class."""
    return Stats(shares.sum(0), shares.T @ x)


def add_by(
    totals: Float[Array, "G D"],
    groups: Int[Array, " N"],
    values: Float[Array, "N D"],
    weights: Float[Array, " N"] | None = None,
    starts: Int[np.ndarray, " N+1"] | None = None,
) -> Float[Array, "G D"]:
    """`totals`, with each weighted row of `values` added to its group's.

    NumPy adds in place, at a cost that does not grow with the number of groups. There a row may also be in several
    groups: given `starts`, row i has groups[starts[i] : starts[i + 1]].
    """
    if namespace(totals) is not np:
        return totals.at[groups].add(values if weights is None else weights[:, None] * values)
    weights = np.ones(len(groups)) if weights is None else weights
    if len(groups) * values.shape[1] < _WORTH_A_MATRIX:
        each = values if starts is None else values.repeat(starts[1:] - starts[:-1], axis=0)
        np.add.at(totals, groups, weights[:, None] * each)
        return totals
    from scipy.sparse import csc_array

    starts = np.arange(len(values) + 1) if starts is None else starts
    if len(totals) <= 2 * len(groups):
        totals += csc_array((weights, groups, starts), (len(totals), len(values))) @ values
        return totals
    touched, _, sizes, order = Groups.of(groups)
    places = np.empty(len(groups), np.intp)
    places[order] = np.repeat(np.arange(len(touched)), sizes)
    sums = csc_array((weights, places, starts), (len(touched), len(values))) @ values
    sums += totals.take(touched, axis=0)
    row = f"V{totals[0].nbytes}"  # NumPy scatters whole rows several times as fast as their numbers
    totals.view(row)[:, 0][touched] = sums.astype(totals.dtype, copy=False).view(row)[:, 0]
    return totals


def centred(mean: Float[Array, "C D"], stats: Stats) -> Float[Array, "C D"]:
    """N (A − μ0), where A holds the class averages. The sum of an unheard class is ignored."""
    counts = stats.counts[:, None]
    return stats.sums * (counts > 0) - counts * mean


def deviations(form: Whitened, stats: Stats) -> Float[Array, "C D"]:
    """N (A − μ0), whitened."""
    return each_times(form.whiten, centred(form.mean, stats))


def each_times(matrices: Float[Array, "C M N"], vectors: Float[Array, "C N"]) -> Float[Array, "C M"]:
    return namespace(matrices, vectors).einsum("cmn,cn->cm", matrices, vectors)


def offsets_of_design(
    offsets: Float[np.ndarray, "Q C D"], design: Float[np.ndarray, "N Q"], labels: Int[np.ndarray, " N"]
) -> Float[np.ndarray, "N D"]:
    """What their covariates add to tokens of these classes."""
    found = np.empty((len(design), offsets.shape[-1]))
    for label in np.unique(labels):
        found[labels == label] = design[labels == label] @ offsets[:, label]
    return found


def word_weights(
    share: float,
    words: Float[np.ndarray, " N"],
    groups: Int[np.ndarray, " N"],
    weights: Float[np.ndarray, " N"],
) -> Float[np.ndarray, " N"]:
    """A speaker's n tokens of one word, which are a group, count for n / (1 + (n − 1) ρ). Word 0 is none."""
    others = np.maximum(np.bincount(groups, weights)[groups] - 1, 0)
    return weights / (1 + others * share * (words != 0))
