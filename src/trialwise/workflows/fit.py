"""`fit`: from trials and models to a Study."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trialwise._arguments import convert_to_list, validate_integer, validate_time_scale
from trialwise.data.coding_summary import describe_coding
from trialwise.data.trials import Trials, count_input_rows
from trialwise.dynamics.core.design_state import DesignState
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import create_engine
from trialwise.errors import FailedFitWarning, InputError
from trialwise.execution.failure import TaskFailure
from trialwise.execution.workers import TaskRunner
from trialwise.fitting.settings import FitSettings
from trialwise.models.binding import compute_median_rt
from trialwise.models.formulas import with_formulas
from trialwise.models.model import Model
from trialwise.models.resolution import ModelSpecs, resolve_models
from trialwise.priors import Prior
from trialwise.results.record import FitRecord
from trialwise.storage.store import ResultStore
from trialwise.storage.study_directory import FitKey, StudyManifest, get_fit_path, prepare_study_directory
from trialwise.storage.temporary_directory import ManagedTemporaryDirectory
from trialwise.study.check_outputs import list_check_outputs, write_check_outputs
from trialwise.study.derived_results import require_log_density
from trialwise.study.forecast_results import ForecastConfig
from trialwise.study.outputs import list_outputs, write_outputs
from trialwise.study.stored_study import reuse_recent_fits
from trialwise.study.study import Study
from trialwise.study.supplied_trials import SuppliedTrials
from trialwise.workflows import subject_fit
from trialwise.workflows.planning import FitPlan

if TYPE_CHECKING:
    from trialwise.workflows.hierarchical_fit import HierarchicalFitRunner

_MAX_DRAWS = 100_000
# A `time_scale` that differs from the median response time by this factor is in the wrong unit.
_MAX_TIME_SCALE_RATIO = 100


def fit(
    trials: Trials | Any,
    models: ModelSpecs,
    *,
    seed: int = 0,
    as_published: bool = False,
    formulas: str | Sequence[str] = (),
    pool: bool = False,
    between: str | Sequence[str] = (),
    correlations: bool = True,
    population_priors: Mapping[str, Prior] | None = None,
    keep: str | Sequence[str] = (),
    engine: str = "auto",
    network: str | os.PathLike[str] | None = None,
    accuracy: float | None = None,
    draws: int = InferenceOptions.draws,
    time_scale: float | None = None,
    interval: float | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    pictures: bool = True,
    forecast: int | None = None,
    ahead: int = 1,
    shuffle: bool = True,
    report: bool = True,
    progress: bool = True,
    **columns: Any,
) -> Study:
    """Fit every model to every subject.

    Parameters
    ----------
    trials : Trials, path or DataFrame
        From `read`, or any source that `read` accepts.
    models : Model, str, list or dict
        A model, a preset's name or "file.py:name"; a list of those; or a dict that names them.
    seed : int
        Each fit's random numbers depend only on this, the subject and the model's name.
    as_published : bool
        Use the presets exactly as their papers define them.
    formulas : str or sequence of str
        Regressions to add to every model, such as "drift ~ C(condition)". With `pool` they are
        mixed-model formulas, such as "drift ~ condition * group + (1 | subject)".
    pool : bool
        Draw the subjects' static parameters from a population, which shrinks their estimates.
    between : str or sequence of str
        With `pool`, columns of groups or subject covariates that all population means depend on.
    correlations : bool
        With `pool`, whether the subjects' parameters are correlated in the population.
    population_priors : dict of str to Prior, optional
        With `pool`, priors of means, effects, terms and SDs, by their names and in their units in
        population.csv.
    keep : str or sequence of str
        Further columns to store with the fits, which otherwise contain only the columns that were used.
    engine : {"auto", "laplace", "grid", "hmm", "gaussian", "particle", "neural"}
    network : path, optional
        The output directory of `train`. By default, the engine "neural" uses the bundled network.
    accuracy : float, optional
        The target standard error of each log evidence, in nats. Default: 0.2, and 0.2 sqrt(n / 1000) for a
        subject with n > 1000 trials.
    draws : int
        The number of joint draws of paths and static parameters to store.
    time_scale : float, optional
        The typical response time that default priors scale with, in seconds. By default each subject's
        median, or with `pool` the study's.
    interval : float, optional
        The probability of a credible interval to report beside the 90% one, such as 0.95.
    jobs : int, optional
        The number of processes; by default one for each core.
    scheduler : str, distributed.Client or cluster, optional
        A Dask scheduler to run on instead.
    out : path, optional
        The output directory for fits, tables and figures. The same call resumes an interrupted run.
    overwrite : bool
        Delete trialwise's results in `out` that came from other data, models or options.
    pictures : bool
        With `out`, write a figure for each subject.
    forecast : int, optional
        The number of each subject's last trials to forecast.
    ahead : int
        The forecast horizon, in trials.
    shuffle : bool
        With `out`, test each subject's best model against permuted trials, in change.csv.
    report : bool
        With `out`, write report.html.
    progress : bool
        Report progress on standard error.
    **columns
        Arguments of `read`, such as `subject` or `deadline`, unless `trials` is its result.

    Returns
    -------
    Study

    Raises
    ------
    InputError
        Before any fit starts, if the data, a model or an argument cannot be used.
    FitError
        If no fit succeeds.

    Warns
    -----
    FailedFitWarning
        If some fits fail. `Study.failures` lists them.
    """
    if not isinstance(trials, Trials):
        from trialwise.data.read import read

        trials = read(trials, **columns)
    elif columns:
        raise TypeError(f"fit() got the argument {min(columns)!r}. With Trials, pass it to read() instead.")
    if forecast_config := ForecastConfig.from_arguments(forecast, ahead):
        forecast_config.validate_trials(trials)
    options = InferenceOptions(
        InferenceOptions.accuracy if accuracy is None else accuracy,
        validate_integer("draws", draws, 10, _MAX_DRAWS),
        _get_quantile_levels(interval),
    )
    seed = validate_integer("seed", seed, 0, 2**64)
    time_scale = validate_time_scale(time_scale)
    _validate_time_scale_unit(time_scale, trials)
    named_models = {
        name: with_formulas(model, formulas) for name, model in resolve_models(models, as_published).items()
    }
    if forecast_config:
        for model in named_models.values():
            require_log_density(model)
    selected_engine = create_engine(engine, network, named_models, trials, time_scale)
    settings = FitSettings(
        seed,
        selected_engine,
        options,
        selected_engine.resolve_time_scale(time_scale),
        as_published=as_published,
        uses_default_accuracy=accuracy is None,
    )
    between = convert_to_list(between)
    keep = convert_to_list(keep)
    pooling = None
    if pool:
        plan, pooling = _plan_pooled_study(
            trials, named_models, settings, keep, between, correlations, population_priors
        )
    else:
        given = {
            "between": between,
            "correlations=False": not correlations,
            "population_priors": population_priors,
        }
        if name := next(filter(given.get, given), None):
            raise InputError(f"`{name}` describes a population, so it needs `pool=True`.")
        # A model from an earlier fit has that study's design state.
        named_models = {
            name: selected_engine.adapt_model(model.with_design_state(DesignState()))
            for name, model in named_models.items()
        }
        plan = FitPlan(trials, named_models, settings, keep)
    temporary_directory = ManagedTemporaryDirectory() if out is None else None
    store = ResultStore(
        temporary_directory.path if temporary_directory else out or ".", "study", trials.source_paths
    )
    outputs = [
        *list_outputs(
            store, trials.subjects, len(named_models), pool=pool, cues="cue" in trials, pictures=pictures
        ),
        *list_check_outputs(shuffle=shuffle, report=report, forecast=forecast_config is not None),
    ]
    with (
        TaskRunner(jobs, scheduler, seconds=plan.estimated_cpu_seconds, show_progress=progress) as runner,
        store.lock(),
    ):
        records = prepare_study_directory(
            store,
            plan.fingerprints,
            pooling.stored_options if pooling else None,
            outputs,
            overwrite=overwrite,
        )
        manifest = StudyManifest(
            trials.subjects, list(plan.models), describe_coding(trials), row_counts=count_input_rows(trials)
        )
        manifest.write(store)
        failures = plan.rejected_fits | _run_missing_fits(
            plan, records, store, runner, durable=out is not None
        )
        if failures:
            manifest = replace(manifest, failures=_report_failures(failures, has_results=bool(records)))
            manifest.write(store)
        study = Study(
            store.directory,
            manifest,
            records,
            plan.models,
            directory_owner=temporary_directory,
            trials=SuppliedTrials(trials),
        )
        if pooling:
            manifest = replace(manifest, pooling=pooling.run(study, store, runner, durable=out is not None))
            manifest.write(store)
            study = Study(
                store.directory,
                manifest,
                records,
                plan.models,
                directory_owner=temporary_directory,
                trials=SuppliedTrials(trials),
            )
        if out is not None:
            with reuse_recent_fits(study):
                write_outputs(study, store, runner, pictures=pictures)
                write_check_outputs(
                    study, store, runner, shuffle=shuffle, report=report, forecast_config=forecast_config
                )
        elif forecast_config:
            write_check_outputs(
                study, store, runner, shuffle=False, report=False, forecast_config=forecast_config
            )
    return study


def _plan_pooled_study(
    trials: Trials,
    models: Mapping[str, Model],
    settings: FitSettings,
    keep: Sequence[str],
    between: Sequence[str],
    correlations: bool,
    population_priors: Mapping[str, Prior] | None,
) -> tuple[FitPlan, HierarchicalFitRunner]:
    """Return the plan of the subjects' single fits, and the runner that pools them."""
    from trialwise.hierarchical.mixed_model import PopulationOptions
    from trialwise.hierarchical.structure import PooledModel
    from trialwise.workflows.hierarchical_fit import HierarchicalFitRunner

    options = PopulationOptions(tuple(between), bool(correlations), population_priors or {})
    if not settings.engine.provides_evidence:
        raise InputError(
            "`pool=True` reweights likelihoods, which the neural engine does not give. Omit one of them."
        )
    time_scale = settings.time_scale or compute_median_rt(trials)
    settings = replace(settings, time_scale=time_scale, is_time_scale_pooled=settings.time_scale is None)
    pooled_models = {}
    for name, model in models.items():
        try:
            pooled_models[name] = PooledModel.from_model(model, trials, time_scale)
        except InputError as error:
            raise InputError(f"Model {name!r}: {error}") from None
    plan = FitPlan(
        trials, {name: model.subject_model for name, model in pooled_models.items()}, settings, keep
    )
    return plan, HierarchicalFitRunner(plan, pooled_models, options)


def _run_missing_fits(
    plan: FitPlan, records: dict[FitKey, FitRecord], store: ResultStore, runner: TaskRunner, durable: bool
) -> dict[FitKey, TaskFailure]:
    """Save each missing fit as it completes, add it to `records`, and return the failures."""
    missing = plan.fingerprints.keys() - records.keys()
    failures = {}
    jobs = plan.iterate_jobs(missing)
    for job, result in runner.map(subject_fit.run_subject_fit, jobs, len(missing), "Fitting"):
        key = job.subject, job.model_name
        if isinstance(result, TaskFailure):
            failures[key] = result
        else:
            records[key], contents = result
            store.delete_files(["report.html"])  # it would lack this fit
            store.write_bytes(get_fit_path(store.directory, *key), contents, durable=durable)
    return failures


def _report_failures(failures: dict[FitKey, TaskFailure], has_results: bool) -> list[dict[str, str]]:
    (subject, model), first_failure = min(failures.items())
    context = f"{model!r}, subject {subject}"
    if not has_results:
        raise first_failure.to_exception(f"No fit succeeded. Model {context}")
    message = f"Failed fits: {len(failures)}; see study.failures. Model {context}: {first_failure.message}"
    warnings.warn(message, FailedFitWarning, stacklevel=3)
    return [
        {"subject": subject, "model": model, "message": failure.message, "trace": failure.trace}
        for (subject, model), failure in sorted(failures.items())
    ]


def _validate_time_scale_unit(time_scale: float | None, trials: Trials) -> None:
    if time_scale is None or "rt" not in trials:
        return
    median = compute_median_rt(trials)
    if not 1 / _MAX_TIME_SCALE_RATIO < time_scale / median < _MAX_TIME_SCALE_RATIO:
        raise InputError(
            f"`time_scale` is {time_scale:g}, and the median response time is {median:.3g} s. "
            "Give a typical response time, in seconds."
        )


def _get_quantile_levels(interval: float | None) -> tuple[float, ...]:
    if interval is None:
        return InferenceOptions.levels
    if not 0.01 <= interval <= 0.9999:
        raise InputError(
            f"`interval` must be a probability from 0.01 to 0.9999, such as 0.95; got {interval}."
        )
    return tuple(
        sorted({*InferenceOptions.levels, round(0.5 - interval / 2, 8), round(0.5 + interval / 2, 8)})
    )
