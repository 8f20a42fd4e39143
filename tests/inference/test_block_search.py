"""The search by blocks, on a posterior whose modes are known."""

import numpy as np
import pytest

from trialwise.inference.block_search import ParameterBlock, confirm_modes_by_block
from trialwise.inference.mode_search import CONSTANTS_SEARCH
from trialwise.inference.modes import find_modes
from trialwise.inference.target import Target
from trialwise.priors import Normal

TRIAL_COUNT = 100


@pytest.mark.parametrize("seed", range(3))
def test_the_highest_mode_is_found_when_both_blocks_start_in_a_lower_one(seed):
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((3, TRIAL_COUNT))
    noise -= noise.mean(axis=1, keepdims=True)

    def compute_terms(scores):
        # The first and last parameters have modes near -0.5 and 0.5, and the second one near 1.
        means = np.column_stack([4 * scores[:, 0] ** 2, scores[:, 1], 4 * scores[:, 2] ** 2])
        tilt = 4 * (scores[:, :1] + scores[:, 2:]) / TRIAL_COUNT
        return tilt - 0.25 * np.square(1 + np.sqrt(2) * noise - means[..., None]).sum(axis=1)

    target = Target(compute_terms, [Normal()] * 3, TRIAL_COUNT)
    modes = find_modes(target, np.array([[-0.5, 1.0, -0.5]]), 0.1)
    assert modes[0].point == pytest.approx([-0.5, 1, -0.5], abs=0.1)
    blocks = [ParameterBlock(np.array(indices), CONSTANTS_SEARCH) for indices in ([0, 1], [2])]
    modes, _ = confirm_modes_by_block(target, modes, blocks, 0.2, rng)
    assert modes[0].point == pytest.approx([0.5, 1, 0.5], abs=0.1)
    assert modes[0].log_posterior == pytest.approx(target.compute_log_posterior(modes[0].point[None])[0])
