"""The matrices that lead from one trial to the next, and the gradient through them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.transitions.markov_chain import DiscreteKernel

_MIN_PROBABILITY = 1e-300
# Keeps the exponential of a covariate's effect finite, by the size of a float in bytes.
_MAX_LOG_ODDS = {4: 60, 8: 300}


@dataclass(frozen=True, eq=False)
class TransitionTable:
    """The distinct transitions of `path`: powers of a step matrix, mixed with a fresh start.

    One more transition, the last, leads into the first trial.
    """

    path: LatentPath
    kernel: DiscreteKernel

    @cached_property
    def indices(self) -> Array:
        """The (trial,) index of the transition into each trial."""
        rows, indices = self.path.distinct_transitions
        return np.concatenate([[len(rows)], indices[1:]])

    @cached_property
    def _features(self) -> Array:
        """The (transition, 1 + covariate) regressors of the log odds, of which the first is constant."""
        contexts = self.path.distinct_transitions[0][:, 2]
        covariates = self.kernel.get_covariates(contexts) if self.kernel.get_slope_settings() else ()
        return np.column_stack([np.ones(len(contexts)), *covariates])

    @cached_property
    def _gaps(self) -> list[tuple[int, Array]]:
        """Each step count other than 1, with the indices of the transitions that it affects."""
        step_counts, resets, _ = self.path.distinct_transitions[0].T
        is_gap = (step_counts != 1) & (resets < 1)
        return [(int(n), np.flatnonzero(is_gap & (step_counts == n))) for n in np.unique(step_counts[is_gap])]

    @cached_property
    def _resets(self) -> tuple[Array, Array]:
        """The indices of the transitions with a fresh start, and its (transition, 1, 1, 1) probability."""
        resets = self.path.distinct_transitions[0][:, 1]
        return np.flatnonzero(resets), resets[resets > 0, None, None, None]

    @cached_property
    def _start_and_landing(self) -> Array:
        space = self.path.space
        return np.array([space.compute_state_probabilities(p)[:, None] for p in (space.start, space.landing)])

    def compute_coefficients(self, statics: Arrays, draw_count: int) -> Array:
        """Return the (1 + covariate, from, to, draw) log base probabilities and slopes."""
        settings = {setting: statics[name] for setting, name in self.path.settings.items()}
        base = self.kernel.compute_base_probabilities(settings)
        coefficients = np.zeros((self._features.shape[1], *base.shape[1:], draw_count))
        coefficients[0] = np.log(np.maximum(base, _MIN_PROBABILITY)).transpose(1, 2, 0)
        for (origin, destination), names in self.kernel.get_slope_settings().items():
            for index, name in enumerate(names, 1):
                coefficients[index, origin, destination] = settings[name]
        return coefficients

    def compute_matrices(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the (transition, from, to, draw) matrices of one step and of the whole transition."""
        dtype, max_log_odds = coefficients.dtype, _MAX_LOG_ODDS[coefficients.itemsize]
        steps = np.tensordot(self._features[:, 1:].astype(dtype), coefficients[1:], axes=1)
        np.exp(np.clip(steps, -max_log_odds, max_log_odds, out=steps), out=steps)
        steps *= np.exp(coefficients[0])
        steps /= steps.sum(axis=2, keepdims=True)
        start, landing = self._start_and_landing
        matrices = np.concatenate([steps, np.broadcast_to(start.astype(dtype), (1, *steps.shape[1:]))])
        matrices = np.ascontiguousarray(matrices)
        for step_count, rows in self._gaps:
            powers = np.linalg.matrix_power(steps[rows].transpose(0, 3, 1, 2).astype(float), step_count)
            matrices[rows] = (powers / powers.sum(axis=3, keepdims=True)).transpose(0, 2, 3, 1)
        rows, resets = self._resets
        matrices[rows] = (1 - resets) * matrices[rows] + resets * landing
        return steps, matrices

    def compute_coefficient_gradient(self, steps: Array, matrix_gradient: Array) -> Array:
        """Map the gradient by the whole transitions, which is overwritten, to that by the coefficients."""
        gradient, state_count = matrix_gradient[:-1], steps.shape[1]
        rows, resets = self._resets
        gradient[rows] *= 1 - resets
        for step_count, rows in self._gaps:
            # The derivative of a matrix power is a corner of the power of a block triangular matrix.
            transposed = steps[rows].transpose(0, 3, 2, 1).astype(float)
            transposed /= transposed.sum(axis=2, keepdims=True)
            blocks = np.block(
                [[transposed, gradient[rows].transpose(0, 3, 1, 2)], [0 * transposed, transposed]]
            )
            corners = np.linalg.matrix_power(blocks, step_count)[..., :state_count, state_count:]
            gradient[rows] = corners.transpose(0, 2, 3, 1)
        gradient *= steps
        gradient -= steps * gradient.sum(axis=2, keepdims=True)
        return np.tensordot(self._features.T.astype(gradient.dtype), gradient, axes=1)
