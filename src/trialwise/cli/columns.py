"""The DATA argument and the column options, which every command that reads trials shares."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trialwise.errors import InputError

if TYPE_CHECKING:
    from trialwise.data.trials import Trials

type Command = Callable[..., None]

# The type, metavar and help of each option. Each name is also an argument of `read`.
_COLUMN_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "subject": (str, "COLUMN", "The subject ID. Default: the column subject, or else the file's name."),
    "rt": (str, "COLUMN", "The response time."),
    "correct": (str, "COLUMN", "Whether the response was correct: 1/0, true/false or correct/error."),
    "choice": (str, "COLUMN", "The response given."),
    "upper": (str, "LEVEL", "Which of two responses is the upper bound."),
    "signed_rt": (bool, None, "The sign of the time is the response; positive is the upper bound."),
    "stimulus": (str, "COLUMN", "The correct response, or true where that is the upper one."),
    "congruent": (str, "COLUMN", "Whether the trial is congruent, in a conflict task. A blank is neutral."),
    "cue": (str, "COLUMN", "A cue; each has its own sequence of outcomes."),
    "option": (list[str], "COLUMN", "An offered option. Repeat for each response, correct or upper first."),
    "reward": (list[str], "COLUMN", "The chosen option's reward; or repeat it, in the order of --option."),
    "session": (str, "COLUMN", "The session. Paths may restart where it changes."),
    "trial": (str, "COLUMN", "A trial counter, which gives the order and shows gaps."),
    "condition": (list[str], "COLUMN", "Labels summaries and figures. May be repeated."),
    "rt_unit": (str, "s|ms", "The unit of the times. Default: inferred from their size."),
    "missing": (
        list[str],
        "CODE",
        "A code for no value: -1 in all columns, or rt=-1 in one. May be repeated.",
    ),
    "missed": (str, "EXPRESSION", "Trials that had no response, whatever time or score they were given."),
    "deadline": (str, "SECONDS|COLUMN", "The response deadline, which missed trials exceeded."),
    "go_nogo": (bool, None, "A trial with no time is a withheld response; --stimulus is true on go trials."),
    "truncate": (str, "LOW,HIGH", "Times outside this range, in seconds, were removed from the file."),
    "where": (str, "EXPRESSION", "Which rows are trials."),
    "ignore": (str, "EXPRESSION", "Trials that keep their index and their feedback, but are not scored."),
    "table": (list[str], "NAME", "The sheet or data frame to read, if a file has several. May be repeated."),
}
COLUMNS_HELP = (
    "DATA is one or more files of trials, or a directory. A COLUMN is a name, or an expression such as "
    '"not error". Columns named subject, rt, correct, choice or stimulus need no option.'
)


def format_flag(name: str) -> str:
    """Return the flag of the `read` argument `name`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class DataSource:
    """The files that the user named, and the column options that they gave."""

    paths: list[Path]
    options: dict[str, Any]

    def read_trials(self) -> Trials:
        """Read the trials. An error gives the whole command that would read them, if there is one."""
        from trialwise.data.read import read
        from trialwise.data.reading.errors import ReadError

        try:
            return read(self.paths, **self.options)
        except ReadError as error:
            if not error.solutions:
                raise
            raise InputError(f"{error}\n\n{self.describe_solutions(error.solutions)}") from None

    def format_check_command(self, options: dict[str, Any]) -> str:
        """Return the shell command that reads the files with the `read` arguments `options`."""
        from trialwise.data.reading.shell import format_options, quote_argument

        paths = [quote_argument(path.as_posix()) for path in self.paths]
        return " ".join(["trialwise", "check", *paths, format_options(options)]).rstrip()

    def describe_solutions(self, solutions: list[dict[str, Any]]) -> str:
        """Return a heading and one command for each set of `read` arguments in `solutions`."""
        if len(solutions) == 1:
            heading = "This command reads the data. If its options are right, give them to `fit` too:"
        else:
            heading = (
                "Each command reads the data another way. Choose one, and give its options to `fit` too:"
            )
        return "\n".join([heading, "", *(f"  {self.format_check_command(options)}" for options in solutions)])


def _declare_parameters() -> list[inspect.Parameter]:
    kind = inspect.Parameter.KEYWORD_ONLY
    # Typer would list it with its Python type, so COLUMNS_HELP describes it instead.
    data = Annotated[list[Path], typer.Argument(metavar="DATA", hidden=True)]
    parameters = [inspect.Parameter("data", kind, annotation=data)]
    for name, (value_type, metavar, help_text) in _COLUMN_OPTIONS.items():
        option = typer.Option(format_flag(name), metavar=metavar, help=help_text, show_default=False)
        annotation = bool if value_type is bool else value_type | None
        default = False if value_type is bool else None
        parameters.append(
            inspect.Parameter(name, kind, default=default, annotation=Annotated[annotation, option])
        )
    return parameters


def add_source_options(command: Command) -> Command:
    """Add DATA and the column options to `command`, which receives them unread as the DataSource `source`."""

    @functools.wraps(command)
    def extended(*, data: list[Path], **arguments: Any) -> None:
        columns = {name: arguments.pop(name) for name in _COLUMN_OPTIONS}
        options = {name: value for name, value in columns.items() if value is not None and value is not False}
        command(source=DataSource(data, options), **arguments)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(command).parameters.values()
        if parameter.name != "source"
    ]
    parameters += _declare_parameters()
    extended.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    extended.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return extended


def describe_size(trials: Trials) -> str:
    """Return a sentence with the numbers of trials and subjects."""
    subject_count = len(trials.subjects)
    noun = "subject" if subject_count == 1 else "subjects"
    return f"{len(trials):,} trials from {subject_count:,} {noun}."
