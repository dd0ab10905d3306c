"""Keeping a profile bounded: old sessions are folded into one, and averages take the place of some loose tokens."""

import numpy as np
from jaxtyping import Bool, Int

from jemap.adaptation.weighing import blocks, by_class, weighed
from jemap.core.stats import Stats
from jemap.groups import Groups, Rows
from jemap.jobs import Known
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.loose import FOLDED, MOST_LOOSE, MOST_SESSIONS, POOL, TOKEN, TRUSTED, Loose, Sittings

STILL_LOOSE = 3 * MOST_LOOSE // 4  # unlabelled tokens, so that the next pooling is some way off


def settle(model: Population, cells: Cells, rows: Rows, earlier: Cells | None = None) -> None:
    """For these distinct speakers, of whom `earlier` may know more."""
    for some, loose in blocks(cells, rows):
        if (
            not (loose.sessions.any() or (loose.kinds == TRUSTED).any())
            and cells.loose.sizes(some).max() <= MOST_LOOSE
        ):
            continue
        sittings, loose = Sittings.of(len(some), by_group(_folded(len(some), loose)))
        if np.bincount(loose.owners, loose.kinds == TOKEN).max() > MOST_LOOSE:
            loose = _bounded(model, cells, some, sittings, loose, earlier)
        cells.set_loose(some, sittings.restored(loose))


def by_group(loose: Loose) -> Loose:
    """With one row for all the trusted tokens of a group."""
    if not (trusted := loose.kinds == TRUSTED).any():
        return loose
    speakers, owners = np.unique_inverse(loose.owners)
    sittings, loose = Sittings.of(len(speakers), loose._replace(owners=owners))
    loose = Loose.joined(loose.take(trusted).averaged(TRUSTED), loose.take(~trusted))
    return sittings._replace(owners=speakers[sittings.owners]).restored(loose)


def _folded(speakers: int, loose: Loose) -> Loose:
    if np.count_nonzero(np.diff(loose.sessions)) < MOST_SESSIONS:
        return loose
    sittings, apart = Sittings.of(speakers, loose)
    named = sittings.sessions > 0
    old = named & (_places(sittings.owners, -np.arange(len(named)) * named) >= MOST_SESSIONS)
    return loose._replace(sessions=np.where(old[apart.owners], FOLDED, loose.sessions))


def _bounded(
    model: Population, cells: Cells, speakers: Rows, sittings: Sittings, loose: Loose, earlier: Cells | None
) -> Loose:
    """The least suspect tokens of each sitting are pooled, and the oldest unlabelled ones."""
    suspect, unlabelled = (
        loose.take((loose.labels >= 0) & (loose.kinds != TRUSTED)),
        loose.take(loose.labels < 0),
    )
    suspicion = np.where(suspect.kinds == POOL, -np.inf, model.suspicion(suspect.x, suspect.labels))
    mild = (suspect.kinds == POOL) | (_places(suspect.owners, -suspicion) >= MOST_LOOSE)
    single = unlabelled.kinds == TOKEN
    crowded = np.bincount(unlabelled.owners, single)[unlabelled.owners] > MOST_LOOSE
    old = crowded & (
        _places(unlabelled.owners, np.where(single, -np.arange(len(single)), np.inf)) >= STILL_LOOSE
    )
    parts = [
        loose.take(loose.kinds == TRUSTED),
        suspect.take(mild).averaged(POOL),
        suspect.take(~mild),
        unlabelled.take(~old),
    ]
    if old.any():
        before = _known(model, cells, sittings.rows(speakers), loose.take(loose.labels >= 0), earlier)
        class_probs = cells.own_class_probs(speakers[sittings.owners], model.class_probs)
        tokens = unlabelled.take(crowded)
        parts.append(
            _guessed(model, Known.of(Groups.of(tokens.owners), before, class_probs), tokens, old[crowded])
        )
    return Loose.joined(*parts)


def _places(owners: Int[np.ndarray, " L"], keys: np.ndarray) -> Int[np.ndarray, " L"]:
    """Each row's place among its owner's rows, in the order of `keys`."""
    order, places = np.lexsort([keys, owners]), np.empty(len(owners), np.intp)
    places[order] = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
    return places


def _known(model: Population, cells: Cells, rows: Rows, labelled: Loose, earlier: Cells | None) -> Stats:
    """Roughly, as it serves only to pool tokens."""
    known, totals = cells.stats(rows, model.projection), weighed(model, cells, rows, labelled)
    totals *= ~np.isnan(totals).any(1, keepdims=True)
    np.add.at(known.counts, (labelled.owners, labelled.labels), np.nan_to_num(totals[:, 0]))
    np.add.at(known.sums, (labelled.owners, labelled.labels), np.nan_to_num(totals[:, 1:]))
    if earlier is None:
        return known
    with earlier.lock:
        theirs = np.where(rows < 0, -1, earlier.find(cells.names.take(rows)))
        return known.plus(earlier.stats(theirs, model.projection))


def _guessed(model: Population, known: Known, tokens: Loose, old: Bool[np.ndarray, " L"]) -> Loose:
    """The `old` tokens, pooled by the classes that all the `tokens` suggest. The pools are still unlabelled."""
    pools = by_class(model, known, tokens, old)[0]
    return pools._replace(labels=np.full(len(pools.x), -1))
