"""Loose tokens: the few that cannot yet be trusted to a cell, kept as they came."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jemap.groups import Groups, Rows, offsets_of
from jemap.tables.keys import with_room

MOST_LOOSE = 512  # of a speaker's suspect tokens, and as many again of those with no label


class Loose(NamedTuple):
    """Suspect tokens, and unlabelled ones, whose label is -1.

    A `pooled` row is the average of a class's tokens past the limit: the least suspect, or the oldest unlabelled.
    """

    owners: Int[np.ndarray, " L"]
    labels: Int[np.ndarray, " L"]
    pooled: Bool[np.ndarray, " L"]
    weights: Float[np.ndarray, " L"]
    x: Float[np.ndarray, "L D"]

    @classmethod
    def unpacked(cls, owners: Int[np.ndarray, " L"], rows: Float[np.ndarray, "L 3+D"]) -> "Loose":
        return cls(owners, rows[:, 0].astype(np.intp), rows[:, 1] != 0, rows[:, 2], rows[:, 3:])

    @classmethod
    def joined(cls, *parts: "Loose") -> "Loose":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def packed(self) -> Float[np.ndarray, "L 3+D"]:
        return np.column_stack(self[1:]).astype(np.float64, copy=False)

    @property
    def sizes(self) -> Float[np.ndarray, " L"]:
        """How many tokens each row is the average of."""
        return np.where(self.pooled, np.maximum(self.weights, 1), 1)

    def take(self, which: np.ndarray) -> "Loose":
        return Loose(*(column[which] for column in self))


class Ragged:
    """A few rows of numbers for each speaker, kept as one string of bytes. Speaker -1 has none."""

    def __init__(self, width: int) -> None:
        self.width, self._sizes, self._bytes = width, np.zeros(1, np.int64), np.full(1, b"", object)

    def sizes(self, speakers: Rows) -> Int[np.ndarray, " P"]:
        return self._sizes.take(speakers + 1, mode="clip") * (speakers + 1 < len(self._sizes))

    def holders(self) -> Rows:
        return np.flatnonzero(self._sizes) - 1

    def get(self, speakers: Rows) -> tuple[Int[np.ndarray, " L"], Float[np.ndarray, "L W"]]:
        """Each row's position among `speakers`, in order, and the rows."""
        sizes = self.sizes(speakers)
        data = b"".join(self._bytes[speakers[sizes > 0] + 1].tolist())
        return np.repeat(np.arange(len(speakers)), sizes), np.frombuffer(data, np.float64).reshape(
            -1, self.width
        )

    def add(self, speakers: Int[np.ndarray, " L"], rows: Float[np.ndarray, "L W"]) -> None:
        if not len(speakers):
            return
        ids, _, sizes, order = Groups.of(speakers)
        self._sizes = with_room(self._sizes, ids[-1] + 2)
        if missing := len(self._sizes) - len(self._bytes):
            self._bytes = np.append(self._bytes, np.full(missing, b"", object))
        data, edges = rows.take(order, axis=0).tobytes(), (8 * self.width * offsets_of(sizes)).tolist()
        parts = np.fromiter(map(data.__getitem__, map(slice, edges, edges[1:])), object, len(ids))
        self._bytes[ids + 1] += parts
        self._sizes[ids + 1] += sizes

    def clear(self, speakers: Rows) -> None:
        places = speakers[self.sizes(speakers) > 0] + 1
        self._bytes[places], self._sizes[places] = np.array(b"", object), 0
