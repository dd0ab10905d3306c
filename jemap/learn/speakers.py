"""A corpus's cells on the device, and a pass over some of its speakers for the evidence of a dense prior.

Speakers with equal counts are put in one tile. `vmap` over their sums alone then factorises once for them all.
"""

from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Float, Int

from jemap.batching.pieces import Spread, padded
from jemap.batching.place import Place
from jemap.core.evidence import log_evidence
from jemap.core.namespace import Array
from jemap.core.prior import Prior, Whitened, whitened
from jemap.core.stats import Stats
from jemap.groups import Groups
from jemap.learn.corpus import Averages
from jemap.solvers.base import Work

WIDTHS = (1, 8, 64, 512)


class Speakers(NamedTuple):
    """All but `spread` is on the device. Parts of one corpus have the same shapes, and so share their programs."""

    stats: Stats  # of the whole corpus
    members: Int[Array, "B T"]  # -1 is padding
    tiles: Int[Array, ""]  # that are not all padding
    size: Float[Array, ""]
    spread: Spread

    def evidence(self, prior: Prior) -> Float[Array, ""]:
        """Their total log evidence, which can be differentiated once."""

        def of_tile(form: Whitened, stats: Stats, members: Int[Array, " T"]) -> Float[Array, ""]:
            counts = stats.counts[members[0]]
            each = jax.vmap(lambda sums: log_evidence(form, Stats(counts, sums)))(stats.sums[members])
            return each @ (members >= 0).astype(each.dtype)

        def total(form: Whitened, stats: Stats, members: Int[Array, "B T"]) -> Float[Array, ""]:
            return jax.vmap(partial(of_tile, form, stats))(members).sum()

        def of_piece(shared: tuple[Whitened, Stats], members: Int[Array, "B T"]) -> tuple[Array, Whitened]:
            return jax.value_and_grad(total)(*shared, members)

        # The gradient is summed along with the value, so that no piece's factors need be kept for a backward pass.
        form = whitened(prior)
        fixed = jax.lax.stop_gradient(form)
        value, slope = self.spread.sum(of_piece, (fixed, self.stats), self.members, self.tiles)
        return value + optax.tree.vdot(slope, optax.tree.sub(form, fixed))


def evidence_and_slope(prior: Prior, speakers: Speakers) -> tuple[Float[Array, ""], Prior]:
    return jax.value_and_grad(speakers.evidence)(prior)


class Packed:
    """Sends a corpus to the device once, and gives any of its speakers."""

    def __init__(self, cells: Averages) -> None:
        self.cells, self._place, self._patterns = cells, Place.of(), _patterns(cells.counts)
        size, sharing = cells.offsets[0].size, np.unique_counts(self._patterns).counts
        self._width = min(WIDTHS, key=lambda width: (-(-sharing // width)).sum() * (width + size / 2 + 4))
        self._tiles = int((-(-sharing // self._width)).sum())
        self.flops = self._tiles * size**2 * (3.3 * size + 6 * self._width + 1000)  # roughly, for one pass
        self._work = Work(size * max(size, self._width))

    def numbers(self, passes: int) -> float:
        """That so many passes go over, roughly."""
        size = self.cells.offsets[0].size
        return passes * self._tiles * size * (size + self._width)

    @cached_property
    def _stats(self) -> Stats:
        return self._place.put(Stats(*map(padded, self.cells.stats)))

    def speakers(self, rows: Int[np.ndarray, " P"]) -> Speakers:
        _, starts, sizes, order = Groups.of(self._patterns[rows]).divided(self._width)
        places = np.arange(self._width)
        candidates = rows[order.take(starts[:, None] + places, mode="clip")]
        members = np.where(places < sizes[:, None], candidates, -1)
        members = padded(members.astype(np.int32), self._tiles, fill=-1)
        spread = Spread.over(self._place, self._tiles * len(rows) // len(self._patterns), self._work)
        return self._place.put(Speakers(self._stats, members, len(sizes), float(len(rows)), spread))


def _patterns(counts: Float[np.ndarray, "P C"]) -> Int[np.ndarray, " P"]:
    """A number for each distinct row."""
    rows = np.ascontiguousarray(counts).view(f"V{counts[0].nbytes}").ravel()
    return np.unique_inverse(rows).inverse_indices
