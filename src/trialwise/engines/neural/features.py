"""The network's input features: each trial's outcomes, and running summaries of earlier and later trials.

Datasets may be concatenated; `start_mask` marks the first trial of each. Missing values are NaN.
"""

import numba
import numpy as np

from trialwise.arrays import Array

_TIME_CONSTANTS = np.array([2.5, 8.0, 30.0])  # Of the running means, in trials.
# The slopes of the lower envelopes of the response times, in time scales per trial.
_ENVELOPE_SLOPES = np.array([0.001, 0.004, 0.016, 0.08])
_TIME_RESOLUTION = np.float32(0.03)  # The smallest relevant time difference, in time scales.


@numba.njit(cache=True)
def _compute_running_means(channels: Array, start_mask: Array, time_constants: Array) -> Array:
    """Return (trial, time constant, channel + 1) exponentially weighted means; the last is their weight."""
    channel_count = channels.shape[1]
    means = np.empty((len(channels), len(time_constants), channel_count + 1), np.float32)
    sums = np.zeros((len(time_constants), channel_count + 1))
    for t in range(len(channels)):
        if start_mask[t]:
            sums[:] = 0
        is_observed = not np.isnan(channels[t, 0])
        for k in range(len(time_constants)):
            rate = 1 / time_constants[k]
            weight = (1 - rate) * sums[k, channel_count] + (rate if is_observed else 0.0)
            sums[k, channel_count] = weight
            means[t, k, channel_count] = weight
            for c in range(channel_count):
                sums[k, c] = (1 - rate) * sums[k, c] + (rate * channels[t, c] if is_observed else 0.0)
                means[t, k, c] = sums[k, c] / weight if weight > 1e-200 else np.nan
    return means


@numba.njit(cache=True)
def _compute_lower_envelopes(times: Array, start_mask: Array, slopes: Array) -> Array:
    """Return the (trial, slope) minimum of time + slope * distance over the earlier trials."""
    envelopes = np.empty((len(times), len(slopes)), np.float32)
    for k in range(len(slopes)):
        envelope = np.nan
        for t in range(len(times)):
            envelope = np.nan if start_mask[t] else envelope + slopes[k]
            envelopes[t, k] = envelope
            if np.isnan(envelope) or times[t] < envelope:
                envelope = times[t]
    return envelopes


def _compute_causal_features(channels: Array, times: Array | None, start_mask: Array) -> tuple[Array, Array]:
    """Return summaries of the trials up to each one, and the lower envelopes of their times."""
    trial_count = len(start_mask)
    if times is None:
        means = _compute_running_means(channels, start_mask, _TIME_CONSTANTS)
        return means.reshape(trial_count, -1), np.empty((trial_count, 0), np.float32)

    prior_envelopes = _compute_lower_envelopes(times, start_mask, _ENVELOPE_SLOPES)
    envelopes = np.fmin(prior_envelopes, times[:, None])
    reference_envelope = envelopes[:, 1]
    # The envelope of the slower of two consecutive times is robust to a single anticipation.
    pair_maxima = np.where(start_mask, np.nan, np.maximum(times, np.roll(times, 1))).astype(np.float32)
    robust_envelope = _compute_lower_envelopes(pair_maxima, start_mask, _ENVELOPE_SLOPES[1:2])
    other_envelopes = np.column_stack([envelopes[:, [0, 2, 3]], robust_envelope])
    gaps = np.column_stack([times[:, None] - prior_envelopes, other_envelopes - reference_envelope[:, None]])

    log_excess = np.log(times - reference_envelope + _TIME_RESOLUTION)
    channels = np.column_stack([channels, log_excess, np.exp(log_excess / 2), np.exp(-log_excess / 2)])
    means = _compute_running_means(channels, start_mask, _TIME_CONSTANTS)
    means[:, :, -3:-1] = np.log(means[:, :, -3:-1])  # The two power means of the excess time.
    columns = [np.arcsinh(gaps / _TIME_RESOLUTION), envelopes, means.reshape(trial_count, -1)]
    return np.column_stack(columns), envelopes


def compute_trial_features(
    channels: Array, times: Array | None, covariates: Array, start_mask: Array
) -> tuple[Array, int]:
    """Compute the raw input features.

    Parameters
    ----------
    channels : (trial, channel) array
        The encoded outcomes.
    times : (trial,) array or None
        Response times, in time scales.
    covariates : (trial, covariate) array
    start_mask : (trial,) boolean array

    Returns
    -------
    features : (trial, feature) float32 array
    causal_count : int
        The number of leading features that do not depend on later trials.
    """
    past_features, past_envelopes = _compute_causal_features(channels, times, start_mask)
    reversed_times = None if times is None else times[::-1].copy()
    reversed_features, reversed_envelopes = _compute_causal_features(
        channels[::-1].copy(), reversed_times, np.roll(start_mask, -1)[::-1].copy()
    )
    future_envelopes = reversed_envelopes[::-1]
    interactions = (covariates[:, :, None] * channels[:, None, :]).reshape(len(start_mask), -1)
    causal_blocks = [covariates, np.isnan(channels[:, :1]), channels, interactions, past_features]
    envelopes = np.fmin(past_envelopes, future_envelopes)
    other_blocks = [reversed_features[::-1], envelopes]
    if times is not None:
        gaps = np.column_stack([times[:, None] - envelopes, past_envelopes - future_envelopes])
        other_blocks.append(np.arcsinh(gaps / _TIME_RESOLUTION))
    features = np.concatenate(causal_blocks + other_blocks, axis=1, dtype=np.float32)
    return features, sum(block.shape[1] for block in causal_blocks)
