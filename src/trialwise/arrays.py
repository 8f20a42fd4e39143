"""The array types in signatures, and the memory behind large temporary arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Arrays = Mapping[str, Array]

# A (draw, trial) array of one batch takes at most 16 MB.
MAX_BATCH_CELLS = 2_000_000


def split_draws(draw_count: int, trial_count: int) -> list[Array]:
    """The draw indices of consecutive batches, so that memory does not grow as draws times trials."""
    batch_size = max(MAX_BATCH_CELLS // trial_count, 1)
    return np.split(np.arange(draw_count), range(batch_size, draw_count, batch_size))


def select_static_draw(statics: Arrays, index: int) -> dict[str, Array]:
    """Return draw `index` of each (draw,) array, with length 1. An array of length 1 serves all draws."""
    return {
        name: values if len(values) == 1 else values[index : index + 1] for name, values in statics.items()
    }


def retain_heap_pages() -> None:
    """Call before a loop over large temporary arrays, which otherwise spends half its time on page faults.

    Once glibc has freed a block this large, it keeps the pages of smaller ones for reuse.
    """
    np.empty(2**21)
