"""Recording sessions, against the joint Gaussian of all of a speaker's sessions."""

import datetime
import pickle
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from commands import refused, run, table
from oracle import condition, draw_means, full_cov, random_prior

import jemap
from jemap import JemapError
from jemap.sklearn import EMAPClassifier

CLASSES, FEATURES = 5, 3


class Data(NamedTuple):
    x: np.ndarray
    labels: np.ndarray
    speakers: np.ndarray
    sessions: np.ndarray

    def part(self, rows):
        return Data(*(column[rows] for column in self))

    def into(self, method, labelled=True):
        return method(
            self.x, self.labels.tolist() if labelled else None, self.speakers, sessions=self.sessions
        )


@cache
def prior(form="dense"):
    found = random_prior(np.random.default_rng(0), CLASSES, FEATURES, form)
    return found._replace(mean=0.5 * found.mean)


def draw(seed, carry, speakers, sessions, each, form="dense"):
    """The tokens, one round of the classes after another; and the means of each session of each speaker."""
    rng, (mean, noise, *_) = np.random.default_rng(seed), prior(form)
    shared, *own = (draw_means(rng, prior(form), speakers) - mean for _ in range(1 + sessions))
    means = mean + carry**0.5 * shared + (1 - carry) ** 0.5 * np.array(own)
    _, when, who, labels = np.indices((each, sessions, speakers, CLASSES)).reshape(4, -1)
    x = (
        means[when, who, labels]
        + (np.linalg.cholesky(noise)[labels] @ rng.normal(size=(len(who), FEATURES, 1)))[..., 0]
    )
    return Data(x, labels, who, when), means


def known(carry, form="dense"):
    return jemap.Model(prior(form), range(CLASSES), carry_over=carry)


@cache
def fitted():
    return draw(1, 0.6, 50, 3, 4)[0].into(jemap.fit)


def joint(carry, data, sessions, form="dense"):
    """Means and R_k of each speaker in each session, with a class for each session and class."""
    mean, noise, *_ = prior(form)
    cov = np.kron(carry + (1 - carry) * np.eye(sessions), full_cov(prior(form)))
    stacked = jemap.Prior.dense(np.tile(mean, (sessions, 1)), cov, np.tile(noise, (sessions, 1, 1)))
    shape = data.speakers.max() + 1, sessions * CLASSES
    stats = jemap.accumulate(data.x, data.sessions * CLASSES + data.labels, data.speakers, shape)
    return [part.reshape(-1, sessions, CLASSES, *part.shape[2:]) for part in condition(stacked, *stats)[:2]]


def session_means(profiles, session, speakers):
    return np.array([profiles.live(speaker, session).means for speaker in range(speakers)])


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize("sessions", [1, 3])
def test_a_new_session_starts_from_the_others_exactly(sessions, form):
    data = draw(2, 0.7, 4, sessions, 2, form)[0]
    profiles, (means, variances) = data.into(known(0.7, form).adapt), joint(0.7, data, sessions + 1, form)
    np.testing.assert_allclose(profiles.means, means[:, -1], rtol=1e-6)
    np.testing.assert_allclose(profiles.variances, variances[:, -1], rtol=1e-6)
    for unknown in ("another day", None):
        np.testing.assert_allclose(session_means(profiles, unknown, 4), means[:, -1], rtol=1e-6)


@pytest.mark.parametrize("carry", [0.0, 0.5, 0.8, 0.9])
def test_a_session_with_tokens_is_nearly_as_well_known_as_it_can_be(carry):
    data, truth = draw(3, carry, 150, 2, 8)
    data = data.part((data.sessions == 0) | (np.arange(len(data.x)) < 300 * CLASSES) & (data.labels < 3))
    found, best = session_means(data.into(known(carry).adapt), 1, 150), joint(carry, data, 2)[0][:, 1]
    ours, least = (
        np.mean((means - truth[1]) ** 2 / np.linalg.diagonal(prior().noise)) for means in (found, best)
    )
    assert ours < 1.06 * least


@pytest.mark.parametrize("carry", [0.0, 0.4, 0.8, 1.0])
def test_the_fit_learns_how_much_carries_over(carry):
    model = draw(4, carry, 60, 3, 3)[0].into(jemap.fit)
    assert model.carry_over == pytest.approx(carry, abs=0.1)
    assert model.report.speakers == 60
    np.testing.assert_allclose(np.linalg.trace(model.prior.noise), np.linalg.trace(prior().noise), rtol=0.6)


@pytest.mark.parametrize("labelled", [True, False])
def test_fresh_tokens_are_not_drowned_by_old_ones(labelled):
    data = draw(5, 0.6, 60, 2, 30)[0]
    turn = np.arange(len(data.x)) // (120 * CLASSES)
    old, fresh, test = (
        data.part(rows)
        for rows in (
            data.sessions == 0,
            *((data.sessions == 1) & ((turn < 3) == early) for early in (True, False)),
        )
    )
    errors = []
    for model in (fitted(), jemap.Model(*fitted().record._replace(carry_over=None))):
        fresh.into((profiles := old.into(model.adapt)).update, labelled)
        errors.append(np.mean(profiles.predict(test.x, test.speakers, sessions=1) != test.labels))
    assert errors[0] < (0.6 if labelled else 0.9) * errors[1]


def test_with_one_session_each_the_fit_is_as_without_and_sessions_are_pooled():
    data, later = draw(6, 0.5, 30, 1, 3)[0], draw(7, 0.5, 3, 2, 3)[0]
    plain, told = jemap.fit(*data[:3]), data.into(jemap.fit)
    assert (plain.carry_over, told.carry_over) == (None, None)
    assert "will pool" in told.report.notes[-1]
    np.testing.assert_allclose(told.prior.cov, plain.prior.cov)
    np.testing.assert_allclose(
        later.into(plain.adapt).predict_proba(later.x, later.speakers, sessions="any"),
        plain.adapt(*later[:3]).predict_proba(later.x, later.speakers),
        atol=1e-9,
    )


def mixed(seed, sessions=3):
    """Some tokens have a wrong label or none, and one session has no name."""
    data, rng = draw(seed, 0.6, 4, sessions, 3)[0], np.random.default_rng(seed)
    luck = rng.random(len(data.x))
    labels = np.where(luck < 0.2, None, (data.labels + (luck > 0.9)) % CLASSES)
    return data._replace(
        labels=labels, sessions=np.array([None, *(f"day {n}" for n in range(20))])[data.sessions]
    )


def answers(profiles, data):
    return profiles.predict_proba(data.x, data.speakers, sessions=data.sessions)


@pytest.mark.parametrize("seed", range(3))
def test_update_merge_remove_refit_and_saving_are_exact_in_any_order(seed, tmp_path):
    data, extra = mixed(seed), mixed(seed + 10, 5)
    first, second, third = map(
        data.part, np.array_split(np.random.default_rng(seed).permutation(len(data.x)), 3)
    )
    profiles = third.into(jemap.Model(*fitted().record._replace(carry_over=None)).adapt)
    extra.into(profiles.update)
    profiles.merge(first.into(fitted().adapt))
    profiles.with_model(fitted()).save(tmp_path / "p.jemap")
    second.into((profiles := jemap.load(tmp_path / "p.jemap")).update)
    extra.into(profiles.remove)
    assert profiles.tokens == pytest.approx(len(data.x))
    np.testing.assert_allclose(answers(profiles, data), answers(data.into(fitted().adapt), data), atol=1e-6)


def test_a_token_cannot_be_taken_from_another_session():
    data = draw(8, 0.5, 1, 1, 2)[0]
    profiles = data.into(known(0.5).adapt)
    for other in (None, 1):
        with pytest.raises(JemapError, match="only 0 were added"):
            data._replace(sessions=other).into(profiles.remove)
    assert profiles.tokens == len(data.x)


def test_a_large_batch_agrees_with_each_speaker_alone():
    data = draw(9, 0.6, 150, 2, 3)[0]
    data = data._replace(labels=np.where(np.arange(len(data.x)) % 3, data.labels, None))
    found, own = answers(data.into(fitted().adapt), data), data.part(data.speakers == 77)
    np.testing.assert_allclose(found[data.speakers == 77], answers(own.into(fitted().adapt), own), atol=1e-5)


def test_the_live_loop_agrees_with_the_batch():
    data = mixed(0)
    data, profiles = data.part(data.speakers == 0), jemap.Profiles(fitted())
    loops = {session: profiles.live(0, session) for session in set(data.sessions)}
    for size, (token, label, _, session) in enumerate(zip(*data, strict=True), 1):
        loops[session].observe(token, label)
        expected = data.part(slice(size)).into(fitted().adapt).predict_proba([token], 0, sessions="day 0")
        np.testing.assert_allclose(loops["day 0"].predict_proba(token), expected[0], atol=1e-6)


def test_old_sessions_are_folded_so_that_a_profile_stays_bounded():
    (data, truth), profiles, sizes = draw(10, 0.5, 1, 60, 20), jemap.Profiles(known(0.5)), []
    for session in range(60):
        data.part(data.sessions == session).into(profiles.update)
        sizes.append(len(pickle.dumps(profiles)))
    assert sizes[-1] == sizes[20]
    assert profiles.tokens == pytest.approx(len(data.x))
    spread = np.sqrt(np.linalg.diagonal(prior().noise))
    assert np.abs((profiles.live(0, 59).means - truth[59, 0]) / spread).max() < 0.8
    assert np.abs((profiles.means[0] - truth[:, 0].mean(0)) / spread).max() < 0.2
    data.part(data.sessions == 3).into(profiles.remove)
    assert profiles.tokens == pytest.approx(len(data.x) * 59 / 60)


def test_a_day_is_one_session_in_any_type():
    data, day = draw(11, 0.5, 1, 1, 2)[0], datetime.date(2024, 5, 17)
    stamps = pd.Series(pd.to_datetime([day] * len(data.x)))
    profiles = data._replace(sessions=stamps).into(known(0.5).adapt)
    for same in (day, "2024-05-17", stamps[0], np.datetime64(day), np.array([day], "M8[ns]")):
        np.testing.assert_allclose(profiles.live(0, same).means, known(0.5).adapt(*data[:3]).live(0).means)


def test_decay_and_class_probabilities_may_be_some_speakers_own(tmp_path):
    data, skewed = mixed(1), [0.6, 0.1, 0.1, 0.2, 0]
    profiles, everyone, theirs = data.into(fitted().adapt), data.into(fitted().adapt), data.speakers % 2 == 1
    before = answers(profiles, data)
    everyone.decay(0.3)
    everyone.set_class_probs(skewed)
    profiles.decay(0.3, [1, 3, 3])
    profiles.set_class_probs(skewed, [1, 3])
    profiles.save(tmp_path / "p.jemap")
    for found in (profiles, jemap.load(tmp_path / "p.jemap")):
        expected = np.where(theirs[:, None], answers(everyone, data), before)
        np.testing.assert_allclose(answers(found, data), expected, atol=1e-7)
        assert found.live(1).predict_proba(data.x[0])[4] == 0
    profiles.set_class_probs(None, 1)
    assert profiles.live(1).predict_proba(data.x[0])[4] > 0
    with pytest.raises(JemapError, match="no profile of speaker 9"):
        profiles.decay(0.5, 9)


def frame(data):
    return pd.DataFrame(data.x, columns=[*"uvw"]).assign(
        label=data.labels, speaker=data.speakers, day=data.sessions
    )


def test_the_commands_and_scikit_learn_agree_with_python(tmp_path):
    corpus, new = frame(draw(1, 0.6, 50, 3, 4)[0]), draw(12, 0.6, 3, 2, 2)[0]
    new = new._replace(speakers=100 + new.speakers)
    expected, paths = (
        answers(new.into(fitted().adapt), new),
        [tmp_path / name for name in ("c.csv", "n.csv", "m", "p")],
    )
    corpus.to_csv(paths[0], index=False)
    frame(new).to_csv(paths[1], index=False)
    assert (
        "session: day; features: u, v, w" in run("fit", paths[0], "--session", "day", "-o", paths[2]).stderr
    )
    run("adapt", paths[2], paths[1], "-o", paths[3])
    rows = table("classify", paths[3], paths[1])
    np.testing.assert_allclose([float(row["probability"]) for row in rows], expected.max(1), atol=1e-4)
    assert "no column 'night'" in refused("classify", paths[3], paths[1], "--session", "night")
    for day in ("monday", "tuesday"):
        (tmp_path / day).mkdir()
        frame(new)[len(day) :].to_csv(tmp_path / day / "tokens.csv", index=False)
    assert "--session @folder" in refused("classify", paths[3], *tmp_path.glob("*day"), "--session", "@file")

    estimator = EMAPClassifier("speaker", session="day").fit(corpus.drop(columns="label"), corpus.label)
    estimator.partial_fit(given := frame(new).drop(columns="label"), new.labels)
    np.testing.assert_allclose(estimator.predict_proba(given), expected, atol=1e-4)


def test_evaluation_tests_a_later_session():
    data = frame(draw(13, 0.6, 24, 2, 5)[0])
    result = jemap.evaluate(data, data.label, data.speaker, sessions=data.day, methods=[], folds=3)
    assert result.features == FEATURES
    assert (
        result.next_one_token["emap"].error
        < result.next_session["emap"].error
        < result.next_session["none"].error
    )
    assert "Next session" in str(result)
    assert result.from_json(result.to_json()) == result
