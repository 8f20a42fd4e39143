"""Identical results from one process, from two, and from a cluster that loses a worker."""

import subprocess
import sys
import threading
import time

import pytest
from pandas.testing import assert_frame_equal

import trialwise as tw


@pytest.fixture
def arguments_and_serial_study(user_model_path):
    trials = tw.simulate("stationary", 8, 40, values={"drift": 2, "threshold": 1, "lapse": 0})
    models = [f"{user_model_path}:level", tw.Model(tw.Gaussian("rt"))]
    return (trials, models), tw.fit(trials, models, jobs=1)


def assert_studies_equal(study, expected):
    for name in ("evidence", "parameters", "trajectories"):
        assert_frame_equal(getattr(study, name), getattr(expected, name), check_exact=True)


def test_two_processes_match_serial_fit(arguments_and_serial_study):
    arguments, expected = arguments_and_serial_study
    assert_studies_equal(tw.fit(*arguments, jobs=2), expected)


def test_cluster_with_killed_worker_matches_serial_fit(arguments_and_serial_study, tmp_path):
    distributed = pytest.importorskip("distributed")
    arguments, expected = arguments_and_serial_study
    out, saved_at_kill = tmp_path / "out", []
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **loopback) as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--no-nanny", "--nthreads=1", "--host=127.0.0.1"]
        command += ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        # The workers run in a directory without the user's files.
        (worker_directory := tmp_path / "workers").mkdir()
        workers = [
            subprocess.Popen(command, cwd=worker_directory, stderr=subprocess.DEVNULL) for _ in range(2)
        ]

        def kill_first_worker():
            while not list(out.glob("fits/*.nc")) and workers[0].poll() is None:
                time.sleep(0.005)
            workers[0].kill()
            saved_at_kill.append(len(list(out.glob("fits/*.nc"))))

        try:
            cluster.wait_for_workers(2, timeout=120)
            threading.Thread(target=kill_first_worker, daemon=True).start()
            study = tw.fit(
                *arguments,
                scheduler=cluster.scheduler_address,
                out=out,
                pictures=False,
                shuffle=False,
                report=False,
            )
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert 0 < saved_at_kill[0] < len(expected)
    assert_studies_equal(study, expected)
