"""The mathematics of random-effects model selection (Stephan et al. 2009; Rigoux et al. 2014).

Each subject's model is drawn from population frequencies that have a Dirichlet(A0) prior. Given log
evidences L[model, subject], the variational posterior is Dirichlet(A), with attributions R, where

    E = digamma(A) - digamma(sum A),    R = softmax over models of (L + E),    A = A0 + sum_subjects R.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from trialwise.arrays import Array
from trialwise.errors import FitError

_TOLERANCE = 1e-12  # On one update's relative change; the counts' error is up to N times larger.
_TIE_TOLERANCE = 1e-8  # Rounding error in a log evidence of -1e6 is about 1e-10.
_UPDATES_BEFORE_NEWTON = 20
_MAX_UPDATES = 5000
# The factors by which an accepted Newton step divides the damping, and a rejected one multiplies it.
_DAMPING_DECREASE = 2
_DAMPING_INCREASE = 8
_MAX_COUNT_SHRINKAGE = 10  # The factor by which one Newton step may reduce a model's subject count.
_QUADRATURE_NODE_COUNT = 600
_TAIL_PROBABILITY = 1e-18


@dataclass(frozen=True)
class DirichletPosterior:
    """Dirichlet counts A, attributions R[model, subject], and the lower bound on the group's log evidence."""

    counts: Array
    attributions: Array
    free_energy: float


def infer_frequencies(log_evidence: Array, prior: Array) -> DirichletPosterior:
    """Solve the variational equations. A log evidence may be -inf, but not all of one subject's.

    Counts below 1/2 allow several solutions, and from A = A0 a count of 1/100 has E near -100, so
    its model can get no subjects for any data. Unequal priors therefore get a second start, from the
    attributions under the prior mean frequencies, and the higher free energy is kept.
    """
    max_log_evidence = log_evidence.max(axis=0)
    relative = np.ascontiguousarray(log_evidence - max_log_evidence)
    starts = [prior]
    if np.ptp(prior) > 0:
        starts.append(prior + special.softmax(relative + np.log(prior)[:, None], axis=0).sum(axis=1))
    if relative.min() > -_TIE_TOLERANCE:
        # The data are uninformative, but the update would assign every subject to the largest prior count.
        prior_frequencies = np.broadcast_to((prior / prior.sum())[:, None], relative.shape)
        posterior = replace(
            _build_posterior(relative, prior, prior + prior_frequencies.sum(axis=1)),
            attributions=prior_frequencies,
        )
    else:
        posterior = max(
            (_maximize_free_energy(relative, prior, start) for start in starts),
            key=lambda candidate: candidate.free_energy,
        )
    return replace(posterior, free_energy=posterior.free_energy + float(max_log_evidence.sum()))


def compute_fixed_frequency_evidence(log_evidence: Array, frequencies: Array) -> float:
    """The group's log evidence when the frequencies f are known: sum_i ln sum_k f_k exp(L[k, i])."""
    return float(special.logsumexp(log_evidence + np.log(frequencies)[:, None], axis=0).sum())


def compute_exceedance_probabilities(counts: Array) -> Array:
    """The probability that each component of a Dirichlet(counts) is the largest, for counts summing to >= 1.

    This is the integral over x of GammaPdf(x; A_k) prod_(j != k) GammaCdf(x; A_j). The nodes are even in
    ln x and span the range of the largest gamma variate, so they follow its peak however narrow it is.
    The integrand is smooth and vanishes at both ends, where a plain sum converges geometrically.
    """
    low = max(special.gammaincinv(counts.max(), _TAIL_PROBABILITY), _TAIL_PROBABILITY)
    x = np.geomspace(low, special.gammainccinv(counts.max(), _TAIL_PROBABILITY), _QUADRATURE_NODE_COUNT)
    shape = counts[:, None]
    log_cdf = np.log(special.gammainc(shape, x))
    log_density = shape * np.log(x) - x - special.gammaln(shape)
    mass = np.exp(log_density + log_cdf.sum(axis=0) - log_cdf).sum(axis=1)
    return mass / mass.sum()


def _maximize_free_energy(log_evidence: Array, prior: Array, start: Array) -> DirichletPosterior:
    """Iterate the update from `start`, with Newton steps wherever they raise the free energy.

    On nearly tied evidence the plain update takes a number of steps proportional to the number of
    subjects. The damping falls gradually, so that the steps follow the plain update's path.
    """
    # Tied models must stay tied: under counts below 1/2, rounding error would grow and pick a winner.
    tie_groups, _ = pd.factorize(pd.Series([row.tobytes() for row in np.column_stack([log_evidence, prior])]))
    state = _build_posterior(log_evidence, prior, start)
    rounding_error = 1e-14 * float(special.gammaln(prior.sum() + log_evidence.shape[1] + 2))
    damping = 1.0
    for update in range(_MAX_UPDATES):
        updated = prior + state.attributions.sum(axis=1)
        if np.max(np.abs(updated - state.counts) / updated) < _TOLERANCE:
            return state
        state = _build_posterior(log_evidence, prior, updated)
        if update < _UPDATES_BEFORE_NEWTON:
            continue
        counts = _take_newton_step(state, prior, damping)
        proposal = _build_posterior(
            log_evidence, prior, (np.bincount(tie_groups, counts) / np.bincount(tie_groups))[tie_groups]
        )
        if proposal.free_energy >= state.free_energy - rounding_error:
            state = proposal
            damping = max(damping / _DAMPING_DECREASE, _TOLERANCE)
        else:
            damping = min(damping * _DAMPING_INCREASE, 1.0)
    raise FitError("The model frequencies did not converge. Pass a larger `prior_count`.")


def _build_posterior(log_evidence: Array, prior: Array, counts: Array) -> DirichletPosterior:
    """The optimal attributions for these counts, and F = sum_i ln sum_k exp(L + E) - KL(A || A0)."""
    log_frequency = special.digamma(counts) - special.digamma(counts.sum())
    joint = log_evidence + log_frequency[:, None]
    max_joint = joint.max(axis=0)
    weights = np.exp(joint - max_joint)
    total = weights.sum(axis=0)
    divergence = _compute_log_beta(prior) - _compute_log_beta(counts) + (counts - prior) @ log_frequency
    return DirichletPosterior(counts, weights / total, float((max_joint + np.log(total)).sum() - divergence))


def _compute_log_beta(counts: Array) -> float:
    return float(special.gammaln(counts).sum() - special.gammaln(counts.sum()))


def _take_newton_step(state: DirichletPosterior, prior: Array, damping: float) -> Array:
    """The counts after a damped Newton step on A = A0 + sum R(A).

    The update's Jacobian is C S^2, with C = diag(sum R) - R R' and S^2 = diag(trigamma(A)), so I - S C S
    is symmetric. Taking its eigenvalues' magnitudes makes the step ascend near a saddle too.
    """
    subject_counts = state.attributions.sum(axis=1)
    # Of thousands of assignments of models to conditions, only a few have subjects.
    is_active = subject_counts > _TOLERANCE
    attributions = state.attributions[is_active]
    counts = state.counts[is_active]
    scale = np.sqrt(special.polygamma(1, counts))
    covariance = np.diag(subject_counts[is_active]) - attributions @ attributions.T
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(len(counts)) - scale[:, None] * covariance * scale)
    residual = (prior + subject_counts)[is_active] - counts
    step = eigenvectors @ (eigenvectors.T @ (scale * residual) / (np.abs(eigenvalues) + damping)) / scale
    subject_counts[is_active] = np.maximum(
        counts + step - prior[is_active], subject_counts[is_active] / _MAX_COUNT_SHRINKAGE
    )
    return prior + subject_counts * (state.attributions.shape[1] / subject_counts.sum())
