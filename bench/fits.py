"""Large fits on synthetic corpora: python -m bench.fits [wide] [many]

wide: 500 speakers with a large CD, for time and peak memory.
many: 100,000 speakers on mini-batches, beside full passes over them all.
"""

import multiprocessing
import resource
import sys

import numpy as np
import pyarrow

import jemap
from bench import report
from bench.problems import make_counts, make_prior, make_tokens
from jemap.training import fit_batches


def corpus(prior, speakers, mean_count, seed):
    rng = np.random.default_rng(seed)
    return make_tokens(prior, make_counts(mean_count, speakers, len(prior.mean), rng), rng)


def wide(classes, features, mean_count):
    prior = make_prior("factor", classes, features)
    tokens, unseen = corpus(prior, 500, mean_count, 1), corpus(prior, 20, mean_count, 2)
    seconds, model = report.timed(jemap.fit, *tokens)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    truth = jemap.Model(prior, list(range(classes)))
    gap = (truth.log_likelihood(*unseen) - model.log_likelihood(*unseen)) / unseen[0].size
    report.row(
        f"{classes:,}, {features}",
        f"{len(tokens[0]):,}",
        model.prior.loadings.shape[-1],
        f"{seconds:.0f}",
        f"{peak:.1f}",
        f"{gap:.3f}",
    )


def many():
    prior = make_prior("dense", 10, 16)
    tokens, unseen = corpus(prior, 100_000, 3, 1), corpus(prior, 5000, 3, 2)
    counts, sums = jemap.accumulate(*unseen, shape=(5000, 10))
    report.header("100,000 speakers, C 10, D 16", "Seconds", "Held-out evidence a speaker")
    batch = jemap.Tokens(tokens[0], pyarrow.array(tokens[1]), pyarrow.array(tokens[2]))
    for name, settings in ("Mini-batches (the default)", {}), ("Full passes", {"full_pass_flops": np.inf}):
        seconds, model = report.timed(fit_batches, lambda: [batch], jemap.Columns(), **settings)
        report.row(name, f"{seconds:.0f}", f"{jemap.log_evidence(model.prior, counts, sums).mean():.3f}")


def main(words):
    print(report.machine())
    if "wide" in words:
        report.header("C, D", "Tokens", "Rank", "Seconds", "Peak GB", "Nats a number behind the true prior")
        for shape in (100, 64, 3), (2000, 40, 1):
            process = multiprocessing.get_context("spawn").Process(
                target=wide, args=shape
            )  # for its own peak
            process.start()
            process.join()
    if "many" in words:
        many()


if __name__ == "__main__":
    main(sys.argv[1:] or ["wide", "many"])
