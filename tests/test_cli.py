"""The command line, against the Python interface and against direct calculations."""

import errno
import io
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from commands import CENTRES, column, corpus, process, refused, run, table, write

import jemap
from jemap.cli.environment import use_compilation_cache
from jemap.io import text
from jemap.profiles import Profiles

ROWS = corpus()
SPEAKERS, LABELS = ([row[i] for row in ROWS] for i in (0, 1))
X = np.array([row[2:] for row in ROWS])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    tokens = write(folder / "t.csv", ROWS)
    run("fit", tokens, "-o", folder / "m.jemap")
    run("adapt", folder / "m.jemap", tokens, "-o", folder / "p.jemap")
    return folder


@pytest.fixture(autouse=True)
def folder(made, tmp_path, monkeypatch):
    """A working folder with tokens t.csv, their model m.jemap and their profiles p.jemap."""
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "work"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(made.parent / "cache"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.suffix != ".lock"}


def test_the_commands_agree_with_python():
    profiles = jemap.fit(X, LABELS, SPEAKERS).adapt(X, LABELS, SPEAKERS)
    exported = table("export", "p.jemap")
    assert list(exported[0]) == ["speaker", "label", "count", "u", "u_low", "u_high", "v", "v_low", "v_high"]
    np.testing.assert_allclose(column(exported, "v"), profiles.means[..., 1].ravel(), rtol=1e-6)
    rows = table("classify", "p.jemap", "t.csv", "--probabilities")
    assert [row["predicted"] for row in rows] == profiles.predict(X, SPEAKERS).tolist()
    np.testing.assert_allclose(column(rows, "p_b"), profiles.predict_proba(X, SPEAKERS)[:, 1], atol=1e-5)
    np.testing.assert_allclose(column(rows, "surprise"), profiles.surprise(X, LABELS, SPEAKERS), atol=1e-5)
    unadapted = [row["predicted"] for row in table("classify", "m.jemap", "t.csv")]
    assert unadapted == profiles.model.predict(X).tolist()


def test_classify_writes_a_row_for_each_row_in_order(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 200)
    rng = np.random.default_rng(0)
    rows = [[f"w{n}", *ROWS[n]] for n in rng.permutation(len(ROWS))]
    gaps = [*range(20, 50), 99]
    for n in gaps:
        rows[n][3:] = "", ""
    rows[0][1], rows[1][2] = "stranger", ""
    write(Path("mixed.csv"), rows, ["word", "speaker", "label", "u", "v"])
    assert "1 token had a speaker with no profile" in run("classify", "p.jemap", "mixed.csv").stderr
    found = table("classify", "p.jemap", "mixed.csv", "--keep", "word,v")
    assert [(row["word"], row["speaker"], row["label"]) for row in found] == [tuple(row[:3]) for row in rows]
    assert [row["v"] and float(row["v"]) for row in found] == [row[4] for row in rows]
    assert [n for n, row in enumerate(found) if not row["predicted"]] == gaps
    assert found[1]["surprise"] == ""
    usable = [row for row in rows if row[3] != ""]
    expected = jemap.load("p.jemap").predict([row[3:] for row in usable], [row[1] for row in usable])
    assert [row["predicted"] for row in found if row["predicted"]] == expected.tolist()


def test_costs_and_rejection():
    write(Path("line.csv"), [["s0", u, 20] for u in np.linspace(8, 16, 180)], ["speaker", "u", "v"])
    rows = table("classify", "p.jemap", "line.csv", "--probabilities", "--reject", 0.05)
    probabilities = np.transpose([column(rows, f"p_{name}") for name in "abc"])
    rejected = [row["predicted"] == "undecidable" for row in rows]
    # The line's ends lie far from every class, and so may be declined too.
    near = slice(30, -30)
    assert rejected[near] == (probabilities.max(axis=1) < 0.95)[near].tolist()
    assert 0 < sum(rejected) < len(rows)
    Path("costs.csv").write_text(",c,a,b\nundecidable,.5,.5,.5\nb,1,20,0\na,1,0,1\nc,0,1,1\n")
    best = (probabilities @ np.array([[0, 1, 1], [20, 0, 1], [1, 1, 0], [0.5] * 3]).T).argmin(axis=1)
    decided = [row["predicted"] for row in table("classify", "p.jemap", "line.csv", "--costs", "costs.csv")]
    assert decided[near] == np.array(["a", "b", "c", "undecidable"])[best[near]].tolist()
    Path("costs.csv").write_text(",a,b\na,0,1\nb,1,0\n")
    assert "'c'" in refused("classify", "p.jemap", "line.csv", "--costs", "costs.csv")


def test_adding_weighting_and_decay():
    run("adapt", "p.jemap", "t.csv", "--decay", 0.5, "--weight", 0.25, "-o", "p.jemap")
    expected = jemap.load("m.jemap").adapt(X, LABELS, SPEAKERS, weights=np.full(len(X), 0.75))
    np.testing.assert_allclose(jemap.load("p.jemap").means, expected.means)


def test_labels_that_are_ignored_or_partly_missing():
    model = jemap.load("m.jemap")
    some = [label if n % 2 else None for n, label in enumerate(LABELS)]
    write(Path("some.csv"), [[row[0], label, *row[2:]] for row, label in zip(ROWS, some, strict=True)])
    for option, labels in [("--unlabelled", None), ("--partly-labelled", some)]:
        run("adapt", "m.jemap", "some.csv", option, "-o", "q.jemap")
        np.testing.assert_allclose(jemap.load("q.jemap").counts, model.adapt(X, labels, SPEAKERS).counts)
    assert "90 with no label" in run("adapt", "m.jemap", "some.csv", "-o", "q.jemap").stderr
    assert jemap.load("q.jemap").tokens == 90


def test_merging_and_moving_to_a_refit():
    for part in (0, 1):
        run("adapt", "m.jemap", write(Path("part.csv"), ROWS[part::2]), "-o", f"{part}.jemap")
    run("merge", "0.jemap", "1.jemap", "-o", "0.jemap")
    np.testing.assert_allclose(jemap.load("0.jemap").means, jemap.load("p.jemap").means)
    run("fit", write(Path("other.csv"), corpus(seed=1)), "-o", "refit.jemap")
    run("merge", "0.jemap", "refit.jemap", "-o", "moved.jemap")
    expected = jemap.load("refit.jemap").adapt(X, LABELS, SPEAKERS)
    np.testing.assert_allclose(jemap.load("moved.jemap").means, expected.means)
    run("fit", "t.csv", "--scale", "log", "-o", "log.jemap")
    assert "scales differ" in refused("merge", "log.jemap", "p.jemap", "-o", "moved.jemap")


def test_a_model_remembers_its_columns_and_scale():
    write(Path("odd.csv"), [[*row, 5] for row in ROWS], ["who", "what", "u", "v", "time"])
    Path("fit.toml").write_text('speaker = "who"\nlabel = "what"\nfeatures = ["v", "u"]\nscale = "bark"\n')
    run("fit", "odd.csv", "--config", "fit.toml", "--scale", "log", "-o", "odd.jemap")
    run("adapt", "odd.jemap", "odd.csv", "-o", "q.jemap")
    facts = json.loads(run("info", "q.jemap", "--json").stdout)
    assert (facts["features"], facts["scale"], facts["speakers"], facts["tokens"]) == (
        ["v", "u"],
        "log",
        20,
        180,
    )
    assert "a, b, c" in run("info", "odd.jemap").stdout
    run("export", "q.jemap", "-o", "means.parquet")
    means = pq.read_table("means.parquet")["u"].to_numpy().reshape(20, 3)
    np.testing.assert_allclose(means.mean(axis=0), CENTRES[:, 0], atol=1)


@pytest.mark.parametrize(
    "config", sorted(Path(__file__).parents[1].glob("configs/*")), ids=lambda path: path.stem
)
def test_the_example_configs_work(config):
    Path("tables").mkdir()
    for speaker in set(SPEAKERS):
        rows = [[*row, 30 + n % 7] for n, row in enumerate(ROWS) if row[0] == speaker]
        write(Path(f"tables/{speaker}.csv"), rows, ["speaker", "vowel", "F1", "F2", "F3"])
    run("fit", "tables", "--config", config, "-o", "m.jemap")
    assert jemap.load("m.jemap").report.speakers == 20


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit t.csv -o t.csv", "t.csv is an input"),
        ("fit t.csv -o p.jemap", "holds profiles"),
        ("fit t.csv -o bad.csv", "holds tokens"),
        ("fit t.csv -o nowhere/m.jemap", "no such folder"),
        ("fit absent.csv -o m.jemap", "absent.csv does not exist"),
        ("fit t.csv --hyperprior lots -o m.jemap", "--hyperprior must be"),
        ("fit t.csv --config bad.toml -o m.jemap", "'scael', which is not one of"),
        ("fit t.csv --config t.csv -o m.jemap", "cannot read t.csv"),
        ("fit bad.csv --features u,v -o m.jemap", "bad.csv, row 3, column 'v': '2O' is not a number"),
        ("adapt m.jemap t.csv -o m.jemap", "holds a model"),
        ("adapt m.jemap t.csv -o t.csv", "holds tokens"),
        ("adapt p.jemap t.csv bad.csv -o p.jemap", "bad.csv, row 3"),
        ("adapt p.jemap unknown.csv -o p.jemap", "does not know the label '[red]z'"),
        ("adapt p.jemap t.csv --weight -1 -o p.jemap", "--weight must be"),
        ("adapt p.jemap t.csv --decay 2 -o p.jemap", "between 0 and 1"),
        ("adapt p.jemap t.csv --classes z -o p.jemap", "no usable rows: 180 of other classes"),
        ("adapt t.csv m.jemap -o p.jemap", "file comes first"),
        ("adapt m.jemap p.jemap t.csv -o p.jemap", "p.jemap is a model or profiles, where a table"),
        ("fit t.csv --features u v -o m.jemap", "a list as A,B"),
        ("classify p.jemap t.csv -o t.csv", "t.csv is an input"),
        ("classify p.jemap t.csv -o m.jemap", "a name for a model"),
        ("classify p.jemap t.csv bad.csv", "bad.csv, row 3"),
        ("export p.jemap -o p.jemap", "a name for a model"),
        ("export m.jemap", "holds no speakers"),
        ("export p.jemap -o t.csv", "t.csv holds tokens"),
        ("classify p.jemap one.csv -o t.csv", "t.csv holds tokens"),
        ("export p.jemap -o means.xlsx", "no workbooks"),
        ("adapt m.jemap t.csv -o means.csv", "a name for a table"),
        ("adapt m.jemap one.csv -o p.jemap", "p.jemap holds 19 other speakers"),
        ("merge p.jemap ./p.jemap -o p.jemap", "named twice"),
        ("merge p.jemap -o m.jemap", "holds a model"),
        ("info absent.jemap", "cannot read absent.jemap"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(command, message):
    write(Path("bad.csv"), [["s", "a", 1, 2], ["s", "a", 1, "2O"]])
    write(Path("unknown.csv"), [["s", "[red]z", 1, 2]])
    write(Path("one.csv"), ROWS[:1])
    Path("bad.toml").write_text('scael = "log"')
    before = files()
    assert message in " ".join(refused(*command.split()).split())
    assert files() == before


def test_a_merge_does_not_erase_the_speakers_in_its_output():
    run("adapt", "m.jemap", write(Path("one.csv"), ROWS[:1]), "-o", "one.jemap")
    assert "19 other speakers" in refused("merge", "one.jemap", "m.jemap", "-o", "p.jemap")
    assert len(jemap.load("p.jemap")) == 20


def test_a_command_can_be_run_again():
    assert (
        "It held 180 tokens, which these replace" in run("adapt", "m.jemap", "t.csv", "-o", "p.jemap").stderr
    )
    for name in ["out.csv", "out.parquet", "out.tsv.gz"] * 2:
        run("export", "p.jemap", "-o", name)
        run("classify", "p.jemap", "t.csv", "--keep", "u,v", "-o", name)


@pytest.mark.parametrize(
    ("failure", "message"),
    [(MemoryError(), "out of memory"), (OSError(errno.EIO, "Input/output error"), "Input/output error")],
)
def test_running_out_of_resources_gives_a_message(monkeypatch, failure, message):
    def fail(*_):
        raise failure

    monkeypatch.setattr(Profiles, "enrol", fail)
    assert message in refused("adapt", "p.jemap", "t.csv", "-o", "p.jemap")


def test_a_full_disk_leaves_the_old_file():
    run("export", "p.jemap", "-o", "old.csv")
    before, limit = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limit[1]))
    try:
        messages = [
            refused("adapt", "p.jemap", "t.csv", "--weight", 2, "-o", "p.jemap"),
            refused("export", "p.jemap", "-o", "old.csv"),
        ]
        messages += [refused("export", "p.jemap", "-o", name) for name in ("new.parquet", "new.ark")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert all("cannot write" in message for message in messages)
    assert files() == before


def finished(child):
    _, errors = child.communicate(timeout=120)
    return child.returncode, errors.decode()


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    child = process("export", "p.jemap", stdout=writer)
    os.close(writer)
    assert finished(child) == (141, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_standard_output_on_a_full_disk():
    with Path("/dev/full").open("wb") as full:
        assert finished(process("info", "p.jemap", stdout=full)) == (1, "jemap: No space left on device\n")


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interruption_changes_nothing_even_while_input_is_awaited(sent, status):
    before = files()
    with process("adapt", "p.jemap", "-", "-o", "p.jemap", stdin=subprocess.PIPE) as child:
        child.stdin.write(b"speaker,label,u,v\n" + b"s,a,1,2\n" * (text.BLOCK_BYTES // 8 + 50_000))
        assert child.stderr.readline().startswith(b"Reading")
        child.send_signal(sent)
        assert child.wait(timeout=20) == status
        assert b"Traceback" not in child.stderr.read()
        with suppress(BrokenPipeError):
            child.stdin.close()
    assert files() == before


def test_commands_that_add_to_one_file_at_once_lose_nothing():
    parts = [write(Path(f"{part}.csv"), ROWS[part::3]) for part in range(3)]
    children = [process("adapt", "p.jemap", part, "-o", "p.jemap") for part in parts]
    assert [finished(child)[0] for child in children] == [0] * 3
    assert jemap.load("p.jemap").tokens == 2 * len(ROWS)


def test_a_terminal_gets_a_progress_bar_and_names_stay_text():
    ours, theirs = pty.openpty()
    child = process("adapt", "m.jemap", "t.csv", "-o", "[red]q.jemap", stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    shown = io.BytesIO()
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        shutil.copyfileobj(terminal, shown)
    assert child.communicate()[0] == b""
    assert "Read 180 tokens" in shown.getvalue().decode()
    assert "Writing [red]q.jemap" in shown.getvalue().decode()


@pytest.mark.parametrize(
    ("command", "needless"),
    [
        ("--help", "numpy pyarrow jax rich"),
        ("--version", "numpy pyarrow jax rich"),
        ("info p.jemap", "jax pandas scipy"),
        ("adapt m.jemap t.csv -o q.jemap", "jax pandas"),
        ("merge p.jemap -o q.jemap", "jax pandas"),
        ("classify p.jemap t.csv", "pandas sklearn matplotlib optax"),
    ],
)
def test_a_command_imports_only_what_it_needs(command, needless):
    status, errors = finished(process(*command.split(), env={"PYTHONPROFILEIMPORTTIME": 1}))
    imported = {line.rpartition("|")[2].strip() for line in errors.splitlines()}
    assert status == 0
    assert "typer" in imported
    assert not imported & set(needless.split())


def test_compiled_code_is_cached_in_private_and_reused_quietly(tmp_path):
    cached = []
    for _ in range(2):
        assert finished(process("export", "p.jemap", env={"XDG_CACHE_HOME": tmp_path})) == (0, "")
        cached.append(sorted((tmp_path / "jemap").glob("*-cache")))
    assert cached[0] == cached[1] != []
    assert (tmp_path / "jemap").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("case", ["the user's own", "unwritable", "open to others"])
def test_when_the_private_cache_is_not_used(tmp_path, monkeypatch, case):
    environment = {"XDG_CACHE_HOME": str(Path("t.csv").absolute() if case == "unwritable" else tmp_path)}
    if case == "the user's own":
        environment["JAX_COMPILATION_CACHE_DIR"] = "mine"
    if case == "open to others":
        (tmp_path / "jemap").mkdir()
        (tmp_path / "jemap").chmod(0o777)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        use_compilation_cache()
    assert environment.get("JAX_COMPILATION_CACHE_DIR") == ("mine" if case == "the user's own" else None)
