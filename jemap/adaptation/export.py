"""Tidy tables of profiles: each speaker's class means with their intervals, and the discounted tokens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.adaptation.evidence import Evidence
from jemap.adaptation.normalising import normalised
from jemap.adaptation.weighing import blocks, own_design, sittings_of, trust, with_design
from jemap.errors import JemapError
from jemap.groups import Rows
from jemap.population import Population
from jemap.tables import arrow
from jemap.tables.cells import Cells
from jemap.tables.covariates import spans
from jemap.tables.scales import scale_named

HALF_WIDTH = NormalDist().inv_cdf(0.95)  # of a 90% interval, in standard deviations


def as_frame(rows: pa.RecordBatchReader) -> Any:
    try:
        return rows.read_all().to_pandas()
    except ModuleNotFoundError as error:
        raise JemapError(
            "a frame needs pandas: install it, or use export() or the command for Arrow"
        ) from error


def schema(model: Population, speaker_type: pa.DataType) -> pa.Schema:
    return _schema(model, speaker_type, ["count", *with_intervals(model)], of_speakers(model))


def with_intervals(model: Population) -> list[str]:
    return [f"{name}{end}" for name in model.coordinates for end in ("", "_low", "_high")]


def of_speakers(model: Population) -> list[pa.Field]:
    own = [one for one in model.covariates.covariates if one.of_speaker] if model.covariates else []
    return [pa.field(one.name, pa.string() if one.levels else pa.float64()) for one in own]


def covariates(model: Population, design: Float[np.ndarray, "P Q"]) -> list[pa.Array]:
    every = spans(model.covariates.covariates if model.covariates else ())
    return [one.values(design[:, columns]) for one, columns in every if one.of_speaker]


def distinct_fields(fields: list) -> pa.Schema:
    name, uses = Counter((found := pa.schema(fields)).names).most_common(1)[0]
    if uses > 1:
        raise JemapError(f"the table would have two columns named {name!r}: rename that feature or covariate")
    return found


def _schema(
    model: Population, speaker_type: pa.DataType, numbers: list[str], own: Sequence[pa.Field] = ()
) -> pa.Schema:
    return distinct_fields(
        [
            ("speaker", speaker_type),
            *own,
            ("label", model.labels.type),
            *((name, pa.float64()) for name in numbers),
        ]
    )


def discounted_schema(model: Population, speaker_type: pa.DataType) -> pa.Schema:
    return _schema(model, speaker_type, ["trust", "weight", *model.features])


def discounted(model: Population, cells: Cells, rows: Rows) -> Iterator[list[pa.Array]]:
    """Columns, in the units that came in. A class's pool of tokens past the limit is one row."""
    for some, loose in blocks(cells, rows[rows >= 0]):
        loose = with_design(model, loose, own_design(model, len(some), loose))
        sittings, labelled = sittings_of(model, len(some), loose.take(loose.labels >= 0))
        weights = trust(model, cells, sittings.rows(some), labelled)
        owners, labels, *_, given, x = labelled.take(weights < 0.5)
        numbers = [weights[weights < 0.5], given, *scale_named(model.scale).inverse(x[:, : model.width]).T]
        names = cells.names.take(some[sittings.owners[owners]]), model.labels.take(arrow.from_numpy(labels))
        yield [*names, *map(arrow.from_numpy, numbers)]


def effects(model: Population) -> pa.RecordBatchReader:
    if model.covariates is None:
        raise JemapError("the model has no covariates: fit it with covariates=, or --covariates")
    terms = [term for one in model.covariates.covariates for term in one.terms]
    estimates, errors = (part.swapaxes(0, 1) for part in model.covariates[-2:])
    places = map(arrow.from_numpy, np.indices(estimates.shape).reshape(3, -1))
    names = map(
        pa.Array.take, (model.labels, arrow.from_list(terms), arrow.from_list(model.coordinates)), places
    )
    numbers = (arrow.from_numpy((estimates + side * HALF_WIDTH * errors).ravel()) for side in (0, -1, 1))
    return pa.table(
        [*names, *numbers], ["label", "covariate", "feature", "estimate", "low", "high"]
    ).to_reader()


def rows(
    model: Population, speakers: pa.Array, evidence: Evidence, rows: Rows, normalise: str | None
) -> pa.RecordBatch:
    counts, (means, variances) = evidence.counts(rows), evidence.posterior(rows, variances=True)
    assert variances is not None
    owners, labels = map(arrow.from_numpy, np.divmod(np.arange(counts.size), counts.shape[1]))
    columns = [
        column.take(owners) for column in (speakers, *covariates(model, evidence.design(rows, guessed=False)))
    ]
    margins = HALF_WIDTH * np.sqrt(np.linalg.diagonal(variances).clip(min=0))
    ends = model.to_units(np.stack([means, means - margins, means + margins]))
    ends = normalised(ends, model.coordinates, normalise) if normalise else ends
    numbers = counts.ravel(), *ends.transpose(3, 0, 1, 2).reshape(-1, counts.size)
    columns += [model.labels.take(labels), *map(arrow.from_numpy, numbers)]
    return pa.RecordBatch.from_arrays(columns, schema=schema(model, speakers.type))
