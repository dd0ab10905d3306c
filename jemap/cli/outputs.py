"""Where results go, and the checks that keep -o from destroying something by mistake."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jemap.cli.console import counted, say, working
from jemap.errors import JemapError
from jemap.io.paths import TEXT_SUFFIXES

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from jemap.model import Model
    from jemap.profiles import Profiles

Kind = Literal["a model", "profiles", "results"]
SPREADSHEETS = (".xlsx", ".xls", ".ods")


def check_output(path: Path | None, inputs: Iterable[str | Path], kind: Kind = "results") -> None:
    """Refuse, before any work, a path that cannot be written, is an input, or holds another kind of file."""
    if path is None:
        return
    if path.is_dir() or not path.resolve().parent.is_dir():
        raise JemapError(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "no such folder"))
    if kind == "results" and path.suffix == ".jemap":
        raise JemapError(f"{path} is a name for a model or profiles; give -o another for these results")
    if path.suffix.lower() in SPREADSHEETS:
        raise JemapError(
            f"cannot write {path}: jemap writes no workbooks, but spreadsheets open its .csv files"
        )
    if path.is_file():
        _check_replacing(path, inputs, kind)
    if kind != "results" and path.suffix.lower() in TEXT_SUFFIXES:
        raise JemapError(f"{path} is a name for a table, not for {kind}; give -o a name that ends in .jemap")


def _check_replacing(path: Path, inputs: Iterable[str | Path], kind: Kind) -> None:
    for given in map(Path, inputs):
        if given.exists() and (given.samefile(path) or given.resolve() in path.resolve().parents):
            raise JemapError(f"{path} is an input, and -o would overwrite it")
    held = _kind_of(path)
    if held != kind and path.stat().st_size:
        what = "something else" if held == "results" else held
        raise JemapError(
            f"{path} holds {what}, which -o would replace with {kind}; delete it, or use another name"
        )


def _kind_of(path: Path) -> Kind:
    from jemap.io.store import describe

    try:
        return "a model" if describe(path).speakers is None else "profiles"
    except JemapError:
        return "results"


def check_not_tokens(path: Path | None, model: Model) -> None:
    """Refuse to put results in place of measurements: a table with the features that no command wrote."""
    from jemap.io.columns import key
    from jemap.io.tables import open_table
    from jemap.tables.inputs import source_columns

    try:
        names = open_table(path).names if path and path.is_file() and path.suffix != ".ark" else []
    except JemapError:
        return
    ours = "predicted" in names or names[:3] == ["speaker", "label", "count"]
    if not ours and set(map(key, source_columns(model.features, names))) <= set(map(key, names)):
        raise JemapError(f"{path} holds tokens, which -o would replace with results; use another name")


def write_rows(rows: pa.RecordBatchReader, path: Path | None) -> None:
    """Write a table to a file, or as CSV to standard output."""
    from jemap.io.writing import write_csv, write_table

    if path is None:
        write_csv(rows, sys.stdout.buffer)
    else:
        with working(f"Writing {path}"):
            write_table(rows, path)


def write_means(profiles: Profiles, path: Path) -> None:
    """Write a Kaldi archive with a matrix for each speaker: a row for each class, in the model's order."""
    from jemap.io.atomic import replacing
    from jemap.io.kaldi import write_matrices
    from jemap.threads import ahead

    def chunks() -> Iterator[tuple[list[str], np.ndarray]]:
        for speakers, posterior in profiles.chunks():
            yield list(map(str, speakers.to_pylist())), profiles.model.to_units(posterior.means)

    with working(f"Writing {path}"), replacing(path) as temporary, temporary.open("wb") as file:
        write_matrices(ahead(chunks()), file)
    say(f"Wrote {path}: the means of {counted(len(profiles), 'speaker')}.")


def save_profiles(profiles: Profiles, path: Path, sources: Iterable[Path]) -> None:
    """Profiles at `path` that are not among the `sources` are replaced only if no speaker is lost."""
    from jemap.distributed import current
    from jemap.io.store import describe

    team = current()
    old = team.own(path)
    replaces = old.is_file() and old.stat().st_size > 0 and not any(map(old.samefile, map(team.own, sources)))
    if any(team.gather(replaces, "looking for profiles")):
        _check_none_lost(profiles, old if replaces else None)
    before = f" It held {counted(describe(old).tokens, 'token')}, which these replace." if replaces else ""
    with working(f"Writing {path}"):
        profiles.save(path)
    held = team.gather((len(profiles), profiles.tokens), "counting speakers")
    speakers, tokens = map(sum, zip(*held, strict=True))
    if team.rank == 0:
        say(f"Wrote {path}: {counted(speakers, 'speaker')}, {counted(tokens, 'token')}.{before}")


def _check_none_lost(profiles: Profiles, old: Path | None) -> None:
    import numpy as np

    from jemap.distributed import current
    from jemap.io.store import fingerprints
    from jemap.tables import names

    own = names.fingerprints(profiles.cells.names.keys[profiles.cells.rows])
    (kept,) = current().send(None, [own], "comparing speakers")
    if old and (lost := np.isin(fingerprints(old), kept, invert=True).sum()):
        raise JemapError(
            f"{old} holds {counted(lost, 'other speaker')}, whom -o would erase. To add to it, "
            f"give {old} as the first argument; to start afresh, delete it or use another name"
        )
