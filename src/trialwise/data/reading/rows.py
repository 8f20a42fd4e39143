"""The input's rows while they are being turned into trials."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from trialwise.arrays import Array
from trialwise.data.cells import MISSING_MARKERS, convert_to_text, format_values, infer_column_type
from trialwise.data.expressions import (
    evaluate_nullable_expression,
    evaluate_predicate,
    find_column,
    find_referenced_columns,
    require_column,
)
from trialwise.data.reading.annotation_rows import find_label_rows, find_repeated_headers
from trialwise.data.reading.errors import Options, ReadError
from trialwise.data.reading.software_formats import RUN_COLUMN, detect_software, find_run_starts, unwrap_lists
from trialwise.data.reading.sources import SourceTable, read_tables
from trialwise.errors import InputError

FOOTER_REASON = "a note or a total below the table"


class Rows:
    """The rows that may still be trials. `table` has their values, and `cells` what was typed.

    Both keep the index of the whole input, so that a message can name a row's file and line.
    `exclusion_reasons` has an entry for every row of the input, which is "" for those that remain.
    """

    def __init__(self, source: Any, table_names: Sequence[str] = ()) -> None:
        self.sources = read_tables(source, table_names)
        lengths = [len(source.cells) for source in self.sources]
        self.input_source_indices = np.repeat(np.arange(len(lengths)), lengths)
        self.input_row_indices = np.concatenate([np.arange(length) for length in lengths])
        cells = _concatenate(self.sources)
        self.software = detect_software(cells.columns)
        unwrapped = {name: unwrap_lists(column) for name, column in cells.items()}
        self.cells = pd.DataFrame({name: column for name, (column, _) in unwrapped.items()})
        self.multiple_press_counts = {name: count for name, (_, count) in unwrapped.items()}
        self.missing_codes: dict[str, list[str]] = {name: [] for name in self.cells}
        self.global_missing_codes: list[str] = []
        self.notes = list(dict.fromkeys(note for source in self.sources for note in source.notes))
        self.exclusion_reasons = np.full(len(self.cells), "", dtype=object)
        self.table = pd.DataFrame({name: infer_column_type(column) for name, column in self.cells.items()})
        data_counts = np.array([len(source.cells) - source.footer_count for source in self.sources])
        self.exclude(self.input_row_indices >= data_counts[self.input_source_indices], FOOTER_REASON)
        self.exclude(find_repeated_headers(self.table), "repeats the header")
        if self.has_files:
            self.exclude(find_label_rows(self.cells, self.row_indices), "describes the columns")

    def __len__(self) -> int:
        return len(self.table)

    @property
    def title(self) -> str:
        other_count = len(self.sources) - 1
        others = f" and {other_count} more file{'s' if other_count > 1 else ''}" if other_count else ""
        return self.sources[0].title + others

    @property
    def has_files(self) -> bool:
        return bool(self.sources[0].name)

    @property
    def source_indices(self) -> Array:
        """For each remaining row, the index of its table in `sources`."""
        return self.input_source_indices[self.table.index]

    @property
    def row_indices(self) -> Array:
        """For each remaining row, its index within its table."""
        return self.input_row_indices[self.table.index]

    def copy(self) -> Rows:
        """Return rows that can be read with other options. No method changes a frame in place."""
        duplicate = copy.copy(self)
        duplicate.missing_codes = copy.deepcopy(self.missing_codes)
        duplicate.global_missing_codes = self.global_missing_codes.copy()
        duplicate.notes = self.notes.copy()
        duplicate.exclusion_reasons = self.exclusion_reasons.copy()
        return duplicate

    def set_columns(self, columns: dict[str, pd.Series]) -> None:
        """Add or replace columns of `table`, in one step so that a wide frame does not fragment."""
        if columns:
            self.table = pd.DataFrame(dict(self.table.items()) | columns)

    def declare_missing(self, declarations: Sequence[str]) -> None:
        """Blank these codes, each written CODE for all columns or COLUMN=CODE for one."""
        for declaration in declarations:
            name, _, code = declaration.rpartition("=")
            if name:
                names = [self._call_for_option("`missing`", require_column, self.missing_codes, name)]
            else:
                names = list(self.missing_codes)
                self.global_missing_codes.append(code.strip())
            for column in names:
                self.missing_codes[column].append(code.strip())
        columns, counts = {}, []
        for name, codes in self.missing_codes.items():
            if codes:
                is_numeric = is_numeric_dtype(self.table[name]) and not is_bool_dtype(self.table[name])
                columns[name] = infer_column_type((self.table if is_numeric else self.cells)[name], codes)
                if count := self.table[name].count() - columns[name].count():
                    counts.append(f"{count:,} in {name}")
        self.set_columns(columns)
        if counts:
            self.notes.append(f"Cells that were declared missing: {format_values(counts, 20)}.")

    def find_blank_rows(self) -> Array:
        is_blank = np.ones(len(self), dtype=bool)
        for _, column in self.table.items():
            is_blank[is_blank] = column[is_blank].isna()
            if not is_blank.any():
                return is_blank
        for _, column in self.cells.items():  # a code of `missing` is not a blank
            is_blank[is_blank] = np.isin(convert_to_text(column[is_blank]), list(MISSING_MARKERS))
        return is_blank

    def find_column(self, *names: str) -> str | None:
        """Return the first of these columns that exists, as the header spells it."""
        matches = (
            self._call_for_option("its header", find_column, self.table.columns, name) for name in names
        )
        return next(filter(None, matches), None)

    def find_columns_in(self, text: str | None) -> list[str]:
        """Return the columns that an option's value reads."""
        return (
            self._call_for_option("its header", find_referenced_columns, self.table.columns, text)
            if text
            else []
        )

    def get_source_attribute(self, attribute: str) -> Array:
        """Return, for each row, the `name` or the `subject` of its file."""
        values = np.array([getattr(source, attribute) for source in self.sources], dtype=object)
        return values[self.source_indices]

    def evaluate(self, text: str, option: str) -> pd.Series:
        """Return the column or expression that `option` names."""
        return self._call_for_option(option, evaluate_nullable_expression, self._get_namespace(text), text)

    def evaluate_predicate(self, text: str, option: str) -> Array:
        return self._call_for_option(option, evaluate_predicate, self._get_namespace(text), text)

    def accepts_blank_row(self, predicate: str) -> bool:
        blank_row = pd.DataFrame(np.nan, [0], self._get_namespace(predicate).columns)
        return bool(evaluate_predicate(blank_row, predicate)[0])

    def evaluate_labels(self, text: str, option: str) -> Array:
        """Like `evaluate`, but as typed: 007 stays 007, and NA stays NA."""
        name = self.find_column(text)
        return convert_to_text(self.cells[name] if name else self.evaluate(text, option))

    def select(self, positions: Array) -> None:
        if not np.array_equal(positions, np.arange(len(self))):
            self.table, self.cells = self.table.iloc[positions], self.cells.iloc[positions]

    def exclude(self, is_excluded: Array, reason: str) -> None:
        if not is_excluded.any():
            return
        self.exclusion_reasons[self.table.index[is_excluded]] = reason
        self.select(np.flatnonzero(~is_excluded))
        # Without those rows a column of text may be a column of numbers, unless its first cell is text.
        retyped = {}
        for name, column in self.table.items():
            cells, codes = self.cells[name], self.missing_codes[name]
            if not is_numeric_dtype(column) and infer_column_type(cells.iloc[:1], codes).dtype != object:
                retyped[name] = infer_column_type(cells, codes)
        self.set_columns(retyped)

    def make_error(self, is_faulty: Array, column: str, message: str, *remedies: Options) -> ReadError:
        """Return an error that locates the first faulty row."""
        position = np.argmax(is_faulty)
        source, other_count = self.sources[self.source_indices[position]], int(is_faulty.sum()) - 1
        location = source.numbering.describe_row(int(self.row_indices[position]))
        others = f" (and {other_count:,} more)" if other_count else ""
        return ReadError(f"{source.title}, {location}{others}, column {column!r}: {message}", *remedies)

    def _call_for_option(self, option: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except InputError as error:
            raise InputError(f"{self.title}, {option}: {error}") from None

    def _get_namespace(self, text: str) -> pd.DataFrame:
        """Return the table that the expression `text` sees: `file` is a column, unless the user has one."""
        if self.has_files and "file" in text.casefold() and self.find_column("file") is None:
            files = pd.DataFrame({"file": self.get_source_attribute("name")}, self.table.index, dtype=object)
            return pd.concat([self.table, files], axis=1)
        return self.table


def _concatenate(sources: list[SourceTable]) -> pd.DataFrame:
    """Stack the tables, ignoring the letter case of names, and number the runs if a file holds several."""
    spellings: dict[str, str] = {}
    tables = []
    for source in sources:
        names = list(source.cells.columns)
        if len({name.casefold() for name in names}) == len(names):
            names = [spellings.setdefault(name.casefold(), name) for name in names]
        tables.append(source.cells.set_axis(names, axis=1))
    cells = pd.concat(tables, ignore_index=True)
    run_starts = [find_run_starts(source.cells, source.run_starts) for source in sources]
    if RUN_COLUMN in cells or not any(map(len, run_starts)):
        return cells
    lengths = np.concatenate(
        [np.diff([0, *starts, len(table)]) for starts, table in zip(run_starts, tables, strict=True)]
    )
    runs = pd.DataFrame({RUN_COLUMN: np.repeat(np.arange(len(lengths)) + 1, lengths)})
    return pd.concat([cells, runs], axis=1)
