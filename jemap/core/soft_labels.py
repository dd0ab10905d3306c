"""Adapting to tokens that have no labels, by EM with class probabilities as fractional counts.

EM that expects every class spreads the tokens of a few over many, and then does harm. So a short run that expects few
classes comes first. If it finds only a few, its labels stand, but count for little. If it finds about all, a longer run
starts again. That one is annealed, so as not to lock in its first mistakes: the probabilities start flat and sharpen,
and the tokens count at first for only one a class, however many they are.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.core.namespace import Array, namespace
from jemap.core.posterior import Posterior
from jemap.core.scoring import Predictive, Scorer, probabilities
from jemap.core.stats import Stats, accumulate
from jemap.core.token_model import plausibility

# A speaker's `evenness` after the short run, from which the long one is tried, and from which it is kept;
MAYBE_EVEN, EVEN = 0.5, 0.7
PLAINLY_EVEN = 0.95  # and that after the long run, from which it is kept anyway


class Run(NamedTuple):
    rounds: int
    most: Float[Array, " R"]  # tokens that the round before counts for, at most, in a class that is used
    powers: Float[Array, " R"]  # on the token densities
    belief: float  # tokens a class that the model's class frequencies count for
    least_sharpness: float  # annealing needs no flattening by the model's temperature too


_MOST = np.array([0.0, 1, 1, 1, 1, 2, 4, 8, 16])
FEW_CLASSES = Run(3, _MOST, np.ones(9), 0.3, 0.0)
ALL_CLASSES = Run(9, _MOST, np.array([0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1]), 20.0, 1.0)


class Guess(NamedTuple):
    """What a round believes of a speaker."""

    predictive: Predictive
    sharpness: Float[Array, ""]
    frequencies: Float[Array, " C"]  # in proportion


def worth(counts: Float[Array, "*P C"], most: Float[Array, ""] | float) -> Float[Array, "*P"]:
    """The factor that leaves at `most` so many tokens in a class that is used, which has Σn² / Σn."""
    xp = namespace(counts)
    return xp.minimum(1, most * counts.sum(-1) / xp.maximum((counts**2).sum(-1), 1e-300))


def evenness(
    class_probs: Float[np.ndarray, "P C"], counts: Float[np.ndarray, "P C"]
) -> Float[np.ndarray, " P"]:
    """How often two of a speaker's tokens would share a class at the expected frequencies, over how often they do.

    Only half of a token's sharing with itself is allowed for, so a few tokens never pass for all the classes.
    """
    total, chance = counts.sum(1), (class_probs**2).sum(1) / class_probs.sum(1) ** 2
    return (total**2 * chance + total * (1 - chance) / 2) / np.maximum((counts**2).sum(1), 1e-300)


def believe(
    scorer: Scorer,
    run: Run,
    step: Array,
    guessed: Stats,
    stats: Stats,
    means: Float[Array, "C D"],
    class_probs: Float[Array, " C"],
) -> Guess:
    """From the `means` that were solved for `stats`: what is known, and the guesses at their worth."""
    own = scorer.tokens.temper(stats.counts).sharpness
    sharpness = run.powers[step] * namespace(own).maximum(own, run.least_sharpness)
    frequencies = guessed.counts + run.belief * len(stats.counts) * class_probs
    return Guess(scorer.rule.predictive(stats.counts, Posterior(means, None)), sharpness, frequencies)


def shares(
    scorer: Scorer,
    guess: Guess,
    x: Float[Array, "T D"],
    weights: Float[Array, " T"],
    sizes: Float[Array, " T"],
) -> Float[Array, "T C"]:
    """How much of each token goes to each class. One of weight zero is padding, and one far out counts for none.

    The average of several tokens has all their densities. Were it shared out as one is, like classes would merge.
    """
    xp, (log_density, distances) = namespace(x), scorer.scores(guess.predictive, x)
    weights = weights * xp.where(
        xp.isinf(scorer.tokens.edge), 1, plausibility(distances.min(-1) / 4, len(guess.predictive.origin))
    )
    found = weights[:, None] * probabilities(
        guess.sharpness * sizes[:, None] * log_density, guess.frequencies
    )
    return xp.where(weights[:, None] == 0, 0, found)


def tally(scorer: Scorer, guess: Guess, x: Float[Array, "T D"], weights: Array, sizes: Array) -> Stats:
    return accumulate(x, shares(scorer, guess, x, weights, sizes))


def tally_adjusted(
    scorer: Scorer,
    guess: Guess,
    means: Float[np.ndarray, "C D"],
    x: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
) -> Stats:
    """Of tokens less their covariates' offsets, and with the speaker's `means` for the features that they lack."""
    found, (x, design) = shares(scorer, guess, x, weights, sizes), np.split(x, [means.shape[1]], axis=1)
    adjusted = x[:, None] - (0 * means if scorer.offsets is None else np.tensordot(design, scorer.offsets, 1))
    return Stats(found.sum(0), np.einsum("tc,tcd->cd", found, np.where(np.isnan(adjusted), means, adjusted)))
