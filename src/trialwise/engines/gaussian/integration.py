"""The integral over static parameters: many draws of the approximation, corrected by a few exact filters.

With draws from the approximate posterior, evidence = approximate evidence * mean(exact / approximate
likelihood). A filter's likelihood is unbiased, so that identity holds with filters in its place.
"""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.engines.gaussian.discrepancy import Discrepancy
from trialwise.engines.gaussian.filter_bank import FilterBank
from trialwise.engines.gaussian.initialization import build_target, group_terms
from trialwise.engines.gaussian.twisted_filter import FilterRun
from trialwise.engines.options import InferenceOptions
from trialwise.inference.adaptive_sampling import SamplingBudget, evaluate_without_statics
from trialwise.inference.correction import select_representative_draws
from trialwise.inference.importance import ImportanceSample
from trialwise.inference.modes import Mode, build_proposal, find_modes
from trialwise.inference.surrogate_sampling import sample_with_surrogate
from trialwise.inference.target import Target
from trialwise.inference.weights import compute_effective_sample_size

logger = logging.getLogger(__name__)

# The fractions of the accuracy that the approximate integral and its correction may take.
SAMPLING_ERROR_FRACTION, CORRECTION_ERROR_FRACTION = 0.35, 0.7
MIN_BATCH_SIZE, BATCH_DRAWS_PER_PARAMETER, MAX_DRAWS = 32, 8, 8192
MIN_EFFECTIVE_SIZE, EVIDENCE_ONLY_EFFECTIVE_SIZE = 150, 50
FILTER_BATCH_SIZE = 16
# Static parameters that enter the likelihood move the paths more than a transition's settings do.
MIN_FILTERS_FOR_CONSTANTS = 32
# The approximate posterior is drawn again if its fitted discrepancy has this SD in nats, up to this often.
MAX_DISCREPANCY_SD, MAX_REDRAWS = 0.5, 4
# Reweighting replaces that, unless it leaves the draws short of their budget by more than this factor.
MAX_REWEIGHTED_SHORTFALL = 1.5
MODE_TOLERANCE = 0.1  # nats


@dataclass(frozen=True)
class CorrectedIntegral:
    """The corrected `sample`, and the filters that corrected it.

    Attributes
    ----------
    sample
        Draws whose log likelihood is the approximate one plus the fitted discrepancy.
    scores, runs
        The (filter, prior) normal scores, and each one's filter.
    log_ratios
        (filter,) exact minus approximate log likelihoods. They weight the filters.
    correction_error
        The standard error of the logarithm of the mean ratio, in nats.
    """

    sample: ImportanceSample
    scores: Array
    runs: list[FilterRun]
    log_ratios: Array
    correction_error: float


def _compute_correction_error(log_ratios: Array, noise_variance: float) -> float:
    count = len(log_ratios)
    if not np.isfinite(log_ratios).any():
        return math.inf
    empirical = (count / compute_effective_sample_size(log_ratios) - 1) / (count - 1)
    # If a few ratios dominate, their scatter understates the error. That of log-normal ratios does not.
    variance = max(2 * np.square(np.maximum(log_ratios - np.median(log_ratios), 0)).mean(), noise_variance)
    log_normal = np.logaddexp(variance - math.log(count), math.log1p(-1 / count))
    return math.sqrt(max(empirical, log_normal, 0))


def integrate_and_correct(
    bank: FilterBank,
    modes: list[Mode],
    max_filter_count: int,
    options: InferenceOptions,
    rng: np.random.Generator,
) -> CorrectedIntegral:
    """Integrate over the static parameters, whose approximate posterior has `modes`."""
    approximate_target = target = build_target(bank.approximation)
    sample = _sample_target(target, modes, options, rng)
    applied = Discrepancy.from_sample(sample)
    filters = _FilterLog(bank, approximate_target, options.draws, rng)
    first_index = 0
    for _ in range(MAX_REDRAWS):
        filters.add_batch(sample)
        fitted = applied.fit(filters.scores, filters.differences, bank.variance)
        change = fitted.predict(sample.scores) - applied.predict(sample.scores)
        change_sd = math.sqrt(sample.weights @ (change - sample.weights @ change) ** 2)
        if change_sd < MAX_DISCREPANCY_SD or len(filters.runs) + FILTER_BATCH_SIZE > max_filter_count:
            break
        logger.info("Sampling again: the approximation's discrepancy has an SD of %.2f nats", change_sd)
        applied, first_index = fitted, len(filters.runs)
        target = _add_discrepancy(approximate_target, applied)
        sample = replace(sample, log_likelihood=sample.log_likelihood + change)
        if _build_budget(target, options).compute_shortfall(sample) > MAX_REWEIGHTED_SHORTFALL:
            modes = find_modes(group_terms(target), np.array([mode.point for mode in modes]), MODE_TOLERANCE)
            sample = _sample_target(target, modes, options, rng)
    predictors = bank.approximation.model.predictors
    has_constants = predictors.reads_inferred_statics or predictors.has_inferred_likelihood
    min_count = MIN_FILTERS_FOR_CONSTANTS if has_constants and options.draws else FILTER_BATCH_SIZE
    while True:
        log_ratios = (filters.differences - applied.predict(filters.scores))[first_index:]
        if len(log_ratios) >= min_count:
            error = _compute_correction_error(log_ratios, bank.variance)
            logger.info("The correction has an error of %.2f after %d filters", error, len(log_ratios))
            if error < CORRECTION_ERROR_FRACTION * options.accuracy or len(filters.runs) >= max_filter_count:
                break
        filters.add_batch(sample)
    log_evidence = sample.log_evidence + special.logsumexp(log_ratios) - math.log(len(log_ratios))
    fitted = applied.fit(filters.scores, filters.differences, bank.variance)
    change = fitted.predict(sample.scores) - applied.predict(sample.scores)
    sample = replace(sample, log_likelihood=sample.log_likelihood + change)
    sample = replace(sample, log_likelihood=sample.log_likelihood + log_evidence - sample.log_evidence)
    return CorrectedIntegral(
        sample, filters.scores[first_index:], filters.runs[first_index:], log_ratios, error
    )


def _sample_target(
    target: Target, modes: list[Mode], options: InferenceOptions, rng: np.random.Generator
) -> ImportanceSample:
    if not target.dimension:
        return evaluate_without_statics(target)
    return sample_with_surrogate(target, build_proposal(target, modes), _build_budget(target, options), rng)


def _build_budget(target: Target, options: InferenceOptions) -> SamplingBudget:
    min_size = MIN_EFFECTIVE_SIZE if options.draws else EVIDENCE_ONLY_EFFECTIVE_SIZE
    batch_size = max(MIN_BATCH_SIZE, BATCH_DRAWS_PER_PARAMETER * target.dimension)
    return SamplingBudget(batch_size, SAMPLING_ERROR_FRACTION * options.accuracy, min_size, MAX_DRAWS)


def _add_discrepancy(target: Target, discrepancy: Discrepancy) -> Target:
    def compute_terms(scores: Array) -> Array:
        shares = discrepancy.predict(scores)[:, None] / target.trial_count
        return target.compute_pointwise_log_likelihood(scores) + shares

    return replace(target, compute_pointwise_log_likelihood=compute_terms)


class _FilterLog:
    """All filters so far: their `scores`, their `runs`, and their `differences` from the approximation."""

    def __init__(self, bank: FilterBank, target: Target, draw_count: int, rng: np.random.Generator) -> None:
        self._bank, self._target, self._draw_count, self._rng = bank, target, draw_count, rng
        self.scores, self.differences = np.empty((0, target.dimension)), np.empty(0)
        self.runs: list[FilterRun] = []

    def add_batch(self, sample: ImportanceSample) -> None:
        """Run filters at `FILTER_BATCH_SIZE` equally weighted draws of `sample`."""
        scores = sample.scores[select_representative_draws(sample, FILTER_BATCH_SIZE, self._rng)]
        runs = [self._bank.run_filter(row, self._draw_count, self._rng) for row in scores]
        differences = [run.terms.sum() for run in runs] - self._target.compute_terms(scores).sum(axis=1)
        self.runs += runs
        self.scores = np.concatenate([self.scores, scores])
        self.differences = np.concatenate([self.differences, np.fmax(differences, -np.inf)])
