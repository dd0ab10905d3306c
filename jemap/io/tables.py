"""Tokens from tables: one file, several, or a folder; text, workbooks or Parquet."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jemap.errors import Doubt, JemapError
from jemap.io.choosing import Selection, beside, choose, of_speakers, same_columns
from jemap.io.columns import in_full, listing
from jemap.io.fields import MISSING
from jemap.io.outputs import EVALUATION, RESULTS, are_results
from jemap.io.paths import ANYWHERE, find_files, is_workbook, places, require_distinct_places
from jemap.io.source import Chunk, Excerpt, Source, all_usable, first_bad_value
from jemap.io.table import Table
from jemap.io.tracks import Points, require_tokens, token_column
from jemap.tables import ids
from jemap.tables.arrow import from_list, from_numpy, to_numpy
from jemap.tables.covariates import as_numbers
from jemap.tables.features import key
from jemap.tables.names import Names
from jemap.tables.tokens import Columns, Tokens

SAMPLE_FILES = 8


class Tables(Source):
    """Tokens from tables. The first file settles the features, which the others must have too."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]], selection: Selection = Selection()) -> None:  # noqa: B008
        self.left_out, self._selection = Counter(), selection
        self.paths, self._passed_over = _tables_of_tokens(find_files(paths), selection)
        self._mine, first = self.paths, Table(self.paths[0], selection.sheet)
        self._unread: Table | None = first
        spread = self.paths[1 :: 1 + len(self.paths) // SAMPLE_FILES]

        def others() -> Iterator[Table]:
            return (
                Table(path, selection.sheet) for path in spread if path.is_file()
            )  # a pipe is read only once

        usual, is_fit = selection.usual, selection.width is None
        points = Points.named(usual.features or ()) if usual.time else None
        if points and (selection.time or usual.time or "") in first.header:
            self._selection = selection = selection._replace(usual=usual._replace(features=points.features))
        self._read_as, reasons = choose(first, others(), selection, len(self.paths) > 1)
        self._points = self._tracks(first, points)
        self.columns = self._read_as._replace(features=self._points.names) if self._points else self._read_as
        factors = set(map(key, selection.factors))
        self._numeric = [
            name
            for name in self.columns.covariates
            if is_fit and key(name) not in factors and _is_numeric(name, chain([first], others()))
        ]
        self._unused_of_speakers = of_speakers(first, others(), self._read_as) if is_fit else []
        require_distinct_places(self.paths, self.columns.speaker)
        if self.columns.session == "@file" and not {"@folder", "@parent"} & {*self.columns.speaker}:
            _require_distinct_sessions(self.paths)
        if self.columns.session and self.columns.session in (self.columns.label, *self.columns.speaker):
            raise JemapError(f"{self.columns.session!r} cannot be both the session and the speaker or label")
        used = {
            *self.columns.speaker,
            self.columns.label,
            *beside(self.columns),
            *(self._read_as.features or ()),
        }
        unused = [] if selection.features or usual.features else first.header.names
        self._unused = [
            name + f" ({reasons.get(name)})" * (name in reasons)
            for name in unused
            if name and name not in used
        ]

    def _tracks(self, first: Table, known: Points | None) -> Points | None:
        columns = self._read_as
        if columns.time is None:
            require_tokens(first, columns, by_any_name=self._selection.width is None)
        if not columns.time:
            if self._selection.token:
                raise JemapError("--token goes with --time")
            return None
        if self._selection.width is not None and not known:
            raise JemapError("the model was not fitted on tracks, so it cannot use --time")
        self._read_as = columns = columns._replace(token=columns.token or token_column(first, columns))
        return known or Points.of(first, columns)

    def describe(self) -> str:
        (features, speaker, label, *context), usual = self.columns, self._selection.usual
        roles = "".join(
            f"{role}: {listing(names if isinstance(names, tuple) else [names or ''])}; "
            for role, names, expected in zip(Columns._fields[3:], context, usual[3:], strict=True)
            if names or (expected and role in ("session", "covariates"))
        )
        absent = [name for name in usual.covariates if key(name) not in map(key, self.columns.covariates)]
        roles += f"missing: {listing(absent)}; " * bool(absent)
        hint = ",".join([*self.columns.covariates, *self._unused_of_speakers])
        files = self.paths[0] if len(self.paths) == 1 else f"{len(self.paths):,} files"
        return (
            f"Reading {files}. Speaker: {listing(speaker)}; label: {listing([label or ''])}; "
            f"{roles}features: {in_full(features or ())}"
            + f"; not used: {listing(self._unused)}" * bool(self._unused)
            + f"\nNot read, since they are not tokens: {listing(map(str, self._passed_over), 8)}"
            * bool(self._passed_over)
            + f"\nThese columns describe speakers, and could be covariates: {listing(self._unused_of_speakers)}. "
            f"To use them, give --covariates {shlex.quote(hint)}" * bool(self._unused_of_speakers)
        )

    def share(self, rank: int, size: int) -> None:
        self._mine, self._unread = self.paths[rank::size], None if rank else self._unread

    def _read(self) -> Iterator[Excerpt]:
        asked = self._selection
        for index, path in enumerate(self._mine):
            table, self._unread = self._unread or Table(path, asked.sheet), None
            if are_results(table.header.names) and len(self.paths) > 1 and not RESULTS.is_in(path):
                raise JemapError(
                    f"{path} is a copy of results that jemap wrote, and not tokens; leave it out"
                )
            columns, keep = (
                same_columns(table, asked, self._read_as),
                list(map(table.header.find, asked.keep)),
            )
            named = [*columns.speaker, *filter(None, [columns.label, columns.session])]
            texts = [
                *dict.fromkeys([*named, *(name for name in beside(columns) if name != columns.time), *keep])
            ]
            for chunk in self._chunks(table, texts, columns):
                rows = self._sift(
                    table,
                    chunk,
                    columns._replace(features=self.columns.features) if self._points else columns,
                )
                kept = {name: _kept(table, chunk, own) for name, own in zip(asked.keep, keep, strict=True)}
                yield rows._replace(names=rows.names | kept, done=(index + chunk.done) / len(self._mine))
            self.digests.append((str(path), table.digest(named, columns.features or ())))

    def _chunks(self, table: Table, texts: Sequence[str], columns: Columns) -> Iterable[Chunk]:
        if not self._points:
            return table.chunks(texts, columns.features or ())
        chunks = list(
            table.chunks(texts, [*(columns.features or ()), table.header.find(self.columns.time or "")])
        )
        return [self._points.widened(table, chunks, columns)] if any(len(chunk.x) for chunk in chunks) else []

    def _context(self, table: Table, chunk: Chunk, columns: Columns) -> tuple[Any, Any, dict[str, pa.Array]]:
        """Sessions, words and covariates, under the first file's names."""
        sessions = _ids(table, chunk, columns.session, None) if columns.session else None
        words = _kept(table, chunk, columns.word).cast(pa.string()) if columns.word else None
        names = {key(name): name for name in self.columns.covariates}
        covariates = {
            names.get(key(name), name): _covariate(table, chunk, name) for name in columns.covariates
        }
        for name in self._numeric:
            try:
                covariates[name] = as_numbers(name, covariates[name])
            except JemapError as error:
                raise JemapError(f"{table.path}: {error}") from error
        return sessions, words, covariates

    def _sift(self, table: Table, chunk: Chunk, columns: Columns) -> Excerpt:
        """Refuse bad values, and set aside and count the rows that cannot be used."""
        x, features, asked = chunk.x, columns.features or (), self._selection
        known_speakers, classes = asked.known
        speakers = _joined([_ids(table, chunk, name, known_speakers) for name in columns.speaker])
        if asked.classes and classes is None:
            classes = Names(from_list(asked.classes)).has
        labels = _ids(table, chunk, columns.label, classes) if columns.label else None
        sessions, words, covariates = self._context(table, chunk, columns)
        usable = np.ones(len(x), bool)

        def leave_out(mask: np.ndarray, why: str) -> None:
            self.left_out[why] += int(np.count_nonzero(mask & usable))
            usable[mask] = False

        if speakers.null_count:
            leave_out(to_numpy(speakers.is_null()), "with no speaker")
        if labels is not None and labels.null_count and asked.labels == "required":
            leave_out(to_numpy(labels.is_null()), "with no label")
        if labels is not None and asked.classes:
            wanted = pc.is_in(labels.cast(pa.string()), from_list(list(asked.classes)))
            leave_out(to_numpy(pc.and_not(labels.is_valid(), wanted)), "of other classes")
        if not all_usable(x, asked.scale):
            if bad := first_bad_value(np.where(usable[:, None], x, np.nan), asked.scale, may_be_missing=True):
                raise JemapError(f"{_cell(table, chunk, features[bad.column], bad.row)}: {bad.cause}")
            missing = np.isnan(x)
            leave_out(missing.all(1) & (not asked.keep_empty), "with no features")
            self.lacking.update(dict(zip(features, missing[usable].sum(0).tolist(), strict=True)))

        names = {"speaker": speakers} | ({} if labels is None else {"label": labels})
        tokens = Tokens(x, labels, speakers, None, sessions, words, covariates or None)
        if usable.all():
            return Excerpt(tokens, None, names, chunk.done)
        mask = from_numpy(usable)
        columns_left = [
            None if column is None else column.filter(mask)
            for column in (labels, speakers, None, sessions, words)
        ]
        tokens = Tokens._make(
            [x[usable], *columns_left, {name: one.filter(mask) for name, one in covariates.items()} or None]
        )
        return Excerpt(tokens, usable, names, chunk.done)


def _tables_of_tokens(found: dict[Path, bool], asked: Selection) -> tuple[list[Path], list[Path]]:
    """The files to read, and those passed over: jemap's results, and any workbook of notes in a folder.

    Results that are named, with no other table, are meant as tokens.
    """

    def is_other(path: Path) -> bool:
        if is_workbook(path) and not found[path] and not all(map(is_workbook, found)):
            with suppress(JemapError):
                header = Table(path, asked.sheet).header
                return are_results(header.names) or not header.labels(asked.label or asked.usual.label)
        return path.is_file() and (RESULTS.is_in(path) or EVALUATION.is_in(path))

    others = dict.fromkeys(filter(is_other, found))
    if len(others) < len(found):
        return [path for path in found if path not in others], [*others]
    if not all(found.values()):
        raise JemapError(
            f"there are no tokens, only results that jemap wrote: {listing(map(str, others), 8)}"
        )
    return [*found], []


def _require_distinct_sessions(paths: Sequence[Path]) -> None:
    first: dict[str, Path] = {}
    for path in paths:
        if (other := first.setdefault(places(path)["@file"], path)).parent != path.parent:
            raise Doubt(
                path,
                [f"{other} has the same name; if the two are one session, give --session @file{ANYWHERE}"],
                {"--session": ["@folder"]},
            )


def _cell(table: Table, chunk: Chunk, column: str, row: int) -> str:
    return f"{table.path}, row {chunk.rows[row]}, column {column!r}"


def _ids(table: Table, chunk: Chunk, column: str, known: ids.Knows | None) -> pa.Array:
    """Null where a cell is empty."""
    where = partial(_cell, table, chunk, column)
    found = ids.canonical(chunk.texts[column], where)
    if pa.types.is_integer(found.type):
        return found
    found = found.cast(pa.string())
    found = found if table.typed or column.startswith("@") else ids.from_text(found, known, where)
    if pc.min(lengths := pc.binary_length(found)).as_py():
        return found
    return pc.if_else(lengths.cast(pa.bool_()), found, pa.nulls(len(found), found.type))


def _kept(table: Table, chunk: Chunk, column: str) -> pa.Array:
    """Numbers as they are, and anything else as text."""
    values = chunk.texts[column]
    if (
        pa.types.is_floating(values.type)
        or pa.types.is_integer(values.type)
        or pa.types.is_decimal(values.type)
    ):
        return values
    return ids.canonical(values, partial(_cell, table, chunk, column)).cast(pa.string())


def _is_numeric(column: str, tables: Iterable[Table]) -> bool:
    """In the first table where it is not empty."""
    for table in tables:
        values = _covariate(table, table.sample([column], []), column)
        if values.null_count < len(values):
            return table.header.find(column) in table.numeric_columns()
    return True


def _covariate(table: Table, chunk: Chunk, column: str) -> pa.Array:
    """As text, which is null where it stands for a missing value."""
    values = _kept(table, chunk, column).cast(pa.string())
    return pc.if_else(pc.is_in(values, from_list(MISSING)), pa.nulls(len(values), pa.string()), values)


def _joined(parts: list[pa.Array]) -> pa.Array:
    """One id from several columns, as `a/b`. A slash within a part is escaped, so that ids stay distinct."""
    if len(parts) == 1:
        return parts[0]
    texts = [part.cast(pa.string()) for part in parts]
    escaped = [reduce(lambda t, c: pc.replace_substring(t, c, "\\" + c), "\\/", text) for text in texts]
    return pc.binary_join_element_wise(*escaped, from_list(["/"])[0])
