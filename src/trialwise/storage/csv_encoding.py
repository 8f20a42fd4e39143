"""Encoding tidy CSV files that R and spreadsheets read."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

SIGNIFICANT_DIGITS = 7
MIN_DECIMALS = 4  # Large numbers get more digits: evidences near -1e6 are read for their differences.
_MAX_DIGITS = 17  # enough to round-trip any float64
_ROWS_PER_CHUNK = 20_000
_NUMBER_PATTERN = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NEEDS_QUOTES_PATTERN = re.compile(r'[",;\t\r\n]')


def encode_csv(frames: pd.DataFrame | Iterable[pd.DataFrame]) -> Iterator[bytes]:
    """Yield the UTF-8 chunks of one CSV file, for a table or a stream of tables with the same columns.

    The index is left out, missing values are empty, Booleans are `TRUE` and `FALSE`, and infinities are
    `Inf` and `-Inf`. Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    if isinstance(frames, pd.DataFrame):
        frames = [frames]
    header = None
    for frame in frames:
        if header is None:
            header = list(frame.columns)
            yield format_csv_header(frame).encode()
        elif list(frame.columns) != header:
            raise ValueError(f"`frames` differ in columns: {header} and {list(frame.columns)}.")
        for start in range(0, len(frame), _ROWS_PER_CHUNK):
            yield format_csv_rows(frame.iloc[start : start + _ROWS_PER_CHUNK]).encode()


def format_csv_header(frame: pd.DataFrame) -> str:
    """Return the header line of `frame`."""
    return ",".join(_escape_text_cell(str(name)) for name in frame.columns) + "\n"


def format_csv_rows(frame: pd.DataFrame) -> str:
    """Return the data lines of `frame`."""
    # Formatting whole columns is several times faster than `DataFrame.to_csv`.
    columns = [_format_cells(column) for _, column in frame.items()]
    # Readers skip a blank line, which is what a missing value in a table of one column would be.
    return "".join([(line or '""') + "\n" for line in map(",".join, zip(*columns, strict=True))])


def _format_cells(column: pd.Series) -> list[str]:
    if pd.api.types.is_float_dtype(column):
        return _format_float_cells(column.to_numpy(dtype=float, na_value=np.nan))
    codes, values = pd.factorize(column)
    cells = np.array([*map(_format_cell, values.tolist()), ""], dtype=object)
    return cells[codes].tolist()  # A missing value has code -1.


def _format_cell(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "TRUE" if value else "FALSE"  # R's `read.csv` takes "True" for text
    return _escape_text_cell(str(value))


def _format_float_cells(values: np.ndarray) -> list[str]:
    integer_digits = np.searchsorted(
        10.0 ** np.arange(_MAX_DIGITS - MIN_DECIMALS), np.abs(values), side="right"
    )
    digits = np.maximum(integer_digits + MIN_DECIMALS, SIGNIFICANT_DIGITS)
    formats = np.array([f"%.{count}g" for count in range(_MAX_DIGITS + 1)], dtype=object)
    text = ",".join(formats[digits].tolist()) % tuple(values.tolist())
    return text.replace("nan", "").replace("inf", "Inf").split(",")


def escape_formula(text: str) -> str:
    """Return `text` with a leading apostrophe if a spreadsheet would run it as a formula."""
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER_PATTERN.fullmatch(text)
    return "'" + text if is_formula else text


def _escape_text_cell(text: str) -> str:
    text = escape_formula(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES_PATTERN.search(text) else text
