"""One coding of covariates for all subjects of a pooled study, and its stored form."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from trialwise.data.trials import Trials
from trialwise.dynamics.core.design_state import DesignState
from trialwise.errors import InputError
from trialwise.models.binding import bind_model
from trialwise.models.model import Model
from trialwise.models.serialization import deserialize_model, serialize_model
from trialwise.models.subject_model import FormulaRoles, split_model

_ROLES_KEY = "formula roles"


def attach_shared_design_state(
    model: Model, subjects: Sequence[Trials], time_scale: float | None, roles: FormulaRoles | None = None
) -> Model:
    """Return `model` with levels, centres, scales and knots computed from all `subjects`.

    `roles` are stored with them if `model` came from `split_model`, and differs from the user's.

    Raises
    ------
    InputError
        If the model can be bound to no subject.
    """
    state = DesignState(shared={_ROLES_KEY: asdict(roles)} if roles else {}, subjects=subjects)
    collecting_model = model.with_design_state(state)
    # Terms fill `state.shared` while they are bound, so one successful binding completes it.
    for subject in subjects[1:]:
        with suppress(InputError):
            bind_model(collecting_model, subject, time_scale)
            break
    else:
        bind_model(collecting_model, subjects[0], time_scale)
    return model.with_design_state(DesignState(shared=state.shared))


def apply_design_state(model: Model, state: DesignState) -> Model:
    """Return the user's `model` as a subject was fitted with it under the stored `state`."""
    if _ROLES_KEY in state.shared:
        model = split_model(model, FormulaRoles(**state.shared[_ROLES_KEY]))[0]
    return model.with_design_state(state)


def serialize_design_state(state: DesignState) -> dict[str, Any]:
    """Return `state` as JSON-compatible data."""
    return {"version": state.version, "shared": serialize_model(state.shared)}


def deserialize_design_state(description: dict[str, Any] | None) -> DesignState:
    """Invert `serialize_design_state`. Fits of version 1 store no description."""
    if description is None:
        return DesignState(version=1)
    return DesignState(description["version"], deserialize_model(description["shared"]))
