"""Tokens from tables: one file, several, or a folder; text or Parquet."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jemap.errors import JemapError
from jemap.io.columns import FILE, FOLDER, Header, key, listing
from jemap.io.paths import PARQUET_SUFFIXES, find_files, stem
from jemap.io.source import Chunk, Excerpt, Source, all_usable, first_bad_value
from jemap.tables.arrow import from_list, from_numpy, to_numpy
from jemap.tables.tokens import Columns, Tokens

Labels = Literal["required", "optional", "ignored"]


class Selection(NamedTuple):
    """What to take from the input. Whatever is left unsaid is found from the columns' names."""

    speaker: tuple[str, ...] = ()
    label: str | None = None
    features: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()  # rows with any other label are left out
    keep: tuple[str, ...] = ()  # columns to pass on in `Excerpt.names`
    labels: Labels = "required"  # if required, rows with no label are left out
    scale: str | None = None  # values that it cannot take are refused
    usual: Columns = Columns()  # a model's columns, which come before the obvious ones


class TableFile(Protocol):
    """One open table, of any format."""

    path: Path
    names: list[str]

    def numeric_columns(self) -> list[str]: ...

    def chunks(self, texts: Sequence[str], features: Sequence[str]) -> Iterator[Chunk]: ...


class Tables(Source):
    """Tokens from tables. The first file settles the features, which the others must have too."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]], selection: Selection = Selection()) -> None:  # noqa: B008
        self.paths, self.left_out, self._selection = find_files(paths), Counter(), selection
        self._mine = self.paths
        self._unread: TableFile | None = None
        first = self._unread = open_table(self.paths[0])
        header = Header(str(first.path), first.names)
        speaker, label = self._speaker_and_label(header, selection.usual)
        taken = [*speaker, label or ""]
        if selection.labels == "ignored":  # a column of digit labels is still no feature
            taken.append(header.label(selection.label, required=False) or "")
        features = header.features(selection.features, taken)
        usual = selection.usual.features
        if usual and (not features or set(map(key, features)) == set(map(key, usual))):
            features = tuple(map(header.find, usual))  # in the model's order, however they were asked for
        features = features or header.obvious_features(first.numeric_columns(), taken)
        self.columns = Columns(features, speaker, label)
        chosen = {*taken, *features}
        guessed = not (selection.features or usual)
        self._unused = [name for name in first.names if guessed and name and name not in chosen]

    def describe(self) -> str:
        features, speaker, label = self.columns
        files = self.paths[0] if len(self.paths) == 1 else f"{len(self.paths):,} files"
        unused = f"; not used: {listing(self._unused, 8)}" if self._unused else ""
        return (
            f"Reading {files}. Speaker: {listing(speaker)}; label: {listing([label or ''])}; "
            f"features: {listing(features or (), 8)}{unused}"
        )

    def share(self, rank: int, size: int) -> None:
        self._mine, self._unread = self.paths[rank::size], None if rank else self._unread

    def _speaker_and_label(self, header: Header, usual: Columns) -> tuple[tuple[str, ...], str | None]:
        asked = self._selection
        speaker = tuple(map(header.find, asked.speaker)) or header.speaker(usual.speaker)
        if asked.labels == "ignored":
            return speaker, None
        if asked.label:
            return speaker, header.find(asked.label)
        return speaker, header.label(usual.label, required=asked.labels == "required")

    def _read(self) -> Iterator[Excerpt]:
        for index, path in enumerate(self._mine):
            file, self._unread = self._unread or open_table(path), None
            header = Header(str(path), file.names)
            speaker, label = self._speaker_and_label(header, self.columns)
            features = tuple(map(header.find, self.columns.features or ()))
            columns, keep = Columns(features, speaker, label), list(map(header.find, self._selection.keep))
            constants = {FILE: stem(path), FOLDER: path.absolute().parent.name}
            texts = dict.fromkeys([*speaker, *([label] if label else []), *keep])
            stored = [name for name in texts if name not in constants and name not in features]
            for chunk in file.chunks(stored, features):
                for name in texts.keys() & features:
                    values = chunk.x[:, features.index(name)]
                    chunk.texts[name] = from_numpy(values, ~np.isnan(values))
                for name in constants.keys() & texts:
                    chunk.texts[name] = pa.repeat(from_list([constants[name]])[0], len(chunk.x))
                rows = self._sift(chunk, columns, path)
                kept = dict(zip(self._selection.keep, map(chunk.texts.get, keep), strict=True))
                yield rows._replace(names=rows.names | kept, done=(index + chunk.done) / len(self._mine))

    def _sift(self, chunk: Chunk, columns: Columns, path: Path) -> Excerpt:
        """Refuse bad values, and set aside and count the rows that cannot be used."""
        x, features, asked = chunk.x, columns.features or (), self._selection
        speakers = _joined([chunk.texts[name] for name in columns.speaker])
        labels = _null_if_empty(chunk.texts[columns.label]) if columns.label else None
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
                raise JemapError(
                    f"{path}, row {chunk.rows[bad.row]}, column {features[bad.column]!r}: {bad.cause}"
                )
            missing = np.isnan(x)
            for column in np.flatnonzero(missing.any(axis=0)):
                leave_out(missing[:, column], f"with no {features[column].partition('[')[0]}")

        names = {"speaker": speakers} | ({} if labels is None else {"label": labels})
        if usable.all():
            return Excerpt(Tokens(x, labels, speakers), None, names, chunk.done)
        mask = from_numpy(usable)
        tokens = Tokens(x[usable], None if labels is None else labels.filter(mask), speakers.filter(mask))
        return Excerpt(tokens, usable, names, chunk.done)


def open_table(path: Path) -> TableFile:
    # Each format's libraries are imported only for a file that needs them.
    if path.suffix.lower() in PARQUET_SUFFIXES:
        from jemap.io.parquet import ParquetFile

        return ParquetFile(path)
    from jemap.io.delimited import DelimitedFile

    return DelimitedFile(path)


def _null_if_empty(names: pa.Array) -> pa.Array:
    if pa.types.is_integer(names.type) or pc.min(lengths := pc.binary_length(names)).as_py():
        return names
    return pc.if_else(lengths.cast(pa.bool_()), names, pa.nulls(len(names), names.type))


def _joined(parts: list[pa.Array]) -> pa.Array:
    """One id from several columns, as `a/b`. A slash within a part is escaped, so that ids stay distinct."""
    if len(parts) == 1:
        return _null_if_empty(parts[0])
    texts = [_null_if_empty(part).cast(pa.string()) for part in parts]
    escaped = [reduce(lambda t, c: pc.replace_substring(t, c, "\\" + c), "\\/", text) for text in texts]
    return pc.binary_join_element_wise(*escaped, from_list(["/"])[0])
