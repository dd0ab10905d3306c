"""Fitting a dense prior: the centre, the hyperprior's strength, and then the marginal likelihood itself."""

from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float

from jemap.batching.place import Place
from jemap.batching.programs import fetch, one_off, program
from jemap.core.namespace import Array
from jemap.core.prior import Prior, block_diagonal, diagonal_blocks
from jemap.errors import JemapError
from jemap.learn import moments
from jemap.learn.centre import Centre, fit_centre
from jemap.learn.corpus import FOLDS
from jemap.learn.noise import Noise
from jemap.learn.objective import Hyperprior, Objective, Step
from jemap.learn.optimise import Fitted, Minimum, Trial, minimise
from jemap.learn.settings import Settings
from jemap.learn.speakers import Packed, Speakers, evidence_and_slope
from jemap.learn.strength import Frame, choose_strength, shrink
from jemap.learn.summary import Summary, pooled, summarise, typical_counts

CENTRE_PASSES = 4


class Start(NamedTuple):
    prior: Prior  # near the optimum
    passes: int  # that it took to find
    hyperprior: Hyperprior | None = None
    widening: float = 1.0  # of S0, which held-out speakers ask for
    trials: tuple[Trial, ...] = ()


def fit_dense(
    corpus: Packed, size: int, noise: Noise, origins: Float[np.ndarray, "C D"], settings: Settings
) -> Fitted:
    """On the corpus's first `size` speakers."""
    strength = settings.hyperprior
    cells, flops = corpus.cells, corpus.flops * size / len(corpus.cells.counts)
    in_batches = bool(strength) and flops > settings.full_pass_flops and size > 2 * settings.pilot_speakers
    pilot = settings.pilot_speakers if in_batches else size
    own = cells.take(slice(pilot))
    counts, shift = typical_counts(own), moments.shift(own, noise.estimate)
    centre = Centre.near(shift)
    prior = Prior(shift.mean, noise.estimate, centre.cov(origins + shift.mean, noise.estimate))
    if strength:
        start = _regularised(prior, centre, corpus, pilot, counts, origins, settings)
    else:
        start = _plain(_summary(prior, corpus, np.arange(pilot), counts)[1], prior.noise)

    settings.begin("maximising the marginal likelihood")
    objective = Objective.near(start.prior, noise, start.hyperprior, counts, pilot)
    tolerance, steps = (1e-4 * pilot * prior.mean.size, 100) if strength else (1e-6, 5000)
    maximise, speakers = (
        one_off(_maximise, corpus.numbers(5 if strength else 50)),
        corpus.speakers(np.arange(pilot)),
    )
    prior, value, converged, evaluations = fetch(maximise(objective, speakers, tolerance, steps))
    if not np.isfinite(value):
        raise JemapError("the likelihood is NaN where the fit starts; look for features with enormous values")
    if in_batches:
        objective = Objective.near(prior, noise, start.hyperprior, counts, size)
        prior = _by_mini_batches(objective, corpus, size, settings)
    if strength:
        prior = _widened(prior, cells.counts[:size], 1 + (start.widening - 1) * pilot / size)
    return Fitted(
        prior, bool(converged), start.passes + int(evaluations) + in_batches, objective.strength, start.trials
    )


def _maximise(objective: Objective, speakers: Speakers, tolerance: float, steps: int) -> Minimum:
    start = jax.tree.map(jnp.zeros_like, objective.scales)
    found = minimise(lambda step: objective.loss(step, speakers), start, tolerance, steps)
    return found._replace(point=objective.prior(found.point))


def _summary(
    prior: Prior, corpus: Packed, rows: np.ndarray, counts: Float[np.ndarray, " C"]
) -> tuple[float, Summary]:
    """One pass: the speakers' evidence, and their stand-in."""
    one_pass = one_off(evidence_and_slope, corpus.numbers(CENTRE_PASSES))
    value, slope = fetch(one_pass(prior, corpus.speakers(rows)))
    if not np.isfinite(value):
        raise JemapError("an iteration of the fit turned NaN; look for features with enormous values")
    return value, summarise(prior, counts, slope, len(rows))


def _regularised(
    prior: Prior,
    centre: Centre,
    corpus: Packed,
    pilot: int,
    counts: np.ndarray,
    origins: np.ndarray,
    settings: Settings,
) -> Start:
    """Fit the centre, and choose the hyperprior's strength."""
    given = None if isinstance(settings.hyperprior, str) else settings.hyperprior
    settings.begin("fitting the structured centre")
    folds = [np.arange(fold, pilot, FOLDS) for fold in range(min(FOLDS, pilot))]
    start, value, passes = centre, -np.inf, 0
    while passes < CENTRE_PASSES:
        passes += 1
        values, parts = zip(*(_summary(prior, corpus, fold, counts) for fold in folds), strict=True)
        whole, old, value = pooled(parts), value, sum(values)
        centre = fit_centre(centre, whole, origins, prior.noise)
        prior = Prior(whole.mean, prior.noise, centre.cov(origins + whole.mean, prior.noise))
        nearly_equal = np.abs(corpus.cells.counts[:pilot] / counts - 1).mean() < 0.05
        if nearly_equal or value - old < 0.02 * pilot * prior.mean.size:
            break

    def centre_from(summary: Summary) -> np.ndarray:
        refit = fit_centre(start if len(whole.moment) < 300 else centre, summary, origins, prior.noise)
        return refit.cov(origins + summary.mean, prior.noise)

    settings.begin("choosing the hyperprior's strength")
    # With too few speakers to hold any out, trust the centre, and allow for how little it rests on.
    few = (given or 10.0 * len(whole.moment), 1 + 2 / pilot, [prior.cov] * len(parts))
    strength, widening, covs = choose_strength(parts, centre_from, given) if pilot >= 2 * FOLDS else few
    trials = tuple(
        Trial(
            slice(fold, pilot, FOLDS),
            Prior(pooled(parts[:fold] + parts[fold + 1 :]).mean, prior.noise, widening * cov),
        )
        for fold, cov in enumerate(covs)
    )
    frame = Frame.of(prior.cov, whole.noise)
    cov = shrink(frame, frame.into @ whole.moment @ frame.into.T, strength / (strength + whole.speakers)).cov
    start_cov = frame.back @ cov @ frame.back.T
    return Start(prior._replace(cov=start_cov), passes, Hyperprior(prior.cov, strength), widening, trials)


def _plain(whole: Summary, noise: Float[np.ndarray, "C D D"]) -> Start:
    """The stand-in's maximum, kept off the boundary, where a square root has no gradient."""
    frame = Frame.of(whole.moment, whole.noise)
    variances = np.maximum(frame.variances - 1, 0.05)
    return Start(Prior(whole.mean, noise, frame.back * variances @ frame.back.T), passes=1)


def _by_mini_batches(objective: Objective, corpus: Packed, size: int, settings: Settings) -> Prior:
    """One pass of natural-gradient steps, each in proportion to its share of the speakers seen so far.

    That makes the result a running mean of the batches' own estimates, and nearly as good as a full fit.
    """
    # Ragged counts leave less curvature than the objective's scaling supposes, and call for longer steps.
    pilot = settings.pilot_speakers
    objective, point = Place.of().put((objective, jax.tree.map(np.zeros_like, objective.scales)))
    probe = corpus.speakers(np.arange(pilot, 3 * pilot // 2))
    nudged, slope, _ = _descend(objective, point, probe, 0.01)
    nudged_slope = _descend(objective, nudged, probe, 0.0)[1]
    before, after = (np.concatenate(fetch(one), axis=None) for one in (slope, nudged_slope))
    curvature = np.clip(before @ (before - after) / (0.01 * before @ before), 0.05, 1)

    batches = int(6 / curvature * np.log(size / pilot)) + 1
    for start, end in pairwise(np.unique(np.geomspace(pilot, size, batches + 1).round().astype(int))):
        settings.begin(f"mini-batches: {start:,} of {size:,} speakers")
        rate, some = float(1.5 / curvature * (end - start) / end), corpus.speakers(np.arange(start, end))
        point, _, prior = jax.block_until_ready(_descend(objective, point, some, rate))
    return fetch(prior)


@program
def _descend(
    objective: Objective, point: Step, some: Speakers, rate: Float[Array, ""]
) -> tuple[Step, Step, Prior]:
    """The next point, the gradient that led there, and the prior there."""
    slope, descent = jax.grad(objective.loss)(point, some), optax.sgd(rate)
    point = optax.apply_updates(point, descent.update(slope, descent.init(point))[0])
    return point, slope, objective.prior(point)


def _widened(prior: Prior, counts: Float[np.ndarray, "P C"], widening: float) -> Prior:
    """Allow for the error in the fitted prior itself, which is large for a class that few speakers said."""
    speakers = np.maximum(np.count_nonzero(counts, axis=0), 1)[:, None, None]
    counts_each = np.maximum(counts.sum(0), 1)[:, None, None] / speakers
    blocks = diagonal_blocks(prior.cov, len(prior.mean)) + prior.noise / counts_each
    doubt = block_diagonal(blocks * (1 / speakers - 1 / speakers.max()))
    return prior._replace(cov=widening * prior.cov + doubt)
