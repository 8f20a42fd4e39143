import numpy as np
import pandas as pd
import pytest

from trialwise.plots.comparison import MAX_SEPARATE_BARS, plot_change, plot_evidence


def build_evidence(subjects):
    """Return a table in which neither key is sorted, and its (subject, model) values."""
    log_evidence = np.random.default_rng(0).normal(-100, 2, (len(subjects), 3))
    probability = np.exp(log_evidence) / np.exp(log_evidence).sum(axis=1, keepdims=True)
    keys = pd.MultiIndex.from_product([subjects, ["z", "a", "m"]], names=["subject", "model"])
    table = keys.to_frame(index=False).assign(
        log_evidence=log_evidence.ravel(), probability=probability.ravel()
    )
    return table, log_evidence, probability


def test_evidence_bars_stack_probabilities_and_markers_are_relative(read_panels, assert_plotted, read_legend):
    table, log_evidence, probability = build_evidence(["s2", "s1"])
    figure = plot_evidence(table, "")
    upper, lower = read_panels(figure)
    colours = read_legend(figure.legends[0])
    assert list(colours) == ["z", "a", "m"]
    assert upper.x_tick_labels == lower.x_tick_labels == ["s2", "s1"]
    for index, colour in enumerate(colours.values()):
        bottom = probability[:, :index].sum(axis=1)
        assert_plotted(upper.bars[index], [0, 1], bottom, bottom + probability[:, index])
        x, y = lower.lines[index].T
        assert list(x.round()) == [0, 1]
        assert y == pytest.approx(log_evidence[:, index] - log_evidence.max(axis=1))
        assert y.min() > lower.axes.get_ylim()[0]
        assert lower.axes.lines[index].get_color() == colour


def test_many_subjects_without_evidence_get_one_panel_of_stacked_areas(read_panels):
    table, _, probability = build_evidence([str(index) for index in range(MAX_SEPARATE_BARS + 1)])
    (panel,) = read_panels(plot_evidence(table.assign(log_evidence=np.nan), ""))
    edges = np.pad(probability.cumsum(axis=1), [(0, 0), (1, 0)])
    assert len(panel.axes.collections) == 3
    for index, area in enumerate(panel.axes.collections):
        midpoints = np.column_stack(
            [np.arange(1, MAX_SEPARATE_BARS), edges[1:-1, index : index + 2].mean(axis=1)]
        )
        assert area.get_paths()[0].contains_points(midpoints).all()
        plotted = np.unique(area.get_paths()[0].vertices[:, 1].round(9))
        assert plotted == pytest.approx(np.unique(edges[:, index : index + 2].round(9)))


def test_change_markers_separate_changed_from_other_subjects(read_panels, assert_plotted):
    changed = pd.array([False, True, None, True], "boolean")
    table = pd.DataFrame(
        {"subject": list("dcba"), "log_bayes_factor": [-1, 30, np.nan, 8], "changed": changed}
    )
    (panel,) = read_panels(plot_change(table, ""))
    assert_plotted(panel.lines[0], [1, 3], [30, 8])
    assert_plotted(panel.lines[1], [0, 2], [-1, np.nan])
    threshold, _, unchanged_markers = panel.axes.lines
    assert list(threshold.get_ydata()) == [5, 5]
    assert unchanged_markers.get_markerfacecolor() == "white"
    assert panel.x_tick_labels == list("dcba")
