"""Resampling and diagnostics of importance weights."""

import math

import numpy as np
from scipy import special

from trialwise.arrays import Array

MIN_TAIL_SIZE = 5
HALVING_COUNT = 4
VARIANCE_WEIGHT = 0.5  # of the balance of variances, relative to that of means


def draw_systematic_indices(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` sorted indices in proportion to `weights`, by systematic resampling."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, (np.arange(count) + rng.random()) / count * cumulative[-1])


def standardize_points(points: Array, weights: Array) -> Array:
    """Return the (point, coordinate) `points` with a weighted mean of 0 and a weighted SD of 1."""
    centred = points - weights @ points
    return centred / np.sqrt(weights @ centred**2 + 1e-300)


def draw_balanced_indices(points: Array, weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` indices in proportion to `weights`, whose `points` nearly have the weighted moments.

    A larger resample is halved repeatedly. Each pair is split so that the halves' means and variances stay
    close, and a coin selects the half, so every point keeps its probability (kernel thinning).
    """
    standardized = standardize_points(points, weights)
    moments = np.hstack([standardized, VARIANCE_WEIGHT * np.square(standardized)])
    indices = rng.permutation(draw_systematic_indices(weights, count * 2**HALVING_COUNT, rng))
    for _ in range(HALVING_COUNT):
        pairs = indices.reshape(-1, 2)
        differences = moments[pairs[:, 0]] - moments[pairs[:, 1]]
        imbalance, is_swapped = np.zeros(moments.shape[1]), np.zeros(len(pairs), dtype=bool)
        # Small differences come last, where they can cancel what the large ones leave.
        for k in np.argsort(-np.square(differences).sum(axis=1)):
            is_swapped[k] = imbalance @ differences[k] > 0
            imbalance += -differences[k] if is_swapped[k] else differences[k]
        indices = np.where(is_swapped ^ (rng.random() < 0.5), pairs[:, 1], pairs[:, 0])
    return indices


def compute_effective_sample_size(log_weights: Array) -> float:
    """Return (sum of weights)^2 / (sum of squared weights), or 1 if no weight is positive."""
    if not np.isfinite(log_weights.max()):
        return 1.0
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / np.square(weights).sum())


def estimate_pareto_k(log_weights: Array) -> float:
    """Return the generalised Pareto shape of the weights' upper tail (Zhang and Stephens, 2009).

    Above 0.7 the mean of the weights converges slowly.
    """
    tail_size = int(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    tail = np.exp(np.sort(log_weights)[-tail_size - 1 :] - log_weights.max())
    excesses = tail[1:] - tail[0]
    if tail_size < MIN_TAIL_SIZE or not excesses[tail_size // 4] > 1e-100:
        # The weights are either nearly equal, or nearly all 0.
        return 0.0 if tail[0] > 0.5 else math.inf
    candidate_count = 30 + int(math.sqrt(tail_size))
    offsets = 1 - np.sqrt(candidate_count / (np.arange(candidate_count) + 0.5))
    thetas = 1 / excesses[-1] + offsets / (3 * excesses[tail_size // 4])
    shapes = np.log1p(-thetas[:, None] * excesses).mean(axis=1)
    mean_theta = special.softmax(tail_size * (np.log(-thetas / shapes) - shapes - 1)) @ thetas
    return float(np.log1p(-mean_theta * excesses).mean())
