"""Normal tail probabilities and their means over an interval, as arithmetic that a compiler can vectorise.

All are multiples of the normal density phi, so none underflows. They derive from the mean excess
K(x) = E[Z - x | Z > x] of a standard normal Z: Phi(-x) = phi(x) / (x + K), and its integral is K times that.
"""

import math
from typing import Any

import numpy as np
from numba import njit
from numpy.polynomial import chebyshev
from scipy import special

from trialwise.single_precision import exp, log, select_by_precision

SQRT_TWO_PI = math.sqrt(2 * math.pi)
# Where the log integrand changes by less than this over an interval, closed forms cancel.
MAX_SERIES_WIDTH, MAX_SINGLE_SERIES_WIDTH = 0.05, 0.4
MIN_FACTOR = 1e-300  # replaces a difference that rounding made non-positive
# (x + c) K(x) is interpolated in (x - c) / (x + c), with this centre c and degree.
INTERPOLATION_CENTRE = 4.0
INTERPOLATION_DEGREE, SINGLE_INTERPOLATION_DEGREE = 25, 9
CONTINUED_FRACTION_LENGTH = 150

compile_vector_kernel = njit(cache=True, error_model="numpy", forceinline=True, fastmath={"contract"})


def _compute_interpolated_function(points: Any) -> Any:
    x = INTERPOLATION_CENTRE * (1 + points) / (1 - points)
    fraction = np.zeros_like(x)
    for k in range(CONTINUED_FRACTION_LENGTH, 0, -1):
        fraction = k / (x + fraction)
    direct = math.sqrt(2 / math.pi) / special.erfcx(x / math.sqrt(2)) - x
    return (x + INTERPOLATION_CENTRE) * np.where(x < 2, direct, fraction)


def _compute_coefficients(degree: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The coefficients of the odd and of the even powers, from the highest down, for an odd `degree`."""
    series = chebyshev.chebinterpolate(_compute_interpolated_function, degree)
    coefficients = chebyshev.cheb2poly(series)[::-1].tolist()
    return tuple(coefficients[::2]), tuple(coefficients[1::2])


# Odd and even powers are summed separately, which halves the chain of dependent operations.
_COEFFICIENTS = _compute_coefficients(INTERPOLATION_DEGREE)
_SINGLE_COEFFICIENTS = _compute_coefficients(SINGLE_INTERPOLATION_DEGREE)


@compile_vector_kernel
def compute_tail_ratios(z: float) -> tuple[float, float]:
    """Phi(-|z|), negated unless z > 0, and the integral of Phi up to -|z|; both over phi(z)."""
    x = abs(z)
    scale = 1 / (x + INTERPOLATION_CENTRE)
    u = (x - INTERPOLATION_CENTRE) * scale
    odd_coefficients, even_coefficients = select_by_precision(z, _SINGLE_COEFFICIENTS, _COEFFICIENTS)
    odd = even = 0.0
    for coefficient in odd_coefficients:
        odd = odd * (u * u) + coefficient
    for coefficient in even_coefficients:
        even = even * (u * u) + coefficient
    excess = (even + u * odd) * scale
    ratio = 1 / (x + excess)
    return ratio if z > 0 else -ratio, excess * ratio


@compile_vector_kernel
def is_narrow(low: float, width: float) -> bool:
    """Whether closed forms cancel for the interval from `low` to `low` + `width`."""
    return width * (1 + abs(low)) < select_by_precision(width, MAX_SINGLE_SERIES_WIDTH, MAX_SERIES_WIDTH)


@compile_vector_kernel
def average_over_interval(origin: float, gap: float, width: float) -> tuple[float, float, float, float]:
    """Means over z, which is uniform from `origin` + `gap` to `origin` + `gap` + `width`.

    Returns (c, moment, step, tail), where c is the point nearest to 0, mean((z - origin) phi(z)) is
    phi(c) moment, and mean(Phi(z)) is step + phi(c) tail.
    """
    low = origin + gap
    uses_series = is_narrow(low, width)
    high = low + (0.5 * width if uses_series else width)
    low = high if uses_series else low
    c = low if low > 0 else (high if high < 0 else 0.0)
    low_density, high_density = exp(0.5 * (c - low) * (c + low)), exp(0.5 * (c - high) * (c + high))
    low_ratio, low_integral = compute_tail_ratios(low)
    high_ratio, high_integral = compute_tail_ratios(high)
    inverse_width = 1 / width
    contains_zero = (low <= 0) & (high > 0)
    mass = low_density * low_ratio - high_density * high_ratio + (SQRT_TWO_PI if contains_zero else 0.0)
    moment = (low_density - high_density - origin * mass) * inverse_width
    tail = (high_density * high_integral - low_density * low_integral) * inverse_width
    step = high * inverse_width if contains_zero else (1.0 if low > 0 else 0.0)
    # Taylor series about the midpoint c. The derivatives of phi are Hermite polynomials times phi.
    # Powers of c alone could overflow, so they are multiplied by those of the width.
    square, product = width * width, (width * c) * (width * c)
    second = square * c * (1 / 24)
    odd_terms = second + second * (product - 3 * square) * (1 / 80)
    fourth_terms = (product - 6 * square) * product + 3 * square * square
    even_terms = 1 + (product - square) * (1 / 24) + fourth_terms * (1 / 1920)
    series_moment = (gap + 0.5 * width) * even_terms - 4 * odd_terms + 2 * second
    series_tail = -low_ratio - odd_terms
    return c, series_moment if uses_series else moment, step, series_tail if uses_series else tail


@compile_vector_kernel
def assemble_log_factor(time: float, is_winner: bool, exponent: float, factor: float) -> float:
    """`exponent` + log(`factor`) if `time` is positive. Before that the density is 0, and the survival 1."""
    value = exponent + log(MIN_FACTOR if factor < MIN_FACTOR else factor)
    return (-math.inf if is_winner else 0.0) if time <= 0 else value
