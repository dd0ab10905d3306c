"""The solvers under a caller's `jit`, `vmap` or `grad`, where values are unknown and all must be one program.

The solvers give the values. Derivatives come from the equations in `core`, which are smooth in every argument,
even at a count of zero and at equal eigenvalues.
"""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jemap.batching.pieces import in_pieces
from jemap.batching.place import Place, power_of_two
from jemap.batching.shards import over_shards
from jemap.batching.tiles import Tiling
from jemap.core.evidence import log_evidence
from jemap.core.namespace import full_precision
from jemap.core.posterior import Posterior, means_from, posterior
from jemap.core.prior import Prior, Whitened, whitened
from jemap.core.scoring import Exact, scores
from jemap.core.stats import Stats, deviations, each_times
from jemap.solvers import choose
from jemap.solvers.base import MEANS, Solution, Solver, Want, Work

RETRIED_AT_ONCE = 16


@full_precision
def solve(prior: Prior, stats: Stats, want: Want, solver: Solver | None) -> Solution:
    """A speaker with bad values, or whose answer would lose its precision, gets NaN."""
    return over_shards(partial(_differentiable, want, solver), prior, stats)


@jax.jit
@full_precision
def log_density(
    noise: Float[Array, "C D D"], found: Posterior, x: Float[Array, "N D"], speakers: Int[Array, " N"]
) -> Float[Array, "N C"]:
    """A token of a speaker who is not there gets NaN."""
    (rows, classes, features), rule = found.means.shape, Exact(noise)
    owners = speakers.clip(0, rows - 1).astype(jnp.int32)
    order, sizes = jnp.argsort(owners), jnp.bincount(owners, length=rows).astype(jnp.int32)
    width = min(power_of_two(len(x) / rows / 2), 64)
    piece = piece_size(len(x) // width + 1, Work(classes * features * max(width, features)), x.dtype)
    predictive = jax.checkpoint(partial(rule.predictive, None))
    predictives = jax.lax.map(predictive, found, batch_size=piece_size(rows, Work(noise.size), x.dtype))
    tiling = Tiling(width, piece, differentiable=True)
    packed = tiling.map(lambda *tile: scores(rule, *tile).log_density, predictives, sizes, (x[order],))
    return jnp.where((owners == speakers)[:, None], jnp.zeros_like(packed).at[order].set(packed), jnp.nan)


def piece_size(rows: int, work: Work, dtype: jnp.dtype) -> int:
    return Place.of(dtype=dtype).lone_piece(rows, work)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(want: Want, solver: Solver | None, prior: Prior, stats: Stats) -> Solution:
    return _batchable(want, solver)(prior, stats)._replace(ok=None)


@cache
def _batchable(want: Want, solver: Solver | None) -> Callable[[Prior, Stats], Solution]:
    """Under `vmap`, speakers who share a prior become one batch, and so share its preparation too."""
    function = jax.custom_batching.custom_vmap(lambda prior, stats: _solve(want, solver, prior, stats))

    @function.def_vmap
    def merged(size: int, batched: list, prior: Prior, stats: Stats) -> tuple[Solution, Solution]:
        def spread(tree: tuple, flags: tuple) -> tuple:
            return jax.tree.map(
                lambda a, flag: a if flag else jnp.broadcast_to(a, (size, *a.shape)), tree, flags
            )

        stats = spread(stats, batched[1])  # type: ignore[assignment]
        if any(jax.tree.leaves(batched[0])):
            found = jax.lax.map(lambda pair: function(*pair), (spread(prior, batched[0]), stats))
        else:
            found = over_shards(
                function, prior, jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), stats)
            )
            found = jax.tree.map(lambda part: part.reshape(*stats.counts.shape[:2], *part.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    return function


@full_precision
def _solve(want: Want, named: Solver | None, prior: Prior, stats: Stats) -> Solution:
    prior = jax.lax.optimization_barrier(prior)  # XLA would take seconds to fold a constant one

    def prepared(solver: Solver) -> Callable[[Stats], Solution]:
        state = solver.init(prior, solver.reference(stats.counts))

        def one(stats: Stats) -> Solution:
            ok, *parts = solver.checked(state, stats, want)
            return Solution(ok, *jax.tree.map(lambda part: jnp.where(ok, part, jnp.nan), parts))

        return one

    def size(solver: Solver) -> int:
        return piece_size(len(stats.counts), solver.work(prior, want.variances), stats.sums.dtype)

    def everyone(solver: Solver) -> Solution:
        return in_pieces(prepared(solver), stats, size(solver))

    specialised, general = (None, named) if named else choose.for_shapes(prior, len(stats.counts), want)
    if specialised:
        suits = jnp.all(specialised.takes(stats.counts, specialised.reference(stats.counts)))
        found = jax.lax.cond(suits, partial(everyone, specialised), partial(everyone, general))
    else:
        found = everyone(general)
        if general == choose.direct(prior):
            return found
    careful = choose.direct(prior, quick_to_compile=True)
    return _retried(lambda: prepared(careful), stats, found, min(size(careful), RETRIED_AT_ONCE))


def _retried(prepare: Callable, stats: Stats, found: Solution, at_once: int) -> Solution:
    """Solve again those who failed, a few at a time. Usually there are none, and the loop does not run."""

    def retry(state: tuple[Array, Solution]) -> tuple[Array, Solution]:
        waiting, found = state
        rows = jax.lax.top_k(waiting.astype(jnp.int32), at_once)[1]
        again = jax.vmap(prepare())(jax.tree.map(lambda array: array[rows], stats))
        rows = jnp.where(waiting[rows], rows, len(waiting))
        found = jax.tree.map(lambda whole, part: whole.at[rows].set(part), found, again)
        return waiting.at[rows].set(False), found

    return jax.lax.while_loop(lambda state: state[0].any(), retry, (~found.ok, found))[1]


@_differentiable.defjvp
@full_precision
def _tangent(want: Want, solver: Solver | None, primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    found = _differentiable(want, solver, *primals)
    equations = partial(_implicit_means, solver, found.means) if want == MEANS else partial(_plain, want)
    return found, jax.jvp(equations, primals, tangents)[1]


def _plain(want: Want, prior: Prior, stats: Stats) -> Solution:
    form = whitened(prior)

    @jax.checkpoint  # or a gradient would keep every speaker's factors
    def one(stats: Stats) -> Solution:
        means, variances = posterior(form, stats) if want.means else (None, None)
        return Solution(None, means, variances, log_evidence(form, stats) if want.evidence else None)

    width = prior.mean.size if prior.cov is not None else max(prior.loadings.shape[1:])
    piece = piece_size(len(stats.counts), Work(2 * prior.mean.size * width), stats.sums.dtype)
    return jax.lax.map(one, stats, batch_size=piece)


def _implicit_means(
    solver: Solver | None, means: Float[Array, "P C D"], prior: Prior, stats: Stats
) -> Solution:
    """Whitened, δ = μ̂ − μ0 solves δ = S0 α and α = b − N δ. So a derivative is one more solve, by the same solver.

    Eliminating α would multiply the solver's error in a derivative by N S0.
    """
    form, counts = whitened(prior), stats.counts[..., None]
    pulled = jax.vmap(partial(deviations, form))(stats)
    identity = jnp.broadcast_to(jnp.eye(means.shape[-1], dtype=means.dtype), prior.noise.shape)
    unit_prior = Prior(jnp.zeros_like(prior.mean), identity, form.cov, form.loadings, form.residual)

    def times_posterior_cov(vectors: Array) -> Array:
        # Tolerances are absolute, and a class with a count of exactly zero would be ignored.
        scale = jnp.linalg.norm(vectors, axis=(1, 2), keepdims=True) / 30 + jnp.finfo(vectors.dtype).tiny
        return (
            scale * _batchable(MEANS, solver)(unit_prior, Stats(stats.counts + 1e-30, vectors / scale)).means
        )

    def equations(unknowns: Float[Array, "2 P C D"]) -> Array:
        offsets, alpha = unknowns
        by_prior = jax.vmap(partial(_times_prior_cov, form))(alpha)
        return jnp.stack([offsets - by_prior, alpha + counts * offsets - pulled])

    def solved(_: Callable, right: Float[Array, "2 P C D"]) -> Array:
        offsets = right[0] + times_posterior_cov(right[1] - counts * right[0])
        return jnp.stack([offsets, right[1] - counts * offsets])

    def solve_tangent(matvec: Callable, right: Float[Array, "2 P C D"]) -> Array:
        # The transposed equations are the same, with the two halves swapped.
        return jax.lax.custom_linear_solve(matvec, right, solved, lambda _, g: solved(_, g[::-1])[::-1])

    known = jax.vmap(partial(each_times, form.whiten))(means - form.mean)
    root = jnp.stack([known, pulled - counts * known])
    offsets, _ = jax.lax.custom_root(equations, root, lambda _, root: root, solve_tangent)
    return Solution(None, jax.vmap(partial(means_from, form))(offsets))


def _times_prior_cov(form: Whitened, vector: Float[Array, "C D"]) -> Float[Array, "C D"]:
    if form.cov is not None:
        return (form.cov @ vector.ravel()).reshape(vector.shape)
    return form.loadings @ jnp.tensordot(vector, form.loadings) + each_times(form.residual, vector)
