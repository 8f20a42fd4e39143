"""A titled grid of panels, with helpers for its legends, labels and ticks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from trialwise.plots.style import (
    BAND_ALPHA,
    COLOURS,
    DPI,
    FONT_SIZE,
    INK,
    NotebookFigure,
    apply_axes_style,
    escape_label,
)

MODEL_COLOUR = COLOURS[0]
MAX_PANEL_ROWS = 8
MAX_PANEL_COLUMNS = 4
MAX_LEGEND_ENTRIES = 8
# More bands in one panel hide each other.
MAX_OVERLAID_BANDS = 3
MAX_ERROR_BARS = 10

# In inches. A fixed layout renders several times faster than one that measures its labels.
FIGURE_WIDTH = 10.0
NARROW_FIGURE_WIDTH = 6.5
LEFT_MARGIN = 0.85
RIGHT_MARGIN = 0.25
TOP_MARGIN = 0.85
BOTTOM_MARGIN = 0.7
COLUMN_GAP = 0.8
MIN_TICK_SPACING = 0.4
LEGEND_HANDLE_WIDTH = 0.4

TITLE_CHARACTERS_PER_INCH = 11
TICK_CHARACTERS_PER_INCH = 13
LABEL_CHARACTERS_PER_INCH = 14
MIN_TICK_LABEL_LENGTH = 4
MAX_TICK_LABEL_LENGTH = 30

_AXIS_LABELS = {
    "rt": "response time (s)",
    "correct": "accuracy",
    "upper": "P(upper response)",
    "nondecision": "nondecision (s)",
    "nondecision_range": "nondecision_range (s)",
}


class Sheet:
    """A titled figure with a fixed grid of panels.

    Parameters
    ----------
    title : str
        Truncated to the figure's width.
    rows, columns : int
        The shape of the grid. Each is raised to at least 1.
    tall, gap : float
        The height of a panel, and the vertical gap between panels, in inches.
    wide : bool
        Use the full figure width even for a single column.
    left, bottom : float
        Margins, in inches.

    Attributes
    ----------
    figure : Figure
    panels : list of list of Axes
        Indexed as ``panels[row][column]``.
    """

    def __init__(
        self,
        title: str,
        rows: int,
        columns: int,
        *,
        tall: float = 2.2,
        gap: float = 0.45,
        wide: bool = False,
        left: float = LEFT_MARGIN,
        bottom: float = BOTTOM_MARGIN,
    ) -> None:
        rows = max(rows, 1)
        columns = max(columns, 1)
        width = FIGURE_WIDTH if wide or columns > 1 else NARROW_FIGURE_WIDTH
        height = TOP_MARGIN + rows * (tall + gap) - gap + bottom
        panel_width = (width - left - RIGHT_MARGIN + COLUMN_GAP) / columns - COLUMN_GAP
        self.figure = NotebookFigure((width, height), DPI, facecolor="white")

        def add_panel(row: int, column: int) -> Axes:
            x = left + column * (panel_width + COLUMN_GAP)
            y = height - TOP_MARGIN - row * (tall + gap) - tall
            axes = self.figure.add_axes((x / width, y / height, panel_width / width, tall / height))
            apply_axes_style(axes)
            axes.yaxis.set_major_locator(MaxNLocator(4))
            return axes

        self.panels = [[add_panel(row, column) for column in range(columns)] for row in range(rows)]
        title = escape_label(title, int(TITLE_CHARACTERS_PER_INCH * width))
        self.figure.text(0.15 / width, 1 - 0.28 / height, title, size=FONT_SIZE + 2)

    def format_legend_label(self, text: object, entry_count: int) -> str:
        """Escape `text`, and wrap it to its share of a `key` of `entry_count` entries."""
        width = self.figure.get_figwidth() / min(entry_count, MAX_LEGEND_ENTRIES) - LEGEND_HANDLE_WIDTH
        return escape_label(text, int(TICK_CHARACTERS_PER_INCH * width), 2)

    def key(self, artists: Sequence[Artist]) -> None:
        """Add a one-line legend under the title, with the first `MAX_LEGEND_ENTRIES` of `artists`."""
        width, height = self.figure.get_size_inches()
        add_legend(
            self.figure,
            artists[:MAX_LEGEND_ENTRIES],
            loc="upper left",
            bbox_to_anchor=(0.07 / width, 1 - 0.33 / height),
            ncols=MAX_LEGEND_ENTRIES,
            columnspacing=1.3,
        )


def create_panel_grid(panel_count: int, title: str, note: str) -> tuple[Figure, list[Axes]]:
    """Create `panel_count` small panels in row-major order, with `note` in the top right corner."""
    row_count = math.ceil(panel_count / MAX_PANEL_COLUMNS)
    sheet = Sheet(title, row_count, max(math.ceil(panel_count / row_count), 3), tall=1.5, gap=0.9)
    width, height = sheet.figure.get_size_inches()
    sheet.figure.text(1 - 0.15 / width, 1 - 0.08 / height, note, size=FONT_SIZE - 1, ha="right", va="top")
    panels = [axes for row in sheet.panels for axes in row]
    for axes in panels[panel_count:]:
        axes.remove()
    return sheet.figure, panels[:panel_count]


def label_panel(axes: Axes, title: str, x_label: str, y_label: str, title_colour: str = INK) -> None:
    """Label a panel of `create_panel_grid`. The texts must be escaped already."""
    # An explicit `y` stops Matplotlib from measuring the ticks to position the title.
    axes.set_title(title, size=FONT_SIZE - 1, color=title_colour, loc="left", y=1.0, pad=7)
    axes.set_xlabel(x_label, size=FONT_SIZE - 1, labelpad=2)
    axes.set_ylabel(y_label, size=FONT_SIZE - 1, labelpad=2)


def add_legend(parent: Figure | Axes, handles: Sequence[Artist], **options: Any) -> None:
    """Add a frameless legend of `handles`; `options` are passed to Matplotlib's `legend`."""
    # Labels are passed explicitly because Matplotlib skips those that start with an underscore.
    labels = [str(handle.get_label()) for handle in handles]
    parent.legend(handles, labels, frameon=False, fontsize=FONT_SIZE - 1, **options)


def dot(text: str, colour: Any = INK, **style: Any) -> Artist:
    """Return a legend handle for a marker; `style` holds `Line2D` properties."""
    return Line2D([], [], **{"color": colour, "marker": "o", "ms": 4, "lw": 0, "label": text, **style})


def line(text: str, colour: Any = MODEL_COLOUR, **style: Any) -> Artist:
    """Return a legend handle for a line; `style` holds `Line2D` properties."""
    return Line2D([], [], color=colour, label=text, **style)


def band(text: str, colour: Any = MODEL_COLOUR) -> Artist:
    """Return a legend handle for a band that `shade` fills."""
    return Patch(color=colour, alpha=BAND_ALPHA, lw=0, label=text)


def shade(
    axes: Axes, x: Any, low: Any, high: Any, colour: Any = MODEL_COLOUR, alpha: float = BAND_ALPHA
) -> None:
    """Fill the band from `low` to `high`, which have the length of `x`."""
    axes.fill_between(x, low, high, color=colour, alpha=alpha, lw=0)


def draw_intervals(axes: Axes, x: Any, low: Any, high: Any, colour: Any, series_count: int) -> None:
    """Draw the intervals of one of a panel's `series_count` series: as a band or, among many, error bars."""
    if series_count <= MAX_OVERLAID_BANDS:
        shade(axes, x, low, high, colour, BAND_ALPHA if series_count == 1 else 0.18)
        return
    stride = math.ceil(len(x) / MAX_ERROR_BARS) or 1
    # Each series starts at another point, so that the bars of dense curves do not coincide.
    points = slice(len(axes.collections) % stride, None, stride)
    x, low, high = (np.asarray(values)[points] for values in (x, low, high))
    axes.vlines(x, low, high, color=colour, alpha=0.6, lw=1.2)


def format_axis_label(name: object) -> str:
    """Return `name`, with its unit if it is a built-in measure or parameter."""
    return _AXIS_LABELS.get(str(name), str(name))


def label(axes: Axes, x: object = "", y: object = "") -> None:
    """Set both axis labels, escaped and wrapped to the panel's size."""
    width, height = np.array(axes.bbox.size) / axes.figure.dpi * LABEL_CHARACTERS_PER_INCH
    axes.set_xlabel(escape_label(format_axis_label(x), int(width) + 6, 2), size=FONT_SIZE)
    axes.set_ylabel(escape_label(format_axis_label(y), int(height) + 2, 2), size=FONT_SIZE)


def get_palette(colour_count: int) -> list[Any]:
    """Return distinct colours: from `COLOURS` if it has enough, and otherwise from viridis."""
    if colour_count < len(COLOURS):
        return list(COLOURS[:colour_count])
    return [colormaps["viridis"](0.9 * index / (colour_count - 1)) for index in range(colour_count)]


def set_category_ticks(axes: Axes, names: Sequence[Any]) -> None:
    """Label x = 0, 1, ... with `names`, skipping ticks and wrapping labels to fit the panel."""
    width_inches = axes.get_position().width * axes.figure.bbox.width / DPI
    category_count = max(len(names), 1)
    stride = math.ceil(category_count / max(int(width_inches / MIN_TICK_SPACING), 1))
    max_length = int(TICK_CHARACTERS_PER_INCH * width_inches * stride / category_count)
    max_length = min(max(max_length, MIN_TICK_LABEL_LENGTH), MAX_TICK_LABEL_LENGTH)
    labels = [escape_label(name, max_length, 2) for name in names[::stride]]
    axes.set_xticks(range(0, len(names), stride), labels)
    axes.set_xlim(-0.5, category_count - 0.5)


def set_integer_ticks(axes: Axes) -> None:
    """Restrict the x ticks to round integers."""
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
