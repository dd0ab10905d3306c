"""Each job as its callers see it: on NumPy if it is small, and otherwise on the device, which imports JAX."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jemap.core import soft_labels
from jemap.core.decision import Costs, Judged
from jemap.core.posterior import Posterior
from jemap.core.scoring import Classifier, require_scored
from jemap.core.stats import Stats
from jemap.groups import Rows
from jemap.jobs import Guessed, Known, Unlabelled, host
from jemap.threads import is_forked, serial_blas

ONE_CALL = 1e8  # flops that take about as long as one call of a compiled program
ONE_COMPILATION = 3e10
PER_SOLVE = 1e7  # that Python's own work on a speaker is worth
MOST_INFORMATION = (
    1e6  # a count times a whitened prior variance, beyond which the plain equations lose digits
)


def solve(classifier: Classifier, stats: Stats, variances: bool, budget: float = ONE_CALL) -> Posterior:
    if _on_host(classifier, len(stats.counts), 0, variances, budget, lambda: stats.counts):
        with serial_blas():
            return host.solve(classifier.form, stats, variances)
    from jemap.arrays import adapt

    return adapt(classifier.prior, *stats, variances=variances)


def classify(
    classifier: Classifier,
    known: Known,
    x: Float[np.ndarray, "N D"],
    labels: Rows,
    costs: Costs,
    columns: int,
) -> Judged:
    """Judge tokens that are in the model's coordinates, keeping so many `columns` of their probabilities."""
    judged = Judged(
        np.empty(len(x), np.int32), np.empty(len(x)), np.empty(len(x)), np.empty((len(x), columns))
    )
    ids, exact = known.speakers.ids, classifier.scorer.rule.exact
    if np.isnan(x.sum()) or _on_host(
        classifier, len(ids), len(x), exact, ONE_CALL, lambda: known.counts(ids)
    ):
        with serial_blas():
            host.classify(classifier, known, x, labels, costs, judged)
    else:
        from jemap.jobs import tokens

        tokens.classify(classifier, known, x, labels, costs, judged)
    require_scored(judged.probability)
    return judged


def guess_labels(
    classifier: Classifier, known: Known, tokens: Unlabelled, budget: float = 20 * ONE_CALL
) -> Guessed:
    """Each speaker's fractional counts. The classifier scores by a table."""
    found = _run(classifier, known, tokens, soft_labels.FEW_CLASSES, budget)
    worth, class_probs = soft_labels.worth(found.counts, 1.0), known.class_probs(known.speakers.ids)
    evenness = soft_labels.evenness(class_probs, found.counts)
    even = np.zeros(len(worth), bool)
    if len(tried := np.flatnonzero(evenness > soft_labels.MAYBE_EVEN)):
        some = known._replace(speakers=known.speakers.only(tried))
        again = _run(classifier, some, tokens, soft_labels.ALL_CLASSES, budget)
        plainly = soft_labels.evenness(class_probs[tried], again.counts) > soft_labels.PLAINLY_EVEN
        kept = plainly | (evenness[tried] > soft_labels.EVEN)
        worth[tried[kept]], even[tried[kept]] = 1, True
        for whole, part in zip(found, again, strict=True):
            whole[tried[kept]] = part[kept]
    return Guessed(found, worth, even)


def _run(
    classifier: Classifier, known: Known, tokens: Unlabelled, run: soft_labels.Run, budget: float
) -> Stats:
    (ids, _, sizes, _), shape, rounds = known.speakers, classifier.prior.mean.shape, len(run.most)
    found = Stats(np.empty((len(ids), shape[0])), np.empty((len(ids), *shape)))
    if not tokens.are_plain(shape[1]) or _on_host(
        classifier, len(ids), int(sizes.sum()), False, budget / rounds, lambda: known.counts(ids)
    ):
        with serial_blas():
            host.guess_labels(classifier, known, tokens, run, found)
    else:
        from jemap.jobs import tokens as device

        device.guess_labels(classifier, known, tokens, run, found)
    require_scored(found.counts)
    return found


def _on_host(
    classifier: Classifier,
    solves: int,
    tokens: int,
    variances: bool,
    budget: float,
    counts: Callable[[], np.ndarray],
) -> bool:
    form, size = classifier.form, classifier.form.mean.size
    each = (
        6 * size * sum(form.loadings.shape[1:]) ** 2
        if form.cov is None
        else size**3 * (3 if variances else 1)
    )
    solving, scoring = solves * (each + PER_SOLVE), tokens * size * (2 * form.mean.shape[1] + 100)
    alone = solves == 1 and solving + scoring < ONE_COMPILATION  # a service must never wait for a compiler
    if solving + scoring > budget and not alone and not is_forked():
        return False
    widths = (
        form.cov.diagonal()
        if form.cov is not None
        else np.linalg.diagonal(form.residual) + (form.loadings**2).sum(-1)
    )
    return bool(counts().max(initial=0) * widths.max() < MOST_INFORMATION)
