"""The linear ballistic accumulator (Brown and Heathcote, 2008), for any number of responses."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.observations import defaults
from trialwise.observations.kernels import get_precision, map_blocks
from trialwise.observations.race.base import Race
from trialwise.observations.race.kernels import fill_ballistic_factors, fill_log_normal_cdf
from trialwise.priors import HalfNormal, LogNormal, Normal


@dataclass(frozen=True)
class LinearBallistic(Race):
    """The linear ballistic accumulator: the first of one accumulator per response to finish responds.

    An accumulator starts uniformly between 0 and `start_range`, and must pass `start_range` + `threshold`.
    Its speed is drawn on each trial from Normal(`rate_<response>`, `spread`), truncated to positive values.
    Under accuracy coding the rates are `rate_correct` and `rate_error`.

    Multiplying the rates, `spread`, `threshold` and `start_range` by one number leaves the model unchanged,
    so `spread` is 1 by default. The response time adds `nondecision`, in seconds.

    Parameters
    ----------
    coding
        "accuracy", "choice", or None to follow the data.
    matching
        Under choice coding with a stimulus, whether `match_advantage` adds to the rate of the response that
        matches the stimulus.
    """

    parameter_prefix = "rate_"

    @property
    def accepts_single_precision(self) -> bool:
        return type(self) is LinearBallistic  # the code of a subclass may need double precision

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        time_ratio = time_scale / defaults.REFERENCE_TIME_SCALE
        return self.declare_accumulators(trials, error_mean=1.0, advantage=2.0, sd=2, bounds=(-4, 10)) | {
            "threshold": defaults.build_positive_parameter(
                Normal(time_ratio, time_ratio), (0.05 * time_ratio, 6 * time_ratio), 0.1 * time_ratio
            ),
            "start_range": defaults.build_variability_parameter(
                HalfNormal(time_ratio), 5 * time_ratio, 0.1 * time_ratio
            ),
            "nondecision": defaults.build_nondecision_parameter(time_scale),
            "spread": replace(defaults.build_positive_parameter(LogNormal(0, 0.5), (0.1, 5), 0.1), value=1.0),
        }

    def sample_finishing_times(
        self, value: Array, parameters: Arrays, shape: tuple[int, ...], rng: np.random.Generator
    ) -> Array:
        spread = parameters["spread"]
        log_tail_probability = special.log_ndtr(value / spread) - rng.standard_exponential(shape)
        speed = value - spread * special.ndtri_exp(log_tail_probability)
        return (parameters["threshold"] + parameters["start_range"] * rng.random(shape)) / speed

    def compute_log_factor(self, time: Array, is_winner: Array, value: Array, parameters: Arrays) -> Array:
        rate, distance, start_range = (
            length / parameters["spread"]
            for length in (value, parameters["threshold"], parameters["start_range"])
        )
        dtype = get_precision(parameters)
        log_masses = [map_blocks(fill_log_normal_cdf, score, dtype=dtype) for score in (rate, -rate)]
        arguments = time, is_winner, rate, distance, start_range, *log_masses
        return map_blocks(fill_ballistic_factors, *arguments, dtype=dtype)
