"""The Gaussian engine.

Expectation propagation turns the model into a linear Gaussian one, whose likelihood costs one Kalman pass.
Hundreds of passes integrate over the static parameters. A few particle filters, which that approximation
twists, then make the evidence and the paths exact.
"""

import logging
import math
from dataclasses import replace

import numpy as np

from trialwise.dynamics.core.expressions import InverseLinkNode
from trialwise.engines.gaussian.approximation import StateSpaceModel
from trialwise.engines.gaussian.filter_bank import calibrate_filters
from trialwise.engines.gaussian.initialization import search_approximate_modes
from trialwise.engines.gaussian.integration import FILTER_BATCH_SIZE, integrate_and_correct
from trialwise.engines.gaussian.lapse_clusters import estimate_cluster_error
from trialwise.engines.gaussian.ridges import estimate_ridge_error
from trialwise.engines.gaussian.summaries import draw_paths
from trialwise.engines.options import InferenceOptions
from trialwise.engines.posterior_builder import assemble_posterior
from trialwise.errors import FitError, ImpossibleDataError
from trialwise.models.binding import BoundModel
from trialwise.models.stepping import supports_stepping
from trialwise.results.posterior import Posterior

logger = logging.getLogger(__name__)

# The accuracy, in nats, at which the limits below are stated. They scale with its inverse square.
REFERENCE_ACCURACY = 0.2
MAX_PARTICLE_STEPS = 4e8  # a step is one particle on one trial
MAX_FILTER_COUNT = 256
# The step limit leaves room for this many filters.
MIN_FILTER_COUNT = 3 * FILTER_BATCH_SIZE
# An unbiased estimate whose logarithm has variance v is typically v / 2 too low. Averaging removes that only
# if the noise is log-normal, and rare paths make it more skewed. So all of it counts as error.
BIAS_PER_VARIANCE = 0.5
# The variance of one filter's log likelihood, per nat of accuracy, and its limit.
VARIANCE_PER_ACCURACY, MAX_VARIANCE = 1.1, 0.5
# For response times and three paths, this engine is faster than the grid from about this many trials.
MIN_TIMED_TRIAL_COUNT = 5000
# The kept draws of all series hold at most this many (draw, trial) cells, but are never fewer than this.
MAX_PATH_CELLS, MIN_DRAW_COUNT = 2**25, 32


def get_unsupported_reason(bound: BoundModel) -> str | None:
    """Return why this engine cannot fit `bound`, or None if it can."""
    if not bound.latent_paths:
        return "it has no random path"
    for path in bound.latent_paths.values():
        if path.space.state_count:
            return "it has hidden states"
        # A subclass may take other steps than the class that it inherits the method from.
        if "compute_autoregression" not in vars(type(path.transition)):
            return f"{type(path.transition).__name__} is not a random walk or a mean-reverting path"
    if any(expression.has_memory for expression in bound.reported_expressions.values()):
        return "a path feeds a learner"
    nodes = [node for node in bound.parameters.values() if node.latent_paths]
    if not (supports_stepping(bound) and nodes and all(isinstance(node, InverseLinkNode) for node in nodes)):
        return "a term reads a path by other means than TrialExpression.combine"
    return None


def get_grid_preference_reason(bound: BoundModel) -> str | None:
    """Return why `bound` is better left to a grid that can hold it, or None if this engine is faster."""
    is_long = len(bound.latent_paths) >= 3 and len(bound.trials) >= MIN_TIMED_TRIAL_COUNT
    if bound.model.observation.timed and not (is_long and bound.has_lapses):
        return "the likelihood of response times is far from Gaussian"
    if len(bound.latent_paths) == 1:
        return "a grid for one path is cheap"
    return get_unsupported_reason(bound)


def infer_posterior(bound: BoundModel, options: InferenceOptions, rng: np.random.Generator) -> Posterior:
    """Compute the evidence of `bound` and, unless `options.draws` is 0, its joint draws and trajectories."""
    try:
        # Draws far from the posterior may overflow. They get no weight.
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            return _compute_posterior(bound, options, rng)
    except np.linalg.LinAlgError as error:
        raise FitError(
            "The Gaussian approximation of the paths diverged. Choose another `engine`."
        ) from error


def _compute_posterior(bound: BoundModel, options: InferenceOptions, rng: np.random.Generator) -> Posterior:
    approximation, modes, search_error = search_approximate_modes(
        StateSpaceModel(bound), options.accuracy, rng
    )
    effort = max(REFERENCE_ACCURACY / options.accuracy, 1) ** 2
    max_total_particles = effort * MAX_PARTICLE_STEPS / len(bound.trials)
    variance = min(VARIANCE_PER_ACCURACY * options.accuracy, MAX_VARIANCE)
    bank = calibrate_filters(
        approximation, modes[0].point, variance, int(max_total_particles / MIN_FILTER_COUNT), rng
    )
    max_filter_count = int(min(max_total_particles / bank.particle_count, effort * MAX_FILTER_COUNT))
    integral = integrate_and_correct(bank, modes, max_filter_count, options, rng)
    if not np.isfinite(integral.log_ratios).any():
        raise ImpossibleDataError
    sample = replace(
        integral.sample, replicate_error=math.hypot(integral.sample.replicate_error, search_error)
    )
    errors = sample.error_components | {
        "correction": integral.correction_error,
        "rare paths": BIAS_PER_VARIANCE * bank.variance,
        "lapse clusters": estimate_cluster_error(approximation),
        "ridges": estimate_ridge_error(bank, sample, rng),
    }
    diagnostics = {
        "errors": errors,
        "particles": bank.particle_count,
        "noise": bank.variance,
        "filters": len(integral.runs),
    }
    kept_options = replace(options, draws=_limit_draw_count(bound, options.draws))
    draws = draw_paths(bank, integral, options.draws, kept_options.draws, rng) if options.draws else None
    posterior = assemble_posterior(
        "gaussian",
        bound,
        sample,
        draws.latents if draws else None,
        kept_options,
        error=math.hypot(*errors.values()),
        diagnostics=diagnostics,
    )
    return draws.update_trajectories(posterior) if draws else posterior


def _limit_draw_count(bound: BoundModel, draw_count: int) -> int:
    series_count = sum(bool(node.latent_paths) for node in bound.reported_expressions.values())
    max_count = max(MAX_PATH_CELLS // (series_count * len(bound.trials)), MIN_DRAW_COUNT)
    if draw_count > max_count:
        logger.info("Keeping %d of %d draws, which is what the memory limit allows", max_count, draw_count)
    return min(draw_count, max_count)
