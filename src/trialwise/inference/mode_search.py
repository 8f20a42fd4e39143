"""The global search for modes: starts from all over the prior, then starts beside each good mode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array
from trialwise.errors import ImpossibleDataError
from trialwise.inference.modes import Mode, find_modes
from trialwise.inference.target import Target

# The SDs of the prior draws. The wider ones are used only if too few of the narrower ones are possible.
SCREENING_SDS = (1.0, 2.0, 4.0)
DRAWS_PER_START = 8
# In posterior SDs, along the line on which the other parameters follow one of them.
SCAN_OFFSETS = np.array([2.0, 3.0, 4.5, 6.5, 9.0, 13.0, 19.0, 28.0])
MAX_SCAN_SCORE = 4.0  # in prior SDs; a scan goes further only from a mode that lies far out
# A parameter is identified if its posterior variance is under this fraction of the prior's.
IDENTIFIED_VARIANCE = 0.05
# A normal density falls by 0.5 for each squared SD. A scan that falls by less may be near another mode.
MAX_SCAN_DROP = 0.3
JUMP_SD = 1.5  # in prior SDs, of a parameter that is drawn again
JITTER_SD = 3.0  # in posterior SDs, of the others
NEGLIGIBLE_GAP = 9.0  # nats below the best mode
MAX_MODES = 16


@dataclass(frozen=True)
class SearchBudget:
    """How widely one search looks.

    Attributes
    ----------
    start_count
        The starts in one round of draws from the prior.
    max_rounds
        Rounds continue while they find new modes, up to this number.
    scan_start_count, jump_start_count
        The starts beside a visited mode: on its ridges, and with some parameters drawn again.
    max_barrier
        A scan along a ridge ends once it has fallen by this many nats.
    max_visits
        The number of modes to search beside.
    visit_gap
        Those modes lie at most this many nats below the best one.
    tolerance
        The gain in nats under which an ascent stops.
    """

    start_count: int
    max_rounds: int
    scan_start_count: int
    jump_start_count: int
    max_barrier: float
    max_visits: int
    visit_gap: float
    tolerance: float


# For likelihoods that afford thousands of evaluations. The other budgets are for passes over paths.
WIDE_SEARCH = SearchBudget(
    start_count=6,
    max_rounds=3,
    scan_start_count=5,
    jump_start_count=4,
    max_barrier=math.inf,
    max_visits=4,
    visit_gap=6,
    tolerance=0.02,
)
# The settings of paths have few modes, with shallow dips: one path may take over another's variation.
SETTINGS_SEARCH = SearchBudget(
    start_count=1,
    max_rounds=4,
    scan_start_count=2,
    jump_start_count=0,
    max_barrier=7,
    max_visits=3,
    visit_gap=6,
    tolerance=0.2,
)
# A constant non-decision time has deep dips, and hidden states can share the trials in many ways.
CONSTANTS_SEARCH = replace(SETTINGS_SEARCH, scan_start_count=3, max_barrier=60)
STATES_SEARCH = replace(CONSTANTS_SEARCH, start_count=4, jump_start_count=3)


def search_modes(
    target: Target, budget: SearchBudget, rng: np.random.Generator, known: Sequence[Mode] = ()
) -> list[Mode]:
    """Return the modes that hold mass, the `known` ones included, from the highest to the lowest.

    Raises
    ------
    ImpossibleDataError
        If no draw from the prior gives the data a positive likelihood.
    """
    modes = list(known)
    for _ in range(budget.max_rounds):
        previous = modes
        modes = find_modes(target, draw_starts(target, budget.start_count, rng), budget.tolerance, modes)
        if not modes:
            raise ImpossibleDataError
        if not any(is_new_mode(mode, previous or modes[:1]) for mode in modes):
            break
    return search_neighbours(target, modes, budget, rng)


def draw_starts(target: Target, count: int, rng: np.random.Generator) -> Array:
    """Return up to `count` draws from the prior: the best few, and others from the better half."""
    for attempt, sd in enumerate(SCREENING_SDS):
        points = _draw_overdispersed_scores(target, DRAWS_PER_START * count * 8**attempt, sd, rng)
        points[0] = 0
        values = target.compute_log_posterior(points)
        if (possible_count := np.isfinite(values).sum()) >= count:
            break
    ranked = np.argsort(-values)[: max(possible_count // 2, min(count, possible_count))]
    best_count = (count + 1) // 2
    return points[[*ranked[:best_count], *rng.permutation(ranked[best_count:])[: count - best_count]]]


def _draw_overdispersed_scores(target: Target, count: int, sd: float, rng: np.random.Generator) -> Array:
    """Draw normal scores. Half of the draws take each probability from all of (0, 1) instead.

    A prior that expects rare switches puts fast ones six SDs away, and the data can outweigh that.
    """
    points = sd * rng.standard_normal((count, target.dimension))
    is_uniform = rng.random(count) < 0.5
    for index, prior in enumerate(target.priors):
        if prior.support == (0, 1):
            points[is_uniform, index] = np.clip(prior.score(rng.uniform(0, 1, is_uniform.sum())), -6, 6)
    return points


def search_neighbours(
    target: Target,
    modes: list[Mode],
    budget: SearchBudget,
    rng: np.random.Generator,
    visited: Sequence[Mode] = (),
) -> list[Mode]:
    """Start new ascents beside each of the best modes in turn, except those already `visited`."""
    visited = list(visited)
    for _ in range(budget.max_visits):
        mode = next((mode for mode in modes if is_new_mode(mode, visited)), None)
        if mode is None or mode.log_posterior < modes[0].log_posterior - budget.visit_gap:
            break
        visited.append(mode)
        jumps = _draw_jumps(target, mode, budget.jump_start_count, rng)
        starts = np.concatenate([_scan_ridges(target, mode, budget), jumps])
        modes = find_modes(target, starts, budget.tolerance, modes)
    max_log_mass = max(mode.log_mass for mode in modes)
    return [mode for mode in modes if mode.log_mass > max_log_mass - NEGLIGIBLE_GAP][:MAX_MODES]


def evaluate_ridges(target: Target, mode: Mode, indices: Array, max_drop: float) -> tuple[Array, Array]:
    """Return the points at `SCAN_OFFSETS` both ways along the ridges of the parameters at `indices`.

    They have the shape (line, offset, parameter). The second result is how many nats each lies below `mode`,
    and is infinite beyond the first point of a line that exceeds `max_drop`.
    """
    ridges = (mode.covariance / np.sqrt(np.diag(mode.covariance))[:, None])[indices]
    lines = mode.point + np.concatenate([ridges, -ridges])[:, None] * SCAN_OFFSETS[:, None]
    is_plausible = (np.abs(lines) < np.maximum(np.abs(mode.point) + 2, MAX_SCAN_SCORE)).all(axis=2)
    drops, is_open = np.full(lines.shape[:2], np.inf), np.ones(len(lines), dtype=bool)
    count = target.count_lookahead_steps(len(lines))
    for first in range(0, len(SCAN_OFFSETS), count):
        columns = slice(first, first + count)
        is_evaluated = is_open[:, None] & np.logical_and.accumulate(is_plausible[:, columns], axis=1)
        if is_evaluated.any():
            values = target.compute_log_posterior(lines[:, columns][is_evaluated])
            drops[:, columns][is_evaluated] = mode.log_posterior - values
        is_open = (drops[:, columns] < max_drop).all(axis=1)
    return lines, drops


def _scan_ridges(target: Target, mode: Mode, budget: SearchBudget) -> Array:
    """Return the points along each parameter's ridge where the posterior is too high for this mode alone.

    Random starts seldom separate close modes. Those are common: each fast response that a non-decision time
    passes becomes a lapse, and leaves a dip.
    """
    lines, drops = evaluate_ridges(target, mode, np.arange(target.dimension), budget.max_barrier)
    # A point above its inner neighbour lies past a dip, however far the line has left the ridge.
    with np.errstate(invalid="ignore"):
        is_past_dip = np.diff(drops, prepend=0) < 0
    priorities = np.where(is_past_dip, drops - 1e6, drops / SCAN_OFFSETS**2).ravel()
    chosen = [k for k in np.argsort(priorities)[: budget.scan_start_count] if priorities[k] < MAX_SCAN_DROP]
    return lines.reshape(-1, target.dimension)[chosen]


def _draw_jumps(target: Target, mode: Mode, count: int, rng: np.random.Generator) -> Array:
    """Return points that draw some unidentified parameters again, and jitter the rest.

    A rate of practice or of switching decides which trials the other parameters describe, and each such
    assignment has a mode of its own.
    """
    is_unidentified = np.diag(mode.covariance) >= IDENTIFIED_VARIANCE
    if not (count and is_unidentified.any()):
        return np.empty((0, target.dimension))
    total = DRAWS_PER_START * count
    jitter = rng.standard_normal((total, target.dimension)) @ np.linalg.cholesky(mode.covariance).T
    is_redrawn = is_unidentified & (rng.random(jitter.shape) < 0.7)
    points = np.where(
        is_redrawn, _draw_overdispersed_scores(target, total, JUMP_SD, rng), mode.point + JITTER_SD * jitter
    )
    # Ranked by likelihood, since the prior would favour the draws that moved least.
    log_likelihood = target.compute_log_posterior(points) + 0.5 * np.square(points).sum(axis=1)
    return points[rng.permutation(np.argsort(-log_likelihood)[: total // 2])[:count]]


def is_new_mode(mode: Mode, others: list[Mode]) -> bool:
    return all(other.compute_squared_distance(mode.point) > 4 for other in others)
