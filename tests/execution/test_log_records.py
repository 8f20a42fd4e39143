"""Log records reach the user's handlers once, with their label, wherever a task runs."""

import logging

import pytest

from trialwise.execution.log_records import label_log_records
from trialwise.execution.workers import TaskRunner

LOGGER_NAME = "trialwise.engines.example"
EXPECTED_MESSAGES = [f"task {index} (100%): step {index}" for index in range(3)]


def run_logging_tasks(runner):
    def log_step(index):
        with label_log_records(f"task {index} (100%)"):
            logging.getLogger(LOGGER_NAME).info("step %d", index)
            logging.getLogger(LOGGER_NAME).debug("detail")
        return index

    with runner:
        assert dict(runner.map(log_step, range(3), 3, "Logging")) == {0: 0, 1: 1, 2: 2}


def get_package_messages(caplog):
    return sorted(record.getMessage() for record in caplog.records if record.name == LOGGER_NAME)


@pytest.mark.parametrize(("jobs", "logger_name"), [(1, "trialwise"), (2, "trialwise.engines")])
def test_local_tasks_log_at_configured_level(caplog, jobs, logger_name):
    with caplog.at_level(logging.INFO, logger_name):
        run_logging_tasks(TaskRunner(jobs))
    assert get_package_messages(caplog) == EXPECTED_MESSAGES


def test_nothing_is_logged_by_default(caplog):
    run_logging_tasks(TaskRunner(2))
    assert get_package_messages(caplog) == []


@pytest.mark.parametrize("processes", [False, True])
def test_dask_tasks_log_once(caplog, processes):
    distributed = pytest.importorskip("distributed")
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            processes=processes,
            protocol="tcp://",
            scheduler_kwargs={"dashboard": False},
            **loopback,
        ) as cluster,
        caplog.at_level(logging.INFO, "trialwise"),
    ):
        run_logging_tasks(TaskRunner(scheduler=cluster))
    assert get_package_messages(caplog) == EXPECTED_MESSAGES


def test_label_does_not_change_other_libraries_records(caplog):
    with label_log_records("task"):
        logging.getLogger("trialwise_plugin").warning("unchanged")
    assert caplog.messages == ["unchanged"]
