"""Gaussian sites from quadrature of the model's own likelihood."""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.engines.gaussian.predictors import LinearPredictors
from trialwise.engines.gaussian.site_kernels import Sites, locate_points, update_sites

HERMITE_POINT_COUNT = 7
# Several predictors get this many Sobol points times 2 ** their number, up to the limit.
POINT_COUNT_FACTOR, MAX_POINT_COUNT = 8, 128
# Trials cycle through this many scrambled rules. The errors of a single one would add up over trials.
RULE_COUNT = 127
POINT_SCALE = 1.3  # the Sobol points are spread this much wider than the marginal, to reach its tails
# A site may reduce the marginal's precision by at most this multiple of it.
MIN_CURVATURE = -1.0


class Marginals(NamedTuple):
    """The predictors' (trial, predictor) posterior means, and the Cholesky factors of their covariances."""

    means: Array
    roots: Array


@cache
def build_quadrature_rules(dimension: int) -> tuple[Array, Array]:
    """Return (rule, dimension, point) points and their (rule, point) weights.

    Each rule has the mean 0 and the covariance I exactly, so the site of a Gaussian likelihood is exact.
    """
    if dimension == 1:
        points, weights = special.roots_hermitenorm(HERMITE_POINT_COUNT)
        return np.tile(points, (RULE_COUNT, 1, 1)), np.tile(weights / weights.sum(), (RULE_COUNT, 1))
    pair_count = min(POINT_COUNT_FACTOR * 2**dimension, MAX_POINT_COUNT) // 2
    samplers = [scipy.stats.qmc.Sobol(dimension, rng=seed) for seed in range(RULE_COUNT)]
    half = special.ndtri([sampler.random(pair_count).T for sampler in samplers])
    points = POINT_SCALE * np.concatenate([half, -half], axis=2)
    weights = special.softmax(0.5 * (POINT_SCALE**-2 - 1) * np.square(points).sum(axis=1), axis=1)
    return np.linalg.solve(np.linalg.cholesky(points * weights[:, None] @ points.mT), points), weights


def build_flat_sites(trial_count: int, rank: int) -> Sites:
    """Return sites that equal 1."""
    zeros = np.zeros((trial_count, rank))
    return Sites(zeros, np.zeros((trial_count, rank, rank)), zeros, zeros, *np.zeros((2, trial_count)))


class SiteQuadrature:
    """The quadrature points of fixed `marginals`, at which the likelihood can be evaluated repeatedly."""

    def __init__(self, predictors: LinearPredictors, marginals: Marginals) -> None:
        self._predictors, self._marginals = predictors, marginals
        self._points, self._weights = build_quadrature_rules(marginals.means.shape[1])
        values = locate_points(*marginals, self._points)
        if predictors.single_precision_likelihood:
            values = values.astype(np.float32)
        self._parameters = predictors.apply_inverse_links(values)

    def update_sites(
        self, sites: Sites, statics: Arrays, damping: float = 1.0, min_curvature: float = MIN_CURVATURE
    ) -> tuple[Sites, Array]:
        """Return the new sites at one draw of `statics`, and their misfits. See `update_sites`."""
        likelihood = self._predictors.bound.likelihood
        parameters = self._predictors.evaluate_static_parameters(statics) | self._parameters
        if single_precision := self._predictors.single_precision_likelihood:
            terms = np.log(single_precision.compute_pointwise_likelihood(parameters, statics))
        else:
            terms = likelihood.compute_pointwise_log_likelihood(parameters, statics)
        terms = np.broadcast_to(terms, (self._weights.shape[1], len(likelihood.scored)))
        terms = np.fmax(terms.T, -np.inf, order="C", dtype=float)  # NaN counts as impossible
        return update_sites(
            sites, *self._marginals, self._points, self._weights, terms, damping, min_curvature
        )
