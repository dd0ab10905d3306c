"""A stored speaker is an id and four strings of bytes, in a file and in a store alike. See docs/format.md."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from jemap.groups import Rows, cuts, offsets_of
from jemap.tables.cells import Cells
from jemap.tables.keys import Keys
from jemap.tables.loose import Loose
from jemap.tables.names import Ids

COLUMNS = ("classes", "totals", "loose", "class_probs")
# Loading one speaker from a file reads one group. Smaller groups would make the footer the larger cost.
GROUP_BYTES = 1 << 21
GROUP_SPEAKERS = 1 << 14


class Column(NamedTuple):
    data: UInt8[np.ndarray, " bytes"]
    lengths: Int[np.ndarray, " P"]

    @classmethod
    def of(cls, values: np.ndarray, dtype: str, sizes: Int[np.ndarray, " P"]) -> "Column":
        """Each speaker has so many rows of `values`."""
        values = np.ascontiguousarray(values, dtype)
        return cls(values.reshape(-1).view(np.uint8), values.shape[1] * values.itemsize * sizes)

    def values(self, dtype: str, width: int) -> tuple[Int[np.ndarray, " L"], np.ndarray]:
        """Each row's owner, and the rows."""
        found = self.data.view(dtype).reshape(-1, width)
        return np.repeat(np.arange(len(self.lengths)), self.lengths // (width * found.itemsize)), found


class Group(NamedTuple):
    keys: Keys
    columns: Sequence[Column]

    def tokens(self, like: Cells) -> Float[np.ndarray, " P"]:
        owners, totals = self.columns[1].values("<f8", 1 + like.width)
        loose, size = Loose.unpacked(*self.columns[2].values("<f8", like.loose.width)), len(self.keys)
        return 0.0 + np.bincount(owners, totals[:, 0], size) + np.bincount(loose.owners, loose.weights, size)


def packed(cells: Cells, only: Rows | None = None) -> Iterator[Group]:
    for rows, (owners, labels, slots) in cells.blocks(GROUP_BYTES, GROUP_SPEAKERS, only):
        heard = np.bincount(owners, minlength=len(rows))
        starts, most = offsets_of(heard), GROUP_BYTES // (8 * cells.loose.width)
        for first, last in pairwise(cuts(cells.loose.sizes(rows), most, len(rows))):
            some, mine = rows[first:last], slice(starts[first], starts[last])
            columns = [
                Column.of(labels[mine, None], "<i4", heard[first:last]),
                Column.of(cells.totals.take(slots[mine], axis=0), "<f8", heard[first:last]),
                *(
                    Column.of(part.get(some)[1], "<f8", part.sizes(some))
                    for part in (cells.loose, cells.class_probs)
                ),
            ]
            yield Group(cells.names.keys[some], columns)


def unpack(cells: Cells, speakers: Ids, columns: Sequence[Column]) -> None:
    """Add speakers whom the cells do not have. Format version 1 has only the first two columns."""
    (classes, totals, *others), rows = columns, cells.admit(speakers)
    owners, labels = classes.values("<i4", 1)
    slots = cells.slots(rows[owners], labels[:, 0])
    cells.totals[slots] = totals.data.view("<f8").reshape(-1, 1 + cells.width)
    for part, column in zip((cells.loose, cells.class_probs), others, strict=False):
        if len(column.data):
            owners, values = column.values("<f8", part.width)
            part.add(rows[owners], values)
