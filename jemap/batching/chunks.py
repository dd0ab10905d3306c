"""Feeding a program with chunks of one shape, from several threads, so that one is gathered while another computes.

`shared` is what all the chunks need, with a copy for each device. A chunk's arrays go to its copy's device.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from jemap.batching.place import Place
from jemap.batching.programs import fetch, settings
from jemap.batching.tiles import Tiling
from jemap.core.namespace import Array, is_jax
from jemap.groups import Groups, Rows, cuts
from jemap.solvers.base import Work
from jemap.threads import in_parallel


def map_rows(
    place: Place, function: Callable, shared: Sequence[Any], arrays: Any, rows: Rows, work: Work, into: Any
) -> Any:
    """`into` with `function(shared, arrays[rows], how many, piece=)` in those rows. NumPy's are filled in place."""
    (size, piece), lock = place.chunk(len(rows), work), threading.Lock()
    results, structure = jax.tree.flatten(into)

    def run(own: Any, some: Rows) -> None:
        index = _filled(some, size)
        taken = jax.tree.map(lambda array: array[index if is_jax(array) else _as_slice(index)], arrays)
        for position, part in enumerate(jax.tree.leaves(function(own, taken, len(some), piece=piece))):
            if isinstance(results[position], np.ndarray):
                results[position][_as_slice(some)] = fetch(part)[: len(some)]
            else:
                with lock:
                    results[position] = _set_rows(results[position], index, part)

    chunks = [rows[start : start + size] for start in range(0, len(rows), size)]
    _in_turn(place, run, shared, chunks, place.threads(size, work))
    return jax.tree.unflatten(structure, results)


class TokenJob(NamedTuple):
    # Takes (shared, speakers' arrays, their sizes, their tokens packed, piece=, tiling=). Gives a tree with a row for
    # each speaker, and one with a row for each token.
    function: Callable
    per_speaker: Callable[[Rows], Any]
    per_token: tuple[np.ndarray, ...]
    give: Callable[[Rows, Rows, Any, Any], None]  # the speakers' ids, the tokens' places, and those two trees
    divisible: bool  # whether a speaker of very many tokens may come in several chunks


def map_tokens(
    place: Place, job: TokenJob, shared: Sequence[Any], speakers: Groups, shape: tuple[int, int], work: Work
) -> None:
    """`shape` is the classes and features that the tokens are scored on."""
    size, piece = place.chunk(len(speakers.ids), work)
    widest = max(array[0].size for array in job.per_token)
    capacity = place.capacity(size, speakers.sizes, shape[0], max(widest, shape[0]))
    speakers = speakers.divided(capacity) if job.divisible else speakers
    function = partial(
        job.function, piece=piece, tiling=Tiling.of(place, speakers.sizes, capacity, shape, widest)
    )

    def run(own: Any, chunk: slice) -> None:
        ids, sizes, tokens = speakers.part(chunk)
        room = capacity << ((len(tokens) - 1) // capacity).bit_length()  # more only for one huge speaker
        packed = tuple(_packed(array, tokens, room) for array in job.per_token)
        sizes = np.pad(sizes.astype(np.int32), (0, size - len(ids)))
        by_speaker, by_token = fetch(function(own, job.per_speaker(_filled(ids, size)), sizes, packed))
        job.give(ids, tokens, _first(by_speaker, len(ids)), _first(by_token, len(tokens)))

    chunks = [slice(*edges) for edges in pairwise(cuts(speakers.sizes, capacity, size))]
    _in_turn(place, run, shared, chunks, min(place.threads(size, work), 16))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX can take over on a CPU without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _in_turn(place: Place, run: Callable, shared: Sequence[Any], chunks: Sequence[Any], threads: int) -> None:
    def on_its_device(index: int) -> None:
        with settings(place.dtype):
            run(shared[index % len(shared)], chunks[index])

    list(in_parallel(on_its_device, range(len(chunks)), min(threads, len(chunks))))


@partial(jax.jit, donate_argnums=0)
def _set_rows(whole: Array, rows: Array, part: Array) -> Array:
    return whole.at[rows].set(part)


def _filled(rows: Rows, size: int) -> Rows:
    """Repeating a row keeps a chunk's shape, and converges no slower than the rest."""
    return rows if len(rows) == size else np.append(rows, np.full(size - len(rows), rows[-1]))


def _as_slice(rows: Rows) -> slice | Rows:
    """Consecutive rows as a slice, which NumPy does not copy."""
    if rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return rows


def _packed(array: np.ndarray, rows: Rows, room: int) -> np.ndarray:
    packed = aligned_empty((room, *array.shape[1:]), array.dtype)
    if array.flags.c_contiguous and array.size:
        array.take(rows, axis=0, out=packed[: len(rows)], mode="clip")
    else:  # `take` would first copy the whole array
        packed[: len(rows)] = array[rows]
    return packed


def _first(tree: Any, rows: int) -> Any:
    return jax.tree.map(lambda array: array[:rows], tree)
