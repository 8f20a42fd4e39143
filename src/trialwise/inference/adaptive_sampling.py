"""Adaptive importance sampling, which draws until its error is small enough."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from trialwise.errors import ImpossibleDataError
from trialwise.inference.adaptation import DrawHistory
from trialwise.inference.importance import ImportanceSample, evaluate_draws
from trialwise.inference.proposal import Proposal, ProposalMixture
from trialwise.inference.target import Target

logger = logging.getLogger(__name__)

# The effective fraction of the draws above which a proposal needs no refit.
GOOD_EFFICIENCY = 0.5
# With few effective draws for each parameter a refit may not help, so a lower efficiency is accepted.
MIN_DRAWS_PER_PARAMETER, TOLERATED_EFFICIENCY = 20, 0.25
# A refit that raises the estimate by this many nats, and by two errors, is still finding mass.
MIN_EVIDENCE_INCREASE = 0.05
# If the draws need only grow by less than this factor, that is cheaper than starting afresh.
MIN_SHORTFALL_TO_REFIT = 2
# Further draws come in multiples of the batch size, or of this if it is smaller.
MAX_DRAW_INCREMENT = 128
MAX_ROUND_BATCHES = 8


@dataclass(frozen=True)
class SamplingBudget:
    """When to stop drawing.

    Attributes
    ----------
    batch_size
        The draws of the first round.
    max_error
        The error to reach, in nats.
    min_effective_size
        The effective sample size to reach.
    max_draws
        The limit on all rounds together.
    refits_until_converged
        For cheap likelihoods: refit the proposal until that finds no more of the posterior.
    """

    batch_size: int
    max_error: float
    min_effective_size: float
    max_draws: int
    refits_until_converged: bool = False

    def count_round_draws(self, refit_count: int) -> int:
        """Return the size of the round that follows a refit, after `refit_count` earlier ones."""
        if self.refits_until_converged:  # a refit costs as much as thousands of cheap draws
            return self.batch_size * min(2 ** math.ceil(2 / 3 * refit_count), MAX_ROUND_BATCHES)
        return self.batch_size * 2 ** (refit_count // 2)

    def compute_shortfall(self, sample: ImportanceSample) -> float:
        """Return the factor by which the number of draws should grow."""
        error = math.hypot(sample.sampling_error, sample.tail_error)
        return max(self.min_effective_size / sample.effective_size, (error / self.max_error) ** 2)


def draw_sample(
    target: Target, proposal: Proposal | ProposalMixture, count: int, rng: np.random.Generator
) -> ImportanceSample:
    scores = proposal.draw(count, rng)
    return evaluate_draws(target, scores, proposal.log_density(scores))


def evaluate_without_statics(target: Target) -> ImportanceSample:
    """Return the one-draw integral of a model that has no static parameter to infer."""
    return require_finite_evidence(evaluate_draws(target, np.zeros((1, 0)), np.zeros(1)))


def require_finite_evidence(sample: ImportanceSample) -> ImportanceSample:
    if not math.isfinite(sample.log_evidence):
        raise ImpossibleDataError
    return sample


def sample_adaptively(
    target: Target, initial: Proposal, budget: SamplingBudget, rng: np.random.Generator
) -> tuple[ImportanceSample, ProposalMixture]:
    """Return the weighted posterior, and the proposal that all its draws came from."""
    proposal = ProposalMixture((initial,), np.ones(1))
    sample = draw_sample(target, proposal, budget.batch_size, rng)
    return continue_sampling(sample, proposal, DrawHistory(target), budget, rng)


def continue_sampling(
    sample: ImportanceSample,
    proposal: ProposalMixture,
    history: DrawHistory,
    budget: SamplingBudget,
    rng: np.random.Generator,
    *,
    must_refit: bool = False,
) -> tuple[ImportanceSample, ProposalMixture]:
    """Extend or replace `sample`, which came from `proposal`, until it meets the `budget`. Return both.

    A proposal that wastes its draws is refitted to all draws so far, which are added to `history`. The
    estimate then starts afresh, because draws that shaped a proposal would bias an estimate made with it.
    With `must_refit`, that happens at least once.
    """
    target, draw_count, estimates = history.target, len(sample.scores), list[float]()
    while draw_count < budget.max_draws:
        shortfall = budget.compute_shortfall(sample)
        size = budget.count_round_draws(len(estimates))
        if estimates:
            is_unconverged = budget.refits_until_converged and _is_evidence_increasing(sample, estimates[-1])
        else:
            is_unconverged = must_refit
        should_refit = is_unconverged or (shortfall > MIN_SHORTFALL_TO_REFIT and _has_low_efficiency(sample))
        if should_refit and draw_count + 2 * size <= budget.max_draws:
            logger.info(
                "Refitting the proposal: %.0f of %d draws are effective, log evidence %.2f",
                sample.effective_size,
                len(sample.scores),
                sample.log_evidence,
            )
            estimates.append(sample.log_evidence)
            history.add_round(sample, proposal)
            proposal = history.fit_proposal(rng, add_local=budget.refits_until_converged)
            sample = draw_sample(target, proposal, size, rng)
        elif shortfall > 1:
            logger.info("Drawing more: the error is %.3f after %d draws", sample.error, len(sample.scores))
            increment = min(budget.batch_size, MAX_DRAW_INCREMENT)
            size = increment * math.ceil(min(shortfall - 1, 1) * len(sample.scores) / increment)
            sample = sample.append_draws(draw_sample(target, proposal, size, rng))
        else:
            break
        draw_count += size
    return require_finite_evidence(sample), proposal


def _is_evidence_increasing(sample: ImportanceSample, previous_estimate: float) -> bool:
    """Draws that cover only a ridge's middle can pass every diagnostic. A refit then raises the estimate."""
    return sample.log_evidence - previous_estimate > max(MIN_EVIDENCE_INCREASE, 2 * sample.sampling_error)


def _has_low_efficiency(sample: ImportanceSample) -> bool:
    has_enough_draws = sample.effective_size > MIN_DRAWS_PER_PARAMETER * sample.scores.shape[1]
    return sample.efficiency < (GOOD_EFFICIENCY if has_enough_draws else TOLERATED_EFFICIENCY)
