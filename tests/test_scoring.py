"""The two scoring rules, against SciPy's densities and the formulas of docs/model.md."""

import pickle

import numpy as np
import pytest
from corpus import annealed_labels, gaussian_log_densities, log_densities, tally
from oracle import condition, draw_sums, draw_tokens, random_prior
from scipy.special import softmax

import jemap
from jemap import JemapError

LEVELS = np.array([0, 0.03, 0.06, 0.12, 0.25, 0.5, 1, 2, 4, 16])


def table_log_densities(prior, counts, sums, x, owners):
    classes = counts.shape[1]
    silent, precision = np.zeros((classes, *prior.mean.shape)), np.linalg.inv(prior.noise)
    left = np.array(
        [condition(prior, m * (1 - np.eye(classes)), silent)[1][np.diag_indices(classes)] for m in LEVELS]
    )
    psi = np.linalg.diagonal(precision @ left[-1]).mean()
    variances = np.empty((*sums.shape, sums.shape[-1]))
    for p, k in np.ndindex(counts.shape):
        others = np.delete(counts[p], k)
        level = np.abs(np.mean(others / (1 + psi * others)) - LEVELS / (1 + psi * LEVELS)).argmin()
        variances[p, k] = np.linalg.inv(np.linalg.inv(left[level, k]) + counts[p, k] * precision[k])
    return gaussian_log_densities(condition(prior, counts, sums)[0], variances + prior.noise, x, owners)


RULES = {"exact": log_densities, "table": table_log_densities}


def crowd(form, scoring, speakers=20):
    """A model, and tokens of speakers who range from silent to talkative."""
    rng = np.random.default_rng(0)
    prior = random_prior(rng, 5, 2, form)
    counts = rng.poisson(10 ** rng.uniform(-1.5, 1.3, (speakers, 1)), (speakers, 5))
    return jemap.Model(prior, range(5), [1, 2, 3, 2, 1], scoring=scoring), *draw_tokens(rng, prior, counts)


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize("scoring", RULES)
def test_each_token_is_scored_by_its_own_speaker_in_a_batch_and_live(form, scoring):
    model, x, labels, speakers = crowd(form, scoring)
    profiles, stats = model.adapt(x, labels, speakers), tally(x, np.eye(5)[labels], speakers, range(20))
    whose = np.random.default_rng(1).integers(20, size=len(x))
    expected = softmax(RULES[scoring](model.prior, *stats, x, whose) + np.log(model.class_probs), axis=1)
    np.testing.assert_allclose(profiles.predict_proba(x, whose), expected, atol=1e-6)
    live = [
        profiles.live(int(speaker)).predict_proba(token)
        for token, speaker in zip(x[:40], whose, strict=False)
    ]
    np.testing.assert_allclose(live, expected[:40], atol=1e-6)


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize("scoring", RULES)
def test_unlabelled_tokens_follow_the_annealed_rounds(form, scoring):
    """Labels are guessed by the table, whichever rule then scores. Odd speakers say only two classes."""
    model, x, labels, speakers = crowd(form, scoring)
    x, speakers = (column[(speakers % 2 == 0) | (labels < 2)] for column in (x, speakers))
    shares = annealed_labels(model, np.zeros((20, 5)), np.zeros((20, 5, 2)), x, speakers, RULES["table"])
    weights = shares.sum(1, keepdims=True)
    found, expected = (
        model.adapt(x, None, speakers),
        model.adapt(x, shares / weights, speakers, weights[:, 0]),
    )
    assert weights.min() < 0.5 < 0.99 < weights.max()  # so both runs are tested
    np.testing.assert_allclose(found.means, expected.means, atol=1e-4)
    np.testing.assert_allclose(
        found.predict_proba(x, speakers), expected.predict_proba(x, speakers), atol=1e-4
    )


def test_unlabelled_tokens_are_summed_before_the_projection():
    model, x, _, speakers = crowd("dense", "table")
    wide = np.column_stack([x, np.arange(len(x))])
    projected = jemap.Model(
        model.prior, range(5), model.class_probs, projection=np.eye(3, 2), scoring="table"
    )
    profiles = projected.adapt(wide, None, speakers)
    np.testing.assert_allclose(profiles.means, model.adapt(x, None, speakers).means, rtol=1e-6)
    # Under a prior with no opinion, a mean is a sum over a count.
    vague = jemap.Prior.factor(
        np.zeros((5, 1)), np.zeros((5, 1, 0)), np.full((5, 1, 1), 1e12), np.ones((5, 1, 1))
    )
    last = profiles.with_model(jemap.Model(vague, range(5), projection=np.eye(3)[:, 2:]))
    assert (last.means[..., 0] * last.counts).sum() == pytest.approx(wide[:, 2].sum())


@pytest.mark.parametrize("level", [0, 0.25, 2])
def test_the_table_is_exact_for_equal_counts_at_a_level(level):
    exact, x, _, _ = crowd("dense", "exact")
    table = exact.with_scoring("table")
    found, expected = (
        model.adapt(x[:5], range(5), "a", level).predict_proba(x, "a") for model in (table, exact)
    )
    np.testing.assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("form", ["dense", "factor"])
@pytest.mark.parametrize("scoring", RULES)
@pytest.mark.parametrize("labelled", [True, False])
def test_an_answer_does_not_depend_on_who_else_is_in_the_batch(form, scoring, labelled):
    model, x, labels, speakers = crowd(form, scoring, speakers=1500)

    def answers(rows):
        return model.adapt(x[rows], labels[rows] if labelled else None, speakers[rows]).predict_proba(
            x[rows], speakers[rows]
        )

    together = answers(slice(None))
    for speaker in np.unique(speakers)[::200]:
        np.testing.assert_allclose(answers(speakers == speaker), together[speakers == speaker], atol=1e-6)


def test_one_speaker_may_have_more_tokens_than_a_chunk_holds():
    model, x, _, speakers = crowd("dense", "table")
    theirs = x[speakers == np.bincount(speakers).argmax()]
    many = np.tile(theirs, (repeats := 300_000 // len(theirs), 1))
    profiles = model.adapt(np.vstack([x, many]), None, np.append(speakers, np.full(len(many), -1)))
    weighted = model.adapt(theirs, None, -1, repeats)
    np.testing.assert_allclose(profiles.counts[-1], weighted.counts[0], atol=1e-3 * len(many))
    np.testing.assert_allclose(
        profiles.predict_proba(many, -1)[-len(theirs) :], weighted.predict_proba(theirs, -1), atol=0.02
    )


def test_a_speaker_who_needs_a_careful_solver_is_classified_with_the_rest():
    rng = np.random.default_rng(0)
    model = jemap.Model(random_prior(rng, 5, 2, "singular"), range(5), scoring="table")
    counts = np.array([[1.0] * 5, [1e9, 1, 0.1, 2, 0.1], [2, 1, 3, 1, 1]])
    x = (draw_sums(rng, model.prior, counts) / counts[..., None]).reshape(-1, 2)
    labels, speakers = np.tile(np.arange(5), 3), np.repeat(np.arange(3), 5)
    profiles = model.adapt(x, labels, speakers, counts.ravel())
    live = [
        profiles.live(int(speaker)).predict_proba(token) for token, speaker in zip(x, speakers, strict=True)
    ]
    np.testing.assert_allclose(profiles.predict_proba(x, speakers), live, atol=1e-4)
    profiles.update(x, None, speakers)
    np.testing.assert_allclose(profiles.counts.sum(1), counts.sum(1) + 5, rtol=1e-12, atol=1e-6)


def test_only_the_default_fit_scores_by_the_table_and_keeps_to_it(tmp_path):
    _, *tokens = crowd("dense", "exact")
    model = jemap.fit(*tokens)
    model.save(tmp_path / "model.jemap")
    copies = (
        jemap.load(tmp_path / "model.jemap"),
        pickle.loads(pickle.dumps(model)),
        model.with_class_probs("equal"),
    )
    assert {copy.scoring for copy in (model, *copies)} == {"table"}
    assert (
        jemap.fit(*tokens, hyperprior=None).scoring == jemap.Model(model.prior, range(5)).scoring == "exact"
    )


@pytest.mark.parametrize("scoring", RULES)
def test_probabilities_follow_bayes_rule_and_are_never_nan(scoring):
    def model(noise):
        prior = jemap.Prior.dense([[0.0], [2.0], [5.0]], np.zeros((3, 3)), np.full((3, 1, 1), noise))
        return jemap.Model(prior, range(3), [0.25, 0.75, 0], scoring=scoring)

    np.testing.assert_allclose(model(1).predict_proba([[1.0], [1e6]]), [[0.25, 0.75, 0], [0, 1, 0]])
    for call in model(1e-200).predict, lambda x: model(1e-200).adapt(x, None, "a"):
        with pytest.raises(JemapError, match=r"too far|million standard deviations"):
            call([[1e100]])
