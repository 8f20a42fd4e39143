"""JSON: a list of records, a record on each line, or JATOS's results, one run on each line."""

import json
import os
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pandas as pd

from trialwise.data.cells import format_cell
from trialwise.data.reading.errors import NoTableError
from trialwise.data.reading.tables import RawTable
from trialwise.data.row_locator import RowNumbering

JSON_START = re.compile(r'[\s\[]*\{\s*"')
_NOT_SPACE = re.compile(r"\S")

type Records = list[dict[str, Any]]


def read_json(text: str, title: str) -> RawTable:
    """Read each record as a row of text cells."""
    lines = list(_iterate_lines(text))
    if len(lines) == 1 and len(lines[0]) == 1 and not title.lower().endswith(".jsonl"):
        (value,) = lines[0]
        if not isinstance(value, list):
            raise _make_error(title)
        items = list(map(_unwrap_records, value))
        if all(isinstance(item, list) for item in items):
            lines = [[item] for item in items]
    values = [value for line in lines for value in line]
    listed = [record for value in values if isinstance(value, list) for record in value]
    if not all(isinstance(record, dict) for record in listed or values):
        raise _make_error(title)
    # JATOS exports every component's result, such as a consent form's, beside the lists of trials.
    trial_keys = {key for record in listed for key in record}
    runs: list[Records] = []
    skipped_count = 0
    for line in lines:
        runs.append([])
        for value in line:
            if isinstance(value, list):
                runs[-1] += value
            elif isinstance(value, dict) and (not listed or value.keys() <= trial_keys):
                runs[-1].append(value)
            else:
                skipped_count += 1
    runs = list(filter(None, runs))
    cells = pd.DataFrame([record for run in runs for record in run], dtype=object)
    is_json_lines = not listed and len(runs) == len(cells)
    note = f"Skipped in {os.path.basename(title)}: {skipped_count:,} values outside its lists of trials."
    return RawTable(
        cells.map(format_cell, na_action="ignore"),
        RowNumbering("record", 1),
        notes=(note,) if skipped_count else (),
        run_starts=() if is_json_lines else tuple(accumulate(map(len, runs[:-1]))),
    )


def _iterate_lines(text: str) -> Iterator[list[Any]]:
    """Yield the top-level values, in groups that no line break separates."""
    decoder, position = json.JSONDecoder(), 0
    values: list[Any] = []
    while start := _NOT_SPACE.search(text, position):
        if values and "\n" in text[position : start.start()]:
            yield values
            values = []
        value, position = decoder.raw_decode(text, start.start())
        values.append(_unwrap_records(value))
    yield values


def _unwrap_records(value: Any) -> Any:
    """jsPsych keeps its records in {"trials": [...]}, and OSWeb in {"data": [...], "context": {...}}."""
    if isinstance(value, dict):
        records = value.get("trials", value.get("data") if value.keys() <= {"data", "context"} else None)
        if isinstance(records, list):
            return records
    return value


def _make_error(title: str) -> NoTableError:
    return NoTableError(f"{title} is not a list of records. Save one JSON object for each trial, in a list.")
