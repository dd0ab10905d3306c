"""Several devices, and what can be checked of a GPU without one."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from oracle import draw_sums, draw_tokens, random_prior

import jemap
from bench.watch import as_on_a_card, watching


def whole_job():
    rng, results = np.random.default_rng(0), []
    for form in ("dense", "factor"):
        prior = random_prior(rng, 5, 2, form)
        for counts in rng.gamma(1, 2, (9001, 5)), np.ones((7000, 5)):
            sums = draw_sums(rng, prior, counts)
            results += [*jemap.adapt(prior, counts, sums), jemap.adapt(prior, counts, sums, False).means]
    x, labels, speakers = draw_tokens(rng, prior, rng.poisson(2, (2001, 5)))
    for structure in ("full", "eigenvoices"):
        model = jemap.fit(x, labels, speakers, structure=structure)
        results += [model.prior.blocks, model.adapt(x, labels, speakers).predict_proba(x, speakers)]
    return [*results, model.adapt(x, None, speakers).counts]


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6 * np.abs(theirs).max())


def check_sharded_arrays():
    rng = np.random.default_rng(0)
    prior, counts = random_prior(rng, 5, 2), rng.gamma(1, 2, (9, 5))
    sums = draw_sums(rng, prior, counts)
    expected = jemap.adapt(prior, counts, sums)

    x, labels, speakers = (column[:60] for column in draw_tokens(rng, prior, np.full((9, 5), 2)))
    totals = jemap.accumulate(x, labels, speakers, (9, 5))
    densities = jemap.log_density(prior, expected, x, speakers)

    def slope(counts, sums):
        return jax.grad(lambda n: jemap.adapt(prior, n, sums, variances=False).means.sum())(counts)

    with jax.enable_x64(True):
        expected_slope = np.asarray(jax.jit(slope)(counts, sums))
        for mesh in (
            jax.make_mesh((3,), ("speakers",)),
            jax.sharding.Mesh(np.array(jax.devices()), ("speakers",)),
        ):
            rows = jax.NamedSharding(mesh, jax.P("speakers"))
            sharded = jax.device_put((counts, sums), rows)
            with jax.set_mesh(mesh):
                assert_alike(jemap.adapt(prior, counts, sums), expected)
                adapt = partial(jemap.adapt, prior)
                for call in adapt, jax.jit(adapt), jax.jit(jax.vmap(adapt)):
                    assert_alike(found := call(*sharded), expected)
                    assert all(part.sharding.is_equivalent_to(rows, part.ndim) for part in found)
                assert "all-gather" not in jax.jit(adapt).lower(*sharded).compile().as_text()
                assert_alike([jax.jit(slope)(*sharded)], [expected_slope])
                tokens = jax.device_put((x, labels, speakers), rows)
                assert_alike(jemap.accumulate(*tokens, (9, 5)), totals)
                assert_alike([jemap.log_density(prior, found, tokens[0], tokens[2])], [densities])


@pytest.fixture(scope="module")
def on_one_device():
    return whole_job()


def test_three_devices_give_the_one_device_answer(tmp_path, on_one_device):
    code = (
        "import sys, jax, numpy; jax.config.update('jax_num_cpu_devices', 3)\n"
        "from test_devices import check_sharded_arrays, watching, whole_job\n"
        "with watching() as log: numpy.savez(sys.argv[1], *whole_job())\n"
        "assert len(log.devices) == 3\n"
        "check_sharded_arrays()"
    )
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    environment = {**os.environ, "PYTHONPATH": paths, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", code, tmp_path / "three.npz"], check=True, env=environment)
    assert_alike(np.load(tmp_path / "three.npz").values(), on_one_device)


def test_jobs_planned_for_a_card_give_the_same_answers_and_lower_for_cuda_without_tf32(on_one_device):
    with as_on_a_card(), watching() as log:
        assert_alike(whole_job(), on_one_device)
    with jax.enable_x64(True):
        texts = [call.traced().lower(lowering_platforms=("cuda",)).as_text() for call in log.programs]
    products = [line for text in texts for line in re.findall(r"stablehlo\.dot_general.*", text)]
    assert len(products) > 50 and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_arrays_on_a_card_stay_there():
    rng = np.random.default_rng(0)
    prior, counts = random_prior(rng, 5, 2, "singular"), rng.gamma(1, 2, (700, 5))
    counts[::9, 0] = 1e9  # for the last solver
    sums = draw_sums(rng, prior, counts)
    expected = jemap.adapt(prior, counts, sums)
    with jax.enable_x64(True):
        resident = jax.device_put((counts, sums))
    with as_on_a_card(), watching() as log:
        found = jemap.adapt(prior, *resident)
    assert_alike(found, expected)
    assert isinstance(found.means, jax.Array) and log.bytes_moved < sums.nbytes


@pytest.mark.parametrize("speakers", [70, 1025, 5000])
@pytest.mark.parametrize("mean_count", [0.2, 3])
def test_a_card_is_sent_little_more_than_the_job_and_pads_it_less_than_twice(speakers, mean_count):
    rng = np.random.default_rng(0)
    model = jemap.Model(random_prior(rng, 6, 8, "factor"), range(6), scoring="table")
    x, labels, owners = draw_tokens(rng, model.prior, rng.poisson(mean_count, (speakers, 6)))
    profiles = model.adapt(x, labels, owners)
    with as_on_a_card(), watching() as log:
        profiles.predict(x, owners)
    assert len({call.name for call in log.programs}) == 1
    assert max(log.padding) <= 2
    assert speakers < 1000 or log.bytes_moved < 2 * (x.nbytes + profiles.means.nbytes)
