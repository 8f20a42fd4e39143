"""Reading what earlier releases stored. docs/stored-format.md lists the differences between the formats."""

import json
from typing import Any

import h5py
import numpy as np

from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.results.record import Provenance
from trialwise.storage.trial_encoding import build_trials

# Format 1 named a component `trialwise.<module>.<tag>`. Never edit these strings: they are not imports.
_FORMAT_1_MODULES = {
    "dynamics.bins": ["Binned"],
    "dynamics.context": ["By"],
    "dynamics.cues": ["ByCue"],
    "dynamics.learners.base": ["Output"],
    "dynamics.learners.delta": ["DeltaRule", "ScaledValue"],
    "dynamics.learners.observers": ["DynamicObserver", "Recognition", "StaticObserver", "VolatileObserver"],
    "dynamics.links": ["Linked"],
    "dynamics.parameter": ["Parameter"],
    "dynamics.practice": ["Practice"],
    "dynamics.regression": ["Modulated", "Regression"],
    "dynamics.reverting": ["MeanReverting"],
    "dynamics.states": ["HiddenStates", "InStates"],
    "dynamics.terms": ["Scaled", "Sum"],
    "dynamics.transition": ["Shared"],
    "dynamics.walks": ["JumpingWalk", "LevyFlight", "RandomWalk", "RegimeSwitching"],
    "models.model": ["Model"],
    "observations.ballistic": ["LinearBallistic"],
    "observations.diffusion": ["Diffusion"],
    "observations.gaussian": ["Gaussian"],
    "observations.lognormal": ["ShiftedLogNormal"],
    "observations.softmax": ["Softmax"],
    "observations.timed_decision": ["TimedDecision"],
    "priors": [
        "Beta",
        "Gamma",
        "GammaPrecision",
        "HalfNormal",
        "LogNormal",
        "Normal",
        "Truncated",
        "Uniform",
    ],
}
FORMAT_1_TAGS = {
    f"trialwise.{module}.{tag}": tag for module, tags in _FORMAT_1_MODULES.items() for tag in tags
}


def migrate_component_names(description: Any) -> Any:
    """Replace format 1's module paths by tags, anywhere in the JSON data `description`."""
    if isinstance(description, list):
        return [migrate_component_names(item) for item in description]
    if not isinstance(description, dict):
        return description
    migrated = {key: migrate_component_names(value) for key, value in description.items()}
    if migrated.keys() == {"component", "fields"}:
        migrated["component"] = FORMAT_1_TAGS.get(migrated["component"], migrated["component"])
    return migrated


def read_format_1_provenance(file: h5py.File) -> Provenance:
    """Return the provenance of a format 1 fit, with tags in place of module paths."""
    return Provenance(**migrate_component_names(json.loads(file.attrs["provenance"])))


def read_format_1_trials(file: h5py.File) -> Trials:
    """Return the trials of a format 1 fit, which stores them as JSON."""
    fields = json.loads(file.attrs["trials"])
    return build_trials(fields.pop("frame"), fields.pop("table"), fields)


def read_format_1_design(file: h5py.File) -> dict[str, Array]:
    """Return the design arrays of a format 1 fit, which stores them as JSON."""
    return {name: np.array(values) for name, values in json.loads(file.attrs["design"]).items()}


def infer_format_1_series_structure(series_names: list[str], parameter_names: list[str]) -> dict[str, dict]:
    """Format 1 recorded it only in the names: `parameter[component]` and `learner.output`."""
    component_series = {
        parameter: [name for name in series_names if name.startswith(f"{parameter}[")]
        for parameter in parameter_names
    }
    learner_series: dict[str, dict[str, str]] = {}
    for name in series_names:
        learner, _, output = name.rpartition(".")
        if learner and output.isidentifier():
            learner_series.setdefault(learner, {})[output] = name
    return {"component_series": component_series, "learner_series": learner_series}
