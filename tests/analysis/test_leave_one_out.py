import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special

import trialwise as tw
from trialwise.analysis.leave_one_out import compute_loo, compute_loo_log_likelihood
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model


def test_hidden_states_are_summed_out():
    choices = np.array([1, 0, 0, 1, 1, 1, 0])
    up, down, log_odds = 0.2, 0.3, np.array([-1.0, 2.0])
    model = tw.Model(tw.Logistic(), log_odds=tw.HiddenStates(2, up=up, down=down).values(*log_odds))
    bound = bind_model(model, tw.read(pd.DataFrame({"choice": choices})))
    terms = compute_loo_log_likelihood(bound, Latents(bound.compute_statics(np.zeros((2, 0)))), 2)

    paths = np.array(list(itertools.product([0, 1], repeat=len(choices))))
    matrix = np.array([[1 - up, up], [down, 1 - down]])
    emissions = special.expit(log_odds[paths] * (2 * choices - 1))
    joint = matrix[paths[:, :-1], paths[:, 1:]].prod(axis=1) * emissions.prod(axis=1)
    expected = np.log(joint.sum() / (joint[:, None] / emissions).sum(axis=0))
    assert terms == pytest.approx(np.tile(expected, (2, 1)))


def test_trials_without_a_pareto_k_are_unreliable():
    terms = np.random.default_rng(0).normal(-1, 0.1, (500, 3))
    terms[:60, 0] = -1.5  # one repeated draw fills most of the tail
    terms[60:80, 0] = np.linspace(-1.7, -1.6, 20)
    result = compute_loo(terms)
    assert result["unreliable_trials"] == 1 and result["pareto_k"] < 0.7
    few_draws = compute_loo(terms[100:120])
    assert few_draws["unreliable_trials"] == 3 and np.isnan(few_draws["pareto_k"])


def test_a_constant_likelihood_is_its_own_reliable_score():
    result = compute_loo(np.full((100, 2), -0.7))
    assert result["elpd_loo"] == pytest.approx(-1.4) and result["unreliable_trials"] == 0
