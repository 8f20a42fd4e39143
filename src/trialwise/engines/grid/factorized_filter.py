"""An approximate filter for the search for modes, which treats one of three paths as independent.

After each trial, the state is replaced by the product of the first path's marginal and the other two paths'
joint distribution (assumed-density filtering). With n nodes for each path, a trial then costs n^3, not n^4.
"""

import logging
from collections.abc import Mapping

import numpy as np

from trialwise.arrays import Array
from trialwise.discretization.node_mapping import SinhNodeMapping
from trialwise.engines.grid.factorized_kernel import run_factorized_pass
from trialwise.engines.grid.forward_backward import GridFilter
from trialwise.engines.grid.kernels import (
    LikelihoodTables,
    TransitionMatrices,
)
from trialwise.engines.grid.layout import MAX_GRID_DIMENSIONS, Grid
from trialwise.engines.grid.pilot import build_axis_nodes
from trialwise.engines.grid.simd import SIMD_LANES

logger = logging.getLogger(__name__)

# The largest root mean square error of a trial's log likelihood that leaves the modes in position, in nats.
MAX_TRIAL_ERROR = 0.25


class FactorizedFilter(GridFilter):
    """Approximates the likelihood on a grid without windows. It cannot smooth."""

    def _filter_segment(
        self,
        transitions: TransitionMatrices,
        tables: LikelihoodTables,
        mixture_weights: Array,
        segment: range,
        offsets: Array,
    ) -> Array:
        first_size, second_size, last_size = self.grid.shape
        joint = self._state_buffer[: second_size * last_size]
        marginal = self._state_buffer[len(joint) : len(joint) + first_size]
        if segment.start == 0:
            joint[1:], marginal[1:], marginal[0] = 0, 0, 1
        size, totals = max(self.grid.shape), np.empty(len(segment))
        full_band = np.repeat([[0], [size]], size, axis=1)
        run_factorized_pass(
            transitions,
            tables,
            mixture_weights,
            segment.start,
            marginal,
            joint,
            full_band,
            self._scratch_buffers,
            totals,
        )
        with np.errstate(divide="ignore"):
            return np.log(totals)


def select_search_filter(
    exact_filter: GridFilter, mappings: Mapping[str, SinhNodeMapping], scores: Array
) -> GridFilter:
    """Return the factorized filter that is closest to `exact_filter` at `scores`, or else `exact_filter`.

    `mappings` built the nodes of `exact_filter`. Each path is tried as the independent one.
    """
    bound, grid = exact_filter.bound, exact_filter.grid
    if len(grid.nodes) < MAX_GRID_DIMENSIONS or any(nodes.is_discrete for nodes in grid.nodes.values()):
        return exact_filter
    counts, filters = {name: len(nodes) for name, nodes in grid.nodes.items()}, []
    for independent in counts:
        # The last dimension is padded to whole vectors, so it takes the path that needs the least padding.
        others = sorted(counts.keys() - {independent}, key=lambda name: (counts[name] % -SIMD_LANES, name))
        nodes = build_axis_nodes({name: mappings[name] for name in (independent, *others)}, counts)
        rotated = Grid.from_nodes(nodes, len(bound.trials), cutoff=grid.probability_cutoff)
        filters.append(FactorizedFilter(bound, rotated))
    expected = exact_filter.compute_pointwise_log_likelihood(scores[None])
    errors = [
        np.sqrt(np.mean(np.square(candidate.compute_pointwise_log_likelihood(scores[None]) - expected)))
        for candidate in filters
    ]
    logger.info("Factorizing the filter changes a trial by %s nats", np.round(errors, 3))
    best = int(np.argmin(np.nan_to_num(errors, nan=np.inf)))
    return filters[best] if errors[best] < MAX_TRIAL_ERROR else exact_filter
