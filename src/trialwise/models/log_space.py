"""Sums of probabilities that are held as logarithms."""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from trialwise.arrays import Array
from trialwise.vector_math import softplus

# Probabilities are raised to this value before a logarithm that must be finite.
MIN_PROBABILITY = 1e-300


def compute_log_sum_exp(terms: Iterable[Array]) -> Array:
    """Return the elementwise logarithm of the sum of exp(term), holding two `terms` in memory at a time."""
    return reduce(_add_in_log_space, terms)


def _add_in_log_space(total: Array, term: Array) -> Array:
    """`np.logaddexp`, through the several times faster `softplus`."""
    with np.errstate(invalid="ignore"):  # the difference is NaN where both are -inf
        return np.maximum(total, term) + softplus(np.fmax(-np.abs(total - term), -np.inf))
