"""The grid engine.

A search on a pilot grid finds the static parameters' modes, and passes on a coarse grid their integral. A few
draws are then smoothed on a finer grid, which gives the paths and corrects that integral.
"""

import logging
import math
from dataclasses import replace

import numpy as np

from trialwise.engines.grid.coarse import integrate_on_coarse_grid
from trialwise.engines.grid.layout import MAX_GRID_DIMENSIONS
from trialwise.engines.grid.likelihood_tables import group_trials_by_paths
from trialwise.engines.grid.search import search_pilot_grid
from trialwise.engines.grid.sizing import WINDOW_LOSS_FRACTION
from trialwise.engines.grid.smoothing import smooth_and_correct
from trialwise.engines.options import InferenceOptions
from trialwise.engines.posterior_builder import assemble_posterior
from trialwise.models.binding import BoundModel
from trialwise.results.posterior import Posterior

logger = logging.getLogger(__name__)

# How many times less accurate the coarse grid may be, on each attempt, until its correction holds.
COARSE_SLACKS = (4.0, 1.0, 0.25)
# Where the nodes limit the accuracy, the correction aims at their error instead, up to this many nats.
MAX_ATTAINABLE_ERROR = 10.0


def get_unsupported_reason(bound: BoundModel) -> str | None:
    """Return why this engine cannot fit `bound`, or None if it can."""
    expressions = bound.reported_expressions.values()
    if not bound.latent_paths:
        return "it has no random path"
    if len(bound.latent_paths) > MAX_GRID_DIMENSIONS:
        return f"it has {len(bound.latent_paths)} random paths, and a grid holds {MAX_GRID_DIMENSIONS}"
    if any(expression.has_memory for expression in expressions):
        return "a path feeds a learner"
    for expression in expressions:
        if any(len(path_names) == MAX_GRID_DIMENSIONS for path_names, _ in group_trials_by_paths(expression)):
            return "three paths add up in one parameter"
    for path in bound.latent_paths.values():
        if not path.transition.has_matrix:
            return f"{type(path.transition).__name__} has neither a log_density nor a matrix"
    return None


def infer_posterior(bound: BoundModel, options: InferenceOptions, rng: np.random.Generator) -> Posterior:
    """Return the joint posterior and the evidence."""
    marginals, modes, replicate_error = search_pilot_grid(bound, options.accuracy, rng)
    for slack in COARSE_SLACKS:
        coarse, sample = integrate_on_coarse_grid(marginals, modes, options, slack, rng)
        marginals, modes = coarse.marginals, coarse.modes
        attainable_accuracy = min(max(options.accuracy, coarse.sizes.error), MAX_ATTAINABLE_ERROR)
        grid = marginals.build_grid(coarse.sizes.fine, WINDOW_LOSS_FRACTION * options.accuracy)
        smoothing = smooth_and_correct(
            grid, bound, sample, replace(options, accuracy=attainable_accuracy), rng
        )
        correction = smoothing.correction
        logger.info(
            "Fine nodes %s differ from the coarse ones by an SD of %.2f nats",
            coarse.sizes.fine,
            correction.difference_sd,
        )
        if correction.is_within_tolerance(attainable_accuracy):
            break
    log_likelihood = correction.sample.log_likelihood + coarse.sizes.offset
    replicate_error = math.hypot(sample.replicate_error, replicate_error)
    sample = replace(correction.sample, log_likelihood=log_likelihood, replicate_error=replicate_error)
    latents, trajectories = None, None
    if options.draws:
        latents, trajectories = smoothing.accumulator.build_draws_and_trajectories(options, rng)
    errors = sample.error_components | {
        "correction": correction.error,
        "grid": math.hypot(coarse.sizes.error, smoothing.truncation_error),
    }
    diagnostics = {
        "errors": errors,
        "nodes": {name: len(nodes) for name, nodes in smoothing.accumulator.nodes.items()},
        "coarse_nodes": {name: len(nodes) for name, nodes in coarse.grid_filter.grid.nodes.items()},
        "smoothed_static_draws": smoothing.distinct_draw_count,
    }
    error = math.hypot(*errors.values())
    return assemble_posterior(
        "grid", bound, sample, latents, options, error=error, exact=trajectories, diagnostics=diagnostics
    )
