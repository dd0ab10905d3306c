"""The curves of an evaluation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jemap.evaluation.metrics import LEVEL
from jemap.evaluation.report import METHODS, Evaluation, Scores
from jemap.plots.style import GREY, panels

# Okabe & Ito's colours, and a marker each, so that the lines can be told apart in any print.
_LINES: dict[str, dict[str, Any]] = {
    "none": {"color": GREY, "linestyle": "--"},
    "map": {"color": "#e69f00", "marker": "s"},
    "shift": {"color": "#009e73", "marker": "^"},
    "eigenvoices": {"color": "#cc79a7", "marker": "D"},
    "emap": {"color": "#0072b2", "marker": "o", "linewidth": 2.5},
}


def curves(evaluation: Evaluation) -> Figure:
    """Each method's error against the tokens enrolled and the share rejected, and EMAP's reliability."""
    figure, (left, middle, right) = panels(3, 14, 4.4)
    _enrolment(left, evaluation.enrolment)
    _rejection(middle, *next(iter(evaluation.tests.items())))
    _reliability(right, evaluation.tests)
    for axes in (left, middle):
        axes.set_ylim(bottom=0)
        axes.grid(axis="y", alpha=0.25)
    figure.legend(handles=middle.lines, loc="outside lower center", ncols=len(METHODS), frameon=False)
    return figure


def _enrolment(axes: Axes, enrolment: dict[int, Scores]) -> None:
    sizes = list(enrolment)
    for method in next(iter(enrolment.values()), ()):
        _line(axes, method, sizes, [scores[method].error for scores in enrolment.values()])
    emap = [scores["emap"] for scores in enrolment.values()]
    low, high = [100 * score.error_low for score in emap], [100 * score.error_high for score in emap]
    axes.fill_between(sizes, low, high, color=_LINES["emap"]["color"], alpha=0.12, linewidth=0)
    axes.set_xscale("function", functions=(np.arcsinh, np.sinh))
    axes.set_xticks(sizes)
    axes.set(xlabel="Tokens enrolled by each speaker", ylabel="Error (%)")
    axes.set_title(f"Held-out speakers, with EMAP's {LEVEL:.0%} interval", loc="left", fontsize=11)


def _rejection(axes: Axes, title: str, scores: Scores) -> None:
    for method, score in scores.items():
        rows = score.rejection
        _line(axes, method, [100 * row.rejected for row in rows], [row.error for row in rows])
    axes.set(xlabel="Least sure tokens rejected (%)", ylabel="Error among the rest (%)")
    axes.set_title(f"{title}, with rejection", loc="left", fontsize=11)


def _reliability(axes: Axes, tests: dict[str, Scores]) -> None:
    """Honest probabilities lie on the diagonal. A band of very few tokens is left out."""
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8, linestyle=":")
    for (title, scores), marker in zip(tests.items(), "os^DvP", strict=False):
        bands = [band for band in scores["emap"].reliability if band.share * scores["emap"].tested >= 10]
        points = [100 * band.confidence for band in bands], [100 * band.accuracy for band in bands]
        axes.plot(*points, marker=marker, markersize=4.5, label=title)
    axes.set(xlim=(0, 102), ylim=(0, 102), xlabel="Probability of the chosen class (%)", ylabel="Right (%)")
    axes.set_title("Reliability of EMAP's probabilities", loc="left", fontsize=11)
    axes.legend(frameon=False, fontsize=9)


def _line(axes: Axes, method: str, positions: Sequence[float], errors: Sequence[float]) -> None:
    axes.plot(positions, 100 * np.array(errors), label=METHODS[method], markersize=4.5, **_LINES[method])
