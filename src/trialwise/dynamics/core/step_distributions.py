"""Tabulated symmetric step distributions: normal and alpha-stable."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numba
import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.priors import normal_log_density

# Tables run over asinh(|x|), where the logarithm of a power-law tail is a straight line.
_TABLE_SPACING = 0.01
_TABLE_POINTS = np.sinh(np.arange(0, 20, _TABLE_SPACING))
_TAIL_SERIES_START = 10.0
_TAIL_SERIES_TERM_COUNT = 8
_FOURIER_NODE_COUNT = 300
_MIN_LOG_VALUE = -700  # the exponential underflows near -708
_MIN_TABLE_VALUE = 1e-300
_NORMAL_ALPHA_TOLERANCE = 1e-7


class TabulatedDistribution(NamedTuple):
    """A distribution that is symmetric about 0, in units of the step size: its density and P(step > x)."""

    log_densities: Array
    log_tails: Array


@numba.njit(cache=True, error_model="numpy")
def interpolate_table(table: Array, x: float) -> float:
    """Return the function whose logarithms `table` holds, at |x|."""
    position = min(math.log(abs(x) + math.sqrt(x * x + 1)) / _TABLE_SPACING, len(table) - 2)
    index = int(position)
    logarithm = table[index] + (position - index) * (table[index + 1] - table[index])
    return math.exp(logarithm) if logarithm > _MIN_LOG_VALUE else 0.0


@cache
def tabulate_normal() -> TabulatedDistribution:
    """Tabulate the standard normal distribution."""
    return TabulatedDistribution(normal_log_density(_TABLE_POINTS), special.log_ndtr(-_TABLE_POINTS))


@cache
def _build_fourier_matrices() -> tuple[Array, Array, Array]:
    """Frequencies t, and the matrices that turn a characteristic function into density and tail."""
    roots, weights = special.roots_legendre(_FOURIER_NODE_COUNT)
    u = 2.5 * (roots + 1)  # t = u^2 smooths the cusp of |t|^alpha at 0
    t = u**2
    weights = 5 * u * weights / np.pi
    phase = np.outer(math.sqrt(2) * _TABLE_POINTS[_TABLE_POINTS < _TAIL_SERIES_START], t)
    return t, np.cos(phase) * weights, np.sin(phase) * weights / t


@lru_cache(maxsize=16)
def tabulate_stable(alpha: float) -> TabulatedDistribution:
    """Tabulate the distribution with characteristic function exp(-|t / sqrt 2|^alpha), for alpha in [1, 2].

    At alpha = 2 it is the standard normal. The centre comes from Fourier inversion, and the tails from
    the series sum_k (-1)^(k+1) Gamma(alpha k) sin(pi alpha k / 2) x^(-alpha k) / (pi k!).
    """
    if alpha > 2 - _NORMAL_ALPHA_TOLERANCE:
        return tabulate_normal()
    t, cosines, sines = _build_fourier_matrices()
    characteristic = np.exp(-(t**alpha))
    tail_points = math.sqrt(2) * _TABLE_POINTS[_TABLE_POINTS >= _TAIL_SERIES_START]
    k = np.arange(1, _TAIL_SERIES_TERM_COUNT + 1)
    terms = (
        -((-1.0) ** k)
        * special.gamma(alpha * k)
        * np.sin(np.pi * alpha * k / 2)
        / (np.pi * special.factorial(k))
    )
    powers = np.cumprod(np.broadcast_to(tail_points**-alpha, (len(k), len(tail_points))), axis=0)
    density = np.concatenate([cosines @ characteristic, (terms * alpha * k) @ powers / tail_points])
    tail = np.concatenate([0.5 - sines @ characteristic, terms @ powers])
    return TabulatedDistribution(
        np.log(math.sqrt(2) * np.maximum(density, _MIN_TABLE_VALUE)),
        np.log(np.maximum(tail, _MIN_TABLE_VALUE)),
    )


def sample_stable(alpha: Array, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw from the distribution of `tabulate_stable`, by the method of Chambers, Mallows and Stuck."""
    angle = np.pi * (rng.random(shape) - 0.5)
    exponential = rng.standard_exponential(shape)
    cosine = np.cos(angle)
    factor = (np.cos((1 - alpha) * angle) / (exponential * cosine)) ** ((1 - alpha) / alpha)
    return np.sin(alpha * angle) / cosine * factor / math.sqrt(2)
