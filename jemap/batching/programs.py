"""Compiling a program, and the settings under which it runs."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np

from jemap.batching.place import Cpu, Place
from jemap.core.namespace import full_precision
from jemap.errors import JemapError
from jemap.threads import claim_device, cores, serial_blas

NO_MESH = jax.sharding.Mesh(np.empty((), object), ())  # in place of any that the caller has set


def program(function: Callable, **compiler_options: Any) -> Callable:
    """Compile `function` at full precision. Its keyword-only parameters are static."""
    parameters = inspect.signature(function).parameters.values()
    static = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    return jax.jit(full_precision(function), static_argnames=static, compiler_options=compiler_options)


def one_off(function: Callable, numbers: float) -> Callable:
    """`function` as a program that will go over about this many numbers in all, and is compiled with care to match.

    On a CPU, the programs of a small fit would take fifty times as long to optimise as to run.
    """
    return _one_off(function, isinstance(Place.of(), Cpu), numbers < 5e7)


@cache
def _one_off(function: Callable, on_cpu: bool, small: bool) -> Callable:
    options: dict[str, Any] = {}
    if on_cpu and jax.__version_info__ < (0, 10):
        options |= {"xla_cpu_use_fusion_emitters": False}
    if on_cpu and small:
        options |= {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": cores()}
    return program(function, **options)


@contextmanager
def settings(dtype: Any) -> Iterator[None]:
    """JAX's settings belong to a thread, so each thread of a job takes these up."""
    with (
        jax.enable_x64(dtype == np.float64),
        jax.core.eval_context(),
        jax.set_mesh(NO_MESH),
        jax.disable_jit(False),
        jax.debug_nans(False),  # NaN is how a solver reports a speaker for a retry
        jax.debug_infs(False),
    ):
        yield


@contextmanager
def computing(dtype: Any = np.float64) -> Iterator[None]:
    """Surrounds work on concrete arrays. Nothing that it sets outlives it."""
    claim_device()
    try:
        with serial_blas(), settings(dtype):
            yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        cause = str(error).splitlines()[0] if str(error) else "on the host"
        if not isinstance(error, MemoryError) and not re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", cause):
            raise
        advice = "Take fewer speakers at a time, ask for the means alone, or use a factor prior"
        raise JemapError(f"out of memory ({cause}). {advice}") from None


def fetch(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)
