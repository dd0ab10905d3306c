"""Learning the token model from speakers who were held out of a prior, by adapting to them as a user would."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import fdtrc, fdtri, logsumexp, softmax

from jemap.core.posterior import Posterior
from jemap.core.prior import Prior, whitened
from jemap.core.scoring import Classifier, Scorer, Table, scores
from jemap.core.stats import Stats, add_by
from jemap.core.token_model import GAUSSIAN, LABELLED, NEAREST, SITUATIONS, TokenModel, situation
from jemap.groups import Groups
from jemap.jobs import Known, Unlabelled, anywhere
from jemap.learn.corpus import Batch

MOST_SPEAKERS = 90
MOST_UNLABELLED = 36  # speakers
MOST_TESTED = 3000  # tokens in each situation
MOST_SCORES = 1 << 18  # likewise, tokens times classes
FREEDOMS = (5.0, 30.0, 1000.0)  # a later one must lower the log loss by 5%
SHARPNESS = 0.05, 1.5  # its bounds
STIFFNESS = 10.0  # of the penalty that holds the situations together, where errors are too few to tell
TAILS = np.geomspace(2.5, 1000, 40)
BACKGROUND = 0.002  # the share of ordinary tokens that are likelier to be of no class


class Tested(NamedTuple):
    """Held-out tokens, each scored by their speaker's adapted means."""

    distances: Float[np.ndarray, "N C"]
    log_det: Float[np.ndarray, "N C"]
    labels: Int[np.ndarray, " N"]
    situations: Float[np.ndarray, "N S"]

    @classmethod
    def joined(cls, parts: Iterable["Tested"]) -> "Tested":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def calibrate(trials: Sequence[tuple[Prior, Batch]], class_probs: Float[np.ndarray, " C"]) -> TokenModel:
    """Each trial is a prior, and tokens of speakers whom it has not seen."""
    features, each = trials[0][0].mean.shape[1], -(-MOST_SPEAKERS // len(trials))
    cases = [
        (
            Classifier(prior, whitened(prior), Scorer(Table.of(prior), GAUSSIAN)),
            _shuffled(_first(tokens, each)),
        )
        for prior, tokens in trials
    ]
    share = min(MOST_TESTED, MOST_SCORES // len(class_probs)) / len(cases)
    labelled = Tested.joined(part for case in cases for part in _with_labels(*case, share))
    model, loss = GAUSSIAN, np.inf
    for freedom in FREEDOMS:
        candidate, its_loss = _sharpened(
            GAUSSIAN._replace(freedom=np.array(freedom)), labelled, class_probs, features
        )
        if its_loss < 0.95 * loss:
            model, loss = candidate, its_loss
    model = _with_tails(model, labelled, features)
    unlabelled = [
        _without_labels(
            classifier, model, class_probs, _first(tokens, -(-MOST_UNLABELLED // len(cases))), share
        )
        for classifier, tokens in cases
    ]
    everything = Tested.joined([labelled, *unlabelled])
    return _with_tails(_sharpened(model, everything, class_probs, features)[0], everything, features)


def _first(tokens: Batch, speakers: int) -> Batch:
    """Numbered from 0."""
    owners = np.unique_inverse(tokens.owners).inverse_indices
    return tokens._replace(owners=owners).take(owners < speakers)


def _shuffled(tokens: Batch) -> Batch:
    """In a random order that no reordering or change of units alters."""
    order = np.lexsort([*tokens.x.T[2::-1], tokens.labels, tokens.owners])
    return tokens.take(np.random.default_rng(0).permutation(order))


def _turns(keys: Int[np.ndarray, " N"]) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """How many tokens of the same key come before each, and how many there are in all."""
    _, starts, sizes, order = Groups.of(keys)
    found = np.empty((2, len(keys)), np.intp)
    found[:, order] = np.arange(len(keys)) - np.repeat(starts, sizes), np.repeat(sizes, sizes)
    return found[0], found[1]


def _with_labels(classifier: Classifier, tokens: Batch, most: float) -> Iterator[Tested]:
    """No tokens; one of half of the classes; one of each; and up to five of each."""
    classes = len(classifier.prior.mean)
    turn, size = _turns(tokens.owners * classes + tokens.labels)
    said = _some_classes(tokens, classes, 0.5)
    trials = [(turn < 0, turn >= 0), ((turn == 0) & said, ~said), (turn == 0, turn > 0)]
    if np.median(size) > 2:
        trials.append((enrolled := turn < np.clip(size - 1, 1, 5), ~enrolled))
    for enrol, test in trials:
        if test.any():
            yield _tested(classifier, _stats(tokens, enrol, classes), 0.0, tokens.take(test), most)


def _without_labels(
    classifier: Classifier,
    model: TokenModel,
    class_probs: Float[np.ndarray, " C"],
    tokens: Batch,
    most: float,
) -> Tested:
    """Every other speaker gives tokens of only half of the classes. All are tested on all."""
    classes, turn = len(classifier.prior.mean), _turns(tokens.owners)[0]
    heard = tokens.take(
        (turn < 20 * min(classes, 25))
        & (_some_classes(tokens, classes, 0.5) | (tokens.owners % 2 == 0) | (turn == 0))
    )
    known = Known.of(Groups.of(heard.owners), _stats(tokens, turn < 0, classes), class_probs)
    guesser = classifier._replace(scorer=classifier.scorer._replace(tokens=model))
    unlabelled = Unlabelled(heard.x, each := np.ones(len(heard.x)), each)
    (counts, sums), worth, _ = anywhere.guess_labels(guesser, known, unlabelled, anywhere.ONE_COMPILATION)
    return _tested(
        classifier, Stats(worth[:, None] * counts, worth[:, None, None] * sums), np.inf, tokens, most
    )


def _some_classes(tokens: Batch, classes: int, share: float) -> Bool[np.ndarray, " N"]:
    order = np.random.default_rng(0).random((tokens.owners.max() + 1, classes)).argsort(1)
    return order[tokens.owners, tokens.labels] < share * classes


def _stats(tokens: Batch, chosen: Bool[np.ndarray, " N"], classes: int) -> Stats:
    (x, labels, owners, _), speakers = tokens.take(chosen), tokens.owners.max() + 1
    totals = add_by(
        np.zeros((speakers * classes, 1 + x.shape[1])),
        owners * classes + labels,
        np.column_stack([np.ones(len(x)), x]),
    )
    return Stats(totals[:, 0].reshape(speakers, -1), totals[:, 1:].reshape(speakers, classes, -1))


def _tested(classifier: Classifier, stats: Stats, guessed: float, tokens: Batch, most: float) -> Tested:
    rule, speakers, parts = classifier.scorer.rule, Groups.of(tokens.owners), []
    if stats.counts.any():
        means = anywhere.solve(classifier, stats, False, anywhere.ONE_COMPILATION).means
    else:
        means = np.broadcast_to(classifier.prior.mean, stats.sums.shape)
    for speaker, rows in zip(speakers.ids, np.split(speakers.order, speakers.starts[1:]), strict=True):
        counts, rows = stats.counts[speaker], rows[: 1 + int(most / len(speakers.ids))]
        predictive = rule.predictive(counts, Posterior(means[speaker], None))
        each = (np.tile(part, (len(rows), 1)) for part in (predictive.log_det, situation(counts, guessed)))
        parts.append(
            Tested(
                scores(rule, predictive, tokens.x[rows]).distance, next(each), tokens.labels[rows], next(each)
            )
        )
    return Tested.joined(parts)


def _sharpened(
    model: TokenModel, tested: Tested, class_probs: Float[np.ndarray, " C"], features: int
) -> tuple[TokenModel, float]:
    """The sharpness of least log loss, and that loss. It is convex, so a few of Newton's steps suffice."""
    distances, log_det, labels, situations = tested
    margins = model.scores(distances, log_det, features)
    margins -= margins[np.arange(len(labels)), labels][:, None]
    log_odds = np.log(class_probs + 1e-300) - np.log(class_probs[labels] + 1e-300)[:, None]
    differences = np.diff(np.eye(SITUATIONS), axis=0)
    # The neighbour of a few unlabelled tokens is a few labelled ones.
    differences[len(LABELLED) - 1] = np.eye(SITUATIONS)[len(LABELLED)] - np.eye(SITUATIONS)[1]
    penalty = STIFFNESS * (differences.T @ differences + np.eye(SITUATIONS) / SITUATIONS)
    sharpness = np.full(SITUATIONS, 0.3)
    for _ in range(7):
        found = softmax((situations @ sharpness)[:, None] * margins + log_odds, axis=1)
        mean = (found * margins).sum(1)
        variance = (found * margins**2).sum(1) - mean**2
        step = np.linalg.solve(
            situations.T * variance @ situations + penalty, mean @ situations + penalty @ (sharpness - 1)
        )
        sharpness = (sharpness - step).clip(sharpness / 2, 2 * sharpness).clip(*SHARPNESS)
    loss = logsumexp((situations @ sharpness)[:, None] * margins + log_odds, axis=1).sum()
    return model._replace(sharpness=sharpness), float(loss) + 1


def _with_tails(model: TokenModel, tested: Tested, features: int) -> TokenModel:
    """F distributions that have the distances' median and 98th percentile."""
    own, weights = (
        tested.distances[np.arange(len(tested.labels)), tested.labels],
        tested.situations + 1 / len(tested.labels),
    )
    spreads, tails = np.empty((2, SITUATIONS)), np.empty(2)
    for kind, distances in enumerate(np.maximum([own, tested.distances.min(1)], 1e-6) / features):
        typical = np.exp(np.log(distances) @ weights / weights.sum(0))
        middle, far = np.quantile(distances / (tested.situations @ typical), [0.5, 0.98])
        ratios = fdtri(features, TAILS, 0.98) / fdtri(features, TAILS, 0.5)
        tails[kind] = TAILS[np.abs(np.log(ratios * middle / far)).argmin()]
        spreads[kind] = typical * middle / fdtri(features, tails[kind], 0.5)
    # The odds of the background class grow as the square of a token's rarity.
    edge = fdtri(features, tails[NEAREST], 1 - BACKGROUND)
    steepness = 2 * np.log(BACKGROUND / fdtrc(features, tails[NEAREST], 1.01 * edge)) / np.log(1.01)
    return model._replace(
        spreads=spreads, tails=tails, edge=np.array(features * edge), steepness=np.array(steepness)
    )
