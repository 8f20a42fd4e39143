"""The mapping from evenly spaced coordinates to a latent path's nodes."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.nodes import Nodes
from trialwise.dynamics.core.state_space import StateSpace

MIN_NODES, MAX_NODES = 8, 640
MIN_RELATIVE_SCALE = 1e-6  # of the range between the bounds
# Two mappings are compatible if their spacings differ by less than this factor.
MAX_SPACING_RATIO = 2.5


@dataclass(frozen=True)
class SinhNodeMapping:
    """Nodes that are evenly spaced in asinh((x - `centre`) / `scale`), and reach both bounds of `space`.

    In a geometric space, x is the logarithm of the value.
    """

    space: StateSpace
    centre: float
    scale: float

    @staticmethod
    def from_interval(space: StateSpace, low: float, high: float) -> SinhNodeMapping:
        """Return the mapping whose nodes are densest between the values `low` and `high`."""
        low, high = to_grid_coordinates(space, np.array([low, high]))
        full_range = float(np.ptp(to_grid_coordinates(space, np.array(space.bounds))))
        return SinhNodeMapping(
            space, (low + high) / 2, max((high - low) / 2, MIN_RELATIVE_SCALE * full_range)
        )

    @cached_property
    def transformed_bounds(self) -> Array:
        bounds = to_grid_coordinates(self.space, np.array(self.space.bounds))
        return np.arcsinh((bounds - self.centre) / self.scale)

    def is_compatible_with(self, other: SinhNodeMapping) -> bool:
        """Whether this mapping's spacing at the centre of `other` is close to the spacing of `other`."""
        if self.space.state_count:
            return True
        local_scale = math.hypot(self.scale, other.centre - self.centre)
        return local_scale < MAX_SPACING_RATIO * other.scale and other.scale < MAX_SPACING_RATIO * self.scale

    def compute_node_count(self, spacing: float) -> int:
        """Return the number of nodes that lie `spacing` apart at the centre."""
        if self.space.state_count:
            return self.space.state_count
        return max(math.ceil(np.ptp(self.transformed_bounds) * self.scale / spacing) + 1, MIN_NODES)

    def build_nodes(self, count: int) -> Nodes:
        """Return `count` nodes, or one node for each state of a discrete space."""
        if self.space.state_count:
            return build_state_nodes(self.space.state_count)
        low, high = self.transformed_bounds
        coordinates, step = np.linspace(low, high, count, retstep=True)
        values = self.centre + self.scale * np.sinh(coordinates)
        spacing = self.scale * np.cosh(coordinates) * step
        if self.space.geometric:
            values = np.exp(values)
            spacing *= values
        values[[0, -1]] = self.space.bounds
        return Nodes(values, spacing)


def build_state_nodes(state_count: int) -> Nodes:
    return Nodes(np.arange(float(state_count)), np.ones(state_count), is_discrete=True)


def to_grid_coordinates(space: StateSpace, values: Array) -> Array:
    return np.log(values) if space.geometric else values
