"""The diagnostic flags and parameter correlations that all engines report."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.options import InferenceOptions
from trialwise.models.binding import BoundModel
from trialwise.results.flags import Flag
from trialwise.results.posterior import Posterior, StaticSample

MAX_ERROR_RATIO = 1.5  # Of the evidence's standard error to the requested accuracy.
# Ordinary fits of the published models have up to 10% of the drift's mass at 0.
MAX_BOUNDARY_FRACTION = 0.2
PRIOR_CONFLICT_SCORE = 3.0
MAX_POSTERIOR_SD_RATIO = 0.75
MAX_POSTERIOR_CORRELATION = 0.95
# The posterior fraction of lapses may be the margin plus the factor times the assumed rate.
LAPSE_FRACTION_MARGIN = 0.05
LAPSE_RATE_FACTOR = 2
_PRIOR_PATH_COUNT = 64
_MAX_NORMAL_SCORE = 40
_MAX_DRAW_WEIGHT = 0.5  # Correlations are not estimated if one draw has this much of the weight.


def add_posterior_diagnostics(
    bound: BoundModel, posterior: Posterior, options: InferenceOptions, rng: np.random.Generator
) -> Posterior:
    """Return `posterior` with diagnostic flags, and with "correlations" in its diagnostics."""
    scores = _compute_normal_scores(bound, posterior.sample)
    diagnostics = dict(posterior.diagnostics)
    correlations = _compute_reported_correlations(bound, posterior.sample, scores)
    if correlations is not None:
        diagnostics["correlations"] = correlations.round(4).tolist()
    flags = [
        *posterior.flags,
        *_check_accuracy(posterior, options),
        *_check_static_parameters(list(bound.priors), scores, posterior.sample.weights),
    ]
    if posterior.paths:
        flags += _check_boundary_mass(bound, posterior)
        flags += _check_path_contraction(bound, posterior, rng)
        flags += _check_lapse_rate(bound, posterior)
    return replace(posterior, flags=tuple(flags), diagnostics=diagnostics)


def _compute_normal_scores(bound: BoundModel, sample: StaticSample) -> Array:
    coordinates = bound.compute_coordinates(sample.values)
    scores = [prior.score(coordinates[name]) for name, prior in bound.priors.items()]
    return np.clip(scores, -_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)


def _compute_reported_correlations(bound: BoundModel, sample: StaticSample, scores: Array) -> Array | None:
    """Return correlations of the normal scores; of the values, for parameters that are linear transforms."""
    rows = scores.copy()
    names = list(bound.priors)
    for transform in bound.transforms:
        for name in transform.names:
            rows[names.index(name)] = sample.values[name]
    return _compute_weighted_correlations(rows, sample.weights)


def _compute_weighted_correlations(rows: Array, weights: Array) -> Array | None:
    if len(rows) < 2 or weights.max() >= _MAX_DRAW_WEIGHT:
        return None
    covariance = np.cov(rows, aweights=weights)
    return covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)) + 1e-300)


def _check_accuracy(posterior: Posterior, options: InferenceOptions) -> Iterator[Flag]:
    if posterior.has_evidence and posterior.error > MAX_ERROR_RATIO * options.accuracy:
        detail = f"The evidence has an error of {posterior.error:.2f}, not {options.accuracy:g}."
        yield Flag("inaccurate", "", detail)


def _check_static_parameters(names: list[str], scores: Array, weights: Array) -> Iterator[Flag]:
    for name, row in zip(names, scores, strict=True):
        mean = weights @ row
        if abs(mean) > PRIOR_CONFLICT_SCORE:
            side = "above" if mean > 0 else "below"
            detail = f"{name} lies {abs(mean):.1f} prior SDs {side} the prior's median."
            yield Flag("prior-conflict", name, detail)
    correlations = _compute_weighted_correlations(scores, weights)
    if correlations is not None:
        for i, j in np.argwhere(np.triu(np.abs(correlations) > MAX_POSTERIOR_CORRELATION, 1)):
            detail = f"{names[i]} and {names[j]} have a posterior correlation of {correlations[i, j]:.2f}."
            yield Flag("inseparable", f"{names[i]}~{names[j]}", detail)


def _check_boundary_mass(bound: BoundModel, posterior: Posterior) -> Iterator[Flag]:
    bounded_draws = [
        (name, posterior.paths[name], bound.declarations[name].bounds)
        for name, expression in bound.parameters.items()
        if expression.statics & bound.priors.keys()
    ]
    bounded_draws += [
        (name, posterior.get_latent_path(name), path.space.bounds)
        for name, path in bound.latent_paths.items()
        if path.space.state_count is None
    ]
    fractions_by_name: dict[str, dict[float, float]] = {}
    for name, draws, bounds in bounded_draws:
        for limit in bounds:
            fractions_by_name.setdefault(name, {})[limit] = float(np.mean(draws == np.float32(limit)))
    for name, fractions in fractions_by_name.items():
        fraction, limit = max((fraction, limit) for limit, fraction in fractions.items())
        if fraction > MAX_BOUNDARY_FRACTION:
            detail = f"{fraction:.0%} of the mass of {name} lies on its bound of {limit:.3g}."
            yield Flag("on-bound", name, detail)


def _check_path_contraction(
    bound: BoundModel, posterior: Posterior, rng: np.random.Generator
) -> Iterator[Flag]:
    draw_count = min(_PRIOR_PATH_COUNT, len(next(iter(posterior.paths.values()))))
    statics = {name: np.full(draw_count, value) for name, value in bound.fixed_values.items()}
    statics |= {name: values[:draw_count] for name, values in posterior.statics.items()}
    for name, path in bound.latent_paths.items():
        prior_sd = path.sample(statics, rng, draw_count).std(axis=0).mean()
        posterior_sd = posterior.get_latent_path(name).std(axis=0).mean()
        if posterior_sd > MAX_POSTERIOR_SD_RATIO * prior_sd:
            detail = f"The posterior SD of {name} is {posterior_sd / prior_sd:.0%} of its prior SD."
            yield Flag("weak-path", name, detail)


def _check_lapse_rate(bound: BoundModel, posterior: Posterior) -> Iterator[Flag]:
    if "lapse" in posterior.trajectories and "lapse" in bound.fixed_values:
        fraction = posterior.trajectories["lapse"].mean[bound.likelihood.scored].mean()
        if fraction > LAPSE_FRACTION_MARGIN + LAPSE_RATE_FACTOR * bound.fixed_values["lapse"]:
            yield Flag("many-lapses", "", f"{fraction:.0%} of the trials were attributed to lapses.")
