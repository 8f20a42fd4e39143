"""Subspaces of the pooling coordinates, each given by (coordinate, direction) columns that span it."""

import numpy as np
from scipy import linalg

from trialwise.arrays import Array

# A smaller relative size is rounding error.
TOLERANCE = 1e-6


def orthonormalize(directions: Array) -> Array:
    """Return an orthonormal basis of the span of `directions`, whose columns have lengths near 1 or 0."""
    if not directions.size:
        return directions[:, :0]
    vectors, lengths, _ = linalg.svd(directions, full_matrices=False)
    return vectors[:, lengths > TOLERANCE]


def remove_span(directions: Array, other: Array) -> Array:
    """Return an orthonormal basis of the projection of `directions` onto the complement of `other`."""
    basis = orthonormalize(other)
    return orthonormalize(directions - basis @ (basis.T @ directions))


def is_in_span(directions: Array, other: Array) -> bool:
    """Return whether the span of `other` contains `directions`."""
    return not remove_span(directions, other).shape[1]


def split_axes(directions: Array) -> tuple[Array, Array]:
    """Return the indices of the coordinate axes in the span of `directions`, and a basis of the remainder.

    That basis is orthogonal, and scaled so that its largest row has length 1, as an axis has.
    """
    basis = orthonormalize(directions)
    axes = np.flatnonzero(np.square(basis).sum(axis=1) > 1 - TOLERANCE**2 * 100)
    remainder = remove_span(basis, np.eye(len(basis))[:, axes])
    remainder = np.where(np.abs(remainder) > TOLERANCE, remainder, 0.0)
    return axes, remainder / np.linalg.norm(remainder, axis=1).max() if remainder.size else remainder


def find_nonzero_rows(matrix: Array) -> Array:
    """Return the (row,) mask of the rows of `matrix` that are not rounding error, for entries near 1."""
    return (np.abs(matrix) > TOLERANCE).any(axis=1)
