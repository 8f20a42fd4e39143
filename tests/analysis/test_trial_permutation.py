from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialwise as tw
from trialwise.analysis import permutation_test, time_dependence, trial_permutation
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model

TRIAL_COUNT = 240
INDEX = np.arange(TRIAL_COUNT)


def read_trials(seed=0, y=None, options=None, **columns):
    rng = np.random.default_rng(seed)
    table = {"y": rng.normal(size=TRIAL_COUNT) if y is None else y, "x": rng.normal(size=TRIAL_COUNT)}
    return tw.read(pd.DataFrame(table | columns), **(options or {}))


def bind_mean(mean, trials):
    return bind_model(tw.Model(tw.Gaussian(), mean=mean, sd=1.0), trials)


def permute_trials(bound, seed=0):
    strata = trial_permutation.find_strata(bound)
    segments = trial_permutation.find_segments(bound, strata)
    return trial_permutation.permute_trials(bound, strata, segments, np.random.default_rng(seed))


def run_test(bound, seed=0):
    return permutation_test.run_permutation_test(bound, np.nan, np.nan, "auto", np.random.default_rng(seed))


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_permutation_moves_whole_trials_and_fixes_time_and_blocked_conditions(seed):
    options = {"session": "day", "ignore": "onset < 10"}
    trials = read_trials(seed, options=options, speed=INDEX // 30 % 2, onset=2.5 * INDEX, day=INDEX // 120)
    other = permute_trials(bind_mean(tw.Regression("C(speed) + x"), trials), seed)
    pd.testing.assert_frame_equal(other.frame, trials.frame)
    fixed = ["speed", "onset", "day"]
    pd.testing.assert_frame_equal(other.table[fixed], trials.table[fixed])
    rows = [set(version.table[["y", "x", "speed"]].itertuples(index=False)) for version in (trials, other)]
    assert rows[0] == rows[1]
    moved = other.table["y"] != trials.table["y"]
    assert moved[4:].mean() > 0.6
    assert not moved[:4].any()


TIME_COLUMNS = [
    ("z", INDEX // 40, "z"),
    ("z", -(INDEX // 40), "C(z)"),
    ("z", np.array(["one", "two", "three", "four"])[INDEX // 60], "z"),
    ("z", np.array(["pre", "post"])[INDEX // 120], "z"),
    ("secondHalf", INDEX // 120, "secondHalf"),
    ("z", INDEX % 40, "z"),
    ("z", INDEX // 40, "x:z"),
    ("z", INDEX // 40, "I(trial > 100)"),
]


@pytest.mark.parametrize(("name", "values", "formula"), TIME_COLUMNS)
def test_regression_on_time_can_change(name, values, formula):
    assert time_dependence.has_time_varying_parameters(
        bind_mean(tw.Regression(formula), read_trials(**{name: values}))
    )


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (INDEX // 30 % 2, {}),
        (INDEX % 3, {}),
        (np.array(["drug", "placebo"])[INDEX // 120], {}),
        (np.array(["mid", "easy", "hard"])[INDEX // 80], {"condition": "z"}),
        (INDEX // 60 % 2, {"session": "visit"}),
    ],
)
def test_regression_on_condition_cannot_change(values, options):
    trials = read_trials(options=options, z=values, visit=INDEX // 60)
    assert not time_dependence.has_time_varying_parameters(bind_mean(tw.Regression("C(z)"), trials))


@pytest.mark.parametrize("mean", [tw.By("z"), tw.Regression("C(z)"), tw.Regression("C(session)")])
def test_difference_between_sessions_is_change(mean):
    z = INDEX // 120
    y = 1.5 * z + np.random.default_rng(1).normal(size=TRIAL_COUNT)
    assert run_test(bind_mean(mean, read_trials(y=y, options={"session": "z"}, z=z))).changed


def test_lags_keep_their_values_under_permutation():
    bound = bind_mean(tw.Regression("lag(y, fill=0) + lag(x, 3, fill=0) + trial"), read_trials())
    other = bind_model(bound.model, permuted := permute_trials(bound))
    lags = [name for name, column in bound.design_columns.items() if column.max_lag]
    assert len(lags) == 2
    for name in lags:
        assert other.design[name] == pytest.approx(bound.design[name][permuted.source_indices])


def test_learner_outputs_keep_their_values_under_permutation():
    table = tw.simulate("rl-diffusion", 1, 120, seed=1)
    columns = {name: names[0] if name == "cue" else names for name, names in table.attrs["columns"].items()}
    bound = bind_model(tw.preset("rl-diffusion"), tw.read(table, **columns))
    assert not time_dependence.has_time_varying_parameters(bound)
    assert time_dependence.uses_row_order(bound)
    other = bind_model(bound.model, permuted := permute_trials(bound), bound.time_scale)
    statics = bound.compute_statics(np.zeros((1, len(bound.priors))))
    drift, permuted_drift = (
        version.evaluate_parameters(Latents(statics))["drift"][0] for version in (bound, other)
    )
    assert np.ptp(drift) > 0
    assert permuted_drift == pytest.approx(drift[permuted.source_indices])
    assert time_dependence.has_time_varying_parameters(
        bind_model(bound.model.replace(threshold=tw.Practice()), bound.trials)
    )


def test_alternating_condition_stays_in_phase():
    bound = bind_mean(tw.Regression("z"), read_trials(z=INDEX % 2))
    assert np.mean(np.diff(permute_trials(bound).table["z"]) != 0) > 0.98


def test_unmodelled_autocorrelation_is_not_change():
    """With single trials permuted, the path gains from the lag-1 dependence and is called change."""
    verdicts = []
    for seed in range(10):
        noise = np.random.default_rng(seed).normal(size=TRIAL_COUNT + 1)
        bound = bind_mean(tw.JumpingWalk(), read_trials(y=1.2 * (noise[1:] + 0.6 * noise[:-1])))
        verdicts.append(run_test(bound, seed).changed)
    assert sum(verdicts) <= 1


@pytest.mark.parametrize(
    ("mean", "is_time_varying", "uses_row_order"),
    [
        (tw.Regression("x"), False, False),
        (tw.Regression("onset"), True, False),
        (tw.Regression("session_trial"), True, True),
        (tw.Regression("lag(y, fill=0)"), False, True),
        (tw.Regression("lag(onset, fill=0)"), False, True),
        (tw.By("trial > 100"), True, True),
        (tw.By("trial > 1000"), False, False),
        (tw.Practice(), True, True),
    ],
)
def test_time_dependence_is_distinct_from_dependence_on_row_order(mean, is_time_varying, uses_row_order):
    bound = bind_mean(mean, read_trials(onset=2.5 * INDEX))
    assert time_dependence.has_time_varying_parameters(bound) == is_time_varying
    assert time_dependence.uses_row_order(bound) == uses_row_order


@dataclass(frozen=True)
class GaussianWithInput(tw.Gaussian):
    def inputs(self, trials):
        return {"level": trials.table["z"].to_numpy()}


@pytest.mark.parametrize(("values", "stratum_count"), [(INDEX // 40, 1), (INDEX // 40 % 3, 3)])
def test_observation_input_defines_strata_unless_it_is_time(values, stratum_count):
    bound = bind_model(tw.Model(GaussianWithInput("y"), mean=tw.RandomWalk()), read_trials(z=values))
    assert len(set(trial_permutation.find_strata(bound))) == stratum_count
