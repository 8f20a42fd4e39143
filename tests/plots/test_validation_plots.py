import numpy as np
import pandas as pd
import pytest

from trialwise.plots.validation import plot_confusion, plot_ranks, plot_recovery
from trialwise.validation.replication import STATIC_QUANTITY

SUMMARY = pd.DataFrame({"model": "m", "parameter": ["z", "a"], "quantity": STATIC_QUANTITY, "datasets": 50})


def test_rank_curves_are_deviations_from_uniform(build_table, read_panels, assert_plotted):
    ecdf = build_table(parameter=["a", "z"], quantity=[STATIC_QUANTITY], rank=[0.25, 0.5])
    ecdf = ecdf.rename(columns={"observed": "ecdf", "q05": "lower", "q95": "upper"})
    panels = read_panels(plot_ranks(ecdf, SUMMARY.assign(p_value=[0.4, 0.001], level=0.01)))
    assert [panel.title for panel in panels] == ["z\np = 0.4", "a\np = 0.001, fails"]
    x = [0, 0.25, 0.5, 1]
    for panel, rows in zip(panels, [ecdf[2:], ecdf[:2]], strict=True):
        deviation, lower, upper = (
            np.pad(rows[name] - rows["rank"], 1) for name in ("ecdf", "lower", "upper")
        )
        assert_plotted(panel.lines[0], x, deviation)
        assert_plotted(panel.bands[0], x, lower, upper)


def test_recovery_plots_estimates_against_true_values(build_table, read_panels, assert_plotted):
    estimates = build_table(parameter=["a", "z"], quantity=[STATIC_QUANTITY], dataset=range(3))
    estimates["truth"] = [0.1, 0.2, 90, 0.3, 0.1, 0.2]
    panels = read_panels(
        plot_recovery(estimates, SUMMARY.assign(correlation=[0.8, 0.25], coverage=[0.9, 0.5]))
    )
    assert [panel.title for panel in panels] == ["z\nr = 0.80, coverage 90%", "a\nr = 0.25, coverage 50%"]
    assert [panel.axes.get_xscale() for panel in panels] == ["linear", "log"]
    for panel, rows in zip(panels, [estimates[3:], estimates[:3]], strict=True):
        points, diagonal = panel.lines
        assert_plotted(points, rows["truth"], rows["mean"])
        assert_plotted(panel.segments[0], rows["truth"], rows["q05"], rows["truth"], rows["q95"])
        assert list(diagonal[:, 0]) == list(diagonal[:, 1])


def test_confusion_rows_are_the_simulated_models(read_panels, assert_plotted):
    confusion = pd.DataFrame(
        {"model": list("zzaa"), "chosen": list("zaza"), "count": [9, 1, 8, 12], "share": [0.9, 0.1, 0.4, 0.6]}
    )
    reliability = pd.DataFrame(
        {
            "model": list("zzaa"),
            "low": [0, 0.5, 0, 0.5],
            "high": [0.5, 1, 0.5, 1],
            "datasets": [6, 24, 24, 6],
            "probability": [0.2, 0.7, 0.3, 0.8],
            "frequency": [0.1, 0.6, 0.4, 0.9],
        }
    )
    errors = pd.DataFrame({"model": ["z", "a"], "ece": [0.1, 0.2], "ece_by_chance": 0.05})
    matrix_panel, z_panel, a_panel = read_panels(plot_confusion(confusion, reliability, errors))
    assert matrix_panel.axes.images[0].get_array().tolist() == [[0.9, 0.1], [0.4, 0.6]]
    assert matrix_panel.x_tick_labels == matrix_panel.y_tick_labels == ["z", "a"]
    assert matrix_panel.axes.get_ylabel() == "model that was simulated"
    assert matrix_panel.title == "Model recovery, 10 to 20 data sets from each"
    annotations = {text.get_position(): text.get_text() for text in matrix_panel.axes.texts}
    assert annotations == {(0, 0): "90%", (1, 0): "10%", (0, 1): "40%", (1, 1): "60%"}
    assert a_panel.title == "a\nECE 0.200 (by chance 0.050)"
    assert_plotted(z_panel.lines[1], [0.2, 0.7], [0.1, 0.6])
    assert_plotted(a_panel.lines[1], [0.3, 0.8], [0.4, 0.9])
    assert a_panel.bars[0] == pytest.approx(np.array([[0.25, 0, 0.8], [0.75, 0, 0.2]]))
