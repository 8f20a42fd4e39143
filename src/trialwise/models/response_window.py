"""Each trial's limits on a recorded response time, which the likelihood and the simulator share.

A trial without a response by its deadline is a timeout or, in a go/no-go task, a withheld response. Responses
outside the truncation were removed from the file, and so were timeouts whose deadline is not inside it.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array
from trialwise.data import time_limits
from trialwise.data.trials import Trials
from trialwise.models.clock import OFFSET_COLUMN, TICK_COLUMN
from trialwise.models.omissions import LIMIT_COLUMN
from trialwise.observations.base import ObservationModel

# A tick this close to a limit, in seconds, is inside it. Recorded times are often rounded to milliseconds.
TICK_TOLERANCE = 1e-3
MIN_TIME = 1e-9  # seconds; stands for a lower limit of 0


class ResponseWindow(NamedTuple):
    """(trial,) limits in seconds, before a coarse clock rounds the times.

    Attributes
    ----------
    deadline
        The trial is kept without a time if there is no response by then. Infinite if there is none.
    low, high
        A response before the deadline is kept only between them. `high` is infinite unless it precedes the
        deadline.
    withheld_code
        In a go/no-go task, the code of the response that is not recorded; otherwise None.
    """

    deadline: Array
    low: Array
    high: Array
    withheld_code: Array | None

    def select_trials(self, trials: Array | slice) -> ResponseWindow:
        """Return the limits of the trials at these indices."""
        codes = None if self.withheld_code is None else self.withheld_code[trials]
        return ResponseWindow(self.deadline[trials], self.low[trials], self.high[trials], codes)


def build_response_window(observation: ObservationModel, trials: Trials) -> ResponseWindow:
    """Return the limits of one subject's `trials`, for a timed `observation` model."""
    deadline = time_limits.get_deadlines(trials)
    if LIMIT_COLUMN in trials and np.isfinite(trials[LIMIT_COLUMN]).any():
        deadline = np.full(len(trials), np.nanmax(trials[LIMIT_COLUMN]))
    low, high = np.full(len(trials), -math.inf), np.full(len(trials), math.inf)
    if trials.coding.truncation:
        low, high = _find_truncation_limits(trials, *trials.coding.truncation)
        is_kept = time_limits.find_scorable_timeouts(trials) | trials.coding.go_nogo
        high = np.where(is_kept & (deadline <= high), math.inf, np.minimum(high, deadline))
        deadline = np.where(is_kept, deadline, math.inf)
    return ResponseWindow(deadline, low, high, _find_withheld_codes(observation, trials))


def _find_truncation_limits(trials: Trials, low: float, high: float) -> tuple[Array, Array]:
    """Truncation applied to recorded times, so on a coarse clock it kept or removed whole ticks."""
    lows, highs = np.full(len(trials), low), np.full(len(trials), high)
    if TICK_COLUMN in trials:
        is_coarse = trials[TICK_COLUMN] > 0
        ticks, offsets = trials[TICK_COLUMN][is_coarse], trials[OFFSET_COLUMN][is_coarse]
        lows[is_coarse] = offsets + ticks * (np.ceil((low - TICK_TOLERANCE - offsets) / ticks) - 0.5)
        highs[is_coarse] = offsets + ticks * (np.floor((high + TICK_TOLERANCE - offsets) / ticks) + 0.5)
    return np.maximum(lows, MIN_TIME), highs


def _find_withheld_codes(observation: ObservationModel, trials: Trials) -> Array | None:
    """The model's own coding of a withheld response, which under accuracy coding depends on the stimulus."""
    if not trials.coding.go_nogo:
        return None
    codes = time_limits.encode_go_nogo(np.zeros(len(trials), dtype=bool), trials)
    return observation.outcomes(replace(trials, frame=trials.frame.assign(**codes, rt=np.nan))).get(
        "response"
    )
