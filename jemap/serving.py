"""Profiles that live in SQLite. Each call fetches only its own speakers, and runs what `Profiles` would on those."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from jemap.adaptation import classification, saving
from jemap.adaptation.classification import Verdicts
from jemap.core.decision import Costs
from jemap.distributed import alone
from jemap.errors import JemapError
from jemap.io.database import AT_ONCE, Database
from jemap.io.sqlite import is_database
from jemap.io.store import StoredModel
from jemap.model import Model
from jemap.population import correspondence, require_model
from jemap.profiles import Profiles
from jemap.tables.cells import Cells
from jemap.tables.inputs import as_texts
from jemap.tables.tokens import Tokens


class _UndoError(Exception):
    pass


def open(path: str | os.PathLike[str], model: Model | None = None) -> "Store":
    """The store at `path`. The `model` is needed, and used, only to make one where there is none."""
    return Store(path, model)


class Store(Profiles[Model]):
    """Any number of threads and processes may share one. A change is on the disk when its call returns."""

    def __init__(self, path: str | os.PathLike[str], model: Model | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or path in ("", ":memory:"):
            raise JemapError(
                f"a store needs the name of a file, not {path!r}; jemap.Profiles(model) lives in memory"
            )
        if os.path.isfile(path) and os.path.getsize(path) and not is_database(path):
            raise JemapError(
                f"{path} is not a jemap store, or is damaged. `jemap merge FILE.jemap -o NAME.db` makes one"
            )
        self.path = os.path.abspath(path)
        self._database = Database(path, None if model is None else require_model(model).record)
        self._built: tuple[StoredModel, Model] | None = None
        self._latest = None
        self._model_of(self._database.model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._database)

    def __repr__(self) -> str:
        return f"Store({self.path!r}, {self.model!r})"

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy opens the same store."""
        return Store, (self.path,)

    @property
    def model(self) -> Model:
        return self._model_of(self._database.model)

    @property
    def tokens(self) -> float:
        return self._database.tokens()

    def close(self) -> None:
        """Let go of the files, until the next call."""
        self._database.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """This thread's changes within the block are stored together or not at all. Other writers wait."""
        failure = None
        with suppress(_UndoError), self._database.transaction():
            try:
                yield
            except (
                Exception
            ) as error:  # which may be of the caller's own database, and says nothing of this one
                failure = error
                raise _UndoError from None
        if failure is not None:
            raise failure

    def merge(self, other: Profiles) -> None:
        theirs = self._mergeable(other)
        with self.transaction():
            for speakers in other._slices(AT_ONCE):
                self._add(theirs, other._copy(speakers, theirs))
            with self._changing([]) as (_, cells):
                cells.hold_files(other._files())

    def set_model(self, model: Model) -> None:
        with self.transaction():
            self._database.replace_model(require_model(model).record, *correspondence(self.model, model))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Copy them to a file, or to a new store. This one needs no saving."""
        if not (os.path.exists(path) and os.path.samefile(path, self.path)):
            model, everyone = self.model, self._ids()
            parts = map(partial(self._copy, model=model), self._slices(AT_ONCE, everyone))
            saving.save_copy(path, self.path, model, everyone, self._files(), parts)

    def _in_memory(self) -> Profiles[Model]:
        record, cells = self._database.load()
        return Profiles(self._model_of(record), cells)

    def _steady(self) -> AbstractContextManager:
        return nullcontext()

    def _ids(self) -> pa.Array:
        return self._database.speakers()

    def _files(self) -> np.ndarray:
        return self._database.files

    def _state(self) -> object:
        return self._database.clock

    @contextmanager
    def _reading(self, speakers: Any) -> Iterator[tuple[Model, Cells]]:
        record, cells = self._database.read(as_texts(speakers))
        with cells.lock:
            yield self._model_of(record), cells

    @contextmanager
    def _changing(self, speakers: Any) -> Iterator[tuple[Model, Cells]]:
        with self._database.changing(as_texts(speakers)) as (record, cells):
            yield self._model_of(record), cells

    def _decay_all(self, factor: float) -> None:
        with self.transaction():
            for speakers in self._slices(AT_ONCE):
                self.decay(factor, speakers)

    def _enrol(self, model: Model, batches: Iterable[Tokens]) -> None:
        """The tokens are reduced before the transaction begins, so that other writers need not wait for that."""
        with alone():
            (new := Profiles(model))._enrol(model, batches)
        self._add(model, new.cells)

    def _classify_stream(
        self, model: Model, batches: Iterable[Tokens], costs: Costs, probabilities: bool
    ) -> Iterator[Verdicts]:
        pairs = ((self._copy(tokens.speakers, model), tokens) for tokens in batches)
        return classification.classify_each(model, pairs, costs, probabilities)

    def _model_of(self, record: StoredModel) -> Model:
        if (built := self._built) is None or built[0] is not record:
            self._built = built = record, Model(*record)
        return built[1]
