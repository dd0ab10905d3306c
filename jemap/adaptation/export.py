"""Tidy tables of profiles: each speaker's class means with their intervals, and the discounted tokens."""

from collections import Counter
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.adaptation.weighing import blocks, sittings_of, trust
from jemap.core.posterior import Posterior
from jemap.errors import JemapError
from jemap.groups import Rows
from jemap.population import Population
from jemap.tables import arrow
from jemap.tables.cells import Cells
from jemap.tables.scales import scale_named

_HALF_WIDTH = NormalDist().inv_cdf(0.95)  # of a 90% interval, in standard deviations


def as_frame(rows: pa.RecordBatchReader) -> Any:
    try:
        return rows.read_all().to_pandas()
    except ModuleNotFoundError as error:
        raise JemapError(
            "a frame needs pandas: install it, or use export() or the command for Arrow"
        ) from error


def schema(model: Population, speaker_type: pa.DataType) -> pa.Schema:
    return _schema(
        model,
        speaker_type,
        ["count", *(f"{name}{end}" for name in model.coordinates for end in ("", "_low", "_high"))],
    )


def _schema(model: Population, speaker_type: pa.DataType, numbers: list[str]) -> pa.Schema:
    name, uses = Counter(["speaker", "label", *numbers]).most_common(1)[0]
    if uses > 1:
        raise JemapError(f"the table would have two columns named {name!r}: rename that feature")
    return pa.schema(
        [("speaker", speaker_type), ("label", model.labels.type), *((name, pa.float64()) for name in numbers)]
    )


def discounted_schema(model: Population, speaker_type: pa.DataType) -> pa.Schema:
    return _schema(model, speaker_type, ["trust", "weight", *model.features])


def discounted(model: Population, cells: Cells, rows: Rows) -> Iterator[list[pa.Array]]:
    """Columns, in the units that came in. A class's pool of tokens past the limit is one row."""
    for some, loose in blocks(cells, rows[rows >= 0]):
        sittings, labelled = sittings_of(model, len(some), loose.take(loose.labels >= 0))
        weights = trust(model, cells, sittings.rows(some), labelled)
        owners, labels, *_, given, x = labelled.take(weights < 0.5)
        numbers = [weights[weights < 0.5], given, *scale_named(model.scale).inverse(x).T]
        names = cells.names.take(some[sittings.owners[owners]]), model.labels.take(arrow.from_numpy(labels))
        yield [*names, *map(arrow.from_numpy, numbers)]


def rows(
    model: Population,
    speakers: pa.Array,
    counts: Float[np.ndarray, "P C"],
    found: Posterior,
) -> pa.RecordBatch:
    means, variances = found
    assert variances is not None
    owners, labels = np.divmod(np.arange(counts.size), counts.shape[1])
    columns = [speakers.take(arrow.from_numpy(owners)), model.labels.take(arrow.from_numpy(labels))]
    columns.append(arrow.from_numpy(counts.ravel()))
    for axis in range(means.shape[2]):
        mean = means[..., axis].ravel()
        margin = _HALF_WIDTH * np.sqrt(variances[..., axis, axis].clip(min=0)).ravel()
        columns += [arrow.from_numpy(model.to_units(end)) for end in (mean, mean - margin, mean + margin)]
    return pa.RecordBatch.from_arrays(columns, schema=schema(model, speakers.type))
