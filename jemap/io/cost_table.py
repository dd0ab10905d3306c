"""Reading a table of costs: a row for each decision, and a column for each true class."""

import math
from collections import Counter
from pathlib import Path

from jemap.errors import JemapError
from jemap.io import fields, text
from jemap.io.delimited import open_blocks
from jemap.tables.arrow import from_list


def read_costs(path: Path) -> dict[str, dict[str, float]]:
    """Read `{decision: {true class: cost}}`. The first column names the decisions."""
    data = b"".join(block.data for block in open_blocks(path))
    layout = text.find_layout(data, str(path))
    below = data.split(b"\n", layout.skipped)[-1].decode()
    lines = text.split_rows(below, layout.delimiter, str(path), layout.skipped + 1)
    rows = {n: line for n, line in enumerate(lines, layout.skipped + 1) if any(line)}
    if not rows:
        raise JemapError(f"{path} needs a header of true classes, and a row of costs for each decision")
    width = max(len(layout.names), *map(len, rows.values()))
    rows = {n: line + [""] * (width - len(line)) for n, line in rows.items()}
    names, table = (
        _as_typed(layout.names + [""] * (width - len(layout.names))),
        list(zip(*rows.values(), strict=True)),
    )
    # Decisions are named as the classes are. Any other column of words is a remark.
    words = [i for i, column in enumerate(table) if any(column) and not fields.holds_numbers(column)]
    axis = next((i for i in words if set(table[i]) & {*layout.names} - {""}), 0)
    columns = {
        i: names[i] for i in range(width) if i != axis and i not in words and (names[i] or any(table[i]))
    }
    decisions = _as_typed(list(table[axis]))
    if "" in decisions or "" in columns.values() or not columns:
        raise JemapError(f"{path}: every cost needs a decision in its row, and a true class above it")
    for heads, what in ((decisions, "rows"), (columns.values(), "columns")):
        name, times = Counter(heads).most_common(1)[0]
        if times > 1:
            raise JemapError(f"{path} has {times} {what} for {name!r}")
    fields.require_plain_decimals(numbers := [table[i] for i in columns], str(path))
    decimal = fields.decimal_mark(numbers)

    def cost(n: int, i: int) -> float:
        try:
            if math.isfinite(value := fields.number(rows[n][i], decimal)):
                return value
            raise ValueError("the cost is missing")
        except ValueError as error:
            raise JemapError(f"{path}, row {n}, column {columns[i]!r}: {error}") from None

    return {
        decision: {name: cost(n, i) for i, name in columns.items()}
        for decision, n in zip(decisions, rows, strict=True)
    }


def _as_typed(names: list[str]) -> list[str]:
    return fields.unescape_formulas(from_list(names)).to_pylist()
