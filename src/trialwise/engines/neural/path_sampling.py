"""Sampling of whole latent paths from the bridge, by recursive bisection.

Every COARSE_STRIDE-th trial is sampled given the previous such trial. Each interval is then bisected until no
trial is left, so approximation errors accumulate over at most log2(COARSE_STRIDE) levels.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from trialwise.arrays import Array, retain_heap_pages
from trialwise.engines.neural.bridge import (
    COARSE_STRIDE,
    COPY_COMPONENT_COUNT,
    LOGISTIC_COMPONENT_COUNT,
    OUTPUTS_PER_COMPONENT,
    BridgeContext,
    BridgeSpans,
    build_bridge_context,
    compute_component_parameters,
    compute_mixture_outputs,
    compute_neighbour_weights,
    compute_static_offsets,
)
from trialwise.engines.neural.encoder import SmootherOutput
from trialwise.engines.neural.layers import Layers
from trialwise.engines.neural.mixtures import (
    draw_component_indices,
    draw_standard_logistic,
    draw_truncated_mixture,
)

_VALUES_PER_BLOCK = 10_000  # Small enough for the processor's cache.


def draw_paths(
    layers: Layers,
    smoothed: SmootherOutput,
    cumulative_transitions: Array,
    scores: Array,
    model_indicator: Array,
    upper_limits: Mapping[int, Array],
    rng: np.random.Generator,
) -> Array:
    """Sample the latent paths of one dataset.

    Parameters
    ----------
    layers : Layers
    smoothed : SmootherOutput
    cumulative_transitions : (2, axis, trial) array
    scores : (static, draw) array
        Normal scores of the static parameters.
    model_indicator : (1, model) array
    upper_limits : mapping of int to (trial, draw or 1) array
        By axis index, the values at which the conditionals are truncated.
    rng : numpy.random.Generator

    Returns
    -------
    (axis, trial, draw) array
    """
    trial_count, draw_count = smoothed.mean.shape[1], scores.shape[1]
    model_axes = np.flatnonzero((model_indicator @ layers.fixed_arrays["has_axis"])[0] > 0).tolist()
    if not model_axes:
        return np.empty((0, trial_count, draw_count), np.float32)
    retain_heap_pages()
    static_offsets = compute_static_offsets(layers, scores.T, np.repeat(model_indicator, draw_count, axis=0))
    static_offsets = np.ascontiguousarray(static_offsets)[:, :, None]
    levels = list(_iterate_bisection_levels(trial_count))
    spans = BridgeSpans(*(np.concatenate(indices) for indices in zip(*levels, strict=True)))
    hidden_states = smoothed.hidden_states[spans.trial_indices]
    full_context = build_bridge_context(layers, smoothed, hidden_states, cumulative_transitions, spans)

    paths = np.repeat(smoothed.mean[:, :, None], draw_count, axis=2)
    for block in _iterate_blocks(levels, max(_VALUES_PER_BLOCK // draw_count, 1)):
        context = BridgeContext(*(array[..., block, :] for array in full_context))
        trial_indices = spans.trial_indices[block]
        neighbours = np.stack([paths[:, spans.left_indices[block]], paths[:, spans.right_indices[block]]])
        values = paths[:, trial_indices]
        for axis in model_axes:
            limit = upper_limits[axis][trial_indices] if axis in upper_limits else None
            values[axis] = _draw_axis_values(
                layers, context, static_offsets, neighbours, values, axis, limit, rng
            )
        paths[:, trial_indices] = values
    return paths


def _iterate_bisection_levels(trial_count: int) -> Iterator[BridgeSpans]:
    """Yield the spans in sampling order. The neighbours of each level belong to earlier levels."""
    coarse = np.unique([*range(0, trial_count, COARSE_STRIDE), trial_count - 1])
    for k in range(len(coarse)):
        yield BridgeSpans(coarse[k : k + 1], coarse[[max(k - 1, 0)]], coarse[k : k + 1])
    left, right = coarse[:-1], coarse[1:]
    while (has_interior := right - left > 1).any():
        left, right = left[has_interior], right[has_interior]
        middle = (left + right) // 2
        yield BridgeSpans(middle, left, right)
        left, right = np.concatenate([left, middle]), np.concatenate([middle, right])


def _iterate_blocks(levels: list[BridgeSpans], block_size: int) -> Iterator[slice]:
    """Yield slices of the concatenated spans that do not cross a level boundary."""
    level_start = 0
    for level in levels:
        level_stop = level_start + len(level.trial_indices)
        for start in range(level_start, level_stop, block_size):
            yield slice(start, min(start + block_size, level_stop))
        level_start = level_stop


def _draw_axis_values(
    layers: Layers,
    context: BridgeContext,
    static_offsets: Array,
    neighbour_values: Array,
    values: Array,
    axis: int,
    upper_limit: Array | None,
    rng: np.random.Generator,
) -> Array:
    """Return (span, draw) values of one axis."""
    (logits,), (outputs,) = compute_mixture_outputs(
        layers, context, static_offsets, neighbour_values, values, slice(axis, axis + 1)
    )
    shape, size = values.shape[1:], values[0].size
    span_count = shape[0]
    neighbours, mean, sd = neighbour_values[:, axis], context.mean[:, axis], context.sd[0, axis]
    neighbour_weights = compute_neighbour_weights(layers, context.relative_position)
    low, high, is_discrete = layers.fixed_arrays["slots"][:, axis]

    # Only the selected component's parameters are computed.
    components = draw_component_indices(logits.reshape(-1, size), rng).reshape(shape)
    logistic_indices = np.maximum(components - COPY_COMPONENT_COUNT, 0).astype(np.intp)
    output_indices = logistic_indices.ravel() * size + np.arange(size)
    selected_outputs = outputs.reshape(OUTPUTS_PER_COMPONENT, -1).take(output_indices, axis=1)
    weight_indices = logistic_indices * span_count + np.arange(span_count)[:, None]
    location, scale = compute_component_parameters(
        layers,
        selected_outputs.reshape(OUTPUTS_PER_COMPONENT, *shape),
        [weights.take(weight_indices) for weights in neighbour_weights],
        neighbours,
        mean,
        sd,
    )
    logistic_draws = np.clip(location + scale * draw_standard_logistic(size, rng).reshape(shape), low, high)
    if is_discrete:
        logistic_draws = np.rint(logistic_draws)
    draws = np.where(components == 0, neighbours[0], np.where(components == 1, neighbours[1], logistic_draws))
    if upper_limit is None or not (exceeds_limit := draws > upper_limit).any():
        return draws

    # Resampling only the values above the limit, from the truncated mixture, gives the truncated mixture.
    span, draw = np.nonzero(exceeds_limit)
    point_masses = neighbours[:, span, draw]
    location, scale = compute_component_parameters(
        layers,
        outputs[:, span, draw].reshape(OUTPUTS_PER_COMPONENT, LOGISTIC_COMPONENT_COUNT, -1),
        [weights[:, span, 0] for weights in neighbour_weights],
        point_masses,
        mean[:, span, 0],
        sd[span, 0],
    )
    truncated_draws = draw_truncated_mixture(
        logits[:, span, draw],
        np.vstack([point_masses, location]),
        np.vstack([np.zeros_like(point_masses), scale]),
        np.broadcast_to(upper_limit, shape)[exceeds_limit],
        rng,
    )
    draws[exceeds_limit] = np.maximum(truncated_draws, low)
    return draws
