"""The components of hierarchical inference, each against a dense or brute-force computation."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, signal, stats

import trialwise as tw
from trialwise.dynamics.core.linear_transform import LinearTransform
from trialwise.hierarchical.bridge_sampling import estimate_log_integral
from trialwise.hierarchical.coordinates import CoordinateScale, CoordinateSpace
from trialwise.hierarchical.gaussian_sites import Gaussian
from trialwise.hierarchical.hamiltonian import HamiltonianSampler, compute_effective_sizes
from trialwise.hierarchical.linear_mixed_model import Constraint, LinearMixedModel
from trialwise.hierarchical.small_matrices import invert_matrices
from trialwise.hierarchical.specification import DeviationBlock, EffectBlock, HierarchicalModel

seeds = st.integers(0, 2**32 - 1)


def draw_covariance(size, rng):
    root = rng.normal(size=(size, size + 2))
    return root @ root.T / size


def build_space(size):
    return CoordinateSpace.from_priors({f"x{k}": tw.Normal() for k in range(size)})


@given(seeds, st.integers(1, 70), st.integers(1, 7))
def test_batched_inverse_matches_lapack(seed, count, size):
    rng = np.random.default_rng(seed)
    matrices = np.array([draw_covariance(size, rng) for _ in range(count)])
    inverses, log_determinants = invert_matrices(matrices)
    assert np.allclose(inverses, np.linalg.inv(matrices))
    assert np.allclose(log_determinants, np.linalg.slogdet(matrices)[1])


@pytest.mark.parametrize(
    ("prior", "link"),
    [
        (tw.Normal(1, 2).within(-6, 6), "identity"),
        (tw.Normal(2.5, 2.5).within(0, 6), "log"),
        (tw.HalfNormal(0.1), "log"),
        (tw.Beta(2, 3), "logit"),
        (tw.Uniform(0, 0.1), "logit"),
        (tw.Uniform(1, 2), "logit"),
        (tw.Normal(0, 1).within(-np.inf, -1), "log"),
    ],
)
def test_coordinate_scale_is_invertible_and_stays_in_support(prior, link):
    scale, coordinates = CoordinateScale.from_prior(prior), np.linspace(-2, 1.5, 9)
    values = scale.to_value(coordinates)
    assert scale.link == link
    assert scale.to_coordinate(values) == pytest.approx(coordinates, abs=1e-6)
    slopes = (scale.to_value(coordinates + 1e-5) - scale.to_value(coordinates - 1e-5)) / 2e-5
    assert scale.compute_log_slope(values) == pytest.approx(np.log(slopes), abs=1e-4)
    low, high = scale.to_value(np.array([-50.0, 50.0]))
    assert prior.support[0] - 1e-9 <= low < high <= prior.support[1] + 1e-9


def test_linear_map_gives_ordinary_coefficients_on_link_scale():
    transform = LinearTransform(("a", "b"), np.array([[1, -0.5], [0, 2.0]]), np.array([0.3, 0]), (0, 1))
    priors = {"b": tw.Normal(0, 3), "c": tw.LogNormal(1, 2), "a": tw.Normal(1, 2)}
    space, point = CoordinateSpace.from_priors(priors, [transform]), np.array([0.4, -1.0, 0.7])
    matrix, offset = space.compute_linear_map()
    values = space.to_parameters(point)
    assert matrix @ point + offset == pytest.approx(np.array([values["b"], np.log(values["c"]), values["a"]]))


@given(seeds)
def test_gaussian_division_inverts_multiplication(seed):
    rng = np.random.default_rng(seed)
    first, second = (Gaussian(rng.normal(size=3), draw_covariance(3, rng), rng.normal()) for _ in range(2))
    product, point = first.multiply(second), rng.normal(size=3)
    assert product.log_density(point) == pytest.approx(first.log_density(point) + second.log_density(point))
    quotient = product.divide(second, 1e-9 * np.eye(3))
    assert quotient.log_density(point) == pytest.approx(first.log_density(point), abs=1e-5)


def build_random_mixed_model(rng):
    """Every feature at once: a common direction, a missing coordinate, two groups, and an effect block."""
    loadings = rng.normal(size=(7, 6))
    blocks = (
        DeviationBlock(loadings[:, :1]),
        DeviationBlock(loadings[:, 1:2], tw.LogNormal(-1, 0.5), is_correlated=False),
        DeviationBlock(loadings[:, 2:4]),
        DeviationBlock(loadings[:, 4:], correlation_group=1),
    )
    constraint = rng.normal(size=(2, 4))
    model = HierarchicalModel(
        build_space(7),
        tuple("abc"),
        rng.normal(size=(3, 7, 4)),
        rng.normal(size=4),
        rng.uniform(0.5, 2, 4),
        blocks,
        (EffectBlock((1, 3)),),
        {"null": np.vstack([constraint, constraint.sum(axis=0)])},
        {"null": np.array([0.3, -0.1, 0.2])},
        rng.normal(size=7),
    )
    subjects = [
        SimpleNamespace(
            indices=np.arange(first, 7),
            site=Gaussian(rng.normal(size=7 - first), draw_covariance(7 - first, rng), rng.normal()),
        )
        for first in (0, 0, 1)
    ]
    return LinearMixedModel(model, subjects), subjects


@pytest.mark.parametrize("is_constrained", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_mixed_model_density_and_gradient_match_dense_computation(seed, is_constrained):
    rng = np.random.default_rng(seed)
    mixed_model, subjects = build_random_mixed_model(rng)
    model = mixed_model.model
    if is_constrained:
        mixed_model = mixed_model.apply_constraint(Constraint.from_hypothesis(model, "null"))
    positions = rng.normal(0, 0.7, (2, mixed_model.space.dimension))
    values = mixed_model.space.compute_values(positions)
    log_densities, gradients = mixed_model.compute_log_density_and_gradient(positions)

    mean, covariance = model.prior_means, np.diag(values.effect_sds[0] ** 2)
    if is_constrained:
        matrix = model.hypotheses["null"][:2]
        gain = covariance @ matrix.T @ np.linalg.inv(matrix @ covariance @ matrix.T)
        mean = mean + gain @ (model.null_values["null"][:2] - matrix @ mean)
        covariance = covariance - gain @ matrix @ covariance
        effects = mixed_model.draw_populations(positions, rng).effects
        assert np.allclose(effects @ model.hypotheses["null"].T, model.null_values["null"])
    design = np.vstack([rows[subject.indices] for rows, subject in zip(model.design, subjects, strict=True)])
    noise = linalg.block_diag(
        *(s.site.covariance + values.covariances[0][np.ix_(s.indices, s.indices)] for s in subjects)
    )
    observed = np.concatenate([subject.site.mean - model.offset[subject.indices] for subject in subjects])
    expected = stats.multivariate_normal(design @ mean, design @ covariance @ design.T + noise).logpdf(
        observed
    )
    expected += values.log_prior[0] + sum(subject.site.log_mass for subject in subjects)
    assert log_densities[0] == pytest.approx(expected, abs=1e-5)

    steps = 1e-5 * np.eye(positions.shape[1])
    above, below = (mixed_model.compute_log_density(positions[0] + s) for s in (steps, -steps))
    assert gradients[0] == pytest.approx((above - below) / 2e-5, rel=1e-3, abs=1e-3)


def test_correlation_prior_is_normalized_and_matches_inverse_wishart():
    """With a flat site, the chains sample the prior. The last two deviations share one SD."""
    rng, identity = np.random.default_rng(0), np.eye(4)
    model = HierarchicalModel.from_between_matrix(build_space(4), ("a",), np.ones((1, 1)))
    blocks = tuple(DeviationBlock(identity[:, columns]) for columns in ([0], [1], [2, 3]))
    flat = SimpleNamespace(indices=np.arange(0), site=Gaussian(np.zeros(0), np.zeros((0, 0))))
    mixed_model = LinearMixedModel(replace(model, deviation_blocks=blocks), [flat])
    sampler = HamiltonianSampler.from_scale(mixed_model.space.dimension, 1.0, rng)
    sampler.warm_up(mixed_model.compute_log_density_and_gradient, (8, 8), rng)
    draws = sampler.draw_chains(mixed_model.compute_log_density_and_gradient, 100, rng)
    log_integral = estimate_log_integral(mixed_model.compute_log_density, draws, rng)
    assert log_integral.error < 0.05 and abs(log_integral.value) < 4 * log_integral.error

    values = mixed_model.space.compute_values(draws.flat_positions)
    actual = values.covariances
    assert (actual[:, 2, 2] + actual[:, 3, 3]) / 2 == pytest.approx(values.block_sds[:, 2] ** 2)
    expected = stats.invwishart(5, identity).rvs(20_000, rng)
    for compute_statistic in (
        lambda c: c[:, 0, 1] / np.sqrt(c[:, 0, 0] * c[:, 1, 1]),
        lambda c: c[:, 1, 3] / np.sqrt(c[:, 1, 1] * c[:, 3, 3]),
        lambda c: c[:, 2, 2] / c[:, 3, 3],
    ):
        assert stats.ks_2samp(compute_statistic(actual), compute_statistic(expected)).statistic < 0.07


@pytest.mark.parametrize("autocorrelation", [0, 0.5, 0.8])
def test_effective_size_of_autoregressive_chains(autocorrelation):
    noise = np.random.default_rng(0).normal(size=(600, 32, 1))
    draws = signal.lfilter([1], [1, -autocorrelation], noise, axis=0)[100:]
    expected = draws.size * (1 - autocorrelation) / (1 + autocorrelation)
    assert compute_effective_sizes(draws)[0] == pytest.approx(expected, rel=0.2)


def test_effective_size_is_small_if_chains_disagree():
    rng = np.random.default_rng(0)
    assert compute_effective_sizes(rng.normal(size=(64, 32, 1)) + 3 * rng.normal(size=(32, 1)))[0] < 50
