"""The log-normal race (Rouder et al., 2015), for any number of responses."""

import math
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.observations import defaults
from trialwise.observations.kernels import map_blocks
from trialwise.observations.race.base import Race
from trialwise.observations.race.kernels import fill_lognormal_factors
from trialwise.priors import LogNormal


@dataclass(frozen=True)
class LogNormalRace(Race):
    """A race in which each response's log finishing time is Normal(`location_<response>`, `spread`).

    The response time adds `nondecision`. Times are in seconds.

    Parameters
    ----------
    coding
        "accuracy", "choice", or None to follow the data.
    matching
        Under choice coding with a stimulus, whether `match_advantage` is subtracted from the location of the
        response that matches the stimulus.
    """

    parameter_prefix = "location_"
    speed_sign = -1

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        centre = math.log(time_scale / 2)
        locations = self.declare_accumulators(
            trials, error_mean=centre + 1, advantage=1.0, sd=0.8, bounds=(centre - 3, centre + 4)
        )
        return locations | {
            "spread": defaults.build_positive_parameter(LogNormal(math.log(0.5), 0.6), (0.05, 3), 0.05),
            "nondecision": defaults.build_nondecision_parameter(time_scale),
        }

    def sample_finishing_times(
        self, value: Array, parameters: Arrays, shape: tuple[int, ...], rng: np.random.Generator
    ) -> Array:
        return np.exp(value + parameters["spread"] * rng.standard_normal(shape))

    def compute_log_factor(self, time: Array, is_winner: Array, value: Array, parameters: Arrays) -> Array:
        log_time = np.log(np.maximum(time, np.finfo(float).tiny))
        return map_blocks(fill_lognormal_factors, time, is_winner, log_time, value, parameters["spread"])
