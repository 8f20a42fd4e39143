"""The stored forecasts, which predictions.csv lists."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from trialwise._arguments import validate_integer
from trialwise.analysis import forecast
from trialwise.analysis.data_flags import require_chronological_order
from trialwise.data import limits
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.execution.log_records import label_log_records
from trialwise.execution.workers import TaskRunner
from trialwise.storage.documents import read_document
from trialwise.storage.store import ResultStore
from trialwise.storage.study_directory import FORECAST_CONFIG_FILE
from trialwise.study.derived_results import DerivedResult, DerivedResults, RefitTask
from trialwise.study.stored_fit import StoredFit


@dataclass(frozen=True)
class ForecastConfig:
    """Which forecasts to compute. The field names are stored.

    Attributes
    ----------
    trials : int
        The number of each subject's last trials to forecast.
    ahead : int
        Each forecast uses the data up to this many trials earlier.
    """

    trials: int
    ahead: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "trials", validate_integer("forecast", self.trials, 1, limits.MAX_TRIALS))
        object.__setattr__(self, "ahead", validate_integer("ahead", self.ahead, 1, limits.MAX_TRIALS))

    @staticmethod
    def from_arguments(trials: int | None, ahead: int) -> ForecastConfig | None:
        """Return the configuration for the arguments `forecast` and `ahead`, or None for no forecasts."""
        if trials is None and ahead != 1:
            raise InputError(f"`ahead={ahead!r}` requires `forecast`, the number of last trials to forecast.")
        return None if trials is None else ForecastConfig(trials, ahead)

    def validate_trials(self, trials: Trials) -> None:
        """Raise `InputError` unless every subject's trials can be forecast."""
        for _, subject_trials in trials.by_subject():
            self.validate_subject_trials(subject_trials)

    def validate_subject_trials(self, trials: Trials) -> None:
        """Raise `InputError` if one subject's `trials` are too few, or not in chronological order."""
        forecast.validate_forecast_length(trials, self.trials, self.ahead)
        require_chronological_order(trials, "a forecast")

    @property
    def title(self) -> str:
        """The heading of the forecasts' table and figure."""
        steps = "one step" if self.ahead == 1 else f"{self.ahead:,} steps"
        return f"Forecasts of the last {self.trials:,} trials, {steps} ahead"

    def save_forecast_config(self, store: ResultStore) -> None:
        """Record that the study's outputs include these forecasts."""
        with suppress(InputError):  # a study may have been loaded from a read-only directory
            store.write_document(FORECAST_CONFIG_FILE, asdict(self))

    @staticmethod
    def load_forecast_config(directory: Path) -> ForecastConfig | None:
        """Return the configuration recorded in a study's `directory`; None if it is missing or corrupt."""
        with suppress(InputError, TypeError):
            return ForecastConfig(**read_document(directory / FORECAST_CONFIG_FILE))
        return None


class ForecastResults(DerivedResults):
    """The forecasts that `config` describes, for each of the fits from `iterate_fits`."""

    def __init__(self, iterate_fits: Callable[[], Iterator[StoredFit]], config: ForecastConfig) -> None:
        subdirectory = f"forecast-{config.trials}-{config.ahead}"
        super().__init__(iterate_fits, subdirectory=subdirectory, stream="forecast", description="forecast")
        self.config = config

    def compute_missing_results(self, runner: TaskRunner) -> None:
        """Validate the trials of every fit that lacks a forecast, and then compute those forecasts."""
        for fit, result in self.iterate_results():
            if result is None:
                self.config.validate_subject_trials(fit.summary.trials)
        self._run_tasks(partial(_run_forecast_task, config=self.config), runner, "Forecasting")

    def iterate_tables(self, *, include_file: bool = False) -> Iterator[pd.DataFrame]:
        """Yield each fit's rows of predictions.csv. `include_file` adds the column `file`."""
        for fit, result in self.iterate_results():
            if result is None:
                continue
            columns = {"subject": fit.subject, "model": fit.name, **result}
            if include_file:
                columns["file"] = fit.summary.trials["file"][-self.config.trials :]
            yield pd.DataFrame(columns)


def _run_forecast_task(task: RefitTask, config: ForecastConfig) -> DerivedResult:
    fit_task = task.fit_task
    with label_log_records(fit_task.label):
        table = forecast.forecast_trials(
            fit_task.model.value,
            fit_task.trials,
            config.trials,
            fit_task.rng,
            ahead=config.ahead,
            time_scale=fit_task.time_scale if task.provenance.time_scale_given else None,
            engine=fit_task.engine.name,
        )
    return {str(name): column.tolist() for name, column in table.items()}
