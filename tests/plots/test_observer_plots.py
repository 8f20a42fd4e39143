import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.plots.observer import plot_cues, plot_observer

TIME_COST = 0.05
SENSITIVITY = 4.0
TRIAL_COUNT = 6


@pytest.fixture
def trials():
    table = {"rt": 0.5, "choice": [0, 1, 1, 0, 1, 0], "stimulus": [0, 1, 0, 0, 1, 1], "cue": list("xyxyxy")}
    return tw.read(pd.DataFrame(table), choice="choice", stimulus="stimulus", cue="cue")


def test_beliefs_are_plotted_separately_for_each_cue(trials, build_fit, read_panels, assert_plotted):
    association, error = np.random.default_rng(0).normal(size=(2, TRIAL_COUNT))
    fit = build_fit(trials, {"drift.association": association, "drift.prediction_error": error}, ())
    error_panel, association_panel = read_panels(plot_observer(fit))
    for cue_index in range(2):
        trial, mean = np.arange(1, 7)[cue_index::2], association[cue_index::2]
        assert_plotted(association_panel.lines[cue_index], trial, mean)
        assert_plotted(association_panel.bands[cue_index], trial, mean - 0.35, mean + 0.55)
        intervals = error[cue_index::2, None] + [-0.35, 0.55, np.nan]
        assert_plotted(error_panel.lines[2 * cue_index], trial.repeat(3), intervals.ravel())
        assert_plotted(error_panel.lines[2 * cue_index + 1], trial, error[cue_index::2])
    assert_plotted(error_panel.lines[-1], np.arange(1, 7), [0, 1, 0, 0, 1, 1])


def test_loss_and_risk_match_their_formulas(trials, build_fit, read_panels, assert_plotted):
    def compute_risk(time, prediction_error):
        return prediction_error * np.exp(-2 * SENSITIVITY * time) + TIME_COST * time

    def compute_optimal_time(prediction_error):
        return np.maximum(np.log(2 * SENSITIVITY * prediction_error / TIME_COST), 0) / (2 * SENSITIVITY)

    medians = {
        "prediction": np.array([0.9, 0.9, 0.5, 0.5, 0.2, 0.2]),
        "recognition": np.ones(TRIAL_COUNT),
        "time_cost": np.full(TRIAL_COUNT, TIME_COST),
        "sensitivity": np.full(TRIAL_COUNT, SENSITIVITY),
    }
    means = {name: median - 0.1 for name, median in medians.items()}
    fit = build_fit(trials, means | {"prediction.association": np.zeros(TRIAL_COUNT)}, tuple(medians))
    _, loss_panel, risk_panel, surface_panel = read_panels(plot_observer(fit))
    time = loss_panel.lines[0][:, 0]
    assert_plotted(loss_panel.lines[0], time, TIME_COST * time)
    assert_plotted(loss_panel.lines[1], time, 1 + TIME_COST * time)
    for index, prediction_error in enumerate([0.1, 0.8]):
        correct_curve, error_curve, optimum = risk_panel.lines[3 * index : 3 * index + 3]
        optimal_time = compute_optimal_time(prediction_error)
        assert_plotted(correct_curve, time, compute_risk(time, prediction_error))
        assert_plotted(error_curve, time, 1 + 2 * TIME_COST * time - compute_risk(time, prediction_error))
        assert_plotted(optimum, [optimal_time], compute_risk(optimal_time, prediction_error))
    (image,) = surface_panel.axes.images
    prediction_errors = surface_panel.lines[0][:, 1]
    assert (image.origin, list(image.get_extent())) == ("lower", [0, time[-1], 0, 1])
    np.testing.assert_allclose(np.exp(image.get_array()), compute_risk(time, prediction_errors[:, None]))
    assert_plotted(surface_panel.lines[0], compute_optimal_time(prediction_errors), prediction_errors)


def test_a_model_without_an_observer_is_rejected(trials, build_fit):
    with pytest.raises(tw.InputError, match="'m' has no observer"):
        plot_observer(build_fit(trials, {"drift": np.zeros(TRIAL_COUNT)}, ("drift",)))


def test_cue_estimates_have_error_bars_along_their_own_axis(read_panels, assert_plotted):
    table = pd.DataFrame(
        {"subject": [1, 1, 2, 2], "cue": list("xyyx"), "estimate": [1, 2, 4, 3], "sd": [0.1, 0.2, 0.4, 0.3]}
    )
    (panel,) = read_panels(plot_cues(table.assign(model="m", parameter="rate", log=True)))
    assert (panel.title, panel.axes.get_xlabel(), panel.axes.get_ylabel()) == (
        "m\nlog rate",
        "cue x",
        "cue y",
    )
    assert_plotted(panel.lines[0], [1, 3], [2, 4])
    assert_plotted(panel.segments[0], [0.9, 2.7], [2, 4], [1.1, 3.3], [2, 4])
    assert_plotted(panel.segments[1], [1, 3], [1.8, 3.6], [1, 3], [2.2, 4.4])
