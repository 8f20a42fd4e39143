"""Each trial's likelihood in each hidden state, and the gradient through it.

By Fisher's identity, the gradient of the log likelihood is that of each state's log emission, weighted by the
state's smoothed probability.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import InverseLinkNode, Latents, TrialExpression
from trialwise.engines.hmm.state_expressions import (
    AffineMap,
    build_latents,
    evaluate_in_state,
    find_prior_indices,
    find_state_statics,
)
from trialwise.models.binding import BoundModel
from trialwise.vector_math import exp_array

# Finite differences move a value by this fraction of its size, and by at least the second number.
RELATIVE_STEP, MIN_STEP = 1e-6, 1e-8
# Steps of a density's parameters are larger by this factor, since parts of it may be in single precision.
DENSITY_STEP_FACTOR = 100


class EmissionBlock(NamedTuple):
    """The emissions of a block of draws.

    Attributes
    ----------
    values
        The (state, trial, draw) likelihoods, divided by a factor that the states share.
    log_scale
        The (draw,) sum over trials of that factor's logarithm.
    compute_gradient
        Maps the (state, trial, draw) smoothed probabilities, which it may overwrite, to the (draw, prior)
        gradient by the static parameters.
    """

    values: Array
    log_scale: Array | float
    compute_gradient: Callable[[Array], Array]


def scale_emissions(log_emissions: Array) -> tuple[Array, Array]:
    """Return (state, trial, draw) likelihoods of at most 1, and the (draw, trial) log of their divisor."""
    log_scales = log_emissions.max(axis=0)
    return exp_array((log_emissions - log_scales).transpose(0, 2, 1)), log_scales


@dataclass(frozen=True)
class _Predictor:
    """An observation parameter in one state, on its link's scale, with the indices of its statics."""

    name: str
    node: TrialExpression
    apply_inverse_link: Callable[[Array], Array]
    indices: Array
    affine_map: AffineMap | None


@dataclass(frozen=True, eq=False)
class GeneralEmissions:
    """The emissions of any observation model, differentiated numerically in each of its parameters."""

    bound: BoundModel
    state_count: int

    def compute_log_emissions(self, latents: Latents, draw_count: int) -> Array:
        """Return the (state, draw, trial) log likelihoods."""
        log_emissions = np.empty((self.state_count, draw_count, len(self.bound.trials)))
        for state in range(self.state_count):
            log_emissions[state] = self.bound.likelihood.compute_pointwise_log_likelihood(
                self.evaluate_parameters(latents, state), latents.statics
            )
        return log_emissions

    def evaluate_block(self, statics: Array) -> EmissionBlock:
        """Return the emissions at (draw, prior) `statics`."""
        latents = build_latents(self.bound, statics)
        log_emissions = self.compute_log_emissions(latents, len(statics))
        values, log_scales = scale_emissions(log_emissions)

        def compute_gradient(smoothed: Array) -> Array:
            return np.sum(
                [
                    self._differentiate_state(statics, latents, k, log_emissions[k], smoothed[k].T.copy())
                    for k in range(self.state_count)
                ],
                axis=0,
            )

        return EmissionBlock(values, log_scales.sum(axis=1), compute_gradient)

    def evaluate_parameters(self, latents: Latents, state: int) -> dict[str, Array]:
        """Return the observation parameters in `state`."""
        return {name: evaluate_in_state(node, latents, state) for name, node in self.bound.parameters.items()}

    @cached_property
    def _predictors(self) -> list[list[_Predictor]]:
        """For each state, the parameters that depend on an inferred static parameter."""
        predictors: list[list[_Predictor]] = [[] for _ in range(self.state_count)]
        for name, expression in self.bound.parameters.items():
            has_link = isinstance(expression, InverseLinkNode)
            node = expression.inputs[0] if has_link else expression
            inverse_link = expression.apply if isinstance(expression, InverseLinkNode) else np.asarray
            for state, state_predictors in enumerate(predictors):
                indices = find_prior_indices(self.bound, find_state_statics(node, state))
                if len(indices):
                    function = partial(evaluate_in_state, node, state=state)
                    affine_map = AffineMap.from_function(function, self.bound, indices)
                    state_predictors.append(_Predictor(name, node, inverse_link, indices, affine_map))
        return predictors

    @cached_property
    def _rate_indices(self) -> Array:
        """The indices of the lapse and omission rates."""
        records = self.bound.static_parameters.values()
        return find_prior_indices(self.bound, [r.name for r in records if r.role in ("lapse", "omission")])

    def _differentiate_state(
        self, statics: Array, latents: Latents, state: int, log_emissions: Array, weights: Array
    ) -> Array:
        """Return the (draw, prior) gradient of the sum of the (draw, trial) `weights` * `log_emissions`."""
        likelihood, parameters = self.bound.likelihood, self.evaluate_parameters(latents, state)
        gradient = np.zeros_like(statics)
        for predictor in self._predictors[state]:
            values = evaluate_in_state(predictor.node, latents, state)
            step = DENSITY_STEP_FACTOR * _compute_steps(values)
            moved = parameters | {predictor.name: predictor.apply_inverse_link(values + step)}
            changes = likelihood.compute_pointwise_log_likelihood(moved, latents.statics) - log_emissions
            slopes = _replace_undefined(weights * changes / step)
            if predictor.affine_map is not None:
                matrix = predictor.affine_map.matrix
                slopes = slopes if matrix.shape[1] > 1 else slopes.sum(axis=1, keepdims=True)
                gradient[:, predictor.indices] += slopes @ matrix.T
                continue
            for index in predictor.indices:
                moved_latents, steps = self._move_static(statics, index)
                changes = evaluate_in_state(predictor.node, moved_latents, state) - values
                gradient[:, index] += _replace_undefined(slopes * changes).sum(axis=1) / steps
        if len(self._rate_indices):
            non_lapse = likelihood.compute_non_lapse_log_likelihood(parameters)
            non_lapse = np.broadcast_to(non_lapse, log_emissions.shape)
        for index in self._rate_indices:
            moved_latents, steps = self._move_static(statics, index)
            changes = (
                likelihood.mixture.compute_log_likelihood(non_lapse, moved_latents.statics) - log_emissions
            )
            gradient[:, index] += _replace_undefined(weights * changes).sum(axis=1) / steps
        return gradient

    def _move_static(self, statics: Array, index: int) -> tuple[Latents, Array]:
        moved, steps = statics.copy(), _compute_steps(statics[:, index])
        moved[:, index] += steps
        return build_latents(self.bound, moved), steps


def _compute_steps(values: Array) -> Array:
    return RELATIVE_STEP * np.abs(values) + MIN_STEP


def _replace_undefined(terms: Array) -> Array:
    """Replace by 0 the terms of unscored trials and of impossible states, which are not finite."""
    return np.where(np.isfinite(terms), terms, 0.0)
