"""Keeping a speaker's loose tokens within their limit, by putting each class's average in place of some."""

import numpy as np
from jaxtyping import Bool, Int

from jemap.adaptation.weighing import NEGLIGIBLE, blocks, weighed
from jemap.core.stats import Stats, add_by
from jemap.groups import Groups, Rows
from jemap.jobs import Known, Unlabelled, anywhere
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.loose import MOST_LOOSE, Loose

STILL_LOOSE = 3 * MOST_LOOSE // 4  # unlabelled tokens, so that the next pooling is some way off


def settle(model: Population, cells: Cells, rows: Rows, earlier: Cells | None = None) -> None:
    """For these distinct speakers, of whom `earlier` may know more."""
    for some, loose in blocks(cells, rows[cells.loose.sizes(rows) > MOST_LOOSE]):
        labelled, unlabelled = loose.take(loose.labels >= 0), loose.take(loose.labels < 0)
        suspicion = np.where(labelled.pooled, -np.inf, model.screen.suspicion(labelled.x, labelled.labels))
        mild = labelled.pooled | (_places(labelled.owners, -suspicion) >= MOST_LOOSE)
        crowded = (
            np.bincount(unlabelled.owners, ~unlabelled.pooled, len(some))[unlabelled.owners] > MOST_LOOSE
        )
        age = np.where(unlabelled.pooled, np.inf, -np.arange(len(crowded)))
        old = crowded & (_places(unlabelled.owners, age) >= STILL_LOOSE)
        parts = [_pooled(labelled.take(mild), cells.classes), labelled.take(~mild), unlabelled.take(~old)]
        if old.any():
            before = _known(model, cells, some, labelled, earlier)
            parts.append(_guessed(model, before, unlabelled.take(crowded), old[crowded]))
        cells.set_loose(some, Loose.joined(*parts))


def _places(owners: Int[np.ndarray, " L"], keys: np.ndarray) -> Int[np.ndarray, " L"]:
    """Each row's place among its owner's rows, in the order of `keys`."""
    order, places = np.lexsort([keys, owners]), np.empty(len(owners), np.intp)
    places[order] = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
    return places


def _pooled(tokens: Loose, classes: int) -> Loose:
    distinct, places = np.unique_inverse(tokens.owners * classes + tokens.labels)
    sums = add_by(np.zeros((len(distinct), tokens.x.shape[1])), places, tokens.x, tokens.weights)
    (owners, labels), weights = (
        np.divmod(distinct, classes),
        np.bincount(places, tokens.weights, len(distinct)),
    )
    return Loose(owners, labels, np.ones(len(owners), bool), weights, sums / weights[:, None])


def _known(model: Population, cells: Cells, rows: Rows, labelled: Loose, earlier: Cells | None) -> Stats:
    known, totals = cells.stats(rows, model.projection), weighed(model, cells, rows, labelled)
    np.add.at(known.counts, (labelled.owners, labelled.labels), totals[:, 0])
    np.add.at(known.sums, (labelled.owners, labelled.labels), totals[:, 1:])
    if earlier is None:
        return known
    with earlier.lock:
        return known.plus(earlier.stats(earlier.find(cells.names.take(rows)), model.projection))


def _guessed(model: Population, before: Stats, tokens: Loose, old: Bool[np.ndarray, " L"]) -> Loose:
    """The `old` tokens, pooled by the classes that all the `tokens` suggest. The pools are still unlabelled."""
    speakers = Groups.of(tokens.owners)
    values = old[:, None] * np.column_stack([np.ones(len(old)), tokens.x])
    unlabelled = Unlabelled(model.project(tokens.x), tokens.weights, tokens.sizes, values)
    found = anywhere.guess_labels(model.guesser, Known.of(speakers, before), unlabelled)[0].values
    heard = np.nonzero(found[..., 0] > NEGLIGIBLE * found[..., 0].sum(1, keepdims=True))
    totals, each = found[heard], np.ones(len(heard[0]), bool)
    return Loose(speakers.ids[heard[0]], -1 * each, each, totals[:, 0], totals[:, 1:] / totals[:, :1])
