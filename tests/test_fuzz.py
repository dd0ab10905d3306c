"""Whatever is done to a file, reading it gives the right tokens or a `JemapError`."""

import csv
import io
from collections import Counter
from contextlib import suppress
from pathlib import Path

import kaldi_native_io as native
import numpy as np
import pandas as pd
import pytest
from corpus import assert_same, model, sample

import jemap
from jemap import JemapError
from jemap.io.choosing import Selection
from jemap.io.cost_table import read_costs
from jemap.io.kaldi import Archives, Destination
from jemap.io.kaldi.specifiers import specifiers
from jemap.io.tables import Tables

ROUNDS = 300
SCRAPS = [
    *(bytes([byte]) for byte in b",;\t \"'\n\r\0\4.-e0\xff\xc3"),
    b"NA",
    b"1e999",
    b"\xef\xbb\xbf",
    b"\xff\xff\xff\x7f",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def damaged(data, rng):
    for _ in range(rng.integers(1, 3)):
        at, length = rng.integers(len(data) + 1), rng.choice([0, 0, 1, 1, 4, 20, len(data)])
        data = (
            data[:at]
            + [b"", SCRAPS[rng.integers(len(SCRAPS))], rng.bytes(1)][rng.integers(3)]
            + data[at + length :]
        )
    return data


def tokens(source):
    return [
        (str(speaker), str(label), *x)
        for batch in source.tokens()
        for speaker, label, x in zip(
            batch.speakers.to_pylist(), batch.labels.to_pylist(), batch.x.tolist(), strict=True
        )
    ]


def some_rows(rng):
    names = ["ann", "007", "NA", "a b", "x,y", "x;y", 'say "ah"', "Zoë", "-", "1e3"]
    return [
        (*rng.choice(names, 2).tolist(), *rng.normal(500, 200, 2).round(2).tolist())
        for _ in range(rng.integers(1, 40))
    ]


def test_tables_in_random_dialects_read_as_they_were_written():
    rng = np.random.default_rng(0)
    for _ in range(ROUNDS):
        rows, delimiter, text = some_rows(rng), str(rng.choice(list(",;\t|"))), io.StringIO()
        style = {
            "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]).item(),
            "lineterminator": str(rng.choice(["\n", "\r\n"])),
        }
        mark = str(rng.choice(list(".,")))
        cells = [[*row[:2], *(f"{value:.2f}".replace(".", mark) for value in row[2:])] for row in rows]
        csv.writer(text, delimiter=delimiter, **style).writerows([["Speaker", "label", "F1", "f2"], *cells])
        Path("t.csv").write_bytes(
            text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
        )
        assert tokens(Tables(["t.csv"])) == rows


def test_a_damaged_table_keeps_its_other_rows_or_is_refused():
    rng, read = np.random.default_rng(1), 0
    for _ in range(3 * ROUNDS):
        rows = [
            (f"s{n % 3}", "ab"[n % 2], *rng.normal(500, 200, 2).round(2).tolist())
            for n in range(rng.integers(2, 30))
        ]
        lines = [",".join(map(str, row)).encode() for row in [("speaker", "label", "u", "v"), *rows]]
        Path("t.csv").write_bytes(data := damaged(b"\n".join(lines) + b"\n", rng))
        for attempt in (read_costs, lambda path: tokens(Tables([path]))):
            with suppress(JemapError):
                attempt(Path("t.csv"))
        with suppress(JemapError):
            found = Counter(tokens(Tables(["t.csv"], Selection(features=("u", "v")))))
            whole = Counter(
                row for row, line in zip(rows, lines[1:], strict=True) if b"\n%b\n" % line in data
            )
            assert data.count(b'"') == 2 or not whole - found, data
            assert (found - whole).total() <= 4, data
            read += 1
    assert read > ROUNDS / 2


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv.gz"])
def test_other_damaged_formats_raise_nothing_else(name):
    rng = np.random.default_rng(2)
    table = pd.DataFrame(some_rows(rng), columns=["speaker", "label", "F1", "F2"])
    {"t.parquet": table.to_parquet, "t.xlsx": table.to_excel, "t.csv.gz": table.to_csv}[name](
        name, index=False
    )
    whole, refusals = Path(name).read_bytes(), 0
    for _ in range(ROUNDS):
        Path(name).write_bytes(damaged(whole, rng))
        try:
            tokens(Tables([name]))
        except JemapError:
            refusals += 1
    assert refusals > ROUNDS / 3


@pytest.mark.parametrize("target", ["feats.ark", "ali.ark", "post.ark", "feats.scp", "utt2spk"])
def test_a_damaged_archive_keeps_its_other_utterances_or_is_refused(target):
    rng, keys = np.random.default_rng(3), [f"utt{n}" for n in range(6)]
    with (
        native.FloatMatrixWriter("ark,scp:feats.ark,feats.scp") as features,
        native.Int32VectorWriter("ark:ali.ark") as alignments,
        native.PosteriorWriter("ark:post.ark") as posteriors,
    ):
        for key in keys:
            features[key], alignments[key] = rng.normal(size=(3, 2)).astype("f4"), [0, 1, 2]
            posteriors[key] = [[(0, 1.0)], [(1, 0.75), (0, 0.25)], [(2, 1.0)]]
    Path("utt2spk").write_text("".join(f"{key} of-{key}\n" for key in keys))
    labels = {"posteriors": ["post.ark"]} if target == "post.ark" else {"alignments": ["ali.ark"]}

    def read():
        source = Archives(
            [target if target == "feats.scp" else "feats.ark"], utt2spk="ark:utt2spk", hard=True, **labels
        )
        return tokens(source)

    whole, expected, refusals = Path(target).read_bytes(), read(), 0
    for _ in range(ROUNDS):
        Path(target).write_bytes(data := damaged(whole, rng))
        try:
            assert len({row[0] for row in set(read()) - set(expected)}) <= 3, data
        except JemapError:
            refusals += 1
    assert refusals > ROUNDS / 4


def test_a_specifier_names_what_it_says_or_is_refused():
    rng, parts = (
        np.random.default_rng(4),
        ["ark", "scp", "t", "s", ",", ":", "ark:", "a.ark", "a.scp", " ", "|", "-", "*", "[", "\0"],
    )
    Path("a.ark").touch()
    Path("a.scp").touch()
    for _ in range(10 * ROUNDS):
        text = "".join(parts[n] for n in rng.integers(len(parts), size=rng.integers(1, 6)))
        with suppress(JemapError):
            assert {one.target for one in specifiers([text], run_commands=False)} <= {"a.ark", "a.scp", "-"}
        with suppress(JemapError):
            archive, script, _ = Destination.of(text)
            assert text.endswith(f"{archive},{script}" if script else str(archive)) and "|" not in text


def test_a_damaged_stored_file_is_whole_or_refused():
    rng, saved = np.random.default_rng(5), model().adapt(*sample())
    saved.save("p.jemap")
    whole, refusals = Path("p.jemap").read_bytes(), 0
    for _ in range(3 * ROUNDS):
        Path("p.jemap").write_bytes(damaged(whole, rng))
        try:
            assert_same(jemap.load("p.jemap"), saved)
        except JemapError:
            refusals += 1
    assert refusals > 2 * ROUNDS
