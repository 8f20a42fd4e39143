"""Recorded and simulated outcomes, as the quantities that checks compare."""

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.models.binding import BoundModel

# Measures that are 1 or 0. "upper" is the last response, used if accuracy is undefined.
BINARY_MEASURES = ("correct", "upper")


def compute_measures(
    bound: BoundModel, outcomes: Arrays, trial_slice: slice = slice(None), include_unscored: bool = False
) -> dict[str, Array]:
    """Return the continuous outcomes, and then the response as one of `BINARY_MEASURES`.

    `outcomes` are (draw, trial) arrays of the trials in `trial_slice`. Unscored trials are NaN, as in the
    data, unless `include_unscored`.
    """
    trials = bound.trials
    observation = bound.model.observation
    measures = {name: values for name, values in outcomes.items() if name != "response"}
    if (response := outcomes.get("response")) is not None:
        is_choice_coded = (getattr(observation, "coding", None) or trials.coding.kind) == "choice"
        target: Array | int
        if is_choice_coded and "stimulus" not in trials:
            name = "upper"
            target = observation.responses(trials) - 1
        else:
            name = "correct"
            target = trials["stimulus"][trial_slice] if is_choice_coded else 1
        measures[name] = np.where(np.isnan(response + target), np.nan, response == target)
    is_included = bound.likelihood.scored[trial_slice] | include_unscored
    return {name: np.where(is_included, values, np.nan) for name, values in measures.items()}


def compute_observed_measures(bound: BoundModel) -> dict[str, Array]:
    """Return the measures of the data, each with shape (1, trial)."""
    outcomes = bound.model.observation.outcomes(bound.trials)
    return compute_measures(bound, {name: values[None] for name, values in outcomes.items()})


def get_primary_measure_names(measures: Arrays) -> tuple[str | None, str | None]:
    """Return the names of the first continuous and the first binary measure; None if absent."""
    return (
        next((name for name in measures if name not in BINARY_MEASURES), None),
        next((name for name in measures if name in BINARY_MEASURES), None),
    )
