"""Holding more tokens than fit in memory, and bringing each speaker's tokens together."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import IO

import numpy as np
from jaxtyping import Int

from jemap.errors import JemapError
from jemap.groups import cuts, order_by

MEMORY = 1 << 28  # bytes held before the rest goes to disk; a group of speakers takes half as many


@dataclass(frozen=True)
class _Spilled:
    """An array in a file. A memory map would do, but its pages count as the process's memory."""

    file: IO[bytes]
    position: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        array = np.empty((stop - start, *self.shape[1:]), self.dtype)
        self.file.seek(self.position + start * self.dtype.itemsize * int(np.prod(self.shape[1:])))
        self.file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return array


Kept = np.ndarray | _Spilled


class Shelf:
    """Keeps arrays, which are got back by slicing: in memory at first, then in a temporary file."""

    def __init__(self, memory: int = MEMORY) -> None:
        self.memory = self._room = memory
        self._file: IO[bytes] | None = None

    def put(self, array: np.ndarray) -> Kept:
        if array.nbytes <= self._room:
            self._room -= array.nbytes
            return array
        with _temporary_space():
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (see close)
            position = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        return _Spilled(self._file, position, array.dtype, array.shape)

    def close(self) -> None:
        if self._file is not None:
            with _temporary_space():
                self._file.close()


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JemapError(
            f"cannot keep tokens in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to a larger disk"
        ) from error


class Regrouper:
    """An external sort by speaker, and its inverse.

    `add` the batches; then take the `groups`, each with all the tokens of its speakers. If every
    group is `answer`ed with arrays that have a row a token, `answers` gives them back batch by batch.
    """

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._batches: list[list[Kept]] = []
        self._orders: list[Kept] = []
        self._answers: list[list[Kept]] = []
        self._bytes = 0
        self._cuts = np.zeros((0, 1), np.int64)  # where, in each sorted batch, each group starts

    def add(self, owners: Int[np.ndarray, " N"], *columns: np.ndarray) -> None:
        order = order_by(owners)
        arrays = [array.take(order, axis=0) for array in (owners, *columns)]
        self._bytes += sum(array.nbytes for array in arrays)
        self._orders.append(self._shelf.put(order))
        self._batches.append([self._shelf.put(array) for array in arrays])

    def groups(self) -> Iterator[list[np.ndarray]]:
        """The owners and the columns of each group. There is at least one, unless nothing was added."""
        if not self._batches:
            return
        tokens = np.zeros(1 + max(batch[0][-1:].max(initial=0) for batch in self._batches), np.int64)
        for owners, *_ in self._batches:
            np.add.at(tokens, owners[:], 1)
        edges = cuts(
            tokens, max(1, int(tokens.sum()) * self._shelf.memory // (2 * self._bytes + 1)), len(tokens)
        )
        self._cuts = np.array([np.searchsorted(owners[:], edges) for owners, *_ in self._batches])
        for starts, stops in pairwise(self._cuts.T):
            yield _joined(self._batches, starts, stops)

    def answer(self, *columns: np.ndarray) -> None:
        self._answers.append([self._shelf.put(column) for column in columns])

    def answers(self) -> Iterator[list[np.ndarray]]:
        starts = np.zeros(len(self._answers), np.int64)
        for order, sizes in zip(self._orders, np.diff(self._cuts, axis=1), strict=True):
            inverse = np.empty(sizes.sum(), np.int64)
            inverse[order[:]] = np.arange(len(inverse))
            yield [column.take(inverse, axis=0) for column in _joined(self._answers, starts, starts + sizes)]
            starts += sizes


def _joined(parts: list[list[Kept]], starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
    return [
        np.concatenate([part[start:stop] for part, start, stop in zip(column, starts, stops, strict=True)])
        for column in zip(*parts, strict=True)
    ]
