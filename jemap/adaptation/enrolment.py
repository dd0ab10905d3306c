"""Reducing batches of tokens to cells, and to the few that stay loose."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.adaptation.settling import settle
from jemap.errors import JemapError
from jemap.groups import Rows, offsets_of
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.inputs import as_ids, check, describe, require_weights
from jemap.tables.loose import MOST_LOOSE, Loose
from jemap.tables.names import Ids
from jemap.tables.spill import Regrouper, Shelf
from jemap.tables.tokens import Soft, Tokens
from jemap.threads import behind

_PIECE_NUMBERS = 1 << 22  # in the tokens that are put on the model's scale at once
_HEAVIEST = 1e9


class Shares(NamedTuple):
    """Checked tokens on the model's scale, and how much of each goes to which class.

    Class -1 is no label, and -2 - k a suspect token of class k.
    """

    speakers: Ids
    x: Float[np.ndarray, "N D"]
    labels: Int[np.ndarray, " shares"]
    weights: Float[np.ndarray, " shares"]
    starts: Int[np.ndarray, " N+1"] | None = None  # of each token's shares, if it need not have exactly one


def shares_of(model: Population, batches: Iterable[Tokens]) -> Iterator[Shares]:
    for tokens in batches:
        check(tokens)
        weights, starts = np.ones(len(tokens.x)) if tokens.weights is None else tokens.weights, None
        if isinstance(tokens.labels, Soft):
            labels, weights, starts = _soft_shares(model, tokens.labels, weights)
        else:
            labels = model.class_indices(tokens.labels, len(tokens.x))
        require_summable(weights)
        for first in range(0, len(tokens.x), step := 1 + _PIECE_NUMBERS // model.width):
            rows = slice(first, first + step)
            edges = None if starts is None else starts[first : first + step + 1]
            theirs = rows if edges is None else slice(edges[0], edges[-1])
            x = model.rescale(tokens.x[rows], describe(tokens, first), to_sum=True)
            edges = None if edges is None else edges - edges[0]
            yield Shares(
                tokens.speakers[rows], x, _screened(model, x, labels[theirs], edges), weights[theirs], edges
            )


def _screened(
    model: Population, x: np.ndarray, labels: Int[np.ndarray, " shares"], starts: np.ndarray | None
) -> np.ndarray:
    """A token that is shared among several classes already says how sure it is."""
    if model.token_model is None or labels.max(initial=-1) < 0:
        return labels
    if starts is None:
        return np.where((model.screen.suspicion(x, labels) > 1) & (labels >= 0), -2 - labels, labels)
    whole, labels = np.diff(starts) == 1, labels.copy()
    labels[starts[:-1][whole]] = _screened(model, x[whole], labels[starts[:-1][whole]], None)
    return labels


def labels_of(codes: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
    """The classes of shares, suspect or not."""
    return np.where(codes < -1, -2 - codes, codes)


def waiting(shares: Shares) -> tuple[Int[np.ndarray, " W"], Int[np.ndarray, " W"]]:
    """Which shares go to no cell, and which tokens those are."""
    found = np.flatnonzero((shares.labels < 0) & (shares.weights > 0))
    return found, found if shares.starts is None else np.searchsorted(shares.starts, found, "right") - 1


def require_summable(weights: Float[np.ndarray, "*N"]) -> None:
    if (heaviest := weights.max(initial=0)) > _HEAVIEST:
        raise JemapError(
            f"a weight of {heaviest:g} is over the limit of {_HEAVIEST:g}: it would leave no digits of the other tokens"
        )


def reduce(model: Population, stream: Iterable[Shares], earlier: Cells) -> Cells:
    """The profiles of these tokens alone. Those past a speaker's limit are settled in the light of `earlier` too."""
    cells = Cells(len(model.classes), model.width)
    with closing(Shelf()) as shelf:
        loose = Regrouper(shelf)
        with behind() as later:  # one piece is summed while the next is read and its ids are looked up
            for shares in stream:
                rows, (which, tokens) = cells.admit(shares.speakers), waiting(shares)
                if len(which):
                    loose.add(
                        rows[tokens], labels_of(shares.labels[which]), shares.weights[which], shares.x[tokens]
                    )
                later(partial(add_labelled, cells, rows, shares), shares.x.size)
        for owners, labels, weights, x in loose.groups():
            cells.loose.add(owners, Loose(owners, labels, np.zeros(len(x), bool), weights, x).packed)
            settle(model, cells, np.unique(owners[cells.loose.sizes(owners) > MOST_LOOSE]), earlier)
    return cells


def add_labelled(cells: Cells, rows: Rows, shares: Shares) -> None:
    """Those that are trusted."""
    _, x, labels, weights, starts = shares
    rows = rows if starts is None else np.repeat(rows, np.diff(starts))
    if not (trusted := labels >= 0).all():
        rows, labels, weights, before = rows[trusted], labels[trusted], weights[trusted], offsets_of(trusted)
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
