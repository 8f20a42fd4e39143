"""The proposal of importance sampling: a mixture of multivariate Student t distributions."""

import math
from dataclasses import dataclass
from functools import cached_property

import numba
import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.inference.polynomial_transform import PolynomialTransform
from trialwise.vector_math import exp, log

# Any t has heavier tails than a posterior whose prior is N(0, I), so the weights stay bounded.
DEGREES_OF_FREEDOM = 8
# A chi-square number is -2 times the logarithm of a product of this many uniform ones.
RADIUS_UNIFORM_COUNT = DEGREES_OF_FREEDOM // 2
# A polynomial throws rare draws so far that parameters overflow. In prior SDs.
MAX_OFFSET = 30
BLOCK_SIZE = 256


@dataclass(frozen=True)
class Proposal:
    """A mixture with `weights` (component,), `means` (component, d) and `scales` (component, d, d).

    With a `transform`, the components describe the straightened points.
    """

    weights: Array
    means: Array
    scales: Array
    transform: PolynomialTransform | None = None

    @staticmethod
    def from_location_and_scale(mean: Array, scale: Array) -> Proposal:
        return Proposal(np.ones(1), mean[None], scale[None])

    @cached_property
    def _cholesky_factors(self) -> Array:
        return np.linalg.cholesky(self.scales)

    @cached_property
    def _inverse_cholesky_factors(self) -> Array:
        return np.linalg.inv(self._cholesky_factors)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return stratified draws. See `ProposalMixture.draw`."""
        return ProposalMixture((self,), np.ones(1)).draw(count, rng)

    def map_uniforms(self, uniforms: Array) -> Array:
        """Turn each row of `uniforms` into a draw: its columns give the component, radius and direction."""
        components = np.searchsorted(np.cumsum(self.weights)[:-1], uniforms[:, 0])
        chi_squares = -2 * np.log(uniforms[:, 1 : 1 + RADIUS_UNIFORM_COUNT].prod(axis=1, keepdims=True))
        draws = special.ndtri(uniforms[:, 1 + RADIUS_UNIFORM_COUNT :])
        draws *= np.sqrt(DEGREES_OF_FREEDOM / chi_squares)
        for index, root in enumerate(self._cholesky_factors):
            rows = np.flatnonzero(components == index)
            draws[rows] = self.means[index] + draws[rows] @ root.T
        if self.transform is None:
            return draws
        centre = self.transform.centre
        return np.clip(self.transform.apply_forward(draws), centre - MAX_OFFSET, centre + MAX_OFFSET)

    def compute_component_terms(self, points: Array) -> Array:
        """Return log(weight * density) as (component, point)."""
        if self.transform is not None:
            points = self.transform.apply_inverse(points)
        dimension = points.shape[1]
        constant = (
            math.lgamma((DEGREES_OF_FREEDOM + dimension) / 2)
            - math.lgamma(DEGREES_OF_FREEDOM / 2)
            - dimension / 2 * math.log(DEGREES_OF_FREEDOM * math.pi)
        )
        log_determinants = np.log(np.diagonal(self._cholesky_factors, axis1=1, axis2=2)).sum(axis=1)
        peaks = np.log(self.weights) + constant - log_determinants
        means = np.ascontiguousarray(self.means, dtype=float)
        return _compute_student_terms(points.T.copy(), means, self._inverse_cholesky_factors, peaks)

    def log_density(self, points: Array) -> Array:
        return compute_logsumexp(self.compute_component_terms(points))


@dataclass(frozen=True)
class ProposalMixture:
    """A mixture of `proposals` in the proportions `weights`. Each keeps its own transform."""

    proposals: tuple[Proposal, ...]
    weights: Array

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return a Latin hypercube sample, which covers the mixture more evenly than independent draws."""
        dimension = self.proposals[0].means.shape[1]
        strata = rng.permuted(np.tile(np.arange(count), (1 + RADIUS_UNIFORM_COUNT + dimension, 1)), axis=1)
        uniforms = np.clip((strata + rng.random(strata.shape)) / count, 1e-12, 1 - 1e-12).T
        starts = np.cumsum(self.weights) - self.weights
        indices = np.searchsorted(starts, uniforms[:, 0]) - 1
        uniforms[:, 0] = (uniforms[:, 0] - starts[indices]) / self.weights[indices]
        draws = np.empty((count, dimension))
        for index, proposal in enumerate(self.proposals):
            draws[indices == index] = proposal.map_uniforms(uniforms[indices == index])
        return draws

    def compute_component_terms(self, points: Array) -> Array:
        """Return log(weight * density) as (component, point), for the components of all proposals."""
        pairs = zip(self.proposals, np.log(self.weights), strict=True)
        return np.concatenate([proposal.compute_component_terms(points) + shift for proposal, shift in pairs])

    def log_density(self, points: Array) -> Array:
        return compute_logsumexp(self.compute_component_terms(points))


@numba.njit(cache=True, error_model="numpy")
def _compute_student_terms(points: Array, means: Array, inverse_roots: Array, peaks: Array) -> Array:
    """`points` is (d, point), so that the inner loops run over points and vectorise."""
    dimension, count = points.shape
    terms, whitened = np.zeros((len(means), count)), np.empty(BLOCK_SIZE)
    for first in range(0, count, BLOCK_SIZE):
        for component in range(len(means)):
            distances = terms[component, first : first + BLOCK_SIZE]
            for row in range(dimension):
                whitened[:] = 0
                for column in range(row + 1):
                    factor, mean = inverse_roots[component, row, column], means[component, column]
                    values = points[column, first : first + BLOCK_SIZE]
                    for k in range(len(values)):
                        whitened[k] += factor * (values[k] - mean)
                for k in range(len(distances)):
                    distances[k] += whitened[k] * whitened[k]
            peak, power = peaks[component], (DEGREES_OF_FREEDOM + dimension) / 2
            for k in range(len(distances)):
                distances[k] = peak - power * log(1 + distances[k] / DEGREES_OF_FREEDOM)
    return terms


@numba.njit(cache=True, error_model="numpy")
def compute_logsumexp(terms: Array) -> Array:
    """Return log(sum(exp(terms))) over the rows of a 2-D array of finite values."""
    maxima, totals = terms[0].copy(), np.zeros(terms.shape[1])
    for row in range(len(terms)):
        for k in range(len(totals)):
            maxima[k] = max(maxima[k], terms[row, k])
    for row in range(len(terms)):
        for k in range(len(totals)):
            totals[k] += exp(terms[row, k] - maxima[k])
    for k in range(len(totals)):
        totals[k] = maxima[k] + log(totals[k])
    return totals
