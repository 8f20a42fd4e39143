"""The parts of the network that read the data: the trunk, the classifiers, the smoother and the filter.

Datasets are concatenated along the trial dimension, so one compiled program serves every length.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Arrays
from trialwise.engines.neural.layers import Layers, Tensor
from trialwise.engines.neural.layout import NetworkDataset, NetworkLayout

ENSEMBLE_SIZE = 10
_SUMMARY_WIDTH = 128
_CLASSIFIER_HIDDEN_WIDTH = 48
_PREDICTOR_HIDDEN_WIDTH = 32
# Odd strides modulo a power of two select a different half of the summary for each member.
_MEMBER_FEATURE_INDICES = np.array(
    [(np.arange(_SUMMARY_WIDTH // 2) * (4 * k + 1) + 37 * k) % _SUMMARY_WIDTH for k in range(ENSEMBLE_SIZE)]
)
_MAX_FEATURE_Z_SCORE = 10
_MIN_POOLED_POWER = 0.003
# The length of a dataset enters as log(max(trial count, minimum) / reference).
_MIN_TRIAL_COUNT = 30
_REFERENCE_TRIAL_COUNT = 500
_MODEL_INDICATOR_SCALE = 3
# In residual SDs of the ridge regression: the scale of the network's correction, and the least marginal SD.
_CORRECTION_SCALE = 0.3
_MIN_MARGINAL_SD = 0.003
_INITIAL_LAPSE_LOGIT = -4


class NetworkSize(NamedTuple):
    """The layer width, and the number of recurrent blocks in the trunk, the smoother and the filter."""

    width: int
    shared_block_count: int
    model_block_count: int
    causal_block_count: int


class PackedInputs(NamedTuple):
    """The inputs of concatenated datasets.

    Attributes
    ----------
    features : (trial, feature) tensor
        Standardized, with 0 for missing values.
    start_mask : (trial,) tensor
        1 at the first trial of each dataset.
    dataset_mask : (dataset, trial) tensor
        1 where the trial belongs to the dataset.
    """

    features: Tensor
    start_mask: Tensor
    dataset_mask: Tensor

    @staticmethod
    def from_datasets(
        layout: NetworkLayout,
        fixed_arrays: Arrays,
        datasets: Sequence[NetworkDataset],
        padded_dataset_count: int | None = None,
    ) -> PackedInputs:
        raw_features, _, start_mask = layout.compute_features(datasets)
        dataset_indices = np.cumsum(start_mask) - 1
        dataset_mask = dataset_indices == np.arange(padded_dataset_count or len(datasets))[:, None]
        return PackedInputs(
            standardize_features(raw_features, fixed_arrays),
            start_mask.astype(np.float32),
            dataset_mask.astype(np.float32),
        )


def standardize_features(raw_features: Tensor, fixed_arrays: Arrays) -> Tensor:
    """Return clipped z-scores of (trial, feature) values, with 0 for NaN."""
    z_scores = (raw_features - fixed_arrays["centre"]) / fixed_arrays["spread"]
    features = np.clip(z_scores, -_MAX_FEATURE_Z_SCORE, _MAX_FEATURE_Z_SCORE)
    features[np.isnan(features)] = 0
    return features


class EncoderOutput(NamedTuple):
    """The trunk's (trial, width) hidden states and (dataset, feature) summary."""

    hidden_states: Tensor
    summary: Tensor


def _pool_activations(layers: Layers, name: str, x: Tensor, inputs: PackedInputs, width: int) -> Tensor:
    """Return each dataset's log mean squared activations. The logarithm keeps rare events distinguishable."""
    xp = layers.xp
    trial_counts = xp.maximum(inputs.dataset_mask.sum(axis=1, keepdims=True), 1)
    power = xp.square(layers.relu(layers.apply_dense(name, layers.apply_rms_norm(x), width)))
    return 0.5 * xp.log(inputs.dataset_mask @ power / trial_counts + _MIN_POOLED_POWER) + 1


def _compute_log_length(layers: Layers, inputs: PackedInputs) -> Tensor:
    trial_counts = layers.xp.maximum(inputs.dataset_mask.sum(axis=1, keepdims=True), _MIN_TRIAL_COUNT)
    return layers.xp.log(trial_counts / _REFERENCE_TRIAL_COUNT)


def encode_inputs(layers: Layers, size: NetworkSize, inputs: PackedInputs) -> EncoderOutput:
    """Run the trunk, which all models share."""
    x = layers.apply_dense("trunk", inputs.features, size.width)
    for k in range(size.shared_block_count):
        x = layers.apply_recurrent_block(f"trunk{k}", x, inputs.start_mask, is_bidirectional=True)
    return EncoderOutput(x, _pool_activations(layers, "detectors", x, inputs, _SUMMARY_WIDTH))


def compute_model_logits(layers: Layers, inputs: PackedInputs, encoded: EncoderOutput) -> Tensor:
    """Return the classifiers' (member, model, dataset) logits."""
    xp = layers.xp
    model_count = len(layers.fixed_arrays["has_axis"])
    log_length = _compute_log_length(layers, inputs).T
    log_length = xp.broadcast_to(log_length, (ENSEMBLE_SIZE, 1, len(encoded.summary)))
    member_summaries = encoded.summary.T[_MEMBER_FEATURE_INDICES]
    x = xp.concatenate([member_summaries, log_length, xp.ones_like(log_length)], axis=1)
    hidden = layers.silu(layers.apply_batched_linear("members.gate", x, _CLASSIFIER_HIDDEN_WIDTH))
    logits = layers.apply_batched_linear("members", xp.concatenate([hidden, x], axis=1), model_count, gain=0)
    return logits * xp.exp(0.5 * log_length)  # Log Bayes factors grow with the number of trials.


class SmootherOutput(NamedTuple):
    """The posterior marginals under one model for each dataset.

    Attributes
    ----------
    mean, sd : (axis, trial) tensor
    lapse_logits : (trial,) tensor
    hidden_states : (trial, width) tensor
        The input of the bridge.
    summary : (dataset, feature) tensor
        The input of the head for static parameters.
    """

    mean: Tensor
    sd: Tensor
    lapse_logits: Tensor
    hidden_states: Tensor
    summary: Tensor


def compute_smoothed_marginals(
    layers: Layers, size: NetworkSize, inputs: PackedInputs, encoded: EncoderOutput, model_indicators: Tensor
) -> SmootherOutput:
    """Run the smoother on the trunk's output, conditioned on (dataset, model) indicators."""
    xp = layers.xp
    context = xp.concatenate(
        [encoded.summary, _compute_log_length(layers, inputs), _MODEL_INDICATOR_SCALE * model_indicators],
        axis=1,
    )
    context_hidden = layers.relu(layers.apply_dense("about", context, size.width))
    context_offset = layers.apply_dense("told", context_hidden, size.width, gain=0.5)
    embeddings = layers.get_weight("model", (model_indicators.shape[1], size.width), sd=0.5)
    x = encoded.hidden_states + inputs.dataset_mask.T @ (context_offset + model_indicators @ embeddings)
    for k in range(size.model_block_count):
        x = layers.apply_recurrent_block(f"own{k}", x, inputs.start_mask, is_bidirectional=True)
    pooled = _pool_activations(layers, "own.detectors", x, inputs, size.width // 2)

    coefficients, residual_sd = layers.fixed_arrays["guess"], layers.fixed_arrays["unit"][:, None]
    axis_count = len(residual_sd)
    head_inputs = xp.concatenate([x, inputs.features], axis=1)
    outputs = layers.apply_dense("marginals", head_inputs, 2 * axis_count + 1, gain=0).T
    # The network corrects a ridge regression that was fitted before training.
    regression_mean = (inputs.features @ coefficients[1:] + coefficients[0]).T
    return SmootherOutput(
        mean=regression_mean + _CORRECTION_SCALE * residual_sd * outputs[:axis_count],
        sd=residual_sd * (xp.exp(xp.minimum(0.5 * outputs[axis_count:-1], 3)) + _MIN_MARGINAL_SD),
        lapse_logits=outputs[-1] + _INITIAL_LAPSE_LOGIT,
        hidden_states=layers.apply_rms_norm(x),
        summary=xp.concatenate([context, pooled], axis=1),
    )


def compute_filtered_means(
    layers: Layers, size: NetworkSize, inputs: PackedInputs, model_indicators: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the filtered and the predicted (trial, series) means. Neither depends on later trials."""
    xp = layers.xp
    coefficients, residual_sd = layers.fixed_arrays["causal_guess"], layers.fixed_arrays["causal_unit"]
    series_count = len(residual_sd)
    features = inputs.features[:, : len(coefficients) - 1]
    model_features = _MODEL_INDICATOR_SCALE * (inputs.dataset_mask.T @ model_indicators)
    x = layers.apply_dense("filter", xp.concatenate([features, model_features], axis=1), 3 * size.width // 4)
    for k in range(size.causal_block_count):
        x = layers.apply_recurrent_block(f"filter{k}", x, inputs.start_mask, is_bidirectional=False)
    correction = layers.apply_dense("filtered", xp.concatenate([x, features], axis=1), series_count, gain=0)
    filtered = features @ coefficients[1:] + coefficients[0] + _CORRECTION_SCALE * residual_sd * correction

    has_previous = 1 - inputs.start_mask[:, None]
    covariates = features[:, : int(layers.fixed_arrays["covariates"])]
    predictor_inputs = xp.concatenate(
        [has_previous * xp.roll(x, 1, axis=0), has_previous, covariates, model_features], axis=1
    )
    hidden = layers.relu(layers.apply_dense("ahead", predictor_inputs, _PREDICTOR_HIDDEN_WIDTH))
    change = layers.apply_dense("predicted", hidden, series_count, gain=0)
    previous = has_previous * xp.roll(filtered, 1, axis=0) + (1 - has_previous) * coefficients[0]
    return filtered, previous + residual_sd * change
