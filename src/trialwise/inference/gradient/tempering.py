"""The evidence by waste-free sequential Monte Carlo (Dau and Chopin, 2022), from a mixture to the posterior.

Where the mixture fits, a run is plain importance sampling. Runs are independent given their mixture, so their
spread is the error, however slowly the chains within a run mix.
"""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import scipy
from scipy import special

from trialwise.arrays import Array
from trialwise.errors import ImpossibleDataError
from trialwise.inference.gradient.mixture import Component, SymmetricMixture, sum_terms
from trialwise.inference.gradient.moves import HamiltonianSampler
from trialwise.inference.gradient.refitting import AUTOCORRELATION_TIME, refit_mixture
from trialwise.inference.gradient.target import GradientTarget, Particles, Symmetry
from trialwise.inference.modes import Mode
from trialwise.inference.weights import compute_effective_sample_size, draw_systematic_indices

logger = logging.getLogger(__name__)

CHAIN_COUNT, CHAIN_LENGTH = 64, 8
MIN_EFFICIENCY = 0.4  # of the particles, at each step of the power
MAX_POWER_STEPS = 25
EXPLORATION_ROUNDS, EXPLORATION_CHAINS = 3, 128
# The Laplace masses of modes are rough, so exploration divides their logarithms by this.
MASS_TEMPERATURE = 4.0
RUNS_PER_ROUND = 4
# A posterior that takes many steps from the mixture may have parts that only further rounds reach.
MIN_ROUNDS, MIN_ROUNDS_PER_STEP = 2, 1.4
# The number of rounds at an accuracy of 1 nat. It grows as the accuracy shrinks, between these limits.
UNIT_ACCURACY_ROUNDS, ROUND_LIMITS = 2.4, (4, 64)
ERROR_FRACTION = 0.5  # of the accuracy
# Empirical: where runs need more steps than this, seeds differ by more than the runs of one seed do.
MAX_REGULAR_STEPS, TAIL_ERROR_PER_STEP = 2, 0.07
FULL_EFFORT_ACCURACY, MIN_EFFORT = 0.2, 0.5
MAX_FITTED_RUNS = 16
MIN_COMPONENT_MASS = 1e-3


@dataclass(frozen=True)
class TemperingRun:
    """Particles of the posterior. The mean of their weights estimates the evidence of one symmetric copy."""

    particles: Particles
    log_weights: Array
    step_count: int

    @property
    def log_evidence(self) -> float:
        return float(special.logsumexp(self.log_weights) - math.log(len(self.log_weights)))


@dataclass(frozen=True)
class TemperedSample:
    """The `particles` and `log_weights` of several runs, and two errors of their log evidence in nats.

    `error` is what the runs show. `tail_error` allows for parts of the posterior that none of them reached.
    """

    particles: Particles
    log_weights: Array
    error: float
    tail_error: float


def compute_effort(accuracy: float) -> float:
    """Return the fraction of the full number of starts, chains and rounds that `accuracy` needs."""
    return min(max(math.sqrt(FULL_EFFORT_ACCURACY / accuracy), MIN_EFFORT), 1.0)


def integrate_by_tempering(
    target: GradientTarget,
    symmetry: Symmetry,
    modes: list[Mode],
    accuracy: float,
    draws: int,
    rng: np.random.Generator,
) -> TemperedSample:
    """Return a weighted posterior whose mean weight is the evidence divided by `symmetry.size`.

    Rounds of runs alternate with refits of the mixture, which starts at `modes`. The earlier rounds only
    adapt. Later ones are added until the error meets `accuracy` and there are `draws` effective draws.
    """
    sampler, effort = HamiltonianSampler(target), compute_effort(accuracy)
    mixture = _explore_modes(sampler, symmetry, modes, round(effort * EXPLORATION_CHAINS), rng)
    runs: list[TemperingRun] = []
    for round_count in range(1, int(np.clip(UNIT_ACCURACY_ROUNDS / accuracy, *ROUND_LIMITS)) + 1):
        if runs:
            fitted = _merge_runs(runs[-MAX_FITTED_RUNS:])
            min_mass = MIN_COMPONENT_MASS if round_count > 2 else 0.0
            mixture = refit_mixture(mixture, target, fitted.particles, _balance_weights(runs), rng, min_mass)
        runs += [_run_tempering(sampler, mixture, rng) for _ in range(RUNS_PER_ROUND)]
        sample = _merge_runs(runs[RUNS_PER_ROUND * (round_count // 2) :])
        logger.info(
            "Tempering from %d components, step size %.2f: log evidences %s in %s steps, error %.2f",
            len(mixture.components),
            sampler.step_size,
            np.round([run.log_evidence for run in runs[-RUNS_PER_ROUND:]], 2),
            [run.step_count for run in runs[-RUNS_PER_ROUND:]],
            sample.error,
        )
        has_draws = compute_effective_sample_size(sample.log_weights) > AUTOCORRELATION_TIME * draws
        step_count = np.mean([run.step_count for run in runs[-RUNS_PER_ROUND:]])
        has_rounds = round_count >= max(MIN_ROUNDS, effort * MIN_ROUNDS_PER_STEP * step_count)
        if has_rounds and has_draws and sample.error < ERROR_FRACTION * accuracy:
            break
    return replace(sample, tail_error=sample.tail_error / effort**2)


def _explore_modes(
    sampler: HamiltonianSampler,
    symmetry: Symmetry,
    modes: list[Mode],
    chain_count: int,
    rng: np.random.Generator,
) -> SymmetricMixture:
    """Fit a mixture to chains that start at `modes`. Nothing is resampled, so no mode is lost by chance."""
    weights = special.softmax([mode.log_mass / MASS_TEMPERATURE for mode in modes]) + 1 / len(modes)
    components = [
        Component(weight, mode.point, mode.covariance, mode.covariance)
        for weight, mode in zip(weights, modes, strict=True)
    ]
    mixture = SymmetricMixture(components, symmetry)
    chains = sampler.target.evaluate(mixture.means[draw_systematic_indices(weights, chain_count, rng)])
    for round_index in range(EXPLORATION_ROUNDS + 1):
        states, _ = sampler.run_chains(mixture, chains, 1.0, CHAIN_LENGTH, rng)
        chains = states.take_rows(np.arange(-chain_count, 0))
        # The first states are still too near the modes.
        if round_index:
            mixture = refit_mixture(mixture, sampler.target, states, np.ones(len(states.scores)), rng)
    return mixture


def _run_tempering(
    sampler: HamiltonianSampler, mixture: SymmetricMixture, rng: np.random.Generator
) -> TemperingRun:
    labels = draw_systematic_indices(mixture.weights, CHAIN_COUNT * CHAIN_LENGTH, rng)
    particles = sampler.target.evaluate(mixture.draw(labels, rng))
    if np.isneginf(particles.log_likelihood).all():
        raise ImpossibleDataError
    log_mixture = sum_terms(mixture.compute_terms(particles.scores))
    power, log_evidence, step_count = 0.0, 0.0, 1
    while True:
        log_ratios = particles.log_likelihood - log_mixture
        increment = _find_increment(log_ratios, 1 - power) if step_count < MAX_POWER_STEPS else None
        if increment is None:
            return TemperingRun(particles, log_evidence + (1 - power) * log_ratios, step_count)
        power, step_count = power + increment, step_count + 1
        log_evidence += special.logsumexp(increment * log_ratios) - math.log(len(log_ratios))
        # States are stored transition by transition, and resampling is most even chain by chain.
        order = np.arange(len(log_ratios)).reshape(CHAIN_LENGTH, -1).T.ravel()
        starts = order[
            draw_systematic_indices(special.softmax(increment * log_ratios[order]), CHAIN_COUNT, rng)
        ]
        particles, log_mixture = sampler.run_chains(
            mixture, particles.take_rows(starts), power, CHAIN_LENGTH, rng
        )


def _find_increment(log_ratios: Array, remainder: float) -> float | None:
    """Return the increment of the power that leaves `MIN_EFFICIENCY`, or None if all the `remainder` does."""
    log_ratios = log_ratios[np.isfinite(log_ratios)]

    def compute_excess(increment: float) -> float:
        return compute_effective_sample_size(increment * log_ratios) - MIN_EFFICIENCY * len(log_ratios)

    return (
        None
        if compute_excess(remainder) >= 0
        else scipy.optimize.brentq(compute_excess, 0, remainder, rtol=0.01)
    )


def _balance_weights(runs: list[TemperingRun]) -> Array:
    """Return weights for a refit, in which a run's total is the square root of its evidence.

    One run with a high estimate has found something, but has too few draws to describe all the rest.
    """
    return special.softmax(
        np.concatenate([run.log_weights - run.log_evidence / 2 for run in runs[-MAX_FITTED_RUNS:]])
    )


def _merge_runs(runs: list[TemperingRun]) -> TemperedSample:
    """Pool `runs`. The error is the jackknife's, times the SD of a t distribution for so few runs."""
    estimates, count = np.array([run.log_evidence for run in runs]), len(runs)
    jackknife = [special.logsumexp(np.delete(estimates, index)) for index in range(count)]
    error = math.sqrt((count - 1) * np.var(jackknife) * (count - 1) / (count - 3))
    # Estimates that still rise with each refit are too low, by about as much as they last rose.
    earlier, later = (special.logsumexp(half) for half in np.split(estimates, 2))
    drift = math.sqrt(max(max(later - earlier, 0) ** 2 - (2 * error) ** 2, 0))
    particles = Particles.concatenate([run.particles for run in runs])
    excess_steps = max(np.mean([run.step_count for run in runs]) - MAX_REGULAR_STEPS, 0)
    log_weights = np.concatenate([run.log_weights for run in runs])
    return TemperedSample(
        particles, log_weights, math.hypot(error, drift), TAIL_ERROR_PER_STEP * excess_steps
    )
