"""A posterior's draws as netCDF variables, without the series that follow from the others."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import h5py
import numpy as np

from trialwise.arrays import Array, Arrays, split_draws
from trialwise.dynamics.core.expressions import Latents
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.results.lazy_paths import LazyPaths
from trialwise.results.posterior import Posterior
from trialwise.storage.netcdf import Variable, Variables

DRAW_DIMENSIONS = ("chain", "draw", "trial")
# A deterministic path with more distinct values than this is recomputed on loading, if the model can be.
MAX_STORED_LEVELS = 16
# Series that follow from the latent paths are recomputed on loading if they have more values than this.
MAX_STORED_DEPENDENT_CELLS = 2**24
# Paths are stored in single precision, and another processor may round their terms differently.
_TOLERANCE = 1e-4


def escape_variable_name(name: str) -> str:
    """Return a valid netCDF name that no dimension has. Levels of a condition may contain any character."""
    if name in DRAW_DIMENSIONS:
        return f"%{ord(name[0]):02X}{name[1:]}"
    return re.sub(r"[%/\x00-\x1f]|^\.", lambda match: f"%{ord(match[0]):02X}", name)


def encode_draws(
    bound: BoundModel, posterior: Posterior, rebuildable: bool
) -> tuple[dict[str, Any], dict[str, Variables]]:
    """Return the variable names of the static parameters, paths and latent paths, and their groups.

    `rebuildable` says whether loading can rebuild the model, and so recompute paths.
    """
    draws: Variables = {}
    derived: Variables = {}
    arrays_by_kind = {"statics": posterior.statics, "paths": posterior.paths, "axes": posterior.latent_paths}
    names: dict[str, dict[str, str]] = {kind: {} for kind in arrays_by_kind}
    first_draws = _find_recomputable_series(bound, posterior) if rebuildable else {}
    for kind, variable_names in names.items():
        for name in arrays_by_kind[kind]:
            stored_name = variable_names[name] = escape_variable_name(name)
            if kind == "paths" and name in first_draws:
                derived[f"{stored_name}%first_draw"] = Variable(
                    ("trial",), first_draws[name], compressible=True
                )
                continue
            values = arrays_by_kind[kind][name]
            if values.ndim == 2 and values.shape[1] == 1:
                values = values[:, 0]
            if kind == "paths" and values.ndim == 2 and not bound.reported_expressions[name].latent_paths:
                derived |= _encode_derived_path(stored_name, values, rebuildable and bool(posterior.statics))
            else:
                # A constant is both a static parameter and a path, and is stored once.
                existing = draws.get(stored_name)
                # A latent path that differs from the series of its name must not pass for that series.
                if (kind == "axes" and name in first_draws) or (
                    existing and not np.array_equal(existing.values[0].astype(values.dtype), values)
                ):
                    stored_name = f"{stored_name}%{kind}"
                path = bound.latent_paths.get(name)
                is_discrete = path is not None and path.transition.is_discrete
                dimensions = DRAW_DIMENSIONS[: values.ndim + 1]
                draws.setdefault(stored_name, Variable(dimensions, values[None], compressible=is_discrete))
            variable_names[name] = stored_name
    draws["trial"] = Variable(("trial",), bound.trials["trial"], compressible=True)
    return names, {"posterior": draws, "derived_paths": derived}


def _find_recomputable_series(bound: BoundModel, posterior: Posterior) -> dict[str, Array]:
    """Return the first draw of each series that loading will compute from the latent paths."""
    names = [
        name
        for name, expression in bound.reported_expressions.items()
        if name in posterior.paths
        and expression.latent_paths
        and not expression.has_memory
        and (name not in bound.latent_paths or name in posterior.latent_paths)
    ]
    if not (names and posterior.has_evidence):  # a network estimates each series separately
        return {}
    paths = {name: posterior.get_latent_path(name) for name in bound.latent_paths}
    if len(names) * max(path.size for path in paths.values()) <= MAX_STORED_DEPENDENT_CELLS:
        return {}
    latents = Latents(_add_fixed_values(bound, posterior.statics), paths)
    return {name: _evaluate_series(bound, name, latents, 1)[0] for name in names}


def _encode_derived_path(name: str, path: Array, rebuildable: bool) -> Variables:
    """Encode a deterministic path as its distinct columns and their index, or only as its first draw."""
    max_levels = MAX_STORED_LEVELS if rebuildable else path.shape[1]
    level_by_column: dict[bytes, int] = {}
    levels = np.empty(path.shape[1], dtype=np.int32)
    for trial_index, column in enumerate(path.T):
        levels[trial_index] = level_by_column.setdefault(column.tobytes(), len(level_by_column))
        if len(level_by_column) > max_levels:
            return {f"{name}%first_draw": Variable(("trial",), path[0], compressible=True)}
    first_indices = np.unique(levels, return_index=True)[1]
    return {
        f"{name}%values": Variable(("draw", f"{name}%level"), path[:, first_indices]),
        f"{name}%index": Variable(("trial",), levels + 1, compressible=True),
    }


def decode_draws(
    file: h5py.File, names: Mapping[str, Any], get_bound: Callable[[], BoundModel]
) -> tuple[dict[str, Array], Arrays, dict[str, Array]]:
    """Return the static parameters, paths and latent paths. Only recomputing a path calls `get_bound`."""
    draws = file["posterior"]
    derived = file.get("derived_paths", {})
    statics = {name: draws[stored_name][0] for name, stored_name in names["statics"].items()}
    axes = {name: _reshape_path_draws(draws[stored_name][0]) for name, stored_name in names["axes"].items()}
    sources: dict[str, Array | Callable[[], Array]] = {}
    paths = LazyPaths(sources)

    def recompute_path(name: str, first_draw: Array) -> Array:
        bound = get_bound()
        latent_names = bound.reported_expressions[name].latent_paths
        latent_paths = {path: axes[path] if path in axes else paths[path] for path in latent_names}
        return _recompute_path(
            bound, name, Latents(_add_fixed_values(bound, statics), latent_paths), first_draw
        )

    for name, stored_name in names["paths"].items():
        if f"{stored_name}%values" in derived:
            levels = derived[f"{stored_name}%index"][()] - 1
            sources[name] = derived[f"{stored_name}%values"][()].take(levels, axis=1)
        elif f"{stored_name}%first_draw" in derived:
            first_draw = derived[f"{stored_name}%first_draw"][()]
            is_lazy = bool(get_bound().reported_expressions[name].latent_paths)
            sources[name] = (
                partial(recompute_path, name, first_draw) if is_lazy else recompute_path(name, first_draw)
            )
        else:
            sources[name] = _reshape_path_draws(draws[stored_name][0])
    return statics, paths if any(map(callable, sources.values())) else dict(paths), axes


def _reshape_path_draws(draws: Array) -> Array:
    return draws.astype(np.float32, copy=False).reshape(len(draws), -1)


def _add_fixed_values(bound: BoundModel, statics: Arrays) -> dict[str, Array]:
    return {name: np.array([value]) for name, value in bound.fixed_values.items()} | dict(statics)


def _evaluate_series(bound: BoundModel, name: str, latents: Latents, draw_count: int) -> Array:
    """Return the first `draw_count` draws of the series `name`, as (draw, trial) in single precision."""
    path = np.empty((draw_count, len(bound.trials)), np.float32)
    for indices in split_draws(*path.shape):
        path[indices] = bound.reported_expressions[name].evaluate(latents.take_draws(indices))
    return path


def _recompute_path(bound: BoundModel, name: str, latents: Latents, first_draw: Array) -> Array:
    draw_count = max(map(len, [*latents.statics.values(), *latents.latent_paths.values()]))
    path = _evaluate_series(bound, name, latents, draw_count)
    if not np.allclose(path[0], first_draw, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True):
        raise InputError(
            f"This version of trialwise computes other values of {name!r} than the stored fit has. "
            "Load the fit with the version that wrote it, or fit the model again."
        )
    return path


def recompute_predictive(bound: BoundModel, statics: Arrays, draw_count: int) -> Array:
    """Return the (draw, trial) log likelihood of the first `draw_count` draws, without latent paths."""
    latents = Latents(_add_fixed_values(bound, statics))
    terms = np.empty((draw_count, len(bound.trials)))
    for indices in split_draws(*terms.shape):
        terms[indices] = bound.log_likelihood(latents.take_draws(indices).statics)
    return terms
