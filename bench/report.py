"""What every benchmark shares: timing, the machine's matrix-product rate, and Markdown tables."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import jax
import numpy as np

from jemap.threads import cores


def timed(function, *args, **options):
    """Seconds for one call, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **options))
    return time.perf_counter() - start, result


def best_time(function, *args, repeats=5, budget=2.0, **options):
    """The least time of up to `repeats` calls, stopping early once they have taken `budget` seconds."""
    times = []
    while len(times) < repeats and sum(times) < budget:
        times.append(timed(function, *args, **options)[0])
    return min(times)


def process_time(*arguments, environment=None):
    """Seconds for a whole Python process."""
    command = [sys.executable, *map(str, arguments)]
    return timed(subprocess.run, command, env=environment, check=True, capture_output=True)[0]


def cold_command(*arguments):
    """Seconds for a `jemap` command with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as empty:
        return process_time(
            "-m", "jemap", *arguments, environment={**os.environ, "JAX_COMPILATION_CACHE_DIR": empty}
        )


@cache
def product_rate():
    """Float64 operations a second in a large matrix product, by the faster of JAX and NumPy."""
    matrix = np.random.default_rng(0).normal(size=(2048, 2048))
    with jax.enable_x64(True):
        resident = jax.device_put(matrix)
        by_jax = best_time(jax.numpy.matmul, resident, resident, precision="highest")
    return 2 * len(matrix) ** 3 / min(by_jax, best_time(np.matmul, matrix, matrix, repeats=2))


def machine():
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    device = jax.devices()[0]
    gpu = "" if device.platform == "cpu" else f", {device.device_kind}"
    blas = os.environ.get("OPENBLAS_CORETYPE")
    return (
        f"{names[0] if names else platform.machine()}, {cores()} cores{gpu}; "
        f"jax {jax.__version__}, NumPy {np.__version__}"
        + (f"; OpenBLAS held to its {blas} kernels" if blas else "")
    )


def corpus(name):
    """The path of one of the real corpora, or None (with a message) if they are not at hand."""
    if "JEMAP_SHARED" not in os.environ:
        print(f"{name}: skipped; set JEMAP_SHARED to the folder that holds data/")
        return None
    return next((Path(os.environ["JEMAP_SHARED"]) / "data").glob(f"{name}.*"))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
