"""Where results go. `io/outputs.py` has the rule for replacing a file, which a command applies before any work."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jemap.cli.console import counted, say, working
from jemap.errors import JemapError
from jemap.io.paths import TEXT_SUFFIXES, is_kaldi, is_workbook

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from jemap.io.outputs import Kind
    from jemap.profiles import Profiles


def check_output(path: Path | None, inputs: Iterable[Path], kind: Kind) -> None:
    """Refuse a path that cannot be written, is an input, or is meant for something else."""
    from jemap.io import outputs
    from jemap.io.sqlite import is_database

    if path is None or (kind is outputs.PROFILES and is_database(path)):
        return
    stored = kind in (outputs.MODEL, outputs.PROFILES)
    if not stored and path.suffix == ".jemap":
        raise JemapError(f"{path} is a name for a model or profiles; give -o another for these results")
    if is_workbook(path):
        raise JemapError(
            f"cannot write {path}: jemap writes no workbooks, but spreadsheets open its .csv files"
        )
    if is_kaldi(str(path)):
        raise JemapError(f"{path} is a name for a Kaldi archive, in which only adapt and export write means")
    _require_no_input(path, inputs)
    outputs.require_replaceable(path, kind)
    if stored and path.suffix.lower() in TEXT_SUFFIXES:
        raise JemapError(
            f"{path} is a name for a table, not for {kind.name}; give -o a name that ends in .jemap"
        )


def _require_no_input(path: Path, inputs: Iterable[Path]) -> None:
    if os.path.isfile(path) and any(os.path.exists(given) and path.samefile(given) for given in inputs):
        raise JemapError(f"{path} is an input, and -o would overwrite it")


def write_rows(rows: pa.RecordBatchReader, path: Path | None) -> None:
    """Write a table to a file, or as CSV to standard output."""
    from jemap.io.writing import write_csv, write_table

    if path is None:
        write_csv(rows, sys.stdout.buffer)
    else:
        with working(f"Writing {path}"):
            write_table(rows, path)


def check_means(profiles: Profiles, path: Path, inputs: Iterable[Path]) -> None:
    """As far as can be told before the speakers are known."""
    from jemap.io.kaldi import Destination
    from jemap.io.outputs import require_replaceable

    for file, kind in (
        Destination.of(str(path)).kinds(profiles.model.prior.mean.shape, lambda _: True).items()
    ):
        _require_no_input(file, inputs)
        require_replaceable(file, kind)


def write_means(profiles: Profiles, path: Path) -> None:
    """Write a Kaldi archive with a matrix for each speaker: a row for each class, in the model's order."""
    from jemap.io.kaldi import Destination, write_matrices
    from jemap.tables.arrow import from_list
    from jemap.threads import ahead

    def chunks() -> Iterator[tuple[list[str], np.ndarray]]:
        for speakers, posterior in profiles.chunks():
            yield list(map(str, speakers.to_pylist())), profiles.model.to_units(posterior.means)

    def has(keys: list[str]) -> bool:
        return bool(profiles.knows(from_list(keys)).all())

    destination = Destination.of(str(path))
    with working(f"Writing {path}"):
        write_matrices(ahead(chunks()), destination, destination.kinds(profiles.model.prior.mean.shape, has))
    say(f"Wrote {path}: the means of {counted(len(profiles), 'speaker')}.")


def is_same_store(path: Path, output: Path) -> bool:
    """Whether a command can change it in place."""
    from jemap.io.sqlite import is_database

    return is_database(path) and is_database(output) and path.samefile(output)


def save_profiles(profiles: Profiles, path: Path) -> None:
    from jemap.distributed import current
    from jemap.io.database import is_for_a_store
    from jemap.io.outputs import PROFILES, require_replaceable
    from jemap.io.store import describe

    team, before = current(), ""
    old = team.own(path)
    if (
        team.rank == 0
        and not is_for_a_store(old)
        and os.path.realpath(old) not in profiles.origins
        and require_replaceable(old, PROFILES)
    ):
        before = f" It held {counted(describe(old).tokens, 'token')}, which these replace."
    with working(f"Writing {path}"):
        profiles.save(path)
    held = team.gather((len(profiles), profiles.tokens), "counting speakers")
    speakers, tokens = map(sum, zip(*held, strict=True))
    if team.rank == 0:
        say(f"Wrote {path}: {counted(speakers, 'speaker')}, {counted(tokens, 'token')}.{before}")
