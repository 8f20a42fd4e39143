"""Sampling with a surrogate, on posteriors whose evidence is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from trialwise.inference.adaptive_sampling import SamplingBudget
from trialwise.inference.proposal import Proposal
from trialwise.inference.surrogate_sampling import sample_with_surrogate
from trialwise.inference.target import Target
from trialwise.inference.weights import draw_balanced_indices
from trialwise.priors import Normal

DIMENSION = 5
# Each is one parameter's log likelihood. The parameters are independent, so quadrature gives the evidence.
LOG_LIKELIHOODS = {
    "normal": lambda z: -2 * (z - 0.5) ** 2,
    "skewed": lambda z: 3 * z - 2 * np.exp(z),
    "truncated": lambda z: np.where(z < 1.3, -2 * (z - 0.5) ** 2, -np.inf),
}


@pytest.mark.parametrize("name", LOG_LIKELIHOODS)
def test_a_poor_first_proposal_gives_the_evidence_within_its_error(name):
    log_likelihood, draw_counts = LOG_LIKELIHOODS[name], []

    def compute_terms(scores):
        draw_counts.append(len(scores))
        return log_likelihood(scores)

    mass = integrate.quad(lambda z: np.exp(log_likelihood(z)) * stats.norm.pdf(z), -8, 8, points=[1.3])[0]
    target = Target(compute_terms, [Normal()] * DIMENSION, DIMENSION)
    # On its own, this proposal wastes over three quarters of its draws.
    initial = Proposal.from_location_and_scale(np.full(DIMENSION, 0.05), 0.4 * np.eye(DIMENSION))
    samples = [
        sample_with_surrogate(target, initial, SamplingBudget(20, 0.1, 80, 2000), np.random.default_rng(seed))
        for seed in range(12)
    ]
    deviations = np.array([sample.log_evidence - DIMENSION * np.log(mass) for sample in samples])
    errors = np.array([sample.error for sample in samples])
    assert errors.max() < 0.13
    assert abs(deviations.mean()) < 0.08
    assert np.sqrt(np.mean(np.square(deviations / errors))) < 1.8
    assert sum(draw_counts) / len(samples) < 280


@settings(max_examples=5)
@given(seed=st.integers(0, 2**32), dimension=st.integers(1, 6))
def test_balanced_resamples_keep_each_probability_and_match_the_mean(seed, dimension):
    rng, count = np.random.default_rng(seed), 12
    points, weights = rng.standard_normal((300, dimension)), rng.dirichlet(np.full(300, 3.0))
    resamples = np.array([draw_balanced_indices(points, weights, count, rng) for _ in range(60)])
    mean_errors = points[resamples].mean(axis=1) - weights @ points
    assert np.sqrt(np.mean(np.square(mean_errors))) < 0.6 / np.sqrt(count)
    is_outlying = np.square(points).sum(axis=1) > stats.chi2.ppf(0.8, dimension)
    assert is_outlying[resamples].mean() == pytest.approx(weights @ is_outlying, abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_a_funnel_is_integrated_although_the_surrogate_cannot_fit_it(seed):
    observations = np.random.default_rng(5).standard_normal(12)

    def compute_terms(scores):
        # The first score sets the scale of the other twelve, which are observed with unit noise.
        return stats.norm.logpdf(observations, np.exp(1.5 * scores[:, :1]) * scores[:, 1:])

    def compute_marginal(score):
        return (
            stats.norm.pdf(score)
            * stats.norm.pdf(observations, scale=np.hypot(1, np.exp(1.5 * score))).prod()
        )

    expected = np.log(integrate.quad(compute_marginal, -8, 8, epsabs=0)[0])
    # This proposal covers only the funnel's narrow end.
    initial = Proposal.from_location_and_scale(np.append(0.3, observations / 2), 0.15 * np.eye(13))
    target = Target(compute_terms, [Normal()] * 13, len(observations))
    sample = sample_with_surrogate(
        target, initial, SamplingBudget(52, 0.1, 80, 8000), np.random.default_rng(seed)
    )
    assert sample.error < 0.15
    assert sample.log_evidence == pytest.approx(expected, abs=0.35)
