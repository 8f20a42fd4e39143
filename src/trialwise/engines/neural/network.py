"""A trained network: its weights, its metadata, and its classification of datasets."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.engines.neural import archive, encoder
from trialwise.engines.neural.encoder import EncoderOutput, NetworkSize, PackedInputs
from trialwise.engines.neural.layers import Layers
from trialwise.engines.neural.layout import NetworkDataset, NetworkLayout
from trialwise.engines.neural.model_identity import (
    DEFAULT_DESIGN_VERSION,
    DESIGN_VERSION_KEY,
    build_model_identity,
    is_same_identity,
    require_supported_time_limits,
)
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.models.code_fingerprint import is_built_in

NETWORK_FILE_NAME = "network.npz"
BUNDLED_NETWORK_DIRECTORY = Path(__file__).parent / "published"


@dataclass(frozen=True)
class EnsemblePrediction:
    """The classifiers' output. `member_log_probabilities` is (dataset, member, model)."""

    models: Sequence[str]
    member_log_probabilities: Array

    @property
    def log_probabilities(self) -> Array:
        """The logarithm of the members' mean probability, as (dataset, model)."""
        member_count = self.member_log_probabilities.shape[1]
        return special.logsumexp(self.member_log_probabilities, axis=1) - np.log(member_count)

    @property
    def probabilities(self) -> Array:
        return np.exp(self.log_probabilities)

    @property
    def probability_sd(self) -> Array:
        """The SD of the members' probabilities, as (dataset, model)."""
        return np.exp(self.member_log_probabilities).std(axis=1, ddof=1)


@dataclass(frozen=True, eq=False)
class Network:
    """A trained network.

    Attributes
    ----------
    layout : NetworkLayout
    size : NetworkSize
    identity : dict
        The models, time scale and deadline of the training simulations.
    history : dict
        The training's duration, steps, seed, version and device, and the failed checks ("problems").
    weights : dict of str to array
    fixed_arrays : dict of str to array
        See the module `fixed_arrays`.
    reference_statistics : dict of str to array
        See `out_of_distribution.compute_reference_statistics`.
    """

    layout: NetworkLayout
    size: NetworkSize
    identity: dict[str, Any]
    history: dict[str, Any]
    weights: dict[str, Array]
    fixed_arrays: dict[str, Array]
    reference_statistics: dict[str, Array]

    def save(self, directory: Path) -> None:
        """Write the network to NETWORK_FILE_NAME in `directory`."""
        metadata = {
            "layout": asdict(self.layout),
            "size": self.size,
            "identity": self.identity,
            "history": self.history,
        }
        archive.write_archive(
            directory / NETWORK_FILE_NAME,
            metadata,
            weights=self.weights,
            fixed=self.fixed_arrays,
            familiar=self.reference_statistics,
        )

    @staticmethod
    def load(directory: Path = BUNDLED_NETWORK_DIRECTORY) -> Network:
        """Return the network in `directory`, which is cached until its file changes."""
        path = directory / NETWORK_FILE_NAME
        if not path.is_file():
            raise InputError(
                f"There is no {NETWORK_FILE_NAME} in {directory}. `network` must be the output directory of "
                "`trialwise train`. If training was interrupted, run it again to finish."
            )
        return _load_network(path.resolve(), path.stat().st_mtime_ns)

    @cached_property
    def digest(self) -> str:
        """A hash of the weights."""
        return hashlib.sha256(b"".join(array.tobytes() for array in self.weights.values())).hexdigest()[:16]

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.weights, self.fixed_arrays)

    def resolve_model_name(self, bound: BoundModel) -> str:
        """Return the name under which the network was trained on this model, whatever its current name.

        Raises
        ------
        InputError
            If the model, its resolved defaults or the deadline differ from those in training.
        """
        require_supported_time_limits(bound.trials)
        current = build_model_identity(bound)
        differences = {
            name: _list_differing_keys(stored, current) for name, stored in self.identity["models"].items()
        }
        name = min(differences, key=lambda name: ("model" in differences[name], len(differences[name])))
        if "model" in differences[name]:
            message = (
                f"The network was trained for {', '.join(differences)}, and this model is not exactly any "
                "of them. Check `as_published`, `formulas` and `network`, or train one for it with "
                "`trialwise train`."
            )
            if not is_built_in(type(bound.model.observation)):
                message += " Your own code must be as it was in training, and on the same version of Python."
            raise InputError(message)
        if differences[name]:
            raise InputError(
                f"With these data, {name} has other {' and '.join(differences[name])} than in the "
                "network's training. Code the responses as they were then, or train a network with these "
                "data as `design`."
            )
        training_deadline, deadline = self.identity["deadline"], bound.trials.coding.deadline
        if deadline != training_deadline:
            raise InputError(
                f"The network was trained with {_format_deadline(training_deadline)}, and these data have "
                f"{_format_deadline(deadline)}. Use the same `deadline`, or train a network with these data "
                "as `design`."
            )
        return name

    def encode_datasets(self, datasets: Sequence[NetworkDataset]) -> tuple[PackedInputs, EncoderOutput]:
        """Return the inputs of the concatenated `datasets`, and the trunk's output."""
        inputs = PackedInputs.from_datasets(self.layout, self.fixed_arrays, datasets)
        return inputs, encoder.encode_inputs(self.layers, self.size, inputs)

    def classify_encoded(self, inputs: PackedInputs, encoded: EncoderOutput) -> EnsemblePrediction:
        """Return the model probabilities for the result of `encode_datasets`."""
        logits = encoder.compute_model_logits(self.layers, inputs, encoded).transpose(2, 0, 1).astype(float)
        return EnsemblePrediction(self.layout.models, special.log_softmax(logits, axis=2))

    def predict_model_probabilities(self, datasets: Sequence[NetworkDataset]) -> EnsemblePrediction:
        """Return the model probabilities of `datasets`. They are encoded one at a time, to limit memory."""
        log_probabilities = [
            self.classify_encoded(*self.encode_datasets([dataset])).member_log_probabilities
            for dataset in datasets
        ]
        return EnsemblePrediction(self.layout.models, np.concatenate(log_probabilities))


def _list_differing_keys(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    stored = {DESIGN_VERSION_KEY: DEFAULT_DESIGN_VERSION} | stored
    return [key for key in current if not is_same_identity(stored.get(key), current[key])]


def _format_deadline(deadline: float | None) -> str:
    return f"a deadline of {deadline:g} s" if deadline else "no deadline"


@lru_cache(maxsize=4)
def _load_network(path: Path, modification_time_ns: int) -> Network:
    """Read the network at `path`. `modification_time_ns` is only part of the cache key."""
    remedy = (
        "Reinstall trialwise."
        if path.parent == BUNDLED_NETWORK_DIRECTORY
        else "Run the same `trialwise train` again to rewrite it."
    )
    metadata, arrays = archive.read_archive(path, remedy)
    try:
        groups = (dict(arrays)[name] for name in ("weights", "fixed", "familiar"))
        return Network(
            NetworkLayout.from_json(metadata["layout"]),
            NetworkSize(*metadata["size"]),
            metadata["identity"],
            metadata["history"],
            *groups,
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} holds no trained network. {remedy}") from error
