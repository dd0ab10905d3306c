"""All the evidence on a speaker: their cells, and their loose tokens as these are weighed in the light of the rest."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.core.posterior import Posterior
from jemap.core.scoring import Table
from jemap.core.sessions import Others, shift_variance, typical_variance
from jemap.core.stats import Stats, add_by
from jemap.core.token_model import GAUSSIAN
from jemap.core.trust import Suspects
from jemap.groups import Groups, Rows, cuts
from jemap.jobs import Known, Unlabelled, anywhere
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.keys import with_room
from jemap.tables.loose import POOL, TOKEN, TRUSTED, UNNAMED, Loose, Ragged, Sittings

NUMBERS_AT_ONCE = 1 << 23
NEGLIGIBLE = 1e-9  # a class with less of a speaker's unlabelled tokens than this does not count as heard

Variance = Callable[[Table], float]


class Weighed(NamedTuple):
    """A row for each labelled loose row, and for each class of a sitting's unlabelled tokens."""

    owners: Int[np.ndarray, " L"]
    labels: Int[np.ndarray, " L"]
    sessions: Float[np.ndarray, " L"]
    given: Float[np.ndarray, " L"]  # the count before it was weighed
    guessed: Float[np.ndarray, " L"]  # after, if the tokens had no label
    counts: Float[np.ndarray, " L"]
    sums: Float[np.ndarray, "L D"]

    def take(self, which: np.ndarray) -> "Weighed":
        return Weighed(*(column[which] for column in self))


class Evidence:
    """A speaker's weights are worked out when they are first needed, and kept until their profile changes.

    Whoever uses it holds the lock of its cells.
    """

    def __init__(self, model: Population, cells: Cells) -> None:
        self.model, self.cells = model, cells
        self._weighed = Ragged(len(Weighed._fields) + model.prior.mean.shape[1] - 2)
        self._stamps = np.zeros(1, np.int64)

    @staticmethod
    def of(model: Population, cells: Cells, rows: Rows) -> "Evidence":
        """Ready for these distinct speakers."""
        if cells.evidence is None or cells.evidence.model is not model:
            cells.evidence = Evidence(model, cells)
        cells.evidence._weigh(rows)
        return cells.evidence

    def known(
        self,
        groups: Groups,
        rows: Rows,
        sessions: Float[np.ndarray, " S"],
        variance: Variance = typical_variance,
    ) -> Known:
        """For sittings that are numbered in `groups`, and have these speakers and sessions."""
        return Known(
            groups,
            lambda ids: self._counts_in(rows[ids], sessions[ids], variance),
            lambda ids: self.in_session(rows[ids], sessions[ids], variance),
            lambda ids: self.guessed(rows[ids], sessions[ids]),
            lambda ids: self.cells.own_class_probs(rows[ids], self.model.class_probs),
        )

    def counts(self, rows: Rows) -> Float[np.ndarray, "P C"]:
        """Of all sessions. A suspect token counts in full."""
        counts, found = self.cells.counts(rows), self._rows(rows)
        np.add.at(counts, found[:2], found.given)
        return counts

    def posterior(self, rows: Rows, variances: bool) -> Posterior:
        """In a new session."""
        model, found = self.model, self._rows(rows)
        if model.pools_sessions:
            return anywhere.solve(model.classifier, self._stats(rows, found), variances)
        others = self._others(rows, found, self._stats(rows, found))
        return others.new_session(model.prior, anywhere.solve(model.classifier, others.stats, variances))

    def in_session(
        self, rows: Rows, sessions: Float[np.ndarray, " P"], variance: Variance = typical_variance
    ) -> Stats:
        """Counts and sums whose solution is the means of these sessions."""
        own, others, carried = self._apart(rows, sessions, self._stats)
        if others is not None:
            own.counts[carried], own.sums[carried] = others.joined(
                self.model.prior,
                self.model.table,
                variance(self.model.table),
                own.take(carried),
                lambda stats: anywhere.solve(self.model.classifier, stats, False).means,
            )
        return own

    def guessed(self, rows: Rows, sessions: Float[np.ndarray, " P"]) -> Float[np.ndarray, " P"]:
        """How much of those counts had no label. The other sessions' are taken as sure, being worth so little."""
        found = self._rows(rows)
        own = self.model.pools_sessions | (found.sessions == sessions[found.owners])
        return np.bincount(found.owners, own * found.guessed, len(rows)).astype(np.float64)

    def forget(self, rows: Rows) -> None:
        self._weighed.clear(rows)

    def _counts_in(
        self, rows: Rows, sessions: Float[np.ndarray, " P"], variance: Variance
    ) -> Float[np.ndarray, "P C"]:
        (counts, _), others, carried = self._apart(rows, sessions, self._bare_stats)
        if others is not None:
            counts[carried] += others.worth(variance(self.model.table))
        return counts

    def _apart(
        self, rows: Rows, sessions: Float[np.ndarray, " P"], total: Callable[[Rows, Weighed], Stats]
    ) -> tuple[Stats, Others | None, Rows]:
        """Each session's own totals; and the other sessions of those speakers who have any, and which those are."""
        found = self._rows(rows)
        if self.model.pools_sessions:
            return total(rows, found), None, rows[:0]
        mine, unnamed = found.sessions == sessions[found.owners], sessions == UNNAMED
        own = total(np.where(unnamed, rows, -1), found.take(mine))
        rest = np.where(unnamed, -1, rows), found.take(~mine)
        others = self._others(*rest, total(*rest))
        carried = np.flatnonzero(others.stats.counts.any(1))
        return own, others.take(carried) if len(carried) else None, carried

    def _others(self, rows: Rows, found: Weighed, stats: Stats) -> Others:
        """Sessions of unequal sizes count as fewer, and the folded ones as very many."""
        codes = np.unique_inverse(found.sessions).inverse_indices
        _, first, places, _ = np.unique_all(found.owners * len(codes) + codes)
        sizes = np.bincount(places, found.counts * (found.sessions > 0), len(first))
        named = np.bincount(found.owners, found.counts * (found.sessions != UNNAMED), len(rows))
        total = stats.counts.sum(1)
        squares = np.bincount(found.owners[first], sizes**2, len(rows)) + (total - named) ** 2
        assert self.model.carry_over is not None
        return Others.of(self.model.carry_over, stats, squares / np.maximum(total**2, 1e-300))

    def _stats(self, rows: Rows, found: Weighed) -> Stats:
        stats = self.cells.stats(rows, self.model.projection)
        if len(cells := found.owners * self.cells.classes + found.labels):
            np.add.at(stats.counts.reshape(-1), cells, found.counts)
            add_by(stats.sums.reshape(-1, found.sums.shape[1]), cells, found.sums)
        return stats

    def _bare_stats(self, rows: Rows, found: Weighed) -> Stats:
        """With no sums."""
        counts = self.cells.counts(rows)
        np.add.at(counts, found[:2], found.counts)
        return Stats(counts, np.zeros((*counts.shape, 0)))

    def _rows(self, rows: Rows) -> Weighed:
        owners, found = self._weighed.get(rows)
        return Weighed._make([owners, found[:, 0].astype(np.intp), *found.T[1:5], found[:, 5:]])

    def _weigh(self, rows: Rows) -> None:
        model, cells, rows = self.model, self.cells, rows[rows >= 0]
        self._stamps = with_room(self._stamps, len(cells.names))
        if not len(stale := rows[self._stamps[rows] != cells.stamps[rows]]):
            return
        self.forget(stale)
        for some, loose in blocks(cells, stale):
            sittings, loose = sittings_of(model, len(some), loose)
            speakers, labelled = some[sittings.owners], loose.take(loose.labels >= 0)
            totals = weighed(model, cells, sittings.rows(some), labelled)
            rest = labelled.sessions, labelled.weights, 0 * labelled.weights, totals
            self._weighed.add(speakers[labelled.owners], np.column_stack([labelled.labels, *rest]))
            usable = (loose.labels < 0) & ~(model.token_model or GAUSSIAN).has_blank(loose.x)
            if usable.any():
                self._guess(speakers, sittings.sessions, loose.take(usable))
        self._stamps[stale] = cells.stamps[stale]

    def _guess(self, speakers: Rows, sessions: Float[np.ndarray, " S"], tokens: Loose) -> None:
        """Each sitting is judged in the light of the speaker's labelled tokens."""
        known = self.known(Groups.of(tokens.owners), speakers, sessions, shift_variance)
        unlabelled = Unlabelled(self.model.project(tokens.x), tokens.weights, tokens.sizes, tokens.x[:, :0])
        (counts, sums, _), worth = anywhere.guess_labels(self.model.guesser, known, unlabelled)
        which, labels = heard = np.nonzero(counts > NEGLIGIBLE * counts.sum(1, keepdims=True))
        sittings, totals = (
            known.speakers.ids[which],
            worth[which, None] * np.column_stack([counts[heard], sums[heard]]),
        )
        columns = labels, sessions[sittings], counts[heard], totals[:, 0], totals
        self._weighed.add(speakers[sittings], np.column_stack(columns))


def sittings_of(model: Population, speakers: int, loose: Loose) -> tuple[Sittings, Loose]:
    """As this model sees them."""
    return Sittings.of(
        speakers, loose._replace(sessions=0 * loose.sessions) if model.pools_sessions else loose
    )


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
    if model.token_model is None or (labelled.kinds == TRUSTED).all():
        return found
    owners, labels, kinds, _, weights, x = labelled
    distinct, places = np.unique_inverse(owners * cells.classes + labels)
    whose, which = np.divmod(distinct, cells.classes)
    trusted, heard = cells.totals_of(rows[whose], which), cells.counts(rows).sum(1)
    # A token that another model found suspect is trusted if this one does not.
    cleared = np.where(kinds == TOKEN, model.screen.suspicion(x, labels) <= 1, kinds == TRUSTED)
    blank, pooled = model.token_model.has_blank(x) & ~cleared, kinds == POOL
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
