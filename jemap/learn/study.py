"""Fitting where tokens have covariates or words, or lack features: each is taken out in turn with the prior."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.core import missing
from jemap.core.prior import Prior, whitened
from jemap.core.scoring import Classifier, Exact, Scorer
from jemap.core.stats import Stats, add_by, offsets_of_design, word_weights
from jemap.core.token_model import GAUSSIAN
from jemap.core.trust import tail_weight
from jemap.errors import JemapError
from jemap.jobs import anywhere
from jemap.learn import Fit, learn, moments
from jemap.learn.corpus import Batch, Corpus
from jemap.learn.effects import Terms, estimate, require_room
from jemap.learn.settings import Settings
from jemap.tables.covariates import Covariate, Effects
from jemap.tables.keys import distinct, patterns
from jemap.tables.scales import mixes, project
from jemap.threads import serial_blas

MOST_ROUGH_ROUNDS = 15
MOST_PLAIN_ROUNDS = 30
FEWEST_WORDS = 10  # degrees of freedom, both between words and within them
LARGEST_WORD_SHARE = 0.9


class Study(NamedTuple):
    tokens: Batch  # NaN where a feature is missing
    words: Float[np.ndarray, " N"]  # a key for each, or 0
    design: Float[np.ndarray, "N Q"]
    covariates: Sequence[Covariate]


class Studied(NamedTuple):
    fit: Fit
    effects: Effects | None
    word_share: float | None


def learn_study(study: Study, corpus: Corpus, settings: Settings) -> Studied:
    """The `corpus` gives the sizes. A rough prior gives the first effects, weights and values for what is missing."""
    tokens, words, design, covariates = study
    people = np.unique_inverse(
        tokens.owners if corpus.people is None else corpus.people[tokens.owners]
    ).inverse_indices
    terms = (
        Terms.of(covariates, design, tokens._replace(owners=people), tokens.owners, corpus.classes)
        if covariates
        else None
    )

    def fitted(batch: Batch, how: Settings) -> Fit:
        return learn(corpus._replace(batches=lambda: [batch], features=batch.x.shape[1]), how)

    def with_effects(prior: Prior, whole: Batch) -> tuple[Prior, Effects | None, np.ndarray]:
        if terms is None:
            return prior, None, np.zeros_like(whole.x)
        with serial_blas():
            mean, found = estimate(prior, whole._replace(owners=people), terms, settings.plain)
        return prior._replace(mean=mean), found, offsets_of_design(found.offsets, terms.design, tokens.labels)

    rough, filled = replace(settings, structure="shift", calibrated=False), _roughly_filled(tokens)
    first = fit = fitted(tokens._replace(x=filled), rough)
    require_room(covariates, fit.prior.mean.size)
    # From here on the features are the first fit's coordinates. Where those mix features, nothing is missing.
    x = filled if first.projection is None else filled @ first.projection
    seen = x if mixes(first.projection) else project(tokens.x, first.projection)
    stages = [rough] * _rough_rounds(tokens._replace(x=seen))
    stages += [settings] * (MOST_PLAIN_ROUNDS if settings.plain and terms and not stages else 1)
    share, weights, offsets = None, np.ones(len(x)), np.zeros_like(x)
    random = np.random.default_rng(1)
    for how in [*stages, None]:
        adjusted, before = tokens._replace(x=x - offsets, weights=weights), offsets
        trust = np.ones(len(x)) if settings.plain else _trust(fit.prior, adjusted)
        prior, found, offsets = with_effects(fit.prior, tokens._replace(x=x, weights=trust * weights))
        if how is None or (fit.report.iterations and np.abs((offsets - before) / x.std(0)).max() < 1e-6):
            break
        x = offsets + _drawn(prior, tokens._replace(x=seen - offsets), random)
        if not settings.plain:
            share = _word_share(prior, tokens._replace(x=x - offsets).take(trust > 0.5), words[trust > 0.5])
            weights = word_weights(share or 0, words, distinct(*tokens[1:3], words)[1], np.ones(len(x)))
        # A projection flatters the tokens that it was learned from, unless the fit makes it again.
        given = filled if terms is None and mixes(first.projection) else x - offsets
        fit = fitted(tokens._replace(x=given, weights=weights if share else None), how)
        if fit.projection is not None and given is not filled:
            raise JemapError(
                "the covariates account for all the variation of a feature; is it among them too?"
            )
    prior, unheard = _allowing_for_unheard(prior, tokens._replace(x=seen))
    notes = tuple(
        dict.fromkeys(
            [*(note for note in first.report.notes if "features" in note), *fit.report.notes, *unheard]
        )
    )
    token_model = (
        fit.token_model and first.token_model and fit.token_model._replace(blanks=first.token_model.blanks)
    )
    report = fit.report._replace(notes=notes)
    return Studied(
        fit._replace(prior=prior, projection=first.projection, report=report, token_model=token_model),
        found,
        share,
    )


def _allowing_for_unheard(prior: Prior, tokens: Batch) -> tuple[Prior, list[str]]:
    """Where no token of a class has a feature, its mean is as doubtful as the feature varies over all tokens."""
    heard = add_by(np.zeros(prior.mean.shape), tokens.labels, 1.0 * ~np.isnan(tokens.x))
    labels, features = np.nonzero(heard == 0)
    if not len(labels):
        return prior, []
    loadings = np.zeros((*heard.shape, len(labels)))
    loadings[labels, features, np.arange(len(labels))] = np.nanstd(tokens.x, axis=0)[features]
    note = f"classes that never have some feature, whose means in it are a guess: {len(set(labels))}"
    return missing.widened(prior, loadings), [note]


def _rough_rounds(tokens: Batch) -> int:
    """Of drawing what is missing. Each leaves as much of the first guess's error as is missing, and 3% may stay."""
    sizes = np.bincount(tokens.labels)[:, None]
    lacking = add_by(np.zeros((len(sizes), tokens.x.shape[1])), tokens.labels, 1.0 * np.isnan(tokens.x))
    share = np.clip((lacking / np.maximum(sizes, 1)).max(), 0.01, 0.99)
    return min(int(np.log(0.03) / np.log(share)), MOST_ROUGH_ROUNDS)


def _roughly_filled(tokens: Batch) -> Float[np.ndarray, "N D"]:
    """With the class's mean, the speaker's shift and noise, in each feature by itself."""
    known = ~np.isnan(tokens.x)

    def means_by(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        size = groups.max() + 1, values.shape[1]
        sums, counts = (add_by(np.zeros(size), groups, part) for part in (np.nan_to_num(values), 1.0 * known))
        return (sums / np.maximum(counts, 1))[groups]

    if known.all():
        return tokens.x
    expected = np.nanmean(tokens.x, axis=0)
    for groups in (tokens.labels, tokens.owners):
        expected = expected + means_by(groups, tokens.x - expected)
    noise = np.nanstd(tokens.x - expected, axis=0) * np.random.default_rng(0).normal(size=known.shape)
    return np.where(known, tokens.x, expected + noise)


def _drawn(prior: Prior, tokens: Batch, random: np.random.Generator) -> Float[np.ndarray, "N D"]:
    """With what is missing drawn from its posterior: a draw from the prior, corrected by what was seen."""
    x = tokens.x.copy()
    rows = np.flatnonzero(np.isin(tokens.owners, tokens.owners[np.isnan(x).any(1)]))
    if not len(rows):
        return x
    labels, (speakers, owners) = tokens.labels[rows], np.unique_inverse(tokens.owners[rows])
    draws = _draw_means(prior, len(speakers), random)[owners, labels]
    for label, root in enumerate(np.linalg.cholesky(prior.noise)):
        draws[labels == label] += random.normal(size=((labels == label).sum(), len(root))) @ root.T
    first, cells = distinct(owners, labels, patterns(x[rows]))
    sums = add_by(np.zeros((len(first), x.shape[1])), cells, x[rows] - draws + prior.mean[labels])
    heard = missing.Information(
        np.zeros((len(speakers), *prior.noise.shape)), np.zeros((len(speakers), *prior.mean.shape))
    )
    heard.hear(prior, owners[first], labels[first], 1.0 * np.bincount(cells), sums)
    x[rows] = missing.completed(
        x[rows], labels, draws + missing.solve(prior, heard)[owners, labels], prior.noise
    )
    return x


def _draw_means(prior: Prior, speakers: int, random: np.random.Generator) -> Float[np.ndarray, "P C D"]:
    form = whitened(prior)
    shared = moments.root(form.cov).reshape(*prior.mean.shape, -1) if form.cov is not None else form.loadings
    offsets = shared @ random.normal(size=(shared.shape[-1], speakers))
    if form.cov is None:
        offsets += np.stack(list(map(moments.root, form.residual))) @ random.normal(size=offsets.shape)
    return prior.mean + (form.colour @ offsets).transpose(2, 0, 1)


def _whitened(
    prior: Prior, x: Float[np.ndarray, "N D"], labels: Int[np.ndarray, " N"]
) -> Float[np.ndarray, "N D"]:
    found = np.empty_like(x)
    for label, whiten in enumerate(whitened(prior).whiten):
        found[labels == label] = x[labels == label] @ whiten.T
    return found


def _trust(prior: Prior, tokens: Batch) -> Float[np.ndarray, " N"]:
    """Less than one for a token that is far from its speaker's mean."""
    (x, labels, owners, weights), (classes, features) = tokens, prior.mean.shape
    classifier, trust = (
        Classifier(prior, whitened(prior), Scorer(Exact(prior.noise), GAUSSIAN)),
        np.ones(len(x)),
    )
    for _ in range(2):
        totals = np.zeros(((owners.max() + 1) * classes, 1 + features))
        add_by(
            totals,
            owners * classes + labels,
            np.column_stack([np.ones(len(x)), x]),
            trust if weights is None else trust * weights,
        )
        stats = Stats(totals[:, 0].reshape(-1, classes), totals[:, 1:].reshape(-1, classes, features))
        means = anywhere.solve(classifier, stats, False, anywhere.ONE_COMPILATION).means
        trust = tail_weight((_whitened(prior, x - means[owners, labels], labels) ** 2).sum(1), features)
    return trust


def _word_share(prior: Prior, tokens: Batch, words: Float[np.ndarray, " N"]) -> float | None:
    """ρ, by the analysis of variance of words within each speaker's class. None if the corpus cannot show it."""
    tokens, words = tokens.take(words != 0), words[words != 0]
    x = _whitened(prior, tokens.x - prior.mean[tokens.labels], tokens.labels)
    (_, cells), (_, groups) = distinct(*tokens[1:3]), distinct(*tokens[1:3], words)
    sizes = [np.bincount(places) for places in (cells, groups)]
    between, within = len(sizes[1]) - len(sizes[0]), len(x) - len(sizes[1])
    if min(between, within) < FEWEST_WORDS:
        return None
    of_cells, of_words = (
        (x**2).sum() - (add_by(np.zeros((len(size), x.shape[1])), places, x) ** 2 / size[:, None]).sum()
        for places, size in zip((cells, groups), sizes, strict=True)
    )
    rest = of_words / within
    word = (of_cells - (len(x) - len(sizes[0])) * rest) / (
        len(x) - (sizes[1][groups] / sizes[0][cells]).sum()
    )
    return float(np.clip(word / (word + rest), 0, LARGEST_WORD_SHARE))
