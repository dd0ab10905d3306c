"""A sheet of a workbook, as the CSV that holds the same cells."""

import csv
import io
from pathlib import Path
from typing import Any

import python_calamine as calamine

from jemap.errors import Doubt, JemapError
from jemap.io.columns import listing
from jemap.io.text import FEWEST_ROWS
from jemap.tables.features import is_known


def as_csv(path: Path, sheet: str | None) -> bytes:
    """Without a `sheet`, the only one that has a table of tokens, or that has anything at all."""
    try:
        with calamine.load_workbook(path) as book:
            sheets = [one.name for one in book.sheets_metadata if one.typ == calamine.SheetTypeEnum.WorkSheet]
            name = _obvious(path, book, sheets) if sheet is None else _named(path, sheet, sheets)
            chosen = book.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods")
            rows = chosen.to_python(skip_empty_area=False)
            # A speaker's cell is often merged down over all their rows.
            for (top, column), (bottom, _) in chosen.merged_cell_ranges or ():
                for row in rows[top + 1 : bottom + 1]:
                    row[column : column + 1] = rows[top][column : column + 1]
    except (calamine.CalamineError, OSError) as error:
        raise JemapError(f"cannot read {path} as a workbook: {error}") from error
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_spelled, row) for row in rows)
    return text.getvalue().encode()


def _spelled(cell: Any) -> Any:
    """A spreadsheet keeps 15 digits. A longer number gets an exponent, which marks it as no exact id."""
    if isinstance(cell, bool) or not isinstance(cell, int | float) or cell % 1:
        return cell
    return int(cell) if abs(cell) < 1e15 else f"{cell:.16e}"


def _named(path: Path, sheet: str, sheets: list[str]) -> str:
    for name in sheets:
        if name.strip().casefold() == sheet.strip().casefold():
            return name
    if sheet.isdecimal() and 1 <= int(sheet) <= len(sheets):
        return sheets[int(sheet) - 1]
    raise JemapError(f"{path} has no sheet {sheet!r}; its sheets are {listing(sheets)}")


def _obvious(path: Path, book: calamine.CalamineWorkbook, sheets: list[str]) -> str:
    if len(sheets) == 1:
        return sheets[0]
    opened = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in sheets}
    tops = {name: rows for name, sheet in opened.items() if (rows := sheet.to_python(nrows=FEWEST_ROWS))}
    if not tops:
        raise JemapError(f"{path} is empty")
    # A table of tokens names a speaker and a label, and is longer than a list of participants or of means.
    roles = {
        name: max(min(sum(is_known(str(cell)) for cell in row), 2) for row in rows)
        for name, rows in tops.items()
    }
    longest = max(tops, key=lambda name: opened[name].height)
    if any(roles[name] >= roles[longest] for name in tops if name != longest):
        raise Doubt(path, [f"it has several sheets: {listing(tops)}"], {"--sheet": [longest]})
    return longest
