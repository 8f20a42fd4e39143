"""`validate`: simulate from each model, fit every model, and compare the results with the true values."""

import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np

from trialwise._arguments import validate_integer, validate_time_scale
from trialwise.data.trials import Trials
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import create_engine
from trialwise.errors import FailedFitWarning, InputError
from trialwise.execution.workers import TaskRunner
from trialwise.fitting.admission import admit_models
from trialwise.fitting.settings import FitSettings
from trialwise.models.formulas import with_formulas
from trialwise.models.model import Model
from trialwise.models.pickling import PickledByValue
from trialwise.models.resolution import ModelSpecs, resolve_models
from trialwise.models.serialization import serialize_model
from trialwise.seeding import compute_json_digest
from trialwise.source_version import get_source_version
from trialwise.storage.store import ResultStore
from trialwise.study.study import Study
from trialwise.study.validation_result import Validation
from trialwise.validation.datasets import SimulationConfig, simulate_dataset
from trialwise.validation.directory import DatasetKey, ValidationDirectory
from trialwise.validation.replication import RowsByTable, simulate_and_fit
from trialwise.workflows.designs import list_design_paths
from trialwise.workflows.validation_sources import (
    DatasetSource,
    build_source_from_fits,
    build_source_from_priors,
)

MAX_DATASETS = 100_000
# An invalid request fails on the first designs, and a file may contain thousands.
_MAX_DRY_RUN_DESIGNS = 20


def validate(
    models: ModelSpecs | None = None,
    datasets: int = 100,
    trials: int | None = None,
    *,
    design: Trials | Any = None,
    fits: Study | str | os.PathLike[str] | None = None,
    as_published: bool = False,
    formulas: str | Sequence[str] = (),
    time_scale: float | None = None,
    engine: str = "auto",
    network: str | os.PathLike[str] | None = None,
    accuracy: float | None = None,
    seed: int = 0,
    jobs: int | None = None,
    scheduler: Any = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Validation:
    """Measure calibration, parameter recovery and, for several models, model recovery.

    Parameters
    ----------
    models : Model, str, list or dict, optional
        As for `fit`. With `fits`, it selects among the fitted models; by default all of them.
    datasets : int
        The number of data sets to simulate from each model. Raising it later adds to those in `out`.
    trials : int, optional
        The number of trials in each data set; by default as many as the design has.
    design : Trials, path, DataFrame or str, optional
        As for `simulate`. The data sets cycle through its subjects.
    fits : Study or path, optional
        Simulate at this study's posterior draws, on its subjects' designs unless `design` is given.
    time_scale : float, optional
        The typical response time that default priors scale with, in seconds, for simulation and fit.
    out : path, optional
        The output directory. The same call resumes an interrupted run.
    as_published, formulas, engine, network, accuracy, seed, jobs, scheduler, overwrite, progress
        As for `fit`.

    Returns
    -------
    Validation

    Raises
    ------
    InputError
        Before any fit starts, if a model or an argument cannot be used.
    FitError
        If no data set can be fitted.

    Warns
    -----
    FailedFitWarning
        If some data sets fail. `Validation.failures` lists them.
    """
    dataset_count = validate_integer("datasets", datasets, 1, MAX_DATASETS)
    seed = validate_integer("seed", seed, 0, 2**64)
    options = InferenceOptions() if accuracy is None else InferenceOptions(accuracy)
    time_scale = validate_time_scale(time_scale)
    if fits is not None:
        if as_published or formulas:
            raise InputError(
                "`fits` uses the models as they were fitted. Omit `as_published` and `formulas`."
            )
        source = build_source_from_fits(fits, models, design, trials, seed)
    elif models is not None:
        named_models = {
            name: with_formulas(model, formulas)
            for name, model in resolve_models(models, as_published).items()
        }
        source = build_source_from_priors(named_models, design, trials, seed)
    else:
        raise InputError("Name a model to validate with `models`, or a directory of fits with `fits`.")
    first_design = source.get_base_config(next(iter(source.models)), 1).design
    selected_engine = create_engine(engine, network, source.models, first_design, time_scale)
    time_scale = selected_engine.resolve_time_scale(time_scale)
    settings = FitSettings(
        seed,
        selected_engine,
        options,
        time_scale,
        as_published=as_published,
        uses_default_accuracy=accuracy is None,
    )
    if fits is None:
        adapted_models = {name: selected_engine.adapt_model(model) for name, model in source.models.items()}
        source = replace(source, models=adapted_models)
    seconds_per_dataset = _dry_run(
        source, min(dataset_count, source.design_count, _MAX_DRY_RUN_DESIGNS), settings
    )
    total_seconds = seconds_per_dataset * dataset_count * len(source.models)
    fingerprint = _compute_fingerprint(source, settings, engine)
    input_paths = list_design_paths(design)
    with (
        tempfile.TemporaryDirectory(prefix="trialwise-") as temporary_directory,
        TaskRunner(jobs, scheduler, seconds=total_seconds, show_progress=progress) as runner,
        (store := ResultStore(temporary_directory if out is None else out, "validation", input_paths)).lock(),
    ):
        directory = ValidationDirectory(
            store, list(source.models), dataset_count, fits is not None, fingerprint
        )
        directory.prepare_directory(overwrite)
        missing = [key for key in directory.iterate_dataset_keys() if directory.load_result(key) is None]
        if progress and missing:
            remaining = timedelta(seconds=round(seconds_per_dataset * len(missing) / runner.size))
            print(
                f"Simulating and fitting {len(missing):,} data sets, roughly {remaining} left",
                file=sys.stderr,
            )
        pickled_models = PickledByValue(source.models)
        replications = (
            _Replication(key, pickled_models, source.get_config(key, time_scale), settings) for key in missing
        )
        try:
            for replication, rows in runner.map(_run_replication, replications, len(missing), "Validating"):
                directory.record_result(replication.key, rows)
        except KeyboardInterrupt:
            if out is not None:
                Validation(directory).write()
            raise
        result = Validation(directory)
        _report_failures(directory, has_results=len(result.evidence) > 0)
        if out is not None:
            result.write()
    return result


def _compute_fingerprint(source: DatasetSource, settings: FitSettings, engine_name: str) -> dict[str, str]:
    serialized_models = [[name, serialize_model(model)] for name, model in source.models.items()]
    options = vars(settings.options) | ({"accuracy": None} if settings.uses_default_accuracy else {})
    serialized_options = serialize_model((engine_name, options, settings.time_scale))
    return {
        "models": compute_json_digest(serialized_models),
        **source.fingerprint,
        "seed": str(settings.seed),
        "options": compute_json_digest(serialized_options),
        "network": settings.engine.fingerprint,
        "version": get_source_version(),
    }


def _dry_run(source: DatasetSource, design_count: int, settings: FitSettings) -> float:
    """Check that simulated data can be fitted by every model, and return the CPU seconds of one data set."""
    cpu_seconds = []
    for name, model in source.models.items():
        for number in range(1, design_count + 1):
            config = source.get_config((name, number), settings.time_scale)
            try:
                _, trials = simulate_dataset(model, config, np.random.default_rng(0))
            except InputError as error:
                raise InputError(f"Model {name!r} cannot be simulated: {error}") from None
            if trials["missed"].all():
                continue
            trials = settings.annotate_trials(trials, source.models.values())
            data_label = f"data from {name!r}"
            admission = admit_models(source.models, trials, config.time_scale, settings.engine, data_label)
            for rejected_name, reason in admission.errors.items():
                if not isinstance(reason, InputError):
                    raise reason
                raise InputError(f"Model {rejected_name!r} cannot be fitted to {data_label}: {reason}")
            cpu_seconds.append(admission.estimated_cpu_seconds)
    return float(np.mean(cpu_seconds)) if cpu_seconds else 0.0


@dataclass(frozen=True)
class _Replication:
    key: DatasetKey
    models: PickledByValue[dict[str, Model]]
    config: SimulationConfig
    settings: FitSettings


def _run_replication(replication: _Replication) -> RowsByTable:
    return simulate_and_fit(
        *replication.key, replication.models.value, replication.config, replication.settings
    )


def _report_failures(directory: ValidationDirectory, has_results: bool) -> None:
    if not directory.failures:
        return
    (name, number), first_failure = min(directory.failures.items())
    context = f"Data set {number} from {name!r}"
    if not has_results:
        raise first_failure.to_exception(f"No data set could be fitted. {context}")
    warnings.warn(
        f"Failed data sets: {len(directory.failures)}; see `failures`. {context}: {first_failure.message}",
        FailedFitWarning,
        stacklevel=3,
    )
