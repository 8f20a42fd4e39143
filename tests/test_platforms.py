"""Conditions that are usual on Windows, reproduced on any platform."""

import os
import subprocess
import sys
import time

import loky
import psutil
import pytest


@pytest.mark.parametrize("encoding", ["cp1252", "cp437"])
def test_console_that_is_not_utf_8(tmp_path, encoding):
    path = tmp_path / "trials.csv"
    rows = [f"Łukasz,{0.4 + index / 50},{int(index % 4 > 0)}\n" for index in range(20)]
    path.write_text("subject,rt,correct\n" + "".join(rows), encoding="utf-8")
    process = subprocess.run(
        [sys.executable, "-m", "trialwise", "check", path],
        env=os.environ | {"PYTHONIOENCODING": encoding},
        capture_output=True,
    )
    assert (process.returncode, process.stderr) == (0, b"")
    assert rb"\u0141ukasz" in process.stdout


COORDINATOR = """
import os, time
from trialwise.execution.workers import TaskRunner

def get_process_id(_):
    os.getppid = lambda parent_id=os.getppid(): parent_id  # as on Windows, where orphans keep it
    return os.getpid()

with TaskRunner(2, show_progress=False) as workers:
    print(*{result for _, result in workers.map(get_process_id, range(4), 4, "")}, flush=True)
    time.sleep(300)
"""


@pytest.mark.skipif(loky.cpu_count() < 2, reason="needs two cores")
def test_workers_exit_when_the_coordinator_is_killed():
    command = [sys.executable, "-c", COORDINATOR]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as coordinator:
        workers = [psutil.Process(int(word)) for word in coordinator.stdout.readline().split()]
        coordinator.kill()
    assert workers
    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
