"""A regression of the log posterior on the normal scores, which is far cheaper than the likelihood."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.proposal import Proposal, compute_logsumexp

# Features level off at this many SDs, so that the tails are those of the base density.
FEATURE_RANGE = 4.0
BUMP_CENTRES = (-3.0, -1.8, -0.6, 0.6, 1.8, 3.0)
MAX_BASE_DROP = 12.0  # nats
MAX_CUBIC_DIMENSION = 12
# The prior SDs of the coefficients, in nats.
BASE_SD, MODE_SD, LINEAR_SD, QUADRATIC_SD, CUBIC_SD, BUMP_SD = 1.0, 1.0, 0.8, 0.2, 0.02, 0.5
# The marginal likelihood selects the residual SD, in nats, and a factor on the coefficients' SDs.
RESIDUAL_SDS, PRIOR_FACTORS = (0.03, 0.1, 0.3, 1.0), (0.5, 1.0, 2.0)
# Points below the bulk of the posterior count less: the residual SD doubles at this many nats below it.
TAIL_SCALE = 2.5
MAX_DROP = 15.0  # nats below the bulk, at which values are clipped
MAX_EXTRAPOLATION = 0.5  # nats above the largest departure from the base density that was evaluated


@dataclass(frozen=True)
class FeatureMap:
    """Features of the departure from `base`: the modes' weights, a quadratic, skews and curved ridges."""

    base: Proposal

    @cached_property
    def _mean(self) -> Array:
        return self.base.weights @ self.base.means

    @cached_property
    def _covariance(self) -> Array:
        offsets = self.base.means - self._mean
        return np.tensordot(self.base.weights, self.base.scales + offsets[:, None] * offsets[..., None], 1)

    def compute_features(self, points: Array) -> tuple[Array, Array]:
        """Return the base's log density, and the (feature, point) values times their prior SDs."""
        dimension = points.shape[1]
        component_terms = self.base.compute_component_terms(points)
        log_density = compute_logsumexp(component_terms)
        offsets = (points - self._mean).T
        whitened = _saturate(np.linalg.inv(np.linalg.cholesky(self._covariance)) @ offsets)
        standardized = _saturate(offsets / np.sqrt(np.diag(self._covariance))[:, None])
        squares = np.square(standardized[: dimension if dimension <= MAX_CUBIC_DIMENSION else 0]) - 1
        peak = self.base.log_density(self.base.means).max()
        features = [
            BASE_SD * np.maximum(log_density - peak, -MAX_BASE_DROP)[None],
            MODE_SD * np.exp(component_terms - log_density),
            LINEAR_SD * whitened,
            *(QUADRATIC_SD * whitened[k] * whitened[k:] for k in range(dimension)),
            *(CUBIC_SD * square * whitened for square in squares),
            *(BUMP_SD * np.exp(-0.5 * np.square(standardized - centre)) for centre in BUMP_CENTRES),
        ]
        return log_density, np.concatenate(features, dtype=np.float32)


@dataclass(frozen=True)
class Surrogate:
    """The log density of `feature_map.base` plus a linear function of the features, up to `max_departure`."""

    feature_map: FeatureMap
    intercept: float
    coefficients: Array
    max_departure: float

    @staticmethod
    def fit(feature_map: FeatureMap, points: Array, log_posterior: Array) -> Surrogate:
        """Fit the (point,) `log_posterior` by Bayesian linear regression. It may contain -inf."""
        base_log_density, features = feature_map.compute_features(points)
        # Draws from a normal posterior lie about half a nat for each dimension below its mode.
        bulk = log_posterior.max() - points.shape[1] / 2
        values = np.maximum(log_posterior, bulk - MAX_DROP)
        precision_roots = 1 / (1 + np.square(np.maximum(bulk - values, 0) / TAIL_SCALE))
        residuals = values - base_log_density
        weights = np.square(precision_roots) / np.square(precision_roots).sum()
        feature_means, residual_mean = features @ weights, weights @ residuals
        design = (features.T - feature_means) * precision_roots[:, None]
        responses = (residuals - residual_mean) * precision_roots
        left, singular_values, right = np.linalg.svd(design, full_matrices=False)
        projections = left.T @ responses
        remainder, spare_count = responses @ responses - projections @ projections, len(left) - len(right)

        def compute_deviance(residual_sd: float, factor: float) -> float:
            variances = np.square(factor * singular_values) + residual_sd**2
            explained = np.sum(np.log(variances) + np.square(projections) / variances)
            return explained + (spare_count - 1) * np.log(residual_sd**2) + remainder / residual_sd**2

        candidates = [(residual_sd, factor) for residual_sd in RESIDUAL_SDS for factor in PRIOR_FACTORS]
        residual_sd, factor = min(candidates, key=lambda candidate: compute_deviance(*candidate))
        shrinkage = singular_values / (np.square(singular_values) + (residual_sd / factor) ** 2)
        coefficients = (shrinkage * projections) @ right
        intercept = float(residual_mean - feature_means @ coefficients)
        max_departure = float(np.max(log_posterior - base_log_density)) + MAX_EXTRAPOLATION
        return Surrogate(feature_map, intercept, coefficients, max_departure)

    def predict_log_posterior(self, points: Array) -> Array:
        base_log_density, features = self.feature_map.compute_features(points)
        departure = self.coefficients.astype(np.float32) @ features
        return base_log_density + np.minimum(self.intercept + departure, self.max_departure)


def _saturate(values: Array) -> Array:
    """Nearly the identity within half of `FEATURE_RANGE`, and constant beyond it."""
    return (values / np.sqrt(np.sqrt(1 + np.square(np.square(values / FEATURE_RANGE))))).astype(np.float32)
