"""The integral over paths on one grid, with the static parameters fixed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from trialwise.arrays import Array, Arrays, select_static_draw
from trialwise.engines.grid import kernels
from trialwise.engines.grid.kernels import LikelihoodTables, TransitionMatrices
from trialwise.engines.grid.layout import MAX_GRID_DIMENSIONS, Grid
from trialwise.engines.grid.likelihood_tables import LikelihoodTableBuilder
from trialwise.models.binding import BoundModel

MAX_TABLE_CACHE_BYTES = 2**29
PASS_OVERHEAD_COST = 2.5e4  # multiplications for each trial
TABLE_CELL_COST = 150  # multiplications for each cell, if the likelihood tables cannot be cached
# Probabilities are at most 1, so this fraction of the positive exponents is free to scale the likelihood.
EXPONENT_HEADROOM = 0.8
CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class SmoothingResult:
    """The result of one forward and one backward pass.

    Attributes
    ----------
    log_predictive
        The (trial,) log p(trial | earlier trials).
    predicted, filtered, smoothed
        The (trial, node) probabilities of each latent path.
    path_indices
        The (draw, trial) node indices of joint draws, for each latent path.
    min_overlap
        The minimum over trials of the inner product of the forward and backward messages. A transition whose
        probability is far below it cannot matter.
    """

    log_predictive: Array
    predicted: dict[str, Array]
    filtered: dict[str, Array]
    smoothed: dict[str, Array]
    path_indices: dict[str, Array]
    min_overlap: float


class GridFilter:
    """Filters and smooths one subject's trials on one grid."""

    def __init__(self, bound: BoundModel, grid: Grid) -> None:
        self.bound, self.grid, self.table_builder = bound, grid, LikelihoodTableBuilder(bound, grid)
        trial_count = len(bound.trials)
        # An extra first transition leads from node 0 to the start distribution, and a last one back.
        self._windows = np.tile(np.array([0, 1, 0, 1]), (trial_count + 2, 1))
        self._windows[1:-1, ::2], self._windows[1:-1, 1::2] = grid.windows[..., 0], grid.window_widths
        self._matrix_indices = np.zeros((MAX_GRID_DIMENSIONS, trial_count + 1), np.int64)
        for name, dimension in grid.dimension_indices.items():
            distinct_transitions, matrix_indices = bound.latent_paths[name].distinct_transitions
            self._matrix_indices[dimension] = [
                len(distinct_transitions),
                *matrix_indices[1:],
                len(distinct_transitions) + 1,
            ]
        self._max_cell_count = int(grid.window_widths.max(axis=0).prod()) * grid.shape[2]
        self._scratch_buffers = _allocate_aligned_zeros(3 * self._max_cell_count, grid.dtype).reshape(3, -1)
        self._state_buffer = _allocate_aligned_zeros(self._max_cell_count, grid.dtype)
        self._table_cache: dict[int, tuple[LikelihoodTables, Array]] = {}
        self._table_cache_bytes = 0
        # A cached method would be a cycle, which keeps these large arrays until the collector next runs.
        self._get_cached_matrices = lru_cache(maxsize=4 * MAX_GRID_DIMENSIONS)(
            partial(_build_matrices, bound, grid)
        )

    @property
    def pass_cost(self) -> float:
        """The cost of one forward pass, in multiplications for each trial."""
        table_cost = (
            0 if self.table_builder.has_constant_tables else TABLE_CELL_COST * self.grid.cell_counts.mean()
        )
        return PASS_OVERHEAD_COST + self.grid.multiplication_count / len(self.bound.trials) + table_cost

    def compute_pointwise_log_likelihood(self, scores: Array) -> Array:
        """Return the (draw, trial) log p(trial | earlier trials), for (draw, static parameter) scores."""
        statics = self.bound.compute_statics(scores)
        return np.array(
            [self.compute_log_predictive(select_static_draw(statics, k)) for k in range(len(scores))]
        )

    def compute_log_predictive(self, statics: Arrays) -> Array:
        transitions, terms = self._build_transitions(statics), []
        _initialize_state(self._state_buffer, self.grid)
        for segment, (tables, mixture_weights, log_scale) in zip(
            self.grid.segments, self._iterate_tables(statics), strict=True
        ):
            offsets = np.zeros(len(segment) + 1, np.int64)
            terms.append(
                self._filter_segment(transitions, tables, mixture_weights, segment, offsets) + log_scale
            )
        return np.concatenate(terms)

    def smooth_paths(self, statics: Arrays, path_count: int, rng: np.random.Generator) -> SmoothingResult:
        """Run both passes at one draw of `statics`, and draw `path_count` joint paths."""
        grid, trial_count = self.grid, len(self.bound.trials)
        transitions = self._build_transitions(statics)
        segment_offsets = [
            self._max_cell_count + np.cumsum([0, *grid.cell_counts[segment.start : segment.stop]])
            for segment in grid.segments
        ]
        if len(self._state_buffer) < (
            required_size := max(offsets[-1] for offsets in segment_offsets) + self._max_cell_count
        ):
            self._state_buffer = _allocate_aligned_zeros(required_size, grid.dtype)
        segment_offsets = [np.concatenate([[0], offsets[:-1]]) for offsets in segment_offsets]
        _initialize_state(self._state_buffer, grid)
        checkpoints, terms = [], []
        for segment, offsets, (tables, mixture_weights, log_scale) in zip(
            grid.segments, segment_offsets, self._iterate_tables(statics), strict=True
        ):
            checkpoints.append(self._state_buffer[: self._max_cell_count].copy())
            terms.append(
                self._filter_segment(transitions, tables, mixture_weights, segment, offsets) + log_scale
            )
            self._state_buffer[: self._max_cell_count] = self._state_buffer[
                offsets[-1] : offsets[-1] + self._max_cell_count
            ]
        marginals: Array = np.zeros((2, trial_count, sum(grid.shape)), grid.dtype)
        paths = np.zeros((trial_count + 1, path_count, MAX_GRID_DIMENSIONS), np.int64)
        reverse_transitions = _build_banded_transitions(
            [matrices.mT.copy() for matrices in transitions.matrices], self._matrix_indices
        )
        _initialize_state(self._scratch_buffers[2], grid)
        earlier_tables = self._iterate_tables(statics, reversed(grid.segments[:-1]))
        for segment, offsets, checkpoint in reversed(
            list(zip(grid.segments, segment_offsets, checkpoints, strict=True))
        ):
            if segment.stop < trial_count:
                tables, mixture_weights, _ = next(earlier_tables)
                self._state_buffer[: self._max_cell_count] = checkpoint
                self._filter_segment(transitions, tables, mixture_weights, segment, offsets)
            arguments = (
                self._windows,
                tables,
                mixture_weights,
                segment.start,
                self._state_buffer,
                offsets,
                self._scratch_buffers,
            )
            kernels.run_backward_pass(transitions, reverse_transitions, *arguments, marginals, paths, rng)
        return self._build_smoothing_result(
            np.concatenate(terms), marginals.astype(float), paths[:-1], transitions
        )

    def _filter_segment(
        self,
        transitions: TransitionMatrices,
        tables: LikelihoodTables,
        mixture_weights: Array,
        segment: range,
        offsets: Array,
    ) -> Array:
        totals = kernels.run_forward_pass(
            transitions,
            self._windows,
            tables,
            mixture_weights,
            segment.start,
            self._state_buffer,
            offsets,
            self._scratch_buffers,
        )
        with np.errstate(divide="ignore"):
            return np.log(totals)

    def _build_smoothing_result(
        self, log_predictive: Array, marginals: Array, paths: Array, transitions: TransitionMatrices
    ) -> SmoothingResult:
        overlaps = marginals[1, :, : self.grid.shape[0]].sum(axis=1)
        marginals[1] /= np.maximum(overlaps, 1e-300)[:, None]
        result = SmoothingResult(log_predictive, {}, {}, {}, {}, float(overlaps.min()))
        for name, dimension in self.grid.dimension_indices.items():
            first, count = sum(self.grid.shape[:dimension]), len(self.grid.nodes[name])
            result.filtered[name], result.smoothed[name] = marginals[:, :, first : first + count]
            predicted = np.vstack([np.eye(1, count), result.filtered[name][:-1]])
            matrix_indices = self._matrix_indices[dimension, :-1]
            for matrix_index in np.unique(matrix_indices):
                predicted[matrix_indices == matrix_index] = (
                    predicted[matrix_indices == matrix_index]
                    @ transitions.matrices[dimension][matrix_index, :count, :count]
                )
            result.predicted[name], result.path_indices[name] = predicted, paths[:, :, dimension].T
        return result

    def _build_transitions(self, statics: Arrays) -> TransitionMatrices:
        matrices: list[Array] = [np.ones((1, 1, 1), self.grid.dtype)] * (
            MAX_GRID_DIMENSIONS - len(self.grid.nodes)
        )
        for name in self.grid.nodes:
            settings = self.bound.latent_paths[name].settings.values()
            matrices.append(
                self._get_cached_matrices(name, tuple((key, float(statics[key][0])) for key in settings))
            )
        return _build_banded_transitions(matrices, self._matrix_indices)

    def _iterate_tables(
        self, statics: Arrays, segments: Iterator[range] | None = None
    ) -> Iterator[tuple[LikelihoodTables, Array, Array]]:
        """Yield each segment's tables, its (trial, 2) weights and floors, and the log scale divided out."""
        mixture, values = np.vstack(self.bound.likelihood.mixture.compute_coefficients(statics)).T, None
        for segment in self.grid.segments if segments is None else segments:
            if (entry := self._table_cache.get(segment.start)) is None:
                values = values or self.table_builder.evaluate_parameters(statics)
                entry = self.table_builder.build_tables(values, segment)
                size = sum(table.nbytes for table in (*entry[0].pair_tables, entry[0].dense_tables))
                if (
                    self.table_builder.has_constant_tables
                    and self._table_cache_bytes + size < MAX_TABLE_CACHE_BYTES
                ):
                    self._table_cache[segment.start] = entry
                    self._table_cache_bytes += size
            log_weights = mixture[segment.start : segment.stop].copy()
            log_weights[:, 0] += entry[1]
            log_scale = np.maximum(*log_weights.T) - EXPONENT_HEADROOM * np.log(np.finfo(self.grid.dtype).max)
            yield entry[0], np.exp(log_weights - log_scale[:, None]).astype(self.grid.dtype), log_scale


def _build_matrices(
    bound: BoundModel, grid: Grid, name: str, settings: tuple[tuple[str, float], ...]
) -> Array:
    path, nodes = bound.latent_paths[name], grid.nodes[name]
    size, count = grid.shape[grid.dimension_indices[name]], len(nodes)
    step_matrices = path.compute_transition_matrices(
        nodes, {key: np.array([value]) for key, value in settings}
    )
    matrices = _allocate_aligned_zeros((len(step_matrices) + 2) * size * size, grid.dtype).reshape(
        -1, size, size
    )
    matrices[:-2, :count, :count] = np.where(step_matrices < grid.probability_cutoff, 0, step_matrices)
    matrices[-2, 0, :count], matrices[-1, :count, 0] = nodes.spread(path.space.start), 1
    return matrices


def _initialize_state(state: Array, grid: Grid) -> None:
    state[: grid.shape[2]] = np.eye(1, grid.shape[2])


def _build_banded_transitions(matrices: list[Array], matrix_indices: Array) -> TransitionMatrices:
    first, second, third = matrices
    return TransitionMatrices(
        (first, second, third),
        (kernels.compute_bands(first), kernels.compute_bands(second), kernels.compute_bands(third)),
        matrix_indices,
    )


def _allocate_aligned_zeros(size: int, dtype: type) -> Array:
    """Zeros that begin on a cache line, so that no vector straddles two."""
    padded: Array = np.zeros(size + CACHE_LINE_BYTES, dtype)
    first = -padded.ctypes.data % CACHE_LINE_BYTES // padded.itemsize
    return padded[first : first + size]
