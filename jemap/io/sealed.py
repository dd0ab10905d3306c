"""A Parquet file with an appendix of arrays, in which every byte is under a checksum.

    row groups | appendix (.npz) | seal | Parquet footer

Parquet readers find the row groups from the footer and never see the appendix or the seal. The
appendix has a CRC-32 of each row group, and the seal has one of all that follows the row groups.
Parquet's own checksums would leave out the page headers and the footer.
"""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jemap.errors import JemapError

VERSION = 2
_MAGIC = b"JEMAP"
_SEAL = struct.Struct("<5sIQ")  # magic, version, where the appendix starts; then the CRC
_CRC = struct.Struct("<I")
_END = struct.Struct("<I4s")  # Parquet's own: the footer's length, and b"PAR1"
_SYNC_EVERY = 1 << 26


class _Sink:
    """A file that checksums what is written to it."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.crc, self.size = file, 0, 0

    def write(self, data: Any) -> None:
        self.size += self.file.write(data)
        self.crc = zlib.crc32(data, self.crc)


class Writer:
    """Takes row groups in turn, and `arrays` for the appendix at any time."""

    def __init__(self, file: BinaryIO, schema: pa.Schema, background: Executor) -> None:
        self.arrays: dict[str, Any] = {}
        self.identity = 0, 0  # once it is sealed, as `Reader` gives it
        self._file, self._sink, self._background = file, _Sink(file), background
        self._parquet = pq.ParquetWriter(
            self._sink, schema, compression="none", use_dictionary=False, write_statistics=False
        )
        self._ends, self._crcs = [self._sink.size], [self._sink.crc]
        self._syncs: list[Future[None]] = []

    def row_group(self, table: pa.Table) -> None:
        self._sink.crc = 0
        self._parquet.write_table(table, row_group_size=len(table))
        self._ends.append(self._sink.size)
        self._crcs.append(self._sink.crc)
        # Let the disk work meanwhile.
        if self._ends[-1] // _SYNC_EVERY > self._ends[-2] // _SYNC_EVERY and self._file.seekable():
            self._syncs.append(self._background.submit(os.fsync, self._file.fileno()))

    def footer(self) -> bytes:
        """Close the Parquet writer, and hold back what it writes."""
        self._sink.file = footer = io.BytesIO()
        self._parquet.close()
        return footer.getvalue()

    def seal(self, footer: bytes) -> None:
        tail = io.BytesIO()
        np.savez(
            tail, ends=np.array(self._ends, np.int64), crcs=np.array(self._crcs, np.uint32), **self.arrays
        )
        tail.write(_SEAL.pack(_MAGIC, VERSION, self._ends[-1]))
        crc = zlib.crc32(footer, zlib.crc32(tail.getbuffer()))
        self._file.writelines([tail.getbuffer(), _CRC.pack(crc), footer])
        self.identity = crc, self._ends[-1]
        for sync in self._syncs:
            sync.result()


@contextmanager
def writing(file: BinaryIO, schema: pa.Schema) -> Iterator[Writer]:
    with ThreadPoolExecutor(1) as background:
        writer = Writer(file, schema, background)
        try:
            yield writer
        finally:
            footer = writer.footer()
        writer.seal(footer)


class Reader:
    """An open file whose appendix and footer have been verified. Row groups are verified as they are read."""

    def __init__(self, file: pa.NativeFile, name: str) -> None:
        self._file, self._name = file, name
        self.arrays = np.load(io.BytesIO(self._appendix()), allow_pickle=False)
        self._ends, self._crcs = self.arrays["ends"].tolist(), self.arrays["crcs"].tolist()
        self._verify(file.read_at(self._ends[0], 0), self._crcs[0])
        self._parquet = pq.ParquetFile(file, pre_buffer=False)

    def row_group(self, index: int) -> pa.Table:
        start, end = self._ends[index : index + 2]
        self._verify(self._file.read_at(end - start, start), self._crcs[index + 1])
        return self._parquet.read_row_group(index, use_threads=False)

    def _appendix(self) -> bytes:
        size, read = self._file.size(), self._file.read_at
        seal_size = _SEAL.size + _CRC.size
        foreign = JemapError(
            f"{self._name} is not a jemap model or profiles file, or is truncated or damaged"
        )
        if size < seal_size + _END.size:
            raise foreign
        length, _ = _END.unpack(read(_END.size, size - _END.size))
        seal_start = size - _END.size - length - seal_size
        if seal_start < 0:
            raise foreign
        seal = read(seal_size, seal_start)
        magic, self.version, start = _SEAL.unpack_from(seal)
        if magic != _MAGIC or start > seal_start:
            raise foreign
        require_known(self._name, self.version)
        appendix = read(seal_start - start, start)
        rest = seal[: _SEAL.size] + read(length + _END.size, seal_start + seal_size)
        self.identity = _CRC.unpack_from(seal, _SEAL.size)[0], start  # changes when any byte of the file does
        self._verify(rest, self.identity[0], zlib.crc32(appendix))
        return appendix

    def _verify(self, data: bytes, expected: int, so_far: int = 0) -> None:
        if zlib.crc32(data, so_far) != expected:
            raise JemapError(f"{self._name} is damaged: its checksum does not match")


def require_known(name: str, version: int) -> None:
    if version > VERSION:
        raise JemapError(f"{name} has format version {version}, which is newer than {VERSION}: upgrade jemap")


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Reader]:
    try:
        with pa.OSFile(os.fsencode(path)) as file:
            yield Reader(file, os.fspath(path))
    except OSError as error:
        raise JemapError(
            f"cannot read {path}: {os.strerror(error.errno) if error.errno else error}"
        ) from error
