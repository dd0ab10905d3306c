"""Deciding at least expected cost, with the option of declining (Backhausen's eq. 12)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jemap.core.namespace import Array, namespace
from jemap.core.scoring import Predictive, Scorer, probabilities
from jemap.core.token_model import NEAREST, OWN, Temper

NO_LABEL, ANY_CLASS = -1, -2  # in place of a label: measure no distance, or that from the nearest class


class Costs(NamedTuple):
    """A table of the cost of each decision for each true class. Without one, every error costs 1."""

    table: Float[Array, "decisions C"] | None = None
    reject: Float[Array, ""] | float = np.inf  # the cost of declining, where there is no table

    def decide(
        self, probabilities: Float[Array, "T C"], none: Float[Array, " T"] | None = None
    ) -> Int[Array, " T"]:
        """A class's index, or C to decline. The first decision wins a tie.

        With the probability `none`, a token is of no class at all. Naming a class then costs the most that it can.
        """
        xp, classes = namespace(probabilities), probabilities.shape[-1]
        if self.table is None:
            sure = probabilities.max(-1) if none is None else probabilities.max(-1) * (1 - none)
            return xp.where(1 - sure > self.reject, classes, probabilities.argmax(-1))
        expected = probabilities @ self.table.T
        if none is not None and len(self.table) > classes:
            costs = xp.append(self.table[:classes].max(1), self.table[classes].mean())
            expected = expected * (1 - none[:, None]) + none[:, None] * costs
        return expected.argmin(-1)


class Judged(NamedTuple):
    decision: Int[Array, " N"]
    probability: Float[Array, " N"]  # of the likeliest class
    distance: Float[Array, " N"]  # squared and over its spread, as the label asks; NaN for `NO_LABEL`
    probabilities: Float[Array, "N C"]

    def keeping(self, columns: int) -> "Judged":
        return self._replace(probabilities=self.probabilities[:, :columns])

    def put(self, rows: Int[np.ndarray, " T"], found: "Judged") -> None:
        for whole, part in zip(self, found, strict=True):
            whole[rows] = part


def judge(
    scorer: Scorer,
    costs: Costs,
    speaker: tuple[Predictive, Temper, Float[Array, " C"]],
    x: Float[Array, "T D"],
    labels: Int[Array, " T"],
) -> Judged:
    """One speaker's tokens. The last that is known of the speaker is their class probabilities."""
    xp, (predictive, temper, class_probs) = namespace(x), speaker
    log_density, distances = scorer.scores(predictive, x)
    found = probabilities(temper.sharpness * log_density, class_probs)
    own = distances[xp.arange(len(x)), xp.maximum(labels, 0)] / temper.spreads[OWN]
    nearest = distances.min(-1) / temper.spreads[NEAREST]
    distance = xp.where(labels >= 0, own, xp.where(labels == ANY_CLASS, nearest, np.nan))
    decision = costs.decide(found, scorer.tokens.none_of_these(nearest))
    return Judged(decision.astype(np.int32), found.max(-1), distance, found)
