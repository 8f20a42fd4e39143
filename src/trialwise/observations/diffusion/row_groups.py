"""Grouping the elements of a batch by their parameters, so that each group can share one table over time."""

import numpy as np
from numba import njit
from numpy.typing import ArrayLike

from trialwise.arrays import Array

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@njit(cache=True)
def index_distinct_rows(parameters: Array) -> tuple[Array, Array]:
    """For (parameter, element) values, return each distinct row's first element, and each element's row."""
    bits, count = parameters.view(np.uint64), parameters.shape[1]
    slot_bits = 1
    while 1 << slot_bits < 2 * count:
        slot_bits += 1
    slots = np.zeros(1 << slot_bits, np.int32)  # 1 + the first element of a row
    firsts, row_indices = np.empty(count, np.int32), np.empty(count, np.int32)
    row_count = 0
    for element in range(count):
        digest = np.uint64(0)
        for k in range(len(bits)):
            digest = (digest ^ bits[k, element] ^ (digest >> np.uint64(32))) * HASH_MULTIPLIER
        slot = np.int64(digest >> np.uint64(64 - slot_bits))
        while slots[slot]:
            first, is_equal = np.uintp(slots[slot] - 1), True
            for k in range(len(bits)):
                is_equal &= bits[k, element] == bits[k, first]
            if is_equal:
                row_indices[element] = row_indices[first]
                break
            slot = (slot + 1) & (len(slots) - 1)
        else:
            slots[slot], firsts[row_count], row_indices[element] = element + 1, element, row_count
            row_count += 1
    return firsts[:row_count], row_indices


@njit(cache=True)
def link_elements(group_indices: Array, group_count: int) -> tuple[Array, Array]:
    """Return each group's first element, and each element's successor in its group; -1 for none."""
    firsts, successors = np.empty(group_count, np.int32), np.empty(len(group_indices), np.int32)
    for group in range(group_count):
        firsts[group] = -1
    for element in range(len(group_indices) - 1, -1, -1):
        index = np.uintp(group_indices[element])
        successors[element], firsts[index] = firsts[index], element
    return firsts, successors


def stack_arrays(*arrays: ArrayLike) -> Array:
    """Broadcast `arrays` against each other, and stack them as floats along a new first axis."""
    stacked = np.empty((len(arrays), *np.broadcast(*arrays).shape))
    for index, array in enumerate(arrays):
        stacked[index] = array
    return stacked
