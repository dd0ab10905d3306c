"""Reading chosen columns from CSV, TSV and Praat tables, and from sheets."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from jemap.errors import JemapError
from jemap.io import fields, text
from jemap.io.paths import is_workbook
from jemap.io.source import END_BYTES, SAMPLE_ROWS, Chunk, matrix
from jemap.tables.arrow import from_list, to_bytes, whole
from jemap.threads import in_parallel


class _Wanted(NamedTuple):
    """Columns by position, and how their numbers are written."""

    texts: dict[str, int]
    numbers: list[int]
    decimal: str
    strict: bool = True  # or else what is not a number is read as infinity


def open_blocks(path: Path, sheet: str | None = None) -> Iterator[text.Block]:
    if not is_workbook(path):
        return text.blocks(path)
    from jemap.io.workbook import as_csv

    return iter([text.Block(as_csv(path, sheet), 1.0)])


class DelimitedFile:
    """A text table, which is read only once, so that it may be a pipe.

    Arrow parses each block. A block that it refuses, or might misread, is parsed again cell by cell,
    which forgives more and can name the cell at fault. Rows are numbered as in a spreadsheet.
    """

    typed = False

    def __init__(self, path: Path, sheet: str | None = None) -> None:
        self.path, self._size, self._tail = path, 0, b""
        self._blocks = open_blocks(path, sheet)
        data, done = next(self._blocks, text.Block(b"", 1.0))
        self._layout = text.find_layout(data, str(path))
        self._first = text.Block(data.split(b"\n", self._layout.skipped)[-1], done)
        self.names = self._layout.names
        self._named_width = max((i + 1 for i, name in enumerate(self.names) if name), default=0)

    def numeric_columns(self) -> list[str]:
        """The columns that hold numbers in the first rows, or further down if they start out empty."""
        if not self._layout.sample:
            raise JemapError(f"{self.path} has no rows below its header")
        columns = [self._top(i) for i in range(len(self.names))]
        if late := [
            i for i, name in enumerate(self.names) if name and set(columns[i]) <= set(fields.MISSING)
        ]:
            more = self._split(self._first.data, self._layout.skipped + 1)
            for i in late:
                columns[i] = [row[i] for row in more if i < len(row)]
        return [
            name for name, column in zip(self.names, columns, strict=True) if fields.holds_numbers(column)
        ]

    def sample(self, texts: Sequence[str], numbers: Sequence[str]) -> Chunk:
        wanted = self._wanted(texts, numbers, strict=False)
        parsed = self._by_arrow(wanted, text.Block(text.head(self._first.data, SAMPLE_ROWS), 0.0))
        return (
            parsed
            if isinstance(parsed, Chunk)
            else self._cell_by_cell(wanted, parsed, self._layout.skipped + 1)[0]
        )

    def chunks(self, texts: Sequence[str], features: Sequence[str]) -> Iterator[Chunk]:
        """Yield the columns `texts` as text and `features` as numbers, leaving out blank rows."""
        wanted = self._wanted(texts, features, strict=True)
        row = self._layout.skipped + 1
        for parsed in in_parallel(partial(self._by_arrow, wanted), self._every_block()):
            if isinstance(parsed, Chunk):
                chunk, lines = parsed._replace(rows=range(row, row + len(parsed.x))), len(parsed.x)
            else:
                chunk, lines = self._cell_by_cell(wanted, parsed, row)
            row += lines
            if chunk.rows:
                yield chunk

    def ends(self) -> bytes:
        return b"%d %b%b" % (self._size, self._first.data[:END_BYTES], self._tail)

    def _every_block(self) -> Iterator[text.Block]:
        for block in chain([self._first], self._blocks):
            self._size, self._tail = (
                self._size + len(block.data),
                (self._tail + block.data[-END_BYTES:])[-END_BYTES:],
            )
            yield block

    def _wanted(self, texts: Sequence[str], numbers: Sequence[str], strict: bool) -> _Wanted:
        place = {name: i for i, name in enumerate(self.names)}
        columns = [self._top(place[name]) for name in numbers]
        if strict:
            fields.require_plain_decimals(columns, str(self.path))
        return _Wanted(
            {name: place[name] for name in texts},
            [place[name] for name in numbers],
            fields.decimal_mark(columns),
            strict,
        )

    def _top(self, column: int) -> list[str]:
        return [row[column] for row in self._layout.sample if column < len(row)]

    def _split(self, data: bytes, first_row: int) -> list[list[str]]:
        return text.split_rows(data.decode(), self._layout.delimiter, str(self.path), first_row)

    def _by_arrow(self, wanted: _Wanted, block: text.Block) -> Chunk | text.Block:
        """The block's rows, not yet numbered; or the block, if it needs more care."""
        if not wanted.numbers:
            return block
        width = max(len(self._layout.sample[0]) if self._layout.sample else 0, self._named_width)
        spare = range(len(self.names), width)  # as when rows end in a delimiter, and the header does not
        types = {str(i): pa.string() for i in (*wanted.texts.values(), *spare)}
        types |= {str(i): pa.float64() for i in wanted.numbers}
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(block.data),
                arrow_csv.ReadOptions(
                    column_names=list(map(str, range(width))),
                    use_threads=False,
                    block_size=len(block.data) + 1,
                ),
                arrow_csv.ParseOptions(delimiter=self._layout.delimiter, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=types,
                    include_columns=list(types),
                    null_values=fields.MISSING,
                    decimal_point=wanted.decimal,
                ),
            )
        except pa.ArrowException:
            return block
        columns = dict(zip(map(int, types), map(whole, table.columns), strict=True))
        texts = {name: fields.tidy(columns[i]) for name, i in wanted.texts.items()}
        numbers = [columns[i] for i in wanted.numbers]
        if any(len(to_bytes(columns[i])[0]) for i in spare) or _may_have_blank_rows(texts, numbers):
            return block
        # Arrow keeps a quotation mark that follows a space, and lets a stray one swallow rows.
        if b'"' in block.data and (
            any(ord('"') in to_bytes(column)[0] for column in texts.values())
            or text.count(block.data, "\n") != table.num_rows
        ):
            return block
        return Chunk(texts, matrix(numbers), (), block.done)

    def _cell_by_cell(self, wanted: _Wanted, block: text.Block, first_row: int) -> tuple[Chunk, int]:
        """The block's rows, and how many there were with the blank ones."""
        lines = self._split(block.data, first_row)
        rows = {row: line for row, line in enumerate(lines, first_row) if any(line)}
        values = [self._numbers(wanted, line, row) for row, line in rows.items()]
        x = np.array(values).reshape(len(rows), len(wanted.numbers))
        texts = {
            name: fields.tidy(from_list([line[i] for line in rows.values()]))
            for name, i in wanted.texts.items()
        }
        return Chunk(texts, x, list(rows), block.done), len(lines)

    def _numbers(self, wanted: _Wanted, line: list[str], row: int) -> list[float]:
        if len(line) < self._named_width or any(line[len(self.names) :]):
            raise JemapError(
                f"{self.path}, row {row}: the header in row {self._layout.skipped} has "
                f"{len(self.names)} columns, and this row has {len(line)}"
            )
        values = []
        for i in wanted.numbers:
            try:
                values.append(fields.number(line[i], wanted.decimal))
            except ValueError as error:
                if wanted.strict:
                    raise JemapError(f"{self.path}, row {row}, column {self.names[i]!r}: {error}") from None
                values.append(np.inf)
        return values


def _may_have_blank_rows(texts: dict[str, pa.Array], numbers: list[pa.Array]) -> bool:
    if not all(column.null_count for column in numbers):
        return False
    unmeasured = numbers[0].is_null()
    return not any(pc.min(pc.binary_length(column.filter(unmeasured))).as_py() for column in texts.values())
