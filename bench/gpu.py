"""The GPU tables, on any CUDA machine that has JAX: python -m bench.gpu [--anywhere]

C 26, D 16, a dense prior and ragged counts. The solvers run on arrays that are on the device, beside batched PyTorch
if it is there. Whole jobs go from NumPy arrays and back, beside the same machine's CPU. Every answer is checked.
`--anywhere` runs it small on whatever device there is, which checks the answers and little else.
"""

import os
import pickle
import subprocess
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too

import jax
import numpy as np
from scipy.linalg import block_diag

import jemap
from bench import baseline, report
from bench.problems import make_counts, make_job, make_prior, make_sums

CHECKED = 50


def in_torch(torch, prior, counts, sums, variances, device):
    """Batched `torch.linalg.cholesky` and `cholesky_solve`, as a function of the chunk size."""
    classes, features = prior.mean.shape
    mean, cov, noise, blocks, counts, sums = (
        torch.tensor(np.array(array), device=device)
        for array in (prior.mean, prior.cov, block_diag(*prior.noise), prior.blocks, counts, sums)
    )

    def chunk(counts, sums):
        roots = counts.sqrt().repeat_interleave(features, 1)
        lower = torch.linalg.cholesky(noise + roots[:, :, None] * cov * roots[:, None])
        averages = (sums - counts[..., None] * mean).flatten(1) / roots.clamp(min=1e-30)
        means = mean + ((roots * torch.cholesky_solve(averages[..., None], lower)[..., 0]) @ cov).view(
            sums.shape
        )
        if not variances:
            return (means,)
        half = torch.linalg.solve_triangular(lower, roots[..., None] * cov, upper=False).mT
        half = half.reshape(len(sums), classes, features, -1)
        return means, blocks - half @ half.mT

    def run(size):
        parts = [chunk(*pair) for pair in zip(counts.split(size), sums.split(size), strict=True)]
        joined = [torch.cat(column) for column in zip(*parts, strict=True)]
        return [part[:CHECKED].cpu().numpy() for part in joined]  # the copy waits for the device

    return run


def error(prior, found, expected):
    """In prior standard deviations."""
    deviation = np.sqrt(np.linalg.diagonal(prior.blocks))
    scales = deviation, deviation[:, None] * deviation[..., None]
    return max(
        np.abs((np.asarray(ours[:CHECKED]) - theirs) / scale).max()
        for ours, theirs, scale in zip(found, expected, scales, strict=False)
        if theirs is not None
    )


def solvers(on_gpu):
    try:
        import torch
    except ImportError:
        torch = None
        print("PyTorch: skipped; install it with `pip install torch`")
    prior, rng = make_prior("dense", 26, 16), np.random.default_rng(0)
    report.header("Work", "Type", "Speakers a second", "Error", "First call, s", "PyTorch, a second", "Ratio")
    for variances, speakers in (False, 262_144 if on_gpu else 2000), (True, 50_000 if on_gpu else 100):
        counts = make_counts("ragged", speakers, 26, rng)
        sums = make_sums(prior, counts, rng)
        expected = baseline.loop(baseline.heard_cholesky(prior), counts[:CHECKED], sums[:CHECKED], variances)
        for dtype, allowed in (np.float64, 1e-6), (np.float32, 1e-3):
            with jax.enable_x64(True):
                arrays = [jax.device_put(array.astype(dtype)) for array in (counts, sums)]
                first, found = report.timed(jemap.adapt, prior, *arrays, variances)
                rate = speakers / report.best_time(jemap.adapt, prior, *arrays, variances)
                if not (wrong := error(prior, found, expected)) < allowed:
                    sys.exit(f"jemap's answer is wrong by {wrong:.1e} of a prior standard deviation")
            peer = "", ""
            if torch and dtype == np.float64:
                some = min(speakers, 16_384)
                run = in_torch(
                    torch, prior, counts[:some], sums[:some], variances, "cuda" if on_gpu else "cpu"
                )
                if not error(prior, run(256), expected) < allowed:
                    sys.exit("PyTorch's answer is wrong")
                theirs = some / min(
                    report.best_time(run, size) for size in ((256, 1024, 4096) if on_gpu else (16,))
                )
                peer = f"{theirs:,.0f}", f"{rate / theirs:.1f}×"
            report.row(
                "Means" + " and R_k" * variances,
                dtype.__name__,
                f"{rate:,.0f}",
                f"{wrong:.0e}",
                f"{first:.1f}",
                *peer,
            )


def whole_jobs(speakers):
    """Seconds for a first and a later call of each job, and a sample of its answers."""
    prior, rng = make_prior("dense", 26, 16), np.random.default_rng(0)
    model, (enrol, test) = jemap.Model(prior, range(26), scoring="table"), make_job(prior, speakers, rng)
    few = enrol[2] < speakers // 5
    x, owners = enrol[0][few], enrol[2][few]
    jobs = {
        f"Adapt and predict, {speakers:,} speakers": lambda: model.adapt(*enrol).predict(test[0], test[2]),
        f"Adapt without labels, {speakers // 5:,} speakers": lambda: model.adapt(x, None, owners).counts,
    }
    found = {}
    for name, job in jobs.items():
        first, answers = report.timed(job)
        found[name] = first, report.best_time(job, repeats=3), answers[:10_000]
    return found, enrol


def on_the_cpu(speakers):
    code = (
        f"import pickle, sys, bench.gpu; pickle.dump(bench.gpu.whole_jobs({speakers})[0], sys.stdout.buffer)"
    )
    return pickle.loads(
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"JAX_PLATFORMS": "cpu"})
    )


def jobs(speakers):
    theirs, (ours, corpus) = on_the_cpu(speakers), whole_jobs(speakers)
    report.header("Job", "Seconds", "First call, s", "The CPU, s", "Ratio")
    for name, (first, seconds, answers) in ours.items():
        _, cpu_seconds, expected = theirs[name]
        if (agreeing := np.isclose(answers, expected, atol=1e-4).mean()) < 0.999:
            sys.exit(f"{name}: only {agreeing:.2%} of the answers are the CPU's")
        report.row(
            name, f"{seconds:.2f}", f"{first:.1f}", f"{cpu_seconds:.2f}", f"{cpu_seconds / seconds:.1f}×"
        )

    (first, _), (seconds, model) = (report.timed(jemap.fit, *corpus) for _ in range(2))
    truth = make_prior("dense", 26, 16)
    unseen = make_job(truth, 200, np.random.default_rng(1))[0]
    gap = (jemap.Model(truth, range(26)).log_likelihood(*unseen) - model.log_likelihood(*unseen)) / unseen[
        0
    ].size
    if not gap < 0.1:
        sys.exit(f"the fitted prior is {gap:.2f} nats a number behind the true one")
    report.row(f"Default fit, {speakers:,} speakers", f"{seconds:.1f}", f"{first:.1f}", "", "")


if __name__ == "__main__":
    on_gpu = jax.default_backend() == "gpu"
    if not on_gpu and "--anywhere" not in sys.argv:
        sys.exit('JAX sees no GPU. On a CUDA machine, install it with pip install ".[cuda]"')
    print(report.machine())
    solvers(on_gpu)
    jobs(100_000 if on_gpu else 200)
