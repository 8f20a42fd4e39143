"""From rows and options to `Trials`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import (
    convert_to_floats,
    convert_to_numpy_dtype,
    convert_to_text,
    format_cell,
    format_values,
)
from trialwise.data.reading.column_names import SUBJECT_COLUMNS
from trialwise.data.reading.column_roles import (
    infer_time_columns,
    validate_default_score,
    validate_default_time,
    validate_not_timestamps,
)
from trialwise.data.reading.congruency import read_congruency
from trialwise.data.reading.discovery import get_disk_path
from trialwise.data.reading.go_nogo import read_go_nogo
from trialwise.data.reading.options import COLUMN_OPTIONS, REPEATED_COLUMN_OPTIONS, ReadOptions
from trialwise.data.reading.outcomes import (
    ResponseColumn,
    encode_responses,
    find_default_response,
    read_response_columns,
    read_timing,
)
from trialwise.data.reading.responses import make_missing_remedy
from trialwise.data.reading.row_selection import (
    exclude_events,
    exclude_unselected_rows,
    require_columns_in_every_file,
    require_single_task,
)
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.data.reading.time_limits import find_late_responses, read_deadlines, validate_truncation
from trialwise.data.reading.trial_indexing import (
    get_subject_labels,
    index_trials,
    list_excluded_rows,
    merge_spellings,
    read_labels,
)
from trialwise.data.row_locator import RowLocator
from trialwise.data.time_limits import DEADLINE_COLUMN, GO_NOGO_LEVELS
from trialwise.data.trials import Coding, Trials
from trialwise.errors import InputError


def build_trials(rows: Rows, requested: ReadOptions) -> Trials:
    """Read `rows`, which are left unchanged. Raises `ReadError` for a fault that options resolve."""
    rows = rows.copy()
    requested = _strip_literal_quotes(rows, requested)
    rows.declare_missing(requested.missing)
    options = _apply_default_columns(rows, requested)
    subject_labels = get_subject_labels(rows, options.subject)
    _select_trials(rows, options, requested)
    frame = index_trials(rows, options.subject, options.session, options.trial, options.cue)
    frame["scored"] = ~rows.evaluate_predicate(options.ignore, "`ignore`") if options.ignore else True

    frame, coding = _add_outcomes(rows, options, frame)
    if options.congruent:
        frame["congruent"] = read_congruency(rows, options.congruent)
    if options.cue:
        frame["cue"] = merge_spellings(rows, read_labels(rows, options.cue, "`cue`"), options.cue)

    conditions = _add_conditions(rows, options.condition)
    option_columns, rewards = (
        _add_columns(rows, options.option, "`option`"),
        _add_columns(rows, options.reward, "`reward`"),
    )
    _validate_options_and_rewards(rows, option_columns, rewards, max(len(coding.levels), 2))
    choice_columns = set(rows.find_columns_in(options.choice))
    return Trials(
        frame=frame,
        table=_build_user_table(rows, options.subject),
        coding=coding,
        conditions=conditions,
        left_out=list_excluded_rows(rows, subject_labels),
        options=option_columns,
        rewards=rewards,
        notes=(*_describe_selection(options), *rows.notes),
        source_paths=tuple(
            dict.fromkeys(get_disk_path(source.path) for source in rows.sources if source.path)
        ),
        locator=RowLocator({source.name: source.numbering for source in rows.sources}),
        choice_column=choice_columns.pop() if len(choice_columns) == 1 else "",
    )


def _add_outcomes(rows: Rows, options: ReadOptions, frame: pd.DataFrame) -> tuple[pd.DataFrame, Coding]:
    """Return `frame` with the times, deadlines and responses, and their coding."""
    response_columns = read_response_columns(rows, options)
    times, is_missed = read_timing(rows, options, frame, response_columns)
    if is_missed.all():
        raise InputError(
            f"{rows.title}: no trial has a response. Check `rt`, `correct`, `choice` and `missing`."
        )
    seconds = None if times is None else np.abs(times)
    is_scored, is_late = frame["scored"].to_numpy(), np.zeros(len(frame), dtype=bool)
    columns: dict[str, Array] = {}
    if options.deadline:
        deadlines = read_deadlines(rows, options.deadline, seconds, is_scored)
        if isinstance(options.deadline, str):
            columns[DEADLINE_COLUMN] = deadlines
        if seconds is not None:
            is_late = find_late_responses(rows, seconds, deadlines, options)
            seconds, is_missed = np.where(is_late, np.nan, seconds), is_missed | is_late
    if options.rt and times is not None and seconds is not None:
        frame = frame.assign(rt=seconds)
        if options.truncate:
            validate_truncation(rows, options.rt, seconds, is_scored, options.truncate)
        if options.signed_rt:
            response_columns["choice"] = ResponseColumn("the sign", pd.Series(np.sign(times)))
    deadline = None if isinstance(options.deadline, str) else options.deadline
    if options.go_nogo:
        frame = frame.assign(missed=False, **read_go_nogo(rows, options, seconds, is_late), **columns)
        return frame, Coding("choice", GO_NOGO_LEVELS, deadline, True, options.truncate)
    codes, levels = encode_responses(rows, options, response_columns, is_missed)
    kind: Literal["accuracy", "choice"] = "choice" if "choice" in response_columns else "accuracy"
    coding = Coding(kind if response_columns else "none", tuple(levels), deadline, False, options.truncate)
    return frame.assign(missed=is_missed, **codes, **columns), coding


def _strip_literal_quotes(rows: Rows, options: ReadOptions) -> ReadOptions:
    """cmd.exe passes 'participant' with its quotes, which as an expression is one constant text."""

    def strip(text: str | None) -> str | None:
        is_quoted = text and len(text) > 2 and text[0] == text[-1] == "'"
        return text[1:-1] if text and is_quoted and rows.find_column(text[1:-1]) else text

    changes: dict[str, Any] = {name: strip(getattr(options, name)) for name in COLUMN_OPTIONS}
    if isinstance(options.deadline, str):
        changes["deadline"] = strip(options.deadline)
    changes |= {name: tuple(map(strip, getattr(options, name))) for name in REPEATED_COLUMN_OPTIONS}
    return replace(options, **changes, missing=tuple(code.strip("'") for code in options.missing))


def _apply_default_columns(rows: Rows, options: ReadOptions) -> ReadOptions:
    """Fill in the columns that their names give."""
    subject = rows.find_column(*SUBJECT_COLUMNS) if options.subject is None else options.subject
    rt = rows.find_column("rt") if options.rt is None else options.rt
    correct, choice = options.correct, options.choice
    if not (correct or choice or options.signed_rt):
        correct, choice = find_default_response(rows, options)
        choice = None if options.go_nogo else choice
        if not options.rt and all(rows.table[name].isna().all() for name in (rt, correct, choice) if name):
            rt = correct = choice = None  # a design, perhaps with empty columns for the outcomes
    limits_times = options.deadline or options.truncate or options.go_nogo
    has_outcomes = correct or choice or (options.go_nogo and options.rt is None and infer_time_columns(rows))
    if not rt and (options.signed_rt or options.rt_unit or (limits_times and has_outcomes)):
        raise InputError(f"{rows.title} has no column 'rt'. Name the response times with `rt`.")
    return replace(options, subject=subject, rt=rt, correct=correct, choice=choice)


def _select_trials(rows: Rows, options: ReadOptions, requested: ReadOptions) -> None:
    """Exclude the rows that are not trials, and check the columns that `requested` left to their names."""
    texts = {"`rt`": options.rt, "`correct`": options.correct, "`choice`": options.choice}
    outcomes = {option: text for option, text in texts.items() if text}
    exclude_unselected_rows(rows, options.where, list(outcomes.values()))
    require_columns_in_every_file(rows, outcomes, options.subject)
    if options.rt and not requested.rt:
        validate_default_time(rows, options.rt)
    if options.correct and not requested.correct:
        validate_default_score(rows, next(iter(rows.find_columns_in(options.rt)), None), options.correct)
    # In a go/no-go task, the kind of row that never has a response may be the no-go trial.
    go_columns = rows.find_columns_in(options.stimulus) if options.go_nogo else []
    exclude_events(rows, options.where, options.rt, options.correct, options.choice, go_columns)
    require_single_task(rows, options.where)
    if options.rt and (name := rows.find_column(options.rt)):
        validate_not_timestamps(rows, name)


def _add_columns(rows: Rows, texts: Sequence[str], option: str) -> tuple[str, ...]:
    """Return the names of these columns. An expression becomes a column under its own text."""
    rows.set_columns({text: rows.evaluate(text, option) for text in texts if rows.find_column(text) is None})
    return tuple(rows.find_column(text) or text for text in texts)


def _add_conditions(rows: Rows, texts: Sequence[str]) -> tuple[str, ...]:
    names = _add_columns(rows, texts, "`condition`")
    for name in names:
        if (column := rows.table[name]).dtype == object:
            merged = pd.Series(
                merge_spellings(rows, convert_to_text(column), name), column.index, dtype=object
            )
            rows.set_columns({name: merged.mask(column.isna())})
    return names


def _validate_options_and_rewards(
    rows: Rows, option_columns: tuple[str, ...], rewards: tuple[str, ...], response_count: int
) -> None:
    for option, names, counts in [
        ("`option`", option_columns, (0, response_count)),
        ("`reward`", rewards, (0, 1, response_count)),
    ]:
        if len(names) not in counts:
            alternative = ", or once for the chosen option" if 1 in counts else ""
            raise InputError(
                f"{option} names {format_values(names)}. Give it once for each of {response_count} "
                f"responses{alternative}."
            )
    for name in rewards:
        values = rows.table[name]
        if (is_text := values.notna().to_numpy() & np.isnan(convert_to_floats(values))).any():
            text = format_cell(values[is_text].iloc[0])
            remedy = format_arguments(make_missing_remedy(rows, name, text))
            raise rows.make_error(is_text, name, f"{text!r} is not a reward. Correct it, or add {remedy}.")
        if values.dtype == object:
            rows.set_columns({name: pd.Series(convert_to_floats(values), values.index)})


def _describe_selection(options: ReadOptions) -> list[str]:
    """State the user's selection of trials, which a report must give."""
    predicates = {"Rows were selected": options.where, "Responses are not scored": options.ignore}
    return [f"{action} where {predicate}." for action, predicate in predicates.items() if predicate]


def _build_user_table(rows: Rows, subject: str | None) -> pd.DataFrame:
    columns = {name: convert_to_numpy_dtype(column) for name, column in rows.table.items()}
    for name, cells in rows.cells.items():
        if isinstance(cells.dtype, pd.CategoricalDtype):  # a factor stays one, with its order of levels
            columns[name] = cells.mask(columns[name].isna()).cat.remove_unused_categories()
    if subject and (name := rows.find_column(subject)) and columns[name].hasnans:
        columns[name] = pd.Series(convert_to_text(rows.cells[name]), rows.table.index)  # the id NA
    return pd.DataFrame(columns).reset_index(drop=True)
