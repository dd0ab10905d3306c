"""Stored models and profiles: a row for each speaker, with the model in the appendix. See docs/format.md."""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.core.prior import Prior
from jemap.core.scoring import Table
from jemap.core.token_model import TokenModel
from jemap.distributed import ALONE, Team
from jemap.errors import JemapError
from jemap.io import rows, sealed
from jemap.report import Report
from jemap.tables import arrow, names
from jemap.tables.cells import Cells
from jemap.tables.covariates import Covariate, Effects
from jemap.tables.inputs import as_ids
from jemap.tables.tokens import Columns
from jemap.threads import ahead

Path = str | os.PathLike[str]
Identity = tuple[int, int]  # of one state of a stored file

_TABLE = [f"table_{name}" for name in Table._fields]
_EFFECTS = [f"effect_{name}" for name in Effects._fields[1:]]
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
    carry_over: float | None
    word_share: float | None
    covariates: Effects | None
    fill: Float[np.ndarray, " D_in"] | None


class Header(NamedTuple):
    model: StoredModel
    speakers: int | None  # None in a file that holds only a model
    tokens: float
    version: int


def write(
    file: BinaryIO | None,
    model: StoredModel,
    cells: Cells | None,
    team: Team = ALONE,
    more: Iterable[Cells] = (),
) -> Identity | None:
    """A team writes the speakers of all its processes to one file, which only process 0 has.

    `more` may bring further speakers, whose ids have the same type.
    """
    held, tokens, prints = cells or Cells(*shape_of(model)), 0.0, [np.zeros(0, np.uint32)]
    groups, kind = ahead(chain.from_iterable(map(rows.packed, chain([held], more)))), held.names.type
    if team.size > 1:
        kind = names.common_type(team.gather(held.names.type_name, "saving one file"))
        groups = _at_first(groups, team)
    if file is None:
        deque(groups, maxlen=0)
        return None
    with sealed.writing(file, schema := _schema(kind)) as writer:
        for group in groups:
            columns = (arrow.from_bytes(*column, pa.large_binary()) for column in group.columns)
            writer.row_group(pa.Table.from_arrays([names.spelled(group.keys, kind), *columns], schema=schema))
            prints.append(names.fingerprints(group.keys))
            tokens += group.tokens(held).sum()
        firsts = np.cumsum(list(map(len, prints)), dtype=np.int64)
        writer.arrays |= _model_arrays(model, None if cells is None else int(firsts[-1]), tokens)
        writer.arrays |= {"fingerprints": np.concatenate(prints), "first_speakers": firsts}
        writer.arrays |= {"files": held.files} if len(held.files) else {}
    return writer.identity


def _at_first(groups: Iterable[rows.Group], team: Team) -> Iterator[rows.Group]:
    """All the processes' groups for process 0, and none for the others."""
    nothing = rows.Column(np.zeros(0, np.uint8), np.zeros(0, np.int64))
    nobody = rows.Group(np.zeros((0, 1), np.uint64), [nothing] * len(rows.COLUMNS))
    for group in team.in_step(groups, "saving"):
        arrays = [(group or nobody).keys, *chain(*(group or nobody).columns)]
        ends = np.cumsum(team.gather(list(map(len, arrays)), "saving"), axis=0).T
        arrays = [team.send(np.zeros(len(array), int), [array], "saving")[0] for array in arrays]
        for keys, *parts in zip(*map(np.split, arrays, ends), strict=True):
            if len(keys):
                yield rows.Group(keys, list(map(rows.Column, parts[::2], parts[1::2])))


def load(path: Path, speakers: Any = None) -> tuple[StoredModel, Cells | None, Identity]:
    """A file's model, and any profiles. Given `speakers`, only those are read, if they are there."""
    with sealed.reading(path) as file:
        model, stored, _, _ = _header(file)
        if stored is None:
            if speakers is not None:
                raise JemapError(f"{path} holds a model, and no speakers")
            return model, None, file.identity
        cells, edges = Cells(*shape_of(model)), file.arrays["first_speakers"]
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


def model_in(data: bytes, name: str) -> StoredModel:
    return _header(sealed.Reader(pa.BufferReader(data), name)).model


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
        "carry_over": model.carry_over,
        "word_share": model.word_share,
        "covariates": model.covariates and [one._asdict() for one in model.covariates.covariates],
        "speakers": speakers,
        "tokens": tokens,
    }
    arrays = {
        "header": np.frombuffer(json.dumps(header, default=np.generic.item).encode(), np.uint8),
        "class_probs": model.class_probs,
        "projection": model.projection,
        "fill": model.fill,
        **dict(zip(_EFFECTS, (model.covariates or ())[1:], strict=False)),
        **model.prior._asdict(),
        **({} if isinstance(model.scoring, str) else dict(zip(_TABLE, model.scoring, strict=True))),
        **dict(zip(_TOKEN_MODEL, model.token_model or (), strict=False)),
    }
    return {name: array for name, array in arrays.items() if array is not None}


def _header(file: sealed.Reader) -> Header:
    header = json.loads(file.arrays["header"].tobytes(), object_hook=_with_tuples)
    prior = Prior(**{name: file.arrays.get(name) for name in Prior._fields})
    covariates = tuple(Covariate(**one) for one in header.get("covariates") or ())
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
        header.get("carry_over"),
        header.get("word_share"),
        Effects(covariates, *(file.arrays[name] for name in _EFFECTS)) if covariates else None,
        file.arrays.get("fill"),
    )
    return Header(model, header["speakers"], header["tokens"], file.version)


def shape_of(model: StoredModel) -> tuple[int, int, int]:
    """The classes, the features that come in, and the columns of the design."""
    classes, features = model.prior.mean.shape
    width = features if model.projection is None else len(model.projection)
    return classes, width, len(model.covariates.offsets) if model.covariates else 0


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}


def _schema(ids: pa.DataType) -> pa.Schema:
    # Parquet writes a list of numbers one at a time, and a binary in one copy.
    columns = {"speaker": ids} | dict.fromkeys(rows.COLUMNS, pa.large_binary())
    return pa.schema([pa.field(name, kind, nullable=False) for name, kind in columns.items()])


def _add(cells: Cells, group: pa.Table) -> None:
    if len(group):
        columns = (arrow.to_bytes(arrow.whole(column)) for column in group.columns[1:])
        rows.unpack(
            cells, group["speaker"], [rows.Column(data, np.diff(offsets)) for data, offsets in columns]
        )
