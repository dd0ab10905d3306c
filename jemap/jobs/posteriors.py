"""Posteriors and evidence of many speakers, from concrete arrays."""

from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jemap.batching.chunks import aligned_empty, map_rows
from jemap.batching.pieces import in_pieces
from jemap.batching.place import Cpu, Place
from jemap.batching.programs import computing, program
from jemap.batching.retries import each_solver
from jemap.core.checks import require_counts
from jemap.core.namespace import Array
from jemap.core.prior import Prior
from jemap.core.stats import Stats
from jemap.errors import JemapError
from jemap.groups import Rows
from jemap.solvers import choose
from jemap.solvers.base import Solution, Solver, Want


def solve(prior: Prior, stats: Stats, want: Want, first: Solver | None = None) -> Solution:
    return _solve(Place.of(), prior, stats, want, first, 0)


def solve_on_device(
    prior: Prior,
    want: Want,
    first: Solver | None,
    dtype: np.dtype,
    device: jax.Device,
    offset: int,
    stats: Stats,
) -> Solution:
    """For arrays on a device, where the answer stays. `offset` is the number of their first row."""
    place = Place.of(device, dtype)
    with computing(dtype), jax.default_device(device):
        # On a CPU, NumPy sees the same memory, and cuts it up at less cost.
        stats = jax.tree.map(partial((np if isinstance(place, Cpu) else jnp).asarray, dtype=dtype), stats)
        return place.put(_solve(place, prior, stats, want, first, offset))


def unsolved(xp: ModuleType, stats: Stats, want: Want, dtype: np.dtype) -> Solution:
    shape = stats.sums.shape
    empty = aligned_empty if xp is np else xp.empty
    shapes = shape, (*shape, shape[-1]), shape[:1]
    parts = (empty(shape, dtype) if wanted else None for shape, wanted in zip(shapes, want, strict=True))
    return Solution(xp.zeros(shape[0], bool), *parts)


def _solve(
    place: Place, prior: Prior, stats: Stats, want: Want, first: Solver | None, offset: int
) -> Solution:
    counts = np.asarray(stats.counts, np.float64)
    require_counts(counts, offset)

    found: Solution

    def attempt(solver: Solver, states: list, rows: Rows) -> Bool[np.ndarray, " P"]:
        nonlocal found
        function = partial(_solve_chunk, solver=solver, want=want)
        found = map_rows(place, function, states, stats, rows, solver.work(prior, want.variances), found)
        if not (ok := np.asarray(found.ok)[rows]).all():
            _require_finite_sums(stats.sums, rows[~ok], offset)
        return ok

    with computing(place.dtype):
        found = unsolved(np if isinstance(stats.sums, np.ndarray) else jnp, stats, want, place.dtype)
        solvers = choose.for_counts(prior, counts, want, first)
        for row in each_solver(place, prior, solvers, counts, attempt)[:1]:
            raise unsolvable(f"the speaker in row {offset + row}", counts[row], place.dtype)
    return found._replace(ok=None)


@program
def _solve_chunk(
    state: Any, stats: Stats, rows: Array, *, solver: Solver, want: Want, piece: int
) -> Solution:
    return in_pieces(partial(solver.checked, state, want=want), stats, piece, rows)


def _require_finite_sums(sums: Array, rows: Rows, offset: int) -> None:
    """Only failed speakers are checked, which saves a pass over everyone's sums."""
    for some in np.array_split(rows, -(-len(rows) // 1024)):
        values = np.asarray(sums[some])
        for row, label, feature in np.argwhere(~np.isfinite(values))[:1]:
            raise JemapError(
                f"sums[{offset + some[row]}, {label}, {feature}] is {values[row, label, feature]}; "
                "NaN and infinity are not allowed"
            )


def unsolvable(who: str, counts: Float[np.ndarray, " C"], dtype: np.dtype) -> JemapError:
    return JemapError(
        f"{who} cannot be solved in {dtype}: their counts (up to {counts.max():g}) or sums are too large "
        "for this prior. Scale them down" + (", or use float64" if dtype != np.float64 else "")
    )
