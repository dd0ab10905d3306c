"""What a command may replace, what it reads again, and that a file counts once."""

import gzip
import os
import resource
import shlex
import shutil
import socket
from pathlib import Path

import kaldi_native_io as native
import numpy as np
import pandas as pd
import pytest
from commands import CENTRES, corpus, process, refused, run, write
from matplotlib.figure import Figure

import jemap

ROWS = corpus(speakers=3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Tokens t.csv of three speakers, a model m.jemap and their profiles p.jemap."""
    monkeypatch.chdir(tmp_path)
    prior = jemap.Prior.dense(CENTRES, np.kron(np.ones((3, 3)) + np.eye(3), np.eye(2)), [np.eye(2)] * 3)
    jemap.Model(prior, list("abc"), columns=jemap.Columns(("u", "v"))).save("m.jemap")
    run("adapt", "m.jemap", write(Path("t.csv"), ROWS), "-o", "p.jemap")


def archive(specifier, matrices):
    with native.FloatMatrixWriter(specifier) as writer:
        for key, matrix in matrices.items():
            writer[key] = np.float32(matrix)


def read(specifier):
    return {key: matrix.copy() for key, matrix in native.SequentialFloatMatrixReader(specifier)}


def test_nothing_that_jemap_did_not_write_is_replaced():
    tokens = pd.read_csv("t.csv")
    tokens.drop(columns="v").to_csv("older.csv", index=False)
    tokens.assign(predicted="a", probability=0.5).to_csv("scored.csv", index=False)
    tokens.to_parquet("t.parquet")
    run("export", "p.jemap", "-o", "annotated.csv")
    pd.read_csv("annotated.csv").assign(remark="checked").to_csv("annotated.csv", index=False)
    Path("notes.txt").write_text("my notes")
    Path("settings.json").write_text('{"speakers": 3}')
    archive("ark,scp:feats.ark,feats.scp", {"s0": np.ones((7, 2))})
    archive("ark:short.ark", {"utterance": np.ones((3, 2))})
    Figure().savefig("mine.png")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    for name in (
        "older.csv",
        "scored.csv",
        "t.parquet",
        "annotated.csv",
        "notes.txt",
        "settings.json",
        "mine.png",
    ):
        for command in (
            "export p.jemap",
            "classify p.jemap t.csv",
            "evaluate t.csv",
            "merge p.jemap",
            "fit t.csv",
        ):
            assert "would be replaced" in refused(*command.split(), "-o", name)
    assert "would be replaced" in refused("plot", "p.jemap", "-o", "mine.png")
    for name in ("feats.ark", "short.ark", "ark,t:notes.txt", "ark,scp:new.ark,feats.scp", "feats.scp"):
        for command in ("export p.jemap", "adapt m.jemap t.csv", "classify p.jemap t.csv"):
            refused(*command.split(), "-o", name)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf"])
def test_a_picture_can_be_drawn_again(name):
    run("plot", "p.jemap", "-o", name)
    first = Path(name).read_bytes()
    run("plot", "p.jemap", "--speaker", "s1", "-o", name)
    assert Path(name).read_bytes() != first


@pytest.mark.parametrize(
    ("written", "reading"),
    [
        ("m.ark", "ark:m.ark"),
        ("ark:means", "ark:means"),
        ("ark,t:m.txt", "ark,t:m.txt"),
        ("ark,scp:m.ark,m.scp", "scp:m.scp"),
        ("ark,t,scp:m.txt,m.scp", "scp:m.scp"),
    ],
)
def test_write_specifiers_have_kaldis_meaning(written, reading):
    for command in ("export p.jemap", "adapt m.jemap t.csv"):
        run(*command.split(), "-o", written)
        found = read(reading)
        assert list(found) == ["s0", "s1", "s2"]
        np.testing.assert_array_equal(list(found.values()), np.float32(jemap.load("p.jemap").means))


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "-"])
def test_standard_output_is_appended_to(name):
    Path("all.csv").write_text("earlier\n")
    with Path("all.csv").open("ab") as appending:
        child = process("export", "p.jemap", "-o", name, stdout=appending)
        assert child.communicate()[1] == b""
    assert Path("all.csv").read_text() == "earlier\n" + run("export", "p.jemap").stdout


def test_results_among_tables_are_not_tokens():
    Path("tables").mkdir()
    shutil.copy("t.csv", "tables")
    for _ in range(2):
        run("export", "p.jemap", "-o", "tables/means.tsv.gz")
        run("export", "p.jemap", "-o", "tables/a.parquet")
        run("classify", "p.jemap", "tables", "--keep", "u,v", "--probabilities", "-o", "tables/kept.csv")
    for inputs in (["tables"], ["tables/*"], ["tables/kept.csv"]):
        assert ("Not read" in run("adapt", "m.jemap", *inputs, "-o", "q.jemap").stderr) == (
            "kept" not in inputs[0]
        )
        assert jemap.load("q.jemap").tokens == len(ROWS)
    jemap.load("p.jemap").to_frame().to_csv("tables/z.csv", index=False, encoding="utf-16")
    assert "z.csv is a copy of results" in refused("adapt", "m.jemap", "tables", "-o", "q.jemap")
    Path("tables/z.csv").unlink()
    jemap.load("p.jemap").to_frame().to_excel("tables/z.xlsx", index=False)
    assert "z.xlsx" in run("adapt", "m.jemap", "tables", "-o", "q.jemap").stderr.splitlines()[1]
    Path("tables/t.csv").unlink()
    assert "only results" in refused("adapt", "m.jemap", "tables", "-o", "q.jemap")


def test_a_file_counts_once_under_any_name():
    Path("windows.txt").write_bytes(Path("t.csv").read_bytes().replace(b"\r\n", b"\n"))
    Path("t.csv.gz").write_bytes(gzip.compress(Path("t.csv").read_bytes()))
    for name in ("t.csv", "windows.txt", "t.csv.gz"):
        assert f"already holds the tokens of {name}" in refused("adapt", "p.jemap", name, "-o", "p.jemap")
    for command in ("adapt m.jemap", "fit", "evaluate"):
        assert "t.csv.gz repeats t.csv" in refused(*command.split(), "t.csv", "t.csv.gz", "-o", "new")
    run("adapt", "p.jemap", "t.csv", "--weight", 1, "-o", "p.jemap")
    run("adapt", "p.jemap", "t.csv", "--decay", 0.5, "-o", "p.jemap")
    assert jemap.load("p.jemap").tokens == 2 * len(ROWS)
    jemap.load("p.jemap", speakers="s0").save("p.jemap")
    run("merge", "m.jemap", "p.jemap", "-o", "moved.jemap")
    assert "already holds" in refused("adapt", "moved.jemap", "t.csv", "-o", "moved.jemap")


def test_parquet_files_and_archives_count_once():
    pd.read_csv("t.csv").to_parquet("t.parquet")
    run("adapt", "m.jemap", "t.parquet", "-o", "q.jemap")
    assert "already holds" in refused(
        "adapt", "q.jemap", shutil.copy("t.parquet", "copy.pq"), "-o", "q.jemap"
    )
    archive("ark,scp:feats.ark,feats.scp", {"one": CENTRES, "two": CENTRES + 1})
    jemap.Model(jemap.load("m.jemap").prior, [0, 1, 2]).save("k.jemap")
    for name in ("one", "two"):
        Path(f"{name}.ali").write_text(f"{name} 0 1 2\n")
    run("adapt", "k.jemap", "feats.ark", "--alignments", "one.ali", "-o", "a.jemap")
    run("adapt", "a.jemap", "feats.ark", "--alignments", "two.ali", "-o", "a.jemap")
    assert "already holds" in refused(
        "adapt", "a.jemap", "feats.scp", "--alignments", "two.ali", "-o", "a.jemap"
    )


def test_a_shard_of_an_archive_counts_once():
    archive("ark:whole.ark", {"one": CENTRES, "two": CENTRES + 1})
    archive("ark:shard.ark", {"two": CENTRES + 1})
    run("adapt", "m.jemap", "whole.ark", "--unlabelled", "-o", "a.jemap")
    assert "already holds" in refused("adapt", "a.jemap", "shard.ark", "--unlabelled", "-o", "a.jemap")


def test_other_classes_and_deleted_speakers_are_no_repeat():
    run("adapt", "m.jemap", "t.csv", "--classes", "a", "-o", "q.jemap")
    run("adapt", "q.jemap", "t.csv", "--classes", "b,c", "-o", "q.jemap")
    for again in (["--classes", "c"], []):
        assert "already holds" in refused("adapt", "q.jemap", "t.csv", *again, "-o", "q.jemap")
    profiles = jemap.load("q.jemap")
    profiles.delete(profiles.speakers)
    profiles.save("q.jemap")
    run("adapt", "q.jemap", "t.csv", "-o", "q.jemap")
    assert jemap.load("q.jemap").tokens == len(ROWS)


def test_a_merge_counts_nothing_twice():
    run("adapt", "m.jemap", "t.csv", write(Path("more.csv"), ROWS[:5]), "-o", "more.jemap")
    assert "count twice" in refused("merge", "p.jemap", "more.jemap", "-o", "sum.jemap")
    jemap.load("m.jemap").adapt([[1, 2]], "a", "s0").save("day.jemap")
    run("merge", "p.jemap", "day.jemap", "-o", "p.jemap")
    assert "count twice" in refused(
        "merge", "p.jemap", shutil.copy("day.jemap", "again.jemap"), "-o", "p.jemap"
    )
    assert jemap.load("p.jemap").tokens == len(ROWS) + 1


def test_a_doubt_gives_a_command_that_works():
    rows = [[speaker, f"w{n % 7}", label, u, v, n % 2] for n, (speaker, label, u, v) in enumerate(corpus())]
    write(Path("my table.csv"), rows, ["who", "word", "what", "u, raw", "v", "stress"])
    *_, line = refused("fit", "my table.csv", "--hyperprior", "none", "-o", "new.jemap").splitlines()
    run(*shlex.split(line)[1:])
    assert jemap.load("new.jemap").columns[:3] == (("u, raw", "v"), ("who",), "what")


def test_a_port_in_use_and_a_long_name_get_messages():
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = f"0/2@127.0.0.1:{server.getsockname()[1]}"
        assert "already in use" in refused("adapt", "m.jemap", "t.csv", "-o", "q.jemap", "--process", place)
    for command in (
        "export p.jemap -o {}",
        "adapt m.jemap t.csv -o {}",
        "adapt m.jemap {} -o q.jemap",
        "info {}",
    ):
        assert "x" * 300 in refused(*command.format("x" * 300).split())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_cache_that_a_full_disk_cut_short_is_mended(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    run("adapt", "m.jemap", write(Path("many.csv"), corpus()), "-o", "q.jemap")

    def export(**options):
        return process("export", "q.jemap", env={"XDG_CACHE_HOME": tmp_path}, **options).communicate()

    def entries():
        return {entry: entry.stat().st_mtime_ns for entry in tmp_path.glob("jemap/*-cache")}

    cut = export(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)))
    assert export() == cut == (cut[0], b"")
    mended = entries()
    assert min(map(os.path.getsize, mended)) > 500
    os.truncate(next(iter(mended)), 100)
    assert export() == cut
    assert entries().keys() == mended.keys() and min(map(os.path.getsize, mended)) > 500
