"""The level coding of categorical columns, shared by models, checks, diagnostics and plots."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import factorize_labels, format_cell, natural_sort_key


class Factor(NamedTuple):
    """A categorical column.

    Attributes
    ----------
    codes
        (row,) indices into `levels`, with -1 for a missing value.
    levels
        The labels of the values that occur.
    """

    codes: Array
    levels: list[str]


def sort_levels(labels: Iterable[str]) -> list[str]:
    """Return the distinct `labels` in natural order. Ties, such as "a" and "A", are ordered by code point."""
    return sorted(set(labels), key=lambda label: (natural_sort_key(label), label))


def encode_levels(column: pd.Series, *, use_category_order: bool = False) -> Factor:
    """Code a column by the labels of its values, so that 1, 1.0 and " 1" are one level.

    Parameters
    ----------
    column
        Values of any type. Empty text counts as missing.
    use_category_order
        Whether a pandas categorical keeps the order of its categories, as it does in tables and plots.
        Otherwise the order is that of `sort_levels`.

    Returns
    -------
    Factor
    """
    label_indices, labels = factorize_labels(column)
    present = set(labels) - {""}
    if use_category_order and isinstance(column.dtype, pd.CategoricalDtype):
        categories = dict.fromkeys(map(format_cell, column.cat.categories))
        levels = [label for label in categories if label in present]
    else:
        levels = sort_levels(present)
    codes = {level: code for code, level in enumerate(levels)}
    label_codes = np.array([codes.get(label, -1) for label in labels], dtype=np.intp)
    return Factor(label_codes[label_indices], levels)
