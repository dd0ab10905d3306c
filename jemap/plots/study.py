"""Pictures across speakers: a class over a covariate, and a pair of classes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jemap.errors import JemapError
from jemap.model import Model
from jemap.plots.style import GREY, VERBATIM, find_classes, find_feature, panels
from jemap.profiles import Profiles
from jemap.tables import arrow
from jemap.tables.covariates import Covariate, spans
from jemap.tables.features import formant, key

BLUE, RED = "#1f5fa8", "#c2410c"
MOST_PANELS = 4
SIGNIFICANT = 0.1


def change(
    profiles: Profiles, label: str | int, covariate: str, *, features: Sequence[str] | None = None
) -> Figure:
    """Each speaker's mean of one class, with its 90% interval, over one of their covariates; and the fitted effect."""
    model = profiles.model
    (k,), (one, columns), chosen = (
        find_classes(model, [label], 1),
        _covariate(model, covariate),
        _features(model, features),
    )
    table = profiles.export().read_all()
    table = table.filter(pc.and_(pc.equal(table["label"], model.labels[k]), table[one.name].is_valid()))
    if not len(table):
        raise JemapError(f"no speaker has a value of {one.name!r}")
    places = _places(one, table[one.name])
    steps = np.arange(len(one.levels)) if one.levels else np.array([places.min(), places.max()])
    design = np.eye(len(steps)) if one.levels else np.column_stack([np.ones(2), steps])
    assert model.covariates is not None
    fitted = model.to_units(model.prior.mean[k] + design @ model.covariates.offsets[columns, k])

    figure, axes = panels(len(chosen), 1 + 4.5 * len(chosen), 4.2)
    for panel, feature in zip(axes, chosen, strict=True):
        name = model.coordinates[feature]
        mean, low, high = (arrow.to_numpy(table[name + end]) for end in ("", "_low", "_high"))
        panel.vlines(places, low, high, color=BLUE, alpha=0.25, linewidth=0.8)
        panel.scatter(places, mean, s=12, color=BLUE, linewidth=0)
        panel.plot(
            steps, fitted[:, feature], "_" if one.levels else "-", color=RED, markersize=40, markeredgewidth=2
        )
        _name_axis(panel, one)
        panel.set_ylabel(name, **VERBATIM)
    figure.suptitle(f"{label}: speakers' means, and the effect of {one.name}", x=0.01, ha="left", **VERBATIM)
    return figure


def pair(profiles: Profiles, a: str | int, b: str | int, covariate: str | None = None) -> Figure:
    """How far apart each speaker keeps two classes: in order of that distance, or over one of their covariates."""
    table = profiles.export_comparison(a, b).read_all()
    one = None if covariate is None else _covariate(profiles.model, covariate)[0]
    table = table.filter(table[one.name].is_valid()) if one else table.sort_by("distance")
    places = _places(one, table[one.name]) if one else 1 + np.arange(len(table))
    distance, p_same = arrow.to_numpy(table["distance"]), arrow.to_numpy(table["p_same"], np.nan)
    kinds = [
        (p_same < SIGNIFICANT, BLUE, f"distinct (p < {SIGNIFICANT})"),
        (p_same >= SIGNIFICANT, RED, "not shown to differ"),
        (np.isnan(p_same), GREY, "did not say both"),
    ]
    figure, (axes,) = panels(1, 7, 4.5)
    for rows, colour, name in kinds:
        if rows.any():
            axes.scatter(places[rows], distance[rows], s=16, color=colour, linewidth=0, label=name)
    _name_axis(axes, one or Covariate("Speakers, in order of distance", None))
    axes.set_ylabel("Distance, in standard deviations of a token")
    axes.set_ylim(bottom=0)
    axes.set_title(f"{a} and {b}", loc="left", fontsize=12, **VERBATIM)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _covariate(model: Model, name: str) -> tuple[Covariate, slice]:
    own = [
        span for span in spans(model.covariates.covariates if model.covariates else ()) if span[0].of_speaker
    ]
    for one, columns in own:
        if key(one.name) == key(name):
            return one, columns
    known = ", ".join(one.name for one, _ in own) or "none"
    raise JemapError(f"{name!r} is not among the model's covariates of speakers, which are: {known}")


def _features(model: Model, names: Sequence[str] | None) -> list[int]:
    """By default the middle of F1's and of F2's time points, or else the first two features."""
    if names is not None:
        if not 0 < len(names) <= MOST_PANELS:
            raise JemapError(f"this picture holds 1 to {MOST_PANELS} features, not {len(names)}")
        return [find_feature(model, name) for name in names]
    points = [[d for d, name in enumerate(model.coordinates) if formant(name) == number] for number in (1, 2)]
    return [own[len(own) // 2] for own in points if own] or list(range(len(model.coordinates)))[:2]


def _places(one: Covariate, values: pa.ChunkedArray) -> np.ndarray:
    if one.levels is None:
        return arrow.to_numpy(values)
    return one.design(arrow.whole(values)).argmax(1) + np.random.default_rng(0).uniform(
        -0.2, 0.2, len(values)
    )


def _name_axis(axes: Axes, one: Covariate) -> None:
    axes.set_xlabel(one.name, **VERBATIM)
    if one.levels:
        axes.set_xticks(range(len(one.levels)), one.levels, **VERBATIM)
