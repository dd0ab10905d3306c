"""The automatic choice of solver, over the best one named: python -m bench.solvers [C,D ...]

Every call prepares its prior afresh, as a first call does, but compilation is left out.
"""

import sys

import numpy as np

import jemap
from bench import report
from bench.problems import make_counts, make_prior, make_sums
from jemap.solvers import CG, Cholesky, LowRank, RankUpdate

SHAPES = ["12,5", "40,13"]
SPEAKERS = [1, 30, 1000, 30_000]
PATTERNS = ["equal", "nearly equal", "sparse", "ragged"]


def rivals(prior, counts, variances):
    if prior.cov is None:
        yield from (LowRank(), LowRank(lookup=True))
    else:
        heard = int(max(np.count_nonzero(counts, axis=1).max(), 1))
        if len(counts) * (heard * prior.mean.shape[1]) ** 3 < 3e11:
            yield Cholesky(heard)
        if (changed := int((counts != np.median(counts, axis=0)).sum(1).max())) <= 2:
            yield RankUpdate(changed)
    if not variances:
        yield CG()


def slowdown(prior, counts, variances):
    sums = make_sums(prior, counts, np.random.default_rng(0))

    def seconds(solver):
        def call():
            return jemap.adapt(prior._replace(mean=prior.mean.copy()), counts, sums, variances, solver)

        call()
        return report.best_time(call, budget=0.3)

    chosen = seconds(None)
    return chosen / min([chosen, *map(seconds, rivals(prior, counts, variances))])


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
                    if speakers > 1000 and prior.mean.size > 200:
                        cells.append("–")
                        continue
                    rng = np.random.default_rng(0)
                    ratio, pattern = max(
                        (slowdown(prior, make_counts(p, speakers, classes, rng), variances), p)
                        for p in PATTERNS
                    )
                    cells.append(f"{ratio:.1f}" + f" ({pattern})" * (ratio > 1.5))
                report.row(f"{classes}, {features}", form + ", R_k" * variances, *cells)


if __name__ == "__main__":
    main(sys.argv[1:] or SHAPES)
