"""Jobs that solve speakers and go over their tokens: classifying, and adapting without labels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jemap import tiles
from jemap.batching import Place, Rows, computing, each_solver, in_pieces, kept, map_tokens, program
from jemap.core import soft_labels
from jemap.core.decision import Costs
from jemap.core.namespace import Array
from jemap.core.posterior import Posterior
from jemap.core.prior import Prior
from jemap.core.scoring import Classifier, Exact, Predictive, Rule, probabilities, require_scored, scores
from jemap.core.stats import Stats, accumulate
from jemap.groups import Groups, offsets_of
from jemap.jobs.posteriors import unsolvable
from jemap.solvers import choose
from jemap.solvers.base import Solver, Want, Work
from jemap.tiles import Tiling

COUNTS_AT_ONCE = 1 << 24


class Known(NamedTuple):
    """What is known of a job's speakers, by their ids. It is gathered a few speakers at a time."""

    counts: Callable[[Rows], Float[np.ndarray, "P C"]]
    stats: Callable[[Rows], Stats]


class Judged(NamedTuple):
    decision: Int[Array, " N"]
    probability: Float[Array, " N"]  # of the likeliest class
    distance: Float[Array, " N"]  # squared, from the mean of the token's label; NaN if it has none
    probabilities: Float[Array, "N C"]  # with no columns unless they are asked for


class _Job(NamedTuple):
    function: Callable  # the program
    extra: Any  # that all its chunks share
    tokens: tuple[np.ndarray, ...]
    give: Callable
    divisible: bool


def classify(
    classifier: Classifier,
    known: Known,
    speakers: Groups,
    x: Float[np.ndarray, "N D"],
    labels: Int[np.ndarray, " N"],
    costs: Costs,
    keep_probabilities: bool,
) -> Judged:
    """Solve each speaker, and judge their tokens, which are in the model's coordinates."""
    columns = len(classifier.class_probs) * keep_probabilities
    judged = Judged(
        np.empty(len(x), np.int32), np.empty(len(x)), np.empty(len(x)), np.empty((len(x), columns))
    )

    def give(rows: Rows, tokens: np.ndarray, _: None, found: Judged) -> None:
        for whole, part in zip(judged, found, strict=True):
            whole[tokens] = part

    job = _Job(partial(_classify_chunk, columns=columns), costs, (x, labels), give, divisible=True)
    _run(
        job, classifier._replace(projection=None), known.stats, lambda some: known.counts(some.ids), speakers
    )
    require_scored(judged.probability)
    return judged


@program
def _classify_chunk(
    shared: tuple,
    stats: Stats,
    sizes: Int[Array, " P"],
    tokens: tuple,
    *,
    solver: Solver,
    piece: int,
    tiling: Tiling,
    columns: int,
) -> tuple[tuple, Judged]:
    state, classifier, costs = shared
    ok, predictives = in_pieces(
        partial(_predictive, solver, state, classifier), stats, piece, (sizes > 0).sum()
    )

    def judge(predictive: Predictive, x: Float[Array, "T D"], labels: Int[Array, " T"]) -> Judged:
        log_density, distances = scores(classifier.rule, predictive, x)
        found = probabilities(log_density, classifier.class_probs)
        distance = jnp.where(labels >= 0, distances[jnp.arange(len(x)), labels], jnp.nan)
        return Judged(costs.decide(found).astype(jnp.int32), found.max(-1), distance, found[:, :columns])

    return (ok, None), tiles.map_tokens(judge, predictives, sizes, tokens, tiling)


def guess_labels(
    classifier: Classifier,
    known: Known,
    speakers: Groups,
    x: Float[np.ndarray, "N D_in"],
    weights: Float[np.ndarray, " N"],
    receive: Callable[[Rows, Stats], None],
) -> None:
    """Give `receive` the fractional counts and sums of unlabelled tokens, by chunks and from several threads."""

    def give(rows: Rows, _: np.ndarray, guessed: Stats, __: None) -> None:
        require_scored(guessed.counts)
        receive(rows, guessed)

    def likely(some: Groups) -> Float[np.ndarray, "P C"]:
        """Counts like the last round's, which are uneven whatever the known ones are, to choose a solver by."""
        counts, (_, sizes, tokens) = known.counts(some.ids), some.part(slice(None))
        each = np.add.reduceat(weights.take(tokens), offsets_of(sizes)[:-1]) / counts.shape[1]
        spread = np.random.default_rng(0).exponential(size=counts.shape)
        return counts + np.minimum(each, soft_labels.ROUNDS.most[-1])[:, None] * spread

    _run(
        _Job(_guess_chunk, None, (x, weights), give, divisible=False),
        classifier,
        known.stats,
        likely,
        speakers,
    )


@program
def _guess_chunk(
    shared: tuple,
    known: Stats,
    sizes: Int[Array, " P"],
    tokens: tuple,
    *,
    solver: Solver,
    piece: int,
    tiling: Tiling,
) -> tuple[tuple, None]:
    (state, classifier, _), (raw, weights) = shared, tokens
    x = raw.astype(weights.dtype) if classifier.projection is None else raw @ classifier.projection

    def believe(most: Array, stats: tuple[Stats, Stats]) -> tuple[Array, soft_labels.Guess]:
        ok, predictive = _predictive(solver, state, classifier, soft_labels.evidence_so_far(*stats, most))
        return ok, soft_labels.Guess(predictive, soft_labels.frequencies(classifier.class_probs, stats[1]))

    def summed(guesses: soft_labels.Guess, power: Array, values: Array) -> Stats:
        def of_tile(guess: soft_labels.Guess, x: Array, weights: Array, values: Array, real: Array) -> Stats:
            shares = weights[:, None] * soft_labels.soft_labels(classifier.rule, guess, x, power)
            return accumulate(values, jnp.where(real[:, None], shares, 0))

        return tiles.sum_tokens(of_tile, guesses, sizes, (x, weights, values), tiling)

    def next_round(carry: tuple, step: soft_labels.Round) -> tuple[tuple, None]:
        ok, guesses = in_pieces(partial(believe, step.most), (known, carry[1]), piece, (sizes > 0).sum())
        ok |= jnp.isnan(carry[1].counts).any(
            1
        )  # a token could not be scored, which no other solver would mend
        return (carry[0] & ok, summed(guesses, step.power, x), guesses), None

    nothing = jax.tree.map(jnp.zeros_like, known)
    shapes = jax.eval_shape(jax.vmap(partial(believe, 1.0)), (known, nothing))[1]
    start = jnp.ones(len(sizes), bool), nothing, jax.tree.map(jnp.zeros_like, shapes)
    (ok, guessed, guesses), _ = jax.lax.scan(next_round, start, soft_labels.ROUNDS)
    # Profiles keep their sums before the projection.
    return (ok, guessed if classifier.projection is None else summed(guesses, 1.0, raw)), None


def log_density(
    prior: Prior, posterior: Posterior, x: Float[np.ndarray, "N D"], owners: Int[np.ndarray, " N"]
) -> Float[np.ndarray, "N C"]:
    place, found = Place.of(), np.empty((len(x), len(prior.mean)))

    def of(rows: Rows) -> Posterior:
        return jax.tree.map(lambda part: part[rows], posterior)

    def give(_: Rows, tokens: np.ndarray, __: None, part: np.ndarray) -> None:
        found[tokens] = part

    with computing():
        rules, speakers = (
            [place.put(Exact(prior.noise), device) for device in place.devices],
            Groups.of(owners),
        )
        map_tokens(
            place,
            _density_chunk,
            rules,
            speakers,
            prior.mean.shape,
            Work(prior.noise.size),
            of,
            x,
            give,
            True,
        )
    return found


@program
def _density_chunk(
    rule: Exact, posterior: Posterior, sizes: Int[Array, " P"], x: Array, *, piece: int, tiling: Tiling
) -> tuple[None, Float[Array, "N C"]]:
    predictives = in_pieces(partial(rule.predictive, None), posterior, piece, (sizes > 0).sum())
    return None, tiles.map_tokens(
        lambda *tile: scores(rule, *tile).log_density, predictives, sizes, (x,), tiling
    )


def _run(
    job: _Job, classifier: Classifier, stats: Callable[[Rows], Stats], counts: Callable, speakers: Groups
) -> None:
    """Each speaker whom a solver fails is run again, with a more careful one."""
    place, prior, want = Place.of(), classifier.prior, _want(classifier.rule)
    wide = 0 if classifier.projection is None else len(prior.mean) * len(classifier.projection)

    def attempt(block: Groups, solver: Solver, states: list, rows: Rows) -> Bool[np.ndarray, " P"]:
        some, failed = block.only(rows), []

        def give(ids: Rows, places: np.ndarray, by_speaker: tuple, by_token: Any) -> None:
            ok, found = by_speaker
            failed.append(ids[~ok])
            job.give(
                ids[ok], places, found if ok.all() else jax.tree.map(lambda part: part[ok], found), by_token
            )

        shared = [(state, *own) for state, own in zip(states, constants, strict=True)]
        work = solver.work(prior, want.variances)
        numbers = max(work.numbers, wide, prior.noise.size // (1 if want.variances else 16))
        work = Work(
            numbers, work.together, pieces=1 if work.together > 1 else work.pieces
        )  # scoring repays a call
        function = partial(job.function, solver=solver)
        map_tokens(
            place, function, shared, some, prior.mean.shape, work, stats, job.tokens, give, job.divisible
        )
        return np.isin(some.ids, np.concatenate(failed), invert=True)

    with computing():
        rules = kept(place, prior, type(classifier.rule), lambda: (classifier.rule,))
        constants = [
            place.put((classifier._replace(prior=None, rule=rule), job.extra), device)  # type: ignore[arg-type]
            for (rule,), device in zip(rules, place.devices, strict=True)
        ]
        for start in range(0, len(speakers.ids), step := 1 + COUNTS_AT_ONCE // len(prior.mean)):
            theirs = counts(block := speakers.only(slice(start, start + step)))
            solvers = choose.for_counts(prior, theirs, want)
            for row in each_solver(place, prior, solvers, theirs, partial(attempt, block))[:1]:
                raise unsolvable("a speaker", theirs[row], place.dtype)


def _want(rule: Rule) -> Want:
    return Want(means=True, variances=rule.exact)


def _predictive(solver: Solver, state: Any, classifier: Classifier, stats: Stats) -> tuple[Array, Predictive]:
    ok, means, variances, _ = solver.checked(state, stats, _want(classifier.rule))
    return ok, classifier.rule.predictive(stats.counts, Posterior(means, variances))
