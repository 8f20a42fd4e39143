"""Model probabilities and posterior means against the scale factor of the priors."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trialwise.plots.grouping import split_groups
from trialwise.plots.sheet import add_legend, dot, get_palette, label, line
from trialwise.plots.style import (
    DPI,
    FONT_SIZE,
    INK,
    MUTED_COLOUR,
    NotebookFigure,
    apply_axes_style,
    escape_label,
)

MAX_PARAMETER_ROWS = 40
FACTOR_MARKERS = "osD^v"
_QUARTILES = [0.25, 0.5, 0.75]
_KEY_COLUMNS = ["model", "parameter", "kind"]


def plot_sensitivity(
    evidence: pd.DataFrame, parameters: pd.DataFrame, scope: str, shift_threshold: float
) -> Figure:
    """Plot the shifts of the posterior means and, for several models, their comparison at each factor.

    Parameters
    ----------
    evidence : DataFrame
        Columns subject, model, factor, probability and log_evidence (nats).
    parameters : DataFrame
        Columns model, parameter, kind, factor and shift (posterior SDs), with a row per subject. The
        `MAX_PARAMETER_ROWS` parameters with the largest median shifts are plotted.
    scope : str
        A description of the priors that were scaled, for the title.
    shift_threshold : float
        The half-width of the shaded range of negligible shifts, in posterior SDs.

    Returns
    -------
    Figure
    """
    shifts = parameters[parameters["factor"] != 1].groupby([*_KEY_COLUMNS, "factor"], sort=False)["shift"]
    quartiles = shifts.quantile(np.array(_QUARTILES))
    max_shifts = quartiles.xs(0.5, level=-1).abs().groupby(_KEY_COLUMNS, sort=False).max()
    largest_indices = np.argsort(-max_shifts.fillna(0).to_numpy())[:MAX_PARAMETER_ROWS]
    row_keys = max_shifts.index[np.sort(largest_indices)]
    height = max(5.2, 1.8 + 0.2 * len(row_keys))
    figure = NotebookFigure((10, height), DPI, facecolor="white", layout="constrained")
    note = textwrap.fill(escape_label(scope, 400), 135)
    figure.suptitle(f"Sensitivity to the priors. {note}", x=0.01, ha="left", size=FONT_SIZE)
    if len(evidence) and evidence["model"].nunique() > 1:
        panels = figure.subplot_mosaic([["probability", "shift"], ["evidence", "shift"]])
        _plot_model_comparison(panels["probability"], panels["evidence"], evidence)
        shift_axes = panels["shift"]
    else:
        shift_axes = figure.add_subplot()
    _plot_shifts(shift_axes, quartiles, row_keys, shift_threshold)
    return figure


def _plot_model_comparison(probability_axes: Axes, evidence_axes: Axes, evidence: pd.DataFrame) -> None:
    models = evidence["model"].unique()
    _plot_means_by_factor(probability_axes, evidence, "probability", "mean model probability")
    probability_axes.set_ylim(0, 1)
    handles = [
        line(escape_label(model, 24), colour)
        for model, colour in zip(models, get_palette(len(models)), strict=True)
    ]
    add_legend(probability_axes, handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=min(len(models), 4))
    # Without a log evidence, the log probability differs from it by a constant that centring removes.
    log_evidence = evidence["log_evidence"].fillna(np.log(evidence["probability"].clip(lower=1e-300)))
    centred = log_evidence - log_evidence.groupby([evidence["subject"], evidence["factor"]]).transform("mean")
    _plot_means_by_factor(
        evidence_axes, evidence.assign(centred=centred), "centred", "nats over the models' average"
    )


def _plot_means_by_factor(axes: Axes, evidence: pd.DataFrame, column: str, y_label: str) -> None:
    apply_axes_style(axes)
    factors = np.unique(evidence["factor"])
    models = evidence.groupby("model", sort=False)
    for colour, (_, rows) in zip(get_palette(len(models)), models, strict=True):
        axes.plot(rows.groupby("factor")[column].mean(), "o-", color=colour, ms=4, clip_on=False)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(factors, ["as fitted" if factor == 1 else f"× {factor:g}" for factor in factors])
    label(axes, "width of the priors", y_label)


def _plot_shifts(axes: Axes, quartiles: pd.Series, row_keys: pd.Index, shift_threshold: float) -> None:
    apply_axes_style(axes)
    axes.axvspan(-shift_threshold, shift_threshold, color="#ececec", lw=0)
    axes.axvline(0, color=MUTED_COLOUR, lw=0.6)
    factors = split_groups(quartiles.unstack(sort=False).reset_index("factor"), "factor")
    handles = []
    for index, (factor, rows) in enumerate(factors):
        low, median, high = rows.reindex(row_keys)[_QUARTILES].to_numpy().T
        y = np.arange(len(row_keys)) + 0.6 * ((index + 0.5) / len(factors) - 0.5)
        style: dict[str, Any] = {
            "marker": FACTOR_MARKERS[index % len(FACTOR_MARKERS)],
            "ms": 4,
            "mfc": "white" if factor < 1 else INK,
        }
        axes.hlines(y, low, high, color=MUTED_COLOUR, lw=1)
        axes.plot(median, y, color=INK, lw=0, **style)
        handles.append(dot(f"× {factor:g}", **style))
    axes.set_yticks(range(len(row_keys)), [_format_row_label(*key) for key in row_keys])
    axes.set_ylim(max(len(row_keys), 1) - 0.5, -0.5)
    axes.set_xlabel("shift of the mean, in posterior SDs\n(subjects' median and quartiles)", size=FONT_SIZE)
    add_legend(axes, handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=len(FACTOR_MARKERS))


def _format_row_label(model: str, parameter: str, kind: str) -> str:
    suffix = " (path)" if kind == "path" else ""
    return f"{escape_label(model, 18)}: {escape_label(parameter, 26)}{suffix}"
