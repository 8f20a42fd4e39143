"""A network's draws lie in the support of the likelihood."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.neural.mixtures import draw_truncated_mixture
from trialwise.engines.neural.support import LikelihoodSupport
from trialwise.models.binding import bind_model

INPUTS = Path(__file__).parent / "inputs"


def test_truncated_draws_match_rejection_sampling():
    rng = np.random.default_rng(0)
    count, limit = 20_000, 0.5
    weights, locations, scales = np.array([[0.2, 0.2, 0.3, 0.3], [0.1, 0.9, 0, 2], [0, 0, 0.5, 1]])
    columns = (np.repeat(values[:, None], count, axis=1) for values in (np.log(weights), locations, scales))
    actual = draw_truncated_mixture(*columns, np.array(limit), rng)
    chosen = rng.choice(4, 4 * count, p=weights)
    expected = locations[chosen] + scales[chosen] * rng.logistic(size=4 * count)
    assert actual.max() <= limit
    assert stats.ks_2samp(actual, expected[expected <= limit]).pvalue > 1e-3


@pytest.mark.parametrize("model", ["random-walk", "mixture", "levy", "regime"])
def test_no_draw_has_zero_likelihood(model):
    fit = tw.fit(INPUTS / "neural.csv", model, as_published=True, engine="neural", jobs=1)["1", model]
    times = fit.trials["rt"]
    assert np.all(fit.posterior.paths["nondecision"] < times)
    assert np.isfinite(fit.to_datatree()["log_likelihood"]["rt"]).all()
    trajectory = fit.posterior.trajectories["nondecision"]
    assert np.all(np.vstack([trajectory.mean, trajectory.filtered, trajectory.quantiles]) < times)


def find_support(**descriptions):
    table = pd.DataFrame({"rt": [0.5, 0.31, np.nan, 0.8], "correct": [1, 1, np.nan, 0], "x": [0, 1, 0, 1]})
    model = tw.Model(tw.Diffusion(), lapse=0, threshold=0.6, **descriptions)
    bound = bind_model(model, tw.read(table))
    pilot_draws = Latents(
        bound.compute_statics(np.zeros((2, len(bound.priors)))),
        dict.fromkeys(bound.latent_paths, np.zeros((2, 4))),
    )
    return LikelihoodSupport.from_pilot_draws(bound, pilot_draws)


def test_a_constant_is_limited_by_the_fastest_response():
    support = find_support()
    limits = support.find_score_limits()
    assert list(limits) == ["nondecision"]
    assert 0.3 < support.bound.priors["nondecision"].from_score(limits["nondecision"]) < 0.31


def test_the_limit_of_a_path_follows_each_draw_of_its_offset():
    support = find_support(nondecision=tw.RandomWalk() + tw.By("x"))
    statics = support.bound.compute_statics(np.zeros((2, len(support.bound.priors))))
    (limits,) = support.find_path_limits(statics | {"nondecision[1]": np.array([0.0, 0.1])}).values()
    np.testing.assert_allclose(limits, [[0.5, 0.31, np.inf, 0.8], [0.55, 0.26, np.inf, 0.75]], atol=0.01)
