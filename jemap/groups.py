"""Bringing together the rows that belong to one speaker, on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

Rows = Int[np.ndarray, " P"]


class Groups(NamedTuple):
    """Group i has the rows `order[starts[i] : starts[i] + sizes[i]]`."""

    ids: Int[np.ndarray, " P"]
    starts: Int[np.ndarray, " P"]
    sizes: Int[np.ndarray, " P"]
    order: Int[np.ndarray, " N"]

    @classmethod
    def of(cls, owners: Int[np.ndarray, " N"]) -> "Groups":
        order = order_by(owners)
        ordered = owners.take(order)
        changes = np.ones(len(owners) + 1, bool)
        np.not_equal(ordered[1:], ordered[:-1], out=changes[1:-1])
        (edges,) = changes.nonzero()
        return cls(ordered[edges[:-1]], edges[:-1], edges[1:] - edges[:-1], order)

    def only(self, which: Int[np.ndarray, " Q"] | slice) -> "Groups":
        return Groups(self.ids[which], self.starts[which], self.sizes[which], self.order)

    def part(
        self, which: slice
    ) -> tuple[Int[np.ndarray, " Q"], Int[np.ndarray, " Q"], Int[np.ndarray, " M"]]:
        """Some groups' ids, their sizes, and their rows one group after another."""
        ids, starts, sizes, _ = self.only(which)
        return (
            ids,
            sizes,
            self.order.take(np.repeat(starts - offsets_of(sizes)[:-1], sizes) + np.arange(sizes.sum())),
        )

    def divided(self, most: int) -> "Groups":
        """The same rows, with a group of more than `most` cut into several that share its id."""
        parts = -(-self.sizes // most)
        source = np.repeat(np.arange(len(parts)), parts)
        before = most * (np.arange(len(source)) - offsets_of(parts)[source])
        return Groups(
            self.ids[source],
            self.starts[source] + before,
            np.minimum(self.sizes[source] - before, most),
            self.order,
        )


def order_by(owners: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
    """A stable argsort of numbers under 2³¹, by way of NumPy's much faster vectorised sort."""
    if (owners[1:] >= owners[:-1]).all():
        return np.arange(len(owners))
    return np.sort(owners.astype(np.int64) << 32 | np.arange(len(owners))) & 0xFFFFFFFF


def offsets_of(lengths: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N+1"]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def cuts(sizes: Int[np.ndarray, " P"], max_size: int, max_length: int) -> list[int]:
    """The edges of runs of at most `max_length` items and `max_size` in all; an oversized item is alone."""
    ends, edges = offsets_of(sizes), [0]
    while (start := edges[-1]) < len(sizes):
        fitting = int(np.searchsorted(ends, ends[start] + max_size, side="right")) - 1
        edges.append(max(start + 1, min(fitting, start + max_length)))
    return edges
