"""Fixtures that read the plotted data back from a figure."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib.axes import Axes
from matplotlib.collections import FillBetweenPolyCollection, LineCollection
from matplotlib.container import BarContainer

from trialwise.plots.style import encode_png
from trialwise.results.posterior import Trajectory
from trialwise.storage.migrations import infer_format_1_series_structure


@dataclass
class Panel:
    """The artists of one axes as arrays in data coordinates, each list in drawing order."""

    axes: Axes

    @property
    def lines(self):
        """Rows of (x, y). Reference lines, which are not in data coordinates, are excluded."""
        return [line.get_xydata() for line in self.axes.lines if line.get_transform() == self.axes.transData]

    @property
    def bands(self):
        """Rows of (x, low, high), by increasing x."""
        bands = []
        for band in self._get_collections(FillBetweenPolyCollection):
            vertices = pd.DataFrame(np.vstack([path.vertices for path in band.get_paths()]))
            bands.append(vertices.groupby(0)[1].agg(["min", "max"]).reset_index().to_numpy())
        return bands

    @property
    def segments(self):
        """Rows of (x0, y0, x1, y1)."""
        return [
            np.array([segment.ravel() for segment in collection.get_segments() if len(segment)])
            for collection in self._get_collections(LineCollection)
        ]

    @property
    def bars(self):
        """Rows of (x centre, bottom, top)."""
        return [
            np.array([(bar.get_center()[0], bar.get_y(), bar.get_y() + bar.get_height()) for bar in bars])
            for bars in self.axes.containers
            if isinstance(bars, BarContainer)
        ]

    @property
    def title(self):
        return self.axes.get_title() or self.axes.get_title("left")

    @property
    def x_tick_labels(self):
        return [label.get_text() for label in self.axes.get_xticklabels()]

    @property
    def y_tick_labels(self):
        return [label.get_text() for label in self.axes.get_yticklabels()]

    def _get_collections(self, collection_type):
        return [collection for collection in self.axes.collections if isinstance(collection, collection_type)]


@pytest.fixture
def read_panels():
    """Render a figure, and return a `Panel` for each axes that is switched on."""

    def read_panels(figure):
        assert encode_png(figure).startswith(b"\x89PNG")
        return [Panel(axes) for axes in figure.axes if axes.axison]

    return read_panels


@pytest.fixture
def assert_plotted():
    """Assert that an array of a `Panel` has the expected columns, to which scalars broadcast."""

    def assert_plotted(actual, *expected_columns):
        expected = np.column_stack(np.broadcast_arrays(*expected_columns)).astype(float)
        np.testing.assert_allclose(actual, expected, atol=1e-12, strict=True)

    return assert_plotted


@pytest.fixture
def read_legend():
    """Return the colour of each entry of a legend, by its label."""

    def read_legend(legend):
        return {
            text.get_text(): handle.get_color() if hasattr(handle, "get_color") else handle.get_facecolor()
            for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True)
        }

    return read_legend


@pytest.fixture
def build_table():
    """Build a table with a row for each combination of keys, in which no two statistics are equal."""

    def build_table(**keys):
        table = pd.MultiIndex.from_product(keys.values(), names=list(keys)).to_frame(index=False)
        rng = np.random.default_rng(0)
        q05, median, mean, q95 = np.sort(rng.random((4, len(table))), axis=0)
        return table.assign(q05=q05, median=median, mean=mean, q95=q95, observed=rng.random(len(table)))

    return build_table


@pytest.fixture
def build_fit():
    """Build a stub of `FitSummary` from each trajectory's mean. A quantile is mean + level - 0.4."""

    def build_fit(trials, means, parameters, model="m", log_probability=0.0, levels=(0.05, 0.5, 0.95)):
        offsets = np.array(levels)[:, None] - 0.4
        return SimpleNamespace(
            record=SimpleNamespace(subject="1", model=model, log_probability=log_probability),
            trials=trials,
            levels=levels,
            series_names=tuple(means),
            **infer_format_1_series_structure(list(means), list(parameters)),
            observation_parameter_names=parameters,
            coefficient_series=[],
            state_series={},
            trajectories={
                name: Trajectory(mean, np.ones(len(mean)), mean + offsets, mean - 1, mean - 2)
                for name, mean in means.items()
            },
        )

    return build_fit
