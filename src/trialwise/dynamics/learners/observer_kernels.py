"""The belief updates of the Bayesian observers (after Daunizeau et al., 2010).

The stimulus is category 1 with probability s(z), s being the logistic function. Before a trial the observer
believes z ~ N(m0, w) and predicts p = s(m0). The stimulus gives the log likelihood ratio l, which is infinite
if it is unambiguous. Afterwards P(category 1) = q and z ~ N(m, v), where

    converged:  q = s(l + m),    m = m0 + w (q - s(m)),   1/v = 1/w + s(m)(1 - s(m))
    one step:   q = s(l + m0),   m = m0 + v (q - p),      1/v = 1/w + p (1 - p).

w is the last v plus the variance of z's steps. That is 0 (static), omega (dynamic), or exp(mh) (volatile),
where the log variance h takes steps of variance omega and has the belief N(mh, vh).

Each root is first approximated by a fixed number of steps, which vectorise over the batch. Where those have
not converged, a search with a bisection safeguard is used.
"""

import math

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.learners.kernel_utils import (
    compile_inline_kernel,
    compile_kernel,
    get_broadcast_element,
)
from trialwise.vector_math import exp

STATIC, DYNAMIC, VOLATILE = range(3)
BELIEF_OUTPUT_NAMES = (
    "prediction",
    "log_odds",
    "recognition",
    "prediction_error",
    "association",
    "uncertainty",
)
OUTPUT_NAMES = (*BELIEF_OUTPUT_NAMES, "log_volatility", "volatility_uncertainty")
# The rows of the (row, batch) array `belief`: the outputs, then s(m) and the previous v.
_BELIEF_ROW_COUNT = 10
P, M0, Q, PREDICTION_ERROR, M, V, MH, VH, S, V0 = range(_BELIEF_ROW_COUNT)
_STATE_ROWS = (S, M, V, MH, VH)
# The rows of the (row, batch) array `work` of the volatility update.
_WORK_ROW_COUNT = 5
H, SQUARED_CHANGE, PRECISION, STEP, CURVATURE = range(_WORK_ROW_COUNT)

_MAX_ITERATIONS = 200
_VECTORIZED_NEWTON_STEPS = 4
# Step sizes below which an iteration has converged. Halley's error is the cube of the step.
_HALLEY_TOLERANCE = 1e-4
_MEAN_TOLERANCE = 1e-13
_VECTORIZED_NEWTON_TOLERANCE = 1e-7
_NEWTON_TOLERANCE = 1e-9
_MIN_CURVATURE = 1e-9


@compile_inline_kernel
def _logistic(z: float) -> float:
    return 1 / (1 + exp(-z))


@compile_inline_kernel
def _compute_category_probability(evidence: float, m: float) -> float:
    if math.isinf(evidence):
        return 1.0 if evidence > 0 else 0.0
    return _logistic(evidence + m)


@compile_inline_kernel
def _compute_halley_step(displacement: float, s: float, q: float, w: float) -> tuple[float, bool]:
    """Return the Halley step from m = m0 + `displacement`, and whether the iteration has converged."""
    ds, dq = s * (1 - s), q * (1 - q)
    residual = displacement - w * (q - s)
    slope = 1 + w * (ds - dq)
    correction = residual * w * (ds * (1 - 2 * s) - dq * (1 - 2 * q))
    is_stable = abs(correction) < slope * slope
    step = -residual * slope / (slope * slope - (0.5 * correction if is_stable else 0.0))
    return step, is_stable & (abs(step) < _HALLEY_TOLERANCE)


@compile_inline_kernel
def _extrapolate_logistic(s: float, step: float) -> float:
    """Return s(m + step) to second order, given `s` = s(m)."""
    return s + step * s * (1 - s) * (1 + step * (0.5 - s))


@compile_kernel
def _solve_posterior_mean(m0: float, p: float, w: float, evidence: float) -> tuple[float, float]:
    """Return m and s(m), by Halley steps from m0 with a bisection safeguard."""
    m, s = m0, p
    low, high = m0 - w, m0 + w
    last_step = math.inf
    for _ in range(_MAX_ITERATIONS):
        q = _compute_category_probability(evidence, m)
        step, is_solved = _compute_halley_step(m - m0, s, q, w)
        if is_solved:
            return m + step, _extrapolate_logistic(s, step)
        low, high = (low, m) if m - m0 > w * (q - s) else (m, high)
        if not (low <= m + step <= high and abs(step) < 0.5 * last_step):
            step = 0.5 * (low + high) - m
        m += step
        last_step = abs(step)
        s = _logistic(m)
        if not last_step > _MEAN_TOLERANCE:
            break
    return m, s


@compile_inline_kernel
def _compute_energy(h: float, mh: float, wh: float, v0: float, squared_change: float) -> float:
    """Return twice the variational energy of h, given the expected `squared_change` in z."""
    variance = v0 + exp(h)
    return -((h - mh) ** 2) / wh - math.log(variance) - squared_change / variance


@compile_inline_kernel
def _compute_energy_derivatives(
    h: float, mh: float, precision: float, v0: float, squared_change: float
) -> tuple[float, float]:
    """Return the energy's first derivative, and minus its second derivative. `precision` is 1 / wh."""
    e = exp(h)
    inverse = 1 / (v0 + e)
    step_fraction = e * inverse
    scaled_change = squared_change * inverse
    slope = 0.5 * step_fraction * (scaled_change - 1) - (h - mh) * precision
    return slope, precision + 0.5 * step_fraction * (
        1 - step_fraction + scaled_change * (2 * step_fraction - 1)
    )


@compile_inline_kernel
def _is_energy_concave(wh: float, v0: float, squared_change: float) -> bool:
    """Return a sufficient condition for the energy to be concave in h."""
    return (squared_change < v0) | (wh * (squared_change - v0) ** 2 < 16 * squared_change * v0)


@compile_kernel
def _find_local_maximum(
    h: float, mh: float, wh: float, v0: float, squared_change: float
) -> tuple[float, float]:
    """Return a local maximum of the energy and its curvature, by safeguarded Newton steps from `h`."""
    low, high = (mh, math.log(squared_change - v0)) if squared_change > v0 + exp(mh) else (mh - 0.5 * wh, mh)
    h = min(h, high)
    last_step = math.inf
    curvature = 1 / wh
    for _ in range(_MAX_ITERATIONS):
        slope, curvature = _compute_energy_derivatives(h, mh, 1 / wh, v0, squared_change)
        step = slope / curvature
        low, high = (h, high) if slope > 0 else (low, h)
        if not (low <= h + step <= high and abs(step) < 0.5 * last_step):
            step = 0.5 * (low + high) - h
        h += step
        last_step = abs(step)
        if not last_step > _NEWTON_TOLERANCE:
            break
    return h, max(curvature, _MIN_CURVATURE)


@compile_kernel
def _find_global_maximum(mh: float, wh: float, v0: float, squared_change: float) -> tuple[float, float]:
    lower_maximum = _find_local_maximum(mh, mh, wh, v0, squared_change)
    if _is_energy_concave(wh, v0, squared_change):
        return lower_maximum
    upper_maximum = _find_local_maximum(math.inf, mh, wh, v0, squared_change)
    if _compute_energy(upper_maximum[0], mh, wh, v0, squared_change) > _compute_energy(
        lower_maximum[0], mh, wh, v0, squared_change
    ):
        return upper_maximum
    return lower_maximum


@compile_inline_kernel
def _update_log_odds(
    converged: bool, is_unambiguous: bool, belief: Array, log_ratios: Array, w: Array, is_solved: Array
) -> None:
    """From the rows P and M0 of `belief`, fill Q, M, V and S."""
    batch = range(len(w))
    if not converged:
        for b in batch:
            belief[Q, b] = _compute_category_probability(log_ratios[b], belief[M0, b])
            belief[V, b] = w[b] / (1 + w[b] * belief[P, b] * (1 - belief[P, b]))
            belief[M, b] = belief[M0, b] + belief[V, b] * (belief[Q, b] - belief[P, b])
            belief[S, b] = _logistic(belief[M, b])
        return
    q = 1.0 if log_ratios[0] > 0 else 0.0
    if is_unambiguous:
        for b in batch:
            belief[M, b] = belief[M0, b] + _compute_halley_step(0.0, belief[P, b], q, w[b])[0]
        for b in batch:
            belief[M, b] += _compute_halley_step(
                belief[M, b] - belief[M0, b], _logistic(belief[M, b]), q, w[b]
            )[0]
        for b in batch:
            s = _logistic(belief[M, b])
            step, is_solved[b] = _compute_halley_step(belief[M, b] - belief[M0, b], s, q, w[b])
            belief[Q, b], belief[M, b], belief[S, b] = q, belief[M, b] + step, _extrapolate_logistic(s, step)
    for b in batch:
        if not (is_unambiguous and is_solved[b]):
            belief[M, b], belief[S, b] = _solve_posterior_mean(
                belief[M0, b], belief[P, b], w[b], log_ratios[b]
            )
            belief[Q, b] = _compute_category_probability(log_ratios[b], belief[M, b])
    for b in batch:
        belief[V, b] = w[b] / (1 + w[b] * belief[S, b] * (1 - belief[S, b]))


@compile_inline_kernel
def _update_volatility(belief: Array, work: Array) -> None:
    """Update the rows MH and VH of `belief`, which hold the prediction on entry."""
    batch = range(belief.shape[1])
    for b in batch:
        work[H, b], work[PRECISION, b] = belief[MH, b], 1 / belief[VH, b]
        work[SQUARED_CHANGE, b] = (belief[M, b] - belief[M0, b]) ** 2 + belief[V, b]
    for _ in range(_VECTORIZED_NEWTON_STEPS):
        for b in batch:
            slope, curvature = _compute_energy_derivatives(
                work[H, b], belief[MH, b], work[PRECISION, b], belief[V0, b], work[SQUARED_CHANGE, b]
            )
            work[STEP, b], work[CURVATURE, b] = slope / curvature, curvature
            work[H, b] += slope / curvature
    for b in batch:
        maximum = work[H, b], work[CURVATURE, b]
        if not (
            abs(work[STEP, b]) < _VECTORIZED_NEWTON_TOLERANCE
            and _is_energy_concave(belief[VH, b], belief[V0, b], work[SQUARED_CHANGE, b])
        ):
            maximum = _find_global_maximum(
                belief[MH, b], belief[VH, b], belief[V0, b], work[SQUARED_CHANGE, b]
            )
        belief[MH, b], belief[VH, b] = maximum[0], 1 / maximum[1]


@compile_kernel
def run_observer(
    kind: int,
    converged: bool,
    states: Array,
    state_indices: Array,
    evidence: Array,
    omega: Array,
    output_indices: Array,
    out: Array,
) -> None:
    """Update `states` (p, m, v, mh, vh) over the trials, and fill `out`. NaN `evidence` means no stimulus."""
    batch_size = len(states)
    batch = range(batch_size)
    belief = np.zeros((_BELIEF_ROW_COUNT, batch_size))
    work = np.empty((_WORK_ROW_COUNT, batch_size))
    is_solved = np.empty(batch_size, dtype=np.bool_)
    w = np.empty(batch_size)
    log_ratios = np.empty(batch_size)
    step_variances = np.empty(batch_size)
    for t in range(len(state_indices)):
        if t == 0 or state_indices[t] != state_indices[t - 1]:
            for b in batch:
                for k, row in enumerate(_STATE_ROWS):
                    belief[row, b] = states[b, state_indices[t], k]
        if t == 0 or omega.shape[1] > 1:
            for b in batch:
                step_variances[b] = 0.0 if kind == STATIC else get_broadcast_element(omega, b, t)
        is_unambiguous = math.isinf(evidence[0, t]) and len(evidence) == 1
        for b in batch:
            log_ratios[b] = get_broadcast_element(evidence, b, t)
        for b in batch:
            belief[P, b], belief[M0, b], belief[V0, b] = belief[S, b], belief[M, b], belief[V, b]
        if kind == VOLATILE:
            for b in batch:
                w[b], belief[VH, b] = belief[V0, b] + exp(belief[MH, b]), belief[VH, b] + step_variances[b]
        else:
            for b in batch:
                w[b] = belief[V0, b] + step_variances[b]
        if math.isnan(log_ratios[0]):
            for b in batch:
                belief[Q, b], belief[V, b] = belief[P, b], w[b]
        else:
            _update_log_odds(converged, is_unambiguous, belief, log_ratios, w, is_solved)
            if kind == VOLATILE:
                _update_volatility(belief, work)
        for b in batch:
            belief[PREDICTION_ERROR, b] = belief[Q, b] - belief[P, b]
        for k in range(len(output_indices)):
            row = output_indices[k]
            for b in batch:
                out[k, b, t] = belief[row, b]
        if t == len(state_indices) - 1 or state_indices[t] != state_indices[t + 1]:
            for b in batch:
                for k, row in enumerate(_STATE_ROWS):
                    states[b, state_indices[t], k] = belief[row, b]
