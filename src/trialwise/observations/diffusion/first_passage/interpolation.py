"""Interpolation by the quintic through the six nearest of equally spaced nodes."""

import numpy as np
from numba import njit

from trialwise.arrays import Array

STENCIL_SIZE = 6
# The cell between nodes k and k + 1 reads the nodes from k - STENCIL_LEAD to k + STENCIL_LEAD + 1.
STENCIL_LEAD = 2
# Entry (power, node) is that coefficient of that node's Lagrange polynomial, for a cell from 0 to 1.
LAGRANGE_COEFFICIENTS = np.linalg.inv(np.vander(np.arange(STENCIL_SIZE) - STENCIL_LEAD, increasing=True))

compile_kernel = njit(cache=True, error_model="numpy", fastmath={"contract"})
compile_inline_kernel = njit(cache=True, error_model="numpy", fastmath={"contract"}, forceinline=True)


@compile_inline_kernel
def compute_stencil_weight(node: int, fraction: float) -> float:
    """The weight of the stencil's `node` at `fraction` of the cell."""
    weight = 0.0
    for power in range(STENCIL_SIZE - 1, -1, -1):
        weight = weight * fraction + LAGRANGE_COEFFICIENTS[power, node]
    return weight


@compile_inline_kernel
def interpolate(values: Array, position: float) -> float:
    """`values` at the fractional index `position`, whose stencil must lie within them."""
    cell = int(position)
    total = 0.0
    for node in range(STENCIL_SIZE):
        total += compute_stencil_weight(node, position - cell) * values[cell - STENCIL_LEAD + node]
    return total
