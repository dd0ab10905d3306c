"""Preconditioned conjugate gradients, stepped in float32 and corrected in the caller's precision."""

from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jemap.core.namespace import full_precision

TOLERANCE = {"float64": 5e-8, "float32": 1e-4}  # in posterior standard deviations, over all coordinates
ROUND_GAIN = 1e-5  # as far as float32 steps can cut a residual
MAX_ROUNDS = 4
MAX_STEPS = 50

Vector = Float[Array, "N *P"]


class System(Protocol):
    """A pytree that stands for a positive definite matrix."""

    def times(self, vector: Float[Array, " N"]) -> Float[Array, " N"]: ...

    def precondition(self, residual: Float[Array, " N"]) -> Float[Array, " N"]: ...


@jax.custom_batching.custom_vmap
def iterate(
    precise: System, single: System, right: Float[Array, " N"], tightness: Float[Array, ""]
) -> tuple[Float[Array, " N"], Bool[Array, ""]]:
    """Solve `precise` x = `right` to `tightness` times the tolerance, and say whether that converged.

    Steps with `single`, the same system in float32, are twice as fast. They cost no accuracy, since
    convergence is judged on the true residual.
    """
    return _refine(precise, single, right, tightness)


@iterate.def_vmap
@full_precision
def _speakers_last(
    size: int, batched: list, *arguments: Any
) -> tuple[tuple[Array, Array], tuple[bool, bool]]:
    """Left to itself, `vmap` would put the speakers first and mask every step, which takes a third longer."""
    axes = jax.tree.map(lambda is_batched: -1 if is_batched else None, batched)
    *systems, right, tightness = jax.tree.map(
        lambda array, is_batched: jnp.moveaxis(array, 0, -1) if is_batched else array,
        list(arguments),
        batched,
    )
    precise, single = (
        SimpleNamespace(
            times=partial(jax.vmap(type(system).times, (axis, -1), -1), system),
            precondition=partial(jax.vmap(type(system).precondition, (axis, -1), -1), system),
        )
        for system, axis in zip(systems, axes, strict=False)
    )
    solution, ok = _refine(precise, single, jnp.broadcast_to(right.T, (size, len(right))).T, tightness)
    return (solution.T, ok), (True, True)


def _refine(
    precise: System, single: System, right: Vector, tightness: Float[Array, "*P"]
) -> tuple[Vector, Bool[Array, "*P"]]:
    def norm(residual: Vector) -> Array:
        return jnp.sqrt(_dot(residual, precise.precondition(residual)))

    first, goal = norm(right), TOLERANCE[right.dtype.name] * tightness
    if right.dtype == jnp.float32:
        goal = jnp.maximum(goal, 3e-6 * first)

    def correct(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rounds, solution, residual, size = state
        scale = jnp.where(size > 0, size, 1)
        scaled, gain = residual / scale, jnp.maximum(0.8 * goal / scale, ROUND_GAIN)
        solution += scale * _steps(single, jnp.float32(scaled), jnp.float32(gain))
        residual = right - precise.times(solution)
        return rounds + 1, solution, residual, norm(residual)

    start: tuple = (jnp.int32(0), jnp.zeros_like(right), right, first)
    _, solution, _, size = jax.lax.while_loop(
        lambda s: (s[0] < MAX_ROUNDS) & (s[3] > goal).any(), correct, start
    )
    return solution, size <= goal


def _steps(system: System, right: Vector, goal: Float[Array, "*P"]) -> Vector:
    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        steps, solution, residual, direction, size = state
        image = system.times(direction)
        length = _ratio(size, _dot(direction, image))
        residual -= length * image
        guess = system.precondition(residual)
        new_size = _dot(residual, guess)
        turned = guess + _ratio(new_size, size) * direction
        return steps + 1, solution + length * direction, residual, turned, new_size

    guess = system.precondition(right)
    start: tuple = (jnp.int32(0), jnp.zeros_like(right), right, guess, _dot(right, guess))
    return jax.lax.while_loop(lambda s: (s[0] < MAX_STEPS) & (s[4] > goal**2).any(), step, start)[1]


def _dot(a: Vector, b: Vector) -> Float[Array, "*P"]:
    return (a * b).sum(0)


def _ratio(above: Array, below: Array) -> Array:
    return jnp.where(below > 1e-30, above / below, 0)
