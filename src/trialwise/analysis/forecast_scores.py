"""Scores of forecasts: log predictive density, interval coverage and calibration."""

import numpy as np
import pandas as pd
from scipy import special

CALIBRATION_BIN_COUNT = 10


def compute_subject_scores(predictions: pd.DataFrame) -> pd.DataFrame:
    """Average the forecasts of each subject and model.

    Parameters
    ----------
    predictions : DataFrame
        Columns subject, model, log_density and pit (probability integral transform), one row per trial.

    Returns
    -------
    DataFrame
        Columns subject, model, trials, log_density (nats per trial), coverage_50 and coverage_90.
    """
    distance = (predictions["pit"] - 0.5).abs()
    coverage = {f"coverage_{width}": (distance <= width / 200).where(distance.notna()) for width in (50, 90)}
    table = predictions[["subject", "model", "log_density"]].assign(**coverage)
    table = table.astype(dict.fromkeys(coverage, float)).groupby(["subject", "model"], sort=False)
    return table["log_density"].count().rename("trials").to_frame().join(table.mean()).reset_index()


def compute_group_scores(subject_scores: pd.DataFrame) -> pd.DataFrame:
    """Average the table of `compute_subject_scores` over the subjects who have every model.

    Returns
    -------
    DataFrame
        One row per model. behind_best is its deficit in nats per trial, error is that deficit's standard
        error over subjects, and best_for counts the subjects for whom it has the highest log density.
    """
    models = subject_scores["model"].unique()
    log_densities = subject_scores.pivot(index="subject", columns="model", values="log_density")[
        models
    ].dropna()
    table = subject_scores[subject_scores["subject"].isin(log_densities.index)].drop(
        columns=["subject", "trials"]
    )
    table = table.groupby("model").mean().reindex(models).rename_axis("model")
    if len(log_densities):
        deficits = log_densities.rsub(log_densities[log_densities.mean().idxmax()], axis=0)
        win_counts = log_densities.idxmax(axis=1).value_counts().reindex(models, fill_value=0)
        table = table.assign(behind_best=deficits.mean(), error=deficits.sem(), best_for=win_counts)
    return table.assign(subjects=len(log_densities)).reset_index()


def compute_pit_histogram(predictions: pd.DataFrame) -> pd.DataFrame:
    """Bin each model's `pit`. q05 and q95 are binomial quantiles of a calibrated model's count."""
    edges = np.linspace(0, 1, CALIBRATION_BIN_COUNT + 1)
    tables = []
    for model, pit in predictions.groupby("model", sort=False)["pit"]:
        counts = np.histogram(pit.dropna(), edges)[0]
        cumulative = special.bdtr(np.arange(counts.sum() + 1), counts.sum(), 1 / CALIBRATION_BIN_COUNT)
        low, high = np.searchsorted(cumulative, [0.05, 0.95])
        columns = {"model": model, "low": edges[:-1], "high": edges[1:], "count": counts}
        tables.append(pd.DataFrame(columns | {"expected": counts.mean(), "q05": low, "q95": high}))
    return pd.concat(tables, ignore_index=True)
