import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import integrate

from trialwise.observations.diffusion import wiener, wiener_cdf


@given(st.floats(0.01, 5), st.floats(-8, 8), st.floats(0.3, 4), st.floats(0.05, 0.95))
@example(np.inf, 0.0, 1.5, 0.3)
@example(np.inf, -2.0, 1.5, 0.3)
def test_distribution_function_integrates_the_density(time, drift, threshold, distance):
    def compute_integrand(log_time):
        return np.exp(
            wiener.log_density(np.exp(log_time), 1.0, drift, threshold, distance, 0.0) + log_time - actual
        )

    actual = wiener_cdf.log_cdf(time + 0.25, drift, threshold, distance, 0.25)
    log_times = np.log(min(time, 1e3)) - np.geomspace(20, 1e-3, 12)
    ratio = integrate.quad(compute_integrand, log_times[0], np.log(min(time, 1e3)), points=log_times[1:])[0]
    assert ratio == pytest.approx(1, rel=1e-7)
