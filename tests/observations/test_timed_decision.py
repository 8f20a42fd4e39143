import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trialwise as tw
from trialwise.models.binding import bind_model
from trialwise.observations.timed_decision import (
    compute_loss,
    compute_optimal_time,
    compute_posterior_risk,
    compute_risk_difference,
)


def to_arrays(**values):
    return {name: np.asarray(value, dtype=float) for name, value in values.items()}


@given(st.floats(0, 1), st.floats(0, 1), st.floats(0.01, 2), st.floats(1, 10))
def test_the_optimal_time_and_choice_minimise_the_risk(p, q, cost, sensitivity):
    parameters = to_arrays(prediction=p, recognition=q, time_cost=cost, sensitivity=sensitivity)
    time = np.linspace(0, 3, 30001)
    belief = p + (q - p) * (1 - np.exp(-2 * sensitivity * time))
    min_risks = []
    for choice in (0.0, 1.0):
        expected = belief * compute_loss(choice, 1, time, cost) + (1 - belief) * compute_loss(
            choice, 0, time, cost
        )
        np.testing.assert_allclose(compute_posterior_risk(choice, time, parameters), expected, atol=1e-12)
        assert compute_optimal_time(choice, parameters) == pytest.approx(time[expected.argmin()], abs=1e-4)
        min_risks.append(expected.min())
    assert compute_risk_difference(parameters) == pytest.approx(min_risks[0] - min_risks[1], abs=1e-6)


def test_an_error_is_optimal_only_against_a_strong_expectation():
    parameters = to_arrays(prediction=[0.095, 0.097], recognition=1, time_cost=0.04, sensitivity=1)
    assert list(compute_risk_difference(parameters) > 0) == [False, True]


def test_density_and_survival_match_samples():
    model, draw_count = tw.TimedDecision(), 40_000
    parameters = to_arrays(
        prediction=0.2, recognition=1, time_cost=0.5, sensitivity=6, nondecision=0.3, sd=0.05
    )
    parameters |= to_arrays(determinism=3)
    outcomes = model.sample(to_arrays(stimulus=np.ones(draw_count)), parameters, np.random.default_rng(0))
    times = np.arange(0.00025, 1.2, 0.0005)
    density = np.exp(model.log_density(to_arrays(rt=times, response=[[0], [1]]), parameters)) * 0.0005
    assert density.sum() == pytest.approx(1)
    for response in (0, 1):
        fraction = np.mean((outcomes["response"] == response) & (outcomes["rt"] < 0.5))
        assert fraction == pytest.approx(density[response, times < 0.5].sum(), abs=2 / np.sqrt(draw_count))
    survival = np.exp(model.log_survival(0.5, {}, parameters))
    assert survival == pytest.approx(density[:, times > 0.5].sum(), abs=1e-5)


def test_errors_update_the_observer_but_only_the_joint_likelihood_scores_them():
    data = pd.DataFrame({"rt": 0.5, "stimulus": np.arange(20) % 3 == 0, "correct": np.arange(20) != 4})
    trials = tw.read(data)
    published, joint = (
        bind_model(tw.preset("observer-dynamic", as_published=p), trials) for p in (True, False)
    )
    statics = published.compute_statics(np.full((1, 4), -2.3))
    error_free_terms = bind_model(published.model, tw.read(data.assign(correct=1))).log_likelihood(statics)
    np.testing.assert_array_equal(
        published.log_likelihood(statics), error_free_terms * data["correct"].to_numpy()
    )
    assert (
        joint.likelihood.comparability_key
        == bind_model(tw.preset("stationary"), trials).likelihood.comparability_key
    )
    with pytest.raises(tw.InputError, match=r"rt of correct responses on 19 .*response and rt on 20"):
        tw.fit(trials, {"published": published.model, "joint": joint.model})


def test_simulating_the_published_prior_requires_a_value_for_sd():
    with pytest.raises(tw.InputError, match=r"`values=\{'sd': 0.05\}`"):
        tw.simulate("observer-static", 5, 50, as_published=True)
