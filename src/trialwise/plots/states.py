"""Figures of hidden states: their occupancy, and the psychometric curve in each."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from trialwise.plots.grouping import get_ordered_levels, split_groups
from trialwise.plots.sheet import MAX_PANEL_COLUMNS, Sheet, band, dot, label, line, set_category_ticks, shade
from trialwise.plots.style import MUTED_COLOUR, escape_label, get_state_colour

MAX_CURVE_PANELS = 12
CURVE_PANELS_PER_ROW = 3
MAX_LABELLED_VALUES = 4
# The fraction of the distance between levels that the bars of one level fill.
BAR_GROUP_WIDTH = 0.8


def plot_psychometric_curves(table: pd.DataFrame, title: str) -> Figure:
    """Plot the proportion of upper responses, with a panel for each column and a curve for each state.

    `table` has the columns state, column, level, value, response, observed and median, and optionally q05
    and q95.
    """
    columns = split_groups(table, "column", MAX_CURVE_PANELS)
    states = sorted(table["state"].unique())
    row_count = math.ceil(len(columns) / CURVE_PANELS_PER_ROW)
    sheet = Sheet(title, row_count, min(len(columns), CURVE_PANELS_PER_ROW), tall=2.2, gap=0.65)
    panels = [axes for row in sheet.panels for axes in row]
    for axes in panels[len(columns) :]:
        axes.remove()
    for index, (axes, (column, column_rows)) in enumerate(zip(panels, columns, strict=False)):
        column_rows = column_rows.assign(x=column_rows["value"])
        if column_rows["value"].hasnans:
            levels = get_ordered_levels(column_rows["level"])
            column_rows["x"] = column_rows["level"].map(levels.index)
            set_category_ticks(axes, levels)
        elif (values := column_rows["value"].round(3).unique()).size <= MAX_LABELLED_VALUES:
            axes.set_xticks(values)
        for state, rows in column_rows.sort_values("x").groupby("state"):
            state_colour = get_state_colour(states.index(state))
            if "q05" in rows:
                shade(axes, rows["x"], rows["q05"], rows["q95"], state_colour)
            axes.plot(rows["x"], rows["median"], color=state_colour, lw=1.4)
            axes.plot(rows["x"], rows["observed"], "o", color=state_colour, ms=4)
        axes.axhline(0.5, color=MUTED_COLOUR, lw=0.5, zorder=0)
        axes.set(ylim=(-0.03, 1.03), yticks=[0, 0.5, 1])
        y_label = f"P(response = {table['response'].iloc[0]})"
        label(axes, column, "" if index % CURVE_PANELS_PER_ROW else y_label)
    handles = [line(escape_label(state, 16), get_state_colour(index)) for index, state in enumerate(states)]
    intervals = [band("90% predictive interval", MUTED_COLOUR)] if "q05" in table else []
    sheet.key([*handles, dot("data", MUTED_COLOUR), *intervals])
    return sheet.figure


def plot_state_occupancy(table: pd.DataFrame, title: str) -> Figure:
    """Plot each state's fraction of the trials with its 90% interval, with a panel for each condition.

    `table` has the columns state, condition, level, mean, q05 and q95.
    """
    conditions = split_groups(table, "condition", MAX_PANEL_COLUMNS)
    states = sorted(table["state"].unique())
    sheet = Sheet(title, 1, len(conditions))
    width = BAR_GROUP_WIDTH / len(states)
    for axes, (condition, condition_rows) in zip(sheet.panels[0], conditions, strict=True):
        levels = get_ordered_levels(condition_rows["level"])
        for index, state in enumerate(states):
            rows = condition_rows[condition_rows["state"] == state].set_index("level").reindex(levels)
            x = np.arange(len(levels)) + (index - (len(states) - 1) / 2) * width
            axes.bar(x, rows["mean"], 0.9 * width, color=get_state_colour(index), alpha=0.6)
            axes.vlines(x, rows["q05"], rows["q95"], color=get_state_colour(index), lw=1.5)
        axes.set(ylim=(0, 1), yticks=[0, 0.5, 1])
        set_category_ticks(axes, levels)
        label(
            axes,
            "" if condition == "all" else condition,
            "proportion of trials" * (axes is sheet.panels[0][0]),
        )
    handles = [
        line(escape_label(state, 16), get_state_colour(index), lw=6, alpha=0.6)
        for index, state in enumerate(states)
    ]
    sheet.key([*handles, line("90% credible interval", MUTED_COLOUR)])
    return sheet.figure
