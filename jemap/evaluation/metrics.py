"""From what happened to each tested token, to the figures that are reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

LEVEL = 0.9  # of every interval
REJECTED_SHARES = (0.0, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3)
CALIBRATION_BINS = 10


class Outcome(NamedTuple):
    """One entry for each tested token."""

    owners: Int[np.ndarray, " N"]
    wrong: Bool[np.ndarray, " N"]
    confidence: Float[np.ndarray, " N"]  # the probability given to the chosen class
    inside: Float[np.ndarray, " N"]  # the share of coordinates within their intervals; NaN if not measured
    loss: Float[np.ndarray, " N"]  # minus the log probability of the true class; NaN if the model lacks it

    @classmethod
    def join(cls, parts: Sequence["Outcome"]) -> "Outcome":
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))


@dataclass(frozen=True)
class Rejection:
    """The `error` among the tokens kept when the least sure share is `rejected`, as `reject=cost` does."""

    rejected: float
    error: float
    cost: float


@dataclass(frozen=True)
class Band:
    """The tokens whose chosen class had a like probability: their share, its mean, and how often it was right."""

    share: float
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Score:
    """How one method did in one test. Errors and shares are fractions of 1."""

    tested: int
    error: float
    error_low: float
    error_high: float
    standard_error: float
    speakers_better: float
    speakers_worse: float
    confidence: float
    calibration_error: float
    coverage: float | None
    rejection: tuple[Rejection, ...]
    log_loss: float | None = None  # in nats a token
    reliability: tuple[Band, ...] = ()


def score(outcome: Outcome, unadapted: Outcome) -> Score:
    """Sum up `outcome`, beside what happened to the same tokens with no adaptation."""
    _, owners, tested = np.unique(outcome.owners, return_inverse=True, return_counts=True)
    errors = np.bincount(owners, outcome.wrong)
    errors_before = np.bincount(owners, unadapted.wrong)
    low, high = error_interval(errors, tested)
    inside, loss = (values[~np.isnan(values)] for values in (outcome.inside, outcome.loss))
    bands = reliability(outcome.wrong, outcome.confidence)
    return Score(
        tested=len(owners),
        error=float(outcome.wrong.mean()),
        error_low=low,
        error_high=high,
        standard_error=standard_error(errors, tested),
        speakers_better=float(np.mean(errors < errors_before)),
        speakers_worse=float(np.mean(errors > errors_before)),
        confidence=float(outcome.confidence.mean()),
        calibration_error=sum(band.share * abs(band.confidence - band.accuracy) for band in bands),
        coverage=float(inside.mean()) if len(inside) else None,
        rejection=rejection_curve(outcome.wrong, outcome.confidence),
        log_loss=float(loss.mean()) if len(loss) else None,
        reliability=bands,
    )


def standard_error(errors: Float[np.ndarray, " P"], tested: Int[np.ndarray, " P"]) -> float:
    """Of the pooled error. Speakers are the independent draws, since one speaker's errors go together."""
    speakers, total = len(tested), tested.sum()
    surplus = errors - tested * errors.sum() / total
    return float(np.sqrt(surplus @ surplus * speakers / max(speakers - 1, 1)) / total)


def error_interval(errors: Float[np.ndarray, " P"], tested: Int[np.ndarray, " P"]) -> tuple[float, float]:
    """Wilson's interval, for as many independent tokens as would give the same standard error.

    Unlike error ± t × standard error, it stays within [0, 1] and has a width when no token was wrong.
    """
    if len(tested) < 2:
        return 0.0, 1.0
    error = errors.sum() / tested.sum()
    binomial, variance = error * (1 - error), standard_error(errors, tested) ** 2
    independent = min(binomial / variance, tested.sum()) if variance else tested.sum()
    pull = stdtrit(len(tested) - 1, (1 + LEVEL) / 2) ** 2 / independent
    centre = (error + pull / 2) / (1 + pull)
    reach = np.sqrt(pull * binomial + pull**2 / 4) / (1 + pull)
    return float(np.clip(centre - reach, 0, error)), float(np.clip(centre + reach, error, 1))


def reliability(wrong: Bool[np.ndarray, " N"], confidence: Float[np.ndarray, " N"]) -> tuple[Band, ...]:
    """In equal bands of confidence, less the empty ones."""
    bands = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    members = (bands == band for band in np.unique(bands))
    return tuple(
        Band(float(some.mean()), float(confidence[some].mean()), float(1 - wrong[some].mean()))
        for some in members
    )


def rejection_curve(
    wrong: Bool[np.ndarray, " N"], confidence: Float[np.ndarray, " N"]
) -> tuple[Rejection, ...]:
    surest_first = np.argsort(-confidence, kind="stable")
    errors = np.cumsum(wrong[surest_first])
    kept = [len(wrong) - round(share * len(wrong)) for share in REJECTED_SHARES]
    return tuple(
        Rejection(share, float(errors[n - 1] / n), float(1 - confidence[surest_first[n - 1]]))
        for share, n in zip(REJECTED_SHARES, kept, strict=True)
    )
