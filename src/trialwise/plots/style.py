"""Colours, fonts and rasterization. Figures bypass pyplot, so they need no display and no global state."""

import io
import re
import unicodedata

from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from trialwise.plots.fonts import list_fallback_families, transliterate_missing_glyphs

# The Okabe-Ito palette, which is distinguishable under the common colour vision deficiencies.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
# Paul Tol's muted palette, so that a state is not mistaken for a model in the same figure.
STATE_COLOURS = ("#332288", "#CC6677", "#44AA99", "#DDAA33", "#88CCEE", "#882255", "#999933", "#117733")
INK = "#222222"  # the foreground colour: text and observed data
MUTED_COLOUR = "#999999"
BAND_ALPHA = 0.25
FONT_SIZE = 9
DPI = 100


class NotebookFigure(Figure):
    """A figure that a notebook displays whether or not pyplot has been imported, in any script."""

    def draw(self, renderer: RendererBase) -> None:
        for text in self.findobj(lambda artist: isinstance(artist, Text) and not artist.get_text().isascii()):
            assert isinstance(text, Text)
            families = [*text.get_fontfamily(), *list_fallback_families(text.get_text())]
            text.set_fontfamily(list(dict.fromkeys(families)))
        super().draw(renderer)

    def _repr_png_(self) -> bytes:
        return encode_png(self)


def colour(index: int) -> str:
    """Return the palette's colour at `index`, cycling past its end."""
    return COLOURS[index % len(COLOURS)]


def get_state_colour(index: int) -> str:
    """Return the colour of the hidden state `index`, cycling past the end of `STATE_COLOURS`."""
    return STATE_COLOURS[index % len(STATE_COLOURS)]


def measure_label(text: str) -> int:
    """Return the width of `text` in Latin characters. An East Asian character counts as two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def escape_label(text: object, max_length: int = 40, max_lines: int = 1) -> str:
    """Fit user text in `max_lines` lines of `max_length` characters, and escape "$", which starts mathtext.

    Longer text loses its middle, since names tend to differ at their ends.
    """
    label = transliterate_missing_glyphs(" ".join(str(text).split()))
    line_length = max(max_length * len(label) // max(measure_label(label), 1), 2)
    if len(label) > (capacity := line_length * max_lines):
        label = f"{label[: capacity // 2]}…{label[len(label) - (capacity - 1) // 2 :]}"
    if len(label) > line_length:
        label = "\n".join(_wrap_label(label, line_length, max_lines))
    return label.replace("$", r"\$")


def _wrap_label(label: str, line_length: int, max_lines: int) -> list[str]:
    """Break after spaces and punctuation if that fits in `max_lines`, and otherwise anywhere."""
    lines = [""]
    for word in re.findall(r"[^ ._:]*[ ._:]?", label):
        if len(lines[-1] + word.rstrip()) > line_length:
            lines.append("")
        lines[-1] += word
    lines = [line.rstrip() for line in lines]
    if len(lines) <= max_lines and all(0 < len(line) <= line_length for line in lines):
        return lines
    return [label[start : start + line_length] for start in range(0, len(label), line_length)]


def apply_axes_style(axes: Axes) -> None:
    """Hide the top and right spines, and set the colours and sizes of the ticks."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED_COLOUR)
    axes.tick_params(labelsize=FONT_SIZE - 1, color=MUTED_COLOUR, labelcolor=INK, length=3)


def rasterize_figure(figure: Figure) -> Image.Image:
    """Render `figure` to an RGB image at its own DPI."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.frombuffer("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba())).convert("RGB")


def encode_png(figure: Figure) -> bytes:
    """Return the contents of a PNG file of `figure`."""
    buffer = io.BytesIO()
    rasterize_figure(figure).save(buffer, "png", compress_level=2)
    return buffer.getvalue()
