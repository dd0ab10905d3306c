"""Reading chosen columns from Parquet. Element i of a list column `v` is the feature `v[i]`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Float

from jemap.errors import JemapError
from jemap.io.fields import holds_numbers
from jemap.io.source import END_BYTES, SAMPLE_ROWS, Chunk, matrix
from jemap.tables.arrow import from_list, to_numpy
from jemap.threads import ahead

BATCH_VALUES = 1 << 22
TOP_ROWS = 256


class ParquetFile:
    """A Parquet table."""

    typed = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: list[str] = []
        self._lists: dict[str, str] = {}  # from `v[i]` to `v`
        self._lengths: dict[str, int] = {}
        with self._reading(), pq.ParquetFile(path) as file:
            self._schema, self._rows = file.schema_arrow, file.metadata.num_rows
            for field in self._schema:
                if _is_list(field.type) and _is_number(field.type.value_type):
                    self._lengths[field.name] = length = _first_length(file, field)
                    elements = {f"{field.name}[{i}]": field.name for i in range(length)}
                    self._lists |= elements
                    self.names += elements
                else:
                    self.names.append(field.name)

    def numeric_columns(self) -> list[str]:
        """The list elements and columns that hold numbers, even as text, as they may after one typo."""
        if not self._rows:
            raise JemapError(f"{self.path} has no rows")
        numeric = {field.name for field in self._schema if _is_number(field.type)}
        if texts := [field.name for field in self._schema if field.type in (pa.string(), pa.large_string())]:
            with self._reading(), pq.ParquetFile(self.path, pre_buffer=False) as file:
                sample = next(file.iter_batches(TOP_ROWS, columns=texts))
                numeric |= {name for name in texts if holds_numbers(sample[name].drop_null().to_pylist())}
        return [name for name in self.names if name in numeric or name in self._lists]

    def sample(self, texts: Sequence[str], numbers: Sequence[str]) -> Chunk:
        plain = {field.name for field in self._schema if _is_number(field.type)}
        wanted = [name for name in dict.fromkeys([*texts, *numbers]) if name in self._schema.names]
        with self._reading(), pq.ParquetFile(self.path, pre_buffer=False) as file:
            batches = file.iter_batches(min(SAMPLE_ROWS, BATCH_VALUES // (len(numbers) + 4)), columns=wanted)
            batch = next(batches, pa.RecordBatch.from_pylist([], self._schema))
        x = np.full((batch.num_rows, len(numbers)), np.inf)
        for column, name in enumerate(numbers):
            if name in plain:
                x[:, column] = _floats([batch[name]])[:, 0]
        with self._reading():
            return Chunk({name: _as_text(batch[name]) for name in texts}, x, (), 0.0)

    def ends(self) -> bytes:
        with self._reading(), pa.OSFile(os.fspath(self.path)) as file:
            return b"%d %b%b" % (
                file.size(),
                file.read(END_BYTES),
                file.read_at(END_BYTES, max(file.size() - END_BYTES, 0)),
            )

    def chunks(self, texts: Sequence[str], features: Sequence[str]) -> Iterator[Chunk]:
        """Yield the columns `texts` as they are stored, and `features` as numbers."""
        if lists := [name for name in texts if name in self._lists]:
            raise JemapError(f"{self.path}: {lists[0]!r} is part of a list, and can only be a feature")
        stored = self._stored(features)
        size, read = max(1, BATCH_VALUES // (len(features) + 4)), 0
        with (
            self._reading(),
            pq.ParquetFile(self.path, pre_buffer=False, page_checksum_verification=True) as file,
        ):
            for batch in ahead(file.iter_batches(size, columns=list(dict.fromkeys([*texts, *stored])))):
                rows = range(read + 1, read + 1 + batch.num_rows)
                read += batch.num_rows
                batch.select(list(texts)).validate(full=True)  # Arrow takes the bytes of a string on trust
                names = {name: batch[name] for name in texts}
                yield Chunk(names, self._matrix(batch, stored, rows), rows, read / self._rows)

    def _matrix(self, batch: pa.RecordBatch, stored: list[str], rows: range) -> Float[np.ndarray, "N D"]:
        if not self._lengths.keys() & stored:
            return _floats([batch[name] for name in stored])
        parts = [
            self._unpack(batch[name], name, rows) if name in self._lengths else _floats([batch[name]])
            for name in stored
        ]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def _stored(self, features: Sequence[str]) -> list[str]:
        """The columns that hold these features. A list is taken whole, so that a longer one is noticed."""
        stored = list(dict.fromkeys(self._lists.get(name, name) for name in features))
        for name in stored:
            if name not in self._lengths and not _is_number(kind := self._schema.field(name).type):
                raise JemapError(
                    f"{self.path}: column {name!r} holds {kind}; convert it to numbers, or choose --features"
                )
        if sum(self._lengths.get(name, 1) for name in stored) != len(features):
            lists = ", ".join(
                f"{name!r} has {self._lengths[name]}" for name in stored if name in self._lengths
            )
            raise JemapError(f"{self.path}: the features must take all of a list's values, and {lists}")
        return stored

    def _unpack(self, lists: pa.Array, name: str, rows: range) -> Float[np.ndarray, "N K"]:
        """The lists as a matrix, with a row of NaN for a null list."""
        length = self._lengths[name]
        present = to_numpy(lists.is_valid())
        lengths = to_numpy(pc.list_value_length(lists).drop_null())
        if (odd := np.flatnonzero(lengths != length)).size:
            raise JemapError(
                f"{self.path}, row {rows[np.flatnonzero(present)[odd[0]]]}, column {name!r}: "
                f"a list of {lengths[odd[0]]} values, where the first has {length}"
            )
        values = _floats([lists.flatten()]).reshape(-1, length)
        if len(values) == len(lists):
            return values
        full = np.full((len(lists), length), np.nan, values.dtype)
        full[present] = values
        return full

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (OSError, UnicodeError, pa.ArrowException) as error:
            raise JemapError(f"cannot read {self.path} as Parquet: {error}") from error


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


def _first_length(file: pq.ParquetFile, field: pa.Field) -> int:
    for batch in file.iter_batches(TOP_ROWS, columns=[field.name]):
        if len(lists := batch[0].drop_null()):
            return len(lists[0])
    return 0


def _floats(columns: Sequence[pa.Array]) -> Float[np.ndarray, "N D"]:
    narrow = all(column.type in (pa.float16(), pa.float32()) for column in columns)
    columns = [column.cast(pa.float32() if narrow else pa.float64(), safe=False) for column in columns]
    if len(columns) == 1 and not columns[0].null_count:
        return to_numpy(columns[0])[:, None]
    return matrix(columns)


def _as_text(column: pa.Array) -> pa.Array:
    """Enough to tell values apart, in a column of any type."""
    return from_list([str(value) for value in column.to_pylist()])
