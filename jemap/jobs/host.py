"""The core on NumPy, a speaker at a time: for a job too small to repay a device, and for a forked process."""

from collections.abc import Iterator
from functools import reduce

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
    classifier: Classifier, known: Known, tokens: Unlabelled, run: soft_labels.Run, into: Guessed
) -> None:
    _, form, scorer = classifier

    def tally(guess: soft_labels.Guess, pieces: list[Rows], values: np.ndarray) -> Stats:
        with np.errstate(over="ignore", invalid="ignore"):
            parts = [
                soft_labels.tally(scorer, guess, *(column[some] for column in (*tokens[:3], values)))
                for some in pieces
            ]
        return reduce(Stats.plus, parts)

    for row, (ids, before, pieces) in enumerate(_each_speaker(known, form)):
        guessed, (class_probs,) = before.times(0), known.class_probs(ids)
        for step in range(run.rounds):
            stats = before.plus(guessed.times(soft_labels.worth(guessed.counts, run.most[step])))
            means = posterior(form, stats, False).means if stats.counts.any() else form.mean
            guess = soft_labels.believe(scorer, run, step, guessed, stats, means, class_probs)
            guessed = tally(guess, pieces, tokens.x)
        into.counts[row], into.sums[row] = guessed
        if tokens.values.size:
            into.values[row] = tally(guess, pieces, tokens.values).sums


def _each_speaker(known: Known, form: Whitened) -> Iterator[tuple[Rows, Stats, list[Rows]]]:
    """Their id, what is known of them, and their tokens a few at a time."""
    step = 1 + SCORES_AT_ONCE // form.mean.size
    for speaker in range(len(known.speakers.ids)):
        ids, _, tokens = known.speakers.part(slice(speaker, speaker + 1))
        (counts,), (sums,) = known.stats(ids)
        yield ids, Stats(counts, sums), np.split(tokens, range(step, len(tokens), step))
