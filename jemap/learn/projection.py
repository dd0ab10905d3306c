"""The features that the model sees: redundant ones are dropped, and wide ones are projected."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float, Int
from scipy.special import logsumexp

from jemap.core.stats import add_by
from jemap.errors import JemapError
from jemap.learn.corpus import FOLDS, Batch
from jemap.learn.outliers import class_means

WIDE = 64  # features, above which a projection pays
SPEAKER_AXES = 15
MOST_AXES = 128
VERSIONS = 8
SHRINKAGES = (0.5, 0.01, 0.1, 0.3, 0.7, 0.85)  # the first wins a tie


class Moments(NamedTuple):
    means: Float[np.ndarray, "C D"]
    shifts: Float[np.ndarray, "P D"]
    within: Float[np.ndarray, "D D"]  # the covariance of tokens about their class's mean


class Projection(NamedTuple):
    """The model's coordinates are x @ `matrix`, or x itself if that is None.

    Directions learned from some tokens flatter those tokens. So the prior is fitted on `unflattered` coordinates,
    in which each speaker is projected by a version of the matrix that was learned without them.
    """

    matrix: Float[np.ndarray, "D E"] | None
    versions: Float[np.ndarray, "V D E"] | None = None
    pivot: Float[np.ndarray, " D"] | None = None  # the point on which all versions agree

    def __call__(self, x: Float[np.ndarray, "*N D"]) -> Float[np.ndarray, "*N E"]:
        return x if self.matrix is None else x @ self.matrix

    def unflattered(self, batch: Batch) -> Batch:
        if self.versions is None or self.pivot is None:
            return batch._replace(x=self(batch.x))
        x = np.empty((len(batch.x), self.versions.shape[-1]))
        for i, version in enumerate(self.versions):
            rows = batch.owners % VERSIONS == i
            x[rows] = batch.x[rows] @ version + (self(self.pivot) - self.pivot @ version)
        return batch._replace(x=x)


def learn_projection(
    sample: Batch, origins: Float[np.ndarray, "C D"], wide: bool, tracks: bool
) -> Projection:
    """A matrix of noughts and ones only picks some of the features."""
    classes, features = origins.shape
    centred = sample.x - sample.x[0]
    varying = np.flatnonzero(np.abs(centred).max(0) > 1e-12 * np.abs(sample.x[0]) + 1e-140)
    if len(varying) == 0:
        raise JemapError(
            "every feature is constant, or varies by under 1e-140, so nothing tells classes or speakers apart"
        )
    axes = min(classes - 1 + SPEAKER_AXES, MOST_AXES, max(WIDE, int((2**26 / classes) ** 0.5)))
    if len(varying) <= max(WIDE, axes) or not wide:
        # With fewer tokens than features, some only seem redundant.
        kept = (
            varying[_independent(centred[:, varying])]
            if len(centred) > 2 * len(varying) and not tracks
            else varying
        )
        return Projection(None if len(kept) == features else np.eye(features)[:, kept])
    found = _discriminants(Batch(sample.x[:, varying], *sample[1:]), origins[:, varying], axes)
    matrices = np.zeros((len(found), features, found.shape[-1]))
    matrices[:, varying] = found
    return Projection(matrices[0], matrices[1:], sample.x.mean(0))


def _independent(x: Float[np.ndarray, "N D"]) -> Int[np.ndarray, " E"]:
    """The features that earlier ones do not determine, to the six digits or so that files keep."""
    # Scaling a row keeps its linear relations, and stops one wild token from seeming to be all the variation.
    middle = np.median(x, axis=0)
    spread = np.median(np.abs(x - middle), axis=0)
    spread = np.where(spread > 0, spread, np.abs(x - middle).max(0))
    x = (x - x[(np.abs(x - middle) / spread).sum(1).argmin()]) / spread
    x /= np.maximum(np.abs(x).max(1, keepdims=True), 10)
    left = x.T @ x
    left /= np.sqrt(np.outer(left.diagonal(), left.diagonal()))
    kept = []
    for d in range(len(left)):
        if left[d, d] > 1e-9:
            kept.append(d)
            left -= np.outer(left[d], left[d]) / left[d, d]
    return np.array(kept)


def _discriminants(sample: Batch, origins: Float[np.ndarray, "C D"], axes: int) -> Float[np.ndarray, "V D E"]:
    """The matrix and its versions. Held-out speakers choose its width, and the pull towards a sphere."""
    # Classes also differ in spread, which further directions show, while they are cheap and tokens are plenty.
    spare = min(WIDE, 1040 // len(origins), len(sample.x) // (5 * len(origins))) - axes
    whole = _moments(sample, origins)
    # The sphere is in the features' own units, or in standard deviations.
    units = [np.ones(origins.shape[1]), (whole.within.diagonal() + 1e-6 * sample.x.var(0)) ** -0.5]
    widths = sorted({axes - SPEAKER_AXES + 3, axes, axes + max(spare, 0)})
    losses = np.zeros((len(units), len(SHRINKAGES), len(widths)))
    for fold in range(FOLDS if len(sample.x) < 10_000 else 1):
        held = sample.owners % FOLDS == fold
        if held.any() and not held.all():
            known = _moments(sample.take(~held), whole.means)
            # Each speaker's own shift is taken out, as adaptation would.
            steady = sample.x - whole.shifts[sample.owners]
            for unit, table in zip(units, losses, strict=True):
                for projection, row in zip(
                    _projections(known, unit, SHRINKAGES, axes, spare), table, strict=True
                ):
                    x, means = steady @ projection, known.means @ projection
                    row += [
                        _log_loss(sample._replace(x=x[:, :width]), means[:, :width], held) for width in widths
                    ]
    unit, shrinkage, width = np.unravel_index(losses.argmin(), losses.shape)
    matrix = next(_projections(whole, units[unit], [SHRINKAGES[shrinkage]], axes, spare))[:, : widths[width]]
    sphere = units[unit] ** -2 * np.mean(whole.within.diagonal() * units[unit] ** 2)
    return np.stack([matrix, *_versions(matrix, sample, whole, sphere, SHRINKAGES[shrinkage])])


def _versions(
    matrix: Float[np.ndarray, "D E"],
    sample: Batch,
    whole: Moments,
    sphere: Float[np.ndarray, " D"],
    shrinkage: float,
) -> Iterator[Float[np.ndarray, "D E"]]:
    """The matrix is Σ⁻¹ (class meansᵀ mixing + the rest). A version has Σ and the means from the other speakers."""
    residuals, centred = sample.x - whole.means[sample.labels], whole.means - whole.means.mean(0)
    targets = (1 - shrinkage) * whole.within @ matrix + shrinkage * sphere[:, None] * matrix
    separation = centred @ matrix
    discriminants = (separation**2).sum(0) > 1e-12 * (separation**2).sum()
    mixing = np.linalg.pinv(separation[:, discriminants]).T
    for version in range(VERSIONS):
        held = sample.owners % VERSIONS == version
        if held.all():
            yield matrix
            continue
        within = (len(held) * whole.within - residuals[held].T @ residuals[held]) / (~held).sum()
        moved = class_means(Batch(residuals, *sample[1:]).take(~held), 0 * centred)
        right = targets.copy()
        right[:, discriminants] += moved.T @ mixing
        shrunk = (1 - shrinkage) * within + np.diag(shrinkage * sphere)
        yield scipy.linalg.cho_solve(scipy.linalg.cho_factor(shrunk), right)


def _moments(sample: Batch, origins: Float[np.ndarray, "C D"]) -> Moments:
    means = class_means(sample, origins)
    residuals, sizes = sample.x - means[sample.labels], np.bincount(sample.owners)
    shifts = np.zeros((len(sizes), means.shape[1]))
    add_by(shifts, sample.owners, residuals)
    floor = np.diag(1e-9 * sample.x.var(0))  # in case no class varies
    within = residuals.T @ residuals / len(residuals) + floor
    return Moments(means, shifts / (sizes[:, None] + 1), within)


def _projections(
    moments: Moments, units: Float[np.ndarray, " D"], shrinkages: Sequence[float], axes: int, spare: int
) -> Iterator[Float[np.ndarray, "D E"]]:
    """Directions that separate classes; then those in which whole speakers move; then the largest of the rest."""
    variances, turn = np.linalg.eigh(moments.within * units * units[:, None])
    variances, turn = variances.clip(min=0), units[:, None] * turn
    means, shifts = (moments.means - moments.means.mean(0))[:2000] @ turn, moments.shifts[:2000] @ turn
    for shrinkage in shrinkages:
        scale = ((1 - shrinkage) * variances + shrinkage * max(variances.mean(), 1e-300)) ** -0.5
        largest = np.diag(np.sqrt(variances) * scale)[-2 * WIDE :]
        basis = np.zeros((0, len(scale)))
        for vectors, count in (
            (means * scale, axes - SPEAKER_AXES),
            (shifts * scale, SPEAKER_AXES),
            (largest, spare),
        ):
            if count > 0:
                basis = np.vstack(
                    [basis, _leading(vectors - vectors @ basis.T @ basis, count, 1e-10 * (vectors**2).sum())]
                )
        yield turn * scale @ basis.T


def _leading(rows: Float[np.ndarray, "N D"], count: int, floor: float) -> Float[np.ndarray, "E D"]:
    """Up to `count` principal directions, with a sum of squares above `floor`."""
    few = len(rows) < rows.shape[1]
    sizes, vectors = np.linalg.eigh(rows @ rows.T if few else rows.T @ rows)
    best = np.flatnonzero(sizes > floor)[::-1][:count]
    return (vectors[:, best] / np.sqrt(sizes[best])).T @ rows if few else vectors[:, best].T


def _log_loss(sample: Batch, means: Float[np.ndarray, "C E"], held: Bool[np.ndarray, " N"]) -> float:
    """Of a Gaussian classifier on the `held` tokens, among the commonest classes, with covariances from the rest."""
    features, residuals = means.shape[1], sample.x - means[sample.labels]
    pooled = residuals[~held].T @ residuals[~held] / (~held).sum() + 1e-6 * np.eye(features)
    classes = np.argsort(-np.bincount(sample.labels), kind="stable")[:50]
    x, labels, *_ = sample.take(np.flatnonzero(held & np.isin(sample.labels, classes))[:3000])
    scores = np.empty((len(x), len(classes)))
    for column, label in enumerate(classes):
        own = residuals[~held & (sample.labels == label)]
        lower = np.linalg.cholesky((own.T @ own + 5 * features * pooled) / (len(own) + 5 * features))
        whitened = (x - means[label]) @ np.linalg.inv(lower).T
        scores[:, column] = -0.5 * np.einsum("nd,nd->n", whitened, whitened) - np.log(lower.diagonal()).sum()
    # The cap keeps a few hopeless tokens from deciding.
    return np.minimum(logsumexp(scores, 1) - scores[labels[:, None] == classes], 8).sum()
