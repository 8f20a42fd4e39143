"""Correcting an integral that used a cheap likelihood, from a few draws of an accurate one."""

import math
from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.importance import ImportanceSample
from trialwise.inference.weights import draw_systematic_indices, standardize_points

MAX_DIFFERENCE_SD, MAX_DIFFERENCE_SD_FOR_HEAVY_TAIL = 0.8, 0.3  # nats
CANDIDATE_COUNT = 64
RIDGE_PENALTY = 2.0
MAX_EXTRAPOLATION = 3.0  # posterior SDs, beyond which the linear correction is held constant


@dataclass(frozen=True)
class LikelihoodCorrection:
    """An importance sample whose likelihoods are corrected.

    Attributes
    ----------
    sample
        The corrected sample.
    difference_sd
        The posterior SD of the accurate log likelihood minus the cheap one, in nats.
    error
        The error that the correction leaves in the log evidence, in nats.
    """

    sample: ImportanceSample
    difference_sd: float
    error: float

    def is_within_tolerance(self, accuracy: float) -> bool:
        """Whether the cheap likelihood was close enough to have found the posterior."""
        has_light_tail = self.sample.tail_error < accuracy / 2
        max_sd = MAX_DIFFERENCE_SD if has_light_tail else MAX_DIFFERENCE_SD_FOR_HEAVY_TAIL
        return self.error < accuracy and self.difference_sd < max_sd


def select_representative_draws(sample: ImportanceSample, count: int, rng: np.random.Generator) -> Array:
    """Return the indices of `count` equally weighted draws.

    Of `CANDIDATE_COUNT` resamples, it is the one whose means and variances are closest to the posterior's.
    """
    standardized = standardize_points(sample.scores, sample.weights)
    orders = (rng.permutation(len(standardized)) for _ in range(CANDIDATE_COUNT))
    candidates = np.array(
        [order[draw_systematic_indices(sample.weights[order], count, rng)] for order in orders]
    )
    misfit = (
        standardized[candidates].mean(axis=1) ** 2
        + (np.square(standardized[candidates]).mean(axis=1) - 1) ** 2 / 2
    )
    return candidates[misfit.sum(axis=1).argmin()]


def correct_log_likelihood(
    sample: ImportanceSample, indices: Array, accurate_log_likelihood: Array
) -> LikelihoodCorrection:
    """Correct `sample`, given the `accurate_log_likelihood` of its draws at `indices`.

    A ridge regression on the static parameters predicts the difference for all other draws.
    """
    differences = accurate_log_likelihood - sample.log_likelihood[indices]
    mean_difference, standardized = (
        float(differences.mean()),
        standardize_points(sample.scores, sample.weights),
    )
    if len(indices) == 1:
        return LikelihoodCorrection(
            replace(sample, log_likelihood=sample.log_likelihood + mean_difference), 0.0, 0.0
        )
    features = np.clip(standardized, -MAX_EXTRAPOLATION, MAX_EXTRAPOLATION)
    features -= features[indices].mean(axis=0)
    design = features[indices]
    projection = np.linalg.solve(design.T @ design + RIDGE_PENALTY * np.eye(design.shape[1]), design.T)
    fitted = mean_difference + features @ (projection @ (differences - mean_difference))
    leverage = 1 / len(indices) + np.einsum("sd,ds->s", design, projection)
    loo_residuals = (differences - fitted[indices]) / (1 - leverage)
    # The evidence is multiplied by the mean of exp(difference), which exceeds exp(mean) by this much.
    residual_term = 0.5 * np.mean(loo_residuals * (differences - fitted[indices]))
    corrected = replace(sample, log_likelihood=sample.log_likelihood + fitted + residual_term)
    return LikelihoodCorrection(
        corrected, float(differences.std(ddof=1)), math.sqrt(np.mean(loo_residuals**2) / len(indices))
    )
