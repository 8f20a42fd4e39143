"""The expression graph that maps static parameters and latent paths to a value on each trial."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.links import apply_inverse_link
from trialwise.dynamics.core.parameter import Link


@dataclass(frozen=True)
class Latents:
    """A batch of values of all unknowns. Any dimension may have length 1, and then broadcasts.

    Attributes
    ----------
    statics
        Static parameters by name, each of shape (batch,).
    latent_paths
        Latent paths by name, each of shape (batch, trial).
    cache
        Results that several nodes share. The key of a learner's outputs is its `BoundLearner`.
    """

    statics: Arrays
    latent_paths: Arrays = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict)

    def take_draws(self, indices: Array) -> Latents:
        """Return the joint draws at `indices`, modulo each array's batch size."""

        def take_rows(arrays: Arrays) -> Arrays:
            return {name: values[indices % len(values)] for name, values in arrays.items()}

        return Latents(take_rows(self.statics), take_rows(self.latent_paths))


@dataclass(frozen=True, eq=False)
class TrialSubset:
    """The ascending `indices` of some trials. `cache` holds restricted objects that several nodes share."""

    indices: Array
    cache: dict[Any, Any] = field(default_factory=dict)


class InseparableError(Exception):
    """A node's values on a subset of trials cannot be computed without the other trials."""


class TrialExpression(ABC):
    """A node of the expression graph. Nodes are immutable, and are compared and hashed by identity."""

    @abstractmethod
    def evaluate(self, latents: Latents) -> Array:
        """Return the node's value, as an array that broadcasts to (batch, trial)."""

    @property
    def inputs(self) -> tuple[TrialExpression, ...]:
        """The nodes that this node is computed from."""
        return ()

    @cached_property
    def statics(self) -> frozenset[str]:
        """The names of the static parameters that the value depends on."""
        return frozenset[str]().union(*(node.statics for node in self.inputs))

    @cached_property
    def latent_paths(self) -> Mapping[str, Array]:
        """For each latent path that the value depends on, a (trial,) mask of the trials on which it does."""
        return merge_masks([node.latent_paths for node in self.inputs])

    @cached_property
    def has_memory(self) -> bool:
        """Whether a trial's value depends on earlier values of a latent path, which rules out a grid."""
        return any(node.has_memory for node in self.inputs)

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        """Return the graph of the trials in `subset`, without the branches that they do not use.

        Raises `InseparableError` if their values depend on other trials, or the node does not support it.
        """
        raise InseparableError

    def iterate_nodes(self) -> Iterator[TrialExpression]:
        """Yield this node and all its descendants, depth first. A shared node is yielded once per use."""
        yield self
        for node in self.inputs:
            yield from node.iterate_nodes()

    def iterate_leaves(self) -> Iterator[TrialExpression]:
        """Yield the nodes that `evaluate_from_leaves` passes to its callback."""
        yield self

    def evaluate_from_leaves(self, evaluate_leaf: Callable[[TrialExpression], Array]) -> Array:
        """Apply the elementwise nodes to the values that `evaluate_leaf` returns for the other nodes.

        The callback chooses the shape, so it can evaluate a single trial or a grid of path values.
        """
        return evaluate_leaf(self)

    @staticmethod
    def combine(function: Callable[..., Array], *inputs: TrialExpression) -> TrialExpression:
        """Return the node that applies the elementwise `function` to `inputs`."""
        return FunctionNode(function, inputs)


def merge_masks(mappings: list[Mapping[str, Array]]) -> dict[str, Array]:
    """Return the union of the masks that `mappings` hold under each name."""
    merged: dict[str, Array] = {}
    for masks in mappings:
        merged |= {name: merged.get(name, False) | mask for name, mask in masks.items()}
    return merged


@dataclass(frozen=True, eq=False)
class DataNode(TrialExpression):
    """Known `values`, of shape (trial,) or (1,)."""

    values: Array

    def evaluate(self, latents: Latents) -> Array:
        return self.values[None]

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        return self if len(self.values) == 1 else DataNode(self.values[subset.indices])


@dataclass(frozen=True, eq=False)
class StaticNode(TrialExpression):
    """The static parameter `name`."""

    name: str

    def evaluate(self, latents: Latents) -> Array:
        return latents.statics[self.name][:, None]

    @cached_property
    def statics(self) -> frozenset[str]:
        return frozenset([self.name])

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        return self


def _stack_statics(latents: Latents, names: tuple[str, ...]) -> Array:
    """Return the static parameters `names` as a (batch, name) array."""
    return np.column_stack(np.broadcast_arrays(*(latents.statics[name] for name in names)))


@dataclass(frozen=True, eq=False)
class IndexedStaticNode(TrialExpression):
    """The static parameter `names[codes[t]]` on trial t."""

    names: tuple[str, ...]
    codes: Array

    def evaluate(self, latents: Latents) -> Array:
        return _stack_statics(latents, self.names)[:, self.codes]

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        used_codes, codes = np.unique(self.codes[subset.indices], return_inverse=True)
        names = tuple(self.names[code] for code in used_codes)
        return StaticNode(names[0]) if len(names) == 1 else IndexedStaticNode(names, codes)

    @cached_property
    def statics(self) -> frozenset[str]:
        return frozenset(self.names)


@dataclass(frozen=True, eq=False)
class LinearPredictorNode(TrialExpression):
    """The product of the static parameters `names` and a (name, trial) `matrix` of covariates."""

    names: tuple[str, ...]
    matrix: Array

    def evaluate(self, latents: Latents) -> Array:
        return _stack_statics(latents, self.names) @ self.matrix if self.names else np.zeros((1, 1))

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        return replace(self, matrix=self.matrix[:, subset.indices]) if self.names else self

    @cached_property
    def statics(self) -> frozenset[str]:
        return frozenset(self.names)


@dataclass(frozen=True, eq=False)
class LatentPathNode(TrialExpression):
    """The latent path `name`."""

    name: str
    trial_count: int

    def evaluate(self, latents: Latents) -> Array:
        return latents.latent_paths[self.name]

    @cached_property
    def latent_paths(self) -> Mapping[str, Array]:
        return {self.name: np.ones(self.trial_count, dtype=bool)}


class ElementwiseNode(TrialExpression):
    """A function of its inputs' values on the same trial. Whatever varies over trials must be an input."""

    @abstractmethod
    def apply(self, *values: Array) -> Array:
        """Compute the value from the inputs' `values`, which broadcast against each other."""

    def evaluate(self, latents: Latents) -> Array:
        return self.apply(*[node.evaluate(latents) for node in self.inputs])

    def iterate_leaves(self) -> Iterator[TrialExpression]:
        for node in self.inputs:
            yield from node.iterate_leaves()

    def evaluate_from_leaves(self, evaluate_leaf: Callable[[TrialExpression], Array]) -> Array:
        return self.apply(*[node.evaluate_from_leaves(evaluate_leaf) for node in self.inputs])


@dataclass(frozen=True, eq=False)
class FunctionNode(ElementwiseNode):
    """An elementwise `function` of `arguments`."""

    function: Callable[..., Array]
    arguments: tuple[TrialExpression, ...]

    @property
    def inputs(self) -> tuple[TrialExpression, ...]:
        return self.arguments

    def apply(self, *values: Array) -> Array:
        return self.function(*values)

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        return replace(self, arguments=tuple(node.select_trials(subset) for node in self.arguments))


@dataclass(frozen=True, eq=False)
class SumNode(ElementwiseNode):
    """The sum of `summands`."""

    summands: tuple[TrialExpression, ...]

    @property
    def inputs(self) -> tuple[TrialExpression, ...]:
        return self.summands

    def apply(self, *values: Array) -> Array:
        return sum(values[1:], values[0])

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        return SumNode(tuple(node.select_trials(subset) for node in self.summands))


@dataclass(frozen=True, eq=False)
class WeightedSumNode(ElementwiseNode):
    """The sum of `weights[k]` times `columns[k]`: a linear predictor whose coefficients vary over trials."""

    weights: tuple[TrialExpression, ...]
    columns: tuple[DataNode, ...]

    @property
    def inputs(self) -> tuple[TrialExpression, ...]:
        return (*self.weights, *self.columns)

    def apply(self, *values: Array) -> Array:
        count = len(self.weights)
        return reduce(np.add, map(np.multiply, values[:count], values[count:], strict=True))


@dataclass(frozen=True, eq=False)
class InverseLinkNode(ElementwiseNode):
    """The inverse of `link` applied to `argument`, and clipped to `bounds`."""

    argument: TrialExpression
    link: Link
    bounds: tuple[float, float]

    @property
    def inputs(self) -> tuple[TrialExpression, ...]:
        return (self.argument,)

    def apply(self, *values: Array) -> Array:
        return np.clip(apply_inverse_link(self.link, values[0]), *self.bounds)

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        return replace(self, argument=self.argument.select_trials(subset))


@dataclass(frozen=True, eq=False)
class SelectionNode(ElementwiseNode):
    """`branches[k]` where `selector` equals k, and NaN elsewhere. The selector is data or a hidden state."""

    selector: TrialExpression
    branches: tuple[TrialExpression, ...]

    @property
    def inputs(self) -> tuple[TrialExpression, ...]:
        return (self.selector, *self.branches)

    @cached_property
    def latent_paths(self) -> Mapping[str, Array]:
        if not isinstance(self.selector, DataNode):
            return merge_masks([node.latent_paths for node in self.inputs])
        codes = self.selector.values
        return merge_masks(
            [
                {name: mask & (codes == code) for name, mask in branch.latent_paths.items()}
                for code, branch in enumerate(self.branches)
            ]
        )

    def apply(self, *values: Array) -> Array:
        codes, *branch_values = values
        result = np.full(np.broadcast_shapes(*(value.shape for value in values)), np.nan)
        for code, value in enumerate(branch_values):
            np.copyto(result, value, where=codes == code)
        return result

    def select_trials(self, subset: TrialSubset) -> TrialExpression:
        selector = self.selector.select_trials(subset)
        if isinstance(selector, DataNode) and selector.values.min() == selector.values.max() >= 0:
            return self.branches[selector.values[0]].select_trials(subset)
        return SelectionNode(selector, tuple(node.select_trials(subset) for node in self.branches))
