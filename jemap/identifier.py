"""Backhausen's identifier: costs and rejection on top of any recogniser with discrete outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jemap.costs import class_probabilities, costs_of, named
from jemap.errors import JemapError
from jemap.tables.inputs import as_ids
from jemap.tables.names import Names, as_numpy

_MAX_CELLS = 1 << 28


@dataclass(frozen=True, eq=False, repr=False)
class Identifier:
    """The table p(U|α) of an analyser's outputs U given the true class α. Make one with `Identifier.fit`."""

    classes: np.ndarray
    class_probs: Float[np.ndarray, " C"]
    likelihoods: Float[np.ndarray, "U C"]  # his eq. 10
    _outputs: Names

    @classmethod
    def fit(cls, outputs: Any, labels: Any, class_probs: Any = None) -> "Identifier":
        """Count a test series. The class probabilities default to its frequencies."""
        outputs, labels = as_ids(outputs, "outputs"), as_ids(labels, "labels")
        if len(outputs) != len(labels) or not len(labels):
            raise JemapError(
                f"a test series needs a label for each output, not {len(labels)} for {len(outputs)}"
            )
        if outputs.null_count or labels.null_count:
            raise JemapError("an output or a label of the test series is missing")
        seen, classes = Names(), Names()
        rows, columns = seen.add(outputs), classes.add(labels)
        if len(seen) * len(classes) > _MAX_CELLS:
            raise JemapError(f"{len(seen):,} outputs by {len(classes):,} classes is too large a table")
        ordered, ranks = classes.sorted()
        counts = np.bincount(rows * len(classes) + ranks[columns], minlength=len(seen) * len(classes))
        counts = counts.reshape(len(seen), -1)
        names, totals = as_numpy(ordered), counts.sum(axis=0)
        class_probs = class_probabilities(totals if class_probs is None else class_probs, names.tolist())
        return cls(names, class_probs, counts / totals, seen)

    @property
    def outputs(self) -> np.ndarray:
        """The outputs of the test series, in order of first appearance."""
        return as_numpy(self._outputs.take(np.arange(len(self._outputs))))

    @property
    def posterior(self) -> Float[np.ndarray, "C U"]:
        """p(α|U), his eq. 8. An output that no possible class gave falls back on the class probabilities."""
        joint = self.likelihoods * self.class_probs
        joint[~joint.any(axis=1)] = self.class_probs
        return joint.T / joint.sum(axis=1)

    def table(self, costs: Any = None, *, reject: float | None = None) -> dict[Any, Any]:
        """The assigner Z: each known output's decision."""
        return dict(zip(self.outputs.tolist(), self.decide(self.outputs, costs, reject=reject), strict=True))

    def predict_proba(self, outputs: Any) -> Float[np.ndarray, "N C"]:
        """An output that the test series never had gets the class probabilities."""
        return self._rows()[self._find(outputs)]

    def predict(self, outputs: Any) -> np.ndarray:
        return self.classes[self._rows().argmax(axis=1)[self._find(outputs)]]

    def decide(self, outputs: Any, costs: Any = None, *, reject: float | None = None) -> np.ndarray:
        """As `Profiles.decide`: the class of least expected cost, or None for "undecidable"."""
        classes = self.classes.tolist()
        return named(costs_of(classes, costs, reject).decide(self._rows()), classes)[self._find(outputs)]

    def _rows(self) -> Float[np.ndarray, "U+1 C"]:
        return np.vstack([self.posterior.T, self.class_probs])

    def _find(self, outputs: Any) -> np.ndarray:
        return self._outputs.find(as_ids(outputs, "outputs"))

    def __repr__(self) -> str:
        return f"Identifier({len(self._outputs)} outputs, {len(self.classes)} classes)"
