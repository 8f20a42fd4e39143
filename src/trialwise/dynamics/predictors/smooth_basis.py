"""The basis of `s(column)`: Legendre polynomials on the column's range, scaled by a roughness penalty.

With the range mapped to [-1, 1], they are the eigenfunctions of the penalty ∫ (1 - u²)² f''(u)² du, with the
eigenvalues (k - 1) k (k + 1) (k + 2). Its null space is the straight line. The weight relaxes the penalty
towards both ends, so a small basis follows the steep start of a practice curve.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np

from trialwise.arrays import Array

SMOOTH_FUNCTION = "s"
DEFAULT_BASIS_SIZE = 12
MAX_BASIS_SIZE = 30
_MIN_BASIS_SIZE = 2
# The sum of the reciprocal eigenvalues over all degrees from 2.
_RECIPROCAL_EIGENVALUE_SUM = 1 / 18


@dataclass(frozen=True)
class SmoothBasis:
    """The polynomials of degree 1 to `size`, for a covariate that ranges from `low` to `high`."""

    low: float
    high: float
    size: int

    def evaluate(self, values: Array) -> Array:
        """Return the (value, degree) basis. Each column has mean 0 over the range.

        The linear column rises by 1 over the range. With independent Normal(0, σ) coefficients, the sum of
        the other columns has a root mean square of about σ. They are constant outside the range.
        """
        positions = (2 * values - self.low - self.high) / (self.high - self.low)
        degrees = np.arange(2, self.size + 1)
        eigenvalues = (degrees - 1) * degrees * (degrees + 1) * (degrees + 2)
        scales = np.sqrt((2 * degrees + 1) / eigenvalues / _RECIPROCAL_EIGENVALUE_SUM)
        polynomials = np.polynomial.legendre.legvander(np.clip(positions, -1, 1), self.size)
        return np.column_stack([positions / 2, polynomials[:, 2:] * scales])


def _encode_smooth(data: Any, k: int = DEFAULT_BASIS_SIZE, _state: Any = None) -> dict[int, Array]:
    """Evaluate `s(data, k)`. The first call stores the fields of its `SmoothBasis` in `_state`."""
    if not (isinstance(k, Integral) and _MIN_BASIS_SIZE <= k <= MAX_BASIS_SIZE):
        raise ValueError(f"k must be an integer from {_MIN_BASIS_SIZE} to {MAX_BASIS_SIZE}; got {k!r}.")
    values = np.asarray(data)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise ValueError("s() needs one numeric column. For one curve per level, write s(trial) * column.")
    values = np.where(np.isfinite(values), values, np.nan)
    if not _state:
        distinct_values = np.unique(values[~np.isnan(values)])
        if len(distinct_values) <= _MIN_BASIS_SIZE:
            raise ValueError(
                f"s() needs at least {_MIN_BASIS_SIZE + 1} distinct values, and its column has "
                f"{len(distinct_values)}. Use the column without s()."
            )
        size = min(int(k), len(distinct_values) - 1)
        _state.update(low=float(distinct_values[0]), high=float(distinct_values[-1]), size=size)
    return dict(enumerate(SmoothBasis(**_state).evaluate(values).T, start=1))


@cache
def get_formula_context() -> dict[str, Callable[..., Any]]:
    """Return the functions that formulas may call in addition to formulaic's, for its `context` argument."""
    from formulaic.utils.stateful_transforms import stateful_transform

    return {SMOOTH_FUNCTION: stateful_transform(_encode_smooth)}


def find_smooth_columns(spec: Any) -> dict[str, Array]:
    """Locate the smooths in formulaic's model `spec`.

    Returns
    -------
    dict of str to Array
        For each call of s(), the (curve, degree) indices of its columns. It has one curve for its main
        effect, and one for each column that it interacts with. The first degree is the linear one.

    Raises
    ------
    ValueError
        If s() is an argument of another function, or a term multiplies two smooths.
    """
    calls = {call for call in spec.transform_state if call.startswith(f"{SMOOTH_FUNCTION}(")}
    smooth_columns: dict[str, list[Array]] = {}
    for term, indices in spec.term_indices.items():
        term_calls = [factor.expr for factor in term.factors if factor.expr in calls]
        if len(term_calls) > 1:
            raise ValueError(f"the term {term} multiplies two smooths. Add them instead.")
        for call in term_calls:
            by_degree = [
                [index for index in indices if f"{call}[{degree}]" in spec.column_names[index]]
                for degree in range(1, spec.transform_state[call]["size"] + 1)
            ]
            smooth_columns.setdefault(call, []).append(np.array(by_degree, dtype=np.intp).T)
    if nested_calls := calls - smooth_columns.keys():
        raise ValueError(f"{min(nested_calls)} must be a term, and not an argument of another function.")
    return {call: np.vstack(blocks) for call, blocks in smooth_columns.items()}


def find_unpenalized_columns(spec: Any) -> list[int]:
    """Return the indices of all columns of formulaic's `spec` but the smooths' nonlinear ones."""
    penalized = {index for columns in find_smooth_columns(spec).values() for index in columns[:, 1:].flat}
    return [index for index in range(len(spec.column_names)) if index not in penalized]
