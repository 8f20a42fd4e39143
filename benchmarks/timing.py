"""Time and memory measurements for the benchmarks. Imports nothing that a peer's environment lacks."""

import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

TRIALWISE = Path(sys.executable).with_name("trialwise")
SINGLE_THREAD_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# `ru_maxrss` is in bytes on macOS, and in kilobytes elsewhere.
_MAXRSS_PER_MEGABYTE = 1e6 if sys.platform == "darwin" else 1e3


def time_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    """Return the result of one call and its CPU seconds."""
    start = time.process_time()
    result = function(*arguments, **options)
    return result, time.process_time() - start


def time_fastest_call(function: Callable[[], object], repeat_count: int = 5) -> float:
    """Return the minimum CPU seconds of `repeat_count` calls, which excludes compilation."""
    return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=repeat_count))


def get_peak_megabytes() -> float:
    """Return the peak resident memory of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MAXRSS_PER_MEGABYTE


def time_command(*arguments: object, cold_cache: bool = False) -> tuple[float, float]:
    """Run a command in an empty directory. Return its wall seconds and its largest process's megabytes.

    With `cold_cache`, Numba's cache is empty.
    """
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as output:
        environment = dict(os.environ)
        if cold_cache:
            environment["NUMBA_CACHE_DIR"] = str(Path(directory, "compiled"))
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, arguments)), cwd=directory, env=environment, stdout=output, stderr=output
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if process.returncode:
            output.seek(0)
            sys.exit(output.read())
    return seconds, usage.ru_maxrss / _MAXRSS_PER_MEGABYTE


def build_peer_command(peer_python: str | None, *requirements: str) -> list[str]:
    """Return the command of a peer's interpreter: `peer_python`, or else one with `requirements` from uv."""
    if peer_python:
        return [peer_python]
    packages = [f"--with={requirement}" for requirement in requirements]
    return ["uv", "run", "--quiet", "--isolated", "--no-project", *packages, "python"]
