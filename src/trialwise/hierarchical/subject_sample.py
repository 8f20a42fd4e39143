"""The points at which one subject's likelihood is known, and the Gaussian site that is fitted to them."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy import linalg, special

from trialwise.arrays import Array
from trialwise.hierarchical.coordinates import CoordinateSpace
from trialwise.hierarchical.gaussian_sites import (
    MIN_SITE_PRECISION,
    Gaussian,
    build_standard_normal,
    compute_quadratic_features,
)
from trialwise.inference.proposal import Proposal
from trialwise.inference.weights import compute_effective_sample_size
from trialwise.results.posterior import Posterior

# A batch keeps at least this many draws, and more until they hold the effective size that a site needs.
MIN_BATCH_SIZE = 512
MAX_BATCH_SIZE = 8192
MIN_EFFECTIVE_SIZE = 150
EFFECTIVE_DRAWS_PER_COEFFICIENT = 3
# The fraction of a batch, furthest from its centre, that does not shape its envelope.
TRIMMED_FRACTION = 0.02
# The prior SD of the change in a site's coefficients, in units of the subject's unpooled posterior.
COEFFICIENT_CHANGE_SD = 1.0
MAX_NEWTON_STEPS = 12
NEWTON_TOLERANCE = 1e-4
MAX_BACKTRACKS = 20
# The draws cover a site if they reproduce its mass within this many standard errors.
MAX_MASS_ERRORS = 3.0
MAX_LOG_MASS_RATIO = 0.7
# The likelihood's scale is at least this fraction of the single fit's covariance.
MIN_SINGLE_FIT_FRACTION = 0.05
# These components of an engine's error have the same sign for all subjects.
SYSTEMATIC_ERRORS = ("grid", "rare paths")


def count_required_draws(dimension: int) -> int:
    """Return the effective sample size that determines a site of this `dimension`."""
    return max(MIN_EFFECTIVE_SIZE, EFFECTIVE_DRAWS_PER_COEFFICIENT * dimension * (dimension + 3) // 2)


@dataclass(frozen=True, eq=False)
class LikelihoodBatch:
    """The importance sample of one fit, in pooling coordinates.

    Attributes
    ----------
    points : ndarray of shape (draw, coordinate)
    log_likelihood : ndarray of shape (draw,)
    log_intensity : ndarray of shape (draw,)
        The log of the number of draws times their proposal density.
    envelope : Proposal
        An approximation of that density, which can be evaluated at other batches' points.
    error, bias : float
        The errors of the log likelihood that are independent between subjects, and that have the same sign.
    """

    points: Array
    log_likelihood: Array
    log_intensity: Array
    envelope: Proposal
    error: float = 0.0
    bias: float = 0.0

    @staticmethod
    def from_posterior(posterior: Posterior, space: CoordinateSpace) -> LikelihoodBatch:
        """Return the first draws of `posterior`, which are a sample of their own."""
        sample = posterior.sample
        total_count = len(sample.log_likelihood)
        effective_size = 1 / np.square(sample.weights).sum()
        required_count = total_count * count_required_draws(len(space.scales)) / effective_size
        count = 2 ** math.ceil(math.log2(max(required_count, MIN_BATCH_SIZE)))
        count = min(count, total_count, MAX_BATCH_SIZE)
        values = {name: draws[:count] for name, draws in sample.values.items()}
        points = space.to_points(values)
        log_intensity = sample.log_proposal[:count] + space.compute_log_jacobian(values) + math.log(count)
        # A draw that rounds onto a bound has no coordinate.
        is_valid = np.isfinite(points).all(axis=1) & np.isfinite(log_intensity)
        errors = cast("dict[str, float]", posterior.diagnostics.get("errors", {}))
        bias = math.hypot(*(errors.get(name, 0.0) for name in SYSTEMATIC_ERRORS))
        # The sampling error is left out, since the site is a control variate for it.
        variance = posterior.error**2 - bias**2 - (1 / effective_size - 1 / total_count)
        return LikelihoodBatch(
            points[is_valid],
            np.nan_to_num(sample.log_likelihood[:count][is_valid], nan=-np.inf, neginf=-np.inf),
            log_intensity[is_valid],
            _fit_envelope(points[is_valid]),
            math.sqrt(max(variance, 0)),
            bias,
        )


def _fit_envelope(points: Array) -> Proposal:
    deviations = np.abs(points - np.median(points, axis=0))
    scales = np.median(deviations, axis=0) + 1e-12
    distances = (deviations / scales).max(axis=1)
    is_kept = distances <= np.quantile(distances, 1 - TRIMMED_FRACTION)
    moments = Gaussian.from_weighted_points(points, is_kept / is_kept.sum())
    return Proposal.from_location_and_scale(moments.mean, moments.covariance + 1e-8 * np.diag(scales**2))


class SubjectSample:
    """All draws of one subject's static parameters, and their site. A shallow copy is independent.

    Attributes
    ----------
    indices : ndarray
        The coordinates that this subject has. All other attributes are restricted to them.
    points : ndarray of shape (draw, coordinate)
    log_likelihood, log_volumes : ndarray of shape (draw,)
        The sum of exp(`log_volumes`) times a function at `points` estimates its integral.
    site : Gaussian
        The approximation of the likelihood.
    is_site_covered : bool
        Whether the draws integrate the site correctly, so that it can serve as a control variate. They do not
        if it spans the gap between two modes.
    effective_size : float
        Of the draws, under the last cavity distribution.
    """

    def __init__(self, indices: Array, batch: LikelihoodBatch) -> None:
        self.indices = indices
        self._batches: list[LikelihoodBatch] = []
        self.add_batch(batch)
        prior = build_standard_normal(len(indices))
        log_weights = self.log_likelihood + self.log_volumes + prior.log_density(self.points)
        self.reset_site(log_weights, prior, Gaussian(batch.envelope.means[0], batch.envelope.scales[0]))
        self._single_fit = self.site.multiply(prior)
        self.update_site(prior)

    @property
    def last_batch(self) -> LikelihoodBatch:
        return self._batches[-1]

    @property
    def unpooled_covariance(self) -> Array:
        """The scale of the likelihood: the harmonic mean of two estimates of the unpooled covariance.

        The single fit's is too wide if it has several modes, and the site's is in a tail of the likelihood.
        """
        precision = self._single_fit.precision + self.site.precision + np.eye(len(self.indices))
        return 2 * np.linalg.inv(precision) + MIN_SINGLE_FIT_FRACTION * self._single_fit.covariance

    def add_batch(self, batch: LikelihoodBatch) -> None:
        """Add draws. Each batch integrates the fraction of space that its envelope has (Veach, 1997)."""
        self._batches = [*self._batches, batch]
        self.points = np.concatenate([batch.points for batch in self._batches])
        self.log_likelihood = np.concatenate([batch.log_likelihood for batch in self._batches])
        sizes = [len(batch.points) for batch in self._batches]
        densities = [math.log(len(b.points)) + b.envelope.log_density(self.points) for b in self._batches]
        log_fractions = densities - np.logaddexp.reduce(densities, axis=0)
        own_fractions = log_fractions[np.repeat(np.arange(len(sizes)), sizes), np.arange(sum(sizes))]
        self.log_volumes = own_fractions - np.concatenate([batch.log_intensity for batch in self._batches])

    def update_site(self, cavity: Gaussian) -> None:
        """Make the product of the site and `cavity` match the moments of the likelihood's product with it."""
        log_base = self.log_volumes + cavity.log_density(self.points)
        log_weights = self.log_likelihood + log_base
        self.effective_size = compute_effective_sample_size(log_weights)
        if self.effective_size < len(self.indices) + 2:
            # So few draws would only distort the site, which stands until the subject is refitted.
            return
        if tilted := self._calibrate_site(cavity, log_base):
            self.site, self.is_site_covered = self._divide_by_cavity(tilted, cavity), True
        else:
            self.reset_site(log_weights, cavity, self.site.multiply(cavity))

    def reset_site(self, log_weights: Array, cavity: Gaussian, fallback: Gaussian) -> None:
        """Set the site from the moments of the weighted draws.

        The covariance of `fallback` keeps theirs regular if few of them are effective.
        """
        self.effective_size, self.is_site_covered = compute_effective_sample_size(log_weights), False
        moments = Gaussian.from_weighted_points(self.points, special.softmax(log_weights))
        weight = 1 / (1 + (self.effective_size / len(self.indices)) ** 2)
        covariance = (1 - weight) * moments.covariance + weight * fallback.covariance
        tilted = Gaussian(moments.mean, covariance, float(np.logaddexp.reduce(log_weights)))
        self.site = self._divide_by_cavity(tilted, cavity)

    def _divide_by_cavity(self, tilted: Gaussian, cavity: Gaussian) -> Gaussian:
        return tilted.divide(cavity, MIN_SITE_PRECISION * np.eye(len(self.indices)))

    def _calibrate_site(self, cavity: Gaussian, log_base: Array) -> Gaussian | None:
        """Return the Gaussian whose moments on the draws match the likelihood's, if the draws cover it.

        Both sides use the same draws, so the result has no sampling error if the likelihood is Gaussian.
        """
        previous = self.site.multiply(cavity)
        unpooled = Gaussian(previous.mean, self.unpooled_covariance)
        features = compute_quadratic_features(unpooled.whiten_points(self.points))
        exact, approximate = self.log_likelihood + log_base, self.site.log_density(self.points) + log_base
        exact_mass, approximate_mass = np.logaddexp.reduce(exact), np.logaddexp.reduce(approximate)
        coefficients, weights = _fit_log_linear_model(
            features, exact - exact_mass, approximate - approximate_mass, self.effective_size
        )
        dimension = len(self.indices)
        quadratic = np.zeros((dimension, dimension))
        quadratic[np.triu_indices(dimension)] = coefficients[1 + dimension :]
        basis = unpooled.inverse_root @ previous.root
        precision = np.eye(dimension) - basis.T @ (quadratic + quadratic.T) @ basis
        eigenvalues = np.linalg.eigvalsh(precision)
        if not eigenvalues[0] > 1e-8 * eigenvalues[-1]:
            return None
        covariance, slope = np.linalg.inv(precision), basis.T @ coefficients[1 : 1 + dimension]
        shift = covariance @ slope
        log_mass_ratio = (
            coefficients[0]
            + (slope @ shift - np.log(eigenvalues).sum()) / 2
            + (previous.log_mass - approximate_mass)
        )
        if abs(log_mass_ratio) > min(MAX_MASS_ERRORS * float(np.linalg.norm(weights)), MAX_LOG_MASS_RATIO):
            return None
        return Gaussian(
            previous.mean + previous.root @ shift,
            previous.root @ covariance @ previous.root.T,
            float(exact_mass + log_mass_ratio),
        )


def _fit_log_linear_model(
    features: Array, log_targets: Array, log_offsets: Array, effective_size: float
) -> tuple[Array, Array]:
    """Poisson regression of exp(`log_targets`), with a ridge penalty. Returns coefficients and fitted values.

    The penalty is proportional to the residual variance, so it only holds what noisy draws do not determine.
    """
    targets = np.exp(log_targets)
    residual_variance = np.square(np.sqrt(targets) - np.exp(log_offsets / 2)).sum() * 4
    penalties = np.full(
        features.shape[1], residual_variance / effective_size / COEFFICIENT_CHANGE_SD**2 + 1e-10
    )
    penalties[0] = 1e-10
    target_moments = targets @ features

    def compute_loss(coefficients: Array) -> tuple[float, Array]:
        with np.errstate(over="ignore"):
            fitted = np.exp(log_offsets + features @ coefficients)
            return fitted.sum() - target_moments @ coefficients + penalties @ coefficients**2 / 2, fitted

    coefficients = np.zeros(features.shape[1])
    loss, fitted = compute_loss(coefficients)
    for _ in range(MAX_NEWTON_STEPS):
        gradient = fitted @ features - target_moments + penalties * coefficients
        # Averaging with the targets bounds the step toward draws that the current fit gives no weight.
        weighted = features * np.sqrt((fitted + targets) / 2)[:, None]
        hessian = weighted.T @ weighted
        hessian[np.diag_indices_from(hessian)] += penalties + 1e-12 * np.diag(hessian)
        step = linalg.cho_solve(linalg.cho_factor(hessian, check_finite=False), gradient, check_finite=False)
        is_converged = gradient @ step < NEWTON_TOLERANCE
        for _ in range(MAX_BACKTRACKS):
            new_loss, new_fitted = compute_loss(coefficients - step)
            if new_loss <= loss:
                coefficients, loss, fitted = coefficients - step, new_loss, new_fitted
                break
            step /= 2
        if is_converged:
            break
    return coefficients, fitted
