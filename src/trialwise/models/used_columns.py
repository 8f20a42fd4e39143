"""Finding the user's columns that a model reads. Only those are stored, since others may identify people."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trialwise.data.expressions import find_column, require_column
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import build_covariate_table
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model
from trialwise.models.code_fingerprint import compute_code_digest
from trialwise.models.model import Model
from trialwise.models.serialization import find_user_code, serialize_model

# Bindings are compared away from the priors' medians, where a coefficient is often 0.
_DIGEST_NORMAL_SCORE = 0.3


def select_columns(trials: Trials, names: Collection[str]) -> Trials:
    """Return `trials` with only `names` and the columns named in `read`, and without notes or file paths."""
    retained = {*names, *trials.conditions, *trials.options, *trials.rewards}
    table = trials.table[[name for name in trials.table if name in retained]]
    table.attrs = {}
    return replace(trials, table=table, notes=(), source_paths=())


def find_used_columns(model: Model, subjects: Iterable[Trials]) -> set[str]:
    """Return the names of the columns of `Trials.table` that `model` reads for any of `subjects`.

    A built-in component reads columns by indexing, and the same ones for every subject. User-defined code
    may read them in any way, so the result is verified by binding the model without the other columns.
    """
    used: set[str] = set()
    description = serialize_model(model)
    for trials in subjects:
        used |= _find_shadowing_columns(trials)
        is_bindable = _record_indexed_columns(model, trials, used)
        if find_user_code(description, list(map(str, build_covariate_table(trials)))):
            used |= _find_unrecorded_columns(model, trials, used)
        elif is_bindable:
            break
    return used


def find_unused_subject_attributes(model: Model, trials: Trials, keep: Iterable[str]) -> list[str]:
    """Return the columns that are constant within subjects and not named by `model`, `read` or `keep`."""
    used = find_used_columns(model, (subject_trials for _, subject_trials in trials.by_subject()))
    used |= {require_column(trials.table.columns, name) for name in keep}
    unused = trials.table.drop(columns=select_columns(trials, used).table.columns)
    value_counts = unused.groupby(trials.frame["subject"]).nunique().max()
    return [str(name) for name, count in value_counts.items() if count <= 1]


def _find_shadowing_columns(trials: Trials) -> set[str]:
    """Columns such as `rt` or `trial`. Without them, an expression would silently read the coded values."""
    coded_names = build_covariate_table(replace(trials, table=trials.table[[]])).columns
    return {name for name in map(str, trials.table) if find_column(coded_names, name)}


def _record_indexed_columns(model: Model, trials: Trials, used: set[str]) -> bool:
    """Add the columns that binding indexes to `used`, and return whether `model` could be bound."""

    class RecordingTable(pd.DataFrame):
        @property
        def _constructor(self) -> type[pd.DataFrame]:
            return RecordingTable

        def __getitem__(self, key: Any) -> Any:
            keys = key if isinstance(key, list) else [key]
            used.update(name for name in keys if isinstance(name, str) and name in trials.table)
            return super().__getitem__(key)

    try:
        bound = bind_model(model, replace(trials, table=RecordingTable(trials.table)))
        model.observation.inputs(bound.trials)
    except Exception:  # the caller's own binding reports the error
        return False
    with suppress(Exception):  # a design has no outcomes
        model.observation.outcomes(bound.trials)
    return True


def _find_unrecorded_columns(model: Model, trials: Trials, used: set[str]) -> set[str]:
    """The columns beyond `used` whose removal changes the bound model."""
    required = set(trials.table) - used
    if not required:
        return set()
    expected = _compute_binding_digest(model, trials)
    if _compute_binding_digest(model, select_columns(trials, used)) == expected:
        return set()
    for name in sorted(required):
        if _compute_binding_digest(model, select_columns(trials, (used | required) - {name})) == expected:
            required.remove(name)
    return required


def _compute_binding_digest(model: Model, trials: Trials) -> str:
    """A digest of everything that a fit takes from `trials`, up to the first error."""
    parts: list[Any] = []
    with suppress(Exception), np.errstate(all="ignore"):
        bound = bind_model(model, trials)
        parts += [
            bound.priors,
            bound.fixed_values,
            bound.declarations,
            bound.design,
            list(bound.latent_paths.values()),
        ]
        parts += [
            [learner.columns, learner.state_indices, learner.reset_mask]
            for learner in bound.learners.values()
        ]
        parts.append(model.observation.inputs(trials))
        with suppress(Exception):
            parts += [model.observation.outcomes(trials), model.observation.responses(trials)]
        statics = bound.compute_statics(np.full((1, len(bound.priors)), _DIGEST_NORMAL_SCORE))
        rng = np.random.default_rng(0)
        path_values = {name: path.sample(statics, rng, 1) for name, path in bound.latent_paths.items()}
        parts.append(bound.evaluate_parameters(Latents(statics, path_values)))
    return compute_code_digest(parts)
