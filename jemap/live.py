"""Lasry & Stern's loop (section III-D): classify a token, take the user's feedback, update every class."""

from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from jemap.adaptation.enrolment import require_summable
from jemap.adaptation.saving import Origins
from jemap.adaptation.weighing import Evidence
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


class Holder(Protocol):
    """What the loop needs of profiles."""

    cells: Cells
    origins: Origins

    @property
    def model(self) -> Population: ...

    def update(self, x: Any, labels: Any, speakers: Any, weights: Any = None) -> None: ...

    def remove(self, x: Any, labels: Any, speakers: Any, weights: Any = None) -> None: ...


class Live:
    """One speaker of some profiles. What it learns goes into them, and it follows other changes to them."""

    _belief: Belief
    _heard: Stats  # by the belief
    _loose: int  # tokens of this speaker
    _seen: tuple[Any, ...]

    def __init__(self, profiles: Holder, speaker: str | int) -> None:
        self.profiles, self.speaker = profiles, speaker
        self._id = as_ids(speaker, "the speaker")
        if len(self._id) != 1 or self._id.null_count:
            raise JemapError(f"a live loop needs one speaker, not {speaker!r}")
        self._classes = profiles.model.classes.tolist()
        self._indices = {label: index for index, label in enumerate(self._classes)}
        self._row = -1
        self._slots: dict[int, int] = {}
        self._lock = profiles.cells.lock
        with self._lock:
            self._restart()
            self._catch_up()

    @property
    def means(self) -> Float[np.ndarray, "C D"]:
        with self._lock:
            return self._current().means.copy()

    @property
    def variances(self) -> Float[np.ndarray, "C D D"]:
        with self._lock:
            return self._current().variances.copy()

    def predict_proba(self, token: Any) -> Float[np.ndarray, " C"]:
        return self._judge(token, Costs()).probabilities[0]

    def predict(self, token: Any) -> Any:
        """The likeliest class."""
        return self._classes[self.predict_proba(token).argmax()]

    def decide(self, token: Any, costs: Any = None, *, reject: float | None = None) -> Any:
        """As `Profiles.decide`."""
        return named(self._judge(token, costs_of(self._classes, costs, reject)).decision, self._classes)[0]

    def observe(self, token: Any, label: str | int | None, weight: float = 1.0) -> None:
        """Learn from a token, which may have no label."""
        model, index, x = self.profiles.model, self._index(label), self._rescale(token, to_sum=True)
        if np.ndim(weight):
            raise JemapError("a live loop takes one weight a token")
        require_weights(given := as_floats("the weight", weight), "the weight")
        require_summable(given)
        trusted = index >= 0 and (
            model.token_model is None or model.screen.suspicion(x, np.array([index]))[0] <= 1
        )
        with self._lock:
            if trusted:
                self._add(index, np.append(weight, weight * x))
            else:
                self.profiles.update(self._matrix(token), label, self._id, weight)

    def retract(self, token: Any, label: str | int | None, weight: float = 1.0) -> None:
        """Take back a token that was given this label."""
        self._index(label)
        self.profiles.remove(self._matrix(token), label, self._id, weight)

    def ask(self) -> Any:
        """The class of which one more token would most reduce the uncertainty of all the means."""
        with self._lock:
            return self._classes[gains(self._current(), self.profiles.model.prior.noise).argmax()]

    def __repr__(self) -> str:
        return f"Live(speaker {self.speaker!r}, {self.profiles.model!r})"

    def _judge(self, token: Any, costs: Costs) -> Judged:
        x, scorer = self.profiles.model.project(self._rescale(token)), self.profiles.model.classifier.scorer
        with self._lock:
            belief, counts = self._current(), self._heard.counts
            predictive = scorer.rule.predictive(
                counts, Posterior(belief.means, belief.variances if scorer.rule.exact else None)
            )
            speaker = predictive, scorer.tokens.temper(counts, self._guessed)
        with np.errstate(over="ignore", invalid="ignore"):
            found = judge(scorer, costs, speaker, x, np.array([NO_LABEL]))
        require_scored(found.probability)
        return found

    def _add(self, index: int, totals: Float[np.ndarray, " 1+D_in"]) -> None:
        """A trusted token goes straight to its cell and, unless it changes the weight of loose ones, to the belief."""
        cells = self.profiles.cells
        if (current := self._seen == self._state()) and not self._loose:
            self._hear(index, totals[0], self.profiles.model.project(totals[1:]))
        self.profiles.origins.settled(cells)
        if self._row < 0 or not current:
            self._row, self._slots = int(cells.admit(self._id)[0]), {}
        if index not in self._slots:
            self._slots[index] = cells.slots(np.array([self._row]), np.array([index]))[0]
        cells.totals[self._slots[index]] += totals
        cells.touch(self._row)
        if current and not self._loose:
            self._seen = self._state()

    def _hear(self, index: int, count: float, total: Float[np.ndarray, " D"]) -> None:
        self._belief = self._belief.hear(self.profiles.model.prior.noise, index, count, total)
        self._heard.counts[index] += count
        self._heard.sums[index] += total

    def _current(self) -> Belief:
        if self._seen != self._state():
            self._catch_up()
        return self._belief

    def _state(self) -> tuple[Any, ...]:
        """Something that changes whenever this speaker's evidence does."""
        cells = self.profiles.cells
        return self.profiles.model, cells, cells.clock if self._row < 0 else cells.stamps[self._row]

    def _restart(self) -> None:
        prior = self.profiles.model.prior
        self._belief, self._heard = (
            initial_belief(prior),
            Stats(np.zeros(len(prior.mean)), np.zeros(prior.mean.shape)),
        )

    def _catch_up(self) -> None:
        """Hear what has changed in each class. Taking much back would lose precision, so that starts from the prior."""
        cells = self.profiles.cells
        evidence = Evidence.of(self.profiles.model, cells, rows := cells.find(self._id))
        (counts,), (sums,) = evidence.stats(rows)
        if (counts < 0.8 * self._heard.counts).any():
            self._restart()
        changes = Stats(counts, sums).plus(self._heard.times(-1))
        for label in np.flatnonzero((changes.counts != 0) | changes.sums.any(1)).tolist():
            self._hear(label, changes.counts[label], changes.sums[label])
        self._heard, self._guessed, self._loose = (
            Stats(counts, sums),
            evidence.guessed(rows)[0],
            cells.loose.sizes(rows)[0],
        )
        self._row, self._slots = int(rows[0]), {}
        self._seen = self._state()

    def _index(self, label: Any) -> int:
        if label is None:
            return NO_LABEL
        if not isinstance(label, str | int | np.integer | np.bool_):
            raise JemapError("a live loop takes one label a token; profiles.update takes other kinds")
        if label in self._indices:
            return self._indices[label]
        return int(self.profiles.model.class_indices(as_ids(label, "the label"))[0])

    def _matrix(self, token: Any) -> Float[np.ndarray, "1 D_in"]:
        if hasattr(token, "keys") and not hasattr(token, "columns") and self.profiles.model.columns.features:
            token = {name: [value] for name, value in token.items()}  # a record, or a row of a frame
        elif np.ndim(token) == 1:
            token = as_floats("features", token)[None]
        matrix, _ = as_matrix(token, self.profiles.model.columns.features)
        if len(matrix) != 1:
            raise JemapError(f"a live loop takes one token at a time, not {len(matrix)}")
        return matrix

    def _rescale(self, token: Any, to_sum: bool = False) -> Float[np.ndarray, "1 D_in"]:
        return self.profiles.model.rescale(
            self._matrix(token).astype(np.float64), lambda _: "the token", to_sum
        )
