"""One numbering of exchangeable states for all draws, and a check that the states differ."""

from collections.abc import Iterator
from itertools import combinations, pairwise

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.dynamics.predictors.design_matrix import INTERCEPT
from trialwise.engines.hmm.permutations import StatePermutations, group_state_parameters
from trialwise.models.binding import BoundModel
from trialwise.results.flags import Flag

MAX_ALIGNMENT_ITERATIONS = 30
# Two states whose values differ by fewer posterior SDs are tied, and the next parameter orders them.
MIN_ORDERING_DISTANCE = 3.0
# Two states are distinct if equal values lie outside the posterior region of this probability.
DISTINCT_STATES_LEVEL = 0.999


def relabel_draws(bound: BoundModel, symmetry: StatePermutations, scores: Array, weights: Array) -> Array:
    """Return a copy of each row of `scores`, in which the states have the reported order."""
    if symmetry.size == 1:
        return scores
    scores = symmetry.apply_maps(scores, _align_draws(bound, symmetry, scores, weights))
    values = _collect_state_values(bound, scores)
    order = _order_states(values, weights, list(range(symmetry.orders.shape[1])), 0)
    # Priors may allow only some renumberings, of which this is the nearest.
    index = np.square(np.argsort(symmetry.orders, axis=1) - np.argsort(order)).sum(axis=1).argmin()
    return symmetry.apply_maps(scores, np.full(len(scores), index))


def _list_inferred_groups(bound: BoundModel) -> list[list[str]]:
    """Return the states' inferred parameters: the first that is no intercept, intercepts, and the rest."""
    groups = [group for group in group_state_parameters(bound) if bound.priors.keys() >= set(group)]
    intercepts = [group for group in groups if bound.static_parameters[group[0]].attribute == INTERCEPT]
    others = [group for group in groups if group not in intercepts]
    return others[:1] + intercepts + others[1:]


def _collect_state_values(bound: BoundModel, scores: Array) -> Array:
    """Return the (parameter, state, draw) values of `_list_inferred_groups`."""
    statics = bound.compute_statics(scores)
    return np.array([[statics[name] for name in group] for group in _list_inferred_groups(bound)])


def _align_draws(bound: BoundModel, symmetry: StatePermutations, scores: Array, weights: Array) -> Array:
    """Return the map that brings each draw nearest to the others, by clustering the states."""
    values = _collect_state_values(bound, scores)
    maps = np.zeros(len(scores), dtype=int)
    if not len(values):
        return maps
    states, draws = np.arange(values.shape[1]), np.arange(len(scores))
    # The first centres are those of one typical draw, since the draws may begin in any numbering.
    means = values[..., weights.argmax()]
    variances = np.ones_like(means) * values.var(axis=(1, 2))[:, None]
    for _ in range(MAX_ALIGNMENT_ITERATIONS):
        costs = np.array(
            [
                (np.square(values - means[:, k, None, None]) / variances[:, k, None, None]).sum(axis=0)
                for k in states
            ]
        )
        totals = np.zeros((symmetry.size, len(scores)))
        for k in states:
            totals += costs[k, symmetry.orders[:, k]]
        previous, maps = maps, totals.argmin(axis=0)
        aligned = values[:, symmetry.orders[maps].T, draws]
        means = aligned @ weights
        variances = np.square(aligned - means[..., None]) @ weights + 1e-300
        if (maps == previous).all():
            break
    return maps


def _order_states(values: Array, weights: Array, states: list[int], priority: int) -> list[int]:
    """Sort `states` by the posterior means of `values[priority]`, and tied ones by the next parameter."""
    if len(states) == 1 or not len(values):
        return states
    is_exhausted = priority == len(values)
    key = values[0 if is_exhausted else priority]
    states = sorted(states, key=lambda state: key[state] @ weights)
    if is_exhausted:
        return states
    ties = [states[:1]]
    for lower, upper in pairwise(states):
        differences = key[upper] - key[lower]
        mean = differences @ weights
        if mean > MIN_ORDERING_DISTANCE * np.sqrt(np.square(differences - mean) @ weights):
            ties.append([])
        ties[-1].append(upper)
    return [state for tie in ties for state in _order_states(values, weights, tie, priority + 1)]


def check_distinct_states(bound: BoundModel, scores: Array, weights: Array) -> Iterator[Flag]:
    """Flag relabelled states that may be equal. A state that is never visited may equal any other."""
    (name,), values = bound.latent_paths, _collect_state_values(bound, scores)
    pairs = []
    for first, second in combinations(range(values.shape[1] if len(values) else 0), 2):
        differences = values[:, second] - values[:, first]
        mean = differences @ weights
        centred = differences - mean[:, None]
        distance = mean @ np.linalg.lstsq(centred * weights @ centred.T, mean)[0]
        if distance < special.chdtri(len(mean), 1 - DISTINCT_STATES_LEVEL):
            pairs.append(f"{first} and {second}")
    if pairs:
        yield Flag("surplus-states", name, f"The data do not tell apart the states {'; '.join(pairs)}.")
