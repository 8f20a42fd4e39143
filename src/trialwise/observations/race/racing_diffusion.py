"""The racing diffusion model (Tillman, Van Zandt and Logan, 2020), for any number of responses."""

import math
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.observations import defaults
from trialwise.observations.kernels import map_blocks
from trialwise.observations.race.base import Race
from trialwise.observations.race.kernels import fill_wald_factors, fill_wald_range_factors
from trialwise.priors import HalfNormal, Normal


@dataclass(frozen=True)
class RacingDiffusion(Race):
    """A race between diffusions with one bound each, one for each response.

    An accumulator moves with `rate_<response>` per second and noise 1. Its distance to the bound is uniform
    from `threshold` to `threshold` + `start_range`, and `start_range` is 0 by default. The response time adds
    `nondecision`, in seconds. The rates are non-negative by default; an accumulator with a negative rate may
    never finish.

    Parameters
    ----------
    coding
        "accuracy", "choice", or None to follow the data.
    matching
        Under choice coding with a stimulus, whether `match_advantage` adds to the rate of the response that
        matches the stimulus.
    """

    parameter_prefix = "rate_"

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        scale = math.sqrt(time_scale / defaults.REFERENCE_TIME_SCALE)
        rates = self.declare_accumulators(
            trials, error_mean=1 / scale, advantage=2 / scale, sd=2 / scale, bounds=(0, 12 / scale)
        )
        start_range = defaults.build_variability_parameter(HalfNormal(scale), 5 * scale, 0.1 * scale)
        return rates | {
            "threshold": defaults.build_positive_parameter(
                Normal(1.2 * scale, scale), (0.15 * scale, 6 * scale), 0.1 * scale
            ),
            "start_range": replace(start_range, value=0.0),
            "nondecision": defaults.build_nondecision_parameter(time_scale),
        }

    def sample_finishing_times(
        self, value: Array, parameters: Arrays, shape: tuple[int, ...], rng: np.random.Generator
    ) -> Array:
        # The method of Michael, Schucany and Haas (1976), for distance^2 / time so that a rate may be 0.
        distance = parameters["threshold"] + parameters["start_range"] * rng.random(shape)
        centre = np.abs(value) * distance
        half_chi_square = 0.5 * rng.standard_normal(shape) ** 2
        root = centre + half_chi_square + np.sqrt(half_chi_square * (2 * centre + half_chi_square))
        root = np.where(rng.random(shape) * (root + centre) > root, centre**2 / root, root)
        never_finishes = rng.standard_exponential(shape) < -2 * value * distance
        return np.where(never_finishes, np.inf, distance**2 / root)

    def compute_log_factor(self, time: Array, is_winner: Array, value: Array, parameters: Arrays) -> Array:
        arguments = time, is_winner, value, parameters["threshold"]
        if np.any(parameters["start_range"]):
            return map_blocks(fill_wald_range_factors, *arguments, parameters["start_range"])
        return map_blocks(fill_wald_factors, *arguments)
