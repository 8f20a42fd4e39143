"""Layers that run on JAX for training and on NumPy for inference."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from trialwise.arrays import Array

type Tensor = Any  # A NumPy or JAX array.

# The stored name of a matrix ends in its role, which selects the optimizer that updates it.
HIDDEN_MATRIX_SUFFIX = ".matrix"
_OUTPUT_MATRIX_SUFFIX = ".output"
# The initial logits of the retention gates give time constants from about 1 to 150 trials.
_INITIAL_GATE_LOGIT_RANGE = (-1, 5)


@numba.njit(cache=True)
def compute_linear_recurrence(retention: Array, increments: Array) -> Array:
    """Return (trial, unit) states: state[0] = 0; state[t + 1] = retention[t] * state[t] + increments[t]."""
    states = np.zeros_like(increments)
    for t in range(1, len(increments)):
        for k in range(increments.shape[1]):
            states[t, k] = retention[t - 1, k] * states[t - 1, k] + increments[t - 1, k]
    return states


@dataclass(frozen=True)
class Layers:
    """A network's parameters, and the operations that apply them.

    Attributes
    ----------
    weights : dict of str to tensor
        The trained parameters.
    fixed_arrays : mapping of str to array
        The untrained parameters; see the module `fixed_arrays`.
    xp : module
        numpy or jax.numpy.
    compute_recurrence : callable
        `compute_linear_recurrence`, or its equivalent for `xp`.
    rng : numpy.random.Generator or None
        If given, missing weights are created on first use, so one forward pass initializes the network.
    """

    weights: dict[str, Tensor]
    fixed_arrays: Mapping[str, Array]
    xp: Any = np
    compute_recurrence: Callable[[Tensor, Tensor], Tensor] = compute_linear_recurrence
    rng: np.random.Generator | None = None

    def get_weight(self, name: str, shape: tuple[int, ...], sd: float = 0.0, mean: Any = 0.0) -> Tensor:
        """Return the weight `name`. `shape`, `sd` and `mean` define its normal initialization."""
        if self.rng is not None and name not in self.weights:
            self.weights[name] = (mean + sd * self.rng.standard_normal(shape)).astype(np.float32)
        return self.weights[name]

    def _get_matrix(self, name: str, shape: tuple[int, ...], input_width: int, gain: float) -> Tensor:
        suffix = HIDDEN_MATRIX_SUFFIX if gain else _OUTPUT_MATRIX_SUFFIX
        return self.get_weight(name + suffix, shape, sd=gain / max(input_width, 1) ** 0.5)

    def apply_dense(self, name: str, x: Tensor, width: int, gain: float = 1.0, bias: Any = 0.0) -> Tensor:
        """Apply an affine map to the last dimension.

        `gain` scales the initial matrix, and `bias` is the initial bias. An output layer has a `gain` of 0.
        """
        input_width = x.shape[-1]
        matrix = self._get_matrix(name, (input_width, width), input_width, gain)
        return x @ matrix + self.get_weight(f"{name}.bias", (width,), mean=bias)

    def apply_batched_linear(
        self,
        name: str,
        x: Tensor,
        width: int,
        gain: float = 1.0,
        groups: slice = slice(None),
        group_count: int | None = None,
    ) -> Tensor:
        """Map (group, input, item) to (group, width, item), with a separate matrix for each group.

        `x` holds the groups `groups` of `group_count` in total; by default, all of them.
        """
        input_width = x.shape[-2]
        matrices = self._get_matrix(name, (group_count or len(x), width, input_width), input_width, gain)
        return matrices[groups] @ x

    def relu(self, x: Tensor) -> Tensor:
        # NumPy's maximum is much slower with a scalar than with a row.
        return self.xp.maximum(x, self.xp.zeros(x.shape[-1], x.dtype))

    def sigmoid(self, x: Tensor) -> Tensor:
        return 0.5 + 0.5 * self.xp.tanh(0.5 * x)

    def silu(self, x: Tensor) -> Tensor:
        return x * self.sigmoid(x)

    def apply_rms_norm(self, x: Tensor) -> Tensor:
        """Divide each row by sqrt(1 + its mean square)."""
        return x / self.xp.sqrt(self.xp.einsum("ij,ij->i", x, x)[:, None] / x.shape[1] + 1)

    def apply_recurrent_block(
        self, name: str, x: Tensor, start_mask: Tensor, *, is_bidirectional: bool
    ) -> Tensor:
        """Apply a residual block that combines (trial, width) `x` with gated running means over trials.

        The gates depend only on their own trial (Feng et al., 2024), so the recurrence is linear. No state
        crosses a boundary between datasets.
        """
        xp = self.xp
        width = x.shape[1]
        state_width = width // 2
        normalized = self.apply_rms_norm(x)
        gate_biases = np.tile(
            np.linspace(*_INITIAL_GATE_LOGIT_RANGE, state_width), 2 if is_bidirectional else 1
        )
        gate_logits = self.apply_dense(
            f"{name}.keep", normalized, len(gate_biases), gain=0.5, bias=gate_biases
        )
        retention = self.sigmoid(gate_logits)
        increments = (1 - retention) * self.apply_dense(f"{name}.add", normalized, len(gate_biases))

        has_next = 1 - xp.roll(start_mask, -1)[:, None]
        forward_states = self.compute_recurrence(
            retention[:, :state_width] * has_next, increments[:, :state_width] * has_next
        )
        blocks = [normalized, forward_states]
        if is_bidirectional:
            has_previous = 1 - start_mask[:, None]
            backward_states = self.compute_recurrence(
                (retention[:, state_width:] * has_previous)[::-1],
                (increments[:, state_width:] * has_previous)[::-1],
            )
            blocks.append(backward_states[::-1])
        combined = xp.concatenate(blocks, axis=1)
        gate = self.relu(self.apply_dense(f"{name}.gate", combined, width, bias=0.3))
        hidden = gate * self.apply_dense(f"{name}.value", combined, width)
        return x + self.apply_dense(f"{name}.back", hidden, width, gain=0.5)
