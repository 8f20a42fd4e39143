"""`train`: train a network within a time budget, and evaluate it."""

import math
import os
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from importlib.util import find_spec
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from trialwise._arguments import validate_integer, validate_time_scale
from trialwise.data.trials import Trials
from trialwise.engines.neural import out_of_distribution
from trialwise.engines.neural.network import NETWORK_FILE_NAME, Network
from trialwise.engines.neural.simulator import MAX_SEQUENCE_LENGTH, MIN_SEQUENCE_LENGTH, TrainingSimulator
from trialwise.errors import InputError
from trialwise.execution.prefetch import prefetch_in_workers
from trialwise.execution.progress import track_progress
from trialwise.models.binding import compute_median_rt
from trialwise.models.experimental_designs import DESIGN_BUILDERS
from trialwise.models.formulas import with_formulas
from trialwise.models.resolution import ModelSpecs, resolve_models
from trialwise.storage.store import ResultStore
from trialwise.validation.network_assessment import ASSESSMENT_TABLE_FILES, Assessment
from trialwise.validation.network_evaluation import evaluate_network
from trialwise.workflows.designs import list_design_paths, resolve_designs

CHECKPOINT_FILE = "checkpoint.npz"
TRAINING_TIME_FRACTION = 0.9  # The rest of the budget is for the evaluation.
_EVALUATION_TRIAL_COUNT = 500
_MAX_MINUTES = 1_000_000
# The simulations behind the reference statistics. Their number grows with the training budget.
_REFERENCE_DATASETS_PER_SECOND = 3
_REFERENCE_DATASET_RANGE = (400, 3000)
_REFERENCE_DATASETS_PER_SEGMENT = 8


def train(
    models: ModelSpecs,
    minutes: float,
    out: str | os.PathLike[str],
    *,
    design: Trials | Any = None,
    as_published: bool = False,
    formulas: str | Sequence[str] = (),
    time_scale: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Assessment:
    """Train one network for several models, and evaluate it on fresh simulations.

    Parameters
    ----------
    models : str, Model, or a sequence or mapping of them
        As in `fit`. They must describe the same outcomes.
    minutes : float
        The total time budget. The same call resumes an interrupted run, and a larger budget continues the
        training of a finished network.
    out : path
        The output directory, which `fit` accepts as `network`.
    design : optional
        As in `simulate`. Models with covariates or a deadline require one, such as the data.
    as_published : bool
        Use the published priors and bounds of the named models.
    formulas : str or sequence of str
        Regression formulas to add to every model.
    time_scale : float, optional
        The typical response time that scales the priors, in seconds. By default, the median response time
        of `design`, or 0.55.
    seed : int
    overwrite : bool
        Restart training even if `out` holds a network or a checkpoint.
    progress : bool
        Show progress bars.

    Returns
    -------
    Assessment
        The results of the evaluation, which are also saved in `out`.
    """
    if not (find_spec("jax") and find_spec("optax")):
        raise InputError(
            "Training needs JAX and Optax. In your clone of trialwise, run: pip install '.[neural]'"
        )
    if not (isinstance(minutes, Real) and 0 < minutes < _MAX_MINUTES):
        raise InputError(f"`minutes` must be a positive number below {_MAX_MINUTES:,}; got {minutes!r}.")
    seed = validate_integer("seed", seed, 0, 2**64)
    budget_seconds = 60 * float(minutes)
    rng = np.random.default_rng([seed, 0, 1])
    named_models = {
        name: with_formulas(model, formulas) for name, model in resolve_models(models, as_published).items()
    }
    has_user_design = not (design is None or (isinstance(design, str) and design in DESIGN_BUILDERS))
    designs = resolve_designs(
        list(named_models.values()), design, None if has_user_design else MAX_SEQUENCE_LENGTH, rng
    )
    time_scale = validate_time_scale(time_scale) or compute_median_rt(
        design if isinstance(design, Trials) else designs[0]
    )
    simulator = TrainingSimulator(named_models, designs, time_scale)
    store = ResultStore(out, "network", list_design_paths(design))
    with store.lock():
        # With `overwrite`, the earlier network stays usable until its successor replaces it.
        is_conflict = store.owns_file(NETWORK_FILE_NAME) and not (
            overwrite or store.owns_file(CHECKPOINT_FILE)
        )
        conflicts = {store.directory / NETWORK_FILE_NAME: "a network"} if is_conflict else {}
        store.prepare_outputs(
            [NETWORK_FILE_NAME, CHECKPOINT_FILE, *ASSESSMENT_TABLE_FILES.values()],
            conflicts,
            overwrite=overwrite,
        )
        with track_progress("Training, percent", 100, progress) as advance:
            network = build_trained_network(
                simulator,
                TRAINING_TIME_FRACTION * budget_seconds,
                store.directory / CHECKPOINT_FILE,
                seed,
                _make_progress_callback(advance),
                restart=overwrite,
            )
        network.save(store.directory)
        trial_count = _EVALUATION_TRIAL_COUNT
        if has_user_design:
            median_length = np.median([len(trials) for trials in designs])
            trial_count = int(np.clip(median_length, MIN_SEQUENCE_LENGTH, MAX_SEQUENCE_LENGTH))
        assessment = evaluate_network(
            network, simulator, trial_count, (1 - TRAINING_TIME_FRACTION) * budget_seconds, rng, progress
        )
        assessment.save(store.directory)
        replace(network, history=network.history | {"problems": assessment.problems}).save(store.directory)
    return assessment


def build_trained_network(
    simulator: TrainingSimulator,
    budget_seconds: float,
    checkpoint_path: Path,
    seed: int,
    report_progress: Callable[[float], None] = lambda fraction: None,
    *,
    restart: bool = False,
    clock: Callable[[], float] = time.perf_counter,
) -> Network:
    """Train a network, and add its reference statistics. The parameters are those of `run_training_loop`."""
    import jax

    from trialwise.engines.neural.training import BatchPrefetcher, run_training_loop

    prefetch: BatchPrefetcher = prefetch_in_workers
    if jax.default_backend() == "cpu":  # The training steps need all the cores.
        prefetch = _generate_in_process
    layout, optimizer, progress = run_training_loop(
        simulator,
        budget_seconds,
        checkpoint_path,
        seed,
        report_progress=report_progress,
        clock=clock,
        restart=restart,
        prefetch=prefetch,
    )
    history = asdict(progress) | {
        "trials": progress.trial_count,
        "seed": seed,
        "version": version("trialwise"),
        "device": jax.devices()[0].device_kind,
    }
    fixed_arrays = dict(optimizer.fixed_arrays)
    network = Network(
        layout, optimizer.size, simulator.identity, history, optimizer.weights, fixed_arrays, {}
    )

    datasets_per_model = math.ceil(_REFERENCE_DATASETS_PER_SEGMENT / len(layout.models))
    examples = simulator.generate_examples(layout, np.random.default_rng([seed, 0, 2]), datasets_per_model)
    dataset_count = int(np.clip(_REFERENCE_DATASETS_PER_SECOND * budget_seconds, *_REFERENCE_DATASET_RANGE))
    datasets = [example.dataset for example in islice(examples, dataset_count)]
    statistics = out_of_distribution.compute_reference_statistics(network, datasets)
    return replace(network, reference_statistics=statistics)


def _generate_in_process[Item](generate: Callable[[int], Generator[Item]]) -> Generator[Item]:
    return generate(0)


def _make_progress_callback(advance: Callable[[int], None]) -> Callable[[float], None]:
    """Return a function of the completed fraction that advances a progress bar in whole percents."""
    reported_percent = 0

    def report_progress(fraction: float) -> None:
        nonlocal reported_percent
        percent = min(int(100 * fraction), 100)
        if percent > reported_percent:
            advance(percent - reported_percent)
            reported_percent = percent

    return report_progress
