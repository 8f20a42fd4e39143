"""`trialwise train`."""

from pathlib import Path
from typing import Annotated

import typer

from trialwise.cli.columns import DataSource
from trialwise.cli.command import exit_on_interrupt, print_log_records
from trialwise.cli.messages import print_message
from trialwise.cli.options import (
    AsPublishedOption,
    ModelsOption,
    OverwriteOption,
    VerboseOption,
    add_design_options,
    load_design,
    require_distinct_output_directory,
)


@add_design_options
def train(
    source: DataSource,
    models: ModelsOption,
    minutes: Annotated[float, typer.Option(metavar="N", help="How long to train, evaluation included.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write. The same command resumes.")],
    as_published: AsPublishedOption = False,
    formulas: Annotated[
        list[str] | None,
        typer.Option("--formula", metavar="TEXT", help="Add a regression, as in fit. May be repeated."),
    ] = None,
    time_scale: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="The time that priors follow. Default: the design's median, or 0.55."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the simulations and the first weights.")] = 0,
    overwrite: OverwriteOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Train a network on simulations, for fit --engine neural."""
    from trialwise.workflows import train as training

    require_distinct_output_directory(source.paths, out)
    with exit_on_interrupt("The same command resumes from the last checkpoint."), print_log_records(verbose):
        assessment = training.train(
            models,
            minutes,
            out,
            design=load_design(source),
            as_published=as_published,
            formulas=formulas or (),
            time_scale=time_scale,
            seed=seed,
            overwrite=overwrite,
        )
    print_message(repr(assessment))
    typer.echo(f"\nTo use the network, give fit: --engine neural --network {out}")
