"""A Dask cluster as a pool. Results return over the network, so workers need no shared disk."""

import pickle
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

import cloudpickle

from trialwise.errors import FitError, InputError
from trialwise.source_version import get_source_version

CONNECT_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 2


class DaskPool:
    """A `WorkerPool` on a Dask cluster.

    Parameters
    ----------
    scheduler : str, distributed.Client or cluster

    Raises
    ------
    InputError
        If Dask is not installed, or the scheduler does not respond.
    FitError
        If a worker has another version of the source code.
    """

    def __init__(self, scheduler: Any) -> None:
        try:
            import distributed
        except ModuleNotFoundError:
            raise InputError(
                "`scheduler` needs Dask. In your clone of trialwise, run: pip install '.[cluster]'"
            ) from None
        self._is_external_client = isinstance(scheduler, distributed.Client)
        try:
            self._client = (
                scheduler
                if self._is_external_client
                else distributed.Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"No Dask scheduler responds at {scheduler} ({error}). Give the address that the scheduler "
                "printed when it started, as in tcp://host:8786."
            ) from None
        self._pending_futures: set[Any] = set()
        self._thread_count: int | None = None
        self._last_poll_time = -float("inf")
        self._source_guard = _make_source_guard(get_source_version())
        try:
            for version, _ in self._client.run(self._source_guard, None, on_error="ignore").values():
                _require_same_source(version)
            self.check_workers()
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        return self._thread_count or 1

    def check_workers(self) -> None:
        # A batch queue adds and removes workers over time, so an empty cluster is not an error.
        if time.monotonic() < self._last_poll_time + POLL_INTERVAL_SECONDS:
            return
        try:
            thread_count = sum(self._client.nthreads().values())
        except (OSError, RuntimeError) as error:
            raise _make_cluster_error(error) from None
        if thread_count == 0 and self._thread_count is None:
            print("The scheduler has no workers yet. Waiting for them.", file=sys.stderr, flush=True)
        elif thread_count == 0 and self._thread_count:
            print(
                "All workers have gone, and the scheduler has no workers left. Waiting for new ones. "
                "To stop, press Ctrl-C; the same command resumes from any saved results.",
                file=sys.stderr,
                flush=True,
            )
        self._thread_count = thread_count
        self._last_poll_time = time.monotonic()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        from distributed import KilledWorker

        local_future: Future = Future()

        def forward_result(remote_future: Any) -> None:
            try:
                version, result = remote_future.result()
                _require_same_source(version)
                local_future.set_result(result)
            except KilledWorker as error:
                local_future.set_exception(BrokenExecutor(str(error)))
            except FitError as error:
                local_future.set_exception(error)
            except BaseException as error:  # a cancelled future raises a BaseException
                local_future.set_exception(_make_cluster_error(error))
            self._pending_futures.discard(remote_future)

        try:
            payload = cloudpickle.dumps((function, arguments))
        except (TypeError, pickle.PicklingError) as error:
            local_future.set_exception(pickle.PicklingError(str(error)))
            return local_future
        remote_future = self._client.submit(self._source_guard, payload, pure=False)
        self._pending_futures.add(remote_future)
        remote_future.add_done_callback(forward_result)
        return local_future

    def close(self) -> None:
        if not self._is_external_client:
            self._client.close()
        elif self._pending_futures:
            self._client.cancel(list(self._pending_futures))


def _make_source_guard(expected_version: str) -> Callable[[bytes | None], tuple[str, Any]]:
    """Return a function that gives a worker's source version, and runs a pickled call only if it matches.

    A nested function is pickled by value, so this one also runs on a worker with any other release, or none.
    """

    def run_trialwise_task(payload: bytes | None) -> tuple[str, Any]:
        try:
            from trialwise.source_version import get_source_version as get_worker_version
        except ImportError:
            return "an earlier trialwise, or none", None
        if (version := get_worker_version()) != expected_version or payload is None:
            return version, None
        function, arguments = pickle.loads(payload)
        return version, function(*arguments)

    return run_trialwise_task


def _require_same_source(worker_version: str) -> None:
    if worker_version != get_source_version():
        raise FitError(
            f"A Dask worker runs other source code ({worker_version}) than this process "
            f"({get_source_version()}). Install the same version of trialwise on every worker, "
            "and restart them."
        )


def _make_cluster_error(error: BaseException) -> FitError:
    return FitError(
        f"The cluster could not finish the work ({type(error).__name__}: {error}). Check that it is running "
        "and that its workers have this version of trialwise. The same command resumes from the saved fits."
    )
