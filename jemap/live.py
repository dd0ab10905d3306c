"""Lasry & Stern's loop (section III-D): classify a token, take the user's feedback, update every class."""

from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from jemap.adaptation.enrolment import require_summable
from jemap.adaptation.saving import Origins
from jemap.core.checks import as_floats
from jemap.core.kalman import Belief, gains, initial_belief
from jemap.core.posterior import Posterior
from jemap.core.scoring import probabilities, require_scored, scores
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

    def remove(self, x: Any, labels: Any, speakers: Any, weights: Any = None) -> None: ...


class Live:
    """One speaker of some profiles. What it learns goes into them, and it follows other changes to them."""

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
        model = self.profiles.model
        x, rule = model.project(self._rescale(token)), model.classifier.rule
        with self._lock:
            belief = self._current()
            variances = belief.variances if rule.exact else None
            predictive = rule.predictive(self._counts, Posterior(belief.means, variances))
        found = probabilities(scores(rule, predictive, x).log_density, model.class_probs)[0]
        require_scored(found)
        return found

    def predict(self, token: Any) -> Any:
        """The likeliest class."""
        return self._classes[self.predict_proba(token).argmax()]

    def decide(self, token: Any, costs: Any = None, *, reject: float | None = None) -> Any:
        """As `Profiles.decide`."""
        decision = costs_of(self._classes, costs, reject).decide(self.predict_proba(token)[None])
        return named(decision, self._classes)[0]

    def observe(self, token: Any, label: str | int, weight: float = 1.0) -> None:
        """Learn from a token."""
        index, total = self._index(label), self._rescale(token, to_sum=True)[0]
        if np.ndim(weight):
            raise JemapError("a live loop takes one weight a token")
        require_weights(given := as_floats("the weight", weight), "the weight")
        require_summable(given)
        with self._lock:
            self._hear(index, weight, weight * total)

    def _hear(self, index: int, weight: float, total: Float[np.ndarray, " D_in"]) -> None:
        cells, model = self.profiles.cells, self.profiles.model
        self.profiles.origins.settled(cells)
        self._belief = self._current().hear(model.prior.noise, index, weight, model.project(total))
        self._counts[index] += weight
        if self._row < 0:
            self._row = int(cells.admit(self._id)[0])
        if index not in self._slots:
            self._slots[index] = cells.slots(np.array([self._row]), np.array([index]))[0]
        cells.totals[self._slots[index]] += np.concatenate([[weight], total])
        cells.touch(self._row)
        self._seen = self._state()

    def retract(self, token: Any, label: str | int, weight: float = 1.0) -> None:
        """Take back a token that was given this label."""
        self._index(label)
        self.profiles.remove(self._matrix(token), label, self._id, weight)

    def ask(self) -> Any:
        """The class of which one more token would most reduce the uncertainty of all the means."""
        with self._lock:
            return self._classes[gains(self._current(), self.profiles.model.prior.noise).argmax()]

    def __repr__(self) -> str:
        return f"Live(speaker {self.speaker!r}, {self.profiles.model!r})"

    def _current(self) -> Belief:
        if self._seen != self._state():
            self._catch_up()
        return self._belief

    def _state(self) -> tuple[Any, ...]:
        """Something that changes whenever this speaker's profile does."""
        cells = self.profiles.cells
        return cells, cells.clock if self._row < 0 else cells.stamps[self._row]

    def _catch_up(self) -> None:
        """Start again from the prior. That is also how a token is taken back, as downdates lose precision."""
        model, cells = self.profiles.model, self.profiles.cells
        rows = cells.find(self._id)
        counts, sums = cells.stats(rows, model.projection)
        belief = initial_belief(model.prior)
        for label in np.flatnonzero(counts[0]):
            belief = belief.hear(model.prior.noise, int(label), counts[0, label], sums[0, label])
        self._belief, self._counts = belief, counts[0]
        self._row = int(rows[0])
        self._slots.clear()
        self._seen = self._state()

    def _index(self, label: Any) -> int:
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
