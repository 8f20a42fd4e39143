"""The shifted log-normal model of response times without choices."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.observations import defaults
from trialwise.observations.base import ObservationModel, require_outcome_column
from trialwise.priors import LogNormal, Normal, normal_log_density


@dataclass(frozen=True)
class ShiftedLogNormal(ObservationModel):
    """log(rt - `nondecision`) ~ Normal(`location`, `spread`), whichever response was given.

    Times are in seconds.
    """

    timed = True
    accepts_deadline_arrays = True

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        centre = math.log(time_scale / 2)
        return {
            "location": Parameter(
                Normal(centre, 1),
                (centre - 3, centre + 3),
                settings=defaults.build_transition_priors(0.1, is_volatile=True),
            ),
            "spread": defaults.build_positive_parameter(LogNormal(math.log(0.5), 0.6), (0.05, 3), 0.05),
            "nondecision": defaults.build_nondecision_parameter(time_scale),
        }

    def outcomes(self, trials: Trials) -> dict[str, Array]:
        return {"rt": require_outcome_column(trials, "rt", self)}

    def responses(self, trials: Trials) -> int:
        return 1

    def sample(self, data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        noise = rng.standard_normal(np.broadcast(*parameters.values()).shape)
        return {
            "rt": parameters["nondecision"] + np.exp(parameters["location"] + parameters["spread"] * noise)
        }

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        log_time = _compute_log_time(data["rt"] - parameters["nondecision"])
        score = (log_time - parameters["location"]) / parameters["spread"]
        jacobian = np.where(np.isneginf(log_time), 0.0, log_time) + np.log(parameters["spread"])
        return normal_log_density(score) - jacobian

    def log_survival(self, deadline: float | Array, data: Arrays, parameters: Arrays) -> Array:
        log_time = _compute_log_time(deadline - parameters["nondecision"])
        return special.log_ndtr((parameters["location"] - log_time) / parameters["spread"])


def _compute_log_time(time: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(time, 0.0))
