"""One process of a distributed test: `member.py command ARGS...`, or `member.py SCENARIO I N ADDRESS`.

A scenario's steps run in every process. What each returns or raises is pickled for the tests to judge.
"""

import os
import pickle
import signal
import sys
import time
from functools import partial
from pathlib import Path

import corpus
import jax
import numpy as np
import pandas as pd
from commands import corpus as rows_of
from jaxlib import xla_client

import jemap
from jemap import distributed

HEARTBEAT = 4


def table():
    """Shuffled, so that every speaker's tokens lie in every share."""
    return pd.DataFrame(rows_of(), columns=["speaker", "label", "u", "v"]).sample(frac=1, random_state=0)


def long_table():
    """More tokens than the fit samples, with heavy tails, so that its outlier fences depend on the sample."""
    rows = pd.concat([table()] * 400)
    rows[["u", "v"]] += np.random.default_rng(0).standard_t(2, (len(rows), 2))
    return rows


def fit(rows, **options):
    return jemap.fit(rows[["u", "v"]], rows.label, rows.speaker, **options)


def study(rank=0, size=1):
    """Profiles under a fit with sessions, words, covariates and missing features, from one share of the rows."""
    rows, rng = table(), np.random.default_rng(0)
    day, word, context = rng.integers(2, size=(3, len(rows)))
    rows = rows.assign(
        v=rows.v.where(rows.index % 9 > 0), day=day, word=word, context=context, age=rows.speaker.str.len()
    )
    rows = rows[rank::size]
    given = {"sessions": rows.day, "words": rows.word, "covariates": rows[["age", "context"]]}
    return fit(rows, structure="shift", **given).adapt(rows, rows.label, rows.speaker, **given)


def wide_tokens():
    rng, rows = np.random.default_rng(0), table()
    return (
        rows[["u", "v"]].to_numpy() @ rng.normal(size=(2, 80)) + rng.normal(size=(len(rows), 80)),
        rows.label.to_numpy(),
        rows.speaker.to_numpy(),
    )


def enrolments():
    """Arguments of `adapt`, one row a token, for each kind of label."""
    x, labels, speakers = corpus.sample()
    rng = np.random.default_rng(0)
    return {
        "labelled": (x, labels, speakers, rng.random(len(x))),
        "unlabelled": (x, np.full(len(x), None), speakers),
        "partly labelled": (x, np.where(rng.random(len(x)) < 0.5, labels, None), speakers),
        "probabilities": (x, rng.dirichlet(np.ones(4), len(x)), speakers),
        "integer ids": (x, labels, rng.integers(9, size=len(x))),
    }


def numbers(rank):
    return np.random.default_rng(rank).normal(size=(1_500_001, 3)), np.float64(0.1 + rank), np.arange(3)


def addresses():
    """Both ends of each of this process's TCP sockets, as Linux prints them."""
    links = {str(path.resolve()).rpartition("/")[2] for path in Path("/proc/self/fd").iterdir()}
    lines = [
        line.split()
        for name in ("tcp", "tcp6")
        if (path := Path("/proc/self/net", name)).exists()
        for line in path.read_text().splitlines()[1:]
    ]
    return [(line[1], line[2]) for line in lines if f"socket:[{line[9]}]" in links]


def steps(rank, size):
    """Yields names and calls."""

    everyone, model, rows, kinds = distributed.current(), corpus.model(), table(), enrolments()
    last = rank == size - 1

    def share(kind):
        return [np.array_split(column, size)[rank] for column in kinds[kind]]

    yield "total", lambda: everyone.total(numbers(rank))
    yield "join", lambda: everyone.send(None, [numbers(rank)[0][: 40_000 * rank]], "joining")
    yield "fit", lambda: fit(rows[rank::size])
    yield (
        "fit with a class on one process",
        lambda: fit(rows[rows.label == "a"] if last else rows[rows.label != "a"][rank :: size - 1]),
    )
    yield "fit of many tokens", lambda: fit(long_table()[rank::size])
    yield "fit with an empty share", lambda: fit(rows if last else rows[:0])
    yield "fit of a factor prior", lambda: fit(rows[rank::size], structure="eigenvoices")
    yield "study", lambda: study(rank, size)
    for kind in kinds:
        yield kind, partial(model.adapt, *share(kind))

    def under_a_mesh():
        with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), ("data",))):
            return fit(rows[rank::size]), model.adapt(*share("unlabelled"))

    yield "under a mesh", under_a_mesh
    yield "fit of wide features", lambda: jemap.fit(*(column[rank::size] for column in wide_tokens()))
    yield "empty share", lambda: model.adapt(*(column[: None if last else 0] for column in kinds["labelled"]))

    def add(source, target):
        profiles = jemap.load(source)
        profiles.update(*share("unlabelled"))
        profiles.save(target)

    profiles = model.adapt(*share("labelled"))
    profiles.save("whole.jemap")
    profiles.save("part-{process}.jemap")
    add("whole.jemap", "more-{process}.jemap")
    add("part-{process}.jemap", "more.jemap")
    model.adapt(*kinds["labelled"][:2], 7).save("one.jemap")

    x, labels, speakers, _ = share("labelled")
    spoilt = np.where(last and np.arange(len(x))[:, None] == len(x) - 1, np.inf, x)
    yield "bad token", lambda: profiles.update(spoilt, labels, speakers)
    yield "bad argument", lambda: profiles.update("text" if last else x, labels, speakers)
    yield "bad corpus", lambda: fit(rows.assign(v=np.inf) if last else rows)
    yield "bad folder", lambda: profiles.save("lost/{process}.jemap" if last else "kept-{process}.jemap")
    yield (
        "other features",
        lambda: jemap.fit(rows[["v", "u"] if last else ["u", "v"]], rows.label, rows.speaker),
    )
    yield "other options", lambda: fit(rows, noise="tied" if last else "auto")
    yield "other model", lambda: corpus.model("factor" if last else "dense").adapt(x, labels, speakers)
    yield (
        "other profiles",
        lambda: jemap.load("whole.jemap" if last else "one.jemap").update(x, labels, speakers),
    )
    yield "other's speaker", lambda: profiles.predict(*kinds["labelled"][:3:2])
    yield "after failures", lambda: profiles
    yield "sockets", addresses

    def by_itself():
        from jemap.sklearn import EMAPClassifier

        x, labels, speakers, _ = kinds["labelled"]
        mine = np.isin(speakers, profiles.speakers)
        probabilities = profiles.predict_proba(x[mine], speakers[mine])
        live = profiles.with_model(model).live(profiles.speakers[0])
        live.observe(x[0], labels[0])
        live.retract(x[0], labels[0])
        frame = rows[["speaker", "u", "v"]]
        EMAPClassifier(speaker="speaker").fit(frame, rows.label).partial_fit(frame, rows.label)
        jemap.evaluate(rows[["u", "v"]], rows.label, rows.speaker, folds=2)
        with jemap.alone():
            return mine, probabilities, model.adapt(x, labels, speakers)

    if last:
        yield "by itself", by_itself
    everyone.wait("ending")


def calls(rank, size):
    outcomes = {}
    for name, step in steps(rank, size):
        try:
            outcomes[name] = step()
        except jemap.JemapError as error:
            outcomes[name] = error
    Path(f"outcomes-{rank}").write_bytes(pickle.dumps(outcomes))


def late(rank, size):
    """The last process comes to its first call later than gloo would wait."""
    time.sleep(35 * (jax.process_index() == size - 1))
    corpus.model().adapt(np.zeros((40, 3)), "E", np.arange(40)).save("profiles.jemap")


def death(rank, size):
    """The last process is killed while the first is writing the file."""
    from jemap.io import rows

    rows.GROUP_SPEAKERS, row_groups = 1, rows.packed

    def dying(cells):
        for index, group in enumerate(row_groups(cells)):
            if index == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            yield group

    if rank == size - 1:
        rows.packed = dying
    corpus.model().adapt(np.zeros((40, 3)), "E", np.arange(40)).save("profiles.jemap")


if __name__ == "__main__":
    # Gloo would listen at whatever address this machine's name has.
    gloo = xla_client._xla.make_gloo_tcp_collectives
    xla_client._xla.make_gloo_tcp_collectives = partial(gloo, hostname="127.0.0.1")
    if (scenario := sys.argv.pop(1)).endswith("command"):
        from jemap.cli import main, process

        if scenario == "doomed command":
            process.HEARTBEAT = HEARTBEAT
        main()
    else:
        rank, size, address = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
        jax.distributed.initialize(
            address,
            size,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            heartbeat_timeout_seconds=HEARTBEAT if scenario == "death" else 60,
        )
        {"calls": calls, "death": death, "late": late}[scenario](rank, size)
