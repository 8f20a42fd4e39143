"""The order and encoding of a network's inputs and outputs, which all its models share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.engines.neural.features import compute_trial_features
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.models.simulation import Simulation

MAX_NORMAL_SCORE = 6.0  # The normal scores of static parameters are clipped to this magnitude.
_MAX_LEVEL_COUNT = 8  # An outcome with more distinct values is continuous.


class OutcomeEncoding(NamedTuple):
    """The mapping of one observed variable to input channels.

    Attributes
    ----------
    name : str
    kind : {"levels", "positive", "real"}
        Indicators of `levels`, the standardized logarithm, or the standardized value.
    centre, scale : float
        The median and the 10% to 90% range, of the logarithm if `kind` is "positive".
    levels : sequence of float
    """

    name: str
    kind: Literal["levels", "positive", "real"]
    centre: float
    scale: float
    levels: Sequence[float]

    @staticmethod
    def from_values(name: str, values: Array) -> OutcomeEncoding:
        values = values[np.isfinite(values)]
        levels = np.unique(values)
        if len(levels) <= _MAX_LEVEL_COUNT:
            return OutcomeEncoding(name, "levels", 0.0, 1.0, levels.tolist())
        is_positive = levels[0] > 0
        low, centre, high = np.quantile(np.log(values) if is_positive else values, [0.1, 0.5, 0.9])
        scale = float(high - low) or 1.0
        return OutcomeEncoding(name, "positive" if is_positive else "real", float(centre), scale, [])

    @property
    def indicator_levels(self) -> Sequence[float]:
        """The levels that have a channel: all but the first, unless there is only one."""
        return self.levels[1:] or self.levels

    @property
    def channel_count(self) -> int:
        return len(self.indicator_levels) if self.kind == "levels" else 1

    def encode_values(self, values: Array) -> Array:
        """Return (trial, channel) inputs with an SD of about 1."""
        if self.kind == "levels":
            return 2.0 * (values[:, None] == np.array(self.indicator_levels)) - 1
        if self.kind == "positive":
            values = np.log(np.maximum(values, 1e-30))
        return 2 * np.arcsinh((values[:, None] - self.centre) / self.scale)

    def decode_mean(self, channel_mean: float) -> float:
        """Return the fraction of trials at a level, or the typical value, that a channel's mean implies."""
        if self.kind == "levels":
            return (channel_mean + 1) / 2
        value = self.centre + self.scale * np.sinh(channel_mean / 2)
        return np.exp(value) if self.kind == "positive" else value


class AxisSpec(NamedTuple):
    """The identity of a latent path. Models whose paths have equal specs share the network's output."""

    name: str
    low: float
    high: float
    is_discrete: bool

    @staticmethod
    def from_latent_path(path: LatentPath) -> AxisSpec:
        low, high = path.space.bounds
        return AxisSpec(path.name, float(low), float(high), path.space.state_count is not None)


class NetworkDataset(NamedTuple):
    """One subject's (trial,) outcomes, NaN where unobserved, and (trial, covariate) matrix."""

    outcomes: Arrays
    covariates: Array


def extract_outcomes(bound: BoundModel, simulation: Simulation | None = None) -> dict[str, Array]:
    """Return the observed (trial,) outcomes, or the simulated (dataset, trial) ones; NaN if unscored."""
    if simulation is None:
        outcomes = bound.model.observation.outcomes(bound.trials)
    else:
        outcomes = dict(simulation.outcomes)
    feedback = next((learner.feedback for learner in bound.learners.values() if learner.feedback), None)
    reward_columns = bound.trials.rewards
    if feedback and len(reward_columns) == 1:  # A received reward depends on the choice, so it is an outcome.
        outcomes["reward"] = feedback.reward if simulation is None else simulation.rewards[reward_columns[0]]
    return {name: np.where(bound.trials["scored"], values, np.nan) for name, values in outcomes.items()}


def build_simulated_datasets(
    bound: BoundModel, simulation: Simulation, covariates: Array
) -> list[NetworkDataset]:
    """Return one dataset for each simulated subject."""
    outcomes = extract_outcomes(bound, simulation)
    return [
        NetworkDataset({name: values[k] for name, values in outcomes.items()}, covariates)
        for k in range(len(simulation.lapse_mask))
    ]


def extract_covariates(models: Mapping[str, BoundModel]) -> dict[str, Array]:
    """Return every (trial,) design column that `models`, all bound to the same trials, depend on."""
    trials = next(iter(models.values())).trials
    columns = {
        "gaps in the trials": np.log(np.diff(trials["trial"], prepend=trials["trial"][0] - 1)),
        "sessions": trials.session_starts(),
        # With a deadline, a missed trial is informative and an ignored one is not.
        "ignored trials": ~trials["scored"] & (trials.coding.deadline is not None),
    }
    for model_name, bound in models.items():
        for name, array in _collect_model_inputs(bound).items():
            if array.shape[:1] == (len(trials),) and array.dtype.kind in "biuf":
                for k, column in enumerate(array.reshape(len(trials), -1).T):
                    columns[f"{model_name}: {name} {k}"] = column
    return {name: np.nan_to_num(np.asarray(column, dtype=np.float32)) for name, column in columns.items()}


def _collect_model_inputs(bound: BoundModel) -> dict[str, Array]:
    arrays = bound.model.observation.inputs(bound.trials) | bound.design
    for name, path in bound.latent_paths.items():
        arrays[f"{name} steps"] = np.log(np.maximum(path.step_counts, 0.5))
        arrays[f"{name} renewals"] = 2 * path.reset_probabilities
        if path.context is not None:
            arrays[f"{name} context"] = path.context
    for name, learner in bound.learners.items():
        arrays |= {f"{name} {key}": column for key, column in learner.columns.items()}
        arrays[f"{name} resets"] = learner.reset_mask
        arrays[f"{name} states"] = learner.state_indices[:, None] == np.arange(1, _MAX_LEVEL_COUNT)
        if learner.feedback is not None and len(bound.trials.rewards) > 1:
            arrays[f"{name} rewards"] = learner.feedback.reward_matrix
    for name, expression in bound.parameters.items():
        arrays |= {f"{name} reads {path_name}": mask for path_name, mask in expression.latent_paths.items()}
    return arrays


def list_path_dependent_series(bound: BoundModel) -> list[str]:
    """Return the names of the reported series that depend on a latent path."""
    return [name for name, expression in bound.reported_expressions.items() if expression.latent_paths]


@dataclass(frozen=True)
class NetworkLayout:
    """The meaning of each index of a network's inputs and outputs.

    Attributes
    ----------
    models : sequence of str
    time_scale : float
        In seconds.
    outcomes : sequence of OutcomeEncoding
    covariates : sequence of sequence of str
        For each input column, the names of the identical columns of `extract_covariates`.
    axes : sequence of AxisSpec
        The latent paths of all the models.
    statics : sequence of str
        The inferred static parameters of all the models.
    series : sequence of str
        The reported series that depend on a latent path.
    """

    models: Sequence[str]
    time_scale: float
    outcomes: Sequence[OutcomeEncoding]
    covariates: Sequence[Sequence[str]]
    axes: Sequence[AxisSpec]
    statics: Sequence[str]
    series: Sequence[str]

    @staticmethod
    def from_sample(models: Mapping[str, BoundModel], outcomes: Arrays, covariates: Arrays) -> NetworkLayout:
        """Build the layout from an initial sample. Constant covariates are omitted."""
        names_by_content: dict[bytes, list[str]] = {}
        for name, column in covariates.items():
            if np.ptp(column) > 0:
                names_by_content.setdefault(column.tobytes(), []).append(name)
        bound_models = list(models.values())
        paths = [path for bound in bound_models for path in bound.latent_paths.values()]
        return NetworkLayout(
            models=list(models),
            time_scale=bound_models[0].time_scale,
            outcomes=[OutcomeEncoding.from_values(name, values) for name, values in outcomes.items()],
            covariates=list(names_by_content.values()),
            axes=_remove_duplicates(map(AxisSpec.from_latent_path, paths)),
            statics=_remove_duplicates(name for bound in bound_models for name in bound.priors),
            series=_remove_duplicates(
                name for bound in bound_models for name in list_path_dependent_series(bound)
            ),
        )

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> NetworkLayout:
        outcomes = [OutcomeEncoding(*fields) for fields in stored["outcomes"]]
        axes = [AxisSpec(*fields) for fields in stored["axes"]]
        return NetworkLayout(**{**stored, "outcomes": outcomes, "axes": axes})

    def get_axis_index(self, path: LatentPath) -> int:
        """Return the index of `path` in `axes`."""
        return self.axes.index(AxisSpec.from_latent_path(path))

    def build_covariate_matrix(self, columns: Arrays) -> Array:
        """Return the (trial, covariate) inputs, from the result of `extract_covariates`."""
        matrix = np.empty((len(columns["sessions"]), len(self.covariates)), np.float32)
        for k, names in enumerate(self.covariates):
            available_names = [name for name in names if name in columns]
            if not available_names:
                raise InputError(
                    f"The network needs the column {names[0]!r}. Fit all its models together "
                    f"({', '.join(self.models)}), on data with the design that it was trained on."
                )
            matrix[:, k] = columns[available_names[0]]
        return matrix

    def encode_outcomes(self, outcomes: Arrays) -> Array:
        """Return the (trial, channel) inputs. If any outcome of a trial is missing, its whole row is NaN."""
        channels = np.column_stack([e.encode_values(outcomes[e.name]) for e in self.outcomes])
        channels[np.isnan(sum(outcomes[encoding.name] for encoding in self.outcomes))] = np.nan
        return channels.astype(np.float32)

    def compute_features(self, datasets: Sequence[NetworkDataset]) -> tuple[Array, int, Array]:
        """Return the results of `compute_trial_features` for concatenated datasets, and their start mask."""
        outcomes = {
            encoding.name: np.concatenate([dataset.outcomes[encoding.name] for dataset in datasets])
            for encoding in self.outcomes
        }
        start_mask = np.concatenate([np.arange(len(dataset.covariates)) == 0 for dataset in datasets])
        channels = self.encode_outcomes(outcomes)
        times = None
        if "rt" in outcomes:
            times = np.where(np.isnan(channels[:, 0]), np.nan, outcomes["rt"] / self.time_scale)
            times = times.astype(np.float32)
        covariates = np.concatenate([dataset.covariates for dataset in datasets])
        return *compute_trial_features(channels, times, covariates, start_mask), start_mask

    def compute_cumulative_transitions(self, bound: BoundModel) -> Array:
        """Return the cumulative number of steps and expected number of resets, as (2, axis, trial)."""
        counts = np.zeros((2, len(self.axes), len(bound.trials)), np.float32)
        for path in bound.latent_paths.values():
            counts[:, self.get_axis_index(path)] = np.cumsum(
                [path.step_counts, path.reset_probabilities], axis=1
            )
        return counts


def _remove_duplicates[Item](items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))
