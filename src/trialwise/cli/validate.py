"""`trialwise validate`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from trialwise.cli.columns import DataSource
from trialwise.cli.command import EXIT_FIT_FAILED, exit_on_interrupt, print_log_records
from trialwise.cli.messages import print_message
from trialwise.cli.options import (
    MODEL_HELP,
    AccuracyOption,
    AsPublishedOption,
    JobsOption,
    OverwriteOption,
    SchedulerOption,
    SeedOption,
    VerboseOption,
    add_design_options,
    load_design,
)


@add_design_options
def validate(
    source: DataSource,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write. The same command resumes.")],
    models: Annotated[
        list[str] | None, typer.Option("--model", metavar="MODEL", help=f"{MODEL_HELP} May be repeated.")
    ] = None,
    datasets: Annotated[int, typer.Option(metavar="N", help="How many to simulate from each model.")] = 100,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="In each data set. Default: the design's.")
    ] = None,
    fits: Annotated[
        Path | None,
        typer.Option("--from", metavar="FITS", help="Simulate at the values fitted in this directory."),
    ] = None,
    as_published: AsPublishedOption = False,
    formulas: Annotated[
        list[str] | None,
        typer.Option("--formula", metavar="TEXT", help="Add a regression, as for fit. May be repeated."),
    ] = None,
    time_scale: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The time that priors follow. Default: 0.55, or each fit's."),
    ] = None,
    engine: Annotated[str, typer.Option(metavar="NAME", help="By default the model decides.")] = "auto",
    network: Annotated[
        Path | None, typer.Option(metavar="DIR", help="From train, for --engine neural.")
    ] = None,
    accuracy: AccuracyOption = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    overwrite: OverwriteOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Simulate and refit: are the intervals right, and can parameters and models be told apart?"""
    from trialwise.workflows import validate as validating

    with (
        exit_on_interrupt("The finished data sets are saved, and the same command resumes."),
        print_log_records(verbose),
    ):
        warnings.simplefilter("ignore", validating.FailedFitWarning)  # they are printed with the result
        result = validating.validate(
            models or None,
            datasets,
            trials,
            design=load_design(source),
            fits=fits,
            as_published=as_published,
            formulas=formulas or (),
            time_scale=time_scale,
            engine=engine,
            network=network,
            accuracy=accuracy,
            seed=seed,
            jobs=jobs,
            scheduler=scheduler,
            out=out,
            overwrite=overwrite,
        )
    print_message(repr(result))
    typer.echo(f"\nThe results are in {out}")
    if len(result.failures):
        raise typer.Exit(EXIT_FIT_FAILED)
