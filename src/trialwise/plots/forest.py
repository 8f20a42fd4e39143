"""The forest plot of a population's effects and correlations."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trialwise.plots.sheet import FIGURE_WIDTH, MODEL_COLOUR
from trialwise.plots.style import (
    DPI,
    FONT_SIZE,
    INK,
    MUTED_COLOUR,
    NotebookFigure,
    apply_axes_style,
    escape_label,
)

MAX_ROWS = 40
# Effects share an axis if the largest of their intervals reaches at most this many times as far from 0.
MAX_EXTENT_RATIO = 20
_MAX_LABEL_LENGTH = 80

# In inches.
_ROW_HEIGHT = 0.22
_PANEL_GAP = 0.6
_TOP_MARGIN = 0.7
_LEFT_MARGIN = 5.0
_RIGHT_MARGIN = 1.1

_AXIS_LABELS = {
    "identity": "effect, in the parameter's units",
    "log": "effect on the log scale",
    "logit": "effect on the logit scale",
}


def plot_forest(effects: pd.DataFrame, correlations: pd.DataFrame, title: str) -> Figure:
    """Plot posterior means and 90% intervals, with each effect's log Bayes factor.

    Parameters
    ----------
    effects, correlations : DataFrame
        Rows of population.csv for one model. The first `MAX_ROWS` of each are drawn.
    title : str

    Returns
    -------
    Figure
    """
    panels = [
        (_AXIS_LABELS.get(str(scale), "effect"), rows)
        for scale, same_scale in effects.head(MAX_ROWS).groupby("scale", sort=False, dropna=False)
        for rows in _split_by_extent(same_scale)
    ]
    if len(correlations):
        panels.append(("correlation between subjects", correlations.head(MAX_ROWS)))
    height = _TOP_MARGIN + sum(len(rows) * _ROW_HEIGHT + _PANEL_GAP for _, rows in panels)
    figure = NotebookFigure((FIGURE_WIDTH, height), DPI, facecolor="white")
    figure.text(0.15 / FIGURE_WIDTH, 1 - 0.28 / height, escape_label(title, 100), size=FONT_SIZE + 2)
    if effects["log_bayes_factor"].notna().any():
        figure.text(0.98, 1 - 0.6 / height, "log Bayes factor", size=FONT_SIZE - 1, ha="right")
    bottom = height - _TOP_MARGIN
    width = FIGURE_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN
    for axis_label, rows in panels:
        panel_height = len(rows) * _ROW_HEIGHT
        bottom -= panel_height
        axes = figure.add_axes(
            (_LEFT_MARGIN / FIGURE_WIDTH, bottom / height, width / FIGURE_WIDTH, panel_height / height)
        )
        _plot_intervals(axes, rows, axis_label)
        bottom -= _PANEL_GAP
    if len(correlations):
        figure.axes[-1].set_xlim(-1, 1)
    return figure


def _split_by_extent(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """A slope for each year or trial would be invisible on the axis of a difference between groups."""
    extents = rows[["q05", "q95"]].abs().max(axis=1)
    is_visible = ~(extents < extents.max() / MAX_EXTENT_RATIO)
    return [rows] if is_visible.all() else [rows[is_visible], *_split_by_extent(rows[~is_visible])]


def _plot_intervals(axes: Axes, rows: pd.DataFrame, axis_label: str) -> None:
    positions = range(len(rows))
    apply_axes_style(axes)
    axes.axvline(0, color=MUTED_COLOUR, lw=0.8)
    axes.hlines(positions, rows["q05"], rows["q95"], color=MODEL_COLOUR, lw=1.6)
    axes.plot(rows["mean"], positions, "o", color=MODEL_COLOUR, ms=4.5)
    axes.set_yticks(positions, [escape_label(name, _MAX_LABEL_LENGTH) for name in rows["parameter"]])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(axis_label, size=FONT_SIZE - 1, labelpad=2)
    for position, value in zip(positions, rows["log_bayes_factor"], strict=True):
        if pd.notna(value):
            style = {"size": FONT_SIZE - 1, "color": INK, "ha": "right", "va": "center"}
            axes.text(1.19, position, f"{value:z,.1f}", style, transform=axes.get_yaxis_transform())
