"""The search for further modes, in one block of weakly coupled parameters at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.mode_search import SearchBudget, is_new_mode
from trialwise.inference.modes import Mode, find_modes
from trialwise.inference.replicates import confirm_modes
from trialwise.inference.target import Target

MAX_SWEEPS = 4
# The other blocks are searched again from a new mode that is higher than the last by this many nats.
MIN_SWEEP_GAIN = 3.0


@dataclass(frozen=True)
class ParameterBlock:
    """The `indices` of some static parameters, and the `budget` of their search."""

    indices: Array
    budget: SearchBudget


def confirm_modes_by_block(
    target: Target,
    modes: list[Mode],
    blocks: Sequence[ParameterBlock],
    accuracy: float,
    rng: np.random.Generator,
) -> tuple[list[Mode], float]:
    """Run `confirm_modes` on each block, with the others fixed at the best mode, and return what it does."""
    if len(blocks) == 1:
        return confirm_modes(target, modes, blocks[0].budget, accuracy, rng)
    gains, remaining_count = [], len(blocks)
    for block in list(blocks) * MAX_SWEEPS:
        previous_log_posterior = modes[0].log_posterior
        starts, gain = _search_block(target, modes[0], block, accuracy, rng)
        modes = find_modes(target, starts, block.budget.tolerance, modes)
        gains.append(gain)
        has_moved = modes[0].log_posterior > previous_log_posterior + MIN_SWEEP_GAIN
        remaining_count = (len(blocks) if has_moved else remaining_count) - 1
        if not remaining_count:
            break
    return modes, sum(gains[-len(blocks) :])


def _search_block(
    target: Target, mode: Mode, block: ParameterBlock, accuracy: float, rng: np.random.Generator
) -> tuple[Array, float]:
    """Return the points of the block's other modes, and the nats that its last search added."""
    indices = block.indices

    def expand_scores(scores: Array) -> Array:
        points = np.tile(mode.point, (len(scores), 1))
        points[:, indices] = scores
        return points

    conditional_target = replace(
        target,
        compute_pointwise_log_likelihood=lambda scores: target.compute_terms(expand_scores(scores)),
        priors=[target.priors[index] for index in indices],
    )
    # The conditional target lacks the prior of the other parameters.
    other_log_prior = -0.5 * np.square(np.delete(mode.point, indices)).sum()
    conditional_mode = Mode(
        mode.point[indices],
        mode.log_posterior - other_log_prior,
        np.linalg.inv(np.linalg.inv(mode.covariance)[np.ix_(indices, indices)]),
    )
    found, gain = confirm_modes(conditional_target, [conditional_mode], block.budget, accuracy, rng)
    scores = [other.point for other in found if is_new_mode(other, [conditional_mode])]
    return expand_scores(np.reshape(scores, (-1, len(indices)))), gain
