"""Writing a stream of rows as CSV or Parquet."""

import csv
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from jemap.io import outputs
from jemap.io.fields import escape_formulas
from jemap.io.paths import CODECS, PARQUET_SUFFIXES
from jemap.tables.arrow import from_list
from jemap.threads import ahead, in_parallel

CELLS_AT_ONCE = 1 << 19


def write_table(batches: pa.RecordBatchReader, path: Path) -> None:
    """Write Parquet or TSV if the name asks for it, or else CSV. A failure leaves any old file whole."""
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
    with outputs.writing(path, outputs.RESULTS) as file:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            _write_parquet(batches, file)
        else:
            with pa.output_stream(file, CODECS.get(path.suffix.lower())) as stream:
                write_csv(batches, stream, "\t" if ".tsv" in suffixes else ",")


def write_csv(batches: pa.RecordBatchReader, stream: BinaryIO, delimiter: str = ",") -> None:
    """Write UTF-8 text in which no cell is a spreadsheet formula."""
    header = io.StringIO()
    names = escape_formulas(from_list(batches.schema.names)).to_pylist()
    csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(names)
    pending = header.getvalue().encode()  # held back, so that an early failure writes nothing
    for text in in_parallel(partial(_format, delimiter=delimiter), _pieces(batches)):
        stream.write(pending)
        stream.write(text)
        pending = b""
    stream.write(pending)


def _pieces(batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    rows = max(1, CELLS_AT_ONCE // len(batches.schema))
    return (batch.slice(start, rows) for batch in batches for start in range(0, len(batch), rows))


def _format(batch: pa.RecordBatch, delimiter: str) -> pa.Buffer:
    columns, quoted = [], False
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            encoded = column.dictionary_encode()  # ids repeat, and each need be looked at only once
            quoted |= bool(
                pc.any(pc.match_substring_regex(encoded.dictionary, f'["\r\n{delimiter}]')).as_py()
            )
            column = escape_formulas(encoded.dictionary).take(encoded.indices)
        columns.append(column)
    # Arrow's "needed" quotes every string, needed or not.
    options = arrow_csv.WriteOptions(
        include_header=False, delimiter=delimiter, quoting_style="needed" if quoted else "none"
    )
    text = pa.BufferOutputStream()
    arrow_csv.write_csv(pa.RecordBatch.from_arrays(columns, names=batch.schema.names), text, options)
    return text.getvalue()


def _write_parquet(batches: pa.RecordBatchReader, file: BinaryIO) -> None:
    import pyarrow.parquet as pq

    # Measured values seldom repeat, so a dictionary of them only costs time.
    repeating = [field.name for field in batches.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(file, batches.schema, use_dictionary=repeating) as writer:
        for batch in ahead(batches):
            writer.write_batch(batch)
