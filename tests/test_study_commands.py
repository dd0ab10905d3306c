"""A study from the command line: covariates, missing cells, tracks and pictures."""

import numpy as np
import pandas as pd
import pytest
from commands import column, refused, run, table
from matplotlib import pyplot
from test_studies import FORMANTS, study

import jemap
from jemap import plots
from jemap.io.choosing import Selection
from jemap.io.tables import Tables

TIMES = [20, 50, 80]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def test_the_commands_do_what_python_does():
    tokens = study(0, 30, 6, words=3, share=0.3)[0].round(3)
    tokens = tokens.assign(
        F3=tokens.F3.where(tokens.speaker > 0), gender=np.where(tokens.speaker % 2, "$F$", "M")
    )
    tokens.to_csv("t.csv", index=False, sep=";", decimal=",", na_rep="NA")
    said = run("fit", "t.csv", "--covariates", "yob,following", "-o", "m.jemap").stderr
    assert "word: word" in said and "--covariates yob,following,gender" in said and "F3 in 18" in said
    run("adapt", "m.jemap", "t.csv", "-o", "p.jemap")
    model = jemap.fit(
        tokens[[*FORMANTS, "word"]], tokens.vowel, tokens.speaker, covariates=tokens[["yob", "following"]]
    )
    profiles = model.adapt(tokens, tokens.vowel, tokens.speaker)
    for command, expected, name in [
        (["effects"], model.effects(), "high"),
        (["export", "--normalise", "lobanov"], profiles.to_frame("lobanov"), "F3_low"),
        (["compare", "LOT", "KIT"], profiles.compare("LOT", "KIT"), "distance"),
    ]:
        for _ in range(2):  # and each replaces its own output
            run(command[0], "p.jemap", *command[1:], "-o", "out.csv")
        found = pd.read_csv("out.csv")
        assert found.columns.tolist() == expected.columns.tolist()
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)
    probabilities = column(table("classify", "p.jemap", "t.csv"), "probability")
    np.testing.assert_allclose(
        probabilities, profiles.predict_proba(tokens, tokens.speaker).max(1), atol=1e-4
    )

    tokens.assign(following="z").to_csv("z.csv", index=False)
    assert "never saw following 'z'" in run("classify", "p.jemap", "z.csv").stderr
    assert "'FOOT'" in refused("compare", "p.jemap", "LOT", "FOOT")
    assert "'following' is not among" in refused(
        "plot", "p.jemap", "--over", "following", "--classes", "KIT", "-o", "a.png"
    )
    run("plot", "p.jemap", "--pair", "LOT,THOUGHT", "--over", "yob", "-o", "a.png")
    dots = plots.change(profiles, "KIT", "yob").axes[0].collections[1].get_offsets()
    np.testing.assert_allclose(dots, profiles.to_frame().query("label == 'KIT'")[["yob", "F1"]])


def test_a_covariates_kind_does_not_depend_on_the_first_file(tmp_path):
    tokens = study(0, 12, 3)[0].drop(columns=["word", "following"])
    for speaker, rows in tokens.assign(
        yob=tokens.yob.where(tokens.speaker > 0), site=tokens.speaker % 3
    ).groupby("speaker"):
        rows.to_csv(f"{speaker:02}.csv", index=False)
    said = run("fit", tmp_path, "--covariates", "yob,site:factor", "-o", "m.jemap").stderr
    assert "Covariates of speakers: yob (numeric), site (3 levels)." in said


def tracks():
    """Wide, and with a row for each time point."""
    tokens = study(1, 12, 4)[0][["speaker", "vowel", "F1", "F2"]].sort_values(
        ["speaker", "vowel"], ignore_index=True
    )
    noise = 0.2 * np.random.default_rng(0).normal(size=(3, len(tokens)))
    long = pd.concat(
        [
            tokens.assign(F1=tokens.F1 + wiggle, F2=tokens.F2 - wiggle**2, percent=time, token=tokens.index)
            for time, wiggle in zip(TIMES, noise, strict=True)
        ]
    )
    return long.pivot(index="token", columns="percent", values=["F1", "F2"]).to_numpy(
        copy=True
    ), long.sort_index(kind="stable")


def read(path, **options):
    source = Tables([path], Selection(**options))
    return source.columns.features, np.concatenate([batch.x for batch in source.tokens()])


@pytest.mark.parametrize("form", ["runs", "shuffled", "unnamed", "a lost row"])
def test_time_points_become_one_token_and_are_never_read_as_several_unasked(form):
    wide, long = tracks()
    time = "where" if form == "unnamed" else "percent"
    if form == "a lost row":
        long, wide[0, [2, 5]] = long.query("token > 0 or percent < 80"), np.nan
    long = long.sample(frac=1, random_state=0) if form == "shuffled" else long.drop(columns="token")
    long.rename(columns={"percent": time}).to_csv("t.csv", index=False)
    assert f"--time {time}" in refused("fit", "t.csv", "-o", "m.jemap")
    names, x = read("t.csv", time=time)
    assert names == ("F1@20", "F1@50", "F1@80", "F2@20", "F2@50", "F2@80")
    np.testing.assert_allclose(x[x[:, 0].argsort()], wide[wide[:, 0].argsort()])
    assert len(read("t.csv", time="none")[1]) == len(long)


def test_tracks_of_unequal_lengths_are_interpolated():
    rows = [
        ("ann", "a", n, 3 * n + 0.01 * step, 500 + n + 100 * step / (4 + n % 3), 9.0 + n)
        for n in range(9)
        for step in range(5 + n % 3)
    ]
    pd.DataFrame(rows, columns=["speaker", "vowel", "id", "time", "F1", "F2"]).to_csv("t.csv", index=False)
    assert "--time time" in refused("fit", "t.csv", "-o", "m.jemap")
    names, x = read("t.csv", time="time")
    assert names[:6] == ("F1@0%", "F1@20%", "F1@40%", "F1@60%", "F1@80%", "F1@100%")
    np.testing.assert_allclose(x[:, :6], 500 + np.arange(9)[:, None] + np.arange(0, 101, 20))


def test_repetitions_and_times_of_tokens_are_not_taken_for_time_points():
    tokens = study(1, 12, 4)[0][["speaker", "vowel", "F1", "F2"]].sort_values(
        ["speaker", "vowel"], ignore_index=True
    )
    tokens.assign(rep=tokens.index % 4, time=0.7 * tokens.index, id=tokens.index).to_csv("t.csv", index=False)
    assert len(read("t.csv")[1]) == len(tokens)


def test_tracks_are_fitted_exported_in_their_units_and_drawn():
    wide, long = tracks()
    long.to_csv("t.csv", index=False)
    assert (
        "from 144 tokens"
        in run("fit", "t.csv", "--time", "percent", "--scale", "log", "-o", "m.jemap").stderr
    )
    run("adapt", "m.jemap", "t.csv", "-o", "p.jemap")
    means = column(table("export", "p.jemap"), "F2@80")
    np.testing.assert_allclose(means, wide[:, 5].reshape(-1, 4).mean(1), atol=1)
    assert len(table("classify", "p.jemap", "t.csv")) == 144
    drawn = plots.adaptation(jemap.load("p.jemap"), 0).axes[1].lines[0].get_xdata()
    assert (len(drawn), drawn[2]) == (3, pytest.approx(means[0], rel=1e-5))
    pd.concat([long, long[:1]]).to_csv("twice.csv", index=False)
    assert "row 434: its token has that 'percent' twice" in refused("classify", "p.jemap", "twice.csv")
