"""How strongly to pull S0 towards its centre T, chosen by the evidence of held-out speakers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Float

from jemap.batching.programs import fetch, one_off
from jemap.core.linalg import inverse
from jemap.core.namespace import Array
from jemap.learn.summary import Summary, pooled

STRENGTHS = 2.0 ** np.arange(6, -8, -1)  # in multiples of the number of speakers
# The first is for speakers who do not differ, where all that the fit has found is chance.
WIDENINGS = np.append(0.25, 1.1 ** np.arange(12))


class Frame(NamedTuple):
    """Coordinates in which the averages' noise is the identity and T is diagonal."""

    variances: Float[np.ndarray, " CD"]  # of T
    into: Float[np.ndarray, "CD CD"]
    back: Float[np.ndarray, "CD CD"]

    @classmethod
    def of(cls, cov: Float[np.ndarray, "CD CD"], noise: Float[np.ndarray, "CD CD"]) -> "Frame":
        variances, axes = scipy.linalg.eigh(cov, noise, check_finite=False)
        return cls(
            np.maximum(variances[::-1], 1e-12 * (1 + variances[-1])),
            axes.T[::-1].copy(),
            noise @ axes[:, ::-1].copy(),
        )


class Shrunk(NamedTuple):
    cov: Float[Array, "CD CD"]
    precision: Float[Array, "CD CD"]  # of the averages: (S0 + I)⁻¹
    log_det: Float[Array, ""]


def shrink(frame: Frame, moment: np.ndarray, share: float, start: np.ndarray | None = None) -> Shrunk:
    """EM in `frame` for the stand-in: S0 ← (1 − share) E[δ δᵀ] + share T, where share = ν / (P + ν)."""
    start = np.diag(frame.variances) if start is None else start
    return fetch(one_off(_shrink, 300 * moment.size)(frame.variances, moment, float(share), start))


def _shrink(
    variances: Float[Array, " CD"], moment: Float[Array, "CD CD"], share: float, start: Float[Array, "CD CD"]
) -> Shrunk:
    identity, scale = jnp.eye(len(variances)), (1 + variances) ** -0.5
    steps = int(np.clip(3e9 / len(variances) ** 3, 2, 50))

    def step(state: tuple[Array, Array, Shrunk]) -> tuple[Array, Array, Shrunk]:
        done, _, (old, precision, _) = state
        gain = identity - precision
        cov = jnp.where(
            done < 0, old, (1 - share) * (gain @ moment @ gain.T + gain) + share * jnp.diag(variances)
        )
        change = jnp.where(done < 0, jnp.inf, jnp.abs((cov - old) * scale * scale[:, None]).max())
        return done + 1, change, Shrunk(cov, *inverse(cov + identity))

    first = -1, jnp.inf, Shrunk(start, identity, 0.0)  # step -1 only inverts the start
    return jax.lax.while_loop(lambda state: (state[0] < steps) & (state[1] >= 1e-3), step, first)[2]


def choose_strength(
    folds: Sequence[Summary], centre_from: Callable[[Summary], np.ndarray], given: float | None
) -> tuple[float, float, list[np.ndarray]]:
    """ν, unless it is `given`; the factor by which S0 then falls short on unseen speakers; and each trial's S0.

    The held-out speakers are kept out of μ0 and T too.
    """
    size = len(folds[0].moment)
    trials = []
    for fold, held in enumerate(folds if size < 300 else folds[:1]):
        rest = pooled([*folds[:fold], *folds[fold + 1 :]])
        frame = Frame.of(centre_from(rest), rest.noise)
        seen, unseen = (frame.into @ moment @ frame.into.T for moment in (rest.moment, held.about(rest.mean)))
        trials.append(_Trial(frame, seen, unseen, rest.speakers))

    speakers = sum(fold.speakers for fold in folds)
    covs = [np.diag(trial.frame.variances) for trial in trials]
    best = np.inf, 0.0, covs
    for strength in [given] if given else STRENGTHS[2 * (size >= 300) :] * min(speakers, 8 * size):
        fits = [trial.fit(strength, cov) for trial, cov in zip(trials, covs, strict=True)]
        covs = [fit.cov for fit in fits]
        # Each candidate is judged at its own best width, so that ν does not stand in for the width.
        loss = sum(trial.loss(fit) for trial, fit in zip(trials, fits, strict=True))
        if loss > best[0] + 1e-9 * abs(loss):
            break
        best = loss, strength, covs
    losses = sum(trial.losses_by_width(cov) for trial, cov in zip(trials, best[2], strict=True))
    # The real fit has more speakers than a trial, and part of the shortfall is a few odd speakers, whom
    # intervals need not hold: half of it, on a log scale, is kept.
    widening = float(WIDENINGS[np.argmin(losses)])
    if widening > 1:
        widening = (1 + (widening - 1) * trials[0].speakers / speakers) ** 0.5
    return (
        best[1],
        widening,
        [trial.frame.back @ cov @ trial.frame.back.T for trial, cov in zip(trials, best[2], strict=True)],
    )


class _Trial(NamedTuple):
    frame: Frame
    seen: Float[np.ndarray, "CD CD"]
    unseen: Float[np.ndarray, "CD CD"]
    speakers: int

    def fit(self, strength: float, start: np.ndarray) -> Shrunk:
        return shrink(self.frame, self.seen, strength / (strength + self.speakers), start)

    def loss(self, fit: Shrunk) -> float:
        return fit.log_det + len(fit.cov) * np.log(max(np.vdot(fit.precision, self.unseen), 1e-300))

    def losses_by_width(self, cov: np.ndarray) -> np.ndarray:
        variances, axes = np.linalg.eigh(cov)
        totals = 1 + np.outer(WIDENINGS, variances)
        return (np.log(totals) + (axes * (self.unseen @ axes)).sum(0) / totals).sum(1)
