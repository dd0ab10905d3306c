"""A stand-in corpus in which all speakers have the same counts, so that its likelihood takes one Cholesky.

Its second moment is chosen so that, at the current prior, it has the real corpus's gradient. It is exact when
the real counts are equal. Otherwise, maximising it and passing over the speakers again is a step of Fisher scoring.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.core.prior import Prior, block_diagonal
from jemap.learn.corpus import Averages


class Summary(NamedTuple):
    speakers: int
    mean: Float[np.ndarray, "C D"]
    moment: Float[np.ndarray, "CD CD"]  # of the class averages, about `mean`
    noise: Float[np.ndarray, "CD CD"]  # of the class averages: S N⁻¹

    def about(self, mean: Float[np.ndarray, "C D"]) -> Float[np.ndarray, "CD CD"]:
        return self.moment + np.outer(self.mean - mean, self.mean - mean)


def typical_counts(cells: Averages) -> Float[np.ndarray, " C"]:
    """The mean, zeros included. Information is concave in the count, so the stand-in never oversteps."""
    return np.maximum(cells.counts.mean(0), 1 / len(cells.counts))


def summarise(prior: Prior, counts: Float[np.ndarray, " C"], slope: Prior, speakers: int) -> Summary:
    """`slope` is the gradient of the speakers' evidence."""
    noise = block_diagonal(prior.noise / counts[:, None, None])
    total = prior.cov + noise
    step = total @ slope.mean.ravel() / speakers
    moment = total + total @ slope.cov @ total * (2 / speakers) - np.outer(step, step)
    return Summary(speakers, prior.mean + step.reshape(prior.mean.shape), moment, noise)


def pooled(parts: Sequence[Summary]) -> Summary:
    sizes = [part.speakers for part in parts]
    mean = np.average([part.mean for part in parts], 0, sizes)
    return Summary(
        sum(sizes), mean, np.average([part.about(mean) for part in parts], 0, sizes), parts[0].noise
    )
