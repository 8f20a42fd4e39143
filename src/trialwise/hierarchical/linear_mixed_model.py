"""The hierarchical model with Gaussian sites, in which effects and deviations integrate in closed form."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from trialwise.arrays import Array
from trialwise.hierarchical.hyperparameters import Hyperparameters, HyperparameterSpace
from trialwise.hierarchical.small_matrices import (
    compute_matrix_power,
    invert_in_place,
    invert_matrices,
    sum_quadratic_products,
)
from trialwise.hierarchical.specification import HierarchicalModel
from trialwise.hierarchical.subject_sample import SubjectSample
from trialwise.priors import LOG_SQRT_TWO_PI

BATCH_SIZE = 32
# The site variance of a coordinate that a subject does not have.
_FLAT_VARIANCE = 1e10
_RANK_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class Constraint:
    """The null hypothesis `matrix` @ (effects - their prior means) = `values`, with independent rows."""

    matrix: Array
    values: Array

    @staticmethod
    def from_hypothesis(model: HierarchicalModel, name: str) -> Constraint:
        matrix = np.atleast_2d(model.hypotheses[name])
        values = model.null_values.get(name, 0.0) - matrix @ model.prior_means
        norms = np.linalg.norm(matrix * model.prior_sds, axis=1)
        norms[norms == 0] = 1
        matrix, values = matrix / norms[:, None], values / norms
        # Rows are selected and not mixed, so that a block with a tiny SD stays well conditioned.
        triangular, order = linalg.qr((matrix * model.prior_sds).T, mode="r", pivoting=True)
        rows = order[: np.count_nonzero(np.abs(np.diag(triangular)) > _RANK_TOLERANCE)]
        return Constraint(matrix[rows], values[rows])


@dataclass(frozen=True, eq=False)
class EffectDistribution:
    """A batch of normal distributions of the standardised effects, each with the log of its total mass."""

    means: Array
    covariances: Array
    log_mass: Array

    @property
    def second_moments(self) -> Array:
        return self.means**2 + np.diagonal(self.covariances, axis1=1, axis2=2)

    def apply_constraint(self, constraint: Constraint, effect_sds: Array) -> EffectDistribution:
        """Condition on `constraint`. The mass is multiplied by its density, up to a constant."""
        matrices = constraint.matrix * effect_sds[:, None]
        cross = self.covariances @ matrices.mT
        precisions, log_determinants = invert_matrices(matrices @ cross)
        residuals = constraint.values - np.matvec(matrices, self.means)
        scaled = np.matvec(precisions, residuals)
        return EffectDistribution(
            self.means + np.matvec(cross, scaled),
            self.covariances - cross @ precisions @ cross.mT,
            self.log_mass - (log_determinants + np.vecdot(residuals, scaled)) / 2,
        )


@dataclass(frozen=True, eq=False)
class PopulationDraws:
    """Draws of the effects, and of the (draw, coordinate, deviation) `roots` of the covariance."""

    effects: Array
    roots: Array

    def take_draws(self, indices: Array) -> PopulationDraws:
        return PopulationDraws(self.effects[indices], self.roots[indices])


class DesignFactors:
    """The decomposition design[i] = sum over terms r of `covariates[i, r] * bases[r]`.

    Sums over subjects then cost the same for any number of effects.
    """

    def __init__(self, design: Array) -> None:
        subject_count, coordinate_count, effect_count = design.shape
        scales = np.abs(design).max(axis=(0, 1), initial=1e-300)
        left, values, right = np.linalg.svd((design / scales).reshape(subject_count, -1), full_matrices=False)
        rank = np.count_nonzero(values > _RANK_TOLERANCE * values.max(initial=0))
        self.covariates = left[:, :rank] * values[:rank]
        self.bases = right[:rank].reshape(rank * coordinate_count, effect_count) * scales
        self.products = (self.covariates[:, :, None] * self.covariates[:, None]).reshape(
            subject_count, rank**2
        )


class LinearMixedModel:
    """The density of the hyperparameters of `model`, given the current sites of `subjects`.

    With a `constraint`, it is that of the null model.
    """

    def __init__(
        self,
        model: HierarchicalModel,
        subjects: Sequence[SubjectSample],
        constraint: Constraint | None = None,
    ) -> None:
        self.model, self._constraint = model, constraint
        self.space = HyperparameterSpace(model)
        self._factors = DesignFactors(model.design)
        subject_count, size, _ = model.design.shape
        self._site_covariances = np.tile(_FLAT_VARIANCE * np.eye(size), (subject_count, 1, 1))
        self._residuals = np.zeros((subject_count, size))
        prior_means = model.offset + model.design @ model.prior_means
        self._log_constant = 0.0
        for k, subject in enumerate(subjects):
            indices, site = subject.indices, subject.site
            self._site_covariances[k][np.ix_(indices, indices)] = site.covariance
            self._residuals[k, indices] = site.mean - prior_means[k, indices]
            self._log_constant += site.log_mass - len(indices) * LOG_SQRT_TWO_PI
            self._log_constant += (size - len(indices)) * math.log(_FLAT_VARIANCE) / 2

    def apply_constraint(self, constraint: Constraint) -> LinearMixedModel:
        """Return the null model, with the same sites."""
        null_model = copy.copy(self)
        null_model._constraint = constraint
        return null_model

    def compute_log_density(self, positions: Array) -> Array:
        """Return the (batch,) log prior plus log likelihood. Its integral is the evidence."""
        pairs = self._iterate_effects(positions, [self._constraint])
        densities = np.concatenate([values.log_prior + effects.log_mass for values, (effects,) in pairs])
        return np.where(np.isfinite(densities), densities, -np.inf)

    def compute_null_log_ratios(self, positions: Array, constraints: Sequence[Constraint]) -> Array:
        """Return the (constraint, batch) log likelihood under each constraint, minus that without it."""
        batches = self._iterate_effects(positions, [None, *constraints])
        log_masses = np.hstack([[effects.log_mass for effects in batch] for _, batch in batches])
        return log_masses[1:] - log_masses[0]

    def draw_populations(self, positions: Array, rng: np.random.Generator) -> PopulationDraws:
        """Draw the effects once at each of `positions`."""
        draws, roots = [], []
        for values, (effects,) in self._iterate_effects(positions, [None]):
            noise = rng.standard_normal(effects.means.shape)
            standardized = effects.means + np.matvec(_compute_roots(effects.covariances), noise)
            if self._constraint is not None:
                shifted = EffectDistribution(standardized, effects.covariances, effects.log_mass)
                standardized = shifted.apply_constraint(self._constraint, values.effect_sds).means
            draws.append(self.model.prior_means + values.effect_sds * standardized)
            roots.append(values.roots)
        return PopulationDraws(np.concatenate(draws), np.concatenate(roots))

    def compute_log_density_and_gradient(self, positions: Array) -> tuple[Array, Array]:
        """Return `compute_log_density` and its (batch, dimension) gradient, which may not be finite."""
        values = self.space.compute_values(positions)
        effects, precisions = self._condition_effects(values)
        effects, prior_moments = _constrain_effects(effects, self._constraint, values)
        # By Fisher's identity, each gradient is the posterior mean of that of the complete-data likelihood.
        factors = self._factors
        (subject_count, size), count = self._residuals.shape, len(positions)
        rank = factors.covariates.shape[1]
        bases = factors.bases * values.effect_sds[:, None]
        moments = (bases @ effects.covariances @ bases.mT).reshape(count, rank, size, rank, size)
        moments = factors.products @ moments.transpose(1, 3, 2, 4, 0).reshape(rank**2, size**2 * count)
        means = factors.covariates @ np.matvec(bases, effects.means).T.reshape(rank, size * count)
        residuals = self._residuals[:, :, None] - means.reshape(subject_count, size, count)
        moments = moments.reshape(precisions.shape)
        moments += residuals[:, :, None] * residuals[:, None]
        covariance_gradient = sum_quadratic_products(precisions, moments).transpose(2, 0, 1).copy() / 2
        gradient = self.space.compute_gradient(
            values, covariance_gradient, effects.second_moments - prior_moments
        )
        return values.log_prior + effects.log_mass, gradient

    def _iterate_effects(
        self, positions: Array, constraints: Sequence[Constraint | None]
    ) -> Iterator[tuple[Hyperparameters, list[EffectDistribution]]]:
        for first in range(0, len(positions), BATCH_SIZE):
            with np.errstate(all="ignore"):
                values = self.space.compute_values(positions[first : first + BATCH_SIZE])
                effects, _ = self._condition_effects(values)
                constrained = [
                    _constrain_effects(effects, constraint, values)[0] for constraint in constraints
                ]
            yield values, constrained

    def _condition_effects(self, values: Hyperparameters) -> tuple[EffectDistribution, Array]:
        """Return the effects' posterior, and the site means' (subject, row, column, batch) precisions."""
        factors = self._factors
        (subject_count, size), count = self._residuals.shape, len(values.positions)
        rank = factors.covariates.shape[1]
        precisions = self._site_covariances[..., None] + values.covariances.transpose(1, 2, 0).copy()
        log_determinants = invert_in_place(precisions).sum(axis=0)
        scaled = (self._residuals[:, None] @ precisions.reshape(subject_count, size, -1))[:, 0]
        squared_distances = self._residuals.ravel() @ scaled.reshape(-1, count)
        bases = factors.bases * values.effect_sds[:, None]
        information = factors.products.T @ precisions.reshape(subject_count, -1)
        information = information.reshape(rank, rank, size, size, count).transpose(4, 0, 2, 1, 3)
        information = bases.mT @ information.reshape(count, rank * size, rank * size) @ bases
        covariances, effect_log_determinants = invert_matrices(information + np.eye(bases.shape[2]))
        slopes = np.vecmat((factors.covariates.T @ scaled).reshape(rank * size, count).T, bases)
        means = np.matvec(covariances, slopes)
        deviance = log_determinants + effect_log_determinants + squared_distances - np.vecdot(means, slopes)
        return EffectDistribution(means, covariances, self._log_constant - deviance / 2), precisions


def _constrain_effects(
    posterior: EffectDistribution, constraint: Constraint | None, values: Hyperparameters
) -> tuple[EffectDistribution, Array | float]:
    """Return the posterior under the prior conditioned on `constraint`, and that prior's second moments."""
    if constraint is None:
        return posterior, 1.0
    count, size = posterior.means.shape
    prior = EffectDistribution(np.zeros((count, size)), np.eye(size), np.zeros(count))
    prior = prior.apply_constraint(constraint, values.effect_sds)
    posterior = posterior.apply_constraint(constraint, values.effect_sds)
    log_mass = posterior.log_mass - prior.log_mass
    return EffectDistribution(posterior.means, posterior.covariances, log_mass), prior.second_moments


def _compute_roots(covariances: Array) -> Array:
    try:
        return np.linalg.cholesky(covariances)
    except np.linalg.LinAlgError:
        return compute_matrix_power(covariances, 0.5)
