"""A text table as blocks of whole rows, and the layout that its first rows show."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jemap.errors import JemapError
from jemap.io.fields import MISSING, looks_numeric
from jemap.io.paths import CODECS
from jemap.tables.features import is_known

BLOCK_BYTES = 4 << 20
LONGEST_ROW = 64 << 20
MOST_ROWS, TOP_BYTES, FEWEST_ROWS = 200, 1 << 12, 20  # from which a layout is judged
ENCODINGS = {
    "utf_8": "utf_8_sig",
    "utf_16": "utf_16",
    "cp1252": "cp1252",
}  # and the codec that drops its mark
_NOT_TEXT = (
    "is not text in UTF-8, in Windows-1252, or in UTF-16 with a byte-order mark; save it as CSV in UTF-8"
)


class Block(NamedTuple):
    """Whole rows in UTF-8, each ending in a line feed."""

    data: bytes
    done: float  # the share of the file read so far


class Layout(NamedTuple):
    """How a table is laid out, and a sample of its cells."""

    delimiter: str
    names: list[str]
    skipped: int  # the lines down to and including the header
    sample: list[list[str]]  # the first rows below the header


def blocks(path: Path) -> Iterator[Block]:
    """Read a file, compressed or not, in any of `ENCODINGS`."""
    decoder, codec, rest = None, CODECS.get(path.suffix.lower()), b""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with path.open("rb") as file:
            size = path.stat().st_size if path.is_file() else 0
            stream = pa.input_stream(file, compression=codec) if codec else file
            while raw := stream.read(BLOCK_BYTES):
                if decoder is None and not raw.isascii():
                    decoder = codecs.getincrementaldecoder(_encoding(raw))()
                data = rest + newlines.decode(decoder.decode(raw) if decoder else raw.decode()).encode()
                end = _end_of_rows(data)
                rest = data[end:]
                if len(rest) > LONGEST_ROW:
                    raise JemapError(f"{path} has a row of over {LONGEST_ROW >> 20} MB; is it a table?")
                if end:
                    yield Block(data[:end], file.tell() / size if size else 0.0)
            rest += newlines.decode(decoder.decode(b"", final=True) if decoder else "", final=True).encode()
    except UnicodeDecodeError as error:
        raise JemapError(f"{path} {_NOT_TEXT}") from error
    except (OSError, pa.ArrowException) as error:
        raise JemapError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if rest:
        yield Block(rest.removesuffix(b"\n") + b"\n", 1.0)


def _encoding(block: bytes) -> str:
    """The first of `ENCODINGS` that reads the block. Left to guess, the library takes IPA for other alphabets."""
    from charset_normalizer import from_bytes

    if len(block) == BLOCK_BYTES and b"\0" not in block:
        block = block.rstrip(bytes(range(128, 256))) or block  # it may end within a character
    found = from_bytes(block, cp_isolation=list(ENCODINGS), threshold=math.inf, preemptive_behaviour=False)
    possible = {name for match in found for name in match.could_be_from_charset}
    if len(re.findall("[^\0-\x7f\ufffd]", text := block.decode(errors="replace"))) > text.count("\ufffd") > 0:
        possible.discard("cp1252")  # UTF-8 with a few stray bytes, which would all be garbled
    return next((codec for name, codec in ENCODINGS.items() if name in possible), "utf_8_sig")


def count(data: bytes, character: str, end: int | None = None) -> int:
    """Like `bytes.count`, and several times faster."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8)[:end] == ord(character)))


def head(data: bytes, lines: int) -> bytes:
    """The whole rows among the first lines."""
    top = b"".join(islice(io.BytesIO(data), lines))
    return top[: _end_of_rows(top)]


def _end_of_rows(data: bytes) -> int:
    """The end of the last line that does not stop inside quotation marks."""
    end = last = data.rfind(b"\n") + 1
    quotes = count(data, '"', end) if b'"' in data else 0
    while quotes % 2:
        earlier = data.rfind(b"\n", 0, data.rfind(b'"', 0, end)) + 1
        quotes, end = quotes - data.count(b'"', earlier, end), earlier
    return end or last  # a mark that nothing closes must not hold back the whole file


def split_rows(text: str, delimiter: str, where: str, first_row: int = 1) -> list[list[str]]:
    """Split text into cells without stray spaces. An empty line gives a row of no cells."""
    if delimiter != " ":
        text = re.sub(f'" +(?=[{delimiter}\n])', '"', text)
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        if delimiter != "\t":
            row = first_row + len(rows)
            raise JemapError(f"{where}, row {row}: a quotation mark is not closed properly") from error
        # Praat and FAVE quote nothing, and in SAMPA a quotation mark is stress.
        rows = [line.split("\t") for line in text.removesuffix("\n").split("\n")]
    return [[cell.strip() for cell in row] for row in rows]


def find_layout(data: bytes, where: str) -> Layout:
    """Find the delimiter and the header in the first block, passing over any title."""
    size = min(max(count(data, "\n", TOP_BYTES), FEWEST_ROWS), MOST_ROWS)
    lines = head(data, size).decode().split("\n")
    filled = [line for line in lines if line.strip()]
    if not filled:
        raise JemapError(f"{where} is empty")
    if "\0" in filled[0]:
        raise JemapError(f"{where} {_NOT_TEXT}")
    delimiter = _delimiter(filled)
    rows = [_cells(line, delimiter) for line in lines]
    header = _header_index(rows)
    below = "\n".join(lines[header + 1 :])
    sample = [row for row in split_rows(below, delimiter, where, header + 2) if any(row)]
    return Layout(delimiter, rows[header], header + 1, sample)


def _delimiter(lines: list[str]) -> str:
    """One that most lines have, and best of all one that sets off a speaker's or a label's column."""
    # Commas come after the others, since they also serve as decimal marks.
    usual = [mark for mark in "\t;,| " if 2 * sum(mark in line for line in lines) > len(lines)] or [","]
    for line in lines[:FEWEST_ROWS] if usual[1:] else ():
        for mark in usual:
            if mark != " " and len(cells := _cells(line, mark)) > 2 and any(map(is_known, cells)):
                return mark
    return usual[0]


def _cells(line: str, delimiter: str) -> list[str]:
    """Split one line leniently, since a title need not follow the table's rules."""
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # a cell of over 128 kB
        return []


def _header_index(rows: list[list[str]]) -> int:
    """The row that looks most like a header, down to the first row of data."""
    widths = [len(row) - row.count("") for row in rows]
    widest, ranks = max(widths), []
    for index, (row, width) in enumerate(zip(rows, widths, strict=True)):
        wide = 2 * width > widest
        numeric = any(cell and (cell in MISSING or looks_numeric(cell)) for cell in row)
        ranks.append((width > 1 and any(map(is_known, row)), wide, not numeric, width, index))
        if wide and numeric:
            break
    return max(ranks)[-1]
