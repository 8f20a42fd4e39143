"""The recursions of a hidden Markov model, for a block of draws of the static parameters.

Each trial depends on the one before, so the draws are the last axis, over which the inner loops vectorise.
All floating-point arrays of a call have one type, single or double precision.
"""

import numba
import numpy as np

from trialwise.arrays import Array
from trialwise.vector_math import log

_kernel = numba.njit(cache=True, error_model="numpy", fastmath={"contract"})

# The floor of a logistic emission, in single precision.
MIN_EMISSION = 1e-30
# Products of predictive probabilities are moved into the logarithm below this.
_MIN_PRODUCT = 1e-100


@_kernel
def run_forward_pass(emissions: Array, matrices: Array, indices: Array, filtered: Array) -> Array:
    """Fill `filtered`, and return the (trial, draw) probability of each trial given the earlier ones.

    `emissions` is (state, trial, draw), and `filtered` (state, 1 + trial, draw). `matrices` is (transition,
    from, to, draw), and trial t is reached by the transition `indices[t]`.
    """
    state_count, trial_count, draw_count = emissions.shape
    predictive = np.zeros((trial_count, draw_count), emissions.dtype)
    joint = np.empty((state_count, draw_count), emissions.dtype)
    for k in range(state_count):
        for draw in range(draw_count):
            filtered[k, 0, draw] = 1 / state_count
    for t in range(trial_count):
        index = indices[t]
        for k in range(state_count):
            for draw in range(draw_count):
                joint[k, draw] = filtered[0, t, draw] * matrices[index, 0, k, draw]
            for j in range(1, state_count - 1):
                for draw in range(draw_count):
                    joint[k, draw] += filtered[j, t, draw] * matrices[index, j, k, draw]
            j = state_count - 1
            for draw in range(draw_count):
                value = joint[k, draw] + filtered[j, t, draw] * matrices[index, j, k, draw]
                value *= emissions[k, t, draw]
                joint[k, draw] = value
                predictive[t, draw] += value
        for k in range(state_count):
            for draw in range(draw_count):
                filtered[k, t + 1, draw] = joint[k, draw] / predictive[t, draw]
    return predictive


@_kernel
def run_backward_pass(
    emissions: Array, matrices: Array, indices: Array, filtered: Array, predictive: Array
) -> Array:
    """Smooth `filtered` in place, and return the log likelihood's derivative by each entry of `matrices`."""
    state_count, trial_count, draw_count = emissions.shape
    derivatives = np.zeros(matrices.shape, matrices.dtype)
    backward = np.ones((state_count, draw_count), emissions.dtype)
    weighted = np.empty((state_count, draw_count), emissions.dtype)
    for step in range(trial_count):
        t = trial_count - 1 - step
        index = indices[t]
        for k in range(state_count):
            for draw in range(draw_count):
                value = backward[k, draw]
                filtered[k, t + 1, draw] *= value
                weighted[k, draw] = value * emissions[k, t, draw] / predictive[t, draw]
                backward[k, draw] = 0
        for j in range(state_count):
            for k in range(state_count):
                for draw in range(draw_count):
                    value = weighted[k, draw]
                    derivatives[index, j, k, draw] += filtered[j, t, draw] * value
                    backward[j, draw] += matrices[index, j, k, draw] * value
    return derivatives


@_kernel
def sample_state_paths(filtered: Array, matrices: Array, indices: Array, draws: Array, paths: Array) -> None:
    """Replace the uniform numbers in (path, trial) `paths` by states, from the last trial to the first.

    `filtered` is (state, trial, draw), and path p belongs to the draw `draws[p]`.
    """
    state_count, trial_count, _ = filtered.shape
    cumulative = np.empty(state_count)
    for step in range(trial_count):
        t = trial_count - 1 - step
        for path in range(len(paths)):
            draw, total = draws[path], 0.0
            for k in range(state_count):
                transition = matrices[indices[t + 1], k, int(paths[path, t + 1]), draw] if step else 1.0
                total += filtered[k, t, draw] * transition
                cumulative[k] = total
            state = 0
            for k in range(state_count - 1):
                state += cumulative[k] <= paths[path, t] * total
            paths[path, t] = state


@_kernel
def sum_logarithms(probabilities: Array) -> Array:
    """Return the (draw,) sums of the logarithms of (trial, draw) `probabilities`, with few calls of log."""
    trial_count, draw_count = probabilities.shape
    totals, products = np.zeros(draw_count), np.ones(draw_count)
    for t in range(trial_count):
        small_count = 0
        for draw in range(draw_count):
            products[draw] *= probabilities[t, draw]
            small_count += products[draw] < _MIN_PRODUCT
        if small_count or t == trial_count - 1:
            for draw in range(draw_count):
                totals[draw] += log(products[draw]) if products[draw] > 1e-300 else -np.inf
                products[draw] = 1
    return totals


@_kernel
def convert_odds_to_emissions(odds_against: Array, weights: Array, floors: Array) -> None:
    """Replace the (trial, draw) odds against the response by weight * probability + floor."""
    one, minimum = np.float32(1), np.float32(MIN_EMISSION)
    for t in range(odds_against.shape[0]):
        for draw in range(odds_against.shape[1]):
            odds_against[t, draw] = weights[draw] / (one + odds_against[t, draw]) + (floors[draw] + minimum)


@_kernel
def differentiate_logistic(smoothed: Array, emissions: Array, weights: Array, floors: Array) -> Array:
    """Replace (trial, draw) state probabilities by the log likelihood's derivative by the log odds.

    Returns its (draw,) derivative by the floor.
    """
    one = np.float32(1)
    totals = np.zeros(smoothed.shape[1], smoothed.dtype)
    for t in range(smoothed.shape[0]):
        for draw in range(smoothed.shape[1]):
            ratio = smoothed[t, draw] / emissions[t, draw]
            attentive = emissions[t, draw] - floors[draw]
            smoothed[t, draw] = ratio * attentive * (one - attentive / weights[draw])
            totals[draw] += ratio
    return totals
