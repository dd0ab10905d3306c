"""Real processes under jax.distributed, on loopback, against one process with all the tokens."""

import ipaddress
import os
import pickle
import platform
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import corpus
import kaldi_native_io as native
import member
import numpy as np
import pandas as pd
import pytest
from commands import refused, run
from corpus import assert_same, contents

import jemap
from jemap.errors import JemapError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests read /proc and make pipes")
SIZE = int(os.environ.get("JEMAP_TEST_PROCESSES", 2))
LAST = SIZE - 1


@contextmanager
def started(folder, arguments):
    """A process for each rank, with `arguments(rank, address)`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # gRPC would reach even loopback through a proxy.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    env |= {"PYTHONPATH": str(Path(jemap.__file__).parents[1])}
    with ExitStack() as stack:
        processes = []
        for rank in range(SIZE):
            line = [sys.executable, member.__file__, *map(str, arguments(rank, address))]
            # Another BLAS kernel, as on another machine, rounds differently.
            rounding = {"OPENBLAS_CORETYPE": "Sandybridge"} if rank and platform.machine() == "x86_64" else {}
            with (folder / f"log-{rank}").open("w") as log:
                process = stack.enter_context(
                    subprocess.Popen(line, cwd=folder, env=env | rounding, stderr=log)
                )
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def endings(folder, processes, seconds=240):
    """Each process's exit status and messages."""
    return [(one.wait(seconds), (folder / f"log-{rank}").read_text()) for rank, one in enumerate(processes)]


def scenario(folder, name):
    with started(folder, lambda rank, address: [name, rank, SIZE, address]) as processes:
        return endings(folder, processes)


def as_command(line, scenario="command"):
    return lambda rank, address: [scenario, *line.split(), "--process", f"{rank}/{SIZE}@{address}"]


def command(folder, line):
    with started(folder, as_command(line)) as processes:
        return endings(folder, processes)


def succeeded(results):
    assert not any(status for status, _ in results), "\n".join(log for _, log in results)
    return results[0][1]


def assert_same_model(found, expected):
    assert (found.classes.tolist(), found.columns) == (expected.classes.tolist(), expected.columns)
    assert found.report.speakers == expected.report.speakers
    np.testing.assert_array_equal(found.class_probs, expected.class_probs)
    for ours, theirs in zip(found.prior, expected.prior, strict=True):
        if theirs is not None:
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)


def summed(parts):
    """The contents of parts, which must have no speaker in common."""
    whole = {speaker: totals for part in parts for speaker, totals in contents(part).items()}
    assert len(whole) == sum(map(len, parts))
    return whole


def load_parts(pattern):
    return [jemap.load(str(pattern).format(rank)) for rank in range(SIZE)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    succeeded(scenario(folder, "calls"))
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    """For each step of `member.steps`, what each process returned or raised."""
    each = [pickle.loads((folder / f"outcomes-{rank}").read_bytes()) for rank in range(SIZE)]
    return {name: [one.get(name) for one in each] for name in each[LAST]}


def test_sums_and_rows_cross_bit_for_bit(outcomes):
    given = [member.numbers(rank) for rank in range(SIZE)]
    for totals, (rows,) in zip(outcomes["total"], outcomes["join"], strict=True):
        for total, parts in zip(totals, zip(*given, strict=True), strict=True):
            np.testing.assert_array_equal(total, sum(parts), strict=True)
        assert rows.tobytes() == b"".join(one[0][: 40_000 * rank].tobytes() for rank, one in enumerate(given))


@pytest.mark.parametrize(
    "step", ["fit", "fit with a class on one process", "fit with an empty share", "fit of a factor prior"]
)
def test_every_process_gets_the_one_process_model(outcomes, step):
    first, *others = outcomes[step]
    assert_same_model(
        first, member.fit(member.table(), structure="eigenvoices" if "factor" in step else "full")
    )
    for other in others:
        np.testing.assert_equal(tuple(other.prior), tuple(first.prior))


def test_processes_that_round_differently_share_one_projection(outcomes):
    first, *others = outcomes["fit of wide features"]
    x = member.wide_tokens()[0]
    np.testing.assert_allclose(
        first.predict_proba(x), jemap.fit(*member.wide_tokens()).predict_proba(x), atol=1e-4
    )
    for other in others:
        np.testing.assert_equal((other.projection, *other.prior), (first.projection, *first.prior))


def test_a_study_with_sessions_gives_the_one_process_means(outcomes):
    found = pd.concat(part.to_frame() for part in outcomes["study"]), member.study().to_frame()
    ours, expected = (one.sort_values(["speaker", "label"], ignore_index=True) for one in found)
    pd.testing.assert_frame_equal(ours, expected, rtol=1e-6)


def test_a_mesh_that_the_caller_has_set_changes_nothing(outcomes):
    models, profiles = zip(*outcomes["under a mesh"], strict=True)
    assert_same_model(models[LAST], outcomes["fit"][0])
    assert_same(summed(profiles), summed(outcomes["unlabelled"]))


def test_a_process_may_be_slow_to_come_to_its_first_call(tmp_path):
    succeeded(scenario(tmp_path, "late"))
    assert jemap.load(tmp_path / "profiles.jemap").tokens == 40 * SIZE


def test_a_corpus_that_is_sampled_gives_the_one_process_model(outcomes):
    assert_same_model(outcomes["fit of many tokens"][0], member.fit(member.long_table()))


@pytest.mark.parametrize("step", [*member.enrolments(), "empty share", "after failures"])
def test_each_speaker_ends_whole_on_one_process(outcomes, step):
    kinds = member.enrolments()
    expected = corpus.model().adapt(*kinds.get(step, kinds["labelled"]))
    assert_same(summed(outcomes[step]), expected)
    assert max(map(len, outcomes[step])) < len(expected)


def test_saving_and_adding_to_one_file_or_to_parts(folder):
    kinds = member.enrolments()
    expected = corpus.model().adapt(*kinds["labelled"])
    assert_same(jemap.load(folder / "whole.jemap"), expected)
    assert_same(summed(load_parts(folder / "part-{}.jemap")), expected)
    expected.update(*kinds["unlabelled"])
    assert_same(jemap.load(folder / "more.jemap"), expected)
    assert_same(summed(load_parts(folder / "more-{}.jemap")), expected)
    for speaker, totals in contents(expected).items():
        assert_same(jemap.load(folder / "more.jemap", [speaker]), {speaker: totals})
    assert jemap.load(folder / "one.jemap").speakers.tolist() == [7]


@pytest.mark.parametrize(
    ("step", "cause"),
    [("bad token", "inf"), ("bad argument", "real numbers"), ("bad corpus", "inf"), ("bad folder", "lost/")],
)
def test_bad_input_on_one_process_raises_on_all(folder, outcomes, step, cause):
    *others, own = outcomes[step]
    assert isinstance(own, JemapError)
    assert cause in str(own).lower()
    assert {str(error) for error in others} == {f"process {LAST} stopped: {own}"}
    assert not list(folder.glob("*kept*"))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("other features", "features differ"),
        ("other options", "same model and options"),
        ("other model", "same model and options"),
        ("other profiles", "different profiles"),
        ("other's speaker", "is held by process"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(outcomes, step, cause):
    assert all(isinstance(error, JemapError) and cause in str(error) for error in outcomes[step])


def test_local_calls_need_no_other_process(outcomes):
    mine, probabilities, profiles = outcomes["by itself"][LAST]
    x, labels, speakers, weights = member.enrolments()["labelled"]
    expected = corpus.model().adapt(x, labels, speakers, weights)
    np.testing.assert_allclose(probabilities, expected.predict_proba(x[mine], speakers[mine]), atol=1e-10)
    assert_same(profiles, corpus.model().adapt(x, labels, speakers))


def test_every_socket_is_on_loopback(outcomes):
    def host(end):
        words = np.frombuffer(bytes.fromhex(end.partition(":")[0]), ">u4").astype("=u4")
        address = ipaddress.ip_address(words.tobytes())
        return getattr(address, "ipv4_mapped", None) or address

    for sockets in outcomes["sockets"]:
        assert len(sockets) >= 3  # to the coordinator, and gloo's listener and its connection
        for near, far in sockets:
            assert host(near).is_loopback
            assert host(far).is_loopback or far.endswith(":0000")


def test_a_death_during_a_write_stops_the_others_and_leaves_the_old_file(tmp_path):
    corpus.model().adapt([[1, 2, 3]], "e", 0).save(tmp_path / "profiles.jemap")
    old = (tmp_path / "profiles.jemap").read_bytes()
    with started(tmp_path, lambda rank, address: ["death", rank, SIZE, address]) as processes:
        assert processes[LAST].wait(240) == -9
        results = endings(tmp_path, processes, seconds=3 * member.HEARTBEAT)
    assert all(status for status, _ in results)
    assert "lost contact" in results[0][1]
    assert (tmp_path / "profiles.jemap").read_bytes() == old
    assert not list(tmp_path.glob(".partial*"))


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """Three tables, of which the second has no usable row, and a model."""
    monkeypatch.chdir(tmp_path)
    rows = member.table()
    for name, part in {"a": rows[::2], "b": rows[:2].assign(u=None, v=None), "c": rows[1::2]}.items():
        part.to_csv(f"{name}.csv", index=False)
    member.fit(rows).save("model.jemap")
    return tmp_path


def test_the_commands_give_the_one_process_files(tables):
    succeeded(command(tables, "fit a.csv c.csv b.csv -o shared.jemap"))
    assert_same_model(jemap.load("shared.jemap"), jemap.load("model.jemap"))

    run("adapt", "model.jemap", "a.csv", "-o", "profiles.jemap")
    line = "adapt profiles.jemap a.csv b.csv c.csv --partly-labelled --decay 0.5 -o"
    run(*line.split(), "expected.jemap")
    assert "Wrote profiles.jemap: 20 speakers, 225 tokens." in succeeded(
        command(tables, f"{line} profiles.jemap")
    )
    assert_same(jemap.load("profiles.jemap"), jemap.load("expected.jemap"))


def test_shared_profiles_are_replaced_only_if_no_speaker_is_lost(tables):
    run("adapt", "model.jemap", "a.csv", "-o", "profiles.jemap")
    assert "these replace" in succeeded(command(tables, "adapt model.jemap a.csv c.csv -o profiles.jemap"))
    old = Path("profiles.jemap").read_bytes()
    Path("b.csv").write_text("\n".join(Path("a.csv").read_text().splitlines()[:2]))
    for status, log in command(tables, "adapt model.jemap b.csv -o profiles.jemap"):
        assert status == 1
        assert "19 other speakers" in log
    assert Path("profiles.jemap").read_bytes() == old


def test_archives_are_shared_out_and_each_process_writes_its_means(tables):
    rows = member.table()
    for job in range(2):
        with native.FloatMatrixWriter(f"ark:feats.{job}.ark") as archive:
            for speaker, frames in rows[job::2].groupby("speaker"):
                archive[speaker] = frames[["u", "v"]].to_numpy(np.float32)
    line = "adapt model.jemap feats.*.ark --unlabelled -o"
    run(*line.split(), "expected.ark")
    succeeded(command(tables, line + " means.{process}.ark"))

    def read(path):
        return [(key, means.copy()) for key, means in native.SequentialFloatMatrixReader(f"ark:{path}")]

    found, expected = (
        [pair for path in tables.glob("means.*.ark") for pair in read(path)],
        read("expected.ark"),
    )
    assert len(found) == len(expected) == 20
    assert all(np.allclose(dict(found)[key], means, rtol=1e-6) for key, means in expected)


def test_bad_input_stops_every_command_and_changes_nothing(tables):
    run("adapt", "model.jemap", "a.csv", "-o", "profiles.jemap")
    old = Path("profiles.jemap").read_bytes()
    Path("b.csv").write_text("speaker,label,u,v\ns1,a,1,oops\n")
    for status, log in command(tables, "adapt profiles.jemap a.csv b.csv -o profiles.jemap"):
        assert status == 1
        assert "b.csv" in log.splitlines()[-1]
        assert "Traceback" not in log
    assert Path("profiles.jemap").read_bytes() == old


@pytest.mark.parametrize("victim", [0, LAST])
def test_a_killed_command_stops_the_others_even_while_they_await_input(tables, victim):
    pipes = [f"pipe{rank}.csv" for rank in range(SIZE)]
    for pipe in pipes:
        os.mkfifo(pipe)
    # Every process opens the first file, so that one is real, and so are the rest of the first turn.
    for rank in range(SIZE):
        Path(f"real{rank}.csv").write_bytes(Path("a.csv").read_bytes())
    line = f"adapt model.jemap real*.csv {' '.join(pipes)} -o profiles.jemap"
    with started(tables, as_command(line, "doomed command")) as processes, ExitStack() as writers:
        for pipe in pipes:
            writers.enter_context(Path(pipe).open("wb"))  # returns once its process is reading
        processes[victim].kill()
        assert all(status for status, _ in endings(tables, processes, seconds=3 * member.HEARTBEAT))
    assert not Path("profiles.jemap").exists()


@pytest.mark.parametrize(
    "place", ["2/2@127.0.0.1:9", "0/2", "0/2@127.0.0.1", "0/2@127.0.0.1:99999", "-1/2@127.0.0.1:9"]
)
def test_a_wrong_place_is_refused_before_any_connection(monkeypatch, place):
    monkeypatch.setattr("jemap.cli.process._initialize", lambda *_: pytest.fail("it went on to connect"))
    assert "I/N@HOST:PORT" in refused("fit", "a.csv", "-o", "model.jemap", "--process", place)
