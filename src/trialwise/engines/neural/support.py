"""The support of the likelihood, to which a network's approximate draws are restricted.

Without lapses, a non-decision time at or above a response time has zero likelihood. The limits are found by
bisection on the likelihood, so they apply to any parameter with an upper limit, in any observation model.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.expressions import Latents, TrialExpression
from trialwise.engines.neural.layout import MAX_NORMAL_SCORE
from trialwise.models.binding import BoundModel

BISECTION_STEPS = 26
# A limit lies where the trial's log likelihood is this far below its peak, at every pilot draw.
MAX_LOG_LIKELIHOOD_DROP = 12.0
# The candidates for a limit, as distances from the support's edge in fractions of the range below it.
EDGE_DISTANCES = 2.0 ** -np.arange(0.25, 13, 0.5)


@dataclass(frozen=True)
class LikelihoodSupport:
    """`upper_limits` maps each limited parameter to its (trial,) limits; inf on trials without one."""

    bound: BoundModel
    upper_limits: dict[str, Array]

    @staticmethod
    def from_pilot_draws(bound: BoundModel, pilot_draws: Latents) -> LikelihoodSupport:
        """Find each parameter's limits, with the other parameters at a few approximate posterior draws."""
        if not has_bounded_support(bound):
            return LikelihoodSupport(bound, {})
        values = bound.evaluate_parameters(pilot_draws)
        with np.errstate(all="ignore"):
            limits = {name: _find_parameter_limits(bound, values, name) for name in values}
        return LikelihoodSupport(
            bound, {name: limit for name, limit in limits.items() if np.isfinite(limit).any()}
        )

    def find_score_limits(self) -> dict[str, float]:
        """Return upper limits of the normal scores of statics that alone determine a limited parameter."""
        limits = {}
        for parameter, limit in self.upper_limits.items():
            expression = self.bound.parameters[parameter]
            names = expression.statics & self.bound.priors.keys()
            if not expression.latent_paths and len(names) == 1:
                limits[next(iter(names))] = self._invert_static(expression, limit)
        return limits

    def find_path_limits(self, statics: Arrays) -> dict[str, Array]:
        """Return (draw or 1, trial) upper limits of continuous paths that a limited parameter reads alone."""
        limits: dict[str, Array] = {}
        for parameter, limit in self.upper_limits.items():
            expression = self.bound.parameters[parameter]
            is_only_path = sum(mask.astype(int) for mask in expression.latent_paths.values()) == 1
            for name, mask in expression.latent_paths.items():
                if not (expression.has_memory or self.bound.latent_paths[name].space.state_count):
                    path_limit = self._invert_path(
                        expression, name, np.where(mask & is_only_path, limit, np.inf), statics
                    )
                    limits[name] = np.minimum(path_limit, limits.get(name, np.inf))
        return limits

    def _invert_static(self, expression: TrialExpression, limit: Array) -> float:
        def is_allowed(score: Array) -> Array:
            statics = self.bound.compute_statics(np.full((1, len(self.bound.priors)), score))
            return np.asarray(np.all(expression.evaluate(Latents(statics)) <= limit))

        return float(_bisect_upper_limit(is_allowed, -MAX_NORMAL_SCORE, MAX_NORMAL_SCORE))

    def _invert_path(self, expression: TrialExpression, name: str, limit: Array, statics: Arrays) -> Array:
        other_paths = {
            key: np.full((1, 1), self.bound.latent_paths[key].space.bounds[0])
            for key in expression.latent_paths
        }

        def is_allowed(values: Array) -> Array:
            paths = other_paths | {name: np.atleast_2d(values)}
            return ~(expression.evaluate(Latents(statics, paths)) > limit)

        return _bisect_upper_limit(is_allowed, *self.bound.latent_paths[name].space.bounds)

    def compute_support_mask(self, latents: Latents, draw_count: int) -> Array:
        """Return the (draw,) mask of the joint draws with a positive likelihood."""
        if not has_bounded_support(self.bound):
            return np.ones(draw_count, dtype=bool)
        with np.errstate(all="ignore"):
            terms = self.bound.log_likelihood(latents.statics, latents.latent_paths)
        return np.broadcast_to(np.isfinite(terms).all(axis=1), draw_count)


def has_bounded_support(bound: BoundModel) -> bool:
    """Return whether the likelihood is known and can be 0."""
    return bound.model.observation.implements_method("log_density") and not bound.has_lapses


def _find_parameter_limits(bound: BoundModel, values: Arrays, name: str) -> Array:
    declared = bound.declarations[name]
    trial_count = len(bound.trials)
    extremes = declared.constant_prior.from_score(np.array([-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE]))
    low, high = np.clip(np.where(np.isfinite(declared.bounds), declared.bounds, extremes), *declared.limits)

    def compute_log_likelihood(value: Array | float) -> Array:
        return bound.likelihood.compute_non_lapse_log_likelihood({**values, name: np.array(value, ndmin=2)})

    if not np.isneginf(compute_log_likelihood(high)).any():
        return np.full(trial_count, np.inf)
    edges = _bisect_upper_limit(lambda value: compute_log_likelihood(value).max(axis=0) > -np.inf, low, high)
    has_edge = np.isfinite(edges)
    if not has_edge.any():
        return edges
    candidates = low + (np.where(has_edge, edges, high) - low) * (1 - EDGE_DISTANCES[:, None])
    terms = np.array([compute_log_likelihood(row) for row in candidates])
    is_plausible = (terms > terms.max(axis=0) - MAX_LOG_LIKELIHOOD_DROP).any(axis=1)
    # The first candidate past the last plausible one, so that no plausible value is cut off.
    index = np.minimum(len(candidates) - is_plausible[::-1].argmax(axis=0), len(candidates) - 1)
    return np.where(has_edge, candidates[index, np.arange(trial_count)], np.inf)


def _bisect_upper_limit(is_allowed: Callable[[Array], Array], low: float, high: float) -> Array:
    """Return the greatest allowed value, elementwise; inf unless `low` is allowed and `high` is not."""
    has_limit = is_allowed(np.array(low)) & ~is_allowed(np.array(high))
    if not has_limit.any():
        return np.full(has_limit.shape, np.inf)
    allowed = np.full(has_limit.shape, low, dtype=float)
    step = high - low
    for _ in range(BISECTION_STEPS):
        step /= 2
        allowed += step * is_allowed(allowed + step)
    return np.where(has_limit, allowed, np.inf)
