"""All the evidence on a speaker: their cells, and their loose rows as these are weighed in the light of the rest."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jemap.adaptation.weighing import (
    NEGLIGIBLE,
    blocks,
    by_class,
    own_design,
    sittings_of,
    weighed,
    with_design,
    words_weighed,
)
from jemap.core import missing
from jemap.core.posterior import Posterior
from jemap.core.prior import Prior
from jemap.core.scoring import Table
from jemap.core.sessions import Others, shift_variance, typical_variance
from jemap.core.stats import Stats, add_by, offsets_of_design
from jemap.groups import Groups, Rows
from jemap.jobs import Known, Unlabelled, anywhere
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.keys import distinct, patterns, with_room
from jemap.tables.loose import UNNAMED, Loose, Ragged
from jemap.threads import serial_blas

Variance = Callable[[Table], float]


class Weighed(NamedTuple):
    """A row for each labelled loose row, and for each class of a sitting's unlabelled tokens."""

    owners: Int[np.ndarray, " L"]
    labels: Int[np.ndarray, " L"]
    sessions: Float[np.ndarray, " L"]
    given: Float[np.ndarray, " L"]  # the count before it was weighed
    guessed: Float[np.ndarray, " L"]  # after, if the tokens had no label
    counts: Float[np.ndarray, " L"]
    sums: Float[
        np.ndarray, "L D"
    ]  # less the offsets of tokens' covariates; NaN in the features that they lack

    def take(self, which: np.ndarray) -> "Weighed":
        return Weighed(*(column[which] for column in self))


class Evidence:
    """A speaker's weights are worked out when they are first needed, and kept until their profile changes.

    Whoever uses it holds the lock of its cells.
    """

    def __init__(self, model: Population, cells: Cells, twins: tuple[int, int] | None = None) -> None:
        """For `twins`, see `weighed`."""
        self.model, self.cells, self._twins = model, cells, twins
        # Each speaker's covariates: as they were given, and with a guess at those that were not.
        self._designs = np.zeros((0, 2, cells.design))
        self._weighed = Ragged(len(Weighed._fields) + model.prior.mean.shape[1] - 2)
        self._stamps = np.zeros(1, np.int64)

    @staticmethod
    def of(model: Population, cells: Cells, rows: Rows) -> "Evidence":
        """Ready for these distinct speakers."""
        if cells.evidence is None or cells.evidence.model is not model:
            cells.evidence = Evidence(model, cells)
        return cells.evidence.ready(rows)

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

    def design(self, rows: Rows, guessed: bool = True) -> Float[np.ndarray, "P Q"]:
        """Of the speakers' own covariates."""
        return self._designs[rows, int(guessed)] * (rows >= 0)[:, None]

    def has_tokens(self, rows: Rows) -> Bool[np.ndarray, " P"]:
        return (self.cells.loose.sizes(rows) > 0) | self.cells.counts(rows).any(1)

    def shifts(self, rows: Rows) -> Float[np.ndarray, "P C D"] | float:
        """What those add to their means. Counts and sums are without it."""
        effects = self.model.covariates
        return 0.0 if effects is None else np.tensordot(self.design(rows), effects.offsets, 1)

    def posterior(self, rows: Rows, variances: bool) -> Posterior:
        """In a new session."""
        model, found = self.model, self._rows(rows)
        stats = self._stats(rows, found)
        others = None if model.pools_sessions else self._others(rows, found, stats)
        solved = anywhere.solve(model.classifier, stats if others is None else others.stats, variances)
        means, spreads = solved if others is None else others.new_session(model.prior, solved)
        if spreads is not None and len(special := np.flatnonzero(self._are_special(rows, found))):
            spreads, each = spreads.copy(), np.arange(len(model.classes))
            spreads[special] = self.covariances(rows[special], each, each)
        return Posterior(means + self.shifts(rows) if model.covariates else means, spreads)

    def covariances(
        self, rows: Rows, first: Int[np.ndarray, " B"], second: Int[np.ndarray, " B"]
    ) -> Float[np.ndarray, "P B D D"]:
        """Between the means of pairs of classes in a new session, whatever is missing."""
        found, model = self._rows(rows), self.model
        precision, explained = self._information(rows, found).precision, np.ones((len(rows), 1, 1, 1))
        if not model.pools_sessions:
            others = self._others(rows, found, bare := self._bare_stats(rows, found))
            precision *= (others.stats.counts / np.maximum(bare.counts, 1e-300))[..., None, None]
            explained[:, 0, 0, 0] = others.explained
        result = np.empty((len(rows), len(first), *precision.shape[2:]))
        for some, prior, _ in self._by_prior(rows):
            before, after = (
                missing.covariances(prior, own, first, second) for own in (0 * precision[:1], precision[some])
            )
            result[some] = before + explained[some] * (after - before)
        return result

    def labelled_information(self, rows: Rows) -> missing.Information:
        found = self._rows(rows)
        return self._information(rows, found.take(found.guessed == 0))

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
        self._designs[rows[rows < len(self._designs)]] = 0

    def _counts_in(
        self, rows: Rows, sessions: Float[np.ndarray, " P"], variance: Variance
    ) -> Float[np.ndarray, "P C"]:
        (counts, _), others, carried = self._apart(rows, sessions, self._bare_stats)
        if others is not None:
            counts[carried] += others.worth(variance(self.model.table))
        return counts

    def _apart(
        self, rows: Rows, sessions: Float[np.ndarray, " P"], total: Callable[..., Stats]
    ) -> tuple[Stats, Others | None, Rows]:
        """Each session's own totals; and the other sessions of those speakers who have any, and which those are."""
        found = self._rows(rows)
        if self.model.pools_sessions:
            return total(rows, found), None, rows[:0]
        mine, unnamed = found.sessions == sessions[found.owners], sessions == UNNAMED
        own = total(rows, found.take(mine), unnamed)
        others = self._others(rows, rest := found.take(~mine), total(rows, rest, ~unnamed))
        carried = np.flatnonzero(others.stats.counts.any(1))
        return own, others.take(carried) if len(carried) else None, carried

    def _others(self, rows: Rows, found: Weighed, stats: Stats) -> Others:
        """Sessions of unequal sizes count as fewer, and the folded ones as very many."""
        first, places = distinct(found.owners, found.sessions)
        sizes = np.bincount(places, found.counts * (found.sessions > 0), len(first))
        named = np.bincount(found.owners, found.counts * (found.sessions != UNNAMED), len(rows))
        total = np.maximum(stats.counts.sum(1), named)
        squares = np.bincount(found.owners[first], sizes**2, len(rows)) + (total - named) ** 2
        assert self.model.carry_over is not None
        return Others.of(self.model.carry_over, stats, squares / np.maximum(total**2, 1e-300))

    def _stats(self, rows: Rows, found: Weighed, with_cells: np.ndarray | bool = True) -> Stats:
        """For a speaker some of whose tokens lack features, they are those that give the same means."""
        lacking = np.isnan(found.sums).any(1)
        stats = self._whole_stats(rows, found.take(~lacking) if lacking.any() else found, with_cells)
        if lacking.any():
            some, owners = np.unique_inverse(found.owners[lacking])
            heard = self._joined(rows[some], stats.take(some), found.take(lacking)._replace(owners=owners))
            stats.counts[some], stats.sums[some] = heard.as_stats(self.model.prior)
        return stats

    def _whole_stats(self, rows: Rows, found: Weighed, with_cells: np.ndarray | bool = True) -> Stats:
        stats = self.cells.stats(np.where(with_cells, rows, -1), self.model.projection)
        if len(cells := found.owners * self.cells.classes + found.labels):
            np.add.at(stats.counts.reshape(-1), cells, found.counts)
            add_by(stats.sums.reshape(-1, found.sums.shape[1]), cells, found.sums)
        if self.model.covariates:
            stats.sums[:] -= stats.counts[..., None] * self.shifts(rows)
        return stats

    def _information(self, rows: Rows, found: Weighed) -> missing.Information:
        lacking = np.isnan(found.sums).any(1)
        return self._joined(rows, self._whole_stats(rows, found.take(~lacking)), found.take(lacking))

    def _joined(self, rows: Rows, whole: Stats, lacking: Weighed) -> missing.Information:
        heard, shifts = (
            missing.Information.of(self.model.prior, whole),
            np.broadcast_to(self.shifts(rows), whole.sums.shape),
        )
        sums = lacking.sums - lacking.counts[:, None] * shifts[lacking[:2]]
        heard.hear(self.model.prior, lacking.owners, lacking.labels, lacking.counts, sums)
        return heard

    def _are_special(self, rows: Rows, found: Weighed) -> Bool[np.ndarray, " P"]:
        """Whether a feature or a covariate is missing."""
        return self._lacking(rows).any(1) | (
            np.bincount(found.owners, np.isnan(found.sums).any(1), len(rows)) > 0
        )

    def _lacking(self, rows: Rows) -> Bool[np.ndarray, "P Q"]:
        design, effects = self.design(rows, guessed=False), self.model.covariates
        return design > 0 if effects is None else effects.lacking(design)

    def _by_prior(self, rows: Rows) -> Iterator[tuple[Rows, Prior, Bool[np.ndarray, " Q"]]]:
        """Which speakers lack the same covariates, the prior that is that much wider, and those columns."""
        lacking, effects = self._lacking(rows), self.model.covariates
        first, places = distinct(patterns(np.where(lacking, np.nan, 0)))
        for place, columns in enumerate(lacking[first]):
            prior = (
                missing.widened(self.model.prior, effects.loadings(columns))
                if effects and columns.any()
                else self.model.prior
            )
            yield np.flatnonzero(places == place), prior, columns

    def _bare_stats(self, rows: Rows, found: Weighed, with_cells: np.ndarray | bool = True) -> Stats:
        """With no sums."""
        counts = self.cells.counts(np.where(with_cells, rows, -1))
        np.add.at(counts, found[:2], found.counts)
        return Stats(counts, np.zeros((*counts.shape, 0)))

    def _rows(self, rows: Rows) -> Weighed:
        owners, found = self._weighed.get(rows)
        return Weighed._make([owners, found[:, 0].astype(np.intp), *found.T[1:5], found[:, 5:]])

    def ready(self, rows: Rows) -> "Evidence":
        model, cells, rows = self.model, self.cells, rows[rows >= 0]
        self._stamps, self._designs = (
            with_room(array, len(cells.names) + 1) for array in (self._stamps, self._designs)
        )
        if not len(stale := rows[self._stamps[rows] != cells.stamps[rows]]):
            return self
        self.forget(stale)
        for some, loose in blocks(cells, stale):
            self._designs[some] = (design := own_design(model, len(some), loose))[:, None]
            sittings, loose = sittings_of(model, len(some), with_design(model, loose, design))
            speakers, labelled = some[sittings.owners], loose.take(loose.labels >= 0)
            with serial_blas():
                totals = weighed(model, cells, sittings.rows(some), labelled, self._twins)
            self._keep(speakers, labelled, 0 * labelled.weights, totals)
            if (loose.labels < 0).any() and self._twins is None:
                self._guess(speakers, sittings.sessions, words_weighed(model, loose.take(loose.labels < 0)))
        if model.covariates:
            self._guess_covariates(stale[self._lacking(stale).any(1)])
        self._stamps[stale] = cells.stamps[stale]
        return self

    def _keep(
        self, speakers: Rows, rows: Loose, guessed: np.ndarray, totals: Float[np.ndarray, "L 1+D"]
    ) -> None:
        if self.model.covariates:  # their owners' offsets are taken out later, along with those of the cells
            offsets, design = self.model.covariates.offsets, self.design(speakers[rows.owners])
            totals[:, 1:] += totals[:, :1] * offsets_of_design(offsets, design, rows.labels)
        columns = [
            rows.labels,
            rows.sessions,
            rows.weights * ~np.isnan(totals[:, 1:]).all(1),
            guessed,
            totals,
        ]
        self._weighed.add(speakers[rows.owners], np.column_stack(columns))

    def _guess(self, speakers: Rows, sessions: Float[np.ndarray, " S"], tokens: Loose) -> None:
        """Each sitting is judged in the light of the speaker's labelled tokens."""
        model, known = self.model, self.known(Groups.of(tokens.owners), speakers, sessions, shift_variance)
        unlabelled = Unlabelled(model.located(tokens.x), tokens.weights, tokens.sizes)
        if unlabelled.are_plain(model.prior.mean.shape[1]):
            (counts, sums), worth, _ = anywhere.guess_labels(model.guesser, known, unlabelled)
            which, labels = heard = np.nonzero(counts > NEGLIGIBLE * counts.sum(1, keepdims=True))
            first = tokens.take(known.speakers.order[known.speakers.starts[which]])
            pools, totals = (
                first._replace(labels=labels, weights=counts[heard]),
                np.column_stack([counts[heard], sums[heard]]),
            )
        else:
            pools, worth = by_class(model, known, tokens, np.ones(len(tokens.x), bool))
            totals = pools.weights[:, None] * np.column_stack(
                [pools.weights**0, model.adjusted(pools.x, pools.labels)]
            )
        totals *= worth[np.searchsorted(known.speakers.ids, pools.owners), None]
        self._keep(speakers, pools, totals[:, 0], totals)

    def _guess_covariates(self, rows: Rows) -> None:
        """With its posterior mean for a missing covariate, the usual prior gives the means of the wider one."""
        effects = self.model.covariates
        assert effects is not None
        for some, prior, columns in self._by_prior(rows):
            for part in np.array_split(
                rows[some], 1 + len(some) * prior.noise.size // missing.NUMBERS_AT_ONCE
            ):
                heard = self._information(part, self._rows(part))
                draws = np.tensordot(
                    heard.residual(missing.solve(prior, heard)), effects.loadings(columns), 2
                )
                self._designs[part, 1] += draws @ effects.spread.T * columns
