"""Integer codes for the conditions that a user declares, and for those that a model contains."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from trialwise._arguments import convert_to_list
from trialwise.arrays import Array
from trialwise.data.expressions import evaluate_nullable_expression
from trialwise.data.levels import encode_levels
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import build_covariate_table, compute_session_trial_numbers
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel

MAX_UNBINNED_VALUES = 12
QUANTILE_BIN_COUNT = 6
MAX_CONDITION_LEVELS = 24
# A covariate with more distinct values, or fewer trials per value on average, is treated as continuous.
MAX_DISCRETE_LEVELS = 40
MIN_TRIALS_PER_LEVEL = 8

type GroupingColumns = str | Sequence[str] | None


def encode_condition_levels(
    trials: Trials, column: str, bin_count: int = QUANTILE_BIN_COUNT
) -> tuple[Array, list[str]]:
    """Return each trial's level index (-1 if missing) and the labels, for a column or expression.

    A numeric column with over `MAX_UNBINNED_VALUES` values is divided into `bin_count` quantile bins. Raises
    `InputError` for over `MAX_CONDITION_LEVELS` levels.
    """
    values = evaluate_nullable_expression(build_covariate_table(trials), column)
    if values.dtype.kind in "iuf" and values.nunique() > MAX_UNBINNED_VALUES:
        rank_fractions = ((values.rank() - 0.5) / values.count()).to_numpy(dtype=float, na_value=np.nan)
        bins, codes = np.unique(
            np.nan_to_num(bin_count * rank_fractions, nan=-1).astype(int), return_inverse=True
        )
        return codes - (bins[0] < 0), [f"bin {code + 1}" for code in bins[bins >= 0]]
    codes, labels = encode_levels(values, use_category_order=True)
    if len(labels) > MAX_CONDITION_LEVELS:
        raise InputError(
            f"{column!r} has {len(labels):,} levels for subject {trials.subjects[0]}, and the maximum is "
            f"{MAX_CONDITION_LEVELS}. Name a column that groups them."
        )
    return codes, labels


def find_usable_conditions(trials: Trials) -> tuple[list[str], list[str]]:
    """Return the declared conditions that can be encoded, and an error message for each other one."""
    names, reasons = [], []
    for name in trials.conditions:
        try:
            encode_condition_levels(trials, name)
            names.append(name)
        except InputError as error:
            reasons.append(str(error))
    return names, reasons


def iterate_condition_masks(trials: Trials, by: GroupingColumns) -> Iterator[tuple[str, str, Array]]:
    """Yield (condition, level, trial mask). If `by` is None, use the declared conditions."""
    if by is None:
        names, _ = find_usable_conditions(trials)
    else:
        names = convert_to_list(by)
    for name in names:
        codes, labels = encode_condition_levels(trials, name)
        yield from ((name, level, codes == code) for code, level in enumerate(labels))
    if not names:
        yield "all", "all trials", np.ones(len(trials), dtype=bool)


def is_monotonic_in_time(trials: Trials, values: Array) -> bool:
    """Return whether `values` vary, and are monotonic within sessions."""
    if not np.isfinite(values).all():
        return False
    steps = np.diff(values)[compute_session_trial_numbers(trials)[1:] > 1]
    return bool(values.min() < values.max() and ((steps >= 0).all() or (steps <= 0).all()))


def is_discrete(values: Array) -> bool:
    """Return whether `values` have few enough distinct values to be the levels of a condition."""
    return len(np.unique(values)) <= min(MAX_DISCRETE_LEVELS, max(len(values) / MIN_TRIALS_PER_LEVEL, 2))


def get_regressors(bound: BoundModel) -> dict[str, Array]:
    """Return the design columns by name, except counters, lags, penalised columns and functions of time."""
    penalized_names = {name for name, record in bound.static_parameters.items() if record.penalty}
    return {
        name: np.asarray(values, dtype=float)
        for name, values in bound.design.items()
        if name not in penalized_names
        and bound.design_columns[name].kind != "counter"
        and bound.design_columns[name].max_lag == 0
        and (is_discrete(values) or not is_monotonic_in_time(bound.trials, values))
    }


def get_condition_columns(bound: BoundModel) -> dict[str, Array]:
    """Return the model's regressors, its observation model's inputs and, if it uses it, the cue."""
    trials = bound.trials
    columns = get_regressors(bound) | dict(bound.model.observation.inputs(trials))
    if any(bound.static_parameters[name].cue is not None for name in bound.priors):
        columns["cue"] = pd.factorize(trials["cue"])[0]
    return columns


def encode_level_combinations(columns: Iterable[Array], trial_count: int) -> Array:
    """Return a code for each trial, equal for trials that agree in all `columns`."""
    codes = np.zeros(trial_count, dtype=np.intp)
    for values in columns:
        codes = pd.factorize(codes * (trial_count + 1) + pd.factorize(values)[0] + 1)[0]
    return codes


def get_stratum_codes(bound: BoundModel) -> Array:
    """Return a code for each trial, equal for trials with the same discrete model inputs."""
    trial_count = len(bound.trials)
    columns = list(get_condition_columns(bound).values())
    for learner in bound.learners.values():
        columns += [learner.state_indices, np.cumsum(learner.reset_mask)]
        columns += [column for rows in learner.columns.values() for column in rows.reshape(trial_count, -1).T]
    return encode_level_combinations(filter(is_discrete, columns), trial_count)
