"""Writing a file so that a crash, a full disk or a second writer loses nothing."""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jemap.errors import JemapError

Name = str | os.PathLike[str]


@contextmanager
def replacing(path: Name) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block succeeds. A stream is written as it is.

    Whenever the process dies, `path` is the old file or the new one, whole. An error means that it is the old one.
    """
    with failing_to_write(path):
        if is_stream(path):
            descriptor = _descriptor(path)
            with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))  # write through a symbolic link, and keep the link
        temporary = target.with_name(f".partial-{os.urandom(6).hex()}")
        try:
            with temporary.open("xb", buffering=0) as owner:
                if target.exists():
                    _copy_access(target, temporary)
                with open(owner.fileno(), "wb", closefd=False) as file:  # which a library may close
                    yield file
                os.fsync(owner.fileno())
            temporary.replace(target)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
    with (
        suppress(OSError),
        ExitStack() as opened,
    ):  # the file is replaced, whether or not its folder can be flushed
        opened.callback(os.close, folder := os.open(target.parent, os.O_RDONLY))
        os.fsync(folder)


@contextmanager
def locked(path: Name) -> Iterator[None]:
    """Wait for any other thread or process that holds `path`, and then hold it. A thread may do so twice over.

    The operating system lets go of the lock when its holder dies.
    """
    from filelock import FileLock  # it imports asyncio, which commands that take no lock can skip

    with ExitStack() as held:
        with failing_to_write(path):
            if not is_stream(path):
                folder, name = os.path.split(os.path.realpath(path))
                os.stat(folder)  # or filelock would make it
                short = os.fsencode(name)[:240].decode(errors="ignore")
                lock = FileLock(os.path.join(folder, f".{short}.lock"), mode=0o666, is_singleton=True)
                held.enter_context(lock)
                if lock.lock_counter == 1:
                    held.callback(_discard, lock.lock_file)
        yield


def is_stream(path: Name) -> bool:
    """Whether this is a pipe, a device, or a file that the shell has opened, as `/dev/stdout` may be."""
    if _descriptor(path) is not None:
        return True
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


@contextmanager
def failing_to_write(path: Name) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        lock = f" ({error.filename})" if str(error.filename).endswith(".lock") else ""
        raise JemapError(f"cannot write {path}: {error.strerror or error}{lock}") from error


def _descriptor(path: Name) -> int | None:
    """The open file that a name such as `-`, `/dev/stdout` or `/dev/fd/3` stands for."""
    if (name := os.fspath(path)) == "-":
        return 1
    for _ in range(8):
        folder, last = os.path.split(name)
        if (
            re.fullmatch(rf"/(dev|proc/{os.getpid()}(/task/\d+)?)/fd", os.path.realpath(folder))
            and last.isdigit()
        ):
            return int(last)
        if os.path.islink(name):
            name = os.path.join(folder, os.readlink(name))
    return None


def _copy_access(old: Path, new: Path) -> None:
    """Its group, its owner if we may give a file away, its permissions and its access control list."""
    status = old.stat()
    for owner in (-1, status.st_uid) if os.name == "posix" else ():
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)
    shutil.copystat(old, new)


def _discard(lock_file: str) -> None:
    """While it is still held: filelock tries again if the file that it has waited for is gone."""
    with suppress(OSError):
        os.unlink(lock_file)
