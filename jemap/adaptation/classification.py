"""Classifying tokens by their speakers' profiles, solving each speaker once."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from jemap.adaptation.evidence import Evidence
from jemap.core.decision import ANY_CLASS, Costs
from jemap.core.token_model import NEAREST, OWN
from jemap.groups import Groups
from jemap.jobs import anywhere
from jemap.population import Population
from jemap.tables import arrow
from jemap.tables.cells import Cells
from jemap.tables.inputs import check, describe
from jemap.tables.keys import distinct
from jemap.tables.loose import group_keys
from jemap.tables.spill import Regrouper, Shelf
from jemap.tables.tokens import Soft, Tokens


class Verdicts(NamedTuple):
    """What became of one batch of tokens."""

    predicted: pa.DictionaryArray  # null where the decision is "undecidable"
    probability: Float[np.ndarray, " N"]  # of the likeliest class
    surprise: Float[np.ndarray, " N"]  # see Profiles.surprise; NaN where there is no label
    known: Bool[np.ndarray, " N"]  # whether the speaker has a profile
    probabilities: Float[np.ndarray, "N C"] | None


class Encoded(NamedTuple):
    rows: Int[np.ndarray, " N"]  # of the speakers in the cells, or -1
    sessions: Float[np.ndarray, " N"]
    x: Float[np.ndarray, "N D+Q"]  # in the model's coordinates, and then the design
    labels: Int[np.ndarray, " N"]


def classify(model: Population, cells: Cells, tokens: Tokens, costs: Costs, probabilities: bool) -> Verdicts:
    """The verdicts on a batch in memory."""
    return _verdicts(model, *_judge(model, cells, costs, probabilities, _encode(model, cells, tokens)))


def surprise(model: Population, cells: Cells, tokens: Tokens) -> Float[np.ndarray, " N"]:
    encoded = _encode(model, cells, tokens)
    labels = np.where(encoded.labels < 0, np.int32(ANY_CLASS), encoded.labels)
    return _judge(model, cells, Costs(), False, encoded._replace(labels=labels))[2]


def classify_batches(
    model: Population, cells: Cells, batches: Iterable[Tokens], costs: Costs, probabilities: bool
) -> Iterator[Verdicts]:
    """The verdicts on each batch. A speaker's tokens may be anywhere, so all are read first."""
    known = len(cells.names)
    with closing(Shelf()) as shelf:
        regrouper = Regrouper(shelf)
        for index, tokens in enumerate(batches):
            rows, *columns = _encode(model, cells, tokens)
            # Unknown speakers all get the prior, but as one speaker they might not fit in memory.
            regrouper.add(np.where((rows < 0) | (rows >= known), known + index, rows), *columns)
        for group in map(Encoded._make, regrouper.groups()):
            group.rows[group.rows >= known] = -1
            regrouper.answer(*_judge(model, cells, costs, probabilities, group))
        for answers in regrouper.answers():
            yield _verdicts(model, *answers)


def classify_each(
    model: Population, batches: Iterable[tuple[Cells, Tokens]], costs: Costs, probabilities: bool
) -> Iterator[Verdicts]:
    """The same, where each batch brings its speakers' cells."""
    with closing(Shelf()) as shelf:
        kept = [
            list(map(shelf.put, _judge(model, cells, costs, probabilities, _encode(model, cells, tokens))))
            for cells, tokens in batches
        ]
        for answers in kept:
            yield _verdicts(model, *(column[:] for column in answers))


def _encode(model: Population, cells: Cells, tokens: Tokens) -> Encoded:
    check(tokens)
    x = model.project(model.rescale(tokens.x, describe(tokens)))
    x = np.column_stack([x, design]) if (design := model.design(tokens)).size else x
    labels = model.class_indices(None if isinstance(tokens.labels, Soft) else tokens.labels, len(x))
    sessions = group_keys(None if model.pools_sessions else tokens.sessions, len(x))
    with cells.lock:
        return Encoded(cells.find(tokens.speakers), sessions, x, labels.astype(np.int32, copy=False))


def _judge(
    model: Population, cells: Cells, costs: Costs, keep_probabilities: bool, tokens: Encoded
) -> list[np.ndarray]:
    """Decisions, top probabilities, surprise, known, all probabilities."""
    if np.isnan(tokens.x.sum()) and not (lacking := np.isnan(tokens.x).any(1)).all():
        # Only the tokens that lack features need leave the device.
        parts = [Encoded._make(column[rows] for column in tokens) for rows in (~lacking, lacking)]
        found, order = (
            [_judge(model, cells, costs, keep_probabilities, part) for part in parts],
            lacking.argsort(kind="stable"),
        )
        return [np.concatenate(columns)[order.argsort()] for columns in zip(*found, strict=True)]
    rows, sessions, x, labels = tokens
    groups = Groups.of(distinct(rows, sessions * (rows >= 0))[1] if sessions.any() else rows)
    first, columns = groups.order[groups.starts], cells.classes * keep_probabilities
    with cells.lock:
        evidence = Evidence.of(model, cells, np.unique(rows[first]))
        if (
            model.covariates
        ):  # a speaker's means go with the covariates in their profile, if they have any tokens
            heard = np.zeros(len(rows), bool)
            heard[groups.order] = np.repeat(evidence.has_tokens(rows[first]), groups.sizes)
            stored = np.pad(evidence.design(rows), [(0, 0), (x.shape[1] - cells.design, 0)])
            x = np.where(
                heard[:, None] & np.pad(model.covariates.of_speaker, (x.shape[1] - cells.design, 0)),
                stored,
                x,
            )
        known = evidence.known(groups._replace(ids=np.arange(len(first))), rows[first], sessions[first])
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
