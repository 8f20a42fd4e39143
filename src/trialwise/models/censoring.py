"""The probability that no response is recorded by a given time."""

import math

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.models.log_space import compute_log_sum_exp
from trialwise.observations.base import ObservationModel

# Columns of a likelihood's data. The spaces keep them apart from an observation model's inputs.
DEADLINE_KEY = "deadline of trial"
WITHHELD_KEY = "code of withheld response"
# The Gauss-Legendre rule that integrates the density's tail, for a model without `log_survival`.
TAIL_NODES, TAIL_WEIGHTS = special.roots_sh_legendre(24)


def compute_log_no_response(
    observation: ObservationModel,
    times: Array,
    response_count: int,
    data: Arrays,
    parameters: Arrays,
    *,
    may_be_early: bool = False,
) -> Array:
    """Return log P(rt > `times`, or the response is the withheld one).

    `times` are in seconds, may be infinite, and have the shape of a column of `data`. With `may_be_early`,
    they may precede most responses, where the integral of a density's tail is inaccurate.
    """
    terms = []
    if WITHHELD_KEY in data:
        terms.append(observation.log_cdf(_replace_outcomes(data, times, data[WITHHELD_KEY]), parameters))
    is_finite = np.isfinite(times)
    if is_finite.any():
        finite_times = np.where(is_finite, times, times.min())
        if observation.implements_method("log_survival"):
            log_survival = _call_log_survival(observation, finite_times, data, parameters)
        else:
            integrate = _subtract_distribution if may_be_early else _integrate_tail
            log_survival = integrate(observation, finite_times, response_count, data, parameters)
        terms.append(log_survival if is_finite.all() else np.where(is_finite, log_survival, -np.inf))
    return compute_log_sum_exp(terms) if terms else np.full(times.shape, -np.inf)


def _call_log_survival(
    observation: ObservationModel, times: Array, data: Arrays, parameters: Arrays
) -> Array:
    if times.min() == times.max():
        return observation.log_survival(float(times.min()), data, parameters)
    if observation.accepts_deadline_arrays:
        return observation.log_survival(times, data, parameters)
    trial_axis = int(np.argmax(times.shape)) - times.ndim

    def select_trials(arrays: Arrays, mask: Array) -> Arrays:
        return {
            name: values.compress(mask, trial_axis) if values.shape[trial_axis] > 1 else values
            for name, values in arrays.items()
        }

    result = np.empty(np.broadcast_shapes(times.shape, *map(np.shape, parameters.values())))
    for time in np.unique(times):
        mask = times.ravel() == time
        result[..., mask, *[slice(None)] * (-1 - trial_axis)] = observation.log_survival(
            float(time), select_trials(data, mask), select_trials(parameters, mask)
        )
    return result


def _integrate_tail(
    observation: ObservationModel, times: Array, response_count: int, data: Arrays, parameters: Arrays
) -> Array:
    # Substituting rt = time / node maps the tail to (0, 1).
    terms = (
        observation.log_density(_replace_outcomes(data, times / node, response), parameters)
        + np.log(weight * times / node**2)
        for node, weight in zip(TAIL_NODES, TAIL_WEIGHTS, strict=True)
        for response in range(response_count)
    )
    return np.minimum(compute_log_sum_exp(terms), 0.0)


def _subtract_distribution(
    observation: ObservationModel, times: Array, response_count: int, data: Arrays, parameters: Arrays
) -> Array:
    log_total = compute_log_sum_exp(
        observation.log_cdf(_replace_outcomes(data, times, response), parameters)
        for response in range(response_count)
    )
    return np.log(-np.expm1(np.minimum(log_total, -math.ulp(1.0))))


def _replace_outcomes(data: Arrays, rt: Array, response: Array | int) -> Arrays:
    outcomes = {"rt": rt, "response": response}
    return {
        name: np.full(column.shape, outcomes[name], dtype=float) if name in outcomes else column
        for name, column in data.items()
    }
