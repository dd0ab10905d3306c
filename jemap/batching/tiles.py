"""Speakers have different numbers of tokens, and `vmap` needs one shape. A tile is a few tokens of one speaker.

Tokens reach the device packed, one speaker after another, and are padded to whole tiles only there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jemap.batching.place import Cpu, Place
from jemap.solvers.base import Work


class Tiling(NamedTuple):
    width: int  # tokens in a tile
    piece: int  # tiles worked on at once
    differentiable: bool = False  # needs a loop of fixed length, not one that ends at the last tile

    @classmethod
    def of(
        cls, place: Place, sizes: Int[np.ndarray, " P"], room: int, shape: tuple[int, int], widest: int
    ) -> "Tiling":
        """The cheapest width that adds at most half to the tokens. Starting a tile costs about D/2 tokens."""
        (classes, features), (lengths, speakers) = shape, np.unique_counts(sizes)
        tiles = {width: speakers @ -(-lengths // width) for width in (1, 2, 4, 8, 16, 32, 64, 128)}
        allowed = [
            w for w in tiles if tiles[w] * w <= 1.5 * sizes.sum() and w <= place.fits(classes * features)
        ]
        width = min(allowed, key=lambda w: tiles[w] * (w + features / 2 + 2))
        if isinstance(place, Cpu) and sizes.sum() * classes * features < 2**21:
            width = 16  # too small a job to repay compiling another
        work = Work(max(classes * features * max(width, features), widest * max(width, classes)) // 2)
        return cls(width, place.piece(room // width, work))

    def map(self, function: Callable, speakers: Any, sizes: Int[Array, " P"], tokens: tuple) -> Any:
        """`function(a speaker, *a tile of their tokens)`, which gives a row for each token, over all the tokens."""

        def start(part: Array) -> Array:
            return jnp.zeros((len(tokens[0]), *part.shape[2:]), part.dtype)

        def put(whole: Array, owners: Array, members: Array, part: Array) -> Array:
            return whole.at[members].set(part, mode="drop")

        return self._fold(function, speakers, sizes, tokens, start, put)

    def sum(self, function: Callable, speakers: Any, sizes: Int[Array, " P"], tokens: tuple) -> Any:
        """The sum of `function(a speaker, *a tile of their tokens)` over each speaker's tiles. Padding is zeros."""

        def start(part: Array) -> Array:
            return jnp.zeros((len(sizes), *part.shape[1:]), part.dtype)

        def add(whole: Array, owners: Array, members: Array, part: Array) -> Array:
            return whole.at[owners].add(part)

        return self._fold(function, speakers, sizes, tokens, start, add)

    def _fold(
        self, function: Callable, speakers: Any, sizes: Array, tokens: tuple, start: Callable, keep: Callable
    ) -> Any:
        (width, piece, differentiable), room = self, len(tokens[0])
        each, mapped = -(-sizes // width), jax.jit(jax.vmap(function))
        tile_ends, token_ends = jnp.cumsum(each), jnp.cumsum(sizes)

        def of(index: Array | int) -> tuple[Array, Array, Any]:
            tiles = index * piece + jnp.arange(piece, dtype=sizes.dtype)
            owners = jnp.searchsorted(tile_ends, tiles, "right", method="scan_unrolled")
            owners = owners.clip(max=len(sizes) - 1)
            first = (token_ends - sizes)[owners] + (tiles - (tile_ends - each)[owners]) * width
            members = first[:, None] + jnp.arange(width, dtype=sizes.dtype)
            # Padding points past the end.
            members = jnp.where(members < token_ends[owners, None], members, room)
            theirs = (array.at[members].get(mode="fill", fill_value=0) for array in tokens)
            return owners, members, mapped(jax.tree.map(lambda part: part[owners], speakers), *theirs)

        def step(index: Array, results: Any) -> Any:
            owners, members, found = of(index)
            return jax.tree.map(lambda whole, part: keep(whole, owners, members, part), results, found)

        tiles = (room + min(len(sizes), room) * (width - 1)) // width if differentiable else tile_ends[-1]
        zeros = jax.tree.map(start, jax.eval_shape(of, 0)[2])
        return jax.lax.fori_loop(
            0, -(-tiles // piece), jax.checkpoint(step) if differentiable else step, zeros
        )
