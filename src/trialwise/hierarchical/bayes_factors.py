"""Bayes factors against linear constraints on the effects, each by the cheapest method that is accurate.

1. The Savage-Dickey ratio, averaged over the full model's SDs and correlations.
2. Chains under the null, if it inflates an SD beyond those draws.
3. Sites and refits under the null, if it moves the subjects beyond their draws.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.hierarchical.bridge_sampling import estimate_log_integral, estimate_log_ratio
from trialwise.hierarchical.expectation_propagation import SiteApproximation
from trialwise.hierarchical.hamiltonian import CHAIN_COUNT, ChainDraws, HamiltonianSampler
from trialwise.hierarchical.linear_mixed_model import Constraint, LinearMixedModel
from trialwise.hierarchical.population_sampling import (
    PopulationCorrection,
    PopulationSample,
    estimate_log_mean,
    split_chains,
)
from trialwise.hierarchical.specification import Estimate
from trialwise.inference.weights import compute_effective_sample_size, draw_systematic_indices

# The Savage-Dickey ratio serves if this many draws of the full model are effective under the null.
MIN_NULL_EFFECTIVE_SIZE = 60
NULL_WARM_UP_WINDOWS = (5, 8)
NULL_ITERATIONS = 16
MAX_NULL_DOUBLINGS = 2
# A log Bayes factor may have this relative error, if that exceeds the requested accuracy.
RELATIVE_ACCURACY = 0.02
# The number of a null's populations in which the sites are compared with the likelihoods.
NULL_POPULATION_COUNT = 128
# The relative error of a log Bayes factor whose null lies wholly beyond the subjects' draws.
EXTRAPOLATION_ERROR = 0.5
# A loss of coverage below this is sampling error.
COVERAGE_TOLERANCE = 0.05
# Subjects are refitted under the null if their draws leave this multiple of the target error.
MAX_ERROR_RATIO = 1.5
# They are not if the log Bayes factor exceeds this, since its exact value then changes no conclusion.
MAX_REFINED_LOG_BAYES_FACTOR = 50.0


def estimate_log_bayes_factors(
    sample: PopulationSample, constraints: Sequence[Constraint], accuracy: float
) -> list[Estimate]:
    """Return the log Bayes factor of the full model against each null. `accuracy` is the target error."""
    if not constraints:
        return []
    log_ratios = _compute_log_ratios(sample.approximation.mixed_model, sample.draws, constraints)
    return [
        _estimate_log_bayes_factor(sample, constraint, ratios, accuracy)
        for constraint, ratios in zip(constraints, log_ratios, strict=True)
    ]


def _compute_log_ratios(
    full_model: LinearMixedModel, draws: ChainDraws, constraints: Sequence[Constraint]
) -> Array:
    """Return the (constraint, draw, chain) log ratios of the nulls' likelihoods to the full model's."""
    log_ratios = full_model.compute_null_log_ratios(draws.flat_positions, constraints)
    return np.moveaxis(split_chains(np.nan_to_num(log_ratios, nan=-np.inf, neginf=-np.inf).T), 2, 0)


def _compute_target_error(estimate: Estimate, accuracy: float) -> float:
    return max(accuracy, RELATIVE_ACCURACY * abs(estimate.value))


def _estimate_log_bayes_factor(
    sample: PopulationSample, constraint: Constraint, log_ratios: Array, accuracy: float
) -> Estimate:
    full = sample.approximation
    null_model, rng = full.mixed_model.apply_constraint(constraint), full.rng
    estimate = Estimate(0.0, 0.0).subtract(estimate_log_mean(log_ratios))
    positions, weights = sample.draws.flat_positions, special.softmax(log_ratios.T.ravel())
    sampler = replace(full.sampler, positions=positions[draw_systematic_indices(weights, CHAIN_COUNT, rng)])
    if compute_effective_sample_size(log_ratios) < MIN_NULL_EFFECTIVE_SIZE or estimate.error > accuracy:
        estimate, draws = _sample_null(sample, constraint, sampler, log_ratios, accuracy)
        positions, weights = draws.flat_positions, np.ones(draws.log_densities.size)
    positions = positions[draw_systematic_indices(weights, NULL_POPULATION_COUNT, rng)]
    correction = PopulationCorrection.from_populations(full, null_model.draw_populations(positions, rng))
    coverage_loss = max(sample.correction.coverage - correction.coverage - COVERAGE_TOLERANCE, 0)
    # A Bayes factor is free of the error that the null shares with the full model.
    null_correction = correction.log_mean_weight.add_errors(
        float(np.linalg.norm(correction.influences - sample.correction.influences)),
        EXTRAPOLATION_ERROR * coverage_loss * estimate.value,
    )
    estimate = estimate.add(sample.correction.log_mean_weight).subtract(null_correction)
    is_accurate = null_correction.error <= MAX_ERROR_RATIO * _compute_target_error(estimate, accuracy)
    if is_accurate or estimate.value > MAX_REFINED_LOG_BAYES_FACTOR:
        return estimate
    null = SiteApproximation(full.model, full.subjects, full.refit, rng, constraint, sampler)
    null.update_sites()
    null.refit_noisy_subjects()
    refined = sample.log_evidence.subtract(PopulationSample(null, len(sample.positions) // 2).log_evidence)
    return min(estimate, refined, key=lambda candidate: candidate.error)


def _sample_null(
    sample: PopulationSample,
    constraint: Constraint,
    sampler: HamiltonianSampler,
    log_ratios: Array,
    accuracy: float,
) -> tuple[Estimate, ChainDraws]:
    """Return the log Bayes factor under the sites, and the draws of the null's chains."""
    full_model, rng = sample.approximation.mixed_model, sample.approximation.rng
    null_model = full_model.apply_constraint(constraint)
    density = null_model.compute_log_density_and_gradient
    sampler.warm_up(density, NULL_WARM_UP_WINDOWS, rng)
    draws = sampler.draw_chains(density, NULL_ITERATIONS, rng)
    for doubling in range(MAX_NULL_DOUBLINGS + 1):
        if doubling:
            draws = draws.append_draws(sampler.draw_chains(density, len(draws.positions), rng))
        estimate = estimate_log_ratio(-log_ratios, -_compute_log_ratios(full_model, draws, [constraint])[0])
        if estimate.error > accuracy:
            null_evidence = estimate_log_integral(null_model.compute_log_density, draws, rng)
            difference = sample.site_log_evidence.subtract(null_evidence)
            estimate = min(estimate, difference, key=lambda candidate: candidate.error)
        if estimate.error <= _compute_target_error(estimate, accuracy):
            break
    return estimate, draws
