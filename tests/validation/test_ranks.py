import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from trialwise.validation import ranks


def compute_min_tail_probability(counts, size):
    below, above = (
        stats.binom.cdf(counts, size, ranks.ECDF_POINTS),
        stats.binom.sf(counts - 1, size, ranks.ECDF_POINTS),
    )
    return np.minimum(below, above).min(axis=-1)


def test_p_value_matches_enumeration():
    bins = np.array(list(itertools.product(range(20), repeat=3)))
    tails = compute_min_tail_probability((bins[:, :, None] < np.arange(1, 20)).sum(axis=1), 3)
    for index in (0, 421, 1234, 4000, 7777):
        expected = np.mean(tails <= tails[index] * (1 + 1e-9))
        assert ranks.compute_uniformity_p_value((bins[index] + 0.5) / 20) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("size", [30, 2000])
def test_band_exit_rate_matches_level(size):
    counts = np.random.default_rng(0).multinomial(size, [0.05] * 20, 40_000).cumsum(axis=1)[:, :-1]
    lower, upper = ranks.compute_ecdf_band(size, 0.05)
    exit_rate = ((counts < lower) | (counts > upper)).any(axis=1).mean()
    # The standard error is 0.001, and integer counts make the band of few ranks slightly conservative.
    assert 0.04 < exit_rate < 0.054


@given(st.integers(1, 60), st.floats(0.3, 3), st.integers(0, 1000))
def test_band_and_p_value_agree(size, skew, seed):
    sample = np.random.default_rng(seed).random(size) ** skew
    (lower, upper), counts = ranks.compute_ecdf_band(size, 0.02), ranks.compute_ecdf_counts(sample)
    assert ((counts < lower) | (counts > upper)).any() == (ranks.compute_uniformity_p_value(sample) < 0.02)


def test_ranks_are_uniform_with_few_draws_weights_and_point_masses():
    rng = np.random.default_rng(1)
    truth = np.maximum(rng.standard_normal(3000), 0)
    unweighted = [
        ranks.compute_rank_from_draws(true_value, np.maximum(rng.standard_normal(3), 0), rng)
        for true_value in truth
    ]
    weighted = []
    for true_value in truth:
        z = rng.normal(0.5, 1.5, 120)
        weights = np.exp(0.5 * ((z - 0.5) / 1.5) ** 2 - 0.5 * z**2)
        weighted.append(
            ranks.compute_rank_from_draws(true_value, np.maximum(z, 0), rng, weights / weights.sum())
        )
    quantiles = np.maximum(stats.norm.ppf(ranks.RANK_QUANTILE_LEVELS), 0)[:, None]
    for sample_ranks in (unweighted, weighted, ranks.compute_ranks_from_quantiles(truth, quantiles, rng)):
        assert stats.kstest(sample_ranks, "uniform").pvalue > 0.01


def test_single_precision_bound_ties_with_true_value():
    rng = np.random.default_rng(0)
    sample_ranks = [
        ranks.compute_rank_from_draws(0.2, np.full(500, 0.2, dtype=np.float32).astype(float), rng)
        for _ in range(200)
    ]
    assert stats.kstest(sample_ranks, "uniform").pvalue > 0.01
