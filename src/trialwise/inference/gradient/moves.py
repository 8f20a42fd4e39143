"""Hamiltonian Monte Carlo on the geometric path from a mixture to the posterior.

Each transition first draws a component and a copy, and takes its mass matrix from that component. The force
treats the mixture as that component alone, and the acceptance step makes up for the difference.
"""

import math
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.gradient.mixture import SymmetricMixture, sum_terms
from trialwise.inference.gradient.target import GradientTarget, Particles

TARGET_ACCEPTANCE = 0.7
INITIAL_STEP_SIZE, MIN_STEP_SIZE, MAX_STEP_SIZE = 0.3, 0.02, 0.8
ADAPTATION_RATE = 1.5
TRAJECTORY_LENGTH = 1.5  # in SDs of the metric
MAX_LEAPFROG_STEPS = 8
# Each trajectory's step size is multiplied by a factor in this range, so that some enter narrow regions.
STEP_FACTORS = (0.5, 1.3)
# At the posterior, a component is drawn with its responsibility to this power, so that more trajectories
# may cross between components.
RESPONSIBILITY_POWER = 0.5


@dataclass
class HamiltonianSampler:
    """Markov chains for mixture^(1 - power) * posterior^power. The step size adapts between runs."""

    target: GradientTarget
    step_size: float = INITIAL_STEP_SIZE

    def run_chains(
        self,
        mixture: SymmetricMixture,
        current: Particles,
        power: float,
        length: int,
        rng: np.random.Generator,
    ) -> tuple[Particles, Array]:
        """Return `length` successive states of each chain in `current`, transition by transition.

        The second result is the log ratio of the mixture to the prior at each state.
        """
        exponent = 1 - (1 - RESPONSIBILITY_POWER) * power
        step_count = min(math.ceil(TRAJECTORY_LENGTH / self.step_size), MAX_LEAPFROG_STEPS)
        terms = mixture.compute_terms(current.scores)
        states, log_mixtures, acceptance = [current], [sum_terms(terms)], []

        def compute_log_joint(particles: Particles, momenta: Array, terms: Array, labels: Array) -> Array:
            log_selection = exponent * terms[np.arange(len(labels)), 0, labels] - sum_terms(exponent * terms)
            log_normal = -0.5 * (np.square(particles.scores) + np.square(momenta)).sum(axis=1)
            return (
                power * particles.log_likelihood + (1 - power) * sum_terms(terms) + log_selection + log_normal
            )

        for _ in range(length - 1):
            current, labels, moved = mixture.align_particles(self.target, current, exponent * terms, rng)
            terms[moved] = mixture.compute_terms(current.scores[moved])
            momenta = rng.standard_normal(current.scores.shape)
            step_sizes = self.step_size * rng.uniform(*STEP_FACTORS, (len(labels), 1))
            with np.errstate(invalid="ignore", over="ignore"):
                end, end_momenta = self._integrate(
                    mixture, labels, current, momenta, power, step_sizes, step_count
                )
                end_terms = mixture.compute_terms(end.scores)
                log_ratios = compute_log_joint(end, end_momenta, end_terms, labels)
                log_ratios -= compute_log_joint(current, momenta, terms, labels)
            is_accepted = -rng.standard_exponential(len(labels)) < log_ratios
            rows = np.arange(len(labels)) + len(labels) * is_accepted
            current = Particles.concatenate([current, end]).take_rows(rows)
            terms[is_accepted] = end_terms[is_accepted]
            states.append(current)
            log_mixtures.append(sum_terms(terms))
            acceptance.append(is_accepted.mean())
        factor = math.exp(ADAPTATION_RATE * (np.mean(acceptance) - TARGET_ACCEPTANCE))
        self.step_size = min(max(self.step_size * factor, MIN_STEP_SIZE), MAX_STEP_SIZE)
        return Particles.concatenate(states), np.concatenate(log_mixtures)

    def _integrate(
        self,
        mixture: SymmetricMixture,
        labels: Array,
        particles: Particles,
        momenta: Array,
        power: float,
        step_sizes: Array,
        step_count: int,
    ) -> tuple[Particles, Array]:
        """Return the ends of leapfrog trajectories. One that leaves the support ends with likelihood 0."""
        roots, precisions = mixture.metric_roots[labels], mixture.precisions[labels]
        means, freedom = mixture.means[labels], mixture.degrees_of_freedom

        def compute_force(particles: Particles) -> Array:
            pull = np.matvec(precisions, means - particles.scores)
            distances = np.vecdot(pull, means - particles.scores)[:, None]
            pull *= (freedom + means.shape[1]) / (freedom + distances)
            return np.vecmat(power * particles.posterior_gradient + (1 - power) * pull, roots)

        has_diverged, force = np.zeros(len(labels), dtype=bool), compute_force(particles)
        for _ in range(step_count):
            momenta = momenta + step_sizes / 2 * force
            particles = self.target.evaluate(particles.scores + step_sizes * np.matvec(roots, momenta))
            force = compute_force(particles)
            momenta = momenta + step_sizes / 2 * force
            has_diverged |= np.isneginf(particles.log_likelihood)
        particles.log_likelihood[has_diverged] = -np.inf
        return particles, momenta
