import subprocess
import sys
from functools import cache
from importlib.resources import files

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from corpus import CLASSES, FEATURES, assert_same, model, probabilities, sample
from oracle import token_log_likelihood

import jemap
from jemap import JemapError
from jemap.evaluation.sample import as_sample
from jemap.training import fit_batches

FORMANTS = ["f0", "f1", "f2", "f3"]


@cache
def vowels():
    return pd.read_csv(files("jemap") / "data" / "peterson_barney.csv")


@cache
def fitted():
    return jemap.fit(vowels()[FORMANTS], vowels().label, vowels().speaker, scale="log", structure="shift")


def test_a_fit_remembers_its_columns_and_adapts():
    data, found = vowels(), fitted()
    assert found.columns[:3] == (tuple(FORMANTS), ("speaker",), "label")
    assert found.classes.tolist() == sorted(set(data.label))
    assert (found.scale, found.report.speakers, found.report.tokens) == ("log", 76, 1520)
    np.testing.assert_allclose(
        found.to_units(found.prior.mean), data.groupby("label")[FORMANTS].mean(), rtol=0.1
    )
    first = ~data.duplicated(["speaker", "label"])
    enrol, test = data[first], data[~first]
    adapted = found.adapt(enrol, enrol.label, enrol.speaker).predict(test, test.speaker)
    assert np.mean(adapted != test.label) < 0.75 * np.mean(found.predict(test) != test.label)


def test_a_fit_from_a_stream_in_another_order_equals_one_from_memory():
    parts = [vowels()[::-1][start : start + 333] for start in range(0, 1520, 333)]
    batches = (fitted().tokens(part, part.label, part.speaker) for part in parts)
    streamed = fit_batches(lambda: batches, fitted().columns, scale="log", structure="shift")
    np.testing.assert_allclose(streamed.predict_proba(vowels()), fitted().predict_proba(vowels()), atol=1e-3)


def test_integer_labels_come_back_as_integers_in_numerical_order():
    data = vowels()
    labels = 5 * (9 - data.label.factorize(sort=True)[0])
    keep = (labels > 0) | (np.arange(len(data)) % 2 == 0)
    x, speakers = data[FORMANTS].to_numpy()[keep], data.speaker.factorize()[0][keep]
    found = jemap.fit(x, labels[keep], speakers, scale="log", structure="shift")
    assert found.classes.tolist() == list(range(0, 50, 5))
    np.testing.assert_allclose(found.class_probs, np.bincount(labels[keep] // 5) / keep.sum())
    assert np.mean(found.predict(x) == labels[keep]) > 0.8
    assert found.adapt(x, labels[keep], speakers).speakers.tolist() == list(range(76))


def test_predictions_and_likelihood_match_the_joint_gaussian():
    x, labels, speakers = sample()
    expected = probabilities(model(), np.zeros((1, 4)), np.zeros((1, 4, 3)), x, np.zeros(len(x), int))
    np.testing.assert_allclose(model().predict_proba(x), expected, atol=1e-9)
    assert model().predict(x).tolist() == [CLASSES[k] for k in expected.argmax(1)]
    indices = np.array([CLASSES.index(label) for label in labels])
    direct = token_log_likelihood(model().prior, x, indices, speakers)
    assert model().log_likelihood(x, labels, speakers) == pytest.approx(direct, abs=1e-6)


def shuffled(x):
    return {"f3": x[:, 2], "note": ["text"] * len(x), "F1": x[:, 0], "f2": x[:, 1]}


@pytest.mark.parametrize(
    ("table", "column"),
    [
        (np.ndarray.tolist, np.ndarray.tolist),
        (np.asfortranarray, lambda ids: ids.astype(object)),
        (shuffled, tuple),
        (pd.DataFrame, lambda ids: pd.Series(ids, dtype=object)),
        (lambda x: pd.DataFrame(shuffled(x), index=np.arange(len(x))[::-1] * 2), pd.Series),
        (lambda x: pd.Series(list(x)), pd.Categorical),
        (lambda x: pl.DataFrame(shuffled(x)), pl.Series),
        (pl.Series, lambda ids: pl.Series(ids, dtype=pl.Categorical)),
        (lambda x: pa.table(shuffled(x)), pa.array),
        (lambda x: pa.array(x.tolist()), lambda ids: pd.Series(ids, dtype="category")),
    ],
)
def test_every_container_gives_the_same_profiles(table, column):
    x, labels, speakers = sample()
    assert_same(model().adapt(table(x), column(labels), column(speakers)), model().adapt(x, labels, speakers))


def test_list_columns_are_matched_by_name():
    x = sample().x
    listed = jemap.Model(model().prior, CLASSES, columns=jemap.Columns(("emb[0]", "emb[1]", "pitch")))
    frame = pl.DataFrame({"Pitch": x[:, 2], "EMB": x[:, :2].tolist()})
    np.testing.assert_array_equal(listed.transform(frame), x)
    with pytest.raises(JemapError, match=r"'emb'.*row 1 has 1 values"):
        listed.transform(pa.table({"emb": [[1, 2], [1]], "pitch": [1, 2]}))
    with pytest.raises(JemapError, match="which are not"):
        listed.transform(pa.table({"emb": [[1]], "pitch": [[1, 2]]}))


def test_scales_follow_their_formulas_and_invert():
    hertz = np.array([[100.0, 1000.0, 1960.0]])
    for scale, expected in {"log": np.log(hertz), "bark": [[0.771, 8.527, 12.875]]}.items():
        scaled = jemap.Model(model().prior, CLASSES, scale=scale)
        np.testing.assert_allclose(scaled.transform(hertz), expected, atol=1e-3)
        np.testing.assert_allclose(scaled.to_units(scaled.transform(hertz)), hertz)


def test_class_probabilities_change_without_a_refit():
    x = sample().x
    changed = model().with_class_probs({"NA": 1, "ə": 0, "e": 1, "E": 2})
    expected = model().predict_proba(x) / model().class_probs * [2, 1, 0, 1]
    np.testing.assert_allclose(
        changed.predict_proba(x), expected / expected.sum(1, keepdims=True), atol=1e-12
    )
    assert model().class_probs.tolist() == [0.1, 0.2, 0.3, 0.4]


X, TWO = np.ones((2, 3)), ["a", "b"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model().predict(np.ones((2, 2))), "2 features, and the model 3"),
        (lambda: model().predict(np.ones(3)), r"not shape \(3,\)"),
        (lambda: model().predict([[1, 2, 3], [1, np.inf, 3]]), "'F2' is inf in row 1"),
        (lambda: model().predict([[1, 2, np.inf]]), "'F3' is inf"),
        (lambda: model().predict([[1, 2, "x"]]), "must be real numbers"),
        (lambda: model().predict(X * 1j), "must be real numbers"),
        (lambda: model().predict(pd.DataFrame({"F1": [1], "F2": ["?"], "F3": [1]})), "column 'F2'"),
        (lambda: model().predict({"F1": [1], "F3": [1]}), "no column 'F2'"),
        (
            lambda: model().adapt({**dict.fromkeys(FEATURES, (1,)), "who": ["a"]}, "e", "who"),
            "names a column",
        ),
        (lambda: jemap.fit(X * [1, 0, 1], TWO, TWO, scale="log"), "'x1' is 0 in row 0.*log scale"),
        (lambda: jemap.fit(-X, TWO, TWO, scale="bark"), "Bark scale"),
        (lambda: jemap.fit(X, TWO, TWO, scale="mel"), "unknown scale 'mel'"),
        (lambda: jemap.fit(X, ["a"], TWO), "2 tokens but 1 labels"),
        (lambda: jemap.fit(X, ["a", None], TWO), "row 1 .* has no label"),
        (lambda: jemap.fit(X, TWO, ["a", None]), "row 1 has no speaker"),
        (lambda: jemap.fit(X, [0.5, 1.5], TWO), "labels, row 0: ids must be strings or integers"),
        (lambda: jemap.fit(X, TWO, ["a", 1]), "speakers must be all strings or all integers"),
        (lambda: jemap.fit(X[:0], [], []), "no tokens"),
        (lambda: jemap.fit(X, TWO, TWO, class_probs=[1, 2, 3]), r"shape \(2,\)"),
        (lambda: jemap.fit(np.ones((30_000, 1)), np.arange(30_000), "a"), "over 20,000 classes"),
        (lambda: jemap.Model(model().prior, TWO), "4 classes, but 2"),
        (lambda: jemap.Model(model().prior, TWO * 2), "named twice"),
        (lambda: model().with_class_probs([1, 1, 1, -1]), "not negative"),
        (lambda: model().with_class_probs({"E": 1, "x": 1}), "unknown classes 'x'; missing classes 'e'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(JemapError, match=message):
        call()


def test_loading_enrolling_and_the_live_loop_import_nothing_heavy(tmp_path):
    model().save(tmp_path / "model.jemap")
    script = """
import sys, jemap
profiles = jemap.load("model.jemap").adapt([[1, 2, 3]], ["e"], ["ann"])
profiles.save("profiles.jemap")
jemap.load("profiles.jemap", ["ann"]).live("ann").predict([1, 2, 3])
print(*sorted({"jax", "pandas"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == ""


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_numbered_labels_and_speakers_in_the_frame_are_not_features(frame):
    ids = {name: pd.factorize(vowels()[name])[0] for name in ("label", "speaker")}
    table = frame(ids | {name: vowels()[name].to_numpy() for name in FORMANTS})
    found = jemap.fit(table, table["label"], table["speaker"], scale="log", structure="shift")
    assert found.features == tuple(FORMANTS)
    assert as_sample(table, table["label"], table["speaker"]).x.shape[1] == len(FORMANTS)


def test_ids_may_be_a_frame_or_an_array_of_one_column():
    table = vowels()
    expected = fitted().adapt(table, table.label, table.speaker)
    labels, speakers = table[["label"]], table[["speaker"]]
    assert_same(fitted().adapt(table, labels, speakers), expected)
    assert_same(fitted().adapt(table, labels.to_numpy(), speakers.to_numpy()), expected)


def test_slips_are_explained():
    with pytest.raises(JemapError, match=r"\[x\] for one token"):
        fitted().predict([100, 300, 2000, 3000])
    profiles = jemap.Profiles(fitted())
    with pytest.raises(JemapError, match="needs a Model, not a Profiles"):
        profiles.with_model(profiles)
