"""Overlapping the making of batches with their use, and knowing when a fork has left threads behind."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from typing import Any, TypeVar

from jemap.errors import JemapError

T = TypeVar("T")
U = TypeVar("U")

_WORTH_A_THREAD = 1 << 18
_LOCKS: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # each one's rank, and its owner
_REGISTERING = threading.RLock()
_DEVICE_OWNER: list[int] = []  # the process in which JAX started its threads


def ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, none of which is None, while a thread makes the next. Its errors are raised here."""
    iterator = iter(items)
    thread = ThreadPoolExecutor(1)
    try:
        upcoming = thread.submit(next, iterator, None)
        while (item := _result(upcoming)) is not None:
            upcoming = thread.submit(next, iterator, None)
            yield item
    finally:
        thread.shutdown(wait=False)  # it may be waiting on a pipe, and Ctrl-C must not


@contextmanager
def behind() -> Iterator[Callable[[Callable[[], None], int], None]]:
    """Gives `later(task, numbers)`. Tasks run in order, large ones on a thread, and end with the block."""
    running: list[Future[None]] = []
    turns = count()

    def later(task: Callable[[], None], numbers: int) -> None:
        while running:
            running.pop().result()
        if numbers < _WORTH_A_THREAD or not next(
            turns
        ):  # a new thread is slow at first, and one task may be all
            task()
        else:
            running.append(thread.submit(task))

    with ThreadPoolExecutor(1) as thread:
        yield later
        later(lambda: None, 0)


def _result(future: Future[T]) -> T:
    """Wait in short spells, since a signal that another thread receives does not end a wait."""
    while not wait([future], timeout=0.1).done:
        pass
    return future.result()


def shared_lock(rank: int = 9, owner: Any = None) -> "threading.RLock":
    """A lock that a fork waits for, so that the child finds it free and what it guards whole.

    Its holder may wait for locks of a higher `rank`. With all of them held, the fork calls `owner.before_fork()`.
    """
    with _REGISTERING:
        _watch_forks()
        _LOCKS[lock := threading.RLock()] = rank, None if owner is None else weakref.ref(owner)
    return lock


@cache
def _watch_forks() -> None:
    held = threading.local()

    def before() -> None:
        held.locks = stack = ExitStack()
        with _REGISTERING:
            locks = sorted(_LOCKS.items(), key=lambda item: (item[1][0], id(item[0])))
        for lock in [*dict(locks), _REGISTERING]:
            stack.enter_context(lock)
        for _, (_, reference) in locks:
            if (owner := reference and reference()) is not None:
                owner.before_fork()

    def after() -> None:
        held.locks.close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


class _SerialBlas:
    def __init__(self) -> None:
        import scipy.linalg  # noqa: F401  (its LAPACK, which is JAX's too, must be loaded before it can be limited)
        from threadpoolctl import ThreadpoolController

        self.libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self.lock, self.jobs = shared_lock(rank=10), 0

    def __enter__(self) -> None:
        with self.lock:
            if self.jobs == 0:
                self.before = [(library, library.get_num_threads()) for library in self.libraries]
                for library in self.libraries:
                    library.set_num_threads(1)
            self.jobs += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.jobs -= 1
            for library, threads in self.before if self.jobs == 0 else ():
                library.set_num_threads(threads)


def serial_blas() -> _SerialBlas:
    """Holds BLAS to one thread while any job runs: its idle threads spin on cores that XLA, or other workers, need."""
    with _REGISTERING:
        return _the_serial_blas()


_the_serial_blas = cache(_SerialBlas)


def is_forked() -> bool:
    """Whether this process was forked from one that had run JAX, and so would wait for ever on its threads."""
    return _DEVICE_OWNER not in ([], [os.getpid()])


def claim_device() -> None:
    if is_forked():
        raise JemapError(
            "this job needs JAX, which cannot run in a process that was forked after it started. Start workers with "
            'multiprocessing.get_context("spawn"), or fork them before the first fit or batch'
        )
    _DEVICE_OWNER[:] = [os.getpid()]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(function: Callable[[T], U], items: Iterable[T], threads: int | None = None) -> Iterator[U]:
    """`map` on several threads, which unlike `Executor.map` takes items only as they are needed."""
    # More than eight would wait for the one that reads or writes.
    threads = min(cores(), 8) if threads is None else threads
    if threads <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[U]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
