"""Taking out the size of a speaker's vocal tract, by the means of all their classes, said or not."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jemap.errors import JemapError
from jemap.population import Population
from jemap.tables.features import formant

METHODS = ("log-mean", "lobanov")


def require_possible(model: Population, method: str | None) -> None:
    if method not in (None, *METHODS):
        raise JemapError(f"unknown normalisation {method!r}: choose {' or '.join(METHODS)}")
    if method and (model.projected or len(model.classes) < 2):
        raise JemapError(
            "normalising needs two or more classes, and a model that does not project its features"
        )


def normalised(
    ends: Float[np.ndarray, "3 P C D"], features: Sequence[str], method: str
) -> Float[np.ndarray, "3 P C D"]:
    """Means and their intervals' ends, in the input's units. If there are formants, other features stay as they are."""
    numbers = np.array([formant(name) or 0 for name in features])
    numbers, found = numbers if numbers.any() else 1 + np.arange(len(features)), ends.copy()
    if method == "lobanov":
        for number in np.unique(numbers[numbers > 0]):  # a track's points share one mean and one spread
            own = ends[..., numbers == number]
            spread = own[0].std((1, 2), ddof=1, keepdims=True)
            found[..., numbers == number] = (own - own[0].mean((1, 2), keepdims=True)) / spread
        return found
    if ends[0][..., numbers > 0].min(initial=1) <= 0:
        raise JemapError("log-mean normalisation needs means above zero")
    with np.errstate(divide="ignore"):
        logs = np.log(ends[..., numbers > 0].clip(min=0))
    found[..., numbers > 0] = logs - logs[0].mean((1, 2), keepdims=True)
    return found
