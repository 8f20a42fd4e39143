"""The likelihood of trials that remained after times outside a range were removed.

Lapses were removed too. With the lapse rate l, the likelihoods p and q of the observation model and of a
lapse, and the probabilities P and Q that their trials remain,

    likelihood = ((1 - l) p + l q) / Z,    Z = (1 - l) P + l Q.

Z depends on each trial's parameters, so it cannot enter the coefficients of `mixture`. The likelihood equals
(1 - l) p' + l q for p' = (p + q (1 - Z) l / (1 - l)) / Z, and engines receive p' in place of p.
"""

from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.models import censoring, lapses
from trialwise.models.log_space import MIN_PROBABILITY, compute_log_sum_exp
from trialwise.models.response_window import ResponseWindow
from trialwise.observations.base import ObservationModel

# Columns of a likelihood's data: the limits in seconds, log q and Q.
LOW_KEY = "lower truncation limit"
HIGH_KEY = "upper truncation limit"
LAPSE_LIKELIHOOD_KEY = "log likelihood of lapse"
LAPSE_MASS_KEY = "remaining mass of lapse"
# The trial parameter that carries an inferred lapse rate to the likelihood.
LAPSE_PARAMETER = "lapse_rate"
# P is a difference of two numerical integrals. If rounding made it too small, the likelihood would be huge.
MIN_REMAINING_MASS = 1e-4


def build_truncation_columns(
    window: ResponseWindow, lapse_log_likelihood: Array, time_scale: float, response_count: int
) -> dict[str, Array]:
    """Return the (trial,) columns that `Truncation` reads, except those of `censoring`."""
    low, high, deadline = (
        np.exp(lapses.compute_log_no_response(times, time_scale, response_count, window.withheld_code))
        for times in (window.low, window.high, window.deadline)
    )
    lapse_mass = low - np.where(np.isfinite(window.high), high - deadline, 0.0)
    return {
        LOW_KEY: window.low,
        HIGH_KEY: window.high,
        LAPSE_LIKELIHOOD_KEY: lapse_log_likelihood,
        LAPSE_MASS_KEY: lapse_mass,
    }


@dataclass(frozen=True, eq=False)
class Truncation:
    """The renormalisation of one observation model. `lapse_rate` is None if it is inferred."""

    observation: ObservationModel
    response_count: int
    lapse_rate: float | None

    def compute_remaining_mass(self, data: Arrays, parameters: Arrays) -> Array:
        """Return Z, the probability that a trial remains in the file."""

        def compute_no_response(key: str) -> Array:
            return np.exp(
                censoring.compute_log_no_response(
                    self.observation, data[key], self.response_count, data, parameters, may_be_early=True
                )
            )

        mass = compute_no_response(LOW_KEY)
        if (has_high := np.isfinite(data[HIGH_KEY])).any():
            late_mass = compute_no_response(HIGH_KEY) - compute_no_response(censoring.DEADLINE_KEY)
            mass = mass - np.where(has_high, late_mass, 0.0)
        lapse_rate = self._get_lapse_rate(parameters)
        return (1 - lapse_rate) * np.maximum(mass, MIN_REMAINING_MASS) + lapse_rate * data[LAPSE_MASS_KEY]

    def renormalize(self, log_likelihood: Array, mass: Array, data: Arrays, parameters: Arrays) -> Array:
        """Return log p', from `log_likelihood`, which is log p, and the remaining `mass` Z."""
        lapse_rate = self._get_lapse_rate(parameters)
        if np.any(lapse_rate):
            weight = (1 - mass) * (lapse_rate / np.maximum(1 - lapse_rate, MIN_PROBABILITY))
            log_excess = data[LAPSE_LIKELIHOOD_KEY] + np.log(np.maximum(weight, MIN_PROBABILITY))
            log_likelihood = compute_log_sum_exp([log_likelihood, log_excess])
        return log_likelihood - np.log(mass)

    def _get_lapse_rate(self, parameters: Arrays) -> Array | float:
        return parameters[LAPSE_PARAMETER] if self.lapse_rate is None else self.lapse_rate
