"""Two classes set against each other, speaker by speaker. docs/model.md defines the figures."""

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.adaptation import export
from jemap.adaptation.evidence import Evidence
from jemap.groups import Rows
from jemap.population import Population
from jemap.tables import arrow
from jemap.tables.cells import Cells

Pair = tuple[int, int]


def schema(model: Population, speaker_type: pa.DataType) -> pa.Schema:
    numbers = [*export.with_intervals(model), "distance", "overlap", "p_same"]
    fields = [
        ("speaker", speaker_type),
        *export.of_speakers(model),
        *((name, pa.float64()) for name in numbers),
    ]
    return export.distinct_fields(fields)


def rows(model: Population, speakers: pa.Array, evidence: Evidence, rows: Rows, pair: Pair) -> pa.RecordBatch:
    (a, b), means = pair, evidence.posterior(rows, variances=False).means
    first, second, between = evidence.covariances(rows, np.array([a, b, a]), np.array([a, b, b])).swapaxes(
        0, 1
    )
    difference = means[:, a] - means[:, b]
    if effects := model.covariates:  # both in one context, halfway between their own
        difference += effects.contexts[[a, b]].mean(0) @ (effects.offsets[:, a] - effects.offsets[:, b])
    margins = export.HALF_WIDTH * np.sqrt(np.linalg.diagonal(first + second - 2 * between).clip(min=0))
    ends = (
        np.stack([difference, difference - margins, difference + margins])
        .transpose(2, 0, 1)
        .reshape(-1, len(rows))
    )

    noise = model.prior.noise[[a, b]]
    squared = (difference @ np.linalg.inv(noise.mean(0)) * difference).sum(1)
    unlike = np.linalg.slogdet(noise.mean(0))[1] - np.linalg.slogdet(noise)[1].mean()
    numbers = [
        *ends,
        np.sqrt(squared),
        np.exp(-squared / 8 - unlike / 2),
        _p_same(model, evidence.cells, rows, pair),
    ]
    columns = [speakers, *export.covariates(model, evidence.design(rows, guessed=False))]
    columns += [arrow.from_numpy(values, ~np.isnan(values)) for values in numbers]
    return pa.RecordBatch.from_arrays(columns, schema=schema(model, speakers.type))


def _p_same(model: Population, cells: Cells, rows: Rows, pair: Pair) -> Float[np.ndarray, " P"]:
    """From the speaker's plain averages alone. Nothing that the model knows may treat the two classes differently."""
    from scipy.special import chdtrc

    both = list(pair)
    if model.covariates:
        offsets = model.covariates.offsets.copy()
        offsets[:, both] = offsets[:, both].mean(1, keepdims=True)
        model = Population(*model.record._replace(covariates=model.covariates._replace(offsets=offsets)))
    precision, pull = (
        part[:, both] for part in Evidence(model, cells, pair).ready(rows).labelled_information(rows)
    )
    heard, identity = np.linalg.diagonal(precision) > 0, np.eye(pull.shape[-1])
    errors = np.linalg.inv(precision + identity * ~heard[..., None])
    averages, shared = model.prior.mean[both] + (errors @ pull[..., None])[..., 0], heard[:, 0] & heard[:, 1]
    difference = (averages[:, 0] - averages[:, 1]) * shared
    error = np.where(shared[:, None] & shared[:, :, None], errors.sum(1), identity)
    squared = (np.linalg.solve(error, difference[..., None])[..., 0] * difference).sum(1)
    return np.where(shared.any(1), chdtrc(shared.sum(1).clip(min=1), squared), np.nan)
