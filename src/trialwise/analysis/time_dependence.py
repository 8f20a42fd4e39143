"""Which columns measure time, and whether a model depends on them or on the order of the rows."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_text
from trialwise.data.expressions import find_referenced_columns
from trialwise.data.trials import Trials
from trialwise.dynamics.core.design_columns import SourceColumn
from trialwise.models.binding import BoundModel

# A counter that restarts, such as the trial within a block, has at least this many values, and its net
# count of rising or falling steps is at least this fraction of all its steps.
MIN_COUNTER_VALUES = 10
MIN_COUNTER_MONOTONICITY = 0.8

# The covariates that are derived from a row's position, unless the user's table has columns of these names.
TRIAL_COUNTERS = frozenset({"trial", "overall_trial", "session_trial"})
DERIVED_TIME_COLUMNS = TRIAL_COUNTERS | {"session"}
_TIME_WORD_PATTERN = re.compile(
    r"(?<![a-z])(bl(oc)?k|sess(ion)?|ses|run|day|week|phase|stage|part|half|epoch|period|visit|wave|time|"
    r"trial|pre|post|early|late|first|second|before|after)(?![a-z])(?!.?(type|cond|kind))"
)


def has_time_varying_parameters(bound: BoundModel) -> bool:
    """Return whether the parameters depend on time, beyond the conditions and the trial history."""
    return bool(bound.latent_paths or find_time_regressors(bound))


def uses_row_order(bound: BoundModel) -> bool:
    """Return whether the fit depends on the order of the rows within sessions."""
    if bound.latent_paths or bound.learners:
        return True
    counters = TRIAL_COUNTERS.difference(bound.trials.table.columns)
    return bool(_find_design_columns(bound, lambda source: source.lag > 0 or source.name in counters))


def find_time_regressors(bound: BoundModel) -> list[str]:
    """Return the names of the design columns that read time. A lagged value is history, not time."""
    names = DERIVED_TIME_COLUMNS.difference(bound.trials.table.columns).union(find_time_columns(bound))
    return _find_design_columns(bound, lambda source: source.lag == 0 and source.name in names)


def _find_design_columns(bound: BoundModel, is_match: Callable[[SourceColumn], bool]) -> list[str]:
    """Return the design columns that have a matching source, and that vary over the scored trials."""
    return [
        name
        for name, column in bound.design_columns.items()
        if any(map(is_match, column.sources))
        and len(np.unique(bound.design[name][bound.likelihood.scored])) > 1
    ]


def find_time_columns(bound: BoundModel) -> list[str]:
    """The columns of the user's table that count time, or that define the bins of a path."""
    trials = bound.trials
    bins = [getattr(path.transition, "by", None) for path in bound.latent_paths.values()]
    names = {
        name
        for by in bins
        if isinstance(by, str)
        for name in find_referenced_columns(trials.table.columns, by)
    }
    names |= {name for name in trials.table if is_time_column(trials, name)}
    return sorted(names - set(bound.model.observation.outcomes(trials)))


def is_time_column(trials: Trials, name: str) -> bool:
    """Whether a column's values never return, over the whole series or within each session.

    A condition that was run in a single block also never returns. So a column with two values, or a declared
    condition that is not a monotone number, counts only if its name or labels refer to time.
    """
    is_present = trials.table[name].notna().to_numpy()
    column = trials.table[name][is_present]
    codes, levels = pd.factorize(column)
    if len(levels) < 2:
        return False
    same_session = np.diff(np.cumsum(trials.session_starts())[is_present]) == 0
    if column.dtype.kind in "iufmM" and len(levels) > 2:
        steps = np.sign(np.diff(column.rank(method="dense")))
        if _is_monotone(steps) or _is_monotone(steps[same_session]) or _is_counter(steps, len(levels)):
            return True
    if not _has_contiguous_levels(codes, same_session):
        return False
    if len(levels) > 2:
        # A measurement has a new value on nearly every trial, without counting time.
        if 2 * len(levels) > len(codes):
            return False
        if name not in trials.conditions:
            return True
    if "session" in trials and np.array_equal(convert_to_text(column), trials["session"][is_present]):
        return True
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(map(str, [name, *levels])))
    return bool(_TIME_WORD_PATTERN.search(text.casefold()))


def _is_monotone(steps: Array) -> bool:
    return bool(steps.any() and abs(steps.sum()) == np.count_nonzero(steps))


def _is_counter(steps: Array, value_count: int) -> bool:
    is_monotonic = abs(steps.sum()) >= MIN_COUNTER_MONOTONICITY * np.count_nonzero(steps)
    return bool(value_count >= MIN_COUNTER_VALUES and is_monotonic)


def _has_contiguous_levels(codes: Array, same_session: Array) -> bool:
    """`codes` number the values by first appearance, so they never fall unless a value returns."""
    steps = np.diff(codes)
    return bool((steps >= 0).all() or (steps[same_session].any() and (steps[same_session] >= 0).all()))
