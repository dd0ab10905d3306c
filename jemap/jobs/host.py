"""The core on NumPy, a speaker at a time: for a job too small to repay a device, and for a forked process."""

import numpy as np
from jaxtyping import Float

from jemap.core.decision import Costs, Judged, judge
from jemap.core.posterior import Posterior, posterior
from jemap.core.prior import Prior, Whitened
from jemap.core.scoring import Classifier
from jemap.core.stats import Stats
from jemap.groups import Rows
from jemap.jobs import Known
from jemap.threads import is_forked

SMALL_JOB = 1e8  # flops, which take about as long as one call of a compiled program
PER_SPEAKER = 2.5e7  # that Python's own work on a speaker is worth
SCORES_AT_ONCE = 1 << 18
MOST_INFORMATION = 1e6  # a count times a whitened prior variance; beyond it the plain equations lose digits


def is_small(prior: Prior, speakers: int, tokens: int, variances: bool) -> bool:
    size, features = prior.mean.size, prior.mean.shape[1]
    solving = (
        size**3 * (3 if variances else 1)
        if prior.cov is not None
        else 6 * size * sum(prior.loadings.shape[1:]) ** 2
    )
    return (
        is_forked() or speakers * (solving + PER_SPEAKER) + tokens * size * (2 * features + 100) < SMALL_JOB
    )


def is_precise(form: Whitened, counts: Float[np.ndarray, "P C"]) -> bool:
    if form.cov is None:
        widest = (np.linalg.diagonal(form.residual) + (form.loadings**2).sum(-1)).max()
    else:
        widest = form.cov.diagonal().max()
    return bool(counts.max(initial=0) * widest < MOST_INFORMATION)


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
    form: Whitened,
    known: Known,
    x: Float[np.ndarray, "N D"],
    labels: Rows,
    costs: Costs,
    into: Judged,
) -> None:
    rule, step = classifier.rule, 1 + SCORES_AT_ONCE // form.mean.size
    for speaker in range(len(known.speakers.ids)):
        ids, _, tokens = known.speakers.part(slice(speaker, speaker + 1))
        (counts,), (sums,) = known.stats(ids)
        predictive = rule.predictive(counts, posterior(form, Stats(counts, sums), rule.exact))
        for some in np.split(tokens, range(step, len(tokens), step)):
            with np.errstate(over="ignore"):
                found = judge(rule, classifier.class_probs, costs, predictive, x[some], labels[some])
            into.put(some, found.keeping(into.probabilities.shape[1]))
