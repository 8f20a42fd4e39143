"""Deciding when to decide (Daunizeau et al., 2010): the choice and time of minimum posterior risk."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.learners.observers import Recognition, read_binary_stimuli
from trialwise.errors import InputError
from trialwise.observations import defaults
from trialwise.observations.base import require_outcome_column
from trialwise.observations.choice_models import ChoiceModel
from trialwise.priors import Beta, LogNormal, normal_log_density
from trialwise.vector_math import floored_log, softplus

# In seconds. A longer simulated time indicates degenerate parameters.
MAX_SIMULATED_TIME = 1e4


def compute_loss(choice: Array, category: Array, time: Array, time_cost: Array) -> Array:
    """Return the loss in units of one error: 1 for the wrong choice, and `time_cost` for each second."""
    return np.square(category - choice) + time_cost * time


def compute_belief_shift(choice: Array | float, parameters: Arrays) -> Array:
    """Return the change in the probability of `choice` from prediction to recognition."""
    return (2 * choice - 1) * (parameters["recognition"] - parameters["prediction"])


def compute_posterior_risk(choice: Array | float, time: Array, parameters: Arrays) -> Array:
    """Return the expected loss of `choice` at `time` seconds, under the belief at that time."""
    error_probability = choice + (1 - 2 * choice) * parameters["prediction"]
    completed_fraction = -np.expm1(-2 * parameters["sensitivity"] * time)
    error_reduction = compute_belief_shift(choice, parameters) * completed_fraction
    return error_probability - error_reduction + parameters["time_cost"] * time


def _compute_waiting_threshold(parameters: Arrays) -> Array:
    """The minimum belief shift for which waiting lowers the risk."""
    return parameters["time_cost"] / (2 * parameters["sensitivity"])


def compute_optimal_time(choice: Array | float, parameters: Arrays) -> Array:
    """Return the non-negative time, in seconds, at which `choice` has its minimum risk."""
    ratio = compute_belief_shift(choice, parameters) / _compute_waiting_threshold(parameters)
    return floored_log(ratio) * (0.5 / parameters["sensitivity"])


def compute_risk_difference(parameters: Arrays) -> Array:
    """Return the minimum risk of choice 0 minus that of choice 1. If positive, choice 1 is optimal."""
    belief_shift = compute_belief_shift(1.0, parameters)
    threshold = _compute_waiting_threshold(parameters)
    # Waiting helps only the choice that the stimulus favours.
    ratio = np.maximum(np.abs(belief_shift) / threshold, 1.0)
    waiting_gain = threshold * (ratio - 1 - floored_log(ratio))
    return 2 * parameters["prediction"] - 1 + np.copysign(waiting_gain, belief_shift)


@dataclass(frozen=True)
class TimedDecision(ChoiceModel):
    """An observer who responds at the time of minimum posterior risk.

    Within a trial, the belief that the stimulus is category 1 moves from `prediction` to `recognition` at the
    rate 2 * `sensitivity` per second. An error costs 1 and each second `time_cost`. The response time is the
    optimal time, plus `nondecision`, plus normal noise with SD `sd`. By default, `recognition` is that of the
    model's observer.

    Parameters
    ----------
    likelihood
        "joint" scores every choice and time. The choice's log odds are `determinism` times the risk that it
        saves. "correct" scores only the times of correct trials, as the paper does. `nondecision` is then
        confounded with `time_cost`, and is 0 by default.
    """

    coding: Literal["choice"] = field(default="choice", init=False, repr=False)
    likelihood: Literal["joint", "correct"] = "joint"

    accepts_deadline_arrays = True

    def __post_init__(self) -> None:
        if self.likelihood not in ("joint", "correct"):
            raise InputError(
                f'TimedDecision: `likelihood` must be "joint" or "correct"; got {self.likelihood!r}.'
            )

    @property
    def is_joint(self) -> bool:
        return self.likelihood == "joint"

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        read_binary_stimuli(trials, self)
        log_time_ratio = math.log(time_scale / defaults.REFERENCE_TIME_SCALE)
        parameters = {
            "prediction": Parameter(
                Beta(2, 2), (0, 1), (0, 1), settings=defaults.build_transition_priors(0.05), link="logit"
            ),
            "recognition": Parameter(Beta(1, 1), (0, 1), (0, 1), link="logit", value=Recognition()),
            "time_cost": _build_scale_parameter((-1.5 if self.is_joint else -3.0) - log_time_ratio, 2.0),
            "sensitivity": _build_scale_parameter((2.0 if self.is_joint else 1.5) - log_time_ratio, 1.0),
            "nondecision": _build_scale_parameter(-1.3 + log_time_ratio, 0.5, None if self.is_joint else 0.0),
            "sd": _build_scale_parameter(math.log(0.15 * time_scale), 0.7),
        }
        if self.is_joint:
            parameters["determinism"] = _build_scale_parameter(2.3, 1.0)
        return parameters

    def inputs(self, trials: Trials) -> dict[str, Array]:
        return {"stimulus": self.get_stimulus_codes(trials)}

    def outcomes(self, trials: Trials) -> dict[str, Array]:
        if self.is_joint:
            if "choice" not in trials:
                require_outcome_column(trials, "correct", self)
            return super().outcomes(trials)
        is_correct = require_outcome_column(trials, "correct", self) == 1
        return {"rt": np.where(is_correct, require_outcome_column(trials, "rt", self), np.nan)}

    def describe_scored_variables(self, trials: Trials) -> str:
        return super().describe_scored_variables(trials) if self.is_joint else "rt of correct responses"

    def responses(self, trials: Trials) -> int:
        return 2 if self.is_joint else 1

    def format_outcome_columns(self, trials: Trials, outcomes: Arrays) -> dict[str, Array]:
        # Normal noise can give a negative time, which is written as a missed trial.
        rt = np.where(outcomes["rt"] > 0, outcomes["rt"], np.nan)
        correct = outcomes.get("response", trials["stimulus"]) == trials["stimulus"]
        return {"rt": rt, "correct": np.where(np.isnan(rt), np.nan, correct)}

    def compute_expected_time(self, choice: Array | float, parameters: Arrays) -> Array:
        """Return the mean response time of `choice`, in seconds."""
        return parameters["nondecision"] + compute_optimal_time(choice, parameters)

    def sample(self, data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        shape = np.broadcast_shapes(*map(np.shape, [data["stimulus"], *parameters.values()]))
        outcomes = {}
        choice = np.nan_to_num(data["stimulus"])
        if self.is_joint:
            log_odds = parameters["determinism"] * compute_risk_difference(parameters)
            outcomes["response"] = choice = (rng.logistic(size=shape) < log_odds).astype(float)
        times = self.compute_expected_time(choice, parameters) + parameters["sd"] * rng.standard_normal(shape)
        if not (np.abs(times) < MAX_SIMULATED_TIME).all():
            raise InputError(
                "TimedDecision drew times of many hours. time_cost and sensitivity must be above 0, and the "
                "published prior of sd is too vague to simulate from: fix it, as in `values={'sd': 0.05}`."
            )
        return outcomes | {"rt": times}

    def residuals(self, data: Arrays, parameters: Arrays) -> Array:
        return data["rt"] - self.compute_expected_time(
            data["response" if self.is_joint else "stimulus"], parameters
        )

    def log_odds(self, data: Arrays, parameters: Arrays) -> Array:
        return (2 * data["response"] - 1) * parameters["determinism"] * compute_risk_difference(parameters)

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        sd = parameters["sd"]
        log_density = normal_log_density(self.residuals(data, parameters) / sd) - np.log(sd)
        if not self.is_joint:
            return log_density
        return log_density - softplus(-self.log_odds(data, parameters))

    def log_survival(self, deadline: float | Array, data: Arrays, parameters: Arrays) -> Array:
        def compute_log_survival(choice: Array | float) -> Array:
            return special.log_ndtr(
                (self.compute_expected_time(choice, parameters) - deadline) / parameters["sd"]
            )

        if not self.is_joint:
            return compute_log_survival(data["stimulus"])
        log_odds = parameters["determinism"] * compute_risk_difference(parameters)
        return np.logaddexp(
            special.log_expit(log_odds) + compute_log_survival(1.0),
            special.log_expit(-log_odds) + compute_log_survival(0.0),
        )


def _build_scale_parameter(log_median: float, log_sd: float, value: float | None = None) -> Parameter:
    return Parameter(
        LogNormal(log_median, log_sd),
        defaults.POSITIVE_RANGE,
        defaults.POSITIVE_RANGE,
        settings=defaults.build_transition_priors(0.1 * math.exp(log_median)),
        link="log",
        geometric=True,
        value=value,
    )
