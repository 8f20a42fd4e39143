"""The compiled steps from parameters on the grid's nodes to likelihood tables."""

import numpy as np
from numba import njit

from trialwise.arrays import Array
from trialwise.single_precision import exp, preserve_precision

# Added to the length of a scratch row, so that the rows of one column do not share a cache set.
ROW_PADDING = 17

compile_kernel = njit(cache=True, error_model="numpy", fastmath={"contract"})


@compile_kernel
def fill_windows(table: Array, starts: Array, rows: Array, out: Array) -> None:
    """Set out[i, j, k, n] to table[starts[n, 0] + i, starts[n, 1] + j, k, rows[n]], with clipped indices."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                for n in range(out.shape[3]):
                    out[i, j, k, n] = table[
                        np.uintp(min(starts[n, 0] + i, table.shape[0] - 1)),
                        np.uintp(min(starts[n, 1] + j, table.shape[1] - 1)),
                        np.uintp(min(k, table.shape[2] - 1)),
                        np.uintp(min(rows[n], table.shape[3] - 1)),
                    ]


@compile_kernel
def fill_scaled_tables(log_tables: Array, peaks: Array, layouts: Array, out: Array) -> None:
    """Write exp(`log_tables` - `peaks`) to `out`, for (row, column, trial) tables and (trial,) peaks.

    Each trial's entry in `layouts` has its table's offset in the flat `out`, its row stride there, and the
    numbers of rows and columns to write.
    """
    row_count, column_count, trial_count = log_tables.shape
    scratch = np.empty((column_count, trial_count + ROW_PADDING), out.dtype)
    for row in range(row_count):
        for column in range(column_count):
            for trial in range(trial_count):
                difference = out.dtype.type(log_tables[row, column, trial] - peaks[trial])
                scratch[column, trial] = float(exp(preserve_precision(difference)))
        for trial in range(trial_count):
            offset = layouts[trial, 0] + row * layouts[trial, 1]
            for column in range(layouts[trial, 3] if row < layouts[trial, 2] else 0):
                out[np.uintp(offset + column)] = scratch[column, trial]
