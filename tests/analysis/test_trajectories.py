import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.analysis import trajectories

KINDS = np.repeat(["a", "b", "a", "b"], 10)


def read_trials(trial_numbers=None):
    table = pd.DataFrame(
        {"subject": 1, "y": 0.0, "kind": KINDS, "n": range(1, 41) if trial_numbers is None else trial_numbers}
    )
    return tw.read(table, condition="kind", trial="n")


def test_a_contrast_uses_the_joint_draws():
    # The level is very uncertain, and the difference is not.
    path = np.random.default_rng(0).normal(0, 5, (400, 1)) + 0.3 * (KINDS == "b")
    means = trajectories.compute_condition_means(read_trials(), {"drift": path}, None).summarize()
    contrast = trajectories.compute_condition_contrasts(
        read_trials(), {"drift": path, "constant": path[:, :1]}, None
    ).summarize()
    assert (means["sd"] > 4).all()
    assert contrast[["level", "reference"]].to_numpy().tolist() == [["b", "a"]] * 2
    np.testing.assert_allclose(contrast[["mean", "sd", "p_positive"]], [[0.3, 0, 1], [0, 0, 0.5]], atol=1e-9)


def test_paths_are_aligned_by_trial_number():
    trial_numbers = np.arange(1, 41) + 100 * (np.arange(40) >= 32)
    path = np.arange(40.0)[None]
    table = trajectories.compute_event_aligned_means(
        read_trials(trial_numbers), {"drift": path}, "kind", 2, 3, relative=False
    ).summarize()
    table = table.set_index(["event", "offset"])["mean"]
    assert table["kind → a"].tolist() == [18, 19, 20, 21, 22, 23]
    # After the second switch to b, trials are missing.
    assert table["kind → b"].tolist() == [18, 19, 20, 21, 12, 13]


def test_expression_events_are_relative_to_their_baseline():
    path = np.arange(40.0)[None] ** 2
    table = trajectories.compute_event_aligned_means(
        read_trials(), {"drift": path}, "n == 1 or n == 11", 2, 1, relative=True
    ).summarize()
    assert table["mean"].tolist() == [value - 72.5 for value in (64, 81, 100, 121)]


def test_simulated_jump_is_detected_by_transition_or_step_size():
    y = np.repeat([-2.0, 2.0], 40) + np.random.default_rng(0).normal(0, 0.3, 80)
    walks = {"mixture": tw.JumpingWalk(0.05, 0.02), "levy": tw.LevyFlight(0.05, 1.3)}
    models = {name: tw.Model(tw.Gaussian(), mean=walk, sd=0.3) for name, walk in walks.items()}
    study = tw.fit(pd.DataFrame({"subject": "s", "y": y}), models, draws=100, jobs=1, progress=False)
    for fit in study:
        table = fit.path_jumps().table.set_index("trial")
        assert table["size"].isna().all() == (fit.name == "mixture")
        assert table["probability"][41] > 0.95
        assert table["probability"].drop(41).max() < 0.3
        assert fit.path_jumps({"mean": 6}).table["probability"].max() == 0
    with pytest.raises(tw.InputError, match=r"`size` must be a positive number.*got -1"):
        fit.path_jumps(-1)
