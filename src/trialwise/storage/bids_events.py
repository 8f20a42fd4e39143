"""Writing trial-wise estimates as the events files of a BIDS derivative."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import PurePath

import pandas as pd

from trialwise.data.trials import Trials
from trialwise.storage.csv_encoding import SIGNIFICANT_DIGITS, escape_formula
from trialwise.storage.store import ResultStore

BIDS_VERSION = "1.10.0"
TIMING_COLUMNS = ("onset", "duration")
_EVENT_COLUMNS = (*TIMING_COLUMNS, "trial_type")
_EVENTS_FILE_PATTERN = re.compile(
    r"(sub-[A-Za-z0-9]+)(?:_(ses-[A-Za-z0-9]+))?((?:_[a-z]+-[A-Za-z0-9]+)*)_events\.tsv"
)
_MAX_LABEL_LENGTH = 80


def find_event_columns(table: pd.DataFrame) -> set[str]:
    """Return the columns that a fit must store to export `table`'s events; none unless it has onsets."""
    return set(_EVENT_COLUMNS) & set(table) if "onset" in table else set()


def write_derivative(store: ResultStore, subjects: Sequence[tuple[Trials, pd.DataFrame]]) -> None:
    """Write the events of each subject's (trials, estimates), with sidecars and a dataset description."""
    if any("onset" not in trials.table for trials, _ in subjects):
        warnings.warn(
            "The fitted data have no column named onset, so the events' onsets are n/a. For an fMRI model, "
            "name the columns onset and duration, in seconds, and fit again.",
            stacklevel=3,
        )
    labels = _make_unique_labels([trials.subjects[0] for trials, _ in subjects], "")
    description = {
        "Name": "Trial-wise estimates",
        "BIDSVersion": BIDS_VERSION,
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "trialwise", "Version": version("trialwise")}],
    }
    files = {"dataset_description.json": json.dumps(description, indent=2)}
    for label, (trials, estimates) in zip(labels, subjects, strict=True):
        events, sidecar = _build_events(trials, estimates)
        for stem, indices in _split_runs(trials, label):
            while f"{stem}_desc-trialwise_events.tsv" in files:  # subjects who share a file, or its name
                stem = f"{stem}x"
            files[f"{stem}_desc-trialwise_events.json"] = json.dumps(sidecar, indent=2)
            files[f"{stem}_desc-trialwise_events.tsv"] = events.iloc[indices].to_csv(
                sep="\t",
                na_rep="n/a",
                index=False,
                lineterminator="\n",
                float_format=f"%.{SIGNIFICANT_DIGITS}g",
            )
    with store.lock():
        store.require_writable(files)
        for name, text in files.items():
            store.write_bytes(name, text.encode())


def _build_events(trials: Trials, estimates: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, dict]]:
    """Return one subject's events, and the description of their columns."""
    events = trials.table.reindex(columns=TIMING_COLUMNS).apply(pd.to_numeric, errors="coerce")
    if "trial_type" in trials.table:
        events["trial_type"] = trials.table["trial_type"].map(
            lambda cell: escape_formula(str(cell)), "ignore"
        )
    if "rt" in trials:
        events["response_time"] = trials["rt"]
    events["trial"] = trials["trial"]
    names = _make_unique_labels([*events, *estimates], "_")[len(events.columns) :]
    sidecar = {
        name: {"Description": f"The posterior estimate {original}, by trialwise."}
        for name, original in zip(names, estimates, strict=True)
    }
    sidecar["trial"] = {"Description": f"The trial number of subject {trials.subjects[0]}."}
    return events.join(estimates.set_axis(names, axis=1)), sidecar


def _split_runs(trials: Trials, subject_label: str) -> Iterator[tuple[str, list[int]]]:
    """Yield the path of each events file up to its last entity, and the indices of its trials."""
    keys = trials.frame.reindex(columns=["file", "session"], fill_value="")
    files = keys["file"].unique()
    matches = {
        file: match for file in files if (match := _EVENTS_FILE_PATTERN.fullmatch(PurePath(file).name))
    }
    if len(matches) == len(files):
        for file, indices in keys.groupby("file", sort=False).indices.items():
            subject, session, entities = matches[file].groups()
            levels = [subject, *([session] if session else [])]
            yield f"{'/'.join(levels)}/func/{'_'.join(levels)}{entities}", list(indices)
        return
    runs = keys.groupby(["file", "session"], sort=False).ngroup()
    subject = f"sub-{subject_label}"
    for run, indices in runs.groupby(runs).indices.items():
        run_entity = f"_run-{run + 1}" if runs.max() else ""
        yield f"{subject}/func/{subject}_task-trialwise{run_entity}", list(indices)


def _make_unique_labels(names: Iterable[str], separator: str) -> list[str]:
    """Reduce `names` to letters, digits and `separator`, so that they stay distinct in any case."""
    labels: dict[str, str] = {}
    for name in names:
        label = base = separator.join(re.findall("[A-Za-z0-9]+", name))[:_MAX_LABEL_LENGTH] or "x"
        number = 1
        while label.casefold() in labels:
            number += 1
            label = f"{base}{separator}v{number}"
        labels[label.casefold()] = label
    return list(labels.values())
