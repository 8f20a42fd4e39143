"""Agreement between separate fits to each cue."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import special

from trialwise.results.record import FitSummary

TOTAL_LABEL = "(all)"
_Z90 = float(special.ndtri(0.95))


def tabulate_cue_evidence(summaries: Iterable[FitSummary]) -> pd.DataFrame:
    """Each cue's evidence, then their sum. `probability` compares the models within a subject's cue."""
    columns = ["subject", "model", "cue", "trials", "log_evidence", "error", "free_energy"]
    rows = []
    for summary in summaries:
        record = summary.record
        cues = {cue: asdict(evidence) for cue, evidence in summary.cues.items()}
        total = {name: getattr(record, name) for name in columns[4:]}
        total["trials"] = sum(evidence["trials"] for evidence in cues.values())
        evidence_by_cue = [*cues.items(), (TOTAL_LABEL, total)]
        rows += [
            {"subject": record.subject, "model": record.model, "cue": cue, **evidence}
            for cue, evidence in evidence_by_cue
        ]
    table = pd.DataFrame(rows, columns=columns).astype({"free_energy": float})
    return table.assign(
        probability=table.groupby(["subject", "cue"])["log_evidence"].transform(special.softmax)
    )


def tabulate_cue_estimates(summaries: Iterable[FitSummary]) -> pd.DataFrame:
    """Each cue's posterior median, and the SD that its 90% interval implies.

    Both are of the logarithm (`log` is True) where a parameter is positive in every fit.
    """
    rows = []
    for summary in summaries:
        # The mean and the SD precede the quantiles.
        quantile_indices = [2 + summary.levels.index(level) for level in (0.05, 0.5, 0.95)]
        for cue, evidence in summary.cues.items():
            for shared_name, name in evidence.parameter_names.items():
                quantiles = [summary.parameters[name][index] for index in quantile_indices]
                rows.append([summary.record.subject, summary.record.model, shared_name, cue, *quantiles])
    table = pd.DataFrame(rows, columns=["subject", "model", "parameter", "cue", "low", "estimate", "high"])
    table["log"] = table.groupby(["model", "parameter"])["low"].transform("min") > 0
    quantile_columns = ["low", "estimate", "high"]
    table.loc[table["log"], quantile_columns] = np.log(table.loc[table["log"], quantile_columns])
    return table.assign(sd=(table.pop("high") - table.pop("low")) / (2 * _Z90))


def compute_cue_agreement(estimates: pd.DataFrame) -> pd.DataFrame:
    """Compare the estimates of each parameter for each pair of cues, over the subjects who have both.

    Parameters
    ----------
    estimates : DataFrame
        The result of `tabulate_cue_estimates`.

    Returns
    -------
    DataFrame
        correlation is between the two cues' estimates, and is NaN for fewer than three subjects. within_sd
        is the SD of an estimate about its subject's mean, and between_sd is the SD of those means. consistent
        is the fraction of subjects for whom the 90% interval of the difference includes 0.
    """
    rows = []
    for (model, parameter), table in estimates.groupby(["model", "parameter"], sort=False):
        by_subject = table.pivot(index="subject", columns="cue", values=["estimate", "sd"])
        for cue, other_cue in combinations(by_subject["estimate"].columns, 2):
            paired = by_subject[by_subject["estimate"][[cue, other_cue]].notna().all(axis=1)]
            if paired.empty:
                continue
            first, second = paired["estimate"][cue], paired["estimate"][other_cue]
            half_width = _Z90 * np.hypot(paired["sd"][cue], paired["sd"][other_cue])
            key = model, parameter, "log" if table["log"].iloc[0] else "linear", cue, other_cue, len(paired)
            within_sd = np.sqrt(((first - second) ** 2).mean() / 2)
            between_sd = ((first + second) / 2).std()
            consistent_fraction = ((first - second).abs() < half_width).mean()
            correlation = first.corr(second) if len(paired) > 2 else np.nan
            rows.append([*key, correlation, within_sd, between_sd, consistent_fraction])
    columns = ["model", "parameter", "scale", "cue", "other_cue", "subjects", "correlation"]
    return pd.DataFrame(rows, columns=[*columns, "within_sd", "between_sd", "consistent"])
