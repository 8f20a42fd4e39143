"""`trialwise fit`."""

import ast
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from trialwise.cli.columns import DataSource, add_source_options, describe_size
from trialwise.cli.command import EXIT_FIT_FAILED, exit_on_interrupt, print_log_records
from trialwise.cli.messages import print_message
from trialwise.cli.options import (
    AccuracyOption,
    AheadOption,
    AsPublishedOption,
    ForecastOption,
    JobsOption,
    ModelsOption,
    OverwriteOption,
    ReportOption,
    SchedulerOption,
    SeedOption,
    ShuffleOption,
    VerboseOption,
    require_distinct_output_directory,
)
from trialwise.errors import InputError

_PRIOR_NAMES = ("Normal", "LogNormal", "HalfNormal", "Gamma", "Exponential", "Uniform")


@add_source_options
def fit(
    source: DataSource,
    models: ModelsOption,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write. The same command resumes.")],
    as_published: AsPublishedOption = False,
    formulas: Annotated[
        list[str] | None,
        typer.Option(
            "--formula",
            metavar="TEXT",
            help='Add a regression, as in "drift ~ C(stim_type)". May be repeated.',
        ),
    ] = None,
    pool: Annotated[bool, typer.Option("--pool", help="Draw the subjects from a population.")] = False,
    between: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="With --pool: a group or a subject covariate. May be repeated."),
    ] = None,
    correlations: Annotated[
        bool, typer.Option(help="With --pool: let the subjects' parameters be correlated.")
    ] = True,
    population_priors: Annotated[
        list[str] | None,
        typer.Option(
            "--population-prior",
            metavar="NAME=PRIOR",
            help='With --pool: the prior of a row of population.csv, as in "sd(drift)=HalfNormal(0.5)".',
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Store this column too, for later checks. May be repeated."),
    ] = None,
    engine: Annotated[
        str,
        typer.Option(metavar="NAME", help="laplace, grid, hmm, gaussian, particle, neural, or auto."),
    ] = "auto",
    network: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A directory from train. Default: the shipped network."),
    ] = None,
    accuracy: AccuracyOption = None,
    draws: Annotated[int, typer.Option(metavar="N", help="How many draws of the paths to keep.")] = 500,
    time_scale: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The time that priors follow. Default: each subject's median."),
    ] = None,
    interval: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="Report this interval too, such as 0.95.")
    ] = None,
    pictures: Annotated[bool, typer.Option(help="Plot each subject's paths.")] = True,
    forecast: ForecastOption = None,
    ahead: AheadOption = 1,
    shuffle: ShuffleOption = True,
    report: ReportOption = True,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    overwrite: OverwriteOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Fit models to each subject's trials, and compare them."""
    from trialwise.data import diagnostics
    from trialwise.data.coding_summary import describe_coding
    from trialwise.models.resolution import resolve_models
    from trialwise.study.text_summary import format_study_summary
    from trialwise.workflows import fit as fitting

    require_distinct_output_directory(source.paths, out)
    resolved_models = resolve_models(models, as_published)
    parsed_priors = dict(map(_parse_population_prior, population_priors or ()))
    trials = source.read_trials()
    typer.echo(describe_size(trials))
    print_message(describe_coding(trials))
    for warning in diagnostics.list_warning_messages(trials):
        print_message(f"Warning: {warning}")
    with (
        exit_on_interrupt("The finished fits are saved, and the same command resumes."),
        print_log_records(verbose),
    ):
        warnings.simplefilter("ignore", fitting.FailedFitWarning)  # they are printed with the study
        study = fitting.fit(
            trials,
            resolved_models,
            seed=seed,
            as_published=as_published,
            formulas=formulas or (),
            pool=pool,
            between=between or (),
            correlations=correlations,
            population_priors=parsed_priors,
            keep=keep or (),
            engine=engine,
            network=network,
            accuracy=accuracy,
            draws=draws,
            time_scale=time_scale,
            interval=interval,
            jobs=jobs,
            scheduler=scheduler,
            out=out,
            overwrite=overwrite,
            pictures=pictures,
            forecast=forecast,
            ahead=ahead,
            shuffle=shuffle,
            report=report,
        )
    print_message(f"\n{format_study_summary(study)}")
    advice = "; begin with report.html" if report else ""
    typer.echo(f"\nThe results are in {out}{advice}")
    if len(study.failures):
        raise typer.Exit(EXIT_FIT_FAILED)


def _parse_population_prior(text: str) -> tuple[str, Any]:
    """Return the name and the prior of "NAME=Distribution(number, ...)"."""
    from trialwise import priors

    match = re.fullmatch(rf"(.+)=\s*({'|'.join(_PRIOR_NAMES)})\s*\(([^()]*)\)\s*", text)
    if match:
        with suppress(SyntaxError, TypeError, ValueError):
            arguments = ast.literal_eval(f"[{match[3]}]")
            return match[1].strip(), getattr(priors, match[2])(*arguments)
    raise InputError(
        f'--population-prior {text!r} needs a name and a valid prior, as in "drift.x=Normal(0, 0.5)". The '
        f"priors are {', '.join(_PRIOR_NAMES)}, with their numbers in order."
    )
