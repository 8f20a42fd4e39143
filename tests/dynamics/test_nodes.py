"""Step distributions and their discretisation on nodes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import trialwise as tw
from trialwise.dynamics.core.nodes import Nodes
from trialwise.dynamics.core.step_distributions import (
    interpolate_table,
    sample_stable,
    tabulate_normal,
    tabulate_stable,
)
from trialwise.models.binding import bind_model
from trialwise.models.experimental_designs import build_plain_design


def build_sinh_nodes(count, radius=4.0):
    uniform_points, step = np.linspace(-np.arcsinh(radius), np.arcsinh(radius), count, retstep=True)
    return Nodes(np.sinh(uniform_points), np.cosh(uniform_points) * step)


@pytest.mark.parametrize("alpha", [1.0, 1.1, 1.5, 1.9, 2.0])
def test_stable_tables_and_sampler_match_scipy(alpha):
    distribution, reference = tabulate_stable(alpha), stats.levy_stable(alpha, 0, scale=2**-0.5)
    x = np.array([0, 0.4, 1.7, 4, 9.9, 10.1, 40])[: 4 if alpha == 2 else None]
    # The tables are straight lines between points 0.01 apart in asinh(x).
    assert [interpolate_table(distribution.log_densities, value) for value in x] == pytest.approx(
        reference.pdf(x), rel=1e-3
    )
    tails = np.array([interpolate_table(distribution.log_tails, value) for value in x])
    assert tails == pytest.approx(reference.sf(x), rel=1e-3)
    draws = sample_stable(np.array(alpha), np.random.default_rng(0), (200_000,))
    assert np.all(np.abs((draws[:, None] > x).mean(axis=0) - tails) < 4 * np.sqrt(tails / len(draws)))


@given(st.integers(21, 80), st.floats(-4, -0.7))
def test_step_matrix_preserves_mean_and_variance_on_coarse_nodes(count, log_sigma):
    nodes = build_sinh_nodes(count)
    sigma = 10**log_sigma
    matrix = nodes.build_step_matrix(tabulate_normal(), sigma)
    assert matrix.min() >= 0
    assert matrix.sum(axis=1) == pytest.approx(1)
    inner = np.abs(nodes.values) < 2
    distance = nodes.values - nodes.values[:, None]
    assert (matrix * distance).sum(axis=1)[inner] == pytest.approx(0, abs=0.02 * sigma)
    assert (matrix * distance**2).sum(axis=1)[inner] == pytest.approx(sigma**2, rel=0.01)


@pytest.mark.parametrize(
    "transition",
    [
        tw.RandomWalk(0.4),
        tw.RandomWalk(0.05),
        tw.LevyFlight(0.2, 1.3),
        tw.JumpingWalk(0.1, 0.05),
        tw.RegimeSwitching(0.05),
    ],
    ids=repr,
)
def test_matrix_power_matches_simulated_paths(transition):
    walk = replace(transition, bounds=(-4, 4), start=tw.Normal(3, 1))
    bound = bind_model(
        tw.Model(tw.Diffusion(), drift=walk, threshold=1.0, nondecision=0.3), build_plain_design(31)
    )
    path = bound.latent_paths["drift"]
    statics = bound.compute_statics(np.zeros((1, 0)))
    nodes = build_sinh_nodes(120)
    final_values = path.sample(statics, np.random.default_rng(0), 100_000)[:, -1]
    mass = nodes.spread(path.space.start) @ np.linalg.matrix_power(
        path.compute_transition_matrices(nodes, statics)[0], 30
    )
    for function in (np.positive, np.square, np.cos):
        error = function(final_values).std() / np.sqrt(len(final_values))
        assert mass @ function(nodes.values) == pytest.approx(function(final_values).mean(), abs=4 * error)
