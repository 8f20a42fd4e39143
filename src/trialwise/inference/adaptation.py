"""Fitting the next proposal to all draws so far (Cornuet et al., 2012)."""

import math
from dataclasses import replace
from typing import NamedTuple

import numba
import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.inference.importance import ImportanceSample
from trialwise.inference.modes import MAX_STEP, compute_derivatives, count_simultaneous_gradients
from trialwise.inference.polynomial_transform import PolynomialTransform
from trialwise.inference.proposal import Proposal, ProposalMixture, compute_logsumexp
from trialwise.inference.target import Target
from trialwise.inference.weights import compute_effective_sample_size, draw_systematic_indices

MAX_COMPONENTS = 32
MAX_FITTED_POINTS = 2000
EM_ITERATIONS = 3
MIN_RESPONSIBILITY = 1e-3
# Weights are tempered by a power that shrinks by this factor, down to the minimum.
POWER_FACTOR, MIN_POWER = 0.9, 1e-12
# A ridge's far ends say most about its shape, so its transform is fitted to weights raised to this power.
RIDGE_WEIGHT_POWER = 0.6
# The weight and the variance factor of one wide component, which follows a ridge beyond the draws.
DEFENSIVE_WEIGHT, DEFENSIVE_INFLATION = 0.1, 4.0
# A transform extrapolates a ridge, which is worth a loss of this many nats for each of the draws so far.
MAX_TRANSFORM_LOSS = 0.1
# Below this effective fraction of the draws, a fitted mixture follows too few of them to show what it lacks.
LOW_EFFICIENCY = 0.08
LOCAL_WEIGHT = 0.02  # of each local component
# A local component's centre moves from its draw by this fraction of a Newton step.
LOCAL_STEP_FRACTION = 0.5


class LocalCoverage(NamedTuple):
    """Up to `max_count` local components go where the posterior is `min_ratio` times the fitted mixture."""

    max_count: int
    min_ratio: float


USUAL_COVERAGE, LOW_EFFICIENCY_COVERAGE = LocalCoverage(8, 8.0), LocalCoverage(32, 2.0)


class DrawHistory:
    """The draws of earlier proposals, weighted as if all came from the mixture of those proposals."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._rounds: list[tuple[int, ProposalMixture]] = []
        self._scores = np.empty((0, target.dimension))
        self._efficiency = 1.0
        self._log_posterior, self._log_mixture = np.empty(0), np.empty(0)

    def add_round(self, sample: ImportanceSample, proposal: ProposalMixture) -> None:
        """Add the draws of `sample`, which all came from `proposal`."""
        count, is_possible = len(sample.scores), np.isfinite(sample.log_weights)
        scores = sample.scores[is_possible]
        earlier_terms = [math.log(size) + earlier.log_density(scores) for size, earlier in self._rounds]
        own_term = math.log(count) + sample.log_proposal[is_possible]
        updated = np.logaddexp(self._log_mixture, math.log(count) + proposal.log_density(self._scores))
        self._log_mixture = np.concatenate([updated, compute_logsumexp(np.array([own_term, *earlier_terms]))])
        log_posterior = (sample.log_weights + sample.log_proposal)[is_possible]
        self._log_posterior = np.concatenate([self._log_posterior, log_posterior])
        self._scores = np.concatenate([self._scores, scores])
        self._rounds.append((count, proposal))
        self._efficiency = sample.efficiency

    def fit_proposal(self, rng: np.random.Generator, *, add_local: bool) -> ProposalMixture:
        """Refit the last proposal. `add_local` costs some gradients of the likelihood."""
        last_count, proposal = self._rounds[-1]
        if len(self._scores) <= self.target.dimension:
            return proposal
        log_weights = self._log_posterior - self._log_mixture
        # Tempered weights move the proposal only as far as the draws can vouch for.
        min_size = min(max(6 * self.target.dimension, last_count / 16), len(log_weights) / 2)
        weights = _temper_weights(log_weights, min_size)
        fitted = refit_proposal(proposal, *_thin_points(self._scores, weights, rng), rng)
        local = self._build_local_components(fitted, log_weights) if add_local else None
        if local is None:
            return ProposalMixture((fitted,), np.ones(1))
        local_weight = LOCAL_WEIGHT * len(local.weights)
        return ProposalMixture((fitted, local), np.array([1 - local_weight, local_weight]))

    def _build_local_components(self, fitted: Proposal, log_weights: Array) -> Proposal | None:
        """Cover the draws that would dominate the next weights (after Raftery and Bao, 2010).

        Each component takes its shape from the curvature at its own draw, so it needs no other draw nearby.
        """
        coverage = LOW_EFFICIENCY_COVERAGE if self._efficiency < LOW_EFFICIENCY else USUAL_COVERAGE
        log_evidence = compute_logsumexp(log_weights[:, None])[0]
        log_ratios = self._log_posterior - log_evidence - fitted.log_density(self._scores)
        uncovered = np.flatnonzero(log_ratios > math.log(coverage.min_ratio))
        if not len(uncovered):
            return None
        ranked = uncovered[np.argsort(-(log_ratios + log_weights)[uncovered])]
        max_count = min(coverage.max_count, count_simultaneous_gradients(self.target))
        points = self._scores[ranked[:max_count]]
        precisions = np.diag(np.linalg.inv(fitted.scales[fitted.weights.argmax()]))
        terms = self.target.compute_terms(points)
        gradients, curvatures = compute_derivatives(self.target, points, terms, precisions)
        offsets = points - points[:, None]
        is_distant = (offsets @ curvatures * offsets).sum(axis=2) > self.target.dimension
        kept: list[int] = []
        for index in range(len(points)):
            if is_distant[kept, index].all():
                kept.append(index)
        scales = np.linalg.inv(curvatures[kept])
        steps = np.clip((scales @ gradients[kept, :, None])[..., 0], -MAX_STEP, MAX_STEP)
        return Proposal(np.full(len(kept), 1 / len(kept)), points[kept] + LOCAL_STEP_FRACTION * steps, scales)


def _temper_weights(log_weights: Array, min_size: float) -> Array:
    """Return the weights, raised to about the largest power up to 1 that leaves this effective size."""
    power = 1.0
    while power > MIN_POWER and compute_effective_sample_size(power * log_weights) < min_size:
        power *= POWER_FACTOR
    return special.softmax(power * log_weights)


def _thin_points(points: Array, weights: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return at most `MAX_FITTED_POINTS` points with unbiased weights, favouring the distribution's tails."""
    probabilities = special.softmax(RIDGE_WEIGHT_POWER * np.log(np.maximum(weights, 1e-300)))
    indices = np.unique(draw_systematic_indices(probabilities, MAX_FITTED_POINTS, rng))
    is_certain = probabilities[indices] * MAX_FITTED_POINTS >= 1
    thinned = weights[indices] / np.where(is_certain, 1, probabilities[indices] * MAX_FITTED_POINTS)
    return points[indices], thinned / thinned.sum()


def refit_proposal(
    proposal: ProposalMixture, points: Array, weights: Array, rng: np.random.Generator
) -> Proposal:
    """Fit weighted points by expectation-maximisation, with more components if they can bear it."""
    dimension, effective = points.shape[1], 1 / np.square(weights).sum()
    # Each component keeps the weight of d points on where it was, so that none can collapse.
    prior_weight = dimension / effective
    assignments = _compute_responsibilities(proposal, points) * weights
    masses = assignments.sum(axis=1)
    kept = np.argsort(-masses)[:MAX_COMPONENTS]
    kept = kept[masses[kept] >= min(0.5 / effective, masses.max())]
    transform = _fit_useful_transform(points, weights, assignments[kept], prior_weight)
    if transform is not None:
        points = transform.apply_inverse(points)
    overall = _fit_single_component(points, weights)
    if transform is None and all(part.transform is None for part in proposal.proposals):
        means = np.concatenate([part.means for part in proposal.proposals])[kept]
        scales = np.concatenate([part.scales for part in proposal.proposals])[kept]
        start = Proposal(masses[kept] / masses[kept].sum(), means, scales)
    else:
        # The old components describe other coordinates, so only their assignments carry over.
        start = _run_maximization_step(overall, points, assignments[kept], prior_weight)
    component_count = len(start.weights)
    if component_count < MAX_COMPONENTS and effective > 2 * dimension * (dimension + 3) * (
        component_count + 1
    ):
        start = _split_components(start, rng)
    fitted = start
    for _ in range(EM_ITERATIONS if len(start.weights) > 1 else 1):
        fitted = _run_maximization_step(
            start, points, _compute_responsibilities(fitted, points) * weights, prior_weight
        )
    if transform is None:
        return fitted
    return replace(_add_defensive_component(fitted, overall), transform=transform)


def _fit_single_component(points: Array, weights: Array) -> Proposal:
    covariance = np.atleast_2d(np.cov(points.T, aweights=weights, ddof=0))
    return Proposal.from_location_and_scale(weights @ points, covariance)


def _fit_useful_transform(
    points: Array, weights: Array, assignments: Array, prior_weight: float
) -> PolynomialTransform | None:
    """Return a transform unless it widens the components, as one that spans crossing ridges does."""
    ridge_weights = weights**RIDGE_WEIGHT_POWER
    transform = PolynomialTransform.fit(points, ridge_weights / ridge_weights.sum())
    if transform is None:
        return None

    def compute_entropy(coordinates: Array) -> float:
        overall = _fit_single_component(coordinates, weights)
        fitted = _run_maximization_step(overall, coordinates, assignments, 0.01 * prior_weight)
        return 0.5 * fitted.weights @ np.linalg.slogdet(fitted.scales)[1]

    chance_gain = 0.5 * np.count_nonzero(transform.coefficients) * np.square(weights).sum()
    gain = compute_entropy(points) - compute_entropy(transform.apply_inverse(points)) - chance_gain
    return transform if gain > -MAX_TRANSFORM_LOSS else None


def _compute_responsibilities(proposal: Proposal | ProposalMixture, points: Array) -> Array:
    terms = proposal.compute_component_terms(points)
    responsibilities = np.exp(np.maximum(terms - terms.max(axis=0), -50, dtype=np.float32))
    responsibilities /= responsibilities.sum(axis=0)
    return responsibilities * (responsibilities > MIN_RESPONSIBILITY)


def _run_maximization_step(
    prior: Proposal, points: Array, assignments: Array, prior_weight: float
) -> Proposal:
    """Return the components with these (component, point) weights, each shrunk toward `prior`'s."""
    masses = assignments.sum(axis=1) + prior_weight
    means = (assignments @ points + prior_weight * prior.means) / masses[:, None]
    scatter = prior_weight * np.broadcast_to(prior.scales, (*means.shape, means.shape[1]))
    scatter = np.ascontiguousarray(scatter)
    _add_scatter(np.ascontiguousarray(points), np.ascontiguousarray(assignments), means, scatter)
    return Proposal(masses / masses.sum(), means, scatter / masses[:, None, None])


@numba.njit(cache=True, fastmath={"contract"})
def _add_scatter(points: Array, assignments: Array, means: Array, scatter: Array) -> None:
    """Add each component's weighted outer products. Most `assignments` are 0."""
    count, dimension = points.shape
    offsets = np.empty(dimension)
    for component in range(len(means)):
        for index in range(count):
            if assignments[component, index] > 0:
                for row in range(dimension):
                    offsets[row] = points[index, row] - means[component, row]
                    factor = assignments[component, index] * offsets[row]
                    for column in range(row + 1):
                        scatter[component, row, column] += factor * offsets[column]
        for row in range(dimension):
            for column in range(row):
                scatter[component, column, row] = scatter[component, row, column]


def _split_components(proposal: Proposal, rng: np.random.Generator) -> Proposal:
    """Halve every large component along a random direction, most likely a long one."""
    components = []
    for weight, mean, scale in zip(proposal.weights, proposal.means, proposal.scales, strict=True):
        if weight <= max(0.1, 0.5 * proposal.weights.max()):
            components.append((weight, mean, scale))
            continue
        direction = scale @ rng.standard_normal(len(mean))
        shift = 0.7 * direction / np.sqrt(direction @ np.linalg.solve(scale, direction))
        components += [(weight / 2, mean + sign * shift, scale - np.outer(shift, shift)) for sign in (1, -1)]
    weights, means, scales = map(np.array, zip(*components, strict=True))
    return Proposal(weights, means, scales)


def _add_defensive_component(proposal: Proposal, overall: Proposal) -> Proposal:
    return Proposal(
        np.append((1 - DEFENSIVE_WEIGHT) * proposal.weights, DEFENSIVE_WEIGHT),
        np.concatenate([proposal.means, overall.means]),
        np.concatenate([proposal.scales, DEFENSIVE_INFLATION * overall.scales]),
    )
