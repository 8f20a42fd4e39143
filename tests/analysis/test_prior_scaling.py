import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trialwise as tw
from trialwise.analysis.sensitivity.prior_scaling import PriorScaling, scale_prior
from trialwise.models.binding import bind_model
from trialwise.models.experimental_designs import build_plain_design

REAL_LINE = (-math.inf, math.inf)


@dataclass(frozen=True)
class UserDefinedPrior(tw.Prior):
    def from_score(self, z):
        return 3 + z

    def _score(self, x):
        return x - 3

    def _log_density(self, x):
        return tw.Normal(3, 1).log_density(x)


def compute_width(prior):
    return np.ptp(prior.quantile([0.16, 0.84]))


@given(st.floats(0.3, 3))
def test_the_width_follows_the_factor(factor):
    exact = [tw.Normal(1, 2), tw.HalfNormal(3), tw.Exponential(2), tw.Uniform(1, 2), UserDefinedPrior()]
    approximate = [tw.LogNormal(0, 0.05), tw.Gamma(200, 3), tw.GammaPrecision(200, 3), tw.Beta(200, 300)]
    for prior in exact + approximate:
        tolerance = 1e-9 if prior in exact else 0.05
        assert compute_width(scale_prior(prior, factor, REAL_LINE)) == pytest.approx(
            factor * compute_width(prior), rel=tolerance
        )


def test_scaled_user_defined_prior_has_a_normalized_density():
    x = np.linspace(-5, 9, 15)
    np.testing.assert_allclose(
        scale_prior(UserDefinedPrior(), 2, REAL_LINE).log_density(x), tw.Normal(3, 2).log_density(x)
    )


def test_the_published_priors_widen_within_their_limits():
    bound = bind_model(tw.preset("mixture", as_published=True), build_plain_design(10))
    scaled_priors = PriorScaling(8).compute_scaled_priors(bound)
    assert scaled_priors["drift.jump"] == tw.Uniform(0, 1)
    assert scaled_priors["threshold.jump"] == tw.Uniform(0, 0.8)
    assert scaled_priors["nondecision.sigma"] == tw.HalfNormal(0.08)
    assert scaled_priors.keys() == bound.priors.keys()
    assert list(PriorScaling(2, ["sigma"]).compute_scaled_priors(bound)) == [
        name for name in bound.priors if "sigma" in name
    ]
    space = PriorScaling(2, includes_starts=True).apply(bound).latent_paths["drift"].space
    assert (space.bounds, space.start) == ((0, 8), tw.Truncated(tw.Normal(2, 4), 0, 8))
    assert PriorScaling(2).apply(bound).latent_paths["drift"].space == bound.latent_paths["drift"].space
