"""Saving profiles so that no speaker, and no other program's change, is lost.

Profiles remember the state in which they loaded or saved a file. If it holds more than that when they are saved to it
again, only the speakers whom they have changed are written into it.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt64

from jemap.distributed import ALONE, PROCESS, Team, current
from jemap.errors import JemapError
from jemap.io import outputs, store
from jemap.io.atomic import Name, locked, replacing
from jemap.io.database import Database, is_for_a_store
from jemap.population import Population, correspondence
from jemap.tables.cells import WHOLE, Cells
from jemap.tables.inputs import as_texts
from jemap.tables.keys import hashed
from jemap.tables.names import Ids, Names, fingerprints

REMEMBERED = 16  # files


class State(NamedTuple):
    """A hash of each speaker's id and of their totals."""

    ids: UInt64[np.ndarray, " P"]
    digests: UInt64[np.ndarray, " P"]

    @classmethod
    def of(cls, cells: Cells) -> "State":
        return cls(hashed(cells.names.keys[cells.rows]), cells.digests())

    def at(self, ids: UInt64[np.ndarray, " N"]) -> UInt64[np.ndarray, " N"]:
        """Zero for a speaker who is not there."""
        if not len(self.ids):
            return np.zeros_like(ids)
        order = np.argsort(self.ids)
        nearest = order.take(np.searchsorted(self.ids[order], ids), mode="clip")
        return self.digests[nearest] * (self.ids[nearest] == ids)


NOBODY = State(*np.zeros((2, 0), np.uint64))


class Origin(NamedTuple):
    """A file, as profiles last knew it."""

    identity: store.Identity | None  # None if it held more than they did
    model: Population
    state: State | None = None  # of the profiles then; None for as long as they have not changed


class Origins(dict[str, Origin]):
    """By each file's real path."""

    born: int | None = (
        None  # when the profiles began empty, if they did: perhaps since there was no file to load
    )

    def of(self, path: Path, model: Population) -> Origin | None:
        if (real := os.path.realpath(path)) not in self and self.born and path.stat().st_mtime_ns > self.born:
            self[real] = Origin(None, model, NOBODY)
        return self.get(real)

    def joined(self, other: "Origins") -> "Origins":
        """Both are settled. Profiles that take in others have read all that those had."""
        for path, theirs in other.items():
            ours = self.setdefault(path, theirs)
            if ours.state and theirs.state:
                ids, first = np.unique(np.append(ours.state.ids, theirs.state.ids), return_index=True)
                self[path] = ours._replace(
                    state=State(ids, np.append(ours.state.digests, theirs.state.digests)[first])
                )
        return self

    def note(self, path: Name, origin: Origin) -> None:
        self[os.path.realpath(path)] = origin
        for stale in list(self)[1:-REMEMBERED]:
            del self[stale]

    def settled(self, cells: Cells) -> "Origins":
        """To be called before the cells change or are copied. Profiles that are only read never pay for it."""
        if waiting := [path for path, origin in self.items() if origin.state is None]:
            state = State.of(cells)
            self.update({path: self[path]._replace(state=state) for path in waiting})
        return self


def save(path: Name, model: Population, cells: Cells, origins: Origins) -> None:
    """Profiles that a team has shared out go into one file, or one each if the path has `{process}`."""
    team = ALONE if cells.part == WHOLE else current()
    if is_for_a_store(path):
        _into_store(path, model, cells, origins)
        return
    with team.together(), holding(path, team) as own:
        replaces = own is not None and outputs.require_replaceable(own, outputs.PROFILES)
        identity, stored = store.glance(own) if own and replaces else (None, np.zeros(0, np.uint32))
        origin = origins.of(own, model) if own and replaces else None
        merging = origin is not None and origin.identity != identity
        if merging and cells.part != WHOLE:
            raise JemapError(f"{own} holds more than these profiles were loaded with; use another name")
        if any(
            team.gather(replaces and (origin is None or team.size != cells.part.size), "looking for profiles")
        ):
            _require_none_lost(own, stored, cells.names, team)
        result = _merged(own, model, cells, origins) if own and merging else (model, cells)
        with replacing(own) if own else nullcontext() as file:
            identity = store.write(
                file, result[0].record, result[1], ALONE if PROCESS in os.fspath(path) else team
            )
            team.wait("replacing files")  # if any process cannot write its part, no part is replaced
    if own:
        origins.note(own, Origin(None if merging else identity, model))


def save_copy(
    path: Name, source: Name, model: Population, everyone: Ids, files: np.ndarray, parts: Iterable[Cells]
) -> None:
    """Of a store, whose profiles come a few at a time. It may replace an earlier copy that has gained no speaker."""
    first, names = model.new_cells(), Names(everyone)
    first.files, first.names.type = files, everyone.type
    if is_for_a_store(path):
        with closing(Database(path, model.record)) as database, database.transaction():
            if len(database):
                raise _has_others(path)
            for cells in chain([first], parts):
                _change(database, Origin(None, model, NOBODY), model, cells)
        return
    with locked(path):
        if outputs.require_replaceable(path, outputs.PROFILES):
            stored = store.glance(path)[1]
            if not (store.load(path, [])[1].files == _copy_mark(source, stored)).all(1).any():  # type: ignore[union-attr]
                _require_none_lost(Path(path), stored, names, ALONE)
        first.hold_files(_copy_mark(source, fingerprints(names.keys)))
        with replacing(path) as file:
            store.write(file, model.record, first, more=parts)


def _copy_mark(source: Name, speakers: np.ndarray) -> UInt64[np.ndarray, "1 3"]:
    """A record, as of a file that went in, which names the store and the speakers that it had."""
    parts = os.fsencode(os.path.realpath(source)), np.sort(speakers).astype("<u4").tobytes(), b"copied"
    return np.array([[int.from_bytes(sha256(part).digest()[:8], "little") for part in parts]], np.uint64)


def _has_others(path: Name) -> JemapError:
    return JemapError(
        f"the store {path} has speakers already. To add to them, name it as an input too, or merge into it; "
        "to start afresh, delete it or use another name"
    )


@contextmanager
def holding(path: Name, team: Team) -> Iterator[Path | None]:
    """Lock and give the file that this process writes, if it writes one."""
    own = team.own(path) if team.rank == 0 or PROCESS in os.fspath(path) else None
    with ExitStack() as locks:
        # The first process locks first, or two teams could each hold a part that the other waits for.
        for turn in (team.rank == 0, team.rank > 0):
            if turn and own:
                locks.enter_context(locked(own))
            team.wait("locking")
        yield own


def _require_none_lost(path: Path | None, stored: np.ndarray, names: Names, team: Team) -> None:
    """`names` has those who were deleted on purpose too."""
    (kept,) = team.send(None, [fingerprints(names.keys)], "comparing speakers")
    if lost := np.isin(stored, kept, invert=True).sum():
        raise JemapError(
            f"{path} holds {lost:,} other speaker{'s' * int(lost > 1)}, who would be erased. To add to it, "
            "start from the profiles in it; to start afresh, delete it or use another name"
        )


def _merged(path: Path, model: Population, cells: Cells, origins: Origins) -> tuple[Population, Cells]:
    """What the file holds now, with the changes that these profiles have had since they last knew it."""
    origin, (record, stored, _) = origins.settled(cells)[os.path.realpath(path)], store.load(path)
    assert stored is not None
    chosen = _model_to_keep(path, origin, model, stored_model := Population(*record))
    if chosen is model:
        old, stored = stored, model.new_cells()
        stored.merge(old, *correspondence(stored_model, model))
    _apply(path, origin, (model, cells), (chosen, stored))
    return chosen, stored


def _into_store(path: Name, model: Population, cells: Cells, origins: Origins) -> None:
    if cells.part != WHOLE:
        raise JemapError(
            f"several processes cannot save to the store {path}: save a file, and merge that into it"
        )
    origin = origins.settled(cells).get(os.path.realpath(path)) if os.path.exists(path) else None
    with closing(Database(path, model.record)) as database, database.transaction():
        if origin is None and len(database.read(as_texts(cells.names.take(cells.rows)))[1].names):
            raise _has_others(path)
        _change(database, origin or Origin(None, model, NOBODY), model, cells)
    origins.note(path, Origin(None, model))


def _change(database: Database, origin: Origin, model: Population, cells: Cells) -> None:
    chosen = _model_to_keep(database.name, origin, model, stored_model := Population(*database.model))
    if chosen is model:
        database.replace_model(model.record, *correspondence(stored_model, model))
    speakers = as_texts(cells.names.take(np.arange(len(cells.names))))
    with database.changing(speakers) as (_, stored):
        _apply(database.name, origin, (model, cells), (chosen, stored))


def _model_to_keep(path: Name, origin: Origin, ours: Population, stored: Population) -> Population:
    if store.same_model(ours.record, origin.model.record):
        return stored
    if not any(store.same_model(stored.record, known.record) for known in (origin.model, ours)):
        raise JemapError(
            f"the model in {path} has been replaced since these profiles were loaded; load them again"
        )
    return ours


def _apply(
    path: Name, origin: Origin, source: tuple[Population, Cells], target: tuple[Population, Cells]
) -> None:
    """Make in `target` the changes that `source` has had since `origin`."""
    (model, cells), (chosen, stored) = source, target
    assert origin.state is not None
    before, ours, theirs = origin.state, State.of(cells), State.of(stored)
    changed, deleted = ours.digests != before.at(ours.ids), before.ids[ours.at(before.ids) == 0]
    touched = np.concatenate([ours.ids[changed], deleted[theirs.at(deleted) != 0]])
    for clash in touched[theirs.at(touched) != before.at(touched)][:1]:
        holder, state = (cells, ours) if clash in ours.ids else (stored, theirs)
        raise JemapError(
            f"speaker {holder.names.take(holder.rows[state.ids == clash])[0].as_py()!r} in {path} is not as these "
            "profiles loaded them, and saving would undo the difference. Load the speaker again, and redo the change"
        )
    stored.delete(stored.rows[np.isin(theirs.ids, touched)])
    stored.merge(cells, *correspondence(model, chosen), only=cells.rows[changed])
