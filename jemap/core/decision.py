"""Deciding at least expected cost, with the option of declining (Backhausen's eq. 12)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.core.namespace import Array, namespace
from jemap.core.scoring import Predictive, Rule, probabilities, scores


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


class Judged(NamedTuple):
    decision: Int[Array, " N"]
    probability: Float[Array, " N"]  # of the likeliest class
    distance: Float[Array, " N"]  # squared, from the mean of the token's label; NaN if it has none
    probabilities: Float[Array, "N C"]

    def keeping(self, columns: int) -> "Judged":
        return self._replace(probabilities=self.probabilities[:, :columns])

    def put(self, rows: Int[np.ndarray, " T"], found: "Judged") -> None:
        for whole, part in zip(self, found, strict=True):
            whole[rows] = part


def judge(
    rule: Rule,
    class_probs: Float[Array, " C"],
    costs: Costs,
    predictive: Predictive,
    x: Float[Array, "T D"],
    labels: Int[Array, " T"],
) -> Judged:
    """One speaker's tokens. A label of -1 is none."""
    xp, (log_density, distances) = namespace(x), scores(rule, predictive, x)
    found = probabilities(log_density, class_probs)
    distance = xp.where(labels >= 0, distances[xp.arange(len(x)), labels], np.nan)
    return Judged(costs.decide(found).astype(np.int32), found.max(-1), distance, found)
