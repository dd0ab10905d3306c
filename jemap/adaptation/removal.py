"""Taking tokens back: from among the loose ones if they are there, and otherwise from their cells."""

import numpy as np
from jaxtyping import Float, Int

from jemap.adaptation.enrolment import Shares
from jemap.adaptation.settling import by_group
from jemap.errors import JemapError
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.keys import KeyIndex, Keys, as_keys, hashed, patterns
from jemap.tables.loose import FOLDED, POOL, TOKEN, TRUSTED, UNNAMED, Loose
from jemap.tables.names import Names

ROUNDING = 1e-12  # of a count, which is all that is left of it once it is taken back


def remove(model: Population, cells: Cells, stream: list[Shares]) -> None:
    """Or raise, and change nothing."""
    taken = cells.emptied()
    places = [taken.admit(shares.speakers) for shares in stream]
    rows = cells.require(taken.names.take(taken.rows))
    loose, named = cells.loose_of(rows), []
    for owners, shares in zip(places, stream, strict=True):
        tokens = shares.as_loose(owners, shares.weights > 0)
        if len(loose.x):
            tokens = _folded(loose, tokens._replace(x=tokens.x.astype(np.float64)))
            loose, weights = _from_loose(loose, tokens)
            loose, weights = _from_pools(loose, tokens._replace(weights=weights))
            tokens = tokens._replace(weights=weights).take(weights > 0)
        for owner in tokens.owners[tokens.labels < 0][:1, None]:
            raise JemapError(
                f"a token of speaker {taken.names.take(owner)[0].as_py()!r} needs a label or class probabilities: "
                "it is not among their latest unlabelled tokens"
            )
        plain = (
            (tokens.sessions == UNNAMED)
            & (tokens.words == UNNAMED)
            & ~np.isnan(tokens.x).any(1)
            & (not cells.design)
        )
        unnamed = tokens.take(plain)
        taken.add(taken.slots(unnamed.owners, unnamed.labels), unnamed.x, unnamed.weights)
        named.append(tokens.take(~plain))
    loose = _from_groups(model, taken.names, loose, Loose.joined(loose.take(rows[:0]), *named))
    for _, (owners, labels, slots) in taken.blocks(2**62, 2**62):
        theirs = cells.slots(rows[owners], labels)
        cells.totals[theirs] = _left(
            model, taken.names, owners, labels, cells.totals[theirs], taken.totals[slots]
        )
    cells.set_loose(rows, loose.take(loose.weights > 0))


def _folded(loose: Loose, tokens: Loose) -> Loose:
    """A session that a speaker no longer has is among the folded ones."""
    index = KeyIndex()
    index.add(as_keys(loose.owners, loose.sessions))
    gone = (index.find(as_keys(tokens.owners, tokens.sessions)) < 0) & (tokens.sessions != UNNAMED)
    return tokens._replace(sessions=np.where(gone, FOLDED, tokens.sessions))


def _from_loose(loose: Loose, tokens: Loose) -> tuple[Loose, Float[np.ndarray, " N"]]:
    """What is left of the loose tokens, and of the weights to be taken back."""
    index = KeyIndex()
    held, wanted = index.add(_keys(loose)), index.find(_keys(tokens))
    has = np.bincount(held + 1, loose.weights * (loose.kinds == TOKEN), len(index) + 1)
    asked = np.bincount(wanted + 1, tokens.weights, len(has))

    def left(weights: np.ndarray, totals: np.ndarray, groups: np.ndarray) -> np.ndarray:
        share = 1 - np.minimum(has, asked) / np.maximum(totals, 1e-300)
        return weights * np.where(share > 1e3 * ROUNDING, share, 0)[groups + 1]

    kept = np.where(loose.kinds != TOKEN, loose.weights, left(loose.weights, has, held))
    return loose._replace(weights=kept), left(tokens.weights, asked, wanted)


def _keys(tokens: Loose) -> Keys:
    """Less the last bits, in which two machines' logarithms may differ."""
    bits = np.ascontiguousarray(np.nan_to_num(tokens.x) + 0.0).view(np.uint64) + np.uint64(
        1 << 7
    ) >> np.uint64(8)
    return np.column_stack([hashed(bits), _groups(tokens)])


def _groups(loose: Loose) -> Keys:
    return as_keys(loose.owners, loose.sessions, loose.labels, loose.words, patterns(loose.x))


def _from_pools(loose: Loose, tokens: Loose) -> tuple[Loose, Float[np.ndarray, " N"]]:
    """A suspect token went to its class's pool if it is not loose."""
    weights, loose = tokens.weights.copy(), loose._replace(x=loose.x.copy())
    for row in np.flatnonzero((loose.kinds == POOL) & (loose.labels >= 0)):
        mine = (tokens.kinds == TOKEN) & (tokens.sessions == loose.sessions[row])
        mine &= (tokens.owners == loose.owners[row]) & (tokens.labels == loose.labels[row])
        mine &= (np.isnan(tokens.x) == np.isnan(loose.x[row])).all(1)
        if (left := loose.weights[row] - weights[mine].sum()) > -1e3 * ROUNDING * loose.weights[row]:
            total = loose.weights[row] * loose.x[row] - weights[mine] @ tokens.x[mine]
            loose.weights[row] = left * (left > 1e3 * ROUNDING * loose.weights[row])
            loose.x[row], weights[mine] = total / (loose.weights[row] or 1), 0
    return loose, weights


def _from_groups(model: Population, names: Names, loose: Loose, tokens: Loose) -> Loose:
    """What is left of the loose rows, once these tokens are out of their groups' averages."""
    if not len(tokens.x):
        return loose
    tokens = by_group(tokens._replace(kinds=np.full(len(tokens.x), TRUSTED)))
    index, trusted = KeyIndex(), np.flatnonzero(loose.kinds == TRUSTED)
    index.add(_groups(tokens))
    places = index.find(_groups(loose)[trusted])
    rows, places = trusted[places >= 0], places[places >= 0]
    before, minus = np.zeros((len(tokens.x), 1 + tokens.x.shape[1])), _totals(tokens)
    before[places] = _totals(loose.take(rows))
    left = _left(model, names, tokens.owners, tokens.labels, before, minus)[places]
    weights, x = loose.weights.copy(), loose.x.copy()
    weights[rows], x[rows] = left[:, 0], left[:, 1:] / np.maximum(left[:, :1], 1e-300)
    return loose._replace(weights=weights, x=x)


def _totals(loose: Loose) -> Float[np.ndarray, "L 1+D"]:
    return np.column_stack([loose.weights, loose.weights[:, None] * loose.x])


def _left(
    model: Population,
    names: Names,
    owners: Int[np.ndarray, " K"],
    labels: Int[np.ndarray, " K"],
    before: Float[np.ndarray, "K 1+D"],
    minus: Float[np.ndarray, "K 1+D"],
) -> Float[np.ndarray, "K 1+D"]:
    left = before - minus
    emptied = left[:, 0] <= ROUNDING * before[:, 0]
    # A cell with no tokens left has no sum left either, to within rounding, unless they were other tokens.
    spread = np.sqrt(np.linalg.diagonal(model.prior.noise))[labels]
    foreign = (np.abs(model.project(left[:, 1 : 1 + model.width])) > 1e-3 * before[:, :1] * spread).any(
        axis=1
    )
    excess = left[:, 0] < -1e3 * ROUNDING * before[:, 0]
    for cell in np.flatnonzero(excess | (emptied & foreign))[:1]:
        cause = f"only {before[cell, 0]:g} were added" if excess[cell] else "they are not the ones added"
        raise JemapError(
            f"cannot remove {minus[cell, 0]:g} tokens of class {model.labels[labels[cell]].as_py()!r} "
            f"from speaker {names.take(owners[cell : cell + 1])[0].as_py()!r}: {cause}"
        )
    left[emptied] = 0
    return left
