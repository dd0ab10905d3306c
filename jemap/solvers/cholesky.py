"""Cholesky: one factorisation of a dense system for each speaker.

In whitened coordinates, with M = I + N^½ S0 N^½ over the heard classes and a = N^½ (A − μ0):

    eq. 10   μ̂ = μ0 + S0 N^½ M⁻¹ a
    eq. 12   K = S0 − S0 N^½ M⁻¹ N^½ S0,   whose heard blocks are also (I − M⁻¹) / n_k
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Bool, Float

from jemap.core.evidence import from_deviance, root_counts
from jemap.core.linalg import LEAF, Tiles, grams, is_precise, tiled_inverse_root, total
from jemap.core.namespace import Array
from jemap.core.posterior import means_from
from jemap.core.prior import Prior, Whitened, diagonal_blocks
from jemap.core.stats import Stats, deviations
from jemap.solvers.base import Solution, Solver, Work, coloured, dense_form, marked_first, submatrix


@dataclass(frozen=True)
class Cholesky(Solver):
    heard: int | None = None  # factorise only this many classes, and take only speakers who said no more
    tiled: bool = True  # faster to run, and slower to compile

    def init(self, prior: Prior, reference: Array) -> Whitened:
        return dense_form(prior)

    def takes(self, counts: Float[Array, "*P C"], reference: Array) -> Bool[Array, "*P"] | bool:
        return self.heard is None or (counts > 0).sum(-1) <= self.heard

    def work(self, prior: Prior, variances: bool) -> Work:
        size, features = prior.mean.size, prior.mean.shape[1]
        heard = size if self.heard is None else self.heard * features
        return Work(
            max(heard**2 // 3, variances * max(heard * (size - heard) // 2, size * features), 8 * size)
        )

    def solve(self, form: Whitened, stats: Stats) -> Solution:
        classes, features = form.mean.shape
        heard = min(self.heard or classes, classes)
        order, places = marked_first(stats.counts > 0) if heard < classes else (None, None)
        groups, unsaid = self._groups(heard, features), slice(heard, classes)
        tiles = range(len(groups))

        def of(values: Array, group: slice) -> Array:
            return values[group if order is None else order[group]]

        def in_order(parts: list[Array]) -> Array:
            return jnp.concatenate(parts)[slice(None) if places is None else places]

        def cov(rows: slice, columns: slice) -> Array:
            if order is not None:
                return submatrix(form.cov, order[rows], order[columns], classes)
            return form.cov[
                tuple(slice(part.start * features, part.stop * features) for part in (rows, columns))
            ]

        roots = root_counts(stats.counts)
        scale = [jnp.repeat(of(roots, group), features) for group in groups]
        root, excess = tiled_inverse_root(
            lambda i, j: scale[i][:, None] * cov(groups[i], groups[j]) * scale[j],
            len(groups),
            self.tiled * (1 if len(scale[-1]) < 250 else 2),
        )

        averages = deviations(form, stats) / roots[:, None]
        half = [total(of(averages, groups[i]).ravel() @ root[i, j] for i in tiles[: j + 1]) for j in tiles]
        weights = [
            (scale[i] * total(root[i, j] @ half[j] for j in tiles[i:])).reshape(-1, features) for i in tiles
        ]
        blocks = [_heard_blocks(root, excess, i, of(roots, groups[i])) for i in tiles]
        if order is not None:
            cross = [cov(unsaid, group) * factor for group, factor in zip(groups, scale, strict=True)]
            explained = [grams(total(cross[i] @ root[i, j] for i in tiles[: j + 1]), features) for j in tiles]
            blocks.append(of(diagonal_blocks(form.cov, classes), unsaid) - total(explained))
            weights.append(jnp.zeros_like(averages[unsaid]))

        entries = of(stats.counts[:, None] * form.cov.diagonal().reshape(averages.shape), slice(heard))
        pivots = jnp.concatenate(excess)
        deviance = (jnp.concatenate(half) ** 2 + jnp.log1p(pivots)).sum()
        return Solution(
            self.takes(stats.counts, None) & is_precise(entries.ravel(), pivots),
            means_from(form, (in_order(weights).ravel() @ form.cov).reshape(averages.shape)),
            coloured(form, in_order(blocks)),
            from_deviance(form, stats.counts, deviance),
        )

    def _groups(self, heard: int, features: int) -> list[slice]:
        """The classes of each tile. More tiles skip more zeros, but their products are smaller."""
        most = 1 if not self.tiled else 4 if heard * features > 200 else 3
        count = min(most, heard, -(-heard * features // LEAF))
        return [slice(heard * i // count, heard * (i + 1) // count) for i in range(count)]


def _heard_blocks(
    root: Tiles, excess: list[Array], i: int, roots: Float[Array, " H"]
) -> Float[Array, "H D D"]:
    """(I − M⁻¹)_kk / n_k for tile `i`. The ones are cancelled by hand, so a count near zero loses no digits."""
    features = len(excess[i]) // len(roots)
    shortfall = excess[i] / (1 + excess[i]) - (jnp.triu(root[i, i], 1) ** 2).sum(-1)
    blocks = jnp.where(
        jnp.eye(features, dtype=bool), shortfall.reshape(-1, features, 1), -grams(root[i, i], features)
    )
    for j in range(i + 1, len(excess)):
        blocks -= grams(root[i, j], features)
    return blocks / roots[:, None, None] ** 2
