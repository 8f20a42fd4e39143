import itertools

import numpy as np
import pandas as pd

from trialwise.plots import trajectory_summaries


def test_means_have_a_panel_per_condition_and_parameter(build_table, read_panels, assert_plotted):
    parameters, conditions = ["threshold", "drift"], ["speed", "size"]
    table = build_table(parameter=parameters, condition=conditions, level=["10", "2"])
    panels = read_panels(trajectory_summaries.plot_means(table, ""))
    for panel, (condition, parameter) in zip(panels, itertools.product(conditions, parameters), strict=True):
        rows = table[(table["condition"] == condition) & (table["parameter"] == parameter)][::-1]
        assert (panel.axes.get_xlabel(), panel.axes.get_ylabel()) == (condition, parameter)
        assert panel.x_tick_labels == ["2", "10"]
        assert_plotted(panel.lines[0], [0, 1], rows["mean"])
        assert_plotted(panel.segments[0], [0, 1], rows["q05"], [0, 1], rows["q95"])


def test_contrasts_stay_aligned_with_their_labels_if_one_is_missing(build_table, read_panels, assert_plotted):
    table = build_table(parameter=["drift", "bias"], condition=["size"], level=["c", "b"], reference=["a"])
    drift_panel, bias_panel = read_panels(trajectory_summaries.plot_contrasts(table.drop(index=2), ""))
    assert drift_panel.y_tick_labels == ["size: c − a", "size: b − a"]
    assert_plotted(drift_panel.lines[0], table["mean"][:2], [0, 1])
    assert_plotted(drift_panel.segments[0], table["q05"][:2], [0, 1], table["q95"][:2], [0, 1])
    assert_plotted(bias_panel.lines[0], [np.nan, table["mean"][3]], [0, 1])


def test_many_contrasts_are_reduced_to_those_against_the_first_level(
    build_table, read_panels, assert_plotted
):
    table = build_table(
        parameter=["drift"], condition=["size"], reference=list("abcdefg"), level=list("abcdefg")
    )
    table = table[table["level"] > table["reference"]]
    (panel,) = read_panels(trajectory_summaries.plot_contrasts(table, ""))
    assert panel.y_tick_labels == [f"size: {level} − a" for level in "bcdefg"]
    assert_plotted(panel.lines[0], table["mean"][:6], np.arange(6))


def test_jump_stems_are_the_probabilities(read_panels, assert_plotted):
    table = pd.DataFrame(
        {
            "parameter": ["drift", "drift", "bias", "bias"],
            "trial": [4, 6, 4, 6],
            "size": [0.25, 0.25, np.nan, np.nan],
            "probability": [0.1, 0.9, 0.3, 0.2],
        }
    )
    drift_panel, bias_panel = read_panels(trajectory_summaries.plot_jumps(table, ""))
    assert (drift_panel.title, bias_panel.title) == ("drift: a step over 0.25", "bias")
    assert_plotted(drift_panel.segments[0], [4, 6], 0, [4, 6], [0.1, 0.9])
    assert_plotted(bias_panel.segments[0], [4, 6], 0, [4, 6], [0.3, 0.2])


def test_events_are_plotted_by_offset_in_their_legend_colour(
    build_table, read_panels, assert_plotted, read_legend
):
    events = ["slow", "fast"]
    table = build_table(parameter=["drift"], event=events, offset=[1, 0, -1])
    figure = trajectory_summaries.plot_events(table, "")
    (panel,) = read_panels(figure)
    for index, event in enumerate(events):
        rows = table[table["event"] == event][::-1]
        assert_plotted(panel.bands[index], [-1, 0, 1], rows["q05"], rows["q95"])
        assert_plotted(panel.lines[index], [-1, 0, 1], rows["mean"])
        assert panel.axes.lines[1 + index].get_color() == read_legend(figure.legends[0])[event]
