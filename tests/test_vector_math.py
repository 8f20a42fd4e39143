import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trialwise.vector_math import exp, exp_array, floored_log, log, log_mixture, sin_pi, softplus

ROUNDING = 4 * np.finfo(float).eps


@given(st.floats(-708, 709))
def test_exp_is_right_to_rounding(x):
    np.testing.assert_allclose(exp(x), np.exp(x), rtol=ROUNDING)


@given(st.floats(1e-307, 1e308))
def test_log_is_right_to_rounding(x):
    np.testing.assert_allclose(log(x), np.log(x), rtol=ROUNDING)


@given(st.floats(-0.5, 0.5, allow_subnormal=False))
def test_sine_is_right_to_rounding(x):
    np.testing.assert_allclose(sin_pi(x), np.sin(np.pi * x), rtol=ROUNDING)


def test_array_functions_keep_infinities_and_nan():
    x = np.array([[-np.inf, -800, -3, 0, 0.5, 1, 40, 800, np.inf, np.nan]])
    weights = np.array([[0.01], [1.0]])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(softplus(x), np.logaddexp(0, x), rtol=ROUNDING, atol=ROUNDING)
    np.testing.assert_allclose(exp_array(x[:, :7]), np.exp(x[:, :7]), rtol=ROUNDING)
    np.testing.assert_allclose(floored_log(x), np.log(np.maximum(x, 1)), rtol=ROUNDING)
    expected = np.log((1 - weights) * np.exp(np.minimum(x, 700)) + weights)
    np.testing.assert_allclose(log_mixture(x, weights), expected, rtol=ROUNDING, atol=ROUNDING)
