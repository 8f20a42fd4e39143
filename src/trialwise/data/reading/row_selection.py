"""Excluding the rows that are not trials."""

import numpy as np
import pandas as pd

from trialwise.data.cells import (
    MISSING_MARKERS,
    convert_to_text,
    format_cell,
    format_values,
    infer_column_type,
)
from trialwise.data.expressions import find_column, format_column, format_membership
from trialwise.data.reading.annotation_rows import find_footers
from trialwise.data.reading.errors import ReadError
from trialwise.data.reading.row_filters import find_event_filter, find_unscored_trials, get_software_filter
from trialwise.data.reading.rows import FOOTER_REASON, Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.data.reading.software_formats import LOGS_INSTRUCTIONS, RUN_COLUMN, Software
from trialwise.errors import InputError


def exclude_unselected_rows(rows: Rows, where: str | None, outcomes: list[str]) -> None:
    """Exclude blank rows, footers, and the rows that fail `where`. `outcomes` name the time and response."""
    is_blank = rows.find_blank_rows()
    # In a table of nothing but times and responses, a blank row between trials is a missed trial.
    if outcomes and not set(rows.table) - set(map(rows.find_column, outcomes)):
        positions = np.arange(len(rows))
        last_filled = (
            pd.Series(np.where(is_blank, -1, positions)).groupby(rows.source_indices).transform("max")
        )
        is_blank &= (positions > last_filled.to_numpy()) & rows.has_files
    rows.exclude(is_blank, "blank row")
    if outcomes:
        includes_notes = rows.software not in LOGS_INSTRUCTIONS
        rows.exclude(find_footers(rows.cells, rows.source_indices, includes_notes), FOOTER_REASON)
    if where:
        rows.exclude(~rows.evaluate_predicate(where, "`where`"), "not selected by --where")
    _require_rows(rows, where)


def _require_rows(rows: Rows, where: str | None) -> None:
    if not len(rows):
        cause = f"no row satisfies `where={where!r}`" if where else "no row holds a trial"
        raise InputError(f"{rows.title}: {cause}. Run `trialwise check` without options to see the columns.")


def require_columns_in_every_file(rows: Rows, outcomes: dict[str, str], subject: str | None) -> None:
    """Otherwise a file that lacks a column would be read as missed trials. `outcomes` are by option."""
    sources = [rows.sources[index] for index in np.unique(rows.source_indices)]
    outcome_columns = [name for text in outcomes.values() for name in rows.find_columns_in(text)]
    for option, text in {**outcomes, "`subject`": subject}.items():
        for name in rows.find_columns_in(text):
            incomplete_sources = [
                source for source in sources if find_column(source.cells.columns, name) is None
            ]
            if not incomplete_sources or (
                name == RUN_COLUMN and len(incomplete_sources) == len(sources)
            ):  # added by reading
                continue
            remedy = {
                "where": format_membership(
                    "file", [source.name for source in incomplete_sources], negate=True
                )
            }
            # A file without any outcome is a questionnaire, a summary, or a session that was aborted.
            has_trials = any(
                find_column(source.cells.columns, column)
                for source in incomplete_sources
                for column in outcome_columns
            )
            raise ReadError(
                f"{incomplete_sources[0].title}, {option}: there is no column {name!r}, though other files "
                f"have one. Rename the column, or leave such files out with {format_arguments(remedy)}.",
                *([] if has_trials or not outcomes else [remedy]),
            )


def exclude_events(
    rows: Rows,
    where: str | None,
    rt: str | None,
    correct: str | None,
    choice: str | None,
    go_columns: list[str],
) -> None:
    """Exclude the instructions of known software. Raise if other events remain among the trials.

    The levels of `go_columns` are kinds of trial, even if they never have a response.
    """
    if rows.software in LOGS_INSTRUCTIONS and (rt or correct or choice):
        _exclude_instructions(rows, where, rt, correct, choice)
        _require_rows(rows, where)
    if rows.software is Software.E_PRIME and rt and (name := rows.find_column(rt)):
        # A missed trial has the time 0. The cells are blank if the object did not run.
        columns = rows.cells[[name, *rows.find_columns_in(correct or choice)]].items()
        is_blank = np.all([infer_column_type(column).isna() for _, column in columns], axis=0)
        rows.exclude(is_blank, f"not a trial: E-Prime wrote no {name}")
        _require_rows(rows, where)
    events = find_event_filter(rows, rt, correct, choice) if rt or correct or choice else None
    if events and events.column not in [*rows.find_columns_in(where), *go_columns]:
        remedy = {"where": events.condition}
        raise rows.make_error(
            events.is_event,
            events.column,
            "this row logs an event, such as a fixation, and not a trial. Select the trials with "
            f"{format_arguments(remedy)}, or with another `where` on this column.",
            remedy,
        )


def require_single_task(rows: Rows, where: str | None) -> None:
    """Gorilla's download holds every task of an experiment, under the same column names."""
    name = rows.find_column("Task Name") if rows.software is Software.GORILLA else None
    if name and name not in rows.find_columns_in(where) and rows.table[name].nunique() > 1:
        tasks = list(map(format_cell, rows.table[name].value_counts().index))
        conditions = [f"present({format_column(name)})", *(format_membership(name, [task]) for task in tasks)]
        remedies = [{"where": condition} for condition in conditions]
        raise ReadError(
            f"{rows.title} holds the tasks {format_values(tasks)}. Select one, as in "
            f"{format_arguments(remedies[1])}, or join them with {format_arguments(remedies[0])}.",
            *remedies,
        )


def _exclude_instructions(
    rows: Rows, where: str | None, rt: str | None, correct: str | None, choice: str | None
) -> None:
    # `task == 'response'` says which rows are trials. `phase != 'practice'` lets instructions through.
    is_selective = where and not rows.accepts_blank_row(where)
    if correct and (name := rows.find_column(correct)):
        # A missed trial is scored as an error, so a row without a score is something else.
        if is_selective and rows.software is not Software.PSYCHOPY:
            return
        is_unscored = np.isin(convert_to_text(rows.cells[name]), list(MISSING_MARKERS))
        is_missed, condition = find_unscored_trials(rows, ~is_unscored)
        if is_missed.any() and rows.software is not Software.PSYCHOPY:
            raise rows.make_error(
                is_missed,
                name,
                "there is no score and no response, though the row looks like a trial. To keep such rows as "
                f"missed trials, use {format_arguments({'where': condition})}; to leave them out, use "
                f"{format_arguments({'where': f'present({format_column(name)})'})}.",
                {"where": condition},
            )
        rows.exclude(is_unscored, f"not a trial: {rows.software} wrote no {name}")
    elif not is_selective:
        outcome = correct or choice or rt or ""
        if (is_blank := rows.evaluate(outcome, "the response").isna().to_numpy()).any():
            condition = get_software_filter(rows, rt, correct, choice)
            raise rows.make_error(
                is_blank,
                outcome,
                f"there is no response, and {rows.software} logs instructions as it logs missed trials. Say "
                "which rows are trials with `where`.",
                *([{"where": condition}] if condition else []),
            )
