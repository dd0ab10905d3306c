"""Simple priors by the method of moments: starting points for the fit, and baselines beside it.

All of them work where the pooled noise is the identity.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.core.prior import Prior, symmetric, transform_blocks
from jemap.learn.corpus import Averages, class_products
from jemap.learn.noise import class_centres, pulled


class Shift(NamedTuple):
    """Each of a speaker's class means is μ0_k + one shift common to them all + a part of its own."""

    mean: Float[np.ndarray, "C D"]
    common: Float[np.ndarray, "D D"]
    own: Float[np.ndarray, "D D"]

    def prior(self, noise: Float[np.ndarray, "C D D"]) -> Prior:
        each = (len(self.mean), 1, 1)
        return Prior(self.mean, noise, None, np.tile(root(self.common), each), np.tile(self.own, each))


def shift(cells: Averages, noise: Float[np.ndarray, "C D D"]) -> Shift:
    mean, weights = class_centres(cells), reliability(cells.counts)
    offsets = cells.offsets - mean
    scatter = _excess_scatter(offsets, cells.counts, noise).sum(0) / max((weights**2).sum(), 1e-12)
    # Products of different classes' averages hold the common part alone.
    totals = (weights[:, None] @ offsets)[:, 0]
    pairs = (weights.sum(1) ** 2).sum() - (weights**2).sum()
    across = totals.T @ totals - class_products(offsets, weights**2).sum(0)
    common = across / pairs if pairs > 1e-9 else scatter / 2
    common = floored(common, 0)
    return Shift(mean, common, floored(scatter - common, 0))


def classical(cells: Averages, noise: Float[np.ndarray, "C D D"]) -> Prior:
    """Classical MAP: no class tells of another."""
    mean = class_centres(cells)
    blocks = class_blocks(cells.offsets - mean, cells.counts, noise, 0.5)
    return Prior(mean, noise, None, np.zeros((*mean.shape, 0)), blocks)


def class_blocks(
    offsets: Float[np.ndarray, "P C D"],
    counts: Float[np.ndarray, "P C"],
    noise: Float[np.ndarray, "C D D"],
    pull: float,
) -> Float[np.ndarray, "C D D"]:
    """The covariance of `offsets` beyond what `noise` explains, pulled by `pull`·D speakers to the pooled one."""
    scatter, speakers = _excess_scatter(offsets, counts, noise), (reliability(counts) ** 2).sum(0)
    pooled = scatter.sum(0) / max(speakers.sum(), 1e-12)
    return floored(pulled(scatter, speakers, pooled, pull * offsets.shape[-1]), 0)


def in_units(prior: Prior, origins: Float[np.ndarray, "C D"], colour: Float[np.ndarray, "D D"]) -> Prior:
    """From the coordinates that the fit works in. `colour` is the Cholesky factor of the pooled noise."""
    mean, noise = origins + prior.mean @ colour.T, symmetric(colour @ prior.noise @ colour.T)
    if prior.cov is None:
        return Prior(
            mean, noise, None, colour @ prior.loadings, symmetric(colour @ prior.residual @ colour.T)
        )
    blocks = np.broadcast_to(colour, noise.shape)
    return Prior(mean, noise, symmetric(transform_blocks(blocks, prior.cov, blocks)))


def reliability(counts: Float[np.ndarray, "P C"]) -> Float[np.ndarray, "P C"]:
    """The share of a cell average's variance that is the speaker's, were that as large as the noise."""
    return counts / (1 + counts)


def floored(matrices: Float[np.ndarray, "*B D D"], least: float) -> Float[np.ndarray, "*B D D"]:
    values, axes = np.linalg.eigh(matrices)
    return axes * values.clip(min=least)[..., None, :] @ axes.mT


def root(matrix: Float[np.ndarray, "D D"]) -> Float[np.ndarray, "D D"]:
    """The symmetric square root."""
    values, axes = np.linalg.eigh(matrix)
    return axes * np.sqrt(values.clip(min=0)) @ axes.T


def _excess_scatter(offsets: np.ndarray, counts: np.ndarray, noise: np.ndarray) -> Float[np.ndarray, "C D D"]:
    weights = reliability(counts) ** 2
    return class_products(offsets, weights) - (weights / np.maximum(counts, 1)).sum(0)[:, None, None] * noise
