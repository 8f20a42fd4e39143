"""A regression of the exact minus the approximate log likelihood on the static parameters."""

from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.importance import ImportanceSample

MAX_EXTRAPOLATION = 4.0  # posterior SDs, beyond which the prediction is held constant
SQUARE_SCALE = 0.15  # the prior SD of a square's coefficient, relative to that of a slope
MIN_NOISE_VARIANCE = 1e-6
# The candidates for the prior variance of a slope, relative to the variance of the residuals.
VARIANCE_RATIOS = np.geomspace(1e-4, 1e3, 15)


@dataclass(frozen=True)
class Discrepancy:
    """A function of the normal scores, with linear and square terms in (scores - `centre`) @ `whitening`."""

    centre: Array
    whitening: Array
    coefficients: Array

    @staticmethod
    def from_sample(sample: ImportanceSample) -> Discrepancy:
        """Return the function 0, in the coordinates that standardize `sample`."""
        centre = sample.weights @ sample.scores
        offsets = sample.scores - centre
        covariance = offsets.T * sample.weights @ offsets
        sds = np.sqrt(np.diag(covariance)) + 1e-12
        # The symmetric root keeps each coordinate closest to its own parameter.
        variances, axes = np.linalg.eigh(covariance / np.outer(sds, sds))
        whitening = axes / np.sqrt(np.maximum(variances, 1e-6)) @ axes.T / sds[:, None]
        return Discrepancy(centre, whitening, np.zeros(2 * len(centre)))

    def predict(self, scores: Array) -> Array:
        """Return the (draw,) discrepancy in nats, up to a constant."""
        return self._compute_features(scores) @ self.coefficients

    def fit(self, scores: Array, differences: Array, min_noise_variance: float) -> Discrepancy:
        """Fit the finite `differences` at `scores`. The ridge penalty maximizes the marginal likelihood."""
        is_finite = np.isfinite(differences)
        if is_finite.sum() < 3:
            return self
        features, differences = self._compute_features(scores[is_finite]), differences[is_finite]
        features, differences = features - features.mean(axis=0), differences - differences.mean()
        eigenvalues, basis = np.linalg.eigh(features @ features.T)
        rotated, inflations = differences @ basis, 1 + np.outer(VARIANCE_RATIOS, np.maximum(eigenvalues, 0))
        squares, freedom = (rotated**2 / inflations).sum(axis=1), len(differences) - 1
        noise = np.maximum(squares / freedom, max(min_noise_variance, MIN_NOISE_VARIANCE))
        best = np.argmin(squares / noise + freedom * np.log(noise) + np.log(inflations).sum(axis=1))
        return replace(
            self, coefficients=VARIANCE_RATIOS[best] * features.T @ basis @ (rotated / inflations[best])
        )

    def _compute_features(self, scores: Array) -> Array:
        standardized = np.clip((scores - self.centre) @ self.whitening, -MAX_EXTRAPOLATION, MAX_EXTRAPOLATION)
        return np.hstack([standardized, SQUARE_SCALE * standardized**2])
