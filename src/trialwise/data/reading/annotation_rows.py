"""Rows that annotate a table: repeated headers, descriptions of the columns, notes and totals."""

import re

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from trialwise.arrays import Array
from trialwise.data.cells import (
    MISSING_MARKERS,
    convert_to_floats,
    convert_to_text,
    format_cell,
    parse_number,
)
from trialwise.data.reading.software_formats import RUN_COLUMN
from trialwise.data.reading.tables import HEADER_SEARCH_ROWS, MAX_FOOTER_ROWS, SUMMARY_LABEL

_MAX_LABEL_ROWS = 2
_UNIT = re.compile(r"[(\[]?(|[-–%$€£#]|m?sec|ms|s|(milli)?seconds|0/1|1/0)[)\]]?", re.IGNORECASE)


def find_repeated_headers(table: pd.DataFrame) -> Array:
    """Files that were concatenated repeat their header. Its first cell may carry a byte-order mark."""
    first_name, *names = [name for name in table.columns if name != RUN_COLUMN] or [RUN_COLUMN]
    is_header = np.full(len(table), not any(is_numeric_dtype(table[name]) for name in names or [first_name]))
    for name in names or [first_name]:
        if is_header.any():
            is_header[is_header] = table[name][is_header].isin([name, name.lower(), name.upper()])
    # A value may equal its column's name, as "correct" and "congruent" do.
    if names and is_header.any():
        first_cells = table[first_name][is_header].astype(object).fillna("").map(format_cell)
        is_header[is_header] = [not cell or first_name.casefold() in cell.casefold() for cell in first_cells]
    elif is_header.any():
        is_header &= np.isfinite(convert_to_floats(table[first_name])).any()
    return is_header


def find_label_rows(cells: pd.DataFrame, row_indices: Array) -> Array:
    """Return the rows just below each header that give the columns' units or, as in Qualtrics, questions."""
    is_label = np.full(len(cells), False)
    for start in np.flatnonzero(row_indices == 0).tolist():
        for position in range(start, min(start + _MAX_LABEL_ROWS, len(cells))):
            texts = list(map(format_cell, cells.iloc[position].dropna()))
            are_units = any(texts) and all(map(_UNIT.fullmatch, texts))
            sample = cells.iloc[start + _MAX_LABEL_ROWS : start + HEADER_SEARCH_ROWS]
            if not (are_units or _are_descriptions(texts, sample)):
                break
            is_label[position] = True
    return is_label


def _are_descriptions(texts: list[str], sample: pd.DataFrame) -> bool:
    """Whether a row has distinct words in every column, though the trials in `sample` have numbers."""
    if len(set(texts)) < len(texts) or any(
        text in MISSING_MARKERS or not np.isnan(parse_number(text)) for text in texts
    ):
        return False
    return sum(2 * np.isfinite(convert_to_floats(sample[name])).sum() > len(sample) for name in sample) >= 2


def find_footers(cells: pd.DataFrame, source_indices: Array, includes_notes: bool) -> Array:
    """Return the final rows of each file that hold a summary, such as the column means, or a note."""
    is_footer = np.full(len(cells), False)
    for last in np.flatnonzero(np.diff(source_indices, append=-1)):
        first = np.searchsorted(source_indices, source_indices[last])
        for position in range(last, first, -1):
            texts = list(map(format_cell, cells.iloc[position].astype(object).fillna("")))
            column = next((index for index, text in enumerate(texts) if text), 0)
            is_summary = SUMMARY_LABEL.fullmatch(texts[column])
            is_note = (
                includes_notes and len(texts) >= 3 and not any(texts[1:]) and np.isnan(parse_number(texts[0]))
            )
            if not (is_summary or is_note):
                break
            above = cells.iloc[first:position, column]
            # Among other words, "mean" or "count" may be the stimulus of a complete trial.
            is_trial = is_summary and all(texts) and above.nunique() > max(MAX_FOOTER_ROWS, len(above) / 2)
            if texts[column] in convert_to_text(above) or (
                is_trial and np.isnan(convert_to_floats(above)).all()
            ):
                break
            is_footer[position] = True
            if last - position >= MAX_FOOTER_ROWS:
                is_footer[position : last + 1] = False  # so many are trials that lack their other cells
                break
    return is_footer
