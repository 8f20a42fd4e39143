"""Locating the static parameters' posterior from noisy estimates of the log likelihood."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.proposal import Proposal

# The maximum shift of the mean in one refit, in SDs, and the maximum factors by which a variance changes.
MAX_STEP_LENGTH = 4.0
MAX_VARIANCE_GROWTH = 4.0
MAX_VARIANCE_SHRINKAGE = 25.0
# A refit has converged if it changes the approximation by less than this, in squared SDs per parameter.
CONVERGENCE_TOLERANCE = 0.6
# The design: antithetic pairs of standard draws, clipped and then scaled.
PAIR_COUNT_RANGE = (16, 128)
MAX_DESIGN_SCORE = 2.5
DESIGN_SCALE = 1.3
# A point with likelihood 0 counts as twice the largest finite deficit plus this many nats.
IMPOSSIBLE_POINT_PENALTY = 10
# The quadratic's misfit: a constant variance, and an SD that is a fraction of the deficit below the peak.
MISFIT_VARIANCE = 0.05
RELATIVE_MISFIT_SD = 0.25
# The ridge penalties on linear, squared and cross terms, divided by the squared scale of the residuals.
LINEAR_PENALTY = 0.1
SQUARE_PENALTY = 1
CROSS_PENALTY = 4
MIN_RESIDUAL_SCALE = 0.3


@dataclass(frozen=True)
class GaussianApproximation:
    """A normal approximation to the posterior of the normal scores; converged once refits are small."""

    mean: Array
    covariance: Array
    is_converged: bool = False


def refit_gaussian_approximation(
    estimate_log_likelihood: Callable[[Array], Array],
    location: GaussianApproximation,
    noise_variance: float,
    rng: np.random.Generator,
) -> GaussianApproximation:
    """Fit a quadratic to the log posterior around `location`, and return the normal that it implies.

    `estimate_log_likelihood` maps (batch, prior) normal scores to (batch,) estimates with `noise_variance`.
    """
    dimension = len(location.mean)
    offsets = _draw_design(dimension, rng)
    factor = np.linalg.cholesky(location.covariance)
    scores = location.mean + offsets @ factor.T
    log_posterior = estimate_log_likelihood(scores) - 0.5 * np.square(scores).sum(axis=1)
    if not np.isfinite(log_posterior).any():
        return GaussianApproximation(location.mean, MAX_VARIANCE_GROWTH * location.covariance)
    gradient, precision = _fit_quadratic(offsets, log_posterior, noise_variance)
    curvatures, directions = np.linalg.eigh(precision)
    curvatures = np.maximum(curvatures, 1 / MAX_VARIANCE_GROWTH)
    step = directions @ (gradient @ directions / curvatures)
    curvatures = np.minimum(curvatures, MAX_VARIANCE_SHRINKAGE)
    step *= min(1, MAX_STEP_LENGTH / max(float(np.linalg.norm(step)), 1e-12))
    variances, principal_axes = np.linalg.eigh((factor @ directions / curvatures) @ (factor @ directions).T)
    # The prior has variance 1 in every direction, which caps the posterior's.
    covariance = principal_axes * np.minimum(variances, 1) @ principal_axes.T
    change = np.square(step @ directions) @ curvatures + np.square(np.log(curvatures)).sum() / 2
    return GaussianApproximation(
        location.mean + factor @ step, covariance, change < CONVERGENCE_TOLERANCE * dimension
    )


def _draw_design(dimension: int, rng: np.random.Generator) -> Array:
    """Return (point, dimension) whitened offsets, with about one antithetic pair for each coefficient."""
    coefficient_count = dimension * (dimension + 1) // 2 + dimension
    standard = Proposal.from_location_and_scale(np.zeros(dimension), np.eye(dimension))
    draws = standard.draw(int(np.clip(coefficient_count, *PAIR_COUNT_RANGE)), rng)
    offsets = DESIGN_SCALE * np.clip(draws, -MAX_DESIGN_SCORE, MAX_DESIGN_SCORE)
    return np.concatenate([offsets, -offsets])


def _fit_quadratic(offsets: Array, log_posterior: Array, noise_variance: float) -> tuple[Array, Array]:
    """Return the gradient and the negative Hessian at offset 0, by weighted ridge regression."""
    dimension = offsets.shape[1]
    rows, columns = np.triu_indices(dimension)
    is_possible = np.isfinite(log_posterior)
    deficits = log_posterior[is_possible].max() - log_posterior
    deficits[~is_possible] = 2 * deficits[is_possible].max() + IMPOSSIBLE_POINT_PENALTY
    # The response is the residual from the current approximation, so the penalty shrinks towards that.
    residuals = 0.5 * np.square(offsets).sum(axis=1) - deficits
    features = np.column_stack([np.ones(len(offsets)), offsets, offsets[:, rows] * offsets[:, columns]])
    # The tails are not quadratic, so points far below the peak have low weights.
    weighted = features.T / (noise_variance + MISFIT_VARIANCE + (RELATIVE_MISFIT_SD * deficits) ** 2)
    median_deviation = float(np.median(np.abs(residuals - np.median(residuals))))
    residual_scale = max(median_deviation / dimension**0.5, MIN_RESIDUAL_SCALE)
    quadratic_penalties = np.where(rows == columns, SQUARE_PENALTY, CROSS_PENALTY)
    penalties = np.concatenate([[0], np.full(dimension, LINEAR_PENALTY), quadratic_penalties])
    coefficients = np.linalg.solve(
        weighted @ features + np.diag(penalties / residual_scale**2), weighted @ residuals
    )
    quadratic = np.zeros((dimension, dimension))
    quadratic[rows, columns] = coefficients[1 + dimension :]
    return coefficients[1 : 1 + dimension], np.eye(dimension) - quadratic - quadratic.T
