"""Files and frames, as tables of cells that can locate each of their rows."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from trialwise.data.cells import convert_to_text, format_cell, format_values
from trialwise.data.reading.column_names import has_outcome_column
from trialwise.data.reading.discovery import InputPath, find_files, get_subject_from_path
from trialwise.data.reading.errors import NoTableError
from trialwise.data.reading.formats import UTF_8, Tables, get_format_suffix, read_file
from trialwise.data.reading.shell import format_arguments
from trialwise.data.reading.tables import RawTable, validate_byte_count, validate_row_count
from trialwise.data.row_locator import INDEX_NUMBERING
from trialwise.errors import InputError


@dataclass(frozen=True, kw_only=True)
class SourceTable(RawTable):
    """One table of the input, with unique column names and rows indexed from 0.

    `name` is the path relative to the other files, and empty for a frame. `title` names the table in
    messages. `subject` is the subject if no column names one.
    """

    name: str
    title: str
    subject: str
    path: InputPath | None = None


def read_tables(source: Any, table_names: Sequence[str] = ()) -> list[SourceTable]:
    """Read a path, a directory, a list of them, or a pandas or Polars frame.

    `table_names` selects sheets or data frames in files that hold several.
    """
    if type(source).__module__.startswith("polars") and hasattr(source, "lazy"):
        source = source.lazy().collect().to_pandas()
    if isinstance(source, pd.DataFrame):
        validate_row_count(len(source))
        cells = _normalize_columns(source, "The table")
        return [SourceTable(cells, INDEX_NUMBERING, name="", title="The table", subject="1")]
    paths = [source] if isinstance(source, str | os.PathLike) or not np.iterable(source) else list(source)
    if (
        not paths
        or isinstance(source, dict)
        or not all(isinstance(path, str | os.PathLike) for path in paths)
    ):
        raise InputError(
            "The data must be a file, a directory, a list of them, or a pandas or Polars DataFrame."
        )
    files, notes = find_files(paths)
    root = os.path.commonpath([os.path.dirname(os.path.abspath(str(file))) for file in files])
    tables: list[SourceTable] = []
    skipped: dict[str, NoTableError] = {}
    total_bytes = 0
    for file in files:
        name = Path(os.path.relpath(str(file), root))
        try:
            file_tables, byte_count = read_file(partial(file.open, "rb"), str(file))  # type: ignore[arg-type]
            validate_byte_count(total_bytes := total_bytes + byte_count)
            tables += _name_tables(file, name, _select_tables(file_tables, table_names, str(file)))
        except NoTableError as error:
            skipped[name.as_posix()] = error
        validate_row_count(sum(len(table.cells) for table in tables))
    if not tables:
        raise next(iter(skipped.values()))
    if skipped:
        notes.append(f"Skipped files that are empty or hold no table: {', '.join(skipped)}.")
    for encoding in sorted({table.encoding for table in tables} - {"", UTF_8}):
        names = format_values(table.name for table in tables if table.encoding == encoding)
        notes.append(f"Read as {encoding} text: {names}.")
    return [replace(tables[0], notes=(*notes, *tables[0].notes)), *tables[1:]]


def _select_tables(tables: Tables, requested: Sequence[str], title: str) -> Tables:
    """Return the requested tables, or else the only one that can hold trials."""
    if list(tables) == [""]:
        if requested:
            raise InputError(f"{title} holds one table, which has no name. Drop `table`.")
        return tables
    tables = {name: table for name, table in tables.items() if table.cells.size}
    if not tables:
        raise NoTableError(f"{title} holds no sheet, data frame or matrix with rows.")
    if unknown := [name for name in requested if name not in tables]:
        raise InputError(f"{title} has no table {unknown[0]!r}. Its tables are {format_values(tables, 30)}.")
    if requested or len(tables) == 1:
        return {name: tables[name] for name in requested or tables}
    candidates = [name for name, table in tables.items() if has_outcome_column(map(format_cell, table.cells))]
    if len(candidates) != 1:
        choices = " or ".join(format_arguments({"table": name}) for name in (candidates or list(tables))[:8])
        raise InputError(
            f"{title} holds the tables {format_values(tables, 30)}. Name the one with the trials: {choices}. "
            "Repeat `table` if each holds other trials."
        )
    (name,) = candidates
    note = f"Of the tables {format_values(tables)}, only {name!r} has times or responses, and was read."
    return {name: replace(tables[name], notes=(note,))}


def _name_tables(file: InputPath, name: Path, tables: Tables) -> list[SourceTable]:
    stem = name if get_format_suffix(name.name) == name.suffix.lower() else name.with_suffix("")
    subject = get_subject_from_path(PurePath(str(file))) or stem.with_suffix("").as_posix()
    named = []
    for table_name, table in tables.items():
        suffix = f":{table_name}" if len(tables) > 1 else ""
        title = f"{file}{suffix}"
        fields = vars(table) | {"cells": _normalize_columns(table.cells, title)}
        named.append(
            SourceTable(
                **fields, name=name.as_posix() + suffix, title=title, subject=subject + suffix, path=file
            )
        )
    return named


def _normalize_columns(cells: pd.DataFrame, title: str) -> pd.DataFrame:
    """Give every column a unique name, and every row an index from 0."""
    if not len(cells):
        raise NoTableError(
            f"{title} is empty: it needs a row of column names, and then a row for each trial."
        )
    if not len(cells.columns):
        raise NoTableError(f"{title} has no columns. It needs one for each variable that a trial records.")
    index_names = cells.index.names
    cells = cells.reset_index(drop=not any(index_names) or any(name in cells for name in index_names))
    columns: dict[str, pd.Series] = {}
    for index, (heading, column) in enumerate(cells.items()):
        name = format_cell(heading) or f"column{index + 1}"
        if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
            # Lists, as jsPsych saves, become text.
            column = column.map(format_cell, na_action="ignore").astype(object)
        if not format_cell(heading) and not convert_to_text(column).any():
            continue
        if name in columns and not column.equals(columns[name]):
            raise InputError(f"{title} has two different columns named {name!r}. Rename one.")
        columns[name] = column
    if not columns:
        raise NoTableError(f"{title} is empty: all its cells are blank.")
    return pd.DataFrame(columns)
