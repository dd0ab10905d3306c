"""Tokens as they really come: python -m bench.real [bad] [skewed] [unknown] [mistracked] [later] [CORPUS...]

bad: wrong labels and wild tokens among those that enrol.
skewed: unlabelled tokens of only some classes.
unknown: how often ordinary tokens are surprising, and how often noise and a class left out of the fit are declined.
mistracked: ONZE's means and intervals, with formants mistracked in the fit and in enrolment.
later: wrist gestures in a second recording session, with five tokens a class from the first.

Speakers are held out in three folds.
"""

import sys
from collections import defaultdict
from functools import cache

import numpy as np

import jemap
from bench import report
from bench.corpora import load
from bench.rivals import figures
from jemap.evaluation import protocol
from jemap.evaluation.metrics import standard_error

CORPORA = ["peterson_barney", "myo_emg", "arabic_digits", "quakebox", "wisdm_watch", "isolet"]
FOLDS, WRONG, WILD, MISTRACKED = 3, 0.1, 0.05, 0.05
corpus = cache(load)


@cache
def folds(name):
    """Each fold's model, and its held-out rows."""
    x, labels, owners, *_ = corpus(name)
    return [
        (jemap.fit(x[~held], labels[~held], owners[~held]), held) for held in protocol.held_out(owners, FOLDS)
    ]


def wrong(name, enrol, test, x=None, labels=None):
    """Whether each tested token is misclassified, once the speaker has enrolled these features and labels."""
    data, found = corpus(name), np.zeros(len(test), bool)
    for model, held in folds(name):
        rows, given = held & enrol, data.x if x is None else x
        profiles = model.adapt(given[rows], None if labels is None else labels[rows], data.owners[rows])
        found[held] = profiles.predict(data.x[held], data.owners[held]) != data.labels[held]
    return found[test]


def geometric_mean(ratios):
    return np.exp(np.log(ratios).mean(0))


def bad(names):
    report.header("Corpus", "Clean", "10% wrong labels", "5% wild tokens")
    ratios = []
    for name in names:
        (x, labels, owners, classes, *_), random = corpus(name), np.random.default_rng(0)
        turn = protocol.repetitions(labels, owners)
        enrol = turn < (2 if np.median(turn) > 0.5 and turn.max() > 1 else 1)
        errors = [[wrong(name, enrol, ~enrol, labels=labels).mean()]]
        for _ in range(3):
            others = (labels + random.integers(1, len(classes), len(x))) % len(classes)
            moves = 6 * x.std(0) * random.normal(size=x.shape) * (random.random((len(x), 1)) < WILD)
            spoiled = (x, np.where(random.random(len(x)) < WRONG, others, labels)), (x + moves, labels)
            errors.append([wrong(name, enrol, ~enrol, *given).mean() for given in spoiled])
        (clean,), means = errors[0], np.mean(errors[1:], 0)
        ratios.append(means / clean)
        report.row(name, *(f"{100 * error:.2f}" for error in (clean, *means)))
    report.row("Over clean, geometric mean", "", *(f"{ratio:.2f}" for ratio in geometric_mean(ratios)))


def skewed(names):
    kinds = ["Two classes", "Three", "Half", "Zipf"]
    report.header("Corpus", "No adaptation", *kinds)
    ratios = []
    for name in names:
        (_, labels, owners, classes, *_), random = corpus(name), np.random.default_rng(0)
        rank = random.random((owners.max() + 1, len(classes))).argsort(1)[owners, labels]
        everything, cells = rank >= 0, []
        before = wrong(name, rank < 0, everything)
        for enrol in rank < 2, rank < 3, rank < len(classes) // 2, random.random(len(rank)) < 1 / (1 + rank):
            after = wrong(name, enrol, everything)
            spread = standard_error(np.bincount(owners, after * 1.0 - before), np.bincount(owners))
            cells.append(f"{100 * after.mean():.1f} ± {100 * spread:.1f}")
            ratios.append(after.mean() / before.mean())
        report.row(name, f"{100 * before.mean():.1f}", *cells)
    print(
        f"\nOver no adaptation: {geometric_mean(ratios):.2f} as a geometric mean, and {max(ratios):.2f} at worst."
    )


def declined_by(profiles, x, owners):
    return np.equal(profiles.decide(x, owners, reject=0.3), None)


def unknown(names):
    report.header(
        "Corpus", "Surprise under 0.01", "Without a label", "Declined: ordinary", "Noise", "A class left out"
    )
    for name in names:
        (x, labels, owners, classes, *_), random = corpus(name), np.random.default_rng(0)
        enrol, found = protocol.repetitions(labels, owners) == 0, []
        noise = x.mean(0) + 10 * x.std(0) * random.normal(size=x.shape)
        for fold, (model, held) in enumerate(folds(name)):
            profiles, test = model.adapt(*(part[held & enrol] for part in (x, labels, owners))), held & ~enrol
            surprises = [
                profiles.surprise(x[test], given, owners[test]) < 0.01 for given in (labels[test], None)
            ]
            declined = [declined_by(profiles, given[test], owners[test]) for given in (x, noise)]
            known = labels != fold * len(classes) // FOLDS
            lacking = jemap.fit(*(part[~held & known] for part in (x, labels, owners)))
            profiles = lacking.adapt(*(part[held & enrol & known] for part in (x, labels, owners)))
            novel = declined_by(profiles, x[held & ~known], owners[held & ~known])
            found.append([*surprises, *declined, novel])
        report.row(name, *(f"{100 * np.concatenate(parts).mean():.1f}" for parts in zip(*found, strict=True)))


def mistracked(_):
    """A speaker's true means are those of their tokens that did not enrol."""
    (clean, labels, owners, classes, *_), random = corpus("onze"), np.random.default_rng(0)
    factors = np.where(random.random((len(clean), 1)) < 0.5, [2, 1], [1, 0.5])
    spoiled = np.where(random.random((len(clean), 1)) < MISTRACKED, factors * clean, clean)
    order, held = random.permutation(len(clean)), owners % FOLDS == 0
    turn = protocol.turns(0 * labels[order], owners[order])[np.argsort(order)]
    counts, sums = jemap.accumulate(
        np.log(clean), labels, owners, (owners.max() + 1, len(classes)), 1.0 * (turn >= 50)
    )
    models = [jemap.fit(x[~held], labels[~held], owners[~held], scale="log") for x in (clean, spoiled)]
    report.header(
        "Tokens a speaker", "Error of the means: clean", "Mistracked", "Coverage: clean", "Mistracked"
    )
    for size in (5, 20, 50):
        rows, errors, coverages = held & (turn < size), [], []
        for model, x in zip(models, (clean, spoiled), strict=True):
            profiles = model.adapt(x[rows], labels[rows], owners[rows])
            sure = counts[profiles.speakers] >= 30
            misses = (
                profiles.means[sure] - sums[profiles.speakers][sure] / counts[profiles.speakers][sure, None]
            )
            errors.append(f"{100 * np.sqrt((misses**2).mean()):.2f}")
            coverages.append(
                f"{100 * np.mean(misses**2 < 1.645**2 * np.linalg.diagonal(profiles.variances)[sure]):.1f}"
            )
        report.row(size, *errors, *coverages)


def later(_):
    x, labels, owners, _, sessions, *_ = corpus("myo_wrist")
    turn = protocol.repetitions(labels, owners * (sessions.max() + 1) + sessions)
    old, new, found = (sessions == 0) & (turn < 5), sessions == 1, defaultdict(list)
    fresh = {
        "Nothing": (turn < 0, True),
        "One token a class": (new & (turn == 0), True),
        "All, without labels": (new, False),
    }
    for held in protocol.held_out(owners, FOLDS):
        for told in (sessions, 0 * sessions):
            model = jemap.fit(x[~held], labels[~held], owners[~held], sessions=told[~held])
            for title, (rows, labelled) in fresh.items():
                profiles, test = jemap.Profiles(model), held & new & (turn > 0)
                for some, known in (held & old, True), (held & rows, labelled):
                    profiles.update(
                        x[some], labels[some] if known else None, owners[some], sessions=told[some]
                    )
                probabilities = profiles.predict_proba(x[test], owners[test], sessions=told[test])
                found[title, told is sessions].append((labels[test], probabilities))
    report.header("From the second session", "Error", "Log loss", "Pooled: error", "Log loss")
    for title in fresh:
        apart, pooled = (
            figures(*map(np.concatenate, zip(*found[title, told], strict=True))) for told in (True, False)
        )
        report.row(
            title, *(text for error, loss, _ in (apart, pooled) for text in (f"{error:.1f}", f"{loss:.2f}"))
        )


if __name__ == "__main__":
    sections = {section.__name__: section for section in (bad, skewed, unknown, mistracked, later)}
    chosen = [word for word in sys.argv[1:] if word not in sections] or CORPORA
    print("All figures but log losses are percentages.")
    for word in [word for word in sys.argv[1:] if word in sections] or sections:
        sections[word](chosen)
