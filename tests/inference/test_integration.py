"""The static integrator on posteriors whose evidence is known."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from trialwise.errors import FitError
from trialwise.inference import replicates
from trialwise.inference.adaptation import refit_proposal
from trialwise.inference.adaptive_sampling import SamplingBudget, sample_adaptively
from trialwise.inference.mode_search import WIDE_SEARCH, search_modes
from trialwise.inference.modes import build_proposal, find_modes
from trialwise.inference.polynomial_transform import PolynomialTransform
from trialwise.inference.proposal import Proposal, ProposalMixture
from trialwise.inference.target import Target
from trialwise.priors import Normal


def build_target(log_likelihood, dimension):
    """The target, and a list that collects the size of each batch that it evaluates."""
    batch_sizes = []

    def pointwise(scores):
        batch_sizes.append(len(scores))
        return log_likelihood(scores).reshape(len(scores), -1)

    trial_count = log_likelihood(np.zeros((1, dimension))).size
    return Target(pointwise, [Normal()] * dimension, trial_count), batch_sizes


def integrate(log_likelihood, dimension, seed=0):
    """Return the importance sample, and the number of points that were evaluated."""
    target, batch_sizes = build_target(log_likelihood, dimension)
    return replicates.integrate_globally(target, 0.2, 500, np.random.default_rng(seed)), sum(batch_sizes)


def build_regression(dimension, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60, dimension)) + rng.normal(size=(60, 1))
    y = x @ rng.normal(size=dimension) + rng.normal(size=60)
    evidence = stats.multivariate_normal(cov=x @ x.T + np.eye(60)).logpdf(y)
    return (
        lambda z: stats.norm.logpdf(y - z @ x.T),
        evidence,
        np.linalg.solve(x.T @ x + np.eye(dimension), x.T @ y),
    )


@settings(max_examples=8)
@given(st.integers(1, 12), st.integers(0, 99))
def test_a_linear_model(dimension, seed):
    log_likelihood, evidence, mean = build_regression(dimension, seed)
    sample, _ = integrate(log_likelihood, dimension, seed)
    assert sample.error < 0.06
    assert sample.log_evidence == pytest.approx(evidence, abs=4 * sample.error)
    np.testing.assert_allclose(sample.weights @ sample.scores, mean, atol=0.04)


def test_a_costly_likelihood_is_evaluated_little():
    log_likelihood, evidence, _ = build_regression(5, 0)
    target, batch_sizes = build_target(log_likelihood, 5)
    rng = np.random.default_rng(0)
    proposal = build_proposal(target, search_modes(target, WIDE_SEARCH, rng))
    batch_sizes.clear()
    sample, _ = sample_adaptively(target, proposal, SamplingBudget(32, 0.15, 30, 512), rng)
    assert sum(batch_sizes) <= 192
    assert sample.log_evidence == pytest.approx(evidence, abs=0.5)


@pytest.mark.parametrize("seed", range(6))
def test_a_thin_curved_ridge(seed):
    def compute_ridge(a, b):
        return np.exp(0.6 * a) + 0.3 * b**2 - 2

    nodes, weights = special.roots_hermitenorm(120)
    exact = (
        weights
        @ stats.norm.pdf(compute_ridge(nodes[:, None], nodes), 0, np.hypot(1, 0.02))
        @ weights
        / (2 * np.pi)
    )
    sample, count = integrate(
        lambda z: stats.norm.logpdf(z[:, 2], compute_ridge(z[:, 0], z[:, 1]), 0.02), 4, seed
    )
    assert sample.log_evidence == pytest.approx(np.log(exact), abs=0.1)
    assert count < 30_000  # about 11,000, or twice that with a third replicate


@pytest.mark.parametrize("seed", range(3))
def test_two_distant_modes_keep_their_weights(seed):
    centres, sds = np.array([[-1.0, 0.5], [1.0, -0.2]]), np.array([[0.1], [0.2]])

    def log_likelihood(z):
        return special.logsumexp(stats.norm.logpdf(z[:, None], centres, sds).sum(axis=2), axis=1)

    masses = stats.norm.pdf(centres, 0, np.hypot(1, sds)).prod(axis=1)
    sample, _ = integrate(log_likelihood, 2, seed)
    assert sample.log_evidence == pytest.approx(np.log(masses.sum()), abs=0.05)
    assert sample.weights @ (sample.scores[:, 0] < 0) == pytest.approx(masses[0] / masses.sum(), abs=0.03)


def test_a_posterior_with_its_mode_on_a_hard_edge():
    sample, _ = integrate(lambda z: np.where(z[:, 0] < 1, 20 * z[:, 0], -np.inf), 2)
    assert sample.log_evidence == pytest.approx(200 + special.log_ndtr(1 - 20), abs=0.1)


def test_impossible_data_are_an_error():
    with pytest.raises(FitError, match="impossible"):
        integrate(lambda z: np.full(len(z), -np.inf), 2)


def test_a_transformed_proposal_draws_from_its_own_density():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2000, 2)) * [1, 0.1]
    points[:, 1] += 0.3 * points[:, 0] ** 2
    weights = np.full(2000, 1 / 2000)
    transform = PolynomialTransform.fit(points, weights)
    np.testing.assert_allclose(transform.apply_forward(transform.apply_inverse(points)), points, atol=1e-12)
    assert PolynomialTransform.fit(rng.normal(size=(2000, 2)), weights) is None
    proposal = refit_proposal(
        ProposalMixture((Proposal.from_location_and_scale(np.zeros(2), np.eye(2)),), np.ones(1)),
        points,
        weights,
        rng,
    )
    draws = proposal.draw(8192, rng)
    target = stats.norm.logpdf(draws[:, 0]) + stats.norm.logpdf(draws[:, 1], 0.3 * draws[:, 0] ** 2, 0.1)
    assert proposal.transform is not None
    assert np.exp(target - proposal.log_density(draws)).mean() == pytest.approx(1, abs=0.02)


def test_proposal_density_equals_scipy():
    rng = np.random.default_rng(0)
    factors, means = rng.normal(size=(2, 3, 3)), rng.normal(size=(2, 3))
    scales, points = factors @ factors.mT + np.eye(3), 3 * rng.normal(size=(300, 3))
    densities = [
        stats.multivariate_t(mean, scale, df=8).pdf(points) for mean, scale in zip(means, scales, strict=True)
    ]
    actual = Proposal(np.array([0.3, 0.7]), means, scales).log_density(points)
    np.testing.assert_allclose(actual, np.log(np.array([0.3, 0.7]) @ densities), atol=1e-12)


@pytest.mark.parametrize(("complete_searches", "is_confirmed"), [({1}, False), ({1, 3}, True)])
def test_mode_found_by_one_replicate_only_enters_the_error(monkeypatch, complete_searches, is_confirmed):
    centres, log_weights = np.array([-1.5, 1.5]), np.log([1, 3])
    target, _ = build_target(
        lambda z: special.logsumexp(stats.norm.logpdf(z, centres, 0.001) + log_weights, 1), 1
    )
    search_numbers = itertools.count()

    def search_some_modes(target, *_):
        mode_count = 2 if next(search_numbers) in complete_searches else 1
        return find_modes(target, centres[:mode_count, None] + 0.002, 1e-3)

    monkeypatch.setattr(replicates, "search_modes", search_some_modes)
    sample = replicates.integrate_globally(target, 0.2, 500, np.random.default_rng(0))
    assert sample.log_evidence == pytest.approx(np.log(4 * stats.norm.pdf(1.5)), abs=0.1)
    assert sample.error == pytest.approx(0 if is_confirmed else np.log(4), abs=0.15)


def test_first_draws_keep_their_own_trial_likelihoods():
    log_likelihood, _, _ = build_regression(3, 0)
    sample, _ = integrate(log_likelihood, 3)
    assert len(sample.predictive) == 512
    np.testing.assert_allclose(sample.predictive, log_likelihood(sample.scores[:512]), rtol=1e-6)


def test_crossing_ridges_are_not_transformed():
    rng = np.random.default_rng(0)
    means, sds = np.array([[1.0, 0.0], [0.0, 1.0]]), np.array([[0.6, 0.01], [0.01, 0.6]])
    points = (means + sds * rng.normal(size=(1000, 2, 2))).reshape(-1, 2)
    weights = np.full(2000, 1 / 2000)
    initial = Proposal(np.full(2, 0.5), means, np.square(sds)[:, None] * np.eye(2))
    assert PolynomialTransform.fit(points, weights) is not None
    assert refit_proposal(ProposalMixture((initial,), np.ones(1)), points, weights, rng).transform is None


def test_draws_follow_the_student_distribution():
    draws = Proposal.from_location_and_scale(np.zeros(3), np.eye(3)).draw(20_000, np.random.default_rng(0))
    assert stats.kstest(np.square(draws).sum(axis=1) / 3, stats.f(3, 8).cdf).statistic < 0.015


def test_reusing_the_first_replicate_does_not_bias_the_evidence():
    def log_likelihood(z):
        return -8 * np.square(np.exp(0.5 * z) - 1.2)

    nodes, weights = special.roots_hermitenorm(150)
    exact = 8 * np.log(weights @ np.exp(log_likelihood(nodes)) / weights.sum())
    results = [integrate(log_likelihood, 8, seed) for seed in range(12)]
    assert np.mean([sample.log_evidence for sample, _ in results]) == pytest.approx(exact, abs=0.02)
    assert min(sample.effective_size for sample, _ in results) > 900
    assert np.median([count for _, count in results]) < 7000
