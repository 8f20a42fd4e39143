"""The order in which trials were run."""

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, format_cell
from trialwise.data.reading.chronology import (
    Timestamp,
    chronological_sort_key,
    find_bids_timestamp,
    find_row_timestamp,
    get_phase,
    parse_timestamp,
)
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.data.reading.software_formats import Software

# A counter that restarts more often than this is not counting within blocks: the rows are shuffled.
_MAX_RESTART_FRACTION = 0.3


def order_chronologically(rows: Rows, subjects: Array, sessions: Array | None) -> Array:
    """Return the positions that group the rows by subject, with files and sessions in time order."""
    file_ranks = _rank_files(rows, subjects) if len(rows.sources) > 1 else np.zeros(len(rows))
    if sessions is None:
        return np.lexsort((file_ranks, subjects))
    return np.lexsort((_rank_phases(rows, subjects, sessions), file_ranks, subjects))


def _rank_files(rows: Rows, subjects: Array) -> Array:
    """Rank each subject's files by their acquisition time if all have one. Otherwise the rank is 0."""
    ranks = np.zeros(len(rows))
    groups = pd.Series(subjects).groupby([subjects, rows.source_indices], sort=False).indices
    files_by_subject: dict[int, list[Array]] = {}
    for (subject, _), positions in groups.items():
        files_by_subject.setdefault(subject, []).append(positions)
    for files in files_by_subject.values():
        timestamps = [_find_timestamp(rows, positions[0]) for positions in files] if len(files) > 1 else []
        if len(known := sorted(filter(None, timestamps))) == len(files):
            for positions, timestamp in zip(files, timestamps, strict=True):
                ranks[positions] = 1 + known.index(timestamp or ())
    return ranks


def _find_timestamp(rows: Rows, position: int) -> Timestamp | None:
    source = rows.sources[rows.source_indices[position]]
    cells = {name.casefold(): format_cell(cell) for name, cell in rows.cells.iloc[position].dropna().items()}
    return (
        (find_bids_timestamp(source.path) if source.path else None)
        or find_row_timestamp(cells, is_month_first=rows.software in (Software.E_PRIME, Software.INQUISIT))
        or parse_timestamp(source.name)
    )


def _rank_phases(rows: Rows, subjects: Array, sessions: Array) -> Array:
    """Rank the sessions of the subjects whose rows begin with "post" and go on to "pre". Others rank 0."""
    codes, levels = pd.factorize(sessions)
    phases = pd.Series(np.array(list(map(get_phase, levels)), dtype=float)[codes])
    by_subject = phases.groupby(subjects)
    is_inverted = (by_subject.transform("first") > by_subject.transform("min")).to_numpy()
    if is_inverted.any() and len(rows.sources) == 1:
        rows.notes.append('Sessions named "pre" were put before those named "post".')
    return np.where(is_inverted, _rank_sessions(sessions), 0)


def _rank_sessions(sessions: Array) -> Array:
    codes, levels = pd.factorize(sessions)
    order = sorted(range(len(levels)), key=lambda code: chronological_sort_key(levels[code]))
    return np.argsort(order)[codes]


def order_by_counter(
    rows: Rows, column: str | None, subjects: Array, sessions: Array | None, cue: str | None
) -> tuple[Array, Array]:
    """Return the positions of rows that are grouped by subject in running order, and their trial numbers.

    Where the counter `column` never repeats within a session, it gives the order. Where it restarts, as in
    every block, the file's order holds and the count carries on. Skipped numbers leave gaps.
    """
    order, steps = np.arange(len(rows)), np.ones(len(rows))
    if column is not None:
        numbers = _read_counter(rows, column)
        ranks = np.zeros(len(rows), dtype=int) if sessions is None else _rank_sessions(sessions)
        if cue and _counts_within_cues(numbers, [subjects, ranks], rows.evaluate_labels(cue, "`cue`")):
            rows.notes.append(f"{column!r} counts the trials of each cue, so the rows keep their order.")
        else:
            order = _sort_by_counter(rows, numbers, subjects, ranks)
            is_same_run = (np.diff(subjects[order]) == 0) & (np.diff(ranks[order]) == 0)
            is_same_run &= np.diff(rows.source_indices[order]) == 0
            changes = np.where(is_same_run, np.diff(numbers[order]), 1)
            _validate_counter(rows, column, order, subjects[order], numbers[order], changes)
            steps[1:] = np.maximum(changes, 1)
    return order, pd.Series(steps).groupby(subjects[order]).cumsum().to_numpy()


def _read_counter(rows: Rows, column: str) -> Array:
    values = rows.evaluate(column, "`trial`")
    numbers = convert_to_floats(values)
    if (is_faulty := ~np.isfinite(numbers) | (numbers != numbers.round())).any():
        value = values[is_faulty].iloc[0]
        raise rows.make_error(
            is_faulty,
            column,
            f"{'a blank' if pd.isna(value) else repr(format_cell(value))} is not a trial number. "
            "Number every trial, leave the row out with `where`, or drop `trial`.",
        )
    return numbers


def _counts_within_cues(numbers: Array, keys: list[Array], cues: Array) -> bool:
    """Whether the counter rises by 1 within each of several interleaved cues, and so not between rows."""
    counter, cue_codes = pd.Series(numbers), pd.factorize(cues)[0]
    cue_steps, row_steps = (counter.groupby(groups).diff().dropna() for groups in ([*keys, cue_codes], keys))
    return bool((cue_steps == 1).mean() > max(0.5, (row_steps == 1).mean()) and not (cue_steps == 0).any())


def _sort_by_counter(rows: Rows, numbers: Array, subjects: Array, sessions: Array) -> Array:
    """Sort the subjects whose rows are out of order and whose numbers determine the order."""
    if (np.diff(numbers)[np.diff(subjects) == 0] > 0).all():
        return np.arange(len(rows))
    table = pd.DataFrame({"subject": subjects, "session": sessions, "number": numbers})

    def any_in_subject(flags: pd.Series) -> Array:
        return flags.groupby(subjects).transform("any").to_numpy()

    is_unsorted = any_in_subject(table.groupby(["subject", "session"])["number"].diff() < 0)
    # Numbers that continue across sessions order the sessions too; otherwise the sessions' names must.
    is_continuous = ~any_in_subject(table.duplicated(["subject", "number"]))
    is_unsorted = is_unsorted | is_continuous & any_in_subject(table.groupby("subject")["number"].diff() < 0)
    if not (is_sortable := is_unsorted & ~any_in_subject(table.duplicated())).any():
        return np.arange(len(rows))
    rows.notes.append("Rows were put in the order of their trial numbers.")
    return np.lexsort((numbers * is_sortable, sessions * (is_sortable & ~is_continuous), subjects))


def _validate_counter(
    rows: Rows, column: str, order: Array, subjects: Array, numbers: Array, changes: Array
) -> None:
    """Raise if the counter repeats or is shuffled. The arrays are in `order`."""
    restarts = pd.Series(np.append(False, changes < 0)).groupby(subjects)
    is_shuffled = (restarts.transform("mean") > _MAX_RESTART_FRACTION) & (restarts.transform("sum") > 3)
    faults = {
        "the trial number repeats. If a trial has several rows, keep one with `where`; if the rows are in "
        "running order, drop `trial`.": changes == 0,
        "trial numbers both repeat and are out of order. Name the column in which they restart with "
        "`session`, or put the rows in running order.": (changes < 0) & is_shuffled.to_numpy()[1:],
    }
    for message, is_faulty in faults.items():
        if is_faulty.any():
            remedies = []
            if grouping := _find_counted_column(rows, order, subjects, numbers):
                remedies = [{"trial": None}]
                message = (
                    f"it counts the trials within each value of {grouping!r}, and so does not give their "
                    f"order. Drop `trial`, or add {format_arguments({'cue': grouping})} if that is a cue."
                )
            raise rows.make_error(
                np.isin(np.arange(len(order)), order[1:][is_faulty]), column, message, *remedies
            )
    if (changes < 0).any():
        rows.notes.append("Trial numbers restart; the count carries on in the order of the rows.")


def _find_counted_column(rows: Rows, order: Array, subjects: Array, numbers: Array) -> str | None:
    for name, values in rows.table.iloc[order].items():
        if 1 < values.nunique() <= len(rows) / 3 and _counts_within_cues(
            numbers, [subjects], values.to_numpy()
        ):
            return name
    return None
