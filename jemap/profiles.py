"""What is known of each speaker: counts and sums, from which posteriors are worked out on demand."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from numbers import Real
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float

from jemap.adaptation import (
    classification,
    comparison,
    enrolment,
    export,
    normalising,
    removal,
    routing,
    saving,
)
from jemap.adaptation.classification import Verdicts
from jemap.adaptation.evidence import Evidence
from jemap.adaptation.settling import settle
from jemap.core.decision import Costs
from jemap.core.posterior import Posterior
from jemap.costs import class_probabilities, costs_of, named
from jemap.distributed import current
from jemap.errors import JemapError
from jemap.groups import Rows
from jemap.live import Live
from jemap.population import Population, correspondence, numbered_alike, require_model
from jemap.tables import arrow
from jemap.tables.cells import WHOLE, Cells
from jemap.tables.inputs import Context, as_ids, private, reusable
from jemap.tables.names import Ids, as_numpy
from jemap.tables.tokens import Soft, Tokens

ModelType = TypeVar("ModelType", bound=Population)
Result = TypeVar("Result")
_POSTERIOR_NUMBERS = 1 << 24  # in the means or variances that are solved for at once


class Profiles(Generic[ModelType]):
    """Speakers adapted to, in order of first appearance. A call that raises changes nothing.

    Threads may share them: each call sees and leaves them whole.

    Wherever a speaker or a session goes with each token, one id may stand for all. An unknown speaker gets the prior.
    Under `jax.distributed` all the processes update together, and each then holds its part of the speakers.
    """

    def __init__(
        self, model: ModelType, cells: Cells | None = None, origins: saving.Origins | None = None
    ) -> None:
        self._model, self.origins = model, saving.Origins(origins or {})
        self.origins.born = time.time_ns() if cells is None else None
        self.cells = cells or model.new_cells()
        self._latest: tuple[object, Posterior] | None = None

    def __len__(self) -> int:
        with self.cells.lock:
            return len(self.cells.rows)

    def __contains__(self, speaker: str | int) -> bool:
        with self._reading(speaker) as (_, cells):
            return bool((cells.find(as_ids(speaker, "speakers"))[:1] >= 0).any())

    def __repr__(self) -> str:
        return f"Profiles({len(self):,} speakers, {self.model!r})"

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy holds no spare room, and nothing of deleted speakers."""
        copy = self.with_model(self.model)
        return Profiles, (copy.model, copy.cells, copy.origins)

    @property
    def model(self) -> ModelType:
        return self._model

    @property
    def speakers(self) -> np.ndarray:
        return as_numpy(self._ids())

    @property
    def tokens(self) -> float:
        """The sum of all the counts."""
        with self.cells.lock:
            return self.cells.tokens

    @property
    def counts(self) -> Float[np.ndarray, "P C"]:
        """A suspect token counts in full here, and an unlabelled one is shared among the classes."""
        with self._reading(everyone := self._ids()) as (model, cells):
            rows = cells.find(everyone)
            return Evidence.of(model, cells, rows).counts(rows)

    @property
    def means(self) -> Float[np.ndarray, "P C D"]:
        """Every speaker's class means in a new session, in the model's coordinates. No memory goes on variances."""
        return self._everyone(variances=False).means

    @property
    def variances(self) -> Float[np.ndarray, "P C D D"]:
        """R_k: how uncertain those means are."""
        return self._everyone(variances=True).variances  # type: ignore[return-value]

    def posterior(self, speakers: Any = None, variances: bool = True) -> Posterior:
        """The means and variances of some speakers, or of all."""
        with self._steady():
            ids = self._ids() if speakers is None else arrow.whole(as_ids(speakers, "speakers"))
            return self._posterior(self.model, ids, variances)

    def chunks(self, variances: bool = False) -> Iterator[tuple[pa.Array, Posterior]]:
        """All the speakers' ids and posteriors, as many at a time as fit easily in memory."""
        return self._each(
            self.model,
            self._ids(),
            variances,
            lambda ids, found, rows: (ids, found.posterior(rows, variances)),
        )

    def export(self, normalise: str | None = None) -> pa.RecordBatchReader:
        """A stream of rows: speaker, covariates, label, count, and each mean and its 90% interval, in input units.

        `normalise` may be "log-mean" or "lobanov".
        """
        model, everyone = self.model, self._ids()
        normalising.require_possible(model, normalise)
        batches = self._each(model, everyone, True, partial(export.rows, model, normalise=normalise))
        return pa.RecordBatchReader.from_batches(export.schema(model, everyone.type), batches)

    def export_comparison(self, a: str | int, b: str | int) -> pa.RecordBatchReader:
        """A stream with a row for each speaker: class `a` less class `b`, and whether they are the same."""
        model, everyone = self.model, self._ids()
        first, second = (int(model.class_indices(as_ids(label, "the label"))[0]) for label in (a, b))
        if first == second:
            raise JemapError(f"a comparison needs two different classes, not {a!r} twice")
        batches = self._each(model, everyone, True, partial(comparison.rows, model, pair=(first, second)))
        return pa.RecordBatchReader.from_batches(comparison.schema(model, everyone.type), batches)

    def export_discounted(self) -> pa.RecordBatchReader:
        """A stream of the enrolled tokens that count for under half: speaker, label, trust, weight and features."""
        model, everyone = self.model, self._ids()
        schema = export.discounted_schema(model, everyone.type)

        def batches() -> Iterator[pa.RecordBatch]:
            for some in self._slices(_at_once(model, variances=True), everyone):
                with self._reading_as(model, some) as cells:
                    found = list(export.discounted(model, cells, cells.find(some)))
                yield from (pa.RecordBatch.from_arrays(columns, schema=schema) for columns in found)

        return pa.RecordBatchReader.from_batches(schema, batches())

    def to_frame(self, normalise: str | None = None) -> Any:
        """`export` as a pandas frame."""
        return export.as_frame(self.export(normalise))

    def compare(self, a: str | int, b: str | int) -> Any:
        """`export_comparison` as a pandas frame."""
        return export.as_frame(self.export_comparison(a, b))

    def discounted(self) -> Any:
        """`export_discounted` as a pandas frame."""
        return export.as_frame(self.export_discounted())

    def predict(self, x: Any, speakers: Any, *, sessions: Any = None, covariates: Any = None) -> np.ndarray:
        """Each token's likeliest class."""
        model, verdicts = self._classify(x, speakers, Context(sessions, None, covariates))
        return model.classes[arrow.to_numpy(verdicts.predicted.indices)]

    def predict_proba(
        self, x: Any, speakers: Any, *, sessions: Any = None, covariates: Any = None
    ) -> Float[np.ndarray, "N C"]:
        return self._classify(x, speakers, Context(sessions, None, covariates), probabilities=True)[
            1
        ].probabilities  # type: ignore[return-value]

    def decide(
        self,
        x: Any,
        speakers: Any,
        costs: Any = None,
        *,
        reject: float | None = None,
        sessions: Any = None,
        covariates: Any = None,
    ) -> np.ndarray:
        """Each token's class of least expected cost, or None where it costs least to decline.

        `costs` is {decision: {true class: cost}}, where one more decision may be "undecidable", or an
        array in the order of the classes. `reject` is the cost of declining if every error costs 1.
        """
        model, verdicts = self._classify(x, speakers, Context(sessions, None, covariates), costs, reject)
        return named(arrow.to_numpy(verdicts.predicted.indices, len(model.classes)), model.classes.tolist())

    def surprise(
        self, x: Any, labels: Any, speakers: Any, *, sessions: Any = None, covariates: Any = None
    ) -> Float[np.ndarray, " N"]:
        """The chance that a token of this speaker and class lies farther out: small for an outlier.

        For a token with no label, it is the chance that one of any class lies farther from them all.
        """
        with self._reading(speakers := reusable(speakers)) as (model, cells):
            if isinstance(
                (
                    tokens := model.tokens(x, labels, speakers, sessions=sessions, covariates=covariates)
                ).labels,
                Soft,
            ):
                raise JemapError("surprise needs a label for a token, or none, and not probabilities")
            return classification.surprise(model, cells, tokens)

    def classify(
        self,
        batches: Iterable[Tokens],
        costs: Any = None,
        reject: float | None = None,
        probabilities: bool = False,
    ) -> Iterator[Verdicts]:
        """The verdicts on each batch, in order, of a stream that may be larger than memory."""
        costs = costs_of((model := self.model).classes.tolist(), costs, reject)
        return self._classify_stream(model, batches, costs, probabilities)

    def update(
        self,
        x: Any,
        labels: Any,
        speakers: Any,
        weights: Any = None,
        *,
        sessions: Any = None,
        words: Any = None,
        covariates: Any = None,
    ) -> None:
        """Learn from more tokens, each counted `weights` times.

        `labels` has a class for each token, or None for one that is unlabelled; or it is None for
        all; or it is class probabilities, as a (tokens, C) matrix or a frame with a column a class.
        """
        # Lazily, so that bad input on one process is raised where the others hear of it.
        tokens = partial((model := self.model).tokens, sessions=sessions, words=words, covariates=covariates)
        self._enrol(model, map(tokens, [x], [labels], [speakers], [weights]))

    def enrol(self, batches: Iterable[Tokens]) -> None:
        """`update` from a stream that may be larger than memory."""
        self._enrol(self.model, map(private, batches))

    def remove(
        self,
        x: Any,
        labels: Any,
        speakers: Any,
        weights: Any = None,
        *,
        sessions: Any = None,
        words: Any = None,
        covariates: Any = None,
    ) -> None:
        """Take tokens back, as they were given, with their weights after any decay."""
        with self._changing(speakers := reusable(speakers)) as (model, cells):
            tokens = model.tokens(
                x, labels, speakers, weights, sessions=sessions, words=words, covariates=covariates
            )
            removal.remove(model, cells, list(enrolment.shares_of(model, [tokens])))

    def decay(self, factor: float, speakers: Any = None) -> None:
        """Multiply the weight of every token so far by `factor`, for some speakers or for all."""
        if not (isinstance(factor, Real) and 0 <= float(factor) <= 1):
            raise JemapError(f"the decay factor must be between 0 and 1, not {factor!r}")
        if speakers is None:
            return self._decay_all(factor)
        with self._changing(speakers := reusable(speakers)) as (_, cells):
            return cells.scale(factor, np.unique(cells.require(as_ids(speakers, "speakers"))))

    def delete(self, speakers: Any) -> None:
        """Forget speakers, so that nothing of them is in the next saved file."""
        with self._changing(speakers := reusable(speakers)) as (_, cells):
            cells.delete(cells.require(as_ids(speakers, "speakers")))

    def merge(self, other: Profiles) -> None:
        """Add another's evidence. The two must agree on classes, features and scale; this model stays."""
        self._mergeable(other)
        other = self.with_model(self.model) if other is self else other._in_memory()
        first, second = sorted((self, other), key=lambda one: id(one.cells.lock))
        with first._changing(None), second._changing(None):
            self._add(other.model, other.cells)
            self.origins = self.origins.joined(other.origins)

    def with_model(self, model: ModelType) -> Profiles[ModelType]:
        """A copy in memory under another model, such as a refit, with these classes, features and scale."""
        with (whole := self._in_memory())._changing(None):
            return Profiles(model, whole._copy(whole._ids(), require_model(model)), whole.origins)

    def subset(self, speakers: Any) -> Profiles[ModelType]:
        """A copy in memory of those of these speakers who have a profile."""
        cells = self._copy(as_ids(speakers, "speakers"), model := self.model)
        cells.hold_files(self._files())
        return Profiles(model, cells)

    def set_model(self, model: ModelType) -> None:
        """Go on under another model, such as a refit, with these classes, features and scale."""
        with self._changing(None) as (old, cells):
            if not numbered_alike(old, require_model(model)):
                moved = self._copy(self._ids(), model)
                moved.lock, self.cells = cells.lock, moved
            self._model = model

    def set_class_probs(self, class_probs: Any, speakers: Any = None) -> None:
        """Decide from now on with other class probabilities; see `Model.with_class_probs`.

        Given `speakers`, they are those speakers' own, in place of the model's. None then gives them the model's again.
        """
        with self._changing([] if speakers is None else (speakers := reusable(speakers))) as (model, cells):
            if speakers is None:
                return self.set_model(model.with_class_probs(class_probs))
            own = None if class_probs is None else class_probabilities(class_probs, model.classes.tolist())
            cells.require_held(ids := as_ids(speakers, "speakers"))
            if ids.null_count:
                raise JemapError("one of the speakers has no id")
            return cells.set_class_probs(
                np.unique(cells.require(ids) if own is None else cells.admit(ids)), own
            )

    def live(self, speaker: str | int, session: Any = None) -> Live:
        """One speaker, known or new, to score and learn from token by token."""
        return Live(self, speaker, session)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Store them, keeping any speakers of the file that they were not loaded with, and others' changes to it.

        Under `jax.distributed`, all the processes save together: one file, or each its `{process}`.
        """
        with self.cells.lock:
            saving.save(path, self.model, self.cells, self.origins)

    def knows(self, speakers: Any) -> Bool[np.ndarray, " N"]:
        """Whether each id has a profile, or has had one in this process."""
        with self._reading(ids := as_ids(speakers, "speakers")) as (_, cells):
            return cells.names.has(ids)

    # Where the profiles live. A store has its own versions of these.

    def _in_memory(self) -> Profiles[ModelType]:
        return self

    def _steady(self) -> AbstractContextManager:
        """Holds off changes, where that is cheap."""
        return self.cells.lock

    def _ids(self) -> pa.Array:
        with self.cells.lock:
            return self.cells.names.take(self.cells.rows)

    def _files(self) -> np.ndarray:
        return self.cells.files

    def _state(self) -> object:
        """Something that differs after any change."""
        return self.model, self.cells, self.cells.clock

    @contextmanager
    def _reading(self, speakers: Any) -> Iterator[tuple[ModelType, Cells]]:
        """The model, and cells that have at least those of these speakers who have a profile."""
        with self.cells.lock:
            yield self._model, self.cells

    @contextmanager
    def _changing(self, speakers: Any) -> Iterator[tuple[ModelType, Cells]]:
        with self.cells.lock:
            self.origins.settled(self.cells)
            yield self._model, self.cells

    def _decay_all(self, factor: float) -> None:
        with self._changing(None) as (_, cells):
            cells.scale(factor, cells.rows)

    def _enrol(self, model: ModelType, batches: Iterable[Tokens]) -> None:
        team, cells, shares = current(), self.cells, enrolment.shares_of(model, batches)
        with team.together():
            if team.size > 1:
                cells, shares = routing.own_part(cells, team), routing.routed(model, shares, team)
            new = enrolment.reduce(model, shares, cells)
        with self._changing(None):
            if team.size > 1:
                new.part, cells.lock, self.cells = cells.part, self.cells.lock, cells
            if len(self.cells.names) or model is not self._model or new.part != self.cells.part:
                self._add(model, new)
            else:
                new.files, new.lock, self.cells = self.cells.files, self.cells.lock, new

    def _classify_stream(
        self, model: ModelType, batches: Iterable[Tokens], costs: Costs, probabilities: bool
    ) -> Iterator[Verdicts]:
        return classification.classify_batches(model, self.cells, batches, costs, probabilities)

    # Written once, on top of those.

    def _classify(
        self,
        x: Any,
        speakers: Any,
        context: Context,
        costs: Any = None,
        reject: float | None = None,
        probabilities: bool = False,
    ) -> tuple[ModelType, Verdicts]:
        with self._reading(speakers := reusable(speakers)) as (model, cells):
            tokens = model.tokens(x, None, speakers, **context._asdict())
            costs = costs_of(model.classes.tolist(), costs, reject)
            return model, classification.classify(model, cells, tokens, costs, probabilities)

    def _mergeable(self, other: Profiles) -> Any:
        """Gives its model."""
        if not isinstance(other, Profiles):
            raise JemapError(f"profiles merge with only other profiles, not with a {type(other).__name__}")
        correspondence(theirs := other.model, ours := self.model)
        if len(theirs.classes) != len(ours.classes):
            correspondence(ours, theirs)
        return theirs

    def _add(self, theirs: Population, new: Cells) -> None:
        """Cells that were made under `theirs`."""
        with self._changing(speakers := new.names.take(new.rows)) as (model, cells):
            if new.part not in (WHOLE, cells.part):
                raise JemapError(
                    "those profiles are shared out among processes, and these are not: merge into those"
                )
            if cells.part != new.part:
                cells.require_held(speakers)
            cells.merge(new, *correspondence(theirs, model))
            if len(holders := new.loose.holders()):
                settle(model, cells, cells.names.find(new.names.take(holders)))

    def _copy(self, speakers: Ids, model: Population) -> Cells:
        """Their cells, as that model numbers its classes and features."""
        with self._reading(speakers) as (own, cells):
            return _renumbered(cells, speakers, own, model)

    @contextmanager
    def _reading_as(self, model: Population, speakers: Ids) -> Iterator[Cells]:
        """For work in several steps, between which the model may be replaced."""
        with self._reading(speakers) as (now, cells):
            yield cells if numbered_alike(now, model) else _renumbered(cells, speakers, now, model)

    def _slices(self, size: int, ids: pa.Array | None = None) -> Iterator[pa.Array]:
        ids = self._ids() if ids is None else ids
        return (ids[start : start + size] for start in range(0, len(ids), size))

    def _posterior(self, model: Population, ids: pa.Array, variances: bool) -> Posterior:
        shape = len(ids), *model.prior.noise.shape
        _require_memory(8 * math.prod(shape if variances else shape[:3]))
        whole, start = Posterior(np.empty(shape[:3]), np.empty(shape) if variances else None), 0
        for some in self._slices(_at_once(model, variances), ids):
            with self._reading_as(model, some) as cells:
                rows, places = np.unique_inverse(cells.find(some))
                found = Evidence.of(model, cells, rows).posterior(rows, variances)
            for array, part in zip(whole, found, strict=True):
                if part is not None and array is not None:
                    part.take(places, axis=0, out=array[start : start + len(some)], mode="clip")
            start += len(some)
        return whole

    def _each(
        self,
        model: Population,
        ids: pa.Array,
        variances: bool,
        result: Callable[[pa.Array, Evidence, Rows], Result],
    ) -> Iterator[Result]:
        """For those who still have a profile, as many at a time as fit easily in memory."""
        for some in self._slices(_at_once(model, variances), ids):
            with self._reading_as(model, some) as cells:
                if not (present := (rows := cells.find(some)) >= 0).any():
                    continue
                found = result(
                    some.filter(arrow.from_numpy(present)),
                    Evidence.of(model, cells, rows[present]),
                    rows[present],
                )
            yield found

    def _everyone(self, variances: bool) -> Posterior:
        """Remembered until the profiles change, so that `profiles.means[i]` in a loop solves once."""
        state, latest = self._state(), self._latest
        if latest is None or latest[0] != state or (variances and latest[1].variances is None):
            self._latest = latest = None  # to free its memory first
            self._latest = latest = state, self.posterior(None, variances)
            for array in latest[1][: 1 + variances]:
                array.flags.writeable = False  # type: ignore[union-attr]
        return latest[1]


def _renumbered(cells: Cells, speakers: Ids, old: Population, new: Population) -> Cells:
    rows, copy = np.unique(cells.find(speakers)), new.new_cells(cells.part)
    copy.merge(cells, *correspondence(old, new), only=rows[rows >= 0])
    return copy


def _at_once(model: Population, variances: bool) -> int:
    size = (model.prior.noise if variances else model.prior.mean).size
    return max(1, _POSTERIOR_NUMBERS // max(size, len(model.classes) * model.width))


def _require_memory(size: int) -> None:
    """The system would grant the array, and kill the process once it was filled."""
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise JemapError(
            f"the result for all speakers takes {size / 1e9:,.0f} GB, which is more than this machine's "
            "memory: use posterior(some_speakers), chunks() or export()"
        )
