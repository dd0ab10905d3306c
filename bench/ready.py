"""What can be measured on a CPU of how well jobs suit a GPU: python -m bench.ready [host] [traffic] [jit]

host: the share of a job's time in which no compiled program runs.
traffic: bytes to and from the device, and padding, with the job planned for an 80 GB card.
jit: `jemap.adapt` under `jit` and `vmap`, over its time outside.
"""

import sys
import time
from functools import partial

import jax
import numpy as np

import jemap
from bench import report
from bench.problems import make_counts, make_job, make_prior, make_sums, whole_jobs
from bench.watch import as_on_a_card, watching

SPEAKERS = 10_000
SHAPES = [("dense", 11, 10), ("dense", 26, 16), ("factor", 26, 40)]


def jobs(shapes):
    """Each job's name, shape, function and data."""
    for form, classes, features in shapes:
        prior, rng = make_prior(form, classes, features), np.random.default_rng(0)
        data = make_job(prior, SPEAKERS, rng)
        for name, job in whole_jobs(jemap.Model(prior, range(classes), scoring="table")).items():
            yield name, f"{form}, {classes}, {features}", job, data


def host():
    print("\nReading is all before the first program: numbering ids, summing cells, a fit's first estimates.")
    report.header("Job", "Prior, C, D", "Seconds", "Reading", "No program runs, after reading")
    for name, shape, job, data in jobs(SHAPES):
        if name == "Fit" and "26, 16" in shape:
            continue  # a minute, nearly all of it in passes
        job(*data)
        with watching() as log:
            start, _, end = time.perf_counter(), job(*data), time.perf_counter()
        first = min(log.running)[0]
        report.row(
            name,
            shape,
            f"{end - start:.2f}",
            f"{(first - start) / (end - start):.0%}",
            f"{1 - log.busy / (end - first):.1%}",
        )


def traffic():
    print("\nInputs and outputs are the tokens and their ids, the profiles, and the decisions.")
    report.header(
        "Job", "Prior, C, D", "Chunks", "Bytes moved, over inputs and outputs", "Padding: speakers", "tokens"
    )
    for name, shape, job, (enrol, test) in jobs(SHAPES[::2]):
        with as_on_a_card(), watching() as log:
            job(enrol, test)
        profiles = 8 * SPEAKERS * (enrol[1].max() + 1) * (1 + enrol[0].shape[1])
        given = {
            "Adapt and predict": profiles + test[0].nbytes + 2 * test[2].nbytes,
            "Adapt without labels": profiles + enrol[0].nbytes + enrol[2].nbytes,
            "Fit": sum(column.nbytes for column in enrol),
        }
        padding = [f"{share:.2f}×" if share else "–" for share in log.padding]
        report.row(name, shape, len(log.running), f"{log.bytes_moved / given[name]:.2f}×", *padding)


def jit():
    print("\nRagged counts, float64, JAX arrays in and out. Each is the best of five calls.")
    report.header("Prior", "C, D", "Speakers", "Outside, µs", "Under jit", "Under jit and vmap")
    for form in ("dense", "factor"):
        for variances in (False, True):
            for classes, features in (11, 10), (26, 16), (26, 40):
                size = classes * features
                speakers = (
                    SPEAKERS
                    if size < 200 or not variances
                    else 2000
                    if form == "factor"
                    else 10**8 // size**2
                )
                prior, rng = make_prior(form, classes, features), np.random.default_rng(0)
                counts = make_counts("ragged", speakers, classes, rng)
                adapt = partial(jemap.adapt, prior, variances=variances)
                with jax.enable_x64(True):
                    arrays, seconds = jax.device_put((counts, make_sums(prior, counts, rng))), []
                    for call in adapt, jax.jit(adapt), jax.jit(jax.vmap(adapt)):
                        report.timed(call, *arrays)
                        seconds.append(report.best_time(call, *arrays))
                ratios = (f"{traced / seconds[0]:.2f}×" for traced in seconds[1:])
                report.row(
                    form + ", R_k" * variances,
                    f"{classes}, {features}",
                    f"{speakers:,}",
                    f"{seconds[0] / speakers * 1e6:,.1f}",
                    *ratios,
                )


if __name__ == "__main__":
    print(report.machine())
    for table in host, traffic, jit:
        if table.__name__ in sys.argv or len(sys.argv) == 1:
            table()
