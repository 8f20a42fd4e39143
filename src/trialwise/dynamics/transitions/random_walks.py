"""The four transitions of Schumacher et al. (2025): a step, a jump, or both."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numba
import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.binding_context import BindingContext, SettingValue
from trialwise.dynamics.core.nodes import Nodes
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.state_space import StateSpace
from trialwise.dynamics.core.step_distributions import (
    TabulatedDistribution,
    sample_stable,
    tabulate_normal,
    tabulate_stable,
)
from trialwise.dynamics.core.transition import Transition
from trialwise.dynamics.core.transition_kernel import ScalarSettings
from trialwise.priors import Beta, HalfNormal, Prior, Uniform

_SIGMA_LIMITS = (0.0, math.inf)
_JUMP_LIMITS = (0.0, 1.0)
_ALPHA_LIMITS = (1.0, 2.0)


@numba.njit(cache=True)
def _accumulate_steps(previous: Array, steps: Array, jumped: Array, low: float, high: float) -> None:
    """Replace (path, trial) `steps` by clipped paths. Where `jumped`, `steps` holds the new value."""
    for path in range(steps.shape[0]):
        value = previous[path]
        for t in range(steps.shape[1]):
            value = steps[path, t] if jumped[path, t] else min(max(value + steps[path, t], low), high)
            steps[path, t] = value


@dataclass(frozen=True)
class _Walk(Transition):
    """With probability `jump`, redraw the value; otherwise add a step of size `sigma`. Both are optional."""

    def default(self, setting: str, parameter: Parameter) -> SettingValue:
        if setting == "sigma":
            return HalfNormal(0.1 * float(np.ptp(parameter.prior.quantile([0.16, 0.84]))))
        return Uniform(0, 0.1) if setting == "jump" else Beta(2.5, 1.5, 1, 2)

    def _get_step_distribution(self, settings: ScalarSettings) -> TabulatedDistribution:
        return tabulate_normal()

    def _sample_unit_steps(self, settings: Arrays, rng: np.random.Generator, shape: tuple[int, int]) -> Array:
        return rng.standard_normal(shape)

    def sample(self, previous: Array, settings: Arrays, space: StateSpace, rng: np.random.Generator) -> Array:
        return self.sample_steps(previous, 1, settings, space, rng)[:, 0]

    def sample_steps(
        self, previous: Array, count: int, settings: Arrays, space: StateSpace, rng: np.random.Generator
    ) -> Array:
        shape = (len(previous), count)
        steps = np.zeros(shape)
        jumped = np.zeros(shape, dtype=bool)
        if "sigma" in settings:
            steps = settings["sigma"][:, None] * self._sample_unit_steps(settings, rng, shape)
        if "jump" in settings:
            jumped = rng.random(shape) < settings["jump"][:, None]
            steps[jumped] = space.landing.sample(rng, int(jumped.sum()))
        low, high = space.bounds
        _accumulate_steps(np.ascontiguousarray(previous, dtype=float), steps, jumped, float(low), float(high))
        return steps

    def matrix(self, nodes: Nodes, settings: ScalarSettings, space: StateSpace) -> Array:
        step_matrix = (
            nodes.build_step_matrix(self._get_step_distribution(settings), settings["sigma"])
            if "sigma" in settings
            else np.eye(len(nodes))
        )
        jumps = self.jumps(nodes, settings, space)
        return step_matrix if jumps is None else (1 - settings["jump"]) * step_matrix + jumps

    def jumps(self, nodes: Nodes, settings: ScalarSettings, space: StateSpace) -> Array | None:
        if "jump" not in settings:
            return None
        return np.broadcast_to(settings["jump"] * nodes.spread(space.landing), (len(nodes), len(nodes)))


@dataclass(frozen=True)
class RandomWalk(_Walk):
    """A path that takes a Normal(0, `sigma`) step on each trial.

    Each setting is a number, a prior or None. `Transition` describes the remaining parameters.

    Parameters
    ----------
    sigma
        The SD of one trial's step, in the parameter's units.
    """

    limits: ClassVar = {"sigma": _SIGMA_LIMITS}

    sigma: SettingValue | None = None

    def compute_autoregression(self, settings: ScalarSettings) -> tuple[float, float, float]:
        """Return (a, b, v) such that, before clipping, the next value is normal: mean a x + b, variance v."""
        return 1.0, 0.0, settings["sigma"] ** 2


@dataclass(frozen=True)
class LevyFlight(_Walk):
    """A path that takes a symmetric alpha-stable step on each trial.

    Each setting is a number, a prior or None. `Transition` describes the remaining parameters.

    Parameters
    ----------
    sigma
        The step size, in the parameter's units. The distribution's scale is sigma / sqrt(2).
    alpha
        The stability, from 1 (frequent large steps) to 2 (a random walk).
    """

    limits: ClassVar = {"sigma": _SIGMA_LIMITS, "alpha": _ALPHA_LIMITS}

    sigma: SettingValue | None = None
    alpha: SettingValue | None = None

    def _get_step_distribution(self, settings: ScalarSettings) -> TabulatedDistribution:
        return tabulate_stable(settings["alpha"])

    def _sample_unit_steps(self, settings: Arrays, rng: np.random.Generator, shape: tuple[int, int]) -> Array:
        return sample_stable(settings["alpha"][:, None], rng, shape)


@dataclass(frozen=True, kw_only=True)
class _WalkWithJumps(_Walk):
    landing: Prior | None = None

    def build_state_space(self, scope: BindingContext) -> StateSpace:
        space = super().build_state_space(scope)
        return space if self.landing is None else replace(space, landing=self.landing.within(*space.bounds))


@dataclass(frozen=True)
class JumpingWalk(_WalkWithJumps):
    """A path that on each trial either jumps to a new value or takes a Normal(0, `sigma`) step.

    Each setting is a number, a prior or None. `Transition` describes the remaining parameters.

    Parameters
    ----------
    sigma
        The SD of one trial's step, in the parameter's units.
    jump
        The probability of a jump on each trial.
    landing
        The distribution of the value after a jump; by default that of the first value.
    """

    limits: ClassVar = {"sigma": _SIGMA_LIMITS, "jump": _JUMP_LIMITS}

    sigma: SettingValue | None = None
    jump: SettingValue | None = None


@dataclass(frozen=True)
class RegimeSwitching(_WalkWithJumps):
    """A path that is constant between jumps to new values.

    Each setting is a number, a prior or None. `Transition` describes the remaining parameters.

    Parameters
    ----------
    jump
        The probability of a jump on each trial.
    landing
        The distribution of the value after a jump; by default that of the first value.
    """

    limits: ClassVar = {"jump": _JUMP_LIMITS}

    jump: SettingValue | None = None
