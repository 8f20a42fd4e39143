"""A table of cells as a format's reader returns it, and its header."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialwise.data import limits
from trialwise.data.cells import MISSING_MARKERS, format_cell, parse_number
from trialwise.data.row_locator import RowNumbering
from trialwise.errors import InputError

HEADER_SEARCH_ROWS = 100
MAX_FOOTER_ROWS = 10
_DEFAULT_NUMBERING = RowNumbering("row", 1)
SUMMARY_LABEL = re.compile(
    r"((grand|overall) )?((sub)?total|sum|mean|median|average|avg|sd|std|stdev|sem|min|max|count|overall"
    r"|summe|mittelwert|gesamt|moyenne)s?( ?\(?(rt|acc|accuracy)\)?)?[.:]?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class RawTable:
    """The cells of one file, sheet or data frame.

    `footer_count` is the number of final rows that are notes. `run_starts` has the index of the first row
    of each run of the experiment after the first, where the format separates runs.
    """

    cells: pd.DataFrame
    numbering: RowNumbering = _DEFAULT_NUMBERING
    notes: tuple[str, ...] = ()
    footer_count: int = 0
    run_starts: tuple[int, ...] = ()
    encoding: str = ""


def find_header(rows: list[list[str]]) -> int | None:
    """Return the index of the first row with the most distinct words, or None if there is no header."""
    words = [
        [cell for cell in row if cell not in MISSING_MARKERS and np.isnan(parse_number(cell))] for row in rows
    ]
    filled_counts = [sum(map(bool, row)) for row in rows]
    min_filled = max(filled_counts, default=0) / 2
    scores = [
        len(set(row)) if 2 * len(row) > filled_count >= min_filled else 0
        for row, filled_count in zip(words, filled_counts, strict=True)
    ]
    if not any(scores):
        return None
    header = int(np.argmax(scores))
    # A trial may be mostly words too, but it has numbers in the same columns as the other trials.
    is_number = [[not np.isnan(parse_number(cell)) for cell in row] for row in rows[header:]]
    return None if any(is_number[0]) and is_number.count(is_number[0]) > len(is_number) / 2 + 1 else header


def convert_grid(grid: pd.DataFrame, container: str) -> RawTable:
    """Split a grid of cells, such as a sheet, into its header and its data rows."""
    rows = [list(map(format_cell, row)) for row in grid.head(HEADER_SEARCH_ROWS).to_numpy()]
    header = find_header(rows)
    start, names = (0, [""] * grid.shape[1]) if header is None else (header + 1, rows[header])
    cells = grid.iloc[start:].set_axis(names, axis=1)
    return RawTable(cells, RowNumbering("row", start + 1, f" of the {container}"))


def validate_row_count(row_count: int) -> None:
    if row_count > limits.MAX_ROWS:
        raise InputError(
            f"The data have over {limits.MAX_ROWS:,} rows, which is the limit. Split them by subject."
        )


def validate_byte_count(byte_count: int) -> None:
    if byte_count > limits.MAX_BYTES:
        raise InputError(
            f"The data take over {limits.MAX_BYTES / 1e9:g} GB uncompressed, which is the limit. "
            "Remove unused columns, or split the study by subject."
        )
