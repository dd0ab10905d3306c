import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from corpus import CLASSES, FEATURES, assert_same, contents, model, one_hot, probabilities, sample, tally
from oracle import assert_posterior, condition, draw_sums, draw_tokens

import jemap
from jemap import JemapError
from jemap.core.kalman import initial_belief

FORMS = ["dense", "singular", "factor", "eigenvoices"]


def assert_current(live):
    prior = live.profiles.model.prior
    totals = contents(live.profiles).get(live.speaker, np.zeros((4, 4)))[None]
    means, blocks, _ = condition(prior, totals[..., 0], totals[..., 1:])
    assert_posterior(prior, (live.means, live.variances), (means[0], blocks[0]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("speaker", ["7", "new"])
def test_each_step_matches_the_joint_gaussian(form, speaker):
    profiles, expected = model(form).adapt(*sample(0, form)), model(form).adapt(*sample(0, form))
    live = profiles.live(speaker)
    assert "new" not in profiles
    x, labels, _ = sample(1, form).part(slice(8))
    for token, label, weight in zip(x, labels, [1, 0, 0.5, 3] * 2, strict=True):
        live.observe(token, label, weight)
        expected.update([token], label, speaker, weight)
        assert_current(live)
    assert_same(profiles, expected)
    totals = contents(expected)[speaker][None]
    direct = probabilities(model(form), totals[..., 0], totals[..., 1:], x, [0] * len(x))
    np.testing.assert_allclose([live.predict_proba(token) for token in x], direct, atol=1e-8)
    assert live.predict(x[0]) == CLASSES[direct[0].argmax()]


@pytest.mark.parametrize("form", ["singular", "factor"])
def test_a_hundred_thousand_steps_do_not_drift(form):
    rng, prior = np.random.default_rng(0), model(form).prior
    x, labels, _ = draw_tokens(rng, prior, np.array([[70_000, 29_990, 10, 0]]))
    live = jemap.Profiles(model(form)).live("ann")
    for index in rng.permutation(len(x)):
        live.observe(x[index], CLASSES[labels[index]])
    means, blocks, _ = condition(prior, *tally(x, one_hot(labels, range(4)), np.zeros(len(x)), [0]))
    assert_posterior(prior, (live.means, live.variances), (means[0], blocks[0]))


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_it_follows_every_change_to_the_profiles(form):
    data, profiles = sample(0, form), jemap.Profiles(model(form))
    live, twin = profiles.live("7"), profiles.live("7")
    for change in [
        lambda: profiles.update(*data),
        lambda: twin.observe(data.x[0], "e"),
        lambda: profiles.decay(0.5),
        lambda: profiles.remove(*data, weights=0.5),
        lambda: profiles.merge(model(form).adapt(*data)),
        lambda: profiles.delete("7"),
    ]:
        change()
        assert_current(live)
        live.observe(data.x[1], "NA")
        assert_current(live)
    assert profiles.counts[profiles.speakers == "7"].tolist() == [[0, 0, 0, 1]]


def test_a_wrong_label_is_taken_back():
    profiles, token = model().adapt(*sample()), sample(1).x[0]
    live = profiles.live("7")
    live.observe(token, "e")
    live.retract(token, "e")
    assert_same(profiles, model().adapt(*sample()))
    assert_current(live)


@pytest.mark.parametrize("form", FORMS)
def test_it_asks_for_the_class_that_most_reduces_uncertainty(form):
    prior, live, counts = model(form).prior, jemap.Profiles(model(form)).live(1), np.zeros(4)
    for _ in range(6):
        blocks = condition(prior, counts + np.eye(5, 4), np.zeros((5, 4, 3)))[1]
        left = np.einsum("kij,pkji->p", np.linalg.inv(prior.noise), blocks)
        assert live.ask() == CLASSES[left.argmin()]
        live.observe(prior.mean[0], live.ask())
        counts[left.argmin()] += 1


def test_a_factor_prior_needs_no_matrix_of_all_the_means():
    rng, eyes = np.random.default_rng(0), np.tile(np.eye(4), (1000, 1, 1))
    prior = jemap.Prior.factor(rng.normal(size=(1000, 4)), rng.normal(size=(1000, 4, 5)), eyes, eyes)
    profiles = jemap.Profiles(jemap.Model(prior, np.arange(1000)))
    tracemalloc.start()
    live = profiles.live("ann")
    live.observe(np.ones(4), live.ask())
    live.predict(np.ones(4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4000**2 / 20


def test_scales_projections_and_named_features_apply():
    projection = np.random.default_rng(0).normal(size=(5, 3))
    wide = jemap.Model(model().prior, CLASSES, "equal", jemap.Columns(tuple("abcde")), "log", projection)
    live, record = jemap.Profiles(wide).live("ann"), {"E": 5, "d": 4, "c": 3, "b": 2, "a": 1, "note": "?"}
    for token in (record, pd.Series(record), pd.DataFrame([record])):
        live.observe(token, "e")
    np.testing.assert_allclose(live.means, wide.adapt([[1, 2, 3, 4, 5]], "e", "ann", 3).means[0], rtol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda live: live.observe([1, 2, 3], "x"), "does not know the label 'x'"),
        (lambda live: live.retract([1, 2, 3], None), "not among their latest unlabelled"),
        (lambda live: live.observe([1, 2, 3], np.nan), "one label"),
        (lambda live: live.observe([1, np.inf, 3], "e"), f"{FEATURES[1]!r} is inf"),
        (lambda live: live.observe([1, 2], "e"), "2 features"),
        (lambda live: live.observe([1, 2, 3], "e", -1), "weight must be"),
        (lambda live: live.observe([1, 2, 3], "e", [1, 2, 3]), "one weight"),
        (lambda live: live.predict(np.ones((2, 3))), "one token at a time"),
        (lambda live: live.retract([1, 2, 3], "e", 100), "only .* were added"),
    ],
)
def test_a_failed_step_changes_nothing(call, message):
    live = model().adapt(*sample()).live("7")
    with pytest.raises(JemapError, match=message):
        call(live)
    assert_same(live.profiles, model().adapt(*sample()))
    assert_current(live)


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_the_same_steps_run_for_many_speakers_under_vmap(form):
    rng, prior = np.random.default_rng(0), model(form).prior
    counts = rng.poisson(1.5, (6, 4)).astype(float)
    sums = draw_sums(rng, prior, counts)

    def steps(prior, counts, sums):
        belief = jax.lax.fori_loop(
            0, 4, lambda k, belief: belief.hear(prior.noise, k, counts[k], sums[k]), initial_belief(prior)
        )
        return belief.means, belief.variances

    with jax.enable_x64(True):
        assert_posterior(
            prior, jax.jit(jax.vmap(steps, (None, 0, 0)))(prior, counts, sums), condition(prior, counts, sums)
        )
