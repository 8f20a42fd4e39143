"""exp, log and sine as plain arithmetic, accurate to rounding.

The C library's versions are calls, which keep a loop from using the processor's vector units. NumPy has
vector versions for few processors.
"""

import math

import numpy as np
from numba import njit

from trialwise.arrays import Array
from trialwise.kernel_cache import install_cache_locator

install_cache_locator()

_inline_kernel = njit(cache=True, error_model="numpy", forceinline=True, fastmath={"contract"})

# ln 2 in two parts, of which the first can be multiplied by any exponent without rounding.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = 1.9082149292705877e-10
_ROUNDING_CONSTANT = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the lowest bits
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_LOG_SERIES = tuple(2 / k for k in range(21, 0, -2))
_SINE_SERIES = tuple(
    (-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10, -1, -1)
)
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@_inline_kernel
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@_inline_kernel
def exp(x: float) -> float:
    """0 below -708, and infinite above 709."""
    shifted = x * (1 / math.log(2)) + _ROUNDING_CONSTANT
    binary_exponent = shifted - _ROUNDING_CONSTANT
    power = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    value = power * _evaluate_polynomial(
        _EXP_SERIES, x - binary_exponent * _LN2_HIGH - binary_exponent * _LN2_LOW
    )
    return 0.0 if x < -708 else (math.inf if x > 709 else value)


@_inline_kernel
def log(x: float) -> float:
    """For x of at least 1e-307."""
    bits = np.float64(x).view(np.int64)
    binary_exponent = np.int32((bits - _SQRT_HALF_BITS) >> 52)
    mantissa = np.int64(bits - (np.int64(binary_exponent) << 52)).view(np.float64)
    z = (mantissa - 1) / (mantissa + 1)
    value = binary_exponent * math.log(2) + z * _evaluate_polynomial(_LOG_SERIES, z * z)
    return value if x < math.inf else x


@_inline_kernel
def sin_pi(x: float) -> float:
    """sin(pi x), for x from -1/2 to 1/2."""
    return x * _evaluate_polynomial(_SINE_SERIES, x * x)


@njit(cache=True, error_model="numpy")
def _fill_exp(x: Array, out: Array) -> None:
    for k in range(len(x)):
        out[k] = exp(x[k])


@njit(cache=True, error_model="numpy")
def _fill_floored_log(x: Array, out: Array) -> None:
    for k in range(len(x)):
        out[k] = 0.0 if x[k] < 1 else log(x[k])


@njit(cache=True, error_model="numpy")
def _fill_softplus(x: Array, out: Array) -> None:
    for k in range(len(x)):
        out[k] = (0.0 if x[k] < 0 else x[k]) + log(1 + exp(-abs(x[k])))


@njit(cache=True, error_model="numpy")
def _fill_log_mixture(x: Array, weights: Array, out: Array) -> None:
    for row in range(len(x)):
        weight = weights[row]
        for k in range(x.shape[1]):
            out[row, k] = log((1 - weight) * exp(700.0 if x[row, k] > 700 else x[row, k]) + weight)


def log_mixture(x: Array, weight: Array) -> Array:
    """Return log((1 - weight) exp(min(x, 700)) + weight), for `x` (batch, trial) and `weight` (batch, 1)."""
    out = np.empty((max(len(x), len(weight)), x.shape[1]))
    weights = np.maximum(weight[:, 0], np.full(len(out), 1e-300))
    _fill_log_mixture(
        np.ascontiguousarray(x if len(x) == len(out) else x.repeat(len(out), 0), float), weights, out
    )
    return out


def exp_array(x: Array) -> Array:
    """exp(x) for each element."""
    out = np.empty(np.shape(x))
    _fill_exp(np.asarray(x, dtype=float).ravel(), out.ravel())
    return out


def floored_log(x: Array) -> Array:
    """log(max(x, 1))."""
    out = np.empty(np.shape(x))
    _fill_floored_log(np.asarray(x, dtype=float).ravel(), out.ravel())
    return out


def softplus(x: Array) -> Array:
    """log(1 + exp(x)), with an absolute error near 1e-16."""
    out = np.empty(np.shape(x))
    _fill_softplus(np.asarray(x, dtype=float).ravel(), out.ravel())
    return out
