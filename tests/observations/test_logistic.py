"""`Logistic`, and lapses of choices without times."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import trialwise as tw
from trialwise.models.binding import bind_model


@pytest.mark.parametrize("log_odds", [-800.0, -1.3, 0.0, 4.0])
@pytest.mark.parametrize("lapse", [None, 0.1])
def test_likelihood_mixes_the_upper_response_with_guesses(log_odds, lapse):
    trials = tw.read(pd.DataFrame({"choice": ["left", "right", None]}), upper="left")
    bound = bind_model(tw.Model(tw.Logistic(), log_odds=log_odds, lapse=lapse), trials)
    expected = special.log_expit([log_odds, -log_odds])
    if lapse:
        expected = np.log(lapse / 2 + (1 - lapse) * np.exp(expected))
    assert bound.log_likelihood(bound.compute_statics(np.zeros((1, 0))))[0] == pytest.approx([*expected, 0])


def test_softmax_guesses_among_all_responses():
    model = tw.Model(tw.Softmax(), value_b=0.0, value_c=5.0, sensitivity=40.0, lapse=0.3)
    trials = tw.read(pd.DataFrame({"choice": list("abc")}))
    bound = bind_model(model, trials)
    probabilities = np.exp(bound.log_likelihood(bound.compute_statics(np.zeros((1, 0))))[0])
    assert probabilities == pytest.approx([0.1, 0.1, 0.8])
    frequencies = tw.simulate(model, 1, 5000, design=trials, seed=0)["choice"].value_counts(normalize=True)
    assert frequencies[list("abc")].to_numpy() == pytest.approx(probabilities, abs=0.025)


def test_lapse_rate_is_recovered():
    design = pd.DataFrame({"x": np.random.default_rng(0).uniform(-3, 3, 2000)})
    model = tw.Model(tw.Logistic(), log_odds=tw.Regression("x"), lapse=tw.Beta(1, 4))
    values = {"log_odds.Intercept": 0.0, "log_odds.x": 4.0, "lapse": 0.2}
    (fit,) = tw.fit(tw.simulate(model, design=design, values=values, seed=1), {"model": model}, jobs=1)
    assert fit.posterior.statics["lapse"].mean() == pytest.approx(0.2, abs=0.05)


def test_choices_without_times_are_read_beside_their_correctness():
    frame = pd.DataFrame({"choice": [1, 2, 2, 1], "correct": [1, 1, 0, 0]})
    trials = tw.read(frame)
    assert tw.Logistic().outcomes(trials)["response"].tolist() == [0, 1, 1, 0]
    assert tw.Logistic("accuracy").outcomes(trials)["response"].tolist() == [1, 1, 0, 0]
    assert tw.read(frame, correct="correct").coding.kind == "accuracy"
    assert tw.read(frame.assign(rt=[0.5, 0.4, 0.7, 0.6])).coding.kind == "accuracy"


def test_three_responses_are_refused():
    with pytest.raises(tw.InputError, match=r"two responses, and the data have 3.*Softmax"):
        bind_model(tw.preset("logistic"), tw.read(pd.DataFrame({"choice": list("abc")})))
