"""Loose tokens: the few that cannot yet be trusted to a cell, kept as they came; and the cells of groups.

A *group* is a speaker's tokens of one class that share a session, a word, and the features that they lack. A row's `x`
is on the model's scale, and is followed by the design of any covariates.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from jemap.core.stats import add_by
from jemap.groups import Groups, Rows, offsets_of, order_by
from jemap.tables.keys import distinct, hashed, patterns, with_room
from jemap.tables.names import Ids, Names

MOST_LOOSE = 512  # of a session's suspect tokens, and as many again of those with no label
MOST_SESSIONS = 8  # of a speaker, beside the unnamed one

# The kinds of row: one token; the average of some past the limit; that of a group's trusted ones.
TOKEN, POOL, TRUSTED = 0, 1, 2
# A session's key is a hash of its id, which a float holds exactly, or else one of these.
UNNAMED, FOLDED = 0.0, -1.0


def group_keys(ids: Ids | None, size: int) -> Float[np.ndarray, " N"]:
    """For sessions or words."""
    if ids is None or pa.null() in (ids.type, getattr(ids.type, "value_type", None)):
        return np.full(size, UNNAMED)
    codes = (names := Names()).add(ids)
    return np.append(hashed(names.keys) >> np.uint64(12), UNNAMED)[codes]


class Loose(NamedTuple):
    """Rows of several speakers, each one's in order of arrival. The label of an unlabelled token is -1."""

    owners: Int[np.ndarray, " L"]
    labels: Int[np.ndarray, " L"]
    kinds: Int[np.ndarray, " L"]
    sessions: Float[np.ndarray, " L"]
    words: Float[np.ndarray, " L"]
    weights: Float[np.ndarray, " L"]
    x: Float[np.ndarray, "L D"]

    @classmethod
    def unpacked(cls, owners: Int[np.ndarray, " L"], rows: Float[np.ndarray, "L 5+D"]) -> "Loose":
        labels, kinds = rows[:, :2].T.astype(np.intp, order="C")
        return cls(owners, labels, kinds, rows[:, 2], rows[:, 3], rows[:, 4], rows[:, 5:])

    @classmethod
    def joined(cls, *parts: "Loose") -> "Loose":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def packed(self) -> Float[np.ndarray, "L 5+D"]:
        return np.column_stack(self[1:]).astype(np.float64, copy=False)

    @property
    def sizes(self) -> Float[np.ndarray, " L"]:
        """How many tokens each row is the average of."""
        return np.where(self.kinds == TOKEN, 1, np.maximum(self.weights, 1))

    def take(self, which: np.ndarray) -> "Loose":
        return Loose(*(column[which] for column in self))

    def averaged(self, kind: int) -> "Loose":
        """One row for each group, though a pool has no word. All of an owner's rows are of one session."""
        words = self.words * (kind != POOL)
        first, places = distinct(self.owners, self.labels, words, patterns(self.x))
        sums = add_by(np.zeros((len(first), self.x.shape[1])), places, self.x, self.weights)
        weights = np.bincount(places, self.weights, len(first))
        kinds = np.full(len(first), kind)
        return self.take(first)._replace(
            kinds=kinds, words=words[first], weights=weights, x=sums / weights[:, None]
        )


class Sittings(NamedTuple):
    """A *sitting* is one speaker's one session. Those with no name come first, and then the others, the latest last."""

    owners: Int[np.ndarray, " S"]
    sessions: Float[np.ndarray, " S"]

    @classmethod
    def of(cls, speakers: int, loose: Loose) -> tuple["Sittings", Loose]:
        """Also the rows, with their sittings for owners."""
        unnamed = cls(np.arange(speakers), np.full(speakers, UNNAMED))
        if not len(named := np.flatnonzero(loose.sessions)[::-1]):
            return unnamed, loose
        (latest, places), owners = distinct(loose.owners[named], loose.sessions[named]), loose.owners.copy()
        owners[named], rows = speakers + len(latest) - 1 - places, named[latest[::-1]]
        found = map(np.append, unnamed, (loose.owners[rows], loose.sessions[rows]))
        return cls(*found), loose._replace(owners=owners)

    def rows(self, speakers: Rows) -> Rows:
        """Whose cells belong to each. They hold only the unnamed session."""
        return np.where(self.sessions == UNNAMED, speakers[self.owners], -1)

    def restored(self, loose: Loose) -> Loose:
        """The rows with speakers for owners again, in the order of the sittings."""
        loose = loose.take(order_by(loose.owners))
        return loose._replace(owners=self.owners[loose.owners], sessions=self.sessions[loose.owners])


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
