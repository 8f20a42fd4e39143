"""Binding, lapses, missed trials and the published priors."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate

import trialwise as tw
from trialwise.models.binding import bind_model
from trialwise.models.experimental_designs import build_plain_design
from trialwise.models.simulation import simulate_from_prior

FIXED_MODEL = tw.Model(tw.Diffusion(), drift=1.0, threshold=1.5, nondecision=0.3, lapse=0.2)


def bind_fixed_model(rt, correct, **options):
    return bind_model(FIXED_MODEL, tw.read(pd.DataFrame({"rt": rt, "correct": correct}), **options), 0.6)


def compute_likelihood(bound):
    return np.exp(bound.log_likelihood(bound.compute_statics(np.zeros((1, 0))))[0])


def test_responses_and_misses_sum_to_one_and_match_simulation():
    times = np.linspace(1e-4, 1.5, 3001)
    expected = [
        integrate.simpson(compute_likelihood(bind_fixed_model(times, response, deadline=1.5)), x=times)
        for response in (0, 1)
    ]
    expected.append(compute_likelihood(bind_fixed_model([0.5, np.nan], [1, np.nan], deadline=1.5))[1])
    assert sum(expected) == pytest.approx(1, abs=1e-4)
    bound = bind_fixed_model(np.full(100, 0.5), 1, deadline=1.5)
    responses = simulate_from_prior(bound, np.random.default_rng(0), 1000).outcomes["response"]
    actual = [np.mean(responses == 0), np.mean(responses == 1), np.mean(np.isnan(responses))]
    assert actual == pytest.approx(expected, abs=0.006)  # four standard errors


def test_miss_without_a_deadline_is_unscored_and_changes_the_comparability_key():
    unscored = bind_fixed_model([0.5, np.nan, 0.7], [1, np.nan, 0])
    censored = bind_fixed_model([0.5, np.nan, 0.7], [1, np.nan, 0], deadline=2)
    complete = bind_fixed_model([0.5, 0.6, 0.7], [1, 1, 0])
    assert compute_likelihood(unscored)[1] == pytest.approx(1)
    assert len({bound.likelihood.comparability_key for bound in (unscored, censored, complete)}) == 3


def test_published_presets_have_the_published_priors():
    bound = bind_model(tw.preset("mixture", as_published=True), build_plain_design(5), time_scale=3.0)
    assert bound.priors == {
        "drift.sigma": tw.HalfNormal(0.1),
        "drift.jump": tw.Uniform(0, 0.2),
        "threshold.sigma": tw.HalfNormal(0.1),
        "threshold.jump": tw.Uniform(0, 0.1),
        "nondecision.sigma": tw.HalfNormal(0.01),
    }
    assert bound.fixed_values == {"lapse": 0}
    assert bound.latent_paths["threshold"].space.landing == tw.Uniform(0.2, 6)


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: FIXED_MODEL.replace(drfit=1.0), "no parameter 'drfit'"),
        (lambda: FIXED_MODEL.replace(threshold=tw.RandomWalk(bounds=(0, 3))), "impossible"),
        (lambda: FIXED_MODEL.replace(drift=tw.RandomWalk(bounds=(3, 1))), "the lower first"),
        (lambda: FIXED_MODEL.replace(drift=tw.RandomWalk(start=9, bounds=(0, 8))), "cannot start at 9"),
        (lambda: FIXED_MODEL.replace(drift=tw.LevyFlight(alpha=2.5)), "from 1 to 2"),
        (lambda: FIXED_MODEL.replace(threshold=-1.0), "threshold must be"),
        (lambda: FIXED_MODEL.replace(lapse=1.5), "lapse must be"),
    ],
)
def test_invalid_models_raise_input_error(build_model, message):
    with pytest.raises(tw.InputError, match=message):
        bind_model(build_model(), build_plain_design(5))
