"""Keeping mislabelled and mistracked tokens out of the prior, by the trust that enrolment would give them."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from jemap.core.prior import Prior
from jemap.core.token_model import GAUSSIAN, SITUATIONS
from jemap.core.trust import Referee, Screen, Suspects
from jemap.learn import moments, outliers
from jemap.learn.corpus import Batch, Corpus, reduce
from jemap.learn.noise import estimate_noise

ROUNDS = 2
LEAST_TRUST = 0.3
NOTICEABLE = 0.02  # the share of tokens that must look bad; the tails of a clean corpus lose fewer
# Before the token model is learned.
CAUTIOUS = GAUSSIAN._replace(freedom=np.array(5.0), sharpness=np.full(SITUATIONS, 0.7))

Sieve = Callable[[Batch], Batch]


def blanks(x: Float[np.ndarray, "N D"], zero: float) -> Float[np.ndarray, " D"]:
    """`zero` for each feature that is never near it, as a frequency is not: there it marks a lost value. Else NaN."""
    values = np.sort(np.where(x == zero, np.inf, x - zero)[:: 1 + len(x) // 4096], axis=0)
    measured, columns = np.isfinite(values).sum(0), np.arange(x.shape[1])
    least, middle = (values[(share * measured).astype(int), columns] for share in (0.002, 0.5))
    graded = (values[1:] > values[:-1]).sum(0) >= 20
    return np.where(
        graded & (least > 0.2 * middle) & (middle > 0) & (2 * measured > len(values)), zero, np.nan
    )


def sieve(sample: Batch, origins: Float[np.ndarray, "C D"]) -> Sieve:
    """What takes the bad tokens out of a batch, judging by the population alone, as a sample shows it."""
    if not outliers.is_graded(sample.x).all():
        return lambda batch: batch
    kept = np.ones(len(sample.x), bool)
    for _ in range(ROUNDS):
        prior = _rough_prior(sample.take(kept), origins)
        kept = _are_trusted(*(judges := (Screen.of(prior, CAUTIOUS), Referee.of(prior, CAUTIOUS))), sample)
        if 1 - kept.mean() < NOTICEABLE or not kept.any():
            return lambda batch: batch
    return lambda batch: batch.take(_are_trusted(*judges, batch))


def _rough_prior(sample: Batch, origins: Float[np.ndarray, "C D"]) -> Prior:
    cells = reduce(Corpus(lambda: [sample], int(sample.owners.max()) + 1, *origins.shape), origins)
    noise = estimate_noise(cells, "auto", False, sample.x.var(0))
    colour = np.linalg.cholesky(noise.pooled)
    whiten = np.linalg.inv(colour).T
    return moments.in_units(
        moments.classical(cells.transformed(whiten), noise.transformed(whiten).estimate), origins, colour
    )


def _are_trusted(screen: Screen, referee: Referee, batch: Batch) -> Bool[np.ndarray, " N"]:
    kept = screen.suspicion(batch.x, batch.labels) <= 1
    x, labels, *_ = batch.take(~kept)
    ones, each = np.ones(len(x)), np.arange(len(x))
    kept[~kept] = (
        referee.trust(
            Suspects(x, ones, ones, each, labels, each, np.zeros((len(x), 1 + x.shape[1])), 0 * ones)
        )
        > LEAST_TRUST
    )
    return kept
