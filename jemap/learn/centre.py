"""The hyperprior's centre: a structured S0, with few enough parameters to fit from a dozen speakers.

    T = Σ_j K_j ⊗ Σ_j + τ blockdiag(S_k)

The class kernels K_j are: all ones (the whole speaker shifts); linear in the class means (the speaker's space is
stretched); Gaussian in their distances (like classes move together); and the identity. The last term lets a class
that varies more from token to token also vary more from speaker to speaker.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jemap.batching.programs import fetch, one_off
from jemap.core.linalg import wishart_deviance
from jemap.core.namespace import Array, namespace
from jemap.core.prior import block_diagonal, triangular_inverse
from jemap.learn.moments import Shift
from jemap.learn.optimise import minimise
from jemap.learn.summary import Summary

# Each Σ_j is pulled towards a multiple of the pooled noise, by this many speakers for each feature,
ROUNDNESS = 3
FLOOR = 1e-4  # and is held off zero, where T would have no inverse


class Centre(NamedTuple):
    roots: Float[Array, "4 D D"]  # lower triangular, of each Σ_j
    sharpness: Float[Array, ""]  # the log of the Gaussian kernel's inverse width
    root_tau: Float[Array, ""]

    @classmethod
    def near(cls, shift: Shift) -> "Centre":
        sphere = np.eye(len(shift.own)) * (0.01 + 0.1 * shift.own.trace() / len(shift.own))
        parts = np.stack([shift.common + sphere, *[(shift.own + sphere) / 4] * 3])
        return cls(np.linalg.cholesky(parts), np.zeros(()), np.sqrt(sphere[0, 0]))

    def cov(self, mean: Float[Array, "C D"], noise: Float[Array, "C D D"]) -> Float[Array, "CD CD"]:
        kernels, parts = _kernels(mean, self.sharpness), self.roots @ self.roots.mT
        blocks = namespace(kernels).tensordot(kernels, parts, (0, 0))
        return blocks.swapaxes(1, 2).reshape(mean.size, -1) + block_diagonal(self.root_tau**2 * noise)


def fit_centre(
    start: Centre, summary: Summary, origins: np.ndarray, noise: Float[np.ndarray, "C D D"]
) -> Centre:
    """Maximise the stand-in's likelihood. `origins` + `summary.mean` are the class means, which place the kernels."""
    mean = origins + summary.mean
    classes, features = mean.shape
    # A kernel is informed by each speaker about as often as it has distinct directions.
    directions = classes**2 / np.maximum((_kernels(mean, start.sharpness) ** 2).sum((1, 2)), classes)
    information = 0.3 * summary.speakers * directions + ROUNDNESS * features
    scales = Centre(
        np.tri(features) / np.sqrt(information)[:, None, None],
        np.array(information[2] * features / 10) ** -0.5,
        np.array(information[3] * features / (0.1 + 10 * start.root_tau**2)) ** -0.5,
    )
    return fetch(one_off(_fit, 300 * mean.size**2)(start, scales, summary, mean, noise))


def _fit(start: Centre, scales: Centre, summary: Summary, mean: Array, noise: Array) -> Centre:
    def at(step: Centre) -> Centre:
        turn, sharpen, grow = jax.tree.map(jnp.multiply, step, scales)
        return Centre(start.roots + start.roots @ turn, start.sharpness + sharpen, start.root_tau + grow)

    def loss(step: Centre) -> Float[Array, ""]:
        centre = at(step)
        deviance = wishart_deviance(centre.cov(mean, noise) + summary.noise, summary.moment)
        return summary.speakers / 2 * deviance + _penalty(centre.roots) + centre.sharpness**2 / 8

    tolerance, steps = 3e-6 * summary.speakers * mean.size, int(np.clip(3e10 / mean.size**3, 15, 60))
    return at(minimise(loss, jax.tree.map(jnp.zeros_like, scales), tolerance, steps).point)


def _kernels(mean: Float[Array, "C D"], sharpness: Float[Array, ""]) -> Float[Array, "4 C C"]:
    xp, centred = namespace(mean, sharpness), mean - mean.mean(0)
    linear = centred @ centred.T / xp.maximum((centred**2).sum(1).mean(), 1e-12)
    half_distance = (linear.diagonal() + linear.diagonal()[:, None]) / 2 - linear
    exponent = -half_distance * xp.exp(sharpness.clip(-20, 20))
    return xp.stack([xp.ones_like(linear), linear, xp.exp(exponent), xp.eye(len(mean))])


def _penalty(roots: Float[Array, "4 D D"]) -> Float[Array, ""]:
    """An inverse-Wishart penalty on each Σ_j, with its scale maximised out."""
    features = roots.shape[-1]
    level = (triangular_inverse(roots) ** 2).sum((1, 2)) / features
    log_det = jnp.log(jnp.linalg.diagonal(roots) ** 2).sum()
    return ROUNDNESS * features / 2 * (features * jnp.log(level).sum() + log_det) + FLOOR * level.sum()
