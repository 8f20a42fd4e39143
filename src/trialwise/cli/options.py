"""Options that several commands share."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from trialwise.cli.columns import Command, DataSource, add_source_options, format_flag
from trialwise.errors import InputError

MODEL_HELP = "A preset, such as levy or stationary; 'NAME = PRESET; FORMULA; ...'; or file.py:name."
# Written out because importing the presets would slow --help. The \b keeps the lines as they are.
PRESETS_HELP = """\b
Presets:
  no change   stationary, variability, collapsing
  paths       random-walk, mixture, levy, regime, two-state, binned
  practice    trend
  conflict    dmc, spotlight
  races       lba, racing-diffusion, lognormal-race
  choices     logistic, psytrack,
              glm-hmm-2, glm-hmm-3, glm-hmm-4, glm-hmm-5
  learning    rl-diffusion, rl-softmax, hgf, observer-diffusion,
              observer-static, observer-dynamic, observer-volatile"""

ModelsOption = Annotated[
    list[str], typer.Option("--model", metavar="MODEL", help=f"{MODEL_HELP} May be repeated.")
]
AsPublishedOption = Annotated[
    bool, typer.Option("--as-published", help="Take presets exactly as their papers do.")
]
AccuracyOption = Annotated[
    float | None,
    typer.Option(
        metavar="NATS",
        help="The log evidence's standard error. Default: 0.2, times sqrt(trials / 1000) beyond 1000 trials.",
    ),
]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same results.")]
JobsOption = Annotated[
    int | None, typer.Option(metavar="N", help="How many processes. Default: one for each core.")
]
SchedulerOption = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler.")]
OverwriteOption = Annotated[
    bool,
    typer.Option("--overwrite", help="Delete another run's results in --out, and none of your files."),
]
VerboseOption = Annotated[
    bool, typer.Option("--verbose", help="Print how the engines adapt to each fit, on standard error.")
]
ForecastOption = Annotated[
    int | None, typer.Option(metavar="N", help="Forecast each subject's last N trials.")
]
AheadOption = Annotated[int, typer.Option(metavar="STEPS", help="How far ahead to forecast.")]
ShuffleOption = Annotated[bool, typer.Option(help="Test for change against shuffled trials, in change.csv.")]
ReportOption = Annotated[bool, typer.Option(help="Write report.html.")]


def add_design_options(command: Command) -> Command:
    """Like `add_source_options`, but the files are an optional --design, which `load_design` reads."""
    extended: Any = add_source_options(command)
    help_text = "A file with a row for each trial, or plain, sequence, cue-outcome, bandit or conflict."
    design = Annotated[list[Path] | None, typer.Option("--design", metavar="FILE", help=help_text)]
    parameters = dict(inspect.signature(extended).parameters)
    parameters["data"] = parameters["data"].replace(annotation=design, default=None)
    extended.__signature__ = inspect.Signature(list(parameters.values()))
    extended.__annotations__["data"] = design
    return extended


def load_design(source: DataSource) -> Any:
    """Return the `design` argument of `simulate`: Trials, the name of a built-in design, or None."""
    from trialwise.models.experimental_designs import DESIGN_BUILDERS, read_design

    paths = source.paths or []
    if paths and (len(paths) > 1 or paths[0].is_file() or str(paths[0]) not in DESIGN_BUILDERS):
        return read_design(paths, **source.options)
    for name in source.options:
        message = f"{format_flag(name)} describes a --design file, and none was given."
        if name in ("subject", "trial"):
            message += f" For a number of {name}s, use {format_flag(name)}s."
        raise InputError(message)
    return str(paths[0]) if paths else None


def require_csv_path(out: Path) -> None:
    """Raise `InputError` unless the suffix of `out` denotes a text table."""
    from trialwise.data.reading.formats import is_text_table

    if not is_text_table(out):
        raise InputError(f"--out {out} would hold CSV text. Name it {out.with_suffix('.csv')}.")


def require_distinct_output_directory(inputs: list[Path] | None, out: Path) -> None:
    """Raise `InputError` if `out` is one of `inputs`: the next run would read the results as trials."""
    if out.exists() and any(path.exists() and path.samefile(out) for path in inputs or []):
        raise InputError(f"--out {out} is also an input. Choose another --out.")
