"""jemap beside scikit-learn's classifiers, on held-out users: python -m bench.rivals [--alone] [CORPUS...]

Users are held out in three folds, and every method is fitted on the same 6,000 tokens at most. A user enrols from the
start of their first recording session, and is tested on the rest of it, or on their later ones.
Each classifier is run as it is; with the
user's mean offset taken out; and, if it is linear and there are labels, refitted with the user's tokens weighted up.
In each cell, and for each measure, jemap is set against the best of these, chosen on the test tokens.
--alone leaves the classifiers out.
"""

import sys
import warnings
from collections import defaultdict

import numpy as np
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

import jemap
from bench import corpora, report
from jemap.evaluation import protocol
from jemap.evaluation.metrics import reliability

# Tokens a class.
ENROLLED = {"myo_wrist": 5, "wisdm_watch": 5, "dsads": 5, "myo_emg": 2, "arabic_digits": 5, "isolet": 1}
FOLDS, TRAINING_TOKENS = 3, 6000
CLASSIFIERS = [
    LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
    LogisticRegression(C=0.1, max_iter=200),
    CalibratedClassifierCV(SVC(C=10), cv=2, ensemble=False),
    MLPClassifier((128,), alpha=0.1, max_iter=40, random_state=0),
]
REPLAYED = 20  # training tokens a class, beside which a user's own are refitted


def conditions(name, labels, owners, sessions):
    """By name: which tokens enrol, whether with labels, and which are tested."""
    first, classes = sessions == 0, labels.max() + 1
    turn = protocol.repetitions(labels, 2 * owners + first)
    sizes = np.bincount(cells := (2 * owners + first) * classes + labels)[cells]
    start = first & (turn < np.clip(sizes - 1, 1, ENROLLED[name]))
    said = (
        np.random.default_rng(0).random((owners.max() + 1, classes)).argsort(1)[owners, labels] < classes // 2
    )
    rest = first & ~start
    found = {
        "No tokens": (turn < 0, True, rest),
        "One a class": (first & (turn == 0), True, rest),
        "Several a class": (start, True, rest),
        "Half of the classes": (start & said, True, rest & ~said),
        "No labels": (first, False, rest),
        "No labels, half of the classes": (first & said, False, rest),
    }
    found |= {} if first.all() else {"Later sessions": (start, True, ~first)}
    return {title: found[title] for title in found if ENROLLED[name] > 1 or title != "Several a class"}


def by_jemap(x, labels, owners, training, trials, sessions):
    model = jemap.fit(x[training], labels[training], owners[training], sessions=sessions[training])
    for title, (enrol, labelled, test) in trials.items():
        profiles = model.adapt(
            x[enrol], labels[enrol] if labelled else None, owners[enrol], sessions=sessions[enrol]
        )
        yield (
            "jemap",
            title,
            labels[test],
            profiles.predict_proba(x[test], owners[test], sessions=sessions[test]),
        )


def by_classifiers(x, labels, owners, training, trials, _):
    means = np.array([x[training & (labels == label)].mean(0) for label in range(labels.max() + 1)])

    def shifted(rows, labelled):
        """Every token, less the mean offset of its user's `rows`."""
        counts, sums = jemap.accumulate(
            x - labelled * means[labels], 0 * labels, owners, (owners.max() + 1, 1), 1.0 * rows
        )
        return x - (sums[:, 0] / np.maximum(counts, 1))[owners]

    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(training))
    replay = shuffled[protocol.repetitions(labels[shuffled], 0 * shuffled) < REPLAYED]
    for classifier in CLASSIFIERS:
        kind = type(classifier).__name__
        plain, centred = (
            clone(classifier).fit(given[training], labels[training]) for given in (x, shifted(training, True))
        )
        for title, (enrol, labelled, test) in trials.items():
            yield kind, title, labels[test], plain.predict_proba(x[test])
            yield (
                f"{kind}, shifted",
                title,
                labels[test],
                centred.predict_proba(shifted(enrol, labelled)[test]),
            )
            if labelled and enrol.any() and classifier in CLASSIFIERS[:2] and x.shape[1] < 100:
                for user in np.unique(owners[test]):
                    own, theirs = np.flatnonzero(enrol & (owners == user)), test & (owners == user)
                    rows = np.concatenate([replay, *[own] * max(1, 2 * len(replay) // max(len(own), 1))])
                    refitted = clone(classifier).fit(x[rows], labels[rows])
                    yield f"{kind}, refitted", title, labels[theirs], refitted.predict_proba(x[theirs])


def figures(labels, probabilities):
    """The error in percent, the log loss, and the calibration error in points."""
    wrong, true = probabilities.argmax(1) != labels, probabilities[np.arange(len(labels)), labels]
    gap = sum(
        band.share * abs(band.confidence - band.accuracy) for band in reliability(wrong, probabilities.max(1))
    )
    return np.array([100 * wrong.mean(), -np.log(np.maximum(true, 1e-12)).mean(), 100 * gap])


def measure(name, methods):
    (x, labels, owners, _, sessions, *_), outcomes = (
        corpora.load(name),
        defaultdict(lambda: defaultdict(list)),
    )
    sessions = 0 * owners if sessions is None else sessions
    every = conditions(name, labels, owners, sessions)
    for held in protocol.held_out(owners, FOLDS):
        training = np.isin(
            np.arange(len(x)), np.random.default_rng(0).permutation(np.flatnonzero(~held))[:TRAINING_TOKENS]
        )
        scaled = (x - x[training].mean(0)) / (x[training].std(0) + 1e-9)
        trials = {
            title: (enrol & held, labelled, test & held) for title, (enrol, labelled, test) in every.items()
        }
        for run in methods:
            for method, title, *outcome in run(scaled, labels, owners, training, trials, sessions):
                outcomes[title][method].append(outcome)
    return {
        title: {
            method: figures(*map(np.concatenate, zip(*parts, strict=True))) for method, parts in found.items()
        }
        for title, found in outcomes.items()
    }


def main(names, alone):
    report.header("Corpus", "Enrolment", "Error", "Log loss", "Calibration error")
    cells = defaultdict(list)
    for name in filter(report.corpus, names):
        for title, found in measure(name, [by_jemap] if alone else [by_jemap, by_classifiers]).items():
            ours = found.pop("jemap")
            best = np.min([*found.values()] or [ours], 0)
            report.row(
                name,
                title,
                *(f"{a:.2f}" + f" ({b:.2f})" * (not alone) for a, b in zip(ours, best, strict=True)),
            )
            for group in (title, "All"):
                cells[group].append([*ours[:2] / best[:2], ours[2], best[2]])
    if not alone:
        report.header(
            "Enrolment",
            "Error, over the best rival's",
            "Log loss, likewise",
            "Calibration error",
            "The best rival's",
        )
        for title in sorted(cells, key=lambda title: title == "All"):
            ratios, gaps = np.hsplit(np.array(cells[title]), 2)
            report.row(
                title,
                *(f"{one:.2f}" for one in np.exp(np.log(ratios).mean(0))),
                *(f"{one:.1f}" for one in gaps.mean(0)),
            )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    main([word for word in sys.argv[1:] if word != "--alone"] or ENROLLED, "--alone" in sys.argv)
