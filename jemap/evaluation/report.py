"""The result of an evaluation, as a record, as JSON and as text."""

import json
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from jemap.errors import JemapError
from jemap.evaluation import means
from jemap.evaluation.means import MeansScore
from jemap.evaluation.metrics import LEVEL, Band, Rejection, Score

METHODS = {
    "none": "no adaptation",
    "map": "classical MAP",
    "shift": "speaker shift",
    "eigenvoices": "eigenvoices",
    "emap": "EMAP",
}
TESTS = {
    "one_token": "One token a class",
    "unsaid": "Unsaid classes",
    "unlabelled": "No labels",
    "skewed": "No labels, few classes",
    "next_session": "Next session",
    "next_one_token": "Next, one token a class",
}
MOST_FEATURES = 6  # whose means get a table each; the JSON has them all

Scores = dict[str, Score]  # by method


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Each method's `Score` in each test. A test that the data cannot support is empty."""

    speakers: int
    tokens: int
    classes: int
    features: int
    folds: int
    one_token: Scores
    unsaid: Scores
    unlabelled: Scores
    skewed: Scores
    next_session: Scores
    next_one_token: Scores
    enrolment: dict[int, Scores]  # by the number of tokens that each speaker enrolled
    notes: tuple[str, ...]
    means: dict[int, dict[str, MeansScore]] = field(default_factory=dict)  # likewise

    @property
    def tests(self) -> dict[str, Scores]:
        """The tests that could be run, by their titles."""
        return {title: getattr(self, name) for name, title in TESTS.items() if getattr(self, name)}

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, ensure_ascii=False, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Evaluation":
        try:
            fields = json.loads(text)
            fields |= {name: _read_scores(fields.get(name, {})) for name in TESTS}
            fields["enrolment"] = {int(n): _read_scores(scores) for n, scores in fields["enrolment"].items()}
            fields["means"] = {
                int(n): {method: MeansScore(**score) for method, score in scores.items()}
                for n, scores in fields.get("means", {}).items()
            }
            return cls(**fields | {"notes": tuple(fields["notes"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise JemapError(f"this is not the output of `jemap evaluate --json` ({error!r})") from error

    def __repr__(self) -> str:
        return "\n\n".join(_paragraphs(self))


def _read_scores(scores: dict[str, Any]) -> Scores:
    def score(rejection: list[dict], reliability: Iterable[dict] = (), **figures: Any) -> Score:
        curve, bands = tuple(Rejection(**row) for row in rejection), tuple(Band(**row) for row in reliability)
        return Score(rejection=curve, reliability=bands, **figures)

    return {method: score(**fields) for method, fields in scores.items()}


def _paragraphs(result: Evaluation) -> Iterable[str]:
    yield (
        f"{result.speakers:,} speakers, {result.tokens:,} tokens, {result.classes:,} classes, "
        f"{result.features:,} features.\n"
        f"Whole speakers are held out, in {result.folds} folds. Figures are percentages, but for log loss and means."
    )
    for title, scores in result.tests.items():
        yield _table(title, {method: _summary(score) for method, score in scores.items()})
    if result.enrolment:
        yield _table(
            "Error by tokens enrolled",
            {
                method: {str(n): _percent(scores[method].error) for n, scores in result.enrolment.items()}
                for method in result.unlabelled
            },
        )
    yield from _means(result.means) if result.means else ()
    title, scores = next(iter(result.tests.items()))
    yield _table(
        "Error by share rejected",
        {
            method: {f"{row.rejected:.0%}": _percent(row.error) for row in score.rejection}
            for method, score in scores.items()
        },
    )
    key = (
        "better, worse: speakers with fewer or more errors than with no adaptation.",
        "log loss: minus the mean log probability of the true class, in nats.",
        "calibration: the average gap between the chosen class's probability and its accuracy.",
        f"coverage: token coordinates that lie inside their {LEVEL:.0%} intervals.",
        *["means: by tokens enrolled, in the input's units, against the average of the others."]
        * bool(result.means),
        f"The tokens rejected are the least sure of the test “{title}”.",
    )
    yield "\n".join(key)
    for note in result.notes:
        yield textwrap.fill(f"Note: {note}", 88, subsequent_indent="  ")


def _means(by_size: dict[int, dict[str, MeansScore]]) -> Iterable[str]:
    def table(title: str, name: str | None) -> str:
        def cell(score: MeansScore) -> str:
            coverage = score.coverage and 100 * score.coverage
            return _shown(coverage, "{:.1f}") if name is None else _shown(score.error[name], "{:.3g}")

        return _table(
            title, {m: {str(n): cell(scores[m]) for n, scores in by_size.items()} for m in means.METHODS}
        )

    features = list(next(iter(by_size.values()))["emap"].error)
    for name in features if len(features) <= MOST_FEATURES else ():
        yield table(f"Mean of {name}: error"[:24], name)
    yield table("Means: coverage", None)


def _shown(value: float | None, form: str) -> str:
    return "–" if value is None else form.format(value)


def _summary(score: Score) -> dict[str, str]:
    cells = {
        "error": _percent(score.error),
        f"{LEVEL:.0%} interval": f"{100 * score.error_low:.1f} to {100 * score.error_high:4.1f}",
        "better": f"{100 * score.speakers_better:.0f}",
        "worse": f"{100 * score.speakers_worse:.0f}",
        "log loss": "–" if score.log_loss is None else f"{score.log_loss:.3f}",
        "calibration": f"{100 * score.calibration_error:.1f}",
    }
    return cells if score.coverage is None else cells | {"coverage": f"{100 * score.coverage:.1f}"}


def _percent(share: float) -> str:
    return f"{100 * share:.2f}"


def _table(title: str, cells: dict[str, dict[str, str]]) -> str:
    """Align `cells[method][heading]`, with a row for each method."""
    rows = [
        [title, *cells["emap"]],
        *([f"  {(METHODS | means.METHODS)[m]}", *row.values()] for m, row in cells.items()),
    ]
    widths = [2 + max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(name.ljust(24) + "".join(map(str.rjust, figures, widths[1:])) for name, *figures in rows)
