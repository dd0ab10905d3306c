"""Speaker ids and class names, numbered in order of first appearance."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, UInt32

from jemap.errors import JemapError
from jemap.tables import arrow
from jemap.tables.keys import FEW, KeyIndex, Keys, hashed

MAX_BYTES = 1024
_KEY_BYTES_AT_ONCE = 1 << 20
_WORTH_CODING = 1 << 12
_INVERTED = bytes(range(255, -1, -1))
_LOW_BYTES = np.array([(1 << 8 * n) - 1 for n in range(9)], np.uint64)

Ids: TypeAlias = pa.Array | pa.ChunkedArray


class Names:
    """Ids are matched as text, so 7 is "7" but not "007". Integers are given back as integers."""

    def __init__(self, values: Ids | None = None) -> None:
        self._index = KeyIndex()
        self.type = pa.string()
        if values is not None:
            self.add(values)

    def __len__(self) -> int:
        return len(self._index)

    def find(self, values: Ids) -> Int[np.ndarray, " N"]:
        """Each id's number; -1 if it is unknown or null."""
        return self._number(values, grow=False)

    def has(self, values: Ids) -> Bool[np.ndarray, " N"]:
        return self.find(values) >= 0

    def add(self, values: Ids) -> Int[np.ndarray, " N"]:
        """Each id's number, numbering the new ones; -1 if it is null."""
        if len(values) > values.null_count:
            kind = _kind(values.type)
            self.type = kind if kind == self.type or not len(self) else pa.string()
        return self._number(values, grow=True)

    @property
    def keys(self) -> Keys:
        """The ids as rows of integers, in which form they can be hashed and sent."""
        return self._index.keys

    @property
    def type_name(self) -> str | None:
        return str(self.type) if len(self) else None

    def take(self, numbers: Int[np.ndarray, " N"]) -> pa.Array:
        return spelled(self.keys.take(numbers, axis=0), self.type)

    def sorted(self, as_text: bool = False) -> tuple[pa.Array, Int[np.ndarray, " N"]]:
        """All the ids in order, and the place among them of each number."""
        names = self.take(np.arange(len(self)))
        order = pc.sort_indices(_as_text(names) if as_text else names)
        return names.take(order), np.argsort(arrow.to_numpy(order))

    def _number(self, values: Ids, grow: bool) -> Int[np.ndarray, " N"]:
        if isinstance(values, pa.ChunkedArray):
            parts = [self._number(chunk, grow) for chunk in values.chunks]
            return np.concatenate([np.empty(0, np.int64), *parts])
        if values.null_count == len(values):
            return np.full(len(values), -1)
        if values.type == pa.string_view():  # which few of Arrow's kernels take
            values = _as_text(values)
        if values.null_count:
            numbers = np.full(len(values), -1)
            numbers[arrow.to_numpy(values.is_valid())] = self._number(values.drop_null(), grow)
            return numbers
        if len(values) <= FEW and _kind(values.type) != pa.bool_():
            return self._number_few(values.to_pylist(), grow)
        if pa.types.is_dictionary(values.type):
            return self._number_coded(values, grow)
        if pa.types.is_signed_integer(values.type) and len(values) > _WORTH_CODING:
            # Spelling each token's integer costs far more than spelling a short range of them once.
            integers = arrow.to_numpy(values).astype(np.int64, copy=False)
            if 2 * ((high := int(integers.max())) - (low := int(integers.min())) + 1) <= len(values):
                codes, entries = map(arrow.from_numpy, (integers - low, low + np.arange(high - low + 1)))
                return self._number_coded(pa.DictionaryArray.from_arrays(codes, entries, safe=False), grow)
        return self._number_text(_as_text(values), grow)

    def _number_few(self, values: list, grow: bool) -> Int[np.ndarray, " N"]:
        texts = [str(value).encode() for value in values]
        words = _words(max(texts, key=len))
        padded = b"".join(text.translate(_INVERTED).ljust(8 * words, b"\0") for text in texts)
        keys = np.frombuffer(padded, "<u8").reshape(-1, words)
        return self._index.add(keys) if grow else self._index.find(keys)

    def _number_coded(self, values: pa.DictionaryArray, grow: bool) -> Int[np.ndarray, " N"]:
        if 2 * len(values.dictionary) > len(values):
            return self._number(_as_text(values.dictionary).take(values.indices), grow)
        numbers = self.find(values.dictionary)
        if grow and (numbers < 0).any():
            used = pc.unique(values.indices)  # an entry that no token uses is nobody
            numbers[arrow.to_numpy(used)] = self._number(_as_text(values.dictionary).take(used), grow)
        return numbers.take(arrow.to_numpy(values.indices))

    def _number_text(self, text: pa.Array, grow: bool) -> Int[np.ndarray, " N"]:
        data, offsets = arrow.to_bytes(text)
        words = _words(text[int(np.diff(offsets).argmax())].as_py().encode())
        numbers = np.empty(len(text), np.int64)
        step = _KEY_BYTES_AT_ONCE // (8 * words)
        for start in range(0, len(text), step):
            keys = _keys(data, offsets[start : start + step + 1], words)
            numbers[start : start + step] = self._index.add(keys) if grow else self._index.find(keys)
        return numbers


def spelled(keys: Keys, kind: pa.DataType) -> pa.Array:
    """The ids that have these keys."""
    inverted = keys.astype("<u8", copy=False).view(np.uint8)
    used = inverted != 0
    lengths = np.bitwise_count(used.view(np.uint64)).sum(axis=1, dtype=np.int64)
    return arrow.from_bytes(~inverted[used], lengths).cast(kind)


def fingerprints(keys: Keys) -> UInt32[np.ndarray, " N"]:
    """Short hashes, by which a stored file finds a speaker."""
    return hashed(keys).astype(np.uint32)


def holders(keys: Keys, processes: int) -> Int[np.ndarray, " N"]:
    """Which process holds each id. This takes the hash's high bits, since the index relies on its low."""
    return fingerprints(keys).astype(np.int64) * processes >> 32


def _words(longest: bytes) -> int:
    if len(longest) > MAX_BYTES:
        raise JemapError(
            f"the id or label that starts {longest.decode()[:40]!r} is longer than {MAX_BYTES} bytes"
        )
    return max(1, -(-len(longest) // 8))


def _keys(data: np.ndarray, offsets: Int[np.ndarray, " N+1"], words: int) -> Keys:
    """Each string's bytes, inverted and padded with zeros. UTF-8 has no byte 0xFF, so that is exact."""
    size, starts, lengths = offsets[-1] - offsets[0], offsets[:-1] - offsets[0], np.diff(offsets)
    inverted = np.zeros(size + 8 * words, np.uint8)
    np.invert(data[offsets[0] : offsets[-1]], out=inverted[:size])
    windows = np.ndarray(size + 1, f"V{8 * words}", inverted, strides=(1,))
    keys = windows[starts].view("<u8").reshape(-1, words)
    for word in range(lengths.min() // 8, words):
        keys[:, word] &= _LOW_BYTES.take(lengths - 8 * word, mode="clip")
    return keys


def _kind(kind: pa.DataType) -> pa.DataType:
    """The type in which ids of this type are given back."""
    if pa.types.is_dictionary(kind):
        return _kind(kind.value_type)
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.string()
    if kind in (pa.bool_(), pa.uint64()):
        return kind
    if pa.types.is_integer(kind):
        return pa.int64()
    raise JemapError(f"labels and speaker ids must be strings or integers, not {kind}")


def _as_text(values: pa.Array) -> pa.Array:
    _kind(values.type)
    return values if values.type == pa.string() else values.cast(pa.large_string())


def common_type(type_names: Iterable[str | None]) -> pa.DataType:
    """The type in which the ids of several tables are given back."""
    distinct = set(filter(None, type_names))
    return pa.type_for_alias(distinct.pop()) if len(distinct) == 1 else pa.string()


def as_numpy(names: pa.Array) -> np.ndarray:
    """Ids for the user: an array of integers, or of Python strings."""
    return np.array(names.to_pylist(), object) if names.type == pa.string() else arrow.to_numpy(names)
