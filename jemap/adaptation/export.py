"""Tidy tables of profiles: each speaker's class means with their intervals, and the discounted tokens."""

from collections import Counter
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.adaptation.weighing import blocks, trust
from jemap.errors import JemapError
from jemap.population import Population
from jemap.tables import arrow
from jemap.tables.cells import Cells
from jemap.tables.scales import scale_named

_HALF_WIDTH = NormalDist().inv_cdf(0.95)  # of a 90% interval, in standard deviations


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


def discounted(model: Population, cells: Cells) -> pa.RecordBatchReader:
    """In the units that came in. A class's pool of tokens past the limit is one row."""
    fields = _schema(model, cells.names.type, ["trust", "weight", *model.features])

    def batches() -> Iterator[pa.RecordBatch]:
        for some, loose in blocks(cells, cells.rows):
            weights = trust(model, cells, some, labelled := loose.take(loose.labels >= 0))
            owners, labels, _, given, x = labelled.take(weights < 0.5)
            numbers = map(
                arrow.from_numpy, [weights[weights < 0.5], given, *scale_named(model.scale).inverse(x).T]
            )
            names = cells.names.take(some[owners]), model.labels.take(arrow.from_numpy(labels))
            yield pa.RecordBatch.from_arrays([*names, *numbers], schema=fields)

    return pa.RecordBatchReader.from_batches(fields, batches())


def rows(
    model: Population,
    speakers: pa.Array,
    counts: Float[np.ndarray, "P C"],
    means: Float[np.ndarray, "P C D"],
    variances: Float[np.ndarray, "P C D D"],
) -> pa.RecordBatch:
    owners, labels = np.divmod(np.arange(counts.size), counts.shape[1])
    columns = [speakers.take(arrow.from_numpy(owners)), model.labels.take(arrow.from_numpy(labels))]
    columns.append(arrow.from_numpy(counts.ravel()))
    for axis in range(means.shape[2]):
        mean = means[..., axis].ravel()
        margin = _HALF_WIDTH * np.sqrt(variances[..., axis, axis].clip(min=0)).ravel()
        columns += [arrow.from_numpy(model.to_units(end)) for end in (mean, mean - margin, mean + margin)]
    return pa.RecordBatch.from_arrays(columns, schema=schema(model, speakers.type))
