"""First estimates of S_k, the covariance of a speaker's tokens about their own class mean."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.learn.corpus import FOLDS, Averages, class_products

ASSUMED_SHARE = 0.3  # of what a speaker shift leaves over, when no cell has two tokens to show it
COPIES = 0.02  # of what a shift leaves over, below which the scatter of two or three tokens is no noise
PULLS = 12 * 2.0 ** np.arange(7)  # in tokens for each feature


class Noise(NamedTuple):
    """S_k = (scatter + pull · pooled) / (repeats + pull), unless it is tied to the pooled one."""

    scatter: Float[np.ndarray, "C D D"]
    repeats: Float[np.ndarray, " C"]
    pooled: Float[np.ndarray, "D D"]
    pull: Float[np.ndarray, " C"]
    tied: bool
    assumed: bool

    @property
    def estimate(self) -> Float[np.ndarray, "C D D"]:
        if self.tied:
            return np.tile(self.pooled, (len(self.scatter), 1, 1))
        return pulled(self.scatter, self.repeats, self.pooled, self.pull)

    def transformed(self, matrix: Float[np.ndarray, "D D"]) -> "Noise":
        return self._replace(scatter=matrix.T @ self.scatter @ matrix, pooled=matrix.T @ self.pooled @ matrix)


def estimate_noise(cells: Averages, kind: str, plain: bool, spread: Float[np.ndarray, " D"]) -> Noise:
    """`spread` is each feature's overall variance. `plain` pulls no class that has enough tokens of its own."""
    classes, features = cells.offsets.shape[1:]
    scatter, repeats = cells.scatter, cells.repeats
    assumed = bool(repeats.sum() < 2 * features + 2 or _are_copies(cells, spread))
    if assumed:
        scatter, repeats = _left_by_a_shift(cells)
        scatter *= ASSUMED_SHARE
    pooled = scatter.sum((0, 1)) / max(repeats.sum(), 1)
    # A feature that no speaker ever varies within a class, or too few tokens, would leave it singular.
    if np.linalg.eigvalsh(pooled / np.outer(spread**0.5, spread**0.5))[0] < 1e-9:
        pooled = pooled + np.diag(spread) * (0.1 if repeats.sum() < 2 * features else 1e-6)
        pulls = np.full(classes, 5.0 * features)
    elif kind == "tied":
        pulls = np.zeros(classes)
    elif kind == "class" or plain:
        whiten = np.linalg.inv(np.linalg.cholesky(pooled))
        singular = np.linalg.eigvalsh(whiten @ scatter.sum(0) @ whiten.T)[:, 0] < 1e-6 * (repeats.sum(0) + 1)
        pulls = singular * (features + 1.0)
    else:
        pulls = np.full(classes, choose_pull(scatter, repeats, pooled))
    return Noise(scatter.sum(0), repeats.sum(0), pooled, pulls, kind == "tied", assumed)


def without_fold(noise: Noise, cells: Averages, fold: int) -> Noise:
    repeats = noise.repeats - cells.repeats[fold]
    if noise.assumed or repeats.sum() < 2 * len(noise.pooled) + 2:
        return noise
    scatter, extra = (
        noise.scatter - cells.scatter[fold],
        noise.pooled - noise.scatter.sum(0) / noise.repeats.sum(),
    )
    pooled = scatter.sum(0) / repeats.sum() + extra + 1e-6 * noise.pooled
    return noise._replace(scatter=scatter, repeats=repeats, pooled=pooled, pull=np.maximum(noise.pull, 1))


def _are_copies(cells: Averages, spread: Float[np.ndarray, " D"]) -> bool:
    """Rows that were copied, or measured twice over, show no more of the noise than single ones do."""
    within = np.linalg.diagonal(cells.scatter).sum((0, 1)) / cells.repeats.sum()
    if cells.counts.sum() > 3 * np.count_nonzero(cells.counts):
        return bool((within < 1e-10 * spread).all())
    left, freedom = _left_by_a_shift(cells)
    between = np.linalg.diagonal(left).sum((0, 1)) / max(freedom.sum(), 1)
    return bool((within < np.maximum(COPIES * between, 1e-10 * spread)).all())


def pulled(
    scatter: np.ndarray, repeats: np.ndarray, target: np.ndarray, pull: np.ndarray | float
) -> np.ndarray:
    return (scatter + np.multiply.outer(pull, target)) / (repeats + pull)[:, None, None]


def choose_pull(
    scatter: Float[np.ndarray, "F C D D"], repeats: Float[np.ndarray, "F C"], pooled: Float[np.ndarray, "D D"]
) -> float:
    """Half the pull under which held-out speakers' scatter is likeliest, and at least 6 tokens a feature.

    Classes' differences in spread help to tell them apart by more than the likelihood credits.
    """
    some = slice(None, None, 1 + scatter.shape[1] // 100)
    whiten = np.linalg.inv(np.linalg.cholesky(pooled))
    scatter, repeats, pulls = whiten @ scatter[:, some] @ whiten.T, repeats[:, some], PULLS * len(pooled)
    values, axes = np.linalg.eigh(scatter.sum(0) - scatter)
    seen = (axes * (scatter @ axes)).sum(-2)
    weights = (repeats.sum(0) - repeats)[..., None]
    variances = [(values.clip(min=0) + pull) / (weights + pull) for pull in pulls]
    losses = [(seen / v + repeats[..., None] * np.log(v)).sum() for v in variances]
    return float(pulls[np.argmin(losses)] / 2)


def _left_by_a_shift(cells: Averages) -> tuple[Float[np.ndarray, "F C D D"], Float[np.ndarray, "F C"]]:
    heard = (cells.counts > 0).astype(float)
    left = (cells.offsets - class_centres(cells)) * heard[..., None]
    said = heard.sum(1, keepdims=True)
    freedom = heard
    if (said > 1).mean() > 0.5:
        left -= heard[..., None] * left.sum(1, keepdims=True) / np.maximum(said, 1)[..., None]
        freedom = heard * (1 - 1 / np.maximum(said, 1))
    freedom = freedom * (1 - 1 / np.maximum(heard.sum(0), 1))
    folds = [slice(fold, None, FOLDS) for fold in range(FOLDS)]
    scatter = np.stack([class_products(left[fold], heard[fold]) for fold in folds])
    return scatter, np.stack([freedom[fold].sum(0) for fold in folds])


def class_centres(cells: Averages) -> Float[np.ndarray, "C D"]:
    """The average over speakers of their class averages."""
    return cells.offsets.sum(0) / np.maximum(np.count_nonzero(cells.counts, axis=0), 1)[:, None]
