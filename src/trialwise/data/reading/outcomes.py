"""What happened on each trial: the response and its time, or neither."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, convert_to_text, format_cell, infer_column_type
from trialwise.data.reading import responses
from trialwise.data.reading.options import ReadOptions
from trialwise.data.reading.response_times import convert_to_seconds, read_times
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.data.reading.timeouts import find_logged_timeouts, infer_timeouts, validate_slowest_errors
from trialwise.errors import InputError


@dataclass(frozen=True)
class ResponseColumn:
    """The `values` of the column or expression `text`, which `correct` or `choice` names."""

    text: str
    values: pd.Series


def find_default_response(rows: Rows, options: ReadOptions) -> tuple[str | None, str | None]:
    """Return the columns of correctness and of choices that need no option. With times, at most one."""
    correct = rows.find_column("correct") if options.correct is None else None
    choice = options.choice
    if choice is None:
        choice = rows.find_column("choice")
        # HDDM and HSSM call the bound `response`. Other programs use that name for anything at all.
        if not choice and (name := rows.find_column("response")) and rows.find_column("rt"):
            values = rows.table[name].dropna()
            is_bound = values.isin([0, 1]).all() or values.isin([-1, 1]).all()
            if is_bound or options.upper is not None or rows.find_column("subj_idx", "participant_id"):
                choice = name
    if choice and (not correct or (options.upper is not None and not rows.find_column("stimulus"))):
        return None, choice
    # Without times or rewards, the only models are those of the choice itself.
    has_times = rows.find_column("rt") if options.rt is None else options.rt
    if choice and not (has_times or options.reward or options.option) and rows.table[choice].nunique() == 2:
        has_stimulus = rows.find_column("stimulus") if options.stimulus is None else options.stimulus
        return None if has_stimulus else correct, choice
    return correct, None


def read_response_columns(rows: Rows, options: ReadOptions) -> dict[str, ResponseColumn]:
    """Return the responses as written, under "correct" and "choice"."""
    response_columns = {}
    if options.correct and not options.go_nogo:  # a withheld response has a score too
        response_columns["correct"] = ResponseColumn(
            options.correct, rows.evaluate(options.correct, "`correct`")
        )
    if options.choice:
        values = rows.evaluate(options.choice, "`choice`")
        # PsychoPy and OpenSesame write None when no key is pressed.
        response_columns["choice"] = ResponseColumn(
            options.choice, values.mask(convert_to_text(values) == "None")
        )
    if rows.global_missing_codes:
        for response_column in response_columns.values():
            _validate_missing_codes(rows, options.rt, response_column)
    return response_columns


def _validate_missing_codes(rows: Rows, rt: str | None, response_column: ResponseColumn) -> None:
    """`missing=0`, meant for the times, must not turn every error into a missed trial."""
    for name in rows.find_columns_in(response_column.text):
        cells = rows.cells[name]
        if rows.table[name].nunique() != 1:
            continue
        is_blanked = (
            infer_column_type(cells).notna() & infer_column_type(cells, rows.global_missing_codes).isna()
        ).to_numpy()
        is_timed = rows.evaluate(rt, "`rt`").notna().to_numpy() if rt else True
        if (is_discarded := is_blanked & is_timed & response_column.values.isna().to_numpy()).any():
            code = format_cell(cells[is_discarded].iloc[0])
            example = format_arguments({"missing": f"{rows.find_column(rt or '') or name}={code}"})
            raise rows.make_error(
                is_discarded,
                name,
                f"`missing={code!r}` would blank one of the two responses. Name the column in which it "
                f"marks a missed trial, as in {example}.",
            )


def read_timing(
    rows: Rows, options: ReadOptions, frame: pd.DataFrame, response_columns: dict[str, ResponseColumn]
) -> tuple[Array | None, Array]:
    """Return the times in seconds, still signed, and which trials have no response."""
    is_unanswered = np.full(len(rows), False)
    if options.missed:
        is_unanswered |= rows.evaluate_predicate(options.missed, "`missed`")
    for response_column in response_columns.values():
        is_unanswered |= response_column.values.isna().to_numpy()
    if not (rt := options.rt):
        return None, is_unanswered
    is_correct = (
        responses.parse_correctness(response_columns["correct"].values) == 1
        if "correct" in response_columns
        else None
    )
    time_columns = rows.find_columns_in(rt)
    if len(time_columns) == 1 and options.missed != "":
        is_unanswered |= find_logged_timeouts(rows, time_columns[0])
        if options.missed is None:
            raw_times = convert_to_floats(rows.evaluate(rt, "`rt`"))
            raw_times = np.where(is_unanswered, np.nan, np.abs(raw_times) if options.signed_rt else raw_times)
            is_unanswered |= infer_timeouts(rows, time_columns[0], raw_times, is_correct)
    response = next((response_column.values for response_column in response_columns.values()), None)
    times = read_times(rows, rt, options.signed_rt, is_unanswered, ~frame["scored"].to_numpy(), response)
    groups = pd.factorize(frame["subject"])[0] * len(rows.sources) + rows.source_indices
    seconds = convert_to_seconds(
        rows, rt, np.where(is_unanswered, np.nan, np.abs(times)), options.rt_unit, groups
    )
    if count := (is_unanswered & np.isfinite(times)).sum():
        rows.notes.append(f"Trials with a time but no response, which count as missed: {count:,}.")
    if response is not None and not (options.go_nogo or options.deadline):
        is_untimed_success = (responses.parse_correctness(response) == 1) & np.isnan(times) & ~is_unanswered
        if count := is_untimed_success.sum():
            rows.notes.append(
                f"Trials with a score or response of 1 but no time, which count as missed: {count:,}. "
                "If they were withheld in a go/no-go task, add `go_nogo=True`."
            )
    if count := sum(rows.multiple_press_counts.get(name, 0) for name in time_columns):
        rows.notes.append(f"Rows with several presses or clicks, of which the first was read: {count:,}.")
    if is_correct is not None and options.missed is None and not options.deadline:
        validate_slowest_errors(rows, rt, np.where(frame["scored"], seconds, np.nan), is_correct)
    return np.copysign(seconds, times), np.isnan(seconds)


def encode_responses(
    rows: Rows, options: ReadOptions, response_columns: dict[str, ResponseColumn], is_missed: Array
) -> tuple[dict[str, Array], list[str]]:
    """Return the columns `correct`, `choice` and `stimulus` that the data give, and their levels."""
    is_requested, upper = bool(options.stimulus), options.upper
    stimulus = rows.find_column("stimulus") if options.stimulus is None else options.stimulus
    stimulus_values = rows.evaluate(stimulus, "`stimulus`") if stimulus else pd.Series([])
    codes: dict[str, Array] = {}
    levels: list[str] = []
    stimuli = None
    if response_column := response_columns.get("correct"):
        codes["correct"] = responses.read_correct(
            rows, response_column.text, response_column.values.mask(is_missed)
        )
    if response_column := response_columns.get("choice"):
        # Without times there is no bound, but columns for each response still need an order.
        needs_upper = bool(options.rt or options.option or len(options.reward) > 1)
        codes["choice"], levels = responses.read_choice(
            rows,
            response_column.text,
            response_column.values.mask(is_missed),
            upper,
            responses.get_levels(stimulus_values),
            needs_upper,
        )
        if stimulus and stimulus_values.notna().any():
            stimuli = responses.match_stimulus(rows, stimulus, stimulus_values, levels, is_requested)
    elif stimulus and (is_requested or stimulus_values.notna().to_numpy()[~is_missed].all()):
        stimuli, levels = responses.read_stimulus(
            rows, stimulus, stimulus_values, upper, is_requested, not response_columns
        )
    if upper is not None and not levels:
        raise InputError(f"{rows.title}: `upper` names a response. Add `choice`, or drop `upper`.")
    if stimulus and is_requested and stimuli is None:
        stimuli = np.full(len(rows), np.nan)
    if stimulus and stimuli is not None:
        if (is_blank := np.isnan(stimuli) & ~is_missed).any():
            raise rows.make_error(
                is_blank,
                stimulus,
                "the stimulus is blank. Fill it in, leave the row out with `where`, or use no stimulus with "
                "`stimulus=''`.",
                *([] if is_requested else [{"stimulus": ""}]),
            )
        codes["stimulus"] = stimuli
    if len(codes) == 3:
        is_inconsistent = ~is_missed & (codes["correct"] != (codes["choice"] == codes["stimulus"]))
        if is_inconsistent.any():
            message = "this contradicts the choice and the stimulus. Give only two of the three."
            raise rows.make_error(is_inconsistent, response_columns["correct"].text, message)
    if len(levels) == 2:
        responses.complete_codes(codes)
    elif {"choice", "stimulus"} <= set(codes):
        codes["correct"] = np.where(is_missed, np.nan, codes["choice"] == codes["stimulus"])
    return codes, levels
