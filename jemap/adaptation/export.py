"""The tidy table of profiles: a row for each speaker and class, with intervals of the means."""

from collections import Counter
from statistics import NormalDist

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.errors import JemapError
from jemap.population import Population
from jemap.tables import arrow

_HALF_WIDTH = NormalDist().inv_cdf(0.95)  # of a 90% interval, in standard deviations


def schema(model: Population, speaker_type: pa.DataType) -> pa.Schema:
    numbers = [f"{name}{end}" for name in model.coordinates for end in ("", "_low", "_high")]
    name, uses = Counter(["speaker", "label", "count", *numbers]).most_common(1)[0]
    if uses > 1:
        raise JemapError(f"the table would have two columns named {name!r}: rename that feature")
    fields = [("speaker", speaker_type), ("label", model.labels.type)]
    return pa.schema(fields + [(name, pa.float64()) for name in ["count", *numbers]])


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
