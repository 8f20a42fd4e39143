"""Bounds that close on their midpoint. The unit of time is 1 / `collapse_rate`."""

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.parameter import Parameter
from trialwise.observations import defaults
from trialwise.observations.diffusion.first_passage.geometry import Curve, Geometry
from trialwise.observations.diffusion.first_passage.process import MAX_TIME_UNIT, Process
from trialwise.priors import HalfNormal


class ConstantBounds(Geometry):
    """No collapse, in any unit of time."""

    is_linear = True


class LinearCollapse(Geometry):
    """The separation 1 - t."""

    is_linear = True
    end_time = 1.0

    def compute_separation(self, time: Array) -> Curve:
        return Curve(1 - time, np.full_like(time, -1.0), np.zeros_like(time))

    def compute_clock(self, time: Array) -> Array:
        return time / np.maximum(1 - time, 0.0)


class ExponentialCollapse(Geometry):
    """The separation exp(-t)."""

    def compute_separation(self, time: Array) -> Curve:
        separation = np.exp(-time)
        return Curve(separation, -separation, separation)

    def compute_clock(self, time: Array) -> Array:
        return 0.5 * np.expm1(2 * time)


GEOMETRY_TYPES: dict[str, type[Geometry]] = {"linear": LinearCollapse, "exponential": ExponentialCollapse}
# Per second, at the reference time scale. At these rates both kinds of bounds halve in about 0.6 s.
RATE_SCALES = {"linear": 0.8, "exponential": 1.2}


def build_collapse_rate(collapse: str, time_scale: float) -> Parameter:
    """Declare the rate, per second, of a "linear" or "exponential" `collapse`."""
    scale = RATE_SCALES[collapse] * defaults.REFERENCE_TIME_SCALE / time_scale
    return defaults.build_variability_parameter(HalfNormal(scale), 5 * scale, 0.1 * scale)


def build_process(collapse: str | None, drift: Array, parameters: Arrays) -> Process:
    """Return the process with this `drift` towards the upper bound."""
    if collapse is None:
        return Process(ConstantBounds, parameters, np.array(1.0), drift)
    time_unit = 1 / np.maximum(parameters["collapse_rate"], 1 / MAX_TIME_UNIT)
    return Process(GEOMETRY_TYPES[collapse], parameters, time_unit, drift)
