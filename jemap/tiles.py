"""Speakers have different numbers of tokens, and `vmap` needs one shape. A tile is a few tokens of one speaker.

Tokens reach the device packed, one speaker after another, and are padded to whole tiles only there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

Carry = TypeVar("Carry")


class Tiling(NamedTuple):
    width: int  # tokens in a tile
    piece: int  # tiles worked on at once


class Tiles(NamedTuple):
    owners: Int[Array, " B"]
    members: Int[Array, "B T"]  # places among the packed tokens; padding points past the end
    real: Bool[Array, "B T"]

    def take(self, packed: Array) -> Array:
        """Padding is zero."""
        return packed.at[self.members].get(mode="fill", fill_value=0)

    def put(self, packed: Array, values: Array) -> Array:
        return packed.at[self.members].set(values.astype(packed.dtype), mode="drop")


def best_width(sizes: Int[np.ndarray, " P"], overhead: float, most: int) -> int:
    """The cheapest power of two that adds at most half to the tokens, if starting a tile costs `overhead` tokens."""
    lengths, speakers = np.unique_counts(sizes)
    tiles = {1 << power: speakers @ -(-lengths >> power) for power in range(max(most, 1).bit_length())}
    allowed = [width for width in tiles if tiles[width] * width <= 1.5 * sizes.sum()]
    return min(allowed, key=lambda width: tiles[width] * (width + overhead))


def map_tokens(
    function: Callable,
    speakers: Any,
    sizes: Int[Array, " P"],
    tokens: tuple,
    tiling: Tiling,
    differentiable: bool = False,
) -> Any:
    """`function(a speaker, *a tile of their tokens)`, which gives a row for each token, over all the tokens."""
    mapped = jax.jit(jax.vmap(function))  # so that it is traced once

    def of(tiles: Tiles) -> Any:
        return mapped(
            jax.tree.map(lambda part: part[tiles.owners], speakers), *jax.tree.map(tiles.take, tokens)
        )

    size = len(tokens[0])
    start = jax.tree.map(lambda part: jnp.zeros((size, *part.shape[2:]), part.dtype), _shapes(of, tiling))
    return _fold(
        lambda found, tiles: jax.tree.map(tiles.put, found, of(tiles)),
        start,
        sizes,
        size,
        tiling,
        differentiable,
    )


def sum_tokens(
    function: Callable, speakers: Any, sizes: Int[Array, " P"], tokens: tuple, tiling: Tiling
) -> Any:
    """The sum of `function(a speaker, *a tile of their tokens, which are real)` over each speaker's tiles."""
    mapped = jax.jit(jax.vmap(function))

    def of(tiles: Tiles) -> Any:
        own = jax.tree.map(lambda part: part[tiles.owners], speakers)
        return mapped(own, *jax.tree.map(tiles.take, tokens), tiles.real)

    def add(totals: Any, tiles: Tiles) -> Any:
        return jax.tree.map(lambda total, part: total.at[tiles.owners].add(part), totals, of(tiles))

    start = jax.tree.map(
        lambda part: jnp.zeros((len(sizes), *part.shape[1:]), part.dtype), _shapes(of, tiling)
    )
    return _fold(add, start, sizes, len(tokens[0]), tiling, differentiable=False)


def _shapes(of: Callable[[Tiles], Any], tiling: Tiling) -> Any:
    members = jnp.zeros((tiling.piece, tiling.width), jnp.int32)
    return jax.eval_shape(of, Tiles(members[:, 0], members, members > 0))


def _fold(
    step: Callable[[Carry, Tiles], Carry],
    start: Carry,
    sizes: Int[Array, " P"],
    tokens: int,
    tiling: Tiling,
    differentiable: bool,
) -> Carry:
    """Pass `step` over the tiles of speakers who have `sizes` of the packed `tokens`, a piece at a time.

    The loop stops at the last real tile, unless it must be `differentiable`, which needs a fixed length.
    """
    width, piece = tiling
    each = -(-sizes // width)
    tile_ends, token_ends = jnp.cumsum(each), jnp.cumsum(sizes)

    def next_piece(index: Array, carry: Carry) -> Carry:
        tiles = index * piece + jnp.arange(piece, dtype=sizes.dtype)
        owners = jnp.searchsorted(tile_ends, tiles, "right", method="scan_unrolled").clip(max=len(sizes) - 1)
        first = (token_ends - sizes)[owners] + (tiles - (tile_ends - each)[owners]) * width
        members = first[:, None] + jnp.arange(width, dtype=sizes.dtype)
        real = members < token_ends[owners, None]
        return step(carry, Tiles(owners, jnp.where(real, members, tokens), real))

    if differentiable:
        most = (tokens + min(len(sizes), tokens) * (width - 1)) // width
        return jax.lax.fori_loop(0, -(-most // piece), jax.checkpoint(next_piece), start)
    return jax.lax.fori_loop(0, -(-tile_ends[-1] // piece), next_piece, start)
