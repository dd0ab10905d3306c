"""Tokens as they really come: heavy tails, wrong labels, wild values, few classes, and none of the classes."""

import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from corpus import Sample
from scipy.special import softmax
from scipy.stats import multivariate_normal, multivariate_t

import jemap

CLASSES, FEATURES, NEW = 6, 4, 80
CENTRES = 50 + 2.5 * np.random.default_rng(0).normal(size=(CLASSES, FEATURES))


def draw(seed, speakers, each, freedom=5):
    """Tokens with Student t tails, of speakers who shift as a whole; and their true means."""
    rng = np.random.default_rng(seed)
    means = (
        CENTRES + rng.normal(size=(speakers, 1, FEATURES)) + 0.5 * rng.normal(size=(speakers, *CENTRES.shape))
    )
    owners, labels = np.divmod(np.tile(np.arange(speakers * CLASSES), each), CLASSES)
    noise = rng.normal(size=(len(labels), FEATURES)) * np.sqrt(
        freedom / rng.chisquare(freedom, (len(labels), 1))
    )
    return Sample(means[owners, labels] + 0.8 * noise, labels, owners), means


@cache
def model():
    return jemap.fit(*draw(1, 90, 10)[0])


def newcomers(each):
    """So many tokens a class to enrol, 20 more to test, and the true means."""
    data, means = draw(2, NEW, each + 20)
    return data.part(slice(each * NEW * CLASSES)), data.part(slice(each * NEW * CLASSES, None)), means


def spoiled(data, wrong=0.0, wild=0.0):
    rng, size = np.random.default_rng(3), len(data.x)
    labels = (data.labels + (rng.random(size) < wrong) * rng.integers(1, CLASSES, size)) % CLASSES
    return Sample(
        data.x + (rng.random((size, 1)) < wild) * 30 * rng.normal(size=data.x.shape), labels, data.speakers
    )


def error(profiles, test):
    return np.mean(profiles.predict(test.x, test.speakers) != test.labels)


def means_of(profiles, speakers=range(NEW)):
    return profiles.posterior(list(speakers), variances=False).means


@pytest.mark.parametrize(("each", "labelled"), [(0, True), (1, True), (8, True), (8, False)])
def test_probabilities_are_as_sure_as_they_are_right(each, labelled):
    enrol, test, _ = newcomers(each)
    profiles = model().adapt(enrol.x, enrol.labels if labelled else None, enrol.speakers) if each else None
    found = profiles.predict_proba(test.x, test.speakers) if each else model().predict_proba(test.x)
    assert found.max(1).mean() == pytest.approx(np.mean(found.argmax(1) == test.labels), abs=0.025)


def test_the_tails_are_a_tempered_student_t():
    tied, x = jemap.fit(*draw(1, 90, 10)[0], noise="tied", structure="shift"), newcomers(0)[1].x[:50]
    shape, tokens = tied.prior.noise[0], tied.token_model
    prior = jemap.Prior.dense(tied.prior.mean, np.kron(np.eye(CLASSES), shape), tied.prior.noise)
    densities = [multivariate_t(mean, 2 * shape, float(tokens.freedom)).logpdf(x) for mean in prior.mean]
    expected = softmax(tokens.sharpness[0] * np.transpose(densities), axis=1)
    assert tokens.freedom < 100
    found = jemap.Model(prior, tied.classes, token_model=tokens).predict_proba(x)
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_heavy_tails_keep_the_gaussians_order_of_the_classes():
    even, x = (
        model().with_class_probs("equal"),
        50 + 4 * np.random.default_rng(0).normal(size=(200, FEATURES)),
    )
    densities = [
        multivariate_normal(mean, shape).logpdf(x)
        for mean, shape in zip(even.prior.mean, even.prior.noise + even.prior.blocks, strict=True)
    ]
    np.testing.assert_array_equal(even.predict_proba(x).argsort(1), np.argsort(densities, 0).T)


@pytest.mark.parametrize("fault", [{"wrong": 0.1}, {"wild": 0.05}])
def test_bad_tokens_hardly_move_the_means(fault):
    enrol, _, truth = newcomers(5)
    bad, trusting = spoiled(enrol, **fault), jemap.Model(model().prior, model().classes)
    clean, careful, careless = (
        np.sqrt(np.mean((means_of(one.adapt(*data)) - truth) ** 2))
        for one, data in [(model(), enrol), (model(), bad), (trusting, bad)]
    )
    assert careful < 1.25 * clean
    assert careful - clean < (careless - clean) / 2


def test_the_discounted_tokens_are_listed():
    enrol = newcomers(5)[0]
    bad = spoiled(enrol, wild=0.05)
    listed = model().adapt(*bad).discounted()
    found, wild = np.isin(bad.x[:, 0], listed.iloc[:, 4]), (bad.x != enrol.x).any(1)
    assert found[wild].mean() > 0.95
    assert found[~wild].mean() < 0.08
    assert listed.trust.between(0, 0.5).all()
    assert sorted(zip(listed.speaker, listed.label, strict=True)) == sorted(
        zip(bad.speakers[found], bad.labels[found], strict=True)
    )


@pytest.mark.parametrize("labelled", [True, False])
def test_a_zero_for_a_lost_value_is_missing(labelled):
    x, labels, speakers = newcomers(2)[0].part(slice(40))
    zero, missing = (
        model().adapt(x * [1, lost, 1, 1], labels if labelled else None, speakers) for lost in (0, np.nan)
    )
    np.testing.assert_array_equal(zero.means, missing.means)


def mixed(seed):
    """Good, bad and unlabelled tokens of five speakers."""
    data = spoiled(draw(seed, 5, 4)[0], wrong=0.15, wild=0.1)
    return data._replace(
        labels=np.where(np.random.default_rng(seed).random(len(data.x)) < 0.3, None, data.labels)
    )


def given(data):
    return data.x, data.labels.tolist(), data.speakers


@pytest.mark.parametrize("seed", range(3))
def test_update_merge_remove_and_saving_are_exact_in_any_order(seed, tmp_path):
    data, extra = mixed(seed), mixed(seed + 10)
    first, second, third = map(
        data.part, np.array_split(np.random.default_rng(seed).permutation(len(data.x)), 3)
    )
    profiles = model().adapt(*given(third))
    profiles.update(*given(extra))
    assert np.isfinite(profiles.means).all()  # and weights have been worked out, which must not stick
    profiles.merge(model().adapt(*given(first)))
    profiles.save(tmp_path / "p.jemap")
    profiles = jemap.load(tmp_path / "p.jemap")
    profiles.update(*given(second))
    profiles.remove(*given(extra))
    assert profiles.tokens == pytest.approx(len(data.x))
    np.testing.assert_allclose(means_of(profiles, range(5)), model().adapt(*given(data)).means, atol=1e-7)


def test_suspect_tokens_past_the_limit_are_still_independent_of_order():
    data = spoiled(draw(4, 1, 400)[0], wrong=0.5)
    profiles = jemap.Profiles(model())
    for rows in np.array_split(np.arange(len(data.x))[::-1], 7):
        profiles.update(*data.part(rows))
    np.testing.assert_allclose(profiles.means, model().adapt(*data).means, atol=1e-7)
    profiles.remove(*data)
    assert profiles.tokens == pytest.approx(0, abs=1e-6)


def test_the_live_loop_agrees_with_the_batch_at_every_step():
    data = mixed(0)
    data, live = data.part(data.speakers == 0), jemap.Profiles(model()).live(0)
    for size, (token, label, _) in enumerate(zip(*given(data), strict=True), 1):
        live.observe(token, label)
        batch = model().adapt(*given(data.part(slice(size))))
        np.testing.assert_allclose(live.means, batch.means[0], atol=1e-6)
        np.testing.assert_allclose(live.predict_proba(token), batch.predict_proba([token], 0)[0], atol=1e-6)


@pytest.mark.parametrize(("classes", "most"), [(1, 1.05), (2, 1.0), (CLASSES, 0.8)])
def test_unlabelled_tokens_do_no_harm_whatever_classes_they_cover(classes, most):
    enrol, test, _ = newcomers(30)
    heard = enrol.part((enrol.labels + enrol.speakers) % CLASSES < classes)
    unadapted = error(jemap.Profiles(model()), test)
    assert error(model().adapt(heard.x, None, heard.speakers), test) < most * unadapted


@pytest.mark.parametrize("seed", [5, 6, 7])
def test_an_endless_unlabelled_stream_takes_bounded_room_and_still_finds_the_means(seed):
    (x, _, _), truth = draw(seed, 1, 1500)
    profiles, sizes = jemap.Profiles(model()), []
    for part in np.array_split(x, 30):
        profiles.update(part, None, "one")
        sizes.append(len(pickle.dumps(profiles)))
    assert max(sizes[15:]) <= max(sizes[:15]) + 1000
    assert profiles.tokens == pytest.approx(len(x), rel=0.01)
    assert np.abs(profiles.means - truth).mean() < 0.08


@pytest.mark.parametrize("labelled", [True, False])
def test_surprise_means_what_it_says(labelled):
    enrol, test, _ = newcomers(2)
    found = model().adapt(*enrol).surprise(test.x, test.labels if labelled else None, test.speakers)
    assert 0.004 < np.mean(found < 0.01) < 0.02
    assert np.mean(found < 0.5) == pytest.approx(0.5, abs=0.06)


def test_noise_is_declined_and_ordinary_tokens_are_not():
    enrol, test, _ = newcomers(2)
    profiles, noise = model().adapt(*enrol), 50 + 60 * np.random.default_rng(0).normal(size=test.x.shape)
    for costs in ({"reject": 0.4}, {"costs": np.vstack([1 - np.eye(CLASSES), np.full(CLASSES, 0.4)])}):
        ordinary, wild = (
            np.equal(profiles.decide(x, test.speakers, **costs), None).mean() for x in (test.x, noise)
        )
        assert ordinary < 0.1
        assert wild > 0.98


def test_one_prolific_speaker_does_not_set_the_token_noise():
    data, (x, labels, _) = draw(1, 30, 5, 100)[0], draw(6, 1, 600, 100)[0]
    loud = Sample(CENTRES[labels] + 2 * (x - CENTRES[labels]), labels, np.full(len(x), 30))
    without, joined = jemap.fit(*data), jemap.fit(*map(np.concatenate, zip(data, loud, strict=True)))
    assert np.linalg.trace(joined.prior.noise).mean() < 1.3 * np.linalg.trace(without.prior.noise).mean()


def test_a_near_copy_of_a_table_is_not_taken_for_repeats():
    data = draw(1, 40, 1, 100)[0]
    near = data._replace(x=data.x + 0.01 * np.random.default_rng(0).normal(size=data.x.shape))
    exact, found = (jemap.fit(*map(np.concatenate, zip(data, copy, strict=True))) for copy in (data, near))
    np.testing.assert_allclose(np.linalg.trace(found.prior.noise), np.linalg.trace(exact.prior.noise), 0.1)


def test_the_means_of_speakers_who_do_not_differ_hardly_spread():
    data = draw(1, 60, 4)[0]
    data = data._replace(x=CENTRES[data.labels] + np.random.default_rng(0).normal(size=data.x.shape))
    assert jemap.fit(*data).adapt(*data).means.std(0).mean() < 0.2


def test_a_stored_token_model_and_loose_tokens_open_whole():
    """The file holds `mixed(0)`, enrolled under `model()`."""
    stored = jemap.load(Path(__file__).with_name("format_2") / "loose.jemap")
    assert stored.model.token_model.freedom == 5
    assert len(stored.discounted()) > 10
    np.testing.assert_allclose(stored.means, stored.model.adapt(*given(mixed(0))).means, atol=1e-7)
