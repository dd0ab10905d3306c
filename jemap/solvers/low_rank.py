"""Low rank: with S0 = U Uᵀ + class blocks, a speaker is one R×R system.

In whitened coordinates, turned so that the blocks are a diagonal Ψ, with b = N (A − μ0) and G = (I + N Ψ)⁻¹:

    H = I + Uᵀ N G U,    z = H⁻¹ Uᵀ G b          (an i-vector, when Ψ = 0)
    eq. 10   μ̂ = μ0 + G (U z + Ψ b)
    eq. 12   K = G Ψ + G U H⁻¹ Uᵀ G
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jemap.core.evidence import from_deviance, root_counts
from jemap.core.linalg import grams, inverse_root, is_precise
from jemap.core.namespace import Array, namespace
from jemap.core.posterior import means_from
from jemap.core.prior import Prior, Whitened, whitened
from jemap.core.stats import Stats, deviations
from jemap.solvers.base import Solution, Solver, Work, rotated

LOOKUP_COUNTS = 32


class Terms(NamedTuple):
    """What each class gives to H and to R_k. It depends on that class's count alone."""

    core: Float[Array, "*N C R R"]  # Uᵀ N G U
    loadings: Float[Array, "*N C D R"]  # G U, in the user's coordinates
    residual: Float[Array, "*N C D D"]  # G Ψ, likewise


class Factors(NamedTuple):
    form: Whitened
    loadings: Float[Array, "CD R"]
    residual: Float[Array, "C D"]  # Ψ

    @classmethod
    def of(cls, prior: Prior) -> "Factors":
        """A dense prior is one of full rank, with no class blocks."""
        xp, form = namespace(*prior), whitened(prior)
        values, axes = xp.linalg.eigh(form.residual if form.cov is None else form.cov)
        # A huge count would take the rounding of a zero eigenvalue for variance.
        values = values * (values > abs(values[..., -1:]) * values.shape[-1] * np.finfo(values.dtype).eps)
        if form.cov is None:
            return cls(rotated(form, axes), (axes.mT @ form.loadings).reshape(values.size, -1), values)
        return cls(form._replace(cov=None), axes * xp.sqrt(values), xp.zeros_like(form.mean))

    def gains(self, counts: Float[Array, "*N C"]) -> Float[Array, "*N C D"]:
        """G."""
        return 1 / (1 + counts[..., None] * self.residual)

    def means(
        self, gains: Float[Array, "C D"], pulled: Float[Array, "C D"], latent: Float[Array, " R"]
    ) -> Float[Array, "C D"]:
        moved = (self.loadings @ latent).reshape(gains.shape)
        return means_from(self.form, gains * (moved + self.residual * pulled))

    def terms(self, counts: Float[Array, "*N C"]) -> Terms:
        gains, colour = self.gains(counts), self.form.colour
        loadings, scaled = self.loadings.reshape(*self.residual.shape, -1), colour * gains[..., None, :]
        core = loadings.mT @ ((counts[..., None] * gains)[..., None] * loadings)
        return Terms(core, scaled @ loadings, scaled @ (self.residual[..., None] * colour.mT))


class Latent(NamedTuple):
    ok: Bool[Array, ""]
    mean: Float[Array, " R"]  # z
    root: Float[Array, "R R"]  # of H⁻¹
    log_det: Float[Array, ""]  # of H


@dataclass(frozen=True)
class LowRank(Solver):
    lookup: bool = False  # take only whole counts below `LOOKUP_COUNTS`, and work out their terms once

    def init(self, prior: Prior, reference: Array) -> tuple[Factors, Terms | None]:
        factors = Factors.of(prior)
        if not self.lookup:
            return factors, None
        every = np.arange(LOOKUP_COUNTS, dtype=factors.residual.dtype)[:, None].repeat(len(prior.mean), 1)
        return factors, factors.terms(every)

    def takes(self, counts: Float[Array, "*P C"], reference: Array) -> Bool[Array, "*P"] | bool:
        return not self.lookup or ((counts < LOOKUP_COUNTS) & (counts == counts.round())).all(-1)

    def work(self, prior: Prior, variances: bool) -> Work:
        rank = prior.mean.size if prior.loadings is None else prior.loadings.shape[-1]
        widest = max(prior.mean.size * max(rank, variances * prior.mean.shape[1]) // 2, rank**2)
        return Work(max(widest, len(prior.mean) * rank**2 // 2) if self.lookup else widest)

    def solve(self, state: tuple[Factors, Terms | None], stats: Stats) -> Solution:
        (factors, table), counts = state, stats.counts
        form, loadings, _ = factors
        gains, pulled = factors.gains(counts), deviations(form, stats)
        weights = (counts[:, None] * gains).ravel()
        if table is None:
            terms, core = factors.terms(counts), loadings.T @ (weights[:, None] * loadings)
        else:
            cells = counts.astype(jnp.int32), np.arange(len(counts), dtype=np.int32)
            terms = Terms(*(term.at[cells].get(mode="clip") for term in table))
            core = terms.core.sum(0)
        ok, latent, root, log_det = self.latent(core, loadings, weights, (gains * pulled).ravel())

        # The distance as a sum of squares, which loses no digits to large counts.
        roots = root_counts(counts)[:, None]
        misfit = pulled / roots - roots * (loadings @ latent).reshape(gains.shape)
        deviance = (gains * misfit**2 - jnp.log(gains)).sum() + latent @ latent + log_det
        return Solution(
            ok & self.takes(counts, None),
            factors.means(gains, pulled, latent),
            grams(terms.loadings.reshape(loadings.shape) @ root, gains.shape[1]) + terms.residual,
            from_deviance(form, counts, deviance),
        )

    def latent(
        self,
        core: Float[Array, "R R"],
        loadings: Float[Array, "CD R"],
        weights: Float[Array, " CD"],
        right: Float[Array, " CD"],
    ) -> Latent:
        """From H − I, U, N G and G b."""
        root, excess = inverse_root(core)
        mean = root @ (right @ loadings @ root)
        return Latent(is_precise(core.diagonal(), excess), mean, root, jnp.log1p(excess).sum())
