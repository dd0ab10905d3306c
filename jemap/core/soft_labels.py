"""Adapting to tokens that have no labels, by EM with class probabilities as fractional counts.

Plain EM locks in its first mistakes, so it is annealed in two ways. The probabilities start flat and sharpen,
and all of a speaker's tokens together count at first for only one token a class, however many they are.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.core.namespace import Array, namespace
from jemap.core.scoring import Predictive, Rule, probabilities, scores
from jemap.core.stats import Stats

# A speaker's own class frequencies are learned too, from the model's with the weight of this many tokens a class.
FREQUENCY_WEIGHT = 20


class Round(NamedTuple):
    most: Float[Array, ""]  # tokens a class that the last round's labels count for, at most
    power: Float[Array, ""]  # on the token densities


ROUNDS = Round(
    most=np.array([0.0, 1, 1, 1, 1, 2, 4, 8, 16]), power=np.array([0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1])
)


class Guess(NamedTuple):
    """What a round believes of a speaker."""

    predictive: Predictive
    frequencies: Float[Array, " C"]


def evidence_so_far(known: Stats, guessed: Stats, most: Float[Array, ""]) -> Stats:
    """What is known of a speaker, and as much of the guesses as this round trusts."""
    xp = namespace(*guessed)
    return known.plus(guessed.times(xp.minimum(1, most / xp.maximum(guessed.counts.mean(), 1e-300))))


def frequencies(class_probs: Float[Array, " C"], guessed: Stats) -> Float[Array, " C"]:
    """In proportion to the speaker's class probabilities."""
    return guessed.counts + FREQUENCY_WEIGHT * len(class_probs) * class_probs


def soft_labels(
    rule: Rule, guess: Guess, x: Float[Array, "T D"], power: Float[Array, ""]
) -> Float[Array, "T C"]:
    return probabilities(power * scores(rule, guess.predictive, x).log_density, guess.frequencies)
