"""The global search for the static parameters' modes, on a pilot grid that covers each path's whole range."""

import logging
from dataclasses import replace

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.grid.coarse import build_target, select_separate_modes
from trialwise.engines.grid.factorized_filter import select_search_filter
from trialwise.engines.grid.forward_backward import GridFilter
from trialwise.engines.grid.likelihood_tables import list_inferred_expressions
from trialwise.engines.grid.pilot import PilotMarginals, fit_pilot_grid
from trialwise.errors import ImpossibleDataError
from trialwise.inference.block_search import ParameterBlock, confirm_modes_by_block
from trialwise.inference.mode_search import CONSTANTS_SEARCH, SETTINGS_SEARCH, STATES_SEARCH
from trialwise.inference.modes import Mode, find_modes
from trialwise.inference.proposal import Proposal
from trialwise.models.binding import BoundModel

logger = logging.getLogger(__name__)

# Where the priors' medians make the data impossible, these scores and then some random ones are tried.
FALLBACK_SCORES, RANDOM_START_COUNT = (3.0, -3.0), 32
MIN_SETTINGS_BLOCK_SIZE = 2
ROUGH_TOLERANCE = 3.0  # nats, for an ascent that only positions the grid
# A path beside a constant takes up most of the constant's change, which leaves only shallow dips to scan for.
OFFSETS_SEARCH = replace(SETTINGS_SEARCH, max_rounds=0, scan_start_count=1, max_barrier=12, visit_gap=0)


def search_pilot_grid(
    bound: BoundModel, accuracy: float, rng: np.random.Generator
) -> tuple[PilotMarginals, list[Mode], float]:
    """Return the paths' marginals on a pilot grid, the static parameters' modes, and that search's error."""
    start, (marginals, pilot_filter) = _fit_first_pilot_grid(bound, rng)
    if not bound.priors:
        return marginals, [Mode(start, 0.0, np.eye(0))], 0.0
    blocks, tolerance = _split_into_blocks(pilot_filter), SETTINGS_SEARCH.tolerance
    target = build_target(select_search_filter(pilot_filter, marginals.node_mappings, start))
    has_constants = not pilot_filter.table_builder.has_constant_tables
    modes = find_modes(target, start[None], ROUGH_TOLERANCE if has_constants else tolerance)
    if has_constants:
        # A constant moves the likelihood across the nodes. If they are too far apart, that makes false modes.
        point = modes[0].point
        at_mode = PilotMarginals.from_filter(pilot_filter, marginals.node_mappings, point[None], rng)
        if at_mode.min_overlap > 0 and not at_mode.is_resolved:
            marginals = at_mode.refit_node_mappings()
            pilot_filter = GridFilter(bound, marginals.build_resolving_grid())
            logger.info("Searching on a finer pilot grid, of the shape %s", pilot_filter.grid.shape)
            target = build_target(select_search_filter(pilot_filter, marginals.node_mappings, point))
        modes = find_modes(target, point[None], tolerance)
    modes, replicate_error = confirm_modes_by_block(target, modes, blocks, accuracy, rng)
    modes = select_separate_modes(target, modes)
    points = np.array([mode.point for mode in modes])
    at_modes = PilotMarginals.from_filter(pilot_filter, marginals.node_mappings, points, rng)
    if at_modes.is_converged:
        return at_modes, modes, replicate_error
    refitted = fit_pilot_grid(bound, points, rng, at_modes)
    return refitted[0] if refitted else marginals, modes, replicate_error


def _fit_first_pilot_grid(
    bound: BoundModel, rng: np.random.Generator
) -> tuple[Array, tuple[PilotMarginals, GridFilter]]:
    """Return the first scores that give the data a positive likelihood, and their pilot grid."""
    dimension = len(bound.priors)
    starts = [np.full(dimension, score) for score in (0.0, *FALLBACK_SCORES)]
    if dimension:
        prior = Proposal.from_location_and_scale(np.zeros(dimension), np.eye(dimension))
        starts.extend(prior.draw(RANDOM_START_COUNT, rng))
    for start in starts:
        if pilot := fit_pilot_grid(bound, start[None], rng):
            return start, pilot
    raise ImpossibleDataError


def _split_into_blocks(grid_filter: GridFilter) -> list[ParameterBlock]:
    """Return the sets of static parameters whose modes can be searched for separately."""
    bound = grid_filter.bound
    all_indices = np.arange(len(bound.priors))
    if any(nodes.is_discrete for nodes in grid_filter.grid.nodes.values()):
        return [ParameterBlock(all_indices, STATES_SEARCH)]
    if grid_filter.table_builder.has_constant_tables:
        return [ParameterBlock(all_indices, SETTINGS_SEARCH)]
    inferred = list_inferred_expressions(bound)
    budget = OFFSETS_SEARCH if all(expression.latent_paths for expression in inferred) else CONSTANTS_SEARCH
    is_constant = np.array(
        [any(name in expression.statics for expression in inferred) for name in bound.priors]
    )
    if np.count_nonzero(~is_constant) < MIN_SETTINGS_BLOCK_SIZE:
        return [ParameterBlock(all_indices, budget)]
    # While only settings change, the likelihood tables are reused.
    return [
        ParameterBlock(all_indices[is_constant], budget),
        ParameterBlock(all_indices[~is_constant], SETTINGS_SEARCH),
    ]
