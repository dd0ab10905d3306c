"""How far to trust a labelled token, which may have the wrong label or a wild value.

A quick screen, by the population alone, lets most tokens through at full weight. The suspect ones are weighed by

    P(the label is right) × min(1, (ν + D) / (ν + d²)) × plausibility(d²),     ν = 8 + D/2

where d² is the distance from the speaker's own mean of that class, with the token itself left out. That mean is
classical MAP's, which needs no solve.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.core.prior import Prior, whitened
from jemap.core.stats import add_by
from jemap.core.token_model import OWN, TokenModel, plausibility

WRONG_LABELS = 0.01
GAP = 6.0  # in squared distance, by which another class must be nearer for a label to be suspect
RARITY = 2.4  # standard normal deviates of the distance beyond which a token is suspect
ROUNDS = 3
NUMBERS_AT_ONCE = 1 << 16


class Screen(NamedTuple):
    """A linear classifier of the population, with one covariance for all classes."""

    matrix: Float[np.ndarray, "D+C D_in"]  # whitens a token, and gives its products with the whitened means
    offsets: Float[np.ndarray, "D+C 1"]
    limits: Float[np.ndarray, " C"]  # of the squared distance from each class
    gap: float

    @classmethod
    def of(
        cls, prior: Prior, tokens: TokenModel, projection: Float[np.ndarray, "D_in D"] | None = None
    ) -> "Screen":
        spread, centre = prior.noise + prior.blocks, prior.mean.mean(0)
        whiten = np.linalg.inv(np.linalg.cholesky(spread.mean(0)))
        means, own = (prior.mean - centre) @ whiten.T, whiten @ spread @ whiten.T
        # A class's distances are nearly a multiple of a χ², whose cube root is nearly normal.
        mean, variance = np.linalg.trace(own), 2 * (own**2).sum((1, 2))
        cube_root = variance / mean**2 / 9
        limits = max(tokens.spreads[OWN, 0], 1) * mean * (1 - cube_root + RARITY * np.sqrt(cube_root)) ** 3
        matrix = np.vstack([whiten, means @ whiten])
        offsets = matrix @ centre + np.append(0 * centre, (means**2).sum(1) / 2)
        matrix = matrix if projection is None else matrix @ projection.T
        return cls(matrix, offsets[:, None], limits, GAP / min(tokens.sharpness[0], 1))

    def suspicion(
        self, x: Float[np.ndarray, "N D_in"], labels: Int[np.ndarray, " N"]
    ) -> Float[np.ndarray, " N"]:
        """Over one for a token that is far from its class, or much nearer to another."""
        found, features = np.empty(len(x)), len(self.matrix) - len(self.limits)
        for start in range(0, len(x), step := max(NUMBERS_AT_ONCE // len(self.matrix), 256)):
            rows = slice(start, start + step)
            values = self.matrix @ x[rows].T
            values -= self.offsets
            white, margins = values[:features], values[features:]
            own = margins[labels[rows], np.arange(margins.shape[1])]
            distance = np.einsum("dn,dn->n", white, white) - 2 * own
            found[rows] = np.maximum(
                distance / self.limits[labels[rows]], (margins.max(0) - own) * (2 / self.gap)
            )
        return found


class Suspects(NamedTuple):
    """Labelled tokens of many speakers, in the model's coordinates, and the trusted tokens beside them."""

    x: Float[np.ndarray, "L D"]
    weights: Float[np.ndarray, " L"]
    alone: Float[np.ndarray, " L"]  # how much of the weight is one token's
    cells: Int[np.ndarray, " L"]  # which of the following
    labels: Int[np.ndarray, " K"]
    owners: Int[np.ndarray, " K"]  # which speaker
    trusted: Float[np.ndarray, "K 1+D"]  # the count and the sum
    heard: Float[np.ndarray, " P"]  # each speaker's trusted tokens, of all classes


class Referee(NamedTuple):
    """The population, along axes in which each S_k is the identity and each block of S0 is diagonal."""

    mean: Float[np.ndarray, "C D"]
    axes: Float[np.ndarray, "C D D"]
    variances: Float[np.ndarray, "C D"]
    log_det: Float[np.ndarray, " C"]  # of S_k
    tokens: TokenModel

    @classmethod
    def of(cls, prior: Prior, tokens: TokenModel) -> "Referee":
        form = whitened(Prior(prior.mean, prior.noise, None, np.zeros((*prior.mean.shape, 0)), prior.blocks))
        variances, axes = np.linalg.eigh(form.residual)
        return cls(prior.mean, axes.mT @ form.whiten, variances.clip(min=0), form.log_det, tokens)

    def trust(self, suspects: Suspects) -> Float[np.ndarray, " L"]:
        x, weights, alone, cells, labels, _, trusted, _ = suspects
        features, own = x.shape[1], labels[cells]
        offsets, rivals = self._against_all(x, own)
        sums = trusted[:, 1:] - trusted[:, :1] * self.mean[labels]
        for start in range(0, len(sums), step := 1 + NUMBERS_AT_ONCE // features**2):
            some = slice(start, start + step)
            sums[some] = (self.axes[labels[some]] @ sums[some, :, None])[..., 0]
        counted, prior = np.column_stack([np.ones(len(x)), offsets]), self.variances[own]
        trust = np.zeros(len(x))
        # A token that is the only suspect of its cell has nothing to gain from more rounds.
        for _ in range(ROUNDS if np.bincount(cells).max(initial=0) > 1 or (alone < weights).any() else 1):
            totals = add_by(np.column_stack([trusted[:, 0], sums]), cells, counted, trust * weights)
            others = totals[cells] - (trust * alone)[:, None] * counted
            left = prior / (1 + others[:, :1].clip(min=0) * prior)
            distance = ((offsets - left * others[:, 1:]) ** 2 / (1 + left)).sum(1)
            oddness = _oddness(suspects, distance / (features * self.tokens.spreads[OWN, 0]))
            log_density = self.tokens.log_density(
                distance, self.log_det[own] + np.log(1 + left).sum(1), features
            )
            odds = (rivals - self.tokens.sharpness[0] * log_density) / oddness + np.log(
                WRONG_LABELS / (1 - WRONG_LABELS)
            )
            trust = tail_weight(distance / oddness, features) / (1 + np.exp(odds.clip(max=100)))
        return trust

    def _against_all(
        self, x: Float[np.ndarray, "L D"], own: Int[np.ndarray, " L"]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each token's offset from its class along that class's axes, and its mean log density in the others."""
        (classes, features), origin = self.mean.shape, self.mean[0]
        scale, log_det = (1 + self.variances) ** -0.5, self.log_det + np.log1p(self.variances).sum(1)
        axes = self.axes * scale[..., None]
        centres = axes @ (self.mean - origin)[..., None]
        matrix = np.concatenate([axes, -centres], -1).reshape(-1, features + 1).T
        offsets, rivals = np.empty_like(x), np.empty(len(x))
        for start in range(0, len(x), step := max(NUMBERS_AT_ONCE // self.mean.size, 64)):
            some = slice(start, start + step)
            along = (np.column_stack([x[some] - origin, np.ones(len(x[some]))]) @ matrix).reshape(
                -1, classes, features
            )
            mine = np.arange(len(along)), own[some]
            offsets[some] = along[mine] / scale[own[some]]
            found = self.tokens.sharpness[0] * self.tokens.log_density(
                np.einsum("lcd,lcd->lc", along, along), log_det, features
            )
            found[mine] = -1e300
            top = found.max(1)
            rivals[some] = top + np.log(np.exp(found - top[:, None]).sum(1) / max(classes - 1, 1))
        return offsets, rivals


def tail_weight(distance: Float[np.ndarray, " L"], features: int) -> Float[np.ndarray, " L"]:
    freedom = 8 + features / 2
    return np.minimum(1, (freedom + features) / (freedom + distance)) * plausibility(distance, features)


def _oddness(suspects: Suspects, ratios: Float[np.ndarray, " L"]) -> Float[np.ndarray, " L"]:
    """A divisor of distances: where most tokens of a speaker or a cell are far out, the speaker is odd."""
    weights, logs = suspects.weights, np.log(np.maximum(ratios, 1))
    found = np.zeros(len(weights))
    levels = (
        (suspects.cells, suspects.trusted[:, 0] + 1, 1),
        (suspects.owners[suspects.cells], suspects.heard + 2, 2),
    )
    for groups, others, steepness in levels:
        total = np.bincount(groups, weights, len(others))
        majority = np.clip(steepness * (2 * total / (total + others) - 1), 0, 1)
        typical = np.bincount(groups, weights * logs, len(others)) / np.maximum(total, 1e-300)
        found = np.maximum(found, (majority * typical)[groups])
    return np.exp(found)
