"""A hash table that works on a whole array of keys at a time.

Arrow and pandas hash their known values anew for every lookup, and a dict costs a Python call a
key. Here a lookup costs a few array passes over the keys asked for, however many are known.
"""

import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt64

Keys = UInt64[np.ndarray, "N words"]

FEW = 16  # keys, which Python handles one by one in less time than NumPy takes to start
_EMPTY = np.iinfo(np.int32).max
_SLOTS_PER_KEY = 3
_SPARE_BYTES = 3 << 29
_PIECE = 1 << 15  # keys handled at once, so that temporaries stay in the cache


class KeyIndex:
    """Numbers keys 0, 1, 2, ... in order of first appearance. Trailing zero words do not count."""

    def __init__(self) -> None:
        self._size = 0
        self._keys = np.zeros((1, 1), np.uint64)
        self._slots = np.full(4 * FEW, _EMPTY, np.int32)

    def __len__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_keys": self._keys[: max(1, self._size)]}

    @property
    def keys(self) -> Keys:
        return self._keys[: self._size]

    def find(self, keys: Keys) -> Int[np.ndarray, " N"]:
        """Each key's number, or -1."""
        if len(keys) <= FEW:
            return np.array([self._probe(key)[1] for key in keys.tolist()], np.int64)
        found = np.empty(len(keys), np.int64)
        for start in range(0, len(keys), _PIECE):
            found[start : start + _PIECE] = self._find(keys[start : start + _PIECE])
        return found

    def add(self, keys: Keys) -> Int[np.ndarray, " N"]:
        """Each key's number, giving the next free numbers to keys that have none."""
        if len(keys) <= FEW:
            return np.array([self._add_one(key) for key in keys.tolist()], np.int64)
        found = np.empty(len(keys), np.int64)
        for start in range(0, len(keys), _PIECE):
            piece = keys[start : start + _PIECE]
            numbers = self._find(piece)
            new = np.flatnonzero(numbers < 0)
            if len(new):
                self._reserve(len(new), keys.shape[1])
                numbers[new] = self._insert(_widen(piece.take(new, axis=0), self._keys.shape[1]))
            found[start : start + _PIECE] = numbers
        return found

    def _probe(self, key: list[int]) -> tuple[int, int]:
        """The key's slot and number, or else the free slot that it would take and -1."""
        slot, padding = _mixed(0, key[::-1]), [0] * self._keys.shape[1]
        while (number := self._slots.item(slot := slot % len(self._slots))) != _EMPTY:
            if self._keys[number].tolist() + [0] * len(key) == key + padding:
                return slot, number
            slot += 1
        return slot, -1

    def _add_one(self, key: list[int]) -> int:
        if (number := self._probe(key)[1]) < 0:
            self._reserve(1, len(key))
            self._keys[number := self._size] = key + [0] * (self._keys.shape[1] - len(key))
            self._slots[self._probe(key)[0]] = number
            self._size += 1
        return number

    def _find(self, keys: Keys) -> Int[np.ndarray, " N"]:
        slots = self._first_slots(keys)
        found = self._slots.take(slots)
        pending = np.flatnonzero(self._held_by_other(found, keys))
        slots = slots.take(pending)
        while len(pending):
            slots += 1
            found[pending] = holders = self._slots.take(slots, mode="wrap")
            again = np.flatnonzero(self._held_by_other(holders, keys.take(pending, axis=0)))
            pending, slots = pending.take(again), slots.take(again)
        found[found == _EMPTY] = -1
        return found

    def _insert(self, keys: Keys) -> Int[np.ndarray, " N"]:
        """Number unknown keys, which may repeat."""
        size = self._size
        provisional = np.arange(size, size + len(keys), dtype=np.int32)
        self._keys[size : size + len(keys)] = keys
        slots = self._claim(keys, provisional)
        firsts = np.flatnonzero(self._slots.take(slots) == provisional)
        self._size += len(firsts)
        self._keys[size : self._size] = keys.take(firsts, axis=0)
        self._slots[slots.take(firsts)] = provisional[: len(firsts)]
        return self._slots.take(slots)

    def _claim(self, keys: Keys, numbers: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        """Give each key a slot. Equal keys probe in step, so they share the slot of the first."""
        claimed = self._first_slots(keys)
        pending = np.arange(len(keys))
        while len(pending):
            slots = claimed.take(pending)
            free = self._slots.take(slots) == _EMPTY
            np.minimum.at(self._slots, slots[free], numbers.take(pending[free]))
            pending = pending[self._held_by_other(self._slots.take(slots), keys.take(pending, axis=0))]
            claimed[pending] = (claimed.take(pending) + 1) & (len(self._slots) - 1)
        return claimed

    def _held_by_other(self, holders: Int[np.ndarray, " N"], keys: Keys) -> np.ndarray:
        held = self._keys.take(holders, axis=0, mode="clip")
        words = max(held.shape[1], keys.shape[1])
        differences = _widen(held, words) ^ _widen(keys, words)
        different = differences[:, 0]
        for word in range(1, words):
            different = different | differences[:, word]
        return (different != 0) & (holders != _EMPTY)

    def _first_slots(self, keys: Keys) -> Int[np.ndarray, " N"]:
        return hashed(keys).view(np.int64) & (len(self._slots) - 1)

    def _reserve(self, extra: int, words: int) -> None:
        size = self._size + extra
        if words > self._keys.shape[1]:
            self._keys = _widen(self.keys, words)
        self._keys = with_room(self._keys, size)
        if _SLOTS_PER_KEY * size > len(self._slots):
            self._slots = np.full(1 << (_SLOTS_PER_KEY * size).bit_length(), _EMPTY, np.int32)
            for start in range(0, self._size, _PIECE):
                piece = self.keys[start : start + _PIECE]
                self._claim(piece, np.arange(start, start + len(piece), dtype=np.int32))


def hashed(keys: Keys) -> UInt64[np.ndarray, " N"]:
    """Stored files depend on these values. Zero stays zero."""
    return _mixed(np.zeros(len(keys), np.uint64), keys.T[::-1])


def _mixed(state: Any, words: Any) -> Any:
    """For arrays, or for Python's integers."""
    for word in words:
        state ^= word
        for _ in range(2):
            state *= 0x9E3779B97F4A7C15
            if isinstance(state, int):
                state %= 2**64
            state ^= state >> 32
    return state


def with_room(array: np.ndarray, rows: int) -> np.ndarray:
    """The array, or a longer copy padded with zeros.

    Zeros take no memory until they are written, and copying is slow, so the padding is generous.
    """
    if rows <= len(array):
        return array
    row_bytes = array.itemsize * math.prod(array.shape[1:])
    spare = min(7 * rows, max(rows // 2, _SPARE_BYTES // max(row_bytes, 1)))
    longer = np.zeros((rows + spare, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


def _widen(keys: Keys, words: int) -> Keys:
    if keys.shape[1] == words:
        return keys
    wide = np.zeros((len(keys), words), np.uint64)
    wide[:, : keys.shape[1]] = keys
    return wide


def distinct(*columns: np.ndarray) -> tuple[Int[np.ndarray, " K"], Int[np.ndarray, " N"]]:
    """For columns of whole numbers: where each distinct row first comes, and each row's place among those."""
    places = (index := KeyIndex()).add(as_keys(*columns))
    first = np.empty(len(index), np.intp)
    first[places[::-1]] = np.arange(len(places))[::-1]
    return first, places


def as_keys(*columns: np.ndarray) -> Keys:
    return np.stack(columns, axis=1, dtype=np.int64, casting="unsafe").view(np.uint64)


def patterns(x: Float[np.ndarray, "N D"]) -> Int[np.ndarray, " N"]:
    """A hash of which features each token lacks."""
    if not np.isnan(x.sum()):
        return np.zeros(len(x), np.int64)
    return np.isnan(x) @ np.random.default_rng(0).integers(2**62, size=x.shape[1])
