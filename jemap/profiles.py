"""What is known of each speaker: counts and sums, from which posteriors are worked out on demand."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.adaptation import classification, enrolment, export, removal, routing, saving
from jemap.adaptation.classification import Verdicts
from jemap.adaptation.settling import settle
from jemap.adaptation.weighing import Evidence
from jemap.core.decision import Costs
from jemap.core.posterior import Posterior
from jemap.costs import costs_of, named
from jemap.distributed import current
from jemap.errors import JemapError
from jemap.groups import Rows
from jemap.jobs import anywhere
from jemap.live import Live
from jemap.population import Population, correspondence
from jemap.tables import arrow
from jemap.tables.cells import WHOLE, Cells
from jemap.tables.inputs import as_ids, private
from jemap.tables.names import as_numpy
from jemap.tables.tokens import Soft, Tokens

ModelType = TypeVar("ModelType", bound=Population)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Method = Callable[Concatenate[Any, Arguments], Result]
_POSTERIOR_NUMBERS = 1 << 24  # in the means or variances that are solved for at once


def _locked(method: Method[Arguments, Result]) -> Method[Arguments, Result]:
    @wraps(method)
    def locked(self: Profiles, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with self.cells.lock:
            return method(self, *arguments, **options)

    return locked


class Profiles(Generic[ModelType]):
    """Speakers adapted to, in order of first appearance. A call that raises changes nothing.

    Threads may share them: each call sees and leaves them whole.

    Wherever a speaker goes with each token, one id may stand for all. An unknown speaker gets the prior.
    Under `jax.distributed` all the processes update together, and each then holds its part of the speakers.
    """

    def __init__(
        self, model: ModelType, cells: Cells | None = None, origins: saving.Origins | None = None
    ) -> None:
        self.model, self.origins = model, saving.Origins(origins or {})
        self.origins.born = time.time_ns() if cells is None else None
        self.cells = cells or Cells(len(model.classes), model.width)
        self._latest: tuple[tuple[Population, Cells, int], Posterior] | None = None

    @_locked
    def __len__(self) -> int:
        return len(self.cells.rows)

    @_locked
    def __contains__(self, speaker: str | int) -> bool:
        return bool(self.cells.find(as_ids(speaker, "speakers"))[0] >= 0)

    def __repr__(self) -> str:
        return f"Profiles({len(self):,} speakers, {self.model!r})"

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy holds no spare room, and nothing of deleted speakers."""
        copy = self.with_model(self.model)
        return Profiles, (copy.model, copy.cells, copy.origins)

    @property
    @_locked
    def speakers(self) -> np.ndarray:
        return as_numpy(self.cells.names.take(self.cells.rows))

    @property
    @_locked
    def tokens(self) -> float:
        """The sum of all the counts."""
        return self.cells.tokens

    @property
    @_locked
    def counts(self) -> Float[np.ndarray, "P C"]:
        """A suspect token counts in full here, and an unlabelled one is shared among the classes."""
        rows = self.cells.rows
        return Evidence.of(self.model, self.cells, rows).counts(rows, weighed=False)

    @property
    def means(self) -> Float[np.ndarray, "P C D"]:
        """Every speaker's class means, in the model's coordinates. No memory goes on variances."""
        return self._everyone(variances=False).means

    @property
    def variances(self) -> Float[np.ndarray, "P C D D"]:
        """R_k: how uncertain those means are."""
        return self._everyone(variances=True).variances  # type: ignore[return-value]

    @_locked
    def posterior(self, speakers: Any = None, variances: bool = True) -> Posterior:
        """The means and variances of some speakers, or of all."""
        if speakers is not None:
            rows, places = np.unique(self.cells.find(as_ids(speakers, "speakers")), return_inverse=True)
            means, spreads = self._solve(rows, variances)[2]
            return Posterior(means[places], None if spreads is None else spreads[places])
        chunks = self._chunked(variances)
        if len(chunks) == 1:
            return self._solve(chunks[0], variances)[2]
        shape = len(self), *self.model.prior.noise.shape
        _require_memory(8 * math.prod(shape if variances else shape[:3]))
        whole, start = Posterior(np.empty(shape[:3]), np.empty(shape) if variances else None), 0
        for rows in chunks:
            for array, part in zip(whole, self._solve(rows, variances)[2], strict=True):
                if array is not None:
                    array[start : start + len(rows)] = part
            start += len(rows)
        return whole

    def chunks(self, variances: bool = False) -> Iterator[tuple[pa.Array, Posterior]]:
        """All the speakers' ids and posteriors, as many at a time as fit easily in memory."""
        for rows in self._chunked(variances):
            yield self._solve(rows, variances)[::2]

    def export(self) -> pa.RecordBatchReader:
        """A stream of rows: speaker, label, count, and each mean and its 90% interval, in input units."""

        def batches() -> Iterator[pa.RecordBatch]:
            for rows in self._chunked(variances=True):
                speakers, counts, (means, variances) = self._solve(rows, variances=True)
                assert variances is not None
                yield export.rows(self.model, speakers, counts, means, variances)

        return pa.RecordBatchReader.from_batches(export.schema(self.model, self.cells.names.type), batches())

    def to_frame(self) -> Any:
        """`export` as a pandas frame."""
        return _as_frame(self.export())

    def predict(self, x: Any, speakers: Any) -> np.ndarray:
        """Each token's likeliest class."""
        return self.model.classes[arrow.to_numpy(self._classify(x, speakers, Costs()).predicted.indices)]

    def predict_proba(self, x: Any, speakers: Any) -> Float[np.ndarray, "N C"]:
        return self._classify(x, speakers, Costs(), probabilities=True).probabilities  # type: ignore[return-value]

    def decide(self, x: Any, speakers: Any, costs: Any = None, *, reject: float | None = None) -> np.ndarray:
        """Each token's class of least expected cost, or None where it costs least to decline.

        `costs` is {decision: {true class: cost}}, where one more decision may be "undecidable", or an
        array in the order of the classes. `reject` is the cost of declining if every error costs 1.
        """
        classes = self.model.classes.tolist()
        predicted = self._classify(x, speakers, costs_of(classes, costs, reject)).predicted
        return named(arrow.to_numpy(predicted.indices, len(classes)), classes)

    def surprise(self, x: Any, labels: Any, speakers: Any) -> Float[np.ndarray, " N"]:
        """The chance that a token of this speaker and class lies farther out: small for an outlier.

        For a token with no label, it is the chance that one of any class lies farther from them all.
        """
        if isinstance((tokens := self.model.tokens(x, labels, speakers)).labels, Soft):
            raise JemapError("surprise needs a label for a token, or none, and not probabilities")
        return classification.surprise(self.model, self.cells, tokens)

    def discounted(self) -> Any:
        """The enrolled tokens that count for under half, as a pandas frame: speaker, label, trust and the features."""
        with self.cells.lock:
            return _as_frame(export.discounted(self.model, self.cells))

    def classify(
        self,
        batches: Iterable[Tokens],
        costs: Any = None,
        reject: float | None = None,
        probabilities: bool = False,
    ) -> Iterator[Verdicts]:
        """The verdicts on each batch, in order, of a stream that may be larger than memory."""
        costs = costs_of(self.model.classes.tolist(), costs, reject)
        return classification.classify_batches(self.model, self.cells, batches, costs, probabilities)

    def update(self, x: Any, labels: Any, speakers: Any, weights: Any = None) -> None:
        """Learn from more tokens, each counted `weights` times.

        `labels` has a class for each token, or None for one that is unlabelled; or it is None for
        all; or it is class probabilities, as a (tokens, C) matrix or a frame with a column a class.
        """
        # Lazily, so that bad input on one process is raised where the others hear of it.
        self._enrol(map(self.model.tokens, [x], [labels], [speakers], [weights]))

    def enrol(self, batches: Iterable[Tokens]) -> None:
        """`update` from a stream that may be larger than memory."""
        self._enrol(map(private, batches))

    def remove(self, x: Any, labels: Any, speakers: Any, weights: Any = None) -> None:
        """Take tokens back, as they were given, with their weights after any decay."""
        shares = list(enrolment.shares_of(self.model, [self.model.tokens(x, labels, speakers, weights)]))
        with self._changing():
            removal.remove(self.model, self.cells, shares)

    def decay(self, factor: float) -> None:
        """Multiply the weight of every token so far by `factor`."""
        if not 0 <= factor <= 1:
            raise JemapError(f"the decay factor must be between 0 and 1, not {factor}")
        with self._changing():
            self.cells.scale(factor)

    def delete(self, speakers: Any) -> None:
        """Forget speakers, so that nothing of them is in the next saved file."""
        with self._changing():
            self.cells.delete(self.cells.require(as_ids(speakers, "speakers")))

    def merge(self, other: Profiles) -> None:
        """Add another's evidence. The two must agree on classes, features and scale; this model stays."""
        if not isinstance(other, Profiles):
            raise JemapError(f"profiles merge with only other profiles, not with a {type(other).__name__}")
        relabel, features = correspondence(other.model, self.model)
        if len(other.model.classes) != len(self.model.classes):
            correspondence(self.model, other.model)
        if other.cells.part not in (WHOLE, self.cells.part):
            raise JemapError(
                "those profiles are shared out among processes, and these are not: merge into those"
            )
        with ExitStack() as both:
            for profiles in sorted((self, other), key=lambda one: id(one.cells.lock)):  # in one order
                both.enter_context(profiles._changing())
            _require_held(self.cells, other.cells)
            self.cells.merge(other.cells, relabel, features)
            self.origins = self.origins.joined(other.origins)
            self._settle(other.cells)

    @_locked
    def with_model(self, model: ModelType) -> Profiles[ModelType]:
        """A copy under another model, such as a refit, with these classes, features and scale."""
        if not isinstance(model, Population):
            raise JemapError(f"with_model needs a Model, not a {type(model).__name__}")
        moved = Profiles(
            model, Cells(len(model.classes), model.width, self.cells.part), self.origins.settled(self.cells)
        )
        moved.cells.merge(self.cells, *correspondence(self.model, model))
        return moved

    @_locked
    def set_class_probs(self, class_probs: Any) -> None:
        """Decide from now on with other class probabilities; see `Model.with_class_probs`."""
        self.model = self.model.with_class_probs(class_probs)

    def live(self, speaker: str | int) -> Live:
        """One speaker, known or new, to score and learn from token by token."""
        return Live(self, speaker)

    @_locked
    def save(self, path: str | os.PathLike[str]) -> None:
        """Store them, keeping any speakers of the file that they were not loaded with, and others' changes to it.

        Under `jax.distributed`, all the processes save together: one file, or each its `{process}`.
        """
        saving.save(path, self.model, self.cells, self.origins)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self.cells.lock:
            self.origins.settled(self.cells)
            yield

    def _enrol(self, batches: Iterable[Tokens]) -> None:
        team, cells, shares = current(), self.cells, enrolment.shares_of(self.model, batches)
        with team.together():
            if team.size > 1:
                cells, shares = routing.own_part(cells, team), routing.routed(self.model, shares, team)
            new = enrolment.reduce(self.model, shares, cells)
        with self._changing():
            if team.size == 1:
                _require_held(cells := self.cells, new)
            if len(cells.names):
                cells.merge(new)
            else:
                new.part, new.files, cells = cells.part, cells.files, new
            cells.lock, self.cells = self.cells.lock, cells
            if cells is not new:
                self._settle(new)

    def _settle(self, added: Cells) -> None:
        if len(holders := added.loose.holders()):
            settle(self.model, self.cells, self.cells.names.find(added.names.take(holders)))

    def _classify(self, x: Any, speakers: Any, costs: Costs, probabilities: bool = False) -> Verdicts:
        tokens = self.model.tokens(x, None, speakers)
        return classification.classify(self.model, self.cells, tokens, costs, probabilities)

    @_locked
    def _solve(self, rows: Rows, variances: bool) -> tuple[pa.Array, Float[np.ndarray, "P C"], Posterior]:
        """The ids of those who have a profile, and everyone's counts and posteriors."""
        ids, evidence = self.cells.names.take(rows[rows >= 0]), Evidence.of(self.model, self.cells, rows)
        found = anywhere.solve(self.model.classifier, evidence.stats(rows), variances)
        return ids, evidence.counts(rows, weighed=False), found

    @_locked
    def _chunked(self, variances: bool) -> list[Rows]:
        size = (self.model.prior.noise if variances else self.model.prior.mean).size
        rows, step = self.cells.rows, max(1, _POSTERIOR_NUMBERS // size)
        return [rows[start : start + step] for start in range(0, len(rows), step)]

    @_locked
    def _everyone(self, variances: bool) -> Posterior:
        """Remembered until the profiles change, so that `profiles.means[i]` in a loop solves once."""
        state = self.model, self.cells, self.cells.clock
        if self._latest is None or self._latest[0] != state or (variances and self._latest[1][1] is None):
            self._latest = state, self.posterior(variances=variances)
            for array in self._latest[1][: 1 + variances]:
                array.flags.writeable = False  # type: ignore[union-attr]
        return self._latest[1]


def _as_frame(rows: pa.RecordBatchReader) -> Any:
    try:
        return rows.read_all().to_pandas()
    except ModuleNotFoundError as error:
        raise JemapError(
            "a frame needs pandas: install it, or use export() or the command for Arrow"
        ) from error


def _require_held(cells: Cells, new: Cells) -> None:
    if cells.part not in (WHOLE, new.part):
        cells.require_held(new.names.take(new.rows))


def _require_memory(size: int) -> None:
    """The system would grant the array, and kill the process once it was filled."""
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise JemapError(
            f"the result for all speakers takes {size / 1e9:,.0f} GB, which is more than this machine's "
            "memory: use posterior(some_speakers), chunks() or export()"
        )
