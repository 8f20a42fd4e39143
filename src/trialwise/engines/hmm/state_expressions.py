"""The expression graph in one hidden state, as a function of the inferred static parameters."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import (
    ElementwiseNode,
    LatentPathNode,
    Latents,
    SelectionNode,
    TrialExpression,
)
from trialwise.inference.score_map import compute_values, draw_probe_scores
from trialwise.models.binding import BoundModel

_AFFINE_TOLERANCE = 1e-8  # relative


def _selects_by_state(node: TrialExpression) -> bool:
    return isinstance(node, SelectionNode) and isinstance(node.selector, LatentPathNode)


def evaluate_in_state(node: TrialExpression, latents: Latents, state: int) -> Array:
    """Return the (batch or 1, trial or 1) value of `node` in `state`, skipping other states' branches."""
    if _selects_by_state(node):
        return evaluate_in_state(node.inputs[1 + state], latents, state)
    if node.latent_paths and isinstance(node, ElementwiseNode):
        return node.apply(*[evaluate_in_state(child, latents, state) for child in node.inputs])
    paths = {name: np.full((1, 1), float(state)) for name in node.latent_paths}
    return node.evaluate(Latents(latents.statics, paths) if paths else latents)


def find_state_statics(node: TrialExpression, state: int) -> frozenset[str]:
    """Return the names of the static parameters that `node` depends on in `state`."""
    if _selects_by_state(node):
        return find_state_statics(node.inputs[1 + state], state)
    if node.latent_paths and isinstance(node, ElementwiseNode):
        return frozenset[str]().union(*(find_state_statics(child, state) for child in node.inputs))
    return node.statics


def find_prior_indices(bound: BoundModel, statics: Collection[str]) -> Array:
    """Return the indices in `bound.priors` of those `statics` that are inferred."""
    return np.flatnonzero([name in statics for name in bound.priors])


def build_latents(bound: BoundModel, values: Array) -> Latents:
    """Return all static parameters, given the (batch, prior) `values` of the inferred ones."""
    fixed = {name: np.array([value]) for name, value in bound.fixed_values.items()}
    return Latents(fixed | dict(zip(bound.priors, values.T, strict=True)))


@dataclass(frozen=True)
class AffineMap:
    """The function statics[:, `indices`] @ `matrix` + `offset`. Its last axis is the trials, or 1."""

    indices: Array
    matrix: Array
    offset: Array

    @staticmethod
    def from_function(
        function: Callable[[Latents], Array], bound: BoundModel, indices: Array
    ) -> AffineMap | None:
        """Return `function` of the static parameters at `indices` as an affine map, or None if it is not one.

        Testing values, not types of nodes, covers every kind of term. Unscored trials get 0.
        """

        def evaluate(statics: Array) -> Array:
            values = function(build_latents(bound, statics))
            if values.shape[1] > 1:
                values = np.where(bound.likelihood.scored, values, 0.0)
            return np.broadcast_to(values, (len(statics), values.shape[1]))

        probes = compute_values(bound, draw_probe_scores(len(bound.priors)))
        origin, steps = np.median(probes, axis=0), probes.std(axis=0)
        with np.errstate(all="ignore"):
            results = evaluate(np.vstack([origin, origin + np.diag(steps)[indices]]))
            matrix = (results[1:] - results[0]) / steps[indices, None]
            offset, expected = results[0] - origin[indices] @ matrix, evaluate(probes)
            residual = np.abs(probes[:, indices] @ matrix + offset - expected).max()
        is_affine = np.isfinite(residual) and residual <= _AFFINE_TOLERANCE * np.abs(expected).max()
        return AffineMap(indices, matrix, offset) if is_affine else None
