"""The pilot grid, which finds where the latent paths have mass, so that later grids put their nodes there."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array, select_static_draw
from trialwise.discretization.node_mapping import SinhNodeMapping, to_grid_coordinates
from trialwise.discretization.quantiles import compute_marginal_quantiles
from trialwise.dynamics.core.nodes import Nodes
from trialwise.engines.grid.forward_backward import GridFilter
from trialwise.engines.grid.layout import (
    DOUBLE_PRECISION_CUTOFF,
    SINGLE_PRECISION_CUTOFF,
    Grid,
    round_up_to_lanes,
)
from trialwise.models.binding import BoundModel

logger = logging.getLogger(__name__)

# The minimum and maximum number of a pilot grid's nodes for each path, by the number of paths.
PILOT_NODE_LIMITS = {1: (32, 128), 2: (16, 64), 3: (16, 32)}
PILOT_NODES_PER_SCALE = 3.5
RESOLVING_SPACING = 1.3  # in posterior SDs
MAX_RECENTRINGS = 8
# Single precision serves if the smallest overlap is this many times its cutoff.
MIN_OVERLAP_RATIO = 1e3
# Windows cover the filtered mass with this weight, so that a prediction does not depend on later trials.
FILTERED_WEIGHT = 0.03
TYPICAL_TAIL_MASS = 1e-5
MAX_EXCLUDED_TAIL = 0.005  # of one trial
MIN_RELATIVE_SD = 1 / 50  # of a node mapping's scale


@dataclass(frozen=True, eq=False)
class PilotMarginals:
    """The (trial, node) marginals of each path on `grid`, averaged over a few static parameters.

    `node_mappings` are for the next grid, in the order of its dimensions.
    """

    bound: BoundModel
    node_mappings: dict[str, SinhNodeMapping]
    grid: Grid
    filtered: dict[str, Array]
    smoothed: dict[str, Array]
    min_overlap: float

    @staticmethod
    def from_filter(
        grid_filter: GridFilter, mappings: dict[str, SinhNodeMapping], scores: Array, rng: np.random.Generator
    ) -> PilotMarginals:
        statics = grid_filter.bound.compute_statics(scores)
        smoothings = [
            grid_filter.smooth_paths(select_static_draw(statics, k), 0, rng) for k in range(len(scores))
        ]
        smoothings = [smoothing for smoothing in smoothings if smoothing.min_overlap > 0] or smoothings[:1]
        filtered = {
            name: np.mean([smoothing.filtered[name] for smoothing in smoothings], axis=0)
            for name in grid_filter.grid.nodes
        }
        smoothed = {
            name: np.mean([smoothing.smoothed[name] for smoothing in smoothings], axis=0)
            for name in grid_filter.grid.nodes
        }
        return PilotMarginals(
            grid_filter.bound,
            mappings,
            grid_filter.grid,
            filtered,
            smoothed,
            min(smoothing.min_overlap for smoothing in smoothings),
        )

    def refit_node_mappings(self) -> PilotMarginals:
        """Centre the mappings on these marginals. The path that gains least from a window comes last."""
        mappings, window_fractions = {}, {}
        for name, nodes in self.grid.nodes.items():
            mean_marginal = self.smoothed[name].mean(axis=0, keepdims=True)
            quantiles = compute_marginal_quantiles(nodes, mean_marginal, np.array([0.05, 0.95]))[:, 0]
            mappings[name] = SinhNodeMapping.from_interval(self.node_mappings[name].space, *quantiles)
            mean_width = np.diff(
                np.searchsorted(nodes.values, self.compute_value_ranges(name, TYPICAL_TAIL_MASS)), axis=0
            ).mean()
            window_fractions[name] = 0 if nodes.is_discrete else mean_width / len(nodes)
        return replace(
            self,
            node_mappings={
                name: mappings[name] for name in sorted(mappings, key=window_fractions.__getitem__)
            },
        )

    @property
    def is_converged(self) -> bool:
        """Whether `node_mappings` are compatible with those that these marginals give."""
        return all(
            self.node_mappings[name].is_compatible_with(mapping)
            for name, mapping in self.refit_node_mappings().node_mappings.items()
        )

    def estimate_posterior_sd(self, name: str) -> float:
        """Return the path's median posterior SD over trials, in its mapping's coordinate."""
        nodes, space = self.grid.nodes[name], self.bound.latent_paths[name].space
        quantiles = to_grid_coordinates(
            space, compute_marginal_quantiles(nodes, self.smoothed[name], np.array([0.16, 0.84]))
        )
        return max(
            float(np.median(quantiles[1] - quantiles[0])) / 2,
            MIN_RELATIVE_SD * self.node_mappings[name].scale,
        )

    def compute_value_ranges(self, name: str, max_tail_mass: float) -> Array:
        """Return the (low or high, trial) values beyond which the mass is under `max_tail_mass`."""
        values, mass = (
            self.grid.nodes[name].values,
            self.smoothed[name] + FILTERED_WEIGHT * self.filtered[name],
        )
        lower_counts = (np.cumsum(mass, axis=1) < max_tail_mass).sum(axis=1)
        upper_counts = (np.cumsum(mass[:, ::-1], axis=1) < max_tail_mass).sum(axis=1)
        return np.stack(
            [
                values[np.maximum(lower_counts - 1, 0)],
                values[np.minimum(len(values) - upper_counts, len(values) - 1)],
            ]
        )

    def build_narrow_grid(self, max_mass: float) -> Grid:
        """Return `grid` with windows that exclude this mass of each path, summed over the trials.

        They have no margin of empty nodes, so their edges cannot show what they lose.
        """
        windows = self.grid.windows.copy()
        for name in list(self.grid.nodes)[:-1]:
            mass = self.smoothed[name] + FILTERED_WEIGHT * self.filtered[name]
            from_ends = np.stack([mass, mass[:, ::-1]])
            tails = np.cumsum(from_ends, axis=2)
            is_candidate = tails < MAX_EXCLUDED_TAIL
            order = np.argsort(tails[is_candidate])
            is_affordable = np.cumsum(from_ends[is_candidate][order]) <= max_mass
            max_tail = tails[is_candidate][order][is_affordable].max(initial=0)
            lower_counts, upper_counts = (tails <= max_tail).sum(axis=2)
            starts, stops = lower_counts, mass.shape[1] - upper_counts
            # A trial without any mass keeps its window.
            dimension, has_mass = self.grid.dimension_indices[name], starts < stops
            windows[has_mass, dimension] = np.column_stack([starts, stops])[has_mass]
        return replace(self.grid, windows=windows)

    def build_grid(self, counts: Mapping[str, int], max_loss: float) -> Grid:
        """Return a grid whose windows and cutoff lower the log likelihood by under `max_loss` nats."""
        trial_count = len(self.bound.trials)
        value_ranges = {
            name: self.compute_value_ranges(name, max_loss / trial_count)
            for name in list(self.node_mappings)[:-1]
        }
        cutoff = max(self.min_overlap * max_loss**2, DOUBLE_PRECISION_CUTOFF)
        return Grid.from_nodes(
            build_axis_nodes(self.node_mappings, counts), trial_count, value_ranges, cutoff
        )

    @property
    def is_resolved(self) -> bool:
        """Whether `grid`, which `node_mappings` built, is as fine as `build_resolving_grid` would make it."""
        return self.is_converged and all(
            self._count_resolving_nodes(name) <= len(nodes) for name, nodes in self.grid.nodes.items()
        )

    def build_resolving_grid(self) -> Grid:
        """Return a pilot grid from `node_mappings`, with nodes about a posterior SD apart."""
        counts = {name: self._count_resolving_nodes(name) for name in self.node_mappings}
        nodes = build_axis_nodes(self.node_mappings, counts)
        return Grid.from_nodes(nodes, len(self.bound.trials), cutoff=self.grid.probability_cutoff)

    def _count_resolving_nodes(self, name: str) -> int:
        spacing = RESOLVING_SPACING * self.estimate_posterior_sd(name)
        return _count_pilot_nodes(self.node_mappings[name], spacing, len(self.node_mappings))


def _count_pilot_nodes(mapping: SinhNodeMapping, spacing: float, path_count: int) -> int:
    if mapping.space.state_count:
        return mapping.space.state_count
    min_count, max_count = PILOT_NODE_LIMITS[path_count]
    return min(max(mapping.compute_node_count(spacing), min_count), max_count)


def build_axis_nodes(mappings: Mapping[str, SinhNodeMapping], counts: Mapping[str, int]) -> dict[str, Nodes]:
    last_name = list(mappings)[-1]
    return {
        name: mapping.build_nodes(round_up_to_lanes(counts[name]) if name == last_name else counts[name])
        for name, mapping in mappings.items()
    }


def fit_pilot_grid(
    bound: BoundModel, scores: Array, rng: np.random.Generator, previous: PilotMarginals | None = None
) -> tuple[PilotMarginals, GridFilter] | None:
    """Fit a pilot grid at the static parameters `scores`, or return None if their likelihood is 0.

    It starts from the `previous` marginals, or else the prior's 10% to 90% range, and is recentred on its own
    marginals until it converges.
    """
    if previous and previous.min_overlap > 0:
        mappings, cutoff = previous.refit_node_mappings().node_mappings, previous.grid.probability_cutoff
    else:
        cutoff = SINGLE_PRECISION_CUTOFF
        mappings = {
            name: SinhNodeMapping.from_interval(path.space, *path.space.landing.quantile([0.1, 0.9]))
            for name, path in reversed(bound.latent_paths.items())
        }
    for _ in range(MAX_RECENTRINGS):
        counts = {
            name: _count_pilot_nodes(mapping, mapping.scale / PILOT_NODES_PER_SCALE, len(mappings))
            for name, mapping in mappings.items()
        }
        grid_filter = GridFilter(
            bound, Grid.from_nodes(build_axis_nodes(mappings, counts), len(bound.trials), cutoff=cutoff)
        )
        marginals = PilotMarginals.from_filter(grid_filter, mappings, scores, rng)
        if not marginals.min_overlap > MIN_OVERLAP_RATIO * cutoff and cutoff == SINGLE_PRECISION_CUTOFF:
            cutoff = DOUBLE_PRECISION_CUTOFF
            grid_filter = GridFilter(bound, replace(grid_filter.grid, probability_cutoff=cutoff))
            marginals = PilotMarginals.from_filter(grid_filter, mappings, scores, rng)
        if not marginals.min_overlap > 0:
            return None
        if marginals.is_converged:
            break
        logger.info("Recentring the pilot grid, which has the nodes %s", counts)
        mappings = marginals.refit_node_mappings().node_mappings
    return marginals, grid_filter
