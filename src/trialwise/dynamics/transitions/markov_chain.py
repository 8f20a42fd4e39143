"""Transition kernels over a few discrete states."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import numba
import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.nodes import Nodes
from trialwise.dynamics.core.state_space import StateSpace
from trialwise.dynamics.core.transition_kernel import ScalarSettings, TransitionKernel
from trialwise.priors import Prior

# Log odds are clipped here, so that their exponentials stay finite.
MAX_LOG_ODDS = 300


@numba.njit(cache=True)
def _sample_states_in_place(previous: Array, cumulative: Array, uniforms: Array) -> None:
    """Replace (path, trial) `uniforms` by sampled states. `cumulative` is (path, from, to)."""
    for path in range(uniforms.shape[0]):
        state = int(previous[path])
        for t in range(uniforms.shape[1]):
            state = min(np.searchsorted(cumulative[path, state], uniforms[path, t]), cumulative.shape[2] - 1)
            uniforms[path, t] = state


class DiscreteKernel(TransitionKernel):
    """A chain whose probability of a transition is proportional to base * exp(slopes @ covariates)."""

    is_discrete: ClassVar = True

    @abstractmethod
    def compute_base_probabilities(self, settings: Arrays) -> Array:
        """Return the (..., from, to) probabilities where all covariates are 0."""

    @abstractmethod
    def get_slope_settings(self) -> Mapping[tuple[int, int], tuple[str, ...]]:
        """Return, for each (from, to) that depends on the covariates, the setting that multiplies each."""

    @abstractmethod
    def get_covariates(self, context: Array) -> Array:
        """Return the (covariate, ...) values for a path's `context` of any shape."""

    @abstractmethod
    def map_settings(self, order: Sequence[int]) -> dict[str, str] | None:
        """Return the setting whose value each setting takes when state `order[k]` is renumbered k.

        It omits the stick-breaking fractions. It is None if no settings describe the renumbered chain.
        """

    def compute_transition_probabilities(self, settings: Arrays) -> Array:
        base = self.compute_base_probabilities(settings)
        if not (slope_settings := self.get_slope_settings()):
            return base
        covariates = self.get_covariates(settings["context"])
        odds = base + np.zeros((*np.broadcast_shapes(*map(np.shape, settings.values())), 1, 1))
        for (origin, destination), names in slope_settings.items():
            log_odds = sum(settings[name] * values for name, values in zip(names, covariates, strict=True))
            odds[..., origin, destination] *= np.exp(np.clip(log_odds, -MAX_LOG_ODDS, MAX_LOG_ODDS))
        return odds / odds.sum(axis=-1, keepdims=True)

    def matrix(self, nodes: Nodes, settings: ScalarSettings, space: StateSpace) -> Array:
        return self.compute_transition_probabilities({name: np.asarray(v) for name, v in settings.items()})

    def compute_context_matrices(
        self, nodes: Nodes, settings: ScalarSettings, space: StateSpace, contexts: Array
    ) -> Array:
        arrays = {name: np.asarray(value) for name, value in settings.items()}
        return self.compute_transition_probabilities(arrays | {"context": contexts})

    def sample(self, previous: Array, settings: Arrays, space: StateSpace, rng: np.random.Generator) -> Array:
        return self.sample_steps(previous, 1, settings, space, rng)[:, 0]

    def sample_steps(
        self, previous: Array, count: int, settings: Arrays, space: StateSpace, rng: np.random.Generator
    ) -> Array:
        probabilities = self.compute_transition_probabilities(settings)
        cumulative = np.zeros((len(previous), 1, 1)) + probabilities.cumsum(axis=-1)
        states = rng.random((len(previous), count))
        _sample_states_in_place(np.array(previous, dtype=float), cumulative, states)
        return states


def compute_simplex(fractions: Sequence[Any]) -> list[Any]:
    """Return n + 1 probabilities, of which each takes its fraction of what the earlier ones leave."""
    probabilities, remainder = [], 1.0
    for fraction in fractions:
        probabilities.append(remainder * fraction)
        remainder = remainder * (1 - fraction)
    return [*probabilities, remainder]


@dataclass(frozen=True, eq=False)
class MarkovChain(DiscreteKernel):
    """A chain with a free transition matrix, bound to one subject's covariates.

    Attributes
    ----------
    description
        The `HiddenStates` that it was bound from.
    leave_settings
        For each state, the setting that is the probability of leaving it.
    destination_settings
        For each state, the stick-breaking fractions of the other states in ascending order, without the last.
    destination_priors
        The priors of one state's fractions, which amount to a symmetric Dirichlet.
    slope_settings
        For each (origin, destination), the slope of its log odds against staying on each covariate.
    covariates
        The distinct (context, covariate) rows. The path's context is an index into them.
    """

    description: TransitionKernel
    leave_settings: tuple[str, ...]
    destination_settings: tuple[tuple[str, ...], ...]
    destination_priors: tuple[Prior, ...]
    slope_settings: Mapping[tuple[int, int], tuple[str, ...]]
    covariates: Array

    def compute_base_probabilities(self, settings: Arrays) -> Array:
        count = len(self.leave_settings)
        names = chain(self.leave_settings, *self.destination_settings)
        matrices = np.empty((count, count, *np.broadcast_shapes(*(settings[name].shape for name in names))))
        for origin, leave in enumerate(self.leave_settings):
            matrices[origin, origin] = 1 - settings[leave]
            fractions = compute_simplex([settings[name] for name in self.destination_settings[origin]])
            for rank, fraction in enumerate(fractions):
                matrices[origin, rank + (rank >= origin)] = settings[leave] * fraction
        return np.moveaxis(matrices, (0, 1), (-2, -1))

    def get_slope_settings(self) -> Mapping[tuple[int, int], tuple[str, ...]]:
        return self.slope_settings

    def get_covariates(self, context: Array) -> Array:
        return self.covariates.T[:, context.astype(int)]

    def map_settings(self, order: Sequence[int]) -> dict[str, str]:
        sources = {name: self.leave_settings[order[k]] for k, name in enumerate(self.leave_settings)}
        for (origin, destination), names in self.slope_settings.items():
            sources.update(zip(names, self.slope_settings[order[origin], order[destination]], strict=True))
        return sources
