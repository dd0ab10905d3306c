import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from corpus import (
    CLASSES,
    FEATURES,
    IDS,
    annealed_labels,
    assert_same,
    contents,
    model,
    one_hot,
    probabilities,
    sample,
    tally,
)
from oracle import assert_posterior, condition, random_prior
from scipy.stats import chi2, norm

import jemap
from jemap import JemapError


def batches(data, size=11):
    return [model().tokens(*data.part(slice(start, start + size))) for start in range(0, len(data.x), size)]


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_profiles_match_the_joint_gaussian(form):
    x, labels, speakers = sample(0, form)
    weights = np.random.default_rng(0).uniform(0, 2, len(x))
    profiles = model(form).adapt(x, labels, speakers, weights)
    ids = list(dict.fromkeys(speakers.tolist()))
    assert profiles.speakers.tolist() == ids
    counts, sums = tally(x, one_hot(labels) * weights[:, None], speakers, [*ids, "stranger"])
    means, blocks, _ = condition(model(form).prior, counts, sums)
    np.testing.assert_allclose(profiles.counts, counts[:-1])
    assert_posterior(model(form).prior, (profiles.means, profiles.variances), (means[:-1], blocks[:-1]))
    some = profiles.posterior(["stranger", ids[2], ids[2]])
    assert_posterior(model(form).prior, some, (means[[-1, 2, 2]], blocks[[-1, 2, 2]]))

    owners = np.arange(len(x)) % len(counts)
    who = np.array([*ids, "stranger"])[owners]
    expected = probabilities(model(form), counts, sums, x, owners)
    np.testing.assert_allclose(profiles.predict_proba(x, who), expected, atol=1e-8)
    assert profiles.predict(x, who).tolist() == [CLASSES[k] for k in expected.argmax(1)]

    said = one_hot(labels).argmax(1)
    offsets, covariances = x - means[owners, said], blocks[owners, said] + model(form).prior.noise[said]
    distances = np.einsum("ni,nij,nj->n", offsets, np.linalg.inv(covariances), offsets)
    np.testing.assert_allclose(profiles.surprise(x, labels, who), chi2(3).sf(distances), atol=1e-8)


def test_probabilities_stand_in_for_labels():
    x, _, speakers = sample()
    shares = np.random.default_rng(0).dirichlet(np.ones(4), len(x)) * (np.arange(len(x)) % 5 > 0)[:, None]
    counts, sums = tally(x, 2 * shares, speakers, IDS)
    expected = dict(zip(IDS, np.concatenate([counts[..., None], sums], -1), strict=True))
    by_name = pd.DataFrame(shares, columns=CLASSES)[CLASSES[::-1]]
    for given in (shares, shares.tolist(), scipy.sparse.coo_array(shares), by_name):
        assert_same(model().adapt(x, given, speakers, weights=2), expected)


def test_unlabelled_tokens_are_judged_with_all_else_known_of_their_speaker():
    earlier, data = sample(0), sample(1)
    hidden = np.arange(len(data.x)) % 3 > 0
    profiles = model().adapt(*earlier)
    profiles.enrol(batches(data._replace(labels=np.where(hidden, None, data.labels))))

    expected = model().adapt(*earlier)
    expected.update(*data.part(~hidden))
    known = np.array([contents(expected)[speaker] for speaker in IDS])
    x, _, speakers = data.part(hidden)
    owners = one_hot(speakers, IDS).argmax(1)
    soft = annealed_labels(model(), known[..., 0], known[..., 1:], x, owners)
    expected.update(x, soft / soft.sum(1, keepdims=True), speakers, soft.sum(1))
    np.testing.assert_allclose(profiles.means, expected.means, atol=1e-5)
    assert model().adapt(x, None, speakers).tokens == pytest.approx(len(x))


def test_a_stream_is_classified_in_order():
    data = sample(1)
    profiles = model().adapt(*sample().part(sample().speakers != "NA"))
    expected = profiles.predict_proba(data.x, data.speakers), profiles.surprise(*data)

    stream = [*batches(data), model().tokens(data.x[:0], None, [])]
    verdicts = list(profiles.classify(iter(stream), reject=1e-3, probabilities=True))
    assert [len(verdict.known) for verdict in verdicts] == [len(tokens.x) for tokens in stream]
    predicted, top, surprise, known, every = (np.concatenate(part) for part in zip(*verdicts, strict=True))
    np.testing.assert_allclose(every, expected[0], atol=1e-9)
    np.testing.assert_allclose(top, expected[0].max(1), atol=1e-9)
    np.testing.assert_allclose(surprise, expected[1], atol=1e-9)
    assert known.tolist() == (data.speakers != "NA").tolist()
    assert pd.isna(predicted).tolist() == (top < 1 - 1e-3).tolist()


def test_export_has_intervals_in_the_units_that_came_in():
    x, labels, speakers = sample()
    in_hertz = jemap.Model(model().prior, CLASSES, columns=model().columns, scale="log")
    frame = in_hertz.adapt(np.exp(x / 100), labels, speakers).to_frame()
    ids = list(dict.fromkeys(speakers.tolist()))
    counts, sums = tally(x / 100, one_hot(labels), speakers, ids)
    means, blocks, _ = condition(model().prior, counts, sums)
    assert list(frame)[:6] == ["speaker", "label", "count", "F1", "F1_low", "F1_high"]
    assert list(zip(frame.speaker, frame.label, strict=True)) == [(p, k) for p in ids for k in CLASSES]
    assert frame["count"].tolist() == counts.ravel().tolist() and 0 in counts
    low, high = norm(means[..., 1], np.sqrt(blocks[..., 1, 1])).interval(0.9)
    expected = np.stack([means[..., 1], low, high], -1).reshape(-1, 3)
    np.testing.assert_allclose(np.log(frame[["F2", "F2_low", "F2_high"]]), expected, atol=1e-6)


def test_a_projection_is_applied_late_and_names_its_coordinates():
    _, labels, speakers = sample()
    rng, columns = np.random.default_rng(0), jemap.Columns(tuple("abcde"))
    wide = rng.uniform(1, 2, (len(labels), 5))
    for projection, last in [(rng.normal(size=(5, 3)), "projected_3"), (np.eye(5)[:, [0, 2, 4]], "e")]:
        profiles = jemap.Model(model().prior, CLASSES, "equal", columns, "log", projection).adapt(
            wide, labels, speakers
        )
        expected = model().adapt(np.log(wide) @ projection, labels, speakers).means
        np.testing.assert_allclose(profiles.means, expected, rtol=1e-7)
        exported = profiles.to_frame()[last]
        np.testing.assert_allclose(
            np.log(exported) if last == "e" else exported, expected[..., 2].ravel(), atol=1e-6
        )


def test_streaming_merging_removing_and_decay_are_exact():
    first, second = sample(0), sample(1)
    both = model().adapt(*(np.concatenate(pair) for pair in zip(first, second, strict=True)))
    profiles = model().adapt(*first)
    stale = profiles.means
    profiles.enrol(batches(second))
    assert_same(profiles, both)
    assert not np.allclose(profiles.means, stale)
    profiles.remove(*second)
    assert_same(profiles, model().adapt(*first))
    profiles.merge(model().adapt(*second))
    assert_same(profiles, both)
    profiles.merge(profiles)
    profiles.decay(0.15)
    profiles.remove(*second, weights=0.3)
    assert_same(profiles, model().adapt(*first, weights=0.3))
    profiles.remove(*first, weights=0.3)
    assert not np.any(list(contents(profiles).values()))


def test_a_deleted_speaker_is_a_stranger_and_may_return():
    data = sample()
    hers, profiles = data.speakers == "Zoë", model().adapt(*data)
    profiles.delete("Zoë")
    assert "Zoë" not in profiles and len(profiles) == len(profiles.means) == len(IDS) - 1
    np.testing.assert_allclose(profiles.predict_proba(data.x, "Zoë"), model().predict_proba(data.x))
    copy = pickle.loads(pickle.dumps(profiles))
    assert b"Zo" not in pickle.dumps(profiles) and len(copy) == len(IDS) - 1
    for either in (profiles, copy):
        assert_same(either, model().adapt(*data.part(~hers)))
        either.update(*data.part(hers))
        assert_same(either, model().adapt(*data))


def test_profiles_move_to_a_model_with_other_orders_and_more_classes():
    x, labels, speakers = sample()
    prior = random_prior(np.random.default_rng(1), 5, 3)
    refit = jemap.Model(prior, ["new", *CLASSES[::-1]], columns=jemap.Columns(("f3", "f1", "f2")))
    moved = model().adapt(x, labels, speakers).with_model(refit)
    assert_same(moved, refit.adapt(x[:, [2, 0, 1]], labels, speakers))


def others(classes=CLASSES, features=FEATURES, scale=None):
    prior = random_prior(np.random.default_rng(0), len(classes), 3)
    return jemap.Model(prior, classes, "equal", jemap.Columns(features), scale).adapt(X, "e", "new")


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.update(X, ["e", "x"], "new"), "does not know the label 'x'"),
        (lambda p: p.update(X * [[1], [np.inf]], "e", ["new", "7"]), r"inf in row 1 \(speaker '7'\)"),
        (lambda p: p.enrol([*batches(sample()), model().tokens(X * np.inf, "e", "new")]), "is inf"),
        (lambda p: p.update(X, "e", "new", [1, -1]), "weights must be finite and not negative"),
        (
            lambda p: p.update(X, "e", pa.array(["7", None]).dictionary_encode("encode")),
            "row 1 has no speaker",
        ),
        (lambda p: p.update(X, pl.Series([None, "x"]), "new"), "does not know the label 'x'"),
        (lambda p: p.update(X, "e", "new", [1]), "2 tokens but 1 weights"),
        (lambda p: p.update(X, [[1, 0, 0, 0], [2, -1, 0, 0]], "new"), "probabilities must be"),
        (lambda p: p.update(X, np.full((2, 4), np.nan), "new"), "probabilities must be"),
        (lambda p: p.update(X, np.ones((2, 3)) / 3, "new"), r"shape \(2, 4\)"),
        (lambda p: p.remove(*sample(), weights=np.r_[np.ones(len(sample().x) - 1), 2]), "only .* were added"),
        (lambda p: p.remove(*sample()._replace(x=sample().x + 1)), "not the ones added"),
        (lambda p: p.remove(X, "e", ["7", "new"]), "no profile of speaker 'new'"),
        (lambda p: p.remove(X, None, "7"), "needs a label"),
        (lambda p: p.delete(["7", "new"]), "no profile of speaker 'new'"),
        (lambda p: p.decay(1.5), "between 0 and 1"),
        (lambda p: p.decay(np.nan), "between 0 and 1"),
        (lambda p: p.merge(others(classes=CLASSES[:3])), "classes differ.*'NA'"),
        (lambda p: p.merge(others(classes=[*CLASSES, "x"])), "classes differ.*'x'"),
        (lambda p: p.merge(others(features=("F1", "F2", "F4"))), "features differ"),
        (lambda p: p.merge(others(scale="log")), "scales differ"),
        (lambda p: p.merge(model()), "only other profiles"),
        (lambda p: p.surprise(X, np.ones((2, 4)) / 4, "7"), "not probabilities"),
    ],
)
def test_a_failed_call_names_the_cause_and_changes_nothing(call, message):
    profiles = model().adapt(*sample())
    with pytest.raises(JemapError, match=message):
        call(profiles)
    assert_same(profiles, model().adapt(*sample()))


def test_no_tokens_and_no_speakers():
    profiles = model().adapt(X[:0], [], [])
    assert profiles.means.shape == (0, 4, 3) and profiles.to_frame().shape == (0, 12)
    assert profiles.predict_proba(X[:0], []).shape == (0, 4)
    assert list(profiles.classify([])) == []


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_one_token_takes_no_memory_in_proportion_to_the_speakers():
    def step(profiles):
        profiles.update(X, "E", [5, -5])
        profiles.predict(X, [5, 6])
        profiles.remove(X, "E", [5, -5])
        profiles.delete(-5)

    few, many = (model().adapt(np.ones((size, 3)), "e", np.arange(size)) for size in (10, 200_000))
    step(few), step(many)
    assert peak_bytes(lambda: step(many)) < peak_bytes(lambda: step(few)) + 20_000


def test_unheard_classes_take_no_memory():
    eyes = np.tile(np.eye(2), (3000, 1, 1))
    prior = jemap.Prior.factor(np.zeros((3000, 2)), np.zeros((3000, 2, 1)), eyes, eyes)
    many = jemap.Model(prior, np.arange(3000), projection=np.eye(768, 2))
    profiles = many.adapt(np.ones((500, 768)), np.arange(500), np.arange(500))
    assert len(pickle.dumps(profiles)) - len(pickle.dumps(many)) < 4 * 500 * 769 * 8


def test_a_result_larger_than_memory_is_refused():
    eyes = np.broadcast_to(np.eye(30), (10_000, 30, 30))
    prior = jemap.Prior(eyes[:, 0], eyes, None, eyes[..., :1], eyes)
    profiles = jemap.Model(prior, np.arange(10_000)).adapt(np.ones((100_000, 30)), 0, np.arange(100_000))
    with pytest.raises(JemapError, match=r"7,200 GB.*chunks"):
        _ = profiles.variances


def test_float32_tokens_are_summed_in_float64():
    x, labels, speakers = sample()
    narrow = x.astype(np.float32)
    profiles = model().adapt(narrow, labels, speakers, 0.1)
    profiles.live("7").observe(narrow[:1], "e", 0.1)
    expected = model().adapt(narrow.astype(float), labels, speakers, 0.1)
    expected.update(narrow[:1].astype(float), "e", "7", 0.1)
    assert_same(profiles, expected)
    with pytest.raises(JemapError, match="is inf"):
        profiles.update(np.full((1, 3), np.inf, np.float32), "e", "7")


@pytest.mark.parametrize(
    ("classes", "width"), [(4, 3), (5, 70), (90, 3)], ids=["small", "wide", "many classes"]
)
def test_every_shape_of_profile_keeps_exact_totals(tmp_path, classes, width):
    rng = np.random.default_rng(0)
    shaped = jemap.Model(
        random_prior(rng, classes, 2, "factor"), np.arange(classes), projection=np.eye(width, 2)
    )
    lots = [
        (rng.normal(size=(n, width)), rng.integers(classes, size=n), rng.integers(40, size=n))
        for n in (900, 7, 60)
    ]

    def expected(*which, weight=1.0):
        x, labels, speakers = (
            np.concatenate(column) for column in zip(*(lots[i] for i in which), strict=True)
        )
        counts, sums = tally(x, weight * one_hot(labels, range(classes)), speakers, range(40))
        return dict(enumerate(np.concatenate([counts[..., None], sums], -1)))

    profiles = shaped.adapt(*lots[0])
    profiles.update(lots[1][0], one_hot(lots[1][1], range(classes)), lots[1][2])
    profiles.merge(shaped.adapt(*lots[2]))
    assert_same(profiles, expected(0, 1, 2))
    profiles.decay(0.5)
    profiles.remove(*lots[1], weights=0.5)
    profiles.save(tmp_path / "p.jemap")
    assert_same(jemap.load(tmp_path / "p.jemap"), expected(0, 2, weight=0.5))
    profiles.delete([3, 3, 8])
    assert_same(profiles, {p: totals for p, totals in expected(0, 2, weight=0.5).items() if p not in (3, 8)})


def test_a_stream_that_outgrows_memory_gives_the_same_answers():
    """Over 256 MB of tokens, in an order that scatters each speaker over all the batches."""
    rng, size = np.random.default_rng(0), 700_000
    shaped = jemap.Model(random_prior(rng, 2, 48, "factor"), [0, 1])
    labels, speakers = rng.integers(2, size=size), rng.integers(300, size=size)
    x = (
        shaped.prior.mean[labels]
        + rng.normal(size=(size, 48)) * np.linalg.diagonal(shaped.prior.blocks)[0] ** 0.5
    )
    profiles, parts = shaped.adapt(x, labels, speakers), np.array_split(np.arange(size), 9)
    verdicts = profiles.classify(shaped.tokens(x[rows], labels[rows], speakers[rows]) for rows in parts)
    np.testing.assert_allclose(
        np.concatenate([one.surprise for one in verdicts]), profiles.surprise(x, labels, speakers), atol=1e-7
    )
