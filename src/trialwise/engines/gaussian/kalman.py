"""The Kalman filter and smoother of the Gaussian approximation, in time linear in the trials.

Each trial first steps every path, then applies its resets, and then multiplies by its sites. Every operation
concerns one path or one projection of the paths, so no matrix is inverted.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from trialwise.arrays import Array

# A site with negative curvature may divide a variance by no less than this, so the posterior stays proper.
MIN_VARIANCE_DIVISOR = 0.3

compile_kernel = njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract"})


class Dynamics(NamedTuple):
    """The Gaussian approximation of the paths' prior.

    Attributes
    ----------
    steps
        (path, 3) persistence, intercept and variance: a step is value = persistence * value + a normal.
    step_counts
        (trial, path) numbers of steps into each trial; 0 for the first.
    reset_offsets
        (trial + 1,): trial t has the resets from `reset_offsets[t]` to `reset_offsets[t + 1]`.
    reset_paths, reset_steps
        (reset,) path indices, and the (reset, 3) steps that approximate the resets.
    """

    steps: Array
    step_counts: Array
    reset_offsets: Array
    reset_paths: Array
    reset_steps: Array


class Projections(NamedTuple):
    """Gaussian sites on scalar projections z = loadings @ paths + offset.

    A site is exp(slope * z - curvature * z^2 / 2). `loadings` is (trial, projection, path), and the other
    arrays are (trial, projection).
    """

    loadings: Array
    offsets: Array
    slopes: Array
    curvatures: Array


class FilterRecord(NamedTuple):
    """What the forward pass keeps for the backward pass.

    Attributes
    ----------
    means, covariances
        (trial, path) and (trial, path, path) moments given the earlier trials.
    gains, scaled_slopes, curvatures, divisors
        For each projection: its (path,) covariance with the paths, the coefficient of that in the update of
        the mean, the curvature that was used, and the factor by which its variance fell.
    reset_means, reset_covariances
        The mean of each reset's path, and its (path,) covariances, before the reset.
    """

    means: Array
    covariances: Array
    gains: Array
    scaled_slopes: Array
    curvatures: Array
    divisors: Array
    reset_means: Array
    reset_covariances: Array


def allocate_record(trial_count: int, projections: Projections, dynamics: Dynamics) -> FilterRecord:
    """Return an empty record. With a `trial_count` of 1, the forward pass keeps only its last trial."""
    _, rank, path_count = projections.loadings.shape
    reset_count = len(dynamics.reset_paths)
    return FilterRecord(
        np.empty((trial_count, path_count)),
        np.empty((trial_count, path_count, path_count)),
        np.empty((trial_count, rank, path_count)),
        np.empty((trial_count, rank)),
        np.empty((trial_count, rank)),
        np.empty((trial_count, rank)),
        np.empty(reset_count),
        np.empty((reset_count, path_count)),
    )


@compile_kernel
def compose_steps(
    persistence: float, intercept: float, variance: float, count: int
) -> tuple[float, float, float]:
    """Return the persistence, intercept and variance of `count` consecutive steps."""
    if persistence == 1 or count == 1:
        return persistence, count * intercept, count * variance
    power = persistence ** float(count)
    return (
        power,
        intercept * (1 - power) / (1 - persistence),
        variance * (1 - power**2) / (1 - persistence**2),
    )


@njit(cache=True, forceinline=True)
def scale_coordinate(vector: Array, matrix: Array, index: int, factor: float) -> None:
    """Multiply entry `index` of `vector`, and that row and column of `matrix`, by `factor`."""
    if factor != 1:
        vector[index] *= factor
        for k in range(len(vector)):
            matrix[index, k] *= factor
            matrix[k, index] *= factor


@compile_kernel
def run_forward_pass(dynamics: Dynamics, projections: Projections, record: FilterRecord) -> Array:
    """Fill `record`, and return the (trial,) log expectation of each trial's sites given the earlier ones."""
    steps, step_counts, reset_offsets, reset_paths, reset_steps = dynamics
    loadings, offsets, slopes, curvatures = projections
    trial_count, rank, path_count = loadings.shape
    mean, covariance = np.zeros(path_count), np.zeros((path_count, path_count))
    gain, terms = np.empty(path_count), np.empty(trial_count)
    is_recording = len(record.means) == trial_count
    for t in range(trial_count):
        for k in range(path_count):
            persistence, intercept, variance = compose_steps(
                steps[k, 0], steps[k, 1], steps[k, 2], step_counts[t, k]
            )
            scale_coordinate(mean, covariance, k, persistence)
            mean[k] += intercept
            covariance[k, k] += variance
        for reset in range(reset_offsets[t], reset_offsets[t + 1]):
            k = reset_paths[reset]
            record.reset_means[reset] = mean[k]
            for i in range(path_count):
                record.reset_covariances[reset, i] = covariance[k, i]
            scale_coordinate(mean, covariance, k, reset_steps[reset, 0])
            mean[k] += reset_steps[reset, 1]
            covariance[k, k] += reset_steps[reset, 2]
        if is_recording:
            for i in range(path_count):
                record.means[t, i] = mean[i]
                for k in range(path_count):
                    record.covariances[t, i, k] = covariance[i, k]
        term, divisor_product = 0.0, 1.0
        for j in range(rank):
            z, variance = offsets[t, j], 0.0
            for i in range(path_count):
                total = 0.0
                for k in range(path_count):
                    total += covariance[i, k] * loadings[t, j, k]
                gain[i] = total
                variance += total * loadings[t, j, i]
                z += mean[i] * loadings[t, j, i]
            curvature = curvatures[t, j]
            if curvature * variance < MIN_VARIANCE_DIVISOR - 1:
                curvature = (MIN_VARIANCE_DIVISOR - 1) / variance
            divisor = 1 + curvature * variance
            slope = slopes[t, j] - curvature * z
            scaled_slope, scaled_curvature = slope / divisor, curvature / divisor
            term += 0.5 * ((slopes[t, j] + slope) * z + slope * scaled_slope * variance)
            divisor_product *= divisor
            for i in range(path_count):
                mean[i] += gain[i] * scaled_slope
                factor = gain[i] * scaled_curvature
                for k in range(path_count):
                    covariance[i, k] -= factor * gain[k]
            if is_recording:
                record.scaled_slopes[t, j], record.curvatures[t, j] = scaled_slope, curvature
                record.divisors[t, j] = divisor
                for i in range(path_count):
                    record.gains[t, j, i] = gain[i]
        terms[t] = term - 0.5 * math.log(divisor_product)
    return terms


@compile_kernel
def run_backward_pass(
    dynamics: Dynamics, loadings: Array, record: FilterRecord, predictor_loadings: Array
) -> tuple[Array, Array, Array]:
    """Smooth the forward pass whose projections had `loadings` (the modified Bryson-Frazier recursion).

    Returns
    -------
    means
        (trial, path) posterior means.
    covariances
        (trial, predictor, predictor) posterior covariances of `predictor_loadings` @ paths.
    reset_moments
        (reset, 5) posterior moments of the value before a reset and of the noise that the reset adds:
        their means, their variances, and their covariance.
    """
    steps, step_counts, reset_offsets, reset_paths, reset_steps = dynamics
    trial_count, rank, path_count = loadings.shape
    means, covariances = np.empty((trial_count, path_count)), np.empty((trial_count, rank, rank))
    reset_moments = np.empty((len(reset_paths), 5))
    # The gradient and the negative Hessian of the remaining trials' log likelihood, in the filter's mean.
    score, information = np.zeros(path_count), np.zeros((path_count, path_count))
    product, cross = np.empty(path_count), np.empty((rank, path_count))
    for t in range(trial_count - 1, -1, -1):
        for j in range(rank - 1, -1, -1):
            scaled_curvature = record.curvatures[t, j] / record.divisors[t, j]
            linear, quadratic = 0.0, 0.0
            for i in range(path_count):
                total = 0.0
                for k in range(path_count):
                    total += information[i, k] * record.gains[t, j, k]
                product[i] = total * scaled_curvature
                quadratic += product[i] * record.gains[t, j, i]
                linear += score[i] * record.gains[t, j, i]
            for i in range(path_count):
                loading = loadings[t, j, i]
                score[i] += loading * (record.scaled_slopes[t, j] - scaled_curvature * linear)
                factor = loading * scaled_curvature * (1 + quadratic) - product[i]
                for k in range(path_count):
                    information[i, k] += factor * loadings[t, j, k] - loading * product[k]
        for i in range(path_count):
            total = record.means[t, i]
            for k in range(path_count):
                total += record.covariances[t, i, k] * score[k]
            means[t, i] = total
            for j in range(rank):
                total = 0.0
                for k in range(path_count):
                    total += record.covariances[t, i, k] * predictor_loadings[t, j, k]
                cross[j, i] = total
        for j in range(rank):
            for i in range(path_count):
                total = predictor_loadings[t, j, i]
                for k in range(path_count):
                    total -= information[i, k] * cross[j, k]
                product[i] = total
            for other in range(j + 1):
                total = 0.0
                for i in range(path_count):
                    total += product[i] * cross[other, i]
                covariances[t, j, other] = covariances[t, other, j] = total
        for reset in range(reset_offsets[t + 1] - 1, reset_offsets[t] - 1, -1):
            path, persistence, variance = reset_paths[reset], reset_steps[reset, 0], reset_steps[reset, 2]
            for i in range(path_count):
                product[i] = record.reset_covariances[reset, i] * (persistence if i == path else 1.0)
            reset_moments[reset, 0] = record.reset_means[reset]
            reset_moments[reset, 1] = variance * score[path]
            reset_moments[reset, 2] = record.reset_covariances[reset, path]
            reset_moments[reset, 3] = variance * (1 - variance * information[path, path])
            for i in range(path_count):
                total = 0.0
                for k in range(path_count):
                    total += information[i, k] * product[k]
                reset_moments[reset, 0] += product[i] * score[i]
                reset_moments[reset, 2] -= product[i] * total
                if i == path:
                    reset_moments[reset, 4] = -variance * total
            scale_coordinate(score, information, path, persistence)
        for k in range(path_count):
            scale_coordinate(
                score, information, k, compose_steps(steps[k, 0], 0.0, 0.0, step_counts[t, k])[0]
            )
    return means, covariances, reset_moments
