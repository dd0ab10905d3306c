"""The core on NumPy, a speaker at a time: for a job too small to repay a device, and for a forked process."""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
from jaxtyping import Float

from jemap.core import soft_labels
from jemap.core.decision import Costs, Judged, judge
from jemap.core.posterior import Posterior, posterior
from jemap.core.prior import Whitened
from jemap.core.scoring import Classifier
from jemap.core.stats import Stats
from jemap.groups import Rows
from jemap.jobs import Guessed, Known, Unlabelled

SCORES_AT_ONCE = 1 << 18


def solve(form: Whitened, stats: Stats, variances: bool) -> Posterior:
    shape = stats.sums.shape
    means, blocks = np.empty(shape), np.empty((*shape, shape[-1])) if variances else None
    for row, one in enumerate(map(Stats, *stats)):
        means[row], own = posterior(form, one, variances)
        if blocks is not None:
            blocks[row] = own
    return Posterior(means, blocks)


def classify(
    classifier: Classifier,
    known: Known,
    x: Float[np.ndarray, "N D"],
    labels: Rows,
    costs: Costs,
    into: Judged,
) -> None:
    _, form, scorer = classifier
    for ids, stats, pieces in _each_speaker(known, form):
        predictive = scorer.rule.predictive(stats.counts, posterior(form, stats, scorer.rule.exact))
        speaker = (
            predictive,
            scorer.tokens.temper(stats.counts, known.guessed(ids)[0]),
            known.class_probs(ids)[0],
        )
        for some in pieces:
            with np.errstate(over="ignore", invalid="ignore"):
                into.put(
                    some,
                    judge(scorer, costs, speaker, x[some], labels[some]).keeping(into.probabilities.shape[1]),
                )


def guess_labels(
    classifier: Classifier, known: Known, tokens: Unlabelled, run: soft_labels.Run, into: Stats
) -> None:
    scorer, plain = classifier.scorer, tokens.are_plain(classifier.prior.mean.shape[1])
    for row, (ids, before, pieces) in enumerate(_each_speaker(known, classifier.form)):
        guessed, (class_probs,) = before.times(0), known.class_probs(ids)
        for step in range(run.rounds):
            means, guess = _believed(classifier, run, step, before, guessed, class_probs)
            tally = (
                partial(soft_labels.tally, scorer, guess)
                if plain
                else partial(soft_labels.tally_adjusted, scorer, guess, means)
            )
            with np.errstate(over="ignore", invalid="ignore"):
                guessed = reduce(Stats.plus, (tally(*(column[some] for column in tokens)) for some in pieces))
        into.counts[row], into.sums[row] = guessed


def shares(
    classifier: Classifier, known: Known, tokens: Unlabelled, found: Guessed
) -> Iterator[Iterator[tuple[Rows, Float[np.ndarray, "T C"]]]]:
    """For each speaker, their tokens a few at a time, and each one's share of each class after one more round."""

    def shared(guess: soft_labels.Guess, some: Rows) -> tuple[Rows, np.ndarray]:
        with np.errstate(over="ignore", invalid="ignore"):
            return some, soft_labels.shares(classifier.scorer, guess, *(column[some] for column in tokens))

    for row, (ids, before, pieces) in enumerate(_each_speaker(known, classifier.form)):
        run = soft_labels.ALL_CLASSES if found.even[row] else soft_labels.FEW_CLASSES
        guessed = Stats(found.stats.counts[row], found.stats.sums[row])
        guess = _believed(classifier, run, run.rounds - 1, before, guessed, known.class_probs(ids)[0])[1]
        yield map(partial(shared, guess), pieces)


def _believed(
    classifier: Classifier,
    run: soft_labels.Run,
    step: int,
    before: Stats,
    guessed: Stats,
    class_probs: np.ndarray,
) -> tuple[Float[np.ndarray, "C D"], soft_labels.Guess]:
    stats, form = (
        before.plus(guessed.times(soft_labels.worth(guessed.counts, run.most[step]))),
        classifier.form,
    )
    means = posterior(form, stats, False).means if stats.counts.any() else form.mean
    return means, soft_labels.believe(classifier.scorer, run, step, guessed, stats, means, class_probs)


def _each_speaker(known: Known, form: Whitened) -> Iterator[tuple[Rows, Stats, list[Rows]]]:
    """Their id, what is known of them, and their tokens a few at a time."""
    step = 1 + SCORES_AT_ONCE // form.mean.size
    for speaker in range(len(known.speakers.ids)):
        ids, _, tokens = known.speakers.part(slice(speaker, speaker + 1))
        (counts,), (sums,) = known.stats(ids)
        yield ids, Stats(counts, sums), np.split(tokens, range(step, len(tokens), step))
