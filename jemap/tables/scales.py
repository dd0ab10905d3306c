"""Scales on which frequencies are closer to Gaussian than they are in hertz."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.errors import JemapError

# Squares of larger values, summed over a corpus, would overflow.
LARGEST = 1e100


class Scale(NamedTuple):
    forward: Callable[[np.ndarray], np.ndarray]
    inverse: Callable[[np.ndarray], np.ndarray]
    least: float
    needs: str


def _bark(hertz: np.ndarray) -> np.ndarray:
    """Traunmüller's formula."""
    return 26.81 * hertz / (1960 + hertz) - 0.53


def _hertz(bark: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):  # the scale ends at 26.28, which is infinitely many hertz
        return 1960 * (bark + 0.53) / np.maximum(26.28 - bark, 0)


_SCALES = {
    None: Scale(np.asarray, np.asarray, -LARGEST, ""),
    "log": Scale(np.log, np.exp, float(np.nextafter(0, 1)), "the log scale needs values above zero"),
    "bark": Scale(_bark, _hertz, 0.0, "the Bark scale needs frequencies of zero or more"),
}


def scale_named(name: str | None) -> Scale:
    if name not in _SCALES:
        raise JemapError(f"unknown scale {name!r}: choose 'log' or 'bark', or leave it out")
    return _SCALES[name]


def rescale(
    x: Float[np.ndarray, "N D"],
    scale: str | None,
    features: tuple[str, ...],
    where: Callable[[int], str],
    reach: Float[np.ndarray, " D"] | None = None,
) -> Float[np.ndarray, "N D"]:
    """Check tokens and put them on the scale. `where` describes a row, for an error; `reach` bounds each feature.

    Float32 that needs no scale stays float32, which saves a pass over it and half the memory.
    """
    forward, _, least, needs = scale_named(scale)
    x = x if x.dtype == np.float32 and scale is None else np.asarray(x, np.float64)
    low, high = (float(x.min()), float(x.max())) if x.size else (1.0, 1.0)
    if np.isnan(low):  # which is a missing value
        low, high = (float(end.reduce(x, None, initial=1.0)) for end in (np.fmin, np.fmax))
    if not least <= low <= high <= LARGEST:
        x = x.astype(np.float64)
        row, column = np.argwhere((x < least) | (x > LARGEST))[0]
        value = x[row, column]
        cause = needs if abs(value) <= LARGEST else f"features must be finite numbers, within ±{LARGEST:g}"
        raise JemapError(f"feature {features[column]!r} is {value:g} in {where(int(row))}: {cause}")
    if reach is not None and max(-low, high) > reach.min():
        for row, column in np.argwhere(np.abs(x) > reach)[:1]:
            raise JemapError(
                f"feature {features[column]!r} is {x[row, column]:g} in {where(int(row))}, over a million standard "
                "deviations from the model. If that stands for a missing value, give NaN in its place"
            )
    return forward(x)


def mixes(projection: Float[np.ndarray, "D_in D"] | None) -> bool:
    """Whether the coordinates mix features, and so have no units. Dropping features does not count."""
    return projection is not None and not (
        np.isin(projection, (0, 1)).all() and (projection.sum(axis=0) == 1).all()
    )


def project(
    x: Float[np.ndarray, "*N D_in"], picking: Float[np.ndarray, "D_in D"] | None
) -> Float[np.ndarray, "*N D"]:
    """By a matrix that only picks features, so that one which is missing spoils no other."""
    return x if picking is None else x[..., picking.argmax(axis=0)]
