"""Taking tokens back: from among the loose ones if they are there, and otherwise from their cells."""

import numpy as np
from jaxtyping import Float

from jemap.adaptation.enrolment import Shares, add_labelled, labels_of
from jemap.errors import JemapError
from jemap.groups import Rows
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.keys import KeyIndex, Keys, hashed
from jemap.tables.loose import Loose

ROUNDING = 1e-12  # of a count, which is all that is left of it once it is taken back


def remove(model: Population, cells: Cells, stream: list[Shares]) -> None:
    """Or raise, and change nothing."""
    taken = Cells(cells.classes, cells.width)
    places = [taken.admit(shares.speakers) for shares in stream]
    rows = cells.require(taken.names.take(taken.rows))
    loose = cells.loose_of(rows)
    for owners, shares in zip(places, stream, strict=True):
        labels, suspect = labels_of(shares.labels), shares.labels < -1
        each = (
            np.arange(len(owners))
            if shares.starts is None
            else np.repeat(np.arange(len(owners)), np.diff(shares.starts))
        )
        weights = shares.weights
        if len(loose.x):
            tokens = Loose(owners[each], labels, suspect, weights, shares.x[each].astype(np.float64))
            loose, weights = _from_loose(loose, tokens)
            loose, weights = _from_pools(loose, tokens._replace(weights=weights))
        for share in np.flatnonzero((labels < 0) & (weights > 0))[:1]:
            raise JemapError(
                f"a token of speaker {shares.speakers[each[share]].as_py()!r} needs a label or class probabilities: "
                "it is not among their latest unlabelled tokens"
            )
        add_labelled(taken, owners, shares._replace(labels=labels, weights=weights))
    _subtract(model, cells, rows, taken)
    cells.set_loose(rows, loose.take(loose.weights > 0))


def _from_loose(loose: Loose, tokens: Loose) -> tuple[Loose, Float[np.ndarray, " N"]]:
    """What is left of the loose tokens, and of the weights to be taken back."""
    index = KeyIndex()
    held, wanted = index.add(_keys(loose)), index.find(_keys(tokens))
    has = np.bincount(held + 1, loose.weights * ~loose.pooled, len(index) + 1)
    asked = np.bincount(wanted + 1, tokens.weights, len(has))

    def left(weights: np.ndarray, totals: np.ndarray, groups: np.ndarray) -> np.ndarray:
        share = 1 - np.minimum(has, asked) / np.maximum(totals, 1e-300)
        return weights * np.where(share > 1e3 * ROUNDING, share, 0)[groups + 1]

    kept = np.where(loose.pooled, loose.weights, left(loose.weights, has, held))
    return loose._replace(weights=kept), left(tokens.weights, asked, wanted)


def _keys(tokens: Loose) -> Keys:
    """Less the last bits, in which two machines' logarithms may differ."""
    bits = np.ascontiguousarray(tokens.x + 0.0).view(np.uint64) + np.uint64(1 << 7) >> np.uint64(8)
    return np.column_stack(
        [hashed(bits), tokens.owners.view(np.uint64), (tokens.labels + 1).astype(np.uint64)]
    )


def _from_pools(loose: Loose, tokens: Loose) -> tuple[Loose, Float[np.ndarray, " N"]]:
    """A suspect token, which `tokens.pooled` marks, went to its class's pool if it is not loose."""
    weights, loose = tokens.weights.copy(), loose._replace(x=loose.x.copy())
    for row in np.flatnonzero(loose.pooled & (loose.labels >= 0)):
        mine = tokens.pooled & (tokens.owners == loose.owners[row]) & (tokens.labels == loose.labels[row])
        if (left := loose.weights[row] - weights[mine].sum()) > -1e3 * ROUNDING * loose.weights[row]:
            total = loose.weights[row] * loose.x[row] - weights[mine] @ tokens.x[mine]
            loose.weights[row] = left * (left > 1e3 * ROUNDING * loose.weights[row])
            loose.x[row], weights[mine] = total / (loose.weights[row] or 1), 0
    return loose, weights


def _subtract(model: Population, cells: Cells, rows: Rows, taken: Cells) -> None:
    for _, (owners, labels, slots) in taken.blocks(2**62, 2**62):
        minus = taken.totals[slots]
        slots = cells.slots(rows[owners], labels)
        before = cells.totals[slots]
        left = before - minus
        emptied = left[:, 0] <= ROUNDING * before[:, 0]
        # A cell with no tokens left has no sum left either, to within rounding, unless they were other tokens.
        spread = np.sqrt(np.linalg.diagonal(model.prior.noise))[labels]
        foreign = (np.abs(model.project(left[:, 1:])) > 1e-3 * before[:, :1] * spread).any(axis=1)
        excess = left[:, 0] < -1e3 * ROUNDING * before[:, 0]
        for cell in np.flatnonzero(excess | (emptied & foreign))[:1]:
            cause = f"only {before[cell, 0]:g} were added" if excess[cell] else "they are not the ones added"
            raise JemapError(
                f"cannot remove {minus[cell, 0]:g} tokens of class {model.labels[labels[cell]].as_py()!r} "
                f"from speaker {taken.names.take(owners[cell : cell + 1])[0].as_py()!r}: {cause}"
            )
        left[emptied] = 0
        cells.totals[slots] = left
