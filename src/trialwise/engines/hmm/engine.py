"""The engine for models whose only latent path is a chain of hidden states.

The forward recursion sums over the states exactly. A few ordered states are integrated like any other cheap
likelihood. Exchangeable states, and models with many static parameters, use the gradient as well.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from trialwise.dynamics.transitions.markov_chain import DiscreteKernel, MarkovChain
from trialwise.engines.costs import estimate_path_model_seconds
from trialwise.engines.hmm.labels import check_distinct_states, relabel_draws
from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
from trialwise.engines.hmm.permutations import StatePermutations
from trialwise.engines.hmm.search import search_modes
from trialwise.engines.hmm.smoothing import smooth_states
from trialwise.engines.options import InferenceOptions
from trialwise.engines.posterior_builder import assemble_posterior
from trialwise.inference.gradient.target import GradientTarget
from trialwise.inference.gradient.tempering import compute_effort, integrate_by_tempering
from trialwise.inference.importance import ImportanceSample, count_predictive_draws, evaluate_draws
from trialwise.inference.replicates import integrate_globally
from trialwise.inference.score_map import draw_probe_scores
from trialwise.inference.target import Target
from trialwise.models.binding import BoundModel
from trialwise.priors import normal_log_density
from trialwise.results.posterior import Posterior

# Importance sampling without gradients is the faster method up to this many static parameters.
MAX_GRADIENT_FREE_PARAMETERS = 12
# Empirical CPU seconds of tempering, for each static parameter.
_SECONDS_PER_PARAMETER, _SECONDS_PER_PARAMETER_AND_TRIAL = 0.1, 5e-5


class _Integral(NamedTuple):
    """A `sample` of one of `copy_count` equal copies of the posterior, and the `errors` of its evidence."""

    sample: ImportanceSample
    copy_count: int
    errors: dict[str, float]


def get_unsupported_reason(bound: BoundModel) -> str | None:
    """Return why this engine cannot fit `bound`, or None if it can."""
    paths = list(bound.latent_paths.values())
    if len(paths) != 1 or not isinstance(paths[0].transition, DiscreteKernel):
        return "it needs one chain of hidden states, and no other random path"
    if any(expression.has_memory for expression in bound.reported_expressions.values()):
        return "a path feeds a learner"
    return None


def estimate_cpu_seconds(bound: BoundModel) -> float:
    """Return the approximate CPU time of `infer_posterior` at the default options."""
    if len(bound.priors) <= MAX_GRADIENT_FREE_PARAMETERS:
        return estimate_path_model_seconds(bound)
    return len(bound.priors) * (_SECONDS_PER_PARAMETER + _SECONDS_PER_PARAMETER_AND_TRIAL * len(bound.trials))


def infer_posterior(
    bound: BoundModel, options: InferenceOptions, rng: np.random.Generator, name: str = "hmm"
) -> Posterior:
    """Return the joint posterior and the evidence, reported as those of the engine `name`."""
    likelihood = HiddenMarkovLikelihood(bound)
    target = likelihood.build_target()
    if not _needs_gradient(likelihood):
        sample = integrate_globally(target, options.accuracy, options.draws, rng)
        integral = _Integral(sample, 1, sample.error_components)
    else:
        integral = _integrate_with_gradient(likelihood, target, options, rng)
    sample, latents, trajectories = integral.sample, None, None
    if options.draws:
        latents, trajectories = smooth_states(likelihood, sample, options, rng)
    diagnostics = {
        "errors": integral.errors,
        "label_permutations": integral.copy_count,
        "transition_matrix": _compute_mean_transition_matrix(likelihood, sample),
    }
    error = math.hypot(*integral.errors.values())
    posterior = assemble_posterior(
        name, bound, sample, latents, options, error=error, exact=trajectories, diagnostics=diagnostics
    )
    flags = check_distinct_states(bound, sample.scores, sample.weights) if integral.copy_count > 1 else ()
    log_evidence = sample.log_evidence + math.log(integral.copy_count)
    return replace(posterior, log_evidence=log_evidence, flags=tuple(flags))


def _needs_gradient(likelihood: HiddenMarkovLikelihood) -> bool:
    """Whether there are many static parameters, or renumbering the states may copy a mode."""
    dimension = len(likelihood.bound.priors)
    if not 0 < dimension <= MAX_GRADIENT_FREE_PARAMETERS:
        return dimension > 0
    permutations = StatePermutations.from_likelihood(likelihood)
    # A directional chain has at most two numberings, which any search finds, but equal ones need relabelling.
    if not isinstance(likelihood.transitions.kernel, MarkovChain):
        permutations = permutations.select_symmetries(likelihood, draw_probe_scores(dimension))
    return permutations.size > 1


def _integrate_with_gradient(
    likelihood: HiddenMarkovLikelihood, target: Target, options: InferenceOptions, rng: np.random.Generator
) -> _Integral:
    gradient_target = GradientTarget(likelihood.compute_gradient)
    modes, symmetry, omitted_log_mass = search_modes(
        likelihood, gradient_target, compute_effort(options.accuracy), rng
    )
    tempered = integrate_by_tempering(gradient_target, symmetry, modes, options.accuracy, options.draws, rng)
    # The first draws must be a sample of their own. Impossible draws are omitted, and still counted.
    rows = rng.permutation(np.flatnonzero(np.isfinite(tempered.log_weights)))
    log_weights = tempered.log_weights[rows] + math.log(len(rows) / len(tempered.log_weights))
    scores, log_likelihood, _ = tempered.particles.take_rows(rows)
    scores = relabel_draws(likelihood.bound, symmetry, scores, special.softmax(log_weights))
    log_proposal = normal_log_density(scores).sum(axis=1) + log_likelihood - log_weights
    first = slice(count_predictive_draws(target.trial_count))
    predictive = evaluate_draws(target, scores[first], log_proposal[first]).predictive
    sample = ImportanceSample(scores, log_proposal, log_likelihood, predictive)
    errors = {"sampling": tempered.error, "tail": float(tempered.tail_error), "modes": omitted_log_mass}
    return _Integral(sample, symmetry.size, errors)


def _compute_mean_transition_matrix(
    likelihood: HiddenMarkovLikelihood, sample: ImportanceSample
) -> list[list[float]]:
    """Return the posterior mean of one step's (from, to) probabilities, at the covariates' means."""
    statics = likelihood.bound.compute_statics(sample.scores)
    matrices = np.exp(likelihood.transitions.compute_coefficients(statics, len(sample.scores))[0])
    return (matrices @ sample.weights).tolist()
