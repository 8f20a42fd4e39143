"""The SDs and correlations of a hierarchical model as an unconstrained vector, with their prior.

An SD is stored as its normal score. A correlation matrix is stored as the inverse hyperbolic tangents of its
canonical partial correlations (Lewandowski, Kurowicka and Joe, 2009).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from trialwise.arrays import Array
from trialwise.hierarchical.small_matrices import invert_matrices
from trialwise.hierarchical.specification import HierarchicalModel
from trialwise.priors import Prior, normal_log_density

_DIFFERENCE_STEP = 1e-5
# Added to every SD, so that matrices stay invertible far in a prior's lower tail.
_MIN_SD = 1e-6


@dataclass(frozen=True)
class _CorrelationFactor:
    """A batch of Cholesky factors, with the intermediate values that their gradient needs."""

    partial_correlations: Array
    remainders: Array
    cholesky: Array
    relative_sds: Array
    log_prior: Array
    cholesky_gradient: Array
    log_sd_gradient: Array


class _CorrelationGroup:
    """Deviations that share a covariance matrix.

    Its prior is an inverse Wishart with one degree of freedom more than its size, rescaled so that each
    block's mean variance is 1. For blocks of one deviation, that is the marginally uniform correlation matrix
    of Barnard, McCulloch and Meng (2000).
    """

    def __init__(self, deviation_indices: Array, block_sizes: Sequence[int], start: int) -> None:
        self.deviation_indices = deviation_indices
        size = len(deviation_indices)
        self._block_sizes = np.array(block_sizes)
        self._membership = np.repeat(np.eye(len(block_sizes)), block_sizes, axis=0)
        self._contrasts = linalg.block_diag(*(linalg.helmert(count) for count in block_sizes))
        self._rows, self._columns = np.tril_indices(size, -1)
        self.position_slice = slice(start, start + len(self._rows) + len(self._contrasts))
        freedom = size + 1
        self._shapes = freedom * self._block_sizes / 2
        # The exponent of 1 - z^2, from the determinant and from the Jacobians of both transformations.
        self._exponents = (size - self._columns) / 2 - freedom
        self._log_constant = (
            (special.gammaln(self._shapes) + np.log(self._block_sizes) / 2).sum()
            + (size - len(block_sizes)) * math.log(2)
            - special.multigammaln(freedom / 2, size)
        )

    def compute_factor(self, positions: Array) -> _CorrelationFactor:
        angles, contrasts = np.split(positions[:, self.position_slice], [len(self._rows)], axis=1)
        size = len(self.deviation_indices)
        partial_correlations = np.tile(np.eye(size), (len(positions), 1, 1))
        partial_correlations[:, self._rows, self._columns] = np.tanh(angles)
        secants = 1 / np.cosh(angles)
        remainders = np.ones_like(partial_correlations)
        remainders[:, self._rows, self._columns + 1] = secants
        remainders = np.cumprod(remainders, axis=2)
        cholesky = partial_correlations * remainders
        precision, _ = invert_matrices(cholesky @ cholesky.mT)
        variances = np.exp(2 * contrasts @ self._contrasts)
        diagonal = np.diagonal(precision, axis1=1, axis2=2)
        traces = diagonal / variances @ self._membership
        log_prior = self._log_constant + 2 * np.log(secants) @ self._exponents - np.log(traces) @ self._shapes
        weights = 2 * (self._shapes / traces) @ self._membership.T / variances
        mean_variances = (variances @ self._membership / self._block_sizes) @ self._membership.T
        return _CorrelationFactor(
            partial_correlations,
            remainders,
            cholesky,
            np.sqrt(variances / mean_variances),
            log_prior,
            precision * weights[:, None] @ precision @ cholesky,
            weights * diagonal,
        )

    def compute_gradient(self, factor: _CorrelationFactor, root_gradient: Array) -> Array:
        """Add the prior's gradient to that with respect to `factor.relative_sds * factor.cholesky`."""
        scaled_gradient = root_gradient * factor.relative_sds[:, :, None]
        row_sums = (scaled_gradient * factor.cholesky).sum(axis=2)
        block_means = (row_sums @ self._membership / self._block_sizes) @ self._membership.T
        log_sd_gradient = row_sums - block_means * factor.relative_sds**2 + factor.log_sd_gradient
        gradient = scaled_gradient + factor.cholesky_gradient
        tail_sums = np.cumsum((gradient * factor.cholesky)[:, :, ::-1], axis=2)[:, :, ::-1]
        own_terms = gradient * factor.remainders - factor.partial_correlations * tail_sums
        angle_gradient = (
            own_terms[:, self._rows, self._columns]
            - 2 * self._exponents * factor.partial_correlations[:, self._rows, self._columns]
        )
        return np.hstack([angle_gradient, log_sd_gradient @ self._contrasts.T])


@dataclass(frozen=True)
class Hyperparameters:
    """A batch of values of the SDs and correlations.

    Attributes
    ----------
    positions : ndarray of shape (batch, dimension)
    block_sds, log_sd_slopes : ndarray of shape (batch, block)
        The SDs of the deviation blocks and then of the effect blocks, and the derivatives of their logs.
    effect_sds : ndarray of shape (batch, effect)
        The prior SDs of the effects.
    deviation_roots : ndarray of shape (batch, deviation, deviation)
        The Cholesky factors of the deviations' covariance.
    roots : ndarray of shape (batch, coordinate, deviation)
        Their products with the loadings.
    log_prior : ndarray of shape (batch,)
        The density of `positions`.
    """

    positions: Array
    block_sds: Array
    log_sd_slopes: Array
    effect_sds: Array
    deviation_roots: Array
    roots: Array
    log_prior: Array
    factors: list[_CorrelationFactor]

    @property
    def covariances(self) -> Array:
        """The (batch, coordinate, coordinate) covariances between subjects."""
        return self.roots @ self.roots.mT


class HyperparameterSpace:
    """The map from unconstrained positions to the `Hyperparameters` of `model`. The SDs come first."""

    def __init__(self, model: HierarchicalModel) -> None:
        self._loadings, self._prior_sds = model.loadings, model.prior_sds
        blocks = model.deviation_blocks
        self._sd_priors: dict[Prior, list[int]] = {}
        for index, prior in enumerate(
            [b.sd_prior for b in blocks] + [b.sd_prior for b in model.effect_blocks]
        ):
            self._sd_priors.setdefault(prior, []).append(index)
        self.sd_count = len(blocks) + len(model.effect_blocks)
        sizes = np.array([block.loadings.shape[1] for block in blocks], dtype=int)
        self._block_indices = np.repeat(np.arange(len(blocks)), sizes)
        self._deviation_membership = np.eye(self.sd_count)[self._block_indices]
        self._effect_membership = np.zeros((len(model.prior_sds), self.sd_count))
        for index, effect_block in enumerate(model.effect_blocks, len(blocks)):
            self._effect_membership[list(effect_block.indices), index] = 1
        self.dimension = self.sd_count
        self._groups = []
        for key in dict.fromkeys(block.correlation_group for block in blocks):
            members = [k for k, b in enumerate(blocks) if b.is_correlated and b.correlation_group == key]
            if sizes[members].sum() > 1:
                indices = np.flatnonzero(np.isin(self._block_indices, members))
                self._groups.append(_CorrelationGroup(indices, sizes[members].tolist(), self.dimension))
                self.dimension = self._groups[-1].position_slice.stop

    def compute_values(self, positions: Array) -> Hyperparameters:
        """Return the hyperparameters at the (batch, dimension) `positions`."""
        scores = positions[:, : self.sd_count]
        sd_pairs = np.array([scores, scores + _DIFFERENCE_STEP])
        for prior, indices in self._sd_priors.items():
            sd_pairs[:, :, indices] = prior.from_score(sd_pairs[:, :, indices]) + _MIN_SD
        block_sds, (log_sds, shifted_log_sds) = sd_pairs[0], np.log(sd_pairs)
        factors = [group.compute_factor(positions) for group in self._groups]
        deviation_roots = np.tile(np.eye(len(self._block_indices)), (len(positions), 1, 1))
        for group, factor in zip(self._groups, factors, strict=True):
            rows, columns = np.ix_(group.deviation_indices, group.deviation_indices)
            deviation_roots[:, rows, columns] = factor.relative_sds[:, :, None] * factor.cholesky
        deviation_roots *= block_sds[:, self._block_indices, None]
        return Hyperparameters(
            positions,
            block_sds,
            (shifted_log_sds - log_sds) / _DIFFERENCE_STEP,
            self._prior_sds * np.exp(log_sds @ self._effect_membership.T),
            deviation_roots,
            self._loadings @ deviation_roots,
            normal_log_density(scores).sum(axis=1) + sum(factor.log_prior for factor in factors),
            factors,
        )

    def compute_gradient(
        self, values: Hyperparameters, covariance_gradient: Array, log_effect_sd_gradient: Array
    ) -> Array:
        """Return the (batch, dimension) gradient of the log prior plus a log likelihood.

        The arguments are the likelihood's gradients with respect to `values.covariances` and to the log of
        `values.effect_sds`.
        """
        root_gradient = 2 * self._loadings.T @ covariance_gradient @ values.roots
        log_sd_gradient = (root_gradient * values.deviation_roots).sum(axis=2) @ self._deviation_membership
        log_sd_gradient += log_effect_sd_gradient @ self._effect_membership
        parts = [log_sd_gradient * values.log_sd_slopes - values.positions[:, : self.sd_count]]
        root_gradient *= values.block_sds[:, self._block_indices, None]
        for group, factor in zip(self._groups, values.factors, strict=True):
            indices = group.deviation_indices
            parts.append(group.compute_gradient(factor, root_gradient[:, indices[:, None], indices]))
        return np.hstack(parts)
