"""Between Arrow and NumPy by way of buffers, since pyarrow's own conversions import pandas."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int, UInt8

from jemap.groups import offsets_of


def to_numpy(array: pa.Array | pa.ChunkedArray, missing: float = 0) -> np.ndarray:
    """A read-only view of an array of numbers, or a copy with `missing` for its nulls."""
    array = whole(array)
    if array.null_count:
        dtype = to_numpy(array.drop_null()).dtype
        array = array.fill_null(from_numpy(np.array([missing], dtype))[0])
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(bool)
    return np.from_dlpack(array)


def from_numpy(values: np.ndarray, valid: Bool[np.ndarray, " N"] | None = None) -> pa.Array:
    """An Arrow array of numbers or Booleans, null where not `valid`."""
    data = _bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    validity = None if valid is None else _bits(valid)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, data])


def from_list(values: Sequence[str] | Sequence[int]) -> pa.Array:
    """An Arrow array of a few strings, or of a few integers."""
    if values and not isinstance(values[0], str):
        return from_numpy(np.array(values))
    encoded = [str(value).encode() for value in values]
    offsets = np.array([0, *accumulate(map(len, encoded))], np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def from_bytes(
    data: UInt8[np.ndarray, " bytes"], lengths: Int[np.ndarray, " N"], kind: pa.DataType | None = None
) -> pa.Array:
    """Cut `data` into large strings, or into large binaries if that is the `kind`."""
    buffers = [None, pa.py_buffer(offsets_of(lengths)), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind or pa.large_string(), len(lengths), buffers)


def to_bytes(array: pa.Array) -> tuple[UInt8[np.ndarray, " bytes"], Int[np.ndarray, " N+1"]]:
    """The bytes of an array of strings or binaries, and where each value starts and the last ends."""
    dtype = np.dtype(np.int32 if array.type in (pa.string(), pa.binary()) else np.int64)
    _, offsets, data = array.buffers()
    starts = np.frombuffer(offsets, dtype, len(array) + 1, array.offset * dtype.itemsize)
    return np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]], starts - starts[0]


def whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.Array):
        return array
    if array.num_chunks == 0:
        return pa.nulls(0, array.type)
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def _bits(flags: Bool[np.ndarray, " N"]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
