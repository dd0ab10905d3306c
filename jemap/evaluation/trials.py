"""Running trials on held-out speakers, through the same calls that a user makes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from jemap.evaluation.metrics import LEVEL, Outcome, Score, score
from jemap.evaluation.protocol import FOLDS, Codes, Mask, Trial, held_out
from jemap.evaluation.sample import Sample
from jemap.model import Model
from jemap.profiles import Profiles
from jemap.tables import arrow
from jemap.tables.names import Names

Name = TypeVar("Name")
LEAST_PROBABILITY = 1e-12


def cross_validate(
    sample: Sample,
    fit: Callable[[Mask], Mapping[str, Model]],
    tests: Mapping[Name, Sequence[Trial]],
    folds: int = FOLDS,
) -> dict[Name, dict[str, Score]]:
    """Score each method in each test that has tokens to test.

    `fit(rows)` gives each method's model, learned from those rows alone. The model of "emap", with
    nothing enrolled, also stands for the method "none".
    """
    outcomes: dict[Name, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for held in held_out(sample.owners, folds):
        models = fit(~held)
        for name, trials in tests.items():
            for trial in (trial.within(held) for trial in trials if trial.test[held].any()):
                unadapted = trial._replace(enrol=np.zeros_like(held))
                outcomes[name]["none"].append(run(models["emap"], sample, unadapted))
                for method, model in models.items():
                    outcomes[name][method].append(run(model, sample, trial))
    return {name: _scores(outcomes[name]) for name in tests if name in outcomes}


def run(model: Model, sample: Sample, trial: Trial) -> Outcome:
    """A token of a class that the model never met cannot enrol with its label, and counts as an error."""
    truth = model.class_names.find(sample.class_names)[sample.labels]
    profiles = Profiles(model)
    enrol = trial.enrol & (truth >= 0) if trial.labelled else trial.enrol
    if enrol.any():
        x, labels, owners = sample.tokens(enrol)
        profiles.update(x, labels if trial.labelled else None, owners, **sample.context(enrol))

    x, truth, owners = sample.x[trial.test], truth[trial.test], sample.owners[trial.test]
    (verdicts,) = profiles.classify(
        [model.tokens(x, None, owners, **sample.context(trial.test))], probabilities=True
    )
    assert verdicts.probabilities is not None
    loss = -np.log(np.maximum(verdicts.probabilities[np.arange(len(x)), truth], LEAST_PROBABILITY))
    inside = np.full(len(x), np.nan)
    if trial.check_intervals:
        if not model.pools_sessions:  # the means would be those of a new session, and not of this only one
            profiles.set_model(Model(*model.record._replace(carry_over=None)))
        inside = np.where(truth >= 0, _share_inside(profiles, x, truth, owners), np.nan)
    wrong = arrow.to_numpy(verdicts.predicted.indices) != truth
    return Outcome(owners, wrong, verdicts.probability, inside, np.where(truth >= 0, loss, np.nan))


def _share_inside(
    profiles: Profiles, x: Float[np.ndarray, "N D"], truth: Codes, owners: Codes
) -> Float[np.ndarray, " N"]:
    """The share of each token's coordinates within their intervals under N(mean_k, S_k + R_k)."""
    prior = profiles.model.prior
    means, variances = prior.mean[truth], np.linalg.diagonal(prior.blocks)[truth]
    for speakers, posterior in profiles.chunks(variances=True):
        assert posterior.variances is not None
        position = Names(speakers).find(arrow.from_numpy(owners))
        here = position >= 0
        cells = position[here], truth[here]
        means[here], variances[here] = posterior.means[cells], np.linalg.diagonal(posterior.variances)[cells]
    reach = ndtri((1 + LEVEL) / 2) * np.sqrt(np.linalg.diagonal(prior.noise)[truth] + variances)
    gaps = np.abs(profiles.model.transform(x) - means)
    measured = (~np.isnan(gaps)).sum(1)
    return (gaps <= reach).sum(1) / np.where(measured, measured, np.nan)


def _scores(outcomes: Mapping[str, Sequence[Outcome]]) -> dict[str, Score]:
    joined = {method: Outcome.join(parts) for method, parts in outcomes.items()}
    return {method: score(outcome, joined["none"]) for method, outcome in joined.items()}
