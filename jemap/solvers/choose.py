"""The rule that picks solvers, from the prior's shape and the counts alone.

It gives them in order. A speaker goes to the first that takes them, and on to the next if that one cannot vouch for
the answer.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jemap.core.prior import Prior
from jemap.errors import JemapError
from jemap.solvers.base import MEANS, Solver, Want, sample
from jemap.solvers.cg import CG
from jemap.solvers.cholesky import Cholesky
from jemap.solvers.low_rank import LOOKUP_COUNTS, LowRank
from jemap.solvers.qr import QR
from jemap.solvers.rank_update import RankUpdate

NAMED: dict[str, Solver] = {
    "cg": CG(),
    "cholesky": Cholesky(),
    "low_rank": LowRank(),
    "qr": QR(),
    "rank_update": RankUpdate(changed=1),
}
WORTH_COMPILING = 1e8  # flops of a job, below which a solver that suits its counts saves too little
MAX_SHARED = 2**24  # numbers that a specialised solver may prepare


def named(solver: Solver | str | None, want: Want) -> Solver | None:
    """A user's choice, checked."""
    if isinstance(solver, str) and solver in NAMED:
        solver = NAMED[solver]
    if not isinstance(solver, Solver | None):
        raise JemapError(
            f"solver must be one of {', '.join(NAMED)}, or a jemap.solvers.Solver, not {solver!r}"
        )
    if solver and solver.means_only and want != MEANS:
        raise JemapError(
            "conjugate gradients give only the means: pass variances=False, or name another solver"
        )
    return solver


def for_counts(
    prior: Prior, counts: Float[np.ndarray, "P C"], want: Want, first: Solver | None = None
) -> list[Solver]:
    if first:
        return list(dict.fromkeys([first, direct(prior), QR()]))
    solvers: list[Solver] = []
    if _worth_specialising(prior, len(counts), want):
        solvers += (_for_factors if prior.cov is None else _for_dense)(prior, counts, want)
    # For a handful of speakers, preparing a large dense prior for CG takes longer than factorising for each.
    handful = prior.cov is not None and 200 < prior.mean.size < 4000 / max(len(counts), 1)
    if want == MEANS and not handful:
        solvers.append(CG())
    return [*solvers, direct(prior), QR()]


def for_shapes(prior: Prior, speakers: int, want: Want) -> tuple[Solver | None, Solver]:
    """Under a trace the counts are unknown. Gives a solver to use if it takes everyone, and one to use if not."""
    if not _worth_specialising(prior, speakers, want):
        return None, direct(prior)
    general = CG() if want == MEANS else direct(prior)
    if prior.cov is not None:
        return RankUpdate(), general
    return LowRank(lookup=True) if _may_look_up(prior, want) else None, general


def direct(prior: Prior, quick_to_compile: bool = False) -> Solver:
    return LowRank() if prior.cov is None else Cholesky(tiled=not quick_to_compile)


def _worth_specialising(prior: Prior, speakers: int, want: Want) -> bool:
    rank = prior.mean.size if prior.cov is not None else prior.loadings.shape[-1]
    each = prior.mean.size * rank * (20 if want == MEANS else rank) + 1e5
    return speakers * each > WORTH_COMPILING


def _may_look_up(prior: Prior, want: Want) -> bool:
    classes, features, rank = prior.loadings.shape
    return want != MEANS and features >= 8 and LOOKUP_COUNTS * classes * (rank + features) ** 2 < MAX_SHARED


def _for_factors(prior: Prior, counts: Float[np.ndarray, "P C"], want: Want) -> Iterator[Solver]:
    some = sample(counts)
    if want.variances and prior.mean.size < min(len(counts), MAX_SHARED**0.5) and _changed(some) == 0:
        yield RankUpdate()
    if _may_look_up(prior, want) and np.mean(LowRank(lookup=True).takes(some, None)) > 0.5:
        yield LowRank(lookup=True)


def _for_dense(prior: Prior, counts: Float[np.ndarray, "P C"], want: Want) -> Iterator[Solver]:
    """Sizes come in coarse steps, so that like batches share their programs."""
    classes, some = len(prior.mean), sample(counts)
    changed, heard = _changed(some), np.count_nonzero(some if want == MEANS else counts, axis=1)
    if len(counts) > 1 and changed == 0:
        yield RankUpdate()
    # An update factorises the changed classes at a far lower rate than the other solvers run at.
    elif len(counts) > 8 and changed <= heard.mean() / (8 if want == MEANS else 4):
        yield RankUpdate(1 << (changed - 1).bit_length())
    if want == MEANS and heard.mean() > classes / 6:
        if heard.mean() < classes / 2:
            yield CG(sparse=True)
    elif prior.mean.size > 32:
        eighths = max(np.ceil(8 * (heard.mean() + heard.std() / 3) / classes), 1)  # room for most speakers
        yield from (Cholesky(int(np.ceil(size * classes / 8))) for size in (eighths, 2 * eighths) if size < 7)


def _changed(counts: Float[np.ndarray, "P C"]) -> int:
    """In how many classes, at most, the greater part of these speakers differ from their common pattern."""
    return int(np.quantile((counts != RankUpdate().reference(counts)).sum(1), 0.6, method="higher"))
