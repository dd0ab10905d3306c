"""Reading chosen columns from CSV, TSV and Praat tables."""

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
from jemap.io.source import Chunk, matrix
from jemap.tables.arrow import from_list, to_bytes, whole
from jemap.threads import in_parallel


class _Wanted(NamedTuple):
    """Columns by position, and how their numbers are written."""

    texts: dict[str, int]
    numbers: list[int]
    decimal: str


class DelimitedFile:
    """A text table, which is read only once, so that it may be a pipe.

    Arrow parses each block. A block that it refuses, or might misread, is parsed again cell by cell,
    which forgives more and can name the cell at fault. Rows are numbered as in a spreadsheet.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._blocks = text.blocks(path)
        data, done = next(self._blocks, text.Block(b"", 1.0))
        self._layout = text.find_layout(data, str(path))
        self._first = text.Block(data.split(b"\n", self._layout.skipped)[-1], done)
        self.names = self._layout.names
        self._named_width = max((i + 1 for i, name in enumerate(self.names) if name), default=0)

    def numeric_columns(self) -> list[str]:
        """The columns that hold numbers in the first rows, or further down if they start out empty."""
        if not self._layout.sample:
            raise JemapError(f"{self.path} has no rows below its header")
        columns = [self._sample(i) for i in range(len(self.names))]
        if late := [
            i for i, name in enumerate(self.names) if name and set(columns[i]) <= set(fields.MISSING)
        ]:
            more = self._split(self._first.data, self._layout.skipped + 1)
            for i in late:
                columns[i] = [row[i] for row in more if i < len(row)]
        return [
            name for name, column in zip(self.names, columns, strict=True) if fields.holds_numbers(column)
        ]

    def chunks(self, texts: Sequence[str], features: Sequence[str]) -> Iterator[Chunk]:
        """Yield the columns `texts` as text and `features` as numbers, leaving out blank rows."""
        place = {name: i for i, name in enumerate(self.names)}
        numbers = [place[name] for name in features]
        decimal = fields.decimal_mark([self._sample(i) for i in numbers], str(self.path))
        wanted = _Wanted({name: place[name] for name in texts}, numbers, decimal)
        row = self._layout.skipped + 1
        for parsed in in_parallel(partial(self._by_arrow, wanted), chain([self._first], self._blocks)):
            if isinstance(parsed, Chunk):
                chunk, lines = parsed._replace(rows=range(row, row + len(parsed.x))), len(parsed.x)
            else:
                chunk, lines = self._cell_by_cell(wanted, parsed, row)
            row += lines
            if chunk.rows:
                yield chunk

    def _sample(self, column: int) -> list[str]:
        return [row[column] for row in self._layout.sample if column < len(row)]

    def _split(self, data: bytes, first_row: int) -> list[list[str]]:
        return text.split_rows(data.decode(), self._layout.delimiter, str(self.path), first_row)

    def _by_arrow(self, wanted: _Wanted, block: text.Block) -> Chunk | text.Block:
        """The block's rows, not yet numbered; or the block, if it needs more care."""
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
        x = np.array([self._numbers(wanted, line, row) for row, line in rows.items()])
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
                raise JemapError(f"{self.path}, row {row}, column {self.names[i]!r}: {error}") from None
        return values


def _may_have_blank_rows(texts: dict[str, pa.Array], numbers: list[pa.Array]) -> bool:
    if not all(column.null_count for column in numbers):
        return False
    unmeasured = numbers[0].is_null()
    return not any(pc.min(pc.binary_length(column.filter(unmeasured))).as_py() for column in texts.values())
