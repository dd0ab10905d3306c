"""From one speaker to many: the only module that moves arrays to a device, pads them or shards them.

A job is cut into *chunks* of one shape, and each chunk is one call of one compiled program. Inside the program,
`vmap` takes the chunk a *piece* at a time, so that its working arrays fit a core's cache or a card's memory.
"""

import inspect
import math
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  (JAX's LAPACK is SciPy's, and must be loaded before its threads can be limited)
from jaxtyping import Bool, Float, Int
from threadpoolctl import ThreadpoolController

from jemap.core.namespace import Array, full_precision, is_jax
from jemap.core.prior import Prior
from jemap.errors import JemapError
from jemap.groups import Groups, cuts
from jemap.solvers.base import Solver, Work, sample
from jemap.threads import cores, in_parallel
from jemap.tiles import Tiling, best_width

CACHE_BYTES = 2**20  # of one working array on a CPU: a few of them stay in a core's cache
CPU_BYTES = 2**29  # of all the chunks in flight on a CPU
WORKING_ARRAYS = 8  # that a program holds at once, at most
CARD_SHARE = 8  # a chunk may take this fraction, inverted, of a card's memory
NO_MESH = jax.sharding.Mesh(np.empty((), object), ())  # in place of any that the caller has set

Rows = Int[np.ndarray, " P"]


def program(function: Callable, **compiler_options: Any) -> Callable:
    """Compile `function` at full precision. Its keyword-only parameters are static."""
    parameters = inspect.signature(function).parameters.values()
    static = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    return jax.jit(full_precision(function), static_argnames=static, compiler_options=compiler_options)


def one_off(function: Callable, numbers: float) -> Callable:
    """`function` as a program that will go over about this many numbers in all, and is compiled with care to match.

    On a CPU, the programs of a small fit would take fifty times as long to optimise as to run.
    """
    return _one_off(function, Place.of().memory is None, numbers < 5e7)


@cache
def _one_off(function: Callable, on_cpu: bool, small: bool) -> Callable:
    options: dict[str, Any] = {}
    if on_cpu and jax.__version_info__ < (0, 10):
        options |= {"xla_cpu_use_fusion_emitters": False}
    if on_cpu and small:
        options |= {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": cores()}
    return program(function, **options)


# Where work runs, and how much of it at once.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Spread:
    """How a program that holds all its rows shares them out."""

    piece: int
    mesh: jax.sharding.Mesh | None  # of the local devices, if there are several


class Place(NamedTuple):
    devices: tuple[jax.Device, ...]
    dtype: np.dtype
    memory: int | None  # bytes on each card; None on a CPU

    @classmethod
    def of(cls, device: jax.Device | None = None, dtype: Any = np.float64) -> "Place":
        """By default all the local devices, or the one that the caller has made JAX's default."""
        chosen = device or jax.default_device.value
        devices = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
        return cls(tuple(devices), np.dtype(dtype), card_memory(devices[0]))

    @property
    def budget(self) -> int:
        """The bytes of scratch that one chunk may take."""
        return CPU_BYTES // 2 if self.memory is None else self.memory // CARD_SHARE

    def fits(self, numbers: int) -> int:
        """How many rows fit the budget, if a row's largest working array holds `numbers` numbers."""
        return power_of_two(self.budget // (WORKING_ARRAYS * max(numbers, 16) * self.dtype.itemsize))

    def piece(self, rows: int, work: Work) -> int:
        """Rows for `vmap` to take at once, out of a job's `rows`.

        A CPU ignores the job's size, and so never compiles again for a new one. A card takes a job in at least four
        chunks, so that copying overlaps with computing, and the last chunk's padding is a small part of the whole.
        """
        if self.memory is None:
            wanted = max(CACHE_BYTES // (max(work.numbers, 16) * self.dtype.itemsize), work.together)
        else:
            wanted = max(rows // (4 * len(self.devices)), min(rows, 64))
        return min(power_of_two(wanted), self.fits(work.numbers))

    def chunk(self, piece: int, work: Work) -> int:
        return piece if self.memory else min(piece * work.pieces, self.fits(work.numbers))

    def whole_piece(self, rows: int, work: Work) -> int:
        """For a program that has a device to itself: a card waits for no copies, and a CPU splits each step."""
        split = self.piece(rows, work) * (8 if work.numbers < 1000 else 4)
        return min(rows, self.fits(work.numbers), rows if self.memory else split)

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        return jax.sharding.Mesh(np.array(self.devices), ("devices",)) if len(self.devices) > 1 else None

    def spread(self, rows: int, work: Work) -> Spread:
        """A piece is a small part of the rows, since a pass over some of them is rounded up to whole pieces."""
        floor = min(
            32, CACHE_BYTES // (8 * work.numbers)
        )  # below which a smaller piece is not worth compiling
        share = (
            power_of_two((rows / (2 * len(self.devices))) ** 0.5) ** 2
        )  # a power of four, so that few are compiled
        return Spread(power_of_two(self.whole_piece(max(share, floor), work)), self.mesh)

    def everywhere(self, tree: Any) -> Any:
        """`tree` on all the devices, for one program that runs on them all."""
        return self.put(tree, self.mesh and jax.NamedSharding(self.mesh, jax.P()))

    def put(self, tree: Any, device: Any = None) -> Any:
        """`tree` on a device, with float64 narrowed to this place's type."""

        def narrowed(leaf: Any) -> Array:
            leaf = leaf if is_jax(leaf) else np.asarray(leaf)
            return leaf.astype(self.dtype, copy=False) if leaf.dtype == np.float64 else leaf

        return jax.device_put(jax.tree.map(narrowed, tree), device or self.devices[0])


def card_memory(device: jax.Device) -> int | None:
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit", 2**33)


def padded(tree: Any, rows: int = 0, fill: int = 0) -> Any:
    """NumPy arrays lengthened, to at least `rows`, by at most a quarter. Like jobs then have one shape."""

    def pad(array: np.ndarray) -> np.ndarray:
        size = max(len(array), rows, 256 if array[:1].nbytes < 2**14 else 1)
        step = power_of_two(size / 4)
        return np.pad(
            array,
            [(0, -(-size // step) * step - len(array))] + [(0, 0)] * (array.ndim - 1),
            constant_values=fill,
        )

    return jax.tree.map(pad, tree)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX can take over on a CPU without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def power_of_two(at_most: float) -> int:
    return 1 << max(int(at_most).bit_length() - 1, 0)


class _SerialBlas:
    """Holds BLAS to one thread while any job runs: its idle threads spin on the cores that XLA needs."""

    def __init__(self) -> None:
        self.controller, self.lock, self.jobs = cache(ThreadpoolController), threading.Lock(), 0

    def __enter__(self) -> None:
        with self.lock:
            if self.jobs == 0:
                self.limit = self.controller().limit(limits=1, user_api="blas")
            self.jobs += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.jobs -= 1
            if self.jobs == 0:
                self.limit.restore_original_limits()


_SERIAL_BLAS = _SerialBlas()


@contextmanager
def computing(dtype: Any = np.float64) -> Iterator[None]:
    """Surrounds work on concrete arrays. Nothing that it sets outlives it, or reaches other threads' JAX."""
    try:
        with (
            _SERIAL_BLAS,
            jax.enable_x64(dtype == np.float64),
            jax.core.eval_context(),
            jax.set_mesh(NO_MESH),
        ):
            yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not (
            isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error))
        ):
            raise
        raise JemapError(
            f"out of memory ({str(error).partition(chr(10))[0]}). Take fewer speakers at a time, "
            "ask for the means alone, or use a factor prior"
        ) from None


# What all the chunks share.

_KEPT: dict[tuple[int, ...], dict[Any, Any]] = {}


def kept(place: Place, prior: Prior, key: Any, make: Callable[[], Any]) -> list[Any]:
    """`make()` on each device. The last few are kept while the prior lives, unless its arrays could change."""
    identity, parts = tuple(map(id, prior)), [part for part in prior if part is not None]
    if identity not in _KEPT and not any(
        isinstance(part, np.ndarray) and part.flags.writeable for part in parts
    ):
        _KEPT[identity] = {}
        for part in parts:
            weakref.finalize(part, _KEPT.pop, identity, None)
    entries = _KEPT.get(identity, {})
    if (copies := entries.get((place, key))) is None:
        for stale in list(entries)[:-3]:
            entries.pop(stale, None)
        value = make()
        copies = entries[place, key] = [place.put(value, device) for device in place.devices]
    return copies


def each_solver(
    place: Place,
    prior: Prior,
    solvers: Sequence[Solver],
    counts: Float[np.ndarray, "P C"],
    attempt: Callable[[Solver, list[Any], Rows], Bool[np.ndarray, " P"]],
) -> Rows:
    """Give each speaker to one solver after another until one vouches for them, and return those whom none does.

    `attempt(solver, its state on each device, rows)` solves some speakers, and says which of them are done.
    """
    rows = np.arange(len(counts))
    for solver in solvers:
        if not len(rows):
            break
        theirs = counts if len(rows) == len(counts) else counts[rows]
        reference, done = solver.reference(theirs), np.zeros(len(rows), bool)
        taken: Any = (
            slice(None)
            if np.all(solver.takes(sample(theirs), reference))
            else solver.takes(theirs, reference)
        )
        if len(some := rows[taken]):
            make = partial(_initialised, solver, prior, reference)
            done[taken] = attempt(solver, kept(place, prior, (solver, reference.tobytes()), make), some)
            rows = rows[~done]
    return rows


def _initialised(solver: Solver, prior: Prior, reference: np.ndarray) -> Any:
    """On the host in float64, which has nothing to compile."""
    return solver.init(jax.tree.map(lambda part: np.asarray(part, np.float64), prior), reference)


# Running chunks.


def launch(function: Callable, shared: Any, arrays: Any) -> Any:
    """One chunk: its arrays go to the device that holds `shared`, and one program runs."""
    return function(shared, *arrays)


def fetch(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)


def run(
    place: Place,
    function: Callable,
    shared: Sequence[Any],
    chunks: Sequence[Any],
    take: Callable,
    give: Callable,
    room: int,
) -> None:
    """`give(chunk, function(shared, *take(chunk)))` for each chunk, on the devices in turn.

    Chunks run on several threads, so that one is gathered while another computes, and since XLA leaves LAPACK calls
    and small loops on one core. A CPU has the memory for `room` of them at once.
    """

    def work(index: int) -> None:
        with jax.enable_x64(place.dtype == np.float64), jax.set_mesh(NO_MESH):
            give(chunks[index], launch(function, shared[index % len(shared)], take(chunks[index])))

    threads = min(2 * cores(), room) if place.memory is None else 3 * len(place.devices)
    for _ in in_parallel(work, range(len(chunks)), min(threads, len(chunks))):
        pass


def map_rows(
    place: Place, function: Callable, shared: Sequence[Any], arrays: Any, rows: Rows, work: Work, into: Any
) -> Any:
    """`into` with `function(shared, arrays[rows], piece=)` in those rows. NumPy arrays are filled in place."""
    piece = place.piece(len(rows), work)
    size, lock = place.chunk(piece, work), threading.Lock()
    results, structure = jax.tree.flatten(into)

    def take(some: Rows) -> tuple:
        index = _filled(some, size)
        return jax.tree.map(lambda array: array[index if is_jax(array) else _as_slice(index)], arrays), len(
            some
        )

    def give(some: Rows, found: Any) -> None:
        for position, part in enumerate(jax.tree.leaves(found)):
            if isinstance(results[position], np.ndarray):
                results[position][_as_slice(some)] = fetch(part)[: len(some)]
            else:
                with lock:
                    results[position] = _set_rows(results[position], _filled(some, size), part)

    chunks = [rows[start : start + size] for start in range(0, len(rows), size)]
    run(
        place,
        partial(function, piece=piece),
        shared,
        chunks,
        take,
        give,
        2 * place.fits(work.numbers) // size,
    )
    return jax.tree.unflatten(structure, results)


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


def map_tokens(
    place: Place,
    function: Callable,
    shared: Sequence[Any],
    speakers: Groups,
    shape: tuple[int, int],
    work: Work,
    per_speaker: Callable[[Rows], Any],
    per_token: Any,
    give: Callable[[Rows, Int[np.ndarray, " N"], Any, Any], None],
    divisible: bool,
) -> None:
    """Run `function(shared, speakers' arrays, sizes, packed tokens, piece=, tiling=)` on chunks of whole speakers.

    It returns a tree with a row for each speaker and one with a row for each token, which go to `give` after the
    speakers' ids and the tokens' places. If speakers are `divisible`, one of very many tokens comes in several chunks.
    """
    if not len(speakers.ids):
        return
    widest = max(leaf[0].size for leaf in jax.tree.leaves(per_token))
    piece = place.piece(len(speakers.ids), work)
    size = place.chunk(piece, work)
    capacity = _capacity(place, speakers.sizes, size, shape[0], max(widest, shape[0]))
    speakers = speakers.divided(capacity) if divisible else speakers
    tiling = _tiling(place, speakers.sizes, capacity, shape, widest)

    def take(chunk: slice) -> tuple:
        ids, sizes, tokens = speakers.part(chunk)
        room = capacity << ((len(tokens) - 1) // capacity).bit_length()  # more only for one huge speaker
        return (
            per_speaker(_filled(ids, size)),
            np.pad(sizes.astype(np.int32), (0, size - len(ids))),
            jax.tree.map(lambda array: _packed(array, tokens, room), per_token),
        )

    def finish(chunk: slice, found: tuple[Any, Any]) -> None:
        ids, _, tokens = speakers.part(chunk)
        cut = (
            jax.tree.map(lambda a, n=n: a[:n], t)
            for t, n in zip(fetch(found), (len(ids), len(tokens)), strict=True)
        )
        give(ids, tokens, *cut)

    chunks = [slice(*edges) for edges in pairwise(cuts(speakers.sizes, capacity, size))]
    run(
        place,
        partial(function, piece=piece, tiling=tiling),
        shared,
        chunks,
        take,
        finish,
        min(2 * place.fits(work.numbers) // size, 16),
    )


def _capacity(place: Place, sizes: Int[np.ndarray, " P"], speakers: int, classes: int, numbers: int) -> int:
    """The tokens that a chunk has room for.

    Room that is not used is not computed on. So a CPU takes a coarse size, which few jobs have to compile anew,
    and a card a close one, since it is sent all the same.
    """
    needed = min(speakers, len(sizes)) * sizes.mean()
    if place.memory is None:
        base = 4 * classes * speakers
        wanted = base << 2 * ((int(needed - 1) // base).bit_length() + 1 >> 1)
        return min(wanted, max(8 * CACHE_BYTES // (8 * numbers), 1024))
    return min(int(np.ceil(2 ** (np.ceil(4 * np.log2(needed)) / 4))), place.fits(numbers))


def _tiling(
    place: Place, sizes: Int[np.ndarray, " P"], capacity: int, shape: tuple[int, int], widest: int
) -> Tiling:
    classes, features = shape
    small = (
        place.memory is None and sizes.sum() * classes * features < 2**21
    )  # not worth compiling another width
    width = 16 if small else best_width(sizes, features / 2 + 2, min(128, place.fits(classes * features)))
    work = Work(max(classes * features * max(width, features), widest * max(width, classes)) // 2)
    piece = place.piece(capacity // width, work)
    return Tiling(
        width,
        piece if place.memory is None else min(place.fits(work.numbers), power_of_two(capacity / width / 4)),
    )


def _packed(array: np.ndarray, rows: Int[np.ndarray, " N"], room: int) -> np.ndarray:
    packed = aligned_empty((room, *array.shape[1:]), array.dtype)
    if array.flags.c_contiguous:
        array.take(rows, axis=0, out=packed[: len(rows)], mode="clip")
    else:  # `take` would first copy the whole array
        packed[: len(rows)] = array[rows]
    return packed


# Inside a program.


def in_pieces(function: Callable, arrays: Any, piece: int, rows: Array | None = None) -> Any:
    """`vmap(function)(arrays)`, a piece at a time. Rows after the first `rows` may be left as zeros.

    The last piece overlaps the one before it, so nothing is padded or copied.
    """
    total, mapped = len(jax.tree.leaves(arrays)[0]), jax.vmap(function)
    if total <= piece:
        return mapped(arrays)

    def step(index: Array, results: Any) -> Any:
        start = index * piece
        found = mapped(jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, piece), arrays))
        return jax.tree.map(
            partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0), results, found
        )

    step_shapes = jax.eval_shape(mapped := jax.jit(mapped), jax.tree.map(lambda array: array[:piece], arrays))
    zeros = jax.tree.map(lambda part: jnp.zeros((total, *part.shape[1:]), part.dtype), step_shapes)
    return jax.lax.fori_loop(0, -(-(total if rows is None else rows) // piece), step, zeros)


def sum_pieces(
    function: Callable, shared: Any, array: Int[Array, "B ..."], rows: Array, spread: Spread
) -> Any:
    """The sum of `function(shared, a piece of array)` over its first `rows` rows, which the devices take in turn.

    `array` holds row numbers, of which -1 must add nothing.
    """
    piece, devices = spread.piece, spread.mesh.size if spread.mesh else 1
    function = jax.jit(function)  # so that it is traced once

    def on_device(shared: Any, array: Array, rows: Array) -> Any:
        def step(index: Array, totals: Any) -> Any:
            start = (index * devices + (jax.lax.axis_index("devices") if spread.mesh else 0)) * piece
            some = array.at[start + jnp.arange(piece)].get(mode="fill", fill_value=-1)
            return jax.tree.map(jnp.add, totals, function(shared, some))

        zeros = jax.tree.map(
            jnp.zeros_like,
            jax.eval_shape(function, shared, jnp.zeros_like(array, shape=(piece, *array.shape[1:]))),
        )
        totals = jax.lax.fori_loop(0, -(-rows // (piece * devices)), step, zeros)
        return jax.lax.psum(totals, "devices") if spread.mesh else totals

    if spread.mesh is None:
        return on_device(shared, array, rows)
    return jax.shard_map(on_device, mesh=spread.mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(
        shared, array, rows
    )


def over_shards(function: Callable, shared: Any, arrays: Any) -> Any:
    """Under a trace: `function(shared, arrays)` on each device's own rows, if the arrays lie on a mesh."""
    leaves = jax.tree.leaves(arrays)
    sharding = max(
        (jax.typeof(leaf).sharding for leaf in leaves),
        key=lambda one: (one.spec[0] is not None, one.mesh.size),
    )
    mesh = sharding.mesh
    if mesh.size <= 1 or mesh.manual_axes:
        return function(shared, arrays)
    # Along automatic axes a trace cannot see how the arrays lie, and rows are the only cut that needs no traffic.
    axes = sharding.spec[0] or (
        mesh.auto_axes if mesh.auto_axes and len(leaves[0]) % mesh.size == 0 else None
    )
    if not (axes or mesh.explicit_axes):
        return function(shared, arrays)
    specs = jax.P(), jax.P(axes)
    if mesh.explicit_axes:
        shared, arrays = (
            jax.reshard(tree, jax.NamedSharding(mesh, spec))
            for tree, spec in zip((shared, arrays), specs, strict=True)
        )
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)(
        shared, arrays
    )


def per_shard(function: Callable, arrays: Any, like: jax.Array) -> Any:
    """Outside a trace: `function(device, first row, arrays)` on each device's own rows, which lie as `like`'s do."""
    sharding = like.sharding
    if len(sharding.device_set) == 1:
        return function(like.device, 0, jax.device_put(arrays, like.device))
    if isinstance(sharding, jax.NamedSharding):
        sharding = jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec[:1]))
    leaves, structure = jax.tree.flatten(jax.device_put(arrays, sharding))

    def on_device(shards: tuple) -> Any:
        own = jax.tree.unflatten(structure, [shard.data for shard in shards])
        return function(shards[0].device, shards[0].index[0].start or 0, own)

    shards = list(zip(*(leaf.addressable_shards for leaf in leaves), strict=True))
    return jax.tree.map(
        lambda *parts: jax.make_array_from_single_device_arrays(
            (len(like), *parts[0].shape[1:]), sharding, list(parts)
        ),
        *in_parallel(on_device, shards, len(shards)),
    )
