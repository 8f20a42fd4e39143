"""Resolving preset names, "NAME = PRESET; FORMULA" and "file.py:name" to models."""

import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from trialwise.errors import InputError
from trialwise.models.formulas import with_formulas
from trialwise.models.model import Model
from trialwise.models.presets import preset

type ModelSpecs = Model | str | Iterable[Model | str] | Mapping[str, Model | str]

# The text between semicolons that are not in quotes or backticks.
_PART_PATTERN = re.compile(r"""(?:"[^"]*"|'[^']*'|`[^`]*`|[^;])+""")


def resolve_models(models: ModelSpecs, as_published: bool = False) -> dict[str, Model]:
    """Resolve one or several model specifications.

    Parameters
    ----------
    models
        A `Model`, a preset's name or "file.py:name"; a sequence of these; or a mapping from names to these.
        Text may have a name and formulas of its own, as in "effect = stationary; drift ~ x".
    as_published
        Whether presets take their published form.

    Returns
    -------
    dict of str to Model
        The models by name, in the order given.
    """
    if isinstance(models, Mapping):
        named_models = [(str(name), model) for name, model in models.items()]
    else:
        specs = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
        named_models = [
            (_derive_model_name(model, number if len(specs) > 1 else None), model)
            for number, model in enumerate(specs, start=1)
        ]
    if not named_models:
        raise InputError("There is no model to fit. Name at least one, such as stationary.")
    resolved: dict[str, Model] = {}
    for name, model in named_models:
        if name in resolved:
            raise InputError(f"Two models are named {name!r}. Give each model once, with a distinct name.")
        if not name.strip():
            raise InputError("A model's name is blank. Give each model a name.")
        resolved[name] = _resolve_model(model, as_published)
    return resolved


def _derive_model_name(model: object, number: int | None) -> str:
    if isinstance(model, str):
        name, base, _ = _split_model_text(model)
        return (base.rpartition(":")[2] or base) if name is None else name
    return "model" if number is None else f"model-{number}"


def _resolve_model(model: object, as_published: bool) -> Model:
    if isinstance(model, Model):
        return model
    if not isinstance(model, str):
        raise InputError(f"{model!r} is not a model. Give a tw.Model, a preset's name or 'file.py:name'.")
    _, base, formulas = _split_model_text(model)
    resolved = _resolve_base_model(base, as_published)
    return with_formulas(resolved, formulas) if formulas else resolved


def _split_model_text(text: str) -> tuple[str | None, str, list[str]]:
    """Return the name, if any, the preset or "file.py:name", and the formulas of "NAME = BASE; FORMULA"."""
    file, _, variable = text.rpartition(":")
    if variable.isidentifier() and os.path.isfile(os.path.expanduser(file)):
        return None, text, []  # a path may contain "=" and ";"
    head, *formulas = [part.strip() for part in _PART_PATTERN.findall(text) if part.strip()] or [""]
    if "~" in head and ".py:" not in head:
        raise InputError(f"{text!r} needs a preset before its formulas, as in 'a = stationary; drift ~ x'.")
    name, has_name, base = head.partition("=")
    return (name.strip(), base.strip(), formulas) if has_name else (None, head, formulas)


def _resolve_base_model(model: str, as_published: bool) -> Model:
    if model.endswith(".py"):
        raise InputError(f"Specify which model of {model} to use, as in {model}:name.")
    file, _, name = model.rpartition(":")
    if file:
        return _load_model_from_file(Path(file).expanduser(), name)
    return preset(model, as_published=as_published)


def _load_model_from_file(file: Path, name: str) -> Model:
    if not file.is_file():
        raise InputError(f"There is no file {file}. A model is a preset's name or file.py:name.")
    # As when Python runs a script, the file may import modules from its directory.
    directory = str(file.resolve().parent)
    sys.path.insert(0, directory)
    try:
        variables = runpy.run_path(str(file))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        location = f"{file}, line {lines[-1]}" if lines else str(file)
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{location}: {cause}") from error
    finally:
        with suppress(ValueError):
            sys.path.remove(directory)
    models = {key: value for key, value in variables.items() if isinstance(value, Model)}
    if name not in models:
        hint = f"It has {', '.join(models)}." if models else f"Define one, as in {name} = tw.Model(...)."
        raise InputError(f"{file} has no model named {name!r}. {hint}")
    return models[name]
