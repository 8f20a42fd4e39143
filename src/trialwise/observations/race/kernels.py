"""One accumulator's log density or log survival, for each race.

Each kernel fills `out` from blocks of decision times, winner flags and parameters. See `map_blocks`.
"""

import math

from trialwise.arrays import Array
from trialwise.observations.kernels import LOG_SQRT_TWO_PI
from trialwise.observations.race.normal_tails import (
    SQRT_TWO_PI,
    assemble_log_factor,
    average_over_interval,
    compile_vector_kernel,
    compute_tail_ratios,
    is_narrow,
)
from trialwise.single_precision import exp, log, preserve_precision

# The three-point Gauss-Legendre rule on (0, 1), as (node, weight).
GAUSS_RULE = ((0.5 - math.sqrt(0.15), 5 / 18), (0.5, 8 / 18), (0.5 + math.sqrt(0.15), 5 / 18))
# The Wald survival with a start range divides by rate * sqrt(time), and is interpolated below this value.
MIN_STANDARD_RATE = 1e-4


@compile_vector_kernel
def fill_log_normal_cdf(score: Array, out: Array) -> None:
    """log Phi(`score`)."""
    for k in range(len(out)):
        z = preserve_precision(score[k])
        log_phi, ratio = -0.5 * z * z - LOG_SQRT_TWO_PI, compute_tail_ratios(z)[0]
        out[k] = float((0.0 if z > 0 else log_phi) + log(1 - exp(log_phi) * ratio if z > 0 else -ratio))


@compile_vector_kernel
def fill_ballistic_factors(
    time: Array,
    is_winner: Array,
    rate: Array,
    distance: Array,
    start_range: Array,
    log_positive_mass: Array,
    log_negative_mass: Array,
    out: Array,
) -> None:
    """The ballistic accumulator with a spread of 1. The masses are P = Phi(rate) and 1 - P.

    The speed that covers a distance x in the time t has the standard score z = x / t - rate. With means over
    x, the density is mean((z + rate) phi(z)) / (t P), and the survival (mean(Phi(z)) - (1 - P)) / P.
    """
    for k in range(len(out)):
        inverse_time, wins = 1 / preserve_precision(time[k]), is_winner[k] != 0
        c, moment, step, tail = average_over_interval(
            -preserve_precision(rate[k]), distance[k] * inverse_time, start_range[k] * inverse_time
        )
        log_phi = -0.5 * c * c - LOG_SQRT_TWO_PI
        exponent = log_phi - log_positive_mass[k]
        is_early = c > 0
        ratio = exp(exponent if is_early else log_negative_mass[k] - log_phi)
        survival = 1 + ratio * tail if is_early else step * SQRT_TWO_PI + tail - ratio
        exponent = exponent if wins | (not is_early) else 0.0
        factor = moment * inverse_time if wins else survival
        out[k] = float(assemble_log_factor(time[k], wins, exponent, factor))


@compile_vector_kernel
def fill_lognormal_factors(
    time: Array, is_winner: Array, log_time: Array, location: Array, spread: Array, out: Array
) -> None:
    """The accumulator whose log finishing time is normal."""
    for k in range(len(out)):
        z, wins = (log_time[k] - location[k]) / spread[k], is_winner[k] != 0
        log_phi = -0.5 * z * z - LOG_SQRT_TWO_PI
        ratio = compute_tail_ratios(z)[0]
        survival = ratio if z > 0 else 1 + exp(log_phi) * ratio
        factor = 1 / (time[k] * spread[k]) if wins else survival
        out[k] = assemble_log_factor(time[k], wins, log_phi if wins | (z > 0) else 0.0, factor)


@compile_vector_kernel
def _compute_wald_survival(m: float, gap: float) -> tuple[float, float]:
    """Phi(gap - m) - exp(2 m gap) Phi(-gap - m) as (exponent, factor), for exp(exponent) * factor.

    At the time t, m is rate * sqrt(t) and `gap` is distance / sqrt(t).
    """
    z = gap - m
    log_phi = -0.5 * z * z - LOG_SQRT_TWO_PI
    tail = -compute_tail_ratios(z)[0] - compute_tail_ratios(gap + m)[0]
    never_finishes = 1 - (0.0 if gap + m > 0 else exp(2 * m * gap))
    return 0.0 if z > 0 else log_phi, never_finishes + exp(log_phi) * tail if z > 0 else tail


@compile_vector_kernel
def fill_wald_factors(time: Array, is_winner: Array, rate: Array, distance: Array, out: Array) -> None:
    """The diffusion to one bound, from a fixed start."""
    for k in range(len(out)):
        scale, wins = 1 / math.sqrt(time[k]), is_winner[k] != 0
        m, gap = rate[k] * time[k] * scale, distance[k] * scale
        exponent, survival = _compute_wald_survival(m, gap)
        exponent = -0.5 * (gap - m) ** 2 - LOG_SQRT_TWO_PI if wins else exponent
        out[k] = assemble_log_factor(time[k], wins, exponent, gap * scale * scale if wins else survival)


@compile_vector_kernel
def _integrate_wald_survival(m: float, gap: float, exponent: float) -> float:
    """An antiderivative in `gap` of `_compute_wald_survival`, over exp(`exponent`).

    With z = gap - m, it is z Phi(z) + phi(z) - (Phi(z) + exp(2 m gap) Phi(-gap - m)) / (2 m). `exponent`
    must be 0 if z is positive.
    """
    z = gap - m
    ratio, integral = compute_tail_ratios(z)
    tail = integral + (ratio - compute_tail_ratios(gap + m)[0]) / (2 * m)
    total = exp(-0.5 * z * z - LOG_SQRT_TWO_PI - exponent) * tail
    if z > 0:
        total += z - (1 + (0.0 if gap + m > 0 else exp(2 * m * gap))) / (2 * m)
    return total


@compile_vector_kernel
def _average_wald_survival(m: float, gap: float, width: float) -> tuple[float, float]:
    """The mean of `_compute_wald_survival` from `gap` to `gap` + `width`, as (exponent, factor)."""
    total = 0.0
    last = gap + width - m
    scale = -0.5 * last * last if last < 0 else 0.0
    if is_narrow(gap - m, width):
        for node, weight in GAUSS_RULE:
            exponent, factor = _compute_wald_survival(m, gap + node * width)
            total += weight * factor * exp(exponent - scale)
        return scale, total
    is_interpolated = abs(m) < MIN_STANDARD_RATE
    for side in range(2 if is_interpolated else 1):
        node = (2 * side - 1) * MIN_STANDARD_RATE if is_interpolated else m
        weight = 0.5 + 0.5 * m / node
        total += weight * (
            _integrate_wald_survival(node, gap + width, scale) - _integrate_wald_survival(node, gap, scale)
        )
    return scale, total / width


@compile_vector_kernel
def fill_wald_range_factors(
    time: Array, is_winner: Array, rate: Array, distance: Array, start_range: Array, out: Array
) -> None:
    """The diffusion to one bound, over a distance that is uniform up to `distance` + `start_range`."""
    for k in range(len(out)):
        scale, wins = 1 / math.sqrt(time[k]), is_winner[k] != 0
        m, gap, width = rate[k] * time[k] * scale, distance[k] * scale, start_range[k] * scale
        if wins:
            c, moment, _, _ = average_over_interval(-m, gap, width)
            exponent, factor = -0.5 * c * c - LOG_SQRT_TWO_PI, moment / time[k]
        else:
            exponent, factor = _average_wald_survival(m, gap, width)
        out[k] = assemble_log_factor(time[k], wins, exponent, factor)
