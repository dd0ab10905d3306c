"""L-BFGS from optax as one loop on the device, for objectives that are scaled to a curvature near one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int

from jemap.core.prior import Prior

LBFGS = optax.scale_by_lbfgs(memory_size=10)
SEARCH = optax.scale_by_backtracking_linesearch(
    20, decrease_factor=0.35, increase_factor=1e12, store_grad=True
)


class Minimum(NamedTuple):
    point: Any
    value: Float[Array, ""]
    converged: Bool[Array, ""]
    evaluations: Int[Array, ""]


class Trial(NamedTuple):
    """A prior like the fitted one, from which some speakers were held out."""

    held: slice
    prior: Prior


class Fitted(NamedTuple):
    prior: Prior
    converged: bool = True
    passes: int = 0
    strength: float = 0.0
    trials: tuple[Trial, ...] = ()


class _State(NamedTuple):
    steps: Int[Array, ""]
    point: Float[Array, " N"]
    direction: Float[Array, " N"]
    memory: optax.ScaleByLBFGSState
    search: optax.ScaleByBacktrackingLinesearchState
    evaluations: Int[Array, ""]
    converged: Bool[Array, ""]
    stuck: Bool[Array, ""]


def minimise(objective: Callable[[Any], Array], start: Any, tolerance: float, steps: int) -> Minimum:
    """Stop when a step gains, and the next one promises, less than `tolerance`.

    The first step has no length, and only evaluates the start. That way the objective is compiled once.
    """
    origin, unravel = ravel_pytree(start)

    def step(old: _State) -> _State:
        value, slope = old.search.value, old.search.grad
        move, search = SEARCH.update(
            -old.direction,
            old.search,
            old.point,
            value=value,
            grad=slope,
            value_fn=lambda v: objective(unravel(v)),
        )
        point = old.point + move
        direction, memory = LBFGS.update(search.grad, old.memory, point)
        # optax shortens a first step to unit length, where the scaling already says how far to go.
        uphill = ~(direction @ search.grad > 0)
        direction = jnp.where(uphill | (old.memory.count == 0), search.grad, direction)
        memory = jax.tree.map(lambda part: jnp.where(uphill, jnp.zeros_like(part), part), memory)

        promise, gain = direction @ search.grad / 2, jnp.where(old.steps == 0, 0, value - search.value)
        stuck = ~(search.info.decrease_error <= 0)  # rounding has the last word, or the objective is NaN
        converged = jnp.where(
            stuck, promise < 500 * tolerance, (promise < tolerance) & (gain < 10 * tolerance)
        )
        evaluations = old.evaluations + search.info.num_linesearch_steps
        return _State(old.steps + 1, point, direction, memory, search, evaluations, converged, stuck)

    zero, no = jnp.zeros((), int), jnp.array(False)
    first = _State(zero, origin, 0 * origin, LBFGS.init(origin), SEARCH.init(origin), zero, no, no)
    last = jax.lax.while_loop(
        lambda state: (state.steps <= steps) & ~state.converged & ~state.stuck, step, first
    )
    return Minimum(unravel(last.point), last.search.value, last.converged, last.evaluations)
