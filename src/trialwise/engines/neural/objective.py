"""The training objective: proper scoring rules for the simulated values. It uses no likelihood."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, log_softmax, logsumexp

from trialwise.engines.neural import bridge, encoder
from trialwise.engines.neural.batches import SPAN_STRIDE, TRIALS_PER_BATCH, TrainingBatch
from trialwise.engines.neural.encoder import EncoderOutput, NetworkSize, PackedInputs, SmootherOutput
from trialwise.engines.neural.layers import Layers, Tensor
from trialwise.engines.neural.mixtures import compute_static_mixtures

# A batch has thousands of trials but few datasets, so the per-dataset terms are noisy and have low weights.
LOSS_WEIGHTS = {
    "marginals": 1.0,
    "paths": 1.0,
    "filter": 0.3,
    "changes": 0.5,
    "lapses": 1.0,
    "statics": 0.04,
    "models": 0.15,
}
_MEAN_DATASETS_PER_BATCH = TRIALS_PER_BATCH / 550
# The filter needs no later trials, so it can be trained on a prefix of each batch.
_FILTER_TRIAL_COUNT = TRIALS_PER_BATCH // 3
_CHANGE_HALF_WINDOW = 4  # In trials.
# A continuous value is scored by the mass of an interval of this half-width, in residual SDs.
_BIN_HALF_WIDTH = 1e-6
_LOG_ZERO = -1e9


def _scan_recurrence(retention: Tensor, increments: Tensor, reverse: bool) -> Tensor:
    def scan_sequentially(retention: Tensor, increments: Tensor) -> Tensor:
        def advance_state(state: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return row[0] * state + row[1], state

        initial_state = jnp.zeros_like(increments[0])
        return jax.lax.scan(advance_state, initial_state, (retention, increments), reverse=reverse)[1]

    return jax.lax.platform_dependent(
        retention, increments, cpu=scan_sequentially, default=partial(scan_in_parallel, reverse=reverse)
    )


def scan_in_parallel(retention: Tensor, increments: Tensor, reverse: bool) -> Tensor:
    """Compute the linear recurrence in logarithmic depth, for accelerators."""

    def compose_steps(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return first[0] * second[0], second[0] * first[1] + second[1]

    _, next_states = jax.lax.associative_scan(compose_steps, (retention, increments), reverse)
    if reverse:
        return jnp.pad(next_states[1:], ((0, 1), (0, 0)))
    return jnp.pad(next_states[:-1], ((1, 0), (0, 0)))


@jax.custom_vjp
def compute_differentiable_recurrence(retention: Tensor, increments: Tensor) -> Tensor:
    """`layers.compute_linear_recurrence` on JAX. Its gradient is the same recurrence in reverse."""
    return _scan_recurrence(retention, increments, reverse=False)


def _compute_recurrence_forward(retention: Tensor, increments: Tensor) -> tuple[Tensor, Any]:
    states = compute_differentiable_recurrence(retention, increments)
    return states, (retention, states)


def _compute_recurrence_backward(residuals: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    retention, states = residuals
    increment_gradient = _scan_recurrence(retention, gradient, reverse=True)
    return increment_gradient * states, increment_gradient


compute_differentiable_recurrence.defvjp(_compute_recurrence_forward, _compute_recurrence_backward)


def compute_losses(layers: Layers, size: NetworkSize, batch: TrainingBatch) -> dict[str, Tensor]:
    """Return the unweighted scalar loss for each key of LOSS_WEIGHTS."""
    encoded = encoder.encode_inputs(layers, size, batch.inputs)
    smoothed = encoder.compute_smoothed_marginals(layers, size, batch.inputs, encoded, batch.model_indicators)
    axis_mask = (batch.inputs.dataset_mask.T @ (batch.model_indicators @ layers.fixed_arrays["has_axis"])).T
    return {
        "marginals": _compute_marginal_loss(layers, batch, smoothed, axis_mask),
        "paths": _compute_bridge_loss(layers, batch, smoothed, axis_mask),
        "filter": _compute_filter_loss(layers, size, batch),
        "changes": _compute_path_change_loss(layers, batch, encoded.hidden_states, axis_mask),
        "lapses": -log_sigmoid((2 * batch.lapse_mask - 1) * smoothed.lapse_logits).mean(),
        "statics": _compute_static_loss(layers, batch, smoothed),
        "models": _compute_classifier_loss(layers, batch, encoded),
    }


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / max(values.size, 1)


def _compute_marginal_loss(
    layers: Layers, batch: TrainingBatch, smoothed: SmootherOutput, axis_mask: Tensor
) -> Tensor:
    relative_sd = smoothed.sd / layers.fixed_arrays["unit"][:, None]
    z_scores = (batch.latent_paths - smoothed.mean) / smoothed.sd
    negative_log_density = jnp.log(relative_sd) + 0.5 * jnp.square(z_scores)
    # Weighting by the SD keeps precise trials from dominating the gradient (Seitzer et al., 2022).
    return _compute_masked_mean(negative_log_density * jax.lax.stop_gradient(relative_sd), axis_mask)


def _compute_static_loss(layers: Layers, batch: TrainingBatch, smoothed: SmootherOutput) -> Tensor:
    logits, locations, scales = compute_static_mixtures(layers, smoothed.summary, batch.scores.T)
    z = (batch.scores.T[:, None] - locations) / scales
    log_densities = logsumexp(log_softmax(logits, axis=1) + 2 * log_sigmoid(z) - z - jnp.log(scales), axis=1)
    static_mask = batch.model_indicators @ layers.fixed_arrays["has_static"]
    return -(log_densities.T * static_mask).sum() / _MEAN_DATASETS_PER_BATCH


def _compute_classifier_loss(layers: Layers, batch: TrainingBatch, encoded: EncoderOutput) -> Tensor:
    log_probabilities = log_softmax(encoder.compute_model_logits(layers, batch.inputs, encoded), axis=1)
    true_model_terms = (log_probabilities * batch.model_indicators.T).sum(axis=1)
    return -(batch.bootstrap_weights * true_model_terms).mean(axis=0).sum() / _MEAN_DATASETS_PER_BATCH


def _compute_filter_loss(layers: Layers, size: NetworkSize, batch: TrainingBatch) -> Tensor:
    prefix = slice(_FILTER_TRIAL_COUNT)
    inputs = PackedInputs(
        batch.inputs.features[prefix], batch.inputs.start_mask[prefix], batch.inputs.dataset_mask[:, prefix]
    )
    estimates = jnp.stack(encoder.compute_filtered_means(layers, size, inputs, batch.model_indicators))
    errors = jnp.square((estimates - batch.series_values.T[prefix]) / layers.fixed_arrays["causal_unit"])
    series_mask = inputs.dataset_mask.T @ (batch.model_indicators @ layers.fixed_arrays["has_series"])
    return _compute_masked_mean(errors, series_mask)


def _compute_path_change_loss(
    layers: Layers, batch: TrainingBatch, hidden_states: Tensor, axis_mask: Tensor
) -> Tensor:
    """Return an auxiliary loss: the trunk's error in predicting the size of the paths' local changes.

    Those changes distinguish the models, and give a denser training signal than one label per dataset.
    """
    paths = batch.latent_paths / layers.fixed_arrays["unit"][:, None]
    steps = jnp.abs(jnp.roll(paths, 1, axis=1) - paths)
    window_changes = jnp.abs(
        jnp.roll(paths, _CHANGE_HALF_WINDOW, axis=1) - jnp.roll(paths, -_CHANGE_HALF_WINDOW, axis=1)
    )
    targets = [
        0.5 * jnp.log(steps + 0.02) + 1,
        4 * jnp.tanh(jnp.square(steps / 2)),
        2 * jnp.tanh(window_changes),
    ]
    dataset_ids = jnp.cumsum(batch.inputs.start_mask)
    is_interior = jnp.roll(dataset_ids, _CHANGE_HALF_WINDOW) == jnp.roll(dataset_ids, -_CHANGE_HALF_WINDOW)
    estimates = layers.apply_dense(
        "changes", layers.apply_rms_norm(hidden_states), len(targets) * len(paths), gain=0
    )
    errors = jnp.square(estimates.T - jnp.concatenate(targets))
    return _compute_masked_mean(errors, jnp.tile(axis_mask, (len(targets), 1)) * is_interior)


def _compute_bridge_loss(
    layers: Layers, batch: TrainingBatch, smoothed: SmootherOutput, axis_mask: Tensor
) -> Tensor:
    if not len(axis_mask):
        return 0.0
    log_probabilities = _compute_bridge_log_probability(layers, batch, smoothed)
    return _compute_masked_mean(-log_probabilities, axis_mask[:, ::SPAN_STRIDE])


def _compute_bridge_log_probability(layers: Layers, batch: TrainingBatch, smoothed: SmootherOutput) -> Tensor:
    """Return the (axis, span) log probability of the simulated values under the bridge."""
    fixed_arrays = layers.fixed_arrays
    smoothed = smoothed._replace(
        mean=jax.lax.stop_gradient(smoothed.mean), sd=jax.lax.stop_gradient(smoothed.sd)
    )
    context = bridge.build_bridge_context(
        layers, smoothed, smoothed.hidden_states[::SPAN_STRIDE], batch.cumulative_transitions, batch.spans
    )
    dataset_mask = batch.inputs.dataset_mask[:, ::SPAN_STRIDE]
    static_offsets = (
        bridge.compute_static_offsets(layers, batch.scores, batch.model_indicators) @ dataset_mask
    )
    has_axis = (batch.model_indicators @ fixed_arrays["has_axis"]).T @ dataset_mask > 0
    true_values, *true_neighbours = (
        jnp.where(has_axis, batch.latent_paths[:, indices], 0)[..., None] for indices in batch.spans
    )
    # As in sampling, the marginal mean replaces missing neighbours and axes that the model lacks.
    values = jnp.where(has_axis[..., None], true_values, context.mean[0])
    has_neighbour = has_axis[..., None] & (context.neighbour_mask[:, None] > 0)
    neighbours = jnp.where(has_neighbour, jnp.stack(true_neighbours), context.mean[1:])

    logits, outputs = bridge.compute_mixture_outputs(
        layers, context, static_offsets[..., None], neighbours, values, slice(None)
    )
    outputs = outputs.reshape(
        len(outputs), bridge.OUTPUTS_PER_COMPONENT, bridge.LOGISTIC_COMPONENT_COUNT, -1, 1
    )
    location, scale = bridge.compute_component_parameters(
        layers,
        jnp.moveaxis(outputs, 1, 0),
        bridge.compute_neighbour_weights(layers, context.relative_position),
        neighbours[:, :, None],
        context.mean[:, :, None],
        context.sd[0, :, None],
    )

    # The mass of a bin around each value. At a bound, the bin extends to infinity.
    low, high, is_discrete = fixed_arrays["slots"][:, :, None, None, None]
    x = values[:, None]
    z = (x - location) / scale
    half_width = (
        np.where(is_discrete, 0.5, _BIN_HALF_WIDTH * fixed_arrays["unit"][:, None, None, None]) / scale
    )
    logistic_log_masses = (
        jnp.where(x < high, log_sigmoid(z + half_width), 0)
        + jnp.where(x > low, log_sigmoid(half_width - z), 0)
        + jnp.where((low < x) & (x < high), jnp.log(-jnp.expm1(-2 * half_width)), 0)
    )
    copy_log_masses = jnp.where(jnp.moveaxis(neighbours, 0, 1) == x, 0, _LOG_ZERO)
    log_masses = jnp.concatenate([copy_log_masses, logistic_log_masses], axis=1)
    return logsumexp(log_softmax(logits, axis=1) + log_masses, axis=1)[..., 0]
