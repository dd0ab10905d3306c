"""The chosen plan's time over the best single route's, from 1 to 100,000 speakers: python -m bench.routes [C,D ...]

Every call prepares afresh, as a first call does, but compilation is left out.
"""

import sys

import numpy as np
from jemap.chunks import Place
from jemap.solvers.common import Want

from bench import report
from bench.problems import make_counts, make_prior, make_sums
from jemap.solvers import choose, dispatch
from jemap.solvers.choose import Job

SHAPES = ["2,1", "12,5", "40,13"]
SPEAKERS = [1, 30, 1000, 100_000]
PATTERNS = ["equal", "nearly equal", "sparse", "ragged", "fractional"]


def every_route(prior, counts, want):
    rows, usual = np.arange(len(counts)), np.sort(counts, axis=0)[len(counts) // 2]
    if prior.cov is None:
        yield Job("factor", rows)
        if (counts == counts.round()).all():
            yield Job("factor table", rows)
    else:
        yield Job("cholesky", rows, max(np.count_nonzero(counts, axis=1).max(), 1))
        changed = int((counts != usual).sum(1).max())
        if changed <= 2:
            yield Job("rank update" if changed else "shared", rows, changed, usual)
    if not want.variances:
        yield Job("factor cg" if prior.cov is None else "cg", rows)


def slowdown(prior, counts, want):
    """None if the job is too large to be worth the wait."""
    sums = make_sums(prior, counts, np.random.default_rng(0))

    def guess(jobs):
        return (
            sum(
                choose.cost(job.route, prior.whitened, len(job.rows), job.classes, want, Place.of())
                for job in jobs
            )
            / 1e9
        )

    def seconds(jobs):
        def call():
            prior.prepared.clear()
            return dispatch.solve(prior, counts, sums, want, jobs)

        call()
        return report.best_time(call, budget=0.3)

    if guess(choose.plan(prior.whitened, counts, want, Place.of())) > 1.5:
        return None
    chosen = seconds(None)
    rivals = [seconds([job]) for job in every_route(prior, counts, want) if guess([job]) < 10 * chosen + 0.1]
    return chosen / min([chosen, *rivals])


def main(shapes):
    print(f"{report.machine()}. Each cell is the worst of: {', '.join(PATTERNS)}.")
    report.header("C, D", "Prior", *(f"{speakers:,}" for speakers in SPEAKERS))
    for shape in shapes:
        classes, features = map(int, shape.split(","))
        for form in ("dense", "factor"):
            prior = make_prior(form, classes, features)
            for variances in (False, True):
                cells = []
                for speakers in SPEAKERS:
                    rng, found = np.random.default_rng(0), {}
                    if speakers * (prior.noise if variances else prior.mean).size < 6e7:
                        for pattern in PATTERNS:
                            found[pattern] = slowdown(
                                prior, make_counts(pattern, speakers, classes, rng), Want(True, variances)
                            )
                    worst = max(((ratio, pattern) for pattern, ratio in found.items() if ratio), default=None)
                    cells.append(
                        "–" if worst is None else f"{worst[0]:.1f}" + f" ({worst[1]})" * (worst[0] > 1.5)
                    )
                report.row(f"{classes}, {features}", form + ", R_k" * variances, *cells)


if __name__ == "__main__":
    main(sys.argv[1:] or SHAPES)
