"""The proposal's components for a long tail, on a posterior whose evidence is known."""

import numpy as np
import pytest
from scipy import integrate, stats

from trialwise.inference.adaptive_sampling import SamplingBudget
from trialwise.inference.long_tails import find_long_tails
from trialwise.inference.modes import Mode, build_proposal
from trialwise.inference.surrogate_sampling import sample_with_surrogate
from trialwise.inference.target import Target
from trialwise.priors import Normal

PEAK_SD, TRIAL_COUNT = 0.03, 10
PEAK_COVARIANCE = np.diag([PEAK_SD**2, 1.0])


def build_target(plateau_height):
    def compute_likelihood(score):
        return np.exp(-0.5 * (score / PEAK_SD) ** 2) + plateau_height * stats.norm.cdf(-score / PEAK_SD)

    def compute_terms(scores):
        return (
            np.repeat(np.log(compute_likelihood(scores[:, :1]) + 1e-300), TRIAL_COUNT, axis=1) / TRIAL_COUNT
        )

    evidence = integrate.quad(
        lambda z: compute_likelihood(z) * stats.norm.pdf(z), -8, 8, points=[-0.2, 0, 0.2]
    )[0]
    target = Target(compute_terms, [Normal()] * 2, TRIAL_COUNT)
    mode = Mode(np.zeros(2), target.compute_log_posterior(np.zeros((1, 2)))[0], PEAK_COVARIANCE)
    return target, mode, np.log(evidence)


@pytest.mark.parametrize("seed", range(3))
def test_a_plateau_beside_a_sharp_peak_is_sampled(seed):
    # The plateau holds half of the mass, most of it over ten of the peak's SDs away.
    target, mode, expected = build_target(plateau_height=0.06)
    proposal = build_proposal(target, [mode, *find_long_tails(target, [mode], np.array([0]))])
    sample = sample_with_surrogate(
        target, proposal, SamplingBudget(16, 0.1, 80, 2000), np.random.default_rng(seed)
    )
    assert sample.log_evidence == pytest.approx(expected, abs=0.25)


def test_a_normal_posterior_has_no_long_tail():
    target, mode, _ = build_target(plateau_height=0)
    assert find_long_tails(target, [mode], np.array([0, 1])) == []
