"""How well tokens fit each of a speaker's classes: the density N(μ̂_k, S_k + R_k), and Bayes' rule.

There are two rules for R_k. `Exact` takes the speaker's own, as the paper does. `Table` approximates it from the
counts, so that only the means have to be solved for.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.core.missing import marginal
from jemap.core.namespace import Array, namespace
from jemap.core.posterior import Posterior, posterior
from jemap.core.prior import Prior, Whitened, symmetric, triangular_inverse, whitened
from jemap.core.stats import Stats, each_times
from jemap.core.token_model import TokenModel
from jemap.errors import JemapError

LEVELS = np.array([0, 0.03, 0.06, 0.12, 0.25, 0.5, 1, 2, 4, 16])  # tokens in each of the other classes


class Predictive(NamedTuple):
    """The distribution of a speaker's next token in each class, along axes in which it is uncorrelated."""

    basis: Array  # from which the rule's `axes` gives those axes
    origin: Float[Array, " D"]  # near the tokens, so that an offset in the features costs no digits
    centres: Float[Array, "C D"]
    precisions: Float[Array, "C D"]
    log_det: Float[Array, " C"]  # of S_k + R_k


class Scores(NamedTuple):
    log_density: Float[Array, "T C"]
    distance: Float[Array, "T C"]  # squared Mahalanobis


class Exact(NamedTuple):
    noise: Float[Array, "C D D"]

    @property
    def exact(self) -> bool:
        """Whether `predictive` needs R_k."""
        return True

    def predictive(self, counts: Float[Array, " C"], found: Posterior) -> Predictive:
        xp, origin = namespace(*found), found.means[0]
        axes = _whiteners(self.noise + found.variances)
        log_det = -2 * xp.log(xp.linalg.diagonal(axes)).sum(-1)
        return Predictive(
            axes, origin, each_times(axes, found.means - origin), xp.ones_like(found.means), log_det
        )

    def axes(self, basis: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
        return basis


class Table(NamedTuple):
    """Q_k(m) is the covariance left in class k's mean when it has no tokens, and every other class has m.

    Each class takes the level m nearest to the speaker's counts of the others, and R_k ≈ (Q_k(m)⁻¹ + n_k S_k⁻¹)⁻¹.
    That is diagonal along the axes that diagonalise S_k and Q_k(m) together, and exact for equal counts at a level.
    """

    bases: Float[Array, "L C D D"]  # along which S_k is the identity
    variances: Float[Array, "L C D"]  # of Q_k(m)
    log_det: Float[Array, " C"]  # of S_k
    own_variance: Float[Array, ""]  # ψ: the mean variance that is left at the highest level

    @property
    def exact(self) -> bool:
        return False

    @classmethod
    def of(cls, prior: Prior) -> "Table":
        """It has only the first level if all would take over 1 GB."""
        form, bases, variances = whitened(prior), [], []
        for level in LEVELS[: None if has_room_for_table(prior) else 1]:
            blocks = posterior(form, Stats(np.full(len(form.mean), level), form.mean)).variances
            heard, axes = np.linalg.eigh(form.whiten @ blocks @ form.whiten.mT)
            bases.append(axes.mT @ form.whiten)
            # Take away what the class's own tokens told.
            variances.append(heard.clip(min=0) / np.maximum(1 - level * heard, 1e-12))
        return cls(np.stack(bases), np.stack(variances), form.log_det, variances[-1].mean())

    def predictive(self, counts: Float[Array, " C"], found: Posterior) -> Predictive:
        xp, origin = namespace(*found), found.means[0]
        levels = self.levels(counts)
        unheard = self.variances[levels, xp.arange(len(counts))]
        variances = 1 + unheard / (1 + counts[:, None] * unheard)
        centres = each_times(self.axes(levels), found.means - origin)
        return Predictive(levels, origin, centres, 1 / variances, self.log_det + xp.log(variances).sum(-1))

    def axes(self, basis: Int[Array, " C"]) -> Float[Array, "C D D"]:
        return self.bases[basis, np.arange(len(basis))]

    def levels(self, counts: Float[Array, " C"]) -> Int[Array, " C"]:
        """A class with n tokens tells the others as much as n / (1 + ψ n) would, were it not for its own variance ψ."""
        told, at_levels = (n / (1 + self.own_variance * n) for n in (counts, LEVELS[: len(self.bases)]))
        by_others = (told.sum() - told) / max(len(counts) - 1, 1)
        # Whole counts often fall just halfway, where rounding must not decide.
        return (by_others[:, None] > (at_levels[1:] + at_levels[:-1]) * (0.5 + 1e-9)).sum(1)


Rule = Exact | Table


class Scorer(NamedTuple):
    """All that scoring a solved speaker takes of a model."""

    rule: Any  # `Exact` or `Table`
    tokens: TokenModel
    offsets: Float[Array, "Q C D"] | None = None  # for each column of the covariates' design

    def scores(self, predictive: Predictive, x: Float[Array, "T D+Q"]) -> Scores:
        """Under the token model, before its temperature. On NumPy, tokens may lack features."""
        (xp, features), axes = (namespace(x), len(predictive.origin)), self.rule.axes(predictive.basis)
        x, design, log_det = x[:, :features], x[:, features:], predictive.log_det
        incomplete = xp is np and np.isnan(x.sum())
        offsets = _offsets(axes, predictive, np.where(np.isnan(x), predictive.origin, x) if incomplete else x)
        if self.offsets is not None:
            offsets -= axes @ xp.einsum("qcd,tq->cdt", self.offsets, design)
        if not incomplete:
            distance = (predictive.precisions[..., None] * offsets**2).sum(1).T
            return Scores(self.tokens.scores(distance, log_det, features), distance)
        roots, present = np.sqrt(predictive.precisions)[..., None], (~np.isnan(x)).sum(1, keepdims=True)
        distance, lost = marginal(roots * axes, roots * offsets, np.isnan(x))
        # The distance is scaled to all the features, by which a token's rarity is judged.
        return Scores(
            self.tokens.scores(distance, log_det + lost, present),
            distance * features / np.maximum(present, 1),
        )


class Classifier(NamedTuple):
    prior: Prior
    form: Whitened  # of that prior
    scorer: Scorer


def has_room_for_table(prior: Prior) -> bool:
    return len(LEVELS) * prior.noise.size <= 2**27


def scores(rule: Rule, predictive: Predictive, x: Float[Array, "T D"]) -> Scores:
    offsets, features = _offsets(rule.axes(predictive.basis), predictive, x), x.shape[1]
    distance = (predictive.precisions[..., None] * offsets**2).sum(1).T
    return Scores(-0.5 * (distance + predictive.log_det + features * float(np.log(2 * np.pi))), distance)


def _offsets(
    axes: Float[Array, "C D D"], predictive: Predictive, x: Float[Array, "T D"]
) -> Float[Array, "C D T"]:
    along = axes.reshape(-1, x.shape[1]) @ (x - predictive.origin).T
    return along.reshape(*predictive.centres.shape, len(x)) - predictive.centres[..., None]


def probabilities(log_density: Float[Array, "T C"], class_probs: Float[Array, " C"]) -> Float[Array, "T C"]:
    """Bayes' rule. A token too far from every class for floating point gets NaN."""
    xp = namespace(log_density, class_probs)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_odds = log_density + xp.log(class_probs)
        odds = xp.exp(log_odds - log_odds.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def require_scored(values: np.ndarray) -> None:
    if np.isnan(values.sum()):
        raise JemapError(
            "a token is too far from every class to be scored; check its features and their units"
        )


def _whiteners(covariances: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
    """Lower triangular V, with Vᵀ V the inverse of each covariance."""
    if namespace(covariances) is np:
        return triangular_inverse(np.linalg.cholesky(covariances))
    from jemap.core.linalg import whiteners  # which imports JAX

    return whiteners(symmetric(covariances))
