"""Fitting a symmetric mixture to weighted particles, by stochastic expectation-maximisation.

A sample covariance in many dimensions needs thousands of draws. The covariance of the gradients errs in the
same directions, so the geometric mean of the one and the other's inverse is exact for a normal posterior,
however few the draws. Only directions in which the draws are much wider than that keep their sample variance.
"""

import math
from dataclasses import replace

import numpy as np

from trialwise.arrays import Array
from trialwise.inference.gradient.mixture import Component, SymmetricMixture
from trialwise.inference.gradient.target import GradientTarget, Particles

MAX_COMPONENTS = 16
# Successive states of a chain are correlated, so this many count as one.
AUTOCORRELATION_TIME = 2.0
# The previous component counts as this many draws for each parameter.
PRIOR_DRAWS_PER_PARAMETER = 0.25
# A component is halved at this many draws for each parameter, and this ratio of a variance to the metric's.
SPLIT_DRAWS_PER_PARAMETER, SPLIT_VARIANCE_RATIO = 6, 2.0
# The fraction of the weight that is divided equally among the components.
UNIFORM_WEIGHT_FRACTION = 0.15


def refit_mixture(
    mixture: SymmetricMixture,
    target: GradientTarget,
    particles: Particles,
    weights: Array,
    rng: np.random.Generator,
    min_mass: float = 0.0,
) -> SymmetricMixture:
    """Return `mixture` after one step toward the `particles`, without the components under `min_mass`.

    A component whose draws are far from normal is halved.
    """
    particles, labels, _ = mixture.align_particles(
        target, particles, mixture.compute_terms(particles.scores), rng
    )
    masses = np.bincount(labels, weights / weights.sum(), len(mixture.components))
    kept = [label for label in np.argsort(-masses) if masses[label] >= min_mass]
    components, spare_count = [], MAX_COMPONENTS - len(kept)
    for label in kept:
        rows = np.flatnonzero((labels == label) & (weights > 0))
        members, member_weights = particles.take_rows(rows), weights[rows] / weights.sum()
        component, direction = _fit_component(mixture.components[label], members, member_weights)
        if direction is None or spare_count <= 0:
            components.append(component)
            continue
        spare_count -= 1
        is_above = (members.scores - component.mean) @ direction > 0
        components += [
            _fit_component(component, members.take_rows(half), member_weights[half])[0]
            for half in (is_above, ~is_above)
        ]
    floor = UNIFORM_WEIGHT_FRACTION / len(components)
    components = [replace(c, weight=(1 - UNIFORM_WEIGHT_FRACTION) * c.weight + floor) for c in components]
    return SymmetricMixture(components, mixture.symmetry)


def _fit_component(previous: Component, members: Particles, weights: Array) -> tuple[Component, Array | None]:
    """Return the component of the weighted `members`, and the direction across which to halve it, if any."""
    mass, dimension = float(weights.sum()), len(previous.mean)
    if not mass > 1e-100:
        return replace(previous, weight=0.0), None
    weights = weights / mass
    count = 1 / np.square(weights).sum() / AUTOCORRELATION_TIME
    fraction = count / (count + PRIOR_DRAWS_PER_PARAMETER * dimension)
    mean = fraction * weights @ members.scores + (1 - fraction) * previous.mean
    # Where the previous metric is the identity, the previous draws and gradients have one covariance.
    root = np.linalg.cholesky(previous.metric)
    inverse_root = np.linalg.inv(root)
    prior = (1 - fraction) * inverse_root @ previous.scale @ inverse_root.T
    offsets = (members.scores - mean) @ inverse_root.T
    gradients = (members.posterior_gradient - weights @ members.posterior_gradient) @ root
    covariance, information = (fraction * (rows.T * weights) @ rows + prior for rows in (offsets, gradients))
    # The metric M solves M information M = covariance. It is the identity in the basis `axes`.
    covariance_root = np.linalg.cholesky(covariance)
    products, rotation = np.linalg.eigh(covariance_root.T @ information @ covariance_root)
    ratios = np.sqrt(np.maximum(products, 1e-12))
    axes = root @ covariance_root @ rotation / np.sqrt(ratios)
    # Sampling noise alone spreads the ratios up to the edge of the Marchenko-Pastur law.
    noise = (1 + math.sqrt(fraction * dimension / count)) ** 2 - 1
    variances = np.maximum(ratios - noise, 1)
    component = Component(mass, mean, axes * variances @ axes.T, axes @ axes.T)
    can_split = count > SPLIT_DRAWS_PER_PARAMETER * dimension and variances[-1] > SPLIT_VARIANCE_RATIO
    return component, np.linalg.inv(axes)[-1] if can_split else None
