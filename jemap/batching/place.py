"""Where work runs, and how much of it at once. A row is a speaker, or a tile of tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jemap.core.namespace import Array, is_jax
from jemap.solvers.base import Work
from jemap.threads import cores

CACHE_BYTES = 2**20  # of one working array on a CPU: a few of them stay in a core's cache
CPU_BYTES = 2**28  # of scratch for one chunk on a CPU
CARD_SHARE = 8  # a chunk's scratch may take this fraction, inverted, of a card's memory
WORKING_ARRAYS = 8  # that a program holds at once, at most


@dataclass(frozen=True)
class Place(ABC):
    devices: tuple[jax.Device, ...]
    dtype: np.dtype
    budget: int  # the bytes of scratch that one chunk may take

    @staticmethod
    def of(device: jax.Device | None = None, dtype: Any = np.float64) -> "Place":
        """By default all the local devices, or the one that the caller has made JAX's default."""
        chosen = device or jax.default_device.value
        devices = (chosen,) if isinstance(chosen, jax.Device) else tuple(jax.local_devices(backend=chosen))
        if memory := card_memory(devices[0]):
            return Cards(devices, np.dtype(dtype), memory // CARD_SHARE)
        return Cpu(devices, np.dtype(dtype), CPU_BYTES)

    @abstractmethod
    def chunk(self, rows: int, work: Work) -> tuple[int, int]:
        """The rows in a chunk and in a piece, for a job of `rows`."""

    @abstractmethod
    def piece(self, rows: int, work: Work) -> int:
        """For a loop over `rows` that runs beside other chunks' loops."""

    @abstractmethod
    def lone_piece(self, rows: int, work: Work) -> int:
        """For a program that has the device to itself."""

    @abstractmethod
    def capacity(self, speakers: int, sizes: Int[np.ndarray, " P"], classes: int, numbers: int) -> int:
        """The tokens, of so many `numbers`, that a chunk of `speakers` has room for. Spare room takes no work."""

    @abstractmethod
    def threads(self, size: int, work: Work) -> int:
        """How many chunks of this size are in flight at once."""

    def fits(self, numbers: int) -> int:
        """How many rows fit the budget, if a row's largest working array holds `numbers` numbers."""
        return power_of_two(self.budget // (WORKING_ARRAYS * max(numbers, 16) * self.dtype.itemsize))

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        return jax.sharding.Mesh(np.array(self.devices), ("devices",)) if len(self.devices) > 1 else None

    def put(self, tree: Any) -> Any:
        """`tree` for one program that runs on all the devices."""
        return self._put(tree, jax.NamedSharding(self.mesh, jax.P()) if self.mesh else self.devices[0])

    def copies(self, tree: Any) -> list[Any]:
        """`tree` for each device to run chunks of its own."""
        return [self._put(tree, device) for device in self.devices]

    def _put(self, tree: Any, where: Any) -> Any:
        def narrowed(leaf: Any) -> Array:
            leaf = leaf if is_jax(leaf) else np.asarray(leaf)
            return leaf.astype(self.dtype, copy=False) if leaf.dtype == np.float64 else leaf

        return jax.device_put(jax.tree.map(narrowed, tree), where)


class Cpu(Place):
    """Sizes follow the cache, and hardly the job, so that a new job seldom compiles anything."""

    def chunk(self, rows: int, work: Work) -> tuple[int, int]:
        piece = self.piece(rows, work)
        return min(piece * work.pieces, self.fits(work.numbers)), piece

    def piece(self, rows: int, work: Work) -> int:
        cached = CACHE_BYTES // (max(work.numbers, 16) * self.dtype.itemsize)
        return min(power_of_two(max(cached, work.together)), self.fits(work.numbers))

    def lone_piece(self, rows: int, work: Work) -> int:
        """XLA spreads a step over the cores only if it is large."""
        return min(rows, self.fits(work.numbers), self.piece(rows, work) * (8 if work.numbers < 1000 else 4))

    def capacity(self, speakers: int, sizes: Int[np.ndarray, " P"], classes: int, numbers: int) -> int:
        room = 4 * classes * speakers
        while room < min(speakers, len(sizes)) * sizes.mean():
            room *= 4
        return min(room, max(CACHE_BYTES // numbers, 1024))

    def threads(self, size: int, work: Work) -> int:
        """XLA leaves LAPACK calls and small loops on one core."""
        return min(2 * cores(), 2 * self.fits(work.numbers) // size, 32)


class Cards(Place):
    """A job comes in at least four chunks, so that copying overlaps computing, and padding the last adds little."""

    def chunk(self, rows: int, work: Work) -> tuple[int, int]:
        size = self.piece(max(rows // len(self.devices), 4 * min(rows, 64)), work)
        return size, size

    def piece(self, rows: int, work: Work) -> int:
        return min(power_of_two(rows / 4), self.fits(work.numbers))

    def lone_piece(self, rows: int, work: Work) -> int:
        return min(rows, self.fits(work.numbers))

    def capacity(self, speakers: int, sizes: Int[np.ndarray, " P"], classes: int, numbers: int) -> int:
        """Spare room is sent all the same."""
        return min(rounded_up(int(np.ceil(min(speakers, len(sizes)) * sizes.mean()))), self.fits(numbers))

    def threads(self, size: int, work: Work) -> int:
        return 3 * len(self.devices)


def card_memory(device: jax.Device) -> int | None:
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit", 2**33)


def power_of_two(at_most: float) -> int:
    return 1 << max(int(at_most).bit_length() - 1, 0)


def rounded_up(size: int) -> int:
    """By at most a quarter, to one of four sizes an octave."""
    return size + -size % power_of_two(size / 4)
