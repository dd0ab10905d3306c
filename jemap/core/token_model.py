"""How real tokens depart from the Gaussian: heavy tails, a temperature, and some that belong to no class.

How sure a classifier may be depends on what it has heard. So the figures are learned in several situations, and a
speaker takes a mixture: from no tokens to many, with labels and without.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jemap.core.namespace import Array, namespace

# A speaker's mean of n / (1 + n) over the classes, in each situation. The first has no tokens, so no labels either.
LABELLED, UNLABELLED = np.array([0, 0.2, 0.5, 0.8]), np.array([0, 0.3, 0.7])
SITUATIONS = len(LABELLED) + len(UNLABELLED) - 1
OWN, NEAREST = 0, 1  # a token's squared distance may be from its own class, or from the nearest


class Temper(NamedTuple):
    """The token model, as it holds for one speaker."""

    sharpness: Float[Array, ""]  # one over the temperature
    spreads: Float[Array, " 2"]


class TokenModel(NamedTuple):
    freedom: Float[Array, ""]  # ν, of the Student t that scores a token
    sharpness: Float[Array, " S"]
    # A squared distance, over its spread and over D, has an F distribution with D and `tails` degrees of freedom.
    spreads: Float[Array, "2 S"]
    tails: Float[Array, " 2"]
    edge: Float[Array, ""]  # the nearest distance, over its spread, at which no class is as likely as any
    steepness: Float[Array, ""]  # the power of that distance in those odds
    blanks: Float[Array, " D_in"]  # in each feature, the value that stands for a lost one, or NaN

    def temper(self, counts: Float[Array, " C"], guessed: Float[Array, ""] | float = 0.0) -> Temper:
        mixture = situation(counts, guessed)
        return Temper(self.sharpness @ mixture, self.spreads @ mixture)

    def log_density(
        self, distance: Float[Array, "*T C"], log_det: Float[Array, "*T C"], features: int
    ) -> Array:
        """Less a constant, from the squared Mahalanobis distance."""
        xp = namespace(distance)
        # XLA's log1p takes twice as long as its log.
        tails = (self.freedom + features) * xp.log(1 + distance * (1 / self.freedom))
        return -0.5 * (log_det + xp.where(self.freedom > 1e9, distance, tails))

    def scores(self, distance: Float[Array, "*T C"], log_det: Float[Array, "*T C"], features: Any) -> Array:
        """Heavy tails that keep the Gaussian's order of the classes.

        Far out, a plain Student t weighs a covariance's size too heavily against the distance.
        """
        return self.log_density(distance + (log_det - log_det.min(-1, keepdims=True)), 0 * log_det, features)

    def without_blanks(self, x: Float[np.ndarray, "N D_in"]) -> Float[np.ndarray, "N D_in"]:
        """With NaN for each lost value."""
        return (
            x
            if np.isnan(self.blanks).all() or not (lost := x == self.blanks).any()
            else np.where(lost, np.nan, x)
        )

    def has_blank(self, x: Float[np.ndarray, "N D_in"]) -> Bool[np.ndarray, " N"]:
        features = np.flatnonzero(~np.isnan(self.blanks))
        return (x[:, features] == self.blanks.reshape(-1)[features]).any(1)

    def none_of_these(self, nearest: Float[Array, " T"]) -> Float[Array, " T"]:
        """The probability of the background class, from the nearest distance over its spread."""
        with np.errstate(over="ignore", divide="ignore"):
            return 1 / (1 + (self.edge / nearest) ** self.steepness)


GAUSSIAN = TokenModel(
    *map(np.array, (1e100, [1.0] * SITUATIONS, [[1.0] * SITUATIONS] * 2, [np.inf] * 2, np.inf, 1.0, np.nan))
)


def situation(counts: Float[Array, " C"], guessed: Float[Array, ""] | float) -> Float[Array, " S"]:
    """The weight of each situation, for a speaker of whose tokens so many had no label."""
    xp, heard = namespace(counts), (counts / (1 + counts)).mean()
    unsure = xp.minimum(guessed / xp.maximum(counts.sum(), 1e-300), 1)
    told, untold = (1 - unsure) * _between(heard, LABELLED), unsure * _between(heard, UNLABELLED)
    return xp.concatenate([told[:1] + untold[:1], told[1:], untold[1:]])


def _between(value: Float[Array, ""], knots: Float[np.ndarray, " K"]) -> Float[Array, " K"]:
    """The weights of linear interpolation."""
    xp = namespace(value)
    passed = xp.minimum(xp.maximum((value - knots[:-1]) / (knots[1:] - knots[:-1]), 0), 1)
    edges = xp.concatenate([np.ones(1), passed, np.zeros(1)])
    return edges[:-1] - edges[1:]


def plausibility(distance: Float[Array, "*T"], features: int) -> Float[Array, "*T"]:
    """One out to a squared distance that few Gaussian tokens reach, and then soon zero."""
    far = 6 + 3 * features
    return (far / namespace(distance).maximum(distance, far)) ** 3
