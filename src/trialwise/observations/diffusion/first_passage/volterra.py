"""The first-passage solver.

Subtracting the mean path leaves a Wiener process from 0 between two curves. With n(x, t) its free normal
density, the density g at the curve b solves the Volterra equation of Buonocore et al. (1990):

    +- g(t) = n(b(t), t) (b(t) / t - b'(t)) - sum over both curves c of the integral over s < t of
              g_c(s) n(b(t) - c(s), t - s) ((b(t) - c(s)) / (t - s) - b'(t)),

with + at the upper curve and - at the lower. The kernel does not depend on the start, so one solve serves
many biases. The ratio h = g / n(b(t), t) does not underflow, and by Girsanov's theorem does not depend on a
constant drift. The result is the residual log(h / h0). The reference h0 is the solution for linear bounds,
which is that for constant bounds at the time `Geometry.compute_clock`.

On a graded grid the integrand vanishes smoothly at s = 0, so the trapezoid rule needs a correction only at
s = t, where the integrand behaves as a square root (Navot, 1961). At late times h is a small difference of
large terms, so it is continued by perturbing the slowest eigenfunction instead.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy import special

from trialwise.arrays import Array
from trialwise.observations.diffusion import wiener
from trialwise.observations.diffusion.first_passage.interpolation import (
    STENCIL_LEAD,
    compile_inline_kernel,
    compile_kernel,
    interpolate,
)
from trialwise.vector_math import exp, log

INVERSE_SQRT_TWO_PI = 1 / math.sqrt(2 * math.pi)
CORRECTION_ORDER = 6
# The solver starts where the nearer bound is this many variances away, and has moved by this fraction.
START_VARIANCES, START_DISPLACEMENT = 150.0, 0.1
# h is kept within these multiples of its forcing term's size. Smaller values are discretisation error.
MIN_RELATIVE_DENSITY, MAX_RELATIVE_DENSITY = 1e-9, 10.0
# Where the free density is below exp(-this), the integrals underflow, and only their diagonal matters.
MAX_EXPONENT = 650.0
# The diagonal weight is tabulated over the logarithm of the integrand's decay in one step.
MIN_LOG_DECAY, LOG_DECAY_SPACING, DECAY_COUNT = -3.0, 0.01, 1600

# Perturbation theory on the unit interval, for the eigenfunctions sin(k pi y) and the force F = dv/du.
SECOND_MODE_RATE = 1.5 * math.pi**2  # at which mode 2 relaxes to F
SECOND_MODE_FLUX = 64 / (27 * math.pi**4)
HIGHER_MODES_FLUX = 1 / (4 * math.pi**2) - SECOND_MODE_FLUX
ODD_MODES_FLUX = 1.96e-4  # of second order in F, summed numerically
FORCE_GROWTH_RATE = (15 - math.pi**2) / (24 * math.pi**4)
FIRST_MODE_VARIANCE = 1 / 12 - 1 / (2 * math.pi**2)


@cache
def _build_corrections() -> tuple[Array, Array]:
    """Return the trapezoid weights at 1, 2, ... steps from the diagonal, and the diagonal's own weights.

    With them, the rule integrates sqrt(x) times a polynomial exactly. The diagonal's weight is adjusted to
    integrate sqrt(x) exp(-decay x) exactly too, since at early times the decay is too fast for any grid.
    """
    lags = np.arange(CORRECTION_ORDER + 1.0)
    corrections = np.linalg.solve(np.vander(lags, increasing=True).T, -special.zeta(-0.5 - lags))
    weights = 1 + corrections[1:] / np.sqrt(lags[1:])
    decays = np.exp(MIN_LOG_DECAY + LOG_DECAY_SPACING * np.arange(DECAY_COUNT))
    lags = np.arange(1.0, 40 / decays[0])
    terms = np.sqrt(lags)
    terms[:CORRECTION_ORDER] *= weights
    return weights, special.gamma(1.5) * decays**-1.5 - np.exp(-np.outer(decays, lags)) @ terms


class GridGeometry(NamedTuple):
    """A `Geometry` on a grid. `steps` is dt / d(index), and the curves are (derivative, time)."""

    times: Array
    steps: Array
    clocks: Array
    separation: Array
    offset: Array


@compile_kernel
def _compute_bounds(grid: GridGeometry, threshold: float, amplitude: float, bias: float) -> Array:
    """The (upper or lower, derivative, time) bounds, relative to the start and the mean path."""
    bounds = np.empty((2, 3, len(grid.times)))
    for side in range(2):
        for order in range(3):
            midpoint = threshold * (0.5 - bias) if order == 0 else 0.0
            for i in range(len(grid.times)):
                half_separation = (0.5 - side) * threshold * grid.separation[order, i]
                bounds[side, order, i] = midpoint + half_separation - amplitude * grid.offset[order, i]
    return bounds


@njit(cache=True, error_model="numpy", fastmath={"contract", "reassoc"})
def _sum_products(first: Array, second: Array) -> float:
    total = 0.0
    for j in range(len(first)):
        total += first[j] * second[j]
    return total


@compile_kernel
def _fill_lag_terms(times: Array, steps: Array, time: float, terms: Array) -> None:
    """For each of the earlier `times`: 1 / lag, and its step over sqrt(lag)."""
    for j in range(len(times)):
        rate = 1 / (time - times[j])
        terms[0, j], terms[1, j] = rate, steps[j] * math.sqrt(rate)


@compile_kernel
def _fill_kernel_row(sources: Array, terms: Array, bound: float, slope: float, out: Array) -> None:
    """The kernel from each of the earlier `sources` to `bound`, times sqrt(2 pi) steps."""
    for j in range(len(out)):
        distance = bound - sources[j]
        speed = distance * terms[0, j]
        out[j] = terms[1, j] * exp(-0.5 * distance * speed) * (speed - slope)


@compile_inline_kernel
def _look_up_diagonal_weight(diagonal_weights: Array, decay: float) -> float:
    position = min(max((math.log(decay) - MIN_LOG_DECAY) / LOG_DECAY_SPACING, 0.0), DECAY_COUNT - 2.0)
    index = int(position)
    return diagonal_weights[index] + (position - index) * (
        diagonal_weights[index + 1] - diagonal_weights[index]
    )


@compile_kernel
def _solve_equation(
    grid: GridGeometry,
    bounds: Array,
    midpoints: Array,
    starts: Array,
    lag_weights: Array,
    diagonal_weights: Array,
) -> Array:
    """h as (bias, upper or lower, time), from the indices `starts` on. `midpoints` shift the `bounds`."""
    times, steps, first = grid.times, grid.steps, len(grid.times)
    for start in starts:
        first = min(first, start)
    shape = (len(starts), 2, len(times))
    ratios, densities = np.empty(shape), np.empty(shape)  # h, and g times sqrt(2 pi)
    terms, kernels = np.empty((2, len(times))), np.empty((2, len(times)))
    for i in range(first, len(times)):
        _fill_lag_terms(times[first:i], steps[first:i], times[i], terms)
        root_time = math.sqrt(times[i])
        for side in range(2):
            sign, slope = 1 - 2 * side, bounds[side, 1, i]
            for source in range(2):
                row = kernels[source, first:i]
                _fill_kernel_row(bounds[source, 0, first:i], terms, bounds[side, 0, i], slope, row)
            for lag in range(min(CORRECTION_ORDER, i - first)):
                kernels[side, i - 1 - lag] *= lag_weights[lag]
            diagonal = -0.5 * sign * bounds[side, 2, i] * steps[i] * math.sqrt(steps[i]) * INVERSE_SQRT_TWO_PI
            for k, start in enumerate(starts):
                if i < start:
                    continue
                chord = (bounds[side, 0, i] + midpoints[k]) / times[i]
                exponent = 0.5 * chord * chord * times[i]
                free_density, integral = exp(-exponent) / root_time, 0.0
                if exponent < MAX_EXPONENT:
                    for source in range(2):
                        integral += _sum_products(kernels[source, start:i], densities[k, source, start:i])
                    integral *= INVERSE_SQRT_TWO_PI / free_density
                weight = _look_up_diagonal_weight(diagonal_weights, 0.5 * (chord - slope) ** 2 * steps[i])
                ratio = sign * (chord - slope - integral) / (1 + weight * diagonal)
                size = abs(chord) + abs(slope) + 1 / root_time
                ratios[k, side, i] = min(max(ratio, MIN_RELATIVE_DENSITY * size), MAX_RELATIVE_DENSITY * size)
                densities[k, side, i] = ratios[k, side, i] * free_density
    return ratios


@compile_inline_kernel
def compute_log_bridge_factor(clock: float, distance: float) -> float:
    """The log density between unit bounds, plus distance^2 / (2 clock) + 1.5 log(clock)."""
    exponent, factor = wiener.compute_driftless_density(clock, 1.0, distance)
    exponent = 0.0 if clock < wiener.SERIES_SWITCH_TIME else exponent + 0.5 * distance * distance / clock
    return exponent + log(factor * clock * math.sqrt(clock))


@compile_kernel
def _compute_tail(grid: GridGeometry, bounds: Array, threshold: float, bias: float) -> Array:
    """The (upper or lower, time) residual up to a constant, once the slowest eigenfunction dominates."""
    count = len(grid.times)
    tail, growth = np.empty((2, count)), np.empty(count)
    response = previous_force = previous_clock = 0.0
    for i in range(count):
        width, clock = threshold * grid.separation[0, i], grid.clocks[i] / threshold**2
        drift = -0.5 * (bounds[0, 1, i] + bounds[1, 1, i])
        force = -0.5 * (bounds[0, 2, i] + bounds[1, 2, i]) * width**3
        # The second mode follows the force with a lag. This step is exact for a linear force.
        relaxation = SECOND_MODE_RATE * (clock - previous_clock)
        response = force + (response - previous_force) * math.exp(-relaxation)
        response += (force - previous_force) * math.expm1(-relaxation) / relaxation
        previous_force, previous_clock = force, clock
        growth[i] = grid.steps[i] * (
            -0.5 * drift * drift
            + 0.5 * FIRST_MODE_VARIANCE * width * threshold * grid.separation[2, i]
            + FORCE_GROWTH_RATE * force * response / (width * width)
        )
        asymmetry = min(max(SECOND_MODE_FLUX * response + HIGHER_MODES_FLUX * force, -0.5), 0.5)
        symmetric_part = min(abs(ODD_MODES_FLUX * force * response), 0.5)
        common = (
            -1.5 * math.log(width * clock / grid.times[i]) - width * threshold * grid.separation[1, i] / 8
        )
        for side in range(2):
            sign, distance = 1 - 2 * side, bias if side else 1 - bias
            tail[side, i] = (
                common + 0.5 * sign * drift * width + math.log1p(symmetric_part - sign * asymmetry)
            )
            tail[side, i] += 0.5 * (bounds[side, 0, i] ** 2 / grid.times[i] - distance * distance / clock)
    integral = 0.0
    for i in range(2, count):
        integral += (13 * (growth[i - 1] + growth[i]) - growth[i - 2] - growth[min(i + 1, count - 1)]) / 24
        tail[0, i] += integral
        tail[1, i] += integral
    return tail


@compile_kernel
def _compute_residuals(
    grid: GridGeometry,
    nodes: GridGeometry,
    node_positions: Array,
    threshold: float,
    amplitude: float,
    bias: float,
    start: int,
    ratios: Array,
) -> Array:
    """The (upper or lower, node) residuals of one bias, from its `ratios` h, which are overwritten."""
    bounds = _compute_bounds(nodes, threshold, amplitude, bias)
    residuals = _compute_tail(nodes, bounds, threshold, bias)
    for side in range(2):
        distance = bias if side else 1 - bias
        for i in range(start, len(grid.times)):
            ratios[side, i] = log(ratios[side, i] * grid.times[i] * INVERSE_SQRT_TWO_PI / threshold)
            ratios[side, i] -= compute_log_bridge_factor(grid.clocks[i] / threshold**2, distance)
        shift = 0.0
        for k in range(len(nodes.times)):
            position = node_positions[k]
            if position < start + STENCIL_LEAD:  # the integrals are negligible
                intercept = bounds[side, 0, k] - nodes.times[k] * bounds[side, 1, k]
                residuals[side, k] = math.log(abs(intercept) / (threshold * distance))
            elif position < len(grid.times) - STENCIL_LEAD - 1:
                value = interpolate(ratios[side], position)
                shift, residuals[side, k] = value - residuals[side, k], value
            else:
                residuals[side, k] += shift
    return residuals


def solve_residuals(
    grid: GridGeometry,
    nodes: GridGeometry,
    node_positions: Array,
    threshold: float,
    amplitude: float,
    biases: Array,
) -> Array:
    """Solve the equation on `grid`, and return the (bias, upper or lower bound, node) residuals at `nodes`.

    `node_positions` are the nodes' fractional indices in `grid`. Nodes past its end get the analytic tail.
    """
    nearest, max_speed = threshold * np.minimum(biases, 1 - biases), 3 * abs(amplitude) + 0.5 * threshold
    starts = grid.times[1:].searchsorted(
        nearest * np.minimum(nearest / START_VARIANCES, START_DISPLACEMENT / max_speed)
    )
    bounds = _compute_bounds(grid, threshold, amplitude, 0.5)
    ratios = _solve_equation(grid, bounds, threshold * (0.5 - biases), starts, *_build_corrections())
    return np.array(
        [
            _compute_residuals(grid, nodes, node_positions, threshold, amplitude, *solution)
            for solution in zip(biases, starts, ratios, strict=True)
        ]
    )
