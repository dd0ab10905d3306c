"""Profiles in a store: the same answers as in memory, and nothing lost to other writers, kills or a full disk."""

import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from commands import refused, run, table, write
from corpus import CLASSES, FEATURES, IDS, assert_same, model, sample

import jemap
from jemap import JemapError

TOKEN = [[1.0, 2.0, 3.0]]
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def store(tmp_path):
    with jemap.open(tmp_path / "users.db", model()) as profiles:
        profiles.update(*sample())
        yield profiles


def refit(carry_over=0.6):
    """With the classes in another order."""
    return jemap.Model(model("factor").prior, CLASSES[::-1], columns=model().columns, carry_over=carry_over)


def assert_answers_alike(store, memory, data):
    assert sorted(store.speakers) == sorted(memory.speakers)
    assert (len(store), store.tokens) == (len(memory), pytest.approx(memory.tokens))
    for call in (
        lambda one: one.predict_proba(data.x, data.speakers, sessions="b"),
        lambda one: one.surprise(*data),
        lambda one: one.posterior(IDS).variances,
        lambda one: one.counts[np.argsort(one.speakers)],
        lambda one: one.means[np.argsort(one.speakers)],
        lambda one: one.to_frame().sort_values(["speaker", "label"]).iloc[:, 2:].to_numpy(),
        lambda one: next(one.classify([one.model.tokens(*data)])).probability,
    ):
        np.testing.assert_allclose(call(store), call(memory), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_calls_gives_what_it_does_in_memory(seed, store):
    rng, memory = np.random.default_rng(seed), model().adapt(*sample())
    lives = [one.live("7", "a") for one in (store, memory)]
    calls = [
        lambda one, data, who, when: one.update(*data, sessions=when),
        lambda one, data, who, when: one.update(data.x, None, data.speakers, 0.5, sessions=when),
        lambda one, data, who, when: one.remove(*data.part(slice(3)), sessions=when),
        lambda one, data, who, when: one.merge(model().adapt(*data, sessions=when)),
        lambda one, data, who, when: one.decay(0.5, who if when else None),
        lambda one, data, who, when: one.delete(who),
        lambda one, data, who, when: one.set_class_probs([4, 3, 2, 1], who if when else None),
        lambda one, data, who, when: one.set_model(refit() if when else model()),
        lambda one, data, who, when: one.live(who, when).observe(data.x[0], "e"),
    ]
    for _ in range(25):
        given = sample(rng.integers(2)), str(rng.choice(IDS)), [None, "a", "b"][rng.integers(3)]
        call, outcomes = calls[rng.integers(len(calls))], []
        for one in (store, memory):
            try:
                outcomes.append(call(one, *given))
            except JemapError as error:
                outcomes.append(str(error))
        assert outcomes[0] == outcomes[1]
        np.testing.assert_allclose(*(live.means for live in lives), rtol=1e-6)
    assert_answers_alike(jemap.open(store.path), memory, sample(5))


def test_integer_ids_come_back_as_integers(tmp_path):
    store = jemap.open(tmp_path / "p.db", model())
    store.update(2 * TOKEN, "e", [7, 3])
    assert (store.speakers.tolist(), "7" in store, store.to_frame().speaker[0]) == ([7, 3], True, 7)
    store.update(TOKEN, "e", "ann")
    assert store.speakers.tolist() == ["7", "3", "ann"]


def test_a_transaction_is_all_or_nothing_and_hidden_until_it_ends(store):
    other, before = jemap.open(store.path), store.tokens
    with pytest.raises(JemapError, match="no profile"), store.transaction():
        store.update(TOKEN, "e", "ann")
        store.set_model(refit())
        assert ("ann" in store, "ann" in other) == (True, False)
        with ThreadPoolExecutor(1) as thread:
            assert not thread.submit(store.__contains__, "ann").result()
        store.delete("nobody")
    assert (store.tokens, store.model.carry_over) == (before, None)


def test_the_callers_own_errors_pass_through_a_transaction(store):
    with pytest.raises(sqlite3.OperationalError), store.transaction():
        store.update(TOKEN, "e", "ann")
        with pytest.raises(JemapError, match="through the same object"):
            jemap.open(store.path).update(TOKEN, "e", "bo")
        raise sqlite3.OperationalError("no such table: accounts")
    assert len(store) == len(IDS)


def test_speakers_may_come_from_an_iterator(store):
    before = store.subset("7").tokens
    store.decay(0.5, iter(["7"]))
    store.delete(name for name in ["NA"])
    assert (store.subset("7").tokens, "NA" in store) == (before / 2, False)


def test_nothing_waits_for_ever_on_a_fork_a_shared_loop_or_another_programs_reading(store):
    live, stop = store.live("7"), threading.Event()

    def until_stopped(call):
        while not stop.is_set():
            call()

    def in_a_transaction():
        with store.transaction():
            live.observe(TOKEN[0], "e")

    calls = [lambda: store.posterior("7"), lambda: live.observe(TOKEN[0], "e"), in_a_transaction]
    with ThreadPoolExecutor(3) as threads, closing(sqlite3.connect(store.path)) as reader:
        running = [threads.submit(until_stopped, call) for call in calls]
        for _ in range(20):
            (worker := FORK.Process(target=len, args=[store])).start()
            worker.join()
        stop.set()
        assert [one.result() for one in running] == 3 * [None]
        reader.executescript("BEGIN; SELECT * FROM facts")
        deleting = threads.submit(store.delete, "7")
        while "7" in store:
            time.sleep(0.01)
        store.update(TOKEN, "e", "ann")
        assert not deleting.done()
        reader.rollback()
        assert deleting.result() is None


def add_many(store, times=25):
    for turn in range(times):
        store.update(2 * TOKEN, "e", ["shared", f"own {os.getpid()} {turn}"])
        store.predict(TOKEN, "shared")


def test_threads_and_forked_workers_lose_no_update_while_the_model_is_replaced(store):
    jemap.adapt(model().prior, np.ones(4), np.ones((4, 3)))  # JAX has started, as in a server that preloads
    with ThreadPoolExecutor(3) as threads:
        running = [threads.submit(add_many, store) for _ in range(3)]
        workers = [FORK.Process(target=add_many, args=[store], daemon=True) for _ in range(3)]
        for worker in workers:
            worker.start()
            store.set_model(model() if store.model.carry_over else refit())
        for worker, thread in zip(workers, running, strict=True):
            worker.join(60)
            assert (worker.exitcode, thread.result()) == (0, None)
    shared = store.subset("shared")
    assert dict(zip(shared.model.classes, shared.counts[0], strict=True)) == {
        "E": 0,
        "e": 150,
        "ə": 0,
        "NA": 0,
    }
    assert store.tokens == len(sample().x) + 300


def add_and_tell(store, name, pipe):
    while True:
        store.update(2 * TOKEN, "e", [name, f"{name} too"])
        os.write(pipe, b".")


def test_a_killed_writer_loses_no_acknowledged_update_and_applies_none_twice(store):
    for turn in range(6):
        pipes = {f"{turn} {side}": os.pipe() for side in "ab"}
        workers = [
            FORK.Process(target=add_and_tell, args=[store, name, pipe[1]]) for name, pipe in pipes.items()
        ]
        for worker in workers:
            worker.start()
        first = [os.read(pipe[0], 1) for pipe in pipes.values()]
        for worker in workers:
            time.sleep(0.003 * turn)
            worker.kill()
            worker.join()
        for told, (name, (theirs, ours)) in zip(first, pipes.items(), strict=True):
            os.close(ours)
            with open(theirs, "rb") as rest:
                acknowledged = len(told + rest.read())
            one, other = store.subset([name, f"{name} too"]).counts.sum(1)
            assert one == other and acknowledged <= one <= acknowledged + 1


def fill_the_disk(store, done):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
    with pytest.raises(JemapError, match=r"users\.db"):
        while True:
            store.update(2 * TOKEN, "e", ["shared", f"new {done.value}"])
            done.value += 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    store.update(TOKEN, "e", "afterwards")


def test_a_full_disk_fails_one_update_and_harms_nothing(store):
    worker = FORK.Process(target=fill_the_disk, args=[store, done := FORK.Value("i")], daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert store.subset("shared").tokens == done.value > 3
    assert len(store) == len(IDS) + done.value + 2


def test_nothing_of_a_deleted_speaker_stays_in_the_files(store):
    rng, other = np.random.default_rng(0), jemap.open(store.path)
    names, marks = [f"person {number:03} here" for number in range(200)], rng.normal(size=(200, 3))
    for _ in range(4):  # rows grow, and the tree is balanced again and again
        order = np.repeat(rng.permutation(200), rng.integers(1, 4, 200))
        store.update(marks[order], None, np.take(names, order))

    def traces(numbers):
        data = b"".join(subprocess.check_output(["cat", path]) for path in Path(store.path).parent.iterdir())
        return [names[n].encode() in data or marks[n, 0].tobytes() in data for n in numbers]

    assert all(traces(range(200))) and names[0] in other
    for gone in np.array_split(rng.permutation(200), 10):
        store.delete(np.take(names, gone))
        assert not any(traces(gone))
    assert names[0] not in other


def test_a_damaged_store_is_refused_by_name_or_gives_the_right_answers(store, tmp_path):
    data, rng, refusals = sample(), np.random.default_rng(0), 0
    calls = [lambda one: one.predict_proba(data.x, data.speakers), lambda one: one.counts]
    expected = [call(store) for call in calls]
    store.close()
    whole = Path(store.path).read_bytes()
    for turn, place in enumerate(rng.choice(np.flatnonzero(np.frombuffer(whole, np.uint8)), 400)):
        spoiled = bytearray(whole if turn % 20 else whole[: place + 1])
        spoiled[place] ^= 1 << rng.integers(8)
        (path := tmp_path / f"spoiled {turn}.db").write_bytes(spoiled)
        for call, answer in zip(calls, expected, strict=True):
            try:
                with jemap.open(path, model()) as damaged:
                    np.testing.assert_array_equal(call(damaged), answer)
            except JemapError as error:
                assert path.name in str(error)
                refusals += 1
    assert refusals > 400


def test_other_files_are_refused_and_left_alone(store, tmp_path):
    with closing(sqlite3.connect(foreign := tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE orders (item)")
    model().save(stored := tmp_path / "model.jemap")
    for path in (foreign, stored, write(tmp_path / "tokens.csv", [["a", "e", 1, 2]])):
        before = path.read_bytes()
        for call in (lambda to: jemap.open(to, model()), store.save):
            with pytest.raises(JemapError, match=path.name):
                call(path)
        assert path.read_bytes() == before
    with pytest.raises(JemapError, match="is a database"):
        model().save(store.path)
    with pytest.raises(JemapError, match="give a model"):
        jemap.open(tmp_path / "absent.db")
    with closing(sqlite3.connect(store.path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(JemapError, match=r"users\.db has format version 99"):
        jemap.open(store.path)


def test_an_update_is_not_acknowledged_into_a_deleted_file(store):
    os.remove(store.path)
    with pytest.raises(JemapError, match="deleted"):
        store.update(TOKEN, "e", "ann")


def test_copies_go_either_way_and_saving_back_undoes_nothing(store, tmp_path):
    for name in ("copy.jemap", "copy.db"):
        store.save(tmp_path / name)
        assert_same(jemap.load(tmp_path / name), model().adapt(*sample()))
    with pytest.raises(JemapError, match="has speakers already"):
        store.save(tmp_path / "copy.db")
    (second := jemap.open(tmp_path / "copy.db")).save(tmp_path / "backup.jemap")
    second.delete("NA")
    second.save(tmp_path / "backup.jemap")
    assert "NA" not in jemap.load(tmp_path / "backup.jemap")
    with pytest.raises(JemapError, match="would be erased"):
        second.save(tmp_path / "copy.jemap")
    one, other = jemap.load(store.path, speakers="7"), jemap.load(store.path)
    pickle.loads(pickle.dumps(store)).update(TOKEN, "e", "ann")
    for loaded in (one, other):
        loaded.update(TOKEN, "e", "7")
    one.save(store.path)
    with pytest.raises(JemapError, match="'7'"):
        other.save(store.path)
    assert store.tokens == len(sample().x) + 2


def test_one_speakers_calls_never_import_jax(tmp_path):
    wide = jemap.Prior.dense(np.zeros((26, 30)), np.eye(780), np.tile(np.eye(30), (26, 1, 1)))
    jemap.open(tmp_path / "p.db", jemap.Model(wide, range(26), carry_over=0.5)).close()
    script = """
import sys, jemap, numpy as np
store = jemap.open(sys.argv[1])
for session, label in enumerate([3, None]):
    store.update(np.ones((2, 30)), label, "ann", sessions=session)
store.predict(np.ones((5, 30)), "ann", sessions=1)
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "p.db"], check=True)


def test_every_command_takes_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        x, labels, speakers = (data := sample(seed)).part(data.speakers != "")
        write(
            tmp_path / f"{seed}.csv", np.column_stack([speakers, labels, x]), ("speaker", "label", *FEATURES)
        )
    model().save("model.jemap")
    refit().save("refit.jemap")
    run("adapt", "model.jemap", "2.csv", "-o", "part.jemap")
    for name in ("p.db", "p.jemap"):
        run("adapt", "model.jemap", "0.csv", "-o", name)
        run("adapt", name, "1.csv", "--decay", 0.5, "-o", name)
        assert "already holds" in refused("adapt", name, "1.csv", "-o", name)
        run("merge", name, "part.jemap", "-o", name)
        assert "count twice" in refused("merge", name, "part.jemap", "-o", name)
        run("merge", "refit.jemap", name, "-o", name)
        run("plot", name, "-o", f"{name}.png")
    run("merge", "p.db", "-o", "back.jemap")
    run("merge", "p.jemap", "-o", "forth.db")
    for name in ("p.db", "back.jemap", "forth.db"):
        assert_same(jemap.load(name), jemap.load("p.jemap"))
        for command, *rest in (["export"], ["classify", "0.csv"], ["info"]):
            assert table(command, name, *rest) == table(command, "p.jemap", *rest)
    assert len(jemap.open("forth.db")) == len(IDS) - 1
    assert "is a database" in refused("export", "p.jemap", "-o", "p.db")


def test_a_store_of_format_version_2_opens(tmp_path):
    """μ0 = (0, 2), S0 = [[1, ½], [½, 1]], S_k = 1 and λ = ½. Ann said one "i" at 2 on Monday, and never says "ə"."""
    path = shutil.copy(Path(__file__).with_name("format_2") / "store.db", tmp_path)
    with jemap.open(path) as stored:
        np.testing.assert_allclose(stored.live("Ann", "Monday").means, [[1], [2.5]])
        np.testing.assert_allclose(stored.means, [[[0.5], [2.25]]])
        assert stored.predict_proba([[2.0]], "Ann").tolist() == [[1, 0]]
