"""Each trial's likelihood on a grid, as small tables over pairs of paths wherever the density allows.

The density is evaluated with the trials on the last axis, where they give NumPy and the kernels long loops.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from trialwise.arrays import Array, Arrays, retain_heap_pages
from trialwise.dynamics.core.expressions import Latents, TrialExpression
from trialwise.dynamics.core.nodes import Nodes
from trialwise.engines.grid.kernels import DENSE_TABLE, FACTORED_TABLE, LikelihoodTables
from trialwise.engines.grid.layout import Grid
from trialwise.engines.grid.table_kernels import fill_scaled_tables, fill_windows
from trialwise.engines.grid.tick_average import TickTables
from trialwise.models.binding import BoundModel
from trialwise.models.distinct_trials import find_distinct_trials
from trialwise.models.likelihood import TrialFunction
from trialwise.models.tick_quadrature import compute_max_log_density, iterate_tick_nodes

DIMENSION_PAIRS = ((0, 1), (0, 2), (1, 2))
# Trials are evaluated about this many cells at a time, which keeps temporary arrays in the cache.
CHUNK_CELLS = 2**20
VECTOR_LOOP_LENGTH = 32  # trials; what a multiple of it leaves over is computed one at a time
MIN_LOG_PEAK = -1e30  # replaces the peak of a table whose likelihood is 0 in every cell


def list_inferred_expressions(bound: BoundModel) -> list[TrialExpression]:
    """Return the observation model's parameters that an inferred static parameter enters."""
    return [
        expression for expression in bound.parameters.values() if expression.statics & bound.priors.keys()
    ]


def group_trials_by_paths(expression: TrialExpression) -> list[tuple[tuple[str, ...], Array]]:
    """Return each set of paths that `expression` reads together, with a mask of the trials where it does."""
    codes = sum(mask * 2**k for k, mask in enumerate(expression.latent_paths.values()))
    return [
        (
            tuple(name for k, name in enumerate(expression.latent_paths) if code >> k & 1),
            np.equal(codes, code),
        )
        for code in np.unique(codes)
    ]


def evaluate_on_nodes(
    expression: TrialExpression, path_names: Sequence[str], nodes: Mapping[str, Nodes], statics: Arrays
) -> Array:
    """Return `expression` at every combination of the nodes of `path_names`, as (trial or 1, *nodes)."""
    mesh = np.meshgrid(*(nodes[name].values for name in path_names), indexing="ij")
    paths = {name: nodes[name].values[:1, None] for name in expression.latent_paths}
    paths |= {name: values.reshape(-1, 1) for name, values in zip(path_names, mesh, strict=True)}
    values, shape = expression.evaluate(Latents(statics, paths)), [len(nodes[name]) for name in path_names]
    return np.broadcast_to(values, (math.prod(shape), values.shape[1])).T.reshape(-1, *shape)


@dataclass(frozen=True)
class TrialChunk:
    """Trials that are evaluated together, on windows of `shape` that begin at the (trial, 2) `starts`."""

    trials: Array
    starts: Array
    shape: tuple[int, ...]

    def gather_windows(self, table: Array, dtype: type, rows: Array | None = None) -> Array:
        """Return these windows of the (*grid shape, row) `table`. The `rows` default to the trials."""
        is_shared = table.shape[3] == 1 and all(
            table.shape[k] == 1 or (self.starts[:, k] == self.starts[0, k]).all() for k in range(2)
        )
        sizes = [size if table.shape[k] > 1 else 1 for k, size in enumerate(self.shape)]
        out: Array = np.empty((*sizes, 1 if is_shared else len(self.trials)), dtype)
        fill_windows(_as_contiguous(table, float), self.starts, self.trials if rows is None else rows, out)
        return out


class LikelihoodTableBuilder:
    """Builds the tables of one grid. `has_constant_tables` if no inferred static parameter enters them."""

    def __init__(self, bound: BoundModel, grid: Grid) -> None:
        self.bound, self.grid = bound, grid
        self.has_constant_tables = not list_inferred_expressions(bound)
        # Trials are evaluated together if each parameter reads the same paths on all of them.
        self.path_groups = {
            name: group_trials_by_paths(expression) for name, expression in bound.parameters.items()
        }
        self.trial_group_codes = bound.likelihood.censored.astype(np.int64)
        for groups in self.path_groups.values():
            self.trial_group_codes = self.trial_group_codes * len(groups) + sum(
                k * mask for k, (_, mask) in enumerate(groups)
            )
        self._chunks: dict[range, list[TrialChunk]] = {}
        # Between two builds, often only one parameter or only a transition's setting changes.
        self._last_values: dict[str, tuple[list[bytes], list[Array]]] = {}
        self._last_tables: tuple[list[list[Array]], range, tuple[LikelihoodTables, Array]] | None = None
        retain_heap_pages()

    def evaluate_parameters(self, statics: Arrays) -> dict[str, list[Array]]:
        """Return an array that broadcasts to (trial, *grid shape) for each parameter and path group.

        A parameter whose `statics` equal those of the last call returns the same list, so do not modify it.
        """
        for name, expression in self.bound.parameters.items():
            key = [statics[static_name].tobytes() for static_name in expression.statics]
            if name not in self._last_values or self._last_values[name][0] != key:
                groups = self.path_groups[name]
                self._last_values[name] = (
                    key,
                    [self._evaluate_parameter(name, paths, statics) for paths, _ in groups],
                )
        return {name: values for name, (_, values) in self._last_values.items()}

    def build_tables(
        self, values: Mapping[str, list[Array]], segment: range
    ) -> tuple[LikelihoodTables, Array]:
        """Return the tables of the trials in `segment`, and the (trial,) log scale divided out of them.

        The `values` and `segment` of the last call return the same arrays, so do not modify them.
        """
        if (
            self._last_tables
            and self._last_tables[1] == segment
            and all(map(operator.is_, values.values(), self._last_tables[0], strict=True))
        ):
            return self._last_tables[2]
        self._last_tables = None
        result = self._compute_tables(values, segment)
        self._last_tables = list(values.values()), segment, result
        return result

    def _evaluate_parameter(self, name: str, path_names: Sequence[str], statics: Arrays) -> Array:
        ordered = [path_name for path_name in self.grid.nodes if path_name in path_names]
        table = evaluate_on_nodes(self.bound.parameters[name], ordered, self.grid.nodes, statics)
        absent_dimensions = {1, 2, 3} - {1 + self.grid.dimension_indices[path_name] for path_name in ordered}
        table = np.expand_dims(table, tuple(absent_dimensions))
        return _as_contiguous(table.transpose(1, 2, 3, 0), float).transpose(3, 0, 1, 2)

    def _compute_tables(
        self, values: Mapping[str, list[Array]], segment: range
    ) -> tuple[LikelihoodTables, Array]:
        grid, trial_count = self.grid, len(segment)
        sizes = (*grid.window_widths[segment.start : segment.stop].max(axis=0), grid.shape[2])
        pairs = [np.empty((trial_count, sizes[i], sizes[j]), grid.dtype) for i, j in DIMENSION_PAIRS]
        table_kinds, dense_offsets = np.zeros((2, trial_count), np.int64)
        log_scale, dense_size = np.zeros(trial_count), 0
        dense_tables: Array = np.empty(0, grid.dtype)
        if segment not in self._chunks:
            self._chunks[segment] = list(self._iterate_chunks(segment))
        for index, chunk in enumerate(self._chunks[segment]):
            rows = chunk.trials - segment.start
            factors, tick_tables = self._evaluate_log_factors(values, chunk)
            if not (tick_tables or any(map(_spans_all_dimensions, factors))):
                table_kinds[rows] = FACTORED_TABLE
                log_scale[rows] = _fill_pair_tables(factors, chunk.shape, pairs, rows)
                continue
            if not dense_size:  # the later chunks are nearly always dense too
                remaining_trials = np.concatenate([later.trials for later in self._chunks[segment][index:]])
                dense_tables = np.empty(grid.cell_counts[remaining_trials].sum(), grid.dtype)
            cell_counts, widths = grid.cell_counts[chunk.trials], grid.window_widths[chunk.trials]
            offsets = dense_size + np.cumsum(cell_counts) - cell_counts
            table_kinds[rows], dense_offsets[rows] = DENSE_TABLE, offsets
            dense_size += cell_counts.sum()
            if tick_tables:
                log_scale[rows] = tick_tables.write_average(widths, dense_tables[offsets[0] : dense_size])
                continue
            plane_sizes = widths[:, 1] * grid.shape[2]
            total = _sum_factors(factors, (*chunk.shape, len(rows))).reshape(chunk.shape[0], -1, len(rows))
            layouts = np.column_stack([offsets, plane_sizes, widths[:, 0], plane_sizes])
            log_scale[rows] = _exponentiate(total, layouts, dense_tables)
        return LikelihoodTables(
            table_kinds, (pairs[0], pairs[1], pairs[2]), dense_tables, dense_offsets
        ), log_scale

    def _iterate_chunks(self, segment: range) -> Iterator[TrialChunk]:
        grid = self.grid
        trials = np.flatnonzero(self.bound.likelihood.scored[segment.start : segment.stop]) + segment.start
        # Windows of similar width are grouped, because a chunk is evaluated on its widest.
        trials = trials[np.argsort(grid.window_widths[trials, 0], kind="stable")]
        for code in np.unique(self.trial_group_codes[trials]):
            group_trials = trials[self.trial_group_codes[trials] == code]
            chunk_count = math.ceil(grid.cell_counts[group_trials].sum() / CHUNK_CELLS)
            length = math.ceil(len(group_trials) / chunk_count)
            if length > VECTOR_LOOP_LENGTH / 2:
                length = VECTOR_LOOP_LENGTH * math.ceil(length / VECTOR_LOOP_LENGTH)
            for chunk_trials in np.split(group_trials, range(length, len(group_trials), length)):
                shape = (*grid.window_widths[chunk_trials].max(axis=0).tolist(), grid.shape[2])
                yield TrialChunk(chunk_trials, grid.windows[chunk_trials, :, 0].copy(), shape)

    def _evaluate_log_factors(
        self, values: Mapping[str, list[Array]], chunk: TrialChunk
    ) -> tuple[list[Array], TickTables | None]:
        """The likelihood on the trials' windows, as log factors that broadcast to (*shape, trial).

        An average over ticks is no product. Where it spans three paths, the second result holds
        the tables at each node of the tick.
        """
        likelihood, first_trial = self.bound.likelihood, chunk.trials[0]
        tables = {
            name: values[name][
                next(k for k, (_, mask) in enumerate(groups) if mask.ndim == 0 or mask[first_trial])
            ].transpose(1, 2, 3, 0)
            for name, groups in self.path_groups.items()
        }
        if likelihood.truncation:
            return [self._evaluate_truncated(tables, chunk)], None
        if likelihood.censored[first_trial]:
            return [
                self._evaluate_shared(likelihood.log_survival, likelihood.data_codes, tables, chunk)
            ], None
        dtype = self.grid.dtype if likelihood.observation.accepts_single_precision else np.float64
        data, parameters = self._gather_arguments(tables, chunk, dtype)
        if not likelihood.node_count:
            return list(map(_as_table, likelihood.factors(data, parameters))), None
        if min(chunk.shape) > 1 and (tick_tables := self._build_tick_tables(data, parameters, chunk)):
            return [], tick_tables
        return [_as_table(likelihood.log_density(data, parameters))], None

    def _gather_arguments(
        self, tables: Arrays, chunk: TrialChunk, dtype: type = np.float64
    ) -> tuple[Arrays, Arrays]:
        data = {name: _as_table(column[chunk.trials]) for name, column in self.bound.likelihood.data.items()}
        return data, {name: chunk.gather_windows(table, dtype) for name, table in tables.items()}

    def _evaluate_truncated(self, tables: Arrays, chunk: TrialChunk) -> Array:
        """The renormalised log likelihood. Trials of one design share the costly normalising mass."""
        truncation, likelihood = self.bound.likelihood.truncation, self.bound.likelihood.untruncated
        assert truncation is not None
        data, parameters = self._gather_arguments(tables, chunk)
        if likelihood.censored[chunk.trials[0]]:
            terms = self._evaluate_shared(likelihood.log_survival, likelihood.data_codes, tables, chunk)
        else:
            terms = likelihood.log_density(data, parameters)
        mass = self._evaluate_shared(
            truncation.compute_remaining_mass, likelihood.design_codes, tables, chunk
        )
        return _as_table(truncation.renormalize(terms, mass, data, parameters))

    def _evaluate_shared(
        self, function: TrialFunction, codes: Array, tables: Arrays, chunk: TrialChunk
    ) -> Array:
        """Trials with equal `codes` and parameters share one table of the whole grid, if that is smaller."""
        trials = chunk.trials
        columns = {
            name: table[..., trials].reshape(-1, len(trials))
            for name, table in tables.items()
            if table.shape[3] > 1
        }
        first, inverse = find_distinct_trials(codes[trials], columns) or (trials, trials)
        is_smaller = len(first) * math.prod(self.grid.shape) < self.grid.cell_counts[trials].sum()
        if not is_smaller:
            return _as_table(function(*self._gather_arguments(tables, chunk)))
        whole_grid = TrialChunk(trials[first], np.zeros((len(first), 2), np.int64), self.grid.shape)
        shared = _as_table(function(*self._gather_arguments(tables, whole_grid)))
        return chunk.gather_windows(shared, np.float64, inverse)

    def _build_tick_tables(self, data: Arrays, parameters: Arrays, chunk: TrialChunk) -> TickTables | None:
        """The pair tables at each quadrature node of the ticks; None if the density has no such factors."""
        likelihood, grid, shape, count = self.bound.likelihood, self.grid, chunk.shape, len(chunk.trials)
        pairs: list[Array] = [
            np.empty((likelihood.node_count, count, shape[i], shape[j]), grid.dtype)
            for i, j in DIMENSION_PAIRS
        ]
        log_weights = np.empty((likelihood.node_count, count))
        for node, (node_data, log_weight) in enumerate(iterate_tick_nodes(data, likelihood.node_count)):
            factors = list(map(_as_table, likelihood.factors(node_data, parameters)))
            if any(map(_spans_all_dimensions, factors)):
                return None
            node_pairs = [pair[node] for pair in pairs]
            log_weights[node] = _fill_pair_tables(factors, shape, node_pairs, np.arange(count)) + log_weight
        return TickTables((pairs[0], pairs[1], pairs[2]), log_weights, compute_max_log_density(data).ravel())


def _as_table(values: Array) -> Array:
    return np.array(values, ndmin=4, copy=None)


def _as_contiguous(values: Array, dtype: DTypeLike) -> Array:
    """Numba would compile another signature for an array that is strided or read-only."""
    return np.array(values, dtype, order="C", copy=None if values.flags.writeable else True)


def _spans_all_dimensions(factor: Array) -> bool:
    return min(factor.shape[:3]) > 1


def _sum_factors(factors: list[Array], shape: tuple[int, ...]) -> Array:
    """The sum of `factors`, as a contiguous and writeable array of `shape`."""
    total = reduce(np.add, sorted(factors, key=np.size))
    total = total if total.shape == shape else np.broadcast_to(total, shape)
    return _as_contiguous(total, np.promote_types(total.dtype, np.float32))


def _exponentiate(log_tables: Array, layouts: Array, out: Array) -> Array:
    """Write each trial's table with a peak of 1, as in `fill_scaled_tables`. Return the log peaks."""
    peaks = log_tables.max(axis=(0, 1), initial=MIN_LOG_PEAK)
    fill_scaled_tables(log_tables, peaks, layouts, out)
    return peaks


def _fill_pair_tables(factors: list[Array], shape: tuple[int, ...], pairs: list[Array], rows: Array) -> Array:
    """Write the `rows` of one table for each of `DIMENSION_PAIRS`. Return the summed logs of their peaks."""
    log_scale = np.zeros(len(rows))
    for pair, (i, j), absent_dimension in zip(pairs, DIMENSION_PAIRS, (2, 1, 0), strict=True):
        members = [
            factor.squeeze(absent_dimension) for factor in factors if factor.shape[absent_dimension] == 1
        ]
        factors = [factor for factor in factors if factor.shape[absent_dimension] > 1]
        if not members:
            pair[rows] = 1
            continue
        layouts = np.empty((len(rows), 4), np.int64)
        layouts[:, 0], layouts[:, 1:] = rows * pair[0].size, (pair.shape[2], shape[i], shape[j])
        total = _sum_factors(members, (shape[i], shape[j], len(rows)))
        log_scale += _exponentiate(total, layouts, pair.reshape(-1))
    return log_scale
