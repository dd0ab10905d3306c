"""A corpus, and its reduction to the statistics that the fit needs. No iteration touches a token."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jemap.core.stats import Stats, add_by
from jemap.distributed import ALONE, Team
from jemap.groups import Groups

FOLDS = 3
SAMPLE_NUMBERS = 2**24  # in the tokens from which outliers and the projection are learned
SAMPLE_SPEAKERS = 200  # at least this many share that sample
BATCH_NUMBERS = 2**22
CAP = 2.0  # times the tokens that four speakers in five have at most


class Batch(NamedTuple):
    x: Float[np.ndarray, "N D"]
    labels: Int[np.ndarray, " N"]
    owners: Int[np.ndarray, " N"]
    weights: Float[np.ndarray, " N"] | None = None  # which only `reduce` heeds

    def take(self, rows: np.ndarray | slice) -> "Batch":
        return Batch._make(None if column is None else column[rows] for column in self)


class Corpus(NamedTuple):
    """`batches` gives this process's share of the tokens, afresh at each call. Numbering is the whole team's."""

    batches: Callable[[], Iterable[Batch]]
    speakers: int
    classes: int
    features: int
    team: Team = ALONE
    zero: float = 0.0  # what a 0 in the input is, on the model's scale
    # Where each "speaker" is one session of a person: a number for that person.
    people: Int[np.ndarray, " P"] | None = None


class Averages(NamedTuple):
    """A cell is one speaker's tokens of one class. Speaker i is in fold i mod `FOLDS`."""

    counts: Float[np.ndarray, "P C"]
    offsets: Float[np.ndarray, "P C D"]  # the cell's average less its class's origin; zero if it is empty
    scatter: Float[np.ndarray, "F C D D"]  # of tokens about their cell's average, in each fold

    @property
    def repeats(self) -> Float[np.ndarray, "F C"]:
        """The degrees of freedom of `scatter`."""
        return np.stack([np.maximum(self.counts[fold::FOLDS] - 1, 0).sum(0) for fold in range(FOLDS)])

    @property
    def stats(self) -> Stats:
        return Stats(self.counts, self.counts[..., None] * self.offsets)

    def take(self, rows: np.ndarray | slice) -> "Averages":
        return self._replace(counts=self.counts[rows], offsets=self.offsets[rows])

    def transformed(self, matrix: Float[np.ndarray, "D D"]) -> "Averages":
        offsets = self.offsets.reshape(-1, len(matrix)) @ matrix
        return Averages(self.counts, offsets.reshape(self.offsets.shape), matrix.T @ self.scatter @ matrix)


class Survey(NamedTuple):
    """What a first pass finds."""

    tokens: Float[np.ndarray, " C"]
    origins: Float[np.ndarray, "C D"]  # each class's average
    counts: scipy.sparse.csr_array  # (P, C)
    totals: Float[np.ndarray, "P D"]  # each speaker's sum
    sample: Batch


def narrowed(corpus: Corpus, speakers: int, capped: bool) -> tuple[Corpus, int]:
    """At most `speakers` of the corpus, drawn at random and numbered in a random order.

    Any first few are then a fair sample, and so is each fold. The rest get the owner −1. If `capped`, a speaker
    with far more tokens than others keeps a random part of them. Also gives how many there were.
    """
    # The draw starts from an order by largest values, which no renaming, reordering or change of units alters.
    peaks = np.full((min(corpus.features, 3), corpus.speakers), -np.inf)
    sizes, tokens = np.zeros(corpus.speakers), np.zeros(corpus.classes)
    for batch in corpus.batches():
        np.add.at(sizes, batch.owners, 1.0)
        tokens += np.bincount(batch.labels, minlength=corpus.classes)
        for peak, feature in zip(peaks, batch.x.T, strict=False):
            np.maximum.at(peak, batch.owners, feature)
    (peaks,) = corpus.team.send(None, [peaks[None]], "drawing speakers")
    rank = np.empty(corpus.speakers, np.intp)
    rank[np.lexsort(peaks.max(0)[::-1])] = np.random.default_rng(0).permutation(corpus.speakers)
    people = corpus.people
    if people is not None:
        rank = _kept_together(rank, people)
        people = people[np.argsort(rank)[:speakers]]
    rank[rank >= speakers] = -1
    sizes, tokens = corpus.team.total((sizes, tokens))
    shares = (
        CAP * np.quantile(sizes, 0.8, method="lower").clip(min=corpus.classes) / sizes
        if capped
        else np.ones(len(sizes))
    )

    def batches() -> Iterator[Batch]:
        step = max(BATCH_NUMBERS // corpus.features, 1)
        for batch in corpus.batches():
            for start in range(0, len(batch.x), step):
                x, labels, owners, weights = batch.take(slice(start, start + step))
                part = Batch(
                    np.ascontiguousarray(x, np.float64), labels.astype(np.intp), rank[owners], weights
                )
                if shares.min() < 1:  # a rare class keeps its tokens
                    part = part.take(_luck(part) < np.maximum(shares[owners], 4 / tokens[labels]))
                yield part

    drawn = corpus._replace(batches=batches, speakers=min(speakers, corpus.speakers), people=people)
    return drawn, int(tokens.sum())


def _kept_together(rank: Int[np.ndarray, " P"], people: Int[np.ndarray, " P"]) -> Int[np.ndarray, " P"]:
    """With a person's sessions near each other and in one fold, as far as folds of one size allow."""
    luck = np.zeros(people.max() + 1, np.intp)
    np.maximum.at(luck, people, rank)
    # Their largest rank would put people of many sessions last.
    turn = np.random.default_rng(0).permutation(len(luck))[np.argsort(np.argsort(luck))]
    found = np.empty_like(rank)
    found[np.lexsort([rank, turn[people]])] = np.argsort(np.arange(len(rank)) % FOLDS, kind="stable")
    return found


def survey(corpus: Corpus) -> Survey:
    speakers, classes = corpus.speakers, corpus.classes
    tokens, sums = np.zeros(classes), np.zeros((classes, corpus.features))
    counts, totals = np.zeros(speakers * classes), np.zeros((speakers, corpus.features))
    sample = _Sample(corpus)
    for batch in corpus.batches():
        tokens += np.bincount(batch.labels, minlength=classes)
        add_by(sums, batch.labels, batch.x)
        batch = _chosen(batch)
        np.add.at(counts, batch.owners * classes + batch.labels, 1.0)
        add_by(totals, batch.owners, batch.x)
        sample.offer(batch)
    tokens, sums, counts, totals = corpus.team.total((tokens, sums, counts, totals))
    origins = sums / np.maximum(tokens, 1)[:, None]
    return Survey(
        tokens, origins, scipy.sparse.csr_array(counts.reshape(speakers, classes)), totals, sample.drawn()
    )


def reduce(
    corpus: Corpus, origins: Float[np.ndarray, "C D"], prepare: Callable[[Batch], Batch] = lambda b: b
) -> Averages:
    """Counts, averages and scatter of the tokens as `prepare` leaves them, in coordinates like `origins`'."""
    classes, features = origins.shape
    counts, sums = np.zeros(corpus.speakers * classes), np.zeros((corpus.speakers * classes, features))
    squares = np.zeros((FOLDS * classes, features, features))
    for batch in corpus.batches():
        x, labels, owners, weights = prepare(_chosen(batch))
        x = x - origins.take(labels, axis=0)
        np.add.at(counts, owners * classes + labels, 1.0 if weights is None else weights)
        add_by(sums, owners * classes + labels, x, weights)
        x = x if weights is None else x * np.sqrt(weights)[:, None]
        groups = Groups.of(owners % FOLDS * classes + labels)
        for group, rows in zip(
            groups.ids, np.split(x.take(groups.order, axis=0), groups.starts[1:]), strict=False
        ):
            squares[group] += rows.T @ rows
    counts, sums, squares = corpus.team.total((counts, sums, squares))
    counts, offsets = counts.reshape(-1, classes), sums.reshape(-1, classes, features)
    offsets /= np.maximum(counts, 1e-300)[..., None]
    scatter = squares.reshape(FOLDS, classes, features, features)
    for fold in range(FOLDS):
        scatter[fold] -= class_products(offsets[fold::FOLDS], counts[fold::FOLDS])
    return Averages(counts, offsets, scatter)


def class_products(
    values: Float[np.ndarray, "P C D"], weights: Float[np.ndarray, "P C"]
) -> Float[np.ndarray, "C D D"]:
    """Σ_s w v vᵀ for each class."""
    return (values * weights[..., None]).transpose(1, 2, 0) @ values.swapaxes(0, 1)


def _chosen(batch: Batch) -> Batch:
    return batch if (batch.owners >= 0).all() else batch.take(batch.owners >= 0)


def _luck(batch: Batch) -> Float[np.ndarray, " N"]:
    """A hash of each token, uniform in [0, 1)."""
    words = np.column_stack(
        [batch.x.view(np.uint32), batch.labels.astype(np.uint32), batch.owners.astype(np.uint32)]
    )
    mixed = words @ (np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1)
    # Copies of one token, as discrete features give, are numbered so that they are not all drawn together.
    order = np.argsort(mixed)
    mixed[order] += (np.arange(len(order)) - np.searchsorted(mixed[order], mixed[order])).astype(np.uint64)
    return ((mixed ^ mixed >> 32) * np.uint64(0x9E3779B97F4A7C15) >> 11) / 2**53


class _Sample:
    """A random sample of bounded size: whole speakers where they are many, and part of each where they are few.

    A token's luck is a hash of it, so the sample is the same however the rows are ordered or shared out.
    """

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.bar = corpus, np.inf
        self.size = max(min(SAMPLE_NUMBERS // corpus.features, 2**16), 8 * corpus.features)
        self.parts: list[tuple[np.ndarray, ...]] = []
        self.offer(Batch(np.empty((0, corpus.features)), np.empty(0, np.intp), np.empty(0, np.intp)))

    def offer(self, batch: Batch) -> None:
        batch = batch.take(batch.owners < self.bar)
        luck = _luck(batch)
        keys = np.maximum(batch.owners + luck, luck * min(SAMPLE_SPEAKERS, self.corpus.speakers))
        self.parts.append((keys[keys < self.bar], *batch.take(keys < self.bar)[:3]))
        if sum(len(part[0]) for part in self.parts) > 2 * self.size:
            self._cut(self._joined())

    def drawn(self) -> Batch:
        self._cut(self.corpus.team.send(None, self._joined(), "sampling tokens"))
        keys, *sample = self.parts[0]
        return Batch(*sample).take(np.argsort(keys))

    def _joined(self) -> tuple[np.ndarray, ...]:
        return tuple(np.concatenate(arrays) for arrays in zip(*self.parts, strict=True))

    def _cut(self, joined: Sequence[np.ndarray]) -> None:
        if len(joined[0]) > self.size:
            kept = np.argpartition(joined[0], self.size)[: self.size]
            joined = tuple(array[kept] for array in joined)
            self.bar = joined[0].max()
        self.parts = [tuple(joined)]
