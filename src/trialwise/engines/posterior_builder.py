"""Construction of a Posterior from an engine's importance sample and joint draws."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from trialwise.arrays import MAX_BATCH_CELLS, Array, split_draws
from trialwise.dynamics.core.expressions import Latents, TrialExpression
from trialwise.engines.options import InferenceOptions
from trialwise.inference.importance import ImportanceSample
from trialwise.models.binding import BoundModel
from trialwise.priors import normal_log_density
from trialwise.results.lazy_paths import LazyPaths
from trialwise.results.posterior import Posterior, StaticSample, Trajectory

_MAX_STORED_PARETO_K = 99.0  # JSON has no infinity.


def _build_static_sample(bound: BoundModel, integral: ImportanceSample) -> StaticSample:
    """Return the draws of `integral`, with densities transformed from normal scores to parameter values."""
    statics = bound.compute_statics(integral.scores)
    log_prior = np.zeros(len(integral.scores)) + bound.compute_log_prior(statics)
    # A draw that rounds onto the end of its support has no finite density; only the ratio matters.
    log_prior[~np.isfinite(log_prior)] = 0
    jacobian = log_prior - normal_log_density(integral.scores).sum(axis=1)
    values = {name: statics[name] for name in bound.priors}
    return StaticSample(
        values, log_prior, integral.log_proposal + jacobian, integral.log_likelihood, integral.predictive
    )


def assemble_posterior(
    engine: str,
    bound: BoundModel,
    integral: ImportanceSample,
    latents: Latents | None,
    options: InferenceOptions,
    *,
    error: float | None = None,
    exact: Mapping[str, Trajectory] | None = None,
    diagnostics: Mapping[str, object] | None = None,
) -> Posterior:
    """Build the Posterior of an exact engine.

    Parameters
    ----------
    engine : str
        The engine's name.
    bound : BoundModel
    integral : ImportanceSample
        The weighted draws of the static parameters.
    latents : Latents or None
        `options.draws` equally weighted joint draws; None if only the evidence was requested.
    options : InferenceOptions
    error : float, optional
        The total standard error of the log evidence, in nats. By default, that of `integral`.
    exact : mapping of str to Trajectory, optional
        Summaries that are more precise than those of `latents`, and replace them.
    diagnostics : mapping, optional
        Entries that extend or replace the diagnostics of `integral`.

    Returns
    -------
    Posterior
    """
    sample = _build_static_sample(bound, integral)
    trial_count = len(bound.trials)
    exact = dict(exact or {})
    statics, latent_paths, trajectories = {}, {}, {}
    paths: dict[str, Any] = {}
    if latents is not None:
        statics = {name: latents.statics[name] for name in bound.priors}
        for name, expression in bound.reported_expressions.items():
            is_dependent = name in exact and expression.latent_paths and name not in bound.latent_paths
            if is_dependent and options.draws * trial_count > MAX_BATCH_CELLS:
                # One chain of states determines many coefficients, which need not all be in memory at once.
                paths[name] = partial(_evaluate_path, expression, latents)
                trajectories[name] = exact[name]
                continue
            values = expression.evaluate(latents)
            paths[name] = np.broadcast_to(values, (options.draws, values.shape[1])).astype(np.float32)
            if name in bound.priors:
                exact[name] = _build_constant_trajectory(sample, name, options, trial_count)
            trajectories[name] = exact.get(name) or Trajectory.from_draws(values, options.levels, trial_count)
        latent_paths = select_distinct_latent_paths(latents, paths)
        if bound.has_lapses and "lapse" not in exact:
            lapse_probability = _compute_mean_lapse_probability(bound, latents, options.draws)
            exact["lapse"] = build_event_trajectory(lapse_probability, options)
    summary: dict[str, object] = {
        "static_draws": len(integral.scores),
        "effective_size": integral.effective_size,
        "pareto_k": min(integral.pareto_k, _MAX_STORED_PARETO_K),
        "errors": integral.error_components,
    }
    return Posterior(
        engine,
        integral.log_evidence,
        integral.error if error is None else error,
        sample,
        statics,
        LazyPaths(paths) if any(map(callable, paths.values())) else paths,
        latent_paths,
        options.levels,
        trajectories | exact,
        diagnostics={**summary, **(diagnostics or {})},
    )


def _evaluate_path(expression: TrialExpression, latents: Latents) -> Array:
    return expression.evaluate(latents).astype(np.float32)


def select_distinct_latent_paths(latents: Latents, paths: Mapping[str, Array]) -> dict[str, Array]:
    """Return the float32 latent paths that differ from the reported series of the same name in `paths`."""
    latent_paths = {name: path.astype(np.float32) for name, path in latents.latent_paths.items()}
    return {name: path for name, path in latent_paths.items() if not np.array_equal(path, paths[name])}


def _compute_mean_lapse_probability(bound: BoundModel, latents: Latents, draw_count: int) -> Array:
    total = np.zeros(len(bound.trials))
    for indices in split_draws(draw_count, len(bound.trials)):
        batch = latents.take_draws(indices)
        total += bound.likelihood.compute_lapse_probability(
            bound.evaluate_parameters(batch), batch.statics
        ).sum(axis=0)
    return total / draw_count


def _build_constant_trajectory(
    sample: StaticSample, name: str, options: InferenceOptions, trial_count: int
) -> Trajectory:
    mean, sd, quantiles = sample.summarize_parameter(name, options.levels)
    means = np.full(trial_count, mean)
    sds = np.full(trial_count, sd)
    return Trajectory(means, sds, np.repeat(quantiles[:, None], trial_count, axis=1), means, means)


def build_stratified_trajectory(
    moments: Array, stratified_values: Array, levels: tuple[float, ...]
) -> Trajectory:
    """Combine (4, trial) `moments` with the quantiles of (draw, trial) `stratified_values`.

    The moments are the predicted, filtered and smoothed means, and the smoothed second moment.
    """
    predicted, filtered, mean, second_moment = moments
    # The k-th of n strata has the level (k - 1/2) / n. NumPy sorts faster than it partitions.
    sorted_values = np.sort(np.ascontiguousarray(stratified_values.T), axis=1)
    quantiles = np.quantile(sorted_values, levels, axis=1, method="hazen", overwrite_input=True)
    return Trajectory(mean, np.sqrt(np.maximum(second_moment - mean**2, 0)), quantiles, filtered, predicted)


def build_event_trajectory(smoothed: Array, options: InferenceOptions) -> Trajectory:
    """Return the trajectory of an event, such as a lapse, with only its `smoothed` probability defined."""
    undefined = np.full((len(options.levels), len(smoothed)), np.nan)
    return Trajectory(smoothed, undefined[0], undefined, undefined[0], undefined[0])
