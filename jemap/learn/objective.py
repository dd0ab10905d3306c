"""What the dense fit maximises, over μ0, S0 and S_k together:

    Σ_s log evidence + the likelihood of the within-cell scatter − (ν/2)(log |S0| + tr S0⁻¹ T)

The parameters are steps from a starting prior, each scaled by its Fisher information, so that a few passes suffice.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from jemap.core.linalg import wishart_deviance
from jemap.core.namespace import Array
from jemap.core.prior import Prior, block_diagonal
from jemap.learn.noise import Noise
from jemap.learn.speakers import Speakers
from jemap.learn.strength import Frame


class Hyperprior(NamedTuple):
    centre: Float[np.ndarray, "CD CD"]  # T
    strength: float  # ν


class Step(NamedTuple):
    mean: Float[Array, " CD"]
    cov: Float[Array, " CD*(CD+1)/2"]  # in the lower triangle of a root of S0, row by row
    noise: Float[Array, "K D D"]  # K is 1 if the noise is tied, and otherwise C


class Objective(NamedTuple):
    """Minus the log posterior of a corpus of `speakers`."""

    mean: Float[Array, "C D"]
    frame: Frame  # in which the starting S0 is diagonal
    noise_roots: Float[Array, "K D D"]
    scales: Step
    scatter: Float[Array, "K D D"]
    repeats: Float[Array, " K"]
    centre_root: Float[Array, "CD CD"] | None  # of T, in the frame
    strength: float
    speakers: float

    @classmethod
    def near(
        cls,
        start: Prior,
        noise: Noise,
        hyperprior: Hyperprior | None,
        counts: Float[np.ndarray, " C"],
        speakers: int,
    ) -> "Objective":
        """`counts` are the corpus's typical ones."""
        frame = Frame.of(start.cov, block_diagonal(start.noise / counts[:, None, None]))
        strength = hyperprior.strength if hyperprior else 0.0
        centre_root = frame.into @ np.linalg.cholesky(hyperprior.centre) if hyperprior else None
        scatter, repeats = (
            noise.scatter + np.multiply.outer(noise.pull, noise.pooled),
            noise.repeats + noise.pull,
        )
        if noise.tied:
            scatter, repeats = scatter.sum(0, keepdims=True), repeats.sum(keepdims=True)
        kept, features = slice(len(scatter)), len(noise.pooled)

        total = 1 + frame.variances
        signal = np.maximum(frame.variances / total, 0.5 / np.sqrt(speakers))
        information = np.outer(speakers / total, signal) + (strength / frame.variances)[:, None]
        information[np.diag_indices(len(total))] *= 2
        cells = speakers * np.minimum(counts, 1)[kept] * (1 - signal.mean()) ** 2
        noise_information = (repeats + cells)[:, None, None] * (1 + np.eye(features))
        scales = Step(
            np.sqrt(total / speakers),
            information[np.tri(len(total), dtype=bool)] ** -0.5,
            np.tri(features) * (not noise.assumed) / np.sqrt(noise_information),
        )
        roots = np.linalg.cholesky(start.noise[kept])
        return cls(
            start.mean, frame, roots, scales, scatter, repeats, centre_root, float(strength), float(speakers)
        )

    def prior(self, step: Step) -> Prior:
        return self._unfold(step)[0]

    def loss(self, step: Step, some: Speakers) -> Float[Array, ""]:
        """With `some` standing for all the speakers."""
        prior, triangle = self._unfold(step)
        noise = prior.noise[: len(self.scatter)]
        deviance = self.repeats @ jax.vmap(wishart_deviance)(
            noise, self.scatter / self.repeats[:, None, None].clip(min=1e-300)
        )
        if self.centre_root is not None:
            ratio = solve_triangular(triangle, self.centre_root, lower=True)
            deviance += self.strength * (jnp.log(triangle.diagonal() ** 2).sum() + (ratio**2).sum())
        return deviance / 2 - self.speakers / some.size * some.evidence(prior)

    def _unfold(self, step: Step) -> tuple[Prior, Float[Array, "CD CD"]]:
        move, bend, turn = jax.tree.map(jnp.multiply, step, self.scales)
        row, column = jnp.indices((len(move), len(move)))
        below = jnp.where(column <= row, bend[row * (row + 1) // 2 + jnp.minimum(column, row)], 0)
        triangle = jnp.diag(jnp.sqrt(self.frame.variances)) + below
        root, noise_roots = self.frame.back @ triangle, self.noise_roots + self.noise_roots @ turn
        mean = self.mean + (self.frame.back @ move).reshape(self.mean.shape)
        noise = jnp.broadcast_to(noise_roots @ noise_roots.mT, (*mean.shape, mean.shape[1]))
        return Prior(mean, noise, root @ root.T), triangle
