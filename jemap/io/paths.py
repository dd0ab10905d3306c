"""From the names that a user gives to the files that they stand for, and what a file's place says of its rows."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from jemap.errors import JemapError

PARQUET_SUFFIXES = (".parquet", ".pq")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".table")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
KALDI_SPECIFIER = re.compile(r"((?:[a-z]{1,3},)*(?:ark|scp)(?:,[a-z]{1,3})*):")

PLACES = (
    "@file",
    "@folder",
    "@parent",
)  # columns that hold the name of the file, of its folder, and of the one above
ANYWHERE = ":anywhere"  # after a place: one name is one speaker, whatever folder it is in


def is_kaldi(name: str) -> bool:
    """Whether this is `feats.scp`, `feats.ark`, or a specifier such as `ark,t:feats.txt`."""
    return name.endswith((".ark", ".scp")) or KALDI_SPECIFIER.match(name) is not None


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def is_parquet(path: Path) -> bool:
    """By its name or, since Hive gives its files no ending, by its first bytes."""
    suffix = _uncompressed(path).suffix.lower()
    if suffix in (*PARQUET_SUFFIXES, *TEXT_SUFFIXES, ".jemap") or not os.path.isfile(path):
        return suffix in PARQUET_SUFFIXES
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def find_files(paths: Sequence[str | os.PathLike[str]]) -> dict[Path, bool]:
    """The files named and the tables in the folders named, each once, and whether it was itself named."""
    found: dict[str, tuple[Path, bool]] = {}
    for path in expand(paths):
        if path.suffix == ".jemap":
            raise JemapError(f"{path} is a model or profiles, where a table of tokens was expected")
        if not path.is_dir():
            found[os.path.realpath(path)] = path, True
            continue
        if not (inside := _tables_in(path)):
            suffixes = ", ".join(TEXT_SUFFIXES + PARQUET_SUFFIXES + WORKBOOK_SUFFIXES)
            raise JemapError(f"the folder {path} has no table; a table's name ends in one of {suffixes}")
        for file in inside:
            found.setdefault(os.path.realpath(file), (file, False))
    return dict(found.values())


def expand(paths: Sequence[str | os.PathLike[str]]) -> Iterator[Path]:
    """The paths, which must exist, with any pattern that the shell has not expanded."""
    for path in map(str, paths):
        if path == "-" or os.path.exists(path):
            yield Path("/dev/stdin" if path == "-" else path)
        elif "\0" not in path and (matches := glob.glob(path)):
            yield from map(Path, sorted(matches))
        else:
            hint = "" if "." in path or os.sep in path else " as a file; an option takes a list as A,B"
            raise JemapError(f"{path} does not exist{hint}")


def places(path: Path) -> dict[str, str]:
    """The value of each of `PLACES`. `s01.csv.gz` is the file `s01`."""
    file = Path(os.path.abspath(path))
    names = map(_as_text, (_uncompressed(file).stem, file.parent.name, file.parent.parent.name))
    return {place + end: name for place, name in zip(PLACES, names, strict=True) for end in ("", ANYWHERE)}


def partitions(path: Path) -> dict[str, str]:
    """The columns that folders named `column=value` give to a file of a partitioned data set."""
    pairs = (map(unquote, _as_text(folder).split("=", 1)) for folder in path.parts[:-1] if "=" in folder[1:])
    return {name: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def require_distinct_places(paths: Sequence[Path], speaker: Sequence[str]) -> None:
    """`north/s01.csv` and `south/s01.csv` may be two people or one, and only the user knows."""
    used = [level for level, place in enumerate(PLACES) if place in speaker]
    if not used or any(name.endswith(ANYWHERE) for name in speaker):
        return
    top = PLACES[used[-1]]
    seen: dict[str, Path] = {}
    for path in paths:
        name, above = (
            "/".join(places(path)[PLACES[level]] for level in reversed(used)),
            _above(path, used[-1]),
        )
        if _above(other := seen.setdefault(name, path), used[-1]) != above:
            one = ",".join(column + ANYWHERE * (column == top) for column in speaker)
            higher = PLACES[used[-1] + 1 :]
            two = f"give --speaker {','.join([higher[0], *speaker])}" if higher else "rename one"
            raise JemapError(
                f"{other} and {path} would both be speaker {name!r}. If they are two people, {two}; "
                f"if they are one, give --speaker {one}"
            )


def _above(path: Path, level: int) -> str:
    return os.path.abspath(os.path.join(path, *[os.pardir] * (1 + level)))


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in CODECS else path


def _as_text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _tables_in(folder: Path) -> list[Path]:
    """Less any workbook that has been saved as a table beside it. The other workbooks come last."""
    tables = sorted(file for file in folder.rglob("*") if _is_table(file, file.relative_to(folder).parts))
    plain = {file: _uncompressed(file).with_suffix("") for file in tables if not is_workbook(file)}
    saved = set(plain.values())
    return [*plain, *(file for file in tables if is_workbook(file) and file.with_suffix("") not in saved)]


def _is_table(file: Path, parts: Sequence[str]) -> bool:
    if any(part.startswith((".", "~$", "__", "_temporary")) for part in parts) or not file.is_file():
        return False
    if is_parquet(file):  # the writers of data sets keep their own files under such names
        return not any(part.startswith("_") for part in parts)
    return _uncompressed(file).suffix.lower() in TEXT_SUFFIXES or is_workbook(file)
