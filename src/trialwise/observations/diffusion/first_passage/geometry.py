"""How the bounds and the mean path of a diffusion process depend on time, and the nodes that resolve it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array

# Tables over time have equally spaced nodes in `Geometry.compute_coordinate`.
NODE_SPACING = 0.1
MIN_COORDINATE, MAX_COORDINATE = -40.0, 30.0
NODE_COUNT = round((MAX_COORDINATE - MIN_COORDINATE) / NODE_SPACING) + 1
LOG_TIME_BRACKET = (-80.0, 40.0)
BISECTION_COUNT = 62


class Curve(NamedTuple):
    """A function of time, with its first and second derivatives."""

    value: Array
    slope: Array
    curvature: Array


class Geometry:
    """The time course of one family of processes, in that family's own unit of time.

    The bounds are `threshold` * separation(t) apart, about a fixed midpoint, and the mean path is `drift` * t
    + `amplitude` * offset(t, `shape`). This base class has constant bounds and no offset. A subclass keeps
    the slopes of its separation and offset within about 3 of zero.
    """

    # Whether the separation is linear and the offset zero, so that the density has a closed form.
    is_linear = False
    # The time at which the bounds meet.
    end_time = math.inf

    def compute_separation(self, time: Array) -> Curve:
        """Return the distance between the bounds, relative to that at time 0."""
        return Curve(np.ones_like(time), np.zeros_like(time), np.zeros_like(time))

    def compute_clock(self, time: Array) -> Array:
        """Return the integral of separation^-2, which is the time that constant bounds would take."""
        return time

    def compute_offset(self, time: Array, shape: float) -> Curve:
        """Return the part of the mean path that `amplitude` multiplies."""
        return Curve(np.zeros_like(time), np.zeros_like(time), np.zeros_like(time))

    def compute_coordinate(self, time: Array) -> Array:
        """Return an increasing function of `time`, in which the log density varies on a scale of about 1."""
        return np.log(self.compute_clock(time))

    def compute_coordinate_slope(self, time: Array) -> Array:
        """Return the derivative of `compute_coordinate`."""
        return 1 / (self.compute_clock(time) * np.square(self.compute_separation(time).value))

    def compute_node_position(self, time: Array) -> Array:
        """Return the fractional node index of each `time`, which may be infinite."""
        return (self.compute_coordinate(time) - MIN_COORDINATE) * (1 / NODE_SPACING)


def find_times(function: Callable[[Array], Array], values: Array) -> Array:
    """Return the times at which the increasing `function` has these `values`. It may overflow."""
    low, high = (np.full(len(values), end) for end in LOG_TIME_BRACKET)
    with np.errstate(over="ignore", divide="ignore"):
        for _ in range(BISECTION_COUNT):
            middle = 0.5 * (low + high)
            is_below = function(np.exp(middle)) < values
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return np.exp(low)
