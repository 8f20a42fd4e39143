"""Numba helpers, quadrature rules and normal tail probabilities that the compiled densities share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, vectorize
from numpy.typing import ArrayLike
from scipy import special

from trialwise.arrays import Array, Arrays

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
SQRT_HALF = math.sqrt(0.5)
BLOCK_BYTES = 2**15  # the blocks of all arguments fit in the second-level cache
MAX_LEGENDRE_ORDER = 48
# The standard scores below which Phi, and a difference of two Phi, are computed on the log scale.
NDTR_ASYMPTOTIC_SCORE = -35.0
MASS_ASYMPTOTIC_SCORE = -25.0

compile_inline_kernel = njit(cache=True, error_model="numpy", forceinline=True)


def _build_legendre_rules(max_order: int) -> tuple[Array, Array]:
    """Gauss-Legendre rules on (0, 1). Row n holds the rule with n nodes."""
    nodes, weights = np.zeros((2, max_order + 1, max_order))
    for order in range(1, max_order + 1):
        nodes[order, :order], weights[order, :order] = special.roots_sh_legendre(order)
    return nodes, weights


LEGENDRE_NODES, LEGENDRE_WEIGHTS = _build_legendre_rules(MAX_LEGENDRE_ORDER)


def compile_ufunc(function: Callable[..., float]) -> Callable[..., Array]:
    """Wrap a scalar `function` as a float64 ufunc that is compiled on first use."""
    ufunc = vectorize(cache=True)(function)

    def call_ufunc(*arguments: ArrayLike) -> Array:
        # The compiler may evaluate a branch that is not taken, and raise its floating-point flags.
        with np.errstate(all="ignore"):
            return ufunc(*(np.asarray(argument, dtype=float) for argument in arguments))

    return call_ufunc


def get_precision(parameters: Arrays) -> type:
    """Return float32 if all `parameters` have that type, and otherwise float64."""
    is_single = all(getattr(values, "dtype", None) == np.float32 for values in parameters.values())
    return np.float32 if is_single else np.float64


def map_blocks(kernel: Callable[..., None], *arguments: ArrayLike, dtype: type = np.float64) -> Array:
    """Broadcast the arguments, and call `kernel(*blocks, out)` on contiguous blocks of them, as `dtype`.

    A ufunc's loop has arbitrary strides, which keeps the compiler from vectorising it.
    """
    operands: list[Any] = [*(np.asarray(argument, dtype) for argument in arguments), None]
    operand_flags: list[Any] = [["readonly", "contig"] for _ in arguments]
    operand_flags.append(["writeonly", "allocate", "contig"])
    flags: list[Any] = ["external_loop", "buffered", "zerosize_ok"]
    block_size = BLOCK_BYTES // operands[0].itemsize
    with np.nditer(operands, flags, operand_flags, order="C", buffersize=block_size) as blocks:
        for block in blocks:
            kernel(*block)
        return blocks.operands[-1]


@compile_inline_kernel
def log_ndtr(x: float) -> float:
    """log Phi(x), by the asymptotic series where Phi would underflow."""
    if x > NDTR_ASYMPTOTIC_SCORE:
        return math.log(0.5 * math.erfc(-x * SQRT_HALF))
    r = 1 / (x * x)
    series = 1 - r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r * (1 - 9 * r))))
    return -0.5 * x * x - LOG_SQRT_TWO_PI + math.log(series / -x)


@compile_inline_kernel
def log_normal_mass(low: float, high: float) -> float:
    """log(Phi(high) - Phi(low)), computed in the nearer tail."""
    if low > -high:
        low, high = -high, -low
    if high > MASS_ASYMPTOTIC_SCORE:
        return math.log(0.5 * (math.erfc(-high * SQRT_HALF) - math.erfc(-low * SQRT_HALF)))
    upper = log_ndtr(high)
    return upper + math.log(-math.expm1(log_ndtr(low) - upper))
