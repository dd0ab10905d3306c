"""One speaker's classes before and after adaptation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib import colormaps, patheffects, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jemap.errors import JemapError
from jemap.model import Model
from jemap.plots.style import GREY, VERBATIM, find_classes, find_feature, panels
from jemap.profiles import Profiles
from jemap.tables.features import formant, series
from jemap.tables.inputs import as_ids

MOST_CLASSES = 100
LEVEL = 0.8  # the share of a class's tokens that its ellipse should hold
_RADIUS = np.sqrt(-2 * np.log(1 - LEVEL))
_HALO = [patheffects.withStroke(linewidth=2.5, foreground="white")]
_NAME: dict[str, Any] = {"ha": "center", "va": "center", "weight": "bold", "path_effects": _HALO, "zorder": 4}


class _Class(NamedTuple):
    """One class as it is drawn, in the units that came in."""

    centre: Float[np.ndarray, " 2"]
    outline: Float[np.ndarray, "M 2"]


def adaptation(
    profiles: Profiles,
    speaker: str | int,
    x: Any = None,
    labels: Any = None,
    *,
    features: Sequence[str] | None = None,
    classes: Sequence[str | int] | None = None,
) -> Figure:
    """Where each class's tokens are expected, N(mean, S_k + R_k), under the prior and for this speaker.

    `features` names the horizontal and the vertical axis. They default to F2 and F1, which are drawn as a
    vowel chart, or else to the two that part the classes best. Tokens `x` with `labels` are shown as dots.
    Formants with several time points are drawn as tracks.
    """
    model = profiles.model
    if speaker not in profiles:
        raise JemapError(f"there is no profile for speaker {speaker!r}")
    chosen = find_classes(model, classes, MOST_CLASSES)
    tracks = _tracks(model) if features is None else []
    columns = [own[len(own) // 2] for own in tracks] or _columns(model, features)
    posterior = profiles.posterior([speaker])
    assert posterior.variances is not None
    before = _shapes(model, model.prior.mean, model.prior.blocks, columns)
    after = _shapes(model, posterior.means[0], posterior.variances[0], columns)
    counts = profiles.subset(speaker).counts[0]
    dots, dot_classes = _dots(model, x, labels, columns)

    figure, (left, right) = panels(2, 10, 5.2, shared=True)
    for k, colour in zip(chosen, _colours(len(chosen)), strict=True):
        name = str(model.classes[k])
        if tracks:
            for axes, means, said in (
                (left, model.prior.mean, False),
                (right, posterior.means[0], counts[k] > 0),
            ):
                _draw_track(axes, model.to_units(means[k])[tracks], name, colour, said)
        else:
            _draw(left, before[k], name, colour, said=False)
            _draw(right, after[k], name, colour, said=counts[k] > 0)
            right.plot(
                *np.transpose([before[k].centre, after[k].centre]), color=colour, linewidth=1, alpha=0.8
            )
            right.plot(*before[k].centre, "+", color=colour, markersize=5)
        across, up = dots[dot_classes == k].T
        for axes in (left, right):
            axes.scatter(across, up, s=14, color=colour, zorder=3)
    total = f"{counts.sum():,.1f}".removesuffix(".0")
    enrolled = f"{total} token" if total == "1" else f"{total} tokens"
    left.set_title("Before: any speaker", loc="left", fontsize=12)
    right.set_title(f"After: speaker {speaker}, from {enrolled}", loc="left", fontsize=12, **VERBATIM)
    _name_axes(model, columns, left, right)
    if tracks:
        left.set(xlabel="F2", ylabel="F1")
        right.set_xlabel("F2")
    else:
        figure.legend(handles=_key(len(dots) > 0), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _columns(model: Model, features: Sequence[str] | None) -> list[int]:
    if features is not None:
        columns = [find_feature(model, name) for name in features]
        if len(set(columns)) != len(columns) or len(columns) not in (1, 2):
            raise JemapError(f"a chart shows one feature or two different ones, not {list(features)}")
        return columns
    formants = [formant(name) for name in model.coordinates]
    if 1 in formants and 2 in formants:
        return [formants.index(2), formants.index(1)]
    separation = model.prior.mean.var(axis=0) / np.diag(model.prior.noise.mean(axis=0))
    return np.argsort(-separation)[:2].tolist()


def _tracks(model: Model) -> list[list[int]]:
    """The time points of F2 and of F1, if both have the same several; or nothing."""
    points = [[d for d, name in enumerate(model.coordinates) if formant(name) == number] for number in (2, 1)]
    ends = [[model.coordinates[d][2:] for d in own] for own in points]
    return points if ends[0] == ends[1] and len(ends[0]) > 1 and len(set(map(series, ends[0]))) == 1 else []


def _draw_track(axes: Axes, points: Float[np.ndarray, "2 T"], name: str, colour: Any, said: bool) -> None:
    axes.plot(*points, ".-" if said else ".--", color=colour, linewidth=1.6 if said else 1)
    axes.annotate(
        "",
        tuple(points[:, -1]),
        tuple(points[:, -2]),
        arrowprops={"arrowstyle": "-|>", "color": colour, "shrinkB": 0},
    )
    x, y = points[:, 0]
    axes.text(x, y, name, color=colour, size=15 if len(name) <= 2 else 9, **_NAME, **VERBATIM)


def _shapes(
    model: Model, means: Float[np.ndarray, "C D"], variances: Float[np.ndarray, "C D D"], columns: list[int]
) -> list[_Class]:
    """Ellipses for two features; for one, bell curves."""
    factors = np.linalg.cholesky((model.prior.noise + variances)[:, columns][:, :, columns])
    angles = np.linspace(0, 2 * np.pi, 120)
    if len(columns) == 2:
        steps = np.vstack([[0, 0], _RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])])
    else:
        steps = np.vstack([[0], angles[:, None] - np.pi])
    points = np.repeat(means[:, None], len(steps), axis=1)
    points[..., columns] += steps @ factors.mT
    points = model.to_units(points)[..., columns]
    if len(columns) == 1:
        points = np.concatenate([points, np.exp(-(steps**2) / 2) / factors], axis=-1)
    return [_Class(centre, np.array(outline)) for centre, *outline in points]


def _dots(
    model: Model, x: Any, labels: Any, columns: list[int]
) -> tuple[Float[np.ndarray, "N 2"], Int[np.ndarray, " N"]]:
    """Where tokens go, and their classes. In a chart of one feature they lie on the floor."""
    if x is None:
        return np.zeros((0, 2)), np.zeros(0, int)
    points = model.to_units(model.transform(x))[:, columns]
    if labels is None or len(ids := as_ids(labels, "labels", len(points))) != len(points):
        raise JemapError(f"the {len(points)} tokens to draw need a label each")
    return np.pad(points, [(0, 0), (0, 2 - len(columns))]), model.class_names.find(ids)


def _colours(count: int) -> Float[np.ndarray, "K 3"]:
    palette = np.array([colormaps[name](i) for name, n in (("tab10", 10), ("Dark2", 7)) for i in range(n)])
    return 0.85 * palette[np.arange(count) % len(palette), :3]  # darkened, since names are written in them


def _draw(axes: Axes, shape: _Class, name: str, colour: Any, said: bool) -> None:
    axes.fill(*shape.outline.T, color=colour, alpha=0.18 if said else 0.07, linewidth=0)
    axes.plot(*shape.outline.T, color=colour, linewidth=1.6 if said else 1, linestyle="-" if said else "--")
    x, y = shape.centre
    axes.text(x, y, name, color=colour, size=15 if len(name) <= 2 else 9, **_NAME, **VERBATIM)


def _name_axes(model: Model, columns: list[int], left: Axes, right: Axes) -> None:
    names = [model.coordinates[column] for column in columns]
    for axes in (left, right):
        axes.set_xlabel(names[0], **VERBATIM)
    left.set_ylabel(names[1] if len(names) == 2 else "Density", **VERBATIM)
    if model.scale == "log" and not model.projected:
        left.set(xscale="log", yscale="log" if len(names) == 2 else "linear")
        for axis in (left.xaxis, left.yaxis)[: len(names)]:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_locator(ticker.NullLocator())
    if len(names) == 1:
        left.set_yticks([])
    elif [formant(name) for name in names] == [2, 1]:
        left.invert_xaxis()
        left.invert_yaxis()


def _key(with_tokens: bool) -> list[Artist]:
    key = [
        Patch(facecolor=(GREY, 0.18), edgecolor=GREY, linewidth=1.6, label="enrolled"),
        Patch(facecolor=(GREY, 0.07), edgecolor=GREY, linestyle="--", label="not enrolled"),
        Line2D([], [], color=GREY, linewidth=1, marker="+", label="move from the prior"),
        Line2D([], [], color=GREY, linestyle="", marker="o", markersize=4, label="the speaker's tokens"),
    ]
    return key if with_tokens else key[:-1]
