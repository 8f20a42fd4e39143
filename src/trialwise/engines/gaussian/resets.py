"""Resets: a path's first value, and its redraws at changes of session.

A reset is a mixture of keeping the value and of drawing a new one. The Gaussian approximation replaces it by
one more autoregressive step, which expectation propagation fits to the trials on both sides.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.engines.gaussian.twisted_kernels import QUANTILE_SCORES, ResetDistributions
from trialwise.models.binding import BoundModel
from trialwise.priors import Prior

# Even a reset that is almost ruled out adds this fraction of the variance, so that it can be reassessed.
MIN_RESET_PROBABILITY = 1e-4
# A bimodal posterior can be wider than the cavity. The step then gets this fraction of its precision.
MIN_PRECISION_RATIO = 0.1
# The floor of a cavity's precisions, relative to those of a redrawn value.
MIN_CAVITY_PRECISION = 1e-6


@dataclass(frozen=True)
class Resets:
    """All resets of a model, ordered by their `trials`. `offsets` and `paths` are those of `Dynamics`."""

    trials: Array
    offsets: Array
    paths: Array
    distributions: ResetDistributions

    @staticmethod
    def from_bound_model(bound: BoundModel) -> Resets:
        latent_paths = bound.latent_paths.values()
        probabilities = np.column_stack([path.reset_probabilities for path in latent_paths]).astype(float)
        probabilities[0] = 1
        trials, paths = map(np.ascontiguousarray, np.nonzero(probabilities))
        sources = [path.space.start for path in latent_paths] + [path.space.landing for path in latent_paths]
        quantiles = np.array(
            [
                source.from_score(QUANTILE_SCORES)
                if isinstance(source, Prior)
                else np.full(len(QUANTILE_SCORES), source)
                for source in sources
            ],
            dtype=float,
        )
        weights = special.softmax(-0.5 * QUANTILE_SCORES**2)
        means = quantiles @ weights
        variances = np.square(quantiles - means[:, None]) @ weights * (np.ptp(quantiles, axis=1) > 0)
        source_indices = paths + len(latent_paths) * (trials > 0)
        distributions = ResetDistributions(
            probabilities[trials, paths], source_indices, quantiles, means, variances
        )
        return Resets(
            trials, np.searchsorted(trials, np.arange(len(probabilities) + 1)), paths, distributions
        )

    @property
    def source_moments(self) -> tuple[Array, Array]:
        """The (reset,) mean and variance of a redrawn value."""
        indices = self.distributions.source_indices
        return self.distributions.means[indices], self.distributions.variances[indices]

    @property
    def is_uncertain(self) -> Array:
        """The (reset,) mask of those that may keep the value."""
        return self.distributions.probabilities < 1

    def build_prior_steps(self) -> Array:
        """Return the (reset, 3) steps with the prior moments, for a path at its reset distribution."""
        mean, variance = self.source_moments
        persistence = 1 - self.distributions.probabilities
        return np.column_stack([persistence, (1 - persistence) * mean, (1 - persistence**2) * variance])

    def update_steps(self, steps: Array, moments: Array, damping: float) -> Array:
        """Return `steps` moved toward the posterior's, given the `moments` of `run_backward_pass`."""
        mask, updated = self.is_uncertain, steps.copy()
        if mask.any():
            mean, variance = (values[mask] for values in self.source_moments)
            step, cavity = self._standardize(steps, moments)
            step += damping * (_match_step(cavity, self.distributions.probabilities[mask]) - step)
            intercept = (1 - step[0]) * mean + np.sqrt(variance) * step[1]
            updated[mask] = np.column_stack([step[0], intercept, variance * step[2]])
        return updated

    def compute_log_scales(self, steps: Array, moments: Array) -> Array:
        """Return the (reset,) log likelihood with each exact reset, minus that with its step."""
        mask, log_scales = self.is_uncertain, np.zeros(len(steps))
        step, cavity = self._standardize(steps, moments)
        log_masses = cavity.compute_outcome_log_masses(self.distributions.probabilities[mask])
        log_scales[mask] = np.logaddexp(*log_masses) - cavity.compute_log_mass(*step)
        return log_scales

    def _standardize(self, steps: Array, moments: Array) -> tuple[Array, _Cavity]:
        """Return the (3, uncertain reset) steps and their cavity, in units that make a redraw N(0, 1)."""
        mask = self.is_uncertain
        mean, variance = (values[mask] for values in self.source_moments)
        sd = np.sqrt(variance)
        persistence, intercept, step_variance = steps[mask].T
        step = np.array([persistence, (intercept - (1 - persistence) * mean) / sd, step_variance / variance])
        before_mean, noise_mean, *second_moments = moments[mask].T
        means = np.column_stack([before_mean - mean, noise_mean]) / sd[:, None]
        return step, _compute_cavity(step, means, np.array(second_moments) / variance)


class _Cavity(NamedTuple):
    """The function exp(shift @ x - x @ precision @ x / 2) of x = (value before, value after) each reset."""

    precision: Array
    shift: Array

    def integrate_before(self, persistence: Array | float) -> tuple[Array, Array, Array]:
        """Return the precision, shift and log scale of after - `persistence` * before."""
        cross = self.precision[:, 0, 1] + persistence * self.precision[:, 1, 1]
        total = self.precision[:, 0, 0] + persistence * (self.precision[:, 0, 1] + cross)
        shift = self.shift[:, 0] + persistence * self.shift[:, 1]
        return (
            self.precision[:, 1, 1] - cross**2 / total,
            self.shift[:, 1] - cross * shift / total,
            0.5 * (shift**2 / total - np.log(total)),
        )

    def compute_log_mass(
        self, persistence: Array | float, intercept: Array | float, variance: Array | float
    ) -> Array:
        """Return the log integral against a step, up to a constant."""
        precision, shift, log_scale = self.integrate_before(persistence)
        slope, divisor = shift - precision * intercept, 1 + precision * variance
        return log_scale + 0.5 * (
            (shift + slope) * intercept + slope**2 * variance / divisor - np.log(divisor)
        )

    def compute_outcome_log_masses(self, probability: Array) -> tuple[Array, Array]:
        """Return the log masses of keeping and of redrawing the value, for resets of this `probability`."""
        kept, redrawn = self.compute_log_mass(1.0, 0.0, 0.0), self.compute_log_mass(0.0, 0.0, 1.0)
        return np.log1p(-probability) + kept, np.log(probability) + redrawn


def _compute_cavity(step: Array, means: Array, second_moments: Array) -> _Cavity:
    """Return the posterior of the values before and after, with the (3, reset) `step` divided out."""
    persistence, intercept, variance = step
    before_variance, noise_variance, covariance = second_moments
    before_variance = before_variance + MIN_CAVITY_PRECISION**2
    precision = np.array([[noise_variance, -covariance], [-covariance, before_variance]]).T
    precision /= (before_variance * noise_variance - covariance**2)[:, None, None]
    shift = np.matvec(precision, means)
    precision[:, 1, 1] -= 1 / variance
    # The noise is after - persistence * before - intercept.
    jacobian = np.tile(np.eye(2), (len(means), 1, 1))
    jacobian[:, 1, 0] = -persistence
    shift = np.vecmat(shift + precision[:, 1] * intercept[:, None], jacobian)
    eigenvalues, eigenvectors = np.linalg.eigh(jacobian.mT @ precision @ jacobian)
    return _Cavity(
        eigenvectors * np.maximum(eigenvalues, MIN_CAVITY_PRECISION)[:, None] @ eigenvectors.mT, shift
    )


def _match_step(cavity: _Cavity, probability: Array) -> Array:
    """Return the (3, reset) steps that reproduce the exact resets' effect on `cavity`."""
    kept_variance = 1 / cavity.precision.sum(axis=(1, 2))
    kept_mean = cavity.shift.sum(axis=1) * kept_variance
    redrawn_covariance = np.linalg.inv(cavity.precision + np.diag([0, 1]))
    redrawn_mean = np.matvec(redrawn_covariance, cavity.shift)
    kept_log_mass, redrawn_log_mass = cavity.compute_outcome_log_masses(probability)
    redrawn = np.maximum(special.expit(redrawn_log_mass - kept_log_mass), MIN_RESET_PROBABILITY)

    def compute_noise_moments(persistence: Array) -> tuple[Array, Array]:
        row = np.column_stack([-persistence, np.ones(len(persistence))])
        gap = np.vecdot(row, redrawn_mean) - (1 - persistence) * kept_mean
        variance = redrawn * np.vecdot(row, np.matvec(redrawn_covariance, row))
        variance += (1 - redrawn) * ((1 - persistence) ** 2 * kept_variance + redrawn * gap**2)
        return (1 - persistence) * kept_mean + redrawn * gap, variance

    # The step is the product of a site on the change, and of the reset distribution to the power `redrawn`.
    tilted = _Cavity(cavity.precision + redrawn[:, None, None] * np.diag([0, 1]), cavity.shift)
    cavity_precision = tilted.integrate_before(1.0)[0]
    change_precision = np.maximum(
        1 / compute_noise_moments(np.ones(len(redrawn)))[1] - cavity_precision,
        MIN_PRECISION_RATIO * (1 - redrawn) * cavity_precision,
    )
    variance = 1 / (change_precision + redrawn)
    persistence = change_precision * variance
    mean = compute_noise_moments(persistence)[0]
    cavity_precision, cavity_shift, _ = cavity.integrate_before(persistence)
    return np.array([persistence, mean + variance * (mean * cavity_precision - cavity_shift), variance])
