"""Learning λ, the correlation between the means of two of a speaker's recording sessions."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jemap.core.prior import Prior, whitened
from jemap.core.scoring import Classifier, Exact, Scorer
from jemap.core.sessions import regression
from jemap.core.stats import Stats
from jemap.core.token_model import GAUSSIAN
from jemap.groups import order_by
from jemap.jobs import anywhere
from jemap.learn.corpus import Averages
from jemap.learn.optimise import Fitted, Trial

MOST_PAIRS = 300
ALIKE = 0.98  # from which sessions are simply pooled


def carry_over(fitted: Fitted, cells: Averages, people: Int[np.ndarray, " P"]) -> float | None:
    """From held-out people if any has two sessions, since a prior makes those that it has seen look unrelated."""
    for trials in (fitted.trials, [Trial(slice(None), fitted.prior)]):
        found, whole = _summed(trials, cells, people)
        if whole > 0:
            return 1.0 if found > ALIKE * whole else max(found / whole, 0.0)
    return None


def _summed(trials: Sequence[Trial], cells: Averages, people: Int[np.ndarray, " P"]) -> np.ndarray:
    total = np.zeros(2)
    for held, prior in trials:
        rows = np.arange(len(people))[held]
        rows = rows[order_by(people[rows])]
        pairs = np.flatnonzero(np.diff(people[rows]) == 0)[: MOST_PAIRS // len(trials)]
        if len(pairs):
            both_ways = np.append(pairs, pairs + 1), np.append(pairs + 1, pairs)
            total += _regression(prior, *(cells.take(rows[side]).stats for side in both_ways))
    return total


def _regression(prior: Prior, first: Stats, second: Stats) -> tuple[float, float]:
    classifier = Classifier(prior, whitened(prior), Scorer(Exact(prior.noise), GAUSSIAN))
    return regression(
        prior,
        first,
        second,
        lambda stats: anywhere.solve(classifier, stats, False, anywhere.ONE_COMPILATION).means,
    )
