"""The softmax model of choices without response times."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.learners.base import Learner, LearnerSum
from trialwise.observations import defaults
from trialwise.observations.choice_models import OptionModel
from trialwise.priors import LogNormal, Normal


def _declare_sensitivity(value_range: float) -> Parameter:
    """Declare the inverse temperature, for values that differ by up to `value_range`."""
    prior = LogNormal(1 - math.log(value_range), 1)
    return defaults.build_positive_parameter(prior, (0.05 / value_range, 50 / value_range), 0.3 / value_range)


@dataclass(frozen=True)
class Softmax(OptionModel):
    """P(response) is proportional to exp(`sensitivity` * `value_<response>`).

    Only differences between values matter, so the first response's is 0 by default.
    The defaults suit values of about 1, such as a learner's expected rewards.

    Parameters
    ----------
    coding
        "accuracy", "choice", or None to follow the data.
    learner
        A learner, such as `DeltaRule()`, or a sum of learners. Each response's value is then its output
        `value[<response>]`, and the prior of `sensitivity` is divided by the range of the rewards.
    """

    learner: Learner | LearnerSum | None = None

    parameter_prefix = "value_"
    timed = False

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        if self.learner is not None:
            return self._declare_learned_parameters(self.learner, trials)
        settings = defaults.build_transition_priors(0.1, is_volatile=True)
        values = {
            name: Parameter(Normal(0, 1), (-5, 5), settings=settings, value=None if code else 0.0)
            for code, name in enumerate(self.get_option_parameter_names(trials))
        }
        return values | {"sensitivity": _declare_sensitivity(value_range=1.0)}

    def _declare_learned_parameters(
        self, learner: Learner | LearnerSum, trials: Trials
    ) -> dict[str, Parameter]:
        value_range = learner.get_value_range(trials)
        values = {
            self.parameter_prefix + label: Parameter(Normal(0, value_range), value=learner[f"value[{label}]"])
            for label in self.get_response_labels(trials)
        }
        return values | {"sensitivity": _declare_sensitivity(value_range)}

    def sample(self, data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        options = self.get_option_parameters(data, parameters)
        shape = self.get_broadcast_shape(data, parameters)
        costs = [-parameters["sensitivity"] * value - rng.gumbel(size=shape) for _, value in options]
        return {"response": self.select_min_cost_option(options, costs)[0]}

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        options = self.get_option_parameters(data, parameters)
        utilities = [parameters["sensitivity"] * value for _, value in options]
        max_utility = reduce(np.maximum, utilities)
        chosen_utility = sum(
            np.where(data["response"] == code, utility, 0.0)
            for (code, _), utility in zip(options, utilities, strict=True)
        )
        log_normalizer = np.log(sum(np.exp(utility - max_utility) for utility in utilities))
        return chosen_utility - max_utility - log_normalizer
