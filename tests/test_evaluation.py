import json

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import jemap
from jemap import JemapError, evaluation
from jemap.cli.app import app
from jemap.evaluation import Evaluation, metrics, protocol
from jemap.evaluation.sample import as_sample
from jemap.evaluation.trials import run


def corpus(speakers=30, repeats=3, seed=0):
    """Four classes in two features, which each speaker moves together; the rows are shuffled."""
    random = np.random.default_rng(seed)
    centres = 2.0 * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    means = centres + random.normal(0, 0.8, (speakers, 1, 2)) + random.normal(0, 0.2, (speakers, 4, 2))
    owners, labels = np.divmod(random.permutation(np.arange(speakers * 4).repeat(repeats)), 4)
    return means[owners, labels] + random.normal(0, 0.4, (len(owners), 2)), labels + 8, owners


def ragged(seed):
    random = np.random.default_rng(seed)
    return random.integers(5, size=400), random.permutation(np.arange(400) % 12)


@pytest.fixture(scope="module")
def result():
    return jemap.evaluate(*corpus(), class_probs="equal")


def test_errors_are_those_of_the_protocol_written_out(result):
    x, labels, speakers = corpus()
    ids, classes = sorted(set(speakers), key=str), sorted(set(labels), key=str)  # 10 comes before 8
    cells = list(zip(speakers, labels, strict=True))
    first = np.array([cells.index(cell) == row for row, cell in enumerate(cells)])
    even = np.isin(labels, classes[::2])
    wrong = {name: np.zeros(len(x), bool) for name in ("none", "one_token", "unsaid", "unlabelled")}
    for fold in range(5):
        held = np.isin(speakers, ids[fold::5])
        names = labels.astype(str)
        model = jemap.fit(x[~held], names[~held], speakers[~held], class_probs="equal")
        wrong["none"][held] = model.predict(x[held]) != names[held]
        for name, enrol, test in [
            ("one_token", held & first, held & ~first),
            ("unsaid", held & first & even, held & ~even),
            ("unsaid", held & first & ~even, held & even),
            ("unlabelled", held, held),
        ]:
            profiles = model.adapt(x[enrol], None if name == "unlabelled" else names[enrol], speakers[enrol])
            wrong[name][test] = profiles.predict(x[test], speakers[test]) != names[test]

    assert result.one_token["emap"].error == pytest.approx(wrong["one_token"][~first].mean())
    assert result.one_token["none"].error == pytest.approx(wrong["none"][~first].mean())
    assert result.unsaid["emap"].error == pytest.approx(wrong["unsaid"].mean())
    assert result.unlabelled["emap"].error == pytest.approx(wrong["unlabelled"].mean())
    change = np.bincount(speakers, wrong["unsaid"]) - np.bincount(speakers, wrong["none"])
    assert result.unsaid["emap"].speakers_worse == pytest.approx(np.mean(change > 0))
    assert result.unsaid["emap"].speakers_better == pytest.approx(np.mean(change < 0))


def test_methods_that_tie_classes_together_win_where_classes_move_together(result):
    for method in ("shift", "eigenvoices", "emap"):
        assert result.unsaid[method].error < 0.6 * result.unsaid["map"].error
    assert 0.85 < result.unsaid["emap"].coverage < 0.95
    assert list(result.enrolment) == [1, 2, 4, 6]
    assert (
        result.enrolment[6]["emap"].error
        < result.enrolment[1]["emap"].error
        < result.enrolment[1]["none"].error
    )


def test_coverage_counts_coordinates_inside_the_predictive_intervals():
    x, labels, speakers = corpus()
    sample = as_sample(x, labels, speakers)
    model = jemap.fit(*sample.tokens(sample.owners >= 6))
    enrol, test = (sample.owners < 3) & (sample.labels == 0), (sample.owners < 6) & (sample.labels > 0)
    outcome = run(model, sample, protocol.Trial(enrol, test, check_intervals=True))

    means, variances = model.adapt(*sample.tokens(enrol)).posterior(sample.owners[test])
    cells = np.arange(test.sum()), sample.labels[test]
    spread = np.sqrt(np.einsum("ndd->nd", (variances + model.prior.noise)[cells]))
    low, high = stats.norm.interval(0.9, means[cells], spread)
    np.testing.assert_allclose(outcome.inside, ((low < x[test]) & (x[test] < high)).mean(axis=1))


def test_one_token_a_cell_and_a_class_that_one_fold_lacks():
    x, labels, speakers = corpus(repeats=1)
    x, labels, speakers = np.vstack([x, [9, 9]]), np.append(labels, 99), np.append(speakers, 0)
    probabilities = dict.fromkeys([8, 9, 10, 11, 99], 1)
    result = jemap.evaluate(x, labels, speakers, methods=[], folds=2, class_probs=probabilities)
    assert result.one_token == {}
    assert result.unsaid["emap"].tested == len(x)
    assert 0 < result.unsaid["emap"].error < result.unsaid["none"].error
    assert "no training tokens of 99" in str(result)


def test_three_speakers_make_three_folds():
    result = jemap.evaluate(*corpus(speakers=3), methods=[])
    assert result.folds == 3
    assert result.one_token["emap"].error_high > result.one_token["emap"].error + 0.05


def test_a_large_corpus_is_sampled_unless_wanted_whole(monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_SPEAKERS", 20)
    monkeypatch.setattr(evaluation, "MOST_TOKENS", 200)
    sampled = jemap.evaluate(*corpus(), methods=[], folds=2)
    assert (sampled.speakers, sampled.tokens) == (20, 160)
    assert "sample of the 30 speakers and 360 tokens" in sampled.notes[0]
    assert jemap.evaluate(*corpus(), methods=[], folds=2, whole=True).tokens == 360


def test_a_sample_keeps_the_frequencies_of_the_classes():
    labels, owners = np.tile(np.repeat([0, 1], [90, 10]), 5), np.arange(5).repeat(100)
    kept = protocol.sample(labels, owners, most_speakers=4, most_tokens=200)
    assert np.bincount(labels[kept]).tolist() == [180, 20]


def test_bad_input_names_its_cause():
    x, labels, speakers = corpus()
    with pytest.raises(JemapError, match="3 or more speakers, not 2"):
        jemap.evaluate(x, labels, speakers % 2)
    with pytest.raises(JemapError, match="unknown method 'mllr'"):
        jemap.evaluate(x, labels, speakers, methods=["mllr"])
    with pytest.raises(JemapError, match="2 folds"):
        jemap.evaluate(x, labels, speakers, folds=1)
    x[200, 1] = np.inf
    with pytest.raises(JemapError, match="row 200"):
        jemap.evaluate(x, labels, speakers)


@pytest.mark.parametrize("seed", range(3))
def test_enrolment_goes_round_the_classes_and_never_meets_the_test(seed):
    labels, owners = ragged(seed)
    trials = protocol.growing_enrolment(labels, owners)
    for size, trial in trials.items():
        assert not (trial.enrol & trial.test).any()
        np.testing.assert_array_equal(trial.test, trials[1].test)
        for owner in range(12):
            said = labels[trial.enrol & (owners == owner)]
            assert len(said) == size
            assert len(set(said)) == min(size, len(set(labels[owners == owner])))


def test_intervals_hold_the_true_error_when_speakers_differ():
    random = np.random.default_rng(0)
    tested, held = random.integers(10, 60, size=40), 0
    for _ in range(4000):
        low, high = metrics.error_interval(random.binomial(tested, random.beta(1, 4, size=40)), tested)
        held += low < 0.2 < high
    assert 0.87 < held / 4000 < 0.93
    low, high = metrics.error_interval(np.zeros(40), tested)
    assert low == 0 < high < 0.01


def test_calibration_error_sees_overconfidence():
    random = np.random.default_rng(0)
    confidence = random.uniform(0.4, 1, 100_000)
    luck = random.random(100_000)
    for excess in (0, 0.2):
        wrong = luck > confidence - excess
        outcome = metrics.Outcome(np.arange(len(luck)) % 9, wrong, confidence, luck, luck)
        found = metrics.score(outcome, outcome)
        assert found.calibration_error == pytest.approx(excess, abs=0.01)
        gaps = [band.confidence - band.accuracy for band in found.reliability]
        assert gaps == pytest.approx([excess] * 6, abs=0.02)


def test_a_rejection_cost_rejects_its_share():
    random = np.random.default_rng(0)
    confidence = random.uniform(0.4, 1, 1000)
    wrong = random.random(1000) > confidence
    for row in metrics.rejection_curve(wrong, confidence):
        kept = 1 - confidence <= row.cost
        assert (1 - kept.mean(), wrong[kept].mean()) == pytest.approx((row.rejected, row.error))


def test_json_round_trip(result):
    assert Evaluation.from_json(result.to_json()) == result
    with pytest.raises(JemapError, match="jemap evaluate --json"):
        Evaluation.from_json("[]")


def test_the_command_gives_the_same_figures(result, tmp_path):
    x, labels, speakers = corpus()
    rows = (f"{s},{k},{a},{b}" for s, k, (a, b) in zip(speakers, labels, x, strict=True))
    (tmp_path / "t.csv").write_text("\n".join(["speaker,label,a,b", *rows]))
    command = ["evaluate", str(tmp_path / "t.csv"), "--class-probs", "equal", "--methods", "map"]
    figures = json.loads(CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False).stdout)
    assert list(figures["unsaid"]) == ["none", "map", "emap"]
    assert figures["unsaid"]["map"]["error"] == result.unsaid["map"].error
    assert figures["enrolment"]["4"]["emap"]["error"] == result.enrolment[4]["emap"].error


@pytest.mark.parametrize("name", ["hillenbrand", "quakebox", "myo_emg"])
def test_emap_beats_classical_map_on_real_speakers_unsaid_classes(name, shared):
    command = ["evaluate", str(shared / "data" / f"{name}.csv"), "--methods", "map", "--folds", "2", "--json"]
    unsaid = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)["unsaid"]
    assert unsaid["emap"]["error_high"] < unsaid["map"]["error"]


def test_the_tables_show_percentages(result):
    unsaid = str(result).split("Unsaid classes")[1].split("\n\n")[0]
    assert unsaid.splitlines()[-1].split()[:2] == ["EMAP", f"{100 * result.unsaid['emap'].error:.2f}"]


def test_the_demo_credits_its_data_and_shows_a_gain():
    output = CliRunner().invoke(app, ["demo"], catch_exceptions=False).stdout
    assert "Peterson & Barney (1952)" in output
    assert "speakers a second" in output
    row = next(line for line in output.splitlines() if "other five vowels" in line)
    none, classical, emap = (float(cell.rstrip("%")) for cell in row.split()[-3:])
    assert emap < min(none, classical)
