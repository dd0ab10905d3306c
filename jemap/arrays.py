"""The estimator on arrays, for one speaker or a batch.

Given NumPy arrays, these functions compute in float64 and return NumPy arrays. Given JAX arrays, they keep their
type and devices, and work under `jit`, `vmap` and `grad`. Bad values raise `JemapError`, or give NaN under a trace.
"""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from jemap.batching.pieces import padded
from jemap.batching.programs import computing
from jemap.batching.shards import on_any_mesh, per_shard
from jemap.core.checks import as_integers, as_real, require_finite, require_shape, require_within
from jemap.core.namespace import Array, full_precision, is_jax, is_traced, namespace
from jemap.core.posterior import Posterior
from jemap.core.prior import Prior
from jemap.core.stats import Stats, add_by
from jemap.errors import JemapError
from jemap.jobs import posteriors, traced
from jemap.solvers import choose
from jemap.solvers.base import Solution, Solver, Want


@full_precision
def accumulate(
    x: Float[ArrayLike, "N D"],
    labels: Int[ArrayLike, " N"] | Float[ArrayLike, "N C"],
    speakers: Int[ArrayLike, " N"] | None,
    shape: Sequence[int],
    weights: Float[ArrayLike, " N"] | None = None,
) -> Stats:
    """The counts (P, C) and sums (P, C, D) of tokens, where `shape` is (P, C).

    `labels` are class numbers, or each token's probabilities. With `speakers=None` and `shape=(C,)`, all the tokens
    are one speaker's. A token of weight zero counts for nothing, so it may pad a batch.

    >>> accumulate([[1.0], [3.0], [5.0]], [0, 0, 1], None, shape=(2,)).sums.ravel()
    array([4., 5.])
    """
    x = as_real("x", x)
    require_shape("x", x, "N D", {})
    if not (
        isinstance(shape, Sequence)
        and len(shape) in (1, 2)
        and all(isinstance(n, Integral) and n >= 0 for n in shape)
        and shape[-1] > 0
    ):
        raise JemapError(f"shape must be (speakers, classes), or (classes,) for one speaker, not {shape!r}")
    rows, classes = (1, *shape)[-2:]
    if speakers is None and rows != 1:
        raise JemapError(f"shape is for {rows} speakers, so each token needs its speaker")
    soft = as_real("labels", labels)
    labels = soft if soft.ndim == 2 else as_integers("labels", labels)
    speakers = np.zeros(len(x), int) if speakers is None else as_integers("speakers", speakers)
    weights = as_real("weights", 1 if weights is None else weights)
    sizes = {"N": len(x), "C": classes}
    require_shape("labels", labels, "N C" if labels.ndim == 2 else "N", sizes)
    require_shape("speakers", speakers, "N", sizes)
    require_shape("weights", weights, "N" if weights.ndim else "", sizes)

    xp, dtype = namespace(x, labels, speakers, weights), _float_type(x, weights, labels, speakers)
    x, weights = xp.asarray(x, dtype), xp.broadcast_to(xp.asarray(weights, dtype), len(x))
    x, labels = _without_padding(x, weights), _without_padding(labels, weights)
    if not is_traced(x, labels, speakers, weights):
        require_finite("x", x)
        require_within("weights", weights, np.inf)
        require_within("speakers", (weights > 0) * speakers, rows)
        require_within("labels", (labels.T * (weights > 0)).T, np.inf if labels.ndim == 2 else classes)
    add_up = partial(_totals, rows=rows, classes=classes)
    totals = (add_up if xp is np else on_any_mesh(add_up))(x, labels, speakers, weights)
    if xp is not np:  # `adapt` ignores an unheard class's sum, so its count must not carry a derivative alone
        totals = xp.where(totals[..., :1] == 0, 0, totals)
    totals = totals.reshape(*shape, 1 + x.shape[1])
    return Stats(totals[..., 0], totals[..., 1:])


def _without_padding(values: Array, weights: Array) -> Array:
    """A token of weight zero may hold NaN, which no product would remove."""
    xp = namespace(values, weights)
    if values.ndim == 1 or (xp is np and weights.all()):
        return values
    return xp.where((weights == 0)[:, None] & ~xp.isfinite(values), 0, values)


def _totals(x: Array, labels: Array, speakers: Array, weights: Array, rows: int, classes: int) -> Array:
    """(P, C, 1 + D). Under a trace a bad token makes its speaker's totals NaN, or the nearest speaker's."""
    xp = namespace(x)
    valid = (labels >= 0).all(1) if labels.ndim == 2 else (labels >= 0) & (labels < classes)
    valid &= (speakers >= 0) & (speakers < rows) & (weights >= 0)
    weights = xp.where(valid, weights, xp.where(weights == 0, 0, np.nan))
    speakers, counted = speakers.clip(0, rows - 1), xp.column_stack([xp.ones_like(weights), x])
    if labels.ndim == 1:
        cells = speakers * classes + labels.clip(0, classes - 1)
        return add_by(xp.zeros((rows * classes, counted.shape[1]), x.dtype), cells, counted, weights)

    def of_class(shares: Array) -> Array:
        return add_by(xp.zeros((rows, counted.shape[1]), x.dtype), speakers, counted, shares)

    shares = labels.T.astype(x.dtype) * weights
    return (np.stack([*map(of_class, shares)]) if xp is np else jax.lax.map(of_class, shares)).swapaxes(0, 1)


def adapt(
    prior: Prior,
    counts: Float[ArrayLike, "*P C"],
    sums: Float[ArrayLike, "*P C D"],
    variances: bool = True,
    solver: Solver | str | None = None,
) -> Posterior:
    """The posterior of each speaker's class means, from the number and the sum of their tokens in each class.

        μ̂ = μ0 + S0 (S0 + S N⁻¹)⁻¹ (A − μ0)      K = (S0⁻¹ + N S⁻¹)⁻¹, with diagonal blocks R_k

    Counts may be zero or fractional, and S0 may be singular. `solver` names the one to try first; all give the same
    answer. Hearing one class moves another:

    >>> prior = Prior.dense([[0.0], [0.0]], [[1.0, 0.8], [0.8, 1.0]], [[[1.0]], [[1.0]]])
    >>> adapt(prior, [1, 0], [[2.0], [0.0]]).means.round(6).ravel()
    array([1. , 0.8])
    """
    found = _solve(prior, counts, sums, Want(means=True, variances=bool(variances)), solver)
    return Posterior(found.means, found.variances)


def log_evidence(
    prior: Prior, counts: Float[ArrayLike, "*P C"], sums: Float[ArrayLike, "*P C D"]
) -> Float[Array, "*P"]:
    """The log density of each speaker's class averages, N(A; μ0, S0 + S N⁻¹), over the classes that they said."""
    return _solve(prior, counts, sums, Want(evidence=True), None).evidence


@full_precision
def log_density(
    prior: Prior,
    posterior: Posterior,
    x: Float[ArrayLike, "N D"],
    speakers: Int[ArrayLike, " N"] | None = None,
) -> Float[Array, "N C"]:
    """The log density of each token in each class, by its speaker's N(μ̂_k, S_k + R_k).

    `speakers` gives each token's row of `posterior`. It may be left out if that holds only one speaker.
    """
    sizes = _sizes(prior)
    if not isinstance(posterior, tuple) or len(posterior) != 2 or posterior[1] is None:
        raise JemapError("posterior must have means and variances, as adapt(..., variances=True) gives")
    means, variances, x = map(as_real, ("means", "variances", "x"), (*posterior, x))
    if means.ndim == 2:
        means, variances = means[None], variances[None]
    require_shape("means", means, "P C D", sizes)
    require_shape("variances", variances, "P C D D", {"P": len(means), **sizes})
    require_shape("x", x, "N D", sizes)
    if speakers is None and len(means) != 1:
        raise JemapError(f"posterior holds {len(means)} speakers, so each token needs its speaker")
    if speakers is not None:
        require_shape("speakers", speakers := as_integers("speakers", speakers), "N", {"N": len(x)})
    arrays = prior.noise, means, variances, x
    if not is_traced(*arrays, speakers):
        require_finite("x", x)
        require_within("speakers", np.zeros(0) if speakers is None else speakers, len(means))

    xp = namespace(*arrays, speakers)
    noise, means, variances, x = (xp.asarray(array, _float_type(*arrays)) for array in arrays)
    owners = np.zeros(len(x), int) if speakers is None else speakers
    if not len(x):
        return xp.zeros((0, len(noise)), x.dtype)
    if xp is np:  # padded, so that like calls compile once
        with computing():
            posterior = Posterior(padded(means), padded(variances))
            found = np.array(traced.log_density(noise, posterior, padded(x), padded(owners)))[: len(x)]
    else:
        found = on_any_mesh(traced.log_density)(noise, Posterior(means, variances), x, owners)
    if not is_traced(found) and xp.isnan(found).any():
        raise JemapError("the posterior is not finite, or its variances are not positive semi-definite")
    return found


def _solve(prior: Prior, counts: Any, sums: Any, want: Want, solver: Solver | str | None) -> Solution:
    sizes, named = _sizes(prior), choose.named(solver, want)
    counts, sums = as_real("counts", counts), as_real("sums", sums)
    if counts.ndim == 1:
        require_shape("counts", counts, "C", sizes)
        require_shape("sums", sums, "C D", sizes)
        return jax.tree.map(lambda part: part[0], _solve(prior, counts[None], sums[None], want, named))
    require_shape("counts", counts, "P C", sizes)
    require_shape("sums", sums, "P C D", {"P": len(counts), **sizes})

    stats, given = Stats(counts, sums), [array for array in (sums, counts, *prior) if is_jax(array)]
    if not given:
        return posteriors.solve(prior, stats, want, named)
    if is_traced(*given):
        dtype = _float_type(*given)
        prior, stats = jax.tree.map(lambda array: jnp.asarray(array, dtype), (prior, stats))
        if not len(counts):
            return posteriors.unsolved(jnp, stats, want, dtype)
        return traced.solve(prior, stats, want, named)
    like = next((array for array in (sums, counts) if is_jax(array)), None)
    with jax.enable_x64(jax.enable_x64.value or any(array.dtype == np.float64 for array in given)):
        dtype = _float_type(*given)
    on_device = partial(posteriors.solve_on_device, prior, want, named, dtype)
    if like is None:
        return on_device(min(given[0].devices(), key=lambda device: device.id), 0, stats)
    return per_shard(on_device, stats, like)


def _sizes(prior: Prior) -> dict[str, int]:
    if not isinstance(prior, Prior):
        raise JemapError(
            f"prior must be a jemap.Prior, not {type(prior).__name__}; a model's is `model.prior`"
        )
    return dict(zip("CD", prior.mean.shape, strict=False))


def _float_type(*arrays: Array) -> np.dtype:
    """That of the JAX arrays, of which integers compute in JAX's default float and half precision in float32."""
    given = [array for array in arrays if is_jax(array)]
    return jnp.promote_types(jnp.result_type(float, *given), jnp.float32) if given else np.dtype(np.float64)
