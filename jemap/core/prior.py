"""The population prior: how a speaker's class means, and their tokens, are distributed."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jemap.core.checks import as_real, require_covariance, require_finite, require_shape
from jemap.core.namespace import Array, full_precision, is_traced, namespace
from jemap.errors import JemapError


class Prior(NamedTuple):
    """A speaker's stacked class means are N(μ0, S0), and their tokens of class k are N(μ_k, S_k).

    `mean` is μ0 and `noise` is S_k; S0 is `cov`, or else `loadings` and `residual`. Build one with
    `Prior.dense` or `Prior.factor`, which check their arguments. As a named tuple, it is a JAX pytree.
    """

    mean: Float[Array, "C D"]
    noise: Float[Array, "C D D"]
    cov: Float[Array, "CD CD"] = None  # either this, or the next two
    loadings: Float[Array, "C D R"] = None
    residual: Float[Array, "C D D"] = None

    @classmethod
    def dense(cls, mean: ArrayLike, cov: ArrayLike, noise: ArrayLike) -> "Prior":
        """A prior with any positive semi-definite S0 = `cov`. Shapes: (C, D), (CD, CD), (C, D, D)."""
        return _checked(mean=mean, noise=noise, cov=cov)

    @classmethod
    def factor(cls, mean: ArrayLike, loadings: ArrayLike, residual: ArrayLike, noise: ArrayLike) -> "Prior":
        """A prior with S0 = U Uᵀ + blockdiag(`residual`), where U is `loadings`.

        Shapes: (C, D), (C, D, R), (C, D, D), (C, D, D). Rank zero is classical MAP, and a zero
        residual is eigenvoices.
        """
        return _checked(mean=mean, noise=noise, loadings=loadings, residual=residual)

    @property
    @full_precision
    def blocks(self) -> Float[Array, "C D D"]:
        """The diagonal blocks of S0, which are R_k for a speaker who has said nothing."""
        if self.cov is None:
            return self.loadings @ self.loadings.mT + self.residual
        return diagonal_blocks(self.cov, len(self.mean))

    def __repr__(self) -> str:
        classes, features = np.shape(self.mean)
        form = "dense" if self.loadings is None else f"rank {self.loadings.shape[-1]}"
        return f"Prior({classes} classes, {features} features, {form})"


class Whitened(NamedTuple):
    """A prior in the coordinates W_k (x − μ0_k), in which every S_k is the identity."""

    mean: Float[Array, "C D"]
    whiten: Float[Array, "C D D"]  # W_k
    colour: Float[Array, "C D D"]  # its inverse
    log_det: Float[Array, " C"]  # of S_k
    cov: Float[Array, "CD CD"] = None  # either this, or the next two
    loadings: Float[Array, "C D R"] = None
    residual: Float[Array, "C D D"] = None


def whitened(prior: Prior) -> Whitened:
    xp = namespace(*prior)
    colour = xp.linalg.cholesky(prior.noise)
    whiten = triangular_inverse(colour)
    form = Whitened(prior.mean, whiten, colour, 2 * xp.log(xp.linalg.diagonal(colour)).sum(-1))
    if prior.cov is not None:
        return form._replace(cov=transform_blocks(whiten, symmetric(prior.cov), whiten))
    # Classical MAP has no loadings; one of zeros saves every solver a case.
    loadings = whiten @ prior.loadings if prior.loadings.size else xp.zeros_like(whiten[..., :1])
    return form._replace(loadings=loadings, residual=whiten @ symmetric(prior.residual) @ whiten.mT)


def triangular_inverse(lower: Float[Array, "*B N N"]) -> Float[Array, "*B N N"]:
    xp, size = namespace(lower), lower.shape[-1]
    if xp is np:
        from scipy.linalg.lapack import dtrtri  # four times as fast as NumPy's general inverse

        inverse = np.array(lower, np.float64, order="C")
        for matrix in inverse.reshape(-1, size, size):
            dtrtri(matrix.T, overwrite_c=True)
        return inverse
    if size < 32:
        from jax.scipy.linalg import solve_triangular

        return solve_triangular(
            lower, xp.broadcast_to(xp.eye(size, dtype=lower.dtype), lower.shape), lower=True
        )
    # OpenBLAS gives a larger solve to threads that then spin on XLA's cores. The halves overlap if the size is odd.
    half, rest = (size + 1) // 2, size // 2
    first, second = triangular_inverse(xp.stack([lower[..., :half, :half], lower[..., rest:, rest:]]))
    second = second[..., -rest:, -rest:]
    cross = -second @ lower[..., half:, :half] @ first
    return xp.block([[first, xp.zeros_like(cross.mT)], [cross, second]])


def symmetric(matrix: Float[Array, "*B N N"]) -> Float[Array, "*B N N"]:
    return (matrix + matrix.mT) / 2


def block_diagonal(blocks: Float[Array, "C D D"]) -> Float[Array, "CD CD"]:
    classes, features, _ = blocks.shape
    identity = namespace(blocks).eye(classes, dtype=blocks.dtype)
    return (identity[:, None, :, None] * blocks[:, :, None]).reshape(classes * features, -1)


def diagonal_blocks(matrix: Float[Array, "CD CD"], classes: int) -> Float[Array, "C D D"]:
    index, features = np.arange(classes), len(matrix) // classes
    return matrix.reshape(classes, features, classes, features)[index, :, index, :]


def transform_blocks(
    left: Float[Array, "C D D"], matrix: Float[Array, "CD CD"], right: Float[Array, "C D D"]
) -> Float[Array, "CD CD"]:
    """blockdiag(`left`) M blockdiag(`right`)ᵀ, for a symmetric M."""
    by_class = (*left.shape[:2], -1)
    half = (right @ matrix.reshape(by_class)).reshape(matrix.shape).T
    return (left @ half.reshape(by_class)).reshape(matrix.shape)


def frozen(array: Array) -> Array:
    """A NumPy array as a copy that nobody can change, so that what is worked out from it cannot go stale."""
    if isinstance(array, np.ndarray) and (array.flags.writeable or array.base is not None):
        array = array.copy(order="C")
        array.flags.writeable = False
    return array


def _checked(**given: Any) -> Prior:
    parts = {name: frozen(as_real(name, value)) for name, value in given.items()}
    require_shape("mean", parts["mean"], "C D", {})
    classes, features = parts["mean"].shape
    if classes == 0 or features == 0:
        raise JemapError(f"a prior needs a class and a feature, but mean has shape {(classes, features)}")
    sizes = {"C": classes, "D": features, "CD": classes * features}
    axes = {"mean": "C D", "noise": "C D D", "cov": "CD CD", "loadings": "C D R", "residual": "C D D"}
    covariances = {"noise": "noise (S_k)", "cov": "cov (S0)", "residual": "residual"}
    for name, array in parts.items():
        require_shape(name, array, axes[name], sizes)
        if not is_traced(array):
            require_finite(name, array)
            if name in covariances:
                require_covariance(covariances[name], np.asarray(array), definite=name == "noise")
    return Prior(**parts)
