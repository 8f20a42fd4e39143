"""Encoding of figures as WebP images, within a size limit, for embedding in the report."""

import io

from matplotlib.figure import Figure
from PIL import WebPImagePlugin

from trialwise.plots.style import DPI, rasterize_figure

# The resolution for print and high-density displays, relative to `DPI`.
HIGH_DPI_SCALE = 1.5
MIN_BYTES_FOR_HIGH_DPI = 120_000
WEBP_QUALITIES = (85, 65, 45)
DOWNSCALE_FACTOR = 0.8
MIN_SIDE_PIXELS = 50


def encode_webp(figure: Figure, max_bytes: int = 250_000) -> bytes:
    """Encode `figure`, reducing first the quality and then the resolution until it fits in `max_bytes`."""
    figure.set_dpi(DPI * HIGH_DPI_SCALE if max_bytes >= MIN_BYTES_FOR_HIGH_DPI else DPI)
    image = rasterize_figure(figure)
    quality, *lower_qualities = WEBP_QUALITIES
    while True:
        buffer = io.BytesIO()
        # Unless this plugin is imported, Pillow imports all of its plugins.
        image.save(buffer, WebPImagePlugin.WebPImageFile.format, quality=quality, method=1)
        if buffer.tell() <= max_bytes or min(image.size) < MIN_SIDE_PIXELS:
            return buffer.getvalue()
        if lower_qualities:
            quality = lower_qualities.pop(0)
        else:
            image = image.resize((int(DOWNSCALE_FACTOR * image.width), int(DOWNSCALE_FACTOR * image.height)))
