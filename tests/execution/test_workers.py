import os
import socket
import threading
import time

import loky
import pytest

from trialwise.errors import InputError
from trialwise.execution import progress
from trialwise.execution.failure import TaskFailure
from trialwise.execution.workers import TaskRunner

requires_two_cores = pytest.mark.skipif(loky.cpu_count() < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def parallel_runner():
    with TaskRunner(2) as runner:
        yield runner


def test_brief_work_starts_no_process():
    with TaskRunner(seconds=0.5) as runner:
        assert {pid for _, pid in runner.map(lambda _: os.getpid(), range(3), 3, "")} == {os.getpid()}


@requires_two_cores
def test_ordered_map_pairs_results_and_failures_with_tasks(parallel_runner):
    results = list(
        parallel_runner.map(
            lambda n: time.sleep(0.05 * (n == 3)) or 6 // n, [3, 0, 2, 1], 4, "", ordered=True
        )
    )
    assert [task for task, _ in results] == [3, 0, 2, 1]
    assert [result for task, result in results if task] == [2, 3, 6]
    assert "ZeroDivisionError" in results[1][1].message


@requires_two_cores
@pytest.mark.parametrize("ordered", [False, True])
def test_tasks_are_consumed_lazily(parallel_runner, ordered):
    consumed = []
    tasks = (consumed.append(n) or n for n in range(60))
    for result_count, _ in enumerate(parallel_runner.map(abs, tasks, 60, "", ordered=ordered)):
        assert len(consumed) - result_count <= 5
    assert len(consumed) == 60


@requires_two_cores
def test_workers_use_one_thread_each(parallel_runner):
    def get_thread_limits(_):
        import numpy  # noqa: F401
        import threadpoolctl

        return os.environ["NUMBA_NUM_THREADS"], {
            lib["num_threads"] for lib in threadpoolctl.threadpool_info()
        }

    results = [result for _, result in parallel_runner.map(get_thread_limits, range(2), 2, "")]
    assert len(results) == 2
    assert all(numba_threads == "1" and blas_threads <= {1} for numba_threads, blas_threads in results)


@requires_two_cores
@pytest.mark.parametrize("ordered", [False, True])
def test_worker_crash_fails_only_its_task(parallel_runner, ordered):
    results = dict(
        parallel_runner.map(lambda n: os._exit(1) if n == 4 else n * n, range(12), 12, "", ordered=ordered)
    )
    assert "died" in results.pop(4).message
    assert results == {n: n * n for n in range(12) if n != 4}


@requires_two_cores
def test_worker_with_memory_growth_is_replaced_without_warning(recwarn):
    def allocate_memory(task):
        if hasattr(os, "leaked_buffer"):  # loky measures a worker's baseline memory after its first task
            os.leaked_buffer = b"x" * 400_000_000
            time.sleep(1.1)
        else:
            os.leaked_buffer = b""
        return os.getpid()

    with TaskRunner(2, show_progress=False) as runner:
        pids = [result for _, result in runner.map(allocate_memory, range(6), 6, "")]
    assert len(pids) == 6 and all(isinstance(pid, int) for pid in pids)
    assert len(set(pids)) > 2 and [str(warning.message) for warning in recwarn] == []


@requires_two_cores
def test_unpicklable_task_fails_with_remedy(parallel_runner):
    results = [result for _, result in parallel_runner.map(str, [threading.Lock(), 1], 2, "", ordered=True)]
    assert isinstance(results[0], TaskFailure) and "`jobs=1`" in results[0].message and results[1] == "1"


def test_unresponsive_scheduler_raises_input_error(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("trialwise.execution.cluster.CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="No Dask scheduler"):
            TaskRunner(scheduler=f"tcp://127.0.0.1:{unresponsive_socket.getsockname()[1]}").__enter__()


def test_progress_log_shows_remaining_time(monkeypatch, capsys):
    clock = iter([0, 20, 21, 60])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress.track_progress("Fitting", 6) as advance:
        for _ in range(3):
            advance()
    assert capsys.readouterr().err == "Fitting 1/6, 0:01:40 left\nFitting 3/6, 0:01:00 left\n"
