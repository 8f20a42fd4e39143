"""The rank of a true value in a posterior, and whether many such ranks are uniform.

A rank is the posterior probability below the true value. If the truth was drawn from the prior and the
posterior is correct, it is uniform from 0 to 1 (Talts et al. 2018). Uniformity is judged by simultaneous
bands around the ranks' distribution function (Säilynoja et al. 2022).
"""

from functools import lru_cache

import numpy as np
from scipy import special

from trialwise.arrays import Array

# The quantiles that `compute_ranks_from_quantiles` needs.
RANK_QUANTILE_LEVELS = tuple(k / 100 for k in range(1, 100))
# Where the ranks' distribution function is compared with the uniform one. Each is a quantile level above.
ECDF_POINTS = np.arange(1, 20) / 20
# Paths are stored in single precision, so a value on a bound equals the truth only to this tolerance.
_TIE_TOLERANCE = 2e-7
# Below this p-value, rounding dominates the exact recursion, and the Bonferroni bound is as accurate.
_MIN_EXACT_P_VALUE = 1e-8


def _mask_below_and_tied(values: Array, truth: Array | float) -> tuple[Array, Array]:
    """Return the masks of the `values` below `truth`, and of those tied with it."""
    tied = np.isclose(values, truth, rtol=_TIE_TOLERANCE, atol=1e-12)
    return (values < truth) & ~tied, tied


def compute_rank_from_draws(
    truth: float, draws: Array, rng: np.random.Generator, weights: Array | None = None
) -> float:
    """Return the rank of `truth` among `draws`, from 0 to 1, with ties broken at random.

    The truth counts as one more draw beside the effective number of the others. For independent draws of
    equal weight the result is then exactly uniform, however few they are.
    """
    weights = np.full(len(draws), 1 / len(draws)) if weights is None else weights
    effective_size = 1 / np.square(weights).sum()
    below, tied = (effective_size * weights[mask].sum() for mask in _mask_below_and_tied(draws, truth))
    return float((below + rng.random() * (tied + 1)) / (effective_size + 1))


def compute_ranks_from_quantiles(truth: Array, quantiles: Array, rng: np.random.Generator) -> Array:
    """Return the rank of the (trial,) `truth` among (level, trial) `quantiles`, breaking ties at random."""
    below, tied = (mask.sum(axis=0) for mask in _mask_below_and_tied(quantiles, truth))
    return (below + rng.random(len(truth)) * (tied + 1)) / (len(RANK_QUANTILE_LEVELS) + 1)


def compute_ecdf_counts(ranks: Array) -> Array:
    """Return the number of `ranks` below each of `ECDF_POINTS`."""
    return np.searchsorted(np.sort(ranks), ECDF_POINTS)


@lru_cache(maxsize=16)
def _compute_tail_probabilities(size: int) -> Array:
    """Return the smaller tail probability of each (point, count), for `size` uniform ranks."""
    count = np.arange(size + 1)
    points = ECDF_POINTS[:, None]
    return np.minimum(special.bdtr(count, size, points), special.bdtr(size - count, size, 1 - points))


def _mask_counts_in_band(size: int, tail: float) -> Array:
    # The tails of mirrored points are equal up to rounding.
    return _compute_tail_probabilities(size) > tail * (1 + 1e-9)


def _compute_band_exit_probability(size: int, tail: float) -> float:
    """Return the probability that `size` uniform ranks have, at any point, a tail probability <= `tail`.

    The counts are those of a Poisson process given its total, so a convolution propagates them exactly from
    each point to the next.
    """

    def compute_poisson_pmf(count: Array | int, mean: float) -> Array:
        return np.exp(special.xlogy(count, mean) - mean - special.gammaln(count + 1))

    step = compute_poisson_pmf(np.arange(size + 1), size / (len(ECDF_POINTS) + 1))
    step = step[: np.flatnonzero(step > 1e-30)[-1] + 1]
    inside = np.ones(1)  # the probability of each count from `first_count` up, within the band so far
    first_count = 0
    for allowed in _mask_counts_in_band(size, tail):
        inside = np.convolve(inside, step)[: size + 1 - first_count]
        kept = np.flatnonzero(allowed[first_count : first_count + len(inside)])
        if not kept.size:
            return 1.0
        inside = inside[kept[0] : kept[-1] + 1]
        first_count += kept[0]
    joint_probability = inside @ compute_poisson_pmf(
        size - first_count - np.arange(len(inside)), size / (len(ECDF_POINTS) + 1)
    )
    return float(np.clip(1 - joint_probability / compute_poisson_pmf(size, size), 0, 1))


def compute_uniformity_p_value(ranks: Array) -> float:
    """Return the probability that as many uniform ranks deviate as far from the uniform ECDF."""
    tail = _compute_tail_probabilities(len(ranks))[
        np.arange(len(ECDF_POINTS)), compute_ecdf_counts(ranks)
    ].min()
    bonferroni_bound = 2 * len(ECDF_POINTS) * tail
    return (
        float(bonferroni_bound)
        if bonferroni_bound < _MIN_EXACT_P_VALUE
        else _compute_band_exit_probability(len(ranks), tail)
    )


@lru_cache(maxsize=16)
def compute_ecdf_band(size: int, level: float) -> tuple[Array, Array]:
    """Return the minimum and maximum counts of `size` uniform ranks at `ECDF_POINTS`.

    Ranks leave this band exactly when `compute_uniformity_p_value` is below `level`.
    """
    tails = np.unique(_compute_tail_probabilities(size))
    tails = np.concatenate([[level / 100], tails[(tails > level / 100) & (tails < level)]])
    low, high = 0, len(tails)
    while high - low > 1:
        middle = (low + high) // 2
        if _compute_band_exit_probability(size, tails[middle]) < level:
            low = middle
        else:
            high = middle
    allowed = _mask_counts_in_band(size, tails[low])
    return allowed.argmax(axis=1), size - allowed[:, ::-1].argmax(axis=1)
