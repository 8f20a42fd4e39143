"""Mixtures of logistic distributions, and the network head for the static parameters."""

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.engines.neural.layers import Layers, Tensor
from trialwise.engines.neural.layout import MAX_NORMAL_SCORE

_COMPONENT_COUNT = 4
_HIDDEN_WIDTH = 48
_MIN_VARIATE = 1e-7  # Keeps the logarithms of uniform and exponential variates finite.


def draw_component_indices(logits: Array, rng: np.random.Generator) -> Array:
    """Return one component index for each column of (component, column) `logits`."""
    cumulative_weights = np.exp(logits - logits.max(axis=0))
    for row in range(1, len(cumulative_weights)):  # Much faster than cumsum along a short dimension.
        cumulative_weights[row] += cumulative_weights[row - 1]
    thresholds = rng.random(logits.shape[1], np.float32) * cumulative_weights[-1]
    return (cumulative_weights[:-1] < thresholds).sum(axis=0, dtype=np.int8)


def draw_standard_logistic(size: int, rng: np.random.Generator) -> Array:
    """Return `size` float32 draws from the standard logistic distribution."""
    uniform = np.maximum(rng.random(size, np.float32), _MIN_VARIATE)
    return np.log(uniform / (1 - uniform))


def draw_truncated_mixture(
    logits: Array, locations: Array, scales: Array, upper_limits: Array, rng: np.random.Generator
) -> Array:
    """Return one draw from each column's mixture, truncated at its upper limit.

    `logits`, `locations` and `scales` are (component, column). A component with scale 0 is a point mass.
    """
    column_count = logits.shape[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        z_scores = np.where(locations == upper_limits, 0.0, (upper_limits - locations) / scales).astype(float)
    log_masses = special.log_expit(z_scores)
    selected = draw_component_indices(logits + log_masses, rng), np.arange(column_count)
    log_levels = log_masses[selected] - np.maximum(rng.standard_exponential(column_count), _MIN_VARIATE)
    standard_quantiles = log_levels - np.log(-np.expm1(log_levels))
    return np.minimum(locations[selected] + scales[selected] * standard_quantiles, upper_limits)


def compute_static_mixtures(layers: Layers, summary: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the distribution of each static parameter's normal score, given the data and earlier scores.

    Parameters
    ----------
    layers : Layers
    summary : (column or 1, feature) tensor
        The smoother's summary. A column is a dataset in training, and a draw in inference.
    scores : (static, column) tensor

    Returns
    -------
    logits, locations, scales : (static, component, column) tensor
    """
    xp = layers.xp
    static_count, column_count = scores.shape
    embedding = layers.silu(layers.apply_dense("statics.gate", summary, 2 * _HIDDEN_WIDTH))
    data_features = xp.concatenate([embedding, summary], axis=1).T
    data_features = xp.broadcast_to(data_features, (static_count, *data_features.shape))
    earlier_scores = np.tri(static_count, k=-1, dtype=np.float32)[:, :, None] * scores
    data_term = layers.apply_batched_linear("statics.data", data_features, _HIDDEN_WIDTH)
    score_term = layers.apply_batched_linear("statics.earlier", earlier_scores, _HIDDEN_WIDTH, gain=0.5)
    hidden = xp.concatenate([layers.silu(data_term + score_term), earlier_scores], axis=1)
    outputs = layers.apply_batched_linear("statics", hidden, 3 * _COMPONENT_COUNT, gain=0)
    outputs = outputs.reshape(static_count, 3, _COMPONENT_COUNT, column_count)
    outputs = outputs + layers.get_weight("statics.bias", (static_count, 3, _COMPONENT_COUNT, 1), sd=0.3)
    # A term shared by the components lets their common location and scale converge faster.
    outputs = 0.5 * outputs + outputs.mean(axis=2, keepdims=True)
    return outputs[:, 0], outputs[:, 1], 0.5 * xp.exp(xp.clip(outputs[:, 2], -7, 1))


def draw_scores(
    layers: Layers,
    summary: Array,
    static_mask: Array,
    upper_limits: Array,
    draw_count: int,
    rng: np.random.Generator,
) -> Array:
    """Return (static, draw) normal scores below `upper_limits`; 0 for parameters outside `static_mask`."""
    scores = np.zeros((len(static_mask), draw_count), np.float32)
    for k in np.flatnonzero(static_mask):
        logits, locations, scales = (array[k] for array in compute_static_mixtures(layers, summary, scores))
        draws = draw_truncated_mixture(logits, locations, scales, upper_limits[k], rng)
        scores[k] = np.clip(draws, -MAX_NORMAL_SCORE, MAX_NORMAL_SCORE)
    return scores
