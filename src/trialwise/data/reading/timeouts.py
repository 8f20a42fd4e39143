"""Trials without a response that the file gives a time, usually the time limit."""

import numpy as np

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, convert_to_text
from trialwise.data.expressions import format_column
from trialwise.data.reading import column_names as names
from trialwise.data.reading.column_roles import find_absent_keys, find_key_column, is_paired
from trialwise.data.reading.responses import get_levels
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.data.reading.software_formats import Software

_SLOW_QUANTILE = 0.9
_MIN_COUNT = 3
_NO_KEY_CODES = (0, -1, -9, -99, -999, 99, 999)
# As fractions of the longest time.
_MIN_CLUSTER_WIDTH = 0.002
_CLUSTER_WIDTH = 0.02
_NEIGHBOURHOOD_WIDTH = 0.1
_SIGNIFICANCE_LEVEL = 1e-4
_LOGS_ABSENT_KEYS = (Software.GORILLA, Software.INQUISIT, Software.E_PRIME, Software.PSYCHOPY)


def find_logged_timeouts(rows: Rows, rt: str) -> Array:
    """Return the rows that the experiment's software marks as having no response."""
    is_timeout = np.full(len(rows), False)
    if key := find_key_column(rows, rt):
        is_opensesame = rt.startswith("response_time") and key.startswith("response")
        if is_opensesame or is_paired(rt, key, names.KEY) or rows.software in _LOGS_ABSENT_KEYS:
            is_timeout |= _find_logged_absences(rows, key)
    if rows.software is Software.GORILLA and (flag := rows.find_column("Timed Out")):
        is_timeout |= convert_to_floats(rows.table[flag]) == 1
    if rows.software is Software.LAB_JS and (ending := rows.find_column("ended_on")):
        is_timeout |= convert_to_text(rows.table[ending]) == "timeout"
    return is_timeout


def infer_timeouts(rows: Rows, rt: str, times: Array, is_correct: Array | None) -> Array:
    """Return the rows that a flag or the key marks as timeouts, if their `times` are the slowest.

    `is_correct` is None for data without a score. Raises `ReadError` if errors without a key are not slow.
    """
    is_timed = times > 0
    may_be_timeout = is_timed if is_correct is None else is_timed & ~is_correct
    is_timeout = np.full(len(rows), False)

    def is_slow(is_marked: Array, quantile: float = 0.5) -> bool:
        marked, others = times[is_marked & is_timed], times[~is_marked & is_timed]
        if not len(marked) or len(others) < _MIN_COUNT:
            return False
        return bool(np.quantile(marked, quantile) >= np.quantile(others, _SLOW_QUANTILE))

    for name, column in rows.table.items():
        if names.has_role(name, names.TIMEOUT_FLAG) and column.dropna().isin([0, 1]).all():
            is_flagged = convert_to_floats(column) == 1
            is_timeout |= is_flagged & is_slow(is_flagged)
    if (key := find_key_column(rows, rt)) is None:
        return is_timeout
    keys, levels = rows.table[key], get_levels(rows.table[key])
    is_absent = _find_logged_absences(rows, key)
    if words := list(filter(names.NO_RESPONSE.search, levels)):
        is_absent |= np.isin(convert_to_text(keys), words)
    if is_slow(is_absent):
        return is_timeout | (is_absent & may_be_timeout)
    for code in _NO_KEY_CODES if len(levels) > 2 else ():
        if str(code) in levels:
            is_coded = (convert_to_floats(keys) == code) & is_timed
            if is_coded.sum() > 1 and may_be_timeout[is_coded].all() and is_slow(is_coded, quantile=0):
                is_timeout |= is_coded
    is_ambiguous = is_absent & is_timed & ~is_timeout
    if is_correct is not None and is_ambiguous.sum() >= _MIN_COUNT and may_be_timeout[is_ambiguous].all():
        absent_words = ["None", *words] if keys.dtype == object else []
        terms = [f"not present({format_column(key)})"]
        terms += [f"{format_column(key)} == '{word}'" for word in absent_words if word in levels]
        remedies = {"missed": " or ".join(terms)}, {"missed": ""}
        raise rows.make_error(
            is_ambiguous,
            key,
            "no key is recorded, though the row has a time and counts as an error. If such trials had no "
            f"response, add {format_arguments(remedies[0])}; if they are errors, add `missed=''`.",
            *remedies,
        )
    return is_timeout


def _find_logged_absences(rows: Rows, key: str) -> Array:
    """Return the rows without a key, in the files that log any key in the column `key`."""
    is_absent = find_absent_keys(rows, key)
    if not is_absent.any():
        return is_absent
    return is_absent & (np.bincount(rows.source_indices, rows.table[key].notna()) > 0)[rows.source_indices]


def validate_slowest_errors(rows: Rows, rt: str, seconds: Array, is_correct: Array) -> None:
    """Raise if the slowest responses are all errors at nearly one time, as unmarked timeouts are."""
    is_timed = np.isfinite(seconds)
    if not (is_timed & is_correct).any():
        return
    max_time = np.nanmax(seconds)
    is_suspect = (seconds > np.nanmax(seconds[is_correct])) & (seconds >= (1 - _CLUSTER_WIDTH) * max_time)
    count, is_other = int(is_suspect.sum()), is_timed & ~is_suspect
    neighbour_count = (is_other & (seconds >= (1 - _NEIGHBOURHOOD_WIDTH) * max_time)).sum()
    if count < _MIN_COUNT or 2 * count <= neighbour_count:
        return
    from scipy.special import gammainc  # slow to import, and seldom needed

    # The probability that so many slow guesses lie this close together, and are all wrong.
    width = max(np.ptp(seconds[is_suspect]) / max_time, _MIN_CLUSTER_WIDTH)
    expected_count = (neighbour_count + 1) * width / _NEIGHBOURHOOD_WIDTH
    error_rate = max(0.5, 1 - is_correct[is_other].mean())
    if gammainc(count - 1, expected_count) * error_rate**count < _SIGNIFICANCE_LEVEL:
        remedy = {"deadline": float(np.floor(np.round(seconds[is_suspect].min() * 1000, 6)) / 1000)}
        raise rows.make_error(
            is_suspect,
            rt,
            f"the {count:,} slowest responses are all errors at about {max_time:.3g} s, which is how many "
            f"programs log a timeout. If so, add {format_arguments(remedy)}; if they are errors, "
            "add `missed=''`.",
            remedy,
        )
