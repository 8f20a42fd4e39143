"""The correction of a cheap likelihood."""

import numpy as np
import pytest

from trialwise.inference.correction import correct_log_likelihood
from trialwise.inference.importance import ImportanceSample
from trialwise.priors import normal_log_density


@pytest.mark.parametrize("seed", range(3))
def test_a_difference_that_oscillates_changes_the_evidence_by_its_mean_exponential(seed):
    scores = np.random.default_rng(seed).standard_normal((400, 3))
    sample = ImportanceSample(scores, normal_log_density(scores).sum(axis=1), np.zeros(400), np.zeros((1, 1)))
    differences = 0.2 * scores[:, 0] + 0.8 * np.sin(20 * scores[:, 1])
    corrected = correct_log_likelihood(sample, np.arange(400), differences).sample
    # The mean difference alone would be 0.16 too low.
    assert corrected.log_evidence == pytest.approx(np.log(np.exp(differences).mean()), abs=0.03)
