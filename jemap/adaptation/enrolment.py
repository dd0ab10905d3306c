"""Reducing batches of tokens to cells, and taking them back."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.core.stats import Stats
from jemap.errors import JemapError
from jemap.groups import Groups, Rows, offsets_of
from jemap.jobs import Known
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.inputs import as_ids, check, describe, require_weights
from jemap.tables.names import Ids
from jemap.tables.spill import Regrouper, Shelf
from jemap.tables.tokens import Soft, Tokens
from jemap.threads import behind

_PIECE_NUMBERS = 1 << 22  # in the tokens that are put on the model's scale at once
_HEAVIEST = 1e9
_NEGLIGIBLE = 1e-9  # a class with less of a speaker's unlabelled tokens than this is not stored as heard


class Shares(NamedTuple):
    """Checked tokens on the model's scale, and how much of each goes to which class. Class -1 is no label."""

    speakers: Ids
    x: Float[np.ndarray, "N D"]
    labels: Int[np.ndarray, " shares"]
    weights: Float[np.ndarray, " shares"]
    starts: Int[np.ndarray, " N+1"] | None = None  # of each token's shares, if it need not have exactly one


def shares_of(model: Population, batches: Iterable[Tokens], need_labels: bool = False) -> Iterator[Shares]:
    for tokens in batches:
        check(tokens)
        weights, starts = np.ones(len(tokens.x)) if tokens.weights is None else tokens.weights, None
        if isinstance(tokens.labels, Soft):
            labels, weights, starts = _soft_shares(model, tokens.labels, weights)
        else:
            labels = model.class_indices(tokens.labels, len(tokens.x))
        require_summable(weights)
        if need_labels and labels.min(initial=0) < 0:
            raise JemapError(f"{describe(tokens)(int(labels.argmin()))} needs a label or class probabilities")
        for first in range(0, len(tokens.x), step := 1 + _PIECE_NUMBERS // model.width):
            rows = slice(first, first + step)
            edges = None if starts is None else starts[first : first + step + 1]
            theirs = rows if edges is None else slice(edges[0], edges[-1])
            x = model.rescale(tokens.x[rows], describe(tokens, first), to_sum=True)
            yield Shares(
                tokens.speakers[rows],
                x,
                labels[theirs],
                weights[theirs],
                None if edges is None else edges - edges[0],
            )


def require_summable(weights: Float[np.ndarray, "*N"]) -> None:
    if (heaviest := weights.max(initial=0)) > _HEAVIEST:
        raise JemapError(
            f"a weight of {heaviest:g} is over the limit of {_HEAVIEST:g}: it would leave no digits of the other tokens"
        )


def reduce(model: Population, stream: Iterable[Shares], earlier: Cells) -> Cells:
    """The cells of these tokens alone.

    Unlabelled tokens wait until the end, and are then labelled in the light of all else that is
    known of their speaker, which includes `earlier`.
    """
    cells = Cells(len(model.classes), model.width)
    with closing(Shelf()) as shelf:
        unlabelled = Regrouper(shelf)
        with behind() as later:  # one piece is summed while the next is read and its ids are looked up
            for shares in stream:
                rows = cells.admit(shares.speakers)
                if len(waiting := np.flatnonzero(shares.labels < 0)):
                    some = slice(None) if len(waiting) == len(rows) else waiting
                    unlabelled.add(rows[some], shares.x[some], shares.weights[some])
                later(partial(add_labelled, cells, rows, shares), shares.x.size)
        for group in unlabelled.groups():
            with earlier.lock:
                _add_unlabelled(model, cells, earlier, *group)
    return cells


def add_labelled(cells: Cells, rows: Rows, shares: Shares) -> None:
    _, x, labels, weights, starts = shares
    if starts is not None:
        rows = np.repeat(rows, np.diff(starts))
    elif not (known := labels >= 0).all():
        rows, labels, weights, starts = rows[known], labels[known], weights[known], offsets_of(known)
    if len(labels):
        cells.add(cells.slots(rows, labels), x, weights, starts)


def subtract(model: Population, cells: Cells, taken: Cells) -> None:
    """Take `taken` from `cells`, or raise and change nothing."""
    ids = taken.names.take(taken.rows)
    rows = cells.require(ids)
    for _, (owners, labels, slots) in taken.blocks(2**62, 2**62):
        minus = taken.totals[slots]
        slots = cells.slots(rows[owners], labels)
        before = cells.totals[slots]
        left = before - minus
        emptied = left[:, 0] <= 1e-12 * before[:, 0]
        # A cell with no tokens left has no sum left either, to within rounding, unless they were other tokens.
        spread = np.sqrt(np.linalg.diagonal(model.prior.noise))[labels]
        foreign = (np.abs(model.project(left[:, 1:])) > 1e-3 * before[:, :1] * spread).any(axis=1)
        excess = left[:, 0] < -1e-9 * before[:, 0]
        for cell in np.flatnonzero(excess | (emptied & foreign))[:1]:
            cause = f"only {before[cell, 0]:g} were added" if excess[cell] else "they are not the ones added"
            raise JemapError(
                f"cannot remove {minus[cell, 0]:g} tokens of class {model.labels[labels[cell]].as_py()!r} "
                f"from speaker {ids[owners[cell]].as_py()!r}: {cause}"
            )
        left[emptied] = 0
        cells.totals[slots] = left
    cells.touch(rows)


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


def _add_unlabelled(
    model: Population,
    cells: Cells,
    earlier: Cells,
    rows: Rows,
    x: Float[np.ndarray, "N D"],
    weights: np.ndarray,
) -> None:
    from jemap.jobs import tokens as jobs  # which imports JAX

    speakers, before, lock = Groups.of(rows), np.full(len(cells.names), -1), threading.Lock()
    before[speakers.ids] = earlier.find(cells.names.take(speakers.ids))

    def counts(rows: Rows) -> Float[np.ndarray, "P C"]:
        return cells.counts(rows) + earlier.counts(before[rows])

    def stats(rows: Rows) -> Stats:
        with lock:
            return cells.stats(rows, model.projection).plus(earlier.stats(before[rows], model.projection))

    def receive(rows: Rows, guessed: Stats) -> None:
        owners, labels = np.nonzero(guessed.counts > _NEGLIGIBLE * guessed.counts.sum(1, keepdims=True))
        totals = np.column_stack([guessed.counts[owners, labels], guessed.sums[owners, labels]])
        with lock:
            slots = cells.slots(rows[owners], labels)
            cells.totals[slots] += totals

    jobs.guess_labels(model.classifier, Known(speakers, counts, stats), x, weights, receive)
