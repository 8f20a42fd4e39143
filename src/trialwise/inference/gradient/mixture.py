"""A mixture of Student t distributions, summed over the copies that a symmetry makes of it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.inference.gradient.target import GradientTarget, Particles, Symmetry
from trialwise.priors import LOG_SQRT_TWO_PI

# The degrees of freedom grow with the dimension, so that the radius of a draw stays near a normal one's.
MIN_DEGREES_OF_FREEDOM = 8
MAX_CHUNK_CELLS = 2**20


@dataclass(frozen=True)
class Component:
    """A t distribution with a `mean` and a `scale` matrix. `metric` is the inverse mass matrix of HMC."""

    weight: float
    mean: Array
    scale: Array
    metric: Array


@dataclass(frozen=True, eq=False)
class SymmetricMixture:
    """The sum of all copies of a mixture. It integrates to `symmetry.size`."""

    components: list[Component]
    symmetry: Symmetry

    @cached_property
    def weights(self) -> Array:
        weights = np.array([component.weight for component in self.components])
        return weights / weights.sum()

    @cached_property
    def means(self) -> Array:
        return np.array([component.mean for component in self.components])

    @cached_property
    def metric_roots(self) -> Array:
        return np.linalg.cholesky([component.metric for component in self.components])

    @cached_property
    def _roots(self) -> Array:
        return np.linalg.cholesky([component.scale for component in self.components])

    @cached_property
    def _inverse_roots(self) -> Array:
        return np.linalg.inv(self._roots)

    @cached_property
    def precisions(self) -> Array:
        return self._inverse_roots.mT @ self._inverse_roots

    @property
    def degrees_of_freedom(self) -> int:
        return MIN_DEGREES_OF_FREEDOM + self.means.shape[1]

    @cached_property
    def _log_peaks(self) -> Array:
        dimension, freedom = self.means.shape[1], self.degrees_of_freedom
        constant = math.lgamma((freedom + dimension) / 2) - math.lgamma(freedom / 2)
        log_determinants = np.log(np.diagonal(self._roots, axis1=1, axis2=2)).sum(axis=1)
        return (
            np.log(self.weights) + constant - dimension / 2 * math.log(freedom * math.pi) - log_determinants
        )

    def draw(self, labels: Array, rng: np.random.Generator) -> Array:
        """Return one draw from each of the components `labels`."""
        draws = rng.standard_normal((len(labels), self.means.shape[1]))
        draws *= np.sqrt(self.degrees_of_freedom / rng.chisquare(self.degrees_of_freedom, (len(labels), 1)))
        for label in np.unique(labels):
            draws[labels == label] = self.means[label] + draws[labels == label] @ self._roots[label].T
        return draws

    def compute_terms(self, scores: Array) -> Array:
        """Return the (draw, map, component) log weighted density of each copy, relative to the prior's.

        The maps preserve the prior, so this ratio absorbs their Jacobians.
        """
        count, dimension = self.means.shape
        whitening = self._inverse_roots.reshape(-1, dimension).T.astype(np.float32)
        shifts = np.einsum("cij,cj->ci", self._inverse_roots, self.means).ravel().astype(np.float32)
        chunk_size = max(MAX_CHUNK_CELLS // (self.symmetry.size * count * dimension), 1)
        power = (self.degrees_of_freedom + dimension) / 2
        terms = np.empty((len(scores), self.symmetry.size, count))
        for first in range(0, len(scores), chunk_size):
            copies = self.symmetry.compute_copies(scores[first : first + chunk_size])
            whitened = copies.reshape(-1, dimension).astype(np.float32) @ whitening
            whitened -= shifts
            whitened = whitened.reshape(-1, self.symmetry.size, count, dimension)
            log_kernels = -power * np.log1p(
                np.einsum("smcd,smcd->smc", whitened, whitened) / self.degrees_of_freedom
            )
            terms[first : first + chunk_size] = log_kernels + 0.5 * np.vecdot(copies, copies)[..., None]
        return terms + self._log_peaks + dimension * LOG_SQRT_TWO_PI

    def align_particles(
        self, target: GradientTarget, particles: Particles, terms: Array, rng: np.random.Generator
    ) -> tuple[Particles, Array, Array]:
        """Draw a copy of each particle and a component, in proportion to exp(`terms`).

        Returns the copies, the components, and the indices of the particles that a map has moved.
        """
        cumulative = special.softmax(terms.reshape(len(terms), -1), axis=1).cumsum(axis=1)[:, :-1]
        maps, labels = np.divmod((cumulative < rng.random((len(terms), 1))).sum(axis=1), terms.shape[2])
        moved, rows = np.flatnonzero(maps), np.arange(len(maps))
        scores = self.symmetry.apply_maps(particles.scores[moved], maps[moved])
        rows[moved] = len(maps) + np.arange(len(moved))
        return Particles.concatenate([particles, target.evaluate(scores)]).take_rows(rows), labels, moved


def sum_terms(terms: Array) -> Array:
    """Return the (draw,) log of the sum of exp(`terms`) over maps and components."""
    maxima = terms.max(axis=(1, 2))
    return maxima + np.log(np.exp(terms - maxima[:, None, None]).sum(axis=(1, 2)))
