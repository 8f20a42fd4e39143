import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from trialwise.analysis.random_effects import compute_exceedance_probabilities, infer_frequencies


@given(st.floats(0, 6), st.floats(-6, 6))
def test_exceedance_of_two_is_a_beta_tail(log10_count, z_score):
    a = 10**log10_count
    b = max(a + z_score * np.sqrt(a), 1e-3)
    assert compute_exceedance_probabilities(np.array([a, b]))[0] == pytest.approx(
        stats.beta.sf(0.5, a, b), abs=1e-9
    )


@pytest.mark.parametrize("counts", [[3000, 3050, 2950, 1], [0.7, 0.2, 0.1, 0.001], np.linspace(480, 520, 20)])
def test_exceedance_of_many_agrees_with_sampling(counts):
    draw_count = 100_000
    winners = np.random.default_rng(0).dirichlet(counts, draw_count).argmax(axis=1)
    sampled = np.bincount(winners, minlength=len(counts)) / draw_count
    assert compute_exceedance_probabilities(np.array(counts, dtype=float)) == pytest.approx(
        sampled, abs=4 * 0.5 / np.sqrt(draw_count)
    )


def test_nearly_tied_evidence_reaches_the_limit_of_the_plain_update():
    likelihood = np.exp(np.random.default_rng(1).normal(0, 0.01, (3, 500)))
    counts = np.ones(3)
    for _ in range(15_000):  # Each shrinks the error by about 1.5 / 500.
        weights = np.exp(special.digamma(counts))
        counts = 1 + weights * (likelihood @ (1 / (weights @ likelihood)))
    assert infer_frequencies(np.log(likelihood), np.ones(3)).counts == pytest.approx(counts, rel=1e-8)


@given(st.integers(0, 10**6), st.floats(-4, 2), st.lists(st.floats(0.01, 3), min_size=2, max_size=4))
def test_the_solution_is_a_fixed_point_and_bounds_the_exact_evidence(seed, log10_spread, prior):
    prior, subject_count = np.array(prior), 4
    evidence = np.random.default_rng(seed).normal(0, 10**log10_spread, (len(prior), subject_count))
    posterior = infer_frequencies(evidence, prior)
    attributions = special.softmax(evidence + special.digamma(posterior.counts)[:, None], axis=0)
    assert posterior.counts == pytest.approx(prior + attributions.sum(axis=1), rel=1e-10)

    models = np.array(list(itertools.product(range(len(prior)), repeat=subject_count)))
    subject_counts = np.eye(len(prior))[models].sum(axis=1)
    log_prior = np.log(
        special.poch(prior, subject_counts).prod(axis=1) / special.poch(prior.sum(), subject_count)
    )
    exact = special.logsumexp(log_prior + evidence[models, range(subject_count)].sum(axis=1))
    assert posterior.free_energy <= exact + 1e-10


@pytest.mark.parametrize("prior", [1, 0.5, 0.1])
def test_tied_models_stay_tied(prior):
    tied, other = np.random.default_rng(2).normal(0, 0.3, (2, 200))
    counts = infer_frequencies(np.array([tied, other, tied]), np.full(3, float(prior))).counts
    assert counts[0] == pytest.approx(counts[2], rel=1e-10)


def test_unanimous_evidence_overrides_a_small_prior_count():
    evidence = np.array([[0.0], [30.0]]).repeat(20, axis=1)
    assert infer_frequencies(evidence, np.array([1, 0.01])).counts == pytest.approx([1, 20.01])
