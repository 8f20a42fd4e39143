"""Reading the columns that a learner uses."""

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.expressions import require_column
from trialwise.data.trials import Trials
from trialwise.errors import InputError


def _build_trial_error(trials: Trials, index: int, problem: str) -> InputError:
    return InputError(f"Subject {trials['subject'][index]}, trial {trials['trial'][index]}: {problem}")


def get_learner_column(trials: Trials, name: str) -> pd.Series:
    """Return the column `name` of `trials.table`, or else of the coded `trials.frame`."""
    if name not in trials:
        name = require_column(trials.table.columns, name)
    return trials.table[name] if name in trials.table else trials.frame[name]


def read_numeric_column(trials: Trials, name: str) -> Array:
    """Return the column `name` as (trial,) floats, with NaN for blank cells."""
    cells = get_learner_column(trials, name)
    values = pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    if (invalid_indices := np.flatnonzero(~np.isfinite(values) & cells.notna().to_numpy())).size:
        problem = f"the column {name!r} holds '{cells.iloc[invalid_indices[0]]}', which is no finite number."
        raise _build_trial_error(
            trials, invalid_indices[0], f"{problem} Correct it, or declare it with `missing`."
        )
    return values


def read_label_column(trials: Trials, name: str) -> pd.Series:
    """Return the categorical column `name`. Raise `InputError` if a cell is blank."""
    cells = get_learner_column(trials, name)
    if (blank_indices := np.flatnonzero(cells.isna())).size:
        problem = f"the column {name!r} is blank, and a learner needs it."
        raise _build_trial_error(
            trials, blank_indices[0], f"{problem} Fill it in, or leave the row out with `where`."
        )
    return cells


def encode_state_indices(trials: Trials, name: str | None) -> Array:
    """Return each trial's level index in the column `name`, which defaults to the cue."""
    if name is None and "cue" not in trials:
        return np.zeros(len(trials), dtype=np.intp)
    return pd.factorize(trials.frame["cue"] if name is None else read_label_column(trials, name))[0]


def compute_reset_mask(trials: Trials, name: str | None) -> Array:
    """Return a (trial,) mask of the first trial and of each change in the column `name`."""
    codes = np.zeros(len(trials)) if name is None else encode_state_indices(trials, name)
    return np.diff(codes, prepend=-1) != 0
