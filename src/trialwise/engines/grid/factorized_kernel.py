"""The recursion of `factorized_filter`, compiled."""

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.grid.kernels import (
    DENSE_TABLE,
    FACTORED_TABLE,
    ONE,
    ZERO,
    LikelihoodTables,
    TransitionMatrices,
    compile_kernel,
    multiply_banded,
)
from trialwise.single_precision import FLUSH_DENORMALS, swap_float_mode


@compile_kernel
def _multiply_matrices(
    out: Array, a: Array, a_strides: tuple[int, int], b: Array, shape: tuple[int, int, int], band: Array
) -> None:
    """out = a @ b for flat arrays with a (row, inner, column) `shape`. `band` must cover every index."""
    rows, inner, columns = shape
    a_layout, b_layout = (ZERO, ZERO, a_strides[0], a_strides[1]), (ZERO, ZERO, columns)
    multiply_banded(out, a, a_layout, b, b_layout, (ONE, rows, inner, columns), band, (ZERO, ZERO))


@compile_kernel
def _normalize_update(state: Array, likelihood: Array, weight: float, floor: float) -> float:
    """Multiply `state` by weight * likelihood + floor, normalise it, and return the normalising sum."""
    total = state.dtype.type(0)
    for cell in range(len(state)):
        state[cell] *= likelihood[cell] * weight + floor
        total += state[cell]
    scale = state.dtype.type(1 / max(total, np.finfo(state.dtype).tiny))
    for cell in range(len(state)):
        state[cell] *= scale
    return total


@compile_kernel
def run_factorized_pass(
    transitions: TransitionMatrices,
    tables: LikelihoodTables,
    mixture_weights: Array,
    first_trial: int,
    marginal: Array,
    joint: Array,
    full_band: Array,
    scratch: Array,
    totals: Array,
) -> None:
    """Filter the trials from `first_trial` on, and write each one's likelihood given those before it.

    The state is the first path's `marginal` times the flat `joint` distribution of the other two.
    """
    previous_float_mode = swap_float_mode(-1, FLUSH_DENORMALS)
    first_matrices, second_matrices, last_matrices = transitions.matrices
    first, second, last = first_matrices.shape[1], second_matrices.shape[1], last_matrices.shape[1]
    plane_size, zero = second * last, joint.dtype.type(0)
    joint_likelihood, marginal_likelihood = scratch[0], scratch[0][plane_size:]
    weighted, product = scratch[1], scratch[2]
    for row in range(len(totals)):
        t = first_trial + row
        first_matrix = first_matrices[transitions.matrix_indices[0, t]]
        for target in range(first):
            product[target] = 0
        for i in range(first):
            for target in range(first):
                product[target] += marginal[i] * first_matrix[i, target]
        for i in range(first):
            marginal[i], marginal_likelihood[i] = product[i], 0
        second_matrix = second_matrices[transitions.matrix_indices[1, t]].ravel()
        last_matrix = last_matrices[transitions.matrix_indices[2, t]].ravel()
        _multiply_matrices(product, second_matrix, (ONE, second), joint, (second, second, last), full_band)
        _multiply_matrices(joint, product, (last, ONE), last_matrix, (second, last, last), full_band)
        # Each factor of the state needs the likelihood averaged over the other factor.
        if tables.table_kinds[row] == FACTORED_TABLE:
            pair_01 = tables.pair_tables[0][row].ravel()
            pair_02 = tables.pair_tables[1][row].ravel()
            pair_12 = tables.pair_tables[2][row].ravel()
            for cell in range(plane_size):
                weighted[cell] = joint[cell] * pair_12[cell]
            _multiply_matrices(product, pair_01, (second, ONE), weighted, (first, second, last), full_band)
            for i in range(first):
                subtotal, probability = zero, marginal[i]
                for k in range(last):
                    index = np.uintp(i * last + k)
                    subtotal += product[index] * pair_02[index]
                    weighted[index] = probability * pair_02[index]
                marginal_likelihood[i] = subtotal
            _multiply_matrices(product, pair_01, (ONE, second), weighted, (second, first, last), full_band)
            for cell in range(plane_size):
                joint_likelihood[cell] = product[cell] * pair_12[cell]
        else:
            for cell in range(plane_size):
                joint_likelihood[cell] = 0
            for i in range(first if tables.table_kinds[row] == DENSE_TABLE else 0):
                plane = tables.dense_tables[tables.dense_offsets[row] + i * plane_size :]
                subtotal, probability = zero, marginal[i]
                for cell in range(plane_size):
                    subtotal += joint[cell] * plane[cell]
                    joint_likelihood[cell] += probability * plane[cell]
                marginal_likelihood[i] = subtotal
        weight, floor = mixture_weights[row, 0], mixture_weights[row, 1]
        _normalize_update(marginal, marginal_likelihood, weight, floor)
        totals[row] = _normalize_update(joint, joint_likelihood, weight, floor)
    swap_float_mode(0, previous_float_mode)
