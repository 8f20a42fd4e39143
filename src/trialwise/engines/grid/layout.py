"""A grid: the nodes of each latent path, and the window of them that each trial uses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.nodes import Nodes
from trialwise.engines.grid.simd import SIMD_LANES

MAX_GRID_DIMENSIONS = 3
# Longer series are smoothed in segments of this many cells, each filtered again from a checkpoint.
MAX_SEGMENT_CELLS = 2**26
SINGLE_PRECISION_CUTOFF, DOUBLE_PRECISION_CUTOFF = 1e-30, 1e-300
LIKELIHOOD_MULTIPLICATIONS = 16.0  # the cost of applying the likelihood to one cell
WIDENING_DIVISOR = 6  # a window widens on each side by this fraction of its width, and one node


def round_up_to_lanes(count: int) -> int:
    return SIMD_LANES * math.ceil(count / SIMD_LANES)


@dataclass(frozen=True, eq=False)
class Grid:
    """The nodes of up to three latent paths. With fewer paths, the first dimensions have one node.

    Attributes
    ----------
    nodes
        The nodes of each path, in the order of the kernels' dimensions.
    windows
        The (trial, 2 dimensions, start and stop) indices of the nodes in use. The last dimension uses all.
    probability_cutoff
        Transition probabilities below this count as 0. Below 1e-30, passes use double precision.
    """

    nodes: Mapping[str, Nodes]
    windows: Array
    probability_cutoff: float = SINGLE_PRECISION_CUTOFF

    @staticmethod
    def from_nodes(
        nodes: Mapping[str, Nodes],
        trial_count: int,
        value_ranges: Mapping[str, Array] | None = None,
        cutoff: float = SINGLE_PRECISION_CUTOFF,
    ) -> Grid:
        """`value_ranges` holds, for some paths, the (2, trial) minimum and maximum value needed."""
        windows = np.tile(np.array([0, 1]), (trial_count, 2, 1))
        for dimension, name in enumerate(list(nodes)[:-1], MAX_GRID_DIMENSIONS - len(nodes)):
            windows[:, dimension, 1] = len(nodes[name])
            if value_ranges and name in value_ranges:
                inner_edges = nodes[name].edges[1:-1]
                windows[:, dimension] = np.searchsorted(inner_edges, value_ranges[name].T) + np.array([0, 1])
        return Grid(nodes, windows, cutoff)

    @cached_property
    def dimension_indices(self) -> dict[str, int]:
        return {name: k for k, name in enumerate(self.nodes, MAX_GRID_DIMENSIONS - len(self.nodes))}

    @cached_property
    def shape(self) -> tuple[int, ...]:
        counts = [1] * (MAX_GRID_DIMENSIONS - len(self.nodes)) + [len(nodes) for nodes in self.nodes.values()]
        return (*counts[:-1], round_up_to_lanes(counts[-1]))

    @property
    def dtype(self) -> type:
        return np.float32 if self.probability_cutoff >= SINGLE_PRECISION_CUTOFF else np.float64

    @cached_property
    def window_widths(self) -> Array:
        return self.windows[..., 1] - self.windows[..., 0]

    @cached_property
    def cell_counts(self) -> Array:
        """The number of cells on each trial."""
        return self.window_widths.prod(axis=1) * self.shape[2]

    @cached_property
    def multiplication_count(self) -> float:
        """The approximate multiplications in one pass, if the matrices were dense."""
        return float(
            self.cell_counts @ (self.window_widths.sum(axis=1) + self.shape[2] + LIKELIHOOD_MULTIPLICATIONS)
        )

    @cached_property
    def segments(self) -> list[range]:
        segment_indices = np.cumsum(self.cell_counts) // MAX_SEGMENT_CELLS
        breaks = [0, *(np.flatnonzero(np.diff(segment_indices)) + 1), len(segment_indices)]
        return [range(first, stop) for first, stop in pairwise(breaks)]

    def widen_windows(self) -> Grid:
        margin = 1 + self.window_widths // WIDENING_DIVISOR
        windows = self.windows + margin[..., None] * np.array([-1, 1])
        return replace(self, windows=np.clip(windows, 0, np.array(self.shape[:2])[:, None]))

    def estimate_excluded_mass(self, marginals: Mapping[str, Array]) -> float:
        """Return the mass beyond the windows, summed over trials, if it keeps falling as at their edges.

        It exceeds the log likelihood that the windows lose, since successive trials exclude the same paths.
        """
        total, trial_indices = 0.0, np.arange(len(self.windows))
        for name in list(self.nodes)[:-1]:
            first, stop = self.windows[:, self.dimension_indices[name]].T
            last = stop - 1
            for edge, inner, is_truncated in (
                (first, np.minimum(first + 1, last), first > 0),
                (last, np.maximum(last - 1, first), stop < len(self.nodes[name])),
            ):
                edge_mass, inner_mass = (marginals[name][trial_indices, index] for index in (edge, inner))
                total += (edge_mass**2 / np.maximum(np.maximum(inner_mass, edge_mass), 1e-300)) @ is_truncated
        return total
