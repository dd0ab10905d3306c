"""The table that `classify` writes: the verdicts, set beside the rows that they are about."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from jemap.adaptation.classification import Verdicts
from jemap.costs import UNDECIDABLE
from jemap.errors import JemapError
from jemap.io.source import Excerpt
from jemap.tables.arrow import from_list, from_numpy, to_numpy
from jemap.tables.spill import Kept, Shelf
from jemap.tables.tokens import Tokens


class VerdictTable:
    """Holds each row's names until the verdicts come, which is after all the rows have been read."""

    def __init__(self, classes: pa.Array) -> None:
        self.unknown = 0  # tokens whose speaker had no profile
        self._decisions = from_list([*map(str, classes.to_pylist()), UNDECIDABLE])
        self._shelf = Shelf()
        self._kept: list[tuple[Kept, Kept | None]] = []
        self._types: dict[str, pa.DataType] = {}

    def note(self, batches: Iterable[Excerpt]) -> Iterator[Tokens]:
        """Pass on the tokens to be classified."""
        for tokens, usable, names, _ in batches:
            for name, column in names.items():
                kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
                self._types[name] = kind if self._types.get(name, kind) == kind else pa.string()
            batch, packed = pa.record_batch(list(names.values()), list(names)), pa.BufferOutputStream()
            with pa.ipc.new_stream(packed, batch.schema) as writer:
                writer.write_batch(batch)
            mask = None if usable is None else self._shelf.put(usable)
            self._kept.append((self._shelf.put(np.frombuffer(packed.getvalue(), np.uint8)), mask))
            yield tokens

    def join(self, verdicts: Iterable[Verdicts]) -> pa.RecordBatchReader:
        """One row for each that was noted. A row that could not be used has an empty verdict."""
        batches = (self._batch(each, *self._kept[index]) for index, each in enumerate(verdicts))
        first = next(batches)
        return pa.RecordBatchReader.from_batches(first.schema, chain([first], batches))

    def close(self) -> None:
        self._shelf.close()

    def _batch(self, verdicts: Verdicts, packed: Kept, usable: Kept | None) -> pa.RecordBatch:
        self.unknown += int(np.count_nonzero(~verdicts.known))
        decisions = to_numpy(verdicts.predicted.indices, missing=len(self._decisions) - 1)
        results = {
            "predicted": pa.DictionaryArray.from_arrays(from_numpy(decisions), self._decisions),
            "probability": from_numpy(verdicts.probability),
        }
        if "label" in self._types:
            results["surprise"] = from_numpy(verdicts.surprise, ~np.isnan(verdicts.surprise))
        if verdicts.probabilities is not None:
            for name, column in zip(self._decisions.to_pylist(), verdicts.probabilities.T, strict=False):
                results[f"p_{name}"] = from_numpy(column)
        if usable is not None:
            places = from_numpy(np.cumsum(usable[:]) - 1, usable[:])
            results = {name: column.take(places) for name, column in results.items()}
        if clash := results.keys() & self._types.keys():
            raise JemapError(
                f"cannot keep the column {min(clash)!r}, since the results have one of that name"
            )
        names = pa.ipc.open_stream(pa.py_buffer(packed[:])).read_next_batch()
        columns = {
            name: names[name].cast(kind) if name in names.schema.names else pa.nulls(len(names), kind)
            for name, kind in self._types.items()
        }
        return pa.record_batch([*columns.values(), *results.values()], [*columns, *results])
