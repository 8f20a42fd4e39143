"""Stored descriptions name components by tags, which do not depend on modules or class names."""

import dataclasses
import inspect
import json

import numpy as np

import trialwise as tw
from trialwise.dynamics.core.terms import Sum, Term
from trialwise.engines.neural.network import BUNDLED_NETWORK_DIRECTORY, NETWORK_FILE_NAME
from trialwise.models.code_fingerprint import compute_code_digest
from trialwise.models.registry import COMPONENT_TAGS, COMPONENT_TYPES
from trialwise.models.serialization import deserialize_model, serialize_model
from trialwise.storage.migrations import FORMAT_1_TAGS, migrate_component_names

# Stored models hold these field names. Renaming or removing one needs a migration.
STORED_FIELDS = {
    "Beta": "a b low high",
    "Binned": "bounds start session_jump by",
    "By": "column description moves share",
    "ByCue": "prior",
    "DeltaRule": "name state reset link rate loss_rate initial feedback",
    "Diffusion": "coding signed variability",
    "DynamicObserver": "name state reset link converged signal signal_sd signal_means volatility variance",
    "Gamma": "shape rate",
    "GammaPrecision": "shape rate",
    "Gaussian": "outcome centre scale",
    "HalfNormal": "scale",
    "HiddenStates": "bounds start session_jump count column up down up_slope down_slope name",
    "InStates": "states values",
    "JumpingWalk": "bounds start session_jump landing sigma jump",
    "LevyFlight": "bounds start session_jump sigma alpha",
    "LinearBallistic": "coding",
    "Linked": "prior link",
    "LogNormal": "mean sd",
    "MeanReverting": "bounds start session_jump sigma reversion mean",
    "Model": "observation lapse parameters",
    "Modulated": "baseline regression",
    "Normal": "mean sd",
    "Output": "learner output",
    "Parameter": "prior bounds possible open_ends settings link geometric value",
    "Practice": "shape initial asymptote rate counter",
    "RandomWalk": "bounds start session_jump sigma",
    "Recognition": "",
    "RegimeSwitching": "bounds start session_jump landing jump",
    "Regression": "formula link priors",
    "Scaled": "term loading",
    "ScaledValue": "learner output gain base",
    "Shared": "name transition",
    "ShiftedLogNormal": "",
    "Softmax": "coding",
    "StaticObserver": "name state reset link converged signal signal_sd signal_means variance",
    "Sum": "terms",
    "TimedDecision": "likelihood",
    "Truncated": "prior low high",
    "Uniform": "low high",
    "VolatileObserver": "name state reset link converged signal signal_sd signal_means volatility variance",
}


def find_leaf_subclasses(base):
    """Priors that analyses derive are skipped, since they are never part of a stored model."""
    packages = ("trialwise.priors", "trialwise.dynamics", "trialwise.observations")
    subclasses = [subclass for subclass in base.__subclasses__() if subclass.__module__.startswith(packages)]
    return {leaf for subclass in subclasses for leaf in find_leaf_subclasses(subclass)} or {base}


def test_every_built_in_component_has_one_tag():
    leaves = set().union(*map(find_leaf_subclasses, [Term, tw.Prior, tw.ObservationModel]))
    components = {leaf for leaf in leaves if dataclasses.is_dataclass(leaf) and not inspect.isabstract(leaf)}
    assert components <= COMPONENT_TAGS.keys()
    assert len(COMPONENT_TAGS) == len(COMPONENT_TYPES)


def test_stored_tags_and_fields_still_exist():
    assert set(FORMAT_1_TAGS.values()) == STORED_FIELDS.keys()
    for tag, names in STORED_FIELDS.items():
        assert set(names.split()) <= {field.name for field in dataclasses.fields(COMPONENT_TYPES[tag])}, tag


def test_renaming_a_class_changes_no_description_or_digest():
    term = tw.Regression("x") + tw.RandomWalk()
    expected = serialize_model(term), compute_code_digest(term)
    original = Sum.__module__, Sum.__name__, Sum.__qualname__
    Sum.__module__, Sum.__name__, Sum.__qualname__ = "trialwise.moved", "Renamed", "Renamed"
    try:
        assert (serialize_model(term), compute_code_digest(term)) == expected
        assert deserialize_model(expected[0]) == term
    finally:
        Sum.__module__, Sum.__name__, Sum.__qualname__ = original


def test_module_paths_of_format_1_become_tags():
    normal = {"component": "trialwise.priors.Normal", "fields": {"mean": 1.0, "sd": 2.0}}
    stored = {"component": "trialwise.dynamics.cues.ByCue", "fields": {"prior": normal}}
    assert deserialize_model(migrate_component_names(stored)) == tw.ByCue(tw.Normal(1.0, 2.0))


def test_shipped_network_holds_no_module_path():
    with np.load(BUNDLED_NETWORK_DIRECTORY / NETWORK_FILE_NAME) as archive:
        assert "trialwise." not in json.dumps(json.loads(archive["about"].tobytes())["identity"])
