"""The linear predictors: the parameters that depend on paths, on the scale of their links.

A trial's likelihood depends on the paths only through them. There are seldom more than three, however many
paths there are, so sites are fitted in their space.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.expressions import InverseLinkNode, Latents
from trialwise.models.binding import BoundModel
from trialwise.models.single_precision_likelihood import SinglePrecisionLikelihood

DIFFERENCE_STEP = 1e-4  # as a fraction of a path's range


class Linearization(NamedTuple):
    """predictors = `loadings` @ paths + `offsets`, as (trial, predictor, path) and (trial, predictor)."""

    loadings: Array
    offsets: Array

    def compute_predictors(self, paths: Array) -> Array:
        """Return the (trial, predictor) values at the (trial, path) `paths`."""
        return np.einsum("tjk,tk->tj", self.loadings, paths) + self.offsets


class LinearPredictors:
    """The predictors of a bound model.

    Attributes
    ----------
    single_precision_likelihood
        The faster likelihood, if the model has one.
    links
        The outermost node of each parameter that depends on a path. Its argument is the predictor.
    bounds
        (2, path) lower and upper bounds of the paths.
    reads_inferred_statics
        Whether the predictors depend on inferred static parameters.
    has_inferred_likelihood
        Whether, given the predictors, the likelihood still depends on inferred static parameters.
    """

    def __init__(self, bound: BoundModel) -> None:
        self.bound = bound
        self.single_precision_likelihood = SinglePrecisionLikelihood.from_bound_model(bound)
        self.links = {
            name: node
            for name, node in bound.parameters.items()
            if node.latent_paths and isinstance(node, InverseLinkNode)
        }
        self.bounds = np.column_stack([path.space.bounds for path in bound.latent_paths.values()]).astype(
            float
        )
        self.reads_inferred_statics = any(node.statics & bound.priors.keys() for node in self.links.values())
        likelihood_statics = {"lapse", *(bound.omissions.names if bound.omissions else ())}.union(
            *(node.statics for name, node in bound.parameters.items() if name not in self.links)
        )
        self.has_inferred_likelihood = bool(likelihood_statics & bound.priors.keys())

    def linearize(self, statics: Arrays, paths: Array) -> Linearization:
        """Linearize the predictors at the (trial, path) `paths`. That is exact for sums of scaled paths."""
        return self._constant_linearization or self._compute_linearization(statics, paths)

    @cached_property
    def _constant_linearization(self) -> Linearization | None:
        """The linearization, if it depends neither on the paths nor on inferred static parameters."""
        if self.reads_inferred_statics:
            return None
        statics = self.bound.compute_statics(np.zeros((1, len(self.bound.priors))))
        low, high = self.bounds
        fractions = np.random.default_rng(0).random((2, len(self.bound.trials), len(low)))
        first, second = (
            self._compute_linearization(statics, paths) for paths in low + (high - low) * fractions
        )
        return first if np.allclose(first.loadings, second.loadings, atol=0) else None

    def _compute_linearization(self, statics: Arrays, paths: Array) -> Linearization:
        low, high = self.bounds
        steps = DIFFERENCE_STEP * (high - low)
        paths = np.clip(paths, low, high - steps)
        shifts = np.eye(len(steps) + 1, len(steps), -1) * steps
        shifted_paths = {
            name: paths[:, k] + shifts[:, k, None] for k, name in enumerate(self.bound.latent_paths)
        }
        latents = Latents(statics, shifted_paths)
        values = np.array([node.argument.evaluate(latents) for node in self.links.values()])
        values[np.isnan(values)] = 0  # covariates may be blank on unscored trials
        loadings = np.ascontiguousarray(((values[:, 1:] - values[:, :1]) / steps[:, None]).transpose(2, 0, 1))
        offsets = values[:, 0].T - np.einsum("tjk,tk->tj", loadings, paths)
        return Linearization(loadings, np.ascontiguousarray(offsets))

    def apply_inverse_links(self, predictors: Array) -> dict[str, Array]:
        """Return the parameters that the (predictor, ...) values give."""
        return {
            name: node.apply(row) for (name, node), row in zip(self.links.items(), predictors, strict=True)
        }

    def evaluate_static_parameters(self, statics: Arrays) -> dict[str, Array]:
        """Return the parameters that depend on no path, as arrays that broadcast to (1, trial)."""
        latents = Latents(statics)
        return {
            name: node.evaluate(latents)
            for name, node in self.bound.parameters.items()
            if name not in self.links
        }
