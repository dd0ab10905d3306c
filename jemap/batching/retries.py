"""Giving speakers to one solver after another, with each solver's state made once for a prior."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jemap.batching.place import Place
from jemap.core.prior import Prior
from jemap.groups import Rows
from jemap.solvers.base import Solver, sample

_KEPT: dict[tuple[int, ...], dict[Any, Any]] = {}  # by the identities of a prior's arrays

# Given a solver, its state on each device and some rows: solves them, and says which are done.
Attempt = Callable[[Solver, list[Any], Rows], Bool[np.ndarray, " P"]]


def each_solver(
    place: Place, prior: Prior, solvers: Sequence[Solver], counts: Float[np.ndarray, "P C"], attempt: Attempt
) -> Rows:
    """Gives the rows that no solver vouches for."""
    rows = np.arange(len(counts))
    for solver in solvers:
        if not len(rows):
            break
        theirs = counts if len(rows) == len(counts) else counts[rows]
        reference, done = solver.reference(theirs), np.zeros(len(rows), bool)
        # The solver checks each speaker too, so a sample that it takes whole saves a pass over everyone.
        everyone = np.all(solver.takes(sample(theirs), reference))
        taken: Any = slice(None) if everyone else solver.takes(theirs, reference)
        if len(some := rows[taken]):
            states = kept(
                place, prior, (solver, reference.tobytes()), partial(_state, solver, prior, reference)
            )
            done[taken] = attempt(solver, states, some)
            rows = rows[~done]
    return rows


def kept(place: Place, prior: Prior, key: Any, make: Callable[[], Any]) -> list[Any]:
    """`make()` on each device. The last few are kept while the prior lives, unless its arrays could change."""
    identity, parts = tuple(map(id, prior)), jax.tree.leaves(prior)
    fixed = not any(isinstance(part, np.ndarray) and part.flags.writeable for part in parts)
    if fixed and identity not in _KEPT:
        _KEPT[identity] = {}
        for part in parts:
            weakref.finalize(part, _KEPT.pop, identity, None)
    entries = _KEPT.get(identity, {})
    if (copies := entries.get((place, key))) is None:
        for stale in list(entries)[:-3]:
            entries.pop(stale, None)
        copies = entries[place, key] = place.copies(make())
    return copies


def _state(solver: Solver, prior: Prior, reference: np.ndarray) -> Any:
    """On the host in float64, which has nothing to compile."""
    return solver.init(jax.tree.map(lambda part: np.asarray(part, np.float64), prior), reference)
