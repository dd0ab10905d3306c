"""The real corpora, from the folder `data` under $JEMAP_SHARED."""

import sys

from pyarrow import csv, parquet

from bench import report
from jemap.evaluation.sample import Sample, as_sample
from jemap.tables.inputs import Context

FORMANT_TABLES = ("peterson_barney", "hillenbrand", "hillenbrand_tracks")


def read(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path)
    as_text = csv.ConvertOptions(column_types={"speaker": "string", "label": "string"})
    return csv.read_csv(path, convert_options=as_text).drop_null()


def load(name: str) -> Sample:
    """A corpus without its incomplete rows. The formant tables are in logs."""
    path = report.corpus(name)
    if path is None:
        sys.exit()
    table = read(path)
    x = table.select(
        [name for name in table.column_names if name not in ("speaker", "label", "session", "trial")]
    )
    sessions = table["session"] if "session" in table.column_names else None
    return as_sample(
        x, table["label"], table["speaker"], "log" if name in FORMANT_TABLES else None, Context(sessions)
    )
