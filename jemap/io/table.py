"""One table of any format, with the columns that its place among the folders gives it."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from jemap.errors import JemapError
from jemap.io.columns import Header
from jemap.io.paths import is_parquet, partitions, places
from jemap.io.source import Chunk
from jemap.tables.arrow import from_list, from_numpy
from jemap.tables.features import key


class Reader(Protocol):
    """What a format gives."""

    names: list[str]
    typed: bool  # whether its ids have types of their own, where a text file has only their spelling

    def numeric_columns(self) -> list[str]: ...

    def sample(self, texts: Sequence[str], numbers: Sequence[str]) -> Chunk:
        """The first rows, with infinity for what is not a number. They are still to be read."""

    def chunks(self, texts: Sequence[str], features: Sequence[str]) -> Iterator[Chunk]: ...

    def ends(self) -> bytes:
        """Once it is read: its size and enough of each end to tell it from any other table."""


class Table:
    def __init__(self, path: Path, sheet: str | None = None) -> None:
        self.path, self._reader = path, _open(path, sheet)
        self.typed, own = self._reader.typed, set(map(key, self._reader.names))
        folders = {name: value for name, value in partitions(path).items() if key(name) not in own}
        self.header = Header(str(path), [*self._reader.names, *folders])
        self.constants = places(path) | folders

    def numeric_columns(self) -> list[str]:
        return self._reader.numeric_columns()

    def text_columns(self) -> list[str]:
        """Those that could name a speaker or a class."""
        return [
            name for name in self.header.names if name and self.header.is_unique(name) and "[" not in name
        ]

    def sample(self, texts: Sequence[str], numbers: Sequence[str]) -> Chunk:
        """Of columns as another file spells them. One that is not here is empty."""
        here = {name: self.header.find(name) for name in (*texts, *numbers) if self.header.is_unique(name)}
        stored = {name: own for name, own in here.items() if own not in self.constants}
        places = [place for place, name in enumerate(numbers) if name in stored]
        chunk = self._reader.sample(
            [stored[name] for name in texts if name in stored], [stored[numbers[p]] for p in places]
        )
        x = np.full((len(chunk.x), len(numbers)), np.nan)
        x[:, places] = chunk.x
        found = {name: chunk.texts[stored[name]] for name in texts if name in stored}
        found |= {
            name: _repeated(self.constants.get(here.get(name, ""), ""), len(x))
            for name in texts
            if name not in stored
        }
        return chunk._replace(texts={name: column.cast(pa.string()) for name, column in found.items()}, x=x)

    def chunks(self, texts: Sequence[str], features: Sequence[str]) -> Iterator[Chunk]:
        """Yield `features` as numbers, and the columns `texts`, which may be among them."""
        for name in self.constants.keys() & features:
            raise JemapError(f"{self.path}: {name!r} comes from a folder's name, and cannot be a feature")
        stored = [name for name in texts if name not in self.constants and name not in features]
        for chunk in self._reader.chunks(stored, features):
            for name in set(texts) & set(features):
                values = chunk.x[:, features.index(name)]
                chunk.texts[name] = from_numpy(values, ~np.isnan(values))
            for name in self.constants.keys() & texts:
                chunk.texts[name] = _repeated(
                    self.constants[name], len(chunk.x), self.typed and name[0] != "@"
                )
            yield chunk

    def digest(self, columns: Sequence[str], features: Sequence[str]) -> bytes:
        """Once it is read: what it holds, under any name; the features; and any `columns` that its place gives it."""
        given = [self.constants[name] for name in columns if name in self.constants]
        return hashlib.sha256(self._reader.ends() + os.fsencode("/".join([*given, *features]))).digest()


def _open(path: Path, sheet: str | None) -> Reader:
    # Each format's libraries are imported only for a file that needs them.
    if is_parquet(path):
        from jemap.io.parquet import ParquetFile

        return ParquetFile(path)
    from jemap.io.delimited import DelimitedFile

    return DelimitedFile(path, sheet)


def _repeated(text: str, times: int, typed: bool = False) -> pa.Array:
    """A partition of a typed table is an integer if it is spelled as one, and `007` stays itself."""
    value = from_list([int(text)] if typed and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else [text])
    return pa.repeat(value[0], times)
