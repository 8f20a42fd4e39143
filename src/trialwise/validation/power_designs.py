"""The designs of a power analysis: one experiment, resized to other numbers of trials and subjects."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from trialwise.analysis.time_dependence import MIN_COUNTER_VALUES, TRIAL_COUNTERS
from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import build_covariate_table
from trialwise.errors import InputError
from trialwise.models.experimental_designs import convert_to_design

# The coded columns whose proportions a resized design keeps.
_CODED_CONDITIONS = ("session", "cue", "stimulus", "congruent")


def resize_design(
    design: Trials, trial_count: int, covariates: Collection[str], *, keep_sequence: bool = False
) -> Trials:
    """Return one subject's `design` with `trial_count` trials.

    Parameters
    ----------
    design : Trials
    trial_count : int
    covariates : collection of str
        The columns that the model's formulas read. A time covariate, which is numeric and monotonic, is
        interpolated over its whole range. The discrete ones keep the proportion of each combination.
    keep_sequence : bool
        Whether to truncate or repeat the rows instead, as a learner needs. Time is still interpolated.

    Raises
    ------
    InputError
        If `trial_count` is too small to include every level of a condition.
    """
    table = build_covariate_table(design)
    # As columns of the table, the counters keep the design's range, and so coefficients keep their meaning.
    design = replace(design, table=design.table.assign(**table[sorted(TRIAL_COUNTERS & {*covariates})]))
    if trial_count == len(design):
        return design
    names = [name for name in design.table if name in covariates]
    time_names = [name for name in names if _is_time_covariate(design.table[name])]
    if keep_sequence:
        resized = convert_to_design(design, trial_count)
    else:
        conditions = {name: design.frame[name] for name in _CODED_CONDITIONS if name in design}
        conditions |= {name: design.table[name] for name in names if _is_condition(design.table[name])}
        indices = _resample_rows(_encode_cells(conditions.values(), len(design)), trial_count)
        for name, values in conditions.items():
            if values.iloc[indices].nunique() < values.nunique():
                raise InputError(
                    f"{trial_count} trials cannot include all {values.nunique()} levels of {name!r} in the "
                    "proportions of the design. Raise `trials`."
                )
        resized = design.take(indices)
        resized = replace(resized, frame=resized.frame.assign(trial=np.arange(1, trial_count + 1)))
    positions = np.linspace(0, len(design) - 1, trial_count)
    stretched = {
        name: np.interp(positions, np.arange(len(design)), design.table[name].to_numpy(dtype=float))
        for name in time_names
    }
    return replace(resized, table=resized.table.assign(**stretched))


def _is_condition(values: pd.Series) -> bool:
    """Return whether `values` are labels, or numbers that mostly recur, as the levels of a condition do."""
    level_count = values.nunique()
    return (
        values.dtype.kind not in "iuf"
        or level_count < MIN_COUNTER_VALUES
        or (level_count * MIN_COUNTER_VALUES <= len(values))
    )


def _is_time_covariate(values: pd.Series) -> bool:
    return not _is_condition(values) and (values.is_monotonic_increasing or values.is_monotonic_decreasing)


def _encode_cells(columns: Collection[pd.Series], row_count: int) -> Array:
    """Return a code for each row, equal for rows that agree in all `columns`."""
    codes = [np.zeros(row_count, dtype=np.intp), *(pd.factorize(values)[0] for values in columns)]
    return np.unique(np.column_stack(codes), axis=0, return_inverse=True)[1].ravel()


def _resample_rows(cells: Array, row_count: int) -> Array:
    """Return `row_count` row indices that keep each cell's proportion and its distribution over time."""
    boundaries = np.rint(np.cumsum(np.bincount(cells)) * row_count / len(cells)).astype(int)
    indices, positions = [], []
    for cell, count in enumerate(np.diff(boundaries, prepend=0)):
        rows = np.flatnonzero(cells == cell)
        ranks = (np.arange(count) + 0.5) * len(rows) / max(count, 1)
        indices.append(rows[ranks.astype(int)])
        positions.append(np.interp(ranks - 0.5, np.arange(len(rows)), rows))
    return np.concatenate(indices)[np.argsort(np.concatenate(positions), kind="stable")]


def assign_designs(attributes: pd.DataFrame, subject_count: int) -> Array:
    """Return each simulated subject's row of `attributes`, with its groups in their proportions."""
    cells = _encode_cells(
        [values for _, values in attributes.items() if _is_condition(values)], len(attributes)
    )
    ranks = (np.arange(subject_count) + 0.5) * len(attributes) / subject_count
    return np.argsort(cells, kind="stable")[ranks.astype(int)]


def concatenate_designs(designs: Sequence[Trials]) -> Trials:
    """Return the rows of all `designs`, which have the same columns and coding."""
    return replace(
        designs[0],
        frame=pd.concat([design.frame for design in designs], ignore_index=True),
        table=pd.concat([design.table for design in designs], ignore_index=True),
    )
