"""The static parameters' modes and integral, on grids that are coarse enough for hundreds of passes."""

import logging
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.grid.forward_backward import GridFilter
from trialwise.engines.grid.pilot import PilotMarginals
from trialwise.engines.grid.sizing import WINDOW_LOSS_FRACTION, GridSizer, GridSizes
from trialwise.engines.options import InferenceOptions
from trialwise.inference.adaptive_sampling import SamplingBudget, evaluate_without_statics
from trialwise.inference.importance import ImportanceSample
from trialwise.inference.long_tails import find_long_tails
from trialwise.inference.mode_search import NEGLIGIBLE_GAP
from trialwise.inference.modes import PROBE_DISTANCE, Mode, build_proposal, find_modes
from trialwise.inference.surrogate_sampling import sample_with_surrogate
from trialwise.inference.target import Target
from trialwise.models.binding import BoundModel

logger = logging.getLogger(__name__)

DIFFERENCE_STEP = 0.005  # in normal scores; single precision resolves it
MODE_TOLERANCE = 0.1  # nats for each static parameter; the sampler finds the rest
MAX_REFINEMENTS, MAX_WIDENINGS = 4, 2
# The grid was sized at the wrong mode if a draw lies this many nats above that.
MAX_DRAW_GAIN, MAX_RESTARTS = 2.0, 2
# A search on far fewer nodes than a path needs can miss a mode in which that path barely moves.
MAX_SEARCHED_RATIO, LOW_SCORE = 2.0, -1.5
MAX_MERGE_DISTANCE, MAX_MERGE_DIP = 4.0, 0.5  # in posterior SDs, and in nats
EXCLUDED_MASS_FRACTION = 0.4  # of the coarse grid's tolerance
# A grid suits a mode if an ascent on it gains under this many nats, and its windows exclude under this mass.
MAX_ASCENT_GAIN, MAX_EXCLUDED_MASS = 4.5, 1.0
# Cheap passes buy a larger sample than the accuracy demands, for smoother summaries.
SAMPLING_BUDGET = 5e6  # multiplications for each trial, over all effective draws
MIN_EFFECTIVE_SIZE, MAX_EFFECTIVE_SIZE = 80, 400
EVIDENCE_ONLY_EFFECTIVE_SIZE = 16
MIN_BATCH_SIZE, MIN_BATCH_DRAWS_PER_PARAMETER = 16, 4
MAX_BATCHES = 128  # at the default accuracy


@dataclass(frozen=True)
class CoarseGrid:
    """A coarse `grid_filter`, the `modes` and `marginals` on it, and the `sizes` of the fine grid."""

    grid_filter: GridFilter
    modes: list[Mode]
    marginals: PilotMarginals
    sizes: GridSizes


def integrate_on_coarse_grid(
    marginals: PilotMarginals,
    modes: list[Mode],
    options: InferenceOptions,
    slack: float,
    rng: np.random.Generator,
) -> tuple[CoarseGrid, ImportanceSample]:
    """Return a coarse grid and the posterior on it. A draw far above the modes becomes a new start."""
    for _ in range(MAX_RESTARTS + 1):
        coarse = refine_grid_and_modes(marginals, modes, options.accuracy, slack, rng)
        sample = integrate_static_parameters(coarse, options, rng)
        log_posteriors = sample.log_likelihood - 0.5 * np.square(sample.scores).sum(axis=1)
        best, mode = log_posteriors.argmax(), coarse.modes[0]
        if not marginals.bound.priors or log_posteriors[best] < mode.log_posterior + MAX_DRAW_GAIN:
            break
        logger.info("A draw lies %.1f nats above the best mode", log_posteriors[best] - mode.log_posterior)
        start = Mode(sample.scores[best], float(log_posteriors[best]), mode.covariance)
        marginals, modes = coarse.marginals, [start, *coarse.modes]
    return coarse, sample


def refine_grid_and_modes(
    marginals: PilotMarginals, modes: list[Mode], accuracy: float, slack: float, rng: np.random.Generator
) -> CoarseGrid:
    """Size the grids at the best mode and find the modes on the coarse one, until the two agree.

    The coarse grid may be `slack` times less accurate than `accuracy`.
    """
    bound = marginals.bound
    searched_counts = {name: len(nodes) for name, nodes in marginals.grid.nodes.items()}
    for _ in range(MAX_REFINEMENTS):
        marginals = marginals.refit_node_mappings()
        sizer = GridSizer(marginals, modes[0], accuracy, slack)
        grid_filter = GridFilter(
            bound, marginals.build_grid(sizer.coarse_counts, WINDOW_LOSS_FRACTION * accuracy)
        )
        gain = 0.0
        if bound.priors:
            target, starts = build_target(grid_filter), np.array([mode.point for mode in modes])
            for name, count in sizer.coarse_counts.items():
                if count > MAX_SEARCHED_RATIO * searched_counts[name]:
                    starts = np.vstack([starts, _lower_settings(bound, name, starts[0])])
                    searched_counts[name] = count
            modes = select_separate_modes(
                target, find_modes(target, starts, MODE_TOLERANCE * target.dimension)
            )
            gain = modes[0].log_posterior - target.compute_log_posterior(starts[:1])[0]
        marginals, excluded_mass = _compute_marginals(grid_filter, marginals, modes, rng)
        logger.info("Coarse nodes %s: the ascent gained %.1f nats", sizer.coarse_counts, gain)
        is_converged = sizer.is_converged and marginals.is_converged
        if is_converged and excluded_mass < MAX_EXCLUDED_MASS and gain < MAX_ASCENT_GAIN:
            break
    # The fine grid corrects for what these windows lose, so they can be much narrower than its own.
    coarse_grid = marginals.build_narrow_grid(EXCLUDED_MASS_FRACTION * slack * accuracy)
    sizes = sizer.compute_fine_sizes(marginals, modes[0])
    return CoarseGrid(GridFilter(bound, coarse_grid), modes, marginals, sizes)


def _lower_settings(bound: BoundModel, path_name: str, point: Array) -> Array:
    """Return the scores `point`, with the settings of one path far in their priors' lower tails."""
    settings = bound.latent_paths[path_name].settings.values()
    return np.where([name in settings for name in bound.priors], LOW_SCORE, point)


def _compute_marginals(
    grid_filter: GridFilter, previous: PilotMarginals, modes: list[Mode], rng: np.random.Generator
) -> tuple[PilotMarginals, float]:
    """Return the marginals on both sides of each mode, and the mass that their windows still exclude."""
    offsets = [PROBE_DISTANCE * np.sqrt(np.diag(mode.covariance)) for mode in modes]
    probes = np.array(
        [mode.point + side * offset for mode, offset in zip(modes, offsets, strict=True) for side in (-1, 1)]
    )
    for _ in range(MAX_WIDENINGS + 1):
        marginals = PilotMarginals.from_filter(grid_filter, previous.node_mappings, probes, rng)
        excluded_mass = grid_filter.grid.estimate_excluded_mass(marginals.smoothed)
        if excluded_mass < MAX_EXCLUDED_MASS:
            break
        logger.info("Widening the coarse windows, which exclude a mass of %.2g", excluded_mass)
        grid_filter = GridFilter(grid_filter.bound, grid_filter.grid.widen_windows())
    return marginals, excluded_mass


def select_separate_modes(target: Target, modes: list[Mode]) -> list[Mode]:
    """Drop the modes without mass, and those that no dip separates from a nearby higher one.

    Ascents stop early on a flat ridge, which leaves several modes along it.
    """
    min_log_mass = max(mode.log_mass for mode in modes) - NEGLIGIBLE_GAP
    kept: list[Mode] = []
    for mode in (mode for mode in modes if mode.log_mass > min_log_mass):
        midpoints = (
            (mode.point + higher.point) / 2
            for higher in kept
            if higher.compute_squared_distance(mode.point) < MAX_MERGE_DISTANCE**2
        )
        if not any(
            target.compute_log_posterior(point[None])[0] > mode.log_posterior - MAX_MERGE_DIP
            for point in midpoints
        ):
            kept.append(mode)
    return kept


def integrate_static_parameters(
    coarse: CoarseGrid, options: InferenceOptions, rng: np.random.Generator
) -> ImportanceSample:
    """Return the weighted posterior of the static parameters under the coarse grid's likelihood."""
    target = build_target(coarse.grid_filter)
    if not target.dimension:
        return evaluate_without_statics(target)
    effective_size: float = EVIDENCE_ONLY_EFFECTIVE_SIZE
    if options.draws:
        affordable_size = SAMPLING_BUDGET / coarse.grid_filter.pass_cost
        effective_size = min(max(affordable_size, MIN_EFFECTIVE_SIZE), MAX_EFFECTIVE_SIZE)
    batch_size = max(
        round(effective_size / 5), MIN_BATCH_SIZE, MIN_BATCH_DRAWS_PER_PARAMETER * target.dimension
    )
    max_draws = int(MAX_BATCHES * batch_size * max(InferenceOptions.accuracy / options.accuracy, 1) ** 2)
    budget = SamplingBudget(batch_size, options.accuracy / 2, effective_size, max_draws)
    tails = find_long_tails(target, coarse.modes, _find_pathless_constants(coarse.grid_filter.bound))
    return sample_with_surrogate(target, build_proposal(target, coarse.modes + tails), budget, rng)


def _find_pathless_constants(bound: BoundModel) -> Array:
    """Return the indices of the static parameters that describe a parameter without a latent path."""
    pathless = [expression for expression in bound.parameters.values() if not expression.latent_paths]
    return np.flatnonzero(
        [any(name in expression.statics for expression in pathless) for name in bound.priors]
    )


def build_target(grid_filter: GridFilter) -> Target:
    pointwise = grid_filter.compute_pointwise_log_likelihood
    return Target.from_bound_model(grid_filter.bound, pointwise, difference_step=DIFFERENCE_STEP)
