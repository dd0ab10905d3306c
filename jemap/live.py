"""Lasry & Stern's loop (section III-D): classify a token, take the user's feedback, update every class."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from jemap.adaptation.enrolment import require_summable
from jemap.adaptation.evidence import Evidence
from jemap.core.checks import as_floats
from jemap.core.decision import NO_LABEL, Costs, Judged, judge
from jemap.core.kalman import Belief, gains, initial_belief
from jemap.core.posterior import Posterior
from jemap.core.scoring import require_scored
from jemap.core.stats import Stats
from jemap.costs import costs_of, named
from jemap.errors import JemapError
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.inputs import as_ids, as_matrix, require_weights
from jemap.tables.loose import UNNAMED, group_keys


class Holder(Protocol):
    """What the loop needs of profiles."""

    def update(self, x: Any, labels: Any, speakers: Any, weights: Any, *, sessions: Any) -> None: ...

    def remove(self, x: Any, labels: Any, speakers: Any, weights: Any, *, sessions: Any) -> None: ...

    def _reading(self, speakers: Any) -> AbstractContextManager[tuple[Population, Cells]]: ...

    def _changing(self, speakers: Any) -> AbstractContextManager[tuple[Population, Cells]]: ...


class Live:
    """One session of one speaker. What it learns goes into their profile, and it follows other changes to that."""

    _model: Population
    _slots: dict[int, int]
    _seen: tuple[Any, Any, int]
    _belief: Belief
    _heard: Stats  # by the belief
    _loose: int  # rows of this speaker

    def __init__(self, profiles: Holder, speaker: str | int, session: Any = None) -> None:
        self.profiles, self.speaker, self.session = profiles, speaker, session
        self._id, given = (
            as_ids(speaker, "the speaker"),
            as_ids("" if session is None else session, "the session"),
        )
        if len(self._id) != 1 or self._id.null_count or len(given) != 1:
            raise JemapError(
                f"a live loop needs one speaker and one session, not {speaker!r} and {session!r}"
            )
        self._key, self._lock = group_keys(given, 1), threading.RLock()
        self._row, self._seen = -1, (None, None, 0)
        with self._current():
            pass

    @property
    def means(self) -> Float[np.ndarray, "C D"]:
        with self._current():
            return self._belief.means + self._shift

    @property
    def variances(self) -> Float[np.ndarray, "C D D"]:
        with self._current():
            return self._belief.variances.copy()

    def predict_proba(self, token: Any) -> Float[np.ndarray, " C"]:
        with self._current():
            return self._judge(token, Costs()).probabilities[0]

    def predict(self, token: Any) -> Any:
        """The likeliest class."""
        with self._current():
            return self._classes[self._judge(token, Costs()).decision[0]]

    def decide(self, token: Any, costs: Any = None, *, reject: float | None = None) -> Any:
        """As `Profiles.decide`."""
        with self._current():
            return named(self._judge(token, costs_of(self._classes, costs, reject)).decision, self._classes)[
                0
            ]

    def observe(self, token: Any, label: str | int | None, weight: float = 1.0) -> None:
        """Learn from a token, which may have no label."""
        if np.ndim(weight):
            raise JemapError("a live loop takes one weight a token")
        require_weights(given := as_floats("the weight", weight), "the weight")
        require_summable(given)
        with self.profiles._changing(self._id) as (model, cells), self._lock:
            if model is not self._model:
                self._catch_up(model, cells)
            index, x = self._index(label), self._rescale(token, to_sum=True)
            bare = not (
                model.covariates or (model.columns.word and hasattr(token, "keys")) or np.isnan(x.sum())
            )
            plain = bare and index >= 0 and self._key[0] == UNNAMED
            if plain and (model.token_model is None or model.screen.suspicion(x, np.array([index]))[0] <= 1):
                return self._add(cells, index, np.append(weight, weight * x))
        return self.profiles.update(self._as_rows(token), label, self._id, weight, sessions=self.session)

    def retract(self, token: Any, label: str | int | None, weight: float = 1.0) -> None:
        """Take back a token that was given this label."""
        self._index(label), self._matrix(token)  # which check them
        self.profiles.remove(self._as_rows(token), label, self._id, weight, sessions=self.session)

    def ask(self) -> Any:
        """The class of which one more token would most reduce the uncertainty of all the means."""
        with self._current():
            return self._classes[gains(self._belief, self._model.prior.noise).argmax()]

    def __repr__(self) -> str:
        return f"Live(speaker {self.speaker!r}, {self._model!r})"

    def _judge(self, token: Any, costs: Costs) -> Judged:
        x, scorer = self._model.project(self._rescale(token)), self._model.classifier.scorer
        if effects := self._model.covariates:
            given = self._model.design(self._model.tokens(self._as_rows(token), None, self._id))
            x = np.column_stack([x, np.where(effects.of_speaker & self._has_tokens, self._design, given)])
        belief, counts = self._belief, self._heard.counts
        found = Posterior(belief.means, belief.variances if scorer.rule.exact else None)
        predictive, temper = (
            scorer.rule.predictive(counts, found),
            scorer.tokens.temper(counts, self._guessed),
        )
        with np.errstate(over="ignore", invalid="ignore"):
            judged = judge(scorer, costs, (predictive, temper, self._class_probs), x, np.array([NO_LABEL]))
        require_scored(judged.probability)
        return judged

    def _add(self, cells: Cells, index: int, totals: Float[np.ndarray, " 1+D_in"]) -> None:
        """A trusted token goes straight to its cell and, unless it changes the weight of loose ones, to the belief."""
        if (current := self._seen == self._state(self._model, cells)) and not self._loose:
            self._hear(index, totals[0], self._model.project(totals[1:]))
        if self._row < 0 or not current:
            self._row, self._slots = int(cells.admit(self._id)[0]), {}
        if index not in self._slots:
            self._slots[index] = cells.slots(np.array([self._row]), np.array([index]))[0]
        cells.totals[self._slots[index]] += totals
        cells.touch(self._row)
        self._seen = (
            self._state(self._model, cells) if current and not self._loose else (self._model, None, 0)
        )

    def _hear(self, index: int, count: float, total: Float[np.ndarray, " D"]) -> None:
        self._belief = self._belief.hear(self._model.prior.noise, index, count, total)
        self._heard.counts[index] += count
        self._heard.sums[index] += total

    @contextmanager
    def _current(self) -> Iterator[None]:
        with self.profiles._reading(self._id) as (model, cells), self._lock:
            if self._seen != self._state(model, cells):
                self._catch_up(model, cells)
            yield

    def _state(self, model: Population, cells: Cells) -> tuple[Any, Any, int]:
        """Something that changes whenever this speaker's evidence does."""
        known = self._row >= 0 and cells is self._seen[1]
        return model, cells, cells.stamps[self._row] if known else cells.clock

    def _catch_up(self, model: Population, cells: Cells) -> None:
        """Hear what has changed in each class. Taking much back would lose precision, so that starts from the prior."""
        evidence = Evidence.of(model, cells, rows := cells.find(self._id))
        (counts,), (sums,) = evidence.in_session(rows, self._key)
        if model is not self._seen[0] or (counts < 0.8 * self._heard.counts).any():
            self._model, self._classes = model, model.classes.tolist()
            self._indices = {label: index for index, label in enumerate(self._classes)}
            self._belief, self._heard = initial_belief(model.prior), Stats(0 * counts, 0 * sums)
        changes = Stats(counts, sums).plus(self._heard.times(-1))
        for label in np.flatnonzero((changes.counts != 0) | changes.sums.any(1)).tolist():
            self._hear(label, changes.counts[label], changes.sums[label])
        self._heard, self._guessed = Stats(counts, sums), evidence.guessed(rows, self._key)[0]
        self._loose, (self._class_probs,) = (
            cells.loose.sizes(rows)[0],
            cells.own_class_probs(rows, model.class_probs),
        )
        self._design, self._shift = (
            evidence.design(rows),
            np.broadcast_to(evidence.shifts(rows), sums[None].shape)[0],
        )
        self._has_tokens = model.covariates is not None and evidence.has_tokens(rows)[0]
        self._row, self._slots = int(rows[0]), {}
        self._seen = model, cells, cells.stamps[self._row] if self._row >= 0 else cells.clock

    def _index(self, label: Any) -> int:
        if label is None:
            return NO_LABEL
        if not isinstance(label, str | int | np.integer | np.bool_):
            raise JemapError("a live loop takes one label a token; profiles.update takes other kinds")
        if label in self._indices:
            return self._indices[label]
        return int(self._model.class_indices(as_ids(label, "the label"))[0])

    def _as_rows(self, token: Any) -> Any:
        """A matrix or a frame, which may hold the word and covariates too."""
        if hasattr(token, "keys") and not hasattr(token, "columns") and self._model.columns.features:
            return {name: [value] for name, value in token.items()}  # a record, or a row of a frame
        return as_floats("features", token)[None] if np.ndim(token) == 1 else token

    def _matrix(self, token: Any) -> Float[np.ndarray, "1 D_in"]:
        matrix, _ = as_matrix(self._as_rows(token), self._model.columns.features)
        if len(matrix) != 1:
            raise JemapError(f"a live loop takes one token at a time, not {len(matrix)}")
        return matrix

    def _rescale(self, token: Any, to_sum: bool = False) -> Float[np.ndarray, "1 D_in"]:
        return self._model.rescale(self._matrix(token).astype(np.float64), lambda _: "the token", to_sum)
