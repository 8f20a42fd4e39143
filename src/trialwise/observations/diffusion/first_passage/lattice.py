"""The solver's residuals on a fixed lattice of parameters, solved on first use and kept for the process.

Scaling removes the unit of time and Girsanov's theorem the drift, which leaves the bias, the shape, the
amplitude and the threshold. Every density is interpolated on this lattice. So it is smooth in the parameters,
does not depend on the batch or on earlier calls, and needs no more solves if each trial has its own values.
"""

import math
import threading
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.observations.diffusion.first_passage.geometry import (
    NODE_COUNT,
    NODE_SPACING,
    Geometry,
    find_times,
)
from trialwise.observations.diffusion.first_passage.interpolation import (
    STENCIL_LEAD,
    STENCIL_SIZE,
    compile_inline_kernel,
    compile_kernel,
    compute_stencil_weight,
)
from trialwise.observations.diffusion.first_passage.volterra import GridGeometry, solve_residuals

# The axes are logit(bias), log(shape), asinh(amplitude / AMPLITUDE_SCALE) and log(threshold). Each has nodes
# at multiples of its spacing, up to its radius on either side of 0. Residuals are constant beyond that.
AXIS_SPACINGS = (0.3, 0.2, 0.11, 0.125)
AXIS_RADII = (26, 26, 28, 48)
AMPLITUDE_SCALE = 4.0
MIRROR_SIGNS = (-1, 1, -1, 1)  # of the axes, when the two bounds are exchanged
LATTICE_SHAPE = tuple(2 * radius + 1 for radius in AXIS_RADII)
# The time nodes whose residuals are stored. Residuals are constant before and after them.
FIRST_STORED_NODE, STORED_NODE_COUNT = 270, 331
_STORED = slice(FIRST_STORED_NODE, FIRST_STORED_NODE + STORED_NODE_COUNT)
MAX_CACHED_GRIDS = 1024
GROWTH_FACTOR = 1.1  # of the table of residuals, when it is full
MAX_STENCIL_POINTS = STENCIL_SIZE ** len(LATTICE_SHAPE)

# The solver's grid is uniform in the coordinate plus CLOCK_WEIGHT * clock / threshold^2, which resolves the
# time to cross between the bounds. It spans SOLVER_RANGE of that sum.
CLOCK_WEIGHT, SOLVER_RANGE = 2.5, 40.0


class SolverSettings(NamedTuple):
    """The spacing of the solver's grid, and the clock / threshold^2 at which the analytic tail starts."""

    spacing: float
    tail_clock: float


# A large amplitude absorbs nearly all paths early, so that later densities are small differences.
LARGE_AMPLITUDE = 4.5
ORDINARY_SETTINGS, LARGE_AMPLITUDE_SETTINGS = SolverSettings(0.08, 1.5), SolverSettings(0.05, 2.2)


class LatticeArrays(NamedTuple):
    """What the kernels read.

    Attributes
    ----------
    times, clocks, separations, log_steps
        (node,) values of the geometry. A step is dt / d(node index).
    offsets
        (shape index, node) values of the geometry's offset.
    rows
        Each flat lattice index's row of `residuals`, or 0 if it is not solved. Empty for linear bounds.
    residuals
        (row, stored node) residuals at the upper bound.
    """

    times: Array
    clocks: Array
    separations: Array
    log_steps: Array
    offsets: Array
    rows: Array
    residuals: Array


class Lattice:
    """The solutions of one geometry. Threads must hold `lock` to read `arrays` or call `solve_points`."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.lock = geometry, threading.Lock()
        self._row_count = 1
        self._build_grids = lru_cache(MAX_CACHED_GRIDS)(self._build_uncached_grids)
        self._build_solver_times = cache(self._build_uncached_solver_times)
        times = find_times(geometry.compute_node_position, np.arange(NODE_COUNT))
        shapes = np.exp(AXIS_SPACINGS[1] * (np.arange(LATTICE_SHAPE[1]) - AXIS_RADII[1]))
        self.arrays = LatticeArrays(
            times,
            geometry.compute_clock(times),
            geometry.compute_separation(times).value,
            np.log(NODE_SPACING / geometry.compute_coordinate_slope(times)),
            np.array([geometry.compute_offset(times, shape).value for shape in shapes]),
            np.zeros(0 if geometry.is_linear else math.prod(LATTICE_SHAPE), np.int32),
            np.zeros((1, STORED_NODE_COUNT), np.float32),
        )

    def solve_points(self, flat_indices: Array) -> None:
        """Solve these lattice points, and their mirror images."""
        points = np.column_stack(np.unravel_index(flat_indices, LATTICE_SHAPE)) - AXIS_RADII
        # A point and its mirror image are solved as the same one, whichever is requested first.
        is_mirrored = np.where(points[:, 2], points[:, 2], points[:, 0]) < 0
        points = np.where(is_mirrored[:, None], points * MIRROR_SIGNS, points)
        points = points[np.lexsort(points.T)]
        points = points[np.diff(points, axis=0, prepend=np.inf).any(axis=1)]
        first_row = self._row_count
        self._row_count += 2 * len(points)
        if self._row_count > len(self.arrays.residuals):
            # In place, because a copy would double the peak memory. No view outlives `lock`.
            row_capacity = math.ceil(GROWTH_FACTOR * self._row_count)
            self.arrays.residuals.resize((row_capacity, STORED_NODE_COUNT), refcheck=False)
        group_starts = 1 + np.flatnonzero(np.diff(points[:, 1:], axis=0).any(axis=1))
        residuals = np.concatenate([self._solve_biases(group) for group in np.split(points, group_starts)])
        rows = np.arange(first_row, self._row_count).reshape(-1, 2)
        self.arrays.residuals[rows] = residuals
        for side, keys in ((1, points * MIRROR_SIGNS), (0, points)):
            self.arrays.rows[np.ravel_multi_index(tuple((keys + AXIS_RADII).T), LATTICE_SHAPE)] = rows[
                :, side
            ]

    def _solve_biases(self, points: Array) -> Array:
        """The (point, upper or lower, stored node) residuals of `points` that differ only in their bias."""
        _, log_shape, scaled_amplitude, log_threshold = map(float, points[0] * AXIS_SPACINGS)
        threshold, amplitude = math.exp(log_threshold), AMPLITUDE_SCALE * math.sinh(scaled_amplitude)
        settings = ORDINARY_SETTINGS if amplitude < LARGE_AMPLITUDE else LARGE_AMPLITUDE_SETTINGS
        grids = self._build_grids(threshold, math.exp(log_shape), settings)
        return solve_residuals(*grids, threshold, amplitude, special.expit(points[:, 0] * AXIS_SPACINGS[0]))

    def _build_uncached_solver_times(
        self, threshold: float, settings: SolverSettings
    ) -> tuple[Array, Array, Array]:
        """The solver's times and steps, and the stored nodes' fractional indices among them."""
        geometry, weight = self.geometry, CLOCK_WEIGHT / threshold**2

        def compute_position(time: Array) -> Array:
            return (
                geometry.compute_coordinate(time) + weight * geometry.compute_clock(time)
            ) / settings.spacing

        end_time = find_times(geometry.compute_clock, np.array([settings.tail_clock * threshold**2]))
        positions = compute_position(end_time) + np.arange(
            -round(SOLVER_RANGE / settings.spacing), STENCIL_LEAD + 2
        )
        times = find_times(compute_position, positions)
        slopes = (
            geometry.compute_coordinate_slope(times) + weight / geometry.compute_separation(times).value ** 2
        )
        return times, settings.spacing / slopes, compute_position(self.arrays.times[_STORED]) - positions[0]

    def _build_uncached_grids(
        self, threshold: float, shape: float, settings: SolverSettings
    ) -> tuple[GridGeometry, GridGeometry, Array]:
        times, steps, node_positions = self._build_solver_times(threshold, settings)
        node_times, node_steps = self.arrays.times[_STORED], np.exp(self.arrays.log_steps[_STORED])
        grid = self._sample_geometry(times, steps, shape)
        return grid, self._sample_geometry(node_times, node_steps, shape), node_positions

    def _sample_geometry(self, times: Array, steps: Array, shape: float) -> GridGeometry:
        return GridGeometry(
            times,
            steps,
            self.geometry.compute_clock(times),
            np.array(self.geometry.compute_separation(times)),
            np.array(self.geometry.compute_offset(times, shape)),
        )


@cache
def get_lattice(geometry_type: type[Geometry]) -> Lattice:
    """Return this process's lattice of `geometry_type`."""
    return Lattice(geometry_type())


@compile_inline_kernel
def _fill_axis_weights(axis: int, coordinate: float, weights: Array) -> tuple[int, int]:
    """Write the interpolation weights of one axis. Return its first index, and the number of weights."""
    limit = AXIS_RADII[axis] - STENCIL_LEAD - 1
    position = min(max(coordinate / AXIS_SPACINGS[axis], -limit), limit)
    cell = math.floor(position)
    if cell == position:
        weights[axis, 0] = 1.0
        return AXIS_RADII[axis] + cell, 1
    for node in range(STENCIL_SIZE):
        weights[axis, node] = compute_stencil_weight(node, position - cell)
    return AXIS_RADII[axis] + cell - STENCIL_LEAD, STENCIL_SIZE


@compile_kernel
def interpolate_lattice(
    lattice: LatticeArrays,
    threshold: float,
    amplitude: float,
    shape: float,
    bias: float,
    first_node: int,
    weights: Array,
    offsets: Array,
    residuals: Array,
    unsolved: Array,
) -> int:
    """Write `offsets` and `residuals` of the nodes from `first_node` on. `weights` is (axis, node) scratch.

    Return the number of lattice points that must be solved first, whose flat indices are put in `unsolved`.
    """
    for k in range(len(residuals)):
        offsets[k] = residuals[k] = 0.0
    if len(lattice.rows) == 0:
        return 0
    first_bias, bias_count = _fill_axis_weights(0, math.log(bias / (1 - bias)), weights)
    first_shape, shape_count = _fill_axis_weights(1, math.log(shape) if amplitude else 0.0, weights)
    first_amplitude, amplitude_count = _fill_axis_weights(2, math.asinh(amplitude / AMPLITUDE_SCALE), weights)
    first_threshold, threshold_count = _fill_axis_weights(3, math.log(threshold), weights)
    for j in range(shape_count):
        for k in range(len(offsets)):
            offsets[k] += weights[1, j] * lattice.offsets[first_shape + j, first_node + k]
    # The `count` stored nodes from `source` on are written from `target` on, and then extended.
    shift = first_node - FIRST_STORED_NODE
    source = min(max(shift, 0), STORED_NODE_COUNT - 1)
    target = min(max(-shift, 0), len(residuals) - 1)
    count = min(len(residuals) - target, STORED_NODE_COUNT - source)
    unsolved_count = 0
    for i in range(bias_count):
        for j in range(shape_count):
            plane = (first_bias + i) * LATTICE_SHAPE[1] + first_shape + j
            for m in range(amplitude_count):
                line = (plane * LATTICE_SHAPE[2] + first_amplitude + m) * LATTICE_SHAPE[3] + first_threshold
                line_weight = weights[0, i] * weights[1, j] * weights[2, m]
                for n in range(threshold_count):
                    row, weight = lattice.rows[line + n], line_weight * weights[3, n]
                    if row == 0:
                        unsolved[unsolved_count] = line + n
                        unsolved_count += 1
                    # Unsigned indices need no check for wraparound, which would prevent vectorisation.
                    for k in range(count):
                        residuals[np.uint64(target + k)] += (
                            weight * lattice.residuals[row, np.uint64(source + k)]
                        )
    for k in range(len(residuals)):
        residuals[k] = residuals[min(max(k, target), target + count - 1)]
    return unsolved_count
