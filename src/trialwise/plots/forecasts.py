"""Figures of forecasts: one subject's against the outcomes, and each model's calibration."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from trialwise.analysis.forecast_scores import compute_pit_histogram
from trialwise.plots.sheet import MAX_PANEL_COLUMNS, Sheet, band, dot, label, line, set_integer_ticks, shade
from trialwise.plots.style import FONT_SIZE, INK, MUTED_COLOUR, colour, escape_label

MOVING_AVERAGE_WINDOW = 5


def plot_forecasts(table: pd.DataFrame, title: str) -> Figure:
    """Plot one subject's forecasts, and each model's cumulative log density relative to the best model's.

    The best model has the highest total log density. Only its 90% interval is shaded.

    Parameters
    ----------
    table : DataFrame
        One subject's rows of predictions.csv: model, trial, log_density, and for each measure
        `<measure>_observed` with either `p_<measure>` or `<measure>_median`, `_q05` and `_q95`.
    title : str

    Returns
    -------
    Figure
    """
    rows_by_model = dict(iter(table.groupby("model", sort=False)))
    best_model = max(rows_by_model, key=lambda model: rows_by_model[model]["log_density"].sum())
    measures = [str(name).removesuffix("_observed") for name in table if str(name).endswith("_observed")]
    sheet = Sheet(title, len(measures) + 1, 1, tall=1.5, gap=0.35, wide=True)
    *measure_panels, score_panel = (axes for (axes,) in sheet.panels)
    for index, (model, rows) in enumerate(rows_by_model.items()):
        trial = rows["trial"]
        style: dict[str, Any] = {"color": colour(index), "lw": 1.5 if model == best_model else 0.8}
        for axes, measure in zip(measure_panels, measures, strict=True):
            is_binary = f"{measure}_median" not in rows
            axes.plot(trial, rows[f"p_{measure}" if is_binary else f"{measure}_median"], **style)
            if model != best_model:
                continue
            observed = rows[f"{measure}_observed"]
            moving_average = observed.rolling(MOVING_AVERAGE_WINDOW, 1, center=True).mean()
            axes.plot(trial, moving_average, color=INK, lw=0.9, zorder=3)
            if not is_binary:
                shade(axes, trial, rows[f"{measure}_q05"], rows[f"{measure}_q95"], colour(index))
                axes.plot(trial, observed, "o", color=INK, ms=2.5)
            label(axes, y=measure)
        differences = rows["log_density"].to_numpy() - rows_by_model[best_model]["log_density"].to_numpy()
        score_panel.plot(trial, np.nancumsum(differences), **style)
    label(score_panel, "trial", "cumulative log score relative to the best")
    for axes in (*measure_panels, score_panel):
        axes.margins(x=0.005)
        set_integer_ticks(axes)
    sheet.key(
        [
            dot("data, moving average", lw=0.9, ms=2.5),
            band("90% predictive interval", colour(list(rows_by_model).index(best_model))),
            *(
                line(sheet.format_legend_label(model, len(rows_by_model) + 2), colour(index))
                for index, model in enumerate(rows_by_model)
            ),
        ]
    )
    return sheet.figure


def plot_calibration(table: pd.DataFrame, title: str) -> Figure:
    """Plot each model's histogram of the probability integral transform (PIT).

    It is uniform for calibrated forecasts, peaked for overdispersed ones and U-shaped for underdispersed.

    Parameters
    ----------
    table : DataFrame
        Columns model and pit, with a row for each forecast.
    title : str

    Returns
    -------
    Figure
    """
    histograms = list(compute_pit_histogram(table).groupby("model", sort=False))
    # One extra column is better than a second row with a single panel.
    column_count = len(histograms) if len(histograms) <= MAX_PANEL_COLUMNS + 1 else MAX_PANEL_COLUMNS
    sheet = Sheet(title, math.ceil(len(histograms) / column_count), column_count, tall=1.6, gap=0.8)
    panels = [axes for row in sheet.panels for axes in row]
    upper_limit = 1.1 * max(bins[["count", "q95"]].to_numpy().max() for _, bins in histograms) or 1
    for index, (axes, (model, bins)) in enumerate(zip(panels, histograms, strict=False)):
        axes.bar(bins["low"], bins["count"], 0.094, align="edge", color=colour(index))
        axes.axhspan(bins["q05"].iloc[0], bins["q95"].iloc[0], color=INK, alpha=0.18, lw=0, zorder=2)
        axes.axhline(bins["expected"].iloc[0], color=MUTED_COLOUR, lw=0.8)
        axes.set(xlim=(0, 1), ylim=(0, upper_limit), xticks=(0, 0.5, 1))
        axes.set_title(escape_label(model, 22, 2), size=FONT_SIZE, pad=2)
        label(axes, "quantile of the forecast", "trials" if index % column_count == 0 else "")
    for axes in panels[len(histograms) :]:
        axes.set_axis_off()
    sheet.key([band("90% interval under calibration", INK)])
    return sheet.figure
