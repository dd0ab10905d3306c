"""The fit, against lme4, an independent optimiser, and corpora drawn from known priors."""

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.csv
import pytest
import scipy.optimize
from oracle import draw_tokens, full_cov, random_prior, token_log_likelihood

import jemap
from jemap import JemapError, Prior
from jemap.learn.optimise import minimise
from jemap.training import fit_batches


def fit_with(tokens, **settings):
    """A fit that changes its method at a size that a test can afford."""
    x, labels, speakers = tokens
    return fit_batches(
        lambda: [jemap.Tokens(x, pyarrow.array(labels), pyarrow.array(speakers))], jemap.Columns(), **settings
    )


def corpus(speakers, classes=3, features=2, mean_count=3.0, form="dense", seed=0, rank=3):
    """The true prior, then training tokens, then tokens of as many as 300 other speakers."""
    rng = np.random.default_rng(seed)
    prior = random_prior(rng, classes, features, form, rank)
    return prior, *(draw_tokens(rng, prior, rng.poisson(mean_count, (p, classes))) for p in (speakers, 300))


def true_model(prior):
    return jemap.Model(prior, list(range(len(prior.mean))))


def unsaid_error(model, x, labels, speakers):
    said = labels % 2 == 0
    profiles = model.adapt(x[said], labels[said], speakers[said])
    return np.mean(profiles.predict(x[~said], speakers[~said]) != labels[~said])


def test_the_log_likelihood_is_that_of_the_stacked_tokens():
    for form in ("dense", "factor"):
        prior, tokens, _ = corpus(12, form=form)
        assert true_model(prior).log_likelihood(*tokens) == pytest.approx(
            token_log_likelihood(prior, *tokens), abs=1e-7
        )


def test_quakebox_reaches_lme4(shared):
    table = pyarrow.csv.read_csv(shared / "data" / "quakebox.csv")
    tokens = table.select(["f1"]), table["label"], table["speaker"]
    model = jemap.fit(*tokens, hyperprior=None, noise="tied")
    assert model.report.converged
    assert model.log_likelihood(*tokens) == pytest.approx(-144407.9793, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "speakers", "count"), [("tied", 25, 1.0), ("class", 25, 3.0), ("tied", 3, 4.0)]
)
def test_plain_maximum_likelihood_cannot_be_bettered(kind, speakers, count):
    """Three speakers put the maximum on the boundary, where S0 is singular."""
    _, tokens, _ = corpus(speakers, features=1, mean_count=count)
    model = jemap.fit(*tokens, hyperprior=None, noise=kind)
    unit = tokens[0].std()

    def loss(v):
        root, variances = unit * v[3:12].reshape(3, 3), (unit * v[12:] * np.ones(3)) ** 2
        return -token_log_likelihood(
            Prior(unit * v[:3, None], variances.reshape(3, 1, 1), root @ root.T), *tokens
        )

    start = [
        *model.prior.mean.ravel() / unit,
        *0.3 * np.eye(3).ravel(),
        *[0.3] * (1 if kind == "tied" else 3),
    ]
    best = -scipy.optimize.minimize(loss, start, method="BFGS", options={"gtol": 1e-3}).fun
    assert model.report.converged
    assert model.log_likelihood(*tokens) == pytest.approx(best, abs=2e-3)


def test_a_fit_in_many_dimensions_has_no_slope_left():
    """Above 48 dimensions the inverse is taken in blocks. Small steps in μ0, S0 or S_k must lower the likelihood."""
    _, tokens, _ = corpus(100, classes=10, features=5, mean_count=2)
    model, rng = jemap.fit(*tokens, hyperprior=None), np.random.default_rng(0)
    best = token_log_likelihood(model.prior, *tokens)
    assert model.report.converged
    for name in ("mean", "cov", "noise"):
        part = getattr(model.prior, name)
        turn = 1 + 1e-3 * rng.normal(size=part.shape[:2] if name != "cov" else len(part))
        for scale in turn, 1 / turn:
            moved = part * scale if name == "mean" else part * scale[..., None] * scale[..., None, :]
            assert token_log_likelihood(model.prior._replace(**{name: moved}), *tokens) < best + 1e-3


def test_a_large_corpus_gives_back_its_prior():
    prior, tokens, _ = corpus(4000)
    model = jemap.fit(*tokens)
    deviation = np.sqrt(prior.cov.diagonal())
    assert model.report.converged
    assert np.abs((model.prior.mean - prior.mean).ravel() / deviation).max() < 0.07
    assert np.abs((model.prior.cov - prior.cov) / np.outer(deviation, deviation)).max() < 0.1
    np.testing.assert_allclose(
        np.linalg.diagonal(model.prior.noise), np.linalg.diagonal(prior.noise), rtol=0.08
    )


def test_the_hyperprior_generalises_from_a_dozen_speakers():
    _, tokens, unseen = corpus(12, classes=6, features=3)
    default, plain = (jemap.fit(*tokens, hyperprior=h).log_likelihood(*unseen) for h in ("auto", None))
    assert default > plain + 300
    assert jemap.fit(*tokens, hyperprior=25).report.strength == 25


def test_the_fit_does_not_depend_on_units_or_row_order_or_ids():
    _, (x, labels, speakers), _ = corpus(40)
    order, scale, offset = (
        np.random.default_rng(0).permutation(len(x)),
        np.array([1e5, 1e-4]),
        np.array([1e8, 3]),
    )
    one, other = (
        jemap.fit(x, labels, speakers),
        jemap.fit((x * scale + offset)[order], labels[order], 77 * speakers[order] % 41),
    )
    np.testing.assert_allclose(other.predict_proba(x * scale + offset), one.predict_proba(x), atol=1e-5)


@pytest.mark.parametrize("speakers", [2, 3, 5, 6])
def test_very_few_speakers_give_a_usable_prior(speakers):
    _, tokens, unseen = corpus(speakers)
    assert np.isfinite(jemap.fit(*tokens).log_likelihood(*unseen))


def test_one_speaker_is_refused():
    with pytest.raises(JemapError, match="at least 2 speakers"):
        jemap.fit(*corpus(1)[1])


@pytest.mark.parametrize(
    "option", [{"hyperprior": -1}, {"hyperprior": "yes"}, {"noise": "full"}, {"structure": "x"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(JemapError, match=f"{next(iter(option))} must be"):
        jemap.fit(*corpus(5)[1], **option)


def test_a_class_said_once_gets_a_wide_prior():
    prior, (x, labels, speakers), _ = corpus(60)
    kept = (labels != 2) | (np.arange(len(x)) == np.argmax(labels == 2))
    fitted = jemap.fit(x[kept], labels[kept], speakers[kept]).prior
    miss = fitted.mean[2] - prior.mean[2]
    assert miss @ np.linalg.solve(fitted.blocks[2], miss) < 9
    assert (np.linalg.diagonal(fitted.blocks[2]) > 0.5 * np.linalg.diagonal(prior.blocks[2])).all()


@pytest.mark.parametrize("distance", [10, 1e9])
def test_wild_tokens_are_left_out(distance):
    _, (x, labels, speakers), unseen = corpus(150, classes=6, features=3)
    rng = np.random.default_rng(1)
    spoiled = x + (rng.random((len(x), 1)) < 0.01) * distance * x.std(0) * rng.choice([-1, 1], x.shape)
    clean, robust = jemap.fit(x, labels, speakers), jemap.fit(spoiled, labels, speakers)
    assert not clean.report.notes and "left out" in robust.report.notes[0]
    assert robust.log_likelihood(*unseen) > clean.log_likelihood(*unseen) - 0.01 * len(unseen[0])


def test_a_broad_class_is_not_taken_for_outliers():
    rng = np.random.default_rng(0)
    prior = Prior(
        rng.normal(size=(6, 3)), np.eye(3) * np.array([1, 1, 1, 1, 1, 100])[:, None, None], np.eye(18)
    )
    fitted = jemap.fit(*draw_tokens(rng, prior, np.full((100, 6), 8))).prior
    assert np.linalg.diagonal(fitted.noise[5]) == pytest.approx(100, rel=0.2)


def test_wide_features_are_projected_with_little_loss():
    rng = np.random.default_rng(0)
    prior = Prior(
        rng.normal(size=(6, 3)), np.tile(np.eye(3), (6, 1, 1)) / 4, np.kron(0.1 * np.eye(6) + 1, np.eye(3))
    )
    (x, *names), (new_x, *new_names) = (draw_tokens(rng, prior, np.full((100, 6), 4)) for _ in range(2))
    mixing = rng.normal(size=(3, 200))
    wide, new_wide = (a @ mixing + rng.normal(size=(len(a), 200)) for a in (x, new_x))
    model = jemap.fit(wide, *names)
    assert model.projection.shape[0] == 200 and model.prior.mean.shape[1] <= 64
    assert (
        unsaid_error(model, new_wide, *new_names) < unsaid_error(true_model(prior), new_x, *new_names) + 0.04
    )


@pytest.mark.parametrize("mean_count", [0.5, 3])
def test_the_factor_form_is_fitted_directly(mean_count):
    prior, tokens, unseen = corpus(400, classes=24, features=4, mean_count=mean_count, form="factor", rank=6)
    model = fit_with(tokens, max_dense=50)
    truth, found, classical = (
        m.log_likelihood(*unseen) for m in (true_model(prior), model, jemap.fit(*tokens, structure="map"))
    )
    assert model.prior.cov is None and model.report.converged
    assert found - classical > 0.75 * (truth - classical)
    with pytest.raises(JemapError, match="factor form"):
        fit_with(tokens, max_dense=50, hyperprior=None)


@pytest.mark.parametrize(("form", "is_dense"), [("eigenvoices", False), ("full rank", True)])
def test_held_out_speakers_choose_between_dense_and_factor(form, is_dense):
    _, tokens, _ = corpus(500, classes=6, features=3, form="eigenvoices", rank=18 if is_dense else 2)
    assert (fit_with(tokens, dense_is_cheap=0, ranks=(2, 3, 4)).prior.cov is not None) == is_dense


def test_the_baselines_have_their_structure():
    _, tokens, _ = corpus(100)
    classical, shift, voices = (
        jemap.fit(*tokens, structure=s).prior for s in ("map", "shift", "eigenvoices")
    )
    assert not full_cov(classical)[:2, 2:].any() and full_cov(classical)[:2, :2].all()
    np.testing.assert_allclose(full_cov(shift)[:2, 2:4], full_cov(shift)[2:4, 4:])
    assert not voices.residual.any() and voices.loadings.any()


@pytest.mark.parametrize("mean_count", [0.3, 3])
def test_mini_batches_gain_most_of_what_full_passes_do(mean_count):
    _, tokens, unseen = corpus(6000, classes=6, features=3, mean_count=mean_count)
    full = jemap.fit(*tokens).log_likelihood(*unseen)
    stages = []
    batched = fit_with(tokens, full_pass_flops=0, pilot_speakers=600, progress=stages.append).log_likelihood(
        *unseen
    )
    assert any("mini-batches" in stage for stage in stages)
    pilot = jemap.fit(*(part[tokens[2] < 600] for part in tokens)).log_likelihood(*unseen)
    assert batched - pilot > 0.85 * (full - pilot) > 0


def test_unlabelled_tokens_help():
    rng = np.random.default_rng(0)
    prior = Prior(
        1.5 * rng.normal(size=(6, 3)),
        np.tile(np.eye(3), (6, 1, 1)) / 8,
        np.kron(0.03 * np.eye(6) + 1, np.eye(3)),
    )
    x, labels, speakers = draw_tokens(rng, prior, np.full((100, 6), 6))
    model = true_model(prior)
    before, after = model.predict(x), model.adapt(x, None, speakers).predict(x, speakers)
    assert np.mean(after != labels) < np.mean(before != labels) / 3


@pytest.mark.parametrize("name", ["peterson_barney", "hillenbrand", "quakebox", "myo_emg"])
def test_real_unsaid_classes_beat_classical_map(shared, name):
    table = pyarrow.csv.read_csv(shared / "data" / f"{name}.csv").drop_null()
    x = np.column_stack([column.to_numpy() for column in table.columns[2:]])
    speakers, labels = (np.unique(column.to_pylist(), return_inverse=True)[1] for column in table.columns[:2])
    held = speakers % 3 == 0
    emap, classical = (
        unsaid_error(
            jemap.fit(x[~held], labels[~held], speakers[~held], structure=s),
            x[held],
            labels[held],
            speakers[held],
        )
        for s in ("full", "map")
    )
    assert emap < 0.9 * classical


def test_copied_rows_are_not_taken_for_noiseless_repeats():
    rng = np.random.default_rng(0)
    tokens = draw_tokens(rng, random_prior(rng, 3, 2), np.ones((40, 3)))
    once, twice = jemap.fit(*tokens), jemap.fit(*(np.concatenate([part, part]) for part in tokens))
    assert "assumed" in twice.report.notes[-1]
    np.testing.assert_allclose(
        np.linalg.diagonal(twice.prior.noise), np.linalg.diagonal(once.prior.noise), rtol=0.2
    )


@pytest.mark.parametrize("share", [0.02, 0.07, 0.3])
def test_the_rare_value_of_a_sparse_feature_is_no_outlier(share):
    _, (x, labels, speakers), _ = corpus(60)
    sparse = x * (np.random.default_rng(0).random(x.shape) < share)
    for features in sparse, 1.0 * (sparse[:, :1] != 0):
        model = jemap.fit(features, labels, speakers)
        assert model.projection is None
        assert share > 0.25 or not model.report.notes


def test_many_copies_of_few_distinct_tokens():
    rng = np.random.default_rng(0)
    labels, speakers = rng.integers(2, size=10**6), rng.integers(3, size=10**6)
    model = jemap.fit(rng.random((10**6, 2)) < 0.2 + 0.6 * labels[:, None], labels, speakers)
    np.testing.assert_allclose(model.prior.mean, [[0.2, 0.2], [0.8, 0.8]], atol=0.01)


def test_a_sentinel_row_costs_no_feature():
    _, (x, labels, speakers), _ = corpus(5)
    clean = jemap.fit(x[1:], labels[1:], speakers[1:])
    x[0] = -99999999
    model = jemap.fit(x, labels, speakers)
    assert model.projection is None and jemap.fit(x, labels, speakers, hyperprior=None).projection is None
    np.testing.assert_allclose(model.prior.mean, clean.prior.mean, rtol=0.02)


def test_wide_features_with_one_token_a_class():
    x = np.random.default_rng(0).normal(size=(3, 100))
    assert np.isfinite(jemap.fit(x, [0, 1, 2], [0, 1, 2]).predict_proba(x)).all()


def test_the_optimiser_backs_off_from_a_singular_matrix():
    def objective(point):  # NaN below −1, where the first step lands
        return 10 * point.sum() - 2 * jnp.log(jnp.linalg.cholesky(jnp.diag(1 + point)).diagonal()).sum()

    with jax.enable_x64(True):
        found = jax.tree.map(np.asarray, minimise(objective, jnp.zeros(2), 1e-12, 100))
        hopeless = minimise(objective, jnp.full(2, -2.0), 1e-12, 100)
        assert not hopeless.converged and not np.isfinite(hopeless.value)
    assert found.converged and found.point == pytest.approx([-0.9, -0.9], abs=1e-5)
