"""Every solver, and the automatic choice, against the joint Gaussian conditioned directly."""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import pytest
from oracle import assert_posterior, condition, draw_sums, random_prior

import jemap
from jemap.solvers import CG, QR, Cholesky, LowRank, RankUpdate

SHAPES = [(1, 1), (2, 1), (1, 3), (5, 2), (7, 9)]


def ragged(rng, speakers, classes):
    """Zeros, whole numbers and fractions from a billionth to hundreds."""
    kinds = [rng.poisson(2, (speakers, classes)), 10 ** rng.uniform(-9, 2.5, (speakers, classes))]
    counts = np.where(rng.random((speakers, 1)) < 0.5, *kinds) * (rng.random((speakers, classes)) < 0.8)
    counts[0] = 0
    return counts


def check(solver, rng, prior, counts, reference=None):
    """The solver by itself, with no other to pass a speaker on to."""
    sums = draw_sums(rng, prior, counts)
    state = solver.init(prior, solver.reference(counts) if reference is None else reference)
    with jax.enable_x64(True):
        ok, *found = solve_each(solver, state, jemap.Stats(counts, sums))
    assert np.all(ok), "the solver gave up on a speaker"
    assert_posterior(prior, found, condition(prior, counts, sums))


@partial(jax.jit, static_argnums=0)
def solve_each(solver, state, stats):
    return jax.vmap(solver.solve, (None, 0))(state, stats)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("solver", "forms"),
    [
        (Cholesky(), ("dense", "singular", "factor")),
        (Cholesky(tiled=False), ("singular",)),
        (CG(), ("dense", "factor", "eigenvoices")),
        (CG(sparse=True), ("dense",)),
        (LowRank(), ("factor", "eigenvoices")),
        (LowRank(lookup=True), ("factor", "eigenvoices")),
        (QR(), ("factor", "singular")),
    ],
    ids=str,
)
def test_ragged_counts(shape, solver, forms):
    rng = np.random.default_rng(shape)
    for form in forms * 2:
        counts = ragged(rng, 12, shape[0])
        counts = (
            counts.clip(max=20)
            if solver.means_only
            else counts.round() % 32
            if solver == LowRank(lookup=True)
            else counts
        )
        check(solver, rng, random_prior(rng, *shape, form), counts)


@pytest.mark.parametrize(("shape", "heard"), [((5, 2), 1), ((7, 9), 4)])
def test_cholesky_on_the_heard_classes_only(shape, heard):
    rng = np.random.default_rng(1)
    for form in ("dense", "singular"):
        said = rng.permuted(np.tile(np.arange(shape[0]) < heard, (12, 1)), axis=1)
        check(Cholesky(heard), rng, random_prior(rng, *shape, form), ragged(rng, 12, shape[0]) * said)


@pytest.mark.parametrize("shape", SHAPES)
def test_equal_counts_share_a_factorisation(shape):
    rng = np.random.default_rng(shape)
    for pattern in ragged(rng, 6, shape[0]):
        for form in ("dense", "singular"):
            check(RankUpdate(), rng, random_prior(rng, *shape, form), np.tile(pattern, (5, 1)))


@pytest.mark.parametrize(("shape", "changed"), [((2, 1), 1), ((7, 9), 2)])
def test_rank_update_adds_and_takes_away(shape, changed):
    rng = np.random.default_rng(shape)
    for form in ("dense", "singular") * 4:
        prior = random_prior(rng, *shape, form)
        widest = np.linalg.eigvals(np.linalg.solve(prior.noise, prior.blocks)).real.max()
        pattern, *others = ragged(rng, 14, shape[0])[1:].clip(max=3000 / widest)
        differs = rng.permuted(np.tile(np.arange(shape[0]) < changed, (12, 1)), axis=1)
        check(RankUpdate(changed), rng, prior, np.where(differs, others, pattern), pattern)


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize(
    "solver", ["cg", "cholesky", "low_rank", "qr", "rank_update", Cholesky(heard=2)], ids=str
)
def test_a_named_solver_gives_the_same_answer_in_and_out_of_a_trace(form, solver):
    rng = np.random.default_rng(0)
    prior, counts = random_prior(rng, 5, 2, form), ragged(rng, 40, 5)
    sums, call = draw_sums(rng, prior, counts), partial(jemap.adapt, variances=solver != "cg", solver=solver)
    with jax.enable_x64(True):
        for found in call(prior, counts, sums), jax.jit(call)(prior, counts, sums):
            assert_posterior(prior, found, condition(prior, counts, sums))


def test_the_named_solver_is_the_one_that_runs():
    @dataclass(frozen=True)
    class Stubborn(LowRank):
        def solve(self, state, stats):
            return super().solve(state, stats)._replace(means=0 * stats.sums + 7)

    prior, stats = random_prior(np.random.default_rng(0), 5, 2), (np.ones((3, 5)), np.ones((3, 5, 2)))
    call = partial(jemap.adapt, prior, solver=Stubborn())
    assert (call(*stats).means == 7).all() and (jax.jit(call)(*stats).means == 7).all()


@pytest.mark.parametrize(("solver", "message"), [("lu", "one of cg, cholesky"), ("cg", "variances=False")])
def test_a_solver_that_cannot_do_the_job_is_refused(solver, message):
    with pytest.raises(jemap.JemapError, match=message):
        jemap.adapt(random_prior(np.random.default_rng(0), 1, 1), [1], [[1.0]], solver=solver)


@pytest.mark.parametrize("form", ["dense", "singular", "factor", "eigenvoices"])
@pytest.mark.parametrize("seed", range(4))
def test_the_automatic_choice_on_wild_counts(form, seed):
    rng = np.random.default_rng(seed)
    prior = random_prior(rng, 7, 9, form)
    counts = ragged(rng, 80, 7) * 10.0 ** rng.integers(0, seed + 1, (80, 7))
    counts = counts.clip(max=1e4)  # beyond this, the oracle is the less precise
    sums = draw_sums(rng, prior, counts)
    expected = condition(prior, counts, sums)
    assert_posterior(prior, jemap.adapt(prior, counts, sums, variances=False), expected)
    assert_posterior(prior, jemap.adapt(prior, counts, sums), expected)
    np.testing.assert_allclose(jemap.log_evidence(prior, counts, sums), expected[2], rtol=1e-7, atol=1e-6)


@pytest.mark.parametrize("most", [1e6, 1e9, 1e12])
@pytest.mark.parametrize("form", ["singular", "eigenvoices"])
def test_huge_counts_with_a_singular_prior(form, most):
    """Against the posterior of the latent vector, in exact rational arithmetic."""
    from fractions import Fraction

    rng = np.random.default_rng(3)
    loadings = rng.integers(-3, 4, (5, 2, 3)).astype(float)
    parts = np.zeros((5, 2)), np.tile(np.eye(2), (5, 1, 1))
    flat = loadings.reshape(10, 3)
    prior = (
        jemap.Prior.dense(parts[0], flat @ flat.T, parts[1])
        if form == "singular"
        else jemap.Prior.factor(parts[0], loadings, 0 * parts[1], parts[1])
    )
    counts = np.array([[most, 1, 0, 2, 0], [most] * 5, [3, 0, 0, most, 0.5]])
    sums = draw_sums(rng, prior, counts)
    exact = np.vectorize(Fraction, otypes=[object])
    for variances in (False, True):
        for n, total, found in zip(
            counts, sums, jemap.adapt(prior, counts, sums, variances).means, strict=True
        ):
            u = exact(flat)
            system = np.column_stack(
                [exact(np.eye(3)) + (u.T * exact(np.repeat(n, 2))) @ u, u.T @ exact(total.ravel())]
            )
            for i in range(3):
                system[i] /= system[i, i]
                others = np.arange(3) != i
                system[others] -= np.outer(system[others, i], system[i])
            np.testing.assert_allclose(found.ravel(), (u @ system[:, 3]).astype(float), atol=1e-7, rtol=0)


def test_counts_beyond_all_precision_are_refused():
    prior = random_prior(np.random.default_rng(0), 5, 2, "eigenvoices")
    with pytest.raises(jemap.JemapError, match=r"row 0 .*1e\+30"):
        jemap.adapt(prior, [[1e30, 0, 0, 0, 1]], np.ones((1, 5, 2)))


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize("mostly", ["equal", "nearly equal", "sparse", "ragged"])
def test_a_large_job_of_mixed_counts(form, mostly):
    """Most speakers suit one solver, and the others must not be lost on the way to theirs."""
    rng, size = np.random.default_rng(0), 3001
    prior = random_prior(rng, 16, 8, form)
    prior = prior._replace(noise=prior.blocks)
    kinds = {
        "equal": np.full((size, 16), 2.0),
        "nearly equal": 2
        + rng.permuted(np.eye(1, 16).repeat(size, 0), axis=1) * rng.integers(-2, 5, (size, 1)),
        "sparse": rng.poisson(0.15, (size, 16)),
        "ragged": rng.poisson(4, (size, 16)),
    }
    counts = np.where(rng.random((size, 1)) < 0.9, kinds[mostly], ragged(rng, size, 16))
    sums = draw_sums(rng, prior, counts)
    expected = condition(prior, counts[::30], sums[::30])
    found = *jemap.adapt(prior, counts, sums), jemap.log_evidence(prior, counts, sums)
    assert_posterior(prior, [part[::30] for part in found], expected)
    assert_posterior(prior, [jemap.adapt(prior, counts, sums, False).means[::30]], expected)
