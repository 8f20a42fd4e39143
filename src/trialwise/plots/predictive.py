"""Figures of predictive checks: observed statistics over the 90% interval of the simulated ones.

Each table has the columns observed, median, q05 and q95, besides the key columns that its function lists.
"""

import math
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trialwise.analysis.predictive import QUANTILE_LEVELS_BY_NAME
from trialwise.plots.grouping import get_ordered_levels, split_groups
from trialwise.plots.sheet import (
    MAX_PANEL_COLUMNS,
    MAX_PANEL_ROWS,
    MODEL_COLOUR,
    Sheet,
    add_legend,
    band,
    dot,
    draw_intervals,
    get_palette,
    label,
    line,
    set_category_ticks,
    set_integer_ticks,
    shade,
)
from trialwise.plots.style import BAND_ALPHA, FONT_SIZE, INK, MUTED_COLOUR, escape_label, measure_label

# The number of legend rows under a panel.
MAX_LEGEND_ROWS = 3
# In characters: the width of the legends under all panels, of a marker, and of the longest label.
LEGEND_CHARACTERS = 120
LEGEND_HANDLE_CHARACTERS = 5
MAX_LEVEL_LENGTH = 40
# The fraction of the range of the quantiles that is shown beyond them.
QUANTILE_AXIS_MARGIN = 0.15
_INTERVAL_LABEL = "90% predictive interval"
_RESIDUAL_TITLES = {"rt": "response times", "upper": "choices", "correct": "accuracy"}


def plot_conditions(table: pd.DataFrame, title: str) -> Figure:
    """Plot each statistic against the levels, with a row of panels per measure and a column per condition.

    The key columns of `table` are condition, level, measure and statistic.
    """
    measures = split_groups(table, "measure", MAX_PANEL_ROWS)
    conditions = get_ordered_levels(table["condition"])[:MAX_PANEL_COLUMNS]
    sheet = Sheet(title, len(measures), len(conditions), tall=2.0)
    for panels, (measure, measure_rows) in zip(sheet.panels, measures, strict=False):
        for axes, condition in zip(panels, conditions, strict=False):
            levels = get_ordered_levels(table.loc[table["condition"] == condition, "level"])
            x = range(len(levels))
            condition_rows = measure_rows[measure_rows["condition"] == condition]
            for _, rows in split_groups(condition_rows, "statistic"):
                rows = rows.set_index("level").reindex(levels)
                axes.bar(
                    x, rows["q95"] - rows["q05"], 0.22, rows["q05"], color=MODEL_COLOUR, alpha=BAND_ALPHA
                )
                axes.plot(x, rows["median"], "_-", color=MODEL_COLOUR, lw=1, ms=9)
                axes.plot(x, rows["observed"], "o", color=INK, ms=4)
            if axes is panels[-1]:
                _label_quantiles(axes, condition_rows, levels)
            axes.use_sticky_edges = False
            set_category_ticks(axes, levels)
            has_x_label = panels is sheet.panels[-1] and condition != "all"
            label(axes, condition if has_x_label else "", measure if axes is panels[0] else "")
    sheet.key([dot("data"), line("model"), band(_INTERVAL_LABEL)])
    return sheet.figure


def _label_quantiles(axes: Axes, rows: pd.DataFrame, levels: list[Any]) -> None:
    """Label the observed quantiles beside the first or the last level, whichever has the wider spread."""
    quantiles = rows[rows["statistic"].isin(QUANTILE_LEVELS_BY_NAME)]
    first, last = (quantiles[quantiles["level"] == level] for level in (levels[0], levels[-1]))
    is_left = first["observed"].std() > last["observed"].std()
    x, alignment, labelled = (-0.15, "right", first) if is_left else (len(levels) - 0.85, "left", last)
    for statistic, value in labelled[["statistic", "observed"]].to_numpy():
        text = f"{QUANTILE_LEVELS_BY_NAME[statistic]:.0%}"
        axes.annotate(text, (x, value), size=FONT_SIZE - 2, color="#666666", va="center", ha=alignment)


def _create_condition_panels(
    table: pd.DataFrame, title: str, x_label: str, y_label: str
) -> tuple[Sheet, list[tuple[Axes, Any, pd.DataFrame]]]:
    """Create a panel for each condition, and return the (panel, colour, rows) of each level."""
    conditions = split_groups(table, "condition", MAX_PANEL_COLUMNS)
    sheet = Sheet(title, 1, len(conditions), tall=3.0, bottom=1.15)
    legend_width = int(LEGEND_CHARACTERS / max(len(conditions), 1.5))
    level_series = []
    for axes, (condition, condition_rows) in zip(sheet.panels[0], conditions, strict=False):
        levels = split_groups(condition_rows, "level")
        label_length = max(measure_label(str(level)) for level, _ in levels)
        label_length = min(label_length, MAX_LEVEL_LENGTH, legend_width - LEGEND_HANDLE_CHARACTERS)
        legend_columns = legend_width // (label_length + LEGEND_HANDLE_CHARACTERS)
        handles = []
        for colour, (level, rows) in zip(get_palette(len(levels)), levels, strict=True):
            level_series.append((axes, colour, rows))
            handles.append(dot(escape_label(level, min(MAX_LEVEL_LENGTH, legend_width)), colour))
        label(axes, x_label, y_label if axes is sheet.panels[0][0] else "")
        if condition != "all":
            axes.set_title(escape_label(condition, 28), size=FONT_SIZE, pad=2)
            stride = math.ceil(len(handles) / (MAX_LEGEND_ROWS * legend_columns))
            add_legend(
                axes,
                handles[::stride],
                loc="upper center",
                bbox_to_anchor=(0.5, -0.16),
                ncols=legend_columns,
                handletextpad=0,
                columnspacing=0.6,
            )
    return sheet, level_series


def plot_quantile_probability(table: pd.DataFrame, title: str) -> Figure:
    """Plot each response's RT quantiles (s) against its proportion, with a panel per condition.

    The key columns of `table` are condition, level, response and statistic.
    """
    sheet, level_series = _create_condition_panels(table, title, "response proportion", "rt")
    for axes, colour, level_rows in level_series:
        for _, rows in split_groups(level_rows, "response"):
            is_proportion = rows["statistic"] == "share"
            proportion = rows[is_proportion].iloc[0]
            quantiles = rows[~is_proportion]
            simulated_x = [proportion["median"]] * len(quantiles)
            observed_x = [proportion["observed"]] * len(quantiles)
            axes.vlines(simulated_x, quantiles["q05"], quantiles["q95"], color=colour, alpha=0.4, lw=1.5)
            axes.hlines(
                quantiles["median"], proportion["q05"], proportion["q95"], color=colour, alpha=0.4, lw=1.5
            )
            axes.plot(simulated_x, quantiles["median"], "+", color=colour, ms=6)
            axes.plot(observed_x, quantiles["observed"], "o", color=colour, ms=4)
        axes.set_xlim(-0.02, 1.02)
    for axes, (_, rows) in zip(sheet.panels[0], split_groups(table, "condition"), strict=False):
        # The intervals of a rare response can be seconds wide, so only the points set the range.
        points = rows.loc[rows["statistic"] != "share", ["observed", "median"]].stack().dropna()
        if margin := QUANTILE_AXIS_MARGIN * (points.max() - points.min() if len(points) else 0):
            axes.set_ylim(max(points.min() - margin, 0), points.max() + margin)
    sheet.key(
        [dot("data: quantiles from 10% to 90%"), dot(f"model, with {_INTERVAL_LABEL}", marker="+", ms=7)]
    )
    return sheet.figure


def plot_conditional_accuracy(table: pd.DataFrame, title: str) -> Figure:
    """Plot the accuracy in each RT bin against the bin's median RT (s), with a panel per condition.

    The key columns of `table` are condition, level, bin and measure.
    """
    binary_measure = next((name for name in table["measure"].unique() if name != "rt"), "correct")
    sheet, level_series = _create_condition_panels(table, title, "rt", binary_measure)
    for axes, colour, rows in level_series:
        _draw_against_rt(axes, rows, "bin", binary_measure, colour, _count_series(level_series, axes))
    sheet.key([dot("data: quintiles", lw=0.8, ls=":"), line("model", INK), band(_INTERVAL_LABEL, INK)])
    return sheet.figure


def plot_delta_function(table: pd.DataFrame, title: str) -> Figure:
    """Plot the difference between two levels' RT quantiles against their mean (s), per condition.

    The key columns of `table` are condition, level, statistic and measure.
    """
    sheet, level_series = _create_condition_panels(table, title, "rt", "difference in response time (s)")
    for axes, colour, rows in level_series:
        axes.axhline(0, color=MUTED_COLOUR, lw=0.6)
        _draw_against_rt(axes, rows, "statistic", "delta", colour, _count_series(level_series, axes))
    data_label = "data: quantiles from 10% to 90%"
    sheet.key([dot(data_label, lw=0.8, ls=":"), line("model", INK), band(_INTERVAL_LABEL, INK)])
    return sheet.figure


def _count_series(level_series: list[tuple[Axes, Any, pd.DataFrame]], axes: Axes) -> int:
    return sum(panel is axes for panel, _, _ in level_series)


def _draw_against_rt(
    axes: Axes, rows: pd.DataFrame, key: str, measure: str, colour: Any, series_count: int
) -> None:
    """Draw `measure` against the measure "rt" of the same `key`: the data, and the simulations."""
    values = rows[rows["measure"] == measure].set_index(key)
    rts = rows[rows["measure"] == "rt"].set_index(key).reindex(values.index)
    draw_intervals(axes, rts["median"], values["q05"], values["q95"], colour, series_count)
    axes.plot(rts["median"], values["median"], color=colour, lw=1.2)
    axes.plot(rts["observed"], values["observed"], "o:", color=colour, ms=4, lw=0.8)


def plot_series(table: pd.DataFrame, title: str) -> Figure:
    """Plot the moving average of each measure over trials.

    The key columns of `table` are measure and trial.
    """
    measures = split_groups(table, "measure", MAX_PANEL_ROWS)
    sheet = Sheet(title, len(measures), 1, tall=1.5, gap=0.35, wide=True)
    for (axes,), (measure, rows) in zip(sheet.panels, measures, strict=False):
        rows = rows.sort_values("trial")
        shade(axes, rows["trial"], rows["q05"], rows["q95"])
        axes.plot(rows["trial"], rows["median"], color=MODEL_COLOUR, lw=1)
        axes.plot(rows["trial"], rows["observed"], color=INK, lw=0.9)
        axes.margins(x=0)
        set_integer_ticks(axes)
        label(axes, "trial" if axes is sheet.panels[-1][0] else "", measure)
    sheet.key([line("data, moving average", INK), line("model"), band(_INTERVAL_LABEL)])
    return sheet.figure


def plot_autocorrelation(table: pd.DataFrame, title: str) -> Figure:
    """Plot the autocorrelation of each measure's residuals against the lag, in trials.

    The key columns of `table` are measure and lag.
    """
    measures = split_groups(table, "measure", MAX_PANEL_COLUMNS)
    sheet = Sheet(title, 1, len(measures), tall=1.9)
    for axes, (measure, rows) in zip(sheet.panels[0], measures, strict=False):
        shade(axes, rows["lag"], rows["q05"], rows["q95"])
        axes.axhline(0, color=MUTED_COLOUR, lw=0.6)
        axes.vlines(rows["lag"], 0, rows["observed"], color=INK, lw=1)
        axes.plot(rows["lag"], rows["observed"], "o", color=INK, ms=3.5)
        set_integer_ticks(axes)
        label(axes, "lag (trials)", "autocorrelation" if axes is sheet.panels[0][0] else "")
        axes.set_title(_RESIDUAL_TITLES.get(measure, escape_label(measure)), size=FONT_SIZE, pad=2)
    sheet.key([dot("data"), band(_INTERVAL_LABEL)])
    return sheet.figure
