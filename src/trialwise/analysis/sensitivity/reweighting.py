"""Importance reweighting of a fit's draws to other priors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.inference.weights import compute_effective_sample_size, estimate_pareto_k
from trialwise.models.binding import BoundModel
from trialwise.priors import Prior
from trialwise.results.posterior import Posterior, StaticSample

# Reweighting must keep this effective sample size, and this fraction of the original one.
MIN_EFFECTIVE_SIZE = 40
MIN_EFFECTIVE_FRACTION = 0.4
# If the effective size is below this fraction of the sample, the weights' tail index is checked too.
PARETO_CHECK_FRACTION = 0.4
MAX_PARETO_K = 0.7
# A prior's support may be extended only if the outer BOUNDARY_PRIOR_MASS of the original prior has at most
# MAX_BOUNDARY_WEIGHT of the posterior.
BOUNDARY_PRIOR_MASS = 0.1
MAX_BOUNDARY_WEIGHT = 1e-3


@dataclass(frozen=True)
class SensitivityEstimate:
    """The summary of a posterior that a sensitivity analysis compares.

    Attributes
    ----------
    log_evidence, error, log_probability : float
        As in `Posterior`, in nats.
    statics : dict of str to list of float
        Each static parameter's mean, SD, and 5% and 95% quantiles.
    paths : dict of str to Array, shape (trial,)
        The smoothed mean of each time-varying parameter.
    """

    log_evidence: float
    error: float
    log_probability: float
    statics: dict[str, list[float]]
    paths: dict[str, Array]

    @staticmethod
    def from_posterior(bound: BoundModel, posterior: Posterior) -> SensitivityEstimate:
        time_varying = [name for name in bound.parameters if posterior.paths[name].shape[1] > 1]
        paths = {name: posterior.trajectories[name].mean for name in time_varying}
        return SensitivityEstimate(
            posterior.log_evidence,
            posterior.error,
            float(posterior.log_probability),
            _summarize_statics(posterior.sample),
            paths,
        )


def _summarize_statics(sample: StaticSample) -> dict[str, list[float]]:
    return {
        name: np.hstack(sample.summarize_parameter(name, [0.05, 0.95])).tolist() for name in sample.values
    }


def was_sampled_under_model_priors(bound: BoundModel, sample: StaticSample) -> bool:
    """Return whether `sample` is weighted by the model's priors rather than a population's."""
    heaviest_index = int(np.argmax(sample.weights))
    log_prior = bound.compute_log_prior(
        {name: values[[heaviest_index]] for name, values in sample.values.items()}
    ).item()
    return not math.isfinite(log_prior) or math.isclose(
        log_prior, sample.log_prior[heaviest_index], abs_tol=1e-6
    )


def reweight_posterior(
    bound: BoundModel, posterior: Posterior, new_priors: Mapping[str, Prior], accuracy: float
) -> SensitivityEstimate | None:
    """Estimate the posterior under `new_priors`, or return None if that needs a refit.

    It does if the weights degenerate, or if they add over `accuracy` / 2 nats of standard error.
    """
    sample = posterior.sample
    original = SensitivityEstimate.from_posterior(bound, posterior)
    if not new_priors:
        return original
    if new_priors.keys() - bound.priors.keys():
        return None  # the draws have a path's start integrated out
    coordinate_sample = replace(sample, values=bound.compute_coordinates(sample.values))
    if any(
        _extends_beyond_sampled_support(coordinate_sample, name, bound.priors[name], new_prior)
        for name, new_prior in new_priors.items()
    ):
        return None
    log_ratio = _compute_log_prior_ratio(bound, new_priors, sample.values)
    weights = sample.weights
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights) + log_ratio
    effective_size = compute_effective_sample_size(log_weights)
    if effective_size < max(MIN_EFFECTIVE_SIZE, MIN_EFFECTIVE_FRACTION / np.square(weights).sum()):
        return None
    if (
        effective_size < PARETO_CHECK_FRACTION * len(weights)
        and estimate_pareto_k(log_weights) > MAX_PARETO_K
    ):
        return None
    log_evidence_change = float(special.logsumexp(log_weights))
    # The standard error of a ratio of two importance sums over the same draws.
    added_error = float(np.sqrt(np.square(special.softmax(log_weights) - weights).sum()))
    if added_error > accuracy / 2:
        return None
    draw_log_ratio = _compute_log_prior_ratio(bound, new_priors, posterior.statics)
    if not np.isfinite(draw_log_ratio.max()):
        return None
    weight_changes = special.softmax(draw_log_ratio) - 1 / len(draw_log_ratio)
    return SensitivityEstimate(
        original.log_evidence + log_evidence_change,
        math.hypot(original.error, added_error),
        original.log_probability + log_evidence_change,
        _summarize_statics(replace(sample, log_prior=sample.log_prior + log_ratio)),
        {name: mean + weight_changes @ posterior.paths[name] for name, mean in original.paths.items()},
    )


def _compute_log_prior_ratio(bound: BoundModel, new_priors: Mapping[str, Prior], values: Arrays) -> Array:
    values = bound.compute_coordinates(values)
    with np.errstate(all="ignore"):
        ratios = [
            new_prior.log_density(values[name]) - bound.priors[name].log_density(values[name])
            for name, new_prior in new_priors.items()
        ]
    # A draw that rounds onto the end of its support has no finite density under either prior.
    return np.nan_to_num(ratios, nan=0, posinf=0, neginf=-np.inf).sum(axis=0)


def _extends_beyond_sampled_support(
    sample: StaticSample, name: str, old_prior: Prior, new_prior: Prior
) -> bool:
    """Return whether `new_prior` extends the support at a boundary that has posterior mass."""
    probabilities = old_prior.cdf(sample.values[name])
    is_near_lower = (new_prior.support[0] < old_prior.support[0]) & (probabilities < BOUNDARY_PRIOR_MASS)
    is_near_upper = (new_prior.support[1] > old_prior.support[1]) & (probabilities > 1 - BOUNDARY_PRIOR_MASS)
    return bool(sample.weights[is_near_lower | is_near_upper].sum() > MAX_BOUNDARY_WEIGHT)
