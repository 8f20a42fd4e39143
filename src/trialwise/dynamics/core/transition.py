"""The base class of transition models, which binds a transition kernel as a latent path."""

import math
from dataclasses import dataclass, replace

import numpy as np

from trialwise.dynamics.core.binding_context import BindingContext, SettingValue
from trialwise.dynamics.core.expressions import TrialExpression
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.state_space import StateSpace
from trialwise.dynamics.core.terms import Term
from trialwise.dynamics.core.transition_kernel import TransitionKernel
from trialwise.errors import InputError
from trialwise.priors import Prior, validate_bounds

# An infinite bound is replaced by the prior's quantile at this normal score.
_TAIL_SCORE = 6.0


@dataclass(frozen=True, kw_only=True)
class Transition(TransitionKernel, Term):
    """A latent Markov path. An argument that is None takes its default from the parameter.

    A subclass is a frozen dataclass. It lists its settings with their ranges in `limits`, holds a number, a
    prior or None for each in a field of the same name, and implements `sample`. With `log_density` or
    `matrix` as well, the grid engine supports it.

    Parameters
    ----------
    bounds
        The minimum and maximum, to which every step is clipped.
    start
        The prior of the first value, or that value.
    session_jump
        The probability that the value is redrawn at a change of session.
    """

    bounds: tuple[float, float] | None = None
    start: SettingValue | None = None
    session_jump: float = 0.5

    def __post_init__(self) -> None:
        if self.bounds is not None:
            validate_bounds(self.bounds, type(self).__name__)
            object.__setattr__(self, "bounds", tuple(self.bounds))
        if isinstance(self.start, Term):
            raise InputError(
                f"{type(self).__name__}: `start` must be a number or a prior; got {self.start!r}. To start "
                "from a shared constant, add it to a path with `start=0`."
            )
        if not 0 <= self.session_jump <= 1:
            raise InputError(f"`session_jump` must be a probability from 0 to 1; got {self.session_jump}.")

    @property
    def is_path(self) -> bool:
        return True

    def default(self, setting: str, parameter: Parameter) -> SettingValue:
        """Return the prior or value of a `setting` that neither the user nor `parameter` specifies."""
        raise InputError(f"{type(self).__name__} needs a number or a prior for {setting}.")

    def build_state_space(self, scope: BindingContext) -> StateSpace:
        """Validate `bounds` and `start` against `scope.parameter`, and fill in their defaults."""
        parameter = scope.parameter
        low, high = self.bounds or compute_finite_bounds(parameter)
        if not (math.isfinite(high - low) and parameter.limits[0] <= low and high <= parameter.limits[1]):
            relation = "strictly between" if parameter.open_ends else "between"
            raise InputError(
                f"{scope.name}: the bounds ({low:g}, {high:g}) are impossible. They must be finite and lie "
                f"{relation} {parameter.possible[0]:g} and {parameter.possible[1]:g}."
            )
        start = parameter.prior if self.start is None else self.start
        if isinstance(start, Prior):
            start = landing = start.within(low, high)
        elif low <= start <= high:
            landing = parameter.prior.within(low, high)
        else:
            raise InputError(
                f"{scope.name} cannot start at {start:g}, outside its bounds ({low:g}, {high:g})."
            )
        return StateSpace((low, high), start, landing, parameter.geometric and low > 0)

    def build_latent_path(self, scope: BindingContext) -> LatentPath:
        """Declare the settings in `scope`, and return the path with each trial's steps and resets."""
        settings_scope = replace(scope, levels=scope.setting_levels)
        settings = {}
        for setting, limits in self.limits.items():
            value = getattr(self, setting)
            if value is None:
                value = scope.parameter.settings.get(setting) or self.default(setting, scope.parameter)
            settings[setting] = settings_scope.declare_attribute(
                setting, value, limits, role="transition"
            ).name
        step_counts = np.diff(scope.trials["trial"], prepend=scope.trials["trial"][0] - 1)
        reset_probabilities = self.session_jump * scope.trials.session_starts()
        space = self.build_state_space(scope)
        return LatentPath(scope.name, scope.name, self, space, settings, step_counts, reset_probabilities)

    def bind(self, scope: BindingContext) -> TrialExpression:
        if scope.name in scope.latent_paths:
            raise InputError(
                f"{scope.name} has two paths of its own. Name one of them with Shared(name, ...)."
            )
        return declare_latent_path(self.build_latent_path(scope), scope)


def declare_latent_path(path: LatentPath, scope: BindingContext) -> TrialExpression:
    """Add `path` to the model, and return its node."""
    scope.latent_paths[path.name] = path
    return path.expression


def compute_finite_bounds(parameter: Parameter) -> tuple[float, float]:
    """Return `parameter.bounds`, with each infinite bound replaced by an extreme quantile of the prior."""
    tails = np.clip(parameter.prior.from_score(np.array([-_TAIL_SCORE, _TAIL_SCORE])), *parameter.limits)
    low, high = np.where(np.isfinite(parameter.bounds), parameter.bounds, tails)
    if parameter.geometric and low == 0:  # on a logarithmic scale, 0 is an infinite bound
        low = tails[0]
    return float(low), float(high)
