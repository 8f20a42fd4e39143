"""The optimizer, which runs several training steps in one compiled call."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trialwise.arrays import Array, Arrays
from trialwise.engines.neural import objective
from trialwise.engines.neural.batches import TrainingBatch
from trialwise.engines.neural.encoder import NetworkSize
from trialwise.engines.neural.layers import HIDDEN_MATRIX_SUFFIX, Layers, Tensor

_ADAM_BETA_2 = 0.99
_ADAM_RATE_FACTOR = 0.25  # Relative to Muon's learning rate.
_MUON_MOMENTUM = 0.9
_MIN_MUON_ROW_COUNT = 16
_WEIGHT_DECAY = 0.015
_MAX_GRADIENT_NORM = 2


def initialize_weights(
    fixed_arrays: Arrays, size: NetworkSize, batch: TrainingBatch, rng: np.random.Generator
) -> dict[str, Array]:
    """Return random initial weights, created by tracing the loss of `batch`."""
    layers = Layers({}, fixed_arrays, jnp, objective.compute_differentiable_recurrence, rng)
    jax.eval_shape(lambda batch: objective.compute_losses(layers, size, batch), batch)
    return layers.weights


class NetworkOptimizer:
    """Muon (Jordan et al., 2024) for hidden layers, where it needs far fewer simulations; Adam elsewhere.

    The weights are one flat vector, and Muon's matrices are one padded stack. That compiles ten times as fast
    as a tree of arrays.
    """

    def __init__(self, fixed_arrays: Arrays, size: NetworkSize, weights: Arrays) -> None:
        self.fixed_arrays = fixed_arrays
        self.size = size
        self.weight_shapes = {name: weights[name].shape for name in sorted(weights)}
        vector = np.concatenate([weights[name].ravel() for name in self.weight_shapes])
        self.matrix_indices = self._build_matrix_indices(len(vector))
        # For each weight, its flat index in Muon's stack; -1 if Adam updates it.
        inverse_indices = np.full(len(vector) + 1, -1, np.int32)
        inverse_indices[self.matrix_indices.ravel()] = np.arange(self.matrix_indices.size)
        self.inverse_indices = inverse_indices[:-1]
        self.adam = optax.scale_by_adam(b2=_ADAM_BETA_2)
        self.muon = optax.contrib.scale_by_muon(
            beta=_MUON_MOMENTUM, weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(2, 1)
        )
        self.state = vector, self.adam.init(vector), self.muon.init(self.matrix_indices.astype(np.float32))
        self._run_compiled_steps = jax.jit(self._scan_steps)

    def _build_matrix_indices(self, weight_count: int) -> Array:
        """Return Muon's (matrix, width, 2 * width) stack as vector indices, padded with `weight_count`."""
        stack = []
        for name, indices in self._unflatten_weights(np.arange(weight_count)).items():
            if not name.endswith(HIDDEN_MATRIX_SUFFIX):
                continue
            for matrix in indices.reshape(-1, *indices.shape[-2:]):
                wide_matrix = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
                row_padding = self.size.width - wide_matrix.shape[0]
                column_padding = 2 * self.size.width - wide_matrix.shape[1]
                if len(wide_matrix) >= _MIN_MUON_ROW_COUNT and min(row_padding, column_padding) >= 0:
                    padding = [(0, row_padding), (0, column_padding)]
                    stack.append(np.pad(wide_matrix, padding, constant_values=weight_count))
        return np.array(stack, np.int32)

    def _unflatten_weights(self, vector: Tensor) -> dict[str, Tensor]:
        boundaries = np.cumsum([np.prod(shape, dtype=int) for shape in self.weight_shapes.values()])[:-1]
        segments = vector.__array_namespace__().split(vector, boundaries)
        return {
            name: segment.reshape(shape)
            for (name, shape), segment in zip(self.weight_shapes.items(), segments, strict=True)
        }

    @property
    def weights(self) -> dict[str, Array]:
        """The current weights, as NumPy arrays."""
        return self._unflatten_weights(np.asarray(self.state[0]))

    @property
    def state_arrays(self) -> list[Array]:
        """The weights and both optimizers' states, for a checkpoint."""
        return [np.asarray(leaf) for leaf in jax.tree.leaves(self.state)]

    def restore_state(self, state_arrays: Sequence[Array]) -> None:
        """Continue from an earlier value of `state_arrays`."""
        self.state = jax.tree.unflatten(jax.tree.structure(self.state), state_arrays)

    def run_steps(self, batches: TrainingBatch, learning_rates: Array) -> dict[str, Tensor]:
        """Dispatch one step for each of the stacked `batches`, and return the mean losses.

        The call is asynchronous until a loss is read, so the next batches can be simulated meanwhile.
        """
        self.state, losses = self._run_compiled_steps(
            self.state, batches, learning_rates.astype(np.float32), self.matrix_indices, self.inverse_indices
        )
        return losses

    def _compute_total_loss(self, vector: Tensor, batch: TrainingBatch) -> tuple[Tensor, dict[str, Tensor]]:
        weights = self._unflatten_weights(vector)
        layers = Layers(weights, self.fixed_arrays, jnp, objective.compute_differentiable_recurrence)
        losses = objective.compute_losses(layers, self.size, batch)
        return sum(objective.LOSS_WEIGHTS[name] * loss for name, loss in losses.items()), losses

    def _scan_steps(
        self,
        state: Any,
        batches: TrainingBatch,
        learning_rates: Tensor,
        matrix_indices: Tensor,
        inverse_indices: Tensor,
    ) -> Any:
        def run_step(state: Any, inputs: Any) -> Any:
            vector, adam_state, muon_state = state
            batch, learning_rate = inputs
            gradient, losses = jax.grad(self._compute_total_loss, has_aux=True)(vector, batch)
            gradient = gradient / jnp.maximum(jnp.linalg.norm(gradient) / _MAX_GRADIENT_NORM, 1)
            adam_update, adam_state = self.adam.update(gradient, adam_state)
            muon_update, muon_state = self.muon.update(jnp.append(gradient, 0)[matrix_indices], muon_state)
            update = jnp.where(
                inverse_indices < 0, _ADAM_RATE_FACTOR * adam_update, muon_update.ravel()[inverse_indices]
            )
            vector = vector - learning_rate * (update + _WEIGHT_DECAY * vector)
            return (vector, adam_state, muon_state), losses

        state, losses = jax.lax.scan(run_step, state, (batches, learning_rates))
        return state, jax.tree.map(jnp.mean, losses)
