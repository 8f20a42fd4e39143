"""Gaussian approximations of the subjects' likelihoods, as in expectation propagation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.arrays import Array
from trialwise.priors import LOG_SQRT_TWO_PI

# In pooling coordinates. It gives a flat or convex log likelihood a finite mean and covariance.
MIN_SITE_PRECISION = 0.01


@dataclass(frozen=True, eq=False)
class Gaussian:
    """The function exp(`log_mass`) times the normal density with this `mean` and `covariance`."""

    mean: Array
    covariance: Array
    log_mass: float = 0.0

    @staticmethod
    def from_weighted_points(points: Array, weights: Array) -> Gaussian:
        """Return the moments of (draw, coordinate) `points` under `weights` that sum to 1."""
        mean = weights @ points
        return Gaussian(mean, (points - mean).T * weights @ (points - mean))

    @staticmethod
    def from_mixture(components: Sequence[Gaussian], weights: Array) -> Gaussian:
        """Return the moments of a mixture of `components`, with `weights` that sum to 1."""
        between = Gaussian.from_weighted_points(np.array([part.mean for part in components]), weights)
        return between.widen(np.tensordot(weights, [part.covariance for part in components], 1))

    @cached_property
    def root(self) -> Array:
        return np.linalg.cholesky(self.covariance)

    @cached_property
    def inverse_root(self) -> Array:
        return np.linalg.inv(self.root)

    @cached_property
    def precision(self) -> Array:
        return self.inverse_root.T @ self.inverse_root

    def whiten_points(self, points: Array) -> Array:
        return (points - self.mean) @ self.inverse_root.T

    def log_density(self, points: Array) -> Array:
        log_peak = self.log_mass - np.log(np.diag(self.root)).sum() - len(self.mean) * LOG_SQRT_TWO_PI
        return log_peak - 0.5 * np.square(self.whiten_points(points)).sum(axis=-1)

    def widen(self, covariance: Array) -> Gaussian:
        """Return the convolution with a centred normal distribution of this `covariance`."""
        return Gaussian(self.mean, self.covariance + covariance, self.log_mass)

    def multiply(self, other: Gaussian) -> Gaussian:
        overlap = self.widen(other.covariance)
        gain = self.covariance @ overlap.precision
        covariance = gain @ other.covariance
        return Gaussian(
            self.mean + gain @ (other.mean - self.mean),
            (covariance + covariance.T) / 2,
            other.log_mass + float(overlap.log_density(other.mean)),
        )

    def divide(self, divisor: Gaussian, min_precision: Array) -> Gaussian:
        """Return the quotient, with its precision raised to at least the matrix `min_precision`.

        Its product with `divisor` has the mean and the mass of this function in any case.
        """
        excess = self.root.T @ (self.precision - divisor.precision - min_precision) @ self.root
        eigenvalues, eigenvectors = np.linalg.eigh(excess)
        axes = self.inverse_root.T @ eigenvectors
        covariance = np.linalg.inv(axes * np.maximum(eigenvalues, 0) @ axes.T + min_precision)
        covariance = (covariance + covariance.T) / 2
        mean = self.mean + covariance @ divisor.precision @ (self.mean - divisor.mean)
        overlap = float(divisor.widen(covariance).log_density(mean))
        return Gaussian(mean, covariance, self.log_mass - overlap)

    def measure_shift(self, other: Gaussian) -> float:
        """Return the largest difference from `other` in a coordinate's mean, in SDs, or in its log SD."""
        sds, other_sds = np.sqrt(np.diag(self.covariance)), np.sqrt(np.diag(other.covariance))
        return float(max(np.abs((self.mean - other.mean) / sds).max(), np.abs(np.log(sds / other_sds)).max()))


def build_standard_normal(dimension: int) -> Gaussian:
    return Gaussian(np.zeros(dimension), np.eye(dimension))


def compute_quadratic_features(points: Array) -> Array:
    """Return the (draw, feature) constant, linear terms, and products in the order of `np.triu_indices`."""
    rows, columns = np.triu_indices(points.shape[1])
    return np.hstack([np.ones((len(points), 1)), points, points[:, rows] * points[:, columns]])
