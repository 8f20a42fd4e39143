"""Running any stream of tasks: in this process, on its cores, or on a Dask cluster."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from itertools import islice
from numbers import Integral
from typing import Any, Protocol, Self

import threadpoolctl

from trialwise.errors import InputError
from trialwise.execution.failure import TaskFailure
from trialwise.execution.local_pool import LocalProcessPool
from trialwise.execution.log_records import LogCollector, emit_log_records
from trialwise.execution.progress import track_progress

# Each new process spends about two seconds on imports.
MIN_CPU_SECONDS_FOR_POOL = 4.0
_POLL_INTERVAL_SECONDS = 1


class WorkerPool(Protocol):
    """Workers that run calls. A future raises `BrokenExecutor` if a worker died before it finished."""

    @property
    def size(self) -> int: ...

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future: ...

    def check_workers(self) -> None:
        """Tell the user if the pool has no workers left."""

    def close(self) -> None: ...


class TaskRunner:
    """Runs tasks within a `with` block, which owns the workers. `map` may be called repeatedly.

    Parameters
    ----------
    jobs : int, optional
        The number of processes, or -1 for all cores. By default all cores, unless the work is brief.
    scheduler : str, distributed.Client or cluster, optional
        A Dask scheduler to run on instead.
    seconds : float
        The approximate CPU time of all tasks, which decides the default of `jobs`.
    show_progress : bool
        Whether to report progress on standard error.
    """

    def __init__(
        self,
        jobs: int | None = None,
        scheduler: Any = None,
        *,
        seconds: float = float("inf"),
        show_progress: bool = True,
    ) -> None:
        if jobs is not None and not (isinstance(jobs, Integral) and (jobs >= 1 or jobs == -1)):
            raise InputError(f"`jobs` must be an integer of at least 1, or -1 for all cores; got {jobs!r}.")
        self._jobs = 1 if jobs is None and seconds < MIN_CPU_SECONDS_FOR_POOL else jobs
        self._scheduler = scheduler
        self._show_progress = show_progress
        self._pool: WorkerPool | None = None

    def __enter__(self) -> Self:
        if self._scheduler is not None:
            from trialwise.execution.cluster import DaskPool

            self._pool = DaskPool(self._scheduler)
        elif self._jobs != 1 and (local_pool := LocalProcessPool(self._jobs)).size > 1:
            self._pool = local_pool
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pool is not None:
            self._pool.close()

    @property
    def size(self) -> int:
        """The number of tasks that run concurrently."""
        return 1 if self._pool is None else self._pool.size

    def map[Task, Result](
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        total: int,
        title: str,
        *,
        ordered: bool = False,
    ) -> Iterator[tuple[Task, Result | TaskFailure]]:
        """Apply `function` to each task.

        Parameters
        ----------
        function : callable
            It must be picklable, as must the tasks and results.
        tasks : iterable
            Consumed only as workers become free, so memory does not grow with their number.
        total : int
            The number of tasks.
        title : str
            The label of the progress bar.
        ordered : bool
            Whether to yield in the order of `tasks`, and not of completion.

        Yields
        ------
        tuple
            Each task with its result, or with a `TaskFailure` if it raised or killed its worker.
        """
        if self._pool is None or (total == 1 and self._scheduler is None):
            results: Iterator = ((task, _run_task(function, task)) for task in tasks)
        else:
            results = _distribute_tasks(self._pool, function, iter(tasks), ordered)
        with track_progress(title, total, self._show_progress) as advance:
            for result in results:
                yield result
                advance()


def _run_task[Task, Result](function: Callable[[Task], Result], task: Task) -> Result | TaskFailure:
    try:
        # One thread, in this process too: rounding then does not depend on the number of workers.
        with threadpoolctl.threadpool_limits(1):
            return function(task)
    except Exception as error:
        return TaskFailure.from_exception(error)


def _distribute_tasks(
    pool: WorkerPool, function: Callable, tasks: Iterator, ordered: bool
) -> Iterator[tuple[Any, Any]]:
    collector = LogCollector.from_current_process()
    running: dict[Future, Any] = {}
    interrupted: deque = deque()
    while True:
        # With more pending tasks than its queue holds, loky cannot stop cleanly at Ctrl-C.
        for task in islice(tasks, max(2 * pool.size + 1 - len(running), 0)):
            running[pool.submit(collector.run_call, _run_task, function, task)] = task
        if not running:
            return
        pool.check_workers()
        done = wait(
            list(running)[: 1 if ordered else None],
            timeout=_POLL_INTERVAL_SECONDS,
            return_when=FIRST_COMPLETED,
        ).done
        for future in done:
            if not isinstance(future.exception(), BrokenExecutor):
                yield running.pop(future), _get_future_result(future)
        if any(future in running for future in done):
            # A dead worker breaks every unfinished future. Rerunning each task alone isolates the cause.
            _wait_for_all(pool, list(running))
            interrupted.extend(running.items())
            running.clear()
        while interrupted:
            future, task = interrupted.popleft()
            if future.exception():
                future = pool.submit(collector.run_call, _run_task, function, task)
                _wait_for_all(pool, [future])
            yield task, _get_future_result(future)


def _wait_for_all(pool: WorkerPool, futures: list[Future]) -> None:
    while wait(futures, timeout=_POLL_INTERVAL_SECONDS).not_done:
        pool.check_workers()


def _get_future_result(future: Future) -> Any:
    try:
        result, records = future.result()
        emit_log_records(records)
        return result
    except BrokenExecutor:
        return TaskFailure("Its worker process died, possibly from lack of memory. Retry with fewer `jobs`.")
    except pickle.PicklingError:
        return TaskFailure(
            "It contains an object that cannot be pickled, such as an open file. Pass `jobs=1`."
        )
