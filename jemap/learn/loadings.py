"""Variational EM for a factor prior's loadings.

Their penalty is a Gaussian, whose spread is learned, about a linear function of the class means, so a class that few
speakers said borrows from its neighbours. During EM each class block is a multiple τ_k of S_k. A speaker's weight is
then one number a class, and an iteration is D times cheaper than with full blocks.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jemap.batching.pieces import Spread
from jemap.core.linalg import inverse
from jemap.core.namespace import Array
from jemap.core.prior import triangular_inverse
from jemap.learn import moments

MAX_STEPS = 30


class Loadings(NamedTuple):
    """The state of EM, with each class whitened by its own S_k."""

    mean: Float[Array, "C D"]
    loadings: Float[Array, "C D R"]
    products: Float[Array, "C R R"]  # E[U_kᵀ U_k]
    tau: Float[Array, " C"]
    target: Float[Array, "C D R"]  # the penalty's centre
    spread: Float[Array, "R R"]  # and its covariance

    def leading(self, rank: int) -> "Loadings":
        kept = slice(-rank, None)
        return self._replace(
            loadings=self.loadings[..., kept],
            products=self.products[:, kept, kept],
            target=self.target[..., kept],
            spread=self.spread[kept, kept],
        )


class Sums(NamedTuple):
    """Over speakers, with w = n / (1 + n τ) and r = A − μ0."""

    value: Float[Array, ""]
    cross: Float[Array, "C D R"]  # w r E[z]ᵀ
    second: Float[Array, "C R R"]  # w E[z zᵀ]
    misfit: Float[Array, "C D"]  # w (r − U E[z])
    weights: Float[Array, "3 C"]  # w, w², and w² E|r − U z|²
    latent: Float[Array, "R R"]  # E[z zᵀ]
    speakers: Float[Array, ""]


def regression(origins: Float[np.ndarray, "C D"]) -> Float[np.ndarray, "C Q"]:
    """An orthonormal basis of the functions of a class that are linear in its mean."""
    centred = origins - origins.mean(0)
    leading = np.linalg.svd(centred, full_matrices=False)[0][:, : len(origins) // 8]
    return np.linalg.qr(np.column_stack([np.ones(len(origins)), leading]))[0]


def principal_components(
    counts: Float[np.ndarray, "P C"], whitened: Float[np.ndarray, "P C D"], rank: int, tau: float
) -> Loadings:
    """A start for EM, from the first speakers. The largest component is the last."""
    counts, whitened = counts[:1000], whitened[:1000]
    mean = whitened.sum(0) / np.maximum(np.count_nonzero(counts, axis=0), 1)[:, None]
    weights = moments.reliability(counts)
    flat = ((whitened - mean) * weights[..., None]).reshape(len(counts), -1)
    leading = np.linalg.eigh(flat @ flat.T)[1][:, -rank:]
    scale = np.sqrt(len(counts)) / (1 + weights.sum(0))
    loadings = scale[:, None, None] * (flat.T @ leading).reshape(*mean.shape, rank)
    products = loadings.mT @ loadings
    spread = products.mean(0) / mean.shape[1] + 1e-6 * np.eye(rank)
    return Loadings(mean, loadings, products, np.full(len(mean), tau), 0 * loadings, spread)


def fit_loadings(
    state: Loadings,
    cells: tuple[Float[Array, "P C"], Float[Array, "P C D"]],
    speakers: int,
    regression: Float[Array, "C Q"],
    colour: Float[Array, "C D D"],
    tolerance: float,
    spread: Spread,
) -> tuple[Loadings, Bool[Array, ""], Int[Array, ""]]:
    """On the counts and whitened averages of the first `speakers`. Also gives whether it converged, and its passes."""
    rows = jnp.arange(len(cells[0]))
    rows, whiten = jnp.where(rows < speakers, rows, -1), triangular_inverse(colour)

    def step(carry: tuple) -> tuple:
        state, _, passes, value = carry
        sums = spread.sum(_expect, (state, cells), rows, speakers)
        state = _maximise(state, sums, regression, colour, whiten)
        return state, sums.value - value < tolerance, passes + 1, sums.value

    return jax.lax.while_loop(lambda c: ~c[1] & (c[2] < MAX_STEPS), step, (state, False, 0, -jnp.inf))[:3]


def _latent(
    state: Loadings, weights: Float[Array, " C"], offsets: Float[Array, "C D"]
) -> tuple[Array, Array, Array]:
    """One speaker's E[z] and E[z zᵀ], and their deviance but for the class blocks' determinant."""
    rank, weighted = state.loadings.shape[-1], weights[:, None] * offsets
    cov, log_det = inverse(jnp.eye(rank) + jnp.tensordot(weights, state.products, 1))
    pulled = weighted.ravel() @ state.loadings.reshape(-1, rank)
    mean = cov @ pulled
    return mean, cov + jnp.outer(mean, mean), (weighted * offsets).sum() - pulled @ mean + log_det


def _expect(shared: tuple, rows: Int[Array, " B"]) -> Sums:
    state, (counts, whitened) = shared
    counts, offsets = counts[rows] * (rows >= 0)[:, None], whitened[rows] - state.mean
    weights, real = counts / (1 + counts * state.tau), counts.any(1).astype(counts.dtype)
    mean, second, deviance = jax.vmap(partial(_latent, state))(weights, offsets)
    fitted = jnp.tensordot(mean, state.loadings, (1, 2))
    explained = jnp.tensordot(second, state.products, ((1, 2), (1, 2)))
    squares = (offsets * (offsets - 2 * fitted)).sum(-1) + explained
    return Sums(
        -0.5 * (deviance.sum() + offsets.shape[-1] * jnp.log1p(counts * state.tau).sum()),
        jnp.tensordot(weights[..., None] * offsets, mean, (0, 0)),
        jnp.tensordot(weights, second, (0, 0)),
        (weights[..., None] * (offsets - fitted)).sum(0),
        jnp.stack([weights, weights**2, weights**2 * squares]).sum(1),
        jnp.tensordot(real, second, 1),
        real.sum(),
    )


def _maximise(
    state: Loadings, sums: Sums, regression: Float[Array, "C Q"], colour: Array, whiten: Array
) -> Loadings:
    classes, features, rank = state.loadings.shape
    penalty = inverse(state.spread)[0]
    doubt = jax.vmap(inverse)(sums.second + penalty)[0]
    loadings = (sums.cross + state.target @ penalty) @ doubt
    smooth = regression @ (regression.T @ (colour @ loadings).reshape(classes, -1))
    target = whiten @ smooth.reshape(loadings.shape)
    rough = (loadings - target).reshape(-1, rank)
    spread = rough.T @ rough / len(rough) + doubt.mean(0) + 1e-9 * jnp.eye(rank)

    # Fisher scoring for τ_k, pulled towards the pooled value by one speaker's worth. A τ of zero stays zero.
    first, second, squares = sums.weights
    step = squares / features - first
    pooled = ((second * state.tau).sum() + step.sum()) / second.sum()
    one_speaker = second.mean() / sums.speakers
    own = (second * state.tau + step + one_speaker * pooled) / (second + one_speaker)
    tau = jnp.clip(own, state.tau / 3, state.tau * 3)

    # Folding the latent vectors' covariance into the loadings (parameter expansion) saves most of the iterations.
    turn = jnp.linalg.cholesky(sums.latent / sums.speakers)
    loadings, target, doubt = loadings @ turn, target @ turn, turn.T @ doubt @ turn
    mean = state.mean + sums.misfit / (first + 1e-9)[:, None]
    products = loadings.mT @ loadings + features * doubt
    return Loadings(mean, loadings, products, tau, target, turn.T @ spread @ turn)
