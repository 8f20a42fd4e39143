"""The base class of races: each response has an independent accumulator, and the first to finish responds."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import ClassVar

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.observations import defaults
from trialwise.observations.choice_models import OptionModel
from trialwise.priors import Normal

MATCH_PARAMETER = "match_advantage"


@dataclass(frozen=True)
class Race(OptionModel):
    """A race between independent accumulators. A subclass describes the finishing time of one.

    Parameters
    ----------
    coding
        "accuracy", "choice", or None to follow the data.
    matching
        Under choice coding with a stimulus, whether the accumulator of the response that matches the
        stimulus is faster by the parameter `match_advantage`.
    """

    matching: bool = field(default=False, metadata={"omit_default": True})

    accepts_deadline_arrays = True
    # 1 if a larger value of a response's parameter makes its accumulator faster, and -1 if slower.
    speed_sign: ClassVar[int] = 1

    @abstractmethod
    def compute_log_factor(self, time: Array, is_winner: Array, value: Array, parameters: Arrays) -> Array:
        """Return one accumulator's log density where `is_winner`, and its log survival elsewhere.

        `time` is the decision time, which may be negative, and `value` the accumulator's own parameter.
        """

    @abstractmethod
    def sample_finishing_times(
        self, value: Array, parameters: Arrays, shape: tuple[int, ...], rng: np.random.Generator
    ) -> Array:
        """Draw the decision times of the accumulator with the parameter `value`. They may be infinite."""

    def declare_accumulators(
        self, trials: Trials, error_mean: float, advantage: float, sd: float, bounds: tuple[float, float]
    ) -> dict[str, Parameter]:
        """Declare each response's parameter, and `match_advantage` if it applies.

        The priors are normal with the SD `sd`. An error's is centred on `error_mean`, and a correct
        response's is faster by `advantage`.
        """
        names = self.get_option_parameter_names(trials)
        settings = defaults.build_transition_priors(0.15 * sd, is_volatile=True)
        if not self.uses_choice_coding(trials):
            advantages = [0.0, advantage]
        else:
            advantages = [0.0 if self._uses_stimulus(trials) else advantage / 2] * len(names)
        parameters = {
            name: Parameter(Normal(error_mean + self.speed_sign * shift, sd), bounds, settings=settings)
            for name, shift in zip(names, advantages, strict=True)
        }
        if self._uses_stimulus(trials):
            advantage_bounds = (advantage - 3 * sd, advantage + 4 * sd)
            parameters[MATCH_PARAMETER] = Parameter(
                Normal(advantage, sd), advantage_bounds, settings=settings
            )
        return parameters

    def inputs(self, trials: Trials) -> dict[str, Array]:
        stimulus = {"stimulus": self.get_stimulus_codes(trials)} if self._uses_stimulus(trials) else {}
        return super().inputs(trials) | stimulus

    def get_option_parameters(self, data: Arrays, parameters: Arrays) -> list[tuple[Array, Array]]:
        options = super().get_option_parameters(data, parameters)
        if MATCH_PARAMETER not in parameters:
            return options
        advantage = self.speed_sign * parameters[MATCH_PARAMETER]
        return [(code, value + advantage * (code == data["stimulus"])) for code, value in options]

    def sample(self, data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        options = self.get_option_parameters(data, parameters)
        shape = self.get_broadcast_shape(data, parameters)
        times = [self.sample_finishing_times(value, parameters, shape, rng) for _, value in options]
        response, time = self.select_min_cost_option(options, times)
        return {"response": response, "rt": time + parameters["nondecision"]}

    def factors(self, data: Arrays, parameters: Arrays) -> Sequence[Array]:
        """Return one term for each accumulator: the winner's density and the others' survival."""
        time = data["rt"] - parameters["nondecision"]
        return [
            self.compute_log_factor(time, data["response"] == code, value, parameters)
            for code, value in self.get_option_parameters(data, parameters)
        ]

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        return reduce(np.add, self.factors(data, parameters))

    def log_survival(self, deadline: float | Array, data: Arrays, parameters: Arrays) -> Array:
        return self.log_density({**data, "rt": np.asarray(deadline), "response": np.array(-1.0)}, parameters)

    def _uses_stimulus(self, trials: Trials) -> bool:
        return self.matching and self.uses_choice_coding(trials) and "stimulus" in trials
