import numpy as np
import pandas as pd
import pytest
from scipy import special

from trialwise.plots.sensitivity import MAX_PARAMETER_ROWS, plot_sensitivity

FACTORS = [0.5, 1, 2]


def build_shifts(parameters):
    """Return a table of five subjects, and its shifts as (parameter, factor, subject)."""
    shifts = np.random.default_rng(0).normal(size=(len(parameters), len(FACTORS), 5))
    keys = pd.MultiIndex.from_product(
        [parameters, FACTORS, range(5)], names=["parameter", "factor", "subject"]
    )
    return keys.to_frame(index=False).assign(model="m", kind="path", shift=shifts.ravel()), shifts


def test_shift_markers_are_the_quartiles_over_subjects(read_panels):
    table, shifts = build_shifts(["threshold", "drift"])
    (panel,) = read_panels(plot_sensitivity(pd.DataFrame(), table, "", 0.3))
    assert panel.y_tick_labels == ["m: threshold (path)", "m: drift (path)"]
    assert [text.get_text() for text in panel.axes.get_legend().get_texts()] == ["× 0.5", "× 2"]
    for markers, segments, factor_index in zip(panel.lines, panel.segments, [0, 2], strict=True):
        _, low, median, high, _ = np.sort(shifts[:, factor_index]).T
        assert list(markers[:, 1].round()) == [0, 1]
        assert markers[:, 0] == pytest.approx(median)
        assert segments == pytest.approx(np.column_stack([low, markers[:, 1], high, markers[:, 1]]))
    (negligible_range,) = panel.axes.patches
    assert (negligible_range.get_x(), negligible_range.get_width()) == (-0.3, 0.6)


def test_the_parameter_with_the_smallest_shift_is_dropped_first(read_panels):
    names = [f"p{index}" for index in range(MAX_PARAMETER_ROWS + 1)]
    table, _ = build_shifts(names)
    table.loc[table["parameter"] == "p7", "shift"] = 0
    (panel,) = read_panels(plot_sensitivity(pd.DataFrame(), table, "", 0.3))
    assert panel.y_tick_labels == [f"m: {name} (path)" for name in names if name != "p7"]


@pytest.mark.parametrize("has_evidence", [True, False])
def test_model_curves_are_means_over_subjects(has_evidence, read_panels, assert_plotted, read_legend):
    log_evidence = np.random.default_rng(0).normal(-50, 2, (2, len(FACTORS), 4))
    probability = special.softmax(log_evidence, axis=0)
    keys = pd.MultiIndex.from_product([["z", "a"], FACTORS, range(4)], names=["model", "factor", "subject"])
    evidence = keys.to_frame(index=False).assign(
        probability=probability.ravel(), log_evidence=log_evidence.ravel() if has_evidence else np.nan
    )
    figure = plot_sensitivity(evidence, build_shifts(["drift"])[0], "", 0.3)
    panels = {panel.axes.get_label(): panel for panel in read_panels(figure)}
    colours = read_legend(panels["probability"].axes.get_legend())
    centred = log_evidence - log_evidence.mean(axis=0)
    for index, model in enumerate(["z", "a"]):
        assert_plotted(panels["probability"].lines[index], FACTORS, probability[index].mean(axis=1))
        assert_plotted(panels["evidence"].lines[index], FACTORS, centred[index].mean(axis=1))
        assert panels["evidence"].axes.lines[index].get_color() == colours[model]
