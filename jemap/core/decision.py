"""Deciding at least expected cost, with the option of declining (Backhausen's eq. 12)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.core.namespace import Array, namespace


class Costs(NamedTuple):
    """A table of the cost of each decision for each true class. Without one, every error costs 1."""

    table: Float[Array, "decisions C"] | None = None
    reject: Float[Array, ""] | float = np.inf  # the cost of declining, where there is no table

    def decide(self, probabilities: Float[Array, "T C"]) -> Int[Array, " T"]:
        """A class's index, or C to decline. The first decision wins a tie."""
        if self.table is not None:
            return (probabilities @ self.table.T).argmin(-1)
        declined = 1 - probabilities.max(-1) > self.reject
        return namespace(probabilities).where(declined, probabilities.shape[-1], probabilities.argmax(-1))
