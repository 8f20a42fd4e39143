"""Access to covariates: the user's columns, the coded columns and the trial counters."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, format_cell
from trialwise.data.expressions import (
    evaluate_expression,
    evaluate_nullable_expression,
    find_column,
    find_referenced_columns,
    format_column,
    quote_column_name,
)
from trialwise.data.levels import Factor, encode_levels
from trialwise.data.reading.shell import format_arguments
from trialwise.data.time_limits import find_scorable_timeouts
from trialwise.data.trials import Trials
from trialwise.dynamics.core.design_columns import SourceColumn
from trialwise.errors import InputError

OUTCOME_COLUMNS = ("rt", "correct", "choice")
BETWEEN_SUBJECT_HINT = (
    "For a column that differs only between subjects, put it in a formula and pass `pool=True`."
)
# A column is the response time if it equals it in one of these units on at least this many trials.
_RT_UNITS_PER_SECOND = (1, 1000)
_MIN_MATCHING_TIMES = 4
# A covariate could match the errors by chance unless they have more possible arrangements than this.
_MIN_ARRANGEMENT_COUNT = 10_000
_MAX_COUNTED_ERRORS = 10  # keeps the binomial coefficient small


def compute_session_trial_numbers(trials: Trials) -> Array:
    """Return each trial's number within its session, from 1."""
    session_start_trials = np.where(trials.session_starts(), trials["trial"], 1)
    return trials["trial"] - np.maximum.accumulate(session_start_trials) + 1


def build_covariate_table(trials: Trials) -> pd.DataFrame:
    """Return one subject's `table` with the counters and coded columns. The user's names take precedence."""
    # Several times faster than `assign`, which inserts one column at a time.
    return pd.concat([trials.table, pd.DataFrame(_derive_columns(trials), index=trials.table.index)], axis=1)


def _derive_columns(trials: Trials) -> dict[str, Array]:
    derived_columns = {
        "trial": trials["trial"],
        "overall_trial": trials["trial"],
        "session_trial": compute_session_trial_numbers(trials),
    }
    derived_columns |= {name: trials[name] for name in ("session", "cue", "rt", "correct") if name in trials}
    levels = dict(enumerate(trials.coding.levels))
    for name in ("stimulus", "choice"):
        if name in trials:
            derived_columns[name] = (
                trials.frame[name].map(levels) if levels else trials.frame[name]
            ).to_numpy()
    return {name: values for name, values in derived_columns.items() if name not in trials.table}


def get_likelihood_mask(trials: Trials) -> Array:
    """Return the (trial,) mask of the trials in the likelihood, which need every covariate."""
    return trials["scored"] & (~trials["missed"] | find_scorable_timeouts(trials))


def get_training_mask(trials: Trials) -> Array:
    """Return the (trial,) mask of the trials that set a covariate's origin and scale: those not held out."""
    return ~trials["held_out"] if "held_out" in trials else np.ones(len(trials), dtype=bool)


def raise_for_invalid_trials(
    trials: Trials, is_invalid: Array, describe_problem: Callable[[int], str]
) -> None:
    """Raise `InputError` for the first trial in `is_invalid`, with `describe_problem` of its index."""
    if (indices := np.flatnonzero(is_invalid)).size:
        others = f" (and {indices.size - 1} more)" if indices.size > 1 else ""
        raise InputError(
            f"Subject {trials['subject'][indices[0]]}, trial {trials['trial'][indices[0]]}{others}: "
            + describe_problem(indices[0])
        )


def raise_for_missing_values(trials: Trials, column: str, is_missing: Array, term_label: str) -> None:
    """Raise `InputError` if `column` is missing on a trial in the likelihood."""
    remedy = format_arguments({"ignore": f"not present({format_column(column)})"})
    raise_for_invalid_trials(
        trials,
        is_missing & get_likelihood_mask(trials),
        lambda _: (
            f"{column!r} is missing, and {term_label} needs it. Fill it in, or leave such trials "
            f"unscored with {remedy}."
        ),
    )


def is_outcome_column(trials: Trials, column: str, values: pd.Series) -> bool:
    """Return whether `column`, with the `values`, records the response or its time."""
    return (
        (column in OUTCOME_COLUMNS and column in trials)
        or _reads_choice_column(trials, column)
        or _equals_response_times(trials, values)
        or _encodes_correctness(trials, values)
    )


def raise_for_outcome_leakage(trials: Trials, column: str, values: pd.Series, term_label: str) -> None:
    """Raise `InputError` if `column` is the current trial's response, which the model must predict."""
    if is_outcome_column(trials, column, values):
        raise InputError(
            f"{column!r} is the response that the model should predict, so {term_label} may not read it. "
            f"For the previous trial's, write lag({quote_column_name(column)}, fill=...) in a formula."
        )


def _reads_choice_column(trials: Trials, column: str) -> bool:
    """Test the name, since for a subject without errors the stimulus has the values of the choice."""
    if not (trials.choice_column and "choice" in trials):
        return False
    return trials.choice_column in find_referenced_columns(trials.table.columns, column)


def _equals_response_times(trials: Trials, values: pd.Series) -> bool:
    if "rt" not in trials or values.dtype.kind not in "fi":
        return False
    has_time = np.isfinite(trials["rt"])
    if has_time.sum() < _MIN_MATCHING_TIMES:
        return False
    ratios = np.abs(values.to_numpy() / trials["rt"])[has_time]
    return any(np.allclose(ratios, unit, rtol=1e-9) for unit in _RT_UNITS_PER_SECOND)


def _encodes_correctness(trials: Trials, values: pd.Series) -> bool:
    """Return whether a binary column, such as `acc` or `error`, separates errors from correct responses."""
    if "correct" not in trials or ("choice" in trials and trials.frame["choice"].nunique() < 2):
        return False
    has_response = np.isfinite(trials["correct"])
    is_correct = trials["correct"][has_response] == 1
    minority_count = min(int(is_correct.sum()), int((~is_correct).sum()), _MAX_COUNTED_ERRORS)
    if math.comb(len(is_correct), minority_count) <= _MIN_ARRANGEMENT_COUNT:
        return False
    codes = pd.factorize(values[has_response])[0]
    return codes.max() == 1 and np.array_equal(codes == codes[0], is_correct == is_correct[0])


def read_numeric_covariate(trials: Trials, column: str, term_label: str) -> Array:
    """Read a numeric covariate.

    Parameters
    ----------
    trials
        One subject's trials.
    column
        A column of `build_covariate_table`, or an expression over them.
    term_label
        The term that reads it, for error messages.

    Returns
    -------
    Array
        (trial,) floats, which are NaN only on trials outside the likelihood.

    Raises
    ------
    InputError
        If it is the current trial's response, or has no valid value on a trial in the likelihood.
    """
    values = evaluate_expression(build_covariate_table(trials), column)
    raise_for_outcome_leakage(trials, column, values, term_label)
    raise_for_missing_values(trials, column, values.isna().to_numpy(), term_label)
    result = convert_to_floats(values)
    raise_for_invalid_trials(
        trials,
        ~np.isfinite(result) & values.notna().to_numpy(),
        lambda index: (
            f"{column!r} holds {format_cell(values.iloc[index])!r}, and {term_label} needs a finite number."
        ),
    )
    return result


def read_categorical_covariate(trials: Trials, column: str, term_label: str) -> Factor:
    """Read a categorical covariate.

    Parameters
    ----------
    trials
        One subject's trials.
    column
        A column of `build_covariate_table`, or an expression over them.
    term_label
        The term that reads it, for error messages.

    Returns
    -------
    Factor
        This subject's levels. A code is -1 only on trials outside the likelihood.

    Raises
    ------
    InputError
        If it is the current trial's response, or has no valid value on a trial in the likelihood.
    """
    table = build_covariate_table(trials)
    values = evaluate_nullable_expression(table, column)
    raise_for_outcome_leakage(trials, find_column(table.columns, column) or column, values, term_label)
    factor = encode_levels(values)
    raise_for_missing_values(trials, column, factor.codes < 0, term_label)
    return factor


def find_source_columns(trials: Trials, expression: str) -> tuple[SourceColumn, ...]:
    """Return the columns of the covariate table that a column name or an `expression` reads."""
    names = find_referenced_columns([*trials.table.columns, *_derive_columns(trials)], expression)
    return tuple(map(SourceColumn, dict.fromkeys(names)))


def compute_covariate_scale(values: Array) -> float:
    """Return a typical change in a covariate: its range if it is binary, else two SDs (Gelman, 2008)."""
    values = values[~np.isnan(values)]
    return float(np.ptp(values) if len(np.unique(values)) <= 2 else 2 * values.std())


def find_covariate_origin(values: Array) -> float:
    """Return the value of a covariate at which the parameter's default prior applies.

    For a binary covariate it is the midpoint, and otherwise the point of its range that is nearest to 0.
    """
    low, high = float(values.min()), float(values.max())
    return (low + high) / 2 if len(np.unique(values)) == 2 else min(max(0.0, low), high)
