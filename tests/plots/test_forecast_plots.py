import numpy as np
import pandas as pd
import pytest
from scipy import stats

from trialwise.plots.forecasts import plot_calibration, plot_forecasts


def test_forecasts_have_the_best_models_band_and_cumulative_scores(build_table, read_panels, assert_plotted):
    trial = np.arange(11, 19)
    table = build_table(model=["worse", "best"], trial=trial)
    table = table.rename(
        columns={"mean": "p_correct", "q05": "rt_q05", "q95": "rt_q95", "median": "rt_median"}
    )
    table = table.drop(columns="observed").assign(
        rt_observed=np.tile(trial / 10, 2),
        correct_observed=np.tile([1, 0, 0, 1, 1, 1, 1, 0], 2),
        log_density=[-3, -1, np.nan, 0, -1, -2, -1, -1, -1, -1, np.nan, -1, -1, -1, -1, -1],
    )
    worse, best = table[:8], table[8:]
    rt_panel, accuracy_panel, score_panel = read_panels(plot_forecasts(table, ""))
    assert_plotted(rt_panel.lines[0], trial, worse["rt_median"])
    assert_plotted(rt_panel.lines[1], trial, best["rt_median"])
    assert_plotted(rt_panel.lines[3], trial, trial / 10)
    (band,) = rt_panel.bands
    assert_plotted(band, trial, best["rt_q05"], best["rt_q95"])
    assert_plotted(accuracy_panel.lines[1], trial, best["p_correct"])
    assert_plotted(accuracy_panel.lines[2], trial, [1 / 3, 2 / 4, 3 / 5, 3 / 5, 4 / 5, 4 / 5, 3 / 4, 2 / 3])
    assert not accuracy_panel.bands
    assert_plotted(score_panel.lines[0], trial, [-2, -2, -2, -1, -1, -2, -2, -2])
    assert_plotted(score_panel.lines[1], trial, 0)


def test_calibration_bars_count_pit_values_within_a_binomial_band(read_panels):
    counts = {"uniform": np.full(10, 11), "skewed": np.arange(10)}
    centres = np.arange(10) / 10 + 0.05
    table = pd.concat(pd.DataFrame({"model": model, "pit": centres.repeat(n)}) for model, n in counts.items())
    for panel, (model, expected) in zip(
        read_panels(plot_calibration(table, "")), counts.items(), strict=True
    ):
        x, _, heights = panel.bars[0].T
        assert panel.title == model
        assert x == pytest.approx(centres, abs=0.01)
        assert list(heights) == list(expected)
        band = panel.axes.patches[-1]
        interval = (band.get_y(), band.get_y() + band.get_height())
        assert interval == stats.binom.interval(0.9, expected.sum(), 0.1)
        assert panel.axes.lines[0].get_ydata()[0] == expected.mean()
