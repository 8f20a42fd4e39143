import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numba import njit

import trialwise as tw
from trialwise.single_precision import exp, log, preserve_precision

ROUNDING = 4 * np.finfo(np.float32).eps


@njit
def compute_exp_and_log(x):
    value = preserve_precision(x)
    return float(exp(value)), float(log(value))


@given(st.floats(-87, 88, width=32))
def test_exp_is_right_to_rounding(x):
    np.testing.assert_allclose(compute_exp_and_log(np.float32(x))[0], np.exp(x), rtol=ROUNDING)


@given(st.floats(2.0**-126, 2.0**127, width=32))
@example(1 + 2.0**-23)
def test_log_is_right_to_rounding(x):
    np.testing.assert_allclose(compute_exp_and_log(np.float32(x))[1], np.log(x), rtol=ROUNDING)


def test_limits_and_nan_are_kept():
    assert [compute_exp_and_log(np.float32(x))[0] for x in (-np.inf, -90, 90)] == [0, 0, np.inf]
    assert np.isnan(compute_exp_and_log(np.float32(np.nan))).all()


def test_constants_do_not_change_the_precision():
    add_small_constant = njit(lambda x: float((preserve_precision(x) + 1e-10) - 1))
    assert add_small_constant(np.float32(1)) == 0
    assert add_small_constant(1.0) == pytest.approx(1e-10, rel=1e-5)


@pytest.mark.parametrize("coding", ["accuracy", "choice"])
@pytest.mark.parametrize("model_type", [tw.Diffusion, tw.LinearBallistic])
def test_densities_match_double_precision_within_the_bounds(model_type, coding):
    rng, model, size = np.random.default_rng(0), model_type(coding), 100_000
    table = pd.DataFrame({"rt": [0.5, 0.6], "choice": ["l", "r"], "stimulus": ["r", "r"]})
    trials = tw.read(table, choice="choice", upper="r", stimulus="stimulus")
    single = {
        name: rng.uniform(*parameter.bounds, size).astype(np.float32)
        for name, parameter in model.parameters(trials, 0.7).items()
    }
    if "start_range" in single:
        single["start_range"] *= rng.choice(np.float32([0, 1e-4, 0.02, 0.2, 1]), size)
        single["spread"][:] = 1
    times = np.exp(rng.uniform(np.log(1e-7), np.log(30), size)) * rng.choice([-1, 1, 1, 1], size)
    data = {name: column[:1] for name, column in model.inputs(trials).items()} | {
        "rt": (single["nondecision"] + times).astype(np.float32).astype(float),
        "response": rng.integers(2, size=size).astype(float),
    }
    expected = model.log_density(data, {name: values.astype(float) for name, values in single.items()})
    is_possible = np.isfinite(expected)

    assert model.accepts_single_precision
    for actual in (model.log_density(data, single), sum(model.factors(data, single))):
        assert actual.dtype == np.float32
        assert np.isneginf(actual[~is_possible]).all()
        errors = (actual[is_possible] - expected[is_possible]) / np.maximum(np.abs(expected[is_possible]), 10)
        assert np.abs(errors).max() < 1e-4
        # The evidence sums these errors over trials, so they must not have a bias.
        assert abs(errors[expected[is_possible] > -10].mean()) < 1e-7


@pytest.mark.parametrize("model_type", [tw.Diffusion, tw.LinearBallistic])
def test_a_subclass_keeps_double_precision(model_type):
    assert not type("Subclass", (model_type,), {})().accepts_single_precision
