"""One definition serves NumPy and JAX. Nothing here imports JAX, which takes longer than many whole jobs."""

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

Array = Any  # NumPy's or JAX's
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def is_jax(value: Any) -> bool:
    return (
        type(value) is not np.ndarray
        and "jax" in sys.modules
        and isinstance(value, getattr(sys.modules["jax"], "Array", ()))
    )


def is_traced(*values: Any) -> bool:
    return any(is_jax(value) and isinstance(value, sys.modules["jax"].core.Tracer) for value in values)


def namespace(*values: Any) -> ModuleType:
    """`jax.numpy` if any of the values is a JAX array, and otherwise `numpy`."""
    return sys.modules["jax.numpy"] if any(map(is_jax, values)) else np


def full_precision(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keep the products of `function` out of TF32, and its broadcasting legal, whatever the caller has set.

    A derivative or batching rule is traced after its caller has returned, and so needs this for itself.
    """

    @wraps(function)
    def pinned(*args: Parameters.args, **options: Parameters.kwargs) -> Result:
        if (jax := sys.modules.get("jax")) is None:
            return function(*args, **options)
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return function(*args, **options)

    return pinned
