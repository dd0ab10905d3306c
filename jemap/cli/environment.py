"""How the command sets up JAX, which reads these variables when it starts. The user's own values stay."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any


def set_up_jax() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes 75% of a GPU at once
    # XLA's older code generator for CPUs takes half the time, and its code is about as fast.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true")
    use_compilation_cache()
    _mend_cache_on_warnings()


def use_compilation_cache() -> None:
    """So that only a first run waits for the compiler."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        if (folder := _private_folder()) is None:
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(256 << 20))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # On each hit XLA logs a false alarm about the processor, whose features are in fact part of the key.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"


def _mend_cache_on_warnings() -> None:
    """JAX writes an entry in place and never again, so one that a full disk cut short would warn for good."""
    show = warnings.showwarning

    def mend(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (
            failed := re.match(r"Error \w+ persistent compilation cache entry for '([\w.-]+)'", str(message))
        ):
            show(message, *details, **more)
            return
        for entry in Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", "")).glob("*-cache"):
            # Where the size is limited, an entry that lacks its time of last use stops all others being written.
            used = entry.with_name(entry.name.removesuffix("cache") + "atime")
            limited = "JAX_COMPILATION_CACHE_MAX_SIZE" in os.environ
            if entry.name.startswith(failed[1]) or (limited and not used.exists()):
                with suppress(OSError):
                    entry.unlink()
                    used.unlink()

    warnings.showwarning = mend
    warnings.filterwarnings("always", "Error .* persistent compilation cache")


def _private_folder() -> Path | None:
    """A folder that nobody else can write to, since JAX runs the code that it finds there."""
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = (base if base.is_absolute() else Path.home() / ".cache") / "jemap"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return None
    private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return folder if private and os.access(folder, os.W_OK | os.X_OK) else None
