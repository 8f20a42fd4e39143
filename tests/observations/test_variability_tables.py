"""The tabulated density of the full diffusion model, against its direct integral on each trial."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trialwise.observations.diffusion import variability, variability_tables

RESPONSES = np.array([[0.0], [1.0]])
TIME_COUNT = 60  # enough for a table, even without a non-decision range


def floats_or_zero(low, high):
    return st.just(0.0) | st.floats(low, high) | st.floats(-9, -1).map(lambda power: high * 10**power)


def compute_direct_log_density(rt, response, v, a, bias, *others):
    side = 2 * response - 1
    return variability.log_density(rt, side * v, a, response - side * bias, *others)


@given(
    st.tuples(
        st.floats(-10, 10),
        st.floats(0.2, 7),
        st.floats(0.02, 0.98),
        st.floats(0, 2.5),
        floats_or_zero(0.01, 5),
        floats_or_zero(0.01, 0.9),
        floats_or_zero(0.001, 1),
    ),
    st.floats(-9, 2),
    st.floats(0, 7),
)
@example((8.0, 6.0, 0.5, 0.3, 0.0, 0.0, 0.01), -3, 4)  # the narrowest distribution
@example((2.0, 1.5, 0.2, 0.05, 1.0, 0.8, 0.3), -9, 7)  # both ranges are truncated
@example((-3.0, 0.2, 0.5, 0.3, 5.0, 0.2, 0.2), 2, 5)  # far in the upper tail
def test_tables_match_the_direct_integral(parameters, min_log_time, log_time_span):
    earliest = max(parameters[3] - parameters[6] / 2, 0)
    rt = earliest + np.exp(min_log_time + np.linspace(0, log_time_span, TIME_COUNT))
    actual = variability_tables.log_density(rt, RESPONSES, *parameters)
    expected = compute_direct_log_density(rt, RESPONSES, *parameters)
    assert not np.array_equal(actual, expected)
    np.testing.assert_allclose(actual, expected, atol=6e-5, rtol=2e-6)


def sample_conditions(rng, batch_size, trial_count):
    """Parameters that differ between batch rows and between four conditions."""
    conditions = rng.integers(4, size=trial_count)
    bounds = [(-1, 4), (0.6, 2.5), (0.3, 0.7), (0.2, 0.4), (0, 2), (0, 0.5), (0, 0.3)]
    return [rng.uniform(low, high, (batch_size, 4))[:, conditions] for low, high in bounds]


def test_errors_do_not_add_up_over_trials():
    rng = np.random.default_rng(0)
    parameters = sample_conditions(rng, 20, 1000)
    outcomes = variability.sample(rng, *parameters)
    arguments = outcomes["rt"], outcomes["response"], *parameters
    errors = variability_tables.log_density(*arguments) - compute_direct_log_density(*arguments)
    assert 0 < np.abs(errors.sum(axis=1)).max() < 3e-3


@pytest.mark.parametrize("outlier", [np.nan, 1e-300, 1e-16, 1e-8, 1e-3, 300, 1e7, np.inf])
@pytest.mark.parametrize("bias_range", [0.0, 0.2, 0.799999, 0.9])
@pytest.mark.parametrize("threshold", [0.2, 1.4, 6.0])
def test_other_trials_do_not_change_a_density(threshold, bias_range, outlier):
    parameters, rt = (2.0, threshold, 0.4, 0.05, 1.0, bias_range, 0.15), np.linspace(0.3, 0.4, TIME_COUNT)
    extended = variability_tables.log_density(np.append(rt, outlier), RESPONSES, *parameters)
    actual = variability_tables.log_density(rt, RESPONSES, *parameters)
    np.testing.assert_allclose(actual, extended[:, :-1], atol=1e-5, rtol=0)


def test_density_is_zero_up_to_the_shortest_nondecision_time():
    rt = np.linspace(0, 0.5, 65)
    actual = variability_tables.log_density(rt, RESPONSES, 2.0, 1.4, 0.4, 0.375, 1.0, 0.2, 0.25)
    assert np.isneginf(actual[:, rt <= 0.25]).all()
    assert np.isfinite(actual[:, rt > 0.25]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200, 1e30, 1e-30, 1e-200, 0.0, -1.0])
@pytest.mark.parametrize("index", range(7))
def test_extreme_parameters_leave_other_rows_unchanged(index, value):
    parameters = [np.full((2, 1), x) for x in (2.0, 1.4, 0.4, 0.3, 1.0, 0.2, 0.15)]
    rt = np.geomspace(0.3, 5, TIME_COUNT)
    expected = variability_tables.log_density(rt, 1.0, *parameters)
    parameters[index][0] = value
    with np.errstate(invalid="ignore"):
        actual = variability_tables.log_density(rt, 1.0, *parameters)
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-5, rtol=0)
    assert (actual[0] < np.inf).all()
