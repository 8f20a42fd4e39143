"""Adding to a stored fit's trials the columns that its file lacks."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.errors import InputError

_COMPARED_COLUMNS = ("trial", "rt", "correct", "choice")


class SuppliedTrials:
    """All subjects' trials with all of their columns, as `fit` or `load` was given them."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials

    @cached_property
    def _indices_by_subject(self) -> dict[str, Array]:
        return self._trials.frame.groupby("subject").indices

    def add_supplied_columns(self, stored: Trials) -> Trials:
        """Return the `stored` trials with the supplied columns. Raise `InputError` if they differ."""
        subject = stored.subjects[0]
        supplied = self._trials.take(self._indices_by_subject.get(subject, np.arange(0)))
        if len(supplied) != len(stored) or not all(
            name in supplied and np.allclose(supplied[name], stored[name], rtol=1e-9, equal_nan=True)
            for name in _COMPARED_COLUMNS
            if name in stored
        ):
            raise InputError(
                f"`trials` does not hold the {len(stored):,} trials that were fitted for subject {subject}. "
                "Read the same data with the same options as for the fit."
            )
        return replace(add_columns(stored, [supplied.table]), notes=supplied.notes)


def add_columns(trials: Trials, tables: Iterable[pd.DataFrame]) -> Trials:
    """Return `trials` with the further columns of `tables`, which have the same rows."""
    combined = pd.concat([trials.table, *tables], axis=1)
    return replace(trials, table=combined.loc[:, ~combined.columns.duplicated()])
