"""`export`: a study's trial-wise estimates as one wide table, or as BIDS events files."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from trialwise._arguments import convert_to_list
from trialwise.data.cells import format_values
from trialwise.errors import InputError
from trialwise.storage import bids_events
from trialwise.storage.store import ResultStore
from trialwise.storage.tables import format_quantile_name
from trialwise.study.fit import Fit
from trialwise.study.study import Study, load

_STATISTICS = ("mean", "sd", "filtered", "predicted")


def export(
    study: Study | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    bids: str | os.PathLike[str] | None = None,
    models: str | Sequence[str] = (),
    statistics: str | Sequence[str] = "mean",
) -> pd.DataFrame:
    """Tabulate the trial-wise estimates with one row for each input row, and one column for each estimate.

    Parameters
    ----------
    study : Study or path
        The study, or its directory.
    out : path, optional
        A CSV file to write the table to.
    bids : path, optional
        A directory for a BIDS derivative: an events file for each subject and input file or session.
    models : str or sequence of str
        The models to export. Default: all. With several, each column's name begins with its model's.
    statistics : str or sequence of str
        Columns of trajectories.csv, such as "mean", "sd", "q05" or "predicted". All but "mean" are appended
        to the name, as in "drift.sd".

    Returns
    -------
    pandas.DataFrame
        `file` if there were several, `row`, `subject`, `trial`, and the estimates, in the input's order. A
        row that was not fitted is empty, so the table can be bound to the input column-wise.
    """
    study = study if isinstance(study, Study) else load(study)
    model_names = list(dict.fromkeys(convert_to_list(models))) or study.models
    if unknown := [name for name in model_names if name not in study.models]:
        raise InputError(f"The study has no model {unknown[0]!r}. It has {format_values(study.models)}.")
    subject_tables = []
    for subject in study.subjects:
        if fits := [fit for fit in study.fits(subject) if fit.name in model_names]:
            estimates = _tabulate_estimates(fits, convert_to_list(statistics), prefix=len(model_names) > 1)
            subject_tables.append((fits[0].summary.trials, estimates))
    if not subject_tables:
        raise InputError("No fit of these `models` succeeded; see study.failures.")
    key_columns = ["file", "row"] if study.has_several_files else ["row"]
    table = pd.concat(
        trials.frame[[*key_columns, "subject", "trial"]].join(estimates, suffixes=("", ".estimate"))
        for trials, estimates in subject_tables
    )
    table = _insert_unfitted_rows(table, key_columns, study.manifest.row_counts)
    if out is not None:
        ResultStore(Path(out).parent, "export").require_writable([Path(out).name])
    if bids is not None:
        bids_events.write_derivative(ResultStore(bids, "export"), subject_tables)
    if out is not None:
        ResultStore(Path(out).parent, "export").write_table(Path(out).name, table)
    return table


def _tabulate_estimates(fits: Sequence[Fit], statistics: list[str], *, prefix: bool) -> pd.DataFrame:
    columns = {}
    for fit in fits:
        summary = fit.summary
        available = [*_STATISTICS, *map(format_quantile_name, summary.levels)]
        if unknown := [name for name in statistics if name not in available]:
            raise InputError(f"`statistics` must be among {', '.join(available)}; got {unknown[0]!r}.")
        for series, estimates in zip(summary.series_names, summary.estimates, strict=True):
            for statistic in statistics:
                name = f"{fit.name}.{series}" if prefix else series
                name = name if statistic == "mean" else f"{name}.{statistic}"
                columns[name] = estimates[available.index(statistic)]
    return pd.DataFrame(columns)


def _insert_unfitted_rows(
    table: pd.DataFrame, key_columns: list[str], row_counts: dict[str, int]
) -> pd.DataFrame:
    """Return `table` in the input's order, with an empty row for each input row that it lacks."""
    files = table["file"] if "file" in key_columns else pd.Series("", table.index)
    if not row_counts:  # release 0.1.0 stored none, so rows after a file's last trial are unknown
        row_counts = (table["row"].groupby(files.to_numpy(), sort=False).max() + 1).to_dict()
    all_rows = pd.DataFrame(
        {
            "file": np.repeat(list(row_counts), list(row_counts.values())),
            "row": np.concatenate([np.arange(count) for count in row_counts.values()]),
        }
    )
    if "file" not in key_columns and len(row_counts) > 1:  # every other file's rows were left out
        return table.sort_values("row", ignore_index=True)
    return all_rows[key_columns].merge(table.astype({"trial": "Int64"}), how="left", on=key_columns)
