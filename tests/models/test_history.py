"""Simulated lagged regressors equal those that a fit computes from the simulated outcomes."""

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.neural.simulator_validation import simulate_with_validation
from trialwise.models.binding import DEFAULT_TIME_SCALE, bind_model
from trialwise.models.outcome_columns import attach_outcomes
from trialwise.models.simulation import simulate_from_prior

TRIAL_COUNT = 80


def build_design():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "x": rng.standard_normal(TRIAL_COUNT),
            "stimulus": rng.integers(2, size=TRIAL_COUNT),
            "session": np.arange(TRIAL_COUNT) // 30,
            "number": np.cumsum(rng.choice([1, 1, 1, 2], TRIAL_COUNT)),
        }
    )


def read_design(**options):
    return tw.read(build_design(), session="session", trial="number", **options)


@pytest.mark.parametrize(
    ("observation", "parameter", "formula"),
    [
        (tw.Logistic(), "log_odds", "x + lag(choice, fill=0.5) + lag(choice, 2, fill=0)"),
        (
            tw.Logistic(),
            "log_odds",
            "x * C(lag(correct, fill=1)) + lag(stimulus, fill=0):lag(choice, fill=0)",
        ),
        (tw.Logistic("accuracy"), "log_odds", "lag(choice, fill='0') + lag(correct, fill=0)"),
        (tw.Diffusion(), "drift", "log(lag(rt, fill=0.5)) * lag(correct, fill=1)"),
        (tw.Gaussian(), "mean", "x + np.tanh(lag(y, fill=0))"),
    ],
)
@pytest.mark.parametrize("coefficients", [None, tw.RandomWalk(start=tw.Normal(0, 0.5))])
def test_simulated_parameters_follow_the_simulated_outcomes(observation, parameter, formula, coefficients):
    regression = tw.Regression(formula, coefficients=coefficients or tw.Normal(0, 0.5))
    constants = {"threshold": 1.2, "nondecision": 0.2} if observation.timed else {}
    model = tw.Model(observation, **{parameter: regression}, **constants)
    deadline = 1.0 if observation.timed else None
    table = tw.simulate(model, 2, design=read_design(deadline=deadline), seed=3)
    for subject, trials in tw.read(table, deadline=deadline, session="session", trial="trial").by_subject():
        rows = table[table["subject"] == int(subject)]
        bound = bind_model(model, trials, DEFAULT_TIME_SCALE)
        statics = {name: np.array([values[int(subject)]]) for name, values in table.attrs["statics"].items()}
        paths = {name: rows[name].to_numpy()[None] for name in bound.latent_paths}
        expected = bound.evaluate_parameters(Latents(statics, paths))[parameter][0]
        assert rows[parameter].to_numpy() == pytest.approx(expected)


@pytest.mark.parametrize("coefficients", [None, tw.RandomWalk(), tw.HiddenStates(2)])
def test_replicates_of_recorded_trials_use_their_own_history(coefficients):
    rng = np.random.default_rng(1)
    frame = build_design().assign(key=rng.choice(["left", "right"], TRIAL_COUNT)).drop(columns="stimulus")
    trials = tw.read(frame, choice="key", session="session")
    regression = tw.Regression("x + I(lag(key, fill='left') == 'right')", coefficients=coefficients)
    model = tw.Model(tw.Logistic(), lapse=0.2, log_odds=regression)
    simulated = simulate_from_prior(bind_model(model, trials), rng, 1)
    keys = np.array(["left", "right"])[simulated.outcomes["response"][0].astype(int)]
    replicate = bind_model(model, tw.read(frame.assign(key=keys), choice="key", session="session"))
    expected = replicate.evaluate_parameters(Latents(simulated.statics, simulated.latent_paths))["log_odds"]
    assert simulated.parameters["log_odds"] == pytest.approx(expected)


def test_perseveration_gives_its_rate_of_repetitions():
    values = {"log_odds.Intercept": -2.0, "log_odds.lag(choice)": 4.0}
    table = tw.simulate("logistic", 20, 200, formulas="log_odds ~ lag(choice, fill=0)", values=values, seed=0)
    choices = table["choice"].to_numpy()
    assert (choices[1:] == choices[:-1]).mean() == pytest.approx(0.88, abs=0.025)


def test_attached_outcomes_replace_those_of_an_earlier_recording():
    recorded = tw.read(pd.DataFrame({"choice": [1, 2, 2], "correct": [1, 1, 0]}))
    trials = attach_outcomes(tw.Logistic(), recorded, {"response": np.array([[1.0, 0.0, 0.0]])})
    assert trials.table["choice"].tolist() == [2, 1, 1]
    assert trials.table["correct"].tolist() == [0, 0, 1]


def test_outcome_that_the_model_does_not_generate_is_refused():
    model = tw.Model(tw.Logistic(), log_odds=tw.Regression("lag(rt, fill=0)"))
    with pytest.raises(tw.InputError, match="rt"):
        tw.simulate(model, 1, 50)


def test_network_training_refuses_lagged_outcomes():
    model = tw.Model(tw.Diffusion(), drift=tw.Regression("lag(correct, fill=1)"))
    with pytest.raises(tw.InputError, match=r"reads lag\(correct\)"):
        simulate_with_validation("sticky", bind_model(model, read_design()), np.random.default_rng(0), 2)
