"""The synthetic priors and speakers that the speed benchmarks use."""

import numpy as np
from scipy.linalg import block_diag

import jemap


def wishart(rng, size, *batch):
    """Random Wishart matrices of mean I."""
    draws = rng.normal(size=(*batch, size, 2 * size))
    return draws @ draws.mT / (2 * size)


def make_prior(form, classes, features, rank=None, seed=0):
    rng = np.random.default_rng(seed)
    size = classes * features
    rank = rank or max(1, min(32, size // 3))
    mean = rng.normal(size=(classes, features))
    loadings = rng.normal(size=(classes, features, rank)) * 0.45 / np.sqrt(np.arange(1, rank + 1))
    residual, noise = 0.35 * wishart(rng, features, classes), wishart(rng, features, classes)
    if form == "factor":
        return jemap.Prior.factor(mean, loadings, residual, noise)
    flat = loadings.reshape(size, rank)
    return jemap.Prior.dense(mean, flat @ flat.T + block_diag(*residual) + 0.15 * wishart(rng, size), noise)


def make_counts(pattern, speakers, classes, rng):
    """`pattern` is a name below, or the mean of Poisson counts."""
    shape = (speakers, classes)
    if pattern == "equal":
        return np.tile(1.0 + rng.poisson(2, classes), (speakers, 1))
    if pattern == "nearly equal":
        counts = np.full(shape, 3.0)
        counts[np.arange(speakers), rng.integers(classes, size=speakers)] = rng.integers(8, size=speakers)
        return counts
    if pattern == "fractional":
        return rng.gamma(1.0, 3.0, shape)
    return rng.poisson({"sparse": 0.3, "ragged": 3}.get(pattern, pattern), shape).astype(float)


def make_means(prior, speakers, rng):
    root = prior.loadings.reshape(prior.mean.size, -1) if prior.cov is None else np.linalg.cholesky(prior.cov)
    means = prior.mean + (rng.normal(size=(speakers, root.shape[1])) @ root.T).reshape(
        speakers, *prior.mean.shape
    )
    return means + _draw(prior.residual, speakers, rng) if prior.cov is None else means


def make_sums(prior, counts, rng):
    """Sums of tokens drawn from the prior's own model."""
    counts = counts[..., None]
    sums = counts * make_means(prior, len(counts), rng) + np.sqrt(counts) * _draw(
        prior.noise, len(counts), rng
    )
    return np.ascontiguousarray(sums)


def make_tokens(prior, counts, rng, means=None):
    """x, labels and speakers, in a random order."""
    means = make_means(prior, len(counts), rng) if means is None else means
    labels, speakers = np.divmod(np.repeat(np.arange(counts.size), counts.T.astype(int).ravel()), len(counts))
    x, ends = means[speakers, labels], np.cumsum(counts.sum(0).astype(int))
    for own, root in zip(np.split(x, ends[:-1]), np.linalg.cholesky(prior.noise), strict=True):
        own += rng.normal(size=own.shape) @ root.T
    order = rng.permutation(len(x))
    return x[order], labels[order], speakers[order]


def make_job(prior, speakers, rng):
    """Tokens to enrol, and as many again of the same speakers to classify, with ragged counts."""
    means = make_means(prior, speakers, rng)
    return [
        make_tokens(prior, make_counts("ragged", speakers, len(prior.mean), rng), rng, means)
        for _ in range(2)
    ]


def whole_jobs(model):
    """By name, each as a function of what `make_job` gives."""
    return {
        "Adapt and predict": lambda enrol, test: model.adapt(*enrol).predict(test[0], test[2]),
        "Adapt without labels": lambda enrol, test: model.adapt(enrol[0], None, enrol[2]).counts,
        "Fit": lambda enrol, test: jemap.fit(*enrol),
    }


def _draw(blocks, speakers, rng):
    return (np.linalg.cholesky(blocks) @ rng.normal(size=(*blocks.shape[:2], speakers))).transpose(2, 0, 1)
