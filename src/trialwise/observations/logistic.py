"""The logistic model of two responses without response times."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.data.cells import format_values
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.errors import InputError
from trialwise.observations import defaults
from trialwise.observations.choice_models import ChoiceModel
from trialwise.priors import Normal
from trialwise.vector_math import softplus

# It gives a standardised covariate's weight the prior Normal(0, 2) of Ashwood et al. (2022).
LOG_ODDS_PRIOR_SD = 4.0
LOG_ODDS_STEP_SCALE = 0.1


@dataclass(frozen=True)
class Logistic(ChoiceModel):
    """P(upper response) = 1 / (1 + exp(-`log_odds`)). Response times are not scored.

    Parameters
    ----------
    coding
        "accuracy", whose upper response is the correct one; "choice", whose upper response is the second of
        the data's two levels; or None to follow the data. On a design, None simulates choices.
    """

    timed = False
    design_coding = "choice"

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        if len(labels := self.get_response_labels(trials)) != 2:
            raise InputError(
                f"Logistic scores two responses, and the data have {len(labels)}: {format_values(labels)}. "
                'Use Softmax, or score correctness with Logistic("accuracy").'
            )
        settings = defaults.build_transition_priors(LOG_ODDS_STEP_SCALE)
        return {"log_odds": Parameter(Normal(0, LOG_ODDS_PRIOR_SD), settings=settings)}

    def sample(self, data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        probability = special.expit(parameters["log_odds"])
        is_upper = rng.random(np.shape(probability)) < probability
        return {"response": np.where(np.isnan(probability), np.nan, is_upper)}

    def log_odds(self, data: Arrays, parameters: Arrays) -> Array:
        return (2 * data["response"] - 1) * parameters["log_odds"]

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        return -softplus(-self.log_odds(data, parameters))
