"""`trialwise check`. It prints plain text, so that commands can be copied and labels are never markup."""

from typing import TYPE_CHECKING

import typer

from trialwise.cli.columns import DataSource, add_source_options, describe_size, format_flag
from trialwise.cli.messages import print_message
from trialwise.errors import InputError

if TYPE_CHECKING:
    from trialwise.data.trials import Trials

# These change the interpretation of values, so the user must confirm them.
_VALUE_OPTIONS = {"missing", "signed_rt", "ignore", "deadline"}
_MAX_LISTED_COLUMNS = 200
_MAX_RESPONSE_SUGGESTIONS = 8


@add_source_options
def check(source: DataSource) -> None:
    """Show what was read, and fit nothing. With no column options, suggest them."""
    from trialwise.data.coding_summary import describe_coding
    from trialwise.data.diagnostics import describe_excluded_rows, list_warning_messages, summarize_subjects

    trials = (
        source.read_trials() if source.options.keys() - {"table"} else _read_with_suggested_options(source)
    )
    summary = summarize_subjects(trials)
    typer.echo(describe_size(trials))
    print_message(describe_coding(trials, left_out=False) + "\n")
    titles = {name: f"{name} (s)" for name in ("fastest", "median", "slowest")}
    table = summary.rename(columns=titles).reset_index()
    typer.echo(table.to_string(index=False, float_format="{:.3f}".format, na_rep="-"))
    if len(trials.left_out):
        typer.echo(f"\nRows left out: {len(trials.left_out):,}. Each file's data rows count from 0.")
        print_message("\n".join(f"  {line}" for line in describe_excluded_rows(trials)))
    if trials.coding.kind == "none" and "rt" in trials:
        typer.echo(_format_response_suggestions(trials))
    for warning in list_warning_messages(trials):
        print_message(f"\nWarning: {warning}")


def _read_with_suggested_options(source: DataSource) -> Trials:
    from trialwise.data.cells import format_values
    from trialwise.data.reading.rows import Rows
    from trialwise.data.reading.suggestions import suggest_options

    rows = Rows(source.paths, source.options.get("table", ()))
    encodings = " and ".join(sorted({table.encoding for table in rows.sources} - {""}))
    heading = f"Columns (read as {encodings})" if encodings else "Columns"
    typer.echo(f"{heading}: {format_values(rows.table.columns, _MAX_LISTED_COLUMNS)}\n")
    suggestions = suggest_options(rows)
    solutions = [source.options | suggestion.options for suggestion in suggestions]
    if len(solutions) > 1:
        differing = [
            name
            for name in {**solutions[0], **solutions[1]}
            if solutions[0].get(name) != solutions[1].get(name)
        ]
        raise InputError(
            f"{rows.title} does not determine {' and '.join(map(format_flag, differing))}. "
            + source.describe_solutions(solutions)
        )
    (suggestion,) = suggestions
    if suggestion.options and suggestion.options.keys() <= _VALUE_OPTIONS:
        return source.read_trials()  # raises, with the cause and the command
    if suggestion.options:
        typer.echo("These options are guessed from the columns. Check them, and give them to `fit` too:\n")
        typer.echo(f"  {source.format_check_command(solutions[0])}\n")
    return suggestion.trials


def _format_response_suggestions(trials: Trials) -> str:
    from trialwise.data.expressions import format_membership
    from trialwise.data.reading.responses import get_levels
    from trialwise.data.reading.shell import format_options

    lines = [
        "  or  ".join(
            format_options({"correct": format_membership(name, [level])}) for level in get_levels(column)
        )
        for name, column in trials.table.items()
        if column.nunique() == 2 and column.groupby(trials["subject"]).nunique().max() == 2
    ]
    if not lines:
        return "\nName the responses with --correct or --choice."
    return "\n  ".join(
        [
            "\nIf a column holds the responses, say which value is the correct one.",
            *lines[:_MAX_RESPONSE_SUGGESTIONS],
        ]
    )
