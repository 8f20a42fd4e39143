"""Evaluation of a trained network on held-out simulations."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.engines.neural import engine as neural
from trialwise.engines.neural.layout import build_simulated_datasets, extract_covariates
from trialwise.engines.neural.network import Network
from trialwise.engines.neural.simulator import TrainingSimulator
from trialwise.engines.neural.simulator_validation import simulate_with_validation
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.errors import FitError, InputError
from trialwise.execution.progress import track_progress
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.simulation import Simulation
from trialwise.results.posterior import Posterior
from trialwise.validation import recovery
from trialwise.validation.datasets import SimulationConfig, simulate_dataset
from trialwise.validation.network_assessment import NOMINAL_COVERAGE, Assessment
from trialwise.validation.ranks import RANK_QUANTILE_LEVELS
from trialwise.validation.replication import (
    INTERVAL_LEVELS,
    SINGLE_TRIAL_QUANTITY,
    STATIC_QUANTITY,
    TABLE_COLUMNS,
    RowsByTable,
    compare_parameters,
)

_INFERENCE_OPTIONS = InferenceOptions(accuracy=1.0, draws=100, levels=RANK_QUANTILE_LEVELS)
_KEY_COLUMNS = ["model", "parameter"]
# Numbers of datasets for each model.
_MIN_RECOVERY_DATASETS = 10
_MAX_RECOVERY_DATASETS = 500
_MAX_EXACT_DATASETS = 30
_CLASSIFICATION_BATCH_SIZE = 25
_MAX_CLASSIFICATION_BATCHES = 100
# The fractions of the time budget at which the first two phases end.
_RECOVERY_END_FRACTION = 0.3
_CLASSIFICATION_END_FRACTION = 0.55


class _TestCase(NamedTuple):
    model_name: str
    bound: BoundModel
    truth: Simulation
    posterior: Posterior


def evaluate_network(
    network: Network,
    simulator: TrainingSimulator,
    trial_count: int,
    budget_seconds: float,
    rng: np.random.Generator,
    show_progress: bool,
) -> Assessment:
    """Measure parameter recovery, then model classification, then agreement with an exact engine.

    Parameters
    ----------
    network : Network
    simulator : TrainingSimulator
    trial_count : int
        The length of each simulated dataset.
    budget_seconds : float
        The approximate wall-clock time for all three phases.
    rng : numpy.random.Generator
    show_progress : bool

    Returns
    -------
    Assessment
    """
    start_time = time.perf_counter()
    model_names = list(simulator.models)
    recovery_rows, comparison_cases, exact_pairs, batches = [], [], [], []

    def has_spent(fraction: float) -> bool:
        return time.perf_counter() - start_time >= fraction * budget_seconds

    with track_progress("Evaluating", 3, show_progress) as advance:
        for dataset_number in range(1, _MAX_RECOVERY_DATASETS + 1):
            for case in _simulate_test_cases(network, simulator, trial_count, rng):
                recovery_rows.append(_compare_with_truth(case, rng))
                if dataset_number <= _MAX_EXACT_DATASETS:
                    comparison_cases.append(case)
            if dataset_number >= _MIN_RECOVERY_DATASETS and has_spent(_RECOVERY_END_FRACTION):
                break
        advance()
        for _ in range(_MAX_CLASSIFICATION_BATCHES if len(model_names) > 1 else 0):
            batches.append(
                simulate_model_probabilities(network, simulator, trial_count, _CLASSIFICATION_BATCH_SIZE, rng)
            )
            if has_spent(_CLASSIFICATION_END_FRACTION):
                break
        advance()
        for case in comparison_cases:
            if has_spent(1):
                break
            with suppress(InputError, FitError):  # No exact engine supports this model.
                exact_pairs.append((case, run_inference(case.bound, _INFERENCE_OPTIONS, rng)))
        advance()
    probabilities = np.concatenate(batches, axis=1) if batches else np.empty((0, 0, len(model_names)))
    table = build_probability_table(model_names, probabilities)
    return Assessment(
        network.history,
        trial_count,
        _build_recovery_table(recovery_rows),
        _build_exact_comparison_table(exact_pairs, rng),
        recovery.tabulate_confusion(table, model_names).dropna(subset="share"),
        recovery.tabulate_calibration_error(table, model_names),
    )


def _simulate_test_cases(
    network: Network, simulator: TrainingSimulator, trial_count: int, rng: np.random.Generator
) -> Iterator[_TestCase]:
    """Yield one simulated dataset of each model, with the network's posterior."""
    models = simulator.bind_random_segment(trial_count, rng, augment=False)
    covariates = network.layout.build_covariate_matrix(extract_covariates(models))
    for name, template in models.items():
        config = SimulationConfig(template.trials, simulator.time_scale)
        truth, trials = simulate_dataset(template.model, config, rng)
        bound = bind_model(template.model, trials, simulator.time_scale)
        with suppress(InputError):  # A very few simulations are rejected as out of distribution.
            posterior = neural.infer_posterior(network, bound, covariates, _INFERENCE_OPTIONS, rng)
            yield _TestCase(name, bound, truth, posterior)


def simulate_model_probabilities(
    network: Network,
    simulator: TrainingSimulator,
    trial_count: int,
    datasets_per_model: int,
    rng: np.random.Generator,
) -> Array:
    """Classify fresh datasets of each model, and return (true model, dataset, model) probabilities."""
    models = simulator.bind_random_segment(trial_count, rng, augment=False)
    covariates = network.layout.build_covariate_matrix(extract_covariates(models))
    probabilities = []
    for name, bound in models.items():
        simulation = simulate_with_validation(name, bound, rng, datasets_per_model)
        datasets = build_simulated_datasets(bound, simulation, covariates)
        probabilities.append(network.predict_model_probabilities(datasets).probabilities)
    return np.array(probabilities)


def build_probability_table(model_names: list[str], probabilities: Array) -> pd.DataFrame:
    """Convert (true model, dataset, model) probabilities to the table that `validation.recovery` reads."""
    levels = model_names[: len(probabilities)], range(probabilities.shape[1]), model_names
    index = pd.MultiIndex.from_product(levels, names=["model", "dataset", "fitted"])
    return index.to_frame(index=False).assign(probability=probabilities.ravel())


def _compare_with_truth(case: _TestCase, rng: np.random.Generator) -> RowsByTable:
    """Return the rows of `compare_parameters` for the reported parameters, preceded by the model's name."""
    parameters = _list_reported_parameters(case.bound)
    return {
        table: [[case.model_name, *row] for row in rows if row[0] in parameters]
        for table, rows in compare_parameters(case.bound, case.posterior, case.truth, rng).items()
    }


def _list_reported_parameters(bound: BoundModel) -> list[str]:
    """Return the parameters that follow a latent path, and the static ones."""
    return [*(name for name, value in bound.parameters.items() if value.latent_paths), *bound.priors]


def _build_recovery_table(comparisons: list[RowsByTable]) -> pd.DataFrame:
    """Return `Assessment.recovery`: one row for each static parameter, and one for all trials of a path."""
    estimates, paths = (
        pd.DataFrame(
            [row for comparison in comparisons for row in comparison[table]],
            columns=["model", *TABLE_COLUMNS[table]],
        )
        for table in ("estimates", "paths")
    )
    table = recovery.tabulate_parameter_recovery(estimates, paths)
    table = table[table["quantity"].isin([STATIC_QUANTITY, recovery.ALL_TRIALS_QUANTITY])]
    prior_draws = estimates[estimates["quantity"].isin([STATIC_QUANTITY, SINGLE_TRIAL_QUANTITY])]
    prior_sds = prior_draws.groupby(_KEY_COLUMNS)["truth"].std().rename("prior_sd")
    # The empirical standard error would be 0 if a few intervals all cover the truth.
    binomial_error = (NOMINAL_COVERAGE * (1 - NOMINAL_COVERAGE) / table["datasets"]) ** 0.5
    table["coverage_error"] = table["coverage_error"].mask(
        table["quantity"] == STATIC_QUANTITY, binomial_error
    )
    table = table.join(prior_sds, on=_KEY_COLUMNS).reset_index(drop=True)
    return table[[*_KEY_COLUMNS, "datasets", "rmse", "prior_sd", "coverage", "coverage_error"]]


def _build_exact_comparison_table(
    pairs: list[tuple[_TestCase, Posterior]], rng: np.random.Generator
) -> pd.DataFrame:
    """Return `Assessment.exact`, from `pairs` of a test case and its exact posterior."""
    if not pairs:
        return pd.DataFrame(
            columns=[*_KEY_COLUMNS, "datasets", "rmse", "exact_rmse", "distance"], dtype=float
        )
    network_rows, exact_rows, distance_rows = [], [], []
    for case, exact in pairs:
        name, bound, _, posterior = case
        network_rows.append(_compare_with_truth(case, rng))
        exact_rows.append(_compare_with_truth(case._replace(posterior=exact), rng))
        for parameter in _list_reported_parameters(bound):
            mean, _ = _get_mean_and_sd(bound, posterior, parameter)
            exact_mean, exact_sd = _get_mean_and_sd(bound, exact, parameter)
            distance_rows.append((name, parameter, np.mean((mean - exact_mean) ** 2), np.mean(exact_sd**2)))
    table = _build_recovery_table(network_rows).set_index(_KEY_COLUMNS)[["datasets", "rmse"]]
    table["exact_rmse"] = _build_recovery_table(exact_rows).set_index(_KEY_COLUMNS)["rmse"]
    distances = pd.DataFrame(distance_rows, columns=[*_KEY_COLUMNS, "squared_difference", "variance"])
    means = distances.groupby(_KEY_COLUMNS).mean()
    table["distance"] = (means["squared_difference"] / means["variance"]) ** 0.5
    return table.reset_index()


def _get_mean_and_sd(bound: BoundModel, posterior: Posterior, parameter: str) -> tuple[Any, Any]:
    """Return scalars for a static parameter, and (trial,) arrays for a path."""
    if parameter in bound.priors:
        mean, sd, _ = posterior.sample.summarize_parameter(parameter, INTERVAL_LEVELS)
        return mean, sd
    trajectory = posterior.trajectories[parameter]
    return trajectory.mean, trajectory.sd
