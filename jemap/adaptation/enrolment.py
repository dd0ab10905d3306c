"""Reducing batches of tokens to cells, and to the few that stay loose."""

from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jemap.adaptation.settling import by_group, settle
from jemap.errors import JemapError
from jemap.groups import Rows, offsets_of
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.inputs import as_ids, check, describe, require_weights
from jemap.tables.loose import TOKEN, TRUSTED, UNNAMED, Loose, group_keys
from jemap.tables.names import Ids
from jemap.tables.spill import Regrouper, Shelf
from jemap.tables.tokens import Soft, Tokens
from jemap.threads import behind, serial_blas

_PIECE_NUMBERS = 1 << 22  # in the tokens that are put on the model's scale at once
_HEAVIEST = 1e9


class Shares(NamedTuple):
    """Checked tokens on the model's scale, and how much of each goes to which class.

    Class -1 is no label, and -2 - k a suspect token of class k.
    """

    speakers: Ids
    x: Float[np.ndarray, "N D+Q"]
    labels: Int[np.ndarray, " shares"]
    weights: Float[np.ndarray, " shares"]
    sessions: Float[np.ndarray, " shares"]
    words: Float[np.ndarray, " shares"]
    starts: Int[np.ndarray, " N+1"] | None = None  # of each token's shares, if it need not have exactly one

    def of_each(self, values: np.ndarray) -> np.ndarray:
        """A value for each token, as one for each share."""
        return values if self.starts is None else np.repeat(values, np.diff(self.starts))

    def summed(self, cells: Cells) -> Bool[np.ndarray, " shares"]:
        """Which go straight to a cell: the trusted ones that are whole, and have no session, word or covariates."""
        plain = (self.labels >= 0) & (self.sessions == UNNAMED) & (self.words == UNNAMED) & (not cells.design)
        return plain & self.of_each(~np.isnan(self.x).any(1)) if np.isnan(self.x.sum()) else plain

    def as_loose(self, rows: Rows, which: Bool[np.ndarray, " shares"]) -> Loose:
        """`rows` has each token's owner."""
        found = np.flatnonzero(which & (self.weights > 0))
        tokens = found if self.starts is None else np.searchsorted(self.starts, found, "right") - 1
        codes = self.labels[found]
        labels, kinds = np.where(codes < -1, -2 - codes, codes), np.where(codes < 0, TOKEN, TRUSTED)
        rest = (column[found] for column in (self.sessions, self.words, self.weights))
        return Loose._make([rows[tokens], labels, kinds, *rest, self.x[tokens]])


def shares_of(model: Population, batches: Iterable[Tokens]) -> Iterator[Shares]:
    for tokens in batches:
        check(tokens)
        weights, starts = np.ones(len(tokens.x)) if tokens.weights is None else tokens.weights, None
        if isinstance(tokens.labels, Soft):
            labels, weights, starts = _soft_shares(model, tokens.labels, weights)
        else:
            labels = model.class_indices(tokens.labels, len(tokens.x))
        require_summable(weights)
        design = model.design(tokens)
        for first in range(0, len(tokens.x), step := 1 + _PIECE_NUMBERS // model.width):
            rows = slice(first, first + step)
            edges = None if starts is None else starts[first : first + step + 1]
            theirs = rows if edges is None else slice(edges[0], edges[-1])
            x = model.rescale(tokens.x[rows], describe(tokens, first), to_sum=True)
            edges = None if edges is None else edges - edges[0]
            x = np.column_stack([x, design[rows]]) if design.size else x
            sessions, words = (group_keys(None if ids is None else ids[rows], len(x)) for ids in tokens[4:6])
            with serial_blas() if model.token_model else nullcontext():
                codes = _screened(model, x, labels[theirs], edges)
            shares = Shares(tokens.speakers[rows], x, codes, weights[theirs], sessions, words, edges)
            if not design.size and np.isnan(x.sum()):  # a token with no feature then gives only its speaker
                shares = shares._replace(weights=shares.weights * shares.of_each(~np.isnan(x).all(1)))
            yield shares._replace(sessions=shares.of_each(sessions), words=shares.of_each(words))


def _screened(
    model: Population, x: np.ndarray, labels: Int[np.ndarray, " shares"], starts: np.ndarray | None
) -> np.ndarray:
    """A token that is shared among several classes already says how sure it is."""
    if model.token_model is None or labels.max(initial=-1) < 0:
        return labels
    if starts is None:
        return np.where((model.suspicion(x, labels) > 1) & (labels >= 0), -2 - labels, labels)
    whole, labels = np.diff(starts) == 1, labels.copy()
    labels[starts[:-1][whole]] = _screened(model, x[whole], labels[starts[:-1][whole]], None)
    return labels


def require_summable(weights: Float[np.ndarray, "*N"]) -> None:
    if (heaviest := weights.max(initial=0)) > _HEAVIEST:
        raise JemapError(
            f"a weight of {heaviest:g} is over the limit of {_HEAVIEST:g}: it would leave no digits of the other tokens"
        )


def reduce(model: Population, stream: Iterable[Shares], earlier: Cells) -> Cells:
    """The profiles of these tokens alone. Those past a speaker's limit are settled in the light of `earlier` too."""
    cells = model.new_cells()
    with closing(Shelf()) as shelf:
        loose = Regrouper(shelf)
        with behind() as later:  # one piece is summed while the next is read and its ids are looked up
            for shares in stream:
                rows = cells.admit(shares.speakers)
                if not (summed := shares.summed(cells)).all():
                    loose.add(*by_group(shares.as_loose(rows, ~summed)))
                later(partial(add_summed, cells, rows, shares, summed), shares.x.size)
        for group in map(Loose._make, loose.groups()):
            rows, owners = np.unique_inverse(group.owners)
            cells.add_loose(rows, group._replace(owners=owners))
            settle(model, cells, rows, earlier)
    return cells


def add_summed(cells: Cells, rows: Rows, shares: Shares, summed: Bool[np.ndarray, " shares"]) -> None:
    (_, x, labels, weights, *_, starts), rows = shares, shares.of_each(rows)
    if not summed.all():
        rows, labels, weights, before = rows[summed], labels[summed], weights[summed], offsets_of(summed)
        starts = before if starts is None else before[starts]
    if len(labels):
        cells.add(cells.slots(rows, labels), x, weights, starts)


def _soft_shares(model: Population, labels: Soft, weights: Float[np.ndarray, " N"]) -> tuple[np.ndarray, ...]:
    from scipy.sparse import csr_array

    classes = model.class_indices(as_ids(labels.classes, "classes"))
    if (classes < 0).any():
        raise JemapError("a column of class probabilities has no name")
    if labels.probabilities.shape[1:] != classes.shape:
        raise JemapError(
            f"labels must be one column, or probabilities of shape ({len(weights)}, {len(classes)}), "
            f"not {labels.probabilities.shape}"
        )
    sparse = csr_array(labels.probabilities)
    require_weights(sparse.data, "probabilities")
    return classes[sparse.indices], sparse.data * np.repeat(weights, np.diff(sparse.indptr)), sparse.indptr
