"""Jobs that solve speakers and go over their tokens: classifying, and adapting without labels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jemap.batching.chunks import TokenJob, map_tokens
from jemap.batching.pieces import in_pieces
from jemap.batching.place import Place
from jemap.batching.programs import computing, program
from jemap.batching.retries import each_solver, kept
from jemap.batching.tiles import Tiling
from jemap.core import soft_labels
from jemap.core.decision import Costs, Judged, judge
from jemap.core.namespace import Array
from jemap.core.posterior import Posterior
from jemap.core.scoring import Classifier, Scorer
from jemap.core.soft_labels import Guess, Run
from jemap.core.stats import Stats
from jemap.groups import Groups, Rows, offsets_of
from jemap.jobs import Known, Unlabelled
from jemap.jobs.posteriors import unsolvable
from jemap.solvers import choose
from jemap.solvers.base import MEANS, Solver, Want, Work

COUNTS_AT_ONCE = 1 << 24


class Shared(NamedTuple):
    """What a job's chunks share, on the device."""

    solver: Solver
    state: Any
    scorer: Scorer
    extra: Any  # the costs, or the run of EM


def classify(
    classifier: Classifier,
    known: Known,
    x: Float[np.ndarray, "N D"],
    labels: Rows,
    costs: Costs,
    into: Judged,
) -> None:
    """Judge tokens that are in the model's coordinates."""

    def give(_: Rows, tokens: Rows, __: None, found: Judged) -> None:
        into.put(tokens, found)

    def per_speaker(ids: Rows) -> tuple[Stats, np.ndarray, np.ndarray]:
        return known.stats(ids), known.guessed(ids), known.class_probs(ids)

    function = partial(_classify_chunk, columns=into.probabilities.shape[1])
    job = TokenJob(function, per_speaker, (x, labels), give, divisible=True)
    _run(job, classifier, costs, known.speakers, lambda some: known.counts(some.ids))


@program
def _classify_chunk(
    shared: Shared, known: tuple, sizes: Array, tokens: tuple, *, piece: int, tiling: Tiling, columns: int
) -> tuple[tuple, Judged]:
    solver, state, scorer, costs = shared

    def of_speaker(known: tuple[Stats, Array, Array]) -> tuple[Bool[Array, ""], tuple]:
        stats, guessed, class_probs = known
        ok, means, variances, _ = solver.checked(state, stats, Want(True, scorer.rule.exact))
        predictive = scorer.rule.predictive(stats.counts, Posterior(means, variances))
        return ok, (predictive, scorer.tokens.temper(stats.counts, guessed), class_probs)

    ok, speakers = in_pieces(of_speaker, known, piece, (sizes > 0).sum())
    return (ok, None), tiling.map(
        lambda *tile: judge(scorer, costs, *tile).keeping(columns), speakers, sizes, tokens
    )


def guess_labels(classifier: Classifier, known: Known, tokens: Unlabelled, run: Run, into: Stats) -> None:
    def give(ids: Rows, _: Rows, found: Stats, __: None) -> None:
        for whole, part in zip(into, found, strict=True):
            whole[np.searchsorted(known.speakers.ids, ids)] = part

    def likely(some: Groups) -> Float[np.ndarray, "P C"]:
        """Counts like a late round's, which are uneven whatever the known ones are, to choose a solver by."""
        counts, (_, sizes, members) = known.counts(some.ids), some.part(slice(None))
        each = np.add.reduceat(tokens.weights.take(members), offsets_of(sizes)[:-1]) / counts.shape[1]
        spread = np.random.default_rng(0).exponential(size=counts.shape)
        return counts + np.minimum(each, run.most[-1])[:, None] * spread

    job = TokenJob(
        _guess_chunk, lambda ids: (known.stats(ids), known.class_probs(ids)), tokens, give, divisible=False
    )
    _run(job, classifier, run, known.speakers, likely)


@program
def _guess_chunk(
    shared: Shared, known: tuple[Stats, Array], sizes: Array, tokens: tuple, *, piece: int, tiling: Tiling
) -> tuple[tuple, None]:
    solver, state, scorer, run = shared

    def believe(step: Array | int, speaker: tuple) -> tuple[Array, Guess]:
        (before, class_probs), guessed = speaker
        stats = before.plus(guessed.times(soft_labels.worth(guessed.counts, run.most[step])))
        ok, means, *_ = solver.checked(state, stats, MEANS)
        return ok, soft_labels.believe(scorer, run, step, guessed, stats, means, class_probs)

    def next_round(step: Array, carry: tuple) -> tuple:
        solved, guessed = carry
        ok, guesses = in_pieces(partial(believe, step), (known, guessed), piece, (sizes > 0).sum())
        # No other solver would mend a token that could not be scored.
        ok |= jnp.isnan(guessed.counts).any(1)
        return solved & ok, tiling.sum(partial(soft_labels.tally, scorer), guesses, sizes, tokens)

    start = jnp.ones(len(sizes), bool), jax.tree.map(jnp.zeros_like, known[0])
    return jax.lax.fori_loop(0, run.rounds, next_round, start), None


def _run(job: TokenJob, classifier: Classifier, extra: Any, speakers: Groups, counts_of: Callable) -> None:
    """Each speaker whom a solver fails is run again, with a more careful one."""
    place, (prior, _, (rule, *others)) = Place.of(), classifier
    # A speaker's share of the scratch is also their predictive distribution, and their sums of tokens.
    own = max(
        prior.noise.size // (1 if rule.exact else 16),
        len(prior.mean) * max(array[0].size for array in job.per_token),
    )

    def attempt(block: Groups, solver: Solver, states: list, rows: Rows) -> Bool[np.ndarray, " P"]:
        some, failed = block.only(rows), []

        def give(ids: Rows, places: Rows, by_speaker: tuple, by_token: Any) -> None:
            ok, found = by_speaker
            failed.append(ids[~ok])
            job.give(
                ids[ok], places, found if ok.all() else jax.tree.map(lambda part: part[ok], found), by_token
            )

        shared = [Shared(solver, state, *rest) for state, rest in zip(states, constants, strict=True)]
        numbers, together, pieces = solver.work(prior, rule.exact)
        work = Work(max(numbers, own), together, 1 if together > 1 else pieces)  # scoring repays a call
        map_tokens(place, job._replace(give=give), shared, some, prior.mean.shape, work)
        return np.isin(some.ids, np.concatenate(failed), invert=True)

    with computing():
        rules = kept(place, prior, type(rule), lambda: rule)
        small = place.copies((others, extra))
        constants = [(Scorer(rule, *rest), extra) for rule, (rest, extra) in zip(rules, small, strict=True)]
        for start in range(0, len(speakers.ids), step := 1 + COUNTS_AT_ONCE // len(prior.mean)):
            counts = counts_of(block := speakers.only(slice(start, start + step)))
            solvers = choose.for_counts(prior, counts, Want(True, rule.exact))
            for row in each_solver(place, prior, solvers, counts, partial(attempt, block))[:1]:
                raise unsolvable("a speaker", counts[row], place.dtype)
