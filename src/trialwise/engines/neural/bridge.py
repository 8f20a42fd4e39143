"""The bridge: the network head for a latent path's value at one trial, given its values at two others.

Given the static parameters, the posterior of the paths is a Markov chain. A trial between two sampled trials
therefore depends on those two neighbours alone. `path_sampling` builds whole paths from this conditional.

For each axis, the conditional is a mixture of a point mass at either neighbour's value and five logistic
distributions, clipped to the bounds. It can thus represent repeated values, jumps and mass on a bound.
"""

from typing import NamedTuple

import numpy as np

from trialwise.engines.neural.encoder import SmootherOutput
from trialwise.engines.neural.layers import Layers, Tensor

COARSE_STRIDE = 128  # The greatest distance to a neighbour, in trials.
COPY_COMPONENT_COUNT = 2
LOGISTIC_COMPONENT_COUNT = 5
OUTPUTS_PER_COMPONENT = 4  # Apart from its logit; see `compute_component_parameters`.
_COMPONENT_COUNT = COPY_COMPONENT_COUNT + LOGISTIC_COMPONENT_COUNT
_OUTPUT_WIDTH = _COMPONENT_COUNT + OUTPUTS_PER_COMPONENT * LOGISTIC_COMPONENT_COUNT
_FIRST_HIDDEN_WIDTH = 48
_SECOND_HIDDEN_WIDTH = 32
_SPAN_HIDDEN_WIDTH = 64
_STATIC_HIDDEN_WIDTH = 48
# The span and the static parameters add offsets to the first hidden layer and to the output layer.
_OFFSET_WIDTH = _FIRST_HIDDEN_WIDTH + _OUTPUT_WIDTH
_MAX_Z_SCORE = 6
# Offsets of the logits of the copy components.
_NEVER_REPEATS_PENALTY = 40
_MISSING_NEIGHBOUR_PENALTY = 60
_EQUAL_NEIGHBOURS_BONUS = 14


class BridgeSpans(NamedTuple):
    """(span,) indices of trials and of their neighbours. A missing neighbour has the trial's own index."""

    trial_indices: Tensor
    left_indices: Tensor
    right_indices: Tensor


class BridgeContext(NamedTuple):
    """The inputs that all draws of some spans share. The trailing dimension broadcasts over draws.

    Attributes
    ----------
    mean, sd : (3, axis, span, 1) tensor
        The smoothed marginals at the trial, at its left neighbour and at its right neighbour.
    neighbour_mask : (2, span, 1) tensor
        1 where the left or the right neighbour exists.
    relative_position : (span, 1) tensor
        The trial's position, from 0 at the left neighbour to 1 at the right one.
    layer_offsets : (axis, offset, span, 1) tensor
        The spans' additive contribution to the layers.
    """

    mean: Tensor
    sd: Tensor
    neighbour_mask: Tensor
    relative_position: Tensor
    layer_offsets: Tensor


def build_bridge_context(
    layers: Layers,
    smoothed: SmootherOutput,
    hidden_states: Tensor,
    cumulative_transitions: Tensor,
    spans: BridgeSpans,
) -> BridgeContext:
    """Return the context of `spans`. `hidden_states` are the smoother's states at the spans' trials."""
    xp = layers.xp
    span_count = len(spans.trial_indices)
    indices = xp.stack(list(spans))
    mean, sd = (xp.moveaxis(moment[:, indices], 1, 0) for moment in (smoothed.mean, smoothed.sd))
    neighbour_mask = (indices[1:] != spans.trial_indices).astype(np.float32)
    step_counts, reset_counts = xp.abs(
        xp.moveaxis(cumulative_transitions[:, :, indices[1:]], 2, 1)
        - cumulative_transitions[:, None, :, spans.trial_indices]
    )
    columns = [
        xp.log(step_counts + 0.2) * neighbour_mask[:, None] / 2,
        xp.minimum(reset_counts, 1),
        xp.arcsinh((mean[1:] - mean[0]) / sd[0]),
        xp.log(sd[1:] / sd[0]),
        xp.log(sd[:1] / layers.fixed_arrays["unit"][:, None]),
    ]
    features = xp.concatenate([*(column.reshape(-1, span_count) for column in columns), neighbour_mask]).T
    hidden = layers.relu(
        layers.apply_dense("span", xp.concatenate([hidden_states, features], axis=1), _SPAN_HIDDEN_WIDTH)
    )
    axis_count = mean.shape[1]
    offsets = layers.apply_dense(
        "span.offsets", xp.concatenate([hidden, features], axis=1), axis_count * _OFFSET_WIDTH, gain=0.3
    )
    offsets = offsets.T.reshape(axis_count, _OFFSET_WIDTH, span_count)
    span_lengths = xp.maximum(spans.right_indices - spans.left_indices, 1)
    position = ((spans.trial_indices - spans.left_indices) / span_lengths).astype(np.float32)
    return BridgeContext(*(array[..., None] for array in (mean, sd, neighbour_mask, position, offsets)))


def compute_static_offsets(layers: Layers, scores: Tensor, model_indicators: Tensor) -> Tensor:
    """Return the (axis, offset, row) contribution of (row, static) normal scores and of the model."""
    xp = layers.xp
    can_repeat = layers.fixed_arrays["stays"]
    axis_count = can_repeat.shape[1]
    x = xp.concatenate([scores, 2 * model_indicators], axis=1)
    hidden = layers.silu(layers.apply_dense("given", x, _STATIC_HIDDEN_WIDTH))
    offsets = layers.apply_dense(
        "given.offsets", xp.concatenate([hidden, x], axis=1), axis_count * _OFFSET_WIDTH, gain=0.3
    )
    # The copy components are disabled for an axis that never repeated a value in the simulations.
    penalties = np.zeros((_OFFSET_WIDTH, 1), np.float32)
    penalties[_FIRST_HIDDEN_WIDTH : _FIRST_HIDDEN_WIDTH + COPY_COMPONENT_COUNT] = _NEVER_REPEATS_PENALTY
    never_repeats = (model_indicators @ (1 - can_repeat)).T[:, None]
    return offsets.T.reshape(axis_count, _OFFSET_WIDTH, len(x)) - penalties * never_repeats


def compute_mixture_outputs(
    layers: Layers,
    context: BridgeContext,
    static_offsets: Tensor,
    neighbour_values: Tensor,
    values: Tensor,
    axes: slice,
) -> tuple[Tensor, Tensor]:
    """Compute the conditional mixtures of the latent axes `axes`.

    Parameters
    ----------
    layers : Layers
    context : BridgeContext
    static_offsets : (axis, offset, span or 1, draw) tensor
        From `compute_static_offsets`.
    neighbour_values : (2, axis, span, draw) tensor
        The values at the left and right neighbours; the marginal mean where a neighbour is missing.
    values : (axis, span, draw) tensor
        The values at the trial itself. Each axis is conditioned only on the axes before it.
    axes : slice

    Returns
    -------
    logits : (axis, component, span, draw) tensor
        The copy components come first.
    outputs : (axis, OUTPUTS_PER_COMPONENT * LOGISTIC_COMPONENT_COUNT, span, draw) tensor
    """
    xp = layers.xp
    axis_count, span_count, draw_count = values.shape
    low, high, is_discrete = layers.fixed_arrays["slots"][:, axes, None, None]
    mean, sd = context.mean[:, axes], context.sd[:, axes]
    neighbours = neighbour_values[:, axes]
    has_both_neighbours = context.neighbour_mask[0] * context.neighbour_mask[1]
    neighbour_distance = xp.abs(neighbours[1] - neighbours[0])
    bound_distances = xp.minimum(neighbours - low, high - neighbours)
    has_equal_neighbours = has_both_neighbours * (neighbour_distance == 0)
    selected_count = len(neighbour_distance)
    flat_shape = (selected_count, -1, span_count * draw_count)
    full_shape = (selected_count, -1, span_count, draw_count)

    # Every axis reads the z-scores of all axes, and features of its own neighbours.
    z_scores = (xp.concatenate([neighbour_values, values[None]]) - context.mean[0]) / context.sd[0]
    shared_features = xp.broadcast_to(
        xp.clip(z_scores, -_MAX_Z_SCORE, _MAX_Z_SCORE).reshape(1, 3 * axis_count, -1),
        (selected_count, 3 * axis_count, span_count * draw_count),
    )
    relative_distance = neighbour_distance / layers.fixed_arrays["unit"][axes, None, None]
    axis_features = xp.concatenate(
        [
            xp.clip((neighbours - mean[1:]) / sd[1:], -_MAX_Z_SCORE, _MAX_Z_SCORE),
            xp.log(xp.square((neighbours - mean[0]) / sd[0]) + 1),
            0.5 * xp.log(xp.clip(bound_distances / sd[0], 0, 1) + 0.02),
            (0.5 * has_both_neighbours * xp.log(relative_distance + 1e-4))[None],
            has_equal_neighbours[None],
        ]
    )
    features = xp.concatenate([shared_features, xp.moveaxis(axis_features, 0, 1).reshape(flat_shape)], axis=1)

    hidden = (_get_input_weights(layers, axis_count, len(axis_features), axes) @ features).reshape(full_shape)
    hidden += context.layer_offsets[axes, :_FIRST_HIDDEN_WIDTH]
    hidden += static_offsets[axes, :_FIRST_HIDDEN_WIDTH]
    hidden = layers.relu(hidden).reshape(flat_shape)
    hidden = layers.relu(
        layers.apply_batched_linear("bridge.hidden", hidden, _SECOND_HIDDEN_WIDTH, 1.4, axes, axis_count)
    )
    outputs = layers.apply_batched_linear("bridge", hidden, _OUTPUT_WIDTH, 0, axes, axis_count)
    outputs = outputs.reshape(full_shape)
    outputs += context.layer_offsets[axes, _FIRST_HIDDEN_WIDTH:]
    outputs += static_offsets[axes, _FIRST_HIDDEN_WIDTH:]

    # A continuous path with equal neighbours, away from its bounds, is constant between them.
    bonus = _EQUAL_NEIGHBOURS_BONUS * (1 - is_discrete) * has_equal_neighbours * (bound_distances[0] > 0)
    penalty = _MISSING_NEIGHBOUR_PENALTY * (1 - context.neighbour_mask)
    copy_logits = outputs[:, :COPY_COMPONENT_COUNT] + bonus[:, None] - penalty
    logits = xp.concatenate([copy_logits, outputs[:, COPY_COMPONENT_COUNT:_COMPONENT_COUNT]], axis=1)
    return logits, outputs[:, _COMPONENT_COUNT:]


def _get_input_weights(layers: Layers, axis_count: int, axis_feature_count: int, axes: slice) -> Tensor:
    """Return the first layer's weights, masked so that an axis reads only earlier axes at its trial."""
    mask = np.concatenate([np.ones((axis_count, 2 * axis_count)), np.tri(axis_count, k=-1)], axis=1)
    shared = layers.get_weight("bridge.shared", (axis_count, _FIRST_HIDDEN_WIDTH, 3 * axis_count), sd=0.2)
    per_axis = layers.get_weight("bridge.own", (axis_count, _FIRST_HIDDEN_WIDTH, axis_feature_count), sd=0.3)
    return layers.xp.concatenate([shared[axes] * mask[axes, None].astype(np.float32), per_axis[axes]], axis=2)


def compute_neighbour_weights(layers: Layers, relative_position: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights of the left and of the right neighbour in each logistic component's location.

    The components follow the left neighbour, the right one, their interpolation, and (two of them) neither.
    """
    zero = 0 * relative_position
    left_weights = layers.xp.stack([zero + 1, zero, 1 - relative_position, zero, zero])
    right_weights = layers.xp.stack([zero, zero + 1, relative_position, zero, zero])
    return left_weights, right_weights


def compute_component_parameters(
    layers: Layers, outputs: Tensor, weights: Tensor, neighbour_values: Tensor, mean: Tensor, sd: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the location and the scale of logistic components, from their outputs and neighbour `weights`.

    Two gates retain a fraction of the neighbours' residuals from their marginal means, and a fraction of the
    difference between those means and the trial's. With both saturated, the location equals the neighbours'
    weighted value exactly, so very small steps do not depend on the network's precision.
    """
    log_scale, shift, residual_gate, mean_gate = outputs
    scale = 0.3 * sd * layers.xp.exp(layers.xp.clip(1.5 * log_scale, -11, 4))
    residual = weights[0] * (neighbour_values[0] - mean[1]) + weights[1] * (neighbour_values[1] - mean[2])
    mean_difference = weights[0] * (mean[1] - mean[0]) + weights[1] * (mean[2] - mean[0])
    offset = (
        layers.sigmoid(2 - 2 * residual_gate) * residual + layers.sigmoid(-2 * mean_gate) * mean_difference
    )
    return mean[0] + offset + scale * shift, scale
