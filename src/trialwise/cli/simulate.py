"""`trialwise simulate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from trialwise.cli.columns import DataSource
from trialwise.cli.options import (
    MODEL_HELP,
    AsPublishedOption,
    add_design_options,
    load_design,
    require_csv_path,
)
from trialwise.errors import InputError


@add_design_options
def simulate(
    source: DataSource,
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV file to write.")],
    subjects: Annotated[int | None, typer.Option(metavar="N", help="Default: 1, or the design's.")] = None,
    trials: Annotated[int | None, typer.Option(metavar="N", help="For each subject.")] = None,
    formulas: Annotated[
        list[str] | None,
        typer.Option("--formula", metavar="TEXT", help="Add a regression, as for fit. May be repeated."),
    ] = None,
    values: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Fix a parameter, as in drift.sigma=0.05."),
    ] = None,
    time_scale: Annotated[
        float, typer.Option(metavar="SECONDS", help="The typical response time, which priors follow.")
    ] = 0.55,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Write this subject-level column of the design. May be repeated."
        ),
    ] = None,
    as_published: AsPublishedOption = False,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Default: a new one, which is printed.")
    ] = None,
) -> None:
    """Draw trials from a model, with the true parameters beside them."""
    from trialwise.data.reading.shell import format_options, quote_argument
    from trialwise.storage.store import ResultStore
    from trialwise.workflows import simulate as simulation
    from trialwise.workflows.designs import list_design_paths

    require_csv_path(out)
    design = load_design(source)
    fixed_values = parse_fixed_values(values or [])
    store = ResultStore(out.parent, "simulation", list_design_paths(design))
    store.require_writable([out.name])
    design = _drop_subject_attributes(design, model, formulas or [], as_published, keep or [])
    table = simulation.simulate(
        model,
        subjects,
        trials,
        design=design,
        formulas=formulas or (),
        values=fixed_values,
        time_scale=time_scale,
        as_published=as_published,
        seed=seed,
    )
    store.write_table(out.name, table)
    options = table.attrs["columns"] | {"model": model, "formula": formulas or []}
    if as_published:
        options["as_published"] = True
    command = f"trialwise fit {quote_argument(out.as_posix())} {format_options(options)}"
    typer.echo(f"Wrote {len(table):,} trials. To repeat them, add --seed {table.attrs['seed']}.")
    typer.echo(f"To fit them:\n\n  {command} --out fitted")


def _drop_subject_attributes(
    design: Any, model_name: str, formulas: list[str], as_published: bool, keep: list[str]
) -> Any:
    """Drop unused subject-level columns: they may identify participants, and simulated data get shared."""
    from trialwise.data.cells import format_values
    from trialwise.data.trials import Trials
    from trialwise.models.formulas import with_formulas
    from trialwise.models.resolution import resolve_models
    from trialwise.models.used_columns import find_unused_subject_attributes

    if not isinstance(design, Trials):
        return design
    (model,) = resolve_models([model_name], as_published).values()
    if names := find_unused_subject_attributes(with_formulas(model, formulas), design, keep):
        typer.echo(f"Left out, as unused and constant within subjects: {format_values(names)}. See --keep.")
    return replace(design, table=design.table.drop(columns=names))


def parse_fixed_values(texts: list[str]) -> dict[str, float]:
    """Return the values of the options --set NAME=VALUE."""
    values = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        try:
            values[name.strip()] = float(value)
        except ValueError:
            raise InputError(f"--set {text} needs a name and a number, as in drift.sigma=0.05.") from None
    return values
