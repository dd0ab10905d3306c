"""Factorisations arranged so that, under `vmap`, nearly all the work is batched matrix products.

XLA hands a batched Cholesky to LAPACK one matrix at a time, at a fraction of the rate of its own batched products.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jemap.core.namespace import full_precision
from jemap.core.prior import triangular_inverse

LEAF = 16  # LAPACK beats further halving up to this size

Tiles = dict[tuple[int, int], Array]


class InverseRoot(NamedTuple):
    """(I + E)⁻¹ = Z Zᵀ, with Z upper triangular."""

    root: Float[Array, "N N"]
    excess: Float[Array, " N"]  # each Cholesky pivot less one, with no cancellation when E is small


def inverse_root(matrix: Float[Array, "N N"], halvings: int = 2) -> InverseRoot:
    """The inverse Cholesky factor of I + `matrix`. Each halving doubles the time to compile."""
    if len(matrix) <= LEAF or halvings == 0:
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        lower = jnp.linalg.cholesky(identity + matrix, symmetrize_input=False)
        root = triangular_inverse(lower).T
        return InverseRoot(root, matrix.diagonal() - (jnp.tril(lower, -1) ** 2).sum(-1))
    half = _half(len(matrix))
    halves = slice(half), slice(half, None)
    tiles, excess = tiled_inverse_root(lambda i, j: matrix[halves[i], halves[j]], 2, halvings - 1)
    root = jnp.block([[tiles[0, 0], tiles[0, 1]], [jnp.zeros_like(tiles[0, 1].T), tiles[1, 1]]])
    return InverseRoot(root, jnp.concatenate(excess))


def tiled_inverse_root(
    tile: Callable[[int, int], Array], count: int, halvings: int
) -> tuple[Tiles, list[Array]]:
    """`inverse_root` of a matrix cut into `count` × `count` tiles, so that no work goes on a triangle's zeros."""
    lower: Tiles = {}
    root: Tiles = {}
    excess = []
    for j in range(count):
        column = {
            i: reduce(jnp.subtract, (lower[i, k] @ lower[j, k].T for k in range(j)), tile(i, j))
            for i in range(j, count)
        }
        root[j, j], pivots = inverse_root(column[j], halvings)
        excess.append(pivots)
        for i in range(j + 1, count):
            lower[i, j] = column[i] @ root[j, j]
        for i in range(j):
            root[i, j] = total(root[i, k] @ lower[j, k].T for k in range(i, j)) @ -root[j, j]
    return root, excess


def inverse(matrix: Float[Array, "N N"], halvings: int = 3) -> tuple[Float[Array, "N N"], Float[Array, ""]]:
    """The inverse and log determinant of a positive definite matrix, by Schur complements. NaN for any other."""
    if len(matrix) <= 3 * LEAF or halvings == 0:
        lower = jnp.linalg.cholesky(matrix, symmetrize_input=False)
        root = triangular_inverse(lower)
        return root.T @ root, 2 * jnp.log(lower.diagonal()).sum()
    half = _half(len(matrix))
    first, first_log_det = inverse(matrix[:half, :half], halvings - 1)
    regression = matrix[half:, :half] @ first
    second, second_log_det = inverse(matrix[half:, half:] - regression @ matrix[:half, half:], halvings - 1)
    cross = -second @ regression
    whole = jnp.block([[first - regression.T @ cross, cross.T], [cross, second]])
    return whole, first_log_det + second_log_det


@jax.custom_jvp
def wishart_deviance(cov: Float[Array, "N N"], moment: Float[Array, "N N"]) -> Float[Array, ""]:
    """log |Σ| + tr Σ⁻¹ M: minus twice the mean log density of vectors with the second moment M, less a constant."""
    precision, log_det = inverse(cov)
    return log_det + (precision * moment).sum()


@wishart_deviance.defjvp
@full_precision
def _wishart_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (cov, moment), (d_cov, d_moment) = primals, tangents
    precision, log_det = inverse(cov)
    slope = precision - precision @ moment @ precision
    return log_det + (precision * moment).sum(), (slope * d_cov + precision * d_moment).sum()


def _half(size: int) -> int:
    return (size + 8) // 16 * 8  # whole vector registers


@jax.vmap
def whiteners(covariance: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """The inverse Cholesky factor of each covariance."""
    scale = jax.lax.rsqrt(covariance.diagonal())
    excess = scale[:, None] * covariance * scale - jnp.eye(len(scale), dtype=scale.dtype)
    return inverse_root(excess, halvings=1).root.T * scale


def is_precise(entries: Float[Array, " N"], excess: Float[Array, " N"]) -> Bool[Array, ""]:
    """Whether every pivot is near enough to its diagonal entry of E for rounding not to swamp it.

    A pivot well under one shows that E is not positive semi-definite.
    """
    return ((1 + entries < loss_limit(entries.dtype) * (1 + excess)) & (excess > -0.01)).all()


def loss_limit(dtype: jnp.dtype) -> float:
    """The most that a solver may magnify rounding errors: to about 1e-10 in float64, and 1e-3 in float32."""
    return 1e6 if dtype == jnp.float64 else 1e4


def total(terms: Iterable[Array]) -> Array:
    return reduce(jnp.add, terms)


def grams(rows: Float[Array, "CD N"], features: int) -> Float[Array, "C D D"]:
    """The diagonal blocks of `rows` `rows`ᵀ."""
    blocks = rows.reshape(-1, features, rows.shape[-1])
    return blocks @ blocks.mT if features > 4 else (blocks[:, :, None] * blocks[:, None]).sum(-1)
