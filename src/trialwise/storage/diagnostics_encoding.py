"""The "diagnostics" object of a fit file, which also stores the optional typed fields of a Posterior."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from trialwise.results.posterior import CueEvidence, ModelProbability, Posterior

_TYPED_FIELD_KEYS = ("log_probability", "member_log_probabilities", "free_energy", "cues")


def encode_diagnostics(posterior: Posterior) -> dict[str, Any]:
    """Return the JSON object that stores the diagnostics and the optional fields of `posterior`."""
    stored = dict(posterior.diagnostics)
    if posterior.model_probability is not None:
        stored |= asdict(posterior.model_probability)
    if posterior.free_energy is not None:
        stored["free_energy"] = posterior.free_energy
    if posterior.cues:
        stored["cues"] = {
            cue: {name: value for name, value in asdict(evidence).items() if value not in (None, {})}
            for cue, evidence in posterior.cues.items()
        }
    return stored


def decode_diagnostics(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `Posterior.diagnostics` from the stored object."""
    return {key: value for key, value in stored.items() if key not in _TYPED_FIELD_KEYS}


def decode_model_probability(stored: dict[str, Any]) -> ModelProbability | None:
    """Return `Posterior.model_probability` from the stored object."""
    if "log_probability" not in stored:
        return None
    return ModelProbability(stored["log_probability"], tuple(stored["member_log_probabilities"]))


def decode_cues(stored: dict[str, Any], parameter_names: Collection[str] = ()) -> dict[str, CueEvidence]:
    """Return `Posterior.cues` from the stored object of a fit with the inferred `parameter_names`."""
    cues = {}
    for cue, fields in stored.get("cues", {}).items():
        # Release 0.1.0 recorded a parameter's cue only as the suffix of its name.
        names = {name.removesuffix(f"[{cue}]"): name for name in parameter_names if name.endswith(f"[{cue}]")}
        cues[cue] = CueEvidence(**{"parameter_names": names} | fields)
    return cues
