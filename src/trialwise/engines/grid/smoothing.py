"""Smoothing a few draws of the static parameters on a fine grid, and correcting the evidence with them."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array, Arrays, select_static_draw
from trialwise.engines.grid.forward_backward import GridFilter, SmoothingResult
from trialwise.engines.grid.layout import DOUBLE_PRECISION_CUTOFF, Grid
from trialwise.engines.grid.summaries import SmoothingAccumulator
from trialwise.engines.options import InferenceOptions
from trialwise.inference.correction import (
    LikelihoodCorrection,
    correct_log_likelihood,
    select_representative_draws,
)
from trialwise.inference.importance import ImportanceSample
from trialwise.models.binding import BoundModel

logger = logging.getLogger(__name__)

SMOOTHING_BUDGET = 3e6  # multiplications for each trial, over all smoothed draws
# Static parameters that enter the likelihood move the paths more than a transition's settings do.
MIN_SMOOTHED_DRAWS_FOR_SETTINGS, MIN_SMOOTHED_DRAWS_FOR_CONSTANTS = 8, 32
MIN_CORRECTION_DRAWS, MAX_CORRECTION_DRAWS = 4, 16
CORRECTION_ERROR_FRACTION = 0.7  # of the accuracy
MAX_GRID_REPAIRS = 8
# The cutoff of transition probabilities must be this fraction of the smallest overlap, or it is lowered.
MAX_CUTOFF_RATIO, LOWERED_CUTOFF_RATIO = 0.1, 1e-4


@dataclass(frozen=True)
class CorrectedSmoothing:
    """`truncation_error` is what the grid's windows leave in the log evidence, in nats."""

    correction: LikelihoodCorrection
    accumulator: SmoothingAccumulator
    truncation_error: float
    distinct_draw_count: int


def smooth_and_correct(
    grid: Grid,
    bound: BoundModel,
    sample: ImportanceSample,
    options: InferenceOptions,
    rng: np.random.Generator,
) -> CorrectedSmoothing:
    """Smooth representative draws of `sample` on `grid`, and correct it with their likelihoods."""
    smoother, accumulator = _Smoother(bound, grid, options.accuracy), SmoothingAccumulator(bound, grid.nodes)
    indices = select_representative_draws(sample, _count_smoothed_draws(smoother.grid_filter, options), rng)
    statics = bound.compute_statics(sample.scores[indices])
    levels = (np.arange(options.draws) + 0.5) / max(options.draws, 1)
    log_likelihoods, excluded_masses = [], []
    for k in range(len(indices) if options.draws else 1):
        draw, draw_levels = select_static_draw(statics, k), levels[k :: len(indices)]
        smoothing, excluded_mass = smoother.smooth_draw(draw, len(draw_levels), rng)
        log_likelihoods.append(smoothing.log_predictive.sum())
        excluded_masses.append(excluded_mass)
        if options.draws:
            accumulator.add_smoothing(draw, smoothing, draw_levels)
    correction = _compute_correction(
        sample, smoother.grid_filter, indices, log_likelihoods, options.accuracy, rng
    )
    return CorrectedSmoothing(correction, accumulator, float(np.mean(excluded_masses)) / 2, len(set(indices)))


def _count_smoothed_draws(grid_filter: GridFilter, options: InferenceOptions) -> int:
    if not grid_filter.bound.priors:
        return 1
    if not options.draws:
        return MIN_CORRECTION_DRAWS
    has_constants = not grid_filter.table_builder.has_constant_tables
    min_count = MIN_SMOOTHED_DRAWS_FOR_CONSTANTS if has_constants else MIN_SMOOTHED_DRAWS_FOR_SETTINGS
    return int(min(max(SMOOTHING_BUDGET / grid_filter.pass_cost, min_count), options.draws))


class _Smoother:
    """Smooths on `grid`, and widens its windows or lowers its cutoff where a draw needs that."""

    def __init__(self, bound: BoundModel, grid: Grid, accuracy: float) -> None:
        self.grid_filter, self.accuracy = GridFilter(bound, grid), accuracy

    def smooth_draw(
        self, statics: Arrays, path_count: int, rng: np.random.Generator
    ) -> tuple[SmoothingResult, float]:
        """Return the smoothing, and the mass that the windows exclude."""
        for _ in range(MAX_GRID_REPAIRS):
            smoothing, grid = self.grid_filter.smooth_paths(statics, path_count, rng), self.grid_filter.grid
            excluded_mass, cutoff = grid.estimate_excluded_mass(smoothing.smoothed), grid.probability_cutoff
            # An overlap may be NaN, which must count as too small.
            if not MAX_CUTOFF_RATIO * smoothing.min_overlap > cutoff and cutoff > DOUBLE_PRECISION_CUTOFF:
                cutoff = max(LOWERED_CUTOFF_RATIO * smoothing.min_overlap, DOUBLE_PRECISION_CUTOFF)
                logger.info("Lowering the cutoff of transition probabilities to %.1e", cutoff)
                grid = replace(grid, probability_cutoff=cutoff)
            elif excluded_mass > self.accuracy / 2 or not smoothing.min_overlap > 0:
                logger.info("Widening the windows, which exclude a mass of %.2g", excluded_mass)
                grid = grid.widen_windows()
            else:
                break
            self.grid_filter = GridFilter(self.grid_filter.bound, grid)
        return smoothing, excluded_mass


def _compute_correction(
    sample: ImportanceSample,
    grid_filter: GridFilter,
    indices: Array,
    log_likelihoods: list[float],
    accuracy: float,
    rng: np.random.Generator,
) -> LikelihoodCorrection:
    """Evaluate more draws on `grid_filter` while that is cheaper than a new integral on a finer grid.

    `log_likelihoods` holds the values that are already known, for the first of `indices`.
    """
    while True:
        log_likelihoods = log_likelihoods + [
            grid_filter.compute_pointwise_log_likelihood(sample.scores[index, None]).sum()
            for index in indices[len(log_likelihoods) :]
        ]
        correction = correct_log_likelihood(sample, indices, np.array(log_likelihoods))
        is_accurate = correction.error < CORRECTION_ERROR_FRACTION * accuracy
        is_hopeless = not correction.is_within_tolerance(2 * accuracy)
        if is_accurate or is_hopeless or len(indices) >= MAX_CORRECTION_DRAWS:
            return correction
        logger.info("The correction has an error of %.2f after %d draws", correction.error, len(indices))
        indices = np.concatenate([indices, select_representative_draws(sample, MIN_CORRECTION_DRAWS, rng)])
