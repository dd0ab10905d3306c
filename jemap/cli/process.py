"""`--process`: one command as one of several processes."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from jemap.errors import JemapError

if TYPE_CHECKING:
    from jemap.distributed import Team

HEARTBEAT = 20  # seconds of silence after which a process counts as dead


@contextmanager
def joined(process: str | None) -> Iterator[Team]:
    """The team that `--process` names, or a team of one. An error on any member stops them all."""
    from jemap.distributed import current

    if process is not None:
        _initialize(*_place(process))
    team = current()
    with team.together():
        yield team


def _place(process: str) -> tuple[int, int, str]:
    match = re.fullmatch(r"([0-9]+)/([0-9]{1,6})@(\S+:([0-9]+))", process)
    if not (match and int(match[1]) < int(match[2]) and 0 < int(match[4]) < 65536):
        raise JemapError(f"--process must be I/N@HOST:PORT, with I from 0 to N - 1, not {process!r}")
    return int(match[1]), int(match[2]), match[3]


def _initialize(rank: int, size: int, address: str) -> None:
    import jax

    listening = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address)
    if rank == 0:
        _require_free(listening)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        address,
        size,
        rank,
        # By default JAX probes for cloud metadata servers, and listens on every interface.
        cluster_detection_method="deactivate",
        coordinator_bind_address=listening,
        heartbeat_timeout_seconds=HEARTBEAT,
    )


def _require_free(address: str) -> None:
    """JAX would crash."""
    host, _, port = address.rpartition(":")
    try:
        family, *_, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()
    except (OSError, UnicodeError) as error:
        cause = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise JemapError(f"process 0 cannot listen at {address}: {cause}") from None
