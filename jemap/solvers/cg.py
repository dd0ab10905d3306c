"""Conjugate gradients: the means alone, with no factorisation. Under `vmap` each step is one large product.

A factor prior gives the R×R system H z = Uᵀ G b of `low_rank`, and H is never formed.

A dense prior gives (S0⁻¹ + N) δ = b, whitened, with the counts on the diagonal, where a diagonal preconditioner takes
them exactly. S0⁻¹ may not exist, so a variance c is moved from the noise of the averages to the prior. That leaves
S0 + N⁻¹ as it was, and with g = 1 / (1 − c n):

    ((S0 + c I)⁻¹ + g N) δ' = g b,      δ = g (δ' − c b)
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jemap.core.linalg import loss_limit
from jemap.core.namespace import Array, namespace
from jemap.core.posterior import means_from
from jemap.core.prior import Prior, Whitened, diagonal_blocks, transform_blocks, whitened
from jemap.core.stats import Stats, deviations
from jemap.solvers.base import Solution, Solver, Work, inverse, rotated, sample
from jemap.solvers.iteration import iterate
from jemap.solvers.low_rank import Factors

COARSE_RANK = 32


class Precision(NamedTuple):
    """(S0 + c I)⁻¹, in coordinates that make its class blocks diagonal."""

    form: Whitened
    shift: Float[Array, ""]  # c
    usual: Float[Array, ""]  # the count at which `coarse` is exact
    matrix: Float[Array, "CD CD"]
    single: Float[Array, "CD CD"]  # the same in float32
    coarse: Float[Array, "R CD"]  # the few directions in which the diagonal is far too stiff
    widest: Float[Array, ""]  # the largest eigenvalue of S0 + c I
    tightness: Float[Array, ""]  # how much finer the tolerance must be, when c dwarfs a prior variance
    precise: Bool[Array, ""]


class DenseSystem(NamedTuple):
    matrix: Float[Array, "CD CD"]
    weights: Float[Array, " CD"]
    scale: Float[Array, " CD"]  # the inverse of the diagonal
    coarse: Float[Array, "R CD"]
    damping: Float[Array, " CD"] | None

    def times(self, vector: Float[Array, " CD"]) -> Float[Array, " CD"]:
        return self.matrix @ vector + self.weights * vector

    def precondition(self, residual: Float[Array, " CD"]) -> Float[Array, " CD"]:
        damping = 1 if self.damping is None else self.damping
        return self.scale * residual + damping * (self.coarse.T @ (self.coarse @ (damping * residual)))


class FactorSystem(NamedTuple):
    loadings: Float[Array, "CD R"]
    transposed: Float[Array, "R CD"]  # XLA would transpose at every step
    weights: Float[Array, " CD"]
    scale: Float[Array, " R"]

    def times(self, vector: Float[Array, " R"]) -> Float[Array, " R"]:
        return vector + self.transposed @ (self.weights * (self.loadings @ vector))

    def precondition(self, residual: Float[Array, " R"]) -> Float[Array, " R"]:
        return self.scale * residual


@dataclass(frozen=True)
class CG(Solver):
    sparse: bool = False  # follow each speaker's counts in the coarse step: worth it if few classes are heard
    means_only: ClassVar = True

    def reference(self, counts: Float[Array, "P C"]) -> Float[Array, " C+1"]:
        """Each class's mean count, and a bound on all counts. No step in the rounding is at a round number."""
        xp = namespace(counts)
        usual = 1.5 * 2 ** xp.floor(xp.log2(sample(counts).mean(0) + 2.0**-10) + 0.25)
        return xp.append(usual, 4 ** xp.ceil(xp.log2(counts.max() + 2.0**-10) / 2))

    def init(self, prior: Prior, reference: Float[Array, " C+1"]) -> Precision | Factors:
        usual, most = reference[:-1], reference[-1]
        if prior.cov is None:
            return _aligned(Factors.of(prior), usual)
        # Where most classes are unheard, the hardest speakers have fewer than the usual count.
        count = usual.mean() * (1 - 0.6 * (usual.mean() < 1))
        return _precision(whitened(prior), 0.5 / most, count)

    def work(self, prior: Prior, variances: bool) -> Work:
        return Work(4 * prior.mean.size, 64 if prior.cov is None else 128, pieces=2)

    def solve(self, state: Precision | Factors, stats: Stats) -> Solution:
        if isinstance(state, Factors):
            return _solve_factors(state, stats)
        return _solve_dense(state, stats, self.sparse)


def _aligned(factors: Factors, counts: Float[Array, " C"]) -> Factors:
    """The same prior, with U turned so that H is diagonal at these counts, and nearly so at like ones."""
    weights = (counts[:, None] * factors.gains(counts)).reshape(-1, 1)
    axes = namespace(weights).linalg.eigh(factors.loadings.T @ (weights * factors.loadings))[1]
    return factors._replace(loadings=factors.loadings @ axes)


def _solve_factors(factors: Factors, stats: Stats) -> Solution:
    gains, pulled = factors.gains(stats.counts), deviations(factors.form, stats)
    weights = (stats.counts[:, None] * gains).ravel()
    transposed = factors.loadings.T
    diagonal, right = 1 + transposed**2 @ weights, transposed @ (gains * pulled).ravel()
    system = FactorSystem(factors.loadings, transposed, weights, 1 / diagonal)
    latent, ok = iterate(system, jax.tree.map(jnp.float32, system), right, _tightness(diagonal.max()))
    return Solution(ok, factors.means(gains, pulled, latent))


def _precision(form: Whitened, shift: Float[Array, ""], count: Float[Array, ""]) -> Precision:
    xp, classes, size, dtype = namespace(*form, shift), len(form.mean), len(form.cov), form.cov.dtype
    shift = xp.maximum(shift, form.cov.diagonal().max() * np.finfo(dtype).eps ** 0.5)
    cov = form.cov + shift * xp.eye(size, dtype=dtype)
    matrix = inverse(cov)[0]
    axes = xp.linalg.eigh(diagonal_blocks(matrix, classes))[1]
    matrix, cov = transform_blocks(axes.mT, matrix, axes.mT), transform_blocks(axes.mT, cov, axes.mT)
    coarse, widest = _coarse_space(matrix, cov, count)
    variances = xp.linalg.diagonal(form.colour @ diagonal_blocks(form.cov, classes) @ form.colour.mT)
    tightness = (variances / (variances + shift * (form.colour**2).sum(-1))).clip(min=1e-6).min() ** 0.5
    precise = widest * matrix.diagonal().max() < loss_limit(dtype)
    single = matrix.astype(np.float32)
    return Precision(rotated(form, axes), shift, count, matrix, single, coarse, widest, tightness, precise)


def _coarse_space(
    matrix: Float[Array, "CD CD"], cov: Float[Array, "CD CD"], count: Float[Array, ""]
) -> tuple[Float[Array, "R CD"], Float[Array, ""]]:
    """Subspace iteration finds the directions that whole speakers move in, and Rayleigh-Ritz weighs them."""
    xp, diagonal = namespace(matrix), matrix.diagonal()[:, None]
    shape = len(cov), min(COARSE_RANK, -(-len(cov) // 4))
    basis = np.random.default_rng(0).normal(size=shape).astype(cov.dtype)
    for scale in diagonal**0.5, diagonal**0.5, (diagonal + count) ** 0.5:
        basis = xp.linalg.qr(scale * (cov @ (diagonal * basis)))[0] / scale
    widest = ((basis * (cov @ basis)).sum(0) / (basis**2).sum(0)).max()
    ratios, turn = xp.linalg.eigh(basis.T @ (matrix @ basis + count * basis))
    return (basis @ turn * xp.sqrt(xp.maximum(1 / ratios - 1, 0))).T, widest


def _solve_dense(precision: Precision, stats: Stats, sparse: bool) -> Solution:
    counts = jnp.repeat(stats.counts, stats.sums.shape[1])
    gain = 1 / (1 - precision.shift * counts)
    weights, right = gain * counts, gain * deviations(precision.form, stats).ravel()
    diagonal = precision.matrix.diagonal() + weights
    damping = (precision.matrix.diagonal() + precision.usual) / diagonal if sparse else None
    system = DenseSystem(precision.matrix, weights, 1 / diagonal, precision.coarse, damping)
    single = jax.tree.map(jnp.float32, system._replace(matrix=precision.single))

    usable = precision.precise & (precision.shift * stats.counts.max() < 0.51)
    stiffness = diagonal.max() * jnp.minimum(precision.widest, 1 / weights.min())
    shifted, ok = iterate(system, single, usable * right, precision.tightness * _tightness(stiffness))
    offsets = gain * shifted - precision.shift * right
    return Solution(usable & ok, means_from(precision.form, offsets.reshape(stats.sums.shape)))


def _tightness(stiffness: Float[Array, ""]) -> Float[Array, ""]:
    """The preconditioned residual may understate the error by up to √`stiffness`."""
    return jnp.minimum(1, 30 * jax.lax.rsqrt(stiffness))
