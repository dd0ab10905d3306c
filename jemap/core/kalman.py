"""One speaker's whole posterior, updated by Kalman steps of rank D.

Hearing n tokens of class k with average a is one measurement a = μ_k + e, with e ~ N(0, S_k / n). A step uses up
the belief that it is given: on NumPy the new one takes over its arrays, as donated ones are under `jit`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.core.namespace import Array, namespace
from jemap.core.prior import Prior, triangular_inverse
from jemap.errors import JemapError

Blocks = Float[Array, "C D D"]


class DenseBelief(NamedTuple):
    """The mean and the covariance K of all the stacked class means."""

    means: Float[Array, "C D"]
    cov: Float[Array, "CD CD"]

    @property
    def variances(self) -> Blocks:
        return namespace(*self).einsum("kdke->kde", self.cov.reshape(2 * self.means.shape))

    def hear(self, noise: Blocks, label: int, count: float, total: Float[Array, " D"]) -> "DenseBelief":
        rows = self.cov.reshape(*self.means.shape, -1)[label]
        whiten = _whitener(count * rows.reshape(len(rows), *self.means.shape)[:, label] + noise[label])
        step, cov = _conditioned(self.cov, rows, whiten, count, total - count * self.means[label])
        return DenseBelief(self.means + step.reshape(self.means.shape), cov)

    def couplings(self, noise: Blocks) -> Blocks:
        """Σ_j K_kj S_j⁻¹ K_jk for each class k."""
        rows = self.cov.reshape(*self.means.shape, -1)
        weighted = (namespace(*self).linalg.inv(noise) @ rows).reshape(-1, *self.means.shape)
        return rows @ weighted.transpose(1, 0, 2)


class FactorBelief(NamedTuple):
    """μ_k = offset_k + V_k z + e_k, with z ~ N(centre, P) and independent e_k ~ N(0, E_k).

    Hearing a class keeps that form, so nothing of size CD×CD is needed.
    """

    offsets: Float[Array, "C D"]
    loadings: Float[Array, "C D R"]  # V
    residual: Blocks  # E
    centre: Float[Array, " R"]
    cov: Float[Array, "R R"]  # P

    @property
    def means(self) -> Float[Array, "C D"]:
        return self.offsets + self.loadings @ self.centre

    @property
    def variances(self) -> Blocks:
        return self.residual + self._through(self.cov)

    def hear(self, noise: Blocks, label: int, count: float, total: Float[Array, " D"]) -> "FactorBelief":
        loadings, residual = self.loadings[label], self.residual[label]
        scatter, innovation = count * residual + noise[label], total - count * self.offsets[label]
        cross = loadings @ self.cov
        whiten = _whitener(count * cross @ loadings.T + scatter)
        step, cov = _conditioned(self.cov, cross, whiten, count, innovation - count * loadings @ self.centre)
        # Given z, the tokens also measure e_k.
        own_whiten = _whitener(scatter)
        own_gain = residual @ own_whiten.T @ own_whiten
        return FactorBelief(
            _added(self.offsets, label, own_gain @ innovation),
            _added(self.loadings, label, -count * own_gain @ loadings),
            _added(self.residual, label, -count * own_gain @ residual),
            self.centre + step,
            cov,
        )

    def couplings(self, noise: Blocks) -> Blocks:
        """Σ_j K_kj S_j⁻¹ K_jk for each class k, where K_jk = V_j P V_kᵀ, plus E_k if j = k."""
        xp, shared = namespace(*self), self._through(self.cov)
        precision, own = xp.linalg.inv(noise), shared + self.residual
        information = xp.tensordot(self.loadings, precision @ self.loadings, ([0, 1], [0, 1]))
        return (
            self._through(self.cov @ information @ self.cov)
            + own @ precision @ own
            - shared @ precision @ shared
        )

    def _through(self, matrix: Float[Array, "R R"]) -> Blocks:
        return namespace(*self).tensordot(self.loadings, matrix, 1) @ self.loadings.mT


Belief = DenseBelief | FactorBelief


def initial_belief(prior: Prior) -> Belief:
    if prior.cov is not None:
        return DenseBelief(prior.mean, prior.cov.copy())
    identity = namespace(*prior).eye(prior.loadings.shape[2], dtype=prior.mean.dtype)
    return FactorBelief(
        prior.mean.copy(), prior.loadings.copy(), prior.residual.copy(), 0 * identity.sum(0), identity
    )


def gains(belief: Belief, noise: Blocks) -> Float[Array, " C"]:
    """How far one more token of each class would lower Σ_j tr(S_j⁻¹ R_j)."""
    linalg = namespace(*belief).linalg
    return linalg.trace(linalg.solve(belief.variances + noise, belief.couplings(noise)))


def _whitener(cov: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """The inverse of the Cholesky factor. NumPy's wrappers of LAPACK would take longer than the work."""
    if (xp := namespace(cov)) is not np:
        return triangular_inverse(xp.linalg.cholesky(cov))
    from scipy.linalg import lapack

    factor, failed = lapack.dpotrf(cov, lower=True, clean=True)
    if failed:
        raise JemapError("this speaker's counts are too large for the live loop's precision: decay them")
    return lapack.dtrtri(factor, lower=True)[0]


def _conditioned(
    cov: Float[Array, "N N"],
    cross: Float[Array, "D N"],
    whiten: Float[Array, "D D"],
    count: float,
    innovation: Float[Array, " D"],
) -> tuple[Float[Array, " N"], Float[Array, "N N"]]:
    """The change in the mean, and the new covariance."""
    if namespace(cov, cross) is not np or not cov.size:
        gain = whiten @ cross
        return whiten @ innovation @ gain, cov - count * (gain.T @ gain)
    from scipy.linalg import blas  # which can update in place, and whose threads would fight with NumPy's

    gain = blas.dgemm(1.0, cross.T, whiten, trans_b=True)
    cov = blas.dgemm(-count, gain, gain, 1.0, cov.T, trans_b=True, overwrite_c=True).T
    return blas.dgemv(1.0, gain, whiten @ innovation), cov


def _added(array: Array, label: int, change: Array) -> Array:
    if namespace(array, change) is not np:
        return array.at[label].add(change)
    array[label] += change
    return array
