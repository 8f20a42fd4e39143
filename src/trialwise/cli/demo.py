"""`trialwise demo`."""

from pathlib import Path
from typing import Annotated

import typer

from trialwise.cli.command import print_log_records
from trialwise.cli.messages import print_message
from trialwise.cli.options import JobsOption, OverwriteOption, SeedOption, VerboseOption, require_csv_path


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("trialwise-demo"),
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the tutorial's raw data to this CSV file, and fit nothing."),
    ] = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    overwrite: OverwriteOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Simulate a small study, fit it, compare the models, and plot estimated and true paths."""
    if data is not None:
        _write_tutorial_data(data, seed)
        return
    typer.echo(
        "Simulating three people: a steady one, one whose parameters switch, and one in whom they drift.\n"
        "The first run after installing takes longer, because it compiles."
    )
    from trialwise.study.text_summary import format_study_summary
    from trialwise.workflows import demo

    with print_log_records(verbose):
        study = demo.run_demo(out, seed=seed, jobs=jobs, overwrite=overwrite)
    print_message(f"\n{format_study_summary(study)}")
    typer.echo(f"\nOpen {out / 'report.html'}. The true paths are in {out / 'pictures'}")


def _write_tutorial_data(path: Path, seed: int) -> None:
    from trialwise.storage.store import ResultStore
    from trialwise.workflows.tutorial_data import simulate_raw_export

    require_csv_path(path)
    store = ResultStore(path.parent, "simulation")
    store.require_writable([path.name])
    table = simulate_raw_export(seed)
    store.write_table(path.name, table)
    typer.echo(f"Wrote {len(table):,} rows to {path}.")
