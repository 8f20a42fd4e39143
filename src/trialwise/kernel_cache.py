"""Invalidating Numba's disk cache when any source file that a kernel depends on changes.

Numba watches only the file that defines a kernel, though it compiles in the callees and constants of other
files. One cache locator corrects that for every function with `cache=True`, in trialwise and in a user's own
components. Each subpackage that holds kernels installs it when imported.
"""

import ast
import atexit
import hashlib
import importlib.util
import linecache
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from numba.core.caching import CacheImpl

from trialwise.source_version import get_source_version

_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
_locator_classes: list[Any] = CacheImpl._locator_classes
_imported_sources: dict[str, tuple[object, str]] = {}
# Each module's spec, cache directory and digest. The kernels of one of trialwise's modules share them.
_module_locations: dict[str, tuple[object, str, str]] = {}


class DependencyLocator:
    """Numba's cache locator interface. It keeps the directory that Numba would have chosen.

    The digest of the dependencies goes into the cache files' names. As a source stamp it would be unsafe:
    Numba writes a new index before the new code, and a second process could load the old code in between.
    """

    def __init__(self, source_file: str, cache_path: str, disambiguator: str) -> None:
        self._py_file = source_file  # Numba reads this attribute
        self._cache_path, self._disambiguator = cache_path, disambiguator

    @classmethod
    def from_function(cls, function: FunctionType, source_file: str) -> DependencyLocator | None:
        if _is_installed(source_file) and "trialwise" not in source_file + _read_source(source_file):
            return None  # an unrelated library
        if function.__module__ == "<run_path>":
            # Loading a cached function imports its module, which a "file.py:name" model does not have.
            return cls(source_file, _get_fallback_directory(), secrets.token_hex(6))
        spec = function.__globals__.get("__spec__")
        is_own_kernel = _get_top_level_package(function.__module__ or "") == "trialwise"
        if not (is_own_kernel and _module_locations.get(source_file, (None,))[0] is spec):
            _module_locations[source_file] = spec, *cls._locate_module(function, source_file)
        _, cache_path, digest = _module_locations[source_file]
        return cls(source_file, cache_path, f"{function.__code__.co_firstlineno}-{digest}")

    @classmethod
    def _locate_module(cls, function: FunctionType, source_file: str) -> tuple[str, str]:
        """Return the cache directory and the digest of the module of `function`."""
        locators = (
            other.from_function(function, source_file) for other in _locator_classes if other is not cls
        )
        default = next(filter(None, locators), None)
        cache_path = default.get_cache_path() if default else _get_fallback_directory()
        return cache_path, _hash_dependencies(function, source_file)

    def get_cache_path(self) -> str:
        return self._cache_path

    def ensure_cache_path(self) -> None:
        Path(self.get_cache_path()).mkdir(parents=True, exist_ok=True)

    def get_source_stamp(self) -> str:
        return self._disambiguator

    def get_disambiguator(self) -> str:
        return self._disambiguator


def install_cache_locator() -> None:
    if DependencyLocator not in _locator_classes:
        _locator_classes.insert(0, DependencyLocator)
        get_source_version()  # taken now, it describes the loaded code even if the files are upgraded later


@cache
def _get_fallback_directory() -> str:
    """Return a cache directory for this process alone, as when none of Numba's is writable."""
    directory = tempfile.mkdtemp(prefix="trialwise-kernels-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _hash_dependencies(function: FunctionType, source_file: str) -> str:
    """Return a digest of `source_file` and of the modules that it imports, directly or not."""
    followed_packages = {"trialwise", _get_top_level_package(function.__module__ or "")}
    sources = {"": _read_source(source_file)}
    _imported_sources[source_file] = function.__globals__.get("__spec__"), sources[""]
    pending = [(sources[""], function.__globals__.get("__package__"))]
    while pending:
        for name in _find_imports(*pending.pop()):
            module = sys.modules.get(name)
            file = getattr(module, "__file__", None) or ""
            package = _get_top_level_package(name)
            if name in sources or not file.endswith(".py") or package in sys.stdlib_module_names:
                continue
            if package in followed_packages or not _is_installed(file):
                sources[name] = _get_imported_source(file, getattr(module, "__spec__", None))
                pending.append((sources[name], getattr(module, "__package__", None)))
    if _get_top_level_package(function.__module__ or "") != "trialwise":
        # `import trialwise` and a notebook's earlier cells reach modules that no import statement names.
        sources["trialwise"] = get_source_version()
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]


@cache
def _find_imports(source: str, package: str | None) -> list[str]:
    """Return the names that the module-level imports of `source` may refer to."""
    names = []
    if _get_top_level_package(package or "") == "trialwise":
        # Parsing takes long, and this package's imports all precede a module's first definition.
        source = source.partition("\n\n\n")[0]
    for node in _walk_module_level(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return names


def _walk_module_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        is_type_only = isinstance(child, ast.If) and "TYPE_CHECKING" in ast.unparse(child.test)
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With) and not is_type_only:
            yield from _walk_module_level(child)


def _get_imported_source(file: str, spec: object) -> str:
    """Return a module's source as first seen. An edit changes no loaded code until a reload renews `spec`."""
    if file not in _imported_sources or _imported_sources[file][0] is not spec:
        _imported_sources[file] = spec, _read_source(file)
    return _imported_sources[file][1]


def _read_source(file: str) -> str:
    """`linecache` also holds a notebook's cells."""
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def _is_installed(file: str) -> bool:
    return not _INSTALL_DIRECTORIES.isdisjoint(Path(file).parts)


def _get_top_level_package(module_name: str) -> str:
    return module_name.partition(".")[0]
