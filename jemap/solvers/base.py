"""What a solver is, and the steps that several of them share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jemap.core import linalg
from jemap.core.namespace import Array, namespace
from jemap.core.prior import Prior, Whitened, block_diagonal, whitened
from jemap.core.stats import Stats


class Want(NamedTuple):
    """The parts of a solution that a caller needs. XLA never computes the others."""

    means: bool = False
    variances: bool = False
    evidence: bool = False


MEANS = Want(means=True)


class Solution(NamedTuple):
    """One speaker's answer."""

    ok: Bool[Array, ""]  # false if the solver cannot vouch for the rest
    means: Float[Array, "C D"]
    variances: Float[Array, "C D D"] = None
    evidence: Float[Array, ""] = None


class Work(NamedTuple):
    """What one speaker takes, from which batches are sized."""

    numbers: int  # in the largest working array
    together: int = 1  # speakers who must share a product for it to run at full rate
    pieces: int = 4  # that it takes to repay a call on a CPU


class Solver(ABC):
    """A way to one speaker's posterior. It is a frozen dataclass, and static under `jit`."""

    means_only: ClassVar = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def reference(self, counts: Float[Array, "P C"]) -> Array:
        """What `init` needs to know of a batch's counts, rounded so that like batches can share one state."""
        return np.zeros(0)

    @abstractmethod
    def init(self, prior: Prior, reference: Array) -> Any:
        """The work that all speakers share, on NumPy or JAX as the prior is."""

    @abstractmethod
    def solve(self, state: Any, stats: Stats) -> Solution: ...

    @abstractmethod
    def work(self, prior: Prior, variances: bool) -> Work: ...

    def checked(self, state: Any, stats: Stats, want: Want) -> Solution:
        """The wanted parts of `solve`, which are not `ok` unless they are finite and the counts are valid."""
        solution = self.solve(state, stats)
        parts = [part if wanted else None for part, wanted in zip(solution[1:], want, strict=True)]
        values = (solution.means if want.means else solution.evidence).ravel()
        finite = jnp.isfinite(values @ jnp.ones_like(values))  # a product is XLA's fastest sum
        return Solution(solution.ok & finite & (stats.counts >= 0).all(), *parts)

    def takes(self, counts: Float[Array, "*P C"], reference: Array) -> Bool[Array, "*P"] | bool:
        """Whether speakers with these counts are worth trying."""
        return True


def sample(counts: Float[Array, "P C"]) -> Float[Array, "S C"]:
    """Enough speakers to judge a batch by. They are drawn at random, since a batch's order may have a period."""
    return counts if len(counts) <= 256 else counts[np.random.default_rng(0).integers(len(counts), size=256)]


def dense_form(prior: Prior) -> Whitened:
    form = whitened(prior)
    if form.cov is not None:
        return form
    loadings = form.loadings.reshape(form.mean.size, -1)
    return Whitened(*form[:4], loadings @ loadings.T + block_diagonal(form.residual))


def rotated(form: Whitened, axes: Float[Array, "C D D"]) -> Whitened:
    """The way into and out of whitened coordinates, with each class's turned to these axes."""
    return Whitened(form.mean, axes.mT @ form.whiten, form.colour @ axes, form.log_det)


def coloured(form: Whitened, blocks: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
    """Symmetric matrices taken out of whitened coordinates."""
    half = jnp.einsum("cij,ckj->cik", blocks, form.colour)
    return jnp.einsum("cik,cji->ckj", half, form.colour)


def inverse(matrix: Float[Array, "N N"]) -> tuple[Float[Array, "N N"], Float[Array, ""]]:
    """The inverse and log determinant of a positive definite matrix; NaN for any other."""
    if namespace(matrix) is np:
        from scipy.linalg import lapack

        lower, failed = lapack.dpotrf(matrix, lower=True)
        if failed:
            return np.full_like(matrix, np.nan), np.float64(np.nan)
        triangle = lapack.dpotri(lower, lower=True)[0]
        return triangle.T + np.tril(triangle, -1), 2 * np.log(lower.diagonal()).sum()
    return linalg.inverse(matrix, halvings=1)


def marked_first(marked: Bool[Array, " C"]) -> tuple[Int[Array, " C"], Int[Array, " C"]]:
    """The classes with the marked ones first, and each class's place among them. A sort is slower."""
    before, every = jnp.cumsum(marked), jnp.arange(len(marked))
    places = jnp.where(marked, before - 1, before[-1] + every - before)
    return jnp.zeros_like(places).at[places].set(every), places


def submatrix(
    matrix: Float[Array, "CD CD"], rows: Int[Array, " I"], columns: Int[Array, " J"], classes: int
) -> Float[Array, "ID JD"]:
    """The blocks of `matrix` for the classes in `rows` and `columns`."""
    features = len(matrix) // classes
    lines = (rows[:, None] * features + jnp.arange(features)).reshape(-1, 1)
    pieces = matrix.reshape(-1, features).at[lines * classes + columns].get(mode="promise_in_bounds")
    return pieces.reshape(len(lines), -1)
