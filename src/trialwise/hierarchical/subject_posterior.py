"""One subject given draws of the population: their moments, their cavity distribution, and their draws."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.arrays import Array
from trialwise.hierarchical.gaussian_sites import Gaussian, compute_quadratic_features
from trialwise.hierarchical.linear_mixed_model import PopulationDraws
from trialwise.hierarchical.small_matrices import invert_matrices, symmetrize_matrices
from trialwise.hierarchical.specification import HierarchicalModel
from trialwise.hierarchical.subject_sample import SubjectSample
from trialwise.priors import LOG_SQRT_TWO_PI

# The smoothing covariance is at least this fraction of the unpooled posterior's.
MIN_SMOOTHING = 0.02
# Smoothing grows until conditioning on one population costs at most this factor of the effective draws.
MAX_EFFECTIVE_SIZE_LOSS = 8.0
_VARIANCE_FRACTION_CAPS = 0.9 ** np.arange(1, 40)
# The cavity's precision is at least a multiple of the population's: the first of these that keeps its mean
# within this many SDs of the population's. A distant mean would favour modes that the population excludes.
MIN_CAVITY_PRECISIONS = (0.25, 0.5, 1.0)
MAX_CAVITY_DISTANCE = 2.0
# The weight of the site in an estimate that cannot use it as a control variate. It keeps the log finite.
UNCOVERED_SITE_WEIGHT = 0.02
_MAX_BATCH_CELLS = 2**18
_MAX_LOG_RATIO = 30.0


@dataclass(frozen=True, eq=False)
class SubjectContext:
    """What the population implies for one subject.

    Attributes
    ----------
    posterior : Gaussian
        The moments of the subject's coordinates.
    cavity : Gaussian
        The prior that gives the site those moments.
    population_mean : ndarray of shape (coordinate,)
    smoothing : ndarray of shape (coordinate, coordinate)
        It is added to a population's covariance when the likelihood is compared with the site, since no
        draws lie in a population that is degenerate. Matching moments cancels its first-order effect.
    """

    posterior: Gaussian
    cavity: Gaussian
    population_mean: Array
    smoothing: Array

    @cached_property
    def smoothed_cavity(self) -> Gaussian:
        return self.cavity.widen(self.smoothing)


@dataclass(frozen=True, eq=False)
class SiteCorrection:
    """The ratio of a subject's marginal likelihood to that of their site, in each population.

    Attributes
    ----------
    log_ratios : ndarray of shape (population,)
    influences : ndarray of shape (draw,)
        The effect of each of the subject's draws on the mean log ratio. Their norm is its standard error.
    coverage : float
        The mean fraction of the site's mass that the draws reproduce. Beyond them, the ratio tends to 1.
    """

    log_ratios: Array
    influences: Array
    coverage: float


class ConditionalSubject:
    """The subject at `index` of `model`, in each of `populations`."""

    def __init__(
        self, model: HierarchicalModel, index: int, sample: SubjectSample, populations: PopulationDraws
    ) -> None:
        self._sample, self._all_roots = sample, populations.roots
        offset = np.broadcast_to(model.offset, model.design.shape[:2])[index]
        self._all_means = offset + populations.effects @ model.design[index].T
        self._means, self._roots = self._all_means[:, sample.indices], self._all_roots[:, sample.indices]
        self._covariances = self._roots @ self._roots.mT

    def compute_context(self) -> SubjectContext:
        site, unpooled = self._sample.site, self._sample.unpooled_covariance
        gains = self._covariances @ invert_matrices(self._covariances + site.covariance)[0]
        weights = np.full(len(gains), 1 / len(gains))
        between = Gaussian.from_weighted_points(
            self._means + np.matvec(gains, site.mean - self._means), weights
        )
        # The last term keeps the covariance regular in a direction that has no effect and no deviation.
        posterior = between.widen(symmetrize_matrices(gains.mean(axis=0) @ site.covariance) + 1e-6 * unpooled)
        population = Gaussian.from_weighted_points(self._means, weights)
        population = population.widen(self._covariances.mean(axis=0) + unpooled)
        for multiple in MIN_CAVITY_PRECISIONS:
            cavity = posterior.divide(site, multiple * population.precision)
            if np.linalg.norm(population.whiten_points(cavity.mean)) < MAX_CAVITY_DISTANCE:
                break
        smoothing = MIN_SMOOTHING * unpooled
        smoothing = smoothing + _compute_further_smoothing(between.covariance, posterior.widen(smoothing))
        return SubjectContext(posterior, Gaussian(cavity.mean, cavity.covariance), population.mean, smoothing)

    def compute_correction(self, context: SubjectContext) -> SiteCorrection:
        sample = self._sample
        smoothed = self._covariances + context.smoothing
        log_site_masses = sample.site.log_mass + _compute_log_densities(
            sample.site.mean - self._means, *invert_matrices(smoothed + sample.site.covariance)
        )
        log_sites = sample.site.log_density(sample.points)
        log_scales = np.maximum(sample.log_likelihood, log_sites)
        factors = np.exp([sample.log_likelihood - log_scales, log_sites - log_scales]).astype(np.float32)
        log_ratios, coverages = np.empty((2, len(smoothed)))
        influences = np.zeros(len(sample.points))
        for rows, kernels, log_peaks in self._iterate_kernels(context, log_scales):
            log_fractions = np.clip(log_peaks - log_site_masses[rows], -700, _MAX_LOG_RATIO)
            exact, coverages[rows] = factors @ kernels.T * np.exp(log_fractions)
            if sample.is_site_covered:
                # Where the draws miss some of the site's mass, the site stands in for the likelihood.
                totals = np.maximum(coverages[rows], 1)
                ratios = (exact + (totals - coverages[rows])) / totals
                multipliers = np.array([1 / (ratios * totals + 1e-12), 1 / totals])
            else:
                ratios = (exact + UNCOVERED_SITE_WEIGHT) / (1 + UNCOVERED_SITE_WEIGHT)
                multipliers = np.array([1 / (exact + UNCOVERED_SITE_WEIGHT), np.zeros_like(exact)])
            log_ratios[rows] = np.log(ratios + 1e-12)
            terms = (multipliers * np.exp(log_fractions)).astype(np.float32) @ kernels * factors
            influences += (terms[0] - terms[1]) / len(smoothed)
        return SiteCorrection(log_ratios, influences, float(np.minimum(coverages, 1).mean()))

    def draw_coordinates(self, context: SubjectContext, rng: np.random.Generator) -> Array:
        """Return a draw of all coordinates in each population.

        Draws under the site, with and without smoothing, share their random numbers. The smoothed one is
        replaced by a draw of the exact likelihood, and the other follows it by regression. That keeps
        skewness, and also keeps common directions equal for all subjects.
        """
        sample, site, count = self._sample, self._sample.site, len(self._means)
        exact_points = np.empty_like(self._means)
        for rows, kernels, _ in self._iterate_kernels(context, sample.log_likelihood):
            cumulative = np.cumsum(kernels, axis=1)
            thresholds = rng.random((len(kernels), 1), dtype=np.float32) * cumulative[:, -1:]
            exact_points[rows] = sample.points[(cumulative >= thresholds).argmax(axis=1)]
        smoothed = self._covariances + context.smoothing
        deviations = rng.standard_normal((count, self._roots.shape[2]))
        points = self._means + np.matvec(self._roots, deviations)
        observations = site.mean + rng.standard_normal(points.shape) @ site.root.T
        smoothed_points = points + rng.standard_normal(points.shape) @ np.linalg.cholesky(context.smoothing).T
        scaled = np.matvec(invert_matrices(smoothed + site.covariance)[0], observations - smoothed_points)
        changes = exact_points - smoothed_points - np.matvec(smoothed, scaled)
        scaled_changes = np.matvec(invert_matrices(smoothed)[0], changes)
        residuals = observations - points + changes - np.matvec(self._covariances, scaled_changes)
        scaled = scaled_changes + np.matvec(
            invert_matrices(self._covariances + site.covariance)[0], residuals
        )
        return self._all_means + np.matvec(self._all_roots, deviations + np.vecmat(scaled, self._roots))

    def _iterate_kernels(
        self, context: SubjectContext, log_factors: Array
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Yield rows of populations, their (population, draw) weights, and the logs of the weights' divisors.

        A weight is the draw's volume times exp(`log_factors`) times the smoothed population's density.
        """
        sample, centre = self._sample, context.posterior.mean
        precisions, log_determinants = invert_matrices(self._covariances + context.smoothing)
        offsets = self._means - centre
        rows, columns = np.triu_indices(len(centre))
        coefficients = np.hstack(
            [
                np.ones((len(offsets), 1)),
                np.matvec(precisions, offsets),
                precisions[:, rows, columns] * np.where(rows == columns, -0.5, -1),
            ]
        )
        log_constants = _compute_log_densities(offsets, precisions, log_determinants)
        features = compute_quadratic_features(sample.points - centre)
        features[:, 0] = np.maximum(sample.log_volumes + log_factors, -1e30)
        batch_size = max(_MAX_BATCH_CELLS // len(features), 1)
        for first in range(0, len(offsets), batch_size):
            batch = slice(first, first + batch_size)
            logits = coefficients[batch] @ features.T
            maxima = logits.max(axis=1)
            logits = (logits - maxima[:, None]).astype(np.float32)
            # The floor avoids subnormal numbers, whose arithmetic is slow.
            np.maximum(logits, -60, out=logits)
            yield batch, np.exp(logits, out=logits), maxima + log_constants[batch]


def _compute_log_densities(offsets: Array, precisions: Array, log_determinants: Array) -> Array:
    distances = np.vecdot(offsets, np.matvec(precisions, offsets))
    return -(distances + log_determinants) / 2 - offsets.shape[1] * LOG_SQRT_TWO_PI


def _compute_further_smoothing(between_covariance: Array, posterior: Gaussian) -> Array:
    """Return the covariance that caps the fraction of `posterior`'s variance that populations explain."""
    fractions, axes = np.linalg.eigh(posterior.inverse_root @ between_covariance @ posterior.inverse_root.T)
    log_losses = -np.log1p(-np.minimum(fractions, _VARIANCE_FRACTION_CAPS[:, None])).sum(axis=1)
    cap = _VARIANCE_FRACTION_CAPS[np.argmax(log_losses <= np.log(MAX_EFFECTIVE_SIZE_LOSS))]
    axes = posterior.root @ axes
    return axes * np.maximum(fractions / cap - 1, 0) @ axes.T
