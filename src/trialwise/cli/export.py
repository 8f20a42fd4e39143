"""`trialwise export`."""

from pathlib import Path
from typing import Annotated

import typer

from trialwise.cli.options import require_csv_path
from trialwise.errors import InputError


def export(
    directory: Annotated[Path, typer.Argument(metavar="DIR", hidden=True)],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The CSV file of the wide table.")] = None,
    bids: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The directory for BIDS events files.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="NAME", help="A fitted model. May be repeated. Default: all."),
    ] = None,
    statistics: Annotated[
        list[str] | None,
        typer.Option(
            "--statistic",
            metavar="NAME",
            help="A column of trajectories.csv, such as sd or predicted. May be repeated. Default: mean.",
        ),
    ] = None,
) -> None:
    """Write the trial-wise estimates, one row for each input row.

    DIR is what fit wrote: its --out.
    """
    from trialwise.workflows.export import export as export_study

    if out is None and bids is None:
        raise InputError("Name the output: --out FILE for a table, or --bids DIR for events files.")
    if out is not None:
        require_csv_path(out)
    table = export_study(directory, out, bids=bids, models=models or (), statistics=statistics or "mean")
    if out is not None:
        typer.echo(f"Wrote {len(table):,} rows to {out}.")
    if bids is not None:
        typer.echo(f"Wrote the events of {table['subject'].nunique():,} subjects to {bids}.")
