"""Whole jobs: `core` and a solver under `vmap`, as one compiled program that `batching` feeds; or on NumPy alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jemap.core.stats import Stats
from jemap.groups import Groups, Rows


class Known(NamedTuple):
    """A job's speakers, and what is known of them by their ids. It is gathered a few speakers at a time."""

    speakers: Groups
    counts: Callable[[Rows], Float[np.ndarray, "P C"]]
    stats: Callable[[Rows], Stats]
    guessed: Callable[[Rows], Float[np.ndarray, " P"]]  # how much of the counts had no label
    class_probs: Callable[[Rows], Float[np.ndarray, "P C"]]

    @classmethod
    def of(cls, speakers: Groups, stats: Stats, class_probs: Float[np.ndarray, "*P C"]) -> "Known":
        """Where the ids are rows of `stats`."""
        return cls(
            speakers,
            stats.counts.__getitem__,
            stats.take,
            np.zeros(len(stats.counts)).__getitem__,
            np.broadcast_to(class_probs, stats.counts.shape).__getitem__,
        )


class Unlabelled(NamedTuple):
    x: Float[np.ndarray, "N D"]
    weights: Float[np.ndarray, " N"]
    sizes: Float[np.ndarray, " N"]  # how many tokens each row is the average of

    def are_plain(self, features: int) -> bool:
        """Whether they have no covariates and lack no feature, as the device needs."""
        return self.x.shape[1] == features and not np.isnan(self.x.sum())


class Guessed(NamedTuple):
    """What EM made of each speaker's unlabelled tokens."""

    stats: Stats
    worth: Float[np.ndarray, " P"]  # of one of them
    even: Bool[np.ndarray, " P"]  # whether it is the run that expects all classes
