"""Checks of the array layer's arguments, each with a message that names the cause."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jemap.core.namespace import Array, is_jax
from jemap.errors import JemapError


def as_floats(name: str, value: Any) -> np.ndarray:
    """Float64, with NaN for what is masked."""
    try:
        if np.iscomplexobj(value):
            raise TypeError("some are complex")
        if is_masked(value):
            return np.ma.asarray(value, np.float64).filled(np.nan)
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise JemapError(f"{name} must be real numbers, in rows of equal length: {error}") from None


def is_masked(value: Any) -> bool:
    """Whether it is a masked array, or a list of masked rows."""
    return any(
        hasattr(part, "recordmask") for part in (value[:1] if isinstance(value, list | tuple) else [value])
    )


def as_real(name: str, value: Any) -> Array:
    """A JAX array as it is, and anything else as float64 NumPy."""
    return value if is_jax(value) and value.dtype.kind != "c" else as_floats(name, value)


def as_integers(name: str, value: Any) -> Array:
    if is_masked(value) and np.ma.is_masked(value):
        raise JemapError(f"some {name} are masked; leave those tokens out, or give them a weight of zero")
    try:
        array = value if is_jax(value) else np.asarray(value)
    except ValueError as error:
        raise JemapError(f"{name} must be an array of integers: {error}") from None
    if array.size and array.dtype.kind not in "iub":
        raise JemapError(f"{name} must be integers, not {array.dtype}")
    return array.astype(int)


def require_shape(name: str, array: Array, axes: str, sizes: dict[str, int]) -> None:
    """`axes` names each axis, as in "P C D"; one that is not in `sizes` may have any length."""
    names = axes.split()
    if array.ndim != len(names) or any(sizes.get(a, n) != n for a, n in zip(names, array.shape, strict=True)):
        known = ", ".join(f"{axis} = {size}" for axis, size in sizes.items() if axis in names)
        wanted = f"({', '.join(names)})" + (f" with {known}" if known else "")
        raise JemapError(f"{name} must have shape {wanted}, not {array.shape}")


def require_finite(name: str, array: Array) -> None:
    values = np.asarray(array)
    if not (finite := np.isfinite(values)).all():
        place = np.unravel_index(finite.argmin(), values.shape)
        raise JemapError(
            f"{name}[{', '.join(map(str, place))}] is {values[place]}; NaN and infinity are not allowed"
        )


def require_counts(counts: Float[np.ndarray, "P C"], first_row: int = 0) -> None:
    if counts.size and not (counts.min() >= 0 and counts.max() < 1e100):
        speaker, label = np.argwhere(~((counts >= 0) & (counts < 1e100)))[0]
        count = counts[speaker, label]
        fault = f"{count}; NaN and infinity are not allowed"
        if np.isfinite(count):
            fault = f"{'negative' if count < 0 else 'too large'} ({count:g})"
        raise JemapError(f"counts[{first_row + speaker}, {label}] is {fault}")


def require_within(name: str, array: Array, end: float) -> None:
    """Every value is zero or more, and under `end`."""
    if array.size and not 0 <= array.min() <= array.max() < end:
        values = np.asarray(array)
        place = np.argwhere(~((values >= 0) & (values < end)))[0]
        wanted = "finite and not negative" if end == np.inf else f"from 0 to {end - 1}"
        raise JemapError(f"{name}[{', '.join(map(str, place))}] is {values[*place]}, but must be {wanted}")


def require_covariance(name: str, matrices: Float[np.ndarray, "*C N N"], definite: bool) -> None:
    """Each matrix is symmetric and positive (semi-)definite, judged at unit variances so that units do not matter."""
    size, rounding = matrices.shape[-1], float(np.finfo(np.result_type(matrices, np.float32)).eps)
    slack = max(1e-9, 8 * size * rounding)
    for k, matrix in enumerate(matrices.reshape(-1, size, size)):
        which = f"{name} of class {k}" if matrices.ndim == 3 else name
        variances = np.abs(matrix.diagonal(), dtype=np.float64)
        floor = 0 if definite else variances.max() * rounding / slack
        scale = np.maximum(variances, max(floor, 1e-300)) ** -0.5
        scaled = matrix * scale[:, None] * scale
        if np.abs(scaled - scaled.T).max() > 100 * slack:
            raise JemapError(f"{which} is not symmetric")
        scaled[np.diag_indices(size)] += -8 * size * rounding if definite else slack
        try:
            np.linalg.cholesky(scaled)
        except np.linalg.LinAlgError:
            fault = "is singular or indefinite; it must be positive definite"
            raise JemapError(f"{which} {fault if definite else 'is not positive semi-definite'}") from None
