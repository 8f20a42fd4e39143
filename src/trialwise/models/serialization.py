"""Conversion of models to and from JSON-compatible data.

Built-in components are rebuilt from their tags and fields. User-defined ones are stored as a name and a
digest of their code, and never rebuilt, so that loading a file cannot execute code.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from trialwise.errors import InputError
from trialwise.models.code_fingerprint import compute_code_digest, is_omitted_field
from trialwise.models.formula_allowlist import is_safe_formula
from trialwise.models.registry import COMPONENT_TAGS, COMPONENT_TYPES


def serialize_model(value: Any) -> Any:
    """Return a model, or any part of one, as data that strict JSON can hold."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return [serialize_model(item) for item in value]
    if isinstance(value, list):
        return {"list": serialize_model(tuple(value))}
    if isinstance(value, np.ndarray):
        return {"array": serialize_model(value.tolist())}
    if isinstance(value, Mapping):
        return {"mapping": serialize_model(tuple(value.items()))}
    value_type = type(value)
    if not dataclasses.is_dataclass(value_type):
        return {
            "own": getattr(value, "__qualname__", value_type.__qualname__),
            "code": compute_code_digest(value),
        }
    fields = {
        field.name: serialize_model(getattr(value, field.name))
        for field in _get_init_fields(value_type)
        if not is_omitted_field(value, field)
    }
    if value_type in COMPONENT_TAGS:
        return {"component": COMPONENT_TAGS[value_type], "fields": fields}
    return {"own": value_type.__qualname__, "code": compute_code_digest(value_type), "fields": fields}


def find_user_code(description: Any, columns: Collection[str]) -> str | None:
    """Name the first part of a serialized model that is user-defined code; None if there is none.

    `columns` are the names that a formula may read without counting as code.
    """
    if isinstance(description, dict):
        if "own" in description and "code" in description:
            return str(description["own"])
        if "formula" in description and not is_safe_formula(str(description["formula"]), columns):
            return f"the formula {str(description['formula'])!r}"
        description = list(description.values())
    parts = description if isinstance(description, list) else []
    return next(filter(None, (find_user_code(part, columns) for part in parts)), None)


def deserialize_model(description: Any) -> Any:
    """Invert `serialize_model`. Raise `InputError` for a user-defined or unknown component."""
    match description:
        case [*items]:
            return tuple(map(deserialize_model, items))
        case {"float": text}:
            return float(text)
        case {"list": items}:
            return list(deserialize_model(items))
        case {"array": items}:
            return np.array(deserialize_model(items))
        case {"mapping": items}:
            return dict(deserialize_model(items))
        case {"component": tag, "fields": fields}:
            return _construct_component(tag, {key: deserialize_model(value) for key, value in fields.items()})
        case {**entries}:
            raise InputError(
                f"{entries.get('own', entries)} is not part of trialwise, and cannot be rebuilt."
            )
    return description


def _get_init_fields(value_type: Any) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(value_type) if field.init]


def _construct_component(tag: str, fields: dict[str, Any]) -> Any:
    value_type: Any = COMPONENT_TYPES.get(tag)
    if value_type is None or not set(fields) <= {field.name for field in _get_init_fields(value_type)}:
        raise InputError(
            f"The stored model uses {tag}, which this version of trialwise does not have in that form. "
            "Load it with the version that wrote it."
        )
    if tag == "HiddenStates" and "leave" not in fields and fields.get("session_jump") == 0.5:
        # Descriptions from before free transition matrices state the default, which is now None.
        fields = fields | {"session_jump": None}
    if value_type.__dataclass_params__.init:
        return value_type(**fields)
    # A custom constructor, such as Model's, takes other arguments than the fields.
    component = object.__new__(value_type)
    vars(component).update(fields)
    return component
