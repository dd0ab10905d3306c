"""Whether adaptation pays on a corpus: errors on held-out speakers, for EMAP and for simpler methods."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from jemap import training
from jemap.costs import class_probabilities
from jemap.distributed import alone
from jemap.errors import JemapError
from jemap.evaluation import means, protocol
from jemap.evaluation.report import METHODS, TESTS, Evaluation
from jemap.evaluation.sample import Sample, as_sample
from jemap.evaluation.trials import cross_validate
from jemap.model import Model
from jemap.tables.inputs import Context, listed

__all__ = ["Evaluation", "evaluate"]

BASELINES = ("map", "shift", "eigenvoices")
FEWEST_SPEAKERS = 3  # one to hold out, and two to differ
MOST_SPEAKERS, MOST_TOKENS = 2_000, 200_000  # in a sample


@alone()
def evaluate(
    x: Any,
    labels: Any,
    speakers: Any,
    *,
    sessions: Any = None,
    words: Any = None,
    covariates: Any = None,
    methods: Sequence[str] = BASELINES,
    folds: int = protocol.FOLDS,
    whole: bool = False,
    hyperprior: float | str | None = "auto",
    noise: str = "auto",
    class_probs: Any = None,
    scale: str | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> Evaluation:
    """Fit on some speakers, adapt to the others, and count the errors. docs/evaluate.md has the tests.

    Args:
        x, labels, speakers, sessions, words, covariates, hyperprior, noise, class_probs, scale: as for `jemap.fit`.
        methods: the baselines to compare with. No adaptation and EMAP are always there.
        folds: speaker i, in the order of the ids as text, is held out in fold i mod `folds`.
        whole: use all of a large corpus, not a sample of 2,000 speakers and 200,000 tokens.
        progress: called before each fit, with a few words and the share of the work done.
    """
    baselines = _baselines(methods)
    if folds < 2:
        raise JemapError(f"evaluation needs at least 2 folds, not {folds}")
    corpus = as_sample(x, labels, speakers, scale, Context(sessions, words, covariates))
    if corpus.speakers < FEWEST_SPEAKERS:
        raise JemapError(f"evaluation needs {FEWEST_SPEAKERS} or more speakers, not {corpus.speakers}")
    if class_probs is not None:
        class_probs = _by_text(class_probs, corpus)
    # A sample has the same share of each session's classes.
    cells = (
        corpus.labels if corpus.sessions is None else corpus.labels + len(corpus.classes) * corpus.sessions
    )
    sample = (
        corpus if whole else corpus.take(protocol.sample(cells, corpus.owners, MOST_SPEAKERS, MOST_TOKENS))
    )
    folds = min(folds, sample.speakers)
    steps = count()
    fitted: list[tuple[np.ndarray, Any]] = []  # each fold's classes and report; its models can be large
    tests, misses = _tests(sample), defaultdict(list)

    def fit(rows: protocol.Mask) -> dict[str, Model]:
        models = {}
        for method in (*baselines, "emap"):
            if progress:
                done = next(steps) / (folds * (len(baselines) + 1))
                progress(f"Fold {len(fitted) + 1} of {folds}: {METHODS[method]}", done)
            structure = "full" if method == "emap" else method
            model = training.fit(
                *sample.tokens(rows),
                **sample.context(rows),
                hyperprior=hyperprior,
                noise=noise,
                structure=structure,
            )
            if class_probs is not None:
                model = model.with_class_probs([class_probs[name] for name in model.classes])
            models[method] = model
        fitted.append((models["emap"].classes, models["emap"].report))
        if models["emap"].projection is None:
            for size in (size for size in tests if isinstance(size, int)):
                trial = tests[size][0].within(~rows)
                if trial.enrol.any() and trial.test.any():
                    for method, found in means.measure(models["emap"], sample, trial, scale).items():
                        misses[size, method].append(found)
        return models

    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "the model never saw"
        )  # a level that only the held-out speakers have
        scores = cross_validate(sample, fit, tests, folds)
    return Evaluation(
        speakers=sample.speakers,
        tokens=len(sample.x),
        classes=len(sample.classes),
        features=sample.x.shape[1],
        folds=folds,
        **{name: scores.get(name, {}) for name in TESTS},
        enrolment={size: scores[size] for size in scores if isinstance(size, int)},
        notes=(*_corpus_notes(corpus, sample, "one_token" in scores), *_fit_notes(sample, fitted)),
        means={
            size: {method: means.score(misses[size, method], sample.features) for method in means.METHODS}
            for size, _ in [*misses]
        },
    )


def _tests(sample: Sample) -> dict[Any, list[protocol.Trial]]:
    """By name, or by the number of tokens that enrol."""
    first = np.ones(len(sample.x), bool) if sample.sessions is None else sample.sessions == 0
    codes = sample.labels[first], sample.owners[first]
    within: dict[Any, list[protocol.Trial]] = {**protocol.standard_tests(*codes)}
    within |= {size: [trial] for size, trial in protocol.growing_enrolment(*codes).items()}
    tests = {name: [protocol.in_first_session(trial, first) for trial in within[name]] for name in within}
    return (
        tests if sample.sessions is None else tests | protocol.session_tests(*sample.codes, sample.sessions)
    )


def _baselines(methods: Sequence[str]) -> list[str]:
    methods = [methods] if isinstance(methods, str) else methods
    if unknown := [method for method in methods if method not in METHODS]:
        raise JemapError(f"unknown method {unknown[0]!r}: choose among {', '.join(BASELINES)}")
    return [method for method in BASELINES if method in methods]


def _by_text(class_probs: Any, corpus: Sample) -> dict[str, float]:
    """Class probabilities by name, since a fold may lack a class. A sequence is in a model's order."""
    classes = sorted(corpus.classes.tolist())
    return dict(zip(map(str, classes), class_probabilities(class_probs, classes), strict=True))


def _corpus_notes(corpus: Sample, sample: Sample, repeats: bool) -> Iterator[str]:
    if len(sample.x) < len(corpus.x):
        yield (
            f"This is a sample of the {corpus.speakers:,} speakers and {len(corpus.x):,} tokens. "
            "--whole, or whole=True, uses them all."
        )
    if not repeats:
        yield "No speaker said a class twice, so there is no test with one token a class."


def _fit_notes(sample: Sample, fitted: Iterable[tuple[np.ndarray, Any]]) -> Iterator[str]:
    classes, reports = zip(*fitted, strict=True)
    everywhere = set.intersection(*map(set, classes))
    if missing := [name for name in sample.classes.tolist() if str(name) not in everywhere]:
        yield f"One fold had no training tokens of {listed(missing)}. There, they count as errors."
    if unconverged := sum(not report.converged for report in reports):
        yield f"EMAP's fit did not converge in {unconverged} of the folds."
    yield from (f"In the first fold: {note}" for note in reports[0].notes)
