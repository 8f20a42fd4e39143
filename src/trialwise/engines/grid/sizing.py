"""Choosing the number of nodes, by refining one latent path at a time until the likelihood converges.

The paths' discretisation errors are nearly additive. The limit of infinitely many nodes therefore needs no
grid that is fine for all paths at once (the combination technique of Griebel, Schneider and Zenger, 1992).
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trialwise.discretization.node_mapping import MAX_NODES
from trialwise.engines.grid.forward_backward import PASS_OVERHEAD_COST
from trialwise.engines.grid.layout import round_up_to_lanes
from trialwise.engines.grid.likelihood_probe import (
    MIRRORED_INDICES,
    NEIGHBOUR_INDICES,
    OPPOSITE_INDICES,
    LikelihoodProbe,
    NodeCounts,
)
from trialwise.engines.grid.likelihood_tables import list_inferred_expressions
from trialwise.engines.grid.pilot import PilotMarginals
from trialwise.engines.options import InferenceOptions, compute_default_accuracy
from trialwise.inference.modes import Mode

MAX_MEAN_CELLS = 500_000  # on an average trial
# Only a few passes at the mode use more than `MAX_NODES`.
MAX_LIMIT_NODES = 2 * MAX_NODES
GROWTH_FACTOR = 1.33  # of a path's node count, in one refinement
MAX_SWEEPS = 3
# The windows and the mode come from the previous grid. If this factor times its node count, and this number
# of nodes, are still far too few, it is cheaper to update them before refining further.
MAX_COUNT_RATIO, MIN_COUNT_LIMIT = 3, 64
# A coarse grid starts with this fraction of the nodes that would lie one posterior SD apart.
COARSE_RESOLUTION, MIN_COARSE_NODES = 0.7, 14
# A discrepancy may be this many tolerances, if it varies over the posterior by under that fraction of one.
MAX_OFFSET_FACTOR, RATIO_TOLERANCE_FRACTION = 4, 1 / 3
# Where a constant shifts a path, the discrepancy oscillates with it, and a larger one makes a false peak.
SHIFTED_TOLERANCE_FRACTION = 0.55
# An offset's tolerance grows with a pass's multiplications per trial beyond this number, up to these factors.
TYPICAL_PASS_COST, MAX_COARSE_COST_FACTOR, MAX_FINE_COST_FACTOR = 2e5, 2.0, 4.0
# The fraction of the accuracy that a grid's windows and cutoff may take from the log likelihood.
WINDOW_LOSS_FRACTION = 0.25
# The error that is left after a refinement, as a fraction of its discrepancy; measured on real data.
REMAINDER_FRACTION = 0.5
MAX_OFFSET_VARIATION = 0.5  # of the accuracy, over the posterior
SHARP_COUNT_RATIO = 1.5
NEIGHBOUR_WEIGHT = 0.4  # of the largest discrepancy beside the mode, relative to the one at it
MAX_REUSED_MODE_SHIFT = 1.0  # posterior SDs


@dataclass(frozen=True)
class GridSizes:
    """The node counts of the `fine` grid, by path.

    Infinitely many nodes would add `offset` to its log likelihood, with the standard `error`, both in nats.
    """

    fine: NodeCounts
    offset: float
    error: float


class _PathSize(NamedTuple):
    node_count: int
    offset: float
    error: float


class GridSizer:
    """Chooses node counts at `mode`. The coarse grid may be `slack` times less accurate than `accuracy`.

    Unless `is_converged`, `coarse_counts` are an intermediate step, which needs marginals of its own.
    """

    def __init__(self, marginals: PilotMarginals, mode: Mode, accuracy: float, slack: float) -> None:
        self.accuracy = accuracy
        self._probe = LikelihoodProbe(marginals, mode, WINDOW_LOSS_FRACTION * accuracy)
        trial_count = len(marginals.bound.trials)
        # The default accuracy of a long series applies to its evidence, not to the shape of its posterior.
        relative_accuracy = accuracy / compute_default_accuracy(trial_count)
        self.tolerance = slack * relative_accuracy * InferenceOptions.accuracy
        self._length_factor = math.sqrt(compute_default_accuracy(trial_count) / InferenceOptions.accuracy)
        inferred = list_inferred_expressions(marginals.bound)
        self._has_constant_tables = not inferred
        self._shifted_paths = {name for expression in inferred for name in expression.latent_paths}
        self.continuous_paths = [
            name for name, mapping in marginals.node_mappings.items() if not mapping.space.state_count
        ]
        # Once one path cannot be refined further, more accuracy in the others would be wasted.
        self._error_floor = 0.0
        self.is_converged = True
        # Quantiles and draws need nodes about a posterior SD apart, even where the evidence needs fewer.
        spacing = relative_accuracy ** (1 / 3)
        self.resolution_counts = {
            name: mapping.compute_node_count(spacing * marginals.estimate_posterior_sd(name))
            for name, mapping in marginals.node_mappings.items()
        }
        counts = dict(self.resolution_counts)
        for name in self.continuous_paths:
            count = min(max(COARSE_RESOLUTION * counts[name], MIN_COARSE_NODES), MAX_NODES / 4)
            counts[name] = self._round_node_count(name, count)
        for _ in range(MAX_SWEEPS):
            previous_counts = counts
            for name in self.continuous_paths:
                counts = self._refine_coarse_path(counts, name) if self.is_converged else counts
            if counts == previous_counts:
                break
        self.coarse_counts = counts

    def compute_fine_sizes(self, marginals: PilotMarginals, mode: Mode) -> GridSizes:
        """Return the fine grid's sizes. `marginals` and `mode` are those of the coarse grid."""
        if mode.compute_squared_distance(self._probe.mode.point) > MAX_REUSED_MODE_SHIFT**2:
            self._probe = LikelihoodProbe(marginals, mode, self._probe.max_loss)
        sizes = {name: self._size_fine_path(self.coarse_counts, name) for name in self.continuous_paths}
        return GridSizes(
            self.coarse_counts | {name: size.node_count for name, size in sizes.items()},
            sum(size.offset for size in sizes.values()),
            math.hypot(*(size.error for size in sizes.values())),
        )

    def _refine_coarse_path(self, counts: NodeCounts, name: str) -> NodeCounts:
        """Refine path `name` until the next refinement changes the log likelihood by little or a constant."""
        max_count = max(MAX_COUNT_RATIO * len(self._probe.marginals.grid.nodes[name]), MIN_COUNT_LIMIT)
        fraction = SHIFTED_TOLERANCE_FRACTION if name in self._shifted_paths else 1
        while True:
            finer = self._refine_once(counts, name)
            discrepancy = self._probe.measure_discrepancy(counts, finer)
            if discrepancy < max(fraction * self.tolerance, self._error_floor):
                return counts
            tolerance = self._compute_offset_tolerance(counts, MAX_COARSE_COST_FACTOR)
            if discrepancy < MAX_OFFSET_FACTOR * tolerance and all(
                self._probe.measure_ratio_discrepancy(counts, finer, index)
                < RATIO_TOLERANCE_FRACTION * tolerance
                for index in NEIGHBOUR_INDICES
            ):
                return counts
            if not self._is_within_size_limits(self._refine_once(finer, name), MAX_NODES):
                self._error_floor = discrepancy
                return counts
            if finer[name] > max_count and discrepancy > MAX_OFFSET_FACTOR * tolerance:
                self.is_converged = False
                return counts
            counts = finer

    def _size_fine_path(self, counts: NodeCounts, name: str) -> _PathSize:
        """Return the smallest refinement of path `name` whose offset from the limit is nearly constant."""
        sequence, error = self._refine_until_converged(counts, name)
        last = sequence[-1]
        min_count = min(self.resolution_counts[name], MAX_NODES / 2) / math.sqrt(GROWTH_FACTOR)
        for fine, finer in pairwise(sequence[1:]):
            discrepancy = self._probe.measure_discrepancy(fine, last)
            # The offset corrects the evidence only, so the paths limit its size.
            max_discrepancy = self._compute_offset_tolerance(fine, MAX_FINE_COST_FACTOR)
            resolves_paths = fine[name] >= min_count and discrepancy < max_discrepancy
            is_largest = not self._is_within_size_limits(finer, MAX_NODES)
            if (not resolves_paths or self._is_cheap(finer)) and not is_largest:
                continue
            mean_deviation, variation = 0.0, 0.0
            if (
                discrepancy > self.accuracy
                or not self._has_constant_tables
                or self._has_sharp_likelihood(name)
            ):
                mean_deviation, variation = self._estimate_offset_variation(fine, finer)
            if variation < max(MAX_OFFSET_VARIATION * self.accuracy, error) or is_largest:
                offset = self._probe.measure_change(fine, last) + mean_deviation
                return _PathSize(fine[name], offset, math.hypot(error, variation))
        return _PathSize(self._round_node_count(name, max(last[name], min_count)), 0.0, error)

    def _refine_until_converged(self, counts: NodeCounts, name: str) -> tuple[list[NodeCounts], float]:
        """Return `counts` and its successive refinements in path `name`, and the last one's error in nats."""
        sequence = [counts]
        while True:
            sequence.append(self._refine_once(sequence[-1], name))
            previous, last = sequence[-2:]
            discrepancy = self._probe.measure_discrepancy(previous, last)
            if discrepancy < self.accuracy and self._has_sharp_likelihood(name):
                # Two grids can then agree by chance, and an error can suppress one side of the posterior.
                others = [
                    self._probe.measure_discrepancy(previous, last, index) for index in OPPOSITE_INDICES
                ]
                discrepancy = max(discrepancy, NEIGHBOUR_WEIGHT * max(others))
            if discrepancy < self.accuracy:
                return sequence, REMAINDER_FRACTION * discrepancy
            if not self._is_within_size_limits(self._refine_once(sequence[-1], name), MAX_LIMIT_NODES):
                return sequence, discrepancy

    def _estimate_offset_variation(self, fine: NodeCounts, finer: NodeCounts) -> tuple[float, float]:
        """Return the posterior mean of the offset of `fine` minus its value at the mode, and the error."""
        # Mirrored neighbours cancel a linear trend. A constant moves the likelihood across the nodes, so
        # that the offset oscillates and needs more of them.
        indices: tuple[int, ...] = NEIGHBOUR_INDICES + MIRRORED_INDICES
        if self._has_constant_tables:
            indices = OPPOSITE_INDICES
        changes = np.array([self._probe.measure_change(fine, finer, index) for index in (0, *indices)])
        return float(changes.mean() - changes[0]), float(changes.std(ddof=1)) / math.sqrt(len(indices))

    def _refine_once(self, counts: NodeCounts, name: str) -> NodeCounts:
        return counts | {name: self._round_node_count(name, GROWTH_FACTOR * counts[name])}

    def _round_node_count(self, name: str, count: float) -> int:
        is_last_dimension = name == list(self._probe.marginals.node_mappings)[-1]
        return round_up_to_lanes(math.ceil(count)) if is_last_dimension else math.ceil(count)

    def _compute_offset_tolerance(self, counts: NodeCounts, max_cost_factor: float) -> float:
        """Return `tolerance`, enlarged where a long series or a large grid makes refinement costly."""
        cost_factor = min(max(self._compute_pass_cost(counts) / TYPICAL_PASS_COST, 1), max_cost_factor)
        return cost_factor * self._length_factor * self.tolerance

    def _has_sharp_likelihood(self, name: str) -> bool:
        """Whether path `name` needs far more nodes than its posterior SD alone would."""
        return self.coarse_counts[name] > SHARP_COUNT_RATIO * self.resolution_counts[name]

    def _is_cheap(self, counts: NodeCounts) -> bool:
        """Whether a fit smooths only once, or a pass with `counts` costs mostly its overhead."""
        return not self._probe.marginals.bound.priors or self._compute_pass_cost(counts) < PASS_OVERHEAD_COST

    def _compute_pass_cost(self, counts: NodeCounts) -> float:
        return self._probe.build_grid(counts).multiplication_count / len(self._probe.marginals.bound.trials)

    def _is_within_size_limits(self, counts: NodeCounts, max_count: int) -> bool:
        return bool(
            max(counts.values()) <= max_count
            and self._probe.build_grid(counts).cell_counts.mean() < MAX_MEAN_CELLS
        )
