"""What a speaker's other recording sessions say of this one.

Each session's means are N(μ0, S0), and those of two sessions have covariance λ S0. The others are pooled and solved as
one speaker. That moves the prior mean of this session, and narrows its covariance.

The result is put as counts and sums that any solver turns into those means. For that, note that a solution μ̂ is fixed
by its *residual*, sums − counts · μ̂, which is S_k S0⁻¹ (μ̂ − μ0) whatever the counts were.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.core.posterior import Posterior
from jemap.core.prior import Prior
from jemap.core.scoring import Table
from jemap.core.stats import Stats

TRACE = 1e-3  # of a count: a solver ignores the sum of a class that has none

Solve = Callable[[Stats], Float[np.ndarray, "P C D"]]


class Others(NamedTuple):
    """Each speaker's other sessions, whose average has covariance g S0, where g = λ + (1 − λ) / sessions."""

    stats: Stats  # times g, so that they can be solved under S0
    slope: Float[np.ndarray, " P"]  # λ / g: of a new session's means on theirs
    explained: Float[np.ndarray, " P"]  # λ² / g: the share of S0 that their true means would account for

    @classmethod
    def of(cls, carry: float, stats: Stats, share: Float[np.ndarray, " P"]) -> "Others":
        """`share` is one over the number of sessions."""
        scale = np.maximum(carry + (1 - carry) * share, TRACE)
        return cls(_weighted(stats, scale[:, None]), carry / scale, carry**2 / scale)

    def take(self, speakers: np.ndarray) -> "Others":
        return Others(self.stats.take(speakers), self.slope[speakers], self.explained[speakers])

    def new_session(self, prior: Prior, found: Posterior) -> Posterior:
        """From the solution for `stats`."""
        means, explained = self._moved(prior, found.means), self.explained[:, None, None, None]
        if found.variances is None:
            return Posterior(means, None)
        return Posterior(means, (1 - explained) * prior.blocks + explained * found.variances)

    def worth(self, variance: float) -> Float[np.ndarray, "P C"]:
        """The tokens of this session that would narrow a direction of this variance, over S_k, as much as they do."""
        counts, explained = self.stats.counts, self.explained[:, None]
        return explained * counts / (1 + (1 - explained) * variance * counts)

    def joined(self, prior: Prior, table: Table, variance: float, own: Stats, solve: Solve) -> Stats:
        """With this session's `own` tokens. The `variance` sets the counts, and not the means."""
        pooled, worth = solve(self.stats), self.worth(variance)
        means = self._moved(prior, pooled)
        residual = self.slope[:, None, None] * _residual(self.stats, pooled)
        if own.counts.any():
            # To narrow the prior by a factor is to weigh the tokens by it. Each class takes that of its own variance.
            known = 1 - 1 / (1 + table.own_variance * self.stats.counts)
            narrowed = _weighted(own, 1 - self.explained[:, None] * known)
            both = narrowed.plus(_solved_by(means, residual, TRACE * worth))
            residual = _residual(both, means := solve(both))
        return _solved_by(means, residual, own.counts + worth)

    def _moved(self, prior: Prior, pooled: Float[np.ndarray, "P C D"]) -> Float[np.ndarray, "P C D"]:
        return prior.mean + self.slope[:, None, None] * (pooled - prior.mean)


def typical_variance(table: Table) -> float:
    """For counts that are to give R_k."""
    return float(table.variances[0].mean())


def shift_variance(table: Table) -> float:
    """For counts that unlabelled tokens will join, which must stay free to move all the classes together."""
    return float(table.variances[0].max(1).sum())


def regression(prior: Prior, first: Stats, second: Stats, solve: Solve) -> tuple[float, float]:
    """λ is the ratio of these sums, over pairs of sessions: the generalised regression of one on the other's means."""
    precision, earlier = np.linalg.inv(prior.noise), solve(first)
    expected = Stats(second.counts, second.counts[..., None] * earlier)
    along = np.einsum("cde,pce->pcd", precision, earlier - prior.mean)
    found, whole = (float(np.vdot(along, _residual(stats, solve(stats)))) for stats in (second, expected))
    return found, whole


def _weighted(stats: Stats, weights: Float[np.ndarray, "P #C"]) -> Stats:
    return Stats(weights * stats.counts, weights[..., None] * stats.sums)


def _residual(stats: Stats, means: Float[np.ndarray, "P C D"]) -> Float[np.ndarray, "P C D"]:
    return stats.sums - stats.counts[..., None] * means


def _solved_by(means: np.ndarray, residual: np.ndarray, counts: Float[np.ndarray, "P C"]) -> Stats:
    return Stats(counts, counts[..., None] * means + residual)
