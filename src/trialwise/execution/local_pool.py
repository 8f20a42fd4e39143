"""A pool of worker processes on this machine."""

import gc
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from typing import Any

from trialwise.errors import FitError
from trialwise.source_version import get_source_version

# Importing the numerical libraries allocates many objects, which every collection would traverse.
GC_ALLOCATION_THRESHOLD = 500_000
_QUEUE_POLL_SECONDS = 0.01
_COORDINATOR_POLL_SECONDS = 1


class LocalProcessPool:
    """A `WorkerPool` of local processes. Unlike the standard library's, loky's needs no `__main__` guard.

    Parameters
    ----------
    jobs : int or None
        The number of processes, up to the number of cores; None or -1 for all cores.
    environment : dict of str to str, optional
        Environment variables to set in the workers.
    """

    def __init__(self, jobs: int | None, environment: dict[str, str] | None = None) -> None:
        import loky

        # loky replaces a worker whose memory has grown, between tasks. No result is lost.
        warnings.filterwarnings("ignore", "A worker (stopped|was restarted) while some jobs were given")
        self.size = loky.cpu_count() if jobs in (None, -1) else min(jobs or 1, loky.cpu_count())
        self._environment = environment or {}
        self._executor: Any = None
        self._last_future: Future | None = None

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        self._last_future = self._submit_to_executor(
            _call_with_same_source, get_source_version(), function, *arguments
        )
        return self._last_future

    def _submit_to_executor(self, function: Callable[..., Any], *arguments: Any) -> Future:
        from loky import ProcessPoolExecutor

        if self._executor is not None:
            with suppress(BrokenExecutor):
                return self._executor.submit(function, *arguments)
        # These variables also limit libraries that a task imports later.
        libraries = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR")
        thread_limits = {f"{name}_NUM_THREADS": "1" for name in libraries} | {"VECLIB_MAXIMUM_THREADS": "1"}
        self._executor = ProcessPoolExecutor(
            self.size,
            initializer=_initialize_worker,
            initargs=(os.getpid(),),
            env=thread_limits | self._environment,
        )
        return self._executor.submit(function, *arguments)

    def check_workers(self) -> None:
        """Do nothing: a local worker that dies is replaced."""

    def close(self) -> None:
        # loky's manager crashes if it is stopped before it has queued every task.
        while self._last_future and not (self._last_future.running() or self._last_future.done()):
            time.sleep(_QUEUE_POLL_SECONDS)
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)


def _call_with_same_source(expected_version: str, function: Callable[..., Any], *arguments: Any) -> Any:
    if get_source_version() != expected_version:
        raise FitError(
            "trialwise was upgraded or edited after this process imported it, so its workers would run other "
            "code. Restart Python, or run the command again."
        )
    return function(*arguments)


def _initialize_worker(coordinator_pid: int) -> None:
    import psutil

    def exit_with_coordinator() -> None:
        # `os.getppid` is unsuitable: on Windows it never changes, and may name a launcher.
        with suppress(psutil.NoSuchProcess):
            coordinator = psutil.Process(coordinator_pid)
            while coordinator.is_running() and coordinator.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_COORDINATOR_POLL_SECONDS)
        os._exit(1)

    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    # The coordinator handles Ctrl-C. If it is killed, it cannot stop its workers, so they monitor it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_coordinator, daemon=True).start()
