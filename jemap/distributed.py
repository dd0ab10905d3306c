"""Several processes under `jax.distributed`, each with a share of the tokens. See docs/scale.md.

Only arrays travel, by JAX's collectives. Before each one the processes compare what they are about to do, so one
that has failed can say so in its place, and none is left waiting.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Int

from jemap.errors import JemapError

T = TypeVar("T")
PROCESS = "{process}"  # in a path, stands for each process's rank
NUMBERS_AT_ONCE = 1 << 22


class Team:
    """The processes that share a job. All must make the same calls in the same order. A team of one needs no JAX."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self._inside = False  # a `together` block
        self._listening = True  # whether the others will come to another call

    def gather(self, value: Any, purpose: str) -> list[Any]:
        """Every process's small value, as JSON gives it back. All must have the same `purpose`."""
        if self.size == 1:
            return [value]
        self._listening = False
        purposes, values = zip(*_gather_json([purpose, value]), strict=True)
        if None in purposes:
            raise JemapError(f"process {purposes.index(None)} stopped: {values[purposes.index(None)]}")
        if len(set(purposes)) > 1:
            raise JemapError(
                f"the processes are out of step (this one is {purpose}). All must make the same calls, "
                "with the same model and options"
            )
        self._listening = True
        return list(values)

    def wait(self, purpose: str) -> None:
        """Return once every process has come this far."""
        self.gather(None, purpose)

    def total(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each array summed over the processes."""
        if self.size == 1:
            return list(arrays)
        self.wait(f"summing {[array.shape for array in arrays]}")
        return [_summed(array) for array in arrays]

    def first(self, arrays: Sequence[np.ndarray | None]) -> list[Any]:
        """Process 0's float64 arrays, bit for bit. Two machines can round the same sums differently."""
        if self.size == 1:
            return list(arrays)
        shapes = self.gather([None if array is None else array.shape for array in arrays], "agreeing")[0]
        return [
            None if shape is None else _summed(np.full(shape, -0.0) if self.rank else np.asarray(array))
            for shape, array in zip(shapes, arrays, strict=True)
        ]

    def send(
        self, destinations: Int[np.ndarray, " N"] | None, columns: Sequence[np.ndarray], purpose: str
    ) -> list[np.ndarray]:
        """Send each row of the columns to its process, or to all. Gives the rows received, in the senders' order.

        Rows that are shorter than another process's are padded with zeros.
        """
        if self.size == 1:
            return list(columns)
        rows = (
            [np.arange(len(columns[0]))]
            if destinations is None
            else [np.flatnonzero(destinations == rank) for rank in range(self.size)]
        )
        sizes, shapes = zip(
            *self.gather([list(map(len, rows)), [c.shape[1:] for c in columns]], purpose), strict=True
        )
        room, received = _room(np.max(sizes)), []
        for column, shape in zip(columns, map(max, zip(*shapes, strict=True)), strict=True):
            padded = np.zeros((len(rows), room, *shape), column.dtype)
            for part, some in zip(padded, rows, strict=True):
                part[: len(some), *map(slice, column.shape[1:])] = column[some]
            name = "all_gather" if destinations is None else "all_to_all"
            parts = _collective(name, padded) if padded.size else [padded[0]] * self.size
            received.append(
                np.concatenate([part[: n[self.rank % len(n)]] for part, n in zip(parts, sizes, strict=True)])
            )
        return received

    def in_step(self, items: Iterable[T], purpose: str) -> Iterator[T | None]:
        """The items, and then None for as long as any other process has more."""
        iterator = iter(items)
        while any(self.gather((item := next(iterator, None)) is not None, purpose)):
            yield item

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that all the processes finish, or that raises on all of them."""
        if self.size == 1:
            yield
            return
        outermost, self._inside = not self._inside, True
        self._listening |= outermost
        try:
            yield
            self.wait("finishing")
        except Exception as error:
            if outermost and self._listening and not isinstance(error, _LostContact):
                cause = str(error) if isinstance(error, JemapError) else f"{type(error).__name__}: {error}"
                with suppress(_LostContact):
                    _gather_json([None, cause])
            raise
        finally:
            self._inside = not outermost

    def own(self, path: str | os.PathLike[str]) -> Path:
        """The path, with this process's rank in place of `{process}` if there are several."""
        return Path(os.fspath(path).replace(PROCESS, str(self.rank)) if self.size > 1 else path)


ALONE = Team()
_alone = ContextVar("alone", default=False)


def current() -> Team:
    """All the processes of `jax.distributed`. A program that has not imported JAX has not started it."""
    initialized = getattr(sys.modules.get("jax.distributed"), "is_initialized", None)
    return ALONE if _alone.get() or initialized is None or not initialized() else _everyone()


@contextmanager
def alone() -> Iterator[None]:
    """Within this block, in a distributed program, fit and adapt on this process's tokens only."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


class _LostContact(JemapError):
    pass


@cache
def _everyone() -> Team:
    import jax
    from jax.experimental.multihost_utils import live_devices

    # Gloo allows only 30 s for all to come to the first collective. This waits for as long as they live.
    with live_devices(jax.devices()):
        return Team(jax.process_index(), jax.process_count())


def _gather_json(value: Any) -> list[Any]:
    text = json.dumps(value, default=np.generic.item).encode()
    length = _collective("all_gather", np.array([len(text)])).max()
    texts = _collective("all_gather", np.frombuffer(text.ljust(_room(length)), np.uint8)[None])
    return [json.loads(theirs.tobytes()) for theirs in texts]


def _summed(array: np.ndarray) -> np.ndarray:
    flat = np.array(array, order="C").reshape(-1)
    for start in range(0, len(flat), NUMBERS_AT_ONCE):
        piece = flat[start : start + NUMBERS_AT_ONCE]
        own = np.pad(piece, (0, _room(len(piece)) - len(piece)))
        piece[:] = _collective("psum", own[None])[0, : len(piece)]
    return flat.reshape(array.shape)


def _room(size: int) -> int:
    """Few sizes, so that few programs are compiled."""
    return max(256, 1 << int(size - 1).bit_length())


def _collective(name: str, own: np.ndarray) -> np.ndarray:
    """What this process gets from a collective along the first axis, over one device of each process."""
    import jax

    from jemap.batching.programs import computing

    with computing():
        function, sharding = _compiled(name)
        try:
            found = function(jax.make_array_from_process_local_data(sharding, own))
            return np.asarray(found.addressable_data(0))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise _LostContact(f"lost contact with another process, which may have died ({cause})") from None


@cache
def _compiled(name: str) -> tuple[Callable, Any]:
    import jax

    operations = {
        "psum": lambda own: jax.lax.psum(own, "processes"),
        "all_gather": lambda own: jax.lax.all_gather(own, "processes", tiled=True),
        "all_to_all": lambda own: jax.lax.all_to_all(own, "processes", 0, 0, tiled=True),
    }
    devices = [jax.local_devices(rank)[0] for rank in range(jax.process_count())]
    mesh, rows = jax.sharding.Mesh(np.array(devices), ("processes",)), jax.P("processes")
    function = jax.shard_map(operations[name], mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return jax.jit(function), jax.NamedSharding(mesh, rows)
