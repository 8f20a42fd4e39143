"""Marginalising the inputs that are blank on missed trials, over their values on the observed trials."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialwise.arrays import Array, Arrays

# Blank inputs are marginalised if the observed trials have at most this many distinct values of them.
MAX_IMPUTATIONS = 8


@dataclass(frozen=True)
class Imputation:
    """One set of `values` for the blank inputs, and its log relative frequency on the observed trials."""

    values: dict[str, float]
    log_frequency: float

    def fill_blanks(self, data: Arrays) -> dict[str, Array]:
        """Return `data` with the blank entries replaced by `values`."""
        filled = {
            name: np.where(pd.isna(data[name]), value, data[name]) for name, value in self.values.items()
        }
        return {**data, **filled}


def find_imputable_trials(inputs: Arrays, observed: Array) -> Array:
    """Return a mask of the trials whose `inputs` are complete, or blank where they can be marginalised."""
    blank_masks = {name: pd.isna(column) for name, column in inputs.items() if pd.isna(column).any()}
    observed_values = {name: inputs[name][observed] for name in blank_masks}
    if not blank_masks or len(set(encode_rows(observed_values))) <= MAX_IMPUTATIONS:
        return np.ones(len(observed), dtype=bool)
    return ~np.any(list(blank_masks.values()), axis=0)


def list_imputations(inputs: Arrays, observed: Array, censored: Array) -> list[Imputation]:
    """Return the imputations of the `inputs` that are blank on `censored` trials; none if there are none."""
    columns = {name: column[observed] for name, column in inputs.items() if pd.isna(column[censored]).any()}
    if not columns:
        return []
    _, first_indices, counts = np.unique(encode_rows(columns), return_index=True, return_counts=True)
    return [
        Imputation({name: column[index] for name, column in columns.items()}, np.log(count / counts.sum()))
        for index, count in zip(first_indices, counts, strict=True)
    ]


def encode_rows(columns: Arrays) -> Array:
    """Return one integer for each row, equal for rows that are equal in all `columns`."""
    codes = np.column_stack([pd.factorize(column)[0] for column in columns.values()])
    return np.unique(codes, axis=0, return_inverse=True)[1].ravel()
