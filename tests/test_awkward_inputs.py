"""Ordinary inputs that have broken other tools, each taken from start to end."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import CENTRES, column, corpus, refused, run, table, write

import jemap
from jemap.learn import noise
from jemap.model import Model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit_and_adapt(rows, *header):
    """Make m.jemap and p.jemap from t.csv, and give the fit's messages."""
    tokens = write(Path("t.csv"), rows, *header)
    messages = run("fit", tokens, "-o", "m.jemap").stderr
    run("adapt", "m.jemap", tokens, "-o", "p.jemap")
    return messages


def predictions():
    return [row["predicted"] for row in table("classify", "p.jemap", "t.csv")]


def plain_model(order="C"):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(6, 6))
    arrays = CENTRES, root @ root.T, np.array([[[1, 0.2], [0.2, 2]]]) * [[[1]], [[2]], [[3]]]
    return Model(jemap.Prior.dense(*(np.array(array, order=order) for array in arrays)), list("abc"))


def test_speakers_that_do_not_differ():
    fit_and_adapt(corpus(speakers=200, spread=0))
    profiles = jemap.load("p.jemap")
    prior = profiles.model.prior
    assert np.linalg.diagonal(prior.blocks).max() < 0.1 * np.linalg.diagonal(prior.noise).min()
    assert (profiles.means - prior.mean).std() < 0.1  # the speakers' own averages scatter by 0.4


def test_speakers_that_differ_in_only_one_direction():
    shifts = np.random.default_rng(1).normal(size=20) * 30
    rows = [[s, label, u + shifts[int(s[1:])], v] for s, label, u, v in corpus(spread=0)]
    fit_and_adapt(rows)
    exported = table("export", "p.jemap")
    assert np.isfinite([column(exported, name) for name in ("u_low", "u_high", "v_low", "v_high")]).all()
    errors = column(exported, "u").reshape(20, 3) - CENTRES[:, 0] - shifts[:, None]
    assert errors.std() < 0.5


def test_one_token_for_each_speaker_and_class():
    rows = corpus(tokens=1)
    messages = fit_and_adapt(rows)
    assert "noise" in messages and "assumed" in messages
    assert np.mean([row[1] == label for row, label in zip(rows, predictions(), strict=True)]) > 0.9


@pytest.mark.parametrize("redundant", [lambda u, v: 5, lambda u, v: round(u + v, 4)], ids=["constant", "sum"])
def test_a_redundant_feature_changes_no_decision(redundant):
    rng = np.random.default_rng(1)
    rows = [[s, label, *(x + rng.normal(size=2)).round(4)] for s, label, *x in corpus()]
    fit_and_adapt(rows)
    without = predictions()
    fit_and_adapt([[*row, redundant(*row[2:])] for row in rows], ["speaker", "label", "u", "v", "w"])
    assert predictions() == without != [row[1] for row in rows]


def test_a_speaker_in_several_files_and_in_rows_far_apart():
    rows = corpus()
    fit_and_adapt(rows)
    shuffled = [rows[n] for n in np.random.default_rng(0).permutation(len(rows))]
    parts = [write(Path(f"{n}.csv"), shuffled[n::3]) for n in range(3)]
    run("adapt", "m.jemap", *parts, "-o", "q.jemap")
    together, apart = jemap.load("p.jemap"), jemap.load("q.jemap")
    assert len(apart) == 20
    np.testing.assert_allclose(apart.posterior(together.speakers).means, together.means)


@pytest.mark.parametrize("labels", [("E", "e", "ə"), ("NA", "1", "01")])
def test_ids_and_labels_stay_distinct_and_as_typed(labels):
    speakers = ["007", "7", "1e3", "1000", "NA", "nan", *map(str, range(20, 34))]
    rows = [[speakers[int(s[1:])], labels["abc".index(label)], *x] for s, label, *x in corpus()]
    fit_and_adapt(rows)
    exported = {(row["speaker"], row["label"], row["count"]) for row in table("export", "p.jemap")}
    assert exported == {(speaker, label, "3") for speaker in speakers for label in labels}
    classified = table("classify", "p.jemap", "t.csv")
    assert [[row["speaker"], row["label"]] for row in classified] == [row[:2] for row in rows]
    assert {row["predicted"] for row in classified} == set(labels)


def test_a_missing_measurement_is_never_zero():
    fit_and_adapt(corpus())
    complete = jemap.load("p.jemap").means
    messages = fit_and_adapt([*corpus(), ["s0", "a", "", 20], ["s1", "b", 14, "--undefined--"]])
    assert "u in 1, v in 1" in messages
    assert 0 < np.abs(jemap.load("p.jemap").means - complete).max() < 0.5


def test_a_class_missing_from_a_training_fold():
    tokens = write(Path("t.csv"), [row for row in corpus(speakers=40) if row[1] != "c" or row[0] == "s3"])
    assert json.loads(run("evaluate", tokens, "--json", "--methods", "map", "--folds", 2).stdout)


@pytest.mark.parametrize("hyperprior", ["auto", "none"])
def test_a_fit_whose_likelihood_turns_nan_is_an_error_and_no_model(monkeypatch, hyperprior):
    """No table is known to get this far, so the noise is spoiled on its way to the device."""
    estimate = noise.Noise.estimate.fget
    monkeypatch.setattr(noise.Noise, "estimate", property(lambda self: -1e-9 * estimate(self)))
    assert "NaN" in refused(
        "fit", write(Path("t.csv"), corpus()), "-o", "m.jemap", "--hyperprior", hyperprior
    )
    assert not Path("m.jemap").exists()


def test_arrays_in_fortran_order_are_saved_as_they_are():
    plain_model("F").save("m.jemap")
    for name in ("mean", "cov", "noise"):
        np.testing.assert_array_equal(
            *(getattr(m.prior, name) for m in (jemap.load("m.jemap"), plain_model()))
        )


def test_125_000_speakers():
    rng, size = np.random.default_rng(0), 125_000
    owners, labels = np.repeat(np.arange(size), 4), rng.integers(3, size=4 * size)
    shifts = 2 * rng.normal(size=(size, 2))
    u, v = (CENTRES[labels] + shifts[owners] + rng.normal(size=(4 * size, 2))).T
    pq.write_table(pa.table({"speaker": owners, "label": labels, "u": u, "v": v}), "t.parquet")
    run("fit", "t.parquet", "-o", "m.jemap")
    run("adapt", "m.jemap", "t.parquet", "-o", "p.jemap")
    errors = jemap.load("p.jemap").means - CENTRES - shifts[:, None]
    assert errors.std() == pytest.approx((1 / 2**2 + 4) ** -0.5, rel=0.05)


def test_no_memory_goes_on_variances_when_only_means_are_wanted():
    speakers, classes, features = 3000, 2, 48
    blocks = np.tile(np.eye(features), (classes, 1, 1))
    model = Model(jemap.Prior.factor(blocks[:, 0], blocks[..., :2], blocks, blocks), ["a", "b"])
    x = np.random.default_rng(0).normal(size=(speakers, features))
    model.adapt(x, ["a", "b"] * (speakers // 2), np.arange(speakers)).save("p.jemap")
    run("export", "p.jemap", "-o", "means.ark")  # importing and compiling are not to be counted
    tracemalloc.start()
    run("export", "p.jemap", "-o", "means.ark")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * speakers * classes * features**2 / 4


@pytest.mark.parametrize("size", [300, 30_000])
def test_all_different_labels_are_refused(size):
    rows = [[f"s{n % 20}", f"t{n}", n % 7, n % 11] for n in range(size)]
    assert "label" in refused("fit", write(Path("t.csv"), rows), "-o", "m.jemap").splitlines()[-1]
    assert not Path("m.jemap").exists()


@pytest.mark.parametrize("units", [[1e-90, 1e-90], [1e-130, 1e90]])
def test_features_in_tiny_or_huge_units(units):
    speakers, labels, *features = zip(*corpus(), strict=True)
    found = [
        jemap.fit(x, labels, speakers).adapt(x, labels, speakers).predict_proba(x, speakers)
        for x in (np.transpose(features), np.transpose(features) * units)
    ]
    np.testing.assert_allclose(*found, atol=1e-6)
