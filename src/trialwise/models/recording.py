"""The assumptions about the recording that all of a subject's models share: its clock and response limit.

The assumptions are columns of `Trials.frame`. They are stored with a fit and follow the trials through
permutations and subsets, so binding never infers them again. Without the columns, times are exact and a
missed trial is scored only under a stated deadline.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np

from trialwise.arrays import Array
from trialwise.data.time_limits import has_deadline
from trialwise.data.trials import Trials
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model
from trialwise.models.clock import OFFSET_COLUMN, TICK_COLUMN, detect_clock_columns
from trialwise.models.imputation import find_imputable_trials
from trialwise.models.model import Model
from trialwise.models.omissions import LIMIT_COLUMN
from trialwise.models.presets import PRESETS, preset

RECORDING_COLUMNS = (TICK_COLUMN, OFFSET_COLUMN, LIMIT_COLUMN)


def annotate_recording(trials: Trials, models: Collection[Model]) -> Trials:
    """Infer one subject's clock and response limit, for models whose evidence will be compared.

    Parameters
    ----------
    trials
        One subject's trials. Earlier annotations are replaced.
    models
        Every model of the comparison. A published preset among them disables both corrections, since it
        follows its paper and the others must score the same data.

    Returns
    -------
    Trials
        With `clock_tick` and `clock_offset` if the clock is coarse, and with `response_limit` if there are
        missed trials or withheld responses, and no deadline.
    """
    trials = clear_recording(trials)
    timed_models = [model for model in models if model.observation.timed]
    if not timed_models or "rt" not in trials or any(map(_is_published, timed_models)):
        return trials
    trials = _assign_columns(trials, detect_clock_columns(trials))
    if not has_deadline(trials) and (trials["scored"] & np.isnan(trials["rt"])).any():
        scorable = np.all([_find_scorable_trials(model, trials) for model in timed_models], axis=0)
        trials = _assign_columns(trials, _infer_response_limit(trials, scorable, len(trials)))
    return trials


def annotate_from_prefix(trials: Trials, prefix_length: int) -> Trials:
    """Infer the existing annotations again from the first `prefix_length` trials, for a forecast."""
    annotated = clear_recording(trials)
    if TICK_COLUMN in trials:
        columns = detect_clock_columns(annotated.take(np.arange(prefix_length)))
        padding = (0, len(trials) - prefix_length)
        padded = {name: np.pad(column, padding, "edge") for name, column in columns.items()}
        annotated = _assign_columns(annotated, padded)
    if LIMIT_COLUMN in trials:
        scorable = np.isfinite(trials[LIMIT_COLUMN])
        annotated = _assign_columns(annotated, _infer_response_limit(annotated, scorable, prefix_length))
    return annotated


def clear_recording(trials: Trials) -> Trials:
    """Return `trials` without the `RECORDING_COLUMNS`."""
    present = [name for name in RECORDING_COLUMNS if name in trials]
    return replace(trials, frame=trials.frame.drop(columns=present)) if present else trials


def _assign_columns(trials: Trials, columns: dict[str, Array]) -> Trials:
    return replace(trials, frame=trials.frame.assign(**columns)) if columns else trials


def _infer_response_limit(trials: Trials, scorable: Array, prefix_length: int) -> dict[str, Array]:
    """The column of the limit, if the first `prefix_length` trials have a response and a `scorable` miss."""
    usable = trials["scored"] & (np.arange(len(trials)) < prefix_length)
    answered = usable & np.isfinite(trials["rt"])
    if not (answered.any() and (usable & ~answered & scorable).any()):
        return {}
    tick_ends = trials["rt"] + trials[TICK_COLUMN] / 2 if TICK_COLUMN in trials else trials["rt"]
    return {LIMIT_COLUMN: np.where(scorable, tick_ends[answered].max(), np.nan)}


def _find_scorable_trials(model: Model, trials: Trials) -> Array:
    """A mask of the trials on which a blank covariate leaves none of the model's parameters undefined."""
    try:
        bound = bind_model(model, trials)
        path_values = {
            name: np.full((1, len(trials)), 0.0 if path.space.state_count else np.mean(path.space.bounds))
            for name, path in bound.latent_paths.items()
        }
        with np.errstate(all="ignore"):
            statics = bound.compute_statics(np.zeros((1, len(bound.priors))))
            parameters = bound.evaluate_parameters(Latents(statics, path_values))
        scorable = find_imputable_trials(model.observation.inputs(trials), bound.likelihood.observed)
    except Exception:  # the fit itself reports the error, and this model is then not compared
        return np.ones(len(trials), dtype=bool)
    for values in parameters.values():
        scorable &= ~np.isnan(values[0])
    return scorable


def _is_published(model: Model) -> bool:
    return model.lapse == 0 and model in _build_published_presets()


@cache
def _build_published_presets() -> list[Model]:
    return [preset(name, as_published=True) for name in PRESETS]
