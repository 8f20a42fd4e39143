"""Deadlines and truncation, checked against the response times."""

import numpy as np

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, format_cell
from trialwise.data.reading.options import ReadOptions
from trialwise.data.reading.responses import format_operand
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.errors import InputError

# A limit is in milliseconds if it is at least this large, and this many times the median time in seconds.
_MIN_MILLISECONDS = 150.0
_MAX_LIMIT_RATIO = 200
_TIME_TOLERANCE = 1e-9  # seconds; a conversion from milliseconds rounds


def _is_milliseconds(limits: Array | float, seconds: Array | None) -> Array:
    median = np.nanmedian(seconds) if seconds is not None and np.isfinite(seconds).any() else 0.0
    return np.isfinite(limits) & (limits >= _MIN_MILLISECONDS) & (limits > _MAX_LIMIT_RATIO * median)


def read_deadlines(rows: Rows, deadline: float | str, seconds: Array | None, is_scored: Array) -> Array:
    """Return each trial's deadline in seconds. It is infinite where a column of deadlines is blank.

    `seconds` are the response times, which are NaN without a response. A design has none.
    """
    if not isinstance(deadline, str):
        if seconds is not None and np.isfinite(seconds).any() and _is_milliseconds(deadline, seconds):
            raise InputError(
                f"`deadline` is in seconds, and {deadline:g} is far beyond the median time of "
                f"{np.nanmedian(seconds):.3g} s. Did you mean `deadline={deadline / 1000:g}`?"
            )
        return np.full(len(rows), deadline)
    values = rows.evaluate(deadline, "`deadline`")
    is_blank = values.isna().to_numpy()
    limits = np.where(is_blank, np.inf, convert_to_floats(values))
    if values.dtype.kind == "b" or not np.isfinite(limits).any():
        message = "the column holds no deadlines. Give a number or a column of times as `deadline`."
        raise rows.make_error(np.full(len(rows), True), deadline, message)
    if (is_invalid := ~(limits > 0)).any():
        text = format_cell(values[is_invalid].iloc[0])[:40]
        message = f"the deadline {text!r} is not a positive number. Correct it, or leave it blank for none."
        raise rows.make_error(is_invalid, deadline, message)
    if seconds is not None and (is_unknown := np.isinf(limits) & np.isnan(seconds) & is_scored).any():
        message = "the trial has no response and no deadline. Fill it in, or leave it unscored with `ignore`."
        raise rows.make_error(is_unknown, deadline, message)
    median = np.median(limits[np.isfinite(limits)])
    is_milliseconds = _is_milliseconds(median, seconds)
    ratios = median / limits if is_milliseconds else limits / median
    if (is_other_unit := np.isfinite(limits) & (ratios > _MAX_LIMIT_RATIO)).any():
        raise rows.make_error(
            is_other_unit,
            deadline,
            f"{limits[is_other_unit][0]:g} is among deadlines of about {median:g}, so seconds and "
            "milliseconds seem to be mixed. Write all deadlines in one unit.",
        )
    if not is_milliseconds:
        return limits
    rows.notes.append(f"Deadlines were read as milliseconds (median {median:g}) and converted to seconds.")
    return limits / 1000


def find_late_responses(rows: Rows, seconds: Array, deadlines: Array, options: ReadOptions) -> Array:
    """Return the mask of responses at or past their `deadlines`, which `options` gave."""
    is_late = seconds >= deadlines
    if is_late.any():
        if is_late.sum() == np.isfinite(seconds).sum():
            raise InputError(
                f"{rows.title}: every response is past `deadline={options.deadline!r}`. Give it in seconds."
            )
        outcome = "withheld" if options.go_nogo else "missed"
        rows.notes.append(f"Responses at or past the deadline, which count as {outcome}: {is_late.sum():,}.")
    return is_late


def validate_truncation(
    rows: Rows, rt: str, seconds: Array, is_scored: Array, truncation: tuple[float, float]
) -> None:
    """Raise if `truncation` is in milliseconds, or if a scored response time lies outside it."""
    low, high = truncation
    if not np.isfinite(seconds).any():
        return
    if _is_milliseconds(high, seconds) or (low / 1000 < np.nanmax(seconds) < low / 10):
        raise InputError(
            f"`truncate` is in seconds, and the median time is {np.nanmedian(seconds):.3g} s. "
            f"Did you mean `truncate='{low / 1000:g},{high / 1000:g}'`?"
        )
    is_outside = is_scored & ((seconds < low - _TIME_TOLERANCE) | (seconds > high + _TIME_TOLERANCE))
    if not is_outside.any():
        return
    time, operand = seconds[is_outside][0], format_operand(rows, rt)
    written = convert_to_floats(rows.evaluate(rt, "`rt`"))
    units_per_second = round(abs(written[is_outside][0]) / time)
    operand = f"abs({operand})" if (written[np.isfinite(seconds)] < 0).any() else operand
    terms = [f"{operand} < {low * units_per_second:g}"] if low else []
    terms += [f"{operand} > {high * units_per_second:g}"] if np.isfinite(high) else []
    remedy = {"ignore": " or ".join(terms)}
    raise rows.make_error(
        is_outside,
        rt,
        f"{time:g} s is outside `truncate`, which says that only times from {low:g} to {high:g} s were kept. "
        f"Correct the range, or leave such trials unscored with {format_arguments(remedy)}.",
        remedy,
    )
