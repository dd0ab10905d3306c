"""Keep wildly mismeasured and mislabelled tokens out of the prior."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import chdtri

from jemap.core.stats import add_by
from jemap.learn.corpus import Batch, Survey

RARITY = 1e-6  # a Gaussian token is this rarely so far out,
MARGIN = 1.5  # and real tails are heavier, so the squared distance must be this much further still


class Fence(NamedTuple):
    """Bounds the distance of a token from its class's centre plus its speaker's shift."""

    centres: Float[np.ndarray, "C D"]
    shifts: Float[np.ndarray, "P D"] | None
    whiten: Float[np.ndarray, "D D"]
    limits: Float[np.ndarray, " C"]

    def residuals(self, batch: Batch) -> Float[np.ndarray, "N D"]:
        residuals = batch.x - self.centres.take(batch.labels, axis=0)
        return residuals if self.shifts is None else residuals - self.shifts.take(batch.owners, axis=0)

    def distances(self, batch: Batch) -> Float[np.ndarray, " N"]:
        whitened = self.residuals(batch) @ self.whiten
        return np.einsum("nd,nd->n", whitened, whitened)


def fences(survey: Survey) -> list[Fence]:
    """One fence around each class, and a tighter one around each speaker's own version of it."""
    sample = survey.sample
    if len(sample.x) < 20:
        return []
    around_class = _fence(sample, _class_quantiles(sample, sample.x, 0.5, survey.origins), None)
    inliers = sample.take(inside([around_class], sample))
    centres = class_means(inliers, around_class.centres)
    around_class = _fence(sample, centres, None)
    # A speaker whom one wild token drags far away would lose their good tokens too, so their shift is dropped.
    shifts = (survey.totals - survey.counts @ centres) / (survey.counts.sum(1) + 1)[:, None]
    dragged = ((shifts @ around_class.whiten) ** 2).sum(1) > np.median(around_class.limits) / 2
    shifts[dragged] = 0
    return [around_class, _fence(sample, centres, shifts)]


def inside(fences: list[Fence], batch: Batch) -> Bool[np.ndarray, " N"]:
    kept = np.ones(len(batch.x), bool)
    for fence in fences:
        within = fence.distances(batch) <= fence.limits[batch.labels]
        kept &= within if fence.shifts is None else within | np.take(~fence.shifts.any(1), batch.owners)
    return kept


def is_graded(x: Float[np.ndarray, "N D"]) -> Bool[np.ndarray, " D"]:
    """A feature that mostly has one value says nothing of how far is too far."""
    some = x[:: 1 + len(x) // 4096]
    return (some == np.quantile(some, 0.5, axis=0, method="lower")).mean(0) < 0.75


def class_means(batch: Batch, otherwise: Float[np.ndarray, "C D"]) -> Float[np.ndarray, "C D"]:
    sums, sizes = np.zeros(otherwise.shape), np.bincount(batch.labels, minlength=len(otherwise))[:, None]
    add_by(sums, batch.labels, batch.x)
    return np.where(sizes > 0, sums / np.maximum(sizes, 1), otherwise)


def _fence(sample: Batch, centres: np.ndarray, shifts: np.ndarray | None) -> Fence:
    classes, features = centres.shape
    fence = Fence(centres, shifts, np.eye(features), np.full(classes, np.inf))
    residuals, some = fence.residuals(sample), slice(None, None, 1 + len(sample.x) // 4096)
    # Clipping each feature at its own far quantile first stops the outliers from hiding in the covariance.
    reach = 2 * np.quantile(np.abs(residuals[some]), 0.95, axis=0, method="lower")
    clipped = residuals.clip(-reach, reach)
    cov = clipped.T @ clipped / len(clipped)
    graded = is_graded(sample.x) & (reach > 1e-12 * np.abs(np.median(sample.x[some], axis=0)) + 1e-140)
    scale = graded / np.sqrt(np.maximum(cov.diagonal(), 1e-300))
    ridge = (0.01 + features / len(clipped)) * np.eye(features)
    fence = fence._replace(
        whiten=scale[:, None] * np.linalg.inv(np.linalg.cholesky(cov * scale * scale[:, None] + ridge)).T
    )

    distances, gaussian = fence.distances(sample), MARGIN * chdtri(features, RARITY)
    # Among hundreds of features a Gaussian's distance hardly varies, but a real token's does.
    times = max(gaussian / chdtri(features, 0.5), np.clip(features / 8, 6, 25))
    far = max(times * np.median(distances), gaussian)
    # Within reason, a class that is broad, or has two modes, keeps its tokens; so does one that the sample lacks.
    own = 2 * _class_quantiles(sample, distances[:, None], 0.9, np.full((classes, 1), np.inf))[:, 0]
    return fence._replace(limits=own.clip(far, 1e4 * far))


def _class_quantiles(sample: Batch, values: np.ndarray, share: float, otherwise: np.ndarray) -> np.ndarray:
    found, order = otherwise.copy(), np.argsort(sample.labels, kind="stable")
    for label, rows in enumerate(np.split(order, np.cumsum(np.bincount(sample.labels))[:-1])):
        if len(rows):
            found[label] = np.sort(values[rows], axis=0)[int(share * len(rows))]
    return found
