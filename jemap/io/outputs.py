"""The one rule for replacing a file: only with output of the kind that jemap plainly wrote there before."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from jemap.errors import JemapError
from jemap.io import store
from jemap.io.atomic import Name, failing_to_write, is_stream, replacing
from jemap.io.paths import CODECS, is_parquet
from jemap.io.sqlite import is_database
from jemap.tables.features import is_known

DRAWN_BY = "Drawn by jemap"  # in a picture's metadata
_LONGEST_HEADER = 1 << 20
_LARGEST_PICTURE = 1 << 26
_EVALUATION = re.compile(
    rb'.* features\.\r?\nWhole speakers are held out, in |\{(\s*"\w+": \d+,){4}\s*"folds": \d+,\s*"one_token": '
)


class Kind(NamedTuple):
    name: str
    is_in: Callable[[Path], bool]


@contextmanager
def writing(path: Name, kind: Kind) -> Iterator[BinaryIO]:
    require_replaceable(path, kind)
    with replacing(path) as file:
        yield file


def require_replaceable(path: Name, kind: Kind) -> bool:
    """Raise unless this kind of output may be written to `path`. Gives whether it would replace anything."""
    file = Path(path)
    with failing_to_write(path):
        if is_stream(path):
            return False
        if file.is_dir() or not os.path.isdir(os.path.dirname(os.path.realpath(file))):
            raise JemapError(
                f"cannot write {path}: {'it is a folder' if file.is_dir() else 'no such folder'}"
            )
        if not file.exists() or not file.stat().st_size:
            return False
        if not os.access(file, os.W_OK):
            raise JemapError(f"cannot write {path}: it is read-only")
        if is_database(file):
            raise JemapError(
                f"{path} is a database, which would be replaced with {kind.name}; use another name"
            )
        if not kind.is_in(file):
            held = next((other.name for other in _KINDS if other.is_in(file)), "something else")
            raise JemapError(
                f"{path} holds {held}, which would be replaced with {kind.name}; delete it, or use another name"
            )
    return True


def _holds_profiles(path: Path) -> bool | None:
    """None if it is not a stored file at all."""
    with suppress(JemapError):
        return store.holds_profiles(path)
    return None


def are_results(names: list[str]) -> bool:
    """Whether the columns are just those that one of the commands writes. Covariates may follow the speaker."""
    first = names.index("count") + 1 if "count" in names else len(names)
    means = [name + end for name in names[first::3] for end in ("", "_low", "_high")]
    if names == ["label", "covariate", "feature", "estimate", "low", "high"]:
        return True
    if names[:1] == ["speaker"] and (
        (means and names[first - 2 :] == ["label", "count", *means])
        or names[1:4] == ["label", "trust", "weight"]
        or names[-3:] == ["distance", "overlap", "p_same"]
    ):
        return True
    if names[:1] != ["speaker"] or "predicted" not in names:
        return False
    verdicts = [name for name in names[names.index("predicted") :] if not name.startswith("p_")]
    return verdicts == ["predicted", "probability", *["surprise"] * ("label" in names)]


def _header(path: Path) -> list[str]:
    """The first row, in the forms that jemap writes it and that a spreadsheet saves it again."""
    with suppress(OSError, ValueError, pa.ArrowException):
        if is_parquet(path):
            import pyarrow.parquet as pq

            return pq.read_schema(path).names
        with pa.input_stream(path.open("rb"), CODECS.get(path.suffix.lower())) as stream:
            line = stream.read(_LONGEST_HEADER).partition(b"\n")[0].decode("utf-8-sig", "replace").strip()
        delimiter = next((mark for mark in line if mark in ",;\t"), ",")
        return [cell.strip("\"'") for cell in re.findall(rf'"(?:[^"]|"")*"|[^{delimiter}]+', line)]
    return []


def _start(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _is_picture(path: Path) -> bool:
    """A paper or a poster with one of our pictures in it has the metadata of its own maker too."""
    data = _start(path, _LARGEST_PICTURE)
    pictorial = data.startswith((b"\x89PNG", b"%PDF", b"<?xml"))
    return (
        pictorial and DRAWN_BY.encode() in data and data.count(b"/Producer") < 2 and b"inkscape" not in data
    )


MODEL = Kind("a model", lambda path: _holds_profiles(path) is False)
PROFILES = Kind("profiles", lambda path: _holds_profiles(path) is True)
RESULTS = Kind("a table of results", lambda path: are_results(_header(path)))
EVALUATION = Kind("an evaluation", lambda path: _EVALUATION.match(_start(path, 1000)) is not None)
PICTURE = Kind("a picture", _is_picture)
_KINDS = (
    MODEL,
    PROFILES,
    RESULTS,
    EVALUATION,
    PICTURE,
    Kind("tokens", lambda path: any(map(is_known, _header(path)))),
)
