"""Classifying tokens by their speakers' profiles, solving each speaker once."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from jemap.core.decision import Costs, Judged
from jemap.core.scoring import require_scored
from jemap.groups import Groups
from jemap.jobs import Known, host
from jemap.population import Population
from jemap.tables import arrow
from jemap.tables.cells import Cells
from jemap.tables.inputs import check, describe
from jemap.tables.spill import Regrouper, Shelf
from jemap.tables.tokens import Soft, Tokens


class Verdicts(NamedTuple):
    """What became of one batch of tokens."""

    predicted: pa.DictionaryArray  # null where the decision is "undecidable"
    probability: Float[np.ndarray, " N"]  # of the likeliest class
    surprise: Float[np.ndarray, " N"]  # see Profiles.surprise; NaN where there is no label
    known: Bool[np.ndarray, " N"]  # whether the speaker has a profile
    probabilities: Float[np.ndarray, "N C"] | None


def classify(model: Population, cells: Cells, tokens: Tokens, costs: Costs, probabilities: bool) -> Verdicts:
    """The verdicts on a batch in memory."""
    return _verdicts(model, *_judge(model, cells, costs, probabilities, *_encode(model, cells, tokens)))


def classify_batches(
    model: Population, cells: Cells, batches: Iterable[Tokens], costs: Costs, probabilities: bool
) -> Iterator[Verdicts]:
    """The verdicts on each batch. A speaker's tokens may be anywhere, so all are read first."""
    known = len(cells.names)
    with closing(Shelf()) as shelf:
        regrouper = Regrouper(shelf)
        for index, tokens in enumerate(batches):
            rows, x, labels = _encode(model, cells, tokens)
            # Unknown speakers all get the prior, but as one speaker they might not fit in memory.
            regrouper.add(np.where((rows < 0) | (rows >= known), known + index, rows), x, labels)
        for rows, x, labels in regrouper.groups():
            rows[rows >= known] = -1
            regrouper.answer(*_judge(model, cells, costs, probabilities, rows, x, labels))
        for answers in regrouper.answers():
            yield _verdicts(model, *answers)


def _encode(model: Population, cells: Cells, tokens: Tokens) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    check(tokens)
    x = model.project(model.rescale(tokens.x, describe(tokens)))
    labels = model.class_indices(None if isinstance(tokens.labels, Soft) else tokens.labels, len(x))
    with cells.lock:
        return cells.find(tokens.speakers), x, labels.astype(np.int32, copy=False)


def _judge(
    model: Population,
    cells: Cells,
    costs: Costs,
    keep_probabilities: bool,
    rows: Int[np.ndarray, " N"],
    x: Float[np.ndarray, "N D"],
    labels: Int[np.ndarray, " N"],
) -> list[np.ndarray]:
    """Decisions, top probabilities, squared distances from the labels' means, known, all probabilities."""
    known = Known(Groups.of(rows), cells.counts, partial(cells.stats, projection=model.projection))
    size, speakers, classifier = len(x), known.speakers.ids, model.classifier
    judged = Judged(
        np.empty(size, np.int32),
        np.empty(size),
        np.empty(size),
        np.empty((size, cells.classes * keep_probabilities)),
    )
    with cells.lock:
        small = host.is_small(model.prior, len(speakers), size, classifier.rule.exact)
        if small and host.is_precise(model.whitened, cells.counts(speakers)):
            host.classify(classifier, model.whitened, known, x, labels, costs, judged)
        else:
            from jemap.jobs import tokens as device  # which imports JAX

            device.classify(classifier, known, x, labels, costs, judged)
    require_scored(judged.probability)
    return [*judged[:3], rows >= 0, judged.probabilities]


def _verdicts(model: Population, *answers: np.ndarray) -> Verdicts:
    decisions, top, surprise, known, kept = answers
    if not np.isnan(surprise).all():
        from scipy.special import chdtrc

        surprise = chdtrc(model.prior.mean.shape[1], np.maximum(surprise, 0))
    decided = decisions < len(model.classes)
    predicted = pa.DictionaryArray.from_arrays(arrow.from_numpy(decisions * decided, decided), model.labels)
    return Verdicts(predicted, top, surprise, known, kept if kept.shape[1] else None)
