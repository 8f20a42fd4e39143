"""A first-order autoregressive path."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numba
import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.binding_context import SettingValue
from trialwise.dynamics.core.nodes import Nodes
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.state_space import StateSpace
from trialwise.dynamics.core.step_distributions import tabulate_normal
from trialwise.dynamics.core.transition import Transition
from trialwise.dynamics.core.transition_kernel import ScalarSettings
from trialwise.priors import HalfNormal, LogNormal


@numba.njit(cache=True)
def _accumulate_steps(
    previous: Array, increments: Array, persistence: Array, low: float, high: float
) -> None:
    """Replace the (path, trial) `increments` by the clipped autoregressive paths, in place."""
    for path in range(increments.shape[0]):
        value = previous[path]
        for t in range(increments.shape[1]):
            value = increments[path, t] = min(max(persistence[path] * value + increments[path, t], low), high)


@dataclass(frozen=True)
class MeanReverting(Transition):
    """A path whose step is `reversion` * (`mean` - value) + Normal(0, `sigma`).

    Each setting is a number, a prior or None. `Transition` describes the remaining parameters.

    Parameters
    ----------
    sigma
        The SD of one trial's innovation, in the parameter's units.
    reversion
        From 0, which gives a random walk, to 1, which gives independent trials.
    mean
        The long-run mean.
    """

    limits: ClassVar = {"sigma": (0.0, math.inf), "reversion": (0.0, 1.0), "mean": (-math.inf, math.inf)}

    sigma: SettingValue | None = None
    reversion: SettingValue | None = None
    mean: SettingValue | None = None

    def default(self, setting: str, parameter: Parameter) -> SettingValue:
        if setting == "sigma":
            return HalfNormal(0.2 * parameter.prior_scale)
        return LogNormal(math.log(0.05), 1.5) if setting == "reversion" else parameter.constant_prior

    def compute_autoregression(self, settings: ScalarSettings) -> tuple[float, float, float]:
        """Return (a, b, v) such that, before clipping, the next value is normal: mean a x + b, variance v."""
        return 1 - settings["reversion"], settings["reversion"] * settings["mean"], settings["sigma"] ** 2

    def sample(self, previous: Array, settings: Arrays, space: StateSpace, rng: np.random.Generator) -> Array:
        return self.sample_steps(previous, 1, settings, space, rng)[:, 0]

    def sample_steps(
        self, previous: Array, count: int, settings: Arrays, space: StateSpace, rng: np.random.Generator
    ) -> Array:
        increments = settings["sigma"][:, None] * rng.standard_normal((len(previous), count))
        increments += (settings["reversion"] * settings["mean"])[:, None]
        persistence = np.full(len(previous), 1.0) - settings["reversion"]
        low, high = space.bounds
        _accumulate_steps(np.array(previous, dtype=float), increments, persistence, float(low), float(high))
        return increments

    def matrix(self, nodes: Nodes, settings: ScalarSettings, space: StateSpace) -> Array:
        x = nodes.values
        centres = x + settings["reversion"] * (settings["mean"] - x)
        matrix = nodes.build_step_matrix(tabulate_normal(), settings["sigma"], centres)
        # A centre between nodes forces some variance. Where that exceeds the step's, keep at least the mean.
        above = np.clip(np.searchsorted(x, centres), 1, len(x) - 1)
        distance_below, distance_above = centres - x[above - 1], x[above] - centres
        rows = np.flatnonzero(settings["sigma"] ** 2 < distance_below * distance_above)
        matrix[rows] = 0
        matrix[rows, above[rows]] = (distance_below / (distance_below + distance_above))[rows]
        matrix[rows, above[rows] - 1] = (distance_above / (distance_below + distance_above))[rows]
        return matrix
