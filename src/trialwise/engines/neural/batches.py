"""Packing of training examples into batches of one fixed shape, so that JAX compiles one program."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.engines.neural.bridge import COARSE_STRIDE, BridgeSpans
from trialwise.engines.neural.encoder import ENSEMBLE_SIZE, PackedInputs
from trialwise.engines.neural.layers import Tensor
from trialwise.engines.neural.layout import NetworkLayout
from trialwise.engines.neural.simulator import TrainingExample

TRIALS_PER_BATCH = 5120
MAX_DATASETS_PER_BATCH = 32
SPAN_STRIDE = 2  # The bridge is trained on every second trial.
_SHUFFLE_BUFFER_SIZE = 320

# Distances to the neighbours are log-uniform over this range, before rounding.
_MIN_SPAN_DISTANCE = 0.55
_SPAN_DISTANCE_RATIO = COARSE_STRIDE / 0.9
# Cumulative probabilities of the span types: no neighbour; only a left one at COARSE_STRIDE; only a left one
# at any distance. All other spans have both neighbours.
_NO_NEIGHBOUR_THRESHOLD = 0.02
_COARSE_STEP_THRESHOLD = 0.08
_ONE_SIDED_THRESHOLD = 0.14
_ASYMMETRIC_SPAN_PROBABILITY = 0.3


class TrainingBatch(NamedTuple):
    """Concatenated examples, padded to MAX_DATASETS_PER_BATCH datasets.

    Attributes
    ----------
    inputs : PackedInputs
    model_indicators : (dataset, model) tensor
        One-hot; 0 for padding.
    scores : (dataset, static) tensor
    bootstrap_weights : (member, dataset) tensor
        The Poisson weights of an online bootstrap, for the classifier ensemble.
    latent_paths, series_values, lapse_mask, cumulative_transitions : tensor
        As in TrainingExample, concatenated over trials.
    spans : BridgeSpans
        The conditional distributions on which the bridge is trained.
    """

    inputs: PackedInputs
    model_indicators: Tensor
    scores: Tensor
    bootstrap_weights: Tensor
    latent_paths: Tensor
    series_values: Tensor
    lapse_mask: Tensor
    cumulative_transitions: Tensor
    spans: BridgeSpans


def generate_training_batches(
    layout: NetworkLayout, fixed_arrays: Arrays, examples: Iterator[TrainingExample], rng: np.random.Generator
) -> Iterator[TrainingBatch]:
    """Yield batches that use each example once. A shuffle buffer separates examples simulated together."""
    buffer = list(islice(examples, _SHUFFLE_BUFFER_SIZE))
    while True:
        selected = []
        remaining_trials = TRIALS_PER_BATCH
        while remaining_trials:
            index = rng.integers(_SHUFFLE_BUFFER_SIZE)
            selected.append(buffer[index].truncate_trials(remaining_trials))
            buffer[index] = next(examples)
            remaining_trials -= selected[-1].trial_count
        if len(selected) <= MAX_DATASETS_PER_BATCH:
            yield _pack_batch(layout, fixed_arrays, selected, rng)


def _pack_batch(
    layout: NetworkLayout, fixed_arrays: Arrays, examples: Sequence[TrainingExample], rng: np.random.Generator
) -> TrainingBatch:
    datasets, model_indices, scores, *trial_arrays = zip(*examples, strict=True)
    latent_paths, series_values, lapse_mask, cumulative_transitions = (
        np.concatenate(arrays, axis=-1, dtype=np.float32) for arrays in trial_arrays
    )
    padding = ((0, MAX_DATASETS_PER_BATCH - len(examples)), (0, 0))
    return TrainingBatch(
        PackedInputs.from_datasets(layout, fixed_arrays, datasets, MAX_DATASETS_PER_BATCH),
        np.pad(np.eye(len(layout.models), dtype=np.float32)[list(model_indices)], padding),
        np.pad(np.array(scores), padding),
        rng.poisson(1, (ENSEMBLE_SIZE, MAX_DATASETS_PER_BATCH)).astype(np.float32),
        latent_paths,
        series_values,
        lapse_mask,
        cumulative_transitions,
        _sample_spans(np.array([example.trial_count for example in examples]), rng),
    )


def _sample_spans(trial_counts: Array, rng: np.random.Generator) -> BridgeSpans:
    """Return random spans that cover the neighbour distances that occur when a path is sampled."""
    indices = np.arange(0, TRIALS_PER_BATCH, SPAN_STRIDE)
    span_count = len(indices)
    dataset_stops = np.repeat(np.cumsum(trial_counts), trial_counts)[indices]
    dataset_starts = dataset_stops - np.repeat(trial_counts, trial_counts)[indices]

    distances = np.rint(_MIN_SPAN_DISTANCE * _SPAN_DISTANCE_RATIO ** rng.random(span_count))
    distances = distances.astype(int).clip(1, COARSE_STRIDE // 2)
    type_draws = rng.random(span_count)
    is_one_sided = type_draws < _ONE_SIDED_THRESHOLD
    one_sided_distances = 2 * distances - rng.integers(2, size=span_count)
    left = indices - np.select(
        [type_draws < _COARSE_STEP_THRESHOLD, is_one_sided], [COARSE_STRIDE, one_sided_distances], distances
    )
    right = indices + distances + (rng.random(span_count) < _ASYMMETRIC_SPAN_PROBABILITY)

    left = np.where((type_draws < _NO_NEIGHBOUR_THRESHOLD) | (left < dataset_starts), indices, left)
    right = np.where(is_one_sided | (right >= dataset_stops) | (left == indices), indices, right)
    return BridgeSpans(indices.astype(np.int32), left.astype(np.int32), right.astype(np.int32))
