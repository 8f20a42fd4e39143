"""The shrinking spotlight model of the flanker task (White et al., 2011)."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.parameter import Parameter
from trialwise.observations import defaults
from trialwise.observations.diffusion.conflict import ConflictModel, build_target_drift
from trialwise.observations.diffusion.first_passage.geometry import Curve, Geometry
from trialwise.observations.diffusion.first_passage.process import MAX_TIME_UNIT, Process
from trialwise.priors import LogNormal

DEFAULT_RATE = 10.0
MIN_WIDTH = 0.001
# Half the target's size, over sqrt(2): the flankers get the fraction erfc(TARGET_EDGE / width) of attention.
TARGET_EDGE = 0.5 / math.sqrt(2)
# The drift changes fastest just before the spotlight closes, so the time nodes are denser there.
DENSE_CENTRE, DENSE_RADIUS, DENSE_WEIGHT = 0.985, 0.015, 0.5


class FlankerAttention(Geometry):
    """The integral of the attention on the flankers. The unit of time is `width` / `rate`."""

    def compute_offset(self, time: Array, shape: float) -> Curve:
        width = np.maximum(shape * (1 - time), MIN_WIDTH)
        score = TARGET_EDGE / width
        return Curve(
            (_integrate_attention(np.asarray(shape)) - _integrate_attention(width)) / shape,
            special.erfc(score),
            -2 / math.sqrt(math.pi) * shape * score / width * np.exp(-score * score),
        )

    def compute_coordinate(self, time: Array) -> Array:
        refinement = np.arcsinh((time - DENSE_CENTRE) / DENSE_RADIUS) + math.asinh(
            DENSE_CENTRE / DENSE_RADIUS
        )
        return np.log(time) + DENSE_WEIGHT * refinement

    def compute_coordinate_slope(self, time: Array) -> Array:
        return 1 / time + DENSE_WEIGHT / np.hypot(time - DENSE_CENTRE, DENSE_RADIUS)


def _integrate_attention(width: Array) -> Array:
    """The integral of the attention on the flankers over the widths from 0 to `width`."""
    score = TARGET_EDGE / width
    return width * special.erfc(score) - TARGET_EDGE / math.sqrt(math.pi) * special.exp1(score * score)


@dataclass(frozen=True)
class ShrinkingSpotlight(ConflictModel):
    """The shrinking spotlight model, in which attention narrows from the flankers to the target.

    Attention is normal about the target, with the SD max(`width` - `rate` * t, 0.001) in units of the
    target's size. With q its fraction on the target, the drift towards the correct response is `strength` on
    a congruent trial, `strength` * q on a neutral one, and `strength` * (2 q - 1) on an incongruent one.
    Little but `width` / `rate` is identified, so `rate` is 10 unless the model describes it. `threshold`,
    `bias` and `nondecision` are those of `Diffusion`.

    Parameters
    ----------
    coding
        "accuracy", "choice" (which needs the stimulus, and adds `bias`), or None to follow the data.
    variability
        Whether `nondecision_range`, the width of a uniform non-decision time, is inferred. Otherwise it is 0
        unless the model describes it.
    """

    def build_drift_parameters(self, time_ratio: float) -> dict[str, Parameter]:
        rate = defaults.build_positive_parameter(LogNormal(math.log(DEFAULT_RATE), 0.7), (2.0, 50.0), 1.0)
        return {
            "strength": build_target_drift(time_ratio),
            "width": defaults.build_positive_parameter(
                LogNormal(math.log(1.2 * time_ratio), 0.5),
                (0.2 * time_ratio, 4 * time_ratio),
                0.1 * time_ratio,
            ),
            "rate": replace(rate, value=DEFAULT_RATE),
        }

    def build_process(self, sign: Array | float, congruency: Array, parameters: Arrays) -> Process:
        width, drift = parameters["width"], sign * parameters["strength"]
        closing_time = width / np.maximum(parameters.get("rate", DEFAULT_RATE), width / MAX_TIME_UNIT)
        amplitude = (congruency - 1) * drift * closing_time
        return Process(FlankerAttention, parameters, closing_time, drift, amplitude, width)
