"""The forward and backward recursions, compiled.

A state is a flat block of cells in three dimensions. The first two cover only that trial's window of
nodes; the last has all nodes, padded to a multiple of `SIMD_LANES`. `windows[t]` is (low 0, width 0,
low 1, width 1) for the state before trial t, so that trial t leads from row t to row t + 1.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from trialwise.arrays import Array
from trialwise.engines.grid.simd import SIMD_LANES, build_tile_kernel
from trialwise.single_precision import FLUSH_DENORMALS, swap_float_mode

UNSCORED_TABLE, FACTORED_TABLE, DENSE_TABLE = 0, 1, 2
# Numba compiles a function again for each pattern of literals in its tuples. These constants are no literals.
ZERO, ONE = np.array([0, 1])

_multiply_wide_tile, _multiply_medium_tile, _multiply_narrow_tile = (
    build_tile_kernel(4, 3),
    build_tile_kernel(6, 2),
    build_tile_kernel(6, 1),
)
compile_kernel = njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract"})

type ArrayTriple = tuple[Array, Array, Array]


class TransitionMatrices(NamedTuple):
    """The transitions of the three dimensions.

    Attributes
    ----------
    matrices
        Each dimension's (matrix, source, target) probabilities.
    bands
        Each dimension's (matrix, start or stop, target) range of the sources that can reach a target.
    matrix_indices
        The (dimension, trial) index of the matrix that leads into each trial.
    """

    matrices: ArrayTriple
    bands: ArrayTriple
    matrix_indices: Array


class LikelihoodTables(NamedTuple):
    """The likelihood of consecutive trials.

    By its entry in `table_kinds`, a trial has none, or the product of three `pair_tables` (dimensions 01, 02
    and 12), or the part of `dense_tables` that begins at its entry in `dense_offsets`.
    """

    table_kinds: Array
    pair_tables: ArrayTriple
    dense_tables: Array
    dense_offsets: Array


@compile_kernel
def compute_bands(matrices: Array) -> Array:
    """Return one dimension's `bands`. Both ends are monotonic, so a block needs only its outer nodes'."""
    matrix_count, node_count = matrices.shape[:2]
    bands = np.empty((matrix_count, 2, node_count), np.int64)
    for matrix_index in range(matrix_count):
        first, stop = node_count, 0
        for target in range(node_count):
            for source in range(stop, node_count):
                stop = source + 1 if matrices[matrix_index, source, target] > 0 else stop
            for source in range(first - 1, -1, -1):
                first = source if matrices[matrix_index, source, node_count - 1 - target] > 0 else first
            bands[matrix_index, 1, target], bands[matrix_index, 0, node_count - 1 - target] = stop, first
    return bands


@compile_kernel
def multiply_banded(
    out: Array,
    a: Array,
    a_layout: tuple[int, int, int, int],
    b: Array,
    b_layout: tuple[int, int, int],
    shape: tuple[int, int, int, int],
    band: Array,
    band_origin: tuple[int, int],
) -> None:
    """out[n] = a[n] @ b[n] for a (batch, row, inner, column) `shape`, skipping what lies outside the band.

    `a_layout` is (offset, then the strides of batch, row and inner) and `b_layout` (offset, batch, inner).
    `band_origin` has the nodes of the first row (-1 for a band over columns) and of the first inner index.
    """
    batches, rows, inner, columns = shape
    for batch in range(batches):
        column = 0
        while column < columns:
            remaining_vectors = (columns - column) // SIMD_LANES
            tile_vectors = 3 if remaining_vectors == 3 or remaining_vectors > 4 else min(remaining_vectors, 2)
            tile_rows = 4 if tile_vectors == 3 else 6
            for row in range(0, rows, tile_rows):
                low, high = band_origin[0] + row, band_origin[0] + min(row + tile_rows, rows) - 1
                if band_origin[0] < 0:
                    low, high = column, column + tile_vectors * SIMD_LANES - 1
                extent = (
                    max(band[0, low] - band_origin[1], 0),
                    min(band[1, high] - band_origin[1], inner),
                    rows - row,
                )
                out_layout = ((batch * rows + row) * columns + column, columns)
                a_tile = (a_layout[0] + batch * a_layout[1] + row * a_layout[2], a_layout[2], a_layout[3])
                b_tile = (b_layout[0] + batch * b_layout[1] + column, b_layout[2])
                if tile_vectors == 3:
                    _multiply_wide_tile(out, out_layout, a, a_tile, b, b_tile, extent)
                elif tile_vectors == 2:
                    _multiply_medium_tile(out, out_layout, a, a_tile, b, b_tile, extent)
                else:
                    _multiply_narrow_tile(out, out_layout, a, a_tile, b, b_tile, extent)
            column += tile_vectors * SIMD_LANES


@compile_kernel
def _propagate_windowed_axes(
    state: Array, source: Array, target: Array, transitions: TransitionMatrices, t: int, scratch: Array
) -> None:
    """Apply the transition of dimension 0 into scratch[0], and then that of dimension 1 into scratch[1]."""
    last_size = transitions.matrices[2].shape[1]
    batches, columns = ONE, source[3] * last_size
    for dimension in range(2):
        matrix_index, matrices = transitions.matrix_indices[dimension, t], transitions.matrices[dimension]
        source_start, inner, target_start, rows = (
            source[2 * dimension],
            source[2 * dimension + 1],
            target[2 * dimension],
            target[2 * dimension + 1],
        )
        node_count = matrices.shape[1]
        multiply_banded(
            scratch[dimension],
            matrices.ravel(),
            ((matrix_index * node_count + source_start) * node_count + target_start, ZERO, ONE, node_count),
            state,
            (ZERO, inner * columns, columns),
            (batches, rows, inner, columns),
            transitions.bands[dimension][matrix_index],
            (target_start, source_start),
        )
        state, batches, columns = scratch[dimension], rows, last_size


@compile_kernel
def _propagate_state(
    state: Array,
    source: Array,
    target: Array,
    transitions: TransitionMatrices,
    t: int,
    scratch: Array,
    out: Array,
) -> None:
    _propagate_windowed_axes(state, source, target, transitions, t, scratch)
    matrix_index, last_size = transitions.matrix_indices[2, t], transitions.matrices[2].shape[1]
    shape = (ONE, target[1] * target[3], last_size, last_size)
    matrices, band = transitions.matrices[2].ravel(), transitions.bands[2][matrix_index]
    multiply_banded(
        out,
        scratch[1],
        (ZERO, ZERO, last_size, ONE),
        matrices,
        (matrix_index * last_size**2, ZERO, last_size),
        shape,
        band,
        (-ONE, ZERO),
    )


@compile_kernel
def _apply_likelihood(
    state: Array, window: Array, tables: LikelihoodTables, row: int, mixture_weights: Array, scratch: Array
) -> float:
    """Multiply `state` by weight * likelihood + floor, normalise it, and return the normalising sum."""
    table_01, table_02, table_12 = (
        tables.pair_tables[0][row],
        tables.pair_tables[1][row],
        tables.pair_tables[2][row].ravel(),
    )
    last_size = table_02.shape[1]
    plane_size = window[3] * last_size
    weight, floor, total = mixture_weights[0], mixture_weights[1], 0.0
    for i in range(window[1]):
        cells, subtotal = state[i * plane_size : (i + 1) * plane_size], state.dtype.type(0)
        if tables.table_kinds[row] == FACTORED_TABLE:
            outer = scratch[0]
            for j in range(0, window[3], 6):
                for k in range(0, last_size, SIMD_LANES):
                    layout = (i * table_01.shape[1] + j, 1, 0)
                    _multiply_narrow_tile(
                        outer,
                        (j * last_size + k, last_size),
                        table_01,
                        layout,
                        table_02,
                        (i * last_size + k, 0),
                        (0, 1, window[3] - j),
                    )
            for cell in range(plane_size):
                cells[cell] *= outer[cell] * table_12[cell] * weight + floor
                subtotal += cells[cell]
        else:
            dense_table = tables.dense_tables[tables.dense_offsets[row] + i * plane_size :]
            for cell in range(plane_size):
                cells[cell] *= (
                    dense_table[cell] * weight if tables.table_kinds[row] == DENSE_TABLE else 0
                ) + floor
                subtotal += cells[cell]
        total += subtotal
    scale = state.dtype.type(1 / max(total, np.finfo(state.dtype).tiny))
    for cell in range(window[1] * plane_size):
        state[cell] *= scale
    return total


@compile_kernel
def run_forward_pass(
    transitions: TransitionMatrices,
    windows: Array,
    tables: LikelihoodTables,
    mixture_weights: Array,
    first_trial: int,
    states: Array,
    offsets: Array,
    scratch: Array,
) -> Array:
    """Filter the trials from `first_trial` on, and return each one's likelihood given those before it.

    The state before the n-th of them begins at states[offsets[n]], and the one after it at the next offset.
    """
    previous_float_mode = swap_float_mode(-1, FLUSH_DENORMALS)
    totals = np.empty(len(tables.table_kinds))
    for row in range(len(totals)):
        t, state = first_trial + row, states[offsets[row + 1] :]
        _propagate_state(states[offsets[row] :], windows[t], windows[t + 1], transitions, t, scratch, state)
        totals[row] = _apply_likelihood(state, windows[t + 1], tables, row, mixture_weights[row], scratch)
    swap_float_mode(0, previous_float_mode)
    return totals


@compile_kernel
def _accumulate_marginals(
    state: Array, window: Array, sizes: tuple[int, int, int], out: Array, sums: Array
) -> None:
    """Add the state's sums along each dimension to `out`, which holds the three concatenated."""
    plane_size = window[3] * sizes[2]
    sums[:plane_size] = 0
    for i in range(window[1]):
        cells, total = state[i * plane_size : (i + 1) * plane_size], state.dtype.type(0)
        for cell in range(plane_size):
            sums[cell] += cells[cell]
            total += cells[cell]
        out[window[0] + i] = total
    last = out[sizes[0] + sizes[1] :]
    for j in range(window[3]):
        cells, total = sums[j * sizes[2] :], state.dtype.type(0)
        for k in range(sizes[2]):
            last[k] += cells[k]
            total += cells[k]
        out[sizes[0] + window[2] + j] = total


@compile_kernel
def _sample_previous_nodes(
    state: Array,
    source: Array,
    target: Array,
    transitions: TransitionMatrices,
    t: int,
    scratch: Array,
    nodes: Array,
    rng: np.random.Generator,
) -> None:
    """Replace each draw's (draw, dimension) nodes at trial t by its nodes on the trial before.

    The transitions were applied one dimension at a time, so they are sampled likewise in reverse order.
    """
    _propagate_windowed_axes(state, source, target, transitions, t, scratch)
    last_size = transitions.matrices[2].shape[1]
    for dimension in (2, 1, 0):
        cells = scratch[dimension - 1] if dimension else state
        low0, low1 = (target if dimension > 0 else source)[0], (target if dimension > 1 else source)[2]
        strides = ((target if dimension > 1 else source)[3] * last_size, last_size, 1)
        low, width = (0, last_size) if dimension == 2 else (source[2 * dimension], source[2 * dimension + 1])
        matrix, band = (
            transitions.matrices[dimension][transitions.matrix_indices[dimension, t]],
            transitions.bands[dimension][transitions.matrix_indices[dimension, t]],
        )
        cumulative, stride = np.empty(width), strides[dimension]
        for draw in range(len(nodes)):
            target_node = nodes[draw, dimension]
            cell = (nodes[draw, 0] - low0) * strides[0] + (nodes[draw, 1] - low1) * last_size + nodes[draw, 2]
            first, stop = max(band[0, target_node], low), min(band[1, target_node], low + width)
            total, cell = 0.0, cell + (first - target_node) * stride
            for k in range(max(stop - first, 0)):
                total += (
                    np.float64(cells[np.uintp(cell + k * stride)])
                    * matrix[np.uintp(first + k), np.uintp(target_node)]
                )
                cumulative[k] = total
            total *= rng.random()
            sampled_node = first
            for k in range(max(stop - first - 1, 0)):
                sampled_node += cumulative[k] <= total
            nodes[draw, dimension] = min(sampled_node, low + width - 1)


@compile_kernel
def run_backward_pass(
    transitions: TransitionMatrices,
    reverse_transitions: TransitionMatrices,
    windows: Array,
    tables: LikelihoodTables,
    mixture_weights: Array,
    first_trial: int,
    states: Array,
    offsets: Array,
    scratch: Array,
    marginals: Array,
    paths: Array,
    rng: np.random.Generator,
) -> None:
    """Smooth the trials whose states `run_forward_pass` stored, and fill in `marginals` and `paths`.

    scratch[2] holds the backward message. `marginals` is (filtered or smoothed, trial, node), and the
    smoothed ones are not normalised. `paths` is (trial, draw, dimension), with one trial after the last.
    """
    previous_float_mode = swap_float_mode(-1, FLUSH_DENORMALS)
    sizes = (
        transitions.matrices[0].shape[1],
        transitions.matrices[1].shape[1],
        transitions.matrices[2].shape[1],
    )
    backward_message, product = scratch[2], scratch[0]
    for row in range(len(tables.table_kinds) - 1, -1, -1):
        t, state = first_trial + row, states[offsets[row + 1] :]
        window = windows[t + 1]
        if paths.shape[1]:
            for draw in range(paths.shape[1]):
                for dimension in range(3):
                    paths[t, draw, dimension] = paths[t + 1, draw, dimension]
            _sample_previous_nodes(state, window, windows[t + 2], transitions, t + 1, scratch, paths[t], rng)
        _propagate_state(
            backward_message, windows[t + 2], window, reverse_transitions, t + 1, scratch, backward_message
        )
        for cell in range(window[1] * window[3] * sizes[2]):
            product[cell] = state[cell] * backward_message[cell]
        _accumulate_marginals(state, window, sizes, marginals[0, t], scratch[1])
        _accumulate_marginals(product, window, sizes, marginals[1, t], scratch[1])
        _apply_likelihood(backward_message, window, tables, row, mixture_weights[row], scratch)
    swap_float_mode(0, previous_float_mode)
