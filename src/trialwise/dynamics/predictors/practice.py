"""Practice curves (Heathcote, Brown and Mewhort, 2000)."""

import math
from dataclasses import dataclass
from typing import Literal

import numba
import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.binding_context import UNBOUNDED, BindingContext, SettingValue
from trialwise.dynamics.core.covariates import (
    find_source_columns,
    raise_for_invalid_trials,
    read_numeric_covariate,
)
from trialwise.dynamics.core.design_columns import DesignColumn
from trialwise.dynamics.core.expressions import Latents, TrialExpression
from trialwise.dynamics.core.static_parameters import Role
from trialwise.dynamics.core.terms import Term
from trialwise.errors import InputError
from trialwise.priors import LogNormal, Normal
from trialwise.vector_math import exp

DEFAULT_RATE_PRIORS = {"exponential": LogNormal(math.log(0.01), 1.0), "power": LogNormal(math.log(0.4), 0.6)}


@dataclass(frozen=True, eq=False)
class PracticeCurveNode(TrialExpression):
    """asymptote + (initial - asymptote) * exp(-rate * elapsed), where `elapsed` has the shape (trial,)."""

    initial: TrialExpression
    asymptote: TrialExpression
    rate: TrialExpression
    elapsed: Array

    @property
    def inputs(self) -> tuple[TrialExpression, ...]:
        return (self.initial, self.asymptote, self.rate)

    def evaluate(self, latents: Latents) -> Array:
        settings = np.concatenate(np.broadcast_arrays(*(node.evaluate(latents) for node in self.inputs)), 1)
        curves = np.empty((len(settings), len(self.elapsed)))
        _fill_curves(np.array(settings, float, order="C"), np.array(self.elapsed, float), curves)
        return curves


@numba.njit(cache=True, error_model="numpy", fastmath={"contract"})
def _fill_curves(settings: Array, elapsed: Array, curves: Array) -> None:
    for draw in range(len(curves)):
        initial, asymptote, rate = settings[draw, 0], settings[draw, 1], settings[draw, 2]
        for t in range(len(elapsed)):
            curves[draw, t] = asymptote + (initial - asymptote) * exp(-rate * elapsed[t])


@dataclass(frozen=True)
class Practice(Term):
    """A practice curve: asymptote + (initial - asymptote) * decay.

    Parameters
    ----------
    shape
        On trial n, the decay is exp(-rate * (n - 1)) for "exponential", and n ** -rate for "power".
    initial, asymptote
        A number or a prior in the parameter's units, by default the parameter's prior. If the curve is added
        to a path, the path is the asymptote and the curve decays from `initial` to 0.
    rate
        A non-negative number or a prior. For "exponential" its unit is 1 / trial.
    counter
        The column or expression that gives n, from 1: "overall_trial", "session_trial" or a user's column.
    """

    shape: Literal["exponential", "power"] = "exponential"
    initial: SettingValue | None = None
    asymptote: SettingValue | None = None
    rate: SettingValue | None = None
    counter: str = "overall_trial"

    def __post_init__(self) -> None:
        if self.shape not in DEFAULT_RATE_PRIORS:
            raise InputError(
                f"`shape` must be {' or '.join(map(repr, DEFAULT_RATE_PRIORS))}; got {self.shape!r}."
            )

    @property
    def precedence(self) -> int:
        return 1

    def bind(self, scope: BindingContext) -> TrialExpression:
        trial_numbers = read_numeric_covariate(scope.trials, self.counter, "the practice curve")
        raise_for_invalid_trials(
            scope.trials,
            trial_numbers < 1,
            lambda index: (
                f"{self.counter!r} is {trial_numbers[index]:g}, but a practice curve counts from 1. "
                f"Give an expression, such as `counter='{self.counter} + 1'`."
            ),
        )
        sources = find_source_columns(scope.trials, self.counter)
        scope.register_design_column("counter", trial_numbers, DesignColumn("counter", self.counter, sources))
        elapsed = trial_numbers - 1 if self.shape == "exponential" else np.log(trial_numbers)

        def declare_setting(name: str, default: SettingValue, limits: tuple[float, float]) -> TrialExpression:
            value = getattr(self, name)
            role: Role = "practice_rate" if name == "rate" else "value"
            return scope.declare_attribute(name, default if value is None else value, limits, role=role)

        parameter = scope.parameter
        if scope.has_path:
            initial = declare_setting("initial", Normal(0, parameter.prior_scale), UNBOUNDED)
            asymptote = declare_setting("asymptote", 0.0, UNBOUNDED)
        else:
            initial = declare_setting("initial", parameter.constant_prior, parameter.bounds)
            asymptote = declare_setting("asymptote", parameter.constant_prior, parameter.bounds)
        rate = declare_setting("rate", DEFAULT_RATE_PRIORS[self.shape], (0, math.inf))
        expression = PracticeCurveNode(initial, asymptote, rate, elapsed)
        return scope.register_component("practice", expression) if scope.is_summand else expression
