"""Lasry & Stern's eq. 10 and 12, written plainly. These define the posterior and its derivatives.

The solvers reach the same values faster. In whitened coordinates, with b = N (A − μ0):

    K = (I + S0 N)⁻¹ S0,   whose diagonal blocks are R_k        μ̂ = μ0 + K b
"""

from typing import NamedTuple

from jaxtyping import Float

from jemap.core.namespace import Array, namespace
from jemap.core.prior import Whitened, diagonal_blocks
from jemap.core.stats import Stats, deviations, each_times


class Posterior(NamedTuple):
    """A speaker's class means μ̂_k, and their error covariances R_k (None unless asked for)."""

    means: Float[Array, "*P C D"]
    variances: Float[Array, "*P C D D"] | None


class Latent(NamedTuple):
    """With S0 = U Uᵀ + class blocks Ψ, a speaker's means are μ0 + U z + e. This is the posterior of z."""

    gains: Float[Array, "C D D"]  # G = (I + N Ψ)⁻¹
    precision: Float[Array, "R R"]  # I + Uᵀ N G U
    mean: Float[Array, " R"]


def posterior(form: Whitened, stats: Stats, variances: bool = True) -> Posterior:
    xp, pulled = namespace(*form, *stats), deviations(form, stats)
    if form.cov is None:
        gains, precision, latent = latent_posterior(form, stats)
        loadings, residual = gains @ form.loadings, gains @ form.residual
        offsets = loadings @ latent + each_times(residual, pulled)
        blocks = residual + loadings @ xp.linalg.inv(precision) @ loadings.mT if variances else None
    else:
        counts = xp.repeat(stats.counts, pulled.shape[1])
        system = xp.eye(len(counts), dtype=counts.dtype) + form.cov * counts
        if variances:
            cov = xp.linalg.solve(system, form.cov)
            offsets, blocks = cov @ pulled.ravel(), diagonal_blocks(cov, len(pulled))
        else:
            offsets = xp.linalg.solve(system, form.cov @ pulled.ravel())
    means = means_from(form, offsets.reshape(pulled.shape))
    return Posterior(means, form.colour @ blocks @ form.colour.mT if variances else None)


def latent_posterior(form: Whitened, stats: Stats) -> Latent:
    xp, (_, features, rank) = namespace(*form, *stats), form.loadings.shape
    counts = stats.counts[:, None, None]
    gains = xp.linalg.inv(xp.eye(features, dtype=counts.dtype) + counts * form.residual)
    loadings = (gains @ form.loadings).reshape(-1, rank)
    precision = xp.eye(rank, dtype=counts.dtype) + (counts * form.loadings).reshape(-1, rank).T @ loadings
    return Latent(gains, precision, xp.linalg.solve(precision, deviations(form, stats).ravel() @ loadings))


def means_from(form: Whitened, offsets: Float[Array, "C D"]) -> Float[Array, "C D"]:
    """μ̂, from μ̂ − μ0 in whitened coordinates."""
    return form.mean + each_times(form.colour, offsets)
