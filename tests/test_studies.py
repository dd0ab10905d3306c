"""Covariates, words, missing features and comparisons, against lme4 and the joint Gaussian of a speaker's tokens."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracle import full_cov, random_prior
from scipy.linalg import block_diag
from scipy.special import softmax
from scipy.stats import multivariate_normal, norm

import jemap
from jemap import JemapError

VOWELS, FORMANTS = ["KIT", "LOT", "THOUGHT"], ["F1", "F2", "F3"]
CENTRES = np.array([[40.0, 60, 80], [46, 54, 80], [44, 52, 81]])
BY_YEAR, BY_L = (
    np.array([[0.05, 0, 0], [0, -0.04, 0], [0, 0, 0]]),
    np.array([[0, -3, 0], [0, 0, 0], [1, 0, 0]]),
)
Z90 = norm.ppf(0.95)


def study(seed, speakers, each, words=None, share=0.0, merged=False):
    """Tokens of unit variance, of which `share` is the word's; and each speaker's means in the average context."""
    rng = np.random.default_rng(seed)
    yob = rng.integers(1900, 2000, speakers)
    means = CENTRES + (yob - 1950)[:, None, None] * BY_YEAR + rng.normal(size=(speakers, 1, 3))
    means += 0.5 * rng.normal(size=means.shape)
    if merged:
        means[:, 2] = means[:, 1]
    turn, who, vowel = np.indices((each, speakers, 3)).reshape(3, -1)
    word, before_l = turn % (words or each), rng.random(len(who)) < 0.25
    x = means[who, vowel] + (before_l - 0.25)[:, None] * BY_L[vowel] * (not merged)
    x += share**0.5 * rng.normal(size=(speakers, 3, each, 3))[who, vowel, word]
    x += (1 - share) ** 0.5 * rng.normal(size=x.shape)
    table = pd.DataFrame(x, columns=FORMANTS).assign(speaker=who, vowel=np.take(VOWELS, vowel), yob=yob[who])
    return table.assign(
        following=np.where(before_l, "l", "d"), word=[f"w{n}" for n in 3 * word + vowel]
    ), means


def tokens(table):
    return table, table.vowel, table.speaker


@cache
def fitted():
    table = study(0, 120, 12, words=4, share=0.3)[0]
    return jemap.fit(*tokens(table), covariates=table[["yob", "following"]])


def by_hand(form):
    prior = random_prior(np.random.default_rng(1), 3, 3, form)
    return jemap.Model(prior, VOWELS, columns=jemap.Columns(tuple(FORMANTS)))


def conditioned(prior, x, labels, extra=0.0):
    """The mean and covariance of one speaker's stacked means, given those numbers of their tokens that are there."""
    cov, rows = full_cov(prior) + extra, np.arange(9).reshape(3, 3)[labels].ravel()
    seen = ~np.isnan(x.ravel())
    joint = (cov[np.ix_(rows, rows)] + block_diag(*prior.noise[labels]))[np.ix_(seen, seen)]
    gain = np.linalg.solve(joint, cov[rows[seen]]).T
    return prior.mean.ravel() + gain @ (x - prior.mean[labels]).ravel()[seen], cov - gain @ cov[rows[seen]]


def test_effects_their_errors_and_the_likelihood_are_lme4s():
    """lmer(f1 ~ 0 + label + label:group + label:f0 + (0 + label | speaker), REML = FALSE), in lme4 1.1."""
    table = pd.read_csv(Path(jemap.__file__).with_name("data") / "peterson_barney.csv").query(
        "label in ['aa', 'iy', 'uw']"
    )
    given, covariates = (
        (table[["f1"]], table.label, table.speaker),
        {"group": table.speaker.str[0], "f0": table.f0},
    )
    model = jemap.fit(*given, covariates=covariates, hyperprior=None, noise="tied")
    found = model.effects().sort_values(["covariate", "label"])
    assert found.covariate.unique().tolist() == ["f0", "group=m", "group=w"]
    np.testing.assert_allclose(
        found.estimate,
        [0.2819289, 0.1230248, 0.4701594, -273.62301, -77.05587, -59.68792, -152.66167, -45.03804, -34.10125],
        rtol=1e-3,
    )
    np.testing.assert_allclose(
        (found.high - found.low) / 2 / Z90,
        [0.2960384, 0.1767646, 0.1818325, 45.98150, 27.33740, 30.21013, 27.35851, 15.71970, 18.76654],
        rtol=1e-3,
    )
    assert model.log_likelihood(*given, covariates=covariates) == pytest.approx(-2487.848544, abs=1e-3)


def test_the_fit_finds_the_effects_and_the_share_of_words():
    found = fitted().effects().set_index("covariate")
    for name, truth, most in ("yob", BY_YEAR, 0.04), ("following=l", BY_L, 0.5):
        assert np.mean((found.low[name] < truth.ravel()) & (truth.ravel() < found.high[name])) > 0.6
        assert np.abs(found.estimate[name] - truth.ravel()).max() < most / 3
    assert fitted().word_share == pytest.approx(0.3, abs=0.04)
    assert fitted().features == tuple(FORMANTS)
    np.testing.assert_allclose(np.linalg.diagonal(fitted().prior.noise), 1, atol=0.2)


def test_common_levels_keep_their_effects_and_a_rare_one_is_shrunk():
    table = study(11, 90, 4)[0].drop(columns="word")
    band = table.speaker % 6
    table = table.assign(
        F3=table.F3 + band + 12 * (table.speaker == 0), band=band.astype(str).where(table.speaker > 0, "rare")
    )
    found = jemap.fit(table[FORMANTS], table.vowel, table.speaker, covariates=table[["band"]]).effects()
    found = found.query("feature == 'F3'").groupby("covariate").estimate.mean()
    assert found["band=5"] == pytest.approx(5, abs=1)
    assert found["band=rare"] < 10


def test_exported_means_keep_the_whole_change_and_carry_the_covariates():
    table = study(1, 300, 1)[0].query("vowel == 'THOUGHT'")
    means = fitted().adapt(*tokens(table)).to_frame().query("label == 'KIT'")
    assert means.yob.tolist() == table.yob.tolist()
    assert np.polyfit(means.yob, means.F1, 1)[0] == pytest.approx(0.05, rel=0.15)


def test_a_slip_of_typing_leaves_a_covariate_the_speakers_and_categories_stay_categories():
    table = study(0, 40, 6)[0]
    table.loc[0, "yob"] += 1
    covariates = {
        "yob": table.yob,
        "site": pd.Categorical(table.speaker % 3),
        "following": pl.Series(table.following.tolist(), dtype=pl.Categorical),
    }
    model = jemap.fit(table[FORMANTS], table.vowel, table.speaker, covariates=covariates, structure="shift")
    assert model.effects().covariate.unique().tolist() == ["yob", "site=1", "site=2", "following=l"]
    assert model.adapt(*tokens(table), covariates=covariates).to_frame().columns[1:3].tolist() == [
        "yob",
        "site",
    ]


def test_two_classes_are_compared_in_one_context():
    table = study(12, 60, 10, merged=True)[0]
    before_l = np.random.default_rng(0).random(len(table)) < np.where(table.vowel == "LOT", 0.1, 0.7)
    table = table.assign(F2=table.F2 - 3 * before_l, before_l=before_l)
    model = jemap.fit(table[FORMANTS], table.vowel, table.speaker, covariates=table[["yob", "before_l"]])
    assert abs(model.adapt(*tokens(table)).compare("LOT", "THOUGHT").F2.mean()) < 0.25


def test_a_feature_that_a_class_never_has_gets_a_wide_interval():
    table = study(0, 40, 6)[0]
    table = table.assign(F2=table.F2.where(table.vowel != "LOT"))
    model = jemap.fit(table[FORMANTS], table.vowel, table.speaker, structure="shift")
    means = model.adapt(*tokens(table)).to_frame().query("label == 'LOT'")
    assert (means.F2_high - means.F2_low).min() > 12
    assert "a guess" in model.report.notes[-1]


def test_one_word_in_one_context_does_not_pass_for_the_vowel():
    table, truth = study(2, 300, 40, words=1, share=0.3)
    profiles = fitted().adapt(*tokens(table.query("following == 'l'")))
    misses = (profiles.means - truth[profiles.speakers]) / np.sqrt(np.linalg.diagonal(profiles.variances))
    assert np.mean(np.abs(misses) < Z90) == pytest.approx(0.9, abs=0.04)


def test_a_new_speaker_starts_from_people_like_them():
    model, token = fitted(), pd.DataFrame([[43.0, 57, 80]], columns=FORMANTS)
    early, late = (model.predict_proba(token, covariates={"yob": year})[0, 0] for year in (1900, 2000))
    assert early < 0.3 < 0.7 < late
    profiles = model.adapt(token.assign(yob=2000, F1=np.nan, F2=np.nan, F3=np.nan), "KIT", "ann")
    assert profiles.predict_proba(token, "ann")[0, 0] == pytest.approx(late)
    assert profiles.live("ann").predict_proba(token)[0] == pytest.approx(late)


def test_a_speaker_with_no_year_of_birth_gets_the_wider_prior():
    table = study(0, 120, 12, words=4, share=0.3)[0]
    model = jemap.fit(table[FORMANTS], table.vowel, table.speaker, covariates=table[["yob"]], hyperprior=None)
    slopes, x = model.effects().estimate.to_numpy(), np.array([[43.0, 60, np.nan], [45, 55, 80]])
    mean, cov = conditioned(model.prior, x, [0, 1], table.yob.var(ddof=0) * np.outer(slopes, slopes))
    profiles = model.adapt(x, VOWELS[:2], "ann")
    np.testing.assert_allclose(profiles.means.ravel(), mean)
    np.testing.assert_allclose(
        profiles.to_frame().iloc[:, 6::3].to_numpy().ravel(), mean + Z90 * cov.diagonal() ** 0.5
    )
    assert profiles.to_frame().yob.isna().all()


@pytest.mark.parametrize("form", ["dense", "singular", "factor", "eigenvoices"])
def test_missing_features_and_differences_follow_the_joint_gaussian(form):
    model, rng = by_hand(form), np.random.default_rng(2)
    labels, spread = rng.integers(3, size=12), np.sqrt(np.linalg.diagonal(model.prior.noise))
    x = model.prior.mean[labels] + spread[labels] * rng.normal(size=(12, 3))
    x[rng.random(x.shape) < 0.35] = np.nan
    profiles, (mean, cov) = (
        model.adapt(x, np.take(VOWELS, labels), "ann"),
        conditioned(model.prior, x, labels),
    )
    means, blocks = mean.reshape(3, 3), np.einsum("kikj->kij", cov.reshape(3, 3, 3, 3))
    np.testing.assert_allclose(profiles.means[0], means, rtol=1e-7)
    np.testing.assert_allclose(profiles.variances[0], blocks, rtol=1e-6, atol=1e-12)

    row, contrast = profiles.compare("LOT", "KIT").iloc[0], np.kron([-1, 1, 0], np.eye(3))
    np.testing.assert_allclose(row[FORMANTS].astype(float), contrast @ mean, rtol=1e-6)
    margins = [row[f"{name}_high"] - row[name] for name in FORMANTS]
    np.testing.assert_allclose(margins, Z90 * np.diag(contrast @ cov @ contrast.T) ** 0.5, rtol=1e-6)

    densities = [
        [
            multivariate_normal(centre[seen], shape[np.ix_(seen, seen)], allow_singular=True).logpdf(
                token[seen]
            )
            for centre, shape in zip(model.prior.mean, model.prior.noise + model.prior.blocks, strict=True)
        ]
        if (seen := ~np.isnan(token)).any()
        else [0, 0, 0]
        for token in x
    ]
    np.testing.assert_allclose(model.predict_proba(x), softmax(densities, axis=1), atol=1e-7)


def test_the_fit_uses_rows_that_lack_a_formant():
    table = study(3, 60, 8)[0].drop(columns="word")
    lacking = table.assign(
        F3=table.F3.where((table.speaker % 3 > 0) & (table.F1.median() + 2 * (table.index % 2) > table.F1))
    )
    whole, found = (jemap.fit(one[FORMANTS], one.vowel, one.speaker) for one in (table, lacking))
    assert found.report[3:5] == whole.report[3:5]
    np.testing.assert_allclose(found.prior.mean, whole.prior.mean, atol=0.5)
    np.testing.assert_allclose(found.prior.mean[:, :2], whole.prior.mean[:, :2], atol=0.05)
    np.testing.assert_allclose(
        np.linalg.diagonal(found.prior.noise), np.linalg.diagonal(whole.prior.noise), rtol=0.2
    )
    for labels in (lacking.vowel, None):
        means = (
            found.adapt(lacking, labels, lacking.speaker)
            .to_frame()
            .assign(width=lambda one: one.F3_high - one.F3_low)
        )
        assert means.width[means.speaker % 3 == 0].min() > 2 * means.width.min()
        assert np.abs(means.F1 - table.groupby(["speaker", "vowel"]).F1.mean().to_numpy()).mean() < 0.35


def test_one_lost_value_hardly_changes_a_fit_of_wide_features():
    table, rng = study(3, 24, 4)[0], np.random.default_rng(0)
    x = table[FORMANTS].to_numpy() @ rng.normal(size=(3, 80)) + rng.normal(size=(len(table), 80))
    lacking = np.where(np.arange(x.size).reshape(x.shape) == 5, np.nan, x)
    whole, found = (jemap.fit(given, table.vowel, table.speaker, structure="shift") for given in (x, lacking))
    assert np.abs(found.predict_proba(lacking) - whole.predict_proba(x)).mean() < 0.02


@pytest.mark.parametrize("merged", [True, False])
def test_the_prior_cannot_answer_whether_a_speaker_has_merged(merged):
    table = study(4, 400, 8, words=4, share=0.3, merged=merged)[0]
    found = (
        fitted().adapt(*tokens(table[(table.speaker > 0) | (table.vowel != "LOT")])).compare("LOT", "THOUGHT")
    )
    assert found.p_same.isna().tolist() == [True] + 399 * [False]
    assert np.mean(found.p_same < 0.1) == pytest.approx(0.1 if merged else 0.98, abs=0.05)
    np.testing.assert_allclose(found.overlap, np.exp(-(found.distance**2) / 8), rtol=0.05)


def ragged(seed):
    table, rng = study(seed, 4, 6, words=3, share=0.3)[0], np.random.default_rng(seed)
    for name, share in {"F3": 0.3, "F1": 0.1, "following": 0.1, "word": 0.1, "vowel": 0.2}.items():
        table[name] = table[name].where(rng.random(len(table)) > share)
    return table.assign(
        yob=np.where(table.speaker == 0, np.nan, 1900.0 + 20 * table.speaker),
        F2=table.F2 + 30 * (rng.random(len(table)) < 0.05),
    )


@pytest.mark.parametrize("seed", range(2))
def test_profiles_stay_exact_in_any_order_in_a_store_and_live(seed, tmp_path):
    table, extra = ragged(seed), ragged(seed + 10)
    expected, shuffled = fitted().adapt(*tokens(table)), table.sample(frac=1, random_state=seed)
    store = jemap.open(tmp_path / "p.db", fitted())
    store.update(*tokens(extra))
    store.merge(fitted().adapt(*tokens(shuffled[:50])))
    for _, row in shuffled[50:].iterrows():
        store.live(row.speaker).observe(row, None if pd.isna(row.vowel) else row.vowel)
    store.remove(*tokens(extra))
    store.save(tmp_path / "p.jemap")
    for found in (jemap.open(store.path), jemap.load(tmp_path / "p.jemap")):
        pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), atol=1e-6)
        np.testing.assert_allclose(found.live(0).means, expected.means[0])
        np.testing.assert_allclose(
            found.live(0).predict_proba(table.iloc[0]), expected.predict_proba(table, 0)[0], atol=1e-7
        )


def test_profiles_survive_a_refit_with_other_covariates():
    corpus, table = study(5, 40, 6)[0], study(6, 3, 4)[0]
    corpus.loc[::7, "following"] = "b"
    profiles = fitted().adapt(*tokens(table))
    for names in (["following", "yob"], ["yob"], []):
        refit = jemap.fit(
            corpus[[*FORMANTS, "word"]],
            corpus.vowel,
            corpus.speaker,
            covariates=corpus[names] if names else None,
            structure="shift",
        )
        np.testing.assert_allclose(
            profiles.with_model(refit).means, refit.adapt(*tokens(table)).means, atol=0.05
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda table: {"site": "north"}, "'site' is constant"),
        (lambda table: {"yob": table.yob, "age": 2020 - table.yob}, "'age' follows from 'yob'"),
        (lambda table: {"back": table.vowel != "KIT"}, "'back' follows from the label"),
        (lambda table: {"who": table.speaker.astype(str)}, "'who' cannot be told from the 20 speakers"),
        (lambda table: {"lost": np.nan}, "'lost' is empty"),
        (lambda table: {"yob": table.yob[:5]}, "5 values of 'yob'"),
        (lambda table: ["yob"], "a frame or a dict"),
    ],
)
def test_a_covariate_that_cannot_be_fitted_is_named(make, message):
    table = study(7, 20, 3)[0]
    with pytest.raises(JemapError, match=message):
        jemap.fit(table[FORMANTS], table.vowel, table.speaker, covariates=make(table))


def test_an_unseen_level_is_named_and_taken_as_missing():
    table = study(8, 2, 2)[0]
    with pytest.warns(UserWarning, match="following 'x'"):
        found = fitted().adapt(*tokens(table.assign(following="x"))).means
    np.testing.assert_allclose(found, fitted().adapt(*tokens(table.drop(columns="following"))).means)


def test_normalised_means_follow_their_definitions():
    profiles = fitted().adapt(*tokens(study(9, 3, 2)[0]))
    means = profiles.means
    expected = {
        "log-mean": np.log(means) - np.log(means).mean((1, 2), keepdims=True),
        "lobanov": (means - means.mean(1, keepdims=True)) / means.std(1, ddof=1, keepdims=True),
    }
    for method, values in expected.items():
        found = profiles.to_frame(method)
        np.testing.assert_allclose(found[FORMANTS], values.reshape(-1, 3))
        assert ((found.F1_low < found.F1) & (found.F1_high > found.F1)).all()


def test_evaluation_gives_the_error_of_means_in_the_inputs_units():
    table = study(10, 30, 30)[0].drop(columns="word")
    result = jemap.evaluate(
        100 * table[FORMANTS],
        table.vowel,
        table.speaker,
        covariates=table[["yob"]],
        methods=[],
        folds=3,
        scale="log",
    )
    plain, ours = result.means[12]["plain"], result.means[12]["emap"]
    assert plain.error["F3"] == pytest.approx(100 * (1 / 4 + 1 / 26) ** 0.5, rel=0.2)
    assert ours.error["F3"] < plain.error["F3"]
    assert (plain.coverage, ours.coverage) == pytest.approx((0.9, 0.9), abs=0.05)
    assert "Mean of F3: error" in str(result)
    assert result.from_json(result.to_json()) == result


def test_a_stored_study_opens_whole():
    """The file holds `ragged(0)`, enrolled under `fitted()`."""
    stored = jemap.load(Path(__file__).with_name("format_2") / "study.jemap")
    assert stored.model.word_share == pytest.approx(0.3, abs=0.04)
    assert stored.model.effects().estimate[0] == pytest.approx(0.05, abs=0.01)
    pd.testing.assert_frame_equal(stored.to_frame(), stored.model.adapt(*tokens(ragged(0))).to_frame())
