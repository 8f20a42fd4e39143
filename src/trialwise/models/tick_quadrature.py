"""Averaging a density over one tick of a coarse clock, by the midpoint rule.

The rule's errors cancel between adjacent ticks, so the probabilities still sum to 1. Those of a Gauss rule do
not, and an error in that sum is multiplied by the number of trials.
"""

import math
from collections.abc import Iterator

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.models.clock import TICK_COLUMN
from trialwise.models.log_space import MIN_PROBABILITY, compute_log_sum_exp
from trialwise.observations.base import ObservationModel

# The distance between nodes, as a fraction of the time scale.
NODE_SPACING = 0.016
MIN_NODE_COUNT = 2
MAX_NODE_COUNT = 24
MIN_NODE_TIME = 1e-9  # seconds


def count_quadrature_nodes(tick: float, time_scale: float) -> int:
    """Return the number of nodes for a `tick` and a `time_scale`, both in seconds."""
    return min(max(math.ceil(tick / (NODE_SPACING * time_scale)), MIN_NODE_COUNT), MAX_NODE_COUNT)


def iterate_tick_nodes(data: Arrays, node_count: int) -> Iterator[tuple[Arrays, float]]:
    """Yield `data` with "rt" at each node of its tick, and that node's log weight."""
    for offset in (np.arange(node_count) + 0.5) / node_count - 0.5:
        rt = np.maximum(data["rt"] + offset * data[TICK_COLUMN], MIN_NODE_TIME)
        yield {**data, "rt": rt}, -np.log(node_count)


def compute_max_log_density(data: Arrays) -> Array:
    """Return the log density at which a tick has probability 1, which caps the quadrature."""
    return -np.log(np.maximum(data[TICK_COLUMN], MIN_PROBABILITY))


def compute_average_log_density(
    observation: ObservationModel, data: Arrays, parameters: Arrays, node_count: int
) -> Array:
    """Return the logarithm of the observation model's density, averaged over each trial's tick."""
    average = compute_log_sum_exp(
        observation.log_density(node_data, parameters) + log_weight
        for node_data, log_weight in iterate_tick_nodes(data, node_count)
    )
    return np.minimum(average, compute_max_log_density(data))
