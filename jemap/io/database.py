"""A store's tables: a model, and a row for each speaker. See docs/format.md."""

import io
import os
import secrets
import sqlite3
import struct
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int, UInt64

from jemap.errors import JemapError
from jemap.groups import Rows, offsets_of
from jemap.io import rows, sealed, store
from jemap.io.sqlite import PATIENCE, Connection, damaged, is_database, patiently
from jemap.tables import arrow, names
from jemap.tables.cells import Cells
from jemap.threads import shared_lock

SUFFIXES = (".db", ".sqlite", ".sqlite3")
APPLICATION = int.from_bytes(b"JMAP")
# SQLite copies the start of a row as it balances its tree, and may leave a copy behind. What overflows a page is
# never copied, and is zeroed once it is freed. So a row starts with a page of padding.
PAGE_BYTES = 1024
REMEMBERED = 64  # speakers, with their loose tokens' weights
AT_ONCE = 1 << 12  # speakers
_WRITING = threading.local()  # by path, the `Database` through which this thread has a transaction
_TYPES = {str(kind): kind for kind in (pa.string(), pa.int64(), pa.uint64(), pa.bool_())}
_ROW = f"checksum, tokens, speaker, {', '.join(rows.COLUMNS)}"
_SCHEMA = (
    "CREATE TABLE facts (generation INTEGER NOT NULL, id_type TEXT)",
    "CREATE TABLE model (file BLOB NOT NULL)",
    "CREATE TABLE files (record BLOB PRIMARY KEY)",
    f"CREATE TABLE speakers (turn INTEGER PRIMARY KEY, key BLOB NOT NULL, padding, {_ROW})",
    "CREATE UNIQUE INDEX by_key ON speakers (key)",
    "CREATE INDEX by_key_again ON speakers (key)",  # so that damage to the first cannot hide a speaker
    "INSERT INTO facts VALUES (0, NULL)",
    f"PRAGMA application_id = {APPLICATION}",
    f"PRAGMA user_version = {sealed.VERSION}",
)
_GET = f"SELECT {_ROW} FROM speakers INDEXED BY by_key WHERE key = ?"
_LOOK_AGAIN = "SELECT 1 FROM speakers INDEXED BY by_key_again WHERE key = ?"
_PUT = (
    f"INSERT INTO speakers (key, padding, {_ROW}) VALUES (?, zeroblob({PAGE_BYTES}), ?, ?, ?, ?, ?, ?, ?) "
    f"ON CONFLICT (key) DO UPDATE SET ({_ROW}) = (excluded.{_ROW.replace(', ', ', excluded.')})"
)


def is_for_a_store(path: str | os.PathLike[str]) -> bool:
    """Whether profiles that are saved there go into a store."""
    if os.path.exists(path) and os.path.getsize(path):
        return is_database(path)
    return Path(path).suffix.lower() in SUFFIXES


def describe(path: str | os.PathLike[str], tokens: bool = False) -> store.Header:
    """What a store or a file holds. Counting a store's `tokens` reads all of it."""
    if not is_database(path):
        return store.describe(path)
    with closing(Database(path)) as database:
        return store.Header(
            database.model, len(database), database.tokens() if tokens else np.nan, database.version
        )


class Database:
    """Given a `model`, it is made if there is none. Speakers are asked for by their ids as text."""

    def __init__(self, path: str | os.PathLike[str], model: store.StoredModel | None = None) -> None:
        self.name, self._changes = os.fspath(path), threading.local()
        if model is None and not os.path.exists(path):
            raise JemapError(f"there is no store {self.name}; to make one, give a model")
        # Neither a change nor a pass over all the speakers holds up those who read one.
        self._writer = Connection(path, 0, create=model is not None)
        self._scanner, self._reader = Connection(path, 1), Connection(path, 2)
        self._model: tuple[object, store.StoredModel] | None = None
        self._remembered, self._lock = lru_cache(REMEMBERED)(_unpacked), shared_lock(3, self)
        try:
            self.version = self._checked(model)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for connection in (self._scanner, self._reader, self._writer):
            connection.close()

    def before_fork(self) -> None:
        self._remembered.cache_clear()  # another thread may hold the lock of any of them

    @property
    def model(self) -> store.StoredModel:
        """The same object, until it is replaced."""
        with self._snapshot(self._reader) as connection:
            return self._facts(connection)[0]

    @property
    def clock(self) -> object:
        """Something that differs after any change."""
        with self._snapshot(self._reader) as connection:
            return connection, connection.total_changes, connection.execute("PRAGMA data_version").fetchone()

    @property
    def files(self) -> UInt64[np.ndarray, "F 3"]:
        with self._snapshot(self._scanner) as connection:
            records = [record for (record,) in connection.execute("SELECT CAST(record AS BLOB) FROM files")]
        if any(len(record or b"") != 24 for record in records):
            raise damaged(self.name, "its list of files is not whole")
        return np.frombuffer(b"".join(records), "<u8").reshape(-1, 3)

    def __len__(self) -> int:
        with self._snapshot(self._scanner) as connection:
            return connection.execute("SELECT count(*) FROM speakers").fetchone()[0]

    def tokens(self) -> float:
        with self._snapshot(self._scanner) as connection:
            return sum(row[1] for page in self._pages(connection) for row in page) + 0.0

    def speakers(self) -> pa.Array:
        with self._snapshot(self._scanner) as connection:
            kind = self._facts(connection)[1] or pa.string()
            pages = [arrow.from_list([row[2] for row in page]).cast(kind) for page in self._pages(connection)]
        return arrow.whole(pa.chunked_array(pages, kind))

    def read(self, speakers: Sequence[str]) -> tuple[store.StoredModel, Cells]:
        """Those who are there. The cells must not be changed."""
        with self._snapshot(self._reader if len(speakers) < AT_ONCE else self._scanner) as connection:
            (model, kind), found = self._facts(connection), self._rows(connection, speakers)
        return model, (self._remembered if len(found) == 1 else _unpacked)(store.shape_of(model), kind, found)

    def load(self) -> tuple[store.StoredModel, Cells]:
        """Everyone, as they are at one moment."""
        with self._snapshot(self._scanner) as connection:
            model, kind = self._facts(connection)
            cells = Cells(*store.shape_of(model))
            for page in self._pages(connection):
                _add(cells, kind, page)
        cells.hold_files(self.files)
        return model, cells

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        nested, held = getattr(self._changes, "open", False), vars(_WRITING)
        if held.get(real := self._writer.path, self) is not self:
            raise JemapError(
                f"this thread has a transaction on {self.name}: make changes through the same object"
            )
        try:
            with self._writer.transaction(writing=True) as connection:
                self._changes.open, self._changes.deleted = True, nested and self._changes.deleted
                held[real] = self
                yield connection
        finally:
            self._changes.open = nested
            if not nested:
                held.pop(real, None)
        if self._changes.deleted and not nested:
            self._scrub()

    @contextmanager
    def changing(self, speakers: Sequence[str]) -> Iterator[tuple[store.StoredModel, Cells]]:
        """Those who are there. Whatever the block does to the cells is stored."""
        with self.transaction() as connection:
            model, kind = self._facts(connection)
            cells = _unpacked(store.shape_of(model), kind, self._rows(connection, speakers))
            before = cells.clock
            yield model, cells
            stamps = cells.stamps[: len(cells.names)]
            self._put(connection, cells, np.flatnonzero(stamps > before))
            if len(gone := np.flatnonzero(stamps == 0)):
                keys = map(_key, names.spelled(cells.names.keys[gone], pa.string()).to_pylist())
                connection.executemany("DELETE FROM speakers WHERE key = ?", zip(keys))
                self._changes.deleted = True
            connection.executemany(
                "INSERT OR IGNORE INTO files VALUES (?)", zip(map(bytes, cells.files.astype("<u8")))
            )
            if len(stamps) and cells.names.type != kind:
                common = names.common_type([kind and str(kind), cells.names.type_name])
                connection.execute("UPDATE facts SET id_type = ?", [str(common)])

    def replace_model(
        self, model: store.StoredModel, relabel: Int[np.ndarray, " C"], features: Int[np.ndarray, " D"]
    ) -> None:
        """The speakers are written again only if their classes or features are renumbered."""
        with self.transaction() as connection:
            narrower = len(features) < sum(store.shape_of(self.model)[1:])
            if narrower or any((order != np.arange(len(order))).any() for order in (relabel, features)):
                (old, kind), everyone = self._facts(connection), self.speakers()
                for start in range(0, len(everyone), AT_ONCE):
                    found = self._rows(
                        connection, everyone[start : start + AT_ONCE].cast(pa.string()).to_pylist()
                    )
                    moved = Cells(*store.shape_of(model))
                    moved.merge(_unpacked(store.shape_of(old), kind, found), relabel, features)
                    self._put(connection, moved, moved.rows)
            _put_model(connection, model)

    def _checked(self, model: store.StoredModel | None) -> int:
        """The format version. Of several programs that find no tables, the first to write makes them."""
        with self._writer.held() as connection:
            if model and not patiently(connection, "SELECT 1 FROM sqlite_master"):
                for setting in (f"page_size = {PAGE_BYTES}", "journal_mode = WAL"):
                    patiently(connection, f"PRAGMA {setting}")
                with self.transaction():
                    if not patiently(connection, "SELECT 1 FROM sqlite_master"):
                        for statement in _SCHEMA:
                            connection.execute(statement)
                        _put_model(connection, model)
            marks = [
                patiently(connection, f"PRAGMA {name}")[0][0] for name in ("application_id", "user_version")
            ]
        if marks[0] != APPLICATION:
            raise JemapError(f"{self.name} is not a jemap store")
        sealed.require_known(self.name, marks[1])
        return marks[1]

    def _snapshot(self, connection: Connection) -> Any:
        """A thread that is changing the store sees its own changes."""
        changing = getattr(self._changes, "open", False)
        return self._writer.held() if changing else connection.transaction(writing=False)

    def _facts(self, connection: sqlite3.Connection) -> tuple[store.StoredModel, pa.DataType | None]:
        """The model, and the type of the ids."""
        generation, kind = connection.execute("SELECT * FROM facts").fetchone() or (None, "")
        if kind is not None and kind not in _TYPES:
            raise damaged(self.name, "its table of facts is not whole")
        with self._lock:
            if self._model is None or self._model[0] != generation:
                (file,) = connection.execute("SELECT CAST(file AS BLOB) FROM model").fetchone() or [b""]
                self._model = generation, store.model_in(file or b"", self.name)
            return self._model[1], _TYPES.get(kind or "")

    def _rows(self, connection: sqlite3.Connection, speakers: Sequence[str]) -> tuple[tuple, ...]:
        found = []
        for key in map(_key, speakers):
            if row := connection.execute(_GET, [key]).fetchone():
                found.append(self._verified(key, row))
            elif connection.execute(_LOOK_AGAIN, [key]).fetchone():
                raise damaged(self.name, "its index has lost a speaker")
        return tuple(found)

    def _pages(self, connection: sqlite3.Connection) -> Iterator[list[tuple]]:
        cursor, seen = connection.execute(f"SELECT key, {_ROW} FROM speakers ORDER BY turn"), 0
        while page := cursor.fetchmany(AT_ONCE // 16):
            seen += len(page)
            yield [self._verified(row[0], row[1:]) for row in page]
        if connection.execute("SELECT count(*) FROM speakers INDEXED BY by_key").fetchone() != (seen,):
            raise damaged(self.name, "its table has lost a speaker")

    def _verified(self, key: bytes, row: tuple) -> tuple:
        try:
            if row[0] == _checksum(key, *row[1:]):
                return row
        except (TypeError, AttributeError, struct.error):
            pass
        raise damaged(self.name, "a speaker's checksum does not match")

    def _put(self, connection: sqlite3.Connection, cells: Cells, changed: Rows) -> None:
        for group in rows.packed(cells, changed):
            speakers = names.spelled(group.keys, pa.string()).to_pylist()
            values = zip(group.tokens(cells).tolist(), speakers, *map(_cut, group.columns), strict=True)
            connection.executemany(
                _PUT, ((key := _key(row[1]), _checksum(key, *row), *row) for row in values)
            )

    def _scrub(self) -> None:
        """The log holds earlier states of a deleted speaker's pages, until it is emptied."""
        self._remembered.cache_clear()
        try:
            while True:
                with self._writer.held() as connection:
                    if not patiently(connection, "PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                        return
                time.sleep(PATIENCE)  # someone is still reading those pages; let others write meanwhile
        except JemapError as error:
            raise JemapError(
                f"{error}. The speakers are deleted, but traces stay until the next delete"
            ) from error


def _key(speaker: str) -> bytes:
    return blake2b(speaker.encode(), digest_size=16).digest()


def _checksum(key: bytes, tokens: float, speaker: str, *columns: bytes) -> int:
    found = zlib.crc32(key + struct.pack("<d4q", tokens, *map(len, columns)) + speaker.encode())
    for column in columns:
        found = zlib.crc32(column, found)
    return found


def _cut(column: rows.Column) -> list[bytes]:
    data = column.data.tobytes()
    return [data[start:end] for start, end in pairwise(offsets_of(column.lengths).tolist())]


def _unpacked(shape: tuple[int, int, int], kind: pa.DataType | None, found: Sequence[tuple]) -> Cells:
    _add(cells := Cells(*shape), kind, found)
    return cells


def _add(cells: Cells, kind: pa.DataType | None, found: Sequence[tuple]) -> None:
    if found:
        _, _, speakers, *parts = zip(*found, strict=True)
        columns = [
            rows.Column(np.frombuffer(b"".join(part), np.uint8), np.array([*map(len, part)]))
            for part in parts
        ]
        rows.unpack(cells, arrow.from_list(speakers), columns)
        cells.names.type = kind or pa.string()


def _put_model(connection: sqlite3.Connection, model: store.StoredModel) -> None:
    store.write(file := io.BytesIO(), model, None)
    connection.execute("REPLACE INTO model (rowid, file) VALUES (1, ?)", [file.getvalue()])
    connection.execute("UPDATE facts SET generation = ?", [secrets.randbits(63)])
