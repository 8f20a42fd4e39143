"""A latent path that is redrawn at known trials."""

from dataclasses import dataclass, field, replace
from numbers import Integral

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.covariates import compute_session_trial_numbers, read_categorical_covariate
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.core.nodes import Nodes
from trialwise.dynamics.core.state_space import StateSpace
from trialwise.dynamics.core.transition import Transition
from trialwise.dynamics.core.transition_kernel import ScalarSettings
from trialwise.errors import InputError


@dataclass(frozen=True)
class Binned(Transition):
    """A path that is constant within a bin, and independent between bins.

    For one value per level of a condition, use `By`. `Transition` describes the remaining parameters.

    Parameters
    ----------
    by
        The number of trials in a bin, counted within each session, or a column. A bin then ends wherever
        that column's value changes.
    """

    by: int | str = 50
    session_jump: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.by, str) or (isinstance(self.by, Integral) and self.by >= 1)):
            raise InputError(f"Binned: `by` must be a positive integer or a column name; got {self.by!r}.")

    def sample(self, previous: Array, settings: Arrays, space: StateSpace, rng: np.random.Generator) -> Array:
        return previous

    def sample_steps(
        self, previous: Array, count: int, settings: Arrays, space: StateSpace, rng: np.random.Generator
    ) -> Array:
        return np.repeat(previous[:, None], count, axis=1)

    def matrix(self, nodes: Nodes, settings: ScalarSettings, space: StateSpace) -> Array:
        return np.eye(len(nodes))

    def build_latent_path(self, scope: BindingContext) -> LatentPath:
        path = super().build_latent_path(scope)
        if isinstance(self.by, str):
            bins = read_categorical_covariate(scope.trials, self.by, f"Binned in {scope.name}")[0]
        else:
            bins = (compute_session_trial_numbers(scope.trials) - 1) // self.by
        labelled = np.flatnonzero(bins >= 0)  # an unscored trial with no label stays in the bin before it
        reset_probabilities = path.reset_probabilities.astype(float)
        reset_probabilities[labelled[1:][np.diff(bins[labelled]) != 0]] = 1
        return replace(
            path, step_counts=np.ones_like(path.step_counts), reset_probabilities=reset_probabilities
        )
