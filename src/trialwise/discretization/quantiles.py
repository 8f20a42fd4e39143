"""Quantiles of a distribution that is known on nodes."""

import numpy as np
from numba import njit
from scipy import special

from trialwise.arrays import Array
from trialwise.dynamics.core.nodes import Nodes


def compute_marginal_quantiles(nodes: Nodes, marginals: Array, levels: Array) -> Array:
    """Return the (level, trial) quantiles of (trial, node) probabilities, for rising levels.

    The nodes sample a smooth density, so its distribution function is the midpoint rule with its first
    correction, read between the cells' edges on the probit scale. A bound's excess is a point mass.
    """
    cumulative = np.cumsum(marginals, axis=1)
    if nodes.is_discrete:
        return nodes.values[(cumulative[:, :-1] < levels[:, None, None]).sum(axis=2)]
    cumulative[:, 1:-2] += np.diff(marginals[:, 1:-1], axis=1) / 24
    lower_point_mass, upper_point_mass = (
        np.maximum(marginals[:, end] - marginals[:, inner] * nodes.weights[end] / nodes.weights[inner], 0)
        for end, inner in ((0, 1), (-1, -2))
    )
    cumulative[:, -1] = 1 - upper_point_mass
    scores = special.ndtri(np.clip(np.column_stack([lower_point_mass, cumulative]), 1e-7, 1 - 1e-7))
    return _interpolate_quantiles(special.ndtri(levels), scores, nodes.edges)


@njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _interpolate_quantiles(level_scores: Array, scores: Array, edges: Array) -> Array:
    quantiles = np.empty((len(level_scores), len(scores)))
    for t in range(len(scores)):
        edge_index = 0
        for level in range(len(level_scores)):
            while edge_index < len(edges) and scores[t, edge_index] < level_scores[level]:
                edge_index += 1
            low, high = max(edge_index - 1, 0), min(edge_index, len(edges) - 1)
            fraction = (
                (level_scores[level] - scores[t, low]) / (scores[t, high] - scores[t, low])
                if high > low
                else 0
            )
            quantiles[level, t] = edges[low] + fraction * (edges[high] - edges[low])
    return quantiles
