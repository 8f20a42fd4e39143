"""The particle filter, run for several draws of the static parameters at once.

Each draw has a group of particles, and groups are weighted and resampled separately.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.particle import kernels
from trialwise.engines.particle.guide import EMPTY_GUIDE, Guide
from trialwise.inference.weights import draw_systematic_indices
from trialwise.models.binding import BoundModel
from trialwise.models.stepping import (
    ParticleState,
    TrialHandler,
    TrialStepper,
    get_path_dependent_learners,
    run_trials,
)

# Groups are filtered together up to this many particles, which amortises Python's overhead per trial.
MAX_BATCH_PARTICLES = 8192
MAX_HISTORY_BYTES = 2**30
MAX_GUIDE_BYTES = 2**28
BACKWARD_CANDIDATE_COUNT = 16
# The SD of the jitter in a filter that reports means, as a fraction of the particles' SD.
JITTER_SCALE = 0.25
# Square roots of primes are rationally independent, so their multiples modulo 1 are jointly equidistributed.
_LATTICE_STRIDES = np.sqrt([2, 3, 5, 7, 11, 13, 19, 23, 29, 31, 41, 43, 47]) % 1


@dataclass(frozen=True)
class ParticleFilterResult:
    """The results of one filter for each draw of the static parameters.

    Attributes
    ----------
    log_likelihood_terms
        (group, trial). The exponential of a row's sum is an unbiased estimate of the likelihood. Without a
        guide, each term is log p(trial | earlier trials).
    paths
        For each latent path, (group, draw, trial) draws from the smoothing distribution.
    means
        For each reported expression that depends on a path, its (group, predicted or filtered, trial) means.
    """

    log_likelihood_terms: Array
    paths: dict[str, Array]
    means: dict[str, Array]

    @staticmethod
    def concatenate_results(runs: list[ParticleFilterResult]) -> ParticleFilterResult:
        """Join the groups of several `runs`."""
        return ParticleFilterResult(
            np.concatenate([run.log_likelihood_terms for run in runs]),
            {name: np.concatenate([run.paths[name] for run in runs]) for name in runs[0].paths},
            {name: np.concatenate([run.means[name] for run in runs]) for name in runs[0].means},
        )


class ParticleFilter:
    """A filter that samples the paths in `guide` from it, and the others from their transitions."""

    def __init__(self, bound: BoundModel, guide: Guide = EMPTY_GUIDE) -> None:
        self.bound = bound
        self.guide = guide
        self.unguided_paths = [name for name in bound.latent_paths if name not in guide.nodes]
        self.trial_likelihoods = [
            bound.likelihood.select_trials(slice(index, index + 1)) if is_scored else None
            for index, is_scored in enumerate(bound.likelihood.scored)
        ]

    @property
    def max_particle_count(self) -> int:
        """The number of particles whose histories fit in `MAX_HISTORY_BYTES`."""
        bytes_per_trial = 8 + 2 * len(self.guide.nodes) + 8 * len(self.unguided_paths)
        return MAX_HISTORY_BYTES // (bytes_per_trial * len(self.trial_likelihoods))

    def run(
        self,
        scores: Array,
        particle_count: int,
        rng: np.random.Generator,
        *,
        draw_count: int = 0,
        compute_means: bool = False,
    ) -> ParticleFilterResult:
        """Run one filter for each draw of the static parameters.

        Parameters
        ----------
        scores
            (group, prior) normal scores of the static parameters.
        particle_count
            The number of particles in each group.
        rng
            The random number generator.
        draw_count
            The number of smoothed paths to draw from each group.
        compute_means
            Whether to compute predicted and filtered means, which are valid only without a guide. It enables
            jitter, which biases the likelihood slightly.
        """
        guide_bytes = sum(sites.nbytes for sites in self.guide.sites.values())
        max_groups = min(MAX_BATCH_PARTICLES, self.max_particle_count) // particle_count
        max_groups = min(max_groups, MAX_GUIDE_BYTES // (guide_bytes + 1))
        batches = np.array_split(scores, math.ceil(len(scores) / max(max_groups, 1)))
        return ParticleFilterResult.concatenate_results(
            [
                _FilterRun(self, batch, particle_count, rng, draw_count, compute_means).run()
                for batch in batches
            ]
        )


class _FilterRun(TrialHandler):
    """One pass over the trials, for one batch of groups."""

    def __init__(
        self,
        particle_filter: ParticleFilter,
        scores: Array,
        particle_count: int,
        rng: np.random.Generator,
        draw_count: int,
        compute_means: bool,
    ) -> None:
        bound, guide = particle_filter.bound, particle_filter.guide
        group_count, trial_count = len(scores), len(bound.trials)
        self._filter = particle_filter
        self._rng = rng
        self._draw_count = draw_count
        self._computes_means = compute_means
        self._statics = bound.compute_statics(scores)
        self._stepper = TrialStepper(bound, get_path_dependent_learners(bound), reports_outputs=compute_means)
        self._chains, self._guide_log_likelihood = guide.build_chains(bound, self._statics, group_count)
        self._log_mixture_weights, self._log_mixture_floors = (
            np.broadcast_to(coefficients, (group_count, trial_count)).T.copy()
            for coefficients in bound.likelihood.mixture.compute_coefficients(self._statics)
        )
        self._weights = np.full((group_count, particle_count), 1 / particle_count)
        self._parents = np.arange(self._weights.size, dtype=np.int32)
        # Without draws, only the node indices of the current and the previous trial are needed.
        self._history = _ParticleHistory(
            trial_count if draw_count else 2, self._weights.shape, particle_filter
        )
        self._terms = np.empty((group_count, trial_count))
        self._averaged_expressions = {
            name: expression
            for name, expression in bound.reported_expressions.items()
            if compute_means and expression.latent_paths
        }
        self._means = {name: np.empty((group_count, 2, trial_count)) for name in self._averaged_expressions}
        shifts = rng.random((trial_count, len(guide.nodes)))
        strides = rng.permuted(np.resize(_LATTICE_STRIDES, shifts.shape), axis=1)
        self._lattices = np.stack([shifts, strides], axis=2)

    def run(self) -> ParticleFilterResult:
        group_count, particle_count = self._weights.shape
        state = self._stepper.initialize(
            Latents(self._statics), np.arange(group_count).repeat(particle_count)
        )
        run_trials(self._stepper, self, state, self._terms.shape[1], self._rng)
        self._terms[:, 0] += self._guide_log_likelihood
        return ParticleFilterResult(self._terms, self._draw_paths() if self._draw_count else {}, self._means)

    def propose_paths(self, trial_index: int) -> Arrays:
        node_indices = self._history.node_indices
        values = kernels.propagate_particles(
            self._chains,
            trial_index,
            node_indices[(trial_index - 1) % len(node_indices)],
            self._parents,
            self._lattices[trial_index],
            node_indices[trial_index % len(node_indices)],
            self._weights,
        )
        return dict(zip(self._filter.guide.nodes, values, strict=True))

    def observe_trial(self, state: ParticleState) -> None:
        trial_index, weights = state.trial_index, self._weights
        log_likelihood = np.zeros((weights.size, 1))
        likelihood = self._filter.trial_likelihoods[trial_index]
        if likelihood is not None:
            parameters = self._stepper.evaluate(state, self._filter.bound.parameters)
            log_likelihood += likelihood.compute_non_lapse_log_likelihood(parameters)
        predicted_weights = weights.copy() if self._computes_means else weights
        self._terms[:, trial_index] = kernels.update_weights(
            weights,
            log_likelihood.reshape(weights.shape),
            self._log_mixture_weights[trial_index],
            self._log_mixture_floors[trial_index],
        )
        if self._computes_means:
            stacked_weights = np.stack([predicted_weights, weights], axis=1)
            for name, values in self._stepper.evaluate(state, self._averaged_expressions).items():
                means = stacked_weights @ values.reshape(*weights.shape, 1)
                self._means[name][:, :, trial_index] = means[..., 0]
        if self._draw_count:
            self._history.record_trial(state, weights, self._parents)

    def finish_trial(self, state: ParticleState) -> ParticleState:
        uniforms = self._rng.random(len(self._weights))
        if not kernels.resample_particles(self._weights, uniforms, self._parents):
            return state
        # `propose_paths` reads the parents of guided paths from the history, so they need no copying.
        unguided_values = {name: state.path_values[name] for name in self._filter.unguided_paths}
        state = replace(state, path_values=unguided_values, learner_outputs={})
        state = state.select_particles(self._parents, within_draws=True)
        if self._computes_means:
            self._jitter_particles(state.path_values)
        return state

    def _jitter_particles(self, path_values: Arrays) -> None:
        """Jitter the groups just resampled, in place, preserving their means and covariances.

        Copies of a slow path stay nearly equal, so a filter could not otherwise leave a wrong region.
        """
        spaces = {name: self._filter.bound.latent_paths[name].space for name in path_values}
        spaces = {name: space for name, space in spaces.items() if not space.state_count}
        parents = self._parents.reshape(self._weights.shape)
        is_resampled = (parents[:, 1:] == parents[:, :-1]).any(axis=1)
        if not spaces or not is_resampled.any():
            return
        values = np.stack([path_values[name].reshape(parents.shape)[is_resampled] for name in spaces], axis=1)
        mean = values.mean(axis=2, keepdims=True)
        values -= mean
        variances, directions = np.linalg.eigh(values @ values.mT / parents.shape[1])
        factor = directions * np.sqrt(np.maximum(variances, 0))[:, None]
        noise = factor @ self._rng.standard_normal(values.shape)
        values = mean + np.sqrt(1 - JITTER_SCALE**2) * values + JITTER_SCALE * noise
        for index, (name, space) in enumerate(spaces.items()):
            path_values[name].reshape(parents.shape)[is_resampled] = np.clip(values[:, index], *space.bounds)

    def _draw_paths(self) -> dict[str, Array]:
        history, rng = self._history, self._rng
        trial_count, group_count, particle_count = history.weights.shape
        final_particles = [
            group * particle_count + rng.permutation(draw_systematic_indices(weights, self._draw_count, rng))
            for group, weights in enumerate(history.weights[-1])
        ]
        # Backward simulation needs transition probabilities, and the paths as the only memory of the past.
        traces_ancestors = self._filter.unguided_paths or self._stepper.learners
        particle_indices = kernels.sample_ancestral_paths(
            self._chains,
            history.node_indices,
            history.weights,
            history.parents,
            np.concatenate(final_particles),
            1 if traces_ancestors else BACKWARD_CANDIDATE_COUNT,
            rng,
        )
        selection = np.arange(trial_count)[:, None], particle_indices
        paths = {name: values[selection] for name, values in history.unguided_values.items()}
        for index, (name, nodes) in enumerate(self._filter.guide.nodes.items()):
            paths[name] = nodes.values[history.node_indices[..., index][selection]]
        shape = (group_count, self._draw_count, trial_count)
        return {name: path.T.reshape(shape).astype(np.float32) for name, path in paths.items()}


class _ParticleHistory:
    """Every trial's particles before resampling, and the index of each one's parent on the previous trial."""

    def __init__(self, trial_count: int, shape: tuple[int, ...], particle_filter: ParticleFilter) -> None:
        size = math.prod(shape)
        self.node_indices = np.zeros((trial_count, size, len(particle_filter.guide.nodes)), np.uint16)
        self.weights = np.empty((trial_count, *shape), np.float32)
        self.parents = np.empty((trial_count, size), np.int32)
        self.unguided_values = {
            name: np.empty((trial_count, size), np.float32) for name in particle_filter.unguided_paths
        }

    def record_trial(self, state: ParticleState, weights: Array, parents: Array) -> None:
        self.weights[state.trial_index] = weights
        self.parents[state.trial_index] = parents
        for name, values in self.unguided_values.items():
            values[state.trial_index] = state.path_values[name]
