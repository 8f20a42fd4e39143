"""Figures with subjects on the x axis: model probabilities, and the permutation test of change."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trialwise.analysis.permutation_test import MIN_LOG_BAYES_FACTOR
from trialwise.plots.sheet import MODEL_COLOUR, Sheet, dot, label, line, set_category_ticks
from trialwise.plots.style import INK, MUTED_COLOUR, colour

MAX_SEPARATE_BARS = 60
MARKERS = "osD^v<>P"
# The axis of relative log evidence is linear within this many nats of 0, and logarithmic beyond.
LINEAR_RANGE_NATS = 3
_RELATIVE_EVIDENCE_TICKS = (0, -3, -10, -100, -1000, -10_000)


def plot_evidence(evidence: pd.DataFrame, title: str) -> Figure:
    """Plot each subject's model probabilities, and each log evidence relative to the subject's highest.

    Parameters
    ----------
    evidence : DataFrame
        Columns subject, model, probability and log_evidence (nats). If every log_evidence is NaN, the
        second panel is omitted.
    title : str

    Returns
    -------
    Figure
    """
    models = list(evidence["model"].unique())
    subjects = list(evidence["subject"].unique())
    by_subject = evidence.pivot(index="subject", columns="model").loc[subjects]
    log_evidence = by_subject["log_evidence"][models].astype(float)
    has_evidence = bool(log_evidence.notna().any(axis=None))
    sheet = Sheet(title, 2 if has_evidence else 1, 1, tall=1.6, gap=0.45, wide=True)
    _plot_stacked_probabilities(sheet.panels[0][0], by_subject["probability"][models].astype(float))
    label(sheet.panels[0][0], "" if has_evidence else "subject", "posterior model probability")
    if has_evidence:
        _plot_relative_evidence(sheet.panels[1][0], log_evidence.sub(log_evidence.max(axis=1), axis=0))
    for (axes,) in sheet.panels:
        set_category_ticks(axes, subjects)
    sheet.key(
        [
            dot(sheet.format_legend_label(model, len(models)), colour(index), marker=_get_marker(index), ms=7)
            for index, model in enumerate(models)
        ]
    )
    return sheet.figure


def _get_marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def _plot_stacked_probabilities(axes: Axes, probabilities: pd.DataFrame) -> None:
    x = np.arange(len(probabilities))
    probabilities = probabilities.fillna(0)
    tops = probabilities.cumsum(axis=1)
    for index, model in enumerate(probabilities):
        bottoms = tops[model] - probabilities[model]
        if len(x) <= MAX_SEPARATE_BARS:
            axes.bar(x, probabilities[model], 0.8, bottoms, color=colour(index))
        else:
            axes.fill_between(x, bottoms, tops[model], step="mid", color=colour(index), lw=0)
    axes.set_ylim(0, 1)


def _plot_relative_evidence(axes: Axes, relative_evidence: pd.DataFrame) -> None:
    subject_count, model_count = relative_evidence.shape
    marker_size = 4 if subject_count <= MAX_SEPARATE_BARS else 2
    for index, model in enumerate(relative_evidence):
        x = np.arange(subject_count) + 0.5 * ((index + 0.5) / model_count - 0.5)
        axes.plot(x, relative_evidence[model], _get_marker(index), color=colour(index), ms=marker_size)
    lower_limit = min(1.5 * relative_evidence.min(axis=None), -LINEAR_RANGE_NATS)
    ticks = [tick for tick in _RELATIVE_EVIDENCE_TICKS if tick >= lower_limit]
    axes.set_yscale("symlog", linthresh=LINEAR_RANGE_NATS)
    axes.set_ylim(lower_limit, 0.4)
    axes.set_yticks(ticks, map(str, ticks))
    label(axes, "subject", "log Bayes factor against the best model")


def plot_change(table: pd.DataFrame, title: str) -> Figure:
    """Plot each subject's log Bayes factor for the real trial order against permuted orders.

    Parameters
    ----------
    table : DataFrame
        Columns subject, log_bayes_factor (nats) and changed (nullable boolean).
    title : str

    Returns
    -------
    Figure
    """
    sheet = Sheet(title, 1, 1, tall=1.8, wide=True)
    axes = sheet.panels[0][0]
    x = np.arange(len(table))
    log_bayes_factors = table["log_bayes_factor"].to_numpy(dtype=float)
    has_changed = table["changed"].fillna(False).to_numpy(dtype=bool)
    marker_size = 5 if len(table) <= MAX_SEPARATE_BARS else 3
    axes.axhline(MIN_LOG_BAYES_FACTOR, color=MUTED_COLOUR, lw=0.8, ls="--")
    axes.vlines(x, 0, log_bayes_factors, color=MUTED_COLOUR, lw=0.6)
    axes.plot(x[has_changed], log_bayes_factors[has_changed], "o", color=MODEL_COLOUR, ms=marker_size)
    axes.plot(x[~has_changed], log_bayes_factors[~has_changed], "o", color=INK, mfc="white", ms=marker_size)
    set_category_ticks(axes, list(table["subject"]))
    label(axes, "subject", "log Bayes factor")
    threshold_label = "criterion: a Bayes factor of 150"
    sheet.key(
        [
            dot("changed", MODEL_COLOUR),
            dot("no evidence of change", mfc="white"),
            line(threshold_label, MUTED_COLOUR, ls="--", lw=0.8),
        ]
    )
    return sheet.figure
