"""The stated deadlines and truncation of trials, and the responses of a go/no-go task."""

import math

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.data.trials import Trials

DEADLINE_COLUMN = "deadline"
GO_NOGO_LEVELS = ("nogo", "go")


def get_deadlines(trials: Trials) -> Array:
    """Return each trial's stated deadline in seconds; infinite where there is none."""
    if DEADLINE_COLUMN in trials:
        return trials[DEADLINE_COLUMN]
    return np.full(len(trials), trials.coding.deadline or math.inf)


def has_deadline(trials: Trials) -> bool:
    """Return whether a deadline was stated, as a number or as a column."""
    return trials.coding.deadline is not None or DEADLINE_COLUMN in trials


def find_scorable_timeouts(trials: Trials) -> Array:
    """Return a mask of the trials whose timeout would be scored: truncation ends after their deadline."""
    _, high = trials.coding.truncation or (0, math.inf)
    return get_deadlines(trials) < high


def find_withheld_responses(trials: Trials) -> Array:
    """Return a mask of the trials of a go/no-go task without a response."""
    if trials.coding.go_nogo and "choice" in trials:
        return trials["choice"] == 0
    return np.zeros(len(trials), dtype=bool)


def encode_go_nogo(has_response: Array, design: Trials | Arrays) -> dict[str, Array]:
    """Return the coded columns of go/no-go trials: `choice` and, if `design` has a stimulus, `correct`."""
    choice = has_response.astype(float)
    if "stimulus" not in design:
        return {"choice": choice}
    return {"choice": choice, "correct": 1 - np.abs(choice - design["stimulus"])}
