"""The diffusion model for conflict tasks, DMC (Ulrich et al., 2015), with the shape parameter 2."""

import math
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.parameter import Parameter
from trialwise.observations import defaults
from trialwise.observations.diffusion.conflict import ConflictModel, build_target_drift
from trialwise.observations.diffusion.first_passage.geometry import Curve, Geometry
from trialwise.observations.diffusion.first_passage.process import Process
from trialwise.priors import LogNormal, Normal


class Pulse(Geometry):
    """The offset t exp(1 - t). The unit of time is `decay`."""

    def compute_offset(self, time: Array, shape: float) -> Curve:
        envelope = np.exp(1 - time)
        return Curve(time * envelope, (1 - time) * envelope, (time - 2) * envelope)


@dataclass(frozen=True)
class ConflictDiffusion(ConflictModel):
    """The diffusion model for conflict tasks (DMC), in which the distractor adds a pulse to the evidence.

    The mean path towards the correct response is `drift` * t, plus `amplitude` * (t / `decay`) * exp(1 - t /
    `decay`) on a congruent trial, and minus that on an incongruent one. The pulse peaks at `decay` seconds.
    `threshold`, `bias` and `nondecision` are those of `Diffusion`.

    Parameters
    ----------
    coding
        "accuracy", "choice" (which needs the stimulus, and adds `bias`), or None to follow the data.
    variability
        Whether `nondecision_range`, the width of a uniform non-decision time, is inferred. Otherwise it is 0
        unless the model describes it.
    """

    def build_drift_parameters(self, time_ratio: float) -> dict[str, Parameter]:
        evidence_scale = math.sqrt(time_ratio)
        return {
            "drift": build_target_drift(time_ratio),
            "amplitude": Parameter(
                Normal(0.15 * evidence_scale, 0.1 * evidence_scale),
                (0.0, 0.6 * evidence_scale),
                settings=defaults.build_transition_priors(0.02 * evidence_scale),
            ),
            "decay": defaults.build_positive_parameter(
                LogNormal(math.log(0.08 * time_ratio), 0.8),
                (0.01 * time_ratio, time_ratio),
                0.01 * time_ratio,
            ),
        }

    def build_process(self, sign: Array | float, congruency: Array, parameters: Arrays) -> Process:
        amplitude = sign * congruency * parameters["amplitude"]
        return Process(Pulse, parameters, parameters["decay"], sign * parameters["drift"], amplitude)
