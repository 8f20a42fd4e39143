"""`trialwise group`: random-effects model selection on any table of evidence."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialwise.cli.messages import print_message
from trialwise.cli.options import require_csv_path
from trialwise.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from trialwise.analysis.group import GroupComparison


def group(
    evidence: Annotated[Path, typer.Argument(metavar="EVIDENCE", hidden=True)],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The table of models. Other tables are written beside it.")
    ],
    families: Annotated[
        list[str] | None,
        typer.Option(
            "--family", metavar="NAME=MODEL,...", help="A family of models. Repeat until every model has one."
        ),
    ] = None,
    between_conditions: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Do subjects keep their model across these levels?")
    ] = None,
    between_groups: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Do these groups have the same model frequencies?")
    ] = None,
    prior_count: Annotated[
        float, typer.Option(metavar="N", help="The prior count of each model or family.")
    ] = 1.0,
) -> None:
    """Estimate how often each model occurs in the population, from any tool's log evidences.

    EVIDENCE is a table with the columns subject, model and log_evidence.
    """
    from trialwise.analysis.group import compare, compare_conditions, compare_groups
    from trialwise.data.reading.sources import read_tables
    from trialwise.storage.store import ResultStore

    if between_conditions and between_groups:
        raise InputError("Give --between-conditions or --between-groups, one at a time.")
    family_models = _parse_families(families) if families else None
    if evidence.is_dir():
        raise InputError(f"{evidence} is a directory. Name the table, as in {evidence / 'evidence.csv'}.")
    if out.is_dir():
        raise InputError(f"--out {out} is a directory. Name a file, as in {out / 'group.csv'}.")
    require_csv_path(out)
    (source,) = read_tables(evidence)
    try:
        table = _parse_evidence_table(source.cells, between_conditions or between_groups)
        if between_conditions:
            within = compare_conditions(
                table, between_conditions, families=family_models, prior_count=prior_count
            )
            summary = repr(within)
            tables = _concatenate_result_tables("condition", within.conditions)
            tables["_between"] = within.hypotheses.assign(omnibus_risk=within.omnibus_risk)
        elif between_groups:
            between = compare_groups(table, between_groups, families=family_models, prior_count=prior_count)
            summary = repr(between)
            tables = _concatenate_result_tables("group", between.groups)
            tables["_between"] = between.hypotheses
        else:
            result = compare(table, families=family_models, prior_count=prior_count)
            summary = repr(result)
            tables = _get_result_tables(result)
    except InputError as error:
        raise InputError(f"{evidence}: {error}") from None

    paths = [out.with_stem(out.stem + suffix) for suffix in tables]
    # A study's group.csv is this same table, so either command may replace the other's.
    store = ResultStore(out.parent, "study" if out.name == "group.csv" else "group", [evidence])
    store.require_writable(path.name for path in paths)
    for path, frame in zip(paths, tables.values(), strict=True):
        store.write_table(path.name, frame)
    print_message(summary)
    typer.echo(f"\nWrote {', '.join(map(str, paths))}")


def _parse_families(options: list[str]) -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for option in options:
        name, _, models = (text.strip() for text in option.partition("="))
        if not name or not models:
            raise InputError(f"--family '{option}' needs a name and models, as in changing=levy,regime.")
        families.setdefault(name, []).extend(model.strip() for model in models.split(","))
    return families


def _parse_evidence_table(cells: pd.DataFrame, level_column: str | None) -> pd.DataFrame:
    """Return labels as text and values as numbers. Unparsable values stay text, for the error message."""
    import numpy as np
    import pandas as pd

    from trialwise.analysis.cue_agreement import TOTAL_LABEL
    from trialwise.data.cells import (
        MISSING_MARKERS,
        convert_to_floats,
        convert_to_text,
        may_have_thousands_separator,
    )
    from trialwise.data.expressions import find_column, require_column

    is_filled = np.any([convert_to_text(column) != "" for _, column in cells.items()], axis=0)
    cells = cells[is_filled]
    table = pd.DataFrame()
    for name in filter(None, ("subject", "model", level_column)):
        table[name] = convert_to_text(cells[require_column(cells, name)])
    if column := find_column(cells, "scored"):
        table["scored"] = convert_to_text(cells[column])
    if not find_column(cells, "probability"):
        require_column(cells, "log_evidence")
    for name in ("log_evidence", "probability"):
        if column := find_column(cells, name):
            text = pd.Series(convert_to_text(cells[column]))
            numbers = convert_to_floats(cells[column])
            if name == "log_evidence" and may_have_thousands_separator(text):
                raise InputError(
                    f"Commas in '{column}' may be decimal or mark thousands. Write its numbers as in -1095.5."
                )
            table[name] = np.where(np.isnan(numbers) & ~text.isin(MISSING_MARKERS), text, numbers)
    # cues.csv also holds the sum over cues, which is no further condition.
    return table[table[level_column] != TOTAL_LABEL] if level_column else table


def _get_result_tables(result: GroupComparison) -> dict[str, pd.DataFrame]:
    """Return each table, by the suffix of its file's stem."""
    tables = {
        "": result.models.assign(omnibus_risk=result.omnibus_risk),
        "_attributions": result.attributions,
    }
    return tables if result.families is None else tables | {"_families": result.families}


def _concatenate_result_tables(
    column: str, results: Mapping[Hashable, GroupComparison]
) -> dict[str, pd.DataFrame]:
    import pandas as pd

    levels = [_get_result_tables(result) for result in results.values()]
    return {
        suffix: pd.concat([level[suffix] for level in levels], keys=results, names=[column]).reset_index(0)
        for suffix in levels[0]
    }
