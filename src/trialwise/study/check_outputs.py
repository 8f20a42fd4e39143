"""The outputs of a study's checks: change.csv, predictions.csv and report.html."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.analysis.draw_summaries import GroupMeanAccumulator, QuantityDraws
from trialwise.data.diagnostics import summarize_subjects
from trialwise.errors import FailedCheckWarning
from trialwise.execution.failure import TaskFailure
from trialwise.execution.workers import TaskRunner
from trialwise.report.contents import ModelMethodInfo, ReportContents, SubjectSection
from trialwise.report.population import PopulationSummary
from trialwise.storage.store import ResultStore
from trialwise.study.check_result import CHECK_TITLES, plot_check
from trialwise.study.forecast_results import ForecastConfig, ForecastResults
from trialwise.study.permutation_results import PermutationTestResults
from trialwise.study.stored_study import StoredStudy
from trialwise.study.subject_checks import (
    CheckKey,
    SubjectCheckResult,
    SubjectCheckTask,
    iterate_check_tasks,
    run_subject_checks,
)
from trialwise.study.subject_effects import build_effect_table, has_time_varying_model

CHANGE_FILE = "change.csv"
PREDICTIONS_FILE = "predictions.csv"
REPORT_FILE = "report.html"
# Once the report has this many notes, those of further subjects are dropped.
_MAX_NOTES = 20
# The contrasts of a constant parameter are at most this far from 0.
_MAX_ROUNDING_ERROR = 1e-9


def list_check_outputs(*, shuffle: bool, report: bool, forecast: bool) -> list[str]:
    """Return the files that `write_check_outputs` must be able to write."""
    requested = {CHANGE_FILE: shuffle, PREDICTIONS_FILE: forecast, REPORT_FILE: report}
    return [name for name, is_requested in requested.items() if is_requested]


def write_check_outputs(
    study: StoredStudy,
    store: ResultStore,
    runner: TaskRunner,
    *,
    shuffle: bool,
    report: bool,
    forecast_config: ForecastConfig | None = None,
    only_exact: bool = True,
) -> None:
    """Compute the missing check results of `study` with `runner`, and write their outputs to `store`.

    Parameters
    ----------
    shuffle, report
        Whether to run the permutation test of change, and whether to write report.html.
    forecast_config
        The forecasts to compute. Default: those last requested for this study, if any.
    only_exact
        Whether the permutation test skips neural fits, for which it takes far longer than the fit did.
    """
    config = forecast_config or ForecastConfig.load_forecast_config(study.folder)
    store.require_writable(list_check_outputs(shuffle=shuffle, report=report, forecast=bool(config)))
    permutation_tests = PermutationTestResults(study.rank_fits)
    if shuffle:
        permutation_tests.compute_missing_results(runner, only_exact=only_exact)
    change = permutation_tests.build_table()
    is_new = change["changed"].notna().any() and not (store.directory / CHANGE_FILE).exists()
    if shuffle or is_new or store.owns_file(CHANGE_FILE):
        store.write_table(CHANGE_FILE, change)
    notes = permutation_tests.format_failure_messages()
    forecasts = None
    if config:
        forecasts = ForecastResults(study.__iter__, config)
        forecasts.compute_missing_results(runner)
        notes += forecasts.format_failure_messages()
        if forecasts.has_results():
            store.write_table(
                PREDICTIONS_FILE, forecasts.iterate_tables(include_file=study.has_several_files)
            )
            config.save_forecast_config(store)
        elif forecast_config:
            forecasts.raise_or_warn_on_failures()
    for note in notes:
        warnings.warn(note, FailedCheckWarning, stacklevel=3)
    if report:
        _write_report(study, store, runner, change, forecasts, notes)


@dataclass
class _SubjectCheckAccumulator:
    """The report's material from the subjects checked so far. Only the last subject's draws are kept."""

    max_section_count: int
    notes: list[str]
    averages: dict[CheckKey, GroupMeanAccumulator] = field(
        default_factory=lambda: defaultdict(GroupMeanAccumulator)
    )
    last_draws: dict[CheckKey, QuantityDraws] = field(default_factory=dict)
    sections: list[SubjectSection] = field(default_factory=list)
    data_summary_rows: list[dict[Any, Any]] = field(default_factory=list)
    occupancy_tables: list[pd.DataFrame] = field(default_factory=list)

    def add_subject(self, task: SubjectCheckTask, result: SubjectCheckResult | TaskFailure) -> None:
        if isinstance(result, TaskFailure):
            result = SubjectCheckResult({}, [], [f"Some subjects could not be checked: {result.message}"])
        data_summary = summarize_subjects(task.summaries[0].trials)
        self.data_summary_rows.append(data_summary.reset_index().iloc[0].to_dict())
        if (occupancy := task.state_tables.get("occupancy")) is not None:
            self.occupancy_tables.append(occupancy[occupancy["condition"] == "all"])
        self.last_draws = result.draws
        for key, draws in result.draws.items():
            self.averages[key].add_subject(draws)
        if len(self.notes) < _MAX_NOTES:
            self.notes = list(dict.fromkeys([*self.notes, *result.notes]))
        if len(self.sections) < self.max_section_count:
            best = task.best_summary
            self.sections.append(
                SubjectSection(best.record, best.parameters, best.levels, best.scales, result.images)
            )


def _write_report(
    study: StoredStudy,
    store: ResultStore,
    runner: TaskRunner,
    change: pd.DataFrame,
    forecasts: ForecastResults | None,
    notes: list[str],
) -> None:
    from trialwise.report.page import MAX_REPORT_SUBJECTS, render_report

    subject_count = len(change)
    checked = _SubjectCheckAccumulator(MAX_REPORT_SUBJECTS, notes)
    tasks = iterate_check_tasks(study, subject_count, MAX_REPORT_SUBJECTS, forecasts)
    for task, result in runner.map(run_subject_checks, tasks, subject_count, "Checking", ordered=True):
        checked.add_subject(task, result)
    if subject_count == 1:  # a population mean has no interval
        tables = {key: draws.summarize() for key, draws in checked.last_draws.items()}
    else:
        tables = {key: mean.summarize(np.random.default_rng(0)) for key, mean in checked.averages.items()}
    tables = _drop_constant_parameters(tables)
    kinds = {key.label: key.kind for key in tables}
    scope = f"mean of {subject_count:,} subjects" if subject_count > 1 else f"subject {change['subject'][0]}"
    has_group = len(study.models) > 1 and study.comparable["subject"].nunique() > 1
    population = None
    if study.manifest.pooling:
        population = PopulationSummary(study.population, study.population_evidence, study.manifest.pooling)
    contents = ReportContents(
        files=sorted({Path(file).name for record in study.records.values() for file in record.files if file}),
        coding_description=study.manifest.reading,
        data_summary=pd.DataFrame(checked.data_summary_rows),
        evidence=study.evidence,
        group=study.group() if has_group else None,
        population=population,
        change=change,
        effects=build_effect_table(study),
        can_change=has_time_varying_model(study, change),
        checks={key.label: table for key, table in tables.items() if len(table)},
        plot_check_table=lambda label, table: plot_check(
            kinds[label], table, f"{CHECK_TITLES[kinds[label]]}: {scope}"
        ),
        forecast_title=forecasts.config.title if forecasts else "",
        predictions=_collect_predictions(forecasts) if forecasts else None,
        flags=study.flags,
        failures=study.failures,
        notes=checked.notes,
        likelihood_keys=frozenset(record.scored for record in study.records.values()),
        subjects=checked.sections,
        occupancy=pd.concat(checked.occupancy_tables) if checked.occupancy_tables else None,
        methods=_collect_method_info(study),
    )
    with store.open(REPORT_FILE) as file:
        file.writelines(text.encode(errors="replace") for text in render_report(contents))


def _drop_constant_parameters(tables: dict[CheckKey, pd.DataFrame]) -> dict[CheckKey, pd.DataFrame]:
    """Keep, in the summaries of trajectories, only the parameters that differ between some conditions."""
    contrasts = tables.get(CheckKey("contrasts"), pd.DataFrame())
    varying = (
        contrasts.loc[contrasts["mean"].abs() > _MAX_ROUNDING_ERROR, "parameter"] if len(contrasts) else ()
    )
    return {
        key: table[table["parameter"].isin(varying)] if "parameter" in table else table
        for key, table in tables.items()
    }


def _collect_predictions(forecasts: ForecastResults) -> pd.DataFrame | None:
    columns = ["subject", "model", "log_density", "pit"]
    tables = [table[columns] for table in forecasts.iterate_tables()]
    return pd.concat(tables, ignore_index=True) if tables else None


def _collect_method_info(study: StoredStudy) -> list[ModelMethodInfo]:
    first_fits = (next(study.chosen(model), None) for model in study.models)
    return [
        ModelMethodInfo(fit.record, fit.provenance, fit.options, None if fit.is_inert else fit.bound)
        for fit in first_fits
        if fit is not None
    ]
