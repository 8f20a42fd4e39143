"""Finding the static parameters' mode and the Gaussian approximation at it."""

import logging
from dataclasses import replace

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.gaussian.approximation import Approximation, StateSpaceModel, build_marginals
from trialwise.engines.gaussian.sites import build_flat_sites
from trialwise.errors import ImpossibleDataError
from trialwise.inference.mode_search import (
    CONSTANTS_SEARCH,
    SETTINGS_SEARCH,
    draw_starts,
    is_new_mode,
    search_neighbours,
)
from trialwise.inference.modes import Mode, compute_derivatives, find_modes
from trialwise.inference.replicates import confirm_modes
from trialwise.inference.target import Target

logger = logging.getLogger(__name__)

CONSTANT_FIT_START_COUNT = 2
CONSTANT_FIT_TOLERANCE = 0.5  # nats
# The first marginals are as wide as if each path were constant over this many trials.
INITIAL_TRIAL_COUNT = 30
# Small steps keep the first sweeps near the constant fit.
INITIAL_SIGMA_SCORE = -0.7
CONCAVE_SWEEP_COUNT = 3
SWEEPS_PER_ROUND, MAX_SWEEPS = 6, 40
MAX_NEWTON_STEPS, SWEEPS_PER_NEWTON_STEP = 8, 3
MIN_NEWTON_GAIN = 1.0  # nats
MAX_ROUNDS = 8
MAX_SCORE_STEP = 0.6  # in one round, for any one static parameter
MAX_SEARCHES = 2  # a search that finds a higher mode is repeated from there
MODE_TOLERANCE = 0.1  # nats
MAX_CONVERGED_SHIFT = 0.2  # squared posterior SDs for each static parameter
# In normal scores, and at most in posterior SDs. Smaller steps would measure the quadrature's roughness.
DIFFERENCE_STEP, MAX_RELATIVE_STEP = 0.02, 0.1
MIN_GROUP_COUNT, GROUPS_PER_PARAMETER = 40, 8


def build_target(approximation: Approximation) -> Target:
    """Return the approximate posterior of the static parameters."""
    return Target.from_bound_model(
        approximation.model.bound,
        approximation.compute_pointwise_log_likelihood,
        difference_step=DIFFERENCE_STEP,
        max_relative_step=MAX_RELATIVE_STEP,
    )


def group_terms(target: Target) -> Target:
    """Return `target` with the terms of consecutive trials summed, for the search for modes.

    The search estimates curvature from the scatter of the terms' gradients. Sites with negative curvature
    give neighbouring trials large gradients that cancel, which would overstate it tenfold.
    """
    count = min(target.trial_count, max(MIN_GROUP_COUNT, GROUPS_PER_PARAMETER * target.dimension))
    starts = np.linspace(0, target.trial_count, count, endpoint=False, dtype=int)

    def compute_terms(scores: Array) -> Array:
        return np.concatenate(
            [np.add.reduceat(terms, starts, axis=1) for terms in target.iterate_terms(scores)]
        )

    return replace(target, compute_pointwise_log_likelihood=compute_terms, trial_count=count)


def initialize_approximation(model: StateSpaceModel, rng: np.random.Generator) -> tuple[Approximation, Array]:
    """Return a rough approximation and its normal scores, from a fit in which every path is constant."""
    bound = model.bound
    landings = {name: path.space.landing for name, path in bound.latent_paths.items()}
    trial_count, path_count = len(bound.trials), len(landings)

    def compute_terms(scores: Array) -> Array:
        paths = {
            name: prior.from_score(scores[:, k, None]) for k, (name, prior) in enumerate(landings.items())
        }
        return bound.log_likelihood(bound.compute_statics(scores[:, path_count:]), paths)

    target = Target(compute_terms, [*landings.values(), *bound.priors.values()], trial_count)
    modes = find_modes(target, draw_starts(target, CONSTANT_FIT_START_COUNT, rng), CONSTANT_FIT_TOLERANCE)
    if not modes:
        raise ImpossibleDataError
    if bound.has_lapses:  # each outlier that becomes a lapse leaves a local mode
        modes = search_neighbours(target, modes, CONSTANTS_SEARCH, rng)
    path_scores, scores = np.split(modes[0].point, [path_count])
    information = np.diag(np.linalg.inv(modes[0].covariance))[:path_count]
    score_sds = (1 + information * INITIAL_TRIAL_COUNT / trial_count) ** -0.5
    lower, means, upper = np.transpose(
        [
            prior.from_score(score + sd * np.array([-0.5, 0, 0.5]))
            for prior, score, sd in zip(landings.values(), path_scores, score_sds, strict=True)
        ]
    )
    for path in bound.latent_paths.values():
        if path.settings.get("sigma") in bound.priors:
            scores[list(bound.priors).index(path.settings["sigma"])] = INITIAL_SIGMA_SCORE
    statics, path_means = bound.compute_statics(scores[None]), np.tile(means, (trial_count, 1))
    linearization = model.predictors.linearize(statics, path_means)
    scaled_loadings = linearization.loadings * (upper - lower)
    approximation = Approximation(
        model,
        statics,
        build_flat_sites(*linearization.offsets.shape),
        model.resets.build_prior_steps(),
        np.zeros(trial_count),
        path_means,
        build_marginals(linearization.compute_predictors(path_means), scaled_loadings @ scaled_loadings.mT),
    )
    return approximation.refine(statics, CONCAVE_SWEEP_COUNT, is_concave=True), scores


def find_mode(approximation: Approximation, start: Array) -> tuple[Approximation, Mode]:
    """Alternate between refining `approximation` and maximizing its posterior, from the scores `start`."""
    bound, point = approximation.model.bound, start
    # Far from the mode, one Newton step for each refinement is enough.
    for _ in range(MAX_NEWTON_STEPS):
        approximation = approximation.refine(bound.compute_statics(point[None]), SWEEPS_PER_NEWTON_STEP)
        target = group_terms(build_target(approximation))
        gradients, curvatures = compute_derivatives(target, point[None], target.compute_terms(point[None]))
        step = np.clip(np.linalg.solve(curvatures[0], gradients[0]), -MAX_SCORE_STEP, MAX_SCORE_STEP)
        current, proposed = target.compute_log_posterior(np.array([point, point + step]))
        if not proposed > current + MIN_NEWTON_GAIN:
            break
        point = point + step
    for _ in range(MAX_ROUNDS):
        approximation = approximation.refine(bound.compute_statics(point[None]), SWEEPS_PER_ROUND)
        modes = find_modes(group_terms(build_target(approximation)), point[None], MODE_TOLERANCE)
        if not modes:
            raise ImpossibleDataError
        shift, step = modes[0].compute_squared_distance(point) / len(point), modes[0].point - point
        # Sites hold only near the scores at which they were fitted.
        point = point + np.clip(step, -MAX_SCORE_STEP, MAX_SCORE_STEP)
        logger.info("The approximate mode is %.2g squared SDs away; moving to %s", shift, point.round(2))
        if shift < MAX_CONVERGED_SHIFT:
            break
    approximation = approximation.refine(bound.compute_statics(point[None]), MAX_SWEEPS)
    return approximation, find_modes(group_terms(build_target(approximation)), point[None], MODE_TOLERANCE)[0]


def search_approximate_modes(
    model: StateSpaceModel, accuracy: float, rng: np.random.Generator
) -> tuple[Approximation, list[Mode], float]:
    """Return the approximation at the highest mode, all its modes, and the error of that search in nats."""
    approximation, start = initialize_approximation(model, rng)
    if not len(start):
        approximation = approximation.refine(model.bound.compute_statics(start[None]), MAX_SWEEPS)
        return approximation, [Mode(start, 0.0, np.eye(0))], 0.0
    budget = CONSTANTS_SEARCH if model.predictors.has_inferred_likelihood else SETTINGS_SEARCH
    for _ in range(MAX_SEARCHES):
        approximation, mode = find_mode(approximation, start)
        modes, error = confirm_modes(group_terms(build_target(approximation)), [mode], budget, accuracy, rng)
        if not is_new_mode(modes[0], [mode]):
            break
        start = modes[0].point
    return approximation, modes, error
