"""Priors, against SciPy's distributions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import trialwise as tw

REFERENCES = [
    (tw.Normal(0.3, 2), stats.norm(0.3, 2)),
    (tw.LogNormal(-1, 0.5), stats.lognorm(0.5, scale=np.exp(-1))),
    (tw.HalfNormal(0.1), stats.halfnorm(scale=0.1)),
    (tw.Gamma(2.5, 4), stats.gamma(2.5, scale=0.25)),
    (tw.GammaPrecision(2.5, 4), stats.gengamma(2.5, -2, scale=2)),
    (tw.Exponential(3), stats.expon(scale=1 / 3)),
    (tw.Beta(2.5, 1.5, 1, 2), stats.beta(2.5, 1.5, 1, 1)),
    (tw.Uniform(-1, 3), stats.uniform(-1, 4)),
    (tw.Normal(2, 1.5).within(0.2, 6), stats.truncnorm(-1.2, 4 / 1.5, 2, 1.5)),
    (tw.Normal(0, 1).within(6, 9), stats.truncnorm(6, 9)),
]


@pytest.mark.parametrize(("prior", "reference"), REFERENCES, ids=lambda value: type(value).__name__)
def test_prior_matches_scipy(prior, reference):
    probabilities = np.array([1e-6, 0.01, 0.3, 0.5, 0.9, 1 - 1e-6])
    values = reference.ppf(probabilities)
    assert prior.quantile(probabilities) == pytest.approx(values, rel=1e-7)
    assert prior.cdf(values) == pytest.approx(probabilities, rel=1e-6)
    assert prior.log_density(values) == pytest.approx(reference.logpdf(values), abs=1e-7)
    assert stats.kstest(prior.sample(np.random.default_rng(0), 5000), reference.cdf).pvalue > 1e-3
    outside = np.array(prior.support) + np.array([-1, 1])
    assert np.all(prior.log_density(outside[np.isfinite(outside)]) == -np.inf)


@given(st.sampled_from([prior for prior, _ in REFERENCES]), st.floats(-5, 5))
def test_score_inverts_from_score(prior, score):
    assert prior.score(prior.from_score(np.array([score]))) == pytest.approx([score], abs=1e-6)


@pytest.mark.parametrize(
    ("make_prior", "message"),
    [
        (lambda: tw.Normal(0, 0), "`sd` must be above 0; got 0"),
        (lambda: tw.HalfNormal(np.nan), "finite number"),
        (lambda: tw.Uniform(2, 1), "the lower first"),
        (lambda: tw.HalfNormal(1).within(-3, -1), "no mass"),
    ],
)
def test_invalid_priors_raise(make_prior, message):
    with pytest.raises(tw.InputError, match=message):
        make_prior()
