"""The numerical interface of a transition model, which engines call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.nodes import Nodes
from trialwise.dynamics.core.state_space import StateSpace

type ScalarSettings = Mapping[str, float]

# The midpoint rule in asinh(distance / node spacing) that integrates the density beyond a bound.
_TAIL_STEP = 0.05
_TAIL_POINTS = np.arange(_TAIL_STEP / 2, 14, _TAIL_STEP)
# Added to the diagonal, so that a row whose densities all underflow stays at its node.
_MIN_DIAGONAL_PROBABILITY = 1e-300


class TransitionKernel(ABC):
    """The distribution of a Markov path's next value, given its previous value and its settings.

    Attributes
    ----------
    limits
        The minimum and maximum of each setting, by name.
    is_discrete
        Whether the path is a chain over `StateSpace.state_count` states, and implements
        `compute_transition_probabilities`.
    """

    limits: ClassVar[Mapping[str, tuple[float, float]]] = {}
    is_discrete: ClassVar[bool] = False

    @property
    def has_matrix(self) -> bool:
        """Whether a subclass defines `matrix` or `log_density`, so that a grid can represent the path."""
        subclasses = [base for base in type(self).__mro__ if base is not TransitionKernel]
        return any(name in vars(base) for base in subclasses for name in ("matrix", "log_density"))

    @abstractmethod
    def sample(self, previous: Array, settings: Arrays, space: StateSpace, rng: np.random.Generator) -> Array:
        """Draw one step for a batch of paths.

        Parameters
        ----------
        previous
            (batch,) values on the previous trial.
        settings
            Each setting's values, of shape (batch,) or (1,).
        space
            The path's bounds and reset distribution.
        rng
            The only source of random numbers.

        Returns
        -------
        Array
            (batch,) next values. The caller clips them to `space.bounds`.
        """

    def sample_steps(
        self, previous: Array, count: int, settings: Arrays, space: StateSpace, rng: np.random.Generator
    ) -> Array:
        """Draw the next `count` values of each path, clipped to the bounds, as (batch, count).

        The other parameters are those of `sample`.
        """
        paths = np.empty((len(previous), count))
        for step in range(count):
            previous = np.clip(self.sample(previous, settings, space, rng), *space.bounds)
            paths[:, step] = previous
        return paths

    def log_density(
        self, value: Array, previous: Array, settings: ScalarSettings, space: StateSpace
    ) -> Array:
        """Return log p(`value` | `previous`) before clipping. The two arrays broadcast.

        A grid needs either this method or `matrix`.
        """
        raise NotImplementedError

    def matrix(self, nodes: Nodes, settings: ScalarSettings, space: StateSpace) -> Array:
        """Return the (from, to) probabilities of one step between `nodes`. Each row sums to 1."""
        previous = nodes.values[:, None]
        matrix = np.exp(self.log_density(nodes.values, previous, settings, space)) * nodes.weights
        # The mass beyond a bound is clipped onto it.
        for end, direction in ((0, -1), (-1, 1)):
            outside = nodes.values[end] + direction * nodes.spacing[end] * np.sinh(_TAIL_POINTS)
            density = np.exp(self.log_density(outside, previous, settings, space))
            tail_weights = _TAIL_STEP * nodes.spacing[end] * np.cosh(_TAIL_POINTS)
            matrix[:, end] += np.nan_to_num(density) @ tail_weights
        matrix[np.diag_indices(len(nodes))] += _MIN_DIAGONAL_PROBABILITY
        return matrix / matrix.sum(axis=1, keepdims=True)

    def compute_context_matrices(
        self, nodes: Nodes, settings: ScalarSettings, space: StateSpace, contexts: Array
    ) -> Array:
        """Return `matrix` for each covariate value in `contexts`, as (context, from, to)."""
        return np.array([self.matrix(nodes, {**settings, "context": value}, space) for value in contexts])

    def compute_transition_probabilities(self, settings: Arrays) -> Array:
        """Return a discrete path's (..., from, to) probabilities, for `settings` of any shape."""
        raise NotImplementedError

    def jumps(self, nodes: Nodes, settings: ScalarSettings, space: StateSpace) -> Array | None:
        """Return the part of `matrix` that is due to jumps, or None for a transition without jumps."""
        return None
