"""A study of New Zealand English vowels: python -m bench.study [change] [means] [words] [mergers] [speed]

ONZE's F1 and F2, on the log scale, with year of birth, gender and words. Where a prior is needed, every third speaker
is held out. lme4 and GPBoost are skipped unless they are installed.
"""

import os
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec

import numpy as np
import pandas as pd
from scipy.stats import f as f_distribution

import jemap
from bench import report
from bench.lme4 import has_lme4

FORMANTS, COVARIATES, CELL = ["F1", "F2"], ["yob", "gender"], ["speaker", "label"]
PAIRS = [("DRESS", "TRAP"), ("LOT", "THOUGHT"), ("START", "STRUT"), ("KIT", "NURSE")]
TRAINING_TOKENS = 200  # a speaker, which makes 64,000

LMER = """
suppressMessages(library(lme4))
paths <- commandArgs(TRUE); tokens <- read.csv(paths[1]); cells <- read.csv(paths[2]); seconds <- 0
for (name in c("F1", "F2")) {
  tokens$y <- log(tokens[[name]])
  seconds <- seconds + system.time(fit <- lmer(
    y ~ 0 + label + label:I((yob - 1920) / 30) + label:gender + (1 | speaker) + (1 | speaker:label) + (1 | word),
    tokens, control = lmerControl(calc.derivs = FALSE)))[["elapsed"]]
  # A vowel's mean is over its usual words.
  words <- tapply(ranef(fit)$word[tokens$word, 1], tokens$label, mean)
  cells[[name]] <- exp(words[cells$label] + predict(
    fit, cells, re.form = ~ (1 | speaker) + (1 | speaker:label), allow.new.levels = TRUE))
}
write.csv(cells, paths[2]); cat(seconds)
"""


@cache
def onze():
    """In a random order, with each token's turn among its speaker's."""
    table = pd.read_parquet(report.corpus("onze_words")).sample(frac=1, random_state=0, ignore_index=True)
    table = table.astype(dict.fromkeys([*CELL, "word", "gender"], str))
    return table.assign(
        turn=table.groupby("speaker").cumcount(), held=pd.factorize(table.speaker, sort=True)[0] % 3 == 0
    )


def training():
    return onze().query(f"not held and turn < {TRAINING_TOKENS}")


def fit(table):
    return jemap.fit(
        table[FORMANTS],
        table.label,
        table.speaker,
        words=table.word,
        covariates=table[COVARIATES],
        scale="log",
    )


@cache
def model():
    return fit(training())


def adapted(fitted, table):
    return fitted.adapt(table, table.label, table.speaker)


def averages(table):
    logs = table.assign(**np.log(table[FORMANTS])).groupby(CELL)
    return logs[FORMANTS].mean().join(logs[COVARIATES].first()).assign(size=logs.size())


def slopes(means):
    """Of each vowel's and formant's log over year of birth, allowing for gender."""

    def regressed(rows):
        design = np.column_stack([rows.yob, pd.get_dummies(rows.gender)]).astype(float)
        return np.linalg.lstsq(design, rows[FORMANTS].to_numpy())[0][0]

    return np.concatenate([regressed(rows) for _, rows in means.groupby("label")])


def change():
    whole = slopes(averages(onze()).reset_index())
    report.header(
        "Tokens a speaker", "Change that shows in the means", "Intervals that hold the whole corpus's slope"
    )
    for size in (5, 20):
        fitted = fit(few := onze().query(f"turn < {size}"))
        means, effects = adapted(fitted, few).to_frame(), fitted.effects().query("covariate == 'yob'")
        found = slopes(means.assign(**np.log(means[FORMANTS])))
        report.row(
            size,
            f"{found @ whole / (whole @ whole):.0%}",
            f"{np.mean((effects.low < whole) & (whole < effects.high)):.0%}",
        )


def by_lme4(tokens, cells):
    """Seconds, and these cells' means."""
    with tempfile.TemporaryDirectory() as folder:
        tokens.to_csv(f"{folder}/tokens.csv")
        cells.to_csv(f"{folder}/cells.csv")
        command = ["Rscript", "-", f"{folder}/tokens.csv", f"{folder}/cells.csv"]
        seconds = subprocess.check_output(
            command, input=LMER.encode(), env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        )
        return float(seconds), pd.read_csv(f"{folder}/cells.csv", dtype=dict.fromkeys(CELL, str)).set_index(
            CELL
        )


def means():
    """A speaker's true means are those of their tokens that never enrol, where they have 30 or more."""
    truth = averages(onze().query("held and turn >= 50")).query("size >= 30")
    report.header("Tokens a speaker", "Error of F1 / F2, Hz", "lme4")
    for size in (5, 20, 50):
        few = onze().query(f"held and turn < {size}")
        found = [adapted(model(), few).to_frame().set_index(CELL)]
        found += [by_lme4(pd.concat([training(), few]), truth)[1]] if has_lme4() else []
        errors = [
            ((one.loc[truth.index, FORMANTS] - np.exp(truth[FORMANTS])) ** 2).mean() ** 0.5 for one in found
        ]
        report.row(size, *(f"{error.F1:.1f} / {error.F2:.1f}" for error in errors))


def words():
    """Each vowel enrols every token of one word, that of its first token."""
    held = onze().query("held")
    chosen = held.word == held.groupby(CELL).word.transform("first")
    truth, inside = averages(held[~chosen]).query("size >= 30"), {}
    for title, table in {"With words": held[chosen], "Without": held[chosen].drop(columns="word")}.items():
        found = adapted(model(), table).to_frame().set_index(CELL).loc[truth.index]
        holds = [
            (found[f"{name}_low"] < np.exp(truth[name])) & (np.exp(truth[name]) < found[f"{name}_high"])
            for name in FORMANTS
        ]
        inside[title] = f"{np.mean(holds):.0%}"
    report.header("", *inside)
    report.row("90% intervals that hold the mean of the other words", *inside.values())


def pillai(rows):
    """The p value of the usual MANOVA of one speaker's two vowels."""
    x, size = np.log(rows[FORMANTS]), len(rows)
    within, total = (
        (part.T @ part).to_numpy() for part in (x - x.groupby(rows.label).transform("mean"), x - x.mean())
    )
    trace = np.trace(np.linalg.solve(total, total - within))
    return f_distribution.sf(trace / (1 - trace) * (size - 3) / 2, 2, size - 3)


def mergers():
    """A merged speaker is made by giving half of one vowel's tokens the label of the other."""
    held = onze().query("held")
    turn, enough = held.groupby(CELL).cumcount(), held.groupby(CELL).label.transform("size")
    report.header("Tokens a vowel", "Called distinct: merged", "Pillai", "Distinct", "Pillai")
    for size in (3, 10):
        found = []
        for a, b in PAIRS:
            kept = held[(turn < size) & (enough >= 2 * size)]
            second = held[
                (held.label == a) & (turn >= size) & (turn < 2 * size) & (enough >= 2 * size)
            ].assign(label=b)
            for table in (pd.concat([kept[kept.label != b], second]), kept):
                pair = (
                    table[table.label.isin([a, b])]
                    .groupby("speaker")
                    .filter(lambda rows: rows.label.nunique() == 2)
                )
                ours = adapted(model(), table).compare(a, b).p_same.dropna()
                found += [
                    np.mean(ours < 0.1),
                    np.mean([pillai(rows) < 0.1 for _, rows in pair.groupby("speaker")]),
                ]
        report.row(size, *(f"{share:.0%}" for share in np.reshape(found, (-1, 4)).mean(0)))


def by_gpboost(tokens):
    import gpboost

    labels, cells = pd.get_dummies(tokens.label).to_numpy(float), tokens.speaker + tokens.label
    terms = np.column_stack(
        [np.ones(len(tokens)), (tokens.yob - 1920) / 30, tokens.gender == tokens.gender.iloc[0]]
    )
    design = (labels[:, :, None] * terms[:, None]).reshape(len(tokens), -1)
    for name in FORMANTS:
        gpboost.GPModel(group_data=np.column_stack([tokens.speaker, cells, tokens.word])).fit(
            np.log(tokens[name].to_numpy()), design
        )


def speed():
    """The peers fit each formant by itself, with random intercepts for speakers, their vowels, and words."""
    tokens = training()
    with tempfile.TemporaryDirectory() as folder:
        tokens.to_parquet(path := f"{folder}/tokens.parquet")
        whole = report.cold_command(
            "fit", path, "--scale", "log", "--covariates", "yob,gender", "-o", f"{folder}/m.jemap"
        )
    print(f"\n{report.machine()}; {len(tokens):,} tokens.")
    report.header("Tool", "Seconds", "Over jemap's fit", "Over its command")
    found = {
        "jemap.fit, once compiled": report.best_time(fit, tokens, repeats=3, budget=20),
        "jemap fit, with nothing compiled": whole,
    }
    found |= {"lme4": by_lme4(tokens, averages(tokens))[0]} if has_lme4() else {}
    found |= {"GPBoost": report.timed(by_gpboost, tokens)[0]} if find_spec("gpboost") else {}
    for name, seconds in found.items():
        report.row(name, f"{seconds:.2f}", *(f"{seconds / ours:.1f}×" for ours in [*found.values()][:2]))


if __name__ == "__main__":
    if report.corpus("onze_words"):
        sections = {section.__name__: section for section in (change, means, words, mergers, speed)}
        for word in sys.argv[1:] or sections:
            sections[word]()
