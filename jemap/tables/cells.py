"""A cell is the count and the sum of one speaker's tokens in one class. Profiles are cells and loose tokens."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt64

from jemap.core.stats import Stats, add_by
from jemap.errors import JemapError
from jemap.groups import Rows, cuts, offsets_of
from jemap.tables import arrow
from jemap.tables.keys import KeyIndex, hashed, with_room
from jemap.tables.loose import Loose, Ragged
from jemap.tables.names import Ids, Names, holders
from jemap.threads import shared_lock

# Up to this many numbers a speaker, room for unheard classes costs less than finding the heard ones.
_GRID_LIMIT = 256
_FEW_CELLS = 1 << 12
_MERGED_BYTES = 1 << 20  # of totals that are worked on at once, and so stay in the cache


class Heard(NamedTuple):
    """The cells that hold tokens, in order of speaker and then of class."""

    owners: Int[np.ndarray, " cells"]  # positions among the speakers that were asked for
    labels: Int[np.ndarray, " cells"]
    slots: Int[np.ndarray, " cells"]  # rows of `totals`


class Part(NamedTuple):
    """Which speakers a process holds, where several share them out."""

    rank: int = 0
    size: int = 1


WHOLE = Part()


class Cells:
    """Counts and sums that grow in place, at a cost that depends only on what is added.

    A speaker keeps their row for good. A row's stamp is 0 once it is deleted, and otherwise moves
    whenever its totals do, so that a live loop can tell when to look again. Whoever reads or changes cells that
    other threads can see holds their `lock`.
    """

    def __init__(self, classes: int, width: int, design: int = 0, part: Part = WHOLE) -> None:
        """`design` is the number of columns that covariates add to a loose row."""
        self.classes, self.width, self.design, self.part = classes, width, design, part
        self.names = Names()
        self.totals: Float[np.ndarray, "cells 1+D"] = np.zeros((0, 1 + width))  # a count, then the sums
        self.stamps = np.zeros(0, np.int64)
        self.loose = Ragged(5 + width + design)
        self.class_probs = Ragged(2)  # a class and its probability, for speakers who have their own
        self.files = np.zeros((0, 3), np.uint64)  # a record of each that went in; see `cli/repeats.py`
        self.evidence: Any = None  # what a model has made of them, which `adaptation/weighing.py` keeps here
        self.clock, self.lock = 0, shared_lock()
        self._size = 0
        self._index: KeyIndex | None = KeyIndex() if classes * (1 + width) > _GRID_LIMIT else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "totals": self.used,
            "stamps": self.stamps[: len(self.names)],
            "lock": None,
            "evidence": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=shared_lock())

    def emptied(self, part: Part = WHOLE) -> "Cells":
        """New ones of this shape."""
        return Cells(self.classes, self.width, self.design, part)

    @property
    def rows(self) -> Rows:
        return np.flatnonzero(self.stamps[: len(self.names)])

    @property
    def used(self) -> Float[np.ndarray, "cells 1+D"]:
        return self.totals[: self._size]

    @property
    def tokens(self) -> float:
        return float(self.used[:, 0].sum()) + sum(
            float(loose.weights.sum()) for _, loose in self._loose_blocks(self.rows)
        )

    def find(self, speakers: Ids) -> Rows:
        """Each speaker's row, or -1."""
        self.require_held(speakers)
        rows = self.names.find(speakers)
        if len(self.names):
            rows[self.stamps.take(rows) == 0] = -1
        return rows

    def require(self, speakers: Ids) -> Rows:
        """Each speaker's row, where all must have one."""
        rows = self.find(speakers)
        if (rows < 0).any():
            unknown = arrow.whole(speakers)[int(rows.argmin())].as_py()
            raise JemapError(f"there is no profile of speaker {unknown!r}")
        return rows

    def require_held(self, speakers: Ids) -> None:
        """Another process's speaker must not pass for an unknown one, and quietly get the prior."""
        if self.part != WHOLE:
            names = Names(speakers)
            ranks = holders(names.keys, self.part.size)
            if len(others := np.flatnonzero(ranks != self.part.rank)):
                raise JemapError(
                    f"speaker {names.take(others[:1])[0].as_py()!r} is held by process {ranks[others[0]]}, "
                    f"and this is {self.part.rank}. Ask there, or save the profiles and load those you need"
                )

    def admit(self, speakers: Ids) -> Rows:
        """Each speaker's row, making one for those who have none."""
        known = len(self.names)
        rows = self.names.add(speakers)
        if rows.min(initial=0) < 0:  # `add` does not check its bounds
            raise JemapError(f"row {rows.argmin()} has no speaker")
        self.stamps = with_room(self.stamps, len(self.names))
        self.touch(np.arange(known, len(self.names)))
        return rows

    def reserve(self, speakers: int) -> None:
        """Spare the copies that growing to this many speakers would take."""
        self.totals = with_room(self.totals, speakers * (self.classes if self._index is None else 1))

    def touch(self, rows: Rows | int) -> None:
        self.clock += 1
        self.stamps[rows] = self.clock

    def slots(self, rows: Rows, labels: Int[np.ndarray, " P"]) -> Int[np.ndarray, " P"]:
        """Where these speakers' totals for these classes are, making room for any that are new."""
        cells = rows * self.classes + labels
        slots = cells if self._index is None else self._index.add(cells.view(np.uint64)[:, None])
        size = len(self.names) * self.classes if self._index is None else len(self._index)
        self.totals = with_room(self.totals, size)
        self.totals[self._size : size] = 0  # memory that is read before it is written gets no huge pages
        self._size = size
        return slots

    def add(
        self,
        slots: Int[np.ndarray, " shares"],
        x: Float[np.ndarray, "N D"],
        weights: Float[np.ndarray, " shares"],
        starts: Int[np.ndarray, " N+1"] | None = None,
    ) -> None:
        """Add tokens to their slots. Given `starts`, token i is shared among slots[starts[i] : starts[i + 1]]."""
        starts = np.arange(len(x) + 1) if starts is None else starts
        for first in range(0, len(x), step := 1 + _MERGED_BYTES // (8 * (1 + self.width))):
            piece, edges = x[first : first + step], starts[first : first + step + 1]
            counted, shares = np.empty((len(piece), 1 + self.width)), slice(edges[0], edges[-1])
            counted[:, 0], counted[:, 1:] = 1, piece
            add_by(self.used, slots[shares], counted, weights[shares], edges - edges[0])

    def loose_of(self, rows: Rows) -> Loose:
        """With each token's owner as a position among these speakers."""
        return Loose.unpacked(*self.loose.get(rows))

    def add_loose(self, rows: Rows, loose: Loose) -> None:
        self.loose.add(rows[loose.owners], loose.packed)

    def set_loose(self, rows: Rows, loose: Loose) -> None:
        self.loose.clear(rows)
        self.add_loose(rows, loose)
        self.touch(rows)

    def own_class_probs(self, rows: Rows, usual: Float[np.ndarray, " C"]) -> Float[np.ndarray, "P C"]:
        found, (owners, own) = np.tile(usual, (len(rows), 1)), self.class_probs.get(rows)
        found[owners, own[:, 0].astype(np.intp)] = own[:, 1]
        return found

    def set_class_probs(self, rows: Rows, class_probs: Float[np.ndarray, " C"] | None) -> None:
        self.class_probs.clear(rows)
        if class_probs is not None:
            own = np.column_stack([np.arange(self.classes), class_probs])
            self.class_probs.add(np.repeat(rows, self.classes), np.tile(own, (len(rows), 1)))
        self.touch(rows)

    def _loose_blocks(self, rows: Rows) -> Iterator[tuple[Rows, Loose]]:
        rows = rows[self.loose.sizes(rows) > 0]
        for first, last in pairwise(cuts(self.loose.sizes(rows), _MERGED_BYTES // self.width, len(rows))):
            yield rows[first:last], self.loose_of(rows[first:last])

    def totals_of(self, rows: Rows, labels: Int[np.ndarray, " P"]) -> Float[np.ndarray, "P 1+D"]:
        cells, found = rows * self.classes + labels, np.zeros((len(rows), 1 + self.width))
        slots = cells if self._index is None else self._index.find(cells.view(np.uint64)[:, None])
        held = (slots >= 0) & (slots < self._size)
        found[held] = self.totals.take(slots[held], axis=0)
        return found

    def heard(self, rows: Rows) -> Heard:
        """The cells of these speakers. Row -1 has none."""
        cells = (rows[:, None] * self.classes + np.arange(self.classes)).ravel()
        slots = cells if self._index is None else self._index.find(cells.view(np.uint64)[:, None])
        held = np.flatnonzero((slots >= 0) & (slots < self._size))
        held = held[self.totals[slots.take(held), 0] > 0]
        owners, labels = np.divmod(held, self.classes)
        return Heard(owners, labels, slots.take(held))

    def blocks(
        self, max_bytes: int, max_speakers: int, only: Rows | None = None
    ) -> Iterator[tuple[Rows, Heard]]:
        """All the speakers, or `only` some distinct ones, and their cells, a few at a time."""
        rows, max_cells = self.rows if only is None else only, max_bytes // (8 * (1 + self.width))
        if self._index is None or len(rows) * self.classes < _FEW_CELLS:
            for start in range(0, len(rows), step := max(1, min(max_cells // self.classes, max_speakers))):
                yield rows[start : start + step], self.heard(rows[start : start + step])
            return
        # Where few of many classes are heard, going through all cells beats asking for each class.
        positions = np.full(len(self.names) + 1, -1)
        positions[rows] = np.arange(len(rows))
        cell_rows, labels = np.divmod(self._index.keys[:, 0].view(np.int64), self.classes)
        owners = positions.take(cell_rows)
        slots = np.flatnonzero((owners >= 0) & (self.used[:, 0] > 0))
        slots = slots[np.argsort(owners[slots] * self.classes + labels[slots])]
        sizes = np.bincount(owners[slots], minlength=len(rows))
        starts = offsets_of(sizes)
        for first, last in pairwise(cuts(sizes, max_cells, max_speakers)):
            mine = slots[starts[first] : starts[last]]
            yield rows[first:last], Heard(owners[mine] - first, labels[mine], mine)

    def counts(self, rows: Rows) -> Float[np.ndarray, "P C"]:
        (owners, labels, slots), counts = self.heard(rows), np.zeros((len(rows), self.classes))
        counts[owners, labels] = self.totals[slots, 0]
        return counts

    def stats(self, rows: Rows, projection: Float[np.ndarray, "D_in D"] | None = None) -> Stats:
        """These speakers' counts and projected sums, as the solvers take them."""
        owners, labels, slots = self.heard(rows)
        width = self.width if projection is None else projection.shape[1]
        counts, sums = np.zeros(len(rows) * self.classes), np.zeros((len(rows) * self.classes, width))
        cells, step = owners * self.classes + labels, 1 + _MERGED_BYTES // (8 * self.width)
        for start in range(0, len(slots), step):
            piece = slice(start, start + step)
            totals = self.totals.take(slots[piece], axis=0)
            counts[cells[piece]] = totals[:, 0]
            sums[cells[piece]] = totals[:, 1:] if projection is None else totals[:, 1:] @ projection
        return Stats(counts.reshape(-1, self.classes), sums.reshape(-1, self.classes, width))

    def digests(self) -> UInt64[np.ndarray, " P"]:
        """A hash of the totals in each of `rows`. It is 1 for a speaker with no tokens."""
        found, bits = np.ones(len(self.names), np.uint64), self.used.view(np.uint64)
        odd = 2 * np.random.default_rng(0).integers(2**63, size=1 + self.width, dtype=np.uint64) + 1
        for start in range(0, len(bits), step := 1 + _MERGED_BYTES // odd.nbytes):
            piece = bits[start : start + step]
            slots = np.arange(start, start + len(piece), dtype=np.uint64)
            rows, labels = np.divmod(
                slots if self._index is None else self._index.keys[slots, 0], self.classes
            )
            mixed = hashed(np.column_stack([piece @ odd, piece[:, 0] + labels]))
            np.add.at(found, rows, mixed * (piece[:, 0].view(np.float64) > 0))
        for rows, loose in self._loose_blocks(self.rows):
            np.add.at(found, rows[loose.owners], hashed(loose.packed.view(np.uint64)))
        owners, own = self.class_probs.get(rows := self.class_probs.holders())
        np.add.at(found, rows[owners], hashed(own.view(np.uint64)))
        return found[self.rows]

    def hold_files(self, files: UInt64[np.ndarray, "F 3"]) -> None:
        if len(files):
            self.files = np.unique(np.concatenate([self.files, files]), axis=0)

    def merge(
        self,
        other: "Cells",
        relabel: Int[np.ndarray, " C"] | None = None,
        features: np.ndarray | None = None,
        only: Rows | None = None,
    ) -> None:
        """Add another's totals. Its class k is relabel[k] here. Column d here is its features[d], or 0 for -1."""
        self.hold_files(other.files)
        self.reserve(len(other.names if only is None else only))
        for theirs, (owners, labels, their_slots) in other.blocks(_MERGED_BYTES, _MERGED_BYTES, only):
            totals = other.totals.take(their_slots, axis=0)
            if features is not None and (np.diff(features[: self.width]) != 1).any():
                totals[:, 1:] = totals[:, 1 + features[: self.width]]
            rows = self.admit(other.names.take(theirs))
            slots = self.slots(rows[owners], labels if relabel is None else relabel[labels])
            self.totals[slots] += totals
            self.touch(rows)
        for theirs, loose in other._loose_blocks(other.rows if only is None else only):
            labels = loose.labels if relabel is None else np.append(relabel, -1)[loose.labels]
            x = loose.x if features is None else np.where(features < 0, 0, loose.x[:, features])
            self.add_loose(self.names.find(other.names.take(theirs)), loose._replace(labels=labels, x=x))
        theirs = other.class_probs.holders() if only is None else only[other.class_probs.sizes(only) > 0]
        if len(theirs):  # a speaker who has their own here keeps them
            rows = self.names.find(other.names.take(theirs))
            owners, own = other.class_probs.get(np.where(self.class_probs.sizes(rows), -1, theirs))
            labels = own[:, 0] if relabel is None else relabel[own[:, 0].astype(np.intp)]
            self.class_probs.add(rows[owners], np.column_stack([labels, own[:, 1]]))

    def scale(self, factor: float, rows: Rows) -> None:
        """For these distinct speakers."""
        for slots in [slice(self._size)] if len(rows) == len(self.names) else self._slots_of(rows):
            self.totals[slots] *= factor
        for some, loose in self._loose_blocks(rows):
            weights = factor * loose.weights
            self.set_loose(some, loose._replace(weights=weights).take(weights > 0))
        self.touch(rows)

    def _slots_of(self, rows: Rows) -> Iterator[Int[np.ndarray, " cells"]]:
        parts = np.array_split(rows, 1 + len(rows) * self.classes // _MERGED_BYTES)
        return (self.heard(some).slots for some in parts)

    def delete(self, rows: Rows) -> None:
        for slots in self._slots_of(rows):
            self.totals[slots] = 0
        self.loose.clear(rows)
        self.class_probs.clear(rows)
        if self.evidence is not None:
            self.evidence.forget(rows)
        self.stamps[rows] = 0
        self.clock += 1
