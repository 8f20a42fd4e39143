"""From a lab's files to `Trials`."""

from collections.abc import Sequence
from typing import Any

from trialwise.data.reading.assembly import build_trials
from trialwise.data.reading.errors import ReadError
from trialwise.data.reading.options import parse_options
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.suggestions import find_solutions
from trialwise.data.trials import Trials


def read(
    source: Any,
    *,
    subject: str | None = None,
    rt: str | None = None,
    correct: str | None = None,
    choice: str | None = None,
    upper: str | float | None = None,
    signed_rt: bool = False,
    stimulus: str | None = None,
    congruent: str | None = None,
    cue: str | None = None,
    option: str | Sequence[str] = (),
    reward: str | Sequence[str] = (),
    session: str | None = None,
    trial: str | None = None,
    condition: str | Sequence[str] = (),
    rt_unit: str | None = None,
    missing: str | float | Sequence[str | float] = (),
    missed: str | None = None,
    deadline: float | str | None = None,
    go_nogo: bool = False,
    truncate: tuple[float, float] | str | None = None,
    where: str | None = None,
    ignore: str | None = None,
    table: str | Sequence[str] = (),
) -> Trials:
    """Read trials from files or a data frame.

    An argument that names a column may also be an expression over columns (see docs/data.md). Columns named
    subject, rt, correct, choice or stimulus need no argument, and "" disables such a default.

    Parameters
    ----------
    source
        A file, a directory, a list of them, or a pandas or Polars frame.
    subject
        The column that identifies the subject. Without one, each file is a subject.
    rt
        The column of response times.
    correct, choice
        The column of correctness, or of responses.
    upper
        The value of `choice` that is the upper bound.
    signed_rt
        Whether the sign of `rt` is the response.
    stimulus
        The column with the correct response.
    congruent
        The column that is true on the congruent trials of a conflict task. A blank is neutral.
    cue
        The column that identifies the cue or context, for learners.
    option
        For each response, the column that identifies its option.
    reward
        The column with the chosen option's reward, or one column for each response.
    session
        The column that identifies the session.
    trial
        The trial counter, which gives the order and the gaps.
    condition
        The columns by which summaries and figures are grouped.
    rt_unit
        "s" or "ms". By default it is inferred from the median time.
    missing
        Codes for a missing value, each as CODE for all columns or "COLUMN=CODE" for one.
    missed
        A predicate for the trials without a response. "" disables their detection.
    deadline
        The response deadline in seconds, or a column of deadlines. Later responses count as missed.
    go_nogo
        Whether a trial without a time is a withheld response. `stimulus` is then true on go trials.
    truncate
        The range (low, high) in seconds outside which response times were removed from the data.
    where
        A predicate for the rows that are trials.
    ignore
        A predicate for the trials that remain in the sequence but are not scored.
    table
        The sheets or data frames to read, in files that hold several.

    Returns
    -------
    Trials

    Raises
    ------
    InputError
        If the data are invalid or ambiguous. If further arguments would read them, a note on the error
        gives them all.
    """
    given = locals()
    defaults = read.__kwdefaults__ or {}
    arguments = {name: given[name] for name, default in defaults.items() if given[name] is not default}
    options = parse_options(arguments)
    rows = Rows(source, options.table)
    try:
        return build_trials(rows, options)
    except ReadError as error:
        error.solutions = find_solutions(rows, arguments, error)
        for solution in error.solutions:
            text = ", ".join(f"{name}={value!r}" for name, value in solution.items())
            error.add_note(f"These arguments read the data: {text}")
        raise
