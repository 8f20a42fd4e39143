"""One replication: simulate a data set from a model, fit every model, and compare with the true values."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import Latents
from trialwise.errors import FitError, InputError
from trialwise.fitting.settings import FitSettings
from trialwise.fitting.task import FitTask
from trialwise.models.binding import BoundModel
from trialwise.models.model import Model
from trialwise.models.pickling import PickledByValue
from trialwise.models.simulation import Simulation
from trialwise.results.posterior import Posterior
from trialwise.seeding import compute_json_digest
from trialwise.validation import ranks
from trialwise.validation.datasets import SimulationConfig, simulate_dataset

STATIC_QUANTITY = "static"
SINGLE_TRIAL_QUANTITY = "one trial"
PATH_MEAN_QUANTITY = "mean over trials"
DATA_QUANTITY = "data"
# The columns of the rows that `simulate_and_fit` returns, by table.
TABLE_COLUMNS = {
    "estimates": ["parameter", "quantity", "truth", "mean", "sd", "q05", "q95", "rank"],
    "paths": ["parameter", "rmse", "correlation", "coverage"],
    "evidence": ["fitted", "log_evidence", "error", "log_probability", "engine", "flags"],
}
# The quantile levels of the interval whose coverage is reported.
INTERVAL_LEVELS = (0.05, 0.95)
# Replaces a log likelihood of -inf, so that the mean and SD of the draws are finite.
_MIN_LOG_LIKELIHOOD = -1e100

type RowsByTable = dict[str, list[list[Any]]]


def simulate_and_fit(
    true_name: str, number: int, models: Mapping[str, Model], config: SimulationConfig, settings: FitSettings
) -> RowsByTable:
    """Simulate one data set, and fit every model to it as `fit` would.

    Each fit has its own random stream, so adding a model changes no other result.

    Parameters
    ----------
    true_name : str
        The model to simulate from. Of the others, only the evidence is computed.
    number : int
        The data set's number, which selects its random streams.
    models : mapping of str to Model
    config : SimulationConfig
    settings : FitSettings

    Returns
    -------
    dict of str to list
        The rows of each table of `TABLE_COLUMNS`.
    """
    seed = int(compute_json_digest([settings.seed, true_name, number]), 16)
    truth, trials = simulate_dataset(models[true_name], config, np.random.default_rng([seed, 0]))
    # The design of a stored fit has the true clock and response limit, which `fit` must infer.
    trials = settings.annotate_trials(trials, models.values())
    base_options = settings.resolve_options(len(trials))
    rows: RowsByTable = {"evidence": []}
    for name, model in models.items():
        if name == true_name:
            options = replace(base_options, levels=ranks.RANK_QUANTILE_LEVELS)
        else:
            options = replace(base_options, draws=0)
        rng = np.random.default_rng([seed, 1, *name.encode(errors="surrogatepass")])
        label = f"data set {number} from {true_name}, model {name}"
        task = FitTask(PickledByValue(model), trials, config.time_scale, settings.engine, options, rng, label)
        try:
            bound, posterior = task.run()
        except (FitError, InputError) as error:
            raise FitError(f"Fitting {name!r}: {error}") from None
        flags = ";".join(map(str, posterior.flags))
        rows["evidence"].append(
            [
                name,
                posterior.log_evidence,
                posterior.error,
                posterior.log_probability,
                posterior.engine,
                flags,
            ]
        )
        if name == true_name:
            rows |= compare_parameters(bound, posterior, truth, rng)
            rows["estimates"] += _compare_log_likelihood(bound, posterior, truth, rng)
    return rows


def compare_parameters(
    bound: BoundModel, posterior: Posterior, truth: Simulation, rng: np.random.Generator
) -> RowsByTable:
    """Compare the posterior of each static parameter and path with its true value.

    Parameters
    ----------
    bound : BoundModel
    posterior : Posterior
        Its `levels` must be `ranks.RANK_QUANTILE_LEVELS`.
    truth : Simulation
        A batch of size 1.
    rng : numpy.random.Generator
        Breaks ties, and selects one trial of each path.

    Returns
    -------
    dict of str to list
        The rows of "estimates" and "paths", with the columns of `TABLE_COLUMNS`.
    """
    estimate_rows, path_rows = [], []
    sample = posterior.sample
    for name in bound.priors:
        if name not in truth.statics:  # an omission rate that only the fit assumes
            continue
        true_value = float(truth.statics[name][0])
        mean, sd, interval = sample.summarize_parameter(name, INTERVAL_LEVELS)
        rank = ranks.compute_rank_from_draws(true_value, sample.values[name], rng, sample.weights)
        estimate_rows.append([name, STATIC_QUANTITY, true_value, mean, sd, *interval, rank])
    for name, true_path in _iterate_true_paths(bound, truth):
        trajectory = posterior.trajectories[name]
        defined = np.flatnonzero(np.isfinite(true_path) & np.isfinite(trajectory.mean))
        if not defined.size:
            continue
        trial_ranks = ranks.compute_ranks_from_quantiles(true_path, trajectory.quantiles, rng)
        # The ranks of adjacent trials are correlated, and the ECDF bands need independent ones.
        trial = rng.choice(defined)
        interval = trajectory.quantiles[[posterior.levels.index(level) for level in INTERVAL_LEVELS], trial]
        summary = [true_path[trial], trajectory.mean[trial], trajectory.sd[trial], *interval]
        estimate_rows.append([name, SINGLE_TRIAL_QUANTITY, *summary, trial_ranks[trial]])
        draws = np.broadcast_to(posterior.paths[name], (len(posterior.paths[name]), len(true_path)))
        path_means = draws[:, defined].mean(axis=1, dtype=float)
        estimate_rows.append(
            [name, PATH_MEAN_QUANTITY, *_summarize_draws(true_path[defined].mean(), path_means, rng)]
        )
        path_rows.append(
            [
                name,
                *_compute_path_recovery(true_path[defined], trajectory.mean[defined], trial_ranks[defined]),
            ]
        )
    return {"estimates": estimate_rows, "paths": path_rows}


def _iterate_true_paths(bound: BoundModel, truth: Simulation) -> Iterator[tuple[str, Array]]:
    """Yield the (trial,) values of each parameter and latent path that is neither known nor static."""
    latents = Latents(truth.statics, truth.latent_paths)
    for name in dict.fromkeys([*bound.parameters, *bound.latent_paths]):
        expression = bound.reported_expressions[name]
        if name not in bound.priors and (expression.latent_paths or expression.statics & bound.priors.keys()):
            values = truth.parameters[name] if name in bound.parameters else expression.evaluate(latents)
            yield name, np.broadcast_to(values, (1, len(bound.trials)))[0]


def _compare_log_likelihood(
    bound: BoundModel, posterior: Posterior, truth: Simulation, rng: np.random.Generator
) -> list[list[Any]]:
    """Return the row that ranks the true log likelihood among the draws', or no row if it is undefined.

    An engine that ignored the data and returned the prior would rank every parameter uniformly. Only a
    quantity that depends on the data detects that (Modrák et al. 2023).
    """
    if not (
        bound.model.observation.implements_method("log_density")
        and (bound.priors or bound.latent_paths)
        and bound.priors.keys() <= truth.statics.keys()
    ):
        return []
    fixed_values = {name: np.array([value]) for name, value in bound.fixed_values.items()}
    latent_paths = {name: posterior.get_latent_path(name).astype(float) for name in bound.latent_paths}
    with np.errstate(all="ignore"):
        draws = bound.log_likelihood(fixed_values | posterior.statics, latent_paths).sum(axis=1)
    draws = np.nan_to_num(draws, neginf=_MIN_LOG_LIKELIHOOD)
    true_value = float(bound.log_likelihood(truth.statics, truth.latent_paths).sum())
    return [["log likelihood", DATA_QUANTITY, *_summarize_draws(true_value, draws, rng)]]


def _summarize_draws(true_value: float, draws: Array, rng: np.random.Generator) -> list[float]:
    """Return the columns of "estimates" from `truth` to `rank`."""
    interval = np.quantile(draws, INTERVAL_LEVELS)
    rank = ranks.compute_rank_from_draws(true_value, draws, rng)
    return [true_value, draws.mean(), draws.std(), *interval, rank]


def _compute_path_recovery(true_path: Array, mean_path: Array, trial_ranks: Array) -> list[float]:
    """Return the RMSE, the correlation and the coverage over trials."""
    both_vary = np.ptp(true_path) > 0 and np.ptp(mean_path) > 0
    return [
        np.sqrt(np.mean((mean_path - true_path) ** 2)),
        np.corrcoef(true_path, mean_path)[0, 1] if both_vary else np.nan,
        float(np.mean((trial_ranks > INTERVAL_LEVELS[0]) & (trial_ranks < INTERVAL_LEVELS[1]))),
    ]
