"""Whole jobs through the named layer, beside another checkout: python -m bench.jobs [CHECKOUT] [--fit]

CHECKOUT is a folder with another version, as from `git worktree add ../release 57ba35d`. Each version runs in a
process of its own, fits its default model to 1,000 speakers, warms up on other data, and is timed at its best of three.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import jemap
from bench import report
from bench.problems import make_job, make_prior, whole_jobs

# Classes, features, speakers timed, and speakers fitted on. At C 26, many speakers get a factor prior and few a dense.
CASES = [(11, 10, 10_000, 1000), (26, 16, 2000, 200), (26, 40, 2000, 1000), (26, 40, 2000, 30)]
SLOWEST = 8  # seconds, beyond which a job is timed on fewer speakers


def measure(case, names):
    """The prior's form, and seconds a speaker for each job."""
    classes, features, speakers, fitted = case
    prior, rng = make_prior("dense", classes, features), np.random.default_rng(0)
    model = jemap.fit(*make_job(prior, fitted, rng)[0])
    seconds = {}
    for name in names:
        job, size = whole_jobs(model)[name], speakers
        if name != "Fit":
            few = make_job(prior, 32, rng)
            job(*few)
            size = (
                int(min(speakers, max(100, 32 * SLOWEST / report.timed(job, *few)[0])))
                if classes > 20
                else speakers
            )
        job(*make_job(prior, size, rng))
        seconds[name] = report.best_time(job, *make_job(prior, size, rng), repeats=3, budget=4) / size
    return "dense" if model.prior.loadings is None else "factor", seconds


def in_process(checkout, case, names):
    # The checkout's package comes first, and this folder's benchmarks before its own.
    code = (
        f"import sys, json; sys.path.insert(0, {str(checkout)!r}); import jemap; sys.path.pop(0)\n"
        f"from bench.jobs import measure; print(json.dumps(measure({case}, {names})))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=os.environ))


def main(other, fit):
    print(report.machine())
    names, cases = (["Fit"], CASES[:2]) if fit else (["Adapt and predict", "Adapt without labels"], CASES)
    report.header("Job", "C, D", "Prior", "µs a speaker", *(["The other checkout", "Ratio"] if other else []))
    for case in cases:
        form, ours = in_process(Path(__file__).parents[1], case, names)
        theirs = in_process(other.resolve(), case, names)[1] if other else {}
        for name in names:
            beside = [f"{theirs[name] * 1e6:,.0f}", f"{theirs[name] / ours[name]:.1f}×"] if other else []
            report.row(name, f"{case[0]}, {case[1]}", form, f"{ours[name] * 1e6:,.0f}", *beside)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", nargs="?", type=Path)
    parser.add_argument(
        "--fit", action="store_true", help="time the fit, once compiled, in place of the other jobs"
    )
    options = parser.parse_args()
    main(options.checkout, options.fit)
