"""Adding missed trials to a Gaussian posterior of the responses, by Laplace's method.

A missed trial has no residual, so the variational updates leave it out. The posterior then moves to the mode
of the whole likelihood, and the curvature of the missed trials' terms adds to its precision.
"""

import numpy as np
import scipy

from trialwise.arrays import Array
from trialwise.models.binding import BoundModel

# Finite-difference steps, in SDs of the posterior given the responses alone.
GRADIENT_STEP = 1e-4
CURVATURE_STEP = 0.05
GRADIENT_TOLERANCE = 0.01
# The missed trials' terms may be convex. No precision is reduced below this fraction of its value.
MIN_PRECISION = 0.25
MIN_LOG_LIKELIHOOD = -1e10


def add_missed_trials(bound: BoundModel, mean: Array, covariance: Array) -> tuple[Array, Array, float]:
    """Update a Gaussian over all normal scores, in which the omission rates still have their prior.

    Returns the new mean and covariance, and the change in the log evidence.
    """
    cholesky_factor = np.linalg.cholesky(covariance)
    likelihood = bound.likelihood
    identity = np.eye(len(mean))

    def evaluate_terms(whitened: Array) -> tuple[Array, Array]:
        """The log joint density of the responses alone, and what missed trials and omissions add to it."""
        scores = mean + whitened @ cholesky_factor.T
        statics = bound.compute_statics(scores)
        with np.errstate(all="ignore"):
            terms = bound.log_likelihood(statics)
            terms = np.fmax(terms, MIN_LOG_LIKELIHOOD)
            response_terms = terms - likelihood.mixture.compute_log_non_omission(statics)
            response_total = response_terms[:, likelihood.observed].sum(axis=1)
        return response_total - 0.5 * np.square(scores).sum(axis=1), terms.sum(axis=1) - response_total

    def compute_loss(point: Array) -> tuple[float, Array]:
        losses = -np.add(*evaluate_terms(np.vstack([point, point + GRADIENT_STEP * identity])))
        return losses[0], (losses[1:] - losses[0]) / GRADIENT_STEP

    origin = np.zeros(len(mean))
    optimum = scipy.optimize.minimize(
        compute_loss, origin, jac=True, method="L-BFGS-B", options={"gtol": GRADIENT_TOLERANCE}
    )
    offsets = CURVATURE_STEP * np.vstack([origin, identity])
    missed_terms = np.array([evaluate_terms(optimum.x + offset + offsets)[1] for offset in offsets])
    curvature = (
        missed_terms[1:, 1:] - missed_terms[1:, :1] - missed_terms[:1, 1:] + missed_terms[0, 0]
    ) / CURVATURE_STEP**2
    precisions, eigenvectors = np.linalg.eigh(identity - curvature)
    precisions = np.maximum(precisions, MIN_PRECISION)
    new_factor = cholesky_factor @ eigenvectors / np.sqrt(precisions)
    log_evidence_change = -optimum.fun - evaluate_terms(origin[None])[0][0] - 0.5 * np.log(precisions).sum()
    return mean + cholesky_factor @ optimum.x, new_factor @ new_factor.T, float(log_evidence_change)
