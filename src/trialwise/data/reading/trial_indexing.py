"""Each trial's subject, session and index."""

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data import limits
from trialwise.data.cells import format_values, unify_letter_case
from trialwise.data.reading.column_roles import (
    count_subjects_per_file,
    find_ambiguous_grouping,
    find_counter_grouping,
    find_subject_columns,
)
from trialwise.data.reading.errors import ReadError
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.data.reading.trial_order import order_by_counter, order_chronologically
from trialwise.errors import InputError


def read_labels(rows: Rows, text: str, option: str) -> Array:
    """Return the labels that `option` names. Raises if one is blank."""
    labels = rows.evaluate_labels(text, option)
    if (is_blank := labels == "").any():
        raise rows.make_error(
            is_blank, text, f"{option} is blank. Fill it in, or leave the row out with `where`."
        )
    return labels


def merge_spellings(rows: Rows, labels: Array, column: str) -> Array:
    """Return the labels with Easy and easy as one level."""
    merged = unify_letter_case(labels)
    if (is_changed := merged != labels).any():
        index = is_changed.argmax()
        rows.notes.append(f"In {column!r} letter case is ignored: {labels[index]!r} is {merged[index]!r}.")
    return merged


def get_subject_labels(rows: Rows, subject: str | None) -> pd.Series:
    """Return each row's subject, blank or not, for the list of excluded rows."""
    labels = rows.evaluate_labels(subject, "`subject`") if subject else rows.get_source_attribute("subject")
    return pd.Series(labels, rows.table.index, dtype=object)


def _validate_subjects_from_files(rows: Rows) -> None:
    """Raise if a column groups the rows into other subjects than the files do."""
    file_count = len({rows.sources[index].subject for index in np.unique(rows.source_indices)})
    for name in find_subject_columns(rows):
        remedy = {"subject": name}
        if (count := count_subjects_per_file(rows, name)) > 1:
            raise ReadError(
                f"{rows.title}: column {name!r} seems to identify {count} subjects. Add "
                f"{format_arguments(remedy)}, or `subject=''` if each file holds one subject.",
                remedy,
            )
        if count == 1 and 1 < (count := rows.table[name].nunique()) < file_count:
            raise ReadError(
                f"{rows.title}: column {name!r} identifies {count} subjects in {file_count} files. Add "
                f"{format_arguments(remedy)} to join each subject's files, or `subject=''` if each file is "
                "another subject.",
                remedy,
            )


def _validate_single_subject(rows: Rows) -> None:
    if len(rows.sources) > 1 or find_subject_columns(rows):
        return
    if name := find_counter_grouping(rows):
        reason = "the trials are numbered within each value"
    elif name := find_ambiguous_grouping(rows):
        reason = "the rows are grouped by the values"
    else:
        return
    raise ReadError(
        f"{rows.title}: {reason} of column {name!r}. If it identifies subjects, add "
        f"{format_arguments({'subject': name})}; if the file holds one subject, add `subject=''`.",
        {"subject": name},
        {"subject": ""},
    )


def index_trials(
    rows: Rows, subject: str | None, session: str | None, trial: str | None, cue: str | None
) -> pd.DataFrame:
    """Put `rows` in running order, and return each one's subject, row, trial number, session and file."""
    if subject is None:
        _validate_subjects_from_files(rows)
        _validate_single_subject(rows)
    subjects = read_labels(rows, subject, "`subject`") if subject else rows.get_source_attribute("subject")
    codes, subject_names = pd.factorize(subjects)
    if len(subject_names) > limits.MAX_SUBJECTS:
        raise InputError(
            f"{rows.title} has {len(subject_names):,} subjects, and the limit is {limits.MAX_SUBJECTS:,}. "
            "Check `subject`, or split the study."
        )
    sessions = merge_spellings(rows, read_labels(rows, session, "`session`"), session) if session else None
    order = order_chronologically(rows, codes, sessions)
    rows.select(order)
    codes, sessions = codes[order], None if sessions is None else sessions[order]
    order, numbers = order_by_counter(rows, trial, codes, sessions, cue)
    rows.select(order)
    codes = codes[order]
    if numbers.max() > limits.MAX_TRIALS:
        raise InputError(
            f"{rows.title}: subject {subject_names[codes[numbers.argmax()]]} has {numbers.max():,.0f} "
            f"trials, gaps included, and the limit is {limits.MAX_TRIALS:,}. Check `subject` and `trial`."
        )
    frame = pd.DataFrame(
        {"subject": subject_names[codes], "row": rows.row_indices, "trial": numbers.astype(int)}
    )
    if sessions is not None:
        frame["session"] = sessions[order]
    if rows.has_files:
        frame["file"] = rows.get_source_attribute("name")
    if len(rows.sources) > 1:
        file_counts = pd.Series(rows.source_indices).groupby(codes).nunique().to_numpy()
        if len(joined := subject_names[file_counts > 1]):
            files = frame.loc[frame["subject"] == joined[0], "file"].unique()
            rows.notes.append(
                f"Subjects whose trials come from several files: {format_values(joined)}. "
                f"The order for {joined[0]} is {', '.join(files[:8])}{', ...' if len(files) > 8 else ''}."
            )
    return frame


def list_excluded_rows(rows: Rows, subject_labels: pd.Series) -> pd.DataFrame:
    indices = np.flatnonzero(rows.exclusion_reasons != "")
    excluded = pd.DataFrame(
        {"row": rows.input_row_indices[indices], "reason": rows.exclusion_reasons[indices]}
    )
    excluded["subject"] = subject_labels.reindex(indices, fill_value="").to_numpy()
    if rows.has_files:
        file_names = np.array([source.name for source in rows.sources])
        excluded["file"] = file_names[rows.input_source_indices[indices]]
    return excluded
