"""Stored models and profiles: a row for each speaker, with the model in the appendix. See docs/format.md."""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from jemap.core.prior import Prior
from jemap.core.scoring import Table
from jemap.core.token_model import TokenModel
from jemap.distributed import ALONE, Team
from jemap.errors import JemapError
from jemap.groups import cuts, offsets_of
from jemap.io import sealed
from jemap.report import Report
from jemap.tables import arrow, names
from jemap.tables.cells import Cells
from jemap.tables.inputs import as_ids
from jemap.tables.keys import Keys
from jemap.tables.loose import Loose
from jemap.tables.tokens import Columns
from jemap.threads import ahead

Path = str | os.PathLike[str]
Identity = tuple[int, int]  # of one state of a stored file

# Loading one speaker reads one row group. Smaller groups would make the footer the larger cost.
_GROUP_BYTES = 1 << 21
_GROUP_SPEAKERS = 1 << 14
_TABLE = [f"table_{name}" for name in Table._fields]
_TOKEN_MODEL = [f"token_{name}" for name in TokenModel._fields]


class StoredModel(NamedTuple):
    """The arguments of `jemap.Model`."""

    prior: Prior
    classes: pa.Array
    class_probs: Float[np.ndarray, " C"]
    columns: Columns
    scale: str | None
    projection: Float[np.ndarray, "D_in D"] | None
    report: Report | None
    scoring: str | Table  # "exact", or the table
    token_model: TokenModel | None


class Header(NamedTuple):
    model: StoredModel
    speakers: int | None  # None in a file that holds only a model
    tokens: float
    version: int


class Group(NamedTuple):
    """The speakers of one row group, and their cells."""

    keys: Keys
    heard: Int[np.ndarray, " P"]  # how many cells each has
    labels: Int[np.ndarray, " cells"]
    totals: Float[np.ndarray, "cells 1+D"]
    kept: Int[np.ndarray, " P"]  # how many loose tokens each has
    loose: Float[np.ndarray, "L 3+D"]


def write(
    file: BinaryIO | None, model: StoredModel, cells: Cells | None, team: Team = ALONE
) -> Identity | None:
    """A team writes the speakers of all its processes to one file, which only process 0 has."""
    held, tokens, prints = cells or _no_cells(model), 0.0, [np.zeros(0, np.uint32)]
    groups, kind = ahead(_row_groups(held)), held.names.type
    if team.size > 1:
        kind = names.common_type(team.gather(held.names.type_name, "saving one file"))
        groups = _at_first(groups, team, held.width)
    if file is None:
        deque(groups, maxlen=0)
        return None
    with sealed.writing(file, schema := _schema(kind)) as writer:
        for keys, heard, labels, totals, kept, loose in groups:
            columns = [
                _binaries(labels[:, None], "<i4", heard),
                _binaries(totals, "<f8", heard),
                _binaries(loose, "<f8", kept),
            ]
            writer.row_group(pa.Table.from_arrays([names.spelled(keys, kind), *columns], schema=schema))
            prints.append(names.fingerprints(keys))
            tokens += totals[:, 0].sum() + Loose.unpacked(kept, loose).weights.sum()
        firsts = np.cumsum(list(map(len, prints)), dtype=np.int64)
        writer.arrays |= _model_arrays(model, None if cells is None else int(firsts[-1]), tokens)
        writer.arrays |= {"fingerprints": np.concatenate(prints), "first_speakers": firsts}
        writer.arrays |= {"files": held.files} if len(held.files) else {}
    return writer.identity


def _binaries(rows: np.ndarray, dtype: str, sizes: Int[np.ndarray, " P"]) -> pa.Array:
    rows = rows.astype(dtype, copy=False)
    return arrow.from_bytes(rows, rows.shape[1] * rows.itemsize * sizes, pa.large_binary())


def _at_first(groups: Iterable[Group], team: Team, width: int) -> Iterator[Group]:
    """All the processes' groups for process 0, and none for the others."""
    none = np.zeros(0, np.int64)
    nobody = Group(
        np.zeros((0, 1), np.uint64), none, none, np.zeros((0, 1 + width)), none, np.zeros((0, 3 + width))
    )
    for group in team.in_step(groups, "saving"):
        ends = np.cumsum(team.gather(list(map(len, group or nobody)), "saving"), axis=0).T
        columns = [team.send(np.zeros(len(column), int), [column], "saving")[0] for column in group or nobody]
        yield from (part for part in map(Group, *map(np.split, columns, ends)) if len(part.keys))


def load(path: Path, speakers: Any = None) -> tuple[StoredModel, Cells | None, Identity]:
    """A file's model, and any profiles. Given `speakers`, only those are read, if they are there."""
    with sealed.reading(path) as file:
        model, stored, _, _ = _header(file)
        if stored is None:
            if speakers is not None:
                raise JemapError(f"{path} holds a model, and no speakers")
            return model, None, file.identity
        cells, edges = _no_cells(model), file.arrays["first_speakers"]
        cells.files = file.arrays.get("files", cells.files)
        if speakers is None:
            cells.reserve(stored)
            for group in ahead(map(file.row_group, range(len(edges) - 1))):
                _add(cells, group)
        else:
            wanted = names.Names(as_ids(speakers, "speakers"))
            candidates = np.isin(file.arrays["fingerprints"], names.fingerprints(wanted.keys))
            for index in np.unique(np.searchsorted(edges, np.flatnonzero(candidates), side="right") - 1):
                group = file.row_group(int(index))
                _add(cells, group.filter(arrow.from_numpy(wanted.find(group["speaker"]) >= 0)))
    return model, cells, file.identity


def describe(path: Path) -> Header:
    """What a file holds, without reading its profiles."""
    with sealed.reading(path) as file:
        return _header(file)


def holds_profiles(path: Path) -> bool:
    with sealed.reading(path) as file:
        return json.loads(file.arrays["header"].tobytes())["speakers"] is not None


def glance(path: Path) -> tuple[Identity, np.ndarray]:
    """The file's present state, and a hash of each stored speaker's id, without reading the profiles."""
    with sealed.reading(path) as file:
        return file.identity, file.arrays["fingerprints"]


def same_model(one: StoredModel, other: StoredModel) -> bool:
    ours, theirs = _model_arrays(one, None, 0), _model_arrays(other, None, 0)
    return ours.keys() == theirs.keys() and all(
        np.array_equal(ours[name], theirs[name], equal_nan=True) for name in ours
    )


def _model_arrays(model: StoredModel, speakers: int | None, tokens: float) -> dict[str, np.ndarray]:
    header = {
        "classes": model.classes.to_pylist(),
        "columns": model.columns._asdict(),
        "scale": model.scale,
        "report": model.report and model.report._asdict(),
        "speakers": speakers,
        "tokens": tokens,
    }
    arrays = {
        "header": np.frombuffer(json.dumps(header, default=np.generic.item).encode(), np.uint8),
        "class_probs": model.class_probs,
        "projection": model.projection,
        **model.prior._asdict(),
        **({} if isinstance(model.scoring, str) else dict(zip(_TABLE, model.scoring, strict=True))),
        **dict(zip(_TOKEN_MODEL, model.token_model or (), strict=False)),
    }
    return {name: array for name, array in arrays.items() if array is not None}


def _header(file: sealed.Reader) -> Header:
    header = json.loads(file.arrays["header"].tobytes(), object_hook=_with_tuples)
    prior = Prior(**{name: file.arrays.get(name) for name in Prior._fields})
    model = StoredModel(
        prior,
        arrow.from_list(header["classes"]),
        file.arrays["class_probs"],
        Columns(**header["columns"]),
        header["scale"],
        file.arrays.get("projection"),
        header["report"] and Report(**header["report"]),
        Table(*(file.arrays[name] for name in _TABLE)) if _TABLE[0] in file.arrays else "exact",
        TokenModel(*(file.arrays[name] for name in _TOKEN_MODEL)) if _TOKEN_MODEL[0] in file.arrays else None,
    )
    return Header(model, header["speakers"], header["tokens"], file.version)


def _no_cells(model: StoredModel) -> Cells:
    classes, features = model.prior.mean.shape
    return Cells(classes, features if model.projection is None else len(model.projection))


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}


def _schema(ids: pa.DataType) -> pa.Schema:
    # Parquet writes a list of numbers one at a time, and a binary in one copy.
    columns = {"speaker": ids} | dict.fromkeys(["classes", "totals", "loose"], pa.large_binary())
    return pa.schema([pa.field(name, kind, nullable=False) for name, kind in columns.items()])


def _row_groups(cells: Cells) -> Iterator[Group]:
    for rows, (owners, labels, slots) in cells.blocks(_GROUP_BYTES, _GROUP_SPEAKERS):
        heard, kept = np.bincount(owners, minlength=len(rows)), cells.loose.sizes(rows)
        starts = offsets_of(heard)
        for first, last in pairwise(cuts(kept, _GROUP_BYTES // (8 * cells.loose.width), len(rows))):
            some, mine = slice(first, last), slice(starts[first], starts[last])
            totals, loose = cells.totals.take(slots[mine], axis=0), cells.loose.get(rows[some])[1]
            yield Group(cells.names.keys[rows[some]], heard[some], labels[mine], totals, kept[some], loose)


def _add(cells: Cells, group: pa.Table) -> None:
    if len(group):
        classes, offsets = arrow.to_bytes(arrow.whole(group["classes"]))
        totals, _ = arrow.to_bytes(arrow.whole(group["totals"]))
        rows = cells.admit(group["speaker"])
        slots = cells.slots(np.repeat(rows, np.diff(offsets) // 4), classes.view("<i4"))
        cells.totals[slots] = totals.view("<f8").reshape(-1, 1 + cells.width)
        if "loose" in group.column_names:  # which version 1 lacks
            loose, offsets = arrow.to_bytes(arrow.whole(group["loose"]))
            width = cells.loose.width
            cells.loose.add(
                np.repeat(rows, np.diff(offsets) // (8 * width)), loose.view("<f8").reshape(-1, width)
            )
