"""The array layer under `jit`, `vmap` and `grad`, against the joint Gaussian and finite differences of it."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import log_densities, tally
from oracle import assert_posterior, condition, draw_sums, full_cov, random_prior

import jemap
from jemap import Prior

MANY = 1100  # enough for the solvers of large jobs


@pytest.fixture(autouse=True)
def strict_float64():
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        yield


def problem(form="dense", speakers=6, features=2):
    rng = np.random.default_rng(0)
    prior = random_prior(rng, 5, features, form)
    counts = rng.poisson(1.5, (speakers, 5)).astype(float)
    return prior, counts, draw_sums(rng, prior, counts)


@pytest.mark.parametrize("form", ["dense", "singular", "factor"])
@pytest.mark.parametrize(("speakers", "variances"), [(6, True), (MANY, True), (MANY, False)])
def test_one_program_serves_every_kind_of_counts(form, speakers, variances):
    prior, ragged, _ = problem(form, speakers, features=8)
    call, rng = jax.jit(partial(jemap.adapt, variances=variances)), np.random.default_rng(1)
    for counts in ragged, 0 * ragged + ragged[0], ragged * 10 ** rng.uniform(-3, 1.5, ragged.shape):
        sums, some = draw_sums(rng, prior, counts), slice(None, None, 1 + speakers // 20)
        found = jax.tree.map(lambda part, some=some: part[some], call(prior, counts, sums))
        assert_posterior(prior, found, condition(prior, counts[some], sums[some]))


def test_speakers_whom_conjugate_gradients_fail_are_solved_again_in_the_program():
    prior, counts, _ = problem("singular", MANY)
    counts[::25] *= 1000
    sums = draw_sums(np.random.default_rng(0), prior, counts)
    found = jax.jit(partial(jemap.adapt, variances=False))(prior, counts, sums).means
    assert_posterior(prior, [found], [jemap.adapt(prior, counts, sums, solver="qr").means])


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_vmap_over_speakers_and_over_priors(form):
    prior, counts, sums = problem(form, MANY)
    expected = condition(prior, counts[:6], sums[:6])
    means = jax.vmap(lambda n, total: jemap.adapt(prior, n, total, variances=False).means)(counts, sums)
    assert_posterior(prior, [means[:6]], expected)
    twice = jax.vmap(jax.vmap(partial(jemap.log_evidence, prior)))(
        counts[:6].reshape(2, 3, 5), sums[:6].reshape(2, 3, 5, 2)
    )
    np.testing.assert_allclose(twice.ravel(), expected[2], atol=1e-7)
    noisier = jax.vmap(
        lambda scale: jemap.adapt(prior._replace(noise=scale * prior.noise), counts[:6], sums[:6])
    )
    found = jax.tree.map(lambda part: part[1], noisier(jnp.array([1.0, 3.0])))
    assert_posterior(prior, found, condition(prior._replace(noise=3 * prior.noise), counts[:6], sums[:6]))


def test_vmap_prepares_a_prior_once_and_not_for_each_speaker():
    prior = random_prior(np.random.default_rng(0), 20, 10)
    each = jax.jit(jax.vmap(partial(jemap.adapt, prior, variances=False)))
    shapes = (jax.ShapeDtypeStruct(shape, np.float64) for shape in ((20_000, 20), (20_000, 20, 10)))
    assert each.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 20_000 * 200**2 * 8 / 30


@pytest.mark.parametrize("speakers", [6, MANY])
def test_bad_values_give_nan_for_their_speaker_alone(speakers):
    prior, counts, sums = problem(speakers=speakers)
    counts[2, 0], sums[4, 1, 1] = -1, np.nan
    means = jax.jit(partial(jemap.adapt, variances=False))(prior, counts, sums).means
    assert (
        np.flatnonzero(np.isnan(means).any((1, 2))).tolist()
        == np.flatnonzero(np.isnan(means).all((1, 2))).tolist()
        == [2, 4]
    )


def test_bad_tokens_give_nan_unless_they_weigh_nothing():
    call = jax.jit(partial(jemap.accumulate, shape=(3, 2)))
    counts, _ = call(
        np.ones((4, 1)), np.array([0, 2, 1, -1]), np.array([0, 1, 2, -1]), weights=np.array([1, 1, 2, 0.0])
    )
    np.testing.assert_array_equal(counts, [[1, 0], [0, np.nan], [0, 2]])
    prior, counts, sums = problem()
    found = jax.jit(jemap.log_density)(
        prior, jemap.adapt(prior, counts, sums), np.ones((3, 2)), np.array([-1, 5, 6])
    )
    assert np.isnan(found).all(1).tolist() == [True, False, True]


def assert_gradient(gradient, oracle, arguments):
    """Along a random direction in each argument, against central differences of `oracle`."""
    leaves, tree = jax.tree.flatten(arguments)
    for i, (leaf, slope) in enumerate(zip(leaves, jax.tree.leaves(gradient), strict=True)):
        step = leaf * np.random.default_rng(i).normal(size=leaf.shape) * 1e-6
        step = step + step.mT if leaf.ndim > 1 and leaf.shape[-1] == leaf.shape[-2] else step
        up, down = (
            oracle(*tree.unflatten([*leaves[:i], leaf + sign * step, *leaves[i + 1 :]])) for sign in (1, -1)
        )
        assert (np.asarray(slope) * step).sum() == pytest.approx((up - down) / 2, rel=1e-4)


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize("part", ["means by cg", "means", "variances", "evidence"])
def test_gradients_in_every_argument_with_zero_counts_and_equal_eigenvalues(form, part):
    prior, counts, sums = problem(form)
    assert (counts == 0).any()
    prior = prior if form == "dense" else prior._replace(residual=0.5 * prior.noise)
    scale = np.sqrt(full_cov(prior).diagonal()).reshape(5, 2)
    index, weights = {"variances": (1, scale[..., None] * scale[:, None]), "evidence": (2, 1)}.get(
        part, (0, scale)
    )
    weights = np.random.default_rng(0).normal(size=condition(prior, counts, sums)[index].shape) / weights

    def ours(*arguments):
        if part == "evidence":
            return (jemap.log_evidence(*arguments) * weights).sum()
        found = jemap.adapt(*arguments, variances=index == 1, solver="cg" if "cg" in part else None)
        return (found[index] * weights).sum()

    def oracle(*arguments):
        return (condition(*arguments)[index] * weights).sum()

    gradient = jax.jit(jax.grad(ours, (0, 1, 2)))(prior, counts, sums)
    assert_gradient(gradient, oracle, (prior, counts, sums))
    if part != "evidence":  # which has a pole at a count of zero
        first_token = 1e-7 * (counts == 0)
        change = oracle(prior, counts + first_token, sums) - oracle(prior, counts, sums)
        assert (gradient[1] * first_token).sum() == pytest.approx(change, rel=1e-3)


def test_a_gradient_goes_from_tokens_and_soft_labels_to_densities():
    prior, rng = problem("factor")[0], np.random.default_rng(0)
    x, speakers = prior.mean[0] * rng.normal(size=(30, 2)), rng.integers(4, size=30)
    shares, weights, wanted = rng.dirichlet(np.ones(5), 30), rng.random(30), rng.normal(size=(30, 5))

    def ours(prior, x, shares, weights):
        posterior = jemap.adapt(prior, *jemap.accumulate(x, shares, speakers, (4, 5), weights))
        return (jemap.log_density(prior, posterior, x, speakers) * wanted).sum()

    def oracle(prior, x, shares, weights):
        return (
            log_densities(prior, *tally(x, shares * weights[:, None], speakers, range(4)), x, speakers)
            * wanted
        ).sum()

    arguments = prior, x, shares, weights
    assert_gradient(jax.jit(jax.grad(ours, range(4)))(*arguments), oracle, arguments)


def test_forward_second_and_per_speaker_derivatives_of_the_means():
    """One class and one feature, where μ̂ = s / (n + ½)."""
    prior = Prior.dense([[0.0]], [[2.0]], [[[1.0]]])

    def mean(n):
        return jemap.adapt(prior, n[None], jnp.array([[3.0]]), variances=False, solver="cg").means[0, 0]

    n = jnp.array([0.5, 4.0])
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.jacfwd(mean)))(n), -3 / (n + 0.5) ** 2, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(jax.grad(mean))))(n), 6 / (n + 0.5) ** 3, rtol=1e-6)


def test_a_traced_prior_has_a_symmetric_gradient_and_must_be_valid():
    prior, counts, sums = problem()
    slope = jax.jit(jax.grad(lambda cov: jemap.log_evidence(prior._replace(cov=cov), counts, sums).sum()))(
        prior.cov
    )
    np.testing.assert_allclose(slope, slope.T, rtol=1e-6)
    negative = jax.jit(lambda cov: jemap.adapt(Prior.dense([[0.0]], cov, [[[1.0]]]), [[1]], [[[1.0]]]))
    assert np.isnan(negative(jnp.array([[-0.5]])).variances).all()


def test_the_scratch_of_a_gradient_does_not_grow_with_the_speakers():
    prior = random_prior(np.random.default_rng(0), 20, 10)
    gradient = jax.jit(jax.grad(lambda prior, counts, sums: jemap.log_evidence(prior, counts, sums).sum()))
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((20_000, 20), (20_000, 20, 10)))
    assert gradient.lower(prior, *shapes).compile().memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_float32_traces_stay_in_float32_and_out_of_tf32(form):
    prior, counts, sums = jax.tree.map(np.float32, problem(form, MANY))
    x, speakers = sums[:, 0], np.arange(MANY) // 2

    def everything(prior, x):
        stats = jemap.accumulate(x, jnp.ones((MANY, 5), x.dtype), speakers, (MANY, 5))
        means = jax.vmap(partial(jemap.adapt, prior, variances=False))(*stats).means
        densities = jemap.log_density(prior, jemap.adapt(prior, *stats), x, speakers)
        return means.sum() + densities.sum() + jemap.log_evidence(prior, *stats).sum() + prior.blocks.sum()

    traced = jax.jit(jax.value_and_grad(jax.jit(everything), (0, 1))).trace(prior, x)
    assert {leaf.dtype for leaf in jax.tree.leaves(traced.out_info)} == {np.dtype(np.float32)}
    products = re.findall(r"stablehlo\.dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(products) > 50 and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    with jax.enable_x64(False):
        found = jax.jit(partial(jemap.adapt, variances=False))(prior, counts, sums).means[:20]
    assert_posterior(
        prior, [found], condition(*jax.tree.map(np.float64, (prior, counts[:20], sums[:20]))), 2e-3
    )


@pytest.mark.parametrize("speakers", [6, MANY])
def test_a_float32_gradient_stays_accurate_at_large_counts(speakers):
    prior, counts, _ = problem(speakers=speakers)
    counts, rng = 1000 * (counts + 1), np.random.default_rng(2)
    sums = draw_sums(rng, prior, counts)

    def gradient(variances):
        return np.asarray(
            jax.grad(lambda s: jemap.adapt(prior, counts, s, variances).means[:, 0].sum())(sums)
        )

    expected = gradient(variances=True)
    with jax.enable_x64(False):
        assert abs(gradient(variances=False) - expected).max() < 1e-3 * abs(expected).max()


def test_the_derivative_by_a_weight_does_not_depend_on_the_features_origin():
    def slope(origin, weight):
        prior = Prior.dense([[origin], [origin]], [[1, 0.8], [0.8, 1]], [[[1.0]], [[1.0]]])

        def mean(weights):
            stats = jemap.accumulate([[origin + 2]], [0], None, (2,), weights)
            return jemap.adapt(prior, *stats).means[0, 0]

        return float(jax.grad(mean)(jnp.array([weight]))[0])

    assert [slope(0.0, 1.0), slope(10.0, 1.0)] == pytest.approx([0.5, 0.5])  # of 2 w / (1 + w)
    assert slope(0.0, 0.0) == slope(10.0, 0.0) == 0


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_padding_may_hold_nan(wrap):
    add_up = wrap(lambda x, labels: jemap.accumulate(x, labels, [0, -1], (2, 2), [1, 0]))
    counts, sums = add_up(np.array([[3.0], [np.nan]]), np.array([[1, 0], [np.nan, np.nan]]))
    assert counts.tolist() == [[1, 0], [0, 0]]
    assert sums.ravel().tolist() == [3, 0, 0, 0]


@pytest.mark.parametrize("setting", [jax.debug_nans, jax.debug_infs, jax.disable_jit])
def test_a_callers_debugging_settings_do_not_disturb_a_model(setting):
    model = jemap.Model(Prior.dense([[0.0], [5.0]], np.eye(2), [[[1.0]], [[1.0]]]), ["a", "b"])
    with setting(True):
        assert list(model.adapt([[1.0], [6.0]], None, "s").predict([[1.0], [6.0]], "s")) == ["a", "b"]
