"""Learning the prior from a corpus, by marginal likelihood. docs/model.md explains the steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.arrays import log_evidence
from jemap.batching.programs import computing
from jemap.core.prior import Prior
from jemap.core.token_model import GAUSSIAN, TokenModel
from jemap.errors import JemapError
from jemap.learn import cleaning, factor, moments, outliers
from jemap.learn.calibration import calibrate
from jemap.learn.carry_over import carry_over
from jemap.learn.corpus import FOLDS, Averages, Batch, Corpus, narrowed, reduce, survey
from jemap.learn.dense import fit_dense
from jemap.learn.noise import Noise, estimate_noise, without_fold
from jemap.learn.optimise import Fitted, Trial
from jemap.learn.projection import MOST_AXES, Projection, learn_projection
from jemap.learn.settings import Settings
from jemap.learn.speakers import Packed
from jemap.report import Report

__all__ = ["Batch", "Corpus", "Fit", "Settings", "check_size", "learn", "log_likelihood"]

MAX_CLASSES, MAX_FEATURES, MAX_MEANS = 20_000, 8192, 8_000_000
CELL_NUMBERS = 2**27  # a fit draws as many speakers as have this many numbers in their class averages,
MOST_SPEAKERS = 250_000  # and no more than this
WORTH_DENSE = 5e-3  # nats for each coordinate of a held-out average
_BROKEN = "an iteration of the fit turned NaN; look for features with enormous values"


class Fit(NamedTuple):
    prior: Prior
    projection: Float[np.ndarray, "D E"] | None  # the prior is over x @ projection
    frequencies: Float[np.ndarray, " C"]
    report: Report
    token_model: TokenModel | None  # None for plain maximum likelihood
    carry_over: float | None  # None if nobody has two sessions


def check_size(classes: int, features: int) -> None:
    if classes > MAX_CLASSES:
        raise JemapError(
            f"there are over {MAX_CLASSES:,} classes, which is the limit. Is the right column the label?"
        )
    if features > MAX_FEATURES:
        raise JemapError(f"there are {features:,} features, and the limit is {MAX_FEATURES:,}")
    if classes * features > MAX_MEANS:
        raise JemapError(f"{classes:,} classes times {features:,} features passes the limit of {MAX_MEANS:,}")


def learn(corpus: Corpus, settings: Settings) -> Fit:
    check_size(corpus.classes, corpus.features)
    speakers = corpus.speakers if corpus.people is None else len(np.unique(corpus.people))
    if speakers < 2:
        raise JemapError("learning how speakers differ takes at least 2 speakers, and these tokens have 1")
    notes, plain = [], settings.plain
    each = max(corpus.classes * min(corpus.features, MOST_AXES), 2 * corpus.features)
    drawn, tokens = narrowed(corpus, min(MOST_SPEAKERS, max(CELL_NUMBERS // each, 50)), capped=not plain)
    if drawn.speakers < corpus.speakers:
        what = "speakers" if corpus.people is None else "sessions"
        notes.append(f"fitted on a random {drawn.speakers:,} of the {corpus.speakers:,} {what}")

    with computing(), _numerically():
        settings.begin("reducing the tokens")
        first = survey(drawn)
        _check_classes(first.tokens)
        frequencies = first.tokens / first.tokens.sum()
        if thinned := tokens - int(first.tokens.sum()):
            notes.append(f"tokens were left out so that no speaker outweighs the others: {thinned:,}")
        tokens_as_seen = (
            GAUSSIAN if plain else GAUSSIAN._replace(blanks=cleaning.blanks(first.sample.x, corpus.zero))
        )
        sample = first.sample.take(~tokens_as_seen.has_blank(first.sample.x))
        fences = [] if plain else outliers.fences(first._replace(sample=sample))
        sample = sample.take(outliers.inside(fences, sample))
        origins = outliers.class_means(sample, first.origins)
        projection = learn_projection(
            sample, origins, not plain or origins.size > settings.max_dense, settings.tracks
        )
        # Machines that round differently could turn an axis round, so all take process 0's.
        origins, *matrices = corpus.team.first([origins, *projection])
        projection = Projection(*matrices)

        origins, projected = projection(origins), projection.unflattered(sample)
        sieve = cleaning.sieve(projected, origins) if fences else lambda batch: batch

        used: list[int] = []

        def prepare(batch: Batch) -> Batch:
            kept = outliers.inside(fences, batch) & ~tokens_as_seen.has_blank(batch.x)
            batch = sieve(projection.unflattered(batch if kept.all() else batch.take(kept)))
            used.append(len(batch.x))
            return batch

        cells = reduce(drawn, origins, prepare)
        if left_out := int(first.counts.sum() - corpus.team.total([np.array(float(sum(used)))])[0]):
            notes.append(f"tokens far from their class were left out of the prior: {left_out:,}")
        if projection.matrix is not None:
            notes.append(_describe(projection.matrix))
        found = estimate_noise(cells, settings.noise, plain, projection(sample.x).var(0))
        if found.assumed:
            notes.append("hardly any speaker repeats a class, so the token noise was assumed, not measured")

        # The fit works where the pooled noise is the identity, and so does not depend on the features' units.
        colour = np.linalg.cholesky(found.pooled)
        whiten = np.linalg.inv(colour).T
        cells = cells.transformed(whiten)
        fitted = _fit(cells, found := found.transformed(whiten), origins @ whiten, settings)
        prior, token_model = _checked(moments.in_units(fitted.prior, origins, colour)), None
        carried = None if drawn.people is None else carry_over(fitted, cells, drawn.people)
        if drawn.people is not None and carried is None:
            notes.append("no speaker has two sessions, so the model will pool a speaker's sessions")
        if not (plain or settings.calibrated):
            token_model = tokens_as_seen
        elif not plain:
            settings.begin("calibrating on held-out speakers")
            trials = _held_out(fitted, cells, found, sieve(projected))
            token_model = calibrate(
                [(moments.in_units(one, origins, colour), held) for one, held in trials], frequencies
            )
            token_model = TokenModel(*corpus.team.first(token_model._replace(blanks=tokens_as_seen.blanks)))
    size = speakers, tokens
    own = Report(fitted.converged, fitted.passes, float(fitted.strength), *size, tuple(notes))
    (*facts, told), carried = corpus.team.gather([own, carried], "reporting")[0]
    prior, report = Prior(*corpus.team.first(prior)), Report._make([*facts, tuple(told)])
    return Fit(prior, projection.matrix, frequencies, report, token_model, carried)


def log_likelihood(prior: Prior, tokens: Batch) -> float:
    """Of every token, with the speakers' means integrated out: the averages' evidence, and the scatter about them."""
    cells = reduce(Corpus(lambda: [tokens], int(tokens.owners.max()) + 1, *prior.mean.shape), prior.mean)
    counts, features = cells.counts, prior.mean.shape[1]
    evidence = log_evidence(prior._replace(mean=0 * prior.mean), *cells.stats).sum()
    scatter = (np.linalg.inv(prior.noise) * cells.scatter).sum()
    log_det = cells.repeats.sum(0) @ np.linalg.slogdet(2 * np.pi * prior.noise)[1]
    return float(evidence - (scatter + log_det + features * np.log(counts[counts > 0]).sum()) / 2)


def _fit(cells: Averages, noise: Noise, origins: np.ndarray, settings: Settings) -> Fitted:
    structure, hyperprior = settings.structure, settings.hyperprior
    if structure in ("map", "shift"):
        method = (
            moments.classical if structure == "map" else lambda *given: moments.shift(*given).prior(given[1])
        )
        others = [
            np.arange(len(cells.counts)) % FOLDS != fold for fold in range(min(FOLDS, len(cells.counts)))
        ]
        trials = (
            Trial(slice(fold, None, FOLDS), method(cells.take(rest), noise.estimate))
            for fold, rest in enumerate(others)
        )
        return Fitted(method(cells, noise.estimate), trials=tuple(trials))
    speakers, cost = len(cells.counts), np.inf
    if structure == "full" and origins.size <= settings.max_dense:
        everyone = Packed(cells)
        # The fewer classes a speaker says, the more passes it takes.
        heard = np.mean(cells.counts > 0).clip(min=0.03)
        cost = everyone.flops * min(1, settings.pilot_speakers / speakers) / heard
        if cost < settings.dense_is_cheap or hyperprior != "auto":
            return fit_dense(everyone, speakers, noise, origins, settings)
    elif structure == "full" and hyperprior != "auto":
        raise JemapError(
            f"classes times features is {origins.size:,}; above {settings.max_dense:,} the prior takes "
            'the factor form, which needs hyperprior="auto"'
        )
    problem = factor.FactorProblem.of(cells, noise.estimate, origins, settings)
    choice = factor.choose(problem, settings)
    if cost < settings.dense_is_hopeless:
        seen = min(factor.training_count(speakers), 2 * settings.pilot_speakers)
        trial = fit_dense(everyone, seen, noise, origins, settings)
        if factor.score(trial.prior, cells) > choice.score + WORTH_DENSE:
            return fit_dense(everyone, speakers, noise, origins, settings)
    settings.begin(f"fitting a factor prior of rank {choice.rank} on all speakers")
    return factor.fit_factors(problem, choice)


def _held_out(fitted: Fitted, cells: Averages, noise: Noise, sample: Batch) -> list[tuple[Prior, Batch]]:
    """The sample lacks the held-out speakers only where speakers are so many that a prior cannot flatter them."""
    found = []
    for held, prior in fitted.trials:
        if len((theirs := sample.take(np.isin(sample.owners, np.arange(len(cells.counts))[held]))).x):
            own_noise = without_fold(noise, cells, held.start).estimate if held.step == FOLDS else prior.noise
            found.append((prior._replace(noise=own_noise), theirs))
    return found or [(fitted.prior, sample)]


@contextmanager
def _numerically() -> Iterator[None]:
    try:
        yield
    except np.linalg.LinAlgError as error:
        raise JemapError(_BROKEN) from error


def _checked(prior: Prior) -> Prior:
    if not all(np.isfinite(part).all() for part in prior if part is not None):
        raise JemapError(_BROKEN)
    if prior.cov is None:
        return Prior.factor(prior.mean, prior.loadings, prior.residual, prior.noise)
    return Prior.dense(prior.mean, prior.cov, prior.noise)


def _describe(projection: Float[np.ndarray, "D E"]) -> str:
    features, kept = projection.shape
    if np.isin(projection, (0, 1)).all():
        return f"{features - kept} of the {features} features are constant or follow from the others, and are not used"
    return f"the {features} features are projected to {kept}"


def _check_classes(tokens: Float[np.ndarray, " C"]) -> None:
    if (tokens == 1).sum() > max(tokens.sum() / 2, 10):
        raise JemapError(
            f"{(tokens == 1).sum():,} of the {len(tokens):,} classes have a single token. "
            "Is the right column the label?"
        )
