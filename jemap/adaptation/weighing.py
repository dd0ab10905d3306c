"""All the evidence on a speaker: their cells, and their loose tokens as these are weighed in the light of the rest."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int

from jemap.core.stats import Stats, add_by
from jemap.core.token_model import GAUSSIAN
from jemap.core.trust import Suspects
from jemap.groups import Groups, Rows, cuts
from jemap.jobs import Known, Unlabelled, anywhere
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.keys import with_room
from jemap.tables.loose import Loose, Ragged

NUMBERS_AT_ONCE = 1 << 23
NEGLIGIBLE = 1e-9  # a class with less of a speaker's unlabelled tokens than this does not count as heard


class Evidence:
    """A speaker's weights are worked out when they are first needed, and kept until their profile changes.

    Whoever uses it holds the lock of its cells.
    """

    def __init__(self, model: Population, cells: Cells) -> None:
        self.model, self.cells = model, cells
        # For each suspect token, and each class of the unlabelled: the class, the count as given, and weighed totals.
        self._weighed = Ragged(3 + model.prior.mean.shape[1])
        self._stamps, self._guessed = np.zeros(1, np.int64), np.zeros(1)

    @staticmethod
    def of(model: Population, cells: Cells, rows: Rows) -> "Evidence":
        """Ready for these distinct speakers."""
        if cells.evidence is None or cells.evidence.model is not model:
            cells.evidence = Evidence(model, cells)
        cells.evidence._weigh(rows)
        return cells.evidence

    def known(self, speakers: Groups) -> Known:
        return Known(speakers, self.counts, self.stats, self.guessed)

    def counts(self, rows: Rows, weighed: bool = True) -> Float[np.ndarray, "P C"]:
        """Unless they are `weighed`, a suspect token counts in full."""
        counts, (cells, found) = self.cells.counts(rows), self._rows(rows)
        np.add.at(counts.reshape(-1), cells, found[:, 1 + weighed])
        return counts

    def stats(self, rows: Rows) -> Stats:
        stats, (cells, found) = self.cells.stats(rows, self.model.projection), self._rows(rows)
        if len(cells):
            np.add.at(stats.counts.reshape(-1), cells, found[:, 2])
            add_by(stats.sums.reshape(-1, found.shape[1] - 3), cells, found[:, 3:])
        return stats

    def guessed(self, rows: Rows) -> Float[np.ndarray, " P"]:
        return self._guessed.take(rows, mode="clip") * (self.cells.loose.sizes(rows) > 0)

    def forget(self, rows: Rows) -> None:
        self._weighed.clear(rows)

    def _rows(self, rows: Rows) -> tuple[Int[np.ndarray, " L"], np.ndarray]:
        owners, found = self._weighed.get(rows)
        return owners * self.cells.classes + found[:, 0].astype(np.intp), found

    def _weigh(self, rows: Rows) -> None:
        model, cells, rows = self.model, self.cells, rows[rows >= 0]
        self._stamps, self._guessed = (
            with_room(array, len(cells.names)) for array in (self._stamps, self._guessed)
        )
        stale = rows[self._stamps[rows] != cells.stamps[rows]]
        self.forget(stale)
        for some, loose in blocks(cells, stale):
            labelled = loose.take(loose.labels >= 0)
            self._keep(
                some,
                labelled.owners,
                labelled.labels,
                labelled.weights,
                weighed(model, cells, some, labelled),
            )
            self._guessed[some] = 0
            usable = (loose.labels < 0) & ~(model.token_model or GAUSSIAN).has_blank(loose.x)
            if usable.any():
                tokens = loose.take(usable)
                self._guess(Groups.of(some[tokens.owners]), tokens)
        self._stamps[stale] = cells.stamps[stale]

    def _guess(self, speakers: Groups, tokens: Loose) -> None:
        unlabelled = Unlabelled(self.model.project(tokens.x), tokens.weights, tokens.sizes, tokens.x[:, :0])
        (counts, sums, _), worth = anywhere.guess_labels(self.model.guesser, self.known(speakers), unlabelled)
        heard = np.nonzero(counts > NEGLIGIBLE * counts.sum(1, keepdims=True))
        self._keep(
            speakers.ids,
            *heard,
            counts[heard],
            worth[heard[0], None] * np.column_stack([counts[heard], sums[heard]]),
        )
        self._guessed[speakers.ids] = worth * counts.sum(1)

    def _keep(self, rows: Rows, owners: np.ndarray, *columns: np.ndarray) -> None:
        self._weighed.add(rows[owners], np.column_stack(columns))


def blocks(cells: Cells, rows: Rows) -> Iterator[tuple[Rows, Loose]]:
    """Those of the speakers who have loose tokens, with them, as many at a time as fit easily in memory."""
    rows = np.sort(rows[cells.loose.sizes(rows) > 0])
    most = NUMBERS_AT_ONCE // cells.width
    for first, last in pairwise(cuts(cells.loose.sizes(rows), most, 1 + most // cells.classes)):
        yield rows[first:last], cells.loose_of(rows[first:last])


def weighed(model: Population, cells: Cells, rows: Rows, labelled: Loose) -> Float[np.ndarray, "L 1+D"]:
    """The count and the sum that each labelled loose token gives, in the model's coordinates."""
    weights = labelled.weights * trust(model, cells, rows, labelled)
    return weights[:, None] * np.column_stack([np.ones(len(weights)), model.project(labelled.x)])


def trust(model: Population, cells: Cells, rows: Rows, labelled: Loose) -> Float[np.ndarray, " L"]:
    found = np.ones(len(labelled.x))
    if model.token_model is None or not len(found):
        return found
    owners, labels, pooled, weights, x = labelled
    distinct, places = np.unique_inverse(owners * cells.classes + labels)
    whose, which = np.divmod(distinct, cells.classes)
    trusted, heard = cells.totals_of(rows[whose], which), cells.counts(rows).sum(1)
    # A token that another model found suspect is trusted if this one does not.
    cleared, blank = (model.screen.suspicion(x, labels) <= 1) & ~pooled, model.token_model.has_blank(x)
    if cleared.any():
        add_by(trusted, places[cleared], np.column_stack([found, x])[cleared], weights[cleared])
        np.add.at(heard, owners[cleared], weights[cleared])
    trusted = np.column_stack([trusted[:, 0], model.project(trusted[:, 1:])])
    found[blank], doubtful = 0, ~cleared & ~blank
    x, weights, pooled, places = (column[doubtful] for column in (x, weights, pooled, places))
    alone = np.where(pooled, weights, np.minimum(weights, 1))
    found[doubtful] = model.referee.trust(
        Suspects(model.project(x), weights, alone, places, which, whose, trusted, heard)
    )
    return found
