"""Generation of validated training simulations, with random lengths, gaps and unscored trials."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.neural.layout import (
    MAX_NORMAL_SCORE,
    NetworkDataset,
    NetworkLayout,
    build_simulated_datasets,
    extract_covariates,
    extract_outcomes,
    list_path_dependent_series,
)
from trialwise.engines.neural.model_identity import build_model_identity, require_supported_time_limits
from trialwise.engines.neural.simulator_validation import simulate_with_validation
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.model import Model
from trialwise.models.recording import clear_recording
from trialwise.models.simulation import Simulation

MIN_SEQUENCE_LENGTH = 50
MAX_SEQUENCE_LENGTH = 5000
_MAX_EXTENDED_LENGTH = 4 * MAX_SEQUENCE_LENGTH
# Training lengths are lognormal.
_MEDIAN_LENGTH = 420
_LOG_LENGTH_SD = 0.95
# The sizes of the samples from which the layout is built.
_OUTCOME_SAMPLE_LENGTH = 100
_OUTCOME_SAMPLE_DATASETS = 200
_COVARIATE_SAMPLE_LENGTH = 500
_COVARIATE_SAMPLE_SEGMENTS = 40
# The probability that a segment has each augmentation, and its greatest rate per trial.
_RANDOM_START_PROBABILITY = 0.5
_GAP_PROBABILITY = 0.15
_MAX_GAP_RATE = 0.1
_GAP_ZIPF_EXPONENT = 1.8
_MAX_GAP_LENGTH = 100
_SESSION_PROBABILITY = 0.25
_MAX_SESSION_RATE = 0.01
_UNSCORED_PROBABILITY = 0.3
_MAX_UNSCORED_RATE = 0.5
_UNSCORED_RUN_PROBABILITY = 0.3  # Given that the segment has unscored trials.


class TrainingExample(NamedTuple):
    """One simulated subject and its true values, in a layout's order. Entries that the model lacks are 0.

    Attributes
    ----------
    dataset : NetworkDataset
    model_index : int
    scores : (static,) array
        Normal scores of the static parameters.
    latent_paths : (axis, trial) array
    series_values : (series, trial) array
    lapse_mask : (trial,) array
    cumulative_transitions : (2, axis, trial) array
    """

    dataset: NetworkDataset
    model_index: int
    scores: Array
    latent_paths: Array
    series_values: Array
    lapse_mask: Array
    cumulative_transitions: Array

    @property
    def trial_count(self) -> int:
        return len(self.lapse_mask)

    def truncate_trials(self, trial_count: int) -> TrainingExample:
        """Return the example's first `trial_count` trials."""
        outcomes = {name: values[:trial_count] for name, values in self.dataset.outcomes.items()}
        return self._replace(
            dataset=NetworkDataset(outcomes, self.dataset.covariates[:trial_count]),
            latent_paths=self.latent_paths[..., :trial_count],
            series_values=self.series_values[..., :trial_count],
            lapse_mask=self.lapse_mask[:trial_count],
            cumulative_transitions=self.cumulative_transitions[..., :trial_count],
        )


@dataclass(frozen=True)
class TrainingSimulator:
    """The prior predictive distribution that a network is trained on.

    Attributes
    ----------
    models : mapping of str to Model
    designs : list of Trials
        One design for each subject. Segments of any length are taken from them cyclically.
    time_scale : float
        In seconds.
    """

    models: Mapping[str, Model]
    designs: list[Trials]
    time_scale: float

    def bind_models(self, trials: Trials) -> dict[str, BoundModel]:
        """Return every model bound to `trials`."""
        require_supported_time_limits(trials)
        trials = clear_recording(trials)  # Training assumes unrounded times, and trials missing at random.
        return {name: bind_model(model, trials, self.time_scale) for name, model in self.models.items()}

    @cached_property
    def reference_models(self) -> dict[str, BoundModel]:
        """The models bound to the first design, which defines their parameters."""
        return self.bind_models(self.designs[0])

    @property
    def identity(self) -> dict[str, Any]:
        """The JSON description of the training distribution that a network stores."""
        models = {name: build_model_identity(bound) for name, bound in self.reference_models.items()}
        return {"models": models, "time_scale": self.time_scale, "deadline": self.designs[0].coding.deadline}

    def bind_random_segment(
        self, trial_count: int, rng: np.random.Generator, *, augment: bool
    ) -> dict[str, BoundModel]:
        """Return the models bound to at least `trial_count` consecutive trials of a random design.

        With `augment`, the segment may have a random start, gaps, extra sessions and unscored trials.
        """
        while trial_count <= _MAX_EXTENDED_LENGTH:
            segment = self._draw_segment(trial_count, rng, augment=augment)
            with suppress(InputError):
                models = self.bind_models(segment)
                if all(
                    models[name].priors.keys() == self.reference_models[name].priors.keys() for name in models
                ):
                    return models
            trial_count += trial_count // 4 + 1  # The segment lacked a level of some condition.
        raise InputError(
            "The subjects in `design` give these models different parameters. Train on subjects that share "
            "a design."
        )

    def _draw_segment(self, trial_count: int, rng: np.random.Generator, *, augment: bool) -> Trials:
        design = self.designs[rng.integers(len(self.designs))]
        start = rng.integers(len(design)) if augment and rng.random() < _RANDOM_START_PROBABILITY else 0
        indices = (start + np.arange(trial_count)) % len(design)
        steps = np.diff(design["trial"], prepend=design["trial"][0] - 1)[indices]
        session_starts = design.session_starts()[indices]
        scored = np.ones(trial_count, dtype=bool)
        if augment:
            _inject_gaps(steps, session_starts, scored, rng)
        trials = design.take(indices)
        sessions = np.cumsum(session_starts).astype(str)
        return replace(
            trials, frame=trials.frame.assign(trial=np.cumsum(steps), session=sessions, scored=scored)
        )

    def build_layout(self, rng: np.random.Generator) -> NetworkLayout:
        """Simulate each model, and build the layout from its outcomes, covariates and parameters."""
        models = self.bind_random_segment(_OUTCOME_SAMPLE_LENGTH, rng, augment=False)
        samples = {
            name: extract_outcomes(
                bound, simulate_with_validation(name, bound, rng, _OUTCOME_SAMPLE_DATASETS)
            )
            for name, bound in models.items()
        }
        first_name, *other_names = samples
        for name in other_names:
            if samples[name].keys() != samples[first_name].keys():
                raise InputError(
                    f"{first_name} describes {' and '.join(samples[first_name])}, but {name} describes "
                    f"{' and '.join(samples[name])}. Only models of the same outcomes can share a network."
                )
        outcomes = {
            key: np.concatenate([sample[key].ravel() for sample in samples.values()])
            for key in samples[first_name]
        }
        segments = [
            extract_covariates(self.bind_random_segment(_COVARIATE_SAMPLE_LENGTH, rng, augment=True))
            for _ in range(_COVARIATE_SAMPLE_SEGMENTS)
        ]
        covariates = {name: np.concatenate([segment[name] for segment in segments]) for name in segments[0]}
        return NetworkLayout.from_sample(self.reference_models, outcomes, covariates)

    def generate_examples(
        self, layout: NetworkLayout, rng: np.random.Generator, datasets_per_model: int = 8
    ) -> Iterator[TrainingExample]:
        """Yield examples indefinitely. All models share each segment, so the design does not predict them."""
        while True:
            length = rng.lognormal(np.log(_MEDIAN_LENGTH), _LOG_LENGTH_SD)
            trial_count = int(np.clip(length, MIN_SEQUENCE_LENGTH, MAX_SEQUENCE_LENGTH))
            models = self.bind_random_segment(trial_count, rng, augment=True)
            covariates = layout.build_covariate_matrix(extract_covariates(models))
            for name, bound in models.items():
                simulation = simulate_with_validation(name, bound, rng, datasets_per_model)
                yield from _build_training_examples(layout, name, bound, covariates, simulation)


def _inject_gaps(steps: Array, session_starts: Array, scored: Array, rng: np.random.Generator) -> None:
    """Randomly add gaps in the trial numbers, session starts and unscored trials, in place."""
    trial_count = len(steps)
    if rng.random() < _GAP_PROBABILITY:
        has_gap = rng.random(trial_count) < _MAX_GAP_RATE * rng.random() ** 2
        steps[has_gap] = rng.zipf(_GAP_ZIPF_EXPONENT, has_gap.sum()) % _MAX_GAP_LENGTH + 1
    if rng.random() < _SESSION_PROBABILITY:
        session_starts |= rng.random(trial_count) < rng.uniform(0, _MAX_SESSION_RATE)
    if rng.random() < _UNSCORED_PROBABILITY:
        scored &= rng.random(trial_count) >= _MAX_UNSCORED_RATE * rng.random() ** 4
        if rng.random() < _UNSCORED_RUN_PROBABILITY:
            start = rng.integers(-trial_count // 8, trial_count)
            stop = start + int(trial_count / 2 * rng.random() ** 2)
            scored[max(start, 0) : max(stop, 0)] = False


def _build_training_examples(
    layout: NetworkLayout, model_name: str, bound: BoundModel, covariates: Array, simulation: Simulation
) -> list[TrainingExample]:
    dataset_count, trial_count = simulation.lapse_mask.shape
    scores = np.zeros((dataset_count, len(layout.statics)), np.float32)
    coordinates = bound.compute_coordinates(simulation.statics)
    for name, prior in bound.priors.items():
        score = prior.score(coordinates[name])
        scores[:, layout.statics.index(name)] = np.clip(score, -MAX_NORMAL_SCORE, MAX_NORMAL_SCORE)

    paths = np.zeros((dataset_count, len(layout.axes), trial_count), np.float32)
    for name, path in bound.latent_paths.items():
        paths[:, layout.get_axis_index(path)] = simulation.latent_paths[name]

    series = np.zeros((dataset_count, len(layout.series), trial_count), np.float32)
    latents = Latents(simulation.statics, simulation.latent_paths)
    recorded = {**simulation.components, **simulation.parameters}
    for name in list_path_dependent_series(bound):
        values = recorded[name] if name in recorded else bound.reported_expressions[name].evaluate(latents)
        series[:, layout.series.index(name)] = values

    model_index = layout.models.index(model_name)
    transitions = layout.compute_cumulative_transitions(bound)
    return [
        TrainingExample(
            dataset, model_index, scores[k], paths[k], series[k], simulation.lapse_mask[k], transitions
        )
        for k, dataset in enumerate(build_simulated_datasets(bound, simulation, covariates))
    ]
