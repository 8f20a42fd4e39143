"""Comparison of a bound model with the models that a network was trained on."""

from typing import Any

from trialwise.data.time_limits import DEADLINE_COLUMN
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.models.serialization import deserialize_model, serialize_model
from trialwise.observations.choice_models import ChoiceModel

DESIGN_VERSION_KEY = "coding of covariates"
DEFAULT_DESIGN_VERSION = 1  # Of identities that were stored without that key.


def require_supported_time_limits(trials: Trials) -> None:
    """Raise `InputError` for time limits that a network neither reads nor records."""
    unsupported = {
        "go/no-go trials": trials.coding.go_nogo,
        "truncated times": trials.coding.truncation is not None,
        "a column of deadlines": DEADLINE_COLUMN in trials,
    }
    if names := [name for name, is_present in unsupported.items() if is_present]:
        raise InputError(f"A network cannot model {' or '.join(names)}. Fit these data with `engine='auto'`.")


def build_model_identity(bound: BoundModel) -> dict[str, Any]:
    """Return a JSON description of the model and of the defaults that binding resolved.

    The defaults can differ between releases and between datasets. For a regression only the names of the
    priors are included, because their scales follow each subject's columns, which the network reads.
    """
    observation = bound.model.observation
    outcomes = None
    if isinstance(observation, ChoiceModel):
        outcomes = observation.describe_scored_variables(bound.trials)
    parts: dict[str, Any] = {
        "model": bound.model,
        "outcomes": outcomes,
        "priors": tuple(bound.priors) if bound.design else bound.priors,
        "known values": bound.fixed_values,
        "bounds": {
            name: (path.space.bounds, path.space.start, path.space.landing)
            for name, path in bound.latent_paths.items()
        },
    }
    if bound.design:
        parts[DESIGN_VERSION_KEY] = bound.model.design_state.version
    return {name: serialize_model(part) for name, part in parts.items()}


def is_same_identity(stored: Any, current: Any) -> bool:
    """Return whether two descriptions are equal. A field missing from `stored` has its default value."""
    if stored == current:
        return True
    if isinstance(stored, dict) and isinstance(current, dict):
        if "component" in stored:
            try:
                return serialize_model(deserialize_model(stored)) == current
            except InputError:  # It contains a user-defined component.
                pass
        return stored.keys() == current.keys() and all(
            is_same_identity(stored[key], current[key]) for key in stored
        )
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return all(map(is_same_identity, stored, current, strict=True))
    return False
