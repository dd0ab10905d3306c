"""The evidence: the log density of a speaker's class averages, N(A; μ0, S0 + S N⁻¹), over the heard classes.

In whitened coordinates, with a = N^½ (A − μ0) and M = I + N^½ S0 N^½, all that takes work is the deviance,

    aᵀ M⁻¹ a + log |M|
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jemap.core.linalg import inverse
from jemap.core.namespace import full_precision
from jemap.core.posterior import latent_posterior
from jemap.core.prior import Whitened
from jemap.core.stats import Stats, deviations, each_times


def log_evidence(form: Whitened, stats: Stats) -> Float[Array, ""]:
    roots = root_counts(stats.counts)[:, None]
    averages = deviations(form, stats) / roots
    if form.cov is None:
        gains, precision, latent = latent_posterior(form, stats)
        misfit = averages - roots * (form.loadings @ latent)
        log_det = jnp.linalg.slogdet(precision)[1] - jnp.linalg.slogdet(gains)[1].sum()
        deviance = (misfit * each_times(gains, misfit)).sum() + latent @ latent + log_det
    else:
        scale = jnp.broadcast_to(roots, averages.shape).ravel()
        deviance = gaussian_deviance(scale[:, None] * form.cov * scale, averages.ravel())
    return from_deviance(form, stats.counts, deviance)


def from_deviance(form: Whitened, counts: Float[Array, " C"], deviance: Float[Array, ""]) -> Float[Array, ""]:
    heard = counts > 0
    own = form.log_det + form.mean.shape[1] * jnp.log(2 * jnp.pi / jnp.where(heard, counts, 1))
    return -0.5 * (deviance + jnp.where(heard, own, 0).sum())


def root_counts(counts: Float[Array, " C"]) -> Float[Array, " C"]:
    """√n, floored far below rounding, so that an unheard class needs no case of its own."""
    return jnp.sqrt(jnp.maximum(counts, jnp.finfo(counts.dtype).eps ** 2))


@jax.custom_jvp
def gaussian_deviance(excess: Float[Array, "N N"], vector: Float[Array, " N"]) -> Float[Array, ""]:
    """aᵀ M⁻¹ a + log |M|, where M = I + `excess`."""
    return _inverted(excess, vector)[0]


@gaussian_deviance.defjvp
@full_precision
def _deviance_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """With α = M⁻¹ a, the gradient by M is M⁻¹ − α αᵀ, which is far cheaper than going back through a Cholesky."""
    (deviance, precision, alpha), (d_excess, d_vector) = _inverted(*primals), tangents
    return deviance, (precision * d_excess).sum() + (2 * d_vector - d_excess @ alpha) @ alpha


def _inverted(excess: Array, vector: Array) -> tuple[Array, Array, Array]:
    precision, log_det = inverse(excess + jnp.eye(len(vector), dtype=vector.dtype))
    alpha = precision @ vector
    # In this form an error in α changes the distance only by its square.
    return (2 * vector - alpha - excess @ alpha) @ alpha + log_det, precision, alpha
