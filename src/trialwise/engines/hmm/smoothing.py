"""The trajectories and joint draws of a hidden Markov model, from batches of its static parameters."""

import numpy as np

from trialwise.arrays import Array, split_draws
from trialwise.dynamics.core.expressions import Latents, TrialExpression
from trialwise.engines.hmm.kernels import sample_state_paths
from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
from trialwise.engines.hmm.state_expressions import evaluate_in_state
from trialwise.engines.options import InferenceOptions
from trialwise.engines.posterior_builder import build_stratified_trajectory
from trialwise.inference.correction import select_representative_draws
from trialwise.inference.importance import ImportanceSample
from trialwise.results.posterior import Trajectory

# The static draws fill this many (state, trial, draw) cells, but there are at least the second number.
SMOOTHING_CELLS, MIN_SMOOTHED_DRAWS = 300_000, 64


def smooth_states(
    likelihood: HiddenMarkovLikelihood,
    sample: ImportanceSample,
    options: InferenceOptions,
    rng: np.random.Generator,
) -> tuple[Latents, dict[str, Trajectory]]:
    """Return `options.draws` joint draws in random order, and the trajectories that depend on the states."""
    bound, state_count = likelihood.bound, likelihood.state_count
    (path_name,), trial_count = bound.latent_paths, len(bound.trials)
    max_count = max(SMOOTHING_CELLS // (state_count * trial_count), MIN_SMOOTHED_DRAWS) if bound.priors else 1
    indices = select_representative_draws(sample, min(max_count, options.draws), rng)
    # Each joint draw has one of those static draws, and a quantile level for its stratified states.
    sources = rng.permutation(options.draws) % len(indices)
    levels = (rng.permutation(options.draws) + 0.5) / options.draws
    expressions = {name: node for name, node in bound.reported_expressions.items() if node.latent_paths}
    moments = {name: np.zeros((4, trial_count)) for name in expressions}
    paths, stratified_paths = np.empty((2, options.draws, trial_count))
    for batch in split_draws(len(indices), state_count * trial_count):
        latents = Latents(bound.compute_statics(sample.scores[indices[batch]]))
        marginals = likelihood.compute_marginals(latents.statics, len(batch))
        rows = np.flatnonzero(np.isin(sources, batch))
        columns = sources[rows] - batch[0]
        weights = np.bincount(columns) / options.draws
        weighted = np.stack([marginals.predicted, marginals.filtered, marginals.smoothed]) * weights
        for name, expression in expressions.items():
            moments[name] += _compute_moments(expression, latents, weighted)
        for row, column in zip(rows, columns, strict=True):
            cumulative = np.cumsum(marginals.smoothed[:-1, :, column], axis=0)
            stratified_paths[row] = (cumulative < levels[row]).sum(axis=0)
        uniforms = rng.random((len(rows), trial_count))
        sample_state_paths(
            marginals.filtered, marginals.matrices, likelihood.transitions.indices, columns, uniforms
        )
        paths[rows] = uniforms
    statics = bound.compute_statics(sample.scores[indices[sources]])
    statics = {name: np.broadcast_to(values, options.draws).copy() for name, values in statics.items()}
    stratified = Latents(statics, {path_name: stratified_paths})
    trajectories = {
        name: build_stratified_trajectory(moments[name], expression.evaluate(stratified), options.levels)
        for name, expression in expressions.items()
    }
    return Latents(statics, {path_name: paths}), trajectories


def _compute_moments(expression: TrialExpression, latents: Latents, probabilities: Array) -> Array:
    """Return the (4, trial) predicted, filtered and smoothed means, and the smoothed second moment.

    `probabilities` is (3, state, trial, draw), times each draw's weight.
    """
    _, state_count, trial_count, draw_count = probabilities.shape
    moments = np.zeros((4, trial_count))
    for state in range(state_count):
        values = np.broadcast_to(evaluate_in_state(expression, latents, state).T, (trial_count, draw_count))
        moments[:3] += np.vecdot(probabilities[:, state], values)
        moments[3] += np.vecdot(probabilities[2, state] * values, values)
    return moments
