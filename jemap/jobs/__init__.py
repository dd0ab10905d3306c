"""Whole jobs: `core` and a solver under `vmap`, as one compiled program that `batching` feeds; or on NumPy alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.core.stats import Stats
from jemap.groups import Groups, Rows


class Known(NamedTuple):
    """A job's speakers, and what is known of them by their ids. It is gathered a few speakers at a time."""

    speakers: Groups
    counts: Callable[[Rows], Float[np.ndarray, "P C"]]
    stats: Callable[[Rows], Stats]
