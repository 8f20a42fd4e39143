"""The lapse mixture, against its formula in probabilities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialwise.models.mixture import LapseMixture
from trialwise.models.omissions import Omissions

# Two observed trials, a censored one and an unscored one.
SCORED = np.array([True, True, True, False])
CENSORED = np.array([False, False, True, False])
RATES = st.just(0.0) | st.floats(1e-6, 0.99)


@pytest.mark.parametrize("has_omissions", [False, True])
@given(lapse_rate=RATES, omission_rates=st.tuples(RATES, RATES), seed=st.integers(0, 2**32))
def test_coefficients_and_log_likelihood_match_the_formula(has_omissions, lapse_rate, omission_rates, seed):
    rng = np.random.default_rng(seed)
    model_terms = rng.uniform(-20, 2, (3, 4)) * SCORED
    lapse_terms = rng.uniform(-5, 0, 4) * SCORED
    omissions = Omissions(("first", "second"), np.array([0, 1, 1, 0])) if has_omissions else None
    mixture = LapseMixture(lapse_terms, SCORED, CENSORED, omissions)
    rates = {"lapse": lapse_rate, "first": omission_rates[0], "second": omission_rates[1]}
    statics = {name: np.array([rate]) for name, rate in rates.items()}

    omission_rate = np.array(omission_rates)[omissions.index] if has_omissions else 0.0
    lapse_part = (1 - omission_rate) * lapse_rate * np.exp(lapse_terms)
    model_part = (1 - omission_rate) * (1 - lapse_rate) * np.exp(model_terms)
    expected = np.where(SCORED, model_part + lapse_part + omission_rate * CENSORED, 1.0)

    log_weights, log_floors = mixture.compute_coefficients(statics)
    np.testing.assert_allclose(np.exp(log_weights + model_terms) + np.exp(log_floors), expected, rtol=1e-12)
    log_likelihood = mixture.compute_log_likelihood(model_terms, statics)
    np.testing.assert_allclose(np.exp(log_likelihood), expected, rtol=1e-12)
    lapse_probability = mixture.compute_lapse_probability(log_likelihood, statics)
    np.testing.assert_allclose(lapse_probability[:, SCORED], (lapse_part / expected)[:, SCORED], rtol=1e-12)
