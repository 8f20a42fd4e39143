import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from trialwise.data.read import read
from trialwise.errors import InputError
from trialwise.models.binding import bind_model
from trialwise.models.model import Model
from trialwise.observations.base import ObservationModel
from trialwise.observations.gaussian import Gaussian
from trialwise.observations.lognormal import ShiftedLogNormal
from trialwise.observations.softmax import Softmax


def to_arrays(**values):
    return {name: np.asarray(value, dtype=float) for name, value in values.items()}


@pytest.fixture(scope="module")
def three_choice_trials():
    return read(pd.DataFrame({"rt": [0.5, 0.6, 0.7] * 9, "choice": list("abc") * 9}), choice="choice")


@given(st.floats(0, 20), st.floats(-3, 2), st.floats(0.05, 3))
def test_lognormal_matches_scipy(rt, location, spread):
    model, values = ShiftedLogNormal(), to_arrays(location=location, spread=spread, nondecision=0.3)
    expected = stats.lognorm(spread, loc=0.3, scale=math.exp(location))
    assert model.log_density(to_arrays(rt=rt), values) == pytest.approx(expected.logpdf(rt))
    assert model.log_survival(rt, {}, values) == pytest.approx(expected.logsf(rt))


@given(st.floats(-9, 9), st.floats(0.02, 10))
def test_gaussian_matches_scipy(mean, sd):
    model, values = Gaussian("rt"), to_arrays(mean=mean, sd=sd)
    assert model.log_density(to_arrays(rt=0.7), values) == pytest.approx(stats.norm.logpdf(0.7, mean, sd))
    assert model.log_survival(0.7, {}, values) == pytest.approx(stats.norm.logsf(0.7, mean, sd))


@given(values=st.lists(st.floats(-50, 50), min_size=3, max_size=3), sensitivity=st.floats(0.05, 50))
def test_softmax_matches_scipy(three_choice_trials, values, sensitivity):
    model = Softmax()
    parameters = to_arrays(
        sensitivity=sensitivity,
        **dict(zip(model.get_option_parameter_names(three_choice_trials), values, strict=True)),
    )
    actual = model.log_density(
        model.inputs(three_choice_trials) | model.outcomes(three_choice_trials), parameters
    )
    np.testing.assert_allclose(actual[:3], special.log_softmax(sensitivity * np.array(values)), atol=1e-9)


@dataclass(frozen=True)
class Untimed(ShiftedLogNormal):
    timed = False


@dataclass(frozen=True)
class TwoResponses(ShiftedLogNormal):
    responses = ObservationModel.responses


@dataclass(frozen=True)
class NoSurvival(ShiftedLogNormal):
    log_survival = ObservationModel.log_survival
    log_density = ObservationModel.log_density


@pytest.mark.parametrize(
    ("model", "message"),
    [(Untimed(), "timed exactly when"), (TwoResponses(), "alone with 1"), (NoSurvival(), "no log_survival")],
)
def test_inconsistent_declaration_raises_input_error(model, message):
    trials = read(pd.DataFrame({"rt": [0.5, 0.6, np.nan, 0.4]}), deadline=2.0)
    with pytest.raises(InputError, match=message):
        _ = bind_model(Model(model), trials).likelihood


def test_timed_is_abstract():
    assert "timed" in ObservationModel.__abstractmethods__
