"""`trialwise report`."""

from pathlib import Path
from typing import Annotated

import typer

from trialwise.cli.command import exit_on_interrupt, print_log_records
from trialwise.cli.messages import print_message
from trialwise.cli.options import (
    AheadOption,
    ForecastOption,
    JobsOption,
    SchedulerOption,
    ShuffleOption,
    VerboseOption,
)


def report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", hidden=True)],
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="FILE.py:NAME",
            help="A fitted model that holds your own code. May be repeated.",
        ),
    ] = None,
    forecast: ForecastOption = None,
    ahead: AheadOption = 1,
    shuffle: ShuffleOption = True,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Run the checks on stored fits, and write the report.

    DIR is what fit wrote: its --out.
    """
    from trialwise.study.study import load
    from trialwise.study.text_summary import format_study_summary

    study = load(directory, models or None)
    with (
        exit_on_interrupt("The finished checks are saved, and the same command resumes."),
        print_log_records(verbose),
    ):
        path = study.report(forecast=forecast, ahead=ahead, shuffle=shuffle, jobs=jobs, scheduler=scheduler)
    print_message(format_study_summary(study))
    typer.echo(f"\nThe report is {directory / path.name}")
