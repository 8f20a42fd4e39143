"""The compiled steps of the twisted particle filter.

Paths move one at a time, so that every proposal, bound and reset is one-dimensional. Each move is tilted by
the twist: the Gaussian approximation of the likelihood of all later trials, as a function of the paths.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from trialwise.arrays import Array
from trialwise.engines.gaussian.kalman import (
    Dynamics,
    Projections,
    compile_kernel,
    compose_steps,
    scale_coordinate,
)
from trialwise.vector_math import exp, log

MAX_SCORE = 7.0
QUANTILE_COUNT = 2801
QUANTILE_SCORES = np.linspace(-MAX_SCORE, MAX_SCORE, QUANTILE_COUNT)
# Neither outcome of an uncertain reset is proposed less often than this, which bounds the weights.
MIN_PROPOSAL_PROBABILITY = 0.002
# A longer gap between trials is simulated in this many merged steps.
MAX_SUBSTEPS = 64
TILE_SIZE = 256  # particles; all paths of a tile stay in the first-level cache
MIN_LOG_LIKELIHOOD = -1e30


class ResetDistributions(NamedTuple):
    """The exact resets: their (reset,) `probabilities`, and their `source_indices` into the other arrays.

    `quantiles` holds each source's values at `QUANTILE_SCORES`. A fixed value has a variance of 0.
    """

    probabilities: Array
    source_indices: Array
    quantiles: Array
    means: Array
    variances: Array


class Twist(NamedTuple):
    """Twists exp(shift @ x - x @ precision @ x / 2), stored as rows of the precision with the shift appended.

    Attributes
    ----------
    step_rows, reset_rows
        The moving path's row after each (trial, path) step, and after each reset.
    block_rows
        All rows after the last trial of each block.
    """

    step_rows: Array
    reset_rows: Array
    block_rows: Array


@compile_kernel
def _integrate_step(
    shift: Array,
    precision: Array,
    row: Array,
    path: int,
    persistence: float,
    intercept: float,
    variance: float,
) -> None:
    """Copy the twist's row of `path` to `row`, and turn the twist into its expectation before the step."""
    path_count = len(shift)
    for i in range(path_count):
        row[i] = precision[path, i]
    row[path_count] = shift[path]
    divisor = 1 + variance * row[path]
    for i in range(path_count):
        factor = row[i] / divisor
        shift[i] -= factor * (variance * row[path_count] + intercept)
        for k in range(path_count):
            precision[i, k] -= factor * variance * row[k]
    scale_coordinate(shift, precision, path, persistence)


@compile_kernel
def compute_twist(dynamics: Dynamics, projections: Projections, block_stops: Array) -> Twist:
    """Run the backward information filter. Block b ends before trial `block_stops[b]`."""
    steps, step_counts, reset_offsets, reset_paths, reset_steps = dynamics
    loadings, offsets, slopes, curvatures = projections
    trial_count, rank, path_count = loadings.shape
    step_rows = np.empty((trial_count, path_count, path_count + 1))
    reset_rows = np.empty((len(reset_paths), path_count + 1))
    block_rows = np.empty((len(block_stops), path_count, path_count + 1))
    shift, precision = np.zeros(path_count), np.zeros((path_count, path_count))
    block = len(block_stops) - 1
    for t in range(trial_count - 1, -1, -1):
        if block >= 0 and block_stops[block] == t + 1:
            for i in range(path_count):
                block_rows[block, i, path_count] = shift[i]
                for k in range(path_count):
                    block_rows[block, i, k] = precision[i, k]
            block -= 1
        for j in range(rank):
            for i in range(path_count):
                shift[i] += loadings[t, j, i] * (slopes[t, j] - curvatures[t, j] * offsets[t, j])
                for k in range(path_count):
                    precision[i, k] += curvatures[t, j] * loadings[t, j, i] * loadings[t, j, k]
        for reset in range(reset_offsets[t + 1] - 1, reset_offsets[t] - 1, -1):
            persistence, intercept, variance = (
                reset_steps[reset, 0],
                reset_steps[reset, 1],
                reset_steps[reset, 2],
            )
            _integrate_step(
                shift, precision, reset_rows[reset], reset_paths[reset], persistence, intercept, variance
            )
        for k in range(path_count - 1, -1, -1):
            persistence, intercept, variance = compose_steps(
                steps[k, 0], steps[k, 1], steps[k, 2], step_counts[t, k]
            )
            _integrate_step(shift, precision, step_rows[t, k], k, persistence, intercept, variance)
    return Twist(step_rows, reset_rows, block_rows)


@njit(cache=True, forceinline=True)
def _fill_noise(pool: Array, key: int, indices: Array, noise: Array) -> None:
    """Read `pool`, whose length is a power of 2, at `indices` plus the SplitMix64 hash of `key`."""
    value = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    offset, mask = value ^ (value >> np.uint64(31)), np.uint64(len(pool) - 1)
    for i in range(len(indices)):
        noise[i] = pool[(offset + np.uint64(indices[i])) & mask]


@njit(cache=True, forceinline=True, fastmath={"contract"})
def _fill_conditional_shifts(row: Array, path: int, states: Array, count: int, shifts: Array) -> None:
    """Fill in the twist's linear coefficient in `path`, given each particle's other paths."""
    constant = row[len(states)]
    for i in range(count):
        shifts[i] = constant
    for k in range(len(states)):
        coefficient = row[k]
        if k != path:
            for i in range(count):
                shifts[i] -= coefficient * states[k, i]


@compile_kernel
def _reset_particle(
    resets: ResetDistributions,
    reset: int,
    value: float,
    shift: float,
    precision: float,
    choice: float,
    noise: float,
) -> tuple[float, float]:
    """Return a particle's value after `reset` and its log weight, given two normal numbers.

    A new value is proposed through its normal score, so that any prior can be the source.
    """
    source, probability = resets.source_indices[reset], resets.probabilities[reset]
    quantiles, prior_mean, prior_variance = (
        resets.quantiles[source],
        resets.means[source],
        resets.variances[source],
    )
    if prior_variance == 0:
        return quantiles[0], 0.0
    precision = max(precision, -0.5 / prior_variance)
    variance = prior_variance / (1 + precision * prior_variance)
    slope, log_weight = shift - precision * prior_mean, 0.0
    if probability < 1:
        distance = value - prior_mean
        log_ratio = 0.5 * (slope**2 * variance + math.log(variance / prior_variance))
        log_ratio -= distance * (slope - 0.5 * precision * distance)
        proposal = probability / (probability + (1 - probability) * math.exp(-log_ratio))
        proposal = min(max(proposal, MIN_PROPOSAL_PROBABILITY), 1 - MIN_PROPOSAL_PROBABILITY)
        if 0.5 * math.erfc(choice * math.sqrt(0.5)) >= proposal:
            return value, math.log((1 - probability) / (1 - proposal))
        log_weight = math.log(probability / proposal)
    sd = min(math.sqrt(variance), 0.5 * (quantiles[-1] - quantiles[0]))
    mean = min(max(prior_mean + slope * variance, quantiles[0] + sd), quantiles[-1] - sd)
    lower, upper = _find_score(quantiles, mean - 0.5 * sd), _find_score(quantiles, mean + 0.5 * sd)
    score = 0.5 * (lower + upper) + (upper - lower) * noise
    position = min(max(0.5 + 0.5 * score / MAX_SCORE, 0.0), 1.0) * (QUANTILE_COUNT - 1)
    index = min(int(position), QUANTILE_COUNT - 2)
    value = quantiles[index] + (position - index) * (quantiles[index + 1] - quantiles[index])
    return value, log_weight + 0.5 * (noise**2 - score**2) + math.log(upper - lower)


@compile_kernel
def _find_score(quantiles: Array, value: float) -> float:
    """Invert the interpolation of `quantiles`, for a `value` strictly inside their range."""
    low, high = 0, QUANTILE_COUNT - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if quantiles[middle] <= value else (low, middle)
    position = low + (value - quantiles[low]) / (quantiles[high] - quantiles[low])
    return MAX_SCORE * (2 * position / (QUANTILE_COUNT - 1) - 1)


@njit(cache=True, error_model="numpy", fastmath={"contract"})
def propagate_particles(
    dynamics: Dynamics,
    resets: ResetDistributions,
    bounds: Array,
    twist: Twist,
    pool: Array,
    seed: int,
    indices: Array,
    first_trial: int,
    stop_trial: int,
    states: Array,
) -> tuple[Array, Array]:
    """Move the (path, particle) `states` in place, through the trials from `first_trial` to `stop_trial`.

    A particle's random numbers depend only on `seed` and on its entry of `indices`, so a lineage can be
    replayed without storing it. `pool` holds the normal numbers, and `bounds` is (2, path).

    Returns the (path, trial, particle) values, and the (particle,) log of their prior over their proposal.
    """
    steps, step_counts, reset_offsets, reset_paths, _ = dynamics
    path_count, particle_count = states.shape
    paths = np.empty((path_count, stop_trial - first_trial, particle_count))
    log_weights = np.empty(particle_count)
    tile, tile_weights = np.empty((path_count, TILE_SIZE)), np.empty(TILE_SIZE)
    shifts, noise, choices = np.empty(TILE_SIZE), np.empty(TILE_SIZE), np.empty(TILE_SIZE)
    for first in range(0, particle_count, TILE_SIZE):
        tile_indices = indices[first : first + TILE_SIZE]
        count, log_divisor, divisor_product = len(tile_indices), 0.0, 1.0
        for i in range(count):
            tile_weights[i] = 0.0
            for k in range(path_count):
                tile[k, i] = states[k, first + i]
        for t in range(first_trial, stop_trial):
            for k in range(path_count):
                substep_count = min(step_counts[t, k], MAX_SUBSTEPS)
                _fill_conditional_shifts(twist.step_rows[t, k], k, tile, count, shifts)
                values, precision, low, high = tile[k], twist.step_rows[t, k, k], bounds[0, k], bounds[1, k]
                remaining_count = step_counts[t, k]
                for substep in range(substep_count):
                    merged_count = remaining_count // (substep_count - substep)
                    remaining_count -= merged_count
                    # The twist applies after the remaining steps.
                    persistence, intercept, variance = compose_steps(
                        steps[k, 0], steps[k, 1], steps[k, 2], remaining_count
                    )
                    shift_factor = persistence / (1 + variance * precision)
                    shift_offset, curvature = precision * intercept, precision * persistence * shift_factor
                    persistence, intercept, variance = compose_steps(
                        steps[k, 0], steps[k, 1], steps[k, 2], merged_count
                    )
                    sd, divisor = math.sqrt(variance), 1 + variance * curvature
                    gain, noise_sd = sd / divisor, 1 / math.sqrt(divisor)
                    _fill_noise(
                        pool, seed + (t * path_count + k) * MAX_SUBSTEPS + substep, tile_indices, noise
                    )
                    for i in range(count):
                        mean = persistence * values[i] + intercept
                        score = gain * (shift_factor * (shifts[i] - shift_offset) - curvature * mean)
                        score += noise_sd * noise[i]
                        tile_weights[i] += 0.5 * (noise[i] * noise[i] - score * score)
                        value = mean + sd * score
                        values[i] = low if value < low else (high if value > high else value)
                    divisor_product *= divisor
                    if not 1e-100 < divisor_product < 1e100:
                        log_divisor, divisor_product = log_divisor + math.log(divisor_product), 1.0
            for reset in range(reset_offsets[t], reset_offsets[t + 1]):
                k = reset_paths[reset]
                _fill_conditional_shifts(twist.reset_rows[reset], k, tile, count, shifts)
                _fill_noise(pool, seed - 2 * reset - 1, tile_indices, choices)
                _fill_noise(pool, seed - 2 * reset - 2, tile_indices, noise)
                for i in range(count):
                    tile[k, i], log_weight = _reset_particle(
                        resets, reset, tile[k, i], shifts[i], twist.reset_rows[reset, k], choices[i], noise[i]
                    )
                    tile_weights[i] += log_weight
            for k in range(path_count):
                output = paths[k, t - first_trial, first:]
                for i in range(count):
                    output[i] = tile[k, i]
        log_divisor += math.log(divisor_product)
        for i in range(count):
            log_weights[first + i] = tile_weights[i] - 0.5 * log_divisor
            for k in range(path_count):
                states[k, first + i] = tile[k, i]
    return paths, log_weights


@compile_kernel
def compute_log_twist(rows: Array, states: Array) -> Array:
    """Return the (particle,) log twist of the (path, particle) `states`, from one block's `rows`."""
    path_count, particle_count = states.shape
    values = np.zeros(particle_count)
    for j in range(path_count):
        shift, curvature = rows[j, path_count], 0.5 * rows[j, j]
        for i in range(particle_count):
            values[i] += states[j, i] * (shift - curvature * states[j, i])
        for k in range(j):
            coefficient = rows[j, k]
            for i in range(particle_count):
                values[i] -= coefficient * states[j, i] * states[k, i]
    return values


@njit(cache=True, error_model="numpy", fastmath={"contract"})
def add_log_likelihood(log_weights: Array, terms: Array, log_gains: Array, log_floors: Array) -> None:
    """Add log(gain * exp(term) + floor) of each trial to `log_weights`. `terms` is (trial, particle)."""
    # Each factor is from 1 to 2, so the product of a block needs one logarithm.
    products = np.ones(len(log_weights))
    for t in range(len(terms)):
        log_gain, log_floor = log_gains[t], max(log_floors[t], MIN_LOG_LIKELIHOOD)
        for i in range(len(log_weights)):
            term = terms[t, i] + log_gain
            term = term if term > MIN_LOG_LIKELIHOOD else MIN_LOG_LIKELIHOOD
            log_weights[i] += term if term > log_floor else log_floor
            products[i] *= 1 + exp(-abs(term - log_floor))
    for i in range(len(log_weights)):
        log_weights[i] += log(products[i])
