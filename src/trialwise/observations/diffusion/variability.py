"""The diffusion model when drift, start and non-decision time vary from trial to trial.

The drift is Normal(v, eta). Averaging over it replaces exp(v x - v^2 t / 2), for a start at a distance x from
the bound that is reached, by

    exp((eta^2 x^2 + 2 v x - v^2 t) / (2 (1 + eta^2 t))) / sqrt(1 + eta^2 t).

The start and the non-decision time are uniform, and are integrated by Gauss-Legendre rules. Fixed rules fail
at the leading edge, where the integrand is a spike at one corner. So each rule covers only the interval that
has mass, and its order follows from the range of the log integrand there.
"""

import math

import numpy as np

from trialwise.arrays import Array
from trialwise.observations.diffusion import wiener
from trialwise.observations.kernels import (
    LEGENDRE_NODES,
    LEGENDRE_WEIGHTS,
    compile_inline_kernel,
    compile_ufunc,
)
from trialwise.single_precision import exp

CUTOFF_NATS = 16.0  # nats below its peak at which an integrand is cut off
TAIL_TOLERANCE = 1e-7  # the fraction of an integral over time that may be truncated
MAX_LOG_TIME_STEP = 3.0  # the longest interval of log time under one rule
MAX_LOG_RATIO = 50.0  # nats between a node and the estimated peak
STEP_GROWTH_FACTOR = 1.5  # of the nats that one step in log time may span


@compile_inline_kernel
def _choose_quadrature_order(log_range: float) -> int:
    """The number of nodes that gives six digits for an integrand whose logarithm spans `log_range`."""
    order = 2.3 + 1.7 * math.sqrt(log_range)
    return int(order) if order < len(LEGENDRE_NODES) - 1 else len(LEGENDRE_NODES) - 1


@compile_inline_kernel
def locate_starts(
    t: float, v: float, eta: float, a: float, near: float, far: float
) -> tuple[float, float, int, float, float]:
    """The rule for `integrate_over_starts`, whose integrand is close to a normal density.

    Returns the start and the width of its interval, its order, the logarithm of the integrand's approximate
    peak, and the factor of its sum.
    """
    inflation = 1 + eta * eta * t
    centre = v * t / a
    variance = t * inflation / (a * a)
    peak = min(max(centre, near), far)
    radius = math.sqrt((peak - centre) ** 2 + 2 * CUTOFF_NATS * variance)
    low, high = max(near, min(centre - radius, peak)), min(far, max(centre + radius, peak))
    width = high - low
    order = 1
    covered_fraction = 1.0
    if width > 0:
        covered_fraction = width / (far - near)
        slope = (max(high - centre, centre - low) + width) / variance + 3
        reflection_slope = 2 * a * a / t  # the slope of the term that the other bound reflects
        if reflection_slope * (1 - high) < CUTOFF_NATS / 2:
            slope += reflection_slope
        order = _choose_quadrature_order(width * slope)
    # At late times the series has no normal factor, and the drift alone locates the mass.
    log_peak = -0.5 * (peak - centre) ** 2 / variance - wiener.HALF_PI_SQUARED * t / (a * a)
    return low, width, order, log_peak, covered_fraction / math.sqrt(inflation)


@compile_inline_kernel
def compute_start_integrand(
    t: float, v: float, eta: float, a: float, w: float, log_peak: float, is_early: bool
) -> float:
    """The density at decision time t from the distance w * a, times sqrt(1 + eta^2 t) / exp(`log_peak`)."""
    exponent, factor = wiener.sum_driftless_series(t, a, w, is_early)
    x = w * a
    exponent += (x * (eta * eta * x + 2 * v) - v * v * t) * (0.5 / (1 + eta * eta * t))
    # The difference is a few nats, unless both are so large that it is rounding error.
    exponent -= log_peak
    exponent = -MAX_LOG_RATIO if exponent < -MAX_LOG_RATIO else exponent
    return factor * exp(MAX_LOG_RATIO if exponent > MAX_LOG_RATIO else exponent)


@compile_inline_kernel
def integrate_over_starts(
    t: float, v: float, eta: float, a: float, near: float, far: float
) -> tuple[float, float]:
    """The density at decision time t, averaged over starts at distances from near * a to far * a.

    It is exp(exponent) * factor.
    """
    low, width, order, log_peak, scale = locate_starts(t, v, eta, a, near, far)
    total, is_early = 0.0, t < wiener.SERIES_SWITCH_TIME * a * a
    for i in range(order):
        w = low + width * LEGENDRE_NODES[order, i]
        total += LEGENDRE_WEIGHTS[order, i] * compute_start_integrand(t, v, eta, a, w, log_peak, is_early)
    return log_peak, max(total, 0.0) * scale


@compile_inline_kernel
def _bound_log_density_slope(t: float, v: float, eta: float, a: float, near: float, far: float) -> float:
    """A bound on the slope and on the curvature of the log density, against log time."""
    inflation = 1 + eta * eta * t
    x = min(max(abs(v) * t + 2 * math.sqrt(t * inflation), near * a), far * a)
    return 0.5 * (x * x / t + v * v * t) / inflation + wiener.HALF_PI_SQUARED * t / (a * a) + 1


@compile_inline_kernel
def _integrate_over_times(
    t: float, span: float, ramp: float, v: float, eta: float, a: float, near: float, far: float
) -> float:
    """The log integral of the density from t to t * exp(span), in steps of log time.

    It stops when the remainder is negligible. The integrand at time u is weighted by 1 + ramp * (u - t).
    """
    origin = t
    direction = math.copysign(1.0, span)
    remaining_span = abs(span)
    log_peak = -math.inf
    total = value = 0.0
    step_nats = CUTOFF_NATS + 2
    steepness = _bound_log_density_slope(t, v, eta, a, near, far)
    while remaining_span > 0:
        step = min(remaining_span, MAX_LOG_TIME_STEP, math.log1p(step_nats / steepness))
        end = t * math.exp(direction * step)
        previous_steepness = steepness
        steepness = _bound_log_density_slope(end, v, eta, a, near, far)
        order = _choose_quadrature_order(step * (0.5 * (previous_steepness + steepness) + 3 * step))
        for i in range(order):
            u = t * math.exp(direction * step * LEGENDRE_NODES[order, i])
            exponent, value = integrate_over_starts(u, v, eta, a, near, far)
            value *= u * (1 + ramp * (u - origin))
            if exponent > log_peak:
                total *= math.exp(log_peak - exponent)
                log_peak = exponent
            else:
                value *= math.exp(exponent - log_peak)
            total += step * LEGENDRE_WEIGHTS[order, i] * value
        if not value > TAIL_TOLERANCE * total * steepness:
            break
        t = end
        remaining_span -= step
        step_nats *= STEP_GROWTH_FACTOR
    return log_peak + math.log(total)


@compile_inline_kernel
def _compute_integration_ranges(
    time: float, w: float, tau: float, w_range: float, tau_range: float
) -> tuple[float, ...]:
    """The nearest and farthest start, the longest decision time, and the width of the times' range."""
    min_tau = max(tau - 0.5 * tau_range, 0.0)
    width = min(tau_range, tau + 0.5 * tau_range)
    return max(w - 0.5 * w_range, 0.0), min(w + 0.5 * w_range, 1.0), time - min_tau, width


@compile_inline_kernel
def _compute_log_time_span(t: float, width: float) -> float:
    return math.log1p(-width / t) if width < t else -math.inf


@compile_ufunc
def log_density(
    rt: float, v: float, a: float, w: float, tau: float, eta: float, w_range: float, tau_range: float
) -> float:
    """The log density of `rt`. v points at the bound that was reached, at the mean distance w * a."""
    near, far, t, width = _compute_integration_ranges(rt, w, tau, w_range, tau_range)
    if t <= 0 or a <= 0 or far <= 0 or near >= 1:
        return -math.inf
    if width > 0:
        span = _compute_log_time_span(t, width)
        return _integrate_over_times(t, span, 0.0, v, eta, a, near, far) - math.log(width)
    exponent, factor = integrate_over_starts(t, v, eta, a, near, far)
    return exponent + math.log(factor)


@compile_ufunc
def compute_boundary_log_survival(
    deadline: float, v: float, a: float, w: float, tau: float, eta: float, w_range: float, tau_range: float
) -> float:
    """The log probability of reaching one bound after the deadline; infinite if no time has passed."""
    near, far, t, width = _compute_integration_ranges(deadline, w, tau, w_range, tau_range)
    if t <= 0:
        return math.inf
    if a <= 0 or far <= 0 or near >= 1:
        return -math.inf
    log_mass = _integrate_over_times(t, math.inf, 0.0, v, eta, a, near, far)
    if width > 0:  # shorter decisions pass the deadline at the longer non-decision times
        span = _compute_log_time_span(t, width)
        log_mass = np.logaddexp(log_mass, _integrate_over_times(t, span, 1 / width, v, eta, a, near, far))
    return log_mass


def log_survival(deadline: float, v: Array, a: Array, bias: Array, tau: Array, *spreads: Array) -> Array:
    """log P(rt > deadline). `spreads` are eta and the widths of the bias and non-decision time."""
    upper = compute_boundary_log_survival(deadline, v, a, 1 - bias, tau, *spreads)
    lower = compute_boundary_log_survival(deadline, -v, a, bias, tau, *spreads)
    return np.minimum(np.logaddexp(upper, lower), 0.0)


def sample(
    rng: np.random.Generator, v: Array, a: Array, bias: Array, tau: Array, *spreads: Array
) -> dict[str, Array]:
    """Draw "response" and "rt". `spreads` are eta and the widths of the bias and non-decision time."""
    eta, bias_range, tau_range = spreads
    shape = np.broadcast(v, a, bias, tau, *spreads).shape

    def sample_uniform(centre: Array, width: Array, maximum: float) -> Array:
        low, high = np.maximum(centre - 0.5 * width, 0.0), np.minimum(centre + 0.5 * width, maximum)
        return low + (high - low) * rng.random(shape)

    drift = v + eta * rng.standard_normal(shape)
    return wiener.sample(
        rng, drift, a, sample_uniform(bias, bias_range, 1.0), sample_uniform(tau, tau_range, math.inf)
    )
