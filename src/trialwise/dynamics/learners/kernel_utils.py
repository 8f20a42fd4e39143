"""Utilities of the compiled learner kernels."""

from collections.abc import Mapping

import numpy as np
from numba import njit
from numpy.typing import ArrayLike

from trialwise.arrays import Array

compile_kernel = njit(cache=True, error_model="numpy", fastmath={"contract"})
compile_inline_kernel = njit(cache=True, error_model="numpy", fastmath={"contract"}, forceinline=True)


def copy_contiguous(values: ArrayLike) -> Array:
    """Return a C-contiguous float copy, so that each kernel is compiled for one array type only."""
    return np.array(values, dtype=float, order="C")


@compile_inline_kernel
def get_broadcast_element(values: Array, b: int, t: int) -> float:
    """Return element (b, t) of an array that broadcasts to (batch, trial)."""
    return values[b * (values.shape[0] > 1), t * (values.shape[1] > 1)]


def allocate_outputs(
    requested: Mapping[str, int], batch_size: int, trial_count: int
) -> tuple[Array, Array, dict[str, Array]]:
    """Return the indices in `requested`, an (output, batch, trial) buffer, and its views by name."""
    output_indices = np.array(list(requested.values()), dtype=np.intp)
    buffer = np.empty((len(output_indices), batch_size, trial_count))
    return output_indices, buffer, dict(zip(requested, buffer, strict=True))
