"""Algebra on many small matrices. The last axis is the batch, so that the inner loops vectorise."""

import numba
import numpy as np

from trialwise.arrays import Array

_BATCH_SIZE = 32


@numba.njit(cache=True, error_model="numpy")
def invert_in_place(matrices: Array) -> Array:
    """Invert (block, row, column, batch) positive definite `matrices`, by Gauss-Jordan elimination.

    Returns their (block, batch) log determinants, which are NaN for a matrix that is not positive definite.
    """
    block_count, size, _, batch_size = matrices.shape
    log_determinants = np.zeros((block_count, batch_size))
    column, scaled = np.empty((size, batch_size)), np.empty((size, batch_size))
    reciprocals = np.empty(batch_size)
    for block in range(block_count):
        # Only the lower triangle is updated, and it ends as minus the inverse.
        matrix = matrices[block]
        for pivot in range(size):
            for k in range(batch_size):
                log_determinants[block, k] += np.log(matrix[pivot, pivot, k])
                reciprocals[k] = 1 / matrix[pivot, pivot, k]
            for i in range(size):
                source = matrix[max(i, pivot), min(i, pivot)]
                for k in range(batch_size):
                    column[i, k] = source[k]
                    scaled[i, k] = source[k] * reciprocals[k]
            for i in range(size):
                for j in range(i + 1):
                    for k in range(batch_size):
                        matrix[i, j, k] -= column[i, k] * scaled[j, k]
            for i in range(size):
                target = matrix[max(i, pivot), min(i, pivot)]
                for k in range(batch_size):
                    target[k] = scaled[i, k]
            for k in range(batch_size):
                matrix[pivot, pivot, k] = -reciprocals[k]
        for i in range(size):
            for j in range(i + 1):
                for k in range(batch_size):
                    reciprocals[k] = -matrix[i, j, k]
                for k in range(batch_size):
                    matrix[i, j, k] = reciprocals[k]
                for k in range(batch_size):
                    matrix[j, i, k] = reciprocals[k]
    return log_determinants


@numba.njit(cache=True, error_model="numpy")
def sum_quadratic_products(outer: Array, inner: Array) -> Array:
    """Return the (row, column, batch) sum over blocks of outer @ inner @ outer - outer.

    Both arguments are symmetric, with the shape (block, row, column, batch).
    """
    block_count, size, _, batch_size = outer.shape
    total, row = np.zeros((size, size, batch_size)), np.empty((size, batch_size))
    for block in range(block_count):
        for i in range(size):
            for j in range(size):
                for k in range(batch_size):
                    row[j, k] = -1.0 if i == j else 0.0
                for m in range(size):
                    for k in range(batch_size):
                        row[j, k] += outer[block, i, m, k] * inner[block, m, j, k]
            for j in range(i + 1):
                for m in range(size):
                    for k in range(batch_size):
                        total[i, j, k] += row[m, k] * outer[block, m, j, k]
    for i in range(size):
        for j in range(i):
            for k in range(batch_size):
                total[j, i, k] = total[i, j, k]
    return total


def invert_matrices(matrices: Array) -> tuple[Array, Array]:
    """Return the inverses and log determinants of (batch, row, column) positive definite `matrices`."""
    count, size, _ = matrices.shape
    block_count = -(-count // _BATCH_SIZE)
    padded = np.resize(matrices, (block_count, _BATCH_SIZE, size, size)) if count % _BATCH_SIZE else matrices
    blocks = padded.reshape(block_count, _BATCH_SIZE, size, size).transpose(0, 2, 3, 1).copy()
    log_determinants = invert_in_place(blocks).ravel()
    inverses = blocks.transpose(0, 3, 1, 2).copy().reshape(block_count * _BATCH_SIZE, size, size)
    return inverses[:count], log_determinants[:count]


def symmetrize_matrices(matrices: Array) -> Array:
    return (matrices + matrices.mT) / 2


def compute_matrix_power(matrices: Array, power: float) -> Array:
    """Return a power of positive semi-definite `matrices`. Eigenvalues that rounding negated count as 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    return eigenvectors * np.maximum(eigenvalues, 0)[..., None, :] ** power @ eigenvectors.mT
