"""Costs and class probabilities as users give them: checked, and put in the order of the classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jemap.core.checks import as_floats
from jemap.core.decision import Costs
from jemap.errors import JemapError
from jemap.tables.inputs import column_names, listed, require_weights

UNDECIDABLE = "undecidable"
_CACHED_NUMBERS = 1 << 15  # checked and decided together, while they are in the cache


def decide(probabilities: Any, costs: Any) -> Int[np.ndarray, " N"]:
    """For each token, the row of `costs` with the least expected cost; the first, if several tie.

    `probabilities` is (tokens, C). `costs[d, k]` is the cost of decision d when the true class is k.
    It has C rows, or one more for "undecidable".
    """
    probabilities = as_floats("probabilities", probabilities)
    if probabilities.ndim not in (1, 2) or not probabilities.shape[-1]:
        raise JemapError(f"probabilities must have shape (tokens, classes), not {probabilities.shape}")
    classes = probabilities.shape[-1]
    costs, rows = _checked(costs, classes), probabilities.reshape(-1, classes)
    decisions, step = np.empty(len(rows), np.intp), 1 + _CACHED_NUMBERS // classes
    for start in range(0, len(rows), step):
        require_weights(piece := rows[start : start + step], "probabilities")
        if not (piece @ np.ones(classes)).all():
            raise JemapError("a token's probabilities are all zero")
        decisions[start : start + step] = Costs(costs).decide(piece)
    return decisions.reshape(probabilities.shape[:-1])[()]


def costs_of(classes: Sequence[Any], costs: Any = None, reject: float | None = None) -> Costs:
    """How to decide: by `costs`; or with every error costing 1 and declining `reject`; or by likelihood."""
    if costs is not None and reject is not None:
        raise JemapError("give either costs or reject, not both")
    if costs is not None:
        return Costs(_checked(_arranged(costs, classes), len(classes)))
    if reject is not None and not reject >= 0:
        raise JemapError(f"the cost of rejecting must be zero or more, not {reject}")
    return Costs(reject=np.inf if reject is None else float(reject))


def named(decisions: Int[np.ndarray, " N"], classes: Sequence[Any]) -> np.ndarray:
    """The classes decided on, with None for "undecidable"."""
    return np.array([*classes, None], object)[decisions]


def class_probabilities(given: Any, classes: Sequence[Any]) -> Float[np.ndarray, " C"]:
    """Normalise "equal", a mapping from class to weight, or weights in the order of the classes."""
    if isinstance(given, str):
        if given != "equal":
            raise JemapError(f"class_probs must be 'equal' or a number for each class, not {given!r}")
        given = np.ones(len(classes))
    elif hasattr(given, "keys"):
        given = _in_order(dict(given.items()), classes, "class_probs")
    weights = as_floats("class_probs", given)
    if weights.shape != (len(classes),):
        raise JemapError(f"class_probs must have shape ({len(classes)},), one a class, not {weights.shape}")
    require_weights(weights, "class_probs")
    if not weights.any():
        raise JemapError("class_probs are all zero")
    total = weights.sum()
    return weights.copy() if abs(total - 1) < 1e-12 else weights / total  # so that reloading changes no bit


def _checked(costs: Any, classes: int) -> Float[np.ndarray, "decisions C"]:
    costs = as_floats("costs", costs)
    if costs.shape not in ((classes, classes), (classes + 1, classes)):
        raise JemapError(
            f"costs for {classes} classes must have shape ({classes}, {classes}), or "
            f"({classes + 1}, {classes}) with a last row for {UNDECIDABLE!r}, not {costs.shape}"
        )
    if not np.isfinite(costs).all():
        raise JemapError("costs must be finite, but one is NaN or infinite")
    return costs


def _arranged(costs: Any, classes: Sequence[Any]) -> Any:
    """Put named costs in the order of the classes."""
    if hasattr(costs, "iterrows"):  # pandas names the decisions in its index
        costs = {decision: row.to_dict() for decision, row in costs.iterrows()}
    if not isinstance(costs, Mapping):
        if column_names(costs) is not None:
            raise JemapError("give named costs as {decision: {true class: cost}}, or as a pandas frame")
        return costs
    names = {str(name) for name in classes}
    declining = [key for key in costs if key in (None, UNDECIDABLE) and key not in names][:1]
    rows = _in_order(costs, [*classes, *declining], "the rows of the cost table")
    return [_in_order(row, classes, "the columns of the cost table") for row in rows]


def _in_order(by_class: Any, classes: Sequence[Any], what: str) -> list[Any]:
    if not isinstance(by_class, Mapping):
        raise JemapError(f"{what} must be named by class")
    values = {str(name): value for name, value in by_class.items()}
    names = dict.fromkeys(str(name) for name in classes)
    problems = {
        "unknown": [name for name in values if name not in names],
        "missing": [name for name in names if name not in values],
    }
    if found := [f"{problem} classes {listed(which)}" for problem, which in problems.items() if which]:
        raise JemapError(f"{what}: {'; '.join(found)}")
    return [values[name] for name in names]
