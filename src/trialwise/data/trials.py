"""The trials that every model is fitted to."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import format_values
from trialwise.data.row_locator import RowLocator
from trialwise.notebook_html import MAX_COLUMNS, MAX_ROWS, Table, format_count, render_html


@dataclass(frozen=True)
class Coding:
    """The numeric coding of responses.

    Attributes
    ----------
    kind
        "accuracy" for a column of correctness, "choice" for a column of responses, and otherwise "none".
    levels
        `levels[k]` labels code k of `choice` and of `stimulus`. Of two levels, code 1 is the upper bound.
    deadline
        The response deadline in seconds, at which missed trials are censored, if all trials share one.
    go_nogo
        Whether a trial without a time is a withheld response, with the `choice` 0.
    truncation
        The range in seconds outside which response times were removed from the data.
    """

    kind: Literal["accuracy", "choice", "none"] = "accuracy"
    levels: tuple[str, ...] = ()
    deadline: float | None = None
    go_nogo: bool = False
    truncation: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Trials:
    """The trials of one or more subjects, each subject's in the order in which they were run.

    `trials[name]` is a column of `frame` as a (trial,) array, and `name in trials` tests for one.

    Attributes
    ----------
    frame
        The coded columns, with the index 0, 1, 2, ... It always has:

        - `subject` (text), `row` (the input's data row, from 0) and `trial` (from 1 within a subject,
          increasing; a gap means that trials took place and are not in the table);
        - `scored` (False where the user asked to ignore the response);
        - `missed` (True where no response was given; `rt`, `correct` and `choice` are NaN there).

        If the data have them, it also has:

        - `rt` in seconds, `correct` (1.0 or 0.0), `choice` and `stimulus` (codes of `coding.levels`, as
          floats). With two levels, any two of the last three give the third;
        - `congruent`: 1.0, 0.0, or NaN on neutral trials;
        - `deadline` in seconds, if it was given as a column; infinite where there is none;
        - `cue`, `session` and `file` (text).
    table
        The user's columns for the same rows, for formulas and conditions.
    coding
        The meaning of the codes in `frame`.
    conditions
        The columns of `table` by which summaries and figures are grouped.
    left_out
        The input's excluded rows, in the columns `row` and `reason`, and `subject` and `file` where they are
        known. `row` counts within each file.
    options
        The columns of `table` that identify the option offered for each response. Of two responses the
        correct or upper one (code 1) comes first; more follow the order of `coding.levels`.
    rewards
        One column of `table` with the chosen option's reward, or one for each response as in `options`.
    notes
        Descriptions of the conversions made in reading, such as a change of unit.
    choice_column
        The column of `table` that the choices were read from, if there is exactly one.
    source_paths
        The absolute paths of the input files, which no output may replace. They are not stored with a fit.
    locator
        Maps a row to its line in the file, for messages.
    """

    frame: pd.DataFrame
    table: pd.DataFrame
    coding: Coding = Coding()
    conditions: tuple[str, ...] = ()
    left_out: pd.DataFrame = field(default_factory=lambda: pd.DataFrame({"row": [], "reason": []}))
    options: tuple[str, ...] = ()
    rewards: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    choice_column: str = ""
    source_paths: tuple[str, ...] = ()
    locator: RowLocator = field(default_factory=RowLocator, repr=False)

    def __getstate__(self) -> dict[str, object]:
        # A subject's task must not carry the line numbers of the whole study to its worker.
        return vars(self) | {"locator": self.locator.select_rows(self.frame)}

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, column: str) -> bool:
        return column in self.frame

    def __getitem__(self, column: str) -> Array:
        return self.frame[column].to_numpy()

    def _repr_html_(self) -> str:
        subjects = self.subjects
        responses = "No responses were read."
        if self.coding.kind != "none":
            levels = f": {format_values(self.coding.levels)}" if self.coding.kind == "choice" else ""
            responses = f"Responses are coded by {self.coding.kind}{levels}."
        blocks: list[str | Table] = [
            " ".join([responses, *self.notes]),
            f"Rows left out: {len(self.left_out):,}." if len(self.left_out) else "",
            f"Columns: {format_values(self.table.columns, 2 * MAX_COLUMNS)}.",
            Table("Subjects", _summarize_subjects(self.frame, subjects[:MAX_ROWS]), len(subjects)),
        ]
        title = f"{format_count(len(self), 'trial')} of {format_count(len(subjects), 'subject')}"
        return render_html(title, blocks)

    @property
    def subjects(self) -> list[str]:
        """Subjects in order of first appearance."""
        return list(self.frame["subject"].unique())

    def take(self, indices: Array) -> Trials:
        """Return the trials at `indices`, without `left_out` rows or `source_paths`."""
        return replace(
            self,
            frame=self.frame.iloc[indices].reset_index(drop=True),
            table=self.table.iloc[indices].reset_index(drop=True),
            left_out=self.left_out.iloc[:0],
            source_paths=(),
        )

    def by_subject(self) -> Iterator[tuple[str, Trials]]:
        """Yield each subject's id and trials, in order of first appearance."""
        indices = self.frame.groupby("subject", sort=False).indices
        for subject in self.subjects:
            yield subject, self.take(indices[subject])

    def session_starts(self) -> Array:
        """Return one subject's (trial,) mask of the first trial of every session but the first."""
        starts = np.zeros(len(self), dtype=bool)
        if "session" in self:
            starts[1:] = self["session"][1:] != self["session"][:-1]
        return starts


def _summarize_subjects(frame: pd.DataFrame, subjects: list[str]) -> pd.DataFrame:
    """Return the counts of each of `subjects`, and the accuracy and median time of their scored trials."""
    frame = frame[frame["subject"].isin(subjects)]
    groups = frame.groupby("subject", sort=False)
    table = groups.agg(trials=("trial", "size"), scored=("scored", "sum"), missed=("missed", "sum"))
    scored_groups = frame[frame["scored"]].groupby("subject", sort=False)
    if "correct" in frame:
        table["accuracy"] = scored_groups["correct"].mean()
    if "rt" in frame:
        table["median rt (s)"] = scored_groups["rt"].median()
    return table.reset_index()


def count_input_rows(trials: Trials) -> dict[str, int]:
    """Return the number of data rows of each input file, or under "" of the only table."""
    parts = [rows.reindex(columns=["file", "row"], fill_value="") for rows in (trials.frame, trials.left_out)]
    last_rows = pd.concat([rows for rows in parts if len(rows)]).groupby("file", sort=False)["row"].max()
    return {str(file): int(row) + 1 for file, row in last_rows.items()}
