"""The interpolated map from normal scores to static parameters."""

import numpy as np
import pytest

import trialwise as tw
from trialwise.inference.score_map import ScoreMap
from trialwise.models.binding import bind_model
from trialwise.priors import Beta, Gamma, HalfNormal, LogNormal, Normal, Uniform

PRIORS = [Normal(1, 100), LogNormal(0, 3), HalfNormal(2), Gamma(0.05, 1), Beta(0.3, 40), Uniform(0.5, 2)]


@pytest.mark.parametrize("prior", PRIORS, ids=repr)
def test_interpolated_values_lie_between_those_of_nearby_scores(prior):
    trials = tw.read(tw.simulate("stationary", trials=30, seed=0)[["rt", "correct"]])
    bound = bind_model(tw.Model(tw.Diffusion(), drift=prior), trials, None)
    scores = np.random.default_rng(0).uniform(-10, 6, (2000, len(bound.priors)))
    actual = ScoreMap(bound).compute_statics(scores)
    lower, upper = bound.compute_statics(scores - 1e-5), bound.compute_statics(scores + 1e-5)
    assert actual.keys() == lower.keys()
    for name, values in actual.items():
        rounding = 1e-13 * np.abs(values) + 1e-15
        assert ((lower[name] - rounding <= values) & (values <= upper[name] + rounding)).all()
