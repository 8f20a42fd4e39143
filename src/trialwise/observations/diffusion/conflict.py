"""What the diffusion models of conflict tasks share."""

import math
import re
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.errors import InputError
from trialwise.observations import defaults
from trialwise.observations.diffusion.base import TwoBoundModel, build_nondecision_range
from trialwise.observations.diffusion.first_passage.process import Process
from trialwise.priors import Normal

CONGRUENCY_PATTERN = re.compile(r"congr|compatib", re.IGNORECASE)


@dataclass(frozen=True)
class ConflictModel(TwoBoundModel):
    """A diffusion process whose drift depends on time and on whether the trial is congruent.

    Its inputs are "congruency" (1, -1, or 0 if neutral) and, under choice coding, "sign" (1 if the upper
    response is correct, and otherwise -1).
    """

    variability: bool = False

    @abstractmethod
    def build_drift_parameters(self, time_ratio: float) -> dict[str, Parameter]:
        """Declare the parameters of the drift. `time_ratio` is the time scale over its reference value."""

    @abstractmethod
    def build_process(self, sign: Array | float, congruency: Array, parameters: Arrays) -> Process:
        """Return the process of trials with these inputs."""

    def parameters(self, trials: Trials, time_scale: float) -> dict[str, Parameter]:
        self.inputs(trials)
        return {
            **self.build_drift_parameters(time_scale / defaults.REFERENCE_TIME_SCALE),
            **self.build_common_parameters(trials, time_scale),
            "nondecision_range": build_nondecision_range(time_scale, is_inferred=self.variability),
        }

    def inputs(self, trials: Trials) -> dict[str, Array]:
        name = type(self).__name__
        if "congruent" not in trials:
            column = _find_congruency_column(trials)
            example = f", as in `congruent={column!r}`" if column else ""
            raise InputError(
                f"{name} needs to know which trials are congruent. "
                f"Name that column with `congruent`{example}."
            )
        inputs = {"congruency": np.nan_to_num(2 * np.asarray(trials["congruent"], dtype=float) - 1)}
        if not self.uses_choice_coding(trials):
            return inputs
        if "stimulus" not in trials:
            raise InputError(
                f"{name} needs each trial's correct response. Name that column with `stimulus`, or code the "
                "responses with `correct`."
            )
        return inputs | {"sign": 2 * self.get_stimulus_codes(trials) - 1}

    def sample(self, data: Arrays, parameters: Arrays, rng: np.random.Generator) -> dict[str, Array]:
        return self._orient_process(data, parameters).sample(rng)

    def log_density(self, data: Arrays, parameters: Arrays) -> Array:
        return self._orient_process(data, parameters).log_density(data["rt"], data["response"])

    def log_cdf(self, data: Arrays, parameters: Arrays) -> Array:
        return self._orient_process(data, parameters).log_cdf(data["rt"], data["response"])

    def log_survival(self, deadline: Any, data: Arrays, parameters: Arrays) -> Array:
        return self._orient_process(data, parameters).log_survival(deadline)

    def _orient_process(self, data: Arrays, parameters: Arrays) -> Process:
        return self.build_process(data.get("sign", 1.0), data["congruency"], parameters)


def _find_congruency_column(trials: Trials) -> str | None:
    """Return the column whose name or first value matches `CONGRUENCY_PATTERN`, or None."""
    for name, column in trials.table.items():
        if CONGRUENCY_PATTERN.search(f"{name} {column.iloc[0]}"):
            return str(name)
    return None


def build_target_drift(time_ratio: float) -> Parameter:
    """Declare the drift that the target alone gives. Conflict tasks are easy, so it is large."""
    unit = 1 / math.sqrt(time_ratio)
    return Parameter(
        Normal(3 * unit, 2 * unit),
        (-4 * unit, 12 * unit),
        settings=defaults.build_transition_priors(0.5 * unit, is_volatile=True),
    )
