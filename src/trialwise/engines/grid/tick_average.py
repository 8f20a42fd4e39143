"""The average over a clock's tick of likelihood tables that factor into pairs of paths."""

from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.grid.simd import SIMD_LANES, build_tile_kernel
from trialwise.engines.grid.table_kernels import compile_kernel
from trialwise.single_precision import FLUSH_DENORMALS, swap_float_mode

TILE_ROWS = 6
_multiply_tile = build_tile_kernel(TILE_ROWS, 1)


@dataclass(frozen=True)
class TickTables:
    """The likelihood of some trials at each quadrature node of their ticks.

    Attributes
    ----------
    pair_tables
        (node, trial, *2 dimensions) tables over the dimensions 01, 02 and 12, with a peak of 1.
    log_weights
        The (node, trial) logarithms of the factors on their products.
    log_ceilings
        The (trial,) logarithms of the caps on the averages.
    """

    pair_tables: tuple[Array, Array, Array]
    log_weights: Array
    log_ceilings: Array

    def write_average(self, widths: Array, out: Array) -> Array:
        """Write consecutive dense tables, cut to the (trial, 2) `widths`. Return their log scales."""
        log_scale = self.log_weights.max(axis=0)
        weights = np.exp(self.log_weights - log_scale)
        # No sum exceeds the number of nodes, and a larger ceiling could overflow.
        ceilings = np.exp(np.minimum(self.log_ceilings - log_scale, np.log(len(weights))))
        out.fill(0)
        _add_products(self.pair_tables, weights.astype(out.dtype), ceilings.astype(out.dtype), widths, out)
        return log_scale


@compile_kernel
def _add_products(
    pair_tables: tuple[Array, Array, Array], weights: Array, ceilings: Array, widths: Array, out: Array
) -> None:
    """Sum the products of the pair tables over the nodes, without a logarithm for each cell."""
    previous_float_mode = swap_float_mode(-1, FLUSH_DENORMALS)
    tables_01, tables_02, tables_12 = pair_tables[0].ravel(), pair_tables[1].ravel(), pair_tables[2].ravel()
    node_count, trial_count, first_size, second_size = pair_tables[0].shape
    last_size = pair_tables[1].shape[3]
    outer, offset = np.empty(second_size * last_size, out.dtype), 0
    for trial in range(trial_count):
        width, ceiling = widths[trial, 1], ceilings[trial]
        for i in range(widths[trial, 0]):
            for node in range(node_count):
                row = (node * trial_count + trial) * first_size + i
                for j in range(0, width, TILE_ROWS):
                    for k in range(0, last_size, SIMD_LANES):
                        layout_01, layout_02 = (row * second_size + j, 1, 0), (row * last_size + k, 0)
                        out_layout, extent = (j * last_size + k, last_size), (0, 1, width - j)
                        _multiply_tile(outer, out_layout, tables_01, layout_01, tables_02, layout_02, extent)
                start, weight = (node * trial_count + trial) * len(outer), weights[node, trial]
                for cell in range(width * last_size):
                    index = np.uintp(offset + cell)
                    total = out[index] + weight * outer[cell] * tables_12[np.uintp(start + cell)]
                    out[index] = ceiling if total > ceiling else total
            offset += width * last_size
    swap_float_mode(0, previous_float_mode)
