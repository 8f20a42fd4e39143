"""Importance sampling for a costly likelihood, from a proposal that a regression on all earlier draws shapes.

Fitting a proposal to weighted draws needs dozens of effective draws for each parameter. A regression uses
each draw's value, whatever its weight, and so needs a few.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.inference.adaptive_sampling import (
    SamplingBudget,
    draw_sample,
    require_finite_evidence,
    sample_adaptively,
)
from trialwise.inference.importance import ImportanceSample, evaluate_draws
from trialwise.inference.proposal import Proposal
from trialwise.inference.surrogate import FeatureMap, Surrogate
from trialwise.inference.target import Target
from trialwise.inference.weights import compute_effective_sample_size, draw_balanced_indices

logger = logging.getLogger(__name__)

MIN_CANDIDATE_COUNT, CANDIDATES_PER_DRAW = 1024, 16
# Candidates are drawn again, from a refitted proposal, if fewer than this fraction are effective.
MIN_CANDIDATE_EFFICIENCY = 0.4
INITIAL_FRACTION = 0.3  # of a refitted proposal
# The fraction of the draws that ignore the surrogate, in case it misses part of the posterior.
DEFENSIVE_FRACTION = 0.1
MIN_ROUND_SIZE, MAX_ROUND_SIZE = 8, 512
# A round makes this fraction of the draws that seem to be missing, since it is more efficient than the last.
MISSING_FRACTION = 0.75
MAX_OMISSION_ERRORS = 1.5  # by which leaving out early rounds may lower the log evidence
# The surrogate is abandoned if, after this many rounds, under this fraction of all draws is effective.
MIN_ROUND_COUNT, MIN_EFFICIENCY = 4, 0.1
MIN_MIXTURE_BATCH_SIZE = 128
MAX_TRAINING_DRAWS = 512  # the most recent ones


@dataclass(frozen=True)
class _Round:
    """`candidate_variance` is the variance of the log evidence that the finite set of candidates adds."""

    sample: ImportanceSample
    candidate_variance: float = 0.0


def sample_with_surrogate(
    target: Target, initial: Proposal, budget: SamplingBudget, rng: np.random.Generator
) -> ImportanceSample:
    """Return the weighted posterior.

    Each round's proposal depends only on earlier rounds, so its draws give an unbiased estimate of the
    evidence, however wrong the surrogate is. Early rounds are left out where they would raise the error.
    A funnel, as between a curve's roughness and its coefficients, needs an adapted mixture instead.
    """
    feature_map, proposal = FeatureMap(initial), initial
    rounds = [_Round(draw_sample(target, initial, budget.batch_size, rng))]
    while True:
        history = _pool_rounds(rounds)
        # An early round may hold mass that later ones miss, and must then stay.
        min_log_evidence = history.log_evidence - MAX_OMISSION_ERRORS * history.sampling_error
        later_samples = (_pool_rounds(rounds[first:]) for first in range(1, len(rounds)))
        consistent_samples = [sample for sample in later_samples if sample.log_evidence > min_log_evidence]
        sample = min([history, *consistent_samples], key=budget.compute_shortfall)
        shortfall = budget.compute_shortfall(sample)
        logger.info(
            "After %d draws, %.0f of the last %d are effective: log evidence %.2f, error %.3f",
            len(history.scores),
            sample.effective_size,
            len(sample.scores),
            sample.log_evidence,
            sample.error,
        )
        if shortfall <= 1 or len(history.scores) >= budget.max_draws:
            return require_finite_evidence(sample)
        if len(rounds) >= MIN_ROUND_COUNT and sample.effective_size < MIN_EFFICIENCY * len(history.scores):
            logger.info("The surrogate does not fit, so a mixture is adapted to the draws instead")
            remaining_budget = replace(
                budget,
                batch_size=max(budget.batch_size, MIN_MIXTURE_BATCH_SIZE),
                max_draws=budget.max_draws - len(history.scores),
                refits_until_converged=True,
            )
            return sample_adaptively(target, proposal, remaining_budget, rng)[0]
        max_size = max(budget.batch_size, min(len(history.scores) // 2, MAX_ROUND_SIZE))
        missing_count = MISSING_FRACTION * (shortfall - 1) * len(sample.scores)
        size = max(math.ceil(min(missing_count, max_size)), MIN_ROUND_SIZE)
        if not np.isfinite(history.log_weights[-MAX_TRAINING_DRAWS:]).any():
            rounds.append(_Round(draw_sample(target, initial, max_size, rng)))
            continue
        log_posterior, recent = history.log_weights + history.log_proposal, slice(-MAX_TRAINING_DRAWS, None)
        surrogate = Surrogate.fit(feature_map, history.scores[recent], log_posterior[recent])
        candidate_count = max(MIN_CANDIDATE_COUNT, 2 ** math.ceil(math.log2(CANDIDATES_PER_DRAW * size)))
        candidates, log_density, log_weights = _draw_candidates(surrogate, proposal, candidate_count, rng)
        if compute_effective_sample_size(log_weights) < MIN_CANDIDATE_EFFICIENCY * candidate_count:
            proposal = _extend_proposal(initial, candidates, special.softmax(log_weights))
            candidates, log_density, log_weights = _draw_candidates(surrogate, proposal, candidate_count, rng)
        rounds.append(_evaluate_candidates(target, candidates, log_density, log_weights, size, rng))


def _draw_candidates(
    surrogate: Surrogate, proposal: Proposal, count: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return draws from `proposal`, their log density, and their log weights under `surrogate`."""
    candidates = proposal.draw(count, rng)
    log_density = proposal.log_density(candidates)
    return candidates, log_density, surrogate.predict_log_posterior(candidates) - log_density


def _extend_proposal(initial: Proposal, points: Array, weights: Array) -> Proposal:
    """Return `initial` with one more component, which has the moments of the weighted `points`."""
    mean = weights @ points
    scatter = ((points - mean).T * weights) @ (points - mean)
    # The initial scale counts as one point for each dimension, so that the component cannot collapse.
    prior_weight = len(mean) * np.square(weights).sum()
    scale = (scatter + prior_weight * np.tensordot(initial.weights, initial.scales, 1)) / (1 + prior_weight)
    return Proposal(
        np.append(INITIAL_FRACTION * initial.weights, 1 - INITIAL_FRACTION),
        np.concatenate([initial.means, mean[None]]),
        np.concatenate([initial.scales, scale[None]]),
    )


def _evaluate_candidates(
    target: Target,
    candidates: Array,
    log_density: Array,
    log_weights: Array,
    size: int,
    rng: np.random.Generator,
) -> _Round:
    """Select `size` candidates by their weights, and evaluate the likelihood there."""
    count = len(candidates)
    probabilities = (1 - DEFENSIVE_FRACTION) * special.softmax(log_weights) + DEFENSIVE_FRACTION / count
    indices = draw_balanced_indices(candidates, probabilities, size, rng)
    log_proposal = log_density[indices] + np.log(count * probabilities[indices])
    sample = evaluate_draws(target, candidates[indices], log_proposal)
    return _Round(sample, max(1 / compute_effective_sample_size(log_weights) - 1 / count, 0))


def _pool_rounds(rounds: list[_Round]) -> ImportanceSample:
    sample = reduce(ImportanceSample.append_draws, (entry.sample for entry in rounds))
    variance = sum(
        entry.candidate_variance * (len(entry.sample.scores) / len(sample.scores)) ** 2 for entry in rounds
    )
    return replace(sample, replicate_error=math.sqrt(variance))
