"""Which classes move together from one speaker to the next."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from matplotlib.figure import Figure
from scipy.cluster import hierarchy

from jemap.core.prior import Prior
from jemap.model import Model
from jemap.plots.style import VERBATIM, find_classes, find_feature, panels

MOST_CLASSES = 500
MOST_NAMED = 100
MOST_NUMBERED = 15


def correlations(
    model: Model, feature: str | None = None, *, classes: Sequence[str | int] | None = None
) -> Figure:
    """The correlation across speakers between each two classes' means, with like classes side by side.

    It is that of one `feature`, or else pooled over all features, each in units of the token noise.
    """
    chosen = find_classes(model, classes, MOST_CLASSES)
    if feature is None:
        metric, subject = np.linalg.inv(model.prior.noise.mean(axis=0)), "all features"
    else:
        column = find_feature(model, feature)
        metric, subject = np.diag(np.arange(len(model.coordinates)) == column), model.coordinates[column]
    matrix = _correlation(model.prior, chosen, metric)
    order = _like_beside_like(matrix)
    matrix, names = matrix[np.ix_(order, order)], [str(name) for name in model.classes[chosen[order]]]

    side = np.clip(2.5 + 0.25 * len(names), 5.5, 14)
    figure, (axes,) = panels(1, side + 1, side)
    signed = matrix.min() < 0
    image = axes.imshow(matrix, cmap="RdBu_r" if signed else "YlGnBu", vmin=-1 if signed else 0, vmax=1)
    figure.colorbar(image, shrink=0.7, label="Correlation across speakers")
    axes.set_title(f"Which classes move together: {subject}", loc="left", fontsize=11, **VERBATIM)
    axes.spines[:].set_visible(False)
    ticks = range(0, len(names), -(-len(names) // MOST_NAMED))
    shown = [names[tick] for tick in ticks]
    axes.set_xticks(ticks, shown, rotation=90 if max(map(len, shown)) > 2 else 0, **VERBATIM)
    axes.set_yticks(ticks, shown, **VERBATIM)
    axes.tick_params(length=0, labelsize=11 if len(names) <= MOST_NUMBERED else 8)
    if len(names) <= MOST_NUMBERED:
        for (row, column), value in np.ndenumerate(matrix):
            colour = "white" if abs(value) > 0.6 else "black"
            axes.text(column, row, f"{value:z.2f}", ha="center", va="center", color=colour, fontsize=7.5)
    return figure


def _correlation(
    prior: Prior, chosen: Int[np.ndarray, " K"], metric: Float[np.ndarray, "D D"]
) -> Float[np.ndarray, "K K"]:
    """tr(metric B_kl) for the blocks B_kl of S0, scaled to a unit diagonal."""
    classes, features = prior.mean.shape
    if prior.cov is not None:
        blocks = prior.cov.reshape(classes, features, classes, features)
        traces = np.einsum("kdle,de->kl", blocks, metric)[np.ix_(chosen, chosen)]
    else:
        assert prior.loadings is not None
        loadings = prior.loadings[chosen]
        traces = np.tensordot(loadings, metric @ loadings, axes=((1, 2), (1, 2)))
    variances = np.einsum("kde,de->k", prior.blocks[chosen], metric)
    np.fill_diagonal(traces, variances)
    spread = np.sqrt(np.where(variances > 0, variances, 1))  # a class that never moves correlates with none
    return traces / np.outer(spread, spread)


def _like_beside_like(matrix: Float[np.ndarray, "K K"]) -> Int[np.ndarray, " K"]:
    if len(matrix) < 3:
        return np.arange(len(matrix))
    distances = np.maximum(1 - matrix[np.triu_indices_from(matrix, 1)], 0)
    return hierarchy.leaves_list(hierarchy.linkage(distances, "average", optimal_ordering=True))
