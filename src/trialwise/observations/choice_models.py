"""Base classes of models that score a discrete response, coded 0, 1, ..."""

from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import get_likelihood_mask
from trialwise.errors import InputError
from trialwise.observations.base import ObservationModel, require_outcome_column


@dataclass(frozen=True)
class ChoiceModel(ObservationModel):
    """A model of the response and, unless `timed` is False, of its time.

    Parameters
    ----------
    coding
        "accuracy" for the responses error (0) and correct (1), "choice" for the data's response levels, or
        None to follow the data.
    """

    coding: Literal["accuracy", "choice"] | None = None

    timed = True
    # The coding that is simulated on a design whose responses have none.
    design_coding = "accuracy"

    def __post_init__(self) -> None:
        if self.coding not in ("accuracy", "choice", None):
            raise InputError(
                f'{type(self).__name__}: `coding` must be "accuracy", "choice" or None; got {self.coding!r}.'
            )

    def uses_choice_coding(self, trials: Trials) -> bool:
        return (self.coding or trials.coding.kind) == "choice"

    def get_response_labels(self, trials: Trials) -> tuple[str, ...]:
        """Return the responses' labels, in the order of their codes."""
        if self.uses_choice_coding(trials):
            return trials.coding.levels or ("0", "1")
        return "error", "correct"

    def responses(self, trials: Trials) -> int:
        return len(self.get_response_labels(trials))

    def outcomes(self, trials: Trials) -> dict[str, Array]:
        column = "choice" if self.uses_choice_coding(trials) else "correct"
        outcomes = {"response": require_outcome_column(trials, column, self)}
        if self.timed:
            outcomes["rt"] = require_outcome_column(trials, "rt", self)
        return outcomes

    def format_outcome_columns(self, trials: Trials, outcomes: Arrays) -> dict[str, Array]:
        columns = {"rt": outcomes["rt"]} if self.timed else {}
        response = outcomes["response"]
        if not self.uses_choice_coding(trials):
            return columns | {"correct": response}
        labels = np.array([*self.get_response_labels(trials), None], dtype=object)
        return columns | {"choice": labels[np.nan_to_num(response, nan=-1).astype(int)]}

    def describe_scored_variables(self, trials: Trials) -> str:
        # Among three or more responses, correctness does not identify the response.
        is_correctness_only = not self.uses_choice_coding(trials) and len(trials.coding.levels) > 2
        return ("correctness" if is_correctness_only else "response") + (" and rt" if self.timed else "")

    def get_stimulus_codes(self, trials: Trials) -> Array:
        """Return the (trial,) codes of the correct responses. They may be NaN only on unscored trials."""
        stimulus = np.asarray(trials["stimulus"], dtype=float)
        unknown_indices = np.flatnonzero(np.isnan(stimulus) & get_likelihood_mask(trials))
        if unknown_indices.size:
            index = unknown_indices[0]
            raise InputError(
                f"Subject {trials['subject'][index]}, trial {trials['trial'][index]}: the stimulus "
                f"is unknown, and {type(self).__name__} needs it. Name a complete column with `stimulus`, "
                "or leave such trials unscored with `ignore`."
            )
        return stimulus


@dataclass(frozen=True)
class OptionModel(ChoiceModel):
    """A model with one parameter for each response, named by `parameter_prefix` and the response's label."""

    parameter_prefix = ""

    def get_option_parameter_names(self, trials: Trials) -> list[str]:
        """Return the names of the responses' parameters, in the order of their codes."""
        return [self.parameter_prefix + label for label in self.get_response_labels(trials)]

    def inputs(self, trials: Trials) -> dict[str, Array]:
        # A density receives no `Trials`, so `data` holds the response code of each parameter.
        return {
            _format_code_key(name): np.full(len(trials), float(code))
            for code, name in enumerate(self.get_option_parameter_names(trials))
        }

    def get_option_parameters(self, data: Arrays, parameters: Arrays) -> list[tuple[Array, Array]]:
        """Return each response's code and parameter value, sorted by the parameter's name."""
        keys = {name: _format_code_key(name) for name in sorted(parameters)}
        return [(data[key], parameters[name]) for name, key in keys.items() if key in data]

    @staticmethod
    def get_broadcast_shape(data: Arrays, parameters: Arrays) -> tuple[int, ...]:
        return np.broadcast_shapes(*map(np.shape, [*data.values(), *parameters.values()]))

    @staticmethod
    def select_min_cost_option(options: list[tuple[Array, Array]], costs: list[Array]) -> tuple[Array, Array]:
        """Return the code of the option with the minimum cost, and that cost; NaN if any cost is NaN."""
        min_cost = reduce(np.minimum, costs)
        codes = np.select([cost == min_cost for cost in costs], [code for code, _ in options], np.nan)
        return codes, min_cost


def _format_code_key(parameter_name: str) -> str:
    return f"code of {parameter_name}"
