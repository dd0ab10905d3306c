"""Loops inside a program, over rows that are all on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jemap.batching.place import CACHE_BYTES, Place, power_of_two, rounded_up
from jemap.solvers.base import Work


def in_pieces(function: Callable, arrays: Any, piece: int, rows: Array | None = None) -> Any:
    """`vmap(function)(arrays)`, a piece at a time. Rows after the first `rows` may be left as zeros.

    The last piece overlaps the one before it, so nothing is padded.
    """
    total, mapped = len(jax.tree.leaves(arrays)[0]), jax.jit(jax.vmap(function))
    if total <= piece:
        return mapped(arrays)

    def of(index: Array | int) -> Any:
        take = partial(jax.lax.dynamic_slice_in_dim, start_index=index * piece, slice_size=piece)
        return mapped(jax.tree.map(take, arrays))

    def step(index: Array, results: Any) -> Any:
        put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * piece, axis=0)
        return jax.tree.map(put, results, of(index))

    zeros = jax.tree.map(lambda part: jnp.zeros((total, *part.shape[1:]), part.dtype), jax.eval_shape(of, 0))
    return jax.lax.fori_loop(0, -(-(total if rows is None else rows) // piece), step, zeros)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Spread:
    """How a sum over rows is shared out: the devices take the pieces in turn."""

    piece: int
    mesh: jax.sharding.Mesh | None

    @classmethod
    def over(cls, place: Place, rows: int, work: Work) -> "Spread":
        """Pieces are powers of four, so that few are compiled, and add at most half to a sum of about `rows`."""
        share = power_of_two((rows / (2 * len(place.devices))) ** 0.5) ** 2
        trifling = min(32, CACHE_BYTES // (8 * work.numbers))
        return cls(power_of_two(place.lone_piece(max(share, trifling), work)), place.mesh)

    def sum(self, function: Callable, shared: Any, index: Int[Array, "B ..."], rows: Array | int) -> Any:
        """Of `function(shared, a piece of index)` over the first `rows` rows. An index of -1 must add nothing."""
        devices, function = self.mesh.size if self.mesh else 1, jax.jit(function)

        def on_device(shared: Any, index: Array, rows: Array | int) -> Any:
            def of(turn: Array | int) -> Any:
                first = (turn * devices + (jax.lax.axis_index("devices") if self.mesh else 0)) * self.piece
                some = index.at[first + jnp.arange(self.piece)].get(mode="fill", fill_value=-1)
                return function(shared, some)

            def add(turn: Array, so_far: Any) -> Any:
                return jax.tree.map(jnp.add, so_far, of(turn))

            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of, 0))
            totals = jax.lax.fori_loop(0, -(-rows // (self.piece * devices)), add, zeros)
            return jax.lax.psum(totals, "devices") if self.mesh else totals

        if self.mesh is None:
            return on_device(shared, index, rows)
        mapped = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
        )
        return mapped(shared, index, rows)


def padded(array: np.ndarray, least: int = 0, fill: int = 0) -> np.ndarray:
    """A little longer, so that like jobs have one shape. Small arrays all get the same length."""
    size = rounded_up(max(len(array), least, 256 if array[:1].nbytes < 2**14 else 1))
    return np.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1), constant_values=fill)
