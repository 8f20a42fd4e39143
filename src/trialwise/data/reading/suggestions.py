"""Options that read a file. Each suggestion has been tried; `read` shows them and never acts on one."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from trialwise.data.reading import column_names as names
from trialwise.data.reading.assembly import build_trials
from trialwise.data.reading.column_roles import (
    count_subjects_per_file,
    find_subject_columns,
    infer_responses,
    infer_time_columns,
)
from trialwise.data.reading.errors import Options, ReadError
from trialwise.data.reading.options import merge_options, parse_options
from trialwise.data.reading.responses import get_levels
from trialwise.data.reading.row_filters import find_event_filter, get_practice_filters, get_software_filter
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.shell import format_arguments
from trialwise.data.trials import Trials
from trialwise.errors import InputError

_MAX_SUGGESTIONS = 4
_MAX_REMEDY_DEPTH = 10


@dataclass(frozen=True)
class Suggestion:
    """`options` read the data as `trials`."""

    options: Options
    trials: Trials


def find_solutions(rows: Rows, options: Options, error: ReadError) -> list[Options]:
    """Return complete options that resolve `error`, which `options` raised, and every fault behind it."""
    solutions = []
    for solution in islice(_apply_remedies(rows, options, error, _MAX_REMEDY_DEPTH, []), _MAX_SUGGESTIONS):
        # A model would next ask for the time or the response that no option names.
        unnamed = _guess_unnamed_outcomes(rows, solution)
        completed = _try_options(rows, unnamed | solution.options, _MAX_REMEDY_DEPTH, []) if unnamed else ()
        solutions += [candidate.options for candidate in islice(completed, _MAX_SUGGESTIONS)] or [
            solution.options
        ]
    return solutions


def _guess_unnamed_outcomes(rows: Rows, solution: Suggestion) -> Options:
    options: Options = {}
    rt = next(iter(rows.find_columns_in(solution.options.get("rt", "rt"))), None)
    if (
        "rt" not in solution.trials
        and "rt" not in solution.options
        and len(times := infer_time_columns(rows)) == 1
    ):
        options["rt"] = rt = times[0]
    if solution.trials.coding.kind == "none" and len(responses := infer_responses(rows, rt)) == 1:
        options |= responses[0].options
    return options


def suggest_options(rows: Rows) -> list[Suggestion]:
    """Return each plausible reading of `rows`. Raises `InputError` if no options read them."""
    errors: list[InputError] = []
    guesses = list(islice(_guess_options(rows), _MAX_SUGGESTIONS))
    solutions = (
        solution for guess in guesses for solution in _try_options(rows, guess, _MAX_REMEDY_DEPTH, errors)
    )
    suggestions = {
        format_arguments(solution.options): solution for solution in islice(solutions, _MAX_SUGGESTIONS)
    }
    if not suggestions:
        if guesses[0]:
            errors[-1].add_note(f"The columns were guessed as {format_arguments(guesses[0])}.")
        raise errors[-1]
    return list(suggestions.values())


def _try_options(rows: Rows, options: Options, depth: int, errors: list[InputError]) -> Iterator[Suggestion]:
    """Yield `options` if they read the rows, or else each way to complete them. Faults go into `errors`."""
    try:
        trials = build_trials(rows, parse_options(options))
    except InputError as error:
        errors.append(error)
        yield from _apply_remedies(rows, options, error, depth, errors)
    else:
        yield Suggestion(options, trials)


def _apply_remedies(
    rows: Rows, options: Options, error: InputError, depth: int, errors: list[InputError]
) -> Iterator[Suggestion]:
    for remedy in error.remedies if isinstance(error, ReadError) and depth else ():
        if (merged := merge_options(options, remedy)) != options:
            yield from _try_options(rows, merged, depth - 1, errors)


def _guess_options(rows: Rows) -> Iterator[Options]:
    """Yield the columns and the row filter of each plausible reading, without those that are defaults."""
    time_columns: list[str | None] = [*infer_time_columns(rows)]
    for rt in time_columns or [None]:
        for response in [response.options for response in infer_responses(rows, rt)] or [{}]:
            trial_rows, where = _select_trial_rows(rows, rt, response)
            # Instructions add their own keys to the choices.
            if len(trial_rows) < len(rows) and "correct" not in response:
                response = next(
                    (candidate.options for candidate in infer_responses(trial_rows, rt)), response
                )
            options = {"subject": _guess_subject(rows, trial_rows), "rt": rt, **response, "where": where}
            if "choice" in response and not rt:
                options["reward"] = _guess_reward(trial_rows, response["choice"])
            is_choice_default = "upper" not in options and not rows.find_column("correct")
            defaults = ("rt", "correct", "choice") if is_choice_default else ("rt", "correct")
            options = {
                name: value
                for name, value in options.items()
                if value and not (name in defaults and value.casefold() == name)
            }
            if (
                options
                and (session := rows.find_column("session"))
                and trial_rows.table[session].nunique() > 1
            ):
                options["session"] = session
            yield options


def _select_trial_rows(rows: Rows, rt: str | None, response: Options) -> tuple[Rows, str]:
    """Return the rows that are neither instructions, other events nor practice, and their condition."""
    outcomes = rt, response.get("correct"), response.get("choice")
    condition = get_software_filter(rows, *outcomes)
    if not condition and (events := find_event_filter(rows, *outcomes)):
        condition = events.condition
    terms, selected = [], rows.copy()
    if condition:
        terms.append(condition)
        selected.exclude(~selected.evaluate_predicate(condition, "`where`"), "not a trial")
    # Several columns may mark the same practice trials.
    for term in get_practice_filters(selected.table):
        if (is_kept := selected.evaluate_predicate(term, "`where`")).any() and not is_kept.all():
            terms.append(term)
            selected.exclude(~is_kept, "practice")
    return selected, " and ".join(terms)


def _guess_subject(rows: Rows, trial_rows: Rows) -> str | None:
    if not len(trial_rows) or rows.find_column(*names.SUBJECT_COLUMNS):
        return None
    min_count = min(len(set(trial_rows.source_indices)), 2)
    for name in find_subject_columns(trial_rows):
        # A value on a few rows only was typed into a form, and is not recorded with each trial.
        column = trial_rows.table[name]
        is_filled = column.count() > len(column) / 2
        if is_filled and column.nunique() >= min_count and count_subjects_per_file(rows, name):
            return name
    return None


def _guess_reward(rows: Rows, choice: str) -> str | None:
    choices = get_levels(rows.table[choice])
    for name, column in rows.table.items():
        if names.has_role(name, names.REWARD) and column.dtype != object and column.count():
            # An outcome with the levels of the choices is the event that they predict.
            is_stimulus = names.has_role(name, "outcome") and get_levels(column) == choices
            if not is_stimulus:
                return name
    return None
