"""The lapse process: a uniformly random response.

If times are scored, its time t has the density m / (m + t)^2, where m is the time scale.
"""

import numpy as np

from trialwise.arrays import Array


def compute_log_density(rt: Array, time_scale: float, response_count: int) -> Array:
    """Return the joint log density of a lapse's response and its time `rt`, in seconds."""
    return np.log(time_scale / response_count) - 2 * np.log(time_scale + rt)


def compute_log_no_response(
    times: Array, time_scale: float, response_count: int, withheld_code: Array | None
) -> Array:
    """Return the log probability that a lapse comes after `times`, in seconds, or is a withheld response."""
    survival = time_scale / (time_scale + times)
    with np.errstate(divide="ignore"):
        return np.log(survival if withheld_code is None else survival + (1 - survival) / response_count)


def inject_lapses(
    outcomes: dict[str, Array], rate: Array, time_scale: float, response_count: int, rng: np.random.Generator
) -> Array:
    """Replace each outcome by a lapse with probability `rate`, in place, and return the mask of lapses."""
    lapse_mask = rng.random(next(iter(outcomes.values())).shape) < rate
    if "rt" in outcomes:
        quantile_levels = rng.random(lapse_mask.sum())
        outcomes["rt"][lapse_mask] = time_scale * quantile_levels / (1 - quantile_levels)
    if "response" in outcomes:
        outcomes["response"][lapse_mask] = rng.integers(response_count, size=lapse_mask.sum())
    return lapse_mask
