"""Backhausen's decision model on spoken Arabic digits: rejection, and his identifier on a codebook.

    python -m bench.digits [CORPUS]

Speakers are held out in five folds. Each enrols one token of each digit, and the rest are tested.
"""

import argparse
from collections import defaultdict

import numpy as np
from scipy.cluster.vq import kmeans2, vq

import jemap
from bench import report
from bench.corpora import load
from jemap.evaluation.metrics import REJECTED_SHARES, Outcome, rejection_curve
from jemap.evaluation.protocol import Mask, Trial, held_out, standard_tests
from jemap.evaluation.sample import Sample
from jemap.evaluation.trials import run
from jemap.identifier import Identifier

CODEBOOK_SIZES = (64, 256)


def identify(model: jemap.Model, sample: Sample, training: Mask, test: Mask, size: int) -> Outcome:
    """The analyser gives the nearest of `size` k-means centres; the training speakers are the test series."""
    z = discriminants(model, sample.x)
    codebook, outputs = kmeans2(z[training], size, iter=20, minit="++", seed=0)
    identifier = Identifier.fit(outputs, sample.classes[sample.labels[training]], class_probs="equal")
    probabilities = identifier.predict_proba(vq(z[test], codebook)[0])
    wrong = identifier.classes[probabilities.argmax(axis=1)] != sample.classes[sample.labels[test]]
    return Outcome(sample.owners[test], wrong, probabilities.max(axis=1), *np.full((2, len(wrong)), np.nan))


def discriminants(model: jemap.Model, x: np.ndarray) -> np.ndarray:
    """Coordinates in the span of the class means, in units of a class's spread over all speakers."""
    prior = model.prior
    whiten = np.linalg.inv(np.linalg.cholesky((prior.noise + prior.blocks).mean(axis=0))).T
    directions = np.linalg.svd((prior.mean - prior.mean.mean(axis=0)) @ whiten)[2][: len(prior.mean) - 1]
    return model.transform(x) @ whiten @ directions.T


def main(name: str) -> None:
    sample = load(name)
    (one_token,) = standard_tests(sample.labels, sample.owners)["one_token"]
    outcomes = defaultdict(list)
    for held in held_out(sample.owners):
        model = jemap.fit(*sample.tokens(~held), class_probs="equal")
        trial = one_token.within(held)
        for size in CODEBOOK_SIZES:
            outcomes[f"Identifier, {size} codewords"].append(identify(model, sample, ~held, trial.test, size))
        outcomes["No adaptation"].append(run(model, sample, Trial(np.zeros_like(held), trial.test)))
        outcomes["EMAP, one token a class"].append(run(model, sample, trial))

    print(f"Percentage error on {name} among the tokens kept, by the share rejected.")
    report.header("Method", *(f"{share:.0%}" for share in REJECTED_SHARES))
    for method, parts in outcomes.items():
        outcome = Outcome.join(parts)
        report.row(
            method, *(f"{100 * row.error:.2f}" for row in rejection_curve(outcome.wrong, outcome.confidence))
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", nargs="?", default="arabic_digits")
    main(parser.parse_args().corpus)
