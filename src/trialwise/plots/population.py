"""The figure of a population's curves."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trialwise.plots.sheet import (
    MAX_LEGEND_ENTRIES,
    MAX_PANEL_ROWS,
    Sheet,
    add_legend,
    draw_intervals,
    get_palette,
    label,
    line,
)
from trialwise.plots.style import FONT_SIZE, MUTED_COLOUR, escape_label
from trialwise.results.population_curves import StoredCurve


def plot_population_curves(curves: Sequence[StoredCurve]) -> Figure:
    """Plot each curve with its 90% band: the groups on the left, and their differences on the right.

    There is a row of panels for each model and parameter, up to `MAX_PANEL_ROWS`.
    """
    keys = list(dict.fromkeys((curve["model"], curve["parameter"]) for curve in curves))[:MAX_PANEL_ROWS]
    column_count = 2 if any(curve["is_difference"] for curve in curves) else 1
    sheet = Sheet("Population curves, with 90% credible intervals", len(keys), column_count, gap=0.9)
    for panels, (model, parameter) in zip(sheet.panels, keys, strict=True):
        selected = [curve for curve in curves if (curve["model"], curve["parameter"]) == (model, parameter)]
        differences = [curve for curve in selected if curve["is_difference"]]
        group_count = len(selected) - len(differences)
        colours = get_palette(len(selected))
        _draw_curves(panels[0], selected[:group_count], colours[:group_count], model, parameter)
        if differences:
            panels[1].axhline(0, color=MUTED_COLOUR, lw=0.8)
            _draw_curves(panels[1], differences, colours[group_count:], "", "difference")
        elif column_count == 2:
            panels[1].remove()
    return sheet.figure


def _draw_curves(axes: Axes, curves: Sequence[StoredCurve], colours: list, title: str, y_label: str) -> None:
    handles = []
    for curve, colour in zip(curves, colours, strict=True):
        draw_intervals(axes, curve["trial"], curve["q05"], curve["q95"], colour, len(curves))
        axes.plot(curve["trial"], curve["mean"], color=colour, lw=1.5)
        handles.append(line(escape_label(curve["group"]), colour))
    if len(curves) > 1 or curves[0]["is_difference"]:
        add_legend(axes, handles[:MAX_LEGEND_ENTRIES], loc="best")
    axes.set_title(escape_label(title), size=FONT_SIZE, loc="left", y=1.0)
    axes.margins(x=0)
    label(axes, curves[0]["covariate"], y_label)
