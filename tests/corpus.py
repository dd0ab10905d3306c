"""A small named model with tokens drawn from it, and the same work done the slow, obvious way."""

from functools import cache
from typing import NamedTuple

import numpy as np
from oracle import condition, draw_tokens, random_prior
from scipy.special import softmax
from scipy.stats import multivariate_normal

import jemap

CLASSES = ["E", "e", "ə", "NA"]
FEATURES = ("F1", "F2", "F3")
IDS = ["007", "7", "1e3", "NA", "=1+1", "", "Zoë", "a rather longer id than the others"]


class Sample(NamedTuple):
    x: np.ndarray
    labels: np.ndarray
    speakers: np.ndarray

    def part(self, rows):
        return Sample(*(column[rows] for column in self))


@cache
def model(form="dense"):
    prior = random_prior(np.random.default_rng(0), len(CLASSES), len(FEATURES), form)
    return jemap.Model(prior, CLASSES, [0.1, 0.2, 0.3, 0.4], jemap.Columns(FEATURES, ("speaker",), "label"))


def sample(seed=0, form="dense"):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(1.5, (len(IDS), len(CLASSES))) + np.eye(1, len(CLASSES))
    x, labels, owners = draw_tokens(rng, model(form).prior, counts)
    return Sample(x, np.array(CLASSES)[labels], np.array(IDS)[owners]).part(rng.permutation(len(x)))


def one_hot(labels, classes=CLASSES):
    return (np.asarray(labels)[:, None] == np.asarray(classes)).astype(float)


def tally(x, shares, speakers, ids):
    """Counts and sums from a (tokens, C) matrix of shares."""
    whose = one_hot(speakers, ids)
    return whose.T @ shares, np.einsum("np,nk,nd->pkd", whose, shares, x)


def log_densities(prior, counts, sums, x, owners):
    means, blocks, _ = condition(prior, counts, sums)
    return gaussian_log_densities(means, blocks + prior.noise, x, owners)


def gaussian_log_densities(means, covariances, x, owners):
    found, owners = np.empty((len(x), means.shape[1])), np.asarray(owners)
    for p, k in np.ndindex(means.shape[:2]):
        if (owners == p).any():
            found[owners == p, k] = multivariate_normal(means[p, k], covariances[p, k]).logpdf(x[owners == p])
    return found


def probabilities(model, counts, sums, x, owners):
    return softmax(log_densities(model.prior, counts, sums, x, owners) + np.log(model.class_probs), axis=1)


def annealed_labels(model, counts, sums, x, owners, densities=log_densities):
    """Each token's weighted shares after the runs that docs/model.md describes under "No labels"."""
    ids, classes, chance = range(len(counts)), counts.shape[1], model.class_probs @ model.class_probs

    def worth(said, most):
        return np.minimum(1, most * said.sum(1) / np.maximum((said**2).sum(1), 1e-300))[:, None]

    def run(powers, belief):
        shares = np.zeros((len(x), classes))
        for most, power in zip([0, 1, 1, 1, 1, 2, 4, 8, 16], powers, strict=False):
            said, totals = tally(x, shares, owners, ids)
            known = counts + worth(said, most) * said, sums + worth(said, most)[..., None] * totals
            frequencies = np.log(said + belief * classes * model.class_probs)[owners]
            shares = softmax(power * densities(model.prior, *known, x, owners) + frequencies, axis=1)
        said = tally(x, shares, owners, ids)[0]
        expected = said.sum(1) ** 2 * chance + said.sum(1) * (1 - chance) / 2
        return shares, worth(said, 1)[owners], (expected / np.maximum((said**2).sum(1), 1e-300))[owners, None]

    few, discount, first = run([1, 1, 1], 0.3)
    every, _, second = run([0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1], 20)
    return np.where((first > 0.7) | (first > 0.5) & (second > 0.95), every, discount * few)


def contents(profiles):
    """Each speaker's counts and sums side by side."""
    counts, sums = profiles.cells.stats(profiles.cells.rows)
    return dict(zip(profiles.speakers.tolist(), np.concatenate([counts[..., None], sums], -1), strict=True))


def assert_same(found, expected):
    found, expected = (side if isinstance(side, dict) else contents(side) for side in (found, expected))
    assert found.keys() == expected.keys()
    for speaker, totals in expected.items():
        np.testing.assert_allclose(found[speaker], totals, rtol=1e-10, atol=1e-10)
