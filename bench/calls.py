"""Every public call and command, beside the plain NumPy and pandas way: python -m bench.calls [WORD...]

Each runs on 30, 1,000 and 10,000 speakers (C 11, D 10, ragged counts, string ids, rows in a random order).
"First" is the first call on 30 speakers, which compiles whatever the rows above it have not; for a command, the
compilation cache is empty. Words keep only the rows whose names hold one.
"""

import os
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.stats import chi2, norm
from threadpoolctl import threadpool_limits

import jemap
from bench import baseline, report
from bench.problems import make_counts, make_means, make_prior, make_tokens
from jemap.sklearn import EMAPClassifier
from jemap.tables.tokens import Columns

CLASSES, FEATURES = 11, [f"x{d}" for d in range(10)]
SIZES = 30, 1000, 10_000
PRIOR = make_prior("dense", CLASSES, len(FEATURES), seed=5)
NAMES = np.array([f"c{k:02}" for k in range(CLASSES)], dtype=object)
COSTS = np.vstack([1 - np.eye(CLASSES), np.full(CLASSES, 0.2)])


class Job:
    """Enrolment and test tokens of the same speakers, in every form that a call takes."""

    def __init__(self, speakers, folder):
        rng, ids = (
            np.random.default_rng(speakers),
            np.array([f"user{s}" for s in range(speakers)], dtype=object),
        )
        means = make_means(PRIOR, speakers, rng)
        draws = (make_tokens(PRIOR, make_counts(3, speakers, CLASSES, rng), rng, means) for _ in range(2))
        self.enrol, self.test = ((x, NAMES[labels], ids[owners]) for x, labels, owners in draws)
        self.unlabelled = self.test[0], self.test[2]
        self.model = jemap.Model(PRIOR, NAMES, columns=Columns(tuple(FEATURES), ("speaker",), "label"))
        self.folder = Path(folder) / str(speakers)
        self.folder.mkdir()
        self.profiles = self.model.adapt(*self.enrol)
        self.ids, self.counts, self.sums = plain_stats(self.enrol)
        self.probabilities = rng.dirichlet(np.ones(CLASSES), len(self.test[0]))
        self.model.save(self.folder / "model.jemap")
        self.profiles.save(self.folder / "profiles.jemap")
        plain_save(self)

    def fresh(self):
        """Profiles that remember no posterior."""
        return jemap.Profiles(self.model, self.profiles.cells)

    @cached_property
    def frame(self):
        return as_frame(self.enrol)

    @cached_property
    def classifier(self):
        return EMAPClassifier(speaker="speaker").fit(self.frame.drop(columns="label"), self.frame["label"])

    @cached_property
    def table(self):
        self.frame.to_csv(self.folder / "tokens.csv", index=False, float_format="%.5f")
        return self.folder / "tokens.csv"

    def command(self, line):
        words = [
            self.table if word == "TABLE" else self.folder / word if "." in word else word
            for word in line.split()
        ]
        cache = {"JAX_COMPILATION_CACHE_DIR": str(self.folder.parent / f"cache of {words[0]}")}
        report.process_time("-m", "jemap", *words, environment={**os.environ, **cache})


def as_frame(tokens):
    return pd.DataFrame(tokens[0], columns=FEATURES).assign(label=tokens[1], speaker=tokens[2])


def read_tokens(path):
    frame = pd.read_csv(path, engine="pyarrow")
    return frame[FEATURES].to_numpy(), frame["label"], frame["speaker"]


def plain_stats(tokens):
    cells = as_frame(tokens).assign(n=1.0).groupby(["speaker", "label"]).sum()
    ids, (rows, columns) = cells.index.levels[0], cells.index.codes
    dense = np.zeros((len(ids), CLASSES, len(FEATURES) + 1))
    dense[rows, columns] = cells.to_numpy()
    return ids, dense[..., -1], dense[..., :-1]


def plain_posterior(job, variances):
    return baseline.loop(baseline.heard_cholesky(PRIOR), job.counts, job.sums, variances)


def plain_distances(x, means, variances):
    """Squared distances and log densities, less a constant."""
    lower = np.linalg.cholesky(PRIOR.noise + variances)
    distances = ((np.linalg.inv(lower) @ (x.T - means[..., None])) ** 2).sum(1).T
    return distances, -distances / 2 - np.log(np.linalg.diagonal(lower)).sum(1)


def plain_scores(stats, x, speakers):
    (ids, counts, sums), solve = stats, baseline.heard_cholesky(PRIOR)
    scores = np.empty((2, len(x), CLASSES))
    groups = pd.Series(speakers).groupby(speakers).indices
    for row, tokens in zip(ids.get_indexer(list(groups)), groups.values(), strict=True):
        scores[:, tokens] = plain_distances(x[tokens], *solve(counts[row], sums[row], True))
    return scores


def plain_predict(job, stats=None, tokens=None):
    x, _, speakers = tokens or job.test
    return NAMES[plain_scores(stats or (job.ids, job.counts, job.sums), x, speakers)[1].argmax(1)]


def softmax(scores):
    odds = np.exp(scores - scores.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def plain_proba(job):
    return softmax(plain_scores((job.ids, job.counts, job.sums), *job.unlabelled)[1])


def plain_surprise(job):
    distances = plain_scores((job.ids, job.counts, job.sums), *job.unlabelled)[0]
    return chi2.sf(
        distances[np.arange(len(distances)), pd.Index(NAMES).get_indexer(job.test[1])], len(FEATURES)
    )


def plain_unlabelled(job):
    """Seven rounds of self-training."""
    (x, speakers), solve = job.unlabelled, baseline.heard_cholesky(PRIOR)
    for tokens in pd.Series(speakers).groupby(speakers).indices.values():
        own, posterior = x[tokens], (PRIOR.mean, PRIOR.blocks)
        for trust in (0.1, 0.2, 0.4, 0.7, 1, 1, 1):
            soft = trust * softmax(plain_distances(own, *posterior)[1])
            posterior = solve(soft.sum(0), soft.T @ own, True)


def plain_evidence(job):
    for counts, sums in zip(job.counts, job.sums, strict=True):
        heard = np.flatnonzero(counts)
        rows = np.repeat(counts > 0, len(FEATURES))
        cov = PRIOR.cov[rows][:, rows] + baseline.block_diag(
            *(PRIOR.noise[heard] / counts[heard, None, None])
        )
        lower = np.linalg.cholesky(cov)
        whitened = baseline.solve_triangular(
            lower, (sums[heard] / counts[heard, None] - PRIOR.mean[heard]).ravel(), lower=True
        )
        yield -whitened @ whitened / 2 - np.log(lower.diagonal()).sum() - len(cov) / 2 * np.log(2 * np.pi)


def plain_fit(tokens):
    """Ten rounds of EM for S0 alone, from moment estimates."""
    _, counts, sums = plain_stats(tokens)
    mean, size = sums.sum(0) / counts.sum(0)[:, None], PRIOR.mean.size
    frame = as_frame(tokens)
    within = frame[FEATURES] - frame.groupby(["speaker", "label"])[FEATURES].transform("mean")
    precision, cov = np.kron(np.eye(CLASSES), np.linalg.inv(within.cov())), np.eye(size)
    for _ in range(10):
        inverse, cov = np.linalg.inv(cov), np.zeros((size, size))
        for n, total in zip(counts, sums, strict=True):
            spread = np.linalg.inv(inverse + np.repeat(n, len(FEATURES)) * precision)
            offset = spread @ (precision @ (total - n[:, None] * mean).ravel())
            cov += (spread + np.outer(offset, offset)) / len(counts)


def plain_frame(job):
    means, variances = plain_posterior(job, True)
    means, reach = (
        means.reshape(-1, len(FEATURES)),
        norm.ppf(0.95) * np.sqrt(np.linalg.diagonal(variances)).reshape(-1, len(FEATURES)),
    )
    index = pd.MultiIndex.from_product([job.ids, NAMES])
    return pd.DataFrame(np.column_stack([job.counts.ravel(), means, means - reach, means + reach]), index)


def plain_save(job):
    """Whole on disk before it returns, as jemap's files are, though with no checksums."""
    with (job.folder / "plain.npz").open("wb") as file:
        np.savez(file, ids=job.ids.to_numpy(str), counts=job.counts, sums=job.sums)
        os.fsync(file)


def plain_load(job):
    ids, counts, sums = np.load(job.folder / "plain.npz").values()
    return pd.Index(ids), counts, sums


def plain_merge(job):
    frame = pd.DataFrame(np.column_stack([job.counts, job.sums.reshape(len(job.ids), -1)]), job.ids)
    return frame.add(frame.iloc[::-1], fill_value=0)


def whole_job(job):
    return job.model.adapt(*job.enrol).predict(*job.unlabelled)


def update_and_remove(job):
    job.profiles.update(*job.test)
    job.profiles.remove(*job.test)


def command(line):
    return lambda job: job.command(line)


CALLS = {
    "jemap.adapt, means": (
        lambda j: jemap.adapt(PRIOR, j.counts, j.sums, False),
        lambda j: plain_posterior(j, False),
    ),
    "jemap.adapt, with R_k": (
        lambda j: jemap.adapt(PRIOR, j.counts, j.sums),
        lambda j: plain_posterior(j, True),
    ),
    "jemap.log_evidence": (
        lambda j: jemap.log_evidence(PRIOR, j.counts, j.sums),
        lambda j: list(plain_evidence(j)),
    ),
    "jemap.decide": (
        lambda j: jemap.decide(j.probabilities, COSTS),
        lambda j: (j.probabilities @ COSTS.T).argmin(1),
    ),
    "jemap.fit": (lambda j: jemap.fit(*j.enrol), lambda j: plain_fit(j.enrol)),
    "model.predict": (
        lambda j: j.model.predict(j.test[0]),
        lambda j: NAMES[plain_distances(j.test[0], PRIOR.mean, PRIOR.blocks)[1].argmax(1)],
    ),
    "model.log_likelihood": (
        lambda j: j.model.log_likelihood(*j.enrol),
        lambda j: (plain_stats(j.enrol), list(plain_evidence(j))),
    ),
    "model.adapt": (lambda j: j.model.adapt(*j.enrol), lambda j: plain_stats(j.enrol)),
    "model.adapt, unlabelled": (lambda j: j.model.adapt(j.test[0], None, j.test[2]).counts, plain_unlabelled),
    "model.adapt, then predict": (whole_job, lambda j: plain_predict(j, plain_stats(j.enrol))),
    "profiles.predict_proba": (lambda j: j.profiles.predict_proba(*j.unlabelled), plain_proba),
    "profiles.decide": (
        lambda j: j.profiles.decide(*j.unlabelled, reject=0.2),
        lambda j: (plain_proba(j) @ COSTS.T).argmin(1),
    ),
    "profiles.surprise": (lambda j: j.profiles.surprise(*j.test), plain_surprise),
    "profiles.means": (lambda j: j.fresh().means, lambda j: plain_posterior(j, False)),
    "profiles.to_frame": (lambda j: j.profiles.to_frame(), plain_frame),
    "profiles.update, then remove": (update_and_remove, lambda j: (plain_stats(j.test), plain_stats(j.test))),
    "profiles.decay": (
        lambda j: j.profiles.decay(1 - 1e-15),
        lambda j: (j.counts * (1 - 1e-15), j.sums * (1 - 1e-15)),
    ),
    "profiles.with_model, then merge": (
        lambda j: j.profiles.with_model(j.model).merge(j.profiles),
        plain_merge,
    ),
    "profiles.save": (lambda j: j.profiles.save(j.folder / "saved.jemap"), plain_save),
    "jemap.load": (lambda j: jemap.load(j.folder / "profiles.jemap"), plain_load),
    "EMAPClassifier.fit": (
        lambda j: EMAPClassifier(speaker="speaker").fit(j.frame.drop(columns="label"), j.frame["label"]),
        lambda j: plain_fit(j.enrol),
    ),
    "EMAPClassifier.predict": (
        lambda j: j.classifier.predict(j.frame.drop(columns="label")),
        lambda j: plain_predict(j, tokens=j.enrol),
    ),
    "$ jemap fit": (command("fit TABLE -o fitted.jemap"), lambda j: plain_fit(read_tokens(j.table))),
    "$ jemap adapt": (
        command("adapt model.jemap TABLE -o adapted.jemap"),
        lambda j: (plain_stats(read_tokens(j.table)), plain_save(j)),
    ),
    "$ jemap classify": (
        command("classify profiles.jemap TABLE -o out.csv"),
        lambda j: pd.Series(plain_predict(j, plain_load(j), read_tokens(j.table))).to_csv(
            j.folder / "plain.csv"
        ),
    ),
    "$ jemap export": (
        command("export profiles.jemap -o means.csv"),
        lambda j: plain_frame(j).to_csv(j.folder / "plain.csv"),
    ),
    "$ jemap merge": (
        command("merge profiles.jemap other.jemap -o merged.jemap"),
        lambda j: (plain_load(j), plain_load(j), plain_merge(j), plain_save(j)),
    ),
    "$ jemap info": (command("info profiles.jemap"), plain_load),
    "$ jemap plot": (command("plot profiles.jemap --speaker user1 -o chart.png"), None),
    "$ jemap evaluate": (command("evaluate TABLE"), None),
}


def main(words):
    print(f"{report.machine()}. Times are in milliseconds.")
    start_up = min(report.process_time("-c", "import pandas, scipy.linalg, pyarrow") for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        jobs = [Job(speakers, folder) for speakers in SIZES]
        if (whole_job(jobs[1]) != plain_predict(jobs[1])).any():
            sys.exit("jemap and the plain way predict differently")
        for job in jobs:
            job.model.adapt(*job.test).save(job.folder / "other.jemap")
        jax.clear_caches()
        report.header("Call", "First", *(f"{size:,}" for size in SIZES), "Growth", "Plain, 10,000", "Ratio")
        for name, (ours, plain) in CALLS.items():
            if words and not any(word in name for word in words):
                continue
            if name.startswith("$"):
                [job.table for job in jobs]
            times = [report.timed(ours, jobs[0])[0]]
            for job in jobs:
                if (once := report.timed(ours, job)[0]) < 20:
                    once = min(once, report.best_time(ours, job, repeats=3, budget=1))
                times.append(once)
            peer = "", ""
            if plain:
                with threadpool_limits(1):  # the faster setting for its small matrices
                    theirs = report.best_time(
                        plain, jobs[-1], repeats=3, budget=1
                    ) + start_up * name.startswith("$")
                peer = f"{1e3 * theirs:,.1f}", f"{theirs / times[-1]:.1f}×"
            report.row(
                f"`{name}`",
                *(f"{1e3 * t:,.{1 if t < 0.1 else 0}f}" for t in times),
                f"{times[3] / times[2]:.1f}×",
                *peer,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
