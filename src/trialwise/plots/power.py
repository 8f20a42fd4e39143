"""The figure of a power analysis."""

import pandas as pd
from matplotlib.figure import Figure

from trialwise.plots.sheet import MAX_PANEL_ROWS, Sheet, dot, get_palette, label
from trialwise.plots.style import FONT_SIZE, MUTED_COLOUR, escape_label

_CONVENTIONAL_POWER = 0.8
_MAX_TICK_COUNT = 10


def plot_power(table: pd.DataFrame, criterion: str) -> Figure:
    """Plot power against the number of subjects: a panel for each effect, and a line for each length.

    Parameters
    ----------
    table : pandas.DataFrame
        The rows of power.csv. Only the first `MAX_PANEL_ROWS` effects are drawn.
    criterion : str
        What counts as a detection, for the title.
    """
    effects = table["effect"].unique()[:MAX_PANEL_ROWS]
    trial_counts = sorted(table["trials"].unique())
    subject_counts = sorted(table["subjects"].unique())
    colours = dict(zip(trial_counts, get_palette(len(trial_counts)), strict=True))
    sheet = Sheet(f"Power ± standard error: {criterion}", len(effects), 1, gap=0.9)
    for (axes,), effect in zip(sheet.panels, effects, strict=True):
        axes.axhline(_CONVENTIONAL_POWER, color=MUTED_COLOUR, lw=0.8, ls=":")
        for trial_count, rows in table[table["effect"] == effect].groupby("trials"):
            axes.errorbar(
                rows["subjects"], rows["power"], rows["error"], color=colours[trial_count], marker="o", ms=4
            )
        axes.set_title(escape_label(effect, 70), size=FONT_SIZE, loc="left", y=1.0)
        axes.set_ylim(-0.03, 1.03)
        axes.set_yticks([0, 0.2, 0.4, 0.6, 0.8, 1])
        if len(subject_counts) <= _MAX_TICK_COUNT:
            axes.set_xticks(subject_counts)
        label(axes, "subjects", "power")
    sheet.key([dot(f"{count:,} trials", colour, lw=1.5) for count, colour in colours.items()])
    return sheet.figure
