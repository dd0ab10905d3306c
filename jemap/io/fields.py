"""What the cells of a text table mean: numbers, missing values, and ids that look like formulas."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jemap.errors import JemapError
from jemap.tables.arrow import to_bytes

# In a feature only. An id or a label is missing only when it is empty.
MISSING = ("", "--undefined--", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None")

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_MEANT_AS_NUMBER = re.compile(r"[-+−(]?[.,]?\d[\d.,\s]*([eE][-+]?\d+)?[-)]?\s*[a-zA-Z%µ]{0,3}")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")

# Apostrophes in front count too, so that escaping can always be undone.
_FORMULA = r"(?s)^'*\s*[-+=@]."
_SIGNED_NUMBER = rf"^'*\s*{_NUMBER.pattern}$"


def looks_numeric(cell: str) -> bool:
    """Whether the cell was meant as a number, even if it cannot be read as one, like `12 Hz`."""
    return _MEANT_AS_NUMBER.fullmatch(cell) is not None


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether a column is one of numbers. The bar is low, so that typos cannot hide a feature."""
    filled = [cell for cell in cells if cell not in MISSING]
    return bool(filled) and 4 * sum(map(looks_numeric, filled)) >= len(filled)


def number(cell: str, decimal: str) -> float:
    """Read a cell as a number, or as NaN if it is missing. Raises ValueError."""
    if cell in MISSING:
        return math.nan
    plain = cell.replace("−", "-").replace(decimal, ".")
    if (decimal == "," and "." in cell) or not _NUMBER.fullmatch(plain):
        mark = " with a decimal comma, like the others" if decimal == "," else ""
        raise ValueError(f"{cell!r} is not a number{mark}")
    return float(plain)


def decimal_mark(columns: Sequence[Sequence[str]]) -> str:
    """Choose between `.` and `,` from a sample of numeric columns."""
    return "," if len(_marked(columns, ",")) > len(_marked(columns, ".")) else "."


def require_plain_decimals(columns: Sequence[Sequence[str]], where: str) -> None:
    """Refuse to guess at `1,234`."""
    marked = _marked(columns, mark := decimal_mark(columns))
    if (
        marked
        and all(map(_MAYBE_THOUSANDS.fullmatch, marked))
        and (mark == "," or any(map(_mixes_hundreds_and_units, columns)))
    ):
        raise JemapError(
            f"{where}: the {mark!r} in {marked[0]!r} could mark decimals or thousands; "
            "save the table with decimal points and no marks between thousands"
        )


def _marked(columns: Sequence[Sequence[str]], mark: str) -> list[str]:
    return [
        cell for column in columns for cell in column if mark in cell and (mark == "." or looks_numeric(cell))
    ]


def _mixes_hundreds_and_units(column: Sequence[str]) -> bool:
    """Whether a column has both 980 and 1.020, as when points mark thousands."""
    return all(any(re.fullmatch(form, cell) for cell in column) for form in (r"\d{3}", r"\d\.\d{3}"))


def tidy(texts: pa.Array) -> pa.Array:
    """Ids and labels as they were meant: without stray spaces, and with formulas unescaped."""
    data, offsets = to_bytes(texts)
    if not len(data):
        return texts
    # A look at each end is several times faster than trimming. Spaces and the apostrophe are low in
    # ASCII, and as signed bytes all else that might be a space is lower still.
    ends = [data.view(np.int8).take(places, mode="clip") for places in (offsets[:-1], offsets[1:] - 1)]
    if min(ends[0].min(), ends[1].min()) > ord("'"):
        return texts
    return unescape_formulas(pc.utf8_trim_whitespace(texts))


def escape_formulas(texts: pa.Array) -> pa.Array:
    """Put an apostrophe before each text that a spreadsheet would run, such as `=1+1`."""
    return _edit_formulas(texts, "^(.)", r"'\1")


def unescape_formulas(texts: pa.Array) -> pa.Array:
    """Undo `escape_formulas`."""
    return _edit_formulas(texts, "^'(.*)", r"\1") if pc.any(pc.starts_with(texts, "'")).as_py() else texts


def _edit_formulas(texts: pa.Array, pattern: str, replacement: str) -> pa.Array:
    formulas = pc.match_substring_regex(texts, _FORMULA)
    if not pc.any(formulas).as_py():
        return texts
    formulas = pc.and_not(formulas, pc.match_substring_regex(texts, _SIGNED_NUMBER))
    edited = pc.replace_substring_regex(texts, f"(?s){pattern}", replacement, max_replacements=1)
    return pc.if_else(formulas, edited, texts)
