"""Results that require refitting a stored fit. Each is stored with the study, so that checks resume."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from trialwise.engines.registry import get_refit_engine
from trialwise.errors import FailedCheckWarning, InputError
from trialwise.execution.failure import TaskFailure
from trialwise.execution.workers import MIN_CPU_SECONDS_FOR_POOL, TaskRunner
from trialwise.fitting.task import FitTask
from trialwise.models.model import Model
from trialwise.results.record import FitRecord, Provenance
from trialwise.storage.store import ResultStore
from trialwise.storage.study_directory import FitKey, get_check_result_path
from trialwise.study.stored_fit import StoredFit

type DerivedResult = dict[str, Any]  # JSON data

# The typical cost of a permutation test or a forecast, in fits. It only decides whether to start a pool.
REFITS_PER_CHECK = 3


def require_log_density(model: Model) -> None:
    """Raise `InputError` if `model` has no likelihood, without which it cannot be refitted."""
    if not model.observation.implements_method("log_density"):
        raise InputError(
            f"{type(model.observation).__name__} has no log_density, which forecasts and the shuffled "
            "control need. A network cannot replace it, so omit them."
        )


@dataclass(frozen=True)
class RefitTask:
    """A stored fit's record and provenance, and the task that repeats it.

    `strata` has one code for each trial, within which a permutation test permutes; None for the model's own.
    """

    record: FitRecord
    provenance: Provenance
    fit_task: FitTask
    strata: list[int] | None = None


class DerivedResults:
    """One kind of stored result, for a collection of fits.

    Parameters
    ----------
    iterate_fits : callable
        Returns a new iterator over the fits, so that only one fit's data are in memory at a time.
    subdirectory : str
        The directory under checks/ that stores the results.
    stream : str
        The name of the refits' random stream.
    description : str
        What one result is called in messages.

    Attributes
    ----------
    failures : dict of (subject, model) to TaskFailure
        The results that could not be computed.
    """

    def __init__(
        self,
        iterate_fits: Callable[[], Iterator[StoredFit]],
        *,
        subdirectory: str,
        stream: str,
        description: str,
    ) -> None:
        self.failures: dict[FitKey, TaskFailure] = {}
        self._iterate_fits = iterate_fits
        self._subdirectory = subdirectory
        self._stream = stream
        self._description = description
        self._unsaved_results: dict[Path, DerivedResult] = {}
        self._get_store = cache(partial(ResultStore, owner="study"))

    def iterate_results(self) -> Iterator[tuple[StoredFit, DerivedResult | None]]:
        """Yield each fit with its result, or with None if that is missing."""
        return ((fit, self._load_result(fit)) for fit in self._iterate_fits())

    def has_results(self) -> bool:
        """Return whether any fit has a result."""
        return any(result is not None for _, result in self.iterate_results())

    def estimate_cpu_seconds(self) -> float:
        """Return the approximate CPU time of the missing results, or enough of it to justify a pool."""
        cpu_seconds = 0.0
        for fit, result in self.iterate_results():
            if result is None and cpu_seconds < MIN_CPU_SECONDS_FOR_POOL:
                with suppress(InputError):  # `_run_tasks` reports it
                    engine = get_refit_engine(fit.engine)
                    cpu_seconds += REFITS_PER_CHECK * engine.estimate_cpu_seconds(fit.bound)
        return cpu_seconds

    def format_failure_messages(self) -> list[str]:
        """Return one message that summarizes `failures`, or none."""
        if not self.failures:
            return []
        (subject, model), failure = min(self.failures.items())
        return [
            f"No {self._description} for {len(self.failures):,} of the fits. "
            f"Model {model!r}, subject {subject}: {failure.message}"
        ]

    def raise_or_warn_on_failures(self) -> None:
        """Raise if every fit failed, and issue a `FailedCheckWarning` if some did."""
        if self.failures and not self.has_results():
            (subject, model), failure = min(self.failures.items())
            raise failure.to_exception(f"No {self._description} for model {model!r}, subject {subject}")
        for message in self.format_failure_messages():
            warnings.warn(message, FailedCheckWarning, stacklevel=4)

    def _get_subdirectory(self, fit: StoredFit) -> str:
        return self._subdirectory

    def _get_result_path(self, fit: StoredFit) -> Path:
        return get_check_result_path(fit.study_directory, self._get_subdirectory(fit), fit.subject, fit.name)

    def _load_result(self, fit: StoredFit) -> DerivedResult | None:
        path = self._get_result_path(fit)
        store = self._get_store(fit.study_directory)
        return self._unsaved_results.get(path) or store.read_result(path, fit.record.fingerprint)

    def _build_task(self, fit: StoredFit) -> RefitTask:
        require_log_density(fit.model)
        fit_task = FitTask.from_stored_fit(fit.model, fit.summary, fit.provenance, self._stream)
        return RefitTask(fit.record, fit.provenance, fit_task)

    def _run_tasks(
        self,
        function: Callable[[RefitTask], DerivedResult],
        runner: TaskRunner,
        title: str,
        is_requested: Callable[[StoredFit], bool] = lambda _: True,
    ) -> None:
        """Compute with `function`, and store, the missing result of each fit that `is_requested`."""
        destinations = {
            (fit.subject, fit.name): (self._get_store(fit.study_directory), self._get_result_path(fit))
            for fit, result in self.iterate_results()
            if result is None and is_requested(fit)
        }
        if not destinations:
            return

        def iterate_tasks() -> Iterator[RefitTask]:
            for fit in self._iterate_fits():
                if (fit.subject, fit.name) in destinations:
                    try:
                        yield self._build_task(fit)
                    except InputError as error:
                        self.failures[fit.subject, fit.name] = TaskFailure.from_exception(error)

        for task, result in runner.map(function, iterate_tasks(), len(destinations), title):
            key = task.record.subject, task.record.model
            if isinstance(result, TaskFailure):
                self.failures[key] = result
                continue
            store, path = destinations[key]
            try:
                store.write_result(path, task.record.fingerprint, result)
            except InputError:  # a study may have been loaded from a read-only directory
                self._unsaved_results[path] = result
