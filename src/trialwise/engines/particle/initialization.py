"""Preparation of the final integral: the static parameters' modes, a guided filter and its particle count."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.particle.expectation_propagation import (
    MIN_TRIAL_LOG_LIKELIHOOD,
    ExpectationPropagation,
)
from trialwise.engines.particle.filtering import ParticleFilter
from trialwise.engines.particle.noisy_optimization import GaussianApproximation, refit_gaussian_approximation
from trialwise.inference.adaptive_sampling import draw_sample
from trialwise.inference.mode_search import CONSTANTS_SEARCH, is_new_mode
from trialwise.inference.modes import Mode, compute_mode_weights, find_modes
from trialwise.inference.proposal import Proposal
from trialwise.inference.replicates import confirm_modes
from trialwise.inference.target import Target
from trialwise.models.binding import BoundModel

logger = logging.getLogger(__name__)

# The variance of one filter's log likelihood. A lower one wastes particles, and a higher one wastes draws.
TARGET_LOG_LIKELIHOOD_VARIANCE = 0.5
# An unbiased estimate whose logarithm has variance v is typically v / 2 too low. Averaging filters removes
# that only if their noise is log-normal, and rare paths make it more skewed. So all of it counts as error.
BIAS_PER_VARIANCE = 0.5
# Missed paths and sampling may each take this fraction of the accuracy; they add in squares.
ERROR_BUDGET_FRACTION = 0.7

# The search on the deterministic approximation. Tolerances are in nats and squared SDs per parameter.
DIFFERENCE_STEP = 1e-3
MAX_SEARCH_ROUNDS = 20
SWEEPS_PER_SEARCH_ROUND = 3
MODE_TOLERANCE = 0.03
MAX_CONVERGED_SHIFT = 0.1
REQUIRED_CONVERGED_ROUNDS = 2

# Relocation of a mode by small filters, which may be noisier than the final ones.
MAX_RELOCATIONS = 9
SWEEPS_PER_RELOCATION = 8
RELOCATION_VARIANCE = 4 * TARGET_LOG_LIKELIHOOD_VARIANCE
RELOCATION_PARTICLE_DIVISOR = 8

MAX_SECONDARY_MODES = 2
MODE_MASS_DRAW_COUNT = 16  # the filters that estimate one mode's mass
MAX_LOG_MASS_DEFICIT = 6.0  # nats below the main mode

# Calibration of the particle count, which leaves enough of the step limit for `MIN_FILTER_COUNT` filters.
MIN_PARTICLES = 128
MIN_FILTER_COUNT = 48
CALIBRATION_FILTER_COUNT = 8
TRIALS_PER_VARIANCE_BLOCK = 200
MAX_VARIANCE_BLOCKS = 8
# The variance is extrapolated to at most this multiple of the measured count; otherwise the count grows.
MAX_EXTRAPOLATION_FACTOR = 6
PARTICLE_GROWTH_FACTOR = 4


@dataclass(frozen=True)
class FilterSetup:
    """A filter that is guided at the `location` of one mode, and its variance at `particle_count`."""

    particle_filter: ParticleFilter
    location: GaussianApproximation
    particle_count: int
    log_likelihood_variance: float

    def build_proposal(self) -> Proposal:
        """Return a proposal for this mode alone."""
        return Proposal.from_location_and_scale(self.location.mean, self.location.covariance)


def prepare_sampling(
    bound: BoundModel, accuracy: float, max_steps: float, rng: np.random.Generator
) -> tuple[FilterSetup, Proposal, float]:
    """Return the filter of the main mode, a proposal that covers all modes, and the error of that search.

    `accuracy` and the error are in nats. `max_steps` limits the particle steps of the final integral.
    """
    approximation = ExpectationPropagation(bound, rng)
    setups = [_set_up_filter(approximation, np.zeros(len(bound.priors)), accuracy, max_steps, rng)]
    replicate_error = 0.0
    if bound.priors:
        target = _build_target(approximation)
        known_modes = find_modes(target, setups[0].location.mean[None], CONSTANTS_SEARCH.tolerance)
        modes, replicate_error = confirm_modes(target, known_modes, CONSTANTS_SEARCH, accuracy, rng)
        secondary_modes = [mode for mode in modes if _is_distinct_mode(mode.point, setups)]
        # An approximation is valid only near its mode, so each secondary mode needs a new one.
        for mode in secondary_modes[:MAX_SECONDARY_MODES]:
            setup = _set_up_filter(ExpectationPropagation(bound, rng), mode.point, accuracy, max_steps, rng)
            if _is_distinct_mode(setup.location.mean, setups):
                setups.append(setup)
                logger.info(
                    "Adding mode %d at the normal scores %s", len(setups), setup.location.mean.round(2)
                )
    if len(setups) == 1:
        return setups[0], setups[0].build_proposal(), replicate_error
    log_masses = np.array([_estimate_log_mass(setup, rng) for setup in setups])
    is_kept = log_masses >= log_masses.max() - MAX_LOG_MASS_DEFICIT
    logger.info("Keeping %d of the modes with the log masses %s", is_kept.sum(), log_masses.round(1))
    means = np.array([setup.location.mean for setup in setups])
    covariances = np.array([setup.location.covariance for setup in setups])
    proposal = Proposal(compute_mode_weights(log_masses[is_kept]), means[is_kept], covariances[is_kept])
    return setups[log_masses.argmax()], proposal, replicate_error


def _is_distinct_mode(point: Array, setups: list[FilterSetup]) -> bool:
    known_modes = [Mode(setup.location.mean, 0.0, setup.location.covariance) for setup in setups]
    return is_new_mode(Mode(point, 0.0, known_modes[0].covariance), known_modes)


def _estimate_log_mass(setup: FilterSetup, rng: np.random.Generator) -> float:
    target = Target.from_bound_model(
        setup.particle_filter.bound,
        lambda scores: setup.particle_filter.run(scores, setup.particle_count, rng).log_likelihood_terms,
    )
    return draw_sample(target, setup.build_proposal(), MODE_MASS_DRAW_COUNT, rng).log_evidence


def _estimate_log_likelihood(
    particle_filter: ParticleFilter, particle_count: int, rng: np.random.Generator, scores: Array
) -> Array:
    return particle_filter.run(scores, particle_count, rng).log_likelihood_terms.sum(axis=1)


def _build_target(approximation: ExpectationPropagation) -> Target:
    return Target.from_bound_model(
        approximation.bound, approximation.compute_pointwise_log_likelihood, difference_step=DIFFERENCE_STEP
    )


def _set_up_filter(
    approximation: ExpectationPropagation,
    start: Array,
    accuracy: float,
    max_steps: float,
    rng: np.random.Generator,
) -> FilterSetup:
    """Find the approximation's mode from the normal scores `start`, and relocate it with small filters."""
    bound = approximation.bound
    location = _find_approximate_mode(approximation, start)
    max_particles = int(max_steps / (MIN_FILTER_COUNT * len(bound.trials)))
    particle_filter = ParticleFilter(bound, approximation.build_guide(location.mean, accuracy))
    for relocation in range(1, MAX_RELOCATIONS + 1):
        if not bound.priors or location.is_converged:
            break
        particle_count, variance = _calibrate_particle_count(
            particle_filter,
            location.mean,
            RELOCATION_VARIANCE,
            max_particles // RELOCATION_PARTICLE_DIVISOR,
            rng,
        )
        estimate = partial(_estimate_log_likelihood, particle_filter, particle_count, rng)
        location = refit_gaussian_approximation(estimate, location, variance, rng)
        logger.info(
            "Relocation %d with %d particles: normal scores %s, converged: %s",
            relocation,
            particle_count,
            location.mean.round(2),
            location.is_converged,
        )
        approximation.sweep_until_converged(location.mean, SWEEPS_PER_RELOCATION)
        particle_filter = ParticleFilter(bound, approximation.build_guide(location.mean, accuracy))
    max_variance = min(TARGET_LOG_LIKELIHOOD_VARIANCE, ERROR_BUDGET_FRACTION * accuracy / BIAS_PER_VARIANCE)
    particle_count, variance = _calibrate_particle_count(
        particle_filter, location.mean, max_variance, max_particles, rng
    )
    logger.info("Using %d particles, for a log likelihood variance of %.2f", particle_count, variance)
    return FilterSetup(particle_filter, location, particle_count, variance)


def _find_approximate_mode(approximation: ExpectationPropagation, start: Array) -> GaussianApproximation:
    """Alternate between fitting the approximation and maximising it, until both have converged."""
    point = start
    covariance = np.eye(len(start))
    converged_rounds = 0
    for _ in range(MAX_SEARCH_ROUNDS):
        is_converged = approximation.sweep_until_converged(point, SWEEPS_PER_SEARCH_ROUND)
        modes = find_modes(_build_target(approximation), point[None], MODE_TOLERANCE) if len(point) else []
        for mode in modes:
            if mode.compute_squared_distance(point) > MAX_CONVERGED_SHIFT * len(point):
                is_converged = False
            point, covariance = mode.point, mode.covariance
        converged_rounds = converged_rounds + 1 if is_converged else 0
        if converged_rounds == REQUIRED_CONVERGED_ROUNDS:
            break
    return GaussianApproximation(point, covariance)


def _calibrate_particle_count(
    particle_filter: ParticleFilter,
    point: Array,
    target_variance: float,
    max_particles: int,
    rng: np.random.Generator,
) -> tuple[int, float]:
    """Return the particle count that reaches `target_variance` at `point`, and its expected variance."""
    max_particles = max(min(max_particles, particle_filter.max_particle_count), MIN_PARTICLES)
    scores = np.tile(point, (CALIBRATION_FILTER_COUNT, 1))
    particle_count = MIN_PARTICLES
    while True:
        variance = _estimate_total_variance(
            particle_filter.run(scores, particle_count, rng).log_likelihood_terms
        )
        required_count = int(
            np.clip(particle_count * variance / target_variance, particle_count, max_particles)
        )
        if required_count <= MAX_EXTRAPOLATION_FACTOR * particle_count:
            return required_count, variance * particle_count / required_count
        particle_count *= PARTICLE_GROWTH_FACTOR
        logger.info(
            "Raising the particle count to %d: the log likelihood variance was %.1f", particle_count, variance
        )


def _estimate_total_variance(terms: Array) -> float:
    """The variance of the sums of (filter, trial) `terms`, from blocks of trials with independent errors."""
    trial_count = terms.shape[1]
    block_count = min(trial_count // TRIALS_PER_VARIANCE_BLOCK + 1, MAX_VARIANCE_BLOCKS)
    block_starts = np.linspace(0, trial_count, block_count, endpoint=False, dtype=int)
    block_sums = np.add.reduceat(np.maximum(terms, MIN_TRIAL_LOG_LIKELIHOOD), block_starts, axis=1)
    return float(block_sums.var(axis=0, ddof=1).sum())
