"""The search for the modes of a hidden Markov model's posterior, and for its symmetry."""

import logging
from typing import NamedTuple

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
from trialwise.engines.hmm.permutations import StatePermutations, group_state_parameters
from trialwise.errors import ImpossibleDataError
from trialwise.inference.gradient.ascent import ascend, build_mode, select_modes
from trialwise.inference.gradient.target import GradientTarget
from trialwise.inference.modes import Mode
from trialwise.models.binding import BoundModel

logger = logging.getLogger(__name__)

START_COUNT = 64  # in each generation
MAX_GENERATIONS = 5
# A generation that adds less than this many nats to the modes' Laplace mass ends the search.
MIN_GAIN = 0.3
# Parents are drawn in proportion to their mass, raised to the inverse of this.
PARENT_TEMPERATURE = 3.0
MAX_MODES, MAX_ASYMMETRIC_MODES = 10, 24
NEGLIGIBLE_GAP = 15.0  # in nats of Laplace mass, which can be far off
# The range of the SD, in prior SDs, by which a start departs from its parent. It is log-uniform.
JITTER_RANGE = (0.08, 1.5)
# The range of the probability of a transition at a start, which the data can move far from its prior.
SWITCH_RANGE = (0.01, 0.8)
# The SDs of the prior draws that are screened for a positive likelihood.
SCREENING_SDS = (0.0, 1.0, 2.0, 4.0)
MAX_SCORE = 6.0
SCORE_STEP = 1e-4


class SearchResult(NamedTuple):
    """The best `modes` up to the `symmetry`, and the nats that omitted modes would add to their evidence."""

    modes: list[Mode]
    symmetry: StatePermutations
    omitted_log_mass: float


def search_modes(
    likelihood: HiddenMarkovLikelihood, target: GradientTarget, effort: float, rng: np.random.Generator
) -> SearchResult:
    """Ascend from generations of starts, each derived from the modes so far. `effort` scales both numbers."""
    bound, permutations = likelihood.bound, StatePermutations.from_likelihood(likelihood)
    start_count = round(effort * START_COUNT)
    starts = _draw_first_starts(bound, target, start_count, rng)
    ends = ascend(target, starts)
    symmetry = permutations.select_symmetries(likelihood, starts[np.isfinite(ends.log_likelihood)][::-1])
    modes = select_modes(target, ends, symmetry)
    for _ in range(int(effort * MAX_GENERATIONS) - 1):
        previous_log_mass = _sum_log_masses(modes)
        starts = _replace_states(bound, _draw_parents(modes, start_count, rng), rng)
        modes = select_modes(target, ascend(target, starts), symmetry, modes)
        if _sum_log_masses(modes) < previous_log_mass + MIN_GAIN:
            break
    max_modes = MAX_MODES
    if symmetry.size < permutations.size:
        # Unequal priors make a mode of each renumbering.
        parents = modes[: max(2 * START_COUNT // permutations.size, 1)]
        starts = np.vstack([_renumber_states(bound, permutations, mode.point) for mode in parents])
        modes, max_modes = select_modes(target, ascend(target, starts), symmetry, modes), MAX_ASYMMETRIC_MODES
    unvisited = _find_unvisited_state_modes(bound, target, _draw_parents(modes, start_count, rng), rng)
    logger.info(
        "Up to %d copies, the modes have log masses %s, and with unvisited states %s",
        symmetry.size,
        np.round([mode.log_mass for mode in modes[:max_modes]], 1),
        np.round([mode.log_mass for mode in unvisited], 1),
    )
    omitted_log_mass = _sum_log_masses(modes) - _sum_log_masses(modes[:max_modes])
    min_log_mass = modes[0].log_mass - NEGLIGIBLE_GAP
    modes = [mode for mode in modes[:max_modes] + unvisited if mode.log_mass > min_log_mass]
    return SearchResult(modes, symmetry, omitted_log_mass)


def _sum_log_masses(modes: list[Mode]) -> float:
    return float(special.logsumexp([mode.log_mass for mode in modes]))


def _draw_parents(modes: list[Mode], count: int, rng: np.random.Generator) -> Array:
    weights = special.softmax([mode.log_mass / PARENT_TEMPERATURE for mode in modes])
    return rng.choice(np.array([mode.point for mode in modes]), count, p=weights)


def _draw_first_starts(
    bound: BoundModel, target: GradientTarget, count: int, rng: np.random.Generator
) -> Array:
    """Return one possible point, and starts around it and around the end of its ascent.

    At the prior's median the states are equal, so that ascent is near the fit of a single state.
    """
    origin = _screen_prior(target, len(bound.priors), rng)
    parents = np.vstack([origin, ascend(target, origin).scores])
    return np.vstack([origin, _jitter_scores(bound, parents[np.arange(1, count) % 2], rng)])


def _screen_prior(target: GradientTarget, dimension: int, rng: np.random.Generator) -> Array:
    """Return the prior's median or, if that is impossible, the best of some draws from the prior."""
    for sd in SCREENING_SDS:
        draws = target.evaluate(sd * rng.standard_normal((8 * START_COUNT if sd else 1, dimension)))
        if np.isfinite(draws.log_likelihood).any():
            return draws.scores[draws.log_posterior.argmax(), None]
    raise ImpossibleDataError


def _find_unvisited_state_modes(
    bound: BoundModel, target: GradientTarget, parents: Array, rng: np.random.Generator
) -> list[Mode]:
    """Return, for each number of states that are hardly visited, the centre of that part of the posterior.

    Such a state's parameters follow their prior. That volume can outweigh every maximum without holding one,
    so the ascents keep those parameters at draws from the prior.
    """
    state_indices = _find_state_indices(bound)
    if not state_indices.size:
        return []
    unvisited_counts = 1 + np.arange(len(parents)) % (len(state_indices) - 1)
    is_free = np.ones(parents.shape, dtype=bool)
    for row, count in zip(is_free, unvisited_counts, strict=True):
        row[rng.choice(state_indices, count, replace=False)] = False
    ends = ascend(target, np.where(is_free, parents, rng.standard_normal(parents.shape)), is_free)
    # The draws represent the whole prior, whose density at them is therefore no part of the mass.
    values = ends.log_posterior + 0.5 * np.square(ends.scores * ~is_free).sum(axis=1)
    best_rows = [
        np.where(unvisited_counts == count, values, -np.inf).argmax() for count in set(unvisited_counts)
    ]
    return [
        build_mode(target, ends.scores[k], values[k], is_free[k]) for k in best_rows if values[k] > -np.inf
    ]


def _find_state_indices(bound: BoundModel) -> Array:
    """Return the (state, parameter) indices of the parameters that are inferred in every state."""
    indices = {name: index for index, name in enumerate(bound.priors)}
    groups = [group for group in group_state_parameters(bound) if indices.keys() >= set(group)]
    return np.array([[indices[name] for name in group] for group in groups], dtype=int).T


def _draw_log_uniform(bounds: tuple[float, float], size: tuple[int, ...], rng: np.random.Generator) -> Array:
    return bounds[0] * (bounds[1] / bounds[0]) ** rng.random(size)


def _jitter_scores(bound: BoundModel, scores: Array, rng: np.random.Generator) -> Array:
    """Return `scores` with noise, and with new probabilities of switching."""
    starts = scores + _draw_log_uniform(JITTER_RANGE, (len(scores), 1), rng) * rng.standard_normal(
        scores.shape
    )
    switch_probabilities = _draw_log_uniform(SWITCH_RANGE, (len(scores),), rng)
    for index, (name, prior) in enumerate(bound.priors.items()):
        record = bound.static_parameters[name]
        if record.role == "transition" and record.attribute in ("leave", "up", "down"):
            starts[:, index] = np.clip(prior.score(switch_probabilities), -MAX_SCORE, MAX_SCORE)
    return starts


def _replace_states(bound: BoundModel, scores: Array, rng: np.random.Generator) -> Array:
    """Return starts in which one state is a jittered copy of another, and the others keep their values."""
    state_indices, starts = _find_state_indices(bound), _jitter_scores(bound, scores, rng)
    if state_indices.size:
        for start, parent in zip(starts, scores, strict=True):
            replaced, copied = rng.choice(state_indices, 2, replace=False)
            values = start[copied]
            start[state_indices] = parent[state_indices]
            start[replaced] = values
    return starts


def _renumber_states(bound: BoundModel, permutations: StatePermutations, point: Array) -> Array:
    """Return scores at which the parameters have roughly the values of each renumbering of `point`."""
    statics = bound.compute_statics(point + SCORE_STEP * np.eye(len(point) + 1, len(point), -1))
    coordinates = bound.compute_coordinates(statics)
    # In the scores of one common prior for each group, renumbering permutes the parameters.
    priors = dict(bound.priors)
    for group in group_state_parameters(bound):
        priors |= {name: bound.priors[group[0]] for name in group if name in priors and group[0] in priors}
    common = np.column_stack([prior.score(coordinates[name]) for name, prior in priors.items()])
    origin, *moved = np.clip(common, -2 * MAX_SCORE, 2 * MAX_SCORE)
    jacobian = (np.array(moved) - origin) / SCORE_STEP
    return point + (permutations.compute_copies(origin[None])[0] - origin) @ np.linalg.pinv(jacobian)
