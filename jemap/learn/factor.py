"""Fitting the factor form directly, with no CD×CD matrix: S0 = U Uᵀ + class blocks."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.arrays import log_evidence
from jemap.batching.pieces import Spread, padded
from jemap.batching.place import Place
from jemap.batching.programs import fetch, one_off
from jemap.core.prior import Prior
from jemap.learn import moments
from jemap.learn.corpus import Averages
from jemap.learn.loadings import Loadings, fit_loadings, principal_components, regression
from jemap.learn.optimise import Fitted, Trial
from jemap.learn.settings import Settings
from jemap.solvers.base import Work

SHIFT_SHARES = (0.0, 0.05, 0.2, 0.5, 0.8, 1.0)
MOST_SPEAKERS = 20_000
BLOCK_SPEAKERS = 2000  # that settle a D×D covariance
WORTH_DOUBLING = 1e-3  # nats for each coordinate of a held-out average


def training_count(speakers: int) -> int:
    """The speakers after these are held out."""
    return speakers - min(speakers // 5, 200)


def score(prior: Prior, cells: Averages) -> float:
    """The log evidence of the held-out speakers, for each coordinate of their averages."""
    held = cells.take(slice(training_count(len(cells.counts)), None))
    coordinates = np.count_nonzero(held.counts) * held.offsets.shape[-1]
    return float(log_evidence(prior, *held.stats).sum()) / max(coordinates, 1)


class Choice(NamedTuple):
    rank: int
    share: float  # of a plain speaker shift, which is blended in
    score: float = -np.inf
    passes: int = 0
    trials: tuple[Trial, ...] = ()


class FactorProblem(NamedTuple):
    """A corpus, made ready for fits of any rank."""

    cells: Averages
    noise: Float[np.ndarray, "C D D"]
    eigenvoices: bool  # whether the class blocks are zero
    regression: Float[np.ndarray, "C Q"]
    start: Loadings  # of the highest rank
    resident: Any  # the counts and the whitened averages, on the device

    @classmethod
    def of(
        cls, cells: Averages, noise: np.ndarray, origins: np.ndarray, settings: Settings
    ) -> "FactorProblem":
        counts, offsets, _ = cells.take(slice(MOST_SPEAKERS))
        whitened = (offsets.swapaxes(0, 1) @ np.linalg.inv(np.linalg.cholesky(noise)).mT).swapaxes(0, 1)
        seen, eigenvoices = training_count(len(cells.counts)), settings.structure == "eigenvoices"
        rank = max(min(seen - 1, origins.size, int((2**25 / len(origins)) ** 0.5), settings.ranks[-1]), 1)
        start = principal_components(counts[:seen], whitened[:seen], rank, 0.0 if eigenvoices else 0.3)
        resident = Place.of().put((padded(counts), padded(whitened)))
        return cls(cells, noise, eigenvoices, regression(origins), start, resident)


def choose(problem: FactorProblem, settings: Settings) -> Choice:
    """The rank and the share under which held-out speakers are likeliest."""
    cells, most = problem.cells, problem.start.loadings.shape[-1]
    if (seen := training_count(len(cells.counts))) == len(cells.counts):
        return Choice(min(settings.ranks[0], most), 0.0 if problem.eigenvoices else 0.8)
    best, passes = Choice(0, 0.0), 0
    for rank in sorted({min(rank, most) for rank in settings.ranks[0 if problem.eigenvoices else 2 :]}):
        settings.begin(f"fitting a factor prior of rank {rank}")
        fitted = _factors(problem, rank, seen)
        passes += fitted.passes
        if (found := score(fitted.prior, cells)) < best.score + WORTH_DOUBLING:
            break
        best, prior = Choice(rank, 0.0, found), fitted.prior
    if not problem.eigenvoices:
        shift = _shift(problem, seen)
        for share in SHIFT_SHARES[1:]:
            if (found := score(_blend(prior, shift, share), cells)) < best.score:
                break
            best = best._replace(share=share, score=found)
        prior = _blend(prior, shift, best.share)
    return best._replace(passes=passes, trials=(Trial(slice(seen, None), prior),))


def fit_factors(problem: FactorProblem, choice: Choice) -> Fitted:
    """On all the speakers."""
    speakers, share = len(problem.cells.counts), choice.share
    prior, converged, passes, *_ = _factors(problem, choice.rank, speakers)
    prior = _blend(prior, _shift(problem, speakers), share) if share else prior
    return Fitted(
        prior, converged, choice.passes + passes, speakers * share / max(1 - share, 1e-3), choice.trials
    )


def _shift(problem: FactorProblem, speakers: int) -> Prior:
    cells = problem.cells.take(slice(min(speakers, BLOCK_SPEAKERS)))
    return moments.shift(cells, problem.noise).prior(problem.noise)


def _factors(problem: FactorProblem, rank: int, speakers: int) -> Fitted:
    """On the first `speakers`."""
    cells, noise, eigenvoices, smooth, start, resident = problem
    speakers, colour, rows = min(speakers, MOST_SPEAKERS), np.linalg.cholesky(noise), len(resident[0])
    spread = Spread.over(Place.of(), rows, Work(max(start.mean.size, 4 * rank**2), together=16))
    tolerance = 2e-4 * int(np.count_nonzero(cells.counts[:speakers])) * noise.shape[-1]
    fit = one_off(fit_loadings, 10 * rows * (start.mean.size + rank**2))
    state, converged, passes = fetch(
        fit(start.leading(rank), resident, speakers, smooth, colour, tolerance, spread)
    )
    fitted = Prior((colour @ state.mean[..., None])[..., 0], noise, None, colour @ state.loadings, 0 * noise)
    if not eigenvoices:
        fitted = fitted._replace(
            residual=_blocks(fitted, state, cells.take(slice(min(speakers, BLOCK_SPEAKERS))))
        )
    return Fitted(fitted, bool(converged), int(passes))


def _blocks(prior: Prior, state: Loadings, cells: Averages) -> Float[np.ndarray, "C D D"]:
    """Full class blocks at last: their size from EM, and their shape from what the loadings leave over."""
    (_, features, rank), noise = prior.loadings.shape, prior.noise
    left, weights = cells.offsets - prior.mean, cells.counts / (1 + cells.counts * state.tau)
    pulled = np.tensordot(weights[..., None] * left, np.linalg.solve(noise, prior.loadings), 2)
    latent = np.linalg.solve(np.eye(rank) + np.tensordot(weights, state.products, 1), pulled[..., None])
    left -= np.tensordot(latent[..., 0], prior.loadings, (1, 2))
    blocks = moments.class_blocks(left, cells.counts, noise, pull=10)
    # The loadings' own uncertainty is variance too, for a speaker whom they were not fitted on.
    wanted = state.tau + (np.linalg.trace(state.products) - (state.loadings**2).sum((1, 2))) / features
    seen = np.linalg.trace(np.linalg.solve(noise, blocks)) / features
    blocks *= np.minimum(1, wanted / np.maximum(seen, 1e-12))[:, None, None]
    return blocks + np.maximum(wanted - seen, 0)[:, None, None] * noise


def _blend(one: Prior, other: Prior, share: float) -> Prior:
    """The factor form's hyperprior: S0 is a weighted mean of the two."""
    parts = [
        np.sqrt(weight) * prior.loadings for weight, prior in ((1 - share, one), (share, other)) if weight
    ]
    residual = (1 - share) * one.residual + share * other.residual
    return one._replace(loadings=np.concatenate(parts, -1), residual=residual)
