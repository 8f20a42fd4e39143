"""The engine for models without latent paths: find the modes, then integrate by importance sampling."""

import math
from dataclasses import replace

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.core.static_parameters import format_name
from trialwise.engines.laplace import variational
from trialwise.engines.laplace.block_merging import (
    BlockPosterior,
    merge_block_diagnostics,
    merge_block_samples,
)
from trialwise.engines.options import InferenceOptions
from trialwise.engines.posterior_builder import assemble_posterior
from trialwise.inference.importance import ImportanceSample
from trialwise.inference.mode_search import draw_starts
from trialwise.inference.replicates import integrate_globally
from trialwise.inference.score_map import ScoreMap
from trialwise.inference.target import DENSITY_STEPS, SINGLE_PRECISION_OVERHEAD_CELLS, Target
from trialwise.models.binding import BoundModel
from trialwise.models.likelihood_blocks import find_likelihood_blocks
from trialwise.models.single_precision_likelihood import SinglePrecisionLikelihood
from trialwise.results.posterior import CueEvidence, Posterior

# The number of starts, drawn from the prior, that the variational search adds to its own.
VARIATIONAL_START_COUNT = 2


def get_unsupported_reason(bound: BoundModel) -> str | None:
    """Return why this engine cannot fit `bound`, or None if it can."""
    return "it has random paths" if bound.latent_paths else None


def infer_posterior(bound: BoundModel, options: InferenceOptions, rng: np.random.Generator) -> Posterior:
    """Return the posterior and evidence of `bound`. Independent likelihood blocks are fitted separately."""
    blocks = find_likelihood_blocks(bound)
    if not blocks:
        result = _integrate_static_parameters(bound, options, rng)
        latents = _draw_latents(bound, result.sample, options.draws, rng)
        posterior = assemble_posterior("laplace", bound, result.sample, latents, options)
        return replace(posterior, free_energy=result.free_energy)
    # The blocks' errors add in quadrature.
    block_options = replace(options, accuracy=options.accuracy / np.sqrt(len(blocks)))
    results = [_integrate_static_parameters(block, block_options, rng) for block in blocks.values()]
    sample = merge_block_samples(bound, build_target(bound), results, rng)
    posterior = assemble_posterior(
        "laplace",
        bound,
        sample,
        _draw_latents(bound, sample, options.draws, rng),
        options,
        error=math.hypot(*(result.sample.error for result in results)),
        diagnostics=merge_block_diagnostics(results),
    )
    free_energies = [result.free_energy for result in results if result.free_energy is not None]
    return replace(
        posterior,
        free_energy=sum(free_energies) if len(free_energies) == len(results) else None,
        cues={label: _summarize_block(result) for label, result in zip(blocks, results, strict=True)},
    )


def build_target(bound: BoundModel) -> Target:
    """Return the posterior of `bound` as a function of the normal scores of its inferred parameters."""
    compute_statics = ScoreMap(bound).compute_statics if bound.priors else bound.compute_statics
    single = SinglePrecisionLikelihood.from_bound_model(bound)

    def compute_pointwise_log_likelihood(scores: Array) -> Array:
        # A draw from the far tails may overflow, which gives it the weight 0.
        with np.errstate(all="ignore"):
            statics = compute_statics(scores)
            if single is None:
                terms = bound.log_likelihood(statics)
            else:
                parameters = bound.evaluate_parameters(Latents(statics))
                terms = np.log(single.compute_pointwise_likelihood(parameters, statics))
        return np.broadcast_to(terms, (len(scores), len(bound.trials)))

    overhead_cells = SINGLE_PRECISION_OVERHEAD_CELLS if single else 0
    return Target.from_bound_model(
        bound, compute_pointwise_log_likelihood, call_overhead_cells=overhead_cells, **DENSITY_STEPS
    )


def _integrate_static_parameters(
    bound: BoundModel, options: InferenceOptions, rng: np.random.Generator
) -> BlockPosterior:
    target = build_target(bound)
    optima = []
    if bound.priors and variational.get_unsupported_reason(bound) is None:
        starts = list(draw_starts(target, VARIATIONAL_START_COUNT, rng))
        optima = variational.find_variational_optima(bound, starts)
    # Under a vague prior on the noise, a search from prior draws rarely reaches these modes.
    modes = [optimum.to_mode(bound) for optimum in optima]
    modes = [replace(mode, log_posterior=target.compute_log_posterior(mode.point[None])[0]) for mode in modes]
    sample = integrate_globally(target, options.accuracy, options.draws, rng, modes)
    return BlockPosterior(bound, sample, optima[0].free_energy if optima else None)


def _draw_latents(
    bound: BoundModel, sample: ImportanceSample, draw_count: int, rng: np.random.Generator
) -> Latents | None:
    if not draw_count:
        return None
    return Latents(bound.compute_statics(sample.scores[sample.resample_indices(draw_count, rng)]))


def _summarize_block(result: BlockPosterior) -> CueEvidence:
    records = [result.bound.static_parameters[name] for name in result.bound.priors]
    return CueEvidence(
        trials=int(result.bound.likelihood.scored.sum()),
        log_evidence=result.sample.log_evidence,
        error=result.sample.error,
        free_energy=result.free_energy,
        parameter_names={format_name(record.owner, record.levels[:-1]): record.name for record in records},
    )
