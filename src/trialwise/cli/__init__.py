"""The command line: parsing and printing only. Commands import numerical modules lazily, for fast --help."""

import atexit
import functools
import gc
import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import trialwise
from trialwise.cli.check import check
from trialwise.cli.columns import COLUMNS_HELP
from trialwise.cli.command import ReportingCommand
from trialwise.cli.demo import demo
from trialwise.cli.export import export
from trialwise.cli.fit import fit
from trialwise.cli.group import group
from trialwise.cli.options import PRESETS_HELP
from trialwise.cli.power import power
from trialwise.cli.report import report
from trialwise.cli.simulate import simulate
from trialwise.cli.train import train
from trialwise.cli.validate import validate
from trialwise.execution.local_pool import GC_ALLOCATION_THRESHOLD

# Plain help takes half the time of Rich's.
app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
_add_command = functools.partial(app.command, cls=ReportingCommand)
_add_command(short_help="Fit and compare models on a small simulated study.")(demo)
_add_command(epilog=COLUMNS_HELP)(check)
_add_command(epilog=f"{COLUMNS_HELP}\n\n{PRESETS_HELP}")(fit)
_add_command()(report)
_add_command(short_help="Write trial-wise estimates as a wide table or BIDS events.")(export)
_add_command(epilog=PRESETS_HELP)(simulate)
_add_command(short_help="Test calibration and recovery on simulated data.", epilog=PRESETS_HELP)(validate)
_add_command(short_help="Estimate the chance of detecting an effect.", epilog=PRESETS_HELP)(power)
_add_command(short_help="Estimate how often each model occurs in the population.")(group)
_add_command(epilog=PRESETS_HELP)(train)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"trialwise {trialwise.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """How a cognitive model's parameters changed from trial to trial, and which account of it fits."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit: with status 2 for invalid input, 1 if fits failed, 130 after Ctrl-C.

    Parameters
    ----------
    arguments : sequence of str, optional
        The command and its options. Default: `sys.argv[1:]`.
    """
    for stream in sys.stdout, sys.stderr:
        # A console or pipe that is not UTF-8 cannot encode every subject's name.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)  # this skips the collection of those objects at exit
    app(arguments, prog_name="trialwise")
