"""The trials of a go/no-go task, in which a trial without a time is a withheld response."""

import numpy as np

from trialwise.arrays import Array
from trialwise.data.cells import format_cell, format_values
from trialwise.data.reading import responses
from trialwise.data.reading.options import ReadOptions
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.data.time_limits import encode_go_nogo

_STIMULUS_CODES = {
    **dict.fromkeys(["1", "true", "yes", "go"], 1.0),
    **dict.fromkeys(["0", "false", "no", "nogo", "no-go", "no_go", "no go"], 0.0),
}


def read_go_nogo(rows: Rows, options: ReadOptions, seconds: Array | None, is_late: Array) -> dict[str, Array]:
    """Return the columns `choice`, `stimulus` and `correct` that the data give, with 1 for go.

    `seconds` are the response times, which are NaN if withheld or `is_late`. A design has none.
    """
    stimulus = _read_stimulus(rows, options)
    if seconds is None:
        return {} if stimulus is None else {"stimulus": stimulus}
    has_response = np.isfinite(seconds)
    if options.choice:
        _validate_single_key(rows, options.choice, has_response)
    if options.correct:
        correct = responses.read_correct(rows, options.correct, rows.evaluate(options.correct, "`correct`"))
        implied = 1 - np.abs(has_response - correct)
        if stimulus is None:
            stimulus = implied
            _require_stimulus(rows, options.correct, stimulus)
        elif (is_inconsistent := (implied == 1 - stimulus) & ~is_late).any():
            raise rows.make_error(
                is_inconsistent,
                options.correct,
                "this contradicts the stimulus and the time. With `go_nogo=True`, `stimulus` must be true on "
                "go trials, and a withheld response has no time or is marked by `missed`. To score the "
                "trials without this column, add `correct=''`.",
            )
    design = {} if stimulus is None else {"stimulus": stimulus}
    return encode_go_nogo(has_response, design) | design


def _read_stimulus(rows: Rows, options: ReadOptions) -> Array | None:
    column = rows.find_column("stimulus") if options.stimulus is None else options.stimulus
    if not column:
        return None
    values = rows.evaluate(column, "`stimulus`")
    stimulus = responses.encode_values(values, _STIMULUS_CODES)
    if (is_unknown := values.notna().to_numpy() & np.isnan(stimulus)).any():
        levels = responses.get_levels(values)
        example = format_arguments({"stimulus": responses.format_comparison(rows, column, levels[0])})
        raise rows.make_error(
            is_unknown,
            column,
            f"{format_cell(values[is_unknown].iloc[0])[:40]!r} is not go/nogo, 1/0 or true/false; the column "
            f"holds {format_values(levels)}. Write what is true on go trials, as in {example}.",
        )
    _require_stimulus(rows, column, stimulus)
    return stimulus


def _require_stimulus(rows: Rows, column: str, stimulus: Array) -> None:
    if (is_blank := np.isnan(stimulus)).any():
        raise rows.make_error(
            is_blank,
            column,
            "the cell is blank, so it is unknown whether this is a go trial. Name a complete column with "
            "`stimulus`, or leave the row out with `where`.",
        )


def _validate_single_key(rows: Rows, column: str, has_response: Array) -> None:
    values = rows.evaluate(column, "`choice`")
    if len(levels := responses.get_levels(values[has_response])) > 1:
        example = format_arguments({"missed": responses.format_comparison(rows, column, levels[0])})
        raise rows.make_error(
            has_response & (responses.encode_levels(values, levels) == 0),
            column,
            f"the trials with a time have the responses {format_values(levels)}, and `go_nogo=True` allows "
            f"one. Mark the withheld ones, as in {example}.",
        )
