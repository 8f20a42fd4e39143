"""The fine grid plus its offset, against the limit of infinitely many nodes at fixed static parameters."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg

import trialwise as tw
from trialwise.engines.grid.forward_backward import GridFilter
from trialwise.engines.grid.pilot import fit_pilot_grid
from trialwise.engines.grid.sizing import GridSizer
from trialwise.inference.modes import Mode
from trialwise.models.binding import bind_model

ACCURACY = 0.2


def size_grid(model, trials):
    bound = bind_model(model, trials)
    mode = Mode(np.zeros(len(bound.priors)), 0.0, 0.1**2 * np.eye(len(bound.priors)))
    marginals = fit_pilot_grid(bound, mode.point[None], np.random.default_rng(0))[0].refit_node_mappings()
    return marginals, GridSizer(marginals, mode, ACCURACY, slack=4).compute_fine_sizes(marginals, mode)


def compute_log_likelihood(marginals, counts):
    grid_filter = GridFilter(marginals.bound, marginals.build_grid(counts, max_loss=1e-3))
    return grid_filter.compute_pointwise_log_likelihood(np.zeros((1, len(marginals.bound.priors)))).sum()


def compute_gaussian_walk_log_likelihood(y, sigma):
    """For a start and noise of variance 1, the first value and the differences have a banded covariance."""
    bands = np.array([np.full(len(y), 2 + sigma**2), np.full(len(y), -1.0)])
    bands[0, 0] = 2
    factor, differences = linalg.cholesky_banded(bands, lower=True), np.diff(y, prepend=0)
    squared_distance = differences @ linalg.cho_solve_banded((factor, True), differences)
    return -0.5 * (squared_distance + len(y) * np.log(2 * np.pi)) - np.log(factor[0]).sum()


@pytest.mark.parametrize("seed", range(3))
def test_steps_far_smaller_than_the_spacing_have_no_bias_on_a_long_series(seed):
    # The data have larger steps than the model, so a 10% excess variance would add over 1 nat.
    rng, sigma = np.random.default_rng(seed), 0.01
    y = np.cumsum(rng.normal(0, 2 * sigma, 4000)) + rng.normal(size=4000)
    walk = tw.RandomWalk(sigma, start=tw.Normal(0, 1), bounds=(-15, 15))
    marginals, sizes = size_grid(tw.Model(tw.Gaussian(), mean=walk, sd=1.0), tw.read(pd.DataFrame({"y": y})))
    assert sizes.error < ACCURACY
    assert compute_log_likelihood(marginals, sizes.fine) + sizes.offset == pytest.approx(
        compute_gaussian_walk_log_likelihood(y, sigma), abs=3 * sizes.error + 0.1
    )


def test_the_offset_corrects_the_aliasing_of_a_low_threshold():
    model = tw.Model(
        tw.Diffusion(),
        drift=tw.RandomWalk(tw.HalfNormal(0.1), start=tw.Normal(1, 1), bounds=(-4, 6)),
        threshold=tw.RandomWalk(0.02, start=tw.Normal(0.35, 0.05), bounds=(0.25, 0.6)),
        nondecision=tw.RandomWalk(0.01, start=tw.Normal(0.4, 0.05), bounds=(0.1, 0.8)),
        lapse=0.01,
    )
    offsets = []
    for seed in range(4):
        table = tw.simulate(model, trials=300, seed=seed)
        marginals, sizes = size_grid(model, tw.read(table[["rt", "correct"]]))
        expected = compute_log_likelihood(marginals, {"nondecision": 500, "threshold": 40, "drift": 32})
        assert sizes.error < ACCURACY
        assert compute_log_likelihood(marginals, sizes.fine) + sizes.offset == pytest.approx(
            expected, abs=3 * sizes.error + 0.1
        )
        offsets.append(sizes.offset)
    assert np.abs(offsets).max() > 2 * ACCURACY
