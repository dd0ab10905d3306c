"""What is known of each speaker: counts and sums, from which posteriors are worked out on demand."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.adaptation import classification, enrolment, export, routing
from jemap.adaptation.classification import Verdicts
from jemap.core.decision import Costs
from jemap.core.posterior import Posterior
from jemap.costs import costs_of, named
from jemap.distributed import current
from jemap.errors import JemapError
from jemap.groups import Rows
from jemap.io import store
from jemap.live import Live
from jemap.population import Population
from jemap.tables import arrow
from jemap.tables.cells import WHOLE, Cells
from jemap.tables.inputs import as_ids, listed
from jemap.tables.names import as_numpy
from jemap.tables.tokens import Soft, Tokens

ModelType = TypeVar("ModelType", bound=Population)
_POSTERIOR_NUMBERS = 1 << 24  # in the means or variances that are solved for at once


class Profiles(Generic[ModelType]):
    """Speakers adapted to, in order of first appearance. A call that raises changes nothing.

    Wherever a speaker goes with each token, one id may stand for all. An unknown speaker gets the prior.
    Under `jax.distributed` all the processes update together, and each then holds its part of the speakers.
    """

    def __init__(self, model: ModelType, cells: Cells | None = None) -> None:
        self.model = model
        self.cells = cells or Cells(len(model.classes), model.width)
        self._latest: tuple[tuple[Cells, int], Posterior] | None = None

    def __len__(self) -> int:
        return len(self.cells.rows)

    def __contains__(self, speaker: str | int) -> bool:
        return bool(self.cells.find(as_ids(speaker, "speakers"))[0] >= 0)

    def __repr__(self) -> str:
        return f"Profiles({len(self):,} speakers, {self.model!r})"

    def __reduce__(self) -> tuple[type, tuple[ModelType, Cells]]:
        """A copy holds no spare room, and nothing of deleted speakers."""
        return Profiles, (self.model, self.with_model(self.model).cells)

    @property
    def speakers(self) -> np.ndarray:
        return as_numpy(self.cells.names.take(self.cells.rows))

    @property
    def tokens(self) -> float:
        """The sum of all the counts."""
        return float(self.cells.used[:, 0].sum())

    @property
    def counts(self) -> Float[np.ndarray, "P C"]:
        return self.cells.counts(self.cells.rows)

    @property
    def means(self) -> Float[np.ndarray, "P C D"]:
        """Every speaker's class means, in the model's coordinates. No memory goes on variances."""
        return self._everyone(variances=False).means

    @property
    def variances(self) -> Float[np.ndarray, "P C D D"]:
        """R_k: how uncertain those means are."""
        return self._everyone(variances=True).variances  # type: ignore[return-value]

    def posterior(self, speakers: Any = None, variances: bool = True) -> Posterior:
        """The means and variances of some speakers, or of all."""
        if speakers is not None:
            rows, places = np.unique(self.cells.find(as_ids(speakers, "speakers")), return_inverse=True)
            means, spreads = self._solve(rows, variances)[1]
            return Posterior(means[places], None if spreads is None else spreads[places])
        chunks = self._chunked(variances)
        if len(chunks) == 1:
            return self._solve(chunks[0], variances)[1]
        shape = len(self), *self.model.prior.noise.shape
        _require_memory(8 * math.prod(shape if variances else shape[:3]))
        whole, start = Posterior(np.empty(shape[:3]), np.empty(shape) if variances else None), 0
        for rows in chunks:
            for array, part in zip(whole, self._solve(rows, variances)[1], strict=True):
                if array is not None:
                    array[start : start + len(rows)] = part
            start += len(rows)
        return whole

    def chunks(self, variances: bool = False) -> Iterator[tuple[pa.Array, Posterior]]:
        """All the speakers' ids and posteriors, as many at a time as fit easily in memory."""
        for rows in self._chunked(variances):
            yield self.cells.names.take(rows), self._solve(rows, variances)[1]

    def export(self) -> pa.RecordBatchReader:
        """A stream of rows: speaker, label, count, and each mean and its 90% interval, in input units."""

        def batches() -> Iterator[pa.RecordBatch]:
            for rows in self._chunked(variances=True):
                counts, (means, variances) = self._solve(rows, variances=True)
                assert variances is not None
                yield export.rows(self.model, self.cells.names.take(rows), counts, means, variances)

        return pa.RecordBatchReader.from_batches(export.schema(self.model, self.cells.names.type), batches())

    def to_frame(self) -> Any:
        """`export` as a pandas frame."""
        try:
            return self.export().read_all().to_pandas()
        except ModuleNotFoundError as error:
            raise JemapError("to_frame needs pandas: install it, or use export() for Arrow") from error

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

        It is the χ² tail, with D degrees of freedom, of the squared distance under N(μ̂_k, S_k + R_k).
        """
        tokens = self.model.tokens(x, labels, speakers)
        if tokens.labels is None or isinstance(tokens.labels, Soft) or tokens.labels.null_count:
            raise JemapError("surprise needs a label for every token")
        return classification.classify(self.model, self.cells, tokens, Costs(), False).surprise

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
        self.enrol(map(self.model.tokens, [x], [labels], [speakers], [weights]))

    def enrol(self, batches: Iterable[Tokens]) -> None:
        """`update` from a stream that may be larger than memory."""
        team, cells, shares = current(), self.cells, enrolment.shares_of(self.model, batches)
        with team.together():
            if team.size > 1:
                cells, shares = routing.own_part(cells, team), routing.routed(self.model, shares, team)
            new = enrolment.reduce(self.model, shares, cells)
        if team.size == 1:
            _require_held(cells, new)
        if len(cells.names):
            cells.merge(new)
        else:
            new.part, cells = cells.part, new
        self.cells = cells

    def remove(self, x: Any, labels: Any, speakers: Any, weights: Any = None) -> None:
        """Take tokens back. They need labels or probabilities, and their weights after any decay."""
        shares = enrolment.shares_of(
            self.model, [self.model.tokens(x, labels, speakers, weights)], need_labels=True
        )
        enrolment.subtract(self.model, self.cells, enrolment.reduce(self.model, shares, self.cells))

    def decay(self, factor: float) -> None:
        """Multiply the weight of every token so far by `factor`."""
        if not 0 <= factor <= 1:
            raise JemapError(f"the decay factor must be between 0 and 1, not {factor}")
        self.cells.scale(factor)

    def delete(self, speakers: Any) -> None:
        """Forget speakers, so that nothing of them is in the next saved file."""
        self.cells.delete(self.cells.require(as_ids(speakers, "speakers")))

    def merge(self, other: Profiles) -> None:
        """Add another's evidence. The two must agree on classes, features and scale; this model stays."""
        if not isinstance(other, Profiles):
            raise JemapError(f"profiles merge with only other profiles, not with a {type(other).__name__}")
        relabel, features = _correspondence(other.model, self.model)
        if len(other.model.classes) != len(self.model.classes):
            _correspondence(self.model, other.model)
        if other.cells.part not in (WHOLE, self.cells.part):
            raise JemapError(
                "those profiles are shared out among processes, and these are not: merge into those"
            )
        _require_held(self.cells, other.cells)
        self.cells.merge(other.cells, relabel, features)

    def with_model(self, model: ModelType) -> Profiles[ModelType]:
        """A copy under another model, such as a refit, with these classes, features and scale."""
        if not isinstance(model, Population):
            raise JemapError(f"with_model needs a Model, not a {type(model).__name__}")
        moved = Profiles(model, Cells(len(model.classes), model.width, self.cells.part))
        moved.cells.merge(self.cells, *_correspondence(self.model, model))
        return moved

    def set_class_probs(self, class_probs: Any) -> None:
        """Decide from now on with other class probabilities; see `Model.with_class_probs`."""
        self.model = self.model.with_class_probs(class_probs)

    def live(self, speaker: str | int) -> Live:
        """One speaker, known or new, to score and learn from token by token."""
        return Live(self, speaker)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Under `jax.distributed`, all the processes save together: one file, or each its `{process}`."""
        store.save(path, self.model.record, self.cells)

    def _classify(self, x: Any, speakers: Any, costs: Costs, probabilities: bool = False) -> Verdicts:
        tokens = self.model.tokens(x, None, speakers)
        return classification.classify(self.model, self.cells, tokens, costs, probabilities)

    def _solve(self, rows: Rows, variances: bool) -> tuple[Float[np.ndarray, "P C"], Posterior]:
        from jemap.arrays import adapt  # which imports JAX

        counts, sums = self.cells.stats(rows, self.model.projection)
        return counts, adapt(self.model.prior, counts, sums, variances=variances)

    def _chunked(self, variances: bool) -> list[Rows]:
        size = (self.model.prior.noise if variances else self.model.prior.mean).size
        rows, step = self.cells.rows, max(1, _POSTERIOR_NUMBERS // size)
        return [rows[start : start + step] for start in range(0, len(rows), step)]

    def _everyone(self, variances: bool) -> Posterior:
        """Remembered until the profiles change, so that `profiles.means[i]` in a loop solves once."""
        state = self.cells, self.cells.clock
        if self._latest is None or self._latest[0] != state or (variances and self._latest[1][1] is None):
            self._latest = state, self.posterior(variances=variances)
            for array in self._latest[1][: 1 + variances]:
                array.flags.writeable = False  # type: ignore[union-attr]
        return self._latest[1]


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


def _correspondence(old: Population, new: Population) -> tuple[np.ndarray, np.ndarray]:
    """Where each of the old classes is among the new, and each of the new features among the old."""
    if old.scale != new.scale:
        raise JemapError(f"the scales differ: {old.scale or 'none'} and {new.scale or 'none'}")
    features = np.arange(old.width)
    ours, theirs = ([name.casefold() for name in model.features] for model in (old, new))
    by_name = old.columns.features and new.columns.features and ours != theirs
    if old.width != new.width or (by_name and not len(set(ours)) == len({*ours} & {*theirs}) == old.width):
        raise JemapError(f"the features differ: {listed(old.features)} and {listed(new.features)}")
    if by_name:
        features[np.argsort(theirs)] = np.argsort(ours)
    relabel = new.class_names.find(old.labels)
    if (relabel < 0).any():
        raise JemapError(f"the classes differ: only one side has {listed(old.classes[relabel < 0].tolist())}")
    return relabel, features
