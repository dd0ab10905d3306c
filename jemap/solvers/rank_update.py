"""Rank update: one pattern of counts is factorised, and shared by all the speakers who are near it.

In whitened coordinates, with M = I + N^½ S0 N^½ at the pattern, its posterior covariance is K0 = N^-½ (I − M⁻¹) N^-½.
For a speaker whose counts differ from it by Δ, of either sign, in the classes m, Woodbury's identity gives

    eq. 12   K = K0 − K0[:, m] (I + Δ K0[m, m])⁻¹ Δ K0[m, :]
    eq. 10   μ̂ = μ0 + K N (A − μ0)
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Bool, Float

from jemap.core.evidence import from_deviance
from jemap.core.linalg import loss_limit
from jemap.core.namespace import Array, namespace
from jemap.core.posterior import means_from
from jemap.core.prior import Prior, Whitened, diagonal_blocks, transform_blocks
from jemap.core.stats import Stats, centred, deviations, each_times
from jemap.solvers.base import Solution, Solver, Work, dense_form, inverse, marked_first, sample, submatrix


class Pattern(NamedTuple):
    form: Whitened
    counts: Float[Array, " C"]
    matrix: Float[Array, "CD CD"]  # K0; or, if no class may change, S⁻¹ K0 in the user's coordinates
    variances: Float[Array, "C D D"]
    log_det: Float[Array, ""]  # of M
    widest: Float[Array, ""]  # the largest variance in S0, whitened


@dataclass(frozen=True)
class RankUpdate(Solver):
    changed: int = 0  # the most classes in which a speaker may differ from the pattern

    def reference(self, counts: Float[Array, "P C"]) -> Float[Array, " C"]:
        """The pattern is each class's median count."""
        ordered = namespace(counts).sort(sample(counts), axis=0)
        return ordered[len(ordered) // 2]

    def init(self, prior: Prior, reference: Float[Array, " C"]) -> Pattern:
        xp, form = namespace(*prior, reference), dense_form(prior)
        roots = xp.repeat(xp.sqrt(reference + xp.finfo(reference.dtype).eps ** 2), form.mean.shape[1])
        excess, diagonal = roots[:, None] * form.cov * roots, xp.eye(len(roots), dtype=bool)
        inverted, log_det = inverse(excess + diagonal)
        # I − M⁻¹ = M⁻¹ (M − I) gives the diagonal without cancellation, even for an unheard class.
        cov = xp.where(diagonal, (inverted * excess).sum(1), -inverted) / roots[:, None] / roots
        matrix = cov if self.changed else transform_blocks(form.whiten.mT, cov, form.colour)
        variances = form.colour @ diagonal_blocks(cov, len(reference)) @ form.colour.mT
        return Pattern(
            form._replace(cov=None), reference, matrix, variances, log_det, form.cov.diagonal().max()
        )

    def takes(self, counts: Float[Array, "*P C"], reference: Float[Array, " C"]) -> Bool[Array, "*P"]:
        return (counts != reference).sum(-1) <= self.changed

    def work(self, prior: Prior, variances: bool) -> Work:
        size, rank = prior.mean.size, self.changed * prior.mean.shape[1]
        if self.changed:
            return Work(max(2 * size, rank**2, variances * size * rank), 8, pieces=2)
        return Work(prior.noise.size // 2, 16, pieces=1) if variances else Work(size // 2, 256, pieces=1)

    def solve(self, pattern: Pattern, stats: Stats) -> Solution:
        form, pulled = pattern.form, deviations(pattern.form, stats)
        if self.changed:
            offsets, variances, log_det = self._update(pattern, stats.counts, pulled)
            means = means_from(form, offsets)
            most = 300 * jnp.maximum(stats.counts, pattern.counts).max()  # an update loses digits twice
        else:
            moved = (centred(form.mean, stats).ravel() @ pattern.matrix).reshape(pulled.shape)
            means, offsets, most = form.mean + moved, each_times(form.whiten, moved), pattern.counts.max()
            variances, log_det = pattern.variances, pattern.log_det
        distance = (pulled * (pulled / jnp.where(stats.counts > 0, stats.counts, 1)[:, None] - offsets)).sum()
        ok = self.takes(stats.counts, pattern.counts) & (most * pattern.widest < loss_limit(means.dtype))
        return Solution(ok, means, variances, from_deviance(form, stats.counts, distance + log_det))

    def _update(
        self, pattern: Pattern, counts: Float[Array, " C"], pulled: Float[Array, "C D"]
    ) -> tuple[Float[Array, "C D"], Float[Array, "C D D"], Float[Array, ""]]:
        """μ̂ − μ0 whitened, R_k, and log |M|."""
        classes, features = pulled.shape
        which = marked_first(counts != pattern.counts)[0][: self.changed]
        change = jnp.repeat((counts - pattern.counts)[which], features)[:, None]
        identity = jnp.eye(len(change), dtype=change.dtype)
        factors = lu_factor(identity + change * submatrix(pattern.matrix, which, which, classes))
        middle = lu_solve(factors, identity * change)

        first = (pulled.ravel() @ pattern.matrix).reshape(pulled.shape)
        correction = (
            jnp.zeros_like(pulled).at[which].set((middle @ first[which].ravel()).reshape(-1, features))
        )
        offsets = first - (correction.ravel() @ pattern.matrix).reshape(pulled.shape)

        columns = pattern.matrix.reshape(classes, features, classes, features)[:, :, which]
        columns = pattern.form.colour @ columns.reshape(classes, features, -1)
        variances = pattern.variances - columns @ middle @ columns.mT
        return offsets, variances, pattern.log_det + jnp.log(jnp.abs(factors[0].diagonal())).sum()
