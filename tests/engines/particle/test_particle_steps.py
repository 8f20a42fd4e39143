"""The particle engine's kernels and optimizer, against enumeration and closed forms."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialwise.engines.particle import kernels
from trialwise.engines.particle.noisy_optimization import GaussianApproximation, refit_gaussian_approximation

SEEDS = st.integers(0, 2**32)


@given(SEEDS)
def test_forward_and_backward_passes_match_enumeration(seed):
    rng = np.random.default_rng(seed)
    matrices = rng.dirichlet(np.ones(3), (3, 3))
    matrix_indices = np.array([2, 0, 1, 0])
    sites = rng.random((4, 3)) + 1e-3
    matrices[2] = matrices[2, 0]
    total = sum(
        np.prod(matrices[matrix_indices, (0, *path[:-1]), path] * sites[range(4), path])
        for path in product(range(3), repeat=4)
    )
    assert kernels.run_forward_pass(matrices, matrix_indices, sites)[1].sum() == pytest.approx(np.log(total))
    assert kernels.run_backward_pass(matrices, matrix_indices, sites)[1] == pytest.approx(np.log(total))


@given(SEEDS, st.integers(8, 60))
def test_offspring_counts_match_weights_within_each_group(seed, count):
    rng = np.random.default_rng(seed)
    weights = np.array([np.full(count, 1 / count), rng.dirichlet(np.full(count, 0.05))])
    expected = count * weights.ravel()
    parents = np.empty(2 * count, np.int32)
    is_degenerate = count * (weights[1] @ weights[1]) > kernels.RESAMPLING_THRESHOLD
    assert kernels.resample_particles(weights, rng.random(2), parents) == is_degenerate
    if is_degenerate:
        assert np.abs(np.bincount(parents, minlength=2 * count) - expected).max() < 1
        assert np.allclose(weights, 1 / count)
    assert (parents // count == np.arange(2 * count) // count).all()


def test_refits_converge_to_a_distant_mode_despite_noise():
    rng = np.random.default_rng(0)
    peak = np.array([1.0, -0.5, 0.0])
    curvature = np.array([[400.0, 150, 0], [150, 100, 0], [0, 0, 0]])

    def estimate_log_likelihood(scores):
        return -0.5 * (((scores - peak) @ curvature) * (scores - peak)).sum(axis=1) + rng.normal(
            size=len(scores)
        )

    location = GaussianApproximation(np.zeros(3), np.eye(3))
    for _ in range(9):
        location = refit_gaussian_approximation(estimate_log_likelihood, location, 1.0, rng)
        if location.is_converged:
            break
    precision = curvature + np.eye(3)
    offset = location.mean - np.linalg.solve(precision, curvature @ peak)
    assert location.is_converged and offset @ precision @ offset < 1
    assert np.abs(np.log(np.linalg.eigvals(precision @ location.covariance).real)).max() < 1
