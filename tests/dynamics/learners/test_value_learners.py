"""Forgetting, Pearce-Hall, Kalman and choice kernels, against plain loops over dictionaries."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model

KEYS = ("a", "b", "c")
fractions = st.floats(0, 1)
seeds = st.integers(0, 1000)
quick = settings(max_examples=8, deadline=None, derandomize=True)


def build_table(seed, length=50):
    rng = np.random.default_rng(seed)
    choice = np.array([*KEYS, *rng.choice(KEYS, length - len(KEYS))], dtype=object)
    reward = np.array([0, 10, *rng.uniform(0, 10, length - 2)])
    choice[7::11], reward[7::11], reward[9::13] = None, np.nan, np.nan
    return pd.DataFrame({"trial": np.arange(length) + 1, "choice": choice, "reward": reward})


def compute_series(model, table):
    bound = bind_model(model, tw.read(table, choice="choice", reward="reward"))
    latents = Latents(bound.compute_statics(np.zeros((1, len(bound.priors)))))
    return {name: node.evaluate(latents)[0] for name, node in bound.reported_expressions.items()}


def run_reference(table, update_chosen, decay=0.0, initial=5.0, finish_trial=lambda: None):
    """Return the values before each trial. `update_chosen(key, error)` returns the change in the value."""
    values, history = dict.fromkeys(KEYS, initial), []
    for choice, reward in zip(table["choice"], table["reward"], strict=True):
        history.append(dict(values))
        if choice in KEYS and not np.isnan(reward):
            values[choice] += update_chosen(choice, reward - values[choice])
        for key in set(KEYS) - {choice}:
            values[key] += decay * (initial - values[key])
        finish_trial()
    return pd.DataFrame(history)


def assert_values_match(learner, table, expected):
    series = compute_series(tw.Model(tw.Softmax(learner=learner)), table)
    for key in KEYS:
        np.testing.assert_allclose(series[f"learner.value[{key}]"], expected[key], atol=1e-10)
    chosen = np.array([expected.loc[t].get(choice, np.nan) for t, choice in enumerate(table["choice"])])
    np.testing.assert_allclose(series["learner.chosen_value"], chosen, atol=1e-10)
    np.testing.assert_allclose(series["learner.prediction_error"], table["reward"] - chosen, atol=1e-10)


@quick
@given(seeds, fractions, fractions)
def test_forgetting(seed, rate, decay):
    table = build_table(seed)
    expected = run_reference(table, lambda key, error: rate * error, decay, initial=2.0)
    assert_values_match(tw.DeltaRule(rate, initial=2.0, decay=decay), table, expected)


@quick
@given(seeds, fractions, fractions, fractions)
def test_pearce_hall(seed, rate, associability_rate, decay):
    table, associability = build_table(seed), dict.fromkeys(KEYS, 0.8)

    def update_chosen(key, error):
        step = rate * associability[key] * error
        associability[key] = (1 - associability_rate) * associability[key] + associability_rate * abs(
            error
        ) / 10
        return step

    learner = tw.PearceHall(rate, associability_rate, 0.8, decay=decay)
    assert_values_match(learner, table, run_reference(table, update_chosen, decay))


@quick
@given(seeds, st.floats(0, 20), st.floats(0.01, 100))
def test_kalman_learner_in_information_form(seed, diffusion_variance, initial_variance):
    table, precision = build_table(seed), dict.fromkeys(KEYS, 1 / initial_variance)

    def update_chosen(key, error):
        precision[key] += 1 / 25
        return error / 25 / precision[key]

    def diffuse():
        precision.update({key: 1 / (1 / value + diffusion_variance) for key, value in precision.items()})

    expected = run_reference(table, update_chosen, finish_trial=diffuse)
    assert_values_match(tw.KalmanLearner(diffusion_variance, initial_variance), table, expected)


@quick
@given(seeds, st.floats(0.01, 1), st.floats(-3, 3))
def test_choice_kernel_adds_a_moving_average_of_choices_to_the_values(seed, rate, weight):
    table = build_table(seed)
    learner = tw.DeltaRule(0.3) + tw.ChoiceKernel(rate, weight)
    series = compute_series(tw.Model(tw.Softmax(learner=learner)), table)
    values = run_reference(table, lambda key, error: 0.3 * error)
    for key in KEYS:
        is_chosen = pd.Series([0.0, *(table["choice"] == key).where(table["choice"].notna())], dtype=float)
        trace = is_chosen.ewm(alpha=rate, adjust=False, ignore_na=True).mean()[:-1]
        np.testing.assert_allclose(series[f"value_{key}"], values[key] + weight * trace, atol=1e-10)


LEARNERS = {
    "forgetting": tw.DeltaRule(decay=tw.Beta(1, 2)),
    "pearce-hall": tw.PearceHall(),
    "kalman": tw.KalmanLearner(),
    "sum": tw.KalmanLearner() + tw.ChoiceKernel(),
}


@pytest.mark.parametrize("learner", LEARNERS.values(), ids=LEARNERS)
def test_likelihood_does_not_depend_on_the_units_of_reward(learner):
    table = build_table(0)
    log_likelihoods = []
    for rewards in (table["reward"], 100 * table["reward"] - 7):
        trials = tw.read(table.assign(reward=rewards), choice="choice", reward="reward")
        bound = bind_model(tw.Model(tw.Softmax(learner=learner)), trials)
        scores = np.random.default_rng(0).normal(size=(5, len(bound.priors)))
        log_likelihoods.append(bound.log_likelihood(bound.compute_statics(scores)))
    np.testing.assert_allclose(*log_likelihoods, atol=1e-6)


def test_a_sum_of_learners_drives_a_diffusion_model_and_is_stored(tmp_path):
    sticky = tw.Model(tw.Diffusion(signed=False), drift=tw.ScaledValue(tw.DeltaRule() + tw.ChoiceKernel()))
    values = {"learner.rate": 0.3, "learner.gain": 2.0, "kernel.rate": 1.0, "kernel.weight": -0.6}
    table = tw.simulate(sticky, trials=400, values=values | {"threshold": 1.5, "nondecision": 0.3}, seed=0)
    trials = tw.read(table, option=["better", "worse"], reward=["reward_better", "reward_worse"])
    tw.fit(trials, {"sticky": sticky, "plain": "rl-diffusion"}, out=tmp_path, jobs=1, progress=False)
    study = tw.load(tmp_path)
    assert study["1", "sticky"].model == sticky
    assert study["1", "sticky"].log_evidence > study["1", "plain"].log_evidence + 10
    weight = study.parameters.set_index("parameter").loc["kernel.weight"]
    assert weight["sd"] < 0.2 and weight["mean"] == pytest.approx(-0.6, abs=4 * weight["sd"])


def test_only_the_choice_kernel_works_without_rewards():
    trials = tw.read(build_table(0), choice="choice")
    assert "kernel.weight" in bind_model(tw.Model(tw.Softmax(learner=tw.ChoiceKernel())), trials).priors
    with pytest.raises(tw.InputError, match="PearceHall needs rewards"):
        bind_model(tw.Model(tw.Softmax(learner=tw.PearceHall())), trials)
