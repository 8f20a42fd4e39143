"""Conversion of cells to numbers, Booleans, text or missing values."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from trialwise.arrays import Array

MISSING_MARKERS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "undefined"})
# These mark a missing value only in a numeric column. In text they may be levels, such as the cue "none".
_NUMERIC_MISSING_MARKERS = frozenset({"none", "na", "nan", "n/a", "null", "."})
_NUMBER_PATTERN = r"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$"
_THOUSANDS_PATTERN = r"^[-−]?[1-9][0-9]{0,2},[0-9]{3}$"
_MAX_EXACT_INTEGER = 2**53
_MAX_LABEL_LENGTH = 40
# Beside a number this large, 1,095 may well be 1095.
_MIN_UNSEPARATED_MAGNITUDE = 100


def format_cell(value: Any) -> str:
    """Return a cell as NFC-normalized text without outer whitespace, with 1.0 written as 1."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = str(value).encode(errors="replace").decode()  # JSON can hold a lone surrogate
    return unicodedata.normalize("NFC", text).strip()  # macOS may store é as e and an accent


def natural_sort_key(text: str) -> tuple[float, list[Any]]:
    """Return a sort key that orders numbers by value, and s2 before s10."""
    value = parse_number(text)
    parts = [
        float(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+)", text))
    ]
    return (np.inf if np.isnan(value) else value, parts)


@lru_cache(maxsize=4096)
def parse_number(text: str) -> float:
    """Return the number in `text`, which may have a decimal comma, or NaN."""
    text = text.strip().lower().replace(",", ".").replace("−", "-")
    return float(text) if re.match(_NUMBER_PATTERN, text) else np.nan


def _parse_numbers(labels: pa.Array) -> Array:
    """Vectorized `parse_number`."""
    text = pc.replace_substring(pc.replace_substring(pc.ascii_lower(labels), ",", "."), "−", "-")
    number_text = pc.if_else(pc.match_substring_regex(text, _NUMBER_PATTERN), text, "nan")
    return np.array(number_text.cast(pa.float64()))


def format_values(values: Iterable[Any], max_count: int = 8) -> str:
    """Join the first `max_count` of `values` for a message, and count the rest."""
    labels = [format_cell(value)[:_MAX_LABEL_LENGTH] for value in values]
    text = ", ".join(labels[:max_count])
    return f"{text} and {len(labels) - max_count} more" if len(labels) > max_count else text


def _encode_labels(column: pd.Series) -> tuple[Array, pa.Array]:
    if isinstance(column.dtype, pd.StringDtype):
        encoded = pa.table({"": column})[0].cast(pa.string()).combine_chunks().dictionary_encode()
        codes = np.array(encoded.indices.fill_null(-1))
        labels = pc.utf8_trim_whitespace(encoded.dictionary)
        if not pc.all(pc.string_is_ascii(labels)).as_py():
            labels = pa.array(map(format_cell, labels.to_pylist()), pa.string())
    else:
        codes, values = pd.factorize(column)
        labels = pa.array(map(format_cell, np.asarray(values, dtype=object)), pa.string())
    if (codes < 0).any():
        labels = pa.concat_arrays([labels, pa.array([""])])  # the code -1 indexes the last label
    return codes, labels


def factorize_labels(column: pd.Series) -> tuple[Array, list[str]]:
    """Return each cell's index into the labels, and the labels, which may repeat. A missing cell has ""."""
    codes, labels = _encode_labels(column)
    return codes, labels.to_pylist()


def convert_to_text(column: pd.Series) -> Array:
    """Return the cells as (row,) strings, by `format_cell`. A missing cell is ""."""
    codes, labels = factorize_labels(column)
    return np.array(labels, dtype=object)[codes]


def convert_to_floats(column: pd.Series) -> Array:
    """Return the cells as (row,) floats. A missing or non-numeric cell is NaN."""
    if is_numeric_dtype(column):
        return column.to_numpy(dtype=float, na_value=np.nan)
    codes, labels = _encode_labels(column)
    return _parse_numbers(labels)[codes]


def _is_in(labels: pa.Array, words: Iterable[str]) -> Array:
    return np.array(pc.is_in(labels, pa.array(list(words), pa.string())))


def _match_pattern(labels: pa.Array, pattern: str) -> Array:
    return np.array(pc.match_substring_regex(labels, pattern))


def _are_commas_thousands_shaped(labels: pa.Array) -> bool:
    commas = labels.filter(pc.match_substring(labels, ","))
    return len(commas) > 0 and bool(_match_pattern(commas, _THOUSANDS_PATTERN).all())


def _has_ambiguous_commas(labels: pa.Array) -> bool:
    return _are_commas_thousands_shaped(labels) and bool(
        (np.abs(_parse_numbers(labels)[~_match_pattern(labels, ",")]) >= _MIN_UNSEPARATED_MAGNITUDE).any()
    )


def may_have_thousands_separator(column: pd.Series) -> bool:
    """Return whether every comma could separate thousands, as in 1,095."""
    return _are_commas_thousands_shaped(_encode_labels(column)[1])


def has_thousands_separator(column: pd.Series) -> bool:
    """Return whether numbers like 1,095 occur with ones like 988, so that the comma is ambiguous."""
    return _has_ambiguous_commas(_encode_labels(column)[1])


def unify_letter_case(labels: Array) -> Array:
    """Give `labels` that differ only in letter case their most frequent spelling, except single letters."""
    counts = pd.Series(labels).value_counts()
    canonical: dict[str, str] = {}
    spellings = {text: canonical.setdefault(text.casefold(), text) for text in counts.index if len(text) > 1}
    return (
        pd.Series(labels, dtype=object)
        .replace({label: spelling for label, spelling in spellings.items() if label != spelling})
        .to_numpy()
    )


def infer_column_type(column: pd.Series, missing: Collection[str] = ()) -> pd.Series:
    """Convert a column to the narrowest type that loses no information.

    Parameters
    ----------
    column
        Cells of any type.
    missing
        Codes that mark a missing value, besides `MISSING_MARKERS`.

    Returns
    -------
    Series
        Numbers, nullable Booleans or text, with the index of `column`.
    """
    missing_numbers = [parse_number(code) for code in missing]
    if is_bool_dtype(column):
        return column.astype("boolean")
    if is_numeric_dtype(column):
        if not isinstance(column.dtype, np.dtype):
            is_integer = column.dtype.kind in "iu" and not column.hasnans
            column = column.astype(int if is_integer else float)
        return column.mask(column.isin(missing_numbers)) if missing else column
    codes, labels = _encode_labels(column)
    values = _parse_numbers(labels)
    folded = pc.utf8_lower(labels)
    is_blank = (
        _is_in(labels, MISSING_MARKERS)
        | _is_in(folded, map(str.lower, missing))
        | np.isin(values, missing_numbers)
    )
    values[is_blank] = np.nan
    if _is_losslessly_numeric(labels.filter(~is_blank), values[~is_blank]):
        if (np.abs(values) < _MAX_EXACT_INTEGER).all() and (values == values.round()).all():
            values = values.astype(np.int64)
        return pd.Series(values[codes], index=column.index)
    if (is_blank | _is_in(folded, ["true", "false"])).all():
        return pd.Series(
            pd.arrays.BooleanArray(_is_in(folded, ["true"]), is_blank)[codes], index=column.index
        )
    cells = np.where(is_blank, np.nan, np.array(labels.to_pylist(), dtype=object))
    return pd.Series(cells[codes], index=column.index, dtype=object)


def _is_losslessly_numeric(labels: pa.Array, values: Array) -> bool:
    """Return whether `values` represent `labels` exactly and unambiguously. Ids such as 007 do not."""
    words = pc.utf8_lower(labels.filter(np.isnan(values)))
    long_ids = labels.filter(values >= _MAX_EXACT_INTEGER)
    return bool(
        _is_in(words, _NUMERIC_MISSING_MARKERS).all()
        and not _match_pattern(labels, "^0[0-9]+$").any()
        and not _match_pattern(long_ids, "^[0-9]+$").any()
        and not _has_ambiguous_commas(labels)
    )


def convert_to_numpy_dtype(column: pd.Series) -> pd.Series:
    """Return `column` with a NumPy dtype. Booleans with missing values become 1.0, 0.0 and NaN."""
    if isinstance(column.dtype, pd.BooleanDtype):
        return column.astype(float if column.hasnans else bool)
    return column
