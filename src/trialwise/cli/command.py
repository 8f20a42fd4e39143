"""How every command prints errors, warnings, interruptions and log records."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand

from trialwise.cli.messages import Flag, FlagTranslator, active_translator, print_message
from trialwise.errors import FitError, InputError

EXIT_FIT_FAILED = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130


class ReportingCommand(TyperCommand):
    """A command that prints errors and warnings with its own flags, and without source locations.

    An option's parameter must be named like the Python argument that it sets.
    """

    def invoke(self, ctx: Any) -> Any:
        with active_translator.set(self._build_translator(ctx.params)), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_message(f"Warning: {message}", stderr=True)
            try:
                return super().invoke(ctx)
            except (InputError, FitError) as error:
                print_message("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])]), stderr=True)
                status = EXIT_INVALID_INPUT if isinstance(error, InputError) else EXIT_FIT_FAILED
                raise typer.Exit(status) from None

    def _build_translator(self, arguments: dict[str, Any]) -> FlagTranslator:
        flags = {}
        for parameter in self.params:
            if parameter.param_type_name == "option":
                flag = Flag(parameter.opts[0], next(iter(parameter.secondary_opts), None))
                # Both `formulas` and `formula` are --formula.
                flags[str(parameter.name)] = flags[flag.text.removeprefix("--").replace("-", "_")] = flag
        return FlagTranslator(flags, [str(value) for value in arguments.values()])


@contextmanager
def exit_on_interrupt(advice: str) -> Iterator[None]:
    """On Ctrl-C, print `advice` on how to resume, and exit without a traceback."""
    try:
        yield
    except KeyboardInterrupt:
        typer.echo(f"\nInterrupted. {advice}", err=True)
        raise typer.Exit(EXIT_INTERRUPTED) from None


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A progress bar replaces `sys.stderr` while it is shown, so the stream is looked up for each record.
        print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def print_log_records(verbose: bool) -> Iterator[None]:
    """If `verbose`, print the package's log records of level INFO and above on standard error."""
    if not verbose:
        yield
        return
    logger = logging.getLogger("trialwise")
    previous_level = logger.level
    handler = _StderrHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
