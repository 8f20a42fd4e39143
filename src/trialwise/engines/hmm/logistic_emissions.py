"""Emissions of two responses whose log odds are affine in the static parameters."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.hmm.emissions import EmissionBlock, GeneralEmissions
from trialwise.engines.hmm.kernels import MIN_EMISSION, convert_odds_to_emissions, differentiate_logistic
from trialwise.engines.hmm.state_expressions import (
    AffineMap,
    build_latents,
    evaluate_in_state,
    find_prior_indices,
    find_state_statics,
)
from trialwise.inference.score_map import compute_values, draw_probe_scores
from trialwise.models.binding import BoundModel

_GUESS_PROBABILITY = 0.5
# Single precision cannot tell a lapse rate above this from 1.
_MAX_LAPSE_RATE = 1 - 1e-6
# The relative difference from the general emissions that rounding can explain.
_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class LogisticEmissions:
    """Single-precision emissions (1 - lapse) logistic(log odds) + lapse / 2.

    Attributes
    ----------
    bound
        The model.
    indices, designs
        For each state, the parameters that it reads, and the (trial, parameter + 1) matrix that maps them
        and a 1 to the log odds against the observed response.
    """

    bound: BoundModel
    indices: list[Array]
    designs: list[Array]

    @staticmethod
    def from_general(general: GeneralEmissions) -> LogisticEmissions | None:
        """Return emissions that equal `general`, or None if those do not have this form."""
        bound = general.bound
        observation = bound.model.observation
        if observation.timed or not observation.implements_method("log_odds"):
            return None

        def compute_log_odds(latents: Latents, state: int) -> Array:
            values = {
                name: evaluate_in_state(node, latents, state) for name, node in bound.parameters.items()
            }
            return observation.log_odds(bound.likelihood.data, values)

        indices, designs = [], []
        for state in range(general.state_count):
            names = [name for node in bound.parameters.values() for name in find_state_statics(node, state)]
            indices.append(find_prior_indices(bound, names))
            affine_map = AffineMap.from_function(partial(compute_log_odds, state=state), bound, indices[-1])
            if affine_map is None:
                return None
            designs.append(-np.column_stack([affine_map.matrix.T, affine_map.offset]).astype(np.float32))
        emissions, probes = (
            LogisticEmissions(bound, indices, designs),
            compute_values(bound, draw_probe_scores(len(bound.priors))),
        )
        with np.errstate(all="ignore"):
            expected = np.exp(general.compute_log_emissions(build_latents(bound, probes), len(probes)))
            values = emissions.evaluate_block(probes).values.transpose(0, 2, 1)
        return emissions if np.allclose(values, expected, _TOLERANCE, 2 * MIN_EMISSION) else None

    def evaluate_block(self, statics: Array) -> EmissionBlock:
        """Return the emissions at (draw, prior) `statics`."""
        draw_count, unscored = len(statics), np.flatnonzero(~self.bound.likelihood.scored)
        lapse_indices = find_prior_indices(self.bound, ["lapse"])
        lapse_rates = statics[:, lapse_indices].sum(axis=1) + self.bound.fixed_values.get("lapse", 0.0)
        lapse_rates = np.minimum(lapse_rates, _MAX_LAPSE_RATE)
        weights, floors = np.array([1 - lapse_rates, _GUESS_PROBABILITY * lapse_rates], np.float32)
        values = np.empty((len(self.designs), len(self.bound.trials), draw_count), np.float32)
        for indices, design, state_values in zip(self.indices, self.designs, values, strict=True):
            coefficients = np.vstack([statics.T[indices], np.ones(draw_count)]).astype(np.float32)
            np.exp(np.matmul(design, coefficients, out=state_values), out=state_values)
            convert_odds_to_emissions(state_values, weights, floors)
        values[:, unscored] = 1

        def compute_gradient(smoothed: Array) -> Array:
            smoothed[:, unscored] = 0
            gradient, by_floor = np.zeros_like(statics), np.zeros(draw_count)
            for state, (indices, design) in enumerate(zip(self.indices, self.designs, strict=True)):
                by_floor += differentiate_logistic(smoothed[state], values[state], weights, floors)
                gradient[:, indices] -= (design.T @ smoothed[state])[:-1].T
            # Scaling the weight and the floor alike scales the likelihood of each scored trial.
            by_weight = (len(self.bound.trials) - len(unscored) - floors * by_floor) / weights
            gradient[:, lapse_indices] += (_GUESS_PROBABILITY * by_floor - by_weight)[:, None]
            return gradient

        return EmissionBlock(values, 0.0, compute_gradient)
