"""Sampling the outcomes that a file would hold, after lapses, deadlines and truncation."""

from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.models import lapses
from trialwise.models.response_window import ResponseWindow
from trialwise.observations.base import ObservationModel

# A removed trial is drawn again, in rounds of at most this many draws. It is missed after so many attempts.
MAX_ROUND_SIZE = 2**18
MAX_ATTEMPTS = 4096


class OutcomeSampler(NamedTuple):
    """An observation model, and the lapse process that is mixed with it."""

    observation: ObservationModel
    time_scale: float
    response_count: int

    def sample_with_lapses(
        self, inputs: Arrays, parameters: Arrays, lapse_rate: Array, rng: np.random.Generator
    ) -> tuple[dict[str, Array], Array]:
        """Return the outcomes and the mask of lapses, in the shape of `parameters`."""
        sampled = self.observation.sample(inputs, parameters, rng)
        outcomes = {name: np.asarray(values, dtype=float) for name, values in sampled.items()}
        if not lapse_rate.any():
            return outcomes, np.zeros(next(iter(outcomes.values())).shape, dtype=bool)
        return outcomes, lapses.inject_lapses(outcomes, lapse_rate, self.time_scale, self.response_count, rng)

    def sample_truncated(
        self,
        inputs: Arrays,
        parameters: Arrays,
        lapse_rate: Array,
        window: ResponseWindow,
        rng: np.random.Generator,
    ) -> tuple[dict[str, Array], Array]:
        """`sample_with_lapses` for (batch, trial) `parameters`, given that truncation keeps the trial."""
        outcomes, lapse_mask = self.sample_with_lapses(inputs, parameters, lapse_rate, rng)
        rows, trials = np.nonzero(_find_removed(outcomes, window))
        attempt_count = 1
        while len(rows) and attempt_count < MAX_ATTEMPTS:
            repeat_count = min(attempt_count, max(MAX_ROUND_SIZE // len(rows), 1))
            index = np.tile(rows, (repeat_count, 1)), trials
            redrawn, redrawn_lapses = self.sample_with_lapses(
                {name: column[trials] for name, column in inputs.items()},
                {
                    name: np.broadcast_to(values, lapse_mask.shape)[index]
                    for name, values in parameters.items()
                },
                np.broadcast_to(lapse_rate, lapse_mask.shape)[rows, trials],
                rng,
            )
            is_removed = _find_removed(redrawn, window.select_trials(trials))
            first_kept = is_removed.argmin(axis=0), np.arange(len(rows))
            for name, values in redrawn.items():
                outcomes[name][rows, trials] = values[first_kept]
            lapse_mask[rows, trials] = redrawn_lapses[first_kept]
            rows, trials = rows[is_removed[first_kept]], trials[is_removed[first_kept]]
            attempt_count += repeat_count
        for values in outcomes.values():
            values[rows, trials] = np.nan
        return outcomes, lapse_mask


def find_unrecorded_times(outcomes: Arrays, window: ResponseWindow) -> Array:
    """Return a mask of the outcomes whose response is withheld, comes after the deadline or never comes."""
    is_late = (outcomes["rt"] > window.deadline) | np.isposinf(outcomes["rt"])
    return (
        is_late if window.withheld_code is None else is_late | (outcomes["response"] == window.withheld_code)
    )


def _find_removed(outcomes: Arrays, window: ResponseWindow) -> Array:
    is_kept = outcomes["rt"] > window.deadline
    if window.withheld_code is not None:
        is_kept = find_unrecorded_times(outcomes, window)
    return ~is_kept & ((outcomes["rt"] < window.low) | (outcomes["rt"] > window.high))
