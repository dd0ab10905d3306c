"""QR: the low-rank equations as least squares, whose condition is the square root of H's. Slow, and precise."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jemap.core.evidence import root_counts
from jemap.core.linalg import loss_limit
from jemap.core.prior import Prior
from jemap.solvers.base import Work
from jemap.solvers.low_rank import Latent, LowRank


@dataclass(frozen=True)
class QR(LowRank):
    def work(self, prior: Prior, variances: bool) -> Work:
        return Work(4 * super().work(prior, variances).numbers)

    def latent(
        self,
        core: Float[Array, "R R"],
        loadings: Float[Array, "CD R"],
        weights: Float[Array, " CD"],
        right: Float[Array, " CD"],
    ) -> Latent:
        rank, scale = loadings.shape[1], root_counts(weights)
        unit = jnp.eye(rank, rank + 1, dtype=right.dtype)
        rows = jnp.vstack([jnp.column_stack([scale[:, None] * loadings, right / scale]), unit])
        upper = jnp.linalg.qr(rows, mode="r")[:rank]
        root = jax.lax.linalg.triangular_solve(upper[:, :rank], unit[:, :rank], left_side=True)
        pivots = upper.diagonal() ** 2
        ok = (weights @ loadings**2 < 100 * loss_limit(right.dtype) ** 2 * pivots).all()
        return Latent(ok, root @ upper[:, rank], root, jnp.log(pivots).sum())
