"""The order in which files and sessions were recorded."""

import io
import re
import zipfile
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.data.cells import natural_sort_key

type Timestamp = tuple[int, ...]
"""Year, month, day, hour, minute and second."""

# A word starts after a non-letter, or at a capital letter.
_PHASE = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:(pre|before|baseline)|(post|after)|(follow[-_ ]?up))"
)
_PHASE_SORT_PREFIXES = ("\0", "\U0010fff0", "\U0010fff1")

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NAME = "|".join(_MONTHS)
_UNAMBIGUOUS_DATES = (
    rf"(?<!\d)(?P<year>(19|20)\d\d)[-_/.](?P<month>\d\d?|{_MONTH_NAME})[-_/.](?P<day>\d\d?)",
    rf"(?P<day>\d\d?)[- ](?P<month>{_MONTH_NAME})[- ](?P<year>\d{{4}})",
    rf"(?P<month>{_MONTH_NAME}) +(?P<day>\d\d?) (?P<year>\d{{4}})",
)
_MONTH_FIRST_DATE = r"^(?P<month>\d\d?)-?(?P<day>\d\d)-?(?P<year>\d{4}|\d\d)\b"  # E-Prime and Inquisit
_TIME_OF_DAY = re.compile(r"\D{1,2}(\d\d?)[:h._-]?(\d\d)(?:[:._-]?(\d\d))?( ?[ap]m)?")
_DATE_COLUMNS = ("expstart", "sessiondate", "startdate", "utc date and time", "datetime", "date")
_TIME_COLUMNS = ("sessiontime", "starttime", "time")


def get_phase(text: str) -> int | None:
    """Return 0 for a name that contains "pre", 1 for "post" and 2 for "follow-up"."""
    match = _PHASE.search(text)
    return match.lastindex - 1 if match and match.lastindex else None


def chronological_sort_key(text: str) -> Any:
    """Natural order (s2 before s10), in which "pre" precedes every other word and "post" follows it."""
    return natural_sort_key(_PHASE.sub(lambda match: _PHASE_SORT_PREFIXES[(match.lastindex or 1) - 1], text))


def order_paths[T](paths: list[T]) -> list[T]:
    """Keep the order typed, unless it is a shell's alphabetical order or has "post" before "pre"."""
    names = list(map(str, paths))
    # Shells compare code points or, in most locales, letters and digits alone.
    collations = (str, str.casefold, lambda name: re.sub(r"[\W_]", "", name.casefold()))
    is_alphabetical = any(names == sorted(names, key=collation) for collation in collations)
    phases: dict[str, list[tuple[int, ...]]] = {}
    for name in names:
        phases.setdefault(_PHASE.sub("", name), []).append(
            tuple(match.lastindex or 0 for match in _PHASE.finditer(name))
        )
    if is_alphabetical or any(sequence != sorted(sequence) for sequence in phases.values()):
        return sorted(paths, key=lambda path: chronological_sort_key(str(path)))
    return paths


def parse_timestamp(text: str, is_month_first: bool = False) -> Timestamp | None:
    """Find a date and its time in `text`. A date such as 01/02/2027 is ambiguous, and gives None."""
    text = text.casefold()
    patterns = (*_UNAMBIGUOUS_DATES, _MONTH_FIRST_DATE) if is_month_first else _UNAMBIGUOUS_DATES
    date = next(filter(None, (re.search(pattern, text) for pattern in patterns)), None)
    if date is None:
        return None
    month = _MONTHS.index(date["month"]) + 1 if date["month"] in _MONTHS else int(date["month"])
    year = int(date["year"]) + (2000 if len(date["year"]) == 2 else 0)
    hour = minute = second = 0
    if time := _TIME_OF_DAY.match(text, date.end()):
        hour, minute, second = (int(part or 0) for part in time.groups()[:3])
        if time[4]:
            hour = hour % 12 + (12 if "p" in time[4] else 0)
    return year, month, int(date["day"]), hour, minute, second


def find_row_timestamp(cells: Mapping[str, str], is_month_first: bool) -> Timestamp | None:
    """Return the start of the session from one row's cells, by lower-case column name."""
    if (epoch := cells.get("utc timestamp", "")).isdigit() and len(epoch) == 13:  # Gorilla, in milliseconds
        return tuple(datetime.fromtimestamp(int(epoch) / 1000, UTC).timetuple()[:6])
    time = next((cells[name] for name in _TIME_COLUMNS if ":" in cells.get(name, "")), "")
    texts = (f"{cells[name]} {time}" for name in _DATE_COLUMNS if name in cells)
    return next(filter(None, (parse_timestamp(text, is_month_first) for text in texts)), None)


def find_bids_timestamp(path: Path | zipfile.Path) -> Timestamp | None:
    """Return an events file's `acq_time`, from its session's scans.tsv or its subject's sessions.tsv."""
    match = re.match(r"((sub-[^_]+)(?:_(ses-[^_]+))?)_.*(?=(events|beh)\.tsv$)", path.name)
    if match is None:
        return None
    data_directory: Any = path.absolute().parent if isinstance(path, Path) else path.parent
    session_directory = data_directory.parent
    lookups = [(session_directory / f"{match[1]}_scans.tsv", "filename", re.escape(match[0]))]
    if match[3]:
        sessions = session_directory.parent / f"{match[2]}_sessions.tsv"
        lookups.append((sessions, "session_id", f"^{re.escape(match[3])}$"))
    for sidecar, column, pattern in lookups:
        if sidecar.is_file() and (data := sidecar.read_bytes()).strip():
            table = pd.read_csv(
                io.BytesIO(data), sep="\t", dtype=str, encoding_errors="replace", on_bad_lines="skip"
            )
            if {column, "acq_time"} <= set(table):
                times = table.loc[table[column].str.contains(pattern, na=False), "acq_time"].dropna()
                if timestamp := min(filter(None, map(parse_timestamp, times)), default=None):
                    return timestamp
    return None
