"""`trialwise power`."""

from pathlib import Path
from typing import Annotated

import typer

from trialwise.cli.columns import DataSource
from trialwise.cli.command import exit_on_interrupt, print_log_records
from trialwise.cli.options import (
    MODEL_HELP,
    JobsOption,
    OverwriteOption,
    SchedulerOption,
    SeedOption,
    VerboseOption,
    add_design_options,
    load_design,
)
from trialwise.cli.simulate import parse_fixed_values
from trialwise.errors import InputError


@add_design_options
def power(
    source: DataSource,
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)],
    subjects: Annotated[str, typer.Option(metavar="N,N", help="The numbers of subjects, over all groups.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write. The same command resumes.")],
    trials: Annotated[
        str | None, typer.Option(metavar="N,N", help="The numbers of trials. Default: the design's.")
    ] = None,
    formulas: Annotated[
        list[str] | None,
        typer.Option("--formula", metavar="TEXT", help="Add a regression, as for fit. May be repeated."),
    ] = None,
    between: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A group or subject covariate, as for fit.")
    ] = None,
    values: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="A true value, named as in population.csv: threshold.t=-0.2 or sd(threshold.t)=0.1.",
        ),
    ] = None,
    effects: Annotated[
        list[str] | None,
        typer.Option("--effect", metavar="NAME", help="An effect to test. Default: those that --set names."),
    ] = None,
    interval: Annotated[
        float | None,
        typer.Option(
            metavar="P", help="Detect an effect if this credible interval excludes 0. Default: 0.95."
        ),
    ] = None,
    bayes_factor: Annotated[
        float | None, typer.Option(metavar="BF", help="Instead, detect it if its Bayes factor exceeds this.")
    ] = None,
    studies: Annotated[int, typer.Option(metavar="N", help="How many to simulate for each size.")] = 100,
    correlations: Annotated[bool, typer.Option(help="Fit correlated subject effects.")] = True,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    overwrite: OverwriteOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Simulate and pool whole studies: how often is an effect detected, by subjects and trials?"""
    from trialwise.workflows.power import estimate_power

    subject_counts = _parse_counts("--subjects", subjects)
    trial_counts = None if trials is None else _parse_counts("--trials", trials)
    with (
        exit_on_interrupt("The finished studies are saved, and the same command resumes."),
        print_log_records(verbose),
    ):
        table = estimate_power(
            model,
            subject_counts,
            trial_counts,
            design=load_design(source),
            formulas=formulas or (),
            between=between or (),
            values=parse_fixed_values(values or []),
            effects=effects or (),
            interval=interval,
            bayes_factor=bayes_factor,
            studies=studies,
            correlations=correlations,
            seed=seed,
            jobs=jobs,
            scheduler=scheduler,
            out=out,
            overwrite=overwrite,
        )
    typer.echo(table.attrs["assumptions"])
    typer.echo("\n" + table.to_string(index=False, float_format="{:.2f}".format))
    typer.echo(f"\nThe results are in {out}")


def _parse_counts(flag: str, text: str) -> list[int]:
    try:
        return [int(count) for count in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} {text} must be integers separated by commas, as in 20,40.") from None
