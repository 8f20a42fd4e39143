"""Twisted filters for many draws of the static parameters, with one particle count."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.gaussian.approximation import Approximation
from trialwise.engines.gaussian.twisted_filter import (
    MAX_PARTICLE_COUNT,
    FilterRun,
    TwistedFilter,
    split_into_blocks,
)

logger = logging.getLogger(__name__)

MIN_PARTICLE_COUNT = 64
SWEEPS_PER_FILTER = 2  # adapt the sites to each draw
CALIBRATION_FILTER_COUNT = 6
# The variance is measured on up to this many stretches of trials, whose errors are nearly independent.
MAX_VARIANCE_STRETCHES, MIN_STRETCH_TRIALS = 8, 200
# The variance is extrapolated to at most this multiple of the measured count; otherwise the count grows.
MAX_EXTRAPOLATION_FACTOR, PARTICLE_GROWTH_FACTOR = 4, 4
MIN_BLOCK_LOG_LIKELIHOOD = -1e6


@dataclass(frozen=True)
class FilterBank:
    """Filters with `particle_count` particles, whose log likelihood has about this `variance`."""

    approximation: Approximation
    particle_count: int
    variance: float

    def build_filter(self, scores: Array) -> TwistedFilter:
        """Return the filter at the (prior,) normal `scores`. Equal scores give equal filters."""
        approximation = self.approximation
        statics = approximation.model.bound.compute_statics(scores[None])
        block_stops = split_into_blocks(approximation, self.particle_count)
        power = approximation.twist_power
        if len(scores) and not approximation.has_fixed_sites:
            approximation = approximation.refine(statics, SWEEPS_PER_FILTER)
        return TwistedFilter(approximation, statics, block_stops, power)

    def run_filter(self, scores: Array, draw_count: int, rng: np.random.Generator) -> FilterRun:
        """Run one filter at the (prior,) normal `scores`, and select `draw_count` lineages."""
        return self.build_filter(scores).run(self.particle_count, draw_count, rng)


def calibrate_filters(
    approximation: Approximation,
    scores: Array,
    target_variance: float,
    max_particles: int,
    rng: np.random.Generator,
) -> FilterBank:
    """Return the filters whose log likelihood at `scores` has `target_variance`, within `max_particles`."""
    max_particles = min(max(max_particles, MIN_PARTICLE_COUNT), MAX_PARTICLE_COUNT)
    bank = FilterBank(approximation, MIN_PARTICLE_COUNT, math.inf)
    while True:
        count, variance = bank.particle_count, _measure_variance(bank, scores, rng)
        logger.info("With %d particles, the log likelihood has a variance of %.2g", count, variance)
        required_count = int(np.clip(count * variance / target_variance, count, max_particles))
        if required_count <= MAX_EXTRAPOLATION_FACTOR * count:
            return FilterBank(approximation, required_count, variance * count / required_count)
        bank = replace(bank, particle_count=PARTICLE_GROWTH_FACTOR * count)


def _measure_variance(bank: FilterBank, scores: Array, rng: np.random.Generator) -> float:
    twisted_filter = bank.build_filter(scores)
    terms = [twisted_filter.run(bank.particle_count, 0, rng).terms for _ in range(CALIBRATION_FILTER_COUNT)]
    trial_count, block_count = len(bank.approximation.misfits), len(terms[0])
    stretch_count = min(trial_count // MIN_STRETCH_TRIALS + 1, MAX_VARIANCE_STRETCHES, block_count)
    starts = np.linspace(0, block_count, stretch_count, endpoint=False, dtype=int)
    sums = np.add.reduceat(np.maximum(terms, MIN_BLOCK_LOG_LIKELIHOOD), starts, axis=1)
    # The sum over stretches is the more precise estimate, but misses errors that persist across them.
    return float(max(sums.var(axis=0, ddof=1).sum(), sums.sum(axis=1).var(ddof=1) / 2))
