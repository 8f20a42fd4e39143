"""The particle engine.

A deterministic approximation locates the static parameters roughly, and supplies the guide. Small filters
then correct that location. The last stage is importance sampling with one filter for each draw. A filter's
likelihood is unbiased, so the evidence is too, and the variance of the weights gives its error (Tran et al.,
2013).
"""

import logging
import math
from dataclasses import replace

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.engines.options import InferenceOptions
from trialwise.engines.particle.filtering import ParticleFilter, ParticleFilterResult
from trialwise.engines.particle.initialization import (
    BIAS_PER_VARIANCE,
    ERROR_BUDGET_FRACTION,
    TARGET_LOG_LIKELIHOOD_VARIANCE,
    prepare_sampling,
)
from trialwise.engines.particle.summaries import build_particle_trajectories, resample_joint_draws
from trialwise.engines.posterior_builder import assemble_posterior
from trialwise.inference.adaptive_sampling import (
    SamplingBudget,
    draw_sample,
    require_finite_evidence,
    sample_adaptively,
)
from trialwise.inference.importance import MAX_PREDICTIVE_DRAWS, ImportanceSample
from trialwise.inference.proposal import Proposal
from trialwise.inference.target import Target
from trialwise.models.binding import BoundModel
from trialwise.models.stepping import supports_stepping
from trialwise.results.posterior import Posterior

logger = logging.getLogger(__name__)

# The accuracy, in nats, at which the limits below are stated. They scale with its inverse square.
REFERENCE_ACCURACY = 0.2
# The maximum particle steps of the final integral; a step is one particle on one trial.
MAX_PARTICLE_STEPS = 8e8
MIN_ACCURACY_RATIO = 0.5  # a coarser accuracy lowers that limit no further
MAX_STATIC_DRAWS = 4096
# Steps that are spent even if the accuracy needs fewer, for smoother summaries.
MIN_PARTICLE_STEPS = 1.5e7
# Those steps set the required effective sample size, at this many draws per effective one.
DRAWS_PER_EFFECTIVE_DRAW = 2.5
EFFECTIVE_SIZE_RANGE = (40, 150)
EVIDENCE_ONLY_EFFECTIVE_SIZE = 16
MIN_DRAWS_PER_PARAMETER = 8
MIN_BATCH_SIZE = 64
# The filters draw this multiple of the requested paths, so that resampling seldom repeats one.
PATH_OVERSAMPLING_FACTOR = 2
# The effective fraction of a proposal's draws when the filters have no noise.
NOISELESS_EFFICIENCY = 0.35
# The proposal is adapted if the effective fraction is below the first value, and at most the second fraction
# of the draws is spent.
MIN_EFFICIENCY = 0.1
MAX_SPENT_FRACTION = 0.25
MAX_RARE_PATH_VARIANCE = 4 * TARGET_LOG_LIKELIHOOD_VARIANCE
# The unguided filters that give per-trial predictions.
PREDICTIVE_PARTICLE_COUNT = 1024
EVIDENCE_ONLY_PARTICLE_COUNT = 256
MIN_PREDICTIVE_FILTERS = 16


def get_unsupported_reason(bound: BoundModel) -> str | None:
    """Return why this engine cannot fit `bound`, or None if it can."""
    if not bound.latent_paths:
        return "it has no random path"
    if not supports_stepping(bound):
        return "a term reads a path by other means than TrialExpression.combine or a learner"
    return None


def infer_posterior(bound: BoundModel, options: InferenceOptions, rng: np.random.Generator) -> Posterior:
    """Compute the evidence of `bound` and, unless `options.draws` is 0, its joint draws and trajectories."""
    max_steps = MAX_PARTICLE_STEPS * max(REFERENCE_ACCURACY / options.accuracy, MIN_ACCURACY_RATIO) ** 2
    setup, proposal, replicate_error = prepare_sampling(bound, options.accuracy, max_steps, rng)
    guide, variance = setup.particle_filter.guide, setup.log_likelihood_variance
    budget = _build_sampling_budget(bound, setup.particle_count, max_steps, options)
    paths_per_filter = math.ceil(PATH_OVERSAMPLING_FACTOR * options.draws / budget.min_effective_size)
    paths_per_filter = min(paths_per_filter, options.draws)
    runs: list[ParticleFilterResult] = []

    def estimate_log_likelihood(scores: Array) -> Array:
        runs.append(setup.particle_filter.run(scores, setup.particle_count, rng, draw_count=paths_per_filter))
        return runs[-1].log_likelihood_terms

    target = Target.from_bound_model(bound, estimate_log_likelihood, min_batch_size=MIN_BATCH_SIZE)
    sample = _integrate_static_parameters(target, proposal, budget, rng)
    sample, means = _estimate_filtered_means(bound, sample, options, rng)
    latents = trajectories = None
    if options.draws:
        final_runs = _join_last_runs(runs, len(sample.scores))
        latents = resample_joint_draws(bound, sample, final_runs, options.draws, rng)
        trajectories = build_particle_trajectories(bound, latents, guide, means, options)
    # Rare paths make the variance fall more slowly than planned, which the weights reveal.
    observed_variance = math.log(NOISELESS_EFFICIENCY * len(sample.scores) / sample.effective_size)
    errors = sample.error_components | {
        "replicates": replicate_error,
        "sampling": max(sample.sampling_error, _compute_noise_error(variance, len(sample.scores))),
        "rare paths": BIAS_PER_VARIANCE * min(max(variance, observed_variance), MAX_RARE_PATH_VARIANCE),
        "grid": guide.discretization_error,
    }
    diagnostics = {
        "errors": errors,
        "particles": setup.particle_count,
        "noise": variance,
        "nodes": {name: len(nodes) for name, nodes in guide.nodes.items()},
    }
    error = math.hypot(*errors.values())
    return assemble_posterior(
        "particle", bound, sample, latents, options, error=error, exact=trajectories, diagnostics=diagnostics
    )


def _join_last_runs(runs: list[ParticleFilterResult], filter_count: int) -> ParticleFilterResult:
    """Join the runs that hold the last `filter_count` filters. Earlier ones belong to discarded proposals."""
    cumulative_counts = np.cumsum([len(run.log_likelihood_terms) for run in reversed(runs)])
    run_count = np.searchsorted(cumulative_counts, filter_count) + 1
    return ParticleFilterResult.concatenate_results(runs[-run_count:])


def _build_sampling_budget(
    bound: BoundModel, particle_count: int, max_steps: float, options: InferenceOptions
) -> SamplingBudget:
    steps_per_draw = particle_count * len(bound.trials)
    min_effective_size: float = EVIDENCE_ONLY_EFFECTIVE_SIZE
    if options.draws:
        affordable_size = MIN_PARTICLE_STEPS / (DRAWS_PER_EFFECTIVE_DRAW * steps_per_draw)
        min_effective_size = float(np.clip(affordable_size, *EFFECTIVE_SIZE_RANGE))
    min_draws = max(min_effective_size, MIN_DRAWS_PER_PARAMETER * len(bound.priors))
    batch_size = 2 ** math.ceil(math.log2(min_draws / 2))
    draw_limit = MAX_STATIC_DRAWS * max(REFERENCE_ACCURACY / options.accuracy, 1) ** 2
    max_draws = int(max(min(max_steps / steps_per_draw, draw_limit), batch_size))
    return SamplingBudget(batch_size, ERROR_BUDGET_FRACTION * options.accuracy, min_effective_size, max_draws)


def _integrate_static_parameters(
    target: Target, proposal: Proposal, budget: SamplingBudget, rng: np.random.Generator
) -> ImportanceSample:
    """Sample from `proposal`. It is adapted only if very poor, since adaptation would fit filter noise."""
    sample = require_finite_evidence(draw_sample(target, proposal, budget.batch_size, rng))
    while (draw_count := len(sample.scores)) < budget.max_draws:
        remaining_count = budget.max_draws - draw_count
        is_inefficient = sample.effective_size < MIN_EFFICIENCY * draw_count
        if is_inefficient and draw_count <= MAX_SPENT_FRACTION * budget.max_draws:
            logger.info(
                "Adapting the proposal: %.1f of %d draws are effective", sample.effective_size, draw_count
            )
            return sample_adaptively(target, proposal, replace(budget, max_draws=remaining_count), rng)[0]
        if budget.compute_shortfall(sample) <= 1:
            break
        extra_count = min(2 ** int(math.log2(draw_count / 2)), remaining_count)
        logger.info(
            "Adding %d filters to %d, for a sampling error of %.2f",
            extra_count,
            draw_count,
            sample.sampling_error,
        )
        sample = sample.append_draws(draw_sample(target, proposal, extra_count, rng))
    return sample


def _compute_noise_error(variance: float, filter_count: int) -> float:
    """The log evidence's error under log-normal weights. If a few dominate, their SD understates it."""
    sd = math.sqrt(np.logaddexp(variance - math.log(filter_count), math.log1p(-1 / filter_count)))
    bias = max(variance / 2 - math.sqrt(2 * variance * math.log(filter_count)), 0)
    return math.hypot(sd, bias)


def _estimate_filtered_means(
    bound: BoundModel, sample: ImportanceSample, options: InferenceOptions, rng: np.random.Generator
) -> tuple[ImportanceSample, dict[str, Array]]:
    """Add per-trial predictions and return their means. A guide uses later trials, so none is used."""
    particle_count = EVIDENCE_ONLY_PARTICLE_COUNT
    filter_count = 1
    if options.draws:
        particle_count = PREDICTIVE_PARTICLE_COUNT
        affordable_count = MIN_PARTICLE_STEPS / (2 * particle_count * len(bound.trials))
        filter_count = int(np.clip(affordable_count, MIN_PREDICTIVE_FILTERS, MAX_PREDICTIVE_DRAWS))
    run = ParticleFilter(bound).run(
        sample.scores[:filter_count], particle_count, rng, compute_means=bool(options.draws)
    )
    # The weights hold as much filter noise as signal, so their square roots give a lower error.
    weights = special.softmax(np.maximum(sample.log_weights[:filter_count], -1e300) / 2)
    means = {name: np.tensordot(weights, values, 1) for name, values in run.means.items()}
    return replace(sample, predictive=run.log_likelihood_terms.astype(np.float32)), means
