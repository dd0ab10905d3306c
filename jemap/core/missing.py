"""Tokens that lack some features, which are NaN. A token then adds only the precision of those that it has.

A class's precision is no longer a count times S_k⁻¹, so such speakers take this general route, in batches on NumPy.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jemap.core.prior import Prior
from jemap.core.stats import Stats

NUMBERS_AT_ONCE = 1 << 22


class Information(NamedTuple):
    """With P a token's precision, which is zero in the features that it lacks."""

    precision: Float[np.ndarray, "P C D D"]  # Σ P
    pull: Float[np.ndarray, "P C D"]  # Σ P (x − μ0)

    @classmethod
    def of(cls, prior: Prior, stats: Stats) -> "Information":
        precision, counts = np.linalg.inv(prior.noise), stats.counts[..., None]
        return cls(counts[..., None] * precision, _times(precision, stats.sums - counts * prior.mean))

    def hear(
        self,
        prior: Prior,
        owners: Int[np.ndarray, " L"],
        labels: Int[np.ndarray, " L"],
        counts: Float[np.ndarray, " L"],
        sums: Float[np.ndarray, "L D"],
    ) -> None:
        """Add, in place, totals whose tokens lack the same features."""
        deviations = np.nan_to_num(sums - counts[:, None] * prior.mean[labels])
        for rows, precision in precisions(prior.noise, labels, np.isnan(sums)):
            cells = owners[rows], labels[rows]
            np.add.at(self.precision, cells, counts[rows, None, None] * precision)
            np.add.at(self.pull, cells, _times(precision, deviations[rows]))

    def residual(self, offsets: Float[np.ndarray, "P C D"]) -> Float[np.ndarray, "P C D"]:
        """S0⁻¹ (μ̂ − μ0), from μ̂ − μ0."""
        return self.pull - _times(self.precision, offsets)

    def as_stats(self, prior: Prior) -> Stats:
        """Counts and sums that give the same means."""
        offsets = solve(prior, self)
        counts = np.einsum("cde,pced->pc", prior.noise, self.precision) / prior.mean.shape[1]
        return Stats(
            counts, counts[..., None] * (prior.mean + offsets) + _times(prior.noise, self.residual(offsets))
        )


def precisions(
    covariances: Float[np.ndarray, "C D D"], labels: Int[np.ndarray, " N"], lacking: Bool[np.ndarray, "N D"]
) -> Iterator[tuple[slice, Float[np.ndarray, "n D D"]]]:
    """Each token's, a few at a time."""
    for start in range(0, len(labels), step := 1 + NUMBERS_AT_ONCE // covariances[0].size):
        rows = slice(start, start + step)
        absent = lacking[rows, None] | lacking[rows, :, None]
        yield (
            rows,
            np.linalg.inv(np.where(absent, np.eye(lacking.shape[1]), covariances[labels[rows]])) * ~absent,
        )


def completed(
    x: Float[np.ndarray, "N D"],
    labels: Int[np.ndarray, " N"],
    centres: Float[np.ndarray, "N D"],
    covariances: Float[np.ndarray, "C D D"],
) -> Float[np.ndarray, "N D"]:
    """With each lacking feature's mean, given the others. If the `centres` are draws, so is the result."""
    x, some = x.copy(), np.flatnonzero(np.isnan(x).any(1))
    for rows, precision in precisions(covariances, labels[some], np.isnan(x[some])):
        own = some[rows]
        expected = centres[own] + _times(
            covariances[labels[own]] @ precision, np.nan_to_num(x[own] - centres[own])
        )
        x[own] = np.where(np.isnan(x[own]), expected, x[own])
    return x


def solve(prior: Prior, heard: Information) -> Float[np.ndarray, "P C D"]:
    """μ̂ − μ0."""
    found = np.empty_like(heard.pull)
    for rows in _blocks(prior, len(found)):
        precision, pull = heard.precision[rows], heard.pull[rows]
        if prior.cov is None:
            loadings, own, inner = _latent(prior, precision)
            latent = np.linalg.solve(inner, np.einsum("pcdr,pcd->pr", loadings, pull)[..., None])
            found[rows] = (loadings @ latent[:, None])[..., 0] + _times(own, pull)
        else:
            right = pull.reshape(len(pull), -1) @ prior.cov
            found[rows] = np.linalg.solve(_system(prior, precision), right[..., None]).reshape(pull.shape)
    return found


def covariances(
    prior: Prior,
    precision: Float[np.ndarray, "P C D D"],
    first: Int[np.ndarray, " B"],
    second: Int[np.ndarray, " B"],
) -> Float[np.ndarray, "P B D D"]:
    """The posterior covariance between the means of each pair of classes."""
    found = np.empty((len(precision), len(first), *precision.shape[2:]))
    for rows in _blocks(prior, len(found)):
        if prior.cov is None:
            loadings, own, inner = _latent(prior, precision[rows])
            shared = loadings[:, first] @ np.linalg.inv(inner)[:, None] @ loadings[:, second].mT
            found[rows] = shared + own[:, first] * (first == second)[:, None, None]
        else:
            whole = np.linalg.solve(_system(prior, precision[rows]), prior.cov).reshape(
                -1, *2 * prior.mean.shape
            )
            found[rows] = whole[:, first, :, second].swapaxes(0, 1)
    return found


def widened(prior: Prior, loadings: Float[np.ndarray, "C D R"]) -> Prior:
    if prior.cov is None:
        return prior._replace(loadings=np.concatenate([prior.loadings, loadings], -1))
    flat = loadings.reshape(len(prior.cov), -1)
    return prior._replace(cov=prior.cov + flat @ flat.T)


def marginal(
    axes: Float[np.ndarray, "C D D"], offsets: Float[np.ndarray, "C D T"], lacking: Bool[np.ndarray, "T D"]
) -> tuple[Float[np.ndarray, "T C"], Float[np.ndarray, "T C"]]:
    """Squared distances in the features that each token has, and what that adds to the log determinants.

    `axes` whiten each class. The `offsets` are whitened already, with any values in place of those that are lacking.
    """
    distances, log_det = np.empty((2, len(lacking), len(axes)))
    patterns, places = np.unique(lacking, axis=0, return_inverse=True)
    for place, pattern in enumerate(patterns):
        (free, triangle), theirs = np.linalg.qr(axes[..., pattern]), offsets[..., places.ravel() == place]
        distances[places.ravel() == place] = ((theirs - free @ (free.mT @ theirs)) ** 2).sum(1).T
        log_det[places.ravel() == place] = np.log(np.linalg.diagonal(triangle) ** 2).sum(1)
    return distances, log_det


def _blocks(prior: Prior, speakers: int) -> Iterator[slice]:
    each = prior.noise.size + prior.loadings.size if prior.cov is None else prior.cov.size
    return (
        slice(start, start + step)
        for step in [1 + NUMBERS_AT_ONCE // each]
        for start in range(0, speakers, step)
    )


def _system(prior: Prior, precision: Float[np.ndarray, "P C D D"]) -> Float[np.ndarray, "P CD CD"]:
    """I + S0 Λ."""
    size = len(prior.cov)
    return np.eye(size) + (precision @ prior.cov.reshape(*prior.mean.shape, size)).reshape(-1, size, size).mT


def _latent(
    prior: Prior, precision: Float[np.ndarray, "P C D D"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """G U, G Ψ and I + Uᵀ Λ G U, where G = (I + Ψ Λ)⁻¹."""
    gains = np.linalg.inv(np.eye(precision.shape[-1]) + prior.residual @ precision)
    loadings, rank = gains @ prior.loadings, prior.loadings.shape[-1]
    inner = prior.loadings.reshape(prior.mean.size, rank).T @ (precision @ loadings).reshape(
        len(gains), prior.mean.size, rank
    )
    return loadings, gains @ prior.residual, np.eye(rank) + inner


def _times(
    matrices: Float[np.ndarray, "*B D D"], vectors: Float[np.ndarray, "*B D"]
) -> Float[np.ndarray, "*B D"]:
    return (matrices @ vectors[..., None])[..., 0]
