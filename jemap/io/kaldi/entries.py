"""The entries of archives, one utterance at a time.

kaldi-native-io reads every form, but it copies each matrix and makes a Python object of each
posterior, which takes longer than adapting. So plain binary entries are taken straight from a
mapped file, and the library goes on from the first entry that is anything else.
"""

import math
import mmap
import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jemap.errors import JemapError
from jemap.io.kaldi.specifiers import Specifier

WINDOW_BYTES = 16 << 20

# Binary Kaldi writes each number as the byte 4 and then its four bytes. Labels stay in these
# cells, their count of frames first, until a whole batch is decoded at once.
CELL = 5
_KEY = rb"([!-~\x80-\xff]+) \x00B"
_MATRIX = re.compile(_KEY + rb"FM (\x04....\x04....)", re.DOTALL)
_CELLS = re.compile(_KEY + rb"((?:%b)*+(?:\x04....)*+)" % (rb"\x04...." * 16), re.DOTALL)
_CLAIM = re.compile(rb"[^\0]*\x00B[FD]M\s(.{10})", re.DOTALL)
_SHAPE = struct.Struct("<xIxI")

Entries = list[tuple[bytes, Any]]


class Kind(NamedTuple):
    """One type of archive, and the two ways to read it."""

    noun: str
    reader: str  # its class in kaldi-native-io
    convert: Callable[[Any], Any]  # from what that class gives
    scan: Callable[[mmap.mmap, int], tuple[Entries, int]]  # the whole entries from an offset, and their end


def entries(specifier: Specifier, kind: Kind) -> Iterator[tuple[bytes, Any]]:
    """Yield each key and value."""
    offset = 0
    if "ark" in specifier.options and (path := specifier.path):
        size = path.stat().st_size
        with path.open("rb") as file:
            while offset < size:
                start = offset - offset % mmap.ALLOCATIONGRANULARITY
                length = min(WINDOW_BYTES, size - start)
                window = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start)
                found, end = kind.scan(window, offset - start)
                if not found:
                    break
                yield from found
                offset = start + end
        if offset == size:
            return
        _require_whole(path, [offset])
    for archive, offsets in specifier.offsets().items():
        _require_whole(archive, offsets)
    yield from _read_with_library(specifier, offset, kind)


def _require_whole(archive: Path, offsets: list[int]) -> None:
    """The library would first make a matrix of whatever size a damaged entry claims, and so fill the memory."""
    if not os.path.isfile(archive):
        return
    size = archive.stat().st_size
    with archive.open("rb", buffering=0) as file:
        for offset in offsets:
            file.seek(min(offset, size))
            if (match := _CLAIM.match(file.read(1024))) and 4 * math.prod(
                _SHAPE.unpack(match[1])
            ) > size - offset:
                raise JemapError(
                    f"cannot read features from {archive} at byte {offset}: it is truncated or damaged"
                )


def _scan_matrices(window: mmap.mmap, position: int) -> tuple[Entries, int]:
    found = []
    while match := _MATRIX.match(window, position):
        shape, start = _SHAPE.unpack(match[2]), match.end()
        if (end := start + 4 * shape[0] * shape[1]) > len(window):
            break
        found.append((match[1], np.ndarray(shape, np.float32, window, start)))
        position = end
    return found, position


def _scan_cells(window: mmap.mmap, position: int) -> tuple[Entries, int]:
    found = []
    # Only what follows an entry shows that it has ended, unless the file ends too.
    limit = len(window) - CELL if len(window) == WINDOW_BYTES else len(window)
    while (match := _CELLS.match(window, position)) and match[2] and match.end() <= limit:
        found.append((match[1], match[2]))
        position = match.end()
    return found, position


def _read_with_library(specifier: Specifier, offset: int, kind: Kind) -> Iterator[tuple[bytes, Any]]:
    try:
        import kaldi_native_io
    except ImportError as error:
        raise JemapError("reading Kaldi archives needs an extra: pip install 'jemap[kaldi]'") from error

    class Reader(getattr(kaldi_native_io, kind.reader)):  # type: ignore[misc]
        def close(self) -> bool:
            """The library's own fails after a failure to open, and hides that the archive was cut short."""
            with suppress(RuntimeError):
                return bool(self._impl and self._impl.is_open and self._impl.close())
            return False

        __del__ = close

    key, whole = None, False
    with suppress(RuntimeError, UnicodeDecodeError):
        reader = Reader(f"{specifier}:{offset}" if offset else str(specifier))
        for key, value in reader:
            yield key.encode(), kind.convert(value)
        whole = reader.close()
    if not whole:
        place = f" after {key!r}" if key else f" from byte {offset}" if offset else ""
        raise JemapError(
            f"cannot read {kind.noun} from {specifier.target}{place}: "
            "it is truncated, damaged or of another type, or what it refers to has failed"
        )


def _pack_alignment(classes: list[int]) -> bytes:
    cells = np.zeros(len(classes) + 1, [("size", "u1"), ("number", "<i4")])
    cells["number"] = [len(classes), *classes]
    return cells.tobytes()


def _pack_posterior(frames: list[list[tuple[int, float]]]) -> bytes:
    layout = "".join("xi" + "xixf" * len(pairs) for pairs in frames)
    numbers = chain.from_iterable(chain([len(pairs)], *pairs) for pairs in frames)
    return struct.Struct(f"<xi{layout}").pack(len(frames), *numbers)


def _scan_nothing(window: mmap.mmap, position: int) -> tuple[Entries, int]:
    return [], position


SPEAKERS = Kind("speakers", "SequentialTokenReader", str.encode, _scan_nothing)
FEATURES = Kind("features", "SequentialFloatMatrixReader", np.copy, _scan_matrices)
ALIGNMENTS = Kind("alignments", "SequentialInt32VectorReader", _pack_alignment, _scan_cells)
POSTERIORS = Kind("posteriors", "SequentialPosteriorReader", _pack_posterior, _scan_cells)
