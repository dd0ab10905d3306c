"""Who is held out, and which of their tokens enrol and which are tested.

`labels` and `owners` are each token's class and speaker, numbered in the order of their names as text.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

Codes = Int[np.ndarray, " N"]
Mask = Bool[np.ndarray, " N"]

FOLDS = 5
LONGEST_ENROLMENT = 4  # tokens a class, as in Lasry & Stern's experiment


class Trial(NamedTuple):
    """Speakers adapt to the tokens in `enrol`, and the tokens in `test` are then classified."""

    enrol: Mask
    test: Mask
    labelled: bool = True
    check_intervals: bool = False

    def within(self, rows: Mask) -> "Trial":
        return self._replace(enrol=self.enrol & rows, test=self.test & rows)


def held_out(owners: Codes, folds: int = FOLDS) -> list[Mask]:
    """The tokens of each fold: speaker i is in fold i mod `folds`."""
    return [owners % folds == fold for fold in range(min(folds, owners.max() + 1))]


def standard_tests(labels: Codes, owners: Codes) -> dict[str, list[Trial]]:
    """One token of each class, or of every other; every token, or those of two classes, unlabelled."""
    first = repetitions(labels, owners) == 0
    even = labels % 2 == 0
    everything = np.ones_like(first)
    ranks = np.random.default_rng(0).random((owners.max() + 1, labels.max() + 1)).argsort(1)
    few = ranks[owners, labels] < min(2, labels.max())
    return {
        "one_token": [Trial(first, ~first)],
        "unsaid": [Trial(first & said, ~said, check_intervals=True) for said in (even, ~even)],
        "unlabelled": [Trial(everything, everything, labelled=False)],
        "skewed": [Trial(few, everything, labelled=False)],
    }


def session_tests(labels: Codes, owners: Codes, sessions: Codes) -> dict[str, list[Trial]]:
    """The first session enrols and the second is tested, with none of its tokens or with one of each class."""
    fresh = (sessions == 1) & (repetitions(labels, 3 * owners + sessions.clip(max=2)) == 0)
    first, rest = sessions == 0, (sessions == 1) & ~fresh
    return {
        "next_session": [Trial(first, rest if rest.any() else fresh)],
        "next_one_token": [Trial(first | fresh, rest)],
    }


def in_first_session(trial: Trial, first: Mask) -> Trial:
    """A trial that was made from those tokens alone, among all."""
    enrol, test = np.zeros((2, len(first)), bool)
    enrol[first], test[first] = trial.enrol, trial.test
    return trial._replace(enrol=enrol, test=test)


def visits_of(owners: Codes, sessions: Codes) -> Codes:
    """How many other sessions of its speaker began before each token's own."""
    _, first, places, _ = np.unique_all(_cells(sessions, owners))
    order, visits = np.argsort(first), np.empty_like(first)
    visits[order] = _earlier_equals(owners[first[order]])
    return visits[places]


def growing_enrolment(labels: Codes, owners: Codes) -> dict[int, Trial]:
    """Trials with 1, 2, 4, ... tokens a speaker.

    All of them test the same tokens, so that their errors can be compared. The longest enrolment
    leaves the typical speaker at least half of their tokens to be tested on.
    """
    longest = min(int(np.median(np.bincount(owners))) // 2, LONGEST_ENROLMENT * (int(labels.max()) + 1))
    sizes = sorted({min(2**doubling, longest) for doubling in range(longest.bit_length() + 1)} - {0})
    turn = turns(labels, owners)
    return {size: Trial(turn < size, turn >= longest) for size in sizes}


def turns(labels: Codes, owners: Codes, seed: int = 0) -> Codes:
    """When each token is said, if every speaker goes round their classes in an order of their own."""
    cells, cell = np.unique(_cells(labels, owners), return_inverse=True)
    luck = np.random.default_rng(seed).permutation(len(cells))[cell]
    order = np.argsort(repetitions(labels, owners) * len(cells) + luck)
    turn = np.empty_like(order)
    turn[order] = _earlier_equals(owners[order])
    return turn


def repetitions(labels: Codes, owners: Codes) -> Codes:
    """How many tokens of the same speaker and class come before each token."""
    return _earlier_equals(_cells(labels, owners))


def sample(labels: Codes, owners: Codes, most_speakers: int, most_tokens: int) -> Mask:
    """Speakers drawn at random, and the same share of their tokens of every class: the first ones."""
    keep = np.random.default_rng(0).permutation(owners.max() + 1)[owners] < most_speakers
    cells = _cells(labels[keep], owners[keep])
    _, cell, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    # Two tokens a cell are the fewest that tell a speaker's mean from the noise about it.
    keep[keep] = _earlier_equals(cells) < np.maximum(np.rint(sizes * most_tokens / len(cells)), 2)[cell]
    return keep


def _cells(labels: Codes, owners: Codes) -> Codes:
    return owners.astype(np.int64) * (int(labels.max()) + 1) + labels


def _earlier_equals(keys: Codes) -> Codes:
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    earlier = np.empty_like(order)
    earlier[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return earlier
