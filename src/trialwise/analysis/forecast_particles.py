"""Weighted particles that represent the posterior given the trials so far, for forecasts."""

import math
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import Latents
from trialwise.inference.weights import draw_systematic_indices
from trialwise.models.stepping import ParticleState, TrialStepper


@dataclass(frozen=True, eq=False)
class WeightedParticles:
    """A stepper's `state`, and (particle,) `weights` that sum to 1."""

    state: ParticleState
    weights: Array

    @staticmethod
    def from_posterior(
        stepper: TrialStepper, latents: Latents, weights: Array, prefix_length: int
    ) -> WeightedParticles:
        """Create one particle for each weighted draw in `latents`, given the first `prefix_length` trials."""
        distinct_values, draw_indices = np.unique(list(latents.statics.values()), axis=1, return_inverse=True)
        draws = Latents(dict(zip(latents.statics, distinct_values, strict=True)))
        state = stepper.initialize(draws, draw_indices.ravel(), prefix_length, latents.latent_paths)
        return WeightedParticles(state, weights / weights.sum())

    @property
    def effective_size(self) -> float:
        """The effective number of particles."""
        return 1 / float(self.weights @ self.weights)

    @property
    def static_effective_size(self) -> float:
        """The effective number of distinct draws of the static parameters."""
        return 1 / float(np.square(np.bincount(self.state.assignment.indices, self.weights)).sum())

    def resample(self, size: int, rng: np.random.Generator) -> WeightedParticles:
        """Return `size` particles of equal weight, by systematic resampling."""
        indices = draw_systematic_indices(self.weights, size, rng)
        return WeightedParticles(self.state.select_particles(indices), np.full(size, 1 / size))

    def condition_on_trial(self, stepper: TrialStepper) -> tuple[WeightedParticles, float]:
        """Weight by the likelihood of the predicted trial, and return its log predictive density too.

        The weights are unchanged if the trial is unscored, or has likelihood 0 for every particle.
        """
        trial_index = self.state.trial_index
        likelihood = stepper.bound.likelihood.select_trials(slice(trial_index, trial_index + 1))
        if not likelihood.scored[0]:
            return self, 0.0
        parameters = stepper.evaluate_per_particle(self.state, stepper.bound.parameters)
        with np.errstate(all="ignore"):
            terms = likelihood.compute_pointwise_log_likelihood(parameters, self.state.assignment.statics)
        log_likelihood = np.where(np.isnan(terms[:, 0]) | (self.weights == 0), -np.inf, terms[:, 0])
        log_scale = log_likelihood.max()
        if log_scale == -math.inf:
            return self, -math.inf
        weights = self.weights * np.exp(log_likelihood - log_scale)
        total = weights.sum()
        return WeightedParticles(self.state, weights / total), float(log_scale + np.log(total))
