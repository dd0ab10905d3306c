"""Compile every job's programs for an H100, on a machine with no GPU: JAX_PLATFORMS=cpu python -m bench.h100

It needs JAX 0.11.2 or later with its CUDA plugin. Each job is planned for an 80 GB card and run on the CPU, to see
which programs it calls. XLA's GPU compiler then gives their scratch memory and their launches, but not their speed.
"""

import re
import sys
from functools import partial

import jax
import numpy as np
from jax.experimental import topologies

import jemap
from bench import report
from bench.problems import make_counts, make_job, make_prior, make_sums
from bench.watch import CARD_BYTES, Call, as_on_a_card, watching
from jemap.batching.place import Place

# NVIDIA's figures for the H100 SXM, under the names of XLA's GpuDeviceInfoProto.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}


def card():
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    versions = "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 9 }"
    config = f'gpu_device_info {{ {fields} }} {versions} platform_name: "CUDA" device_description_str: "H100"'
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices
    return jax.sharding.SingleDeviceSharding(device)


def jobs():
    rng = np.random.default_rng(0)
    for form in ("dense", "factor"):
        prior = make_prior(form, 26, 16)
        for pattern, variances in (
            ("ragged", False),
            ("ragged", True),
            ("equal", False),
            ("nearly equal", True),
            ("sparse", True),
        ):
            if form == "dense" or pattern == "ragged":
                counts = make_counts(pattern, 2048 if variances else 10_000, 26, rng)
                name = f"adapt, {form}, {pattern}" + ", R_k" * variances
                yield name, partial(jemap.adapt, prior, counts, make_sums(prior, counts, rng), variances)
        yield (
            f"adapt, {form}, by QR",
            partial(jemap.adapt, prior, counts[:16], make_sums(prior, counts[:16], rng), solver="qr"),
        )
        for scoring, speakers in ("table", 10_000), ("exact", 1024):
            model, (enrol, test) = (
                jemap.Model(prior, range(26), scoring=scoring),
                make_job(prior, speakers, rng),
            )
            yield f"predict, {form}, {scoring}", partial(model.adapt(*enrol).predict, test[0], test[2])
            if scoring == "table":
                yield f"no labels, {form}", partial(model.adapt, enrol[0], None, enrol[2])
    corpus = make_job(make_prior("dense", 11, 10), 20_000, rng)[0]
    yield "fit, dense", partial(jemap.fit, *corpus)
    yield "fit, factor", partial(jemap.fit, *corpus, structure="eigenvoices")


def traced_calls():
    shapes = tuple(jax.core.ShapedArray(shape, np.float64) for shape in ((100_000, 26), (100_000, 26, 16)))
    for form in ("dense", "factor"):
        for variances in (False, True):

            def total(prior, counts, sums, variances=variances):
                return sum(
                    (part**2).sum() for part in jemap.adapt(prior, counts, sums, variances)[: 1 + variances]
                )

            with jax.enable_x64(True):
                prior = jax.tree.map(jax.typeof, make_prior(form, 26, 16))
            yield (
                f"jit of grad, {form}" + ", R_k" * variances,
                Call(jax.jit(jax.value_and_grad(total)), (prior, *shapes), {}),
            )


def launches(text):
    """Kernels and library calls in the whole program, and in the body of each loop."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) \(.*?\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    count = {
        name: len(re.findall(r" (?:fusion|custom-call|copy|sort)\(", body))
        for name, body in bodies.items()
        if "fus" not in name and "wrapped" not in name
    }
    return sum(count.values()), [count[name] for name in re.findall(r"body=%([\w.-]+)", text)]


def describe(name, call, sharding, budget):
    with jax.enable_x64(True):
        compiled = call.traced(sharding).lower().compile()
    scratch, (total, loops) = compiled.memory_analysis().temp_size_in_bytes, launches(compiled.as_text())
    report.row(name, f"{call.name} {call.solver}", f"{scratch / 1e6:,.0f}", total, ", ".join(map(str, loops)))
    return budget is None or scratch <= budget


def main():
    sharding, fitting = card(), []
    with as_on_a_card():
        budget = Place.of().budget
        print(f"jax {jax.__version__}. A chunk's budget is {budget / 1e6:,.0f} MB of scratch.")
        report.header("Job", "Program", "Scratch, MB", "Launches", "Of which in each loop")
        for name, job in jobs():
            with watching() as log:
                job()
            largest = {(call.name, call.solver): call for call in log.programs}
            fitting += [describe(name, call, sharding, budget) for call in largest.values()]
        fitting += [describe(name, call, sharding, CARD_BYTES) for name, call in traced_calls()]
    if not all(fitting):
        sys.exit("a program's scratch is over its budget")


if __name__ == "__main__":
    main()
