"""Figures of simulation-based calibration, parameter recovery and model recovery."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trialwise.plots.sheet import create_panel_grid, label_panel
from trialwise.plots.style import (
    DPI,
    FONT_SIZE,
    INK,
    MUTED_COLOUR,
    NotebookFigure,
    apply_axes_style,
    colour,
    escape_label,
)
from trialwise.validation.replication import DATA_QUANTITY, STATIC_QUANTITY

MAX_PANELS = 40
MAX_POINTS = 300
# A positive quantity gets logarithmic axes if its maximum true value exceeds this multiple of the median.
LOG_SCALE_RATIO = 30
_BACKGROUND_COLOUR = "#e4e4e4"
_KEY_COLUMNS = ["parameter", "quantity"]


def _format_quantity_name(parameter: str, quantity: str) -> str:
    if quantity in (STATIC_QUANTITY, DATA_QUANTITY):
        return escape_label(parameter, 32)
    return f"{escape_label(parameter, 14)}, {quantity}"


def _format_title(kind: str, table: pd.DataFrame) -> str:
    suffix = f" ({MAX_PANELS} of {len(table)} quantities)" if len(table) > MAX_PANELS else ""
    return f"{kind} of {table['model'].iloc[0][:24]}, {table['datasets'].max():,} data sets{suffix}"


def plot_ranks(ecdf: pd.DataFrame, calibration: pd.DataFrame) -> Figure:
    """Plot, for each quantity, the ECDF of the true values' ranks minus the uniform CDF.

    Parameters
    ----------
    ecdf : DataFrame
        One model's rows, with the columns parameter, quantity, rank, ecdf, and the band's lower and upper.
    calibration : DataFrame
        The same model's rows, with the columns model, parameter, quantity, datasets, p_value and level.
        The `MAX_PANELS` quantities with the smallest p_value are plotted.

    Returns
    -------
    Figure
    """
    selected = calibration.nsmallest(MAX_PANELS, "p_value").sort_index()
    figure, panels = create_panel_grid(
        len(selected),
        _format_title("Calibration", calibration),
        "A right posterior stays in the grey band. A hill: estimates too high.\n"
        "A valley: too low. Hill, then valley: intervals too narrow.",
    )
    curves = ecdf.groupby(_KEY_COLUMNS)
    for axes, row in zip(panels, selected.itertuples(), strict=True):
        curve = curves.get_group((row.parameter, row.quantity))
        x = np.r_[0, curve["rank"], 1]
        deviation, lower, upper = (np.r_[0, curve[name], 1] - x for name in ("ecdf", "lower", "upper"))
        has_failed = row.p_value < row.level
        axes.fill_between(x, lower, upper, color=_BACKGROUND_COLOUR, lw=0)
        axes.axhline(0, color=MUTED_COLOUR, lw=0.6)
        axes.plot(x, deviation, color=colour(1 if has_failed else 0), lw=1.5)
        axes.set(xlim=(0, 1), xticks=[0, 0.5, 1])
        title = f"{_format_quantity_name(row.parameter, row.quantity)}\np = {row.p_value:.2g}"
        if has_failed:
            title += ", fails"
        label_panel(axes, title, "rank of the true value", "ECDF − uniform", colour(1) if has_failed else INK)
    return figure


def plot_recovery(estimates: pd.DataFrame, recovery: pd.DataFrame) -> Figure:
    """Plot, for each quantity, posterior means and 90% intervals against the true values.

    Parameters
    ----------
    estimates : DataFrame
        One model's rows, with the columns parameter, quantity, truth, mean, q05 and q95. The first
        `MAX_POINTS` data sets are plotted.
    recovery : DataFrame
        The same model's rows, with the columns model, parameter, quantity, datasets, correlation and
        coverage.

    Returns
    -------
    Figure
    """
    groups = estimates.groupby(_KEY_COLUMNS)
    keys = recovery[_KEY_COLUMNS].itertuples(index=False, name=None)
    available = recovery[[key in groups.indices for key in keys]]
    selected = available.head(MAX_PANELS)
    figure, panels = create_panel_grid(
        len(selected),
        _format_title("Recovery", available),
        "Posterior means and 90% intervals.\nOn the diagonal: recovered. A flat cloud: the data say little.",
    )
    for axes, row in zip(panels, selected.itertuples(), strict=True):
        points = groups.get_group((row.parameter, row.quantity)).head(MAX_POINTS)
        axes.vlines(points["truth"], points["q05"], points["q95"], color=colour(0), alpha=0.25, lw=0.7)
        axes.plot(points["truth"], points["mean"], ".", color=colour(0), ms=4)
        values = points[["truth", "mean", "q05", "q95"]].to_numpy()
        limits = [values.min(), values.max()]
        if limits[0] > 0 and points["truth"].max() > LOG_SCALE_RATIO * points["truth"].median():
            axes.set(xscale="log", yscale="log")
        axes.plot(limits, limits, color=INK, lw=0.7)
        name = _format_quantity_name(row.parameter, row.quantity)
        title = f"{name}\nr = {row.correlation:.2f}, coverage {row.coverage:.0%}"
        label_panel(axes, title, "true", "estimated")
    return figure


def plot_confusion(confusion: pd.DataFrame, reliability: pd.DataFrame, errors: pd.DataFrame) -> Figure:
    """Plot the confusion matrix, and a reliability diagram of each model's probability.

    Parameters
    ----------
    confusion : DataFrame
        Columns model, count and share, with a row per (simulated, selected) model in row-major order.
    reliability : DataFrame
        Columns model, low, high, datasets, probability and frequency, with a row per bin.
    errors : DataFrame
        Columns model, ece (expected calibration error) and ece_by_chance, with a row per diagram.

    Returns
    -------
    Figure
    """
    models = list(confusion["model"].unique())
    column_count = math.ceil(math.sqrt(len(errors)))
    height = max(4.6, 1.6 + 0.5 * len(models))
    width = height + 0.4 + 2.3 * column_count
    figure = NotebookFigure((width, height), DPI, facecolor="white", layout="constrained")
    width_ratios = [height, 2.5 * column_count] if column_count else [height]
    layout = figure.add_gridspec(1, len(width_ratios), width_ratios=width_ratios)
    axes = figure.add_subplot(layout[0])
    matrix(axes, confusion["share"].to_numpy().reshape(len(models), -1), models, "{:.0%}", "Blues", (0, 1))
    dataset_counts = confusion.groupby("model")["count"].sum()
    count_range = f"{dataset_counts.min():,}"
    if dataset_counts.max() > dataset_counts.min():
        count_range += f" to {dataset_counts.max():,}"
    axes.set_title(f"Model recovery, {count_range} data sets from each", size=FONT_SIZE + 1, loc="left")
    axes.set_xlabel("model that came first", size=FONT_SIZE)
    axes.set_ylabel("model that was simulated", size=FONT_SIZE)
    if column_count:
        grid = layout[1].subgridspec(math.ceil(len(errors) / column_count), column_count)
        for index, row in enumerate(errors.itertuples()):
            axes = figure.add_subplot(grid[index], box_aspect=1)
            _plot_reliability_curve(axes, reliability[reliability["model"] == row.model], colour(index))
            title = f"{escape_label(row.model, 28)}\nECE {row.ece:.3f} (by chance {row.ece_by_chance:.3f})"
            label_panel(axes, title, "probability given\n(bars: how often)", "share that came from it")
    return figure


def matrix(
    axes: Axes,
    values: np.ndarray,
    names: list[str],
    cell_format: str,
    colormap: str,
    limits: tuple[float, float],
) -> None:
    """Plot a square matrix as an annotated heat map.

    Parameters
    ----------
    axes : Axes
    values : ndarray, shape (n, n)
        Cells that are not finite have no annotation.
    names : list of str
        The labels of both the rows and the columns.
    cell_format : str
        A `str.format` template for one value.
    colormap : str
        The name of a Matplotlib colormap.
    limits : (float, float)
        The values at the ends of the colormap.
    """
    image = axes.imshow(values, colormap, vmin=limits[0], vmax=limits[1])
    for (row, column), value in np.ndenumerate(values):
        if np.isfinite(value):
            text_colour = "white" if np.mean(image.to_rgba(value)[:3]) < 0.5 else INK
            text = cell_format.format(value)
            axes.text(column, row, text, ha="center", va="center", size=FONT_SIZE, color=text_colour)
    labels = [escape_label(name, 20) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), labels)
    axes.tick_params(labelsize=FONT_SIZE - 1, length=0)
    axes.spines[:].set_visible(False)


def _plot_reliability_curve(axes: Axes, bins: pd.DataFrame, line_colour: str) -> None:
    apply_axes_style(axes)
    fractions = bins["datasets"] / bins["datasets"].sum()
    widths = bins["high"] - bins["low"]
    x, y = bins["probability"], bins["frequency"]
    axes.bar(bins["low"], fractions, widths, align="edge", color=_BACKGROUND_COLOUR, ec="white")
    axes.plot([0, 1], [0, 1], color=INK, lw=0.7)
    axes.plot(x, y, color=line_colour, lw=0.8)
    axes.scatter(x, y, 6 + 120 * fractions, color=line_colour, lw=0, zorder=3, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
