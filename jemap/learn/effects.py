"""Covariates' effects on every class and feature at once, by generalised least squares under a prior."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import block_diag, cho_factor, cho_solve

from jemap.core.prior import Prior, block_diagonal, whitened
from jemap.core.stats import add_by
from jemap.errors import JemapError
from jemap.learn import moments
from jemap.learn.corpus import Batch
from jemap.tables.covariates import Covariate, Effects, spans, speakers_design
from jemap.tables.keys import distinct

MOST_EFFECTS = 6000  # terms and the intercept, times classes, times features
NUMBERS_AT_ONCE = 1 << 22
# A speaker's covariate may vary in this share of the sessions, by slips of typing, and by this share in all.
MOST_WITHIN = 0.1
SHRINKING_ROUNDS = 4
# The least variance between levels, so that only rare ones are shrunk: a level's prior counts as one speaker at most,
# or as ten tokens.
LEAST_OF_SPEAKERS, LEAST_OF_TOKENS = 1.0, 0.1
VAGUE = 100.0  # the prior variance of an effect that is not shrunk, over that of tokens of all speakers


class Terms(NamedTuple):
    """The columns that are regressed on. They are centred, so a missing value counts as the average."""

    covariates: tuple[Covariate, ...]
    design: Float[np.ndarray, "N Q"]
    maps: Float[np.ndarray, "C Q T"]  # from the design to the terms, in each class
    units: Float[np.ndarray, " T"]  # of a term, in its covariate's
    spread: Float[np.ndarray, "Q R"]

    @classmethod
    def of(
        cls,
        covariates: Sequence[Covariate],
        design: np.ndarray,
        tokens: Batch,
        sittings: np.ndarray,
        classes: int,
    ) -> "Terms":
        """The owners of the `tokens` are whole speakers. A covariate that hardly varies within one is theirs."""
        sums = add_by(np.zeros((tokens.owners.max() + 1, design.shape[1])), tokens.owners, design)
        own = speakers_design([one._replace(of_speaker=True) for one in covariates], sums)
        found, maps, units, design, deviations = [], [], [], design.copy(), np.zeros_like(own)
        for one, columns in spans(covariates):
            rows = one.known(design[:, columns]) > 0
            values, labels = design[rows, columns], tokens.labels[rows]
            if not len(values):
                raise JemapError(f"the covariate {one.name!r} is empty; leave it out")
            within = ((values - own[tokens.owners[rows], columns]) ** 2).mean(0).sum()
            first, places = distinct(sittings[rows])
            varies = np.bincount(places, (values != values[first][places]).any(1)) > 0
            rarely = varies.sum() <= max(1, MOST_WITHIN * (np.bincount(places) > 1).sum())
            of_speaker = rarely and within <= MOST_WITHIN * values.var(0).sum()
            if of_speaker:
                design[:, columns], known = own[tokens.owners, columns], one.known(own[:, columns]) > 0
                values = own[known, columns]
                deviations[known, columns] = (values - values.mean(0)) / np.sqrt(max(len(values), 1))
            found.append(one._replace(of_speaker=bool(of_speaker)))
            own_map, own_units = _centring(found[-1], values, None if of_speaker else labels, classes)
            maps.append(own_map)
            units += own_units
        joined = np.stack([block_diag(*parts) for parts in zip(*maps, strict=True)])
        scales = np.linalg.norm(deviations, axis=0).clip(min=1e-300)
        spread = scales[:, None] * moments.root((deviations / scales).T @ (deviations / scales))
        terms = cls(tuple(found), design, joined, np.array(units), spread)
        _require_distinct(terms, tokens.labels)
        return terms

    def contexts(self, labels: Int[np.ndarray, " N"]) -> Float[np.ndarray, "C Q"]:
        """Each class's average design, in the covariates of tokens."""
        sums = add_by(np.zeros(self.maps.shape[:2]), labels, self.design)
        return speakers_design([one._replace(of_speaker=not one.of_speaker) for one in self.covariates], sums)

    def values(self, labels: Int[np.ndarray, " N"]) -> Float[np.ndarray, "N T"]:
        found = np.empty((len(labels), len(self.units)))
        for label, own in enumerate(self.maps):
            found[labels == label] = self.design[labels == label] @ own
        return found


def require_room(covariates: Sequence[Covariate], means: int) -> None:
    if covariates and (size := means * (1 + sum(len(one.terms) for one in covariates))) > MOST_EFFECTS:
        widest = max(covariates, key=lambda one: len(one.terms))
        raise JemapError(
            f"there would be {size:,} effects, over all classes and features, and the limit is {MOST_EFFECTS:,}. "
            f"The covariate {widest.name!r} has {len(widest.terms):,} for each"
        )


def estimate(
    prior: Prior, tokens: Batch, terms: Terms, plain: bool
) -> tuple[Float[np.ndarray, "C D"], Effects]:
    """μ0, which is estimated with them, and the effects. Unless `plain`, levels are shrunk towards each other."""
    form, classes = whitened(prior), len(prior.mean)
    flat = None if form.cov is not None else form.loadings.reshape(prior.mean.size, -1)
    cov = form.cov if flat is None else flat @ flat.T + block_diagonal(form.residual)
    x = np.empty_like(tokens.x)
    for label, (mean, whiten) in enumerate(zip(prior.mean, form.whiten, strict=True)):
        x[tokens.labels == label] = (tokens.x[tokens.labels == label] - mean) @ whiten.T
    values = np.column_stack([np.ones(len(x)), terms.values(tokens.labels)])
    information, score = _normal_equations(cov, tokens._replace(x=x), values, classes)

    found, errors = _shrunk(information, score, terms.covariates, cov, prior.mean.shape, plain)
    found = np.einsum("cde,cte->tcd", form.colour, found)
    errors = np.einsum("cde,ctectf,cdf->tcd", form.colour, errors, form.colour) ** 0.5
    offsets, units = np.einsum("cqt,tcd->qcd", terms.maps, found[1:]), terms.units[:, None, None]
    return prior.mean + found[0], Effects(
        terms.covariates,
        offsets,
        terms.spread,
        terms.contexts(tokens.labels),
        found[1:] / units,
        errors[1:] / units,
    )


def _centring(
    one: Covariate, values: Float[np.ndarray, "N Q"], labels: np.ndarray | None, classes: int
) -> tuple[Float[np.ndarray, "C Q T"], list[float]]:
    """Given `labels`, each class has its own centre."""
    if len(values) < 2 or np.ptp(values, axis=0).max() <= 1e-12 * np.abs(values).max():
        raise JemapError(f"the covariate {one.name!r} is constant; leave it out")
    if one.of_speaker and len(one.columns) >= len(values):
        raise JemapError(
            f"the covariate {one.name!r} cannot be told from the {len(values)} speakers who have it"
        )
    centres = np.tile(values.mean(0), (classes, 1))
    if labels is not None:
        counts = np.bincount(labels, minlength=classes)[:, None]
        centres = np.where(counts, add_by(0 * centres, labels, values) / np.maximum(counts, 1), centres)
    if one.levels is not None:
        return np.eye(len(one.levels))[:, 1:] - centres[:, None, 1:], [1.0] * len(one.terms)
    unit = float(values[:, 1].std())
    return np.column_stack([-centres[:, 1], np.ones(classes)])[..., None] / unit, [unit]


def _require_distinct(terms: Terms, labels: Int[np.ndarray, " N"]) -> None:
    values = terms.values(labels)
    products, start = values.T @ values / len(values), 0
    for one in terms.covariates:
        own = slice(start, start := start + len(one.terms))
        before = slice(own.start)
        left = (
            products[own, own]
            - products[own, before] @ np.linalg.pinv(products[before, before], 1e-10) @ products[before, own]
        )
        if np.trace(products[own, own]) < 1e-12:
            raise JemapError(f"the covariate {one.name!r} follows from the label; leave it out")
        if np.trace(left) < 1e-8 * np.trace(products[own, own]):
            others = ", ".join(repr(other.name) for other in terms.covariates[: terms.covariates.index(one)])
            raise JemapError(f"the covariate {one.name!r} follows from {others}; leave one out")


def _normal_equations(
    cov: Float[np.ndarray, "CD CD"], tokens: Batch, values: Float[np.ndarray, "N T"], classes: int
) -> tuple[Float[np.ndarray, "CTD CTD"], Float[np.ndarray, " CTD"]]:
    """With each speaker's means integrated out, for whitened tokens. The first of the `values` is 1."""
    (x, labels, owners, weights), size, features = tokens, values.shape[1], tokens.x.shape[1]
    weighted, speakers = values if weights is None else weights[:, None] * values, owners.max() + 1
    totals = add_by(
        np.zeros((speakers * classes, size + features)),
        owners * classes + labels,
        np.column_stack([weighted, weighted[:, :1] * x]),
    )
    totals, sums = np.split(totals.reshape(speakers, classes, -1), [size], axis=2)
    information, score = np.zeros(2 * (classes, size, features)), np.zeros((classes, size, features))
    for label in range(classes):
        rows = labels == label
        information[label, :, :, label] = np.einsum(
            "qr,de->qdre", weighted[rows].T @ values[rows], np.eye(features)
        )
        score[label] = weighted[rows].T @ x[rows]
    for start in range(
        0, speakers, step := 1 + NUMBERS_AT_ONCE // (len(cov) * max(len(cov), size * features))
    ):
        own, theirs = totals[start : start + step], sums[start : start + step]
        counts = np.repeat(own[..., 0], features, axis=1)
        posterior = np.linalg.solve(np.eye(len(cov)) + cov * counts[:, None], cov)
        score -= np.einsum(
            "pcq,pcd->cqd", own, (posterior @ theirs.reshape(len(own), -1, 1)).reshape(theirs.shape)
        )
        for label, rows in enumerate(
            posterior.reshape(len(own), classes, features, classes, 1, features).swapaxes(0, 1)
        ):
            information[label] -= np.tensordot(own[:, label], rows * own[:, None, :, :, None], (0, 0))
    return information.reshape(score.size, -1), score.ravel()


def _shrunk(
    information: Float[np.ndarray, "CTD CTD"],
    score: Float[np.ndarray, " CTD"],
    covariates: Sequence[Covariate],
    cov: Float[np.ndarray, "CD CD"],
    shape: tuple[int, ...],
    plain: bool,
) -> tuple[Float[np.ndarray, "C T D"], Float[np.ndarray, "C T D C T D"]]:
    """The effects and their covariance. Where there are three levels or more, the variance between them is learned."""
    (classes, features), size = shape, len(score) // len(cov)
    places = np.arange(len(score)).reshape(classes, size, features).swapaxes(0, 1).reshape(size, -1)
    blocks = np.split(places[1:], np.cumsum([len(one.terms) for one in covariates])[:-1])
    shrunk = [len(one.terms) > 1 and not plain for one in covariates]
    units = [
        _precision(one, cov) if wanted else np.eye(block.size)
        for one, block, wanted in zip(covariates, blocks, shrunk, strict=True)
    ]
    variances = np.where(shrunk, 1.0, (1e8 if plain else VAGUE) * (1 + cov.diagonal().mean()))
    for _ in range(SHRINKING_ROUNDS if any(shrunk) else 1):
        whole = information.copy()
        for block, unit, variance in zip(blocks, units, variances, strict=True):
            whole[np.ix_(block.ravel(), block.ravel())] += unit / variance
        errors = cho_solve(cho_factor(whole), np.eye(len(whole)))
        found = errors @ score
        for index in np.flatnonzero(shrunk).tolist():  # MacKay's update
            own, unit = blocks[index].ravel(), units[index]
            determined = len(own) - np.vdot(unit, errors[np.ix_(own, own)]) / variances[index]
            least = LEAST_OF_SPEAKERS if covariates[index].of_speaker else LEAST_OF_TOKENS
            variances[index] = max(found[own] @ unit @ found[own] / max(determined, 1e-9), least)
    return found.reshape(classes, size, features), errors.reshape(2 * (classes, size, features))


def _precision(one: Covariate, cov: Float[np.ndarray, "CD CD"]) -> Float[np.ndarray, "TCD TCD"]:
    """Of differences from the first level, where levels differ as speakers do, or as tokens do."""
    identity, size = np.eye(len(cov)), len(one.terms)
    return np.kron(
        np.eye(size) - 1 / (size + 1),
        np.linalg.inv(cov + LEAST_OF_TOKENS * identity) if one.of_speaker else identity,
    )
