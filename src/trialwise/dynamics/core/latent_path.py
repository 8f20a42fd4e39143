"""A latent Markov path of a model that is bound to one subject's trials."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.expressions import LatentPathNode
from trialwise.dynamics.core.nodes import Nodes
from trialwise.dynamics.core.state_space import StateSpace
from trialwise.dynamics.core.transition_kernel import TransitionKernel

# The floor of a transition probability that is used as a divisor.
_MIN_PROBABILITY = 1e-300


@dataclass(frozen=True, eq=False)
class LatentPath:
    """One Markov path. Each (trial,) array describes the transition into that trial.

    Attributes
    ----------
    name
        The key of the path in `Latents.latent_paths`.
    owner
        The parameter whose defaults the path uses; None for a shared path or a hidden chain.
    transition, space
        The distribution of a step, and the path's range.
    settings
        The name of the static parameter for each of the transition's settings.
    step_counts
        (trial,) numbers of steps. A gap in the trial numbers gives more than 1.
    reset_probabilities
        (trial,) probabilities that the value is redrawn from `space.landing` after those steps.
    context
        (trial,) values of the covariate that steps depend on, if any. It is passed as `settings["context"]`.
    """

    name: str
    owner: str | None
    transition: TransitionKernel
    space: StateSpace
    settings: dict[str, str]
    step_counts: Array
    reset_probabilities: Array
    context: Array | None = None

    @property
    def expression(self) -> LatentPathNode:
        return LatentPathNode(self.name, len(self.step_counts))

    @cached_property
    def distinct_transitions(self) -> tuple[Array, Array]:
        """The distinct (step count, reset probability, context) rows, and each trial's index into them."""
        context = np.zeros(len(self.step_counts)) if self.context is None else self.context
        rows = np.column_stack([self.step_counts, self.reset_probabilities, context])
        rows[0] = rows[min(1, len(rows) - 1)]  # the first trial has no transition
        distinct_rows, row_indices = np.unique(rows, axis=0, return_inverse=True)
        return distinct_rows, row_indices.ravel()

    def get_settings(self, statics: Arrays, context: float = 0.0) -> dict[str, Array]:
        """Return the transition's settings, taken from `statics`, with `context` if the path has one."""
        settings = {setting: statics[name] for setting, name in self.settings.items()}
        return settings if self.context is None else settings | {"context": np.array([context])}

    def compute_transition_matrices(self, nodes: Nodes, statics: Arrays) -> Array:
        """Return (distinct transition, from, to) probabilities between `nodes`, for a batch of size 1."""
        step_counts, reset_probabilities, contexts = self.distinct_transitions[0].T
        settings = self._get_scalar_settings(statics, 0.0)
        if self.context is None:
            step_matrix = self.transition.matrix(nodes, settings, self.space)
            matrices = np.repeat(step_matrix[None], len(step_counts), axis=0)
        else:
            contexts, indices = np.unique(contexts, return_inverse=True)
            matrices = self.transition.compute_context_matrices(nodes, settings, self.space, contexts)[
                indices
            ]
        for index in np.flatnonzero((step_counts != 1) | (reset_probabilities > 0)):
            matrix = np.linalg.matrix_power(matrices[index], int(step_counts[index]))
            if reset_probabilities[index]:
                matrix = matrix + reset_probabilities[index] * (nodes.spread(self.space.landing) - matrix)
            matrices[index] = matrix
        return matrices

    def compute_jump_probabilities(self, nodes: Nodes, statics: Arrays) -> Array | None:
        """Return P(jump or reset | distinct transition, from, to), or None if the transition has no jumps."""
        probabilities = []
        for matrix, (step_count, reset_probability, context) in zip(
            self.compute_transition_matrices(nodes, statics), self.distinct_transitions[0], strict=True
        ):
            settings = self._get_scalar_settings(statics, context)
            jump_matrix = self.transition.jumps(nodes, settings, self.space)
            if jump_matrix is None:
                return None
            no_jump_matrix = np.linalg.matrix_power(
                self.transition.matrix(nodes, settings, self.space) - jump_matrix, int(step_count)
            )
            probabilities.append(
                1 - (1 - reset_probability) * no_jump_matrix / np.maximum(matrix, _MIN_PROBABILITY)
            )
        return np.clip(probabilities, 0, 1)

    def _get_scalar_settings(self, statics: Arrays, context: float) -> dict[str, float]:
        return {name: float(value[0]) for name, value in self.get_settings(statics, context).items()}

    def sample(
        self, statics: Arrays, rng: np.random.Generator, size: int, first: Array | None = None
    ) -> Array:
        """Draw (size, trial) paths from the prior, given (size or 1,) `statics` and any `first` values."""
        paths = np.empty((size, len(self.step_counts)))
        paths[:, 0] = self.space.sample_values(self.space.start, rng, size) if first is None else first
        rows, row_indices = self.distinct_transitions
        # A run of equal single steps is drawn in one call.
        is_irregular = (rows[row_indices, 1] > 0) | (rows[row_indices, 0] != 1)
        run_starts = np.flatnonzero(is_irregular[1:] | (row_indices[1:] != row_indices[:-1])) + 1
        for start, stop in pairwise(np.unique([1, *run_starts, len(row_indices)])):
            step_count, reset_probability, context = rows[row_indices[start]]
            count = int(step_count) * (stop - start)
            settings = self.get_settings(statics, context)
            if count:
                values = self.transition.sample_steps(paths[:, start - 1], count, settings, self.space, rng)
                paths[:, start:stop] = values[:, start - stop :]
            else:
                paths[:, start] = paths[:, start - 1]
            if reset_probability:
                is_reset = rng.random(size) < reset_probability
                paths[is_reset, start] = self.space.sample_values(
                    self.space.landing, rng, int(is_reset.sum())
                )
        return paths
