"""A connection to an SQLite file that threads can share, that survives a fork, and whose errors name the file."""

import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from jemap.errors import JemapError
from jemap.threads import shared_lock

PATIENCE = 0.02  # seconds. SQLite's own waits grow ever longer, and cannot be interrupted
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, None)


def is_database(path: str | os.PathLike[str]) -> bool:
    """SQLite is asked, since to open and close the file would release this process's locks on it."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size:
            try:
                with closing(_connect(path, "rw")) as connection:
                    connection.execute("PRAGMA application_id")
            except (sqlite3.Error, UnicodeError) as error:
                return _code(error) not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)
            return True
    return False


def damaged(name: str, cause: object) -> JemapError:
    return JemapError(f"{name} is damaged: {cause}")


class Connection:
    """It opens when it is first used, and closes before a fork, which SQLite's locks would not survive."""

    def __init__(self, path: str | os.PathLike[str], rank: int, create: bool = False) -> None:
        """One who holds a connection may wait only for those of a higher `rank`."""
        self.name, self.path, self._mode = os.fspath(path), os.path.realpath(path), "rwc" if create else "rw"
        self._lock, self._depth = shared_lock(rank, self), 0
        self._open: sqlite3.Connection | None = None

    def __del__(self) -> None:
        self.close()

    @contextmanager
    def held(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._open = self._open or self._connected()
                yield self._open
            except (
                sqlite3.Error,
                UnicodeDecodeError,
            ) as error:  # the second is of a message that quotes damage
                if _code(error) == sqlite3.SQLITE_NOTADB:
                    raise JemapError(f"{self.name} is not a jemap store, or is damaged") from error
                if _code(error) in _DAMAGE:
                    raise damaged(self.name, error) from error
                raise JemapError(f"cannot use {self.name}: {error}") from error

    @contextmanager
    def transaction(self, writing: bool) -> Iterator[sqlite3.Connection]:
        """All or nothing, and so is one within another. A writer waits for as long as others write."""
        with self.held() as connection:
            if nested := self._depth > 0:
                if not connection.in_transaction:
                    raise JemapError(f"an earlier error has undone this transaction on {self.name}")
            elif self._identity != _identity(self.path):
                raise JemapError(f"{self.name} has been moved, replaced or deleted since it was opened")
            try:
                self._depth += 1
                patiently(
                    connection, "SAVEPOINT inner" if nested else "BEGIN IMMEDIATE" if writing else "BEGIN"
                )
                patiently(connection, "PRAGMA schema_version")  # which takes a reader's snapshot
                yield connection
                connection.execute("RELEASE inner" if nested else "COMMIT")
            except BaseException:
                if connection.in_transaction:
                    for statement in ("ROLLBACK TO inner", "RELEASE inner") if nested else ["ROLLBACK"]:
                        connection.execute(statement)
                raise
            finally:
                self._depth -= 1

    def close(self) -> None:
        with self._lock:
            if self._open and not self._depth:
                self._open.close()
                self._open = None

    before_fork = close

    def _connected(self) -> sqlite3.Connection:
        connection = _connect(self.path, self._mode)
        self._identity, self._mode = _identity(self.path), "rw"
        for setting in ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON", "cell_size_check = ON"):
            patiently(connection, f"PRAGMA {setting}")
        connection.execute(f"PRAGMA journal_size_limit = {1 << 24}")
        return connection


def patiently(connection: sqlite3.Connection, statement: str) -> list[tuple]:
    while True:
        try:
            return connection.execute(statement).fetchall()
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY:
                raise


def _connect(path: str | os.PathLike[str], mode: str) -> sqlite3.Connection:
    address = f"{Path(path).absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(address, PATIENCE, isolation_level=None, check_same_thread=False, uri=True)


def _code(error: Exception) -> int | None:
    """Without the bits that extend it."""
    code = getattr(error, "sqlite_errorcode", None)
    return code and code & 0xFF


def _identity(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := os.stat(path)).st_dev, status.st_ino
    return None
