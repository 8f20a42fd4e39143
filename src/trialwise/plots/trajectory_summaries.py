"""Figures of trajectory summaries: condition means, contrasts, jumps and event-aligned means."""

import math
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trialwise.plots.grouping import get_ordered_levels, split_groups
from trialwise.plots.sheet import (
    MAX_LEGEND_ENTRIES,
    MAX_OVERLAID_BANDS,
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
)
from trialwise.plots.style import FONT_SIZE, INK, MUTED_COLOUR, escape_label

MAX_CONTRASTS = 30
# With more pairs of levels, only the contrasts against each condition's first level are plotted.
MAX_PAIRWISE_CONTRASTS = 15
# Up to this many types of event are drawn two to a row of panels, and more `MAX_OVERLAID_BANDS` to a row.
MAX_PAIRED_EVENTS = 6


def plot_means(table: pd.DataFrame, title: str) -> Figure:
    """Plot means and 90% intervals by level, with a row of panels per condition and a column per parameter.

    `table` has the columns parameter, condition, level, mean, q05 and q95.
    """
    conditions = split_groups(table, "condition", MAX_PANEL_ROWS)
    parameters = get_ordered_levels(table["parameter"])[:MAX_PANEL_COLUMNS]
    sheet = Sheet(title, len(conditions), len(parameters), tall=1.6, gap=0.65)
    for panels, (condition, condition_rows) in zip(sheet.panels, conditions, strict=False):
        levels = get_ordered_levels(condition_rows["level"])
        for axes, parameter in zip(panels, parameters, strict=False):
            rows = condition_rows[condition_rows["parameter"] == parameter].set_index("level").reindex(levels)
            axes.vlines(range(len(levels)), rows["q05"], rows["q95"], color=MODEL_COLOUR, lw=1.5)
            axes.plot(range(len(levels)), rows["mean"], "o-", color=MODEL_COLOUR, ms=4.5, lw=0.6)
            set_category_ticks(axes, levels)
            label(axes, "" if condition == "all" else condition, parameter)
    sheet.key([dot("mean, with its 90% credible interval", MODEL_COLOUR, lw=1.5)])
    return sheet.figure


def plot_contrasts(table: pd.DataFrame, title: str) -> Figure:
    """Plot the difference between each pair of levels and its 90% interval, with a panel per parameter.

    `table` has the columns parameter, condition, level, reference, mean, q05 and q95.
    """
    key_columns = ["condition", "level", "reference"]
    parameters = get_ordered_levels(table["parameter"])[:MAX_PANEL_COLUMNS]
    pairs = table[key_columns].drop_duplicates()
    if len(pairs) > MAX_PAIRWISE_CONTRASTS:
        pairs = pairs[pairs["reference"] == pairs.groupby("condition")["reference"].transform("first")]
    pairs = pairs.head(MAX_CONTRASTS)
    sheet = Sheet(title, 1, len(parameters), tall=0.4 + 0.22 * len(pairs), left=3.2, wide=True)
    tick_labels = [
        f"{escape_label(condition, 18)}: {escape_label(level, 14)} − {escape_label(reference, 14)}"
        for condition, level, reference in pairs.to_numpy()
    ]
    for axes, parameter in zip(sheet.panels[0], parameters, strict=False):
        rows = pairs.merge(table[table["parameter"] == parameter], "left", on=key_columns)
        axes.axvline(0, color=MUTED_COLOUR, lw=0.8)
        axes.hlines(rows.index, rows["q05"], rows["q95"], color=MODEL_COLOUR, lw=1.5)
        axes.plot(rows["mean"], rows.index, "o", color=MODEL_COLOUR, ms=4.5)
        axes.set_yticks(rows.index, tick_labels if axes is sheet.panels[0][0] else [""] * len(tick_labels))
        axes.set_ylim(len(pairs) - 0.4, -0.6)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        label(axes, parameter)
    sheet.key([dot("difference, with its 90% credible interval", MODEL_COLOUR, lw=1.5)])
    return sheet.figure


def plot_jumps(table: pd.DataFrame, title: str) -> Figure:
    """Plot the probability of a jump on each trial, with a panel per parameter.

    `table` has the columns parameter, trial, probability and optionally size, the minimum step that counts.
    """
    parameters = split_groups(table, "parameter", MAX_PANEL_ROWS)
    sheet = Sheet(title, len(parameters), 1, tall=1.1, gap=0.5, wide=True)
    for (axes,), (parameter, rows) in zip(sheet.panels, parameters, strict=False):
        axes.vlines(rows["trial"], 0, rows["probability"], color=MODEL_COLOUR, lw=1)
        size = rows["size"].iloc[0] if "size" in rows else np.nan
        suffix = "" if np.isnan(size) else f": a step over {size:.2g}"
        axes.set_title(escape_label(parameter) + suffix, size=FONT_SIZE, loc="left", pad=2)
        axes.set_ylim(0, 1 if "size" in rows else None)
        axes.margins(x=0)
        set_integer_ticks(axes)
        label(axes, "trial" if axes is sheet.panels[-1][0] else "", "probability")
    return sheet.figure


def plot_events(table: pd.DataFrame, title: str) -> Figure:
    """Plot means and 90% bands against the offset from each type of event, with a column per parameter.

    Many types of event are divided among rows of panels. `table` has the columns parameter, event,
    offset (trials), mean, q05 and q95.
    """
    parameters = split_groups(table, "parameter", MAX_PANEL_COLUMNS)
    events = sorted(table["event"].unique())
    row_size = 2 if MAX_OVERLAID_BANDS < len(events) <= MAX_PAIRED_EVENTS else MAX_OVERLAID_BANDS
    event_rows = list(batched(events, max(row_size, math.ceil(len(events) / MAX_PANEL_ROWS)), strict=False))
    sheet = Sheet(
        title, len(event_rows), len(parameters), tall=2.2 if len(event_rows) == 1 else 1.3, gap=0.6, wide=True
    )
    for panels, row_events in zip(sheet.panels, event_rows, strict=True):
        colours = dict(zip(row_events, get_palette(len(row_events)), strict=True))
        for axes, first_axes, (parameter, rows) in zip(panels, sheet.panels[0], parameters, strict=False):
            _draw_events(axes, rows, colours)
            label(axes, "trials from the event" * (panels is sheet.panels[-1]), parameter)
            if axes is not first_axes:
                axes.sharey(first_axes)
        handles = [
            line(sheet.format_legend_label(event, len(colours) + 1), colour)
            for event, colour in colours.items()
        ]
        handles = handles[:: math.ceil(len(handles) / (MAX_LEGEND_ENTRIES - 1))]
        if panels is sheet.panels[0]:
            sheet.key([*handles, band("90% credible interval", INK)])
        else:
            add_legend(panels[0], handles, loc="lower left", bbox_to_anchor=(0, 0.98), ncols=len(handles))
    return sheet.figure


def _draw_events(axes: Axes, table: pd.DataFrame, colours: dict[str, Any]) -> None:
    axes.axvline(-0.5, color=MUTED_COLOUR, lw=0.8, ls="--")
    for event, rows in split_groups(table[table["event"].isin(colours)], "event"):
        rows = rows.sort_values("offset")
        draw_intervals(axes, rows["offset"], rows["q05"], rows["q95"], colours[event], len(colours))
        axes.plot(rows["offset"], rows["mean"], color=colours[event], lw=1.4)
    axes.margins(x=0)
    set_integer_ticks(axes)
