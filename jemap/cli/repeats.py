"""A file counts once. Profiles keep a record of each file that a command has put into them.

A record is three hashes: of the file's contents; of one class that was taken from it, or 0 for all; and of the way in
which it was used.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jemap.adaptation.saving import State
from jemap.distributed import Team
from jemap.errors import JemapError
from jemap.io.source import Source
from jemap.profiles import Profiles
from jemap.serving import Store

Digests = list[tuple[str, int]]  # each file's name, and the hash of its contents


def files_read(source: Source, team: Team, repeats_are_meant: bool = False) -> Digests:
    """By all the processes, none of them twice."""
    own = [(name, _hashed(digest)) for name, digest in source.digests]
    everyone = [(name, digest) for theirs in team.gather(own, "comparing files") for name, digest in theirs]
    first: dict[int, str] = {}
    for name, digest in everyone:
        if first.setdefault(digest, name) != name and not repeats_are_meant:
            raise JemapError(f"{name} repeats {first[digest]}, so tokens would count twice; leave one out")
    return everyone


def records(files: Digests, classes: Sequence[str], way: str) -> np.ndarray:
    parts = [_hashed(name.encode()) for name in classes] or [0]
    rows = [(digest, part, _hashed(way.encode())) for _, digest in files for part in parts]
    return np.array(rows, np.uint64).reshape(-1, 3)


def require_new(files: Digests, new: np.ndarray, profiles: Profiles, stored: Path, team: Team) -> None:
    """For profiles that were loaded from `stored` and have just heard these files."""
    if not (repeated := _repeated(new, profiles.cells.files)):
        return
    # Speakers who have been deleted since may be enrolled again.
    (before,), after = (origin.state for origin in profiles.origins.values()), State.of(profiles.cells)
    assert before is not None
    had = before.at(after.ids)
    if any(team.gather(((had > 1) & (had != after.digests)).any(), "looking for repeats")):
        raise _held_already(stored, files, repeated)


def require_new_to(store: Store, files: Digests, new: Profiles) -> None:
    """For the profiles of these files alone."""
    held = store.subset(new.speakers)
    if held.tokens and (repeated := _repeated(new.cells.files, held.cells.files)):
        raise _held_already(store.path, files, repeated)


def _held_already(stored: object, files: Digests, repeated: set[int]) -> JemapError:
    name = next(name for name, digest in files if digest in repeated)
    return JemapError(
        f"{stored} already holds the tokens of {name}. To count them again, give --weight or --decay"
    )


def hold_itself(profiles: Profiles) -> State:
    """Profiles that are merged count as a file too, so that a sum never gets the same ones again."""
    state = State.of(profiles.cells)
    if len(state.ids):
        profiles.cells.hold_files(
            records([("", _hashed(np.sort(state.ids * state.digests).tobytes()))], (), "merged")
        )
    return state


def require_apart(total: Profiles, part: Profiles, path: Path) -> None:
    state, total = hold_itself(part), total.subset(part.speakers) if isinstance(total, Store) else total
    ours, theirs = total.cells.files, part.cells.files
    repeated = any(
        _repeated(theirs[theirs[:, 2] == way], ours[ours[:, 2] == way]) for way in np.unique(theirs[:, 2])
    )
    if repeated and (State.of(total.cells).at(state.ids[state.digests > 1]) > 1).any():
        raise JemapError(f"{path} holds tokens that an earlier file holds too, and they would count twice")


def _repeated(new: np.ndarray, held: np.ndarray) -> set[int]:
    classes: dict[int, set[int]] = {}
    for digest, part, _ in held[np.isin(held[:, 0], new[:, 0])].tolist():
        classes.setdefault(digest, set()).add(part)
    return {
        digest
        for digest, part, _ in new.tolist()
        if digest in classes and (not part or classes[digest] & {0, part})
    }


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")
