"""How near the adapted means come to the averages of a speaker's other tokens, beside plain averages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.adaptation.export import HALF_WIDTH
from jemap.core.stats import add_by
from jemap.evaluation.protocol import Mask, Trial
from jemap.evaluation.sample import Sample
from jemap.model import Model
from jemap.tables.scales import scale_named

METHODS = {"plain": "plain average", "emap": "EMAP"}


@dataclass(frozen=True)
class MeansScore:
    error: dict[str, float | None]  # by feature: the root mean square, in the input's units
    coverage: float | None  # of the 90% intervals


class Misses(NamedTuple):
    """For each speaker's class and each feature. NaN where there is nothing to compare."""

    squares: Float[np.ndarray, "K D"]
    inside: Float[np.ndarray, "K D"]


def measure(model: Model, sample: Sample, trial: Trial, scale: str | None) -> dict[str, Misses]:
    """Of the classes of which a speaker has at least the median number of tokens to test."""
    known = model.class_names.find(sample.class_names)[sample.labels] >= 0
    enrol, test = trial.enrol & known, trial.test & known
    # Under this model the means are those of a speaker's only session, and not of a new one.
    profiles = Model(*model.record._replace(carry_over=None)).adapt(
        *sample.tokens(enrol), **sample.context(enrol)
    )
    speakers = np.unique(sample.owners[enrol | test])
    (heard, own), (counts, truth) = (_averages(model, sample, rows, speakers) for rows in (enrol, test))
    means, variances = profiles.posterior(speakers)
    noise, cells = np.linalg.diagonal(model.prior.noise), counts.max(2) >= np.median(counts[counts > 0])
    with np.errstate(divide="ignore", invalid="ignore"):
        estimates = {
            "plain": (np.where(heard > 0, own, model.prior.mean), np.where(heard > 0, noise / heard, np.nan)),
            "emap": (means, np.linalg.diagonal(variances)),  # type: ignore[arg-type]
        }
        found, units = {}, scale_named(scale).inverse
        for method, (estimate, variance) in estimates.items():
            margin = HALF_WIDTH * np.sqrt(variance + noise / counts) - np.abs(estimate - truth)
            found[method] = Misses(
                (units(estimate) - units(truth))[cells] ** 2, np.heaviside(margin, 1)[cells]
            )
    return found


def score(parts: Sequence[Misses], features: Sequence[str]) -> MeansScore:
    squares, inside = map(np.concatenate, zip(*parts, strict=True))
    errors = [_mean(column) for column in squares.T]
    return MeansScore(
        {name: error and error**0.5 for name, error in zip(features, errors, strict=True)}, _mean(inside)
    )


def _mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _averages(
    model: Model, sample: Sample, rows: Mask, speakers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The count and the average of each speaker, class and feature."""
    x, (classes, features) = model.transform(sample.x[rows]), model.prior.mean.shape
    labels = model.class_names.find(sample.class_names)[sample.labels[rows]]
    cells = np.searchsorted(speakers, sample.owners[rows]) * classes + labels
    counts, sums = (
        add_by(np.zeros((len(speakers) * classes, features)), cells, values).reshape(-1, classes, features)
        for values in (1.0 * ~np.isnan(x), np.nan_to_num(x))
    )
    return counts, sums / np.where(counts > 0, counts, np.nan)
