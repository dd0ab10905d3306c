import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.path import Path
from matplotlib.text import Text
from typer.testing import CliRunner

import jemap
from jemap import JemapError, plots
from jemap.cli.app import app
from jemap.evaluation import Evaluation, metrics
from jemap.tables.tokens import Columns

matplotlib.use("agg")

CLASSES = ["$\\x$", "ə", "_i"]  # the first is not even a valid formula
SPEAKER = "$\\y$"
random = np.random.default_rng(0)
mean = np.log([[300, 2300], [500, 1500], [700, 1100]])
loadings = random.normal(0, 0.1, (3, 2, 2))
noise = np.tile(0.002 * np.array([[1, 0.5], [0.5, 2]]), (3, 1, 1))
cov = loadings.reshape(6, 2) @ loadings.reshape(6, 2).T + 0.003 * np.eye(6)
PRIORS = {
    "dense": jemap.Prior.dense(mean, cov, noise),
    "factor": jemap.Prior.factor(mean, loadings, np.tile(0.003 * np.eye(2), (3, 1, 1)), noise),
}


def model(form="dense", features=("F1", "F2")):
    return jemap.Model(PRIORS[form], CLASSES, columns=Columns(features, ("speaker",), "label"), scale="log")


def profiles(**options):
    return model(**options).adapt([[330, 2500]], CLASSES[:1], SPEAKER)


def texts(figure):
    figure.canvas.draw()
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_a_vowel_chart_has_f2_leftwards_and_f1_downwards_and_names_as_typed():
    figure = plots.adaptation(profiles(), SPEAKER, [[330, 2500]], CLASSES[:1])
    left, right = figure.axes
    assert (left.get_xlabel(), left.get_ylabel()) == ("F2", "F1")
    assert right.xaxis_inverted() and right.yaxis_inverted()
    assert {*CLASSES, f"After: speaker {SPEAKER}, from 1 token"} <= set(texts(figure))
    np.testing.assert_allclose(right.collections[0].get_offsets(), [[2500, 330]])
    assert not plots.adaptation(profiles(features=("a", "b")), SPEAKER).axes[0].xaxis_inverted()


def test_ellipses_hold_their_share_of_tokens_in_hertz():
    adapted = profiles()
    left, right = plots.adaptation(adapted, SPEAKER).axes
    for axes, centre, spread in [
        (left, mean[1], cov[2:4, 2:4]),
        (right, adapted.means[0, 1], adapted.variances[0, 1]),
    ]:
        tokens = np.exp(np.random.default_rng(0).multivariate_normal(centre, spread + noise[1], 20_000))
        assert Path(axes.patches[1].get_xy()).contains_points(tokens[:, ::-1]).mean() == pytest.approx(
            0.8, abs=0.01
        )


def test_one_feature_gives_bell_curves_about_the_means():
    adapted = profiles()
    right = plots.adaptation(adapted, SPEAKER, features=["f1"], classes=["ə"]).axes[1]
    (bell,) = (patch.get_xy() for patch in right.patches)
    assert bell[bell[:, 1].argmax(), 0] == pytest.approx(np.exp(adapted.means[0, 1, 0]), rel=0.01)


@pytest.mark.parametrize("form", PRIORS)
def test_correlations_are_those_of_speakers_drawn_from_the_prior(form):
    means = np.random.default_rng(0).multivariate_normal(np.zeros(6), cov, 100_000).reshape(-1, 3, 2)
    whitened = means @ np.linalg.cholesky(np.linalg.inv(noise[0]))
    for feature, draws in [("f2", means[..., 1].T), (None, np.vstack(whitened.T.mT).T)]:
        figure = plots.correlations(model(form), feature)
        assert set(CLASSES) <= set(texts(figure))
        order = [CLASSES.index(label.get_text()) for label in figure.axes[0].get_yticklabels()]
        np.testing.assert_allclose(figure.axes[0].images[0].get_array(), np.corrcoef(draws[order]), atol=0.01)


def test_what_cannot_be_drawn_is_named():
    for options, cause in [({"features": ["f3"]}, "no feature 'f3'"), ({"classes": ["u"]}, "no class 'u'")]:
        with pytest.raises(JemapError, match=cause):
            plots.adaptation(profiles(), SPEAKER, **options)
    with pytest.raises(JemapError, match="speaker 'nobody'"):
        plots.adaptation(profiles(), "nobody")


@pytest.fixture
def result():
    def scores(**errors):
        outcomes = {
            method: metrics.Outcome(
                np.arange(100) % 7, np.arange(100) < n, np.linspace(0.5, 1, 100), *np.ones((2, 100))
            )
            for method, n in errors.items()
        }
        return {method: metrics.score(outcome, outcomes["none"]) for method, outcome in outcomes.items()}

    enrolment = {1: scores(none=20, emap=15), 2: scores(none=20, emap=10)}
    return Evaluation(7, 200, 3, 2, 5, {}, enrolment[1], enrolment[2], {}, {}, {}, enrolment, ())


def test_curves_show_the_evaluation(result):
    left, right, reliability = plots.curves(result).axes
    np.testing.assert_allclose(
        reliability.lines[-1].get_xydata()[[0, -1]], [[54.8, 50], [95.2, 100]], atol=0.1
    )
    np.testing.assert_allclose(left.lines[-1].get_xydata(), [[1, 15], [2, 10]])
    np.testing.assert_allclose(right.lines[-1].get_xydata()[[0, -1]], [[0, 15], [30, 0]])


def test_the_command_draws_what_it_is_given(result, tmp_path, monkeypatch):
    def drawn(*arguments):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            run = CliRunner().invoke(app, ["plot", *arguments, "-o", "out.svg"], catch_exceptions=False)
        return run.stderr if run.exit_code else (tmp_path / "out.svg").read_text(encoding="utf-8")

    monkeypatch.chdir(tmp_path)
    model().save("model.jemap")
    profiles().save("profiles.jemap")
    (tmp_path / "result.json").write_text(result.to_json())
    (tmp_path / "other.json").write_text("{}")
    (tmp_path / "t.csv").write_text(f"speaker,label,F1,F2\n{SPEAKER},ə,500,1500\n", encoding="utf-8")

    assert "move together: F2" in drawn("model.jemap", "--features", "f2")
    assert f"speaker {SPEAKER}, from 1 token" in drawn("profiles.jemap")
    assert "speaker's tokens" in drawn("profiles.jemap", "--speaker", SPEAKER, "--tokens", "t.csv")
    assert "Unsaid classes, with rejection" in drawn("result.json")
    assert "'nobody'" in drawn("profiles.jemap", "--speaker", "nobody")
    assert "holds no speakers" in drawn("model.jemap", "--speaker", SPEAKER)
    assert "other.json: this is not" in drawn("other.json")
