"""A volume-preserving change of variables that straightens a curved ridge."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations_with_replacement

import numpy as np

from trialwise.arrays import Array

MAX_INPUT_AXES = 5
MAX_TERMS = 70
POLYNOMIAL_DEGREES = (2, 3, 4)
MIN_GAIN = 0.03  # nats for each draw, after the penalty for the number of terms
# Far beyond the draws that it was fitted to, a polynomial of polynomials would overflow. In SDs.
MAX_COORDINATE = 12
# Added to the diagonal of the normal equations, relative to it.
REGULARIZATION = 1e-10

# The axes whose coordinates are multiplied, in ascending order.
type Monomial = tuple[int, ...]


@cache
def _list_monomials(input_count: int, degree: int) -> tuple[Monomial, ...]:
    orders = range(degree + 1)
    return tuple(axes for n in orders for axes in combinations_with_replacement(range(input_count), n))


def _merge_monomials(groups: list[tuple[Monomial, ...]]) -> dict[Monomial, int]:
    """Return the row of each distinct monomial, in the order of their last axes."""
    monomials = sorted(set[Monomial]().union(*groups), key=lambda axes: (axes[-1:], len(axes), axes))
    return {axes: row for row, axes in enumerate(monomials)}


def _fill_monomials(table: Array, rows: dict[Monomial, int], axis: int, coordinate: Array) -> None:
    """Fill the rows of the (monomial, point) `table` whose last factor is the `coordinate` of `axis`."""
    clipped = np.clip(coordinate, -MAX_COORDINATE, MAX_COORDINATE)
    for axes, row in rows.items():
        if axes and axes[-1] == axis:
            np.multiply(table[rows[axes[:-1]]], clipped, out=table[row])


def _compute_monomials(coordinates: Array, rows: dict[Monomial, int]) -> Array:
    """Return the (monomial, point) table of (axis, point) `coordinates`."""
    table = np.empty((len(rows), coordinates.shape[1]))
    table[0] = 1
    for axis, coordinate in enumerate(coordinates[:MAX_INPUT_AXES]):
        _fill_monomials(table, rows, axis, coordinate)
    return table


@dataclass(frozen=True)
class PolynomialTransform:
    """A point is `centre` + coordinates @ `axes`, whose rows are the principal axes, longest first.

    Each coordinate is shifted by a polynomial, whose (axis, monomial) `coefficients` are in the order of
    `rows`. It reads only longer axes than its own, so the map is triangular and its Jacobian is 1.
    """

    centre: Array
    axes: Array
    rows: dict[Monomial, int]
    coefficients: Array

    @cached_property
    def _inverse_axes(self) -> Array:
        return np.linalg.inv(self.axes).T

    def apply_inverse(self, points: Array) -> Array:
        table = _compute_monomials(self._inverse_axes @ (points - self.centre).T, self.rows)
        return points - (self.axes.T @ self.coefficients @ table).T

    def apply_forward(self, points: Array) -> Array:
        coordinates = self._inverse_axes @ (points - self.centre).T
        table = np.zeros((len(self.rows), len(points)))
        table[0] = 1
        for axis, coordinate in enumerate(coordinates[:MAX_INPUT_AXES]):
            coordinate += self.coefficients[axis] @ table
            _fill_monomials(table, self.rows, axis, coordinate)
        coordinates[MAX_INPUT_AXES:] += self.coefficients[MAX_INPUT_AXES:] @ table
        return self.centre + coordinates.T @ self.axes

    @staticmethod
    def fit(points: Array, weights: Array) -> PolynomialTransform | None:
        """Return the transform that straightens the weighted points, or None if they are straight."""
        effective_size, centre = 1 / np.square(weights).sum(), weights @ points
        dimension = len(centre)
        candidates = [
            (input_count, monomials)
            for input_count in range(1, min(MAX_INPUT_AXES, dimension - 1) + 1)
            for degree in POLYNOMIAL_DEGREES
            if len(monomials := _list_monomials(input_count, degree)) <= min(effective_size / 4, MAX_TERMS)
        ]
        variances, directions = np.linalg.eigh((points - centre).T * weights @ (points - centre))
        if not (candidates and variances[0] > 1e-16 * variances[-1] > 0):
            return None
        axes = (directions * np.sqrt(variances)).T[::-1]
        coordinates = np.linalg.inv(axes).T @ (points - centre).T
        rows = _merge_monomials([monomials for _, monomials in candidates])
        table = np.concatenate([_compute_monomials(coordinates, rows), coordinates]) * np.sqrt(weights)
        products = table @ table.T
        coefficients, best_gains = np.zeros((dimension, len(rows))), np.full(dimension, MIN_GAIN)
        for input_count, monomials in candidates:
            indices = [rows[axes] for axes in monomials]
            normal_matrix, targets = products[np.ix_(indices, indices)], products[indices, len(rows) :]
            solution = np.linalg.solve(normal_matrix * (1 + REGULARIZATION * np.eye(len(indices))), targets)
            residuals = np.diag(products)[len(rows) :] - (solution * targets).sum(axis=0)
            # Nats gained for each draw, less what chance would give several times over.
            gains = -0.5 * np.log(np.maximum(residuals, 1e-12)) - 2 * len(indices) / effective_size
            is_better = (gains > best_gains) & (np.arange(dimension) >= input_count)
            best_gains[is_better], coefficients[is_better] = gains[is_better], 0
            coefficients[np.ix_(is_better, indices)] = solution.T[is_better]
        used = [axes for axes, row in rows.items() if coefficients[:, row].any()]
        if not used:
            return None
        used_rows = _merge_monomials([tuple(axes[:n] for axes in used for n in range(len(axes) + 1))])
        return PolynomialTransform(centre, axes, used_rows, coefficients[:, [rows[m] for m in used_rows]])
