"""Proposal components for the long, one-sided tails of a posterior, which have mass but no mode."""

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.mode_search import SCAN_OFFSETS, evaluate_ridges
from trialwise.inference.modes import Mode, compute_derivatives
from trialwise.inference.target import Target

# A normal density falls by 10 nats at this many SDs, and a t proposal seldom draws beyond it.
MIN_TAIL_OFFSET = 4.5
MAX_TAIL_DROP = 7.0  # nats below the mode
MAX_TAIL_COUNT = 2
MIN_SEPARATION = 1.9  # from every other component, in its SDs


def find_long_tails(target: Target, modes: list[Mode], indices: Array) -> list[Mode]:
    """Return points far along the best mode's ridges that are still high, each with its local covariance.

    A non-decision time has a sharp peak at the fastest responses, and can have a plateau below it.
    """
    tails: list[Mode] = []
    origin, min_offset = modes[0], MIN_TAIL_OFFSET
    while len(indices) and len(tails) < MAX_TAIL_COUNT:
        max_drop = MAX_TAIL_DROP - (modes[0].log_posterior - origin.log_posterior)
        lines, drops = evaluate_ridges(target, origin, indices, max_drop)
        is_tail = (min_offset <= SCAN_OFFSETS) & (drops < max_drop)
        # A point stands for a stretch of its line that grows with its offset.
        candidates = lines[is_tail][np.argsort((drops - np.log(SCAN_OFFSETS))[is_tail])]
        distances = [
            min(mode.compute_squared_distance(point) for mode in modes + tails) for point in candidates
        ]
        uncovered = candidates[np.greater(distances, MIN_SEPARATION**2)]
        if not len(uncovered):
            break
        point, terms = uncovered[0], target.compute_terms(uncovered[:1])
        covariance = np.linalg.inv(compute_derivatives(target, point[None], terms)[1][0])
        # A tail may curve, so the next scan follows the ridges at this point.
        origin, min_offset = Mode(point, float(terms.sum() - 0.5 * point @ point), covariance), 0
        tails.append(origin)
    return tails
