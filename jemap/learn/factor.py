"""Fitting the factor form directly, with no CD×CD matrix: S0 = U Uᵀ + class blocks."""

import numpy as np
from jaxtyping import Float

from jemap.arrays import log_evidence
from jemap.batching.pieces import Spread, padded
from jemap.batching.place import Place
from jemap.batching.programs import fetch, one_off
from jemap.core.prior import Prior
from jemap.learn import moments
from jemap.learn.corpus import Averages
from jemap.learn.loadings import Loadings, fit_loadings, regression, start
from jemap.learn.optimise import Fitted
from jemap.learn.settings import Settings
from jemap.solvers.base import Work

SHIFT_SHARES = (0.0, 0.05, 0.2, 0.5, 0.8, 1.0)
MOST_SPEAKERS = 20_000
WORTH_DOUBLING = 1e-3  # nats for each coordinate of a held-out average


def held_out_count(speakers: int) -> int:
    """The last speakers are held out."""
    return min(speakers // 5, 200)


def score(prior: Prior, cells: Averages) -> float:
    """The log evidence of the held-out speakers, for each coordinate of their averages."""
    held = cells.take(slice(len(cells.counts) - held_out_count(len(cells.counts)), None))
    return float(log_evidence(prior, *held.stats).sum()) / max(
        np.count_nonzero(held.counts) * held.offsets.shape[-1], 1
    )


class FactorFit:
    """Chooses the rank, and the share of a plain speaker shift to blend in, on held-out speakers."""

    def __init__(
        self,
        cells: Averages,
        noise: np.ndarray,
        origins: np.ndarray,
        settings: Settings,
    ) -> None:
        eigenvoices = settings.structure == "eigenvoices"
        self.cells, self.noise, self.origins, self.eigenvoices = cells, noise, origins, eigenvoices
        speakers, (classes, features) = len(cells.counts), origins.shape
        self.colour = np.linalg.cholesky(noise)
        self.whitened = np.ascontiguousarray(
            (cells.offsets.swapaxes(0, 1) @ np.linalg.inv(self.colour).mT).swapaxes(0, 1)
        )
        self.place = Place.of()
        self.resident = self.place.put(
            [padded(array[:MOST_SPEAKERS]) for array in (cells.counts, self.whitened)]
        )
        seen = speakers - held_out_count(speakers)
        most = max(min(seen - 1, classes * features, int((2**25 / classes) ** 0.5)), 1)
        self.rank, self.share, self.score, self.passes = (
            min(settings.ranks[0], most),
            0.0 if eigenvoices else 0.8,
            -np.inf,
            0,
        )
        if seen == speakers:
            return
        tried = []
        for rank in sorted({min(rank, most) for rank in settings.ranks[0 if eigenvoices else 2 :]}):
            settings.begin(f"fitting a factor prior of rank {rank}")
            prior = self._factors(rank, seen).prior
            found = score(prior, cells)
            if found < self.score + WORTH_DOUBLING:
                break
            self.rank, self.score = rank, found
            tried.append(prior)
        if not eigenvoices:
            self.score, shift = -np.inf, self._shift(seen)
            for share in SHIFT_SHARES:
                if (found := score(_blend(tried[-1], shift, share), cells)) < self.score:
                    break
                self.share, self.score = share, found

    def on_everyone(self) -> Fitted:
        found = self._factors(self.rank, len(self.whitened))
        prior = (
            found.prior
            if self.eigenvoices
            else _blend(found.prior, self._shift(len(self.whitened)), self.share)
        )
        return found._replace(
            prior=prior, strength=len(self.whitened) * self.share / max(1 - self.share, 1e-3)
        )

    def _shift(self, speakers: int) -> Prior:
        return moments.shift(self.cells.take(slice(speakers)), self.noise).prior(self.noise)

    def _factors(self, rank: int, speakers: int) -> Fitted:
        speakers = min(speakers, MOST_SPEAKERS)
        counts, whitened = self.cells.counts[:speakers], self.whitened[:speakers]
        state = start(counts, whitened, rank, self.eigenvoices)
        spread = Spread.over(
            self.place, len(self.resident[0]), Work(max(self.origins.size, 4 * rank**2), together=16)
        )
        tolerance = 2e-4 * int(np.count_nonzero(counts)) * whitened.shape[-1]
        state, converged, passes = fetch(
            one_off(fit_loadings, 10 * (self.resident[1].size + len(self.resident[1]) * rank**2))(
                state, self.resident, speakers, regression(self.origins), self.colour, tolerance, spread
            )
        )
        self.passes += int(passes)
        mean, loadings = (self.colour @ state.mean[..., None])[..., 0], self.colour @ state.loadings
        residual = np.zeros_like(self.noise) if self.eigenvoices else self._blocks(state, counts, whitened)
        return Fitted(Prior(mean, self.noise, None, loadings, residual), bool(converged), self.passes)

    def _blocks(
        self, state: Loadings, counts: np.ndarray, whitened: np.ndarray
    ) -> Float[np.ndarray, "C D D"]:
        """Full class blocks at last: their size from EM, and their shape from what the loadings leave over."""
        counts, left = counts[:2000], whitened[:2000] - state.mean
        weights, flat = (
            counts / (1 + counts * state.tau),
            state.loadings.reshape(-1, state.loadings.shape[-1]),
        )
        core = np.eye(flat.shape[1]) + np.tensordot(weights, state.products, 1)
        latent = np.linalg.solve(
            core, ((weights[..., None] * left).reshape(len(left), -1) @ flat)[..., None]
        )[..., 0]
        left -= (latent @ flat.T).reshape(left.shape)
        left = (left.swapaxes(0, 1) @ self.colour.mT).swapaxes(0, 1)
        blocks = moments.class_blocks(left, counts, self.noise, pull=10)
        # The loadings' own uncertainty is variance too, for a speaker whom they were not fitted on.
        doubt = (np.trace(state.products, axis1=1, axis2=2) - (state.loadings**2).sum((1, 2))) / left.shape[
            -1
        ]
        seen = np.trace(np.linalg.solve(self.noise, blocks), axis1=1, axis2=2) / left.shape[-1]
        wanted = state.tau + doubt
        blocks *= np.minimum(1, wanted / np.maximum(seen, 1e-12))[:, None, None]
        return blocks + np.maximum(wanted - seen, 0)[:, None, None] * self.noise


def _blend(one: Prior, other: Prior, share: float) -> Prior:
    """The factor form's hyperprior: S0 is a weighted mean of the two."""
    parts = [
        np.sqrt(weight) * prior.loadings for weight, prior in ((1 - share, one), (share, other)) if weight
    ]
    return one._replace(
        loadings=np.concatenate(parts, -1), residual=(1 - share) * one.residual + share * other.residual
    )
