"""Labelling of the package's log records, and their transport from workers to the coordinating process."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any

PACKAGE_LOGGER_NAME = "trialwise"

_label: ContextVar[str] = ContextVar("log_label", default="")


@contextmanager
def label_log_records(label: str) -> Iterator[None]:
    """Prefix `label` to the message of each record that the package logs within the block, in this thread."""
    with _label.set(label):
        yield


@dataclass(frozen=True)
class LogCollector:
    """Runs a call in a worker, and returns its log records for `emit_log_records`.

    Attributes
    ----------
    level : int
        The lowest level that any of the coordinator's package loggers accepts.
    coordinator : tuple of (str, int)
        The coordinator's host name and process ID.
    """

    level: int
    coordinator: tuple[str, int]

    @staticmethod
    def from_current_process() -> LogCollector:
        """Return a collector for the logging configuration of this process."""
        names = [PACKAGE_LOGGER_NAME, *filter(_is_package_logger, list(logging.root.manager.loggerDict))]
        level = min(logging.getLogger(name).getEffectiveLevel() for name in names)
        return LogCollector(max(level, logging.DEBUG), _get_process_identity())

    def run_call[Result](
        self, function: Callable[..., Result], *arguments: Any
    ) -> tuple[Result, list[logging.LogRecord]]:
        """Return `function(*arguments)` and the picklable records that it logged."""
        if self.coordinator == _get_process_identity():
            return function(*arguments), []  # a worker thread already logs to the user's handlers
        queue: SimpleQueue[logging.LogRecord] = SimpleQueue()
        handler = QueueHandler(queue)
        thread_id = threading.get_ident()
        handler.addFilter(lambda record: record.thread == thread_id)  # a Dask worker runs several tasks
        logger = logging.getLogger(PACKAGE_LOGGER_NAME)
        logger.setLevel(self.level)
        logger.propagate = False  # otherwise a worker that shares the terminal prints each record too
        logger.addHandler(handler)
        try:
            result = function(*arguments)
        finally:
            logger.removeHandler(handler)
        return result, [queue.get() for _ in range(queue.qsize())]


def emit_log_records(records: Iterable[logging.LogRecord]) -> None:
    """Pass a worker's records to this process's handlers."""
    for record in records:
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


def _get_process_identity() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _is_package_logger(name: str | None) -> bool:
    return name is not None and name.partition(".")[0] == PACKAGE_LOGGER_NAME


def _create_labelled_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
    record = _create_record(*args, **kwargs)
    if _label.get() and _is_package_logger(record.name):
        record.msg = f"{_label.get()}: {record.getMessage()}"
        record.args = ()
    return record


# A filter on the package's logger would not see the records of its descendants.
_create_record = logging.getLogRecordFactory()
logging.setLogRecordFactory(_create_labelled_record)
