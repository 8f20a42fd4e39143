"""The engines' single-precision likelihoods against the double-precision ones."""

from dataclasses import replace

import numpy as np
import pytest

import trialwise as tw
from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
from trialwise.engines.laplace.engine import build_target
from trialwise.models.binding import bind_model
from trialwise.models.single_precision_likelihood import SinglePrecisionLikelihood
from trialwise.priors import Beta


def simulate_trials(has_timeouts):
    values = {"drift": 1.5, "threshold": 1.3, "nondecision": 0.35}
    table = tw.simulate("stationary", trials=1000, values=values, seed=0)[["rt", "correct"]]
    if not has_timeouts:
        return tw.read(table)
    return tw.read(table.mask(table["rt"] > 1.2), deadline=1.2)


@pytest.mark.parametrize("has_timeouts", [False, True])
@pytest.mark.parametrize("lapse", [0.02, Beta(1, 20)], ids=["fixed", "inferred"])
@pytest.mark.parametrize("preset", ["trend", "two-state", "lba"])
def test_log_likelihood_matches_double_precision(preset, lapse, has_timeouts):
    model = tw.preset(preset)
    model = tw.Model(model.observation, lapse=lapse, **model.parameters)
    bound = bind_model(model, simulate_trials(has_timeouts), None)
    assert SinglePrecisionLikelihood.from_bound_model(bound) is not None
    scores = np.random.default_rng(0).normal(0, 0.5, (13, len(bound.priors)))
    if bound.latent_paths:
        likelihood = HiddenMarkovLikelihood(bound)
        target, expected = likelihood.build_target(), likelihood.compute_pointwise_log_likelihood(scores)
    else:
        target, expected = build_target(bound), bound.log_likelihood(bound.compute_statics(scores))
    np.testing.assert_allclose(target.compute_terms(scores).sum(axis=1), expected.sum(axis=1), atol=1e-3)


def test_model_without_lapses_keeps_double_precision():
    bound = bind_model(tw.preset("stationary"), simulate_trials(False), None)
    bound = replace(bound, fixed_values={"lapse": 0.0})
    assert SinglePrecisionLikelihood.from_bound_model(bound) is None
