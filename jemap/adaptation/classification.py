"""Classifying tokens by their speakers' profiles, solving each speaker once."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from jemap.adaptation.weighing import Evidence
from jemap.core.decision import ANY_CLASS, Costs
from jemap.core.token_model import NEAREST, OWN
from jemap.groups import Groups
from jemap.jobs import anywhere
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


def surprise(model: Population, cells: Cells, tokens: Tokens) -> Float[np.ndarray, " N"]:
    rows, x, labels = _encode(model, cells, tokens)
    return _judge(model, cells, Costs(), False, rows, x, np.where(labels < 0, np.int32(ANY_CLASS), labels))[2]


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
    """Decisions, top probabilities, surprise, known, all probabilities."""
    speakers, columns = Groups.of(rows), cells.classes * keep_probabilities
    with cells.lock:
        known = Evidence.of(model, cells, speakers.ids).known(speakers)
        decisions, top, distances, kept = anywhere.classify(
            model.classifier, known, x, labels, costs, columns
        )
    return [decisions, top, _surprise(model, distances, labels), rows >= 0, kept]


def _surprise(
    model: Population, distances: Float[np.ndarray, " N"], labels: Int[np.ndarray, " N"]
) -> np.ndarray:
    if np.isnan(distances).all():
        return distances
    from scipy.special import chdtrc, fdtrc

    features = model.prior.mean.shape[1]
    if model.token_model is None:
        return chdtrc(features, distances)
    return fdtrc(features, model.token_model.tails[np.where(labels < 0, NEAREST, OWN)], distances / features)


def _verdicts(model: Population, *answers: np.ndarray) -> Verdicts:
    decisions, top, surprise, known, kept = answers
    decided = decisions < len(model.classes)
    predicted = pa.DictionaryArray.from_arrays(arrow.from_numpy(decisions * decided, decided), model.labels)
    return Verdicts(predicted, top, surprise, known, kept if kept.shape[1] else None)
