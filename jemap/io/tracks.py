"""Tables with a row for each time point: telling them from tables of tokens, and making each track one token.

A feature `F1` becomes `F1@20`, `F1@35`, ... where the tokens share their time points. Otherwise each token is
interpolated at even shares of its own length, as `F1@0%`, `F1@25%`, ...
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from jemap.errors import Doubt, JemapError
from jemap.io.source import Chunk
from jemap.io.table import Table
from jemap.tables.arrow import from_numpy, whole
from jemap.tables.features import key
from jemap.tables.keys import distinct
from jemap.tables.names import Names
from jemap.tables.tokens import Columns

MOST_FEATURES = 64  # beyond which a model would project them, and so lose their units
MOST_INTERPOLATED = 11  # points
_TIME = re.compile(
    r"(.*_)?((time|timepoint|point|percent|percentage|pct)(_.*)?|(t|location|position|measurement|step)(_no|_num)?)"
)
_TOKEN = re.compile(r"token(_?(id|no|num|number))?|(vowel|phone|segment|track|traj)_?id|id")
_POINT = re.compile(r"(.*)@(-?[\d.e+-]+)(%?)")


class Points(NamedTuple):
    features: tuple[str, ...]
    times: Float[np.ndarray, " T"]
    relative: bool  # whether the times are percentages of each token's own length

    @classmethod
    def named(cls, names: Sequence[str]) -> "Points":
        parts = [match.groups() for name in names if (match := _POINT.fullmatch(name))]
        features, times, marks = (tuple(dict.fromkeys(column)) for column in zip(*parts, strict=True))
        return cls(features, np.array(times, float), marks == ("%",))

    @classmethod
    def of(cls, table: Table, columns: Columns) -> "Points":
        """As the first rows have them."""
        features = columns.features or ()
        sample = table.sample(_identifying(columns), [columns.time or ""])
        tokens = _tokens(table, sample, sample.x[:, 0], columns)
        if (length := int(np.median(np.bincount(tokens))) if len(tokens) else 0) < 2:
            raise JemapError(
                f"{table.path}: most tokens have only one row by {columns.time!r}; check --time and --token"
            )
        times, uses = np.unique_counts(sample.x[~np.isnan(sample.x[:, 0]), 0])
        most, usual = max(MOST_FEATURES // len(features), 2), uses > tokens.max() / 2
        if uses[usual].sum() < 0.95 * uses.sum():
            return cls(features, np.linspace(0, 100, min(length, most, MOST_INTERPOLATED)).round(1), True)
        return cls(
            features,
            times[usual][np.unique(np.linspace(0, usual.sum() - 1, most).round().astype(int))],
            False,
        )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            f"{name}@{time:.10g}{'%' * self.relative}" for name in self.features for time in self.times
        )

    def widened(self, table: Table, chunks: Sequence[Chunk], columns: Columns) -> Chunk:
        """All of a file's rows, whose last number is the time. A token's other columns are those of its first row."""
        texts = {
            name: whole(pa.chunked_array([chunk.texts[name] for chunk in chunks])) for name in chunks[0].texts
        }
        rows = Chunk(
            texts,
            np.concatenate([chunk.x for chunk in chunks]),
            np.concatenate([chunk.rows for chunk in chunks]),
            1.0,
        )
        for row in np.flatnonzero(~np.isfinite(rows.x[:, -1]))[:1]:
            raise JemapError(
                f"{table.path}, row {rows.rows[row]}, column {columns.time!r}: the time is missing"
            )
        tokens = _tokens(table, rows, rows.x[:, -1], columns)
        order = np.lexsort([rows.x[:, -1], tokens])
        owners, times, values = tokens[order], rows.x[order, -1], rows.x[order, :-1]
        for row in order[1:][(np.diff(owners) == 0) & (np.diff(times) == 0)][:1]:
            raise JemapError(
                f"{table.path}, row {rows.rows[row]}: its token has that {columns.time!r} twice; "
                "give --token a column that tells tokens apart"
            )
        first = distinct(tokens)[0]
        x = self._interpolated(owners, times, values).transpose(0, 2, 1).reshape(len(first), -1)
        return Chunk(
            {name: texts[name].take(from_numpy(first)) for name in texts}, x, np.take(rows.rows, first), 1.0
        )

    def _interpolated(
        self, owners: Int[np.ndarray, " N"], times: Float[np.ndarray, " N"], values: Float[np.ndarray, "N D"]
    ) -> Float[np.ndarray, "P T D"]:
        """A point is missing if it is outside the token, or next to a missing value."""
        starts, ends = (
            np.searchsorted(owners, np.arange(owners[-1] + 1), side)[:, None] for side in ("left", "right")
        )
        wanted = np.tile(self.times, (len(starts), 1))
        wanted = times[starts] + wanted / 100 * (times[ends - 1] - times[starts]) if self.relative else wanted
        near = 1e-9 * np.abs(wanted)
        # Complex numbers sort by their real part first.
        after = np.searchsorted(owners + 1j * times, np.arange(len(starts))[:, None] + 1j * (wanted - near))
        inside, after = after < ends, np.minimum(after, ends - 1)
        before = np.where(times[after] <= wanted + near, after, after - 1)
        share = ((wanted - times[before]) / np.where(before < after, times[after] - times[before], np.inf))[
            ..., None
        ]
        found = values[before] + share * (values[after] - values[before])
        return np.where((inside & (before >= starts))[..., None], found, np.nan)


def token_column(table: Table, columns: Columns) -> str | None:
    taken = {*columns.speaker, columns.label}
    return next(
        (name for name in table.text_columns() if _TOKEN.fullmatch(key(name)) and name not in taken), None
    )


def require_tokens(table: Table, columns: Columns, by_any_name: bool) -> None:
    """Raise if the rows look like time points. A column with no telling name needs smooth features to prove it."""
    columns = columns._replace(token=token_column(table, columns))
    used = {*_identifying(columns), *columns.covariates, *(columns.features or ())}
    unused = [
        name
        for name in table.header.names
        if name not in used and (by_any_name or _TIME.fullmatch(key(name)))
    ]
    if not (
        candidates := [name for name in table.numeric_columns() if name in unused][:16] if unused else []
    ):
        return
    sample = table.sample(_identifying(columns), [*candidates, *(columns.features or ())[:8]])
    cells = distinct(*_codes(sample, [*columns.speaker, *filter(None, [columns.label])]))[1]
    for name, times in zip(candidates, sample.x.T, strict=False):
        if len(times) < 6 or not np.isfinite(times).all():
            continue
        tokens = _tokens(table, sample, times, columns._replace(time=name))
        sizes, x = np.bincount(tokens), sample.x[:, len(candidates) :]
        if np.median(sizes) < 2 or len(distinct(tokens, np.unique_inverse(times).inverse_indices)[0]) < len(
            times
        ):
            continue
        shared, by_name = (
            len(np.unique(times)) <= 2 * np.median(sizes) < len(times),
            _TIME.fullmatch(key(name)),
        )
        smooth = (
            len(sizes) > 1.5 * cells.max() + 1 and np.median(_scatter(x, tokens) / _scatter(x, cells)) < 0.3
        )
        if (by_name and (shared or smooth or _is_by_id(sample, columns))) or (shared and smooth):
            doubt = (
                f"its rows look like time points of tokens, by {name!r}; if each is a token, give --time none"
            )
            raise Doubt(table.path, [doubt], {"--time": [name]})


def _identifying(columns: Columns) -> list[str]:
    return [
        *dict.fromkeys(
            [*columns.speaker, *filter(None, [columns.label, columns.session, columns.word, columns.token])]
        )
    ]


def _codes(rows: Chunk, names: Sequence[str]) -> list[Int[np.ndarray, " N"]]:
    return [Names().add(rows.texts[name].cast(pa.string())) for name in names]


def _is_by_id(rows: Chunk, columns: Columns) -> bool:
    """Whether the token's column has the same value on several rows."""
    return bool(columns.token) and 2 * len(distinct(*_codes(rows, _identifying(columns)))[0]) <= len(rows.x)


def _tokens(
    table: Table, rows: Chunk, times: Float[np.ndarray, " N"], columns: Columns
) -> Int[np.ndarray, " N"]:
    """With no column for it, a token is a run of rows of one speaker, label and word, over which the time goes up."""
    if _is_by_id(rows, columns):
        return distinct(*_codes(rows, _identifying(columns)))[1]
    codes = distinct(*_codes(rows, _identifying(columns._replace(token=None))))[1]
    return np.cumsum(np.append(False, (np.diff(codes) != 0) | (np.diff(times) <= 0)))[: len(codes)]


def _scatter(x: Float[np.ndarray, "N D"], groups: Int[np.ndarray, " N"]) -> Float[np.ndarray, " D"]:
    """Of each feature between a group's rows, as the median square of steps from one row to another at random."""
    order = np.random.default_rng(0).permutation(len(x))
    order = order[np.argsort(groups[order], kind="stable")]
    steps = np.diff(np.nan_to_num(x[order], posinf=0), axis=0)[np.diff(groups[order]) == 0]
    return np.median(steps**2, axis=0) + 1e-300
