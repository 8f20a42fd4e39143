"""Measuring whether more nodes would still change a log likelihood."""

import numpy as np

from trialwise.arrays import Array

SEGMENT_COUNT = 8
INFINITE_DIFFERENCE = 1e3  # nats, for a trial that is possible on one set of nodes only


def compute_log_likelihood_discrepancy(first: Array, second: Array) -> float:
    """Return the difference in nats between two (trial,) log likelihoods.

    It is at least the norm of the differences in `SEGMENT_COUNT` segments, which could cancel by chance.
    """
    differences = np.nan_to_num(
        first - second, nan=0, posinf=INFINITE_DIFFERENCE, neginf=-INFINITE_DIFFERENCE
    )
    starts = np.unique(np.linspace(0, len(first), SEGMENT_COUNT, endpoint=False, dtype=int))
    segment_sums = np.add.reduceat(differences, starts)
    return max(abs(segment_sums.sum()), float(np.linalg.norm(segment_sums)))
