"""Watching jemap's compiled programs from outside: what they are, what they are sent, and what is padding."""

import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np

from jemap.batching import place, programs

CARD_BYTES = int(0.75 * 80e9)  # what JAX takes of an 80 GB card


def as_on_a_card():
    """Plan every job as for an 80 GB card, on whatever device there is."""
    return patch.object(place, "card_memory", lambda device: CARD_BYTES)


class Call(NamedTuple):
    function: Any
    shapes: tuple
    static: dict

    @property
    def solver(self):
        return self.static.get("solver") or getattr(self.shapes[0], "solver", "")

    @property
    def name(self):
        return self.function.__name__.strip("_")

    def traced(self, sharding=None):
        shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding, weak_type=a.weak_type),
            self.shapes,
        )
        with jax.enable_x64(True):
            return self.function.trace(*shapes, **self.static)


@dataclass
class Log:
    calls: dict = field(default_factory=dict)
    devices: set = field(default_factory=set)
    running: list = field(default_factory=list)  # when each call began and ended
    moves: list = field(default_factory=list)
    work: list = field(default_factory=list)  # for each chunk: real and computed speakers, and tokens

    @property
    def programs(self):
        return list(self.calls.values())

    @property
    def bytes_moved(self):
        """Host arrays given to a program or to `device_put`, and device arrays that are fetched."""
        return sum(self.moves)

    @property
    def busy(self):
        """Seconds in which at least one program ran."""
        starts, ends = np.array(sorted(self.running)).T
        reached = np.maximum.accumulate(ends)
        return (reached - np.maximum(starts, np.append(starts[0], reached[:-1]))).sum()

    @property
    def padding(self):
        """The speakers, and the tokens, that are computed over those that are real."""
        real, computed = np.sum(self.work, axis=0).T
        return computed / np.maximum(real, 1)


def _bytes(tree, kind):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, kind))


def _rounded_up(number, step):
    return -(-number // step) * step


def _work(arguments, static):
    if "tiling" in static:
        sizes, (width, piece, _) = arguments[2], static["tiling"]
        speakers, tokens = (
            np.count_nonzero(sizes),
            _rounded_up(_rounded_up(sizes, width).sum(), width * piece),
        )
        return [(speakers, _rounded_up(speakers, static["piece"])), (sizes.sum(), tokens)]
    if "piece" in static:
        return [(arguments[2], _rounded_up(arguments[2], static["piece"])), (0, 0)]
    for given in arguments:
        if hasattr(given, "members"):
            members, tiles = np.asarray(given.members), _rounded_up(int(given.tiles), given.spread.piece)
            return [((members >= 0).sum(), tiles * members.shape[1]), (0, 0)]
    return [(0, 0), (0, 0)]


@contextmanager
def watching():
    log, jitted, device_put, fetch, one_off = (
        Log(),
        type(jax.jit(abs)),
        jax.device_put,
        programs.fetch,
        programs.one_off,
    )

    def watched(function):
        def call(*arguments, **static):
            shapes = jax.tree.map(jax.typeof, arguments)
            log.calls[function, str(shapes), str(static)] = Call(function, shapes, static)
            log.moves.append(_bytes(arguments, np.ndarray))
            log.work.append(_work(arguments, static))
            start, result = time.perf_counter(), jax.block_until_ready(function(*arguments, **static))
            log.running.append((start, time.perf_counter()))
            log.devices |= jax.tree.leaves(result)[0].devices()
            return result

        return call

    def put(tree, *where):
        log.moves.append(_bytes(tree, np.ndarray))
        return device_put(tree, *where)

    def fetched(tree):
        log.moves.append(_bytes(tree, jax.Array))
        return fetch(tree)

    for name in ("arrays", "training", "jobs.tokens"):
        __import__(f"jemap.{name}")
    with ExitStack() as stack:
        stack.enter_context(patch.object(jax, "device_put", put))
        for name, module in list(sys.modules.items()):
            for attribute, value in list(vars(module).items()) if name.startswith("jemap.") else ():
                if value is fetch:
                    stack.enter_context(patch.object(module, attribute, fetched))
                elif value is one_off:
                    stack.enter_context(
                        patch.object(module, attribute, lambda *given: watched(one_off(*given)))
                    )
                elif (
                    isinstance(value, jitted)
                    and name.startswith(("jemap.jobs.", "jemap.learn."))
                    and "traced" not in name
                ):
                    stack.enter_context(patch.object(module, attribute, watched(value)))
        yield log
