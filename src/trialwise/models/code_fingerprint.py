"""Distinguishing user-defined code from trialwise and libraries, and detecting changes to it."""

import dataclasses
import functools
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from trialwise.models.registry import COMPONENT_TAGS

# The class attributes that Python and dataclasses generate.
_GENERATED_ATTRIBUTE_PATTERN = re.compile(r"_abc_impl|__(?!(post_)?init__|call__)\w+__")
_ADDRESS_PATTERN = re.compile(r" at 0x[0-9a-fA-F]+")


def is_built_in(value_type: type) -> bool:
    """Return whether trialwise defines this class."""
    return value_type.__module__.partition(".")[0] == "trialwise"


def is_user_module(module: str | None) -> bool:
    """Return whether `module` is user-defined: a script, a notebook or a file outside site-packages."""
    package = (module or "").partition(".")[0]
    if package == "trialwise" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return package == "__main__" or not {"site-packages", "dist-packages"} & set(Path(file).parts)


def compute_code_digest(value: Any) -> str:
    """Return a digest of a class, function or object, and of the user's code and values that it references.

    It works from compiled code, since a notebook has no source file. Comments and unrelated lines of
    the same file do not count.
    """
    digest = hashlib.sha256()
    for item in _walk_references(value, {}):
        digest.update(repr(_get_digest_content(item)).encode())
    return digest.hexdigest()[:16]


def find_user_modules(value: Any) -> set[ModuleType]:
    """Return the user's importable modules that `value` references. Another machine may not have them."""
    names = {
        item.__name__ if isinstance(item, ModuleType) else item.__module__
        for item in _walk_references(value, {})
        if isinstance(item, ModuleType | FunctionType | type)
    }
    return {
        sys.modules[name] for name in names - {"__main__"} if name in sys.modules and is_user_module(name)
    }


def is_omitted_field(value: Any, field: dataclasses.Field) -> bool:
    """Return whether `field` was added after a release and has its default, which keeps old fingerprints."""
    return bool(field.metadata.get("omit_default") and getattr(value, field.name) == field.default)


def _walk_references(value: Any, visited: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, ModuleType | FunctionType | type) or hasattr(value, "__dict__"):
        if id(value) in visited:
            return
        visited[id(value)] = value
    yield value
    for part in _get_references(value):
        yield from _walk_references(part, visited)


def _get_references(value: Any) -> list[Any]:
    match value:
        case type():
            # Components from an installed package count too: it can be upgraded apart from trialwise.
            if is_built_in(value) or value.__module__.partition(".")[0] in sys.stdlib_module_names:
                return []
            if not is_user_module(value.__module__) and not any(map(is_built_in, value.__mro__)):
                return []
            members = {
                name: item
                for name, item in vars(value).items()
                if not _GENERATED_ATTRIBUTE_PATTERN.fullmatch(name)
            }
            if dataclasses.is_dataclass(value):
                members.pop("__init__", None)
            return [*value.__bases__, *sorted(members.items())]
        case FunctionType():
            dependencies = _get_function_dependencies(value) if is_user_module(value.__module__) else []
            return [value.__code__, *dependencies]
        case CodeType():
            return list(value.co_consts)
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case Mapping():
            return list(value.items())
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=repr)
        case ModuleType() | np.ndarray() | pd.DataFrame() | pd.Series():
            return []
    if hasattr(value, "__func__"):
        return [value.__func__, getattr(value, "__self__", None)]
    if hasattr(value, "__wrapped__"):  # as Numba and functools wrap a function
        return [value.__wrapped__]
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if not is_omitted_field(value, field)]
        return [type(value), *(getattr(value, field.name) for field in fields)]
    # A library's object is identified by its repr, unless that is `object`'s, as for SciPy's distributions.
    is_opaque = is_user_module(type(value).__module__) or type(value).__repr__ is object.__repr__
    return [type(value), getattr(value, "__dict__", {})] if is_opaque else []


def _get_function_dependencies(function: FunctionType) -> list[Any]:
    """The defaults, closure variables, globals and module attributes that a function reads."""
    code_objects = [item for item in _walk_references(function.__code__, {}) if isinstance(item, CodeType)]
    names = sorted({name for code in code_objects for name in code.co_names})
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [item for item in values if isinstance(item, ModuleType) and is_user_module(item.__name__)]
    for module in modules:
        values += [vars(module)[name] for name in names if name in vars(module)]
    return [function.__defaults__, function.__kwdefaults__, *values]


def _get_digest_content(value: Any) -> Any:
    match value:
        case CodeType():
            return value.co_code, value.co_names
        case pd.DataFrame() | pd.Series():
            return value.to_csv()
        case np.ndarray():
            return value.shape, value.tolist() if value.dtype == object else value.tobytes()
        case type():
            return _get_stable_name(value)
        case FunctionType() | ModuleType():
            return value.__name__
        case Mapping() | list() | tuple() | set() | frozenset():
            return len(value)
    return _get_stable_name(type(value)) if _get_references(value) else _ADDRESS_PATTERN.sub("", repr(value))


def _get_stable_name(value_type: type) -> str:
    """Networks store digests, which must survive the renaming of a built-in class."""
    return COMPONENT_TAGS.get(value_type, value_type.__name__)
