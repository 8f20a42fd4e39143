"""The grid nodes of one latent path, and the discretisation of distributions and steps on them."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numba
import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.step_distributions import TabulatedDistribution, interpolate_table
from trialwise.priors import Prior

# Gregory's end weights make the trapezoid rule third-order at the bounds.
_END_WEIGHTS = np.array([3 / 8, 7 / 6, 23 / 24])
# A clipped Gaussian walk behaves as if it were reflected this many step sizes beyond the bound.
_OVERSHOOT = 0.5826
_MOMENT_WINDOW_RADIUS = 18  # in node spacings
# The window is (1 + u) exp(-u), where u = decay * distance^2, with the distance in node spacings.
_MOMENT_WINDOW_DECAY = 0.1
# Steps narrower than this many node spacings are moment-matched.
_MOMENT_MATCHING_SCALE = 2
# The trapezoid rule in asinh(step) that computes a step's moments.
_MOMENT_POINT_COUNT = 200
_MOMENT_POINT_SPACING = 0.1
_NEGLIGIBLE_MASS = 1e-30
_MIN_STEP_SCALE = 1e-9
# A prior whose quadrature misses 1 by more than this is discretised through its quantiles instead.
_MASS_TOLERANCE = 0.01
_QUANTILE_COUNT = 2000


@dataclass(frozen=True, eq=False)
class Nodes:
    """Ascending (node,) `values` from bound to bound, and the local `spacing` between them.

    The spacing varies smoothly, so sums over nodes converge as fast as the trapezoid rule can.
    """

    values: Array
    spacing: Array
    is_discrete: bool = False
    _probability_cache: dict[object, Array] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def weights(self) -> Array:
        """Quadrature weights: the integral of f is about the sum of weights * f(values)."""
        weights = self.spacing.copy()
        if not self.is_discrete:
            weights[:3] *= _END_WEIGHTS
            weights[-3:] *= _END_WEIGHTS[::-1]
        return weights

    @cached_property
    def edges(self) -> Array:
        """The (node + 1,) boundaries of the cells that the nodes represent."""
        gaps = np.diff(self.values)
        # Where the spacing grows, the midpoint of the smooth map lies below the midpoint of two nodes.
        midpoints = self.values[:-1] + np.clip(gaps / 2 - np.diff(self.spacing) / 8, gaps / 4, 3 * gaps / 4)
        return np.concatenate([self.values[:1], midpoints, self.values[-1:]])

    def spread(self, source: Prior | float) -> Array:
        """Return the (node,) probabilities under `source`, a prior or a fixed value."""
        if source not in self._probability_cache:
            self._probability_cache[source] = self._compute_probabilities(source)
        return self._probability_cache[source]

    def _compute_probabilities(self, source: Prior | float) -> Array:
        points = np.array([source])
        if isinstance(source, Prior):
            probabilities = self.weights * np.exp(source.log_density(self.values))
            if abs(probabilities.sum() - 1) < _MASS_TOLERANCE:
                return probabilities / probabilities.sum()
            points = source.quantile((np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT)
        # The quadrature is inaccurate, so interpolate each point linearly between its two nearest nodes.
        position = np.interp(points, self.values, np.arange(len(self)))
        return np.maximum(1 - np.abs(position[:, None] - np.arange(len(self))), 0).mean(axis=0)

    def build_step_matrix(
        self, distribution: TabulatedDistribution, scale: float, centres: Array | None = None
    ) -> Array:
        """Return the (from, to) matrix of clip(centre + scale * step). `centres` default to the nodes.

        The density is sampled at the nodes, which is exact to many digits while the step is wider than
        their spacing. A narrower step would get the wrong variance, so the three entries around the
        centre are then set to reproduce the step's mass and its first two local moments.
        """
        centres = self.values if centres is None else np.ascontiguousarray(centres, dtype=float)
        nearest = np.searchsorted(self.edges[1:-1], centres)
        scale = max(float(scale), _MIN_STEP_SCALE)
        return _build_step_matrix(
            self.values, self.spacing, self.weights, distribution, scale, centres, nearest
        )


@numba.njit(cache=True, error_model="numpy")
def _build_step_matrix(
    x: Array,
    spacing: Array,
    weights: Array,
    distribution: TabulatedDistribution,
    scale: float,
    centres: Array,
    nearest: Array,
) -> Array:
    matrix = np.empty((len(centres), len(x)))
    steps = np.empty(_MOMENT_POINT_COUNT)
    masses = np.empty(_MOMENT_POINT_COUNT)
    for k in range(_MOMENT_POINT_COUNT):
        steps[k] = math.sinh(_MOMENT_POINT_SPACING * k)
        weight = _MOMENT_POINT_SPACING if k else _MOMENT_POINT_SPACING / 2
        density = interpolate_table(distribution.log_densities, steps[k])
        masses[k] = density * math.cosh(_MOMENT_POINT_SPACING * k) * weight
    for i, centre in enumerate(centres):
        row = matrix[i]
        for j in range(len(x)):
            row[j] = (
                interpolate_table(distribution.log_densities, (x[j] - centre) / scale) * weights[j] / scale
            )
        for end, distance_to_bound in ((0, centre - x[0]), (len(x) - 1, x[-1] - centre)):
            tail = interpolate_table(distribution.log_tails, distance_to_bound / scale)
            row[end] += tail if distance_to_bound >= 0 else 1 - tail
        if scale < _MOMENT_MATCHING_SCALE * spacing[nearest[i]]:
            _match_moments(row, x, nearest[i], spacing[nearest[i]], centre, scale, steps, masses)
        total = row.sum()
        for j in range(len(x)):
            row[j] /= total
    return matrix


@numba.njit(cache=True, error_model="numpy")
def _compute_windowed_moments(distance: float) -> tuple[float, float]:
    """Return `distance` and its square, times a smooth window that excludes heavy tails.

    The window has no curvature at 0. Its deficit at one spacing is the relative excess variance of a step
    far smaller than the spacing, which more nodes do not reduce.
    """
    if abs(distance) < _MOMENT_WINDOW_RADIUS:
        exponent = _MOMENT_WINDOW_DECAY * distance**2
        first_moment = distance * (1 + exponent) * math.exp(-exponent)
        return first_moment, first_moment * distance
    return 0.0, 0.0


@numba.njit(cache=True, error_model="numpy")
def _match_moments(
    row: Array, x: Array, index: int, spacing: float, centre: float, scale: float, steps: Array, masses: Array
) -> None:
    """Set `row` at `index` and its neighbours so that it has the step's mass and two windowed moments."""
    target_first, target_second = 0.0, 0.0
    remaining_mass = 0.5
    for k in range(len(steps)):
        if masses[k] < _NEGLIGIBLE_MASS:
            break
        is_last = scale * steps[k] > _MOMENT_WINDOW_RADIUS * spacing
        mass = remaining_mass if is_last else masses[k]
        for point in (centre - scale * steps[k], centre + scale * steps[k]):
            first, second = _compute_windowed_moments((min(max(point, x[0]), x[-1]) - x[index]) / spacing)
            target_first += mass * first
            target_second += mass * second
        remaining_mass -= mass
        if is_last:
            break
    below, above = max(index - 1, 0), min(index + 1, len(x) - 1)
    row[below : above + 1] = 0
    for j in range(len(x)):
        first, second = _compute_windowed_moments((x[j] - x[index]) / spacing)
        target_first -= row[j] * first
        target_second -= row[j] * second
    below_first, below_second = _compute_windowed_moments((x[below] - x[index]) / spacing)
    above_first, above_second = _compute_windowed_moments((x[above] - x[index]) / spacing)
    if below < index < above:
        determinant = below_first * above_second - above_first * below_second
        row[below] = max((target_first * above_second - target_second * above_first) / determinant, 0)
        row[above] = max((target_second * below_first - target_first * below_second) / determinant, 0)
    else:
        # A bound has one neighbour, so one moment is matched: the squared distance from the reflection point.
        offset = 2 * _OVERSHOOT * scale / spacing * (1 if index == 0 else -1)
        neighbour_moment = (below_second + above_second) + offset * (below_first + above_first)
        row[below + above - index] = max((target_second + offset * target_first) / neighbour_moment, 0)
    row[index] = max(1 - row.sum(), 0)
