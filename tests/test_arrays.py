"""The public array layer: the paper's formulas, and bad input."""

import doctest
import gc
import importlib.metadata
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import log_densities, tally
from oracle import assert_posterior, condition, draw_sums, random_prior
from scipy.linalg import block_diag

import jemap
from jemap import JemapError, Prior, arrays


def two_classes(mean, prior_sd, noise_sd, rho):
    cov = np.outer(prior_sd, prior_sd) * [[1, rho], [rho, 1]]
    return Prior.dense(np.reshape(mean, (2, 1)), cov, np.square(noise_sd).reshape(2, 1, 1))


def problem(form="dense", speakers=6, seed=0):
    rng = np.random.default_rng(seed)
    prior = random_prior(rng, 5, 2, form)
    counts = rng.poisson(1.5, (speakers, 5)).astype(float)
    return prior, counts, draw_sums(rng, prior, counts)


@pytest.mark.parametrize("seed", range(5))
def test_equations_13_to_16(seed):
    rng = np.random.default_rng(seed)
    mean, s0, s, rho = rng.normal(size=2), rng.uniform(0.3, 3, 2), rng.uniform(0.3, 3, 2), rng.uniform(-1, 1)
    n, average = rng.integers(0, 9, 2), rng.normal(size=2)
    found = jemap.adapt(two_classes(mean, s0, s, rho), [n], (n * average).reshape(1, 2, 1))
    below = np.prod(s**2 + n * s0**2) - np.prod(n * s0**2) * rho**2
    for i, j in ((0, 1), (1, 0)):
        bracket = s[j] ** 2 + n[j] * s0[j] ** 2 * (1 - rho**2)
        alpha, beta = n[i] * s0[i] ** 2 * bracket / below, n[j] * rho * s[i] ** 2 * s0[0] * s0[1] / below
        expected = alpha * average[i] + (1 - alpha) * mean[i] + beta * (average[j] - mean[j])
        assert found.means[0, i, 0] == pytest.approx(expected, abs=1e-12)
        assert found.variances[0, i, 0, 0] == pytest.approx(s[i] ** 2 * s0[i] ** 2 * bracket / below)


@pytest.mark.parametrize("rho", [0, 0.5, 0.8, 0.98, 1])
def test_equations_17_and_18(rho):
    n, s0, s = np.arange(17.0), 1.3, 0.7
    prior, sums = two_classes([0, 0], [s0, s0], [s, s], rho), np.zeros((17, 2, 1))
    unheard = jemap.adapt(prior, np.column_stack([0 * n, n]), sums).variances[:, 0, 0, 0]
    np.testing.assert_allclose(unheard, s0**2 * (s**2 + n * s0**2 * (1 - rho**2)) / (s**2 + n * s0**2))
    both = jemap.adapt(prior, np.column_stack([n, n]), sums).variances[:, 0, 0, 0]
    above = s0**2 * s**2 * (s**2 + n * s0**2 * (1 - rho**2))
    np.testing.assert_allclose(both, above / ((s**2 + n * s0**2) ** 2 - n**2 * rho**2 * s0**4))


def test_classical_map_is_a_block_diagonal_prior():
    source, counts, sums = problem("factor")
    mean, blocks, noise = source.mean, source.residual, source.noise
    n = counts[..., None, None]
    inverse = np.linalg.inv(noise + n * blocks)
    means = (blocks @ inverse @ sums[..., None] + noise @ inverse @ mean[..., None])[..., 0]
    for prior in (
        Prior.dense(mean, block_diag(*blocks), noise),
        Prior.factor(mean, np.zeros((5, 2, 0)), blocks, noise),
    ):
        assert_posterior(prior, jemap.adapt(prior, counts, sums), (means, blocks @ inverse @ noise))
        assert_posterior(prior, jemap.adapt(prior, counts, sums, variances=False), (means,))


@pytest.mark.parametrize("variances", [False, True])
def test_a_zero_prior_ignores_the_data(variances):
    source, counts, sums = problem()
    found = jemap.adapt(Prior.dense(source.mean, np.zeros((10, 10)), source.noise), counts, sums, variances)
    np.testing.assert_allclose(found.means, np.broadcast_to(source.mean, sums.shape), rtol=1e-9)


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_no_speakers(form):
    prior, counts, sums = problem(form)
    for xp in (np, jnp):
        nobody = xp.asarray(counts[:0]), xp.asarray(sums[:0])
        assert [part.shape for part in jemap.adapt(prior, *nobody)] == [(0, 5, 2), (0, 5, 2, 2)]
        assert jemap.log_evidence(prior, *nobody).shape == (0,)


def spoiled(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mean", np.ravel, r"mean must have shape \(C, D\)"),
        ("mean", lambda a: spoiled(a, (1, 1), np.nan), r"mean\[1, 1\] is nan"),
        ("mean", lambda a: a + 1j, "real numbers"),
        ("cov", lambda a: a[:9], r"cov must have shape \(CD, CD\) with CD = 10, not \(9, 10\)"),
        ("cov", lambda a: spoiled(a, (0, 2), 0), "S0.* not symmetric"),
        ("cov", lambda a: a - 0.9 * np.diag(a.diagonal()), "S0.* not positive semi-definite"),
        ("cov", lambda a: spoiled(a, (3, 3), np.inf), r"cov\[3, 3\] is inf"),
        ("noise", lambda a: spoiled(a, 3, np.ones((2, 2))), "S_k.* class 3 is singular"),
        ("noise", lambda a: spoiled(a, 2, 0), "S_k.* class 2 is singular"),
    ],
)
def test_a_bad_prior_is_named(name, change, message):
    parts = {name: getattr(problem()[0], name) for name in ("mean", "cov", "noise")}
    with pytest.raises(JemapError, match=message):
        Prior.dense(**{**parts, name: change(parts[name])})


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize(
    "call", [jemap.adapt, jemap.log_evidence, lambda *a: jemap.adapt(*a, variances=False)]
)
def test_bad_statistics_are_named(form, call):
    prior, counts, sums = problem(form)
    counts[4, 1] = 0
    for bad_counts, bad_sums, message in [
        (counts[:, :4], sums, r"counts must have shape \(P, C\) with C = 5"),
        (counts, sums[:3], r"sums must have shape .*P = 6"),
        (spoiled(counts, (2, 3), -1), sums, r"counts\[2, 3\] is negative"),
        (spoiled(counts, (2, 3), np.nan), sums, r"counts\[2, 3\] is nan"),
        (counts, spoiled(sums, (4, 1, 0), np.nan), r"sums\[4, 1, 0\] is nan"),
        (counts * 0 + 1, spoiled(sums, (4, 1, 0), np.inf), r"sums\[4, 1, 0\] is inf"),
    ]:
        with pytest.raises(JemapError, match=message):
            call(prior, bad_counts, bad_sums)


def test_a_prior_does_not_follow_changes_to_its_arguments():
    source, counts, sums = problem()
    cov = np.array(source.cov)
    prior = Prior.dense(source.mean, cov, source.noise)
    cov *= 2
    assert_posterior(source, jemap.adapt(prior, counts, sums), condition(source, counts, sums))


def test_numpy_in_gives_float64_out_and_changes_no_setting():
    prior, counts, sums = problem()
    found = jemap.adapt(prior, counts.astype(int), sums.astype(np.float32))
    assert all(type(part) is np.ndarray and part.dtype == np.float64 for part in found)
    assert jnp.zeros(1).dtype == jnp.float32
    assert jax.config.jax_default_matmul_precision is None


def test_importing_changes_no_setting():
    code = (
        "import os, jax; before = dict(jax.config.values), dict(os.environ)\n"
        "import jemap; jemap.adapt, jemap.fit\n"
        "assert all(jax.config.values[name] == value for name, value in before[0].items())\n"
        "assert dict(os.environ) == before[1]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-3), (np.float64, 1e-7)])
def test_jax_arrays_keep_their_type(form, dtype, tolerance):
    prior, counts, sums = problem(form)
    for counts in (counts, np.ones_like(counts)):  # noqa: B020
        with jax.enable_x64(dtype == np.float64):
            arrays = jnp.asarray(counts, dtype), jnp.asarray(sums, dtype)
            for found in jemap.adapt(prior, *arrays), jemap.adapt(prior, *arrays, variances=False):
                assert isinstance(found.means, jax.Array) and found.means.dtype == dtype
                assert_posterior(prior, found, condition(prior, counts, sums), tolerance)


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize("variances", [False, True])
def test_a_new_number_of_speakers_compiles_nothing(form, variances):
    prior, counts, sums = problem(form, speakers=20_000)
    counts += np.random.default_rng(0).random(counts.shape)
    jemap.adapt(prior, counts[:3000], sums[:3000], variances)
    with jax.no_tracing():
        for speakers in (2, 37, 5001, 20_000):
            jemap.adapt(prior, counts[:speakers], sums[:speakers], variances)


def test_running_out_of_memory_says_what_to_change():
    prior = random_prior(np.random.default_rng(0), 1, 1000, "eigenvoices")
    with pytest.raises(JemapError, match=r"out of memory.*fewer speakers"):
        jemap.adapt(prior, np.ones((10**6, 1)), np.broadcast_to(0.0, (10**6, 1, 1000)))


def test_the_docstring_example():
    assert doctest.testmod(arrays) == (0, 3)


def test_one_speaker_needs_no_batch_axis():
    prior, counts, sums = problem()
    expected = [part[2] for part in condition(prior, counts, sums)]
    assert_posterior(
        prior,
        (*jemap.adapt(prior, counts[2], sums[2]), jemap.log_evidence(prior, counts[2], sums[2])),
        expected,
    )


def test_a_prior_that_is_changed_in_place_is_not_served_from_earlier_calls():
    source, counts, sums = problem()
    prior = Prior(*(np.array(part) for part in source[:3]))
    jemap.adapt(prior, counts, sums)
    prior.cov[:] *= 3
    assert_posterior(prior, jemap.adapt(prior, counts, sums), condition(prior, counts, sums))


def test_nothing_of_a_prior_outlives_it():
    def arrays_after_a_call():
        jemap.Model(problem()[0], range(5), scoring="table").adapt(np.ones((3, 2)), 0, "a").predict(
            np.ones((3, 2)), "a"
        )
        gc.collect()
        return len(jax.live_arrays())

    assert arrays_after_a_call() >= arrays_after_a_call()


def test_the_version_is_the_package_s():
    assert jemap.__version__ == importlib.metadata.version("jemap")


def tokens(speakers=7, size=60):
    rng = np.random.default_rng(0)
    return (
        rng.normal(size=(size, 2)),
        rng.integers(5, size=size),
        rng.integers(speakers, size=size),
        rng.random(size),
    )


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("how", ["numpy", "jax", "jit"])
def test_accumulate_counts_and_sums(soft, how):
    x, labels, speakers, weights = tokens()
    shares = np.random.default_rng(1).dirichlet(np.ones(5), len(x)) if soft else np.eye(5)[labels]
    call = jax.jit(jemap.accumulate, static_argnames="shape") if how == "jit" else jemap.accumulate
    with jax.enable_x64(True):
        given = jnp.asarray(x) if how == "jax" else x, shares if soft else labels
        batch, one = call(*given, speakers, shape=(8, 5), weights=weights), call(*given, None, shape=(5,))
        assert isinstance(batch.sums, np.ndarray) == (how == "numpy")
        for found, expected in zip(
            batch, tally(x, shares * weights[:, None], speakers, range(8)), strict=True
        ):
            np.testing.assert_allclose(found, expected)
        np.testing.assert_allclose(one.counts, shares.sum(0))
        np.testing.assert_allclose(one.sums, shares.T @ x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0, 5]}, r"labels\[1\] is 5, but must be from 0 to 4"),
        ({"labels": [0.5, 1.0]}, "labels must be integers"),
        ({"labels": [[1.0, 0, 0, 0, -1]] * 2}, r"labels\[0, 4\] is -1"),
        ({"speakers": [-1, 0]}, r"speakers\[0\] is -1"),
        ({"speakers": None}, "each token needs its speaker"),
        ({"weights": [1, -2]}, r"weights\[1\] is -2"),
        ({"weights": [1]}, r"weights must have shape \(N\) with N = 2"),
        ({"x": [[1.0], [np.nan]]}, r"x\[1, 0\] is nan"),
        ({"shape": 5}, "shape must be"),
    ],
)
def test_bad_tokens_are_named(change, message):
    with pytest.raises(JemapError, match=message):
        jemap.accumulate(
            **{"x": [[1.0], [2.0]], "labels": [0, 1], "speakers": [0, 2], "shape": (3, 5)} | change
        )


@pytest.mark.parametrize("how", ["numpy", "jax", "jit"])
def test_log_density_is_each_speaker_s_gaussian(how):
    prior, counts, sums = problem()
    rng = np.random.default_rng(0)
    speakers = rng.permutation(np.repeat(np.arange(6), [0, 1, 40, 3, 0, 17]))
    x = prior.mean[0] * rng.normal(size=(len(speakers), 2))
    expected = log_densities(prior, counts, sums, x, speakers)
    call, posterior = (
        jax.jit(jemap.log_density) if how == "jit" else jemap.log_density,
        jemap.adapt(prior, counts, sums),
    )
    with jax.enable_x64(True):
        given = jnp.asarray(x) if how == "jax" else x
        np.testing.assert_allclose(call(prior, posterior, given, speakers), expected, rtol=1e-8)
        one = jemap.Posterior(posterior.means[2], posterior.variances[2])
        np.testing.assert_allclose(call(prior, one, given)[speakers == 2], expected[speakers == 2], rtol=1e-8)
        assert call(prior, posterior, given[:0], speakers[:0]).shape == (0, 5)


def test_log_density_names_what_is_wrong():
    prior, counts, sums = problem()
    posterior, x = jemap.adapt(prior, counts, sums), np.ones((2, 2))
    for arguments, message in [
        ((posterior, x), "each token needs its speaker"),
        ((posterior, x, [0, 6]), r"speakers\[1\] is 6"),
        ((posterior, x[:, :1], [0, 1]), "x must have shape"),
        ((posterior._replace(variances=None), x, [0, 1]), "variances=True"),
        ((posterior._replace(variances=-1e9 * posterior.variances), x, [0, 1]), "positive semi-definite"),
    ]:
        with pytest.raises(JemapError, match=message):
            jemap.log_density(prior, *arguments)
