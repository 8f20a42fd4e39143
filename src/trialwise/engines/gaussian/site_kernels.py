"""The compiled update of each trial's Gaussian site, by matching moments (Minka, 2001)."""

import math
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.gaussian.kalman import Projections, compile_kernel
from trialwise.vector_math import exp

# One update may scale a marginal variance only within this range, which the quadrature can resolve.
MIN_VARIANCE_RATIO, MAX_VARIANCE_RATIO = 0.25, 2.5
MAX_JACOBI_SWEEPS = 12
JACOBI_TOLERANCE = 1e-11


class Sites(NamedTuple):
    """Each trial's approximate log likelihood, as a quadratic in its linear predictors u.

    With z = directions @ (u - centres), it is log_scales + sum(slopes * z - curvatures * z^2 / 2).
    `directions` is (trial, predictor, predictor), `log_scales` is (trial,), and those between are
    (trial, predictor). `log_peaks` is the (trial,) highest log likelihood at any quadrature point.
    """

    centres: Array
    directions: Array
    slopes: Array
    curvatures: Array
    log_scales: Array
    log_peaks: Array


@compile_kernel
def project_sites(sites: Sites, loadings: Array, offsets: Array) -> Projections:
    """Express `sites` in the paths, given the predictors u = `loadings` @ paths + `offsets`."""
    trial_count, rank, path_count = loadings.shape
    projected_loadings, projected_offsets = np.zeros(loadings.shape), np.zeros(offsets.shape)
    for t in range(trial_count):
        for j in range(rank):
            for i in range(rank):
                weight = sites.directions[t, j, i]
                projected_offsets[t, j] += weight * (offsets[t, i] - sites.centres[t, i])
                for k in range(path_count):
                    projected_loadings[t, j, k] += weight * loadings[t, i, k]
    return Projections(projected_loadings, projected_offsets, sites.slopes, sites.curvatures)


@compile_kernel
def locate_points(means: Array, roots: Array, rule_points: Array) -> Array:
    """Return the (predictor, point, trial) values of means + roots @ points. See `update_sites`."""
    rule_count, rank, point_count = rule_points.shape
    values = np.empty((rank, point_count, len(means)))
    # The trials of one cycle through the rules are the innermost axis, so that the loop vectorises.
    points, factors = np.empty((rank, point_count, rule_count)), np.empty((rank + 1, rule_count))
    for rule in range(rule_count):
        for k in range(rank):
            for q in range(point_count):
                points[k, q, rule] = rule_points[rule, k, q]
    for first in range(0, len(means), rule_count):
        count = min(rule_count, len(means) - first)
        for j in range(rank):
            for i in range(count):
                factors[rank, i] = means[first + i, j]
                for k in range(rank):
                    factors[k, i] = roots[first + i, j, k]
            for q in range(point_count):
                row = values[j, q, first:]
                for i in range(count):
                    row[i] = factors[rank, i]
                for k in range(j + 1):
                    for i in range(count):
                        row[i] += factors[k, i] * points[k, q, i]
    return values


@compile_kernel
def _diagonalize(matrix: Array, vectors: Array) -> None:
    """Rotate the symmetric `matrix` to its descending eigenvalues; the rows of `vectors` get the basis."""
    size = len(matrix)
    for i in range(size):
        for j in range(size):
            vectors[i, j] = 1.0 if i == j else 0.0
    for _ in range(MAX_JACOBI_SWEEPS):
        is_diagonal = True
        for p in range(size):
            for q in range(p + 1, size):
                off_diagonal, half_gap = matrix[p, q], 0.5 * (matrix[p, p] - matrix[q, q])
                if abs(off_diagonal) < JACOBI_TOLERANCE and half_gap >= 0:
                    continue
                is_diagonal = False
                radius = math.sqrt(half_gap**2 + off_diagonal**2)
                cosine, sine = (
                    (half_gap + radius, off_diagonal) if half_gap >= 0 else (off_diagonal, radius - half_gap)
                )
                scale = 1 / math.sqrt(cosine**2 + sine**2)
                cosine, sine = cosine * scale, sine * scale
                middle = matrix[p, p] - half_gap
                for k in range(size):
                    first, second = vectors[p, k], vectors[q, k]
                    vectors[p, k], vectors[q, k] = (
                        cosine * first + sine * second,
                        cosine * second - sine * first,
                    )
                    if k != p and k != q:
                        first, second = matrix[p, k], matrix[q, k]
                        matrix[p, k] = matrix[k, p] = cosine * first + sine * second
                        matrix[q, k] = matrix[k, q] = cosine * second - sine * first
                matrix[p, p], matrix[q, q] = middle + radius, middle - radius
                matrix[p, q] = matrix[q, p] = 0.0
        if is_diagonal:
            return


@compile_kernel
def update_sites(
    sites: Sites,
    means: Array,
    roots: Array,
    rule_points: Array,
    rule_weights: Array,
    log_likelihood: Array,
    damping: float,
    min_curvature: float,
) -> tuple[Sites, Array]:
    """Move each site so that the marginal would have the moments of marginal * likelihood / site.

    Parameters
    ----------
    sites
        The current sites.
    means, roots
        The (trial, predictor) marginal means, and the lower Cholesky factors of the covariances.
    rule_points, rule_weights
        (rule, predictor, point) and (rule, point) standard normal rules, which trials cycle through.
    log_likelihood
        (trial, point) values at the points of `locate_points`.
    damping
        The fraction of the update that is applied.
    min_curvature
        The lower limit of a site's curvatures, in units of the marginal's precision.

    Returns
    -------
    Sites
        The new sites, centred on `means`. `log_scales` is -inf where all points are impossible.
    Array
        (trial,) relative variance of likelihood / site under the marginal.
    """
    trial_count, rank = means.shape
    rule_count, point_count = rule_weights.shape
    directions, log_scales = np.zeros((trial_count, rank, rank)), np.empty(trial_count)
    slopes, curvatures = np.zeros((trial_count, rank)), np.zeros((trial_count, rank))
    misfits, log_peaks = np.zeros(trial_count), np.full(trial_count, -math.inf)
    # All of these are in the coordinates that make the marginal standard normal.
    gradient, precision = np.empty(rank), np.empty((rank, rank))
    mean, covariance, vectors = np.empty(rank), np.empty((rank, rank)), np.empty((rank, rank))
    row, ratios, values = np.empty(rank), np.empty(point_count), np.empty(point_count)
    for t in range(trial_count):
        points, weights = rule_points[t % rule_count], rule_weights[t % rule_count]
        for q in range(point_count):
            ratios[q] = log_likelihood[t, q]
            log_peaks[t] = ratios[q] if ratios[q] > log_peaks[t] else log_peaks[t]
        for i in range(rank):
            gradient[i] = 0.0
            for k in range(rank):
                precision[i, k] = 0.0
        for j in range(rank):
            z, curvature = 0.0, sites.curvatures[t, j]
            for q in range(point_count):
                values[q] = 0.0
            for i in range(rank):
                z += sites.directions[t, j, i] * (means[t, i] - sites.centres[t, i])
                total = 0.0
                for k in range(i, rank):
                    total += sites.directions[t, j, k] * roots[t, k, i]
                row[i] = total
                for q in range(point_count):
                    values[q] += total * points[i, q]
            slope = sites.slopes[t, j] - curvature * z
            for q in range(point_count):
                ratios[q] -= values[q] * (slope - 0.5 * curvature * values[q])
            for i in range(rank):
                gradient[i] += slope * row[i]
                for k in range(rank):
                    precision[i, k] += curvature * row[i] * row[k]
        peak = -math.inf
        for q in range(point_count):
            peak = ratios[q] if ratios[q] > peak else peak
        log_scales[t] = peak
        if peak == -math.inf:
            continue
        mass, second_moment = 0.0, 0.0
        for q in range(point_count):
            ratio = exp(ratios[q] - peak)
            ratios[q] = ratio * weights[q]
            mass += ratios[q]
            second_moment += ratio * ratios[q]
        misfits[t] = second_moment / mass**2 - 1
        for i in range(rank):
            total = 0.0
            for q in range(point_count):
                values[q] = ratios[q] * points[i, q]
                total += values[q]
            mean[i] = total / mass
            for k in range(i + 1):
                total = 0.0
                for q in range(point_count):
                    total += values[q] * points[k, q]
                covariance[i, k] = covariance[k, i] = total / mass - mean[i] * mean[k]
        _diagonalize(covariance, vectors)
        divisor_product = 1.0
        for j in range(rank):
            variance = min(max(covariance[j, j], MIN_VARIANCE_RATIO), MAX_VARIANCE_RATIO)
            slope, curvature = 0.0, damping * (1 / variance - 1)
            for i in range(rank):
                slope += damping * vectors[j, i] * mean[i] / variance
            log_scales[t] -= 0.5 * slope**2 / (1 + curvature)
            divisor_product *= 1 + curvature
            for i in range(rank):
                gradient[i] += slope * vectors[j, i]
                for k in range(rank):
                    precision[i, k] += curvature * vectors[j, i] * vectors[j, k]
        log_scales[t] += math.log(mass * math.sqrt(divisor_product))
        _diagonalize(precision, vectors)
        for j in range(rank):
            curvatures[t, j] = max(precision[j, j], min_curvature)
            for i in range(rank - 1, -1, -1):
                slopes[t, j] += vectors[j, i] * gradient[i]
                total = vectors[j, i]
                for k in range(i + 1, rank):
                    total -= directions[t, j, k] * roots[t, k, i]
                directions[t, j, i] = total / roots[t, i, i]
    return Sites(means, directions, slopes, curvatures, log_scales, log_peaks), misfits
