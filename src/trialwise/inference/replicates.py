"""The global integral: independent replicates of the search and the sampling, until two of them agree."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.adaptation import DrawHistory
from trialwise.inference.adaptive_sampling import (
    GOOD_EFFICIENCY,
    TOLERATED_EFFICIENCY,
    SamplingBudget,
    continue_sampling,
    draw_sample,
    evaluate_without_statics,
)
from trialwise.inference.importance import ImportanceSample, interleave_samples
from trialwise.inference.mode_search import (
    WIDE_SEARCH,
    SearchBudget,
    draw_starts,
    is_new_mode,
    search_modes,
    search_neighbours,
)
from trialwise.inference.modes import Mode, build_proposal, find_modes
from trialwise.inference.proposal import ProposalMixture, compute_logsumexp
from trialwise.inference.target import Target

logger = logging.getLogger(__name__)

BATCH_SIZE, MIN_EFFECTIVE_SIZE, MAX_DRAWS = 256, 200, 2**15  # for each replicate
PARAMETERS_PER_BATCH = 7
# Fractions of the accuracy: the sampling error to reach, and the disagreement at which replicates stop.
ERROR_FRACTION = 0.25
AGREEMENT_FRACTION = 0.5
MAX_REPLICATES = 6
# A replicate that falls this many nats short of the best one has found nothing that matters.
NEGLIGIBLE_GAP = 5.0


@dataclass(frozen=True)
class Replicate:
    """The `modes` of one search, a `sample` from the final `proposal`, and the `history` of earlier ones."""

    modes: list[Mode]
    sample: ImportanceSample
    proposal: ProposalMixture
    history: DrawHistory

    def covers_modes(self, modes: list[Mode]) -> bool:
        """Whether these `modes` and its own are a single one, which its proposal samples efficiently."""
        best = self.modes[0]
        others = [mode for mode in (*self.modes, *modes) if mode.log_mass > best.log_mass - NEGLIGIBLE_GAP]
        is_unimodal = not any(is_new_mode(mode, [best]) for mode in (modes[0], *others))
        return is_unimodal and self.sample.efficiency > TOLERATED_EFFICIENCY


def integrate_globally(
    target: Target, accuracy: float, draws: int, rng: np.random.Generator, known: Sequence[Mode] = ()
) -> ImportanceSample:
    """Return the evidence and the weighted posterior, for a likelihood that affords thousands of draws.

    Each replicate searches for modes and adapts a proposal on its own. Their draws are then pooled, so the
    result covers what any of them found. Replicates are added until two of them each account for the pooled
    evidence; what the second best still lacks enters the error. All of them start from the `known` modes.
    If the first two searches find the same single mode, the second proposal is a refit of the first.
    """
    if not target.dimension:
        return evaluate_without_statics(target)
    # Two replicates together must meet the error, and have twice as many effective draws as are requested.
    budget = SamplingBudget(
        BATCH_SIZE * math.ceil(target.dimension / PARAMETERS_PER_BATCH),
        math.sqrt(2) * ERROR_FRACTION * accuracy,
        max(draws, MIN_EFFECTIVE_SIZE),
        MAX_DRAWS,
        refits_until_converged=True,
    )
    replicates: list[Replicate] = []
    for _ in range(MAX_REPLICATES):
        modes = search_modes(target, WIDE_SEARCH, rng, known)
        if len(replicates) == 1 and replicates[0].covers_modes(modes):
            replicate = _continue_replicate(replicates[0], budget, rng)
        else:
            replicate = _sample_modes(target, modes, budget, rng)
        replicates.append(replicate)
        logger.info(
            "Replicate %d: %d modes, log evidence %.2f, error %.2f",
            len(replicates),
            len(replicate.modes),
            replicate.sample.log_evidence,
            replicate.sample.error,
        )
        if len(replicates) > 1:
            pooled = _pool_replicates(replicates)
            if pooled.replicate_error < AGREEMENT_FRACTION * accuracy:
                break
    return pooled


def _sample_modes(
    target: Target, modes: list[Mode], budget: SamplingBudget, rng: np.random.Generator
) -> Replicate:
    history = DrawHistory(target)
    proposal = ProposalMixture((build_proposal(target, modes),), np.ones(1))
    sample = draw_sample(target, proposal, budget.batch_size, rng)
    must_refit = sample.efficiency < GOOD_EFFICIENCY
    sample, proposal = continue_sampling(sample, proposal, history, budget, rng, must_refit=must_refit)
    return Replicate(modes, sample, proposal, history)


def _continue_replicate(first: Replicate, budget: SamplingBudget, rng: np.random.Generator) -> Replicate:
    """Sample from a proposal that is fitted to all draws of `first`."""
    first.history.add_round(first.sample, first.proposal)
    proposal = first.history.fit_proposal(rng, add_local=True)
    missing_size = max(2 * budget.min_effective_size - first.sample.effective_size, MIN_EFFECTIVE_SIZE)
    budget = replace(budget, min_effective_size=missing_size)
    sample = draw_sample(first.history.target, proposal, budget.batch_size, rng)
    sample, proposal = continue_sampling(sample, proposal, first.history, budget, rng)
    return replace(first, sample=sample, proposal=proposal)


def confirm_modes(
    target: Target, modes: list[Mode], budget: SearchBudget, accuracy: float, rng: np.random.Generator
) -> tuple[list[Mode], float]:
    """Add modes until an independent search finds no more mass, for a likelihood too costly to sample twice.

    Returns the modes, and the nats that the last search added to their Laplace approximation.
    """
    modes, gain = search_neighbours(target, modes, budget, rng), 0.0
    for _ in range(budget.max_rounds):
        found = find_modes(target, draw_starts(target, budget.start_count, rng), budget.tolerance, modes)
        new_modes = [mode for mode in found if is_new_mode(mode, modes)]
        known_log_mass = np.logaddexp.reduce([mode.log_mass for mode in modes])
        gain = float(np.logaddexp.reduce([0, *(mode.log_mass - known_log_mass for mode in new_modes)]))
        modes = search_neighbours(target, found, budget, rng, visited=modes)
        logger.info("An independent search added %.2f nats; there are %d modes", gain, len(modes))
        if gain < AGREEMENT_FRACTION * accuracy:
            break
    return modes, gain


def _pool_replicates(replicates: Sequence[Replicate]) -> ImportanceSample:
    """Weight the draws of all replicates by the mixture of their proposals (Owen and Zhou, 2000).

    That would be biased if one proposal was fitted to another's draws. Each draw then keeps its own.
    """
    best = max(replicate.sample.log_evidence for replicate in replicates)
    kept = [replicate for replicate in replicates if replicate.sample.log_evidence > best - NEGLIGIBLE_GAP]
    is_dependent = len(kept) > 1 and kept[0].history is kept[1].history
    if is_dependent and len(kept) > 2:
        kept, is_dependent = kept[1:], False
    pooled = interleave_samples([replicate.sample for replicate in kept])
    if not is_dependent:
        terms = [
            math.log(len(replicate.sample.scores) / len(pooled.scores))
            + replicate.proposal.log_density(pooled.scores)
            for replicate in kept
        ]
        pooled = replace(pooled, log_proposal=compute_logsumexp(np.array(terms)))
    estimates = np.array([replicate.sample.log_evidence for replicate in replicates])
    errors = np.array([replicate.sample.error for replicate in replicates])
    return replace(pooled, replicate_error=compute_disagreement(pooled.log_evidence, estimates, errors))


def compute_disagreement(log_evidence: float, estimates: Array, errors: Array) -> float:
    """Return how far the second closest of `estimates` lies from `log_evidence`, beyond its own error."""
    excess_variances = np.square(estimates - log_evidence) - np.square(errors)
    return math.sqrt(max(np.sort(excess_variances)[1], 0))
