"""Response times, in seconds."""

import re

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, convert_to_text, format_cell, has_thousands_separator
from trialwise.data.reading.errors import Options, ReadError
from trialwise.data.reading.options import merge_options
from trialwise.data.reading.responses import format_operand, is_no_response_label, make_missing_remedy
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.errors import InputError

# A median time below the first cannot be in milliseconds. Up to the second it is taken to be in
# seconds, and from the third to the fourth in milliseconds. Elsewhere the user must say.
_NOT_MILLISECONDS, _SECONDS, _MILLISECONDS, _IMPLAUSIBLE = 20.0, 100.0, 150.0, 150_000.0
_MIN_GROUP_SIZE = 5
# Times in another unit: a run of this length, or these fractions of all times, are no isolated outliers.
_MIN_RUN_LENGTH = 5
_COMMON_FRACTION = 0.1
_SCATTERED_FRACTION = 0.02
# Ratios of a suspected code to the median time. Outside the first range it is certainly a code.
_POSSIBLE_TIME_RATIOS = (1 / 20, 100)
_MIN_POSITIVE_CODE_RATIO = 5
_NEIGHBOURHOOD_RADIUS = 0.2  # as a fraction of the code
_MIN_EXCESS_RATIO = 1.5  # of the code's count to the repeats of the most frequent nearby time
_MAX_DECIMALS = 9
_NEGATIVE_CODE_SIGNIFICANCE = 0.01
_POSITIVE_CODE_SIGNIFICANCE = 0.001
_MILLISECONDS_NAME = re.compile(r"(^|[\W_])(ms|msec|millis\w*)($|[\W_])", re.IGNORECASE)
_CODES = (-1, -9, -99, -999, -9999, 999, 9999, 99999)
_NONPOSITIVE_CODES = (0, -1, -2, -9, -10, -99, -100, -999, -1000, -9999)
_NO_RESPONSE_COLUMNS = dict.fromkeys(["correct", "choice", "upper"])


def read_times(
    rows: Rows,
    column: str,
    is_signed: bool,
    is_unanswered: Array,
    is_ignored: Array,
    response: pd.Series | None,
) -> Array:
    """Return the times as written, and NaN where there is none.

    Rows without a response, and ignored ones, may hold any number. `response` may explain negative times.
    """
    values = rows.evaluate(column, "`rt`")
    times = convert_to_floats(values)
    _validate_numbers(rows, column, values, times)
    is_impossible = times == 0 if is_signed else times <= 0
    if (is_faulty := is_impossible & ~is_unanswered & ~is_ignored).any():
        raise _make_impossible_time_error(rows, column, times, is_faulty, response)
    if count := (is_impossible & ~is_unanswered).sum():
        rows.notes.append(
            f"Ignored trials with a time of 0 or less, which remain in the sequence unscored: {count:,}."
        )
    times = np.where(is_impossible, np.nan, times)
    _validate_codes(rows, column, np.where(is_unanswered, np.nan, times))
    return times


def _validate_numbers(rows: Rows, column: str, values: pd.Series, times: Array) -> None:
    if (is_text := values.notna().to_numpy() & ~np.isfinite(times)).any():
        text = format_cell(values[is_text].iloc[0])[:40]
        if re.fullmatch(r"-?\d{1,3}([,.'\s]\d{3})+([.,]\d+)?", text):
            raise rows.make_error(
                is_text, column, f"{text!r} has a mark between thousands. Write it without."
            )
        remedy = make_missing_remedy(rows, column, text)
        raise rows.make_error(
            is_text,
            column,
            f"{text!r} is not a time. Correct it; or, if it marks a missed trial, add "
            f"{format_arguments(remedy)}; or, if the row is no trial, leave it out with `where`.",
            *([remedy] if is_no_response_label(text) else []),
        )
    if values.dtype == object and has_thousands_separator(values):
        texts = convert_to_text(values)
        has_comma = np.array(["," in text for text in texts])
        message = f"the comma in {texts[has_comma][0]} may be decimal or group thousands. Write it without."
        raise rows.make_error(has_comma, column, message)


def _make_impossible_time_error(
    rows: Rows, column: str, times: Array, is_faulty: Array, response: pd.Series | None
) -> ReadError:
    """Explain times of 0 or less: as codes, as a signed response, or as responses before the stimulus."""
    values, counts = np.unique(times[is_faulty], return_counts=True)
    is_code = np.isin(values, _NONPOSITIVE_CODES) | ((len(values) <= 2) & (counts > 1))
    operand, is_negative = format_operand(rows, column), is_faulty & (times < 0)
    remedies: list[Options]
    if is_code.all():
        cause, remedies = "it marks a missed trial", [_declare_codes(rows, column, times, values)]
    elif (times > 0).any() and np.median(-times[is_negative]) < np.median(times[times > 0]) / 2:
        cause, remedies = "the response came before the stimulus", [{"ignore": f"{operand} < 0"}]
    else:
        cause, remedies = "the sign is the response", [{"signed_rt": True, **_NO_RESPONSE_COLUMNS}]
        if response is not None:
            is_timed = (np.abs(times) > 0) & response.notna().to_numpy()
            sign_counts = (
                pd.Series(times[is_timed] > 0).groupby(convert_to_text(response)[is_timed]).nunique()
            )
            # If the sign only repeats the response column, both readings give the same trials.
            remedies = [{"rt": f"abs({operand})"}, *([] if (sign_counts == 1).all() else remedies)]
    advice = " or ".join(format_arguments(merge_options({}, remedy)) for remedy in remedies)
    is_reported = is_faulty if is_code.all() else is_negative
    message = f"{format_cell(times[is_reported][0])} is not a possible time. If {cause}, add {advice}."
    return rows.make_error(is_reported, column, message, *remedies)


def _declare_codes(rows: Rows, column: str, times: Array, codes: Array) -> Options:
    """Return `missing` for the times, and for each column that has the same code on the same rows."""
    declarations = []
    for code in codes:
        names = [
            name
            for name, values in rows.table.items()
            if code and np.array_equal(values.isin([code]), times == code)
        ]
        for name in dict.fromkeys([rows.find_column(column) or column, *names]):
            declarations += make_missing_remedy(rows, name, format_cell(code))["missing"]
    return {"missing": declarations}


def _validate_codes(rows: Rows, column: str, times: Array) -> None:
    """Some codes for a missed trial look like times: 9999, and among signed times -1."""
    for code in _CODES:
        if not (is_coded := times == code).any():
            continue
        remedy = make_missing_remedy(rows, column, str(code))
        if _is_code(abs(code), int(is_coded.sum()), np.abs(times[np.isfinite(times) & ~is_coded]), code < 0):
            message = f"{code} looks like a code for a missed trial. Add {format_arguments(remedy)}."
            if code < 0:
                operand = format_operand(rows, column)
                alternative = format_arguments({"rt": f"abs({operand})", "choice": f"{operand} > 0"})
                message += f" If it is a time, use {alternative} instead."
            raise rows.make_error(is_coded, column, message, remedy)
        if code < 0:
            rows.notes.append(
                f"Times of exactly {code}, read as lower responses: {is_coded.sum():,}. "
                f"If that marks a missed trial, add {format_arguments(remedy)}."
            )


def _is_code(magnitude: float, count: int, others: Array, is_negative: bool) -> bool:
    """Whether a value occurs more often than the clock's resolution and the nearby times explain."""
    if not len(others):
        return is_negative
    median = np.median(others)
    if not _POSSIBLE_TIME_RATIOS[0] <= magnitude / median <= _POSSIBLE_TIME_RATIOS[1]:
        return True
    if not is_negative and magnitude < _MIN_POSITIVE_CODE_RATIO * median:
        return False
    from scipy.special import gammainc  # slow to import, and seldom needed

    nearby = others[np.abs(others - magnitude) < _NEIGHBOURHOOD_RADIUS * magnitude]
    counts = np.unique(nearby, return_counts=True)[1]
    if count <= _MIN_EXCESS_RATIO * (counts.max(initial=1) - 1):
        return False
    decimals = next(
        (
            digits
            for digits in range(_MAX_DECIMALS)
            if np.allclose(others, others.round(digits), rtol=0, atol=1e-10)
        ),
        _MAX_DECIMALS,
    )
    repeats = (counts * (counts - 1)).sum() / (len(nearby) + 1)  # which a polled keyboard makes common
    expected = max((len(nearby) + 1) * 10.0**-decimals / (2 * _NEIGHBOURHOOD_RADIUS * magnitude), repeats)
    tail_probability = gammainc(count, expected)  # of a Poisson count of at least `count`
    return bool(
        tail_probability < (_NEGATIVE_CODE_SIGNIFICANCE if is_negative else _POSITIVE_CODE_SIGNIFICANCE)
    )


def _validate_single_unit(
    rows: Rows, column: str, times: Array, group_medians: Array, is_unit_given: bool
) -> None:
    median, count = np.nanmedian(times), np.isfinite(times).sum()
    is_large = times >= _MILLISECONDS
    # A whole number below 20 among milliseconds is an anticipation.
    is_small = (times < _NOT_MILLISECONDS) & ((times % 1 != 0) | (median < _MILLISECONDS))
    is_outlier = is_large if median < _MILLISECONDS else is_small
    differs_by_group = (group_medians < _NOT_MILLISECONDS).any() and (group_medians >= _MILLISECONDS).any()
    if differs_by_group:
        is_outlier = (
            group_medians >= _MILLISECONDS if is_outlier is is_large else group_medians < _NOT_MILLISECONDS
        ) & np.isfinite(times)
    # Fractions below 20 among whole numbers: 1.095 is how some spreadsheets write 1095.
    has_thousands_dot = is_outlier is is_small and is_small.any() and (times[is_large] % 1 == 0).all()
    are_both_common = min(is_small.sum(), is_large.sum()) > max(_COMMON_FRACTION * count, 2)
    # A pause or an anticipation comes alone; a block in another unit makes a run.
    has_run = np.convolve(is_outlier[np.isfinite(times)], np.ones(_MIN_RUN_LENGTH)).max() == _MIN_RUN_LENGTH
    is_scattered = is_outlier is is_large and is_large.sum() > max(_SCATTERED_FRACTION * count, 2)
    is_suspect = (
        not is_unit_given and (has_run or is_scattered) and not _NOT_MILLISECONDS <= median < _MILLISECONDS
    )
    if differs_by_group or has_thousands_dot or are_both_common or is_suspect:
        advice = "Write all times in one unit"
        if has_thousands_dot and not differs_by_group:
            advice += ", and without a dot between thousands"
        elif not (differs_by_group or are_both_common):
            advice += ", or state it with `rt_unit` if they already are"
        raise rows.make_error(
            is_outlier,
            column,
            f"{times[is_outlier][0]:g} is among times of about {median:g}, so seconds and "
            f"milliseconds seem to be mixed. {advice}.",
        )


def convert_to_seconds(rows: Rows, column: str, times: Array, unit: str | None, groups: Array) -> Array:
    """Convert positive times. Each group (one subject in one file) must agree on the unit."""
    if np.isnan(times).all():
        return times
    grouped = pd.Series(times).groupby(groups)
    group_medians = (
        grouped.transform("median").where(grouped.transform("count") >= _MIN_GROUP_SIZE).to_numpy()
    )
    if np.isnan(group_medians).all():
        group_medians = np.full(len(times), np.nanmedian(times))
    max_median, median = np.nanmax(group_medians), np.nanmedian(times)
    _validate_single_unit(rows, column, times, group_medians, is_unit_given=unit is not None)
    if unit is None:
        is_named_ms = _MILLISECONDS_NAME.search(column) and rows.find_column(column)
        if _MILLISECONDS <= max_median < _IMPLAUSIBLE or (is_named_ms and median >= _NOT_MILLISECONDS):
            unit = "ms"
        elif max_median >= _SECONDS:
            raise ReadError(
                f"{rows.title}, column {column!r}: a typical time is {max_median:g}, which leaves the "
                "unit in doubt. Add `rt_unit='s'` or `rt_unit='ms'`.",
                {"rt_unit": "s"},
                {"rt_unit": "ms"},
            )
    if unit != "ms":
        if median >= _MILLISECONDS:
            rows.notes.append(f"Times were read as seconds, as asked, though their median is {median:g}.")
        return times
    if median < _NOT_MILLISECONDS:
        raise InputError(
            f"{rows.title}, column {column!r}: the median time is {median:g}, too short for milliseconds. "
            "Use `rt_unit='s'`."
        )
    rows.notes.append(f"Times were read as milliseconds (median {median:g}) and converted to seconds.")
    return times / 1000
