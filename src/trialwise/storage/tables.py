"""The tidy tables of a study, built from its fits' records and summaries."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import softmax

from trialwise.results.record import FitRecord, FitSummary
from trialwise.storage.parameter_names import QualifiedNames

DEFAULT_QUANTILE_LEVELS = (0.5, 0.05, 0.95)
_ENSEMBLE_COLUMNS = ["probability_sd", "log10_bayes_factor", "log10_bayes_factor_sd"]


def format_quantile_name(level: float) -> str:
    """Return the column name of a quantile: "median" for 0.5, "q05" for 0.05 and "q975" for 0.975."""
    if level == 0.5:
        return "median"
    decimals = f"{level:.8f}".removeprefix("0.").rstrip("0")
    return "q" + decimals.ljust(2, "0")


def build_evidence_table(
    subjects: Sequence[str],
    models: Sequence[str],
    records: Mapping[tuple[str, str], FitRecord],
    include_file: bool,
) -> pd.DataFrame:
    """Return the rows of evidence.csv.

    Parameters
    ----------
    subjects, models : sequence of str
        The table has one row for each combination, in this order.
    records : mapping of (subject, model) to FitRecord
        A missing fit gets the flag "failed", and its subject's model probabilities are NaN.
    include_file : bool
        Whether to add the column `file`.
    """
    rows = []
    for subject in subjects:
        subject_records = [records.get((subject, model)) for model in models]
        log_probabilities = np.array(
            [record.log_probability if record else np.nan for record in subject_records]
        )
        probabilities = softmax(log_probabilities)
        ensemble_columns = _compute_ensemble_columns(subject_records, log_probabilities)
        for index, (model, record) in enumerate(zip(models, subject_records, strict=True)):
            row: dict[str, object] = {"subject": subject, "model": model, "flags": "failed"}
            row |= {name: values[index] for name, values in ensemble_columns.items()}
            if record:
                row |= {
                    "log_evidence": record.log_evidence,
                    "error": record.error,
                    "probability": probabilities[index],
                    "engine": record.engine,
                    "flags": ";".join(map(str, record.flags)),
                    "scored": record.scored,
                    "free_energy": record.free_energy,
                    "file": ";".join(record.files),
                }
            rows.append(row)
    columns = ["subject", "model", "log_evidence", "error", "probability", "engine", "flags", "scored"]
    if any(not record.has_evidence for record in records.values()):
        columns += _ENSEMBLE_COLUMNS
    if any(record.free_energy is not None for record in records.values()):
        columns.append("free_energy")
    if include_file:
        columns.append("file")
    return pd.DataFrame(rows, columns=columns)


def build_correlation_table(summaries: Sequence[FitSummary]) -> pd.DataFrame:
    """Return the rows of correlations.csv: one for each pair of a fit's static parameters."""
    rows = []
    for summary in summaries:
        if (matrix := summary.diagnostics.get("correlations")) is not None:
            rows += [
                [summary.record.subject, summary.record.model, name, other_name, matrix[index][other_index]]
                for (index, name), (other_index, other_name) in combinations(enumerate(summary.parameters), 2)
            ]
    return pd.DataFrame(rows, columns=["subject", "model", "parameter", "other_parameter", "correlation"])


def build_parameter_table(
    summaries: Sequence[FitSummary], include_file: bool, qualified_names: QualifiedNames | None = None
) -> pd.DataFrame:
    """Return the rows of parameters.csv.

    Parameters
    ----------
    summaries : sequence of FitSummary
        Fits with the same quantile levels.
    include_file : bool
        Whether to add the column `file`.
    qualified_names : dict, optional
        Replacements for the names of parameters that are different quantities in different subjects.
    """
    qualified_names = qualified_names or {}
    quantile_indices = _get_quantile_indices(summaries[0].levels)
    rows = []
    for summary in summaries:
        subject, model = summary.record.subject, summary.record.model
        for name, (mean, sd, *quantiles) in summary.parameters.items():
            row: list[object] = [subject, model, qualified_names.get((subject, model, name), name), mean, sd]
            row += [quantiles[index] for index in quantile_indices.values()]
            if include_file:
                row.append(";".join(summary.record.files))
            rows.append([*row, summary.scales.get(name)])
    columns = ["subject", "model", "parameter", "mean", "sd", *quantile_indices]
    if include_file:
        columns.append("file")
    return pd.DataFrame(rows, columns=[*columns, "scale"])


def build_trajectory_table(summaries: Sequence[FitSummary], include_file: bool) -> pd.DataFrame:
    """Return the rows of trajectories.csv for the `summaries` of one subject.

    `include_file` adds the column `file`.
    """
    trials = summaries[0].trials
    models = [summary.record.model for summary in summaries for _ in summary.series_names]
    names = [name for summary in summaries for name in summary.series_names]
    estimates = np.concatenate([summary.estimates for summary in summaries])
    mean, sd, filtered, predicted, *quantiles = estimates.swapaxes(0, 1)
    quantile_indices = _get_quantile_indices(summaries[0].levels)
    columns = {
        "subject": summaries[0].record.subject,
        "model": np.array(models, dtype=object).repeat(len(trials)),
        "row": np.tile(trials["row"], len(names)),
        "trial": np.tile(trials["trial"], len(names)),
        "parameter": np.array(names, dtype=object).repeat(len(trials)),
        "mean": mean.ravel(),
        "sd": sd.ravel(),
        **{name: quantiles[index].ravel() for name, index in quantile_indices.items()},
        "filtered": filtered.ravel(),
        "predicted": predicted.ravel(),
    }
    if include_file:
        columns["file"] = np.tile(trials["file"], len(names))
    return pd.DataFrame(columns)


def _get_quantile_indices(levels: Sequence[float]) -> dict[str, int]:
    """Return the index in `levels` of each quantile column, with the default levels first."""
    ordered = [level for level in dict.fromkeys([*DEFAULT_QUANTILE_LEVELS, *levels]) if level in levels]
    return {format_quantile_name(level): levels.index(level) for level in ordered}


def _compute_ensemble_columns(
    records: Sequence[FitRecord | None], log_probabilities: np.ndarray
) -> dict[str, np.ndarray]:
    """Return Bayes factors against the best model, and standard deviations over a network's classifiers."""
    if any(record is None or record.has_evidence for record in records):
        return {}
    members = np.array([record.members for record in records if record])  # (model, classifier)
    best_index = np.argmax(log_probabilities)
    return {
        "probability_sd": softmax(members, axis=0).std(axis=1, ddof=1),
        "log10_bayes_factor": (log_probabilities - log_probabilities[best_index]) / np.log(10),
        "log10_bayes_factor_sd": (members - members[best_index]).std(axis=1, ddof=1) / np.log(10),
    }
