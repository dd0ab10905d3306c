"""One user at a time, among many: python -m bench.serving [CHECKOUT] [--users N...] [--shape C D]

A store's calls are timed beside the same work on a file: load, update and save; or load one user and predict. The
file's are timed in CHECKOUT, a folder with another version, if that is given. Then several processes run the loop of
docs/guide-serving.md on one store. Files go to the temporary folder, so its disk sets the cost of a durable update.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import jemap
from bench import report
from bench.problems import make_job, make_prior

AT_ONCE, CALLS, SECONDS = 20_000, 300, 4


def populate(profiles, prior, users):
    for start in range(0, users, AT_ONCE):
        x, labels, speakers = make_job(prior, min(AT_ONCE, users - start), np.random.default_rng(start))[0]
        profiles.update(x, labels, np.char.add("user ", (start + speakers).astype(str)))
    return profiles


def fitted(shape):
    prior = make_prior("dense", *shape)
    return prior, jemap.fit(*make_job(prior, 1000, np.random.default_rng(0))[0])


def median_time(call, prior, users, calls=CALLS):
    """Each call has another user, so none is answered from memory."""
    (x, labels, _), random = make_job(prior, calls, np.random.default_rng(1))[0], np.random.default_rng()
    cases = zip(x[:, None], labels.tolist(), random.integers(users, size=calls), strict=False)
    return float(
        np.median([report.timed(call, token, label, f"user {who}")[0] for token, label, who in cases])
    )


def with_a_file(shape, users):
    """Seconds to update, and to predict."""
    prior, model = fitted(shape)
    with tempfile.TemporaryDirectory() as folder:
        populate(jemap.Profiles(model), prior, users).save(path := f"{folder}/users.jemap")

        def update(token, label, user):
            (profiles := jemap.load(path)).update(token, label, user)
            profiles.save(path)

        def predict(token, _, user):
            jemap.load(path, speakers=[user]).predict(token, user)

        return median_time(update, prior, users, 5), median_time(predict, prior, users, 50)


def in_checkout(checkout, shape, users):
    code = (
        f"import sys, json; sys.path.insert(0, {str(checkout)!r}); import jemap; sys.path.pop(0)\n"
        f"from bench.serving import with_a_file; print(json.dumps(with_a_file({shape}, {users})))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def serve(store, x, labels, seed):
    """The seconds that each round of the guide's loop took."""
    rounds, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        user = f"visitor {seed} {len(rounds)}"
        store.update(x[:10], labels[:10], user, sessions="monday")
        guess = store.predict(x[10:11], user, sessions="monday")
        store.update(x[10:11], guess, user, sessions="monday")
        with store.transaction():
            store.remove(x[10:11], guess, user, sessions="monday")
            store.update(x[10:11], labels[10:11], user, sessions="monday")
        store.update(x[11:12], labels[11:12], user, sessions="tuesday")
        store.predict(x[12:13], user, sessions="tuesday")
        store.delete(user)
        rounds.append(time.perf_counter() - start)
    return rounds


def time_the_loop(store, prior):
    store.set_model(jemap.Model(*store.model.record._replace(carry_over=0.7)))
    x, labels, _ = make_job(prior, 1, np.random.default_rng(2))[0]
    report.header("Processes", "Rounds a second", "Median round, ms", "99th percentile")
    for size in (1, 2, 4, 8):
        with multiprocessing.get_context("fork").Pool(size) as pool:
            rounds = np.concatenate(pool.starmap(serve, [(store, x, labels, seed) for seed in range(size)]))
        report.row(
            size,
            f"{len(rounds) / SECONDS:.0f}",
            *(f"{1e3 * one:.0f}" for one in np.quantile(rounds, [0.5, 0.99])),
        )


def main(checkout, sizes, shape):
    print(report.machine())
    prior, model = fitted(shape)
    calls = {
        "update": lambda *given: store.update(*given),
        "predict": lambda token, _, user: store.predict(token, user),
    }
    with tempfile.TemporaryDirectory() as folder:
        report.header("Users", "Call", "Store, ms", "File, ms", "Ratio")
        for users in sizes:
            files = in_checkout(checkout.resolve(), shape, users) if users <= 100_000 else [None, None]
            store = populate(jemap.open(f"{folder}/{users}.db", model), prior, users)
            for (name, call), theirs in zip(calls.items(), files, strict=True):
                ours = median_time(call, prior, users)
                beside = [f"{1e3 * theirs:.1f}", f"{theirs / ours:.1f}×"] if theirs else ["", ""]
                report.row(f"{users:,}", name, f"{1e3 * ours:.2f}", *beside)
        time_the_loop(store, prior)
        store.close()
        print(f"\nThe last store takes {Path(store.path).stat().st_size / users:,.0f} bytes a user.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", nargs="?", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--users", nargs="+", type=int, default=[1000, 100_000, 1_000_000])
    parser.add_argument("--shape", nargs=2, type=int, default=[11, 10])
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "os.fork")
    main(options.checkout, options.users, tuple(options.shape))
