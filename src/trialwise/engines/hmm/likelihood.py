"""The likelihood of a hidden Markov model and its gradient, for batches of static parameters."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array, Arrays, retain_heap_pages
from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.transitions.markov_chain import DiscreteKernel
from trialwise.engines.hmm.emissions import GeneralEmissions, scale_emissions
from trialwise.engines.hmm.kernels import run_backward_pass, run_forward_pass, sum_logarithms
from trialwise.engines.hmm.logistic_emissions import LogisticEmissions
from trialwise.engines.hmm.state_expressions import build_latents, find_prior_indices
from trialwise.engines.hmm.transitions import TransitionTable
from trialwise.inference.score_map import ScoreMap
from trialwise.inference.target import DENSITY_STEPS, SINGLE_PRECISION_OVERHEAD_CELLS, Target
from trialwise.models.binding import BoundModel
from trialwise.models.single_precision_likelihood import SinglePrecisionLikelihood

# The draws of one pass fill this many bytes, which are a few vector registers.
BLOCK_BYTES, VECTOR_BYTES = 256, 32
SINGLE_PRECISION_LANES = VECTOR_BYTES // 4
SINGLE_PRECISION_BATCH_CELLS = 2**17  # (draw, trial) cells
# A finite difference moves a probability by this fraction of its distance from 0 or 1.
RELATIVE_STEP, MIN_STEP = 1e-5, 1e-30
# Emissions that are divided by are at least this fraction of the trial's largest.
_MIN_RELATIVE_EMISSION = 1e-100


class StateMarginals(NamedTuple):
    """The (state, trial, draw) probabilities given the earlier trials, those and the current one, and all.

    `emissions` and `log_scales` are those of `scale_emissions`, and `matrices` the transitions.
    """

    predicted: Array
    filtered: Array
    smoothed: Array
    emissions: Array
    log_scales: Array
    matrices: Array


@dataclass(frozen=True, eq=False)
class HiddenMarkovLikelihood:
    """The likelihood of a model whose only latent path is a chain of hidden states."""

    bound: BoundModel

    @cached_property
    def transitions(self) -> TransitionTable:
        (path,) = self.bound.latent_paths.values()
        assert isinstance(path.transition, DiscreteKernel)
        return TransitionTable(path, path.transition)

    @property
    def state_count(self) -> int:
        return self.transitions.path.space.state_count or 0

    @cached_property
    def _general_emissions(self) -> GeneralEmissions:
        return GeneralEmissions(self.bound, self.state_count)

    @property
    def _has_fixed_transitions(self) -> bool:
        """A fixed transition probability may be 0, and single precision would then lose a state for good."""
        return bool(self.bound.fixed_values.keys() & self.transitions.path.settings.values())

    @cached_property
    def _logistic_emissions(self) -> LogisticEmissions | None:
        return (
            None if self._has_fixed_transitions else LogisticEmissions.from_general(self._general_emissions)
        )

    @cached_property
    def _score_map(self) -> ScoreMap:
        return ScoreMap(self.bound)

    def compute_pointwise_log_likelihood(self, scores: Array) -> Array:
        """Return the (draw, trial) log p(trial | earlier trials), for (draw, static parameter) scores."""
        statics = self.bound.compute_statics(scores)
        with np.errstate(all="ignore"):
            log_emissions = self._general_emissions.compute_log_emissions(Latents(statics), len(scores))
            emissions, log_scales = scale_emissions(log_emissions)
            coefficients = self.transitions.compute_coefficients(statics, len(scores))
            predictive, _ = self._filter_states(emissions, self.transitions.compute_matrices(coefficients)[1])
            terms = log_scales + np.log(predictive).T
        return np.where(np.isnan(terms), -np.inf, terms)

    def build_target(self) -> Target:
        """Return the posterior of the static parameters, in single precision where that suffices."""
        single = SinglePrecisionLikelihood.from_bound_model(self.bound)
        if single is None or self._has_fixed_transitions:
            return Target.from_bound_model(self.bound, self.compute_pointwise_log_likelihood, **DENSITY_STEPS)
        return Target.from_bound_model(
            self.bound,
            partial(self._compute_single_precision_terms, single),
            min_batch_size=max(SINGLE_PRECISION_BATCH_CELLS // len(self.bound.trials), 1),
            call_overhead_cells=self.state_count * SINGLE_PRECISION_OVERHEAD_CELLS,
            **DENSITY_STEPS,
        )

    def _compute_single_precision_terms(self, single: SinglePrecisionLikelihood, scores: Array) -> Array:
        draw_count = len(scores)
        # The loops over a part of a vector register would take longer than those over the whole.
        scores = scores.take(
            np.arange(draw_count + -draw_count % SINGLE_PRECISION_LANES), axis=0, mode="clip"
        )
        emissions = np.empty((self.state_count, len(self.bound.trials), len(scores)), np.float32)
        with np.errstate(all="ignore"):
            latents = Latents(self._score_map.compute_statics(scores))
            for state in range(self.state_count):
                parameters = self._general_emissions.evaluate_parameters(latents, state)
                emissions[state] = single.compute_pointwise_likelihood(parameters, latents.statics).T
            coefficients = self.transitions.compute_coefficients(latents.statics, len(scores))
            matrices = self.transitions.compute_matrices(coefficients.astype(np.float32))[1]
            predictive, _ = self._filter_states(emissions, matrices)
            return np.log(predictive, out=predictive).T[:draw_count]

    def compute_marginals(self, statics: Arrays, draw_count: int) -> StateMarginals:
        """Return the probabilities of the states, for (draw or 1,) `statics`."""
        log_emissions = self._general_emissions.compute_log_emissions(Latents(statics), draw_count)
        emissions, log_scales = scale_emissions(log_emissions)
        emissions = np.maximum(emissions, _MIN_RELATIVE_EMISSION, order="C")
        matrices = self.transitions.compute_matrices(
            self.transitions.compute_coefficients(statics, draw_count)
        )[1]
        predictive, probabilities = self._filter_states(emissions, matrices)
        filtered = probabilities[:, 1:].copy()
        run_backward_pass(emissions, matrices, self.transitions.indices, probabilities, predictive)
        predicted = filtered * predictive / emissions
        return StateMarginals(predicted, filtered, probabilities[:, 1:], emissions, log_scales, matrices)

    def compute_leave_one_out_terms(self, statics: Arrays, draw_count: int) -> Array:
        """Return the (draw, trial) log p(trial | all other trials), for (draw or 1,) `statics`."""
        marginals = self.compute_marginals(statics, draw_count)
        # Dividing a smoothed probability by its emission removes the trial's own outcome from it.
        return marginals.log_scales - np.log((marginals.smoothed / marginals.emissions).sum(axis=0)).T

    def compute_gradient(self, scores: Array) -> tuple[Array, Array]:
        """Return the (draw,) log likelihood and its (draw, static parameter) gradient by the `scores`."""
        retain_heap_pages()
        dtype = np.dtype(np.float32 if self._logistic_emissions else np.float64)
        block_size = BLOCK_BYTES // dtype.itemsize
        log_likelihood, gradient = np.empty(len(scores)), np.empty(scores.shape)
        for first in range(0, len(scores), block_size):
            rows = np.arange(first, min(first + block_size, len(scores)))
            # The loops over a part of a vector register would take longer than those over the whole.
            padding = -len(rows) % (VECTOR_BYTES // dtype.itemsize) if self._logistic_emissions else 0
            rows = np.pad(rows, (0, padding), "edge")
            with np.errstate(all="ignore"):
                log_likelihood[rows], gradient[rows] = self._differentiate_block(scores[rows], dtype)
        return log_likelihood, gradient

    def _differentiate_block(self, scores: Array, dtype: np.dtype) -> tuple[Array, Array]:
        statics, pull_back = self._score_map.evaluate(scores)
        setting_indices, coefficients, jacobian = self._differentiate_transitions(statics)
        steps, matrices = self.transitions.compute_matrices(coefficients.astype(dtype, order="C"))
        block = (self._logistic_emissions or self._general_emissions).evaluate_block(statics)
        predictive, probabilities = self._filter_states(block.values, matrices)
        by_matrix = run_backward_pass(
            block.values, matrices, self.transitions.indices, probabilities, predictive
        )
        by_coefficient = self.transitions.compute_coefficient_gradient(steps, by_matrix)
        by_static = block.compute_gradient(probabilities[:, 1:])
        by_static[:, setting_indices] += np.einsum("cijsd,cijd->ds", jacobian, by_coefficient)
        return sum_logarithms(predictive) + block.log_scale, pull_back(by_static)

    def _filter_states(self, emissions: Array, matrices: Array) -> tuple[Array, Array]:
        """Return the predictive and the filtered probabilities of `run_forward_pass`."""
        state_count, trial_count, draw_count = emissions.shape
        filtered = np.empty((state_count, trial_count + 1, draw_count), emissions.dtype)
        return run_forward_pass(emissions, matrices, self.transitions.indices, filtered), filtered

    def _differentiate_transitions(self, statics: Array) -> tuple[Array, Array, Array]:
        """Return the inferred settings' indices, the transitions' coefficients, and their Jacobian."""
        indices = find_prior_indices(self.bound, set(self.transitions.path.settings.values()))
        settings = statics.T[indices]
        steps = RELATIVE_STEP * np.abs(settings * (1 - settings)) + MIN_STEP
        moved = np.repeat(statics[None], len(indices) + 1, axis=0)
        moved[np.arange(len(indices)) + 1, :, indices] += steps
        moved_statics = build_latents(self.bound, moved.reshape(-1, moved.shape[2])).statics
        coefficients = self.transitions.compute_coefficients(moved_statics, moved.shape[0] * moved.shape[1])
        coefficients = coefficients.reshape(*coefficients.shape[:3], *moved.shape[:2])
        return indices, coefficients[..., 0, :], (coefficients[..., 1:, :] - coefficients[..., :1, :]) / steps
