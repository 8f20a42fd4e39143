"""`estimate_power`: simulate whole studies, pool each, and count how often an effect is detected."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from trialwise._arguments import convert_to_list, validate_integer
from trialwise.data import limits
from trialwise.data.expressions import find_referenced_columns
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import build_covariate_table
from trialwise.errors import FailedFitWarning, InputError
from trialwise.execution.failure import TaskFailure
from trialwise.execution.workers import TaskRunner
from trialwise.hierarchical.mixed_model import PopulationOptions
from trialwise.hierarchical.population_design import PopulationDesign
from trialwise.models.binding import DEFAULT_TIME_SCALE, bind_model, compute_median_rt
from trialwise.models.formulas import with_formulas
from trialwise.models.model import Model
from trialwise.models.pickling import PickledByValue
from trialwise.models.resolution import resolve_models
from trialwise.models.serialization import serialize_model
from trialwise.models.subject_model import is_constant_within_subjects, iterate_regressions
from trialwise.seeding import compute_json_digest, derive_rng
from trialwise.source_version import get_source_version
from trialwise.storage.store import ResultStore
from trialwise.storage.trial_encoding import compute_trials_digest
from trialwise.validation import power_directory
from trialwise.validation.power_designs import concatenate_designs, resize_design
from trialwise.validation.power_directory import PowerDirectory, StudyKey
from trialwise.validation.power_studies import STUDY_COLUMNS, StudyPlan, StudyPlanner, build_structure
from trialwise.validation.power_tables import DetectionCriterion, tabulate_power
from trialwise.validation.power_truth import find_quantity
from trialwise.workflows.designs import list_design_paths, resolve_designs

MAX_STUDIES = 100_000
MAX_SIZES = 100
MAX_SUBJECTS = 5_000
MAX_SIMULATED_TRIALS = 2_000_000_000
_MIN_SUBJECTS = 2
_MIN_TRIALS = 2
# An estimate for one subject, which only decides whether to start a process pool.
_CPU_SECONDS_PER_SUBJECT = 0.05


def estimate_power(
    model: Model | str,
    subjects: int | Iterable[int],
    trials: int | Iterable[int] | None = None,
    *,
    design: Trials | Any = None,
    formulas: str | Sequence[str] = (),
    between: str | Sequence[str] = (),
    values: Mapping[str, float] | None = None,
    effects: str | Sequence[str] = (),
    interval: float | None = None,
    bayes_factor: float | None = None,
    studies: int = 100,
    correlations: bool = True,
    seed: int = 0,
    jobs: int | None = None,
    scheduler: Any = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Estimate the probability that a pooled fit, with its default priors, detects an effect.

    Parameters
    ----------
    model : Model or str
        A model, a preset's name or "file.py:name". It both simulates and is fitted.
    subjects : int or sequence of int
        The numbers of subjects, over all groups. They take the design's subjects in equal shares.
    trials : int or sequence of int, optional
        The numbers of trials of each subject; by default as many as the design's longest subject has. Time
        covariates are stretched to each length, and conditions keep their proportions.
    design : Trials, path, DataFrame or str, optional
        As for `simulate`. A between-subject design has at least one subject of each group.
    values : mapping of str to float, optional
        The true population, by the names and in the units of population.csv, as in
        {"threshold.t": -0.2, "sd(threshold.t)": 0.1}. `attrs["truth"]` shows the defaults of the others.
    effects : str or sequence of str
        The rows of population.csv to test. By default the effects and correlations in `values`, or else all
        effects.
    interval : float, optional
        An effect is detected if its central credible interval of this probability excludes 0. Default: 0.95.
    bayes_factor : float, optional
        Instead, an effect is detected if its Bayes factor exceeds this.
    studies : int
        The number of studies of each size. Raising it later adds to those in `out`, as new sizes do.
    out : path, optional
        The output directory. The same call resumes an interrupted run.
    formulas, between, correlations, seed, jobs, scheduler, overwrite, progress
        As for `fit`.

    Returns
    -------
    pandas.DataFrame
        The columns `subjects`, `trials`, `effect`, `power` and `error`, its standard error. `attrs["truth"]`
        has the true value of each row of population.csv, and `attrs["assumptions"]` describes the analysis.

    Raises
    ------
    InputError
        Before any study starts, if the design, the model or an argument cannot be used.
    FitError
        If no study can be fitted.

    Warns
    -----
    FailedFitWarning
        If some studies fail. They are not counted.
    """
    criterion = DetectionCriterion.from_arguments(interval, bayes_factor)
    seed = validate_integer("seed", seed, 0, 2**64)
    study_count = validate_integer("studies", studies, 1, MAX_STUDIES)
    subject_counts = _validate_counts("subjects", subjects, _MIN_SUBJECTS, MAX_SUBJECTS)
    trial_counts = (
        [] if trials is None else _validate_counts("trials", trials, _MIN_TRIALS, limits.MAX_TRIALS)
    )
    _validate_total_size(subject_counts, trial_counts or [_MIN_TRIALS], study_count)
    if not isinstance(values := values or {}, Mapping):
        raise InputError(f'`values` must map names to numbers, as in {{"drift": 1.5}}; got {values!r}.')
    (base_model,) = resolve_models([model]).values()
    full_model = with_formulas(base_model, formulas)
    options = PopulationOptions(tuple(convert_to_list(between)), bool(correlations))
    designs = resolve_designs(
        [full_model],
        design,
        None,
        derive_rng(seed, "design"),
        built_in_length=max(trial_counts, default=None),
    )
    trial_counts = trial_counts or [max(map(len, designs))]
    _validate_total_size(subject_counts, trial_counts, study_count)
    planners = _build_planners(full_model, designs, trial_counts, options, values, seed)
    pilot = planners[trial_counts[-1]]
    effect_names = _select_effects(pilot.pilot_design, convert_to_list(effects), values, criterion)
    truth_table = pilot.pilot_truth.table
    tested_names = effect_names if criterion.bayes_factor else []
    plans = {
        size: PickledByValue(_plan_studies(planners[size[1]], size[0], tested_names))
        for size in product(subject_counts, trial_counts)
    }
    fingerprint = {
        "model": compute_json_digest(serialize_model((full_model, options.between, options.correlations))),
        "design": compute_json_digest(list(map(compute_trials_digest, designs))),
        "true values": compute_json_digest(sorted((name, float(value)) for name, value in values.items())),
        "tests": compute_json_digest([effect_names, tested_names]),
        "seed": str(seed),
        "version": get_source_version(),
    }
    # The sizes are interleaved, so that the estimate of the time left holds from the start.
    keys = [StudyKey(*size, number) for number in range(1, study_count + 1) for size in plans]
    cpu_seconds = _CPU_SECONDS_PER_SUBJECT * sum(key.subjects for key in keys)
    with (
        tempfile.TemporaryDirectory(prefix="trialwise-") as temporary_directory,
        TaskRunner(jobs, scheduler, seconds=cpu_seconds, show_progress=progress) as runner,
        (
            store := ResultStore(
                temporary_directory if out is None else out, "power", list_design_paths(design)
            )
        ).lock(),
    ):
        directory = PowerDirectory(store, fingerprint)
        results = {key: result for key in keys if (result := directory.load_study(key)) is not None}
        tasks = [_StudyTask(key, plans[key[:2]], effect_names, seed) for key in keys if key not in results]
        directory.prepare_directory([task.key for task in tasks], overwrite)
        results |= _run_studies(tasks, runner, directory, has_results=bool(results))
        study_table = _tabulate_studies(results, criterion)
        table = tabulate_power(study_table)
        if out is not None:
            _write_outputs(store, table, study_table, truth_table, criterion)
    table.attrs["truth"] = dict(truth_table[["parameter", "value"]].to_numpy())
    table.attrs["assumptions"] = _describe_assumptions(pilot, study_table, criterion)
    return table


def _validate_counts(name: str, counts: int | Iterable[int], minimum: int, maximum: int) -> list[int]:
    items = list(counts) if isinstance(counts, Iterable) and not isinstance(counts, str) else [counts]
    if not items:
        raise InputError(f"`{name}` is empty. Give at least one number.")
    return sorted({validate_integer(name, count, minimum, maximum) for count in items})


def _validate_total_size(subject_counts: list[int], trial_counts: list[int], study_count: int) -> None:
    if (size_count := len(subject_counts) * len(trial_counts)) > MAX_SIZES:
        raise InputError(f"`subjects` and `trials` give {size_count} sizes, and the maximum is {MAX_SIZES}.")
    if (row_count := subject_counts[-1] * trial_counts[-1]) > limits.MAX_ROWS:
        raise InputError(
            f"The largest study has {row_count:,} trials, and the maximum is {limits.MAX_ROWS:,}. Lower "
            "`subjects` or `trials`."
        )
    if (total := study_count * sum(subject_counts) * sum(trial_counts)) > MAX_SIMULATED_TRIALS:
        raise InputError(
            f"All studies together have {total:,} trials, and the maximum is {MAX_SIMULATED_TRIALS:,}. Lower "
            "`studies`, `subjects` or `trials`."
        )


def _build_planners(
    model: Model,
    designs: Sequence[Trials],
    trial_counts: Sequence[int],
    options: PopulationOptions,
    values: Mapping[str, float],
    seed: int,
) -> dict[int, StudyPlanner]:
    """Resize `designs` to each of `trial_counts`."""
    trials = concatenate_designs(designs)
    table = build_covariate_table(trials)
    subject_model = build_structure(model, designs, DEFAULT_TIME_SCALE).pooled_model.subject_model
    bound = bind_model(subject_model, designs[0])
    covariates = {source.name for column in bound.design_columns.values() for source in column.sources}
    texts = [*options.between, *(regression.formula for regression in iterate_regressions(model))]
    named_columns = {name for text in texts for name in find_referenced_columns(trials.table.columns, text)}
    between_columns = [
        name for name in sorted(named_columns) if is_constant_within_subjects(trials, table[name])
    ]
    return {
        count: StudyPlanner(
            model,
            [
                resize_design(design, count, covariates, keep_sequence=bool(bound.learners))
                for design in designs
            ],
            between_columns,
            options,
            values,
            derive_rng(seed, "pilot", str(count)),
        )
        for count in trial_counts
    }


def _plan_studies(planner: StudyPlanner, subject_count: int, tested_names: Sequence[str]) -> StudyPlan:
    try:
        return planner.plan_studies(subject_count, tested_names)
    except InputError as error:
        raise InputError(f"With `subjects={subject_count}`: {error}") from None


def _select_effects(
    design: PopulationDesign, names: Sequence[str], values: Mapping[str, float], criterion: DetectionCriterion
) -> list[str]:
    """Return the rows of population.csv to test, in its order."""
    given = {find_quantity(design, name, "values") for name in values}
    requested = [find_quantity(design, name, "effects") for name in names]
    if criterion.bayes_factor:
        testable = [quantity for quantity in design.quantities if quantity.is_tested]
        remedy = "It has no Bayes factor. Only effects and terms do; a correlation needs `interval`."
    else:
        testable = [
            quantity
            for quantity in design.quantities
            if quantity.kind == "correlation" or (quantity.is_tested and quantity.kind != "term")
        ]
        remedy = (
            "Only effects and correlations have an interval that may hold 0; a term needs `bayes_factor`."
        )
    for quantity in requested:
        if quantity not in testable:
            raise InputError(f"`effects` names {quantity.name!r}, which cannot be tested. {remedy}")
    selected = set(requested) or given.intersection(testable)
    selected = selected or {quantity for quantity in testable if quantity.kind != "correlation"}
    if not selected:
        raise InputError(
            "The model has no effect to detect. Add one with `formulas` or `between`, and give its size with "
            "`values`."
        )
    return [quantity.name for quantity in testable if quantity in selected]


@dataclass(frozen=True)
class _StudyTask:
    key: StudyKey
    plan: PickledByValue[StudyPlan]
    effects: Sequence[str]
    seed: int


def _run_study(task: _StudyTask) -> dict[str, Any]:
    return task.plan.value.simulate_and_fit(task.effects, derive_rng(task.seed, "study", *map(str, task.key)))


def _run_studies(
    tasks: Sequence[_StudyTask], runner: TaskRunner, directory: PowerDirectory, *, has_results: bool
) -> dict[StudyKey, dict[str, Any]]:
    """Save each study as it completes, and report the failures."""
    results, failures = {}, {}
    for task, result in runner.map(_run_study, tasks, len(tasks), "Simulating studies"):
        if isinstance(result, TaskFailure):
            failures[task.key] = result
        else:
            directory.save_study(task.key, result)
            results[task.key] = result
    if failures:
        key = min(failures)
        context = f"Study {key.study} of {key.subjects} subjects with {key.trials} trials"
        if not (results or has_results):
            raise failures[key].to_exception(f"No study could be fitted. {context}")
        message = (
            f"Failed studies, which are not counted: {len(failures)}. {context}: {failures[key].message}"
        )
        warnings.warn(message, FailedFitWarning, stacklevel=3)
    return results


def _tabulate_studies(
    results: Mapping[StudyKey, dict[str, Any]], criterion: DetectionCriterion
) -> pd.DataFrame:
    rows = [
        key._asdict() | dict(zip(results[key], row, strict=True))
        for key in sorted(results)
        for row in zip(*results[key].values(), strict=True)
    ]
    table = pd.DataFrame(rows, columns=[*StudyKey._fields, *STUDY_COLUMNS]).astype(
        {"log_bayes_factor": float}
    )
    return table.assign(detected=criterion.detect_effects(table))


def _write_outputs(
    store: ResultStore,
    table: pd.DataFrame,
    studies: pd.DataFrame,
    truth: pd.DataFrame,
    criterion: DetectionCriterion,
) -> None:
    from trialwise.plots.power import plot_power
    from trialwise.plots.style import encode_png

    store.write_table(power_directory.POWER_TABLE_FILE, table)
    store.write_table(power_directory.POWER_STUDIES_FILE, studies)
    store.write_table(power_directory.POWER_TRUTH_FILE, truth)
    store.write_bytes(power_directory.POWER_FIGURE_FILE, encode_png(plot_power(table, str(criterion))))


def _describe_assumptions(planner: StudyPlanner, studies: pd.DataFrame, criterion: DetectionCriterion) -> str:
    lines = [
        "The true population (other correlations are 0):",
        planner.pilot_truth.table.to_string(index=False, float_format="{:.3g}".format),
        "",
    ]
    trials = planner.pilot_trials
    if "rt" in trials:
        lines.append(f"Its median response time is {compute_median_rt(trials):.2f} s.")
    if "correct" in trials:
        lines.append(f"Its accuracy is {np.nanmean(trials['correct']):.0%}.")
    lines.append(f"An effect counts as detected if {criterion}, under the default priors.")
    fits = studies.drop_duplicates(list(StudyKey._fields))
    if flagged_count := int((fits["flags"] != "").sum()):
        lines.append(f"Studies flagged inaccurate, and counted all the same: {flagged_count} of {len(fits)}.")
    return "\n".join(lines)
