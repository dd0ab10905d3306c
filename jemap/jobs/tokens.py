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
from jemap.core.scoring import Classifier, Predictive, Rule, require_scored
from jemap.core.stats import Stats, accumulate
from jemap.groups import Groups, Rows, offsets_of
from jemap.jobs import Known
from jemap.jobs.posteriors import unsolvable
from jemap.solvers import choose
from jemap.solvers.base import Solver, Want, Work

COUNTS_AT_ONCE = 1 << 24


class Shared(NamedTuple):
    """What a job's chunks share, on the device."""

    solver: Solver
    state: Any
    rule: Rule
    class_probs: Float[Array, " C"]
    extra: Any  # the costs, or the projection

    def predictive(self, stats: Stats) -> tuple[Bool[Array, ""], Predictive]:
        ok, means, variances, _ = self.solver.checked(self.state, stats, Want(True, self.rule.exact))
        return ok, self.rule.predictive(stats.counts, Posterior(means, variances))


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

    function = partial(_classify_chunk, columns=into.probabilities.shape[1])
    job = TokenJob(function, known.stats, (x, labels), give, divisible=True)
    _run(job, classifier, costs, known.speakers, lambda some: known.counts(some.ids))


@program
def _classify_chunk(
    shared: Shared, stats: Stats, sizes: Array, tokens: tuple, *, piece: int, tiling: Tiling, columns: int
) -> tuple[tuple, Judged]:
    def of_tile(*tile: Any) -> Judged:
        return judge(shared.rule, shared.class_probs, shared.extra, *tile).keeping(columns)

    ok, predictives = in_pieces(shared.predictive, stats, piece, (sizes > 0).sum())
    return (ok, None), tiling.map(of_tile, predictives, sizes, tokens)


def guess_labels(
    classifier: Classifier,
    known: Known,
    x: Float[np.ndarray, "N D_in"],
    weights: np.ndarray,
    receive: Callable,
) -> None:
    """Call `receive(ids, stats)` with the fractional counts of unlabelled tokens, from several threads."""

    def give(ids: Rows, _: Rows, guessed: Stats, __: None) -> None:
        require_scored(guessed.counts)
        receive(ids, guessed)

    def likely(some: Groups) -> Float[np.ndarray, "P C"]:
        """Counts like the last round's, which are uneven whatever the known ones are, to choose a solver by."""
        counts, (_, sizes, tokens) = known.counts(some.ids), some.part(slice(None))
        each = np.add.reduceat(weights.take(tokens), offsets_of(sizes)[:-1]) / counts.shape[1]
        spread = np.random.default_rng(0).exponential(size=counts.shape)
        return counts + np.minimum(each, soft_labels.ROUNDS.most[-1])[:, None] * spread

    job = TokenJob(_guess_chunk, known.stats, (x, weights), give, divisible=False)
    _run(job, classifier, classifier.projection, known.speakers, likely)


@program
def _guess_chunk(
    shared: Shared, known: Stats, sizes: Array, tokens: tuple, *, piece: int, tiling: Tiling
) -> tuple[tuple, None]:
    (raw, weights), projection = tokens, shared.extra
    x = raw.astype(weights.dtype) if projection is None else raw @ projection

    def believe(most: Array, stats: tuple[Stats, Stats]) -> tuple[Array, soft_labels.Guess]:
        ok, predictive = shared.predictive(soft_labels.evidence_so_far(*stats, most))
        return ok, soft_labels.Guess(predictive, soft_labels.frequencies(shared.class_probs, stats[1]))

    def summed(guesses: soft_labels.Guess, power: Array, values: Array) -> Stats:
        def of_tile(guess: soft_labels.Guess, x: Array, weights: Array, values: Array) -> Stats:
            shares = weights[:, None] * soft_labels.soft_labels(shared.rule, guess, x, power)
            return accumulate(values, jnp.where(weights[:, None] > 0, shares, 0))

        return tiling.sum(of_tile, guesses, sizes, (x, weights, values))

    def next_round(carry: tuple, step: soft_labels.Round) -> tuple[tuple, None]:
        solved, guessed, _ = carry
        ok, guesses = in_pieces(partial(believe, step.most), (known, guessed), piece, (sizes > 0).sum())
        # No other solver would mend a token that could not be scored.
        ok |= jnp.isnan(guessed.counts).any(1)
        return (solved & ok, summed(guesses, step.power, x), guesses), None

    nothing = jax.tree.map(jnp.zeros_like, known)
    shapes = jax.eval_shape(jax.vmap(partial(believe, 1.0)), (known, nothing))[1]
    start = jnp.ones(len(sizes), bool), nothing, jax.tree.map(jnp.zeros_like, shapes)
    (ok, guessed, guesses), _ = jax.lax.scan(next_round, start, soft_labels.ROUNDS)
    # Profiles keep their sums before the projection.
    return (ok, guessed if projection is None else summed(guesses, 1.0, raw)), None


def _run(job: TokenJob, classifier: Classifier, extra: Any, speakers: Groups, counts_of: Callable) -> None:
    """Each speaker whom a solver fails is run again, with a more careful one."""
    place, (prior, rule, class_probs, _) = Place.of(), classifier
    # A speaker's share of the scratch is also their predictive distribution, and their sums of tokens.
    own = max(prior.noise.size // (1 if rule.exact else 16), len(class_probs) * job.per_token[0].shape[1])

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
        rules, small = kept(place, prior, type(rule), lambda: rule), place.copies((class_probs, extra))
        constants = [(rule, *rest) for rule, rest in zip(rules, small, strict=True)]
        for start in range(0, len(speakers.ids), step := 1 + COUNTS_AT_ONCE // len(class_probs)):
            counts = counts_of(block := speakers.only(slice(start, start + step)))
            solvers = choose.for_counts(prior, counts, Want(True, rule.exact))
            for row in each_solver(place, prior, solvers, counts, partial(attempt, block))[:1]:
                raise unsolvable("a speaker", counts[row], place.dtype)
