"""A hidden Markov chain whose state selects the values of one or more parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from numbers import Integral, Real
from typing import ClassVar

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.dynamics.core.binding_context import BindingContext, SettingValue
from trialwise.dynamics.core.expressions import SelectionNode, SumNode, TrialExpression
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.state_space import StateSpace
from trialwise.dynamics.core.static_parameters import Level
from trialwise.dynamics.core.terms import DEFAULT_INTERCEPT, EXPLICIT_INTERCEPT, Term
from trialwise.dynamics.core.transition import Transition, declare_latent_path
from trialwise.dynamics.transitions.markov_chain import MAX_LOG_ODDS, DiscreteKernel, MarkovChain
from trialwise.dynamics.transitions.switching_covariates import bind_switching_covariate, split_summands
from trialwise.errors import InputError
from trialwise.priors import Beta, HalfNormal, Normal, Prior, Uniform

MAX_STATES = 8
# Inference sums over all permutations of the states of a free transition matrix.
MAX_FREE_STATES = 6
DEFAULT_SWITCH_PRIOR = Beta(1, 9)
# The default Dirichlet prior of a free row. For two states it equals `DEFAULT_SWITCH_PRIOR`. A probability of
# leaving that did not grow with the number of destinations would let the evidence favour a duplicate state.
DEFAULT_CONCENTRATION, DEFAULT_STAY_CONCENTRATION = 1.0, 9.0


def format_state_level(chain: str, state: int) -> Level:
    """Return the level of the static parameters that apply in one `state` of the path named `chain`."""
    return Level(chain, f"{chain} {state}")


@dataclass(frozen=True)
class HiddenStates(DiscreteKernel, Transition):
    """A Markov chain of states, numbered from 0. Pass the same chain to every parameter that switches.

    As a parameter's description, the first of those parameters increases from each state to the next, which
    identifies the states. The others have an independent value in each. As a regression's `coefficients`, the
    states are exchangeable, and the transition matrix is free unless `up`, `down` or a slope is given.

    Parameters
    ----------
    count
        The number of states: from 2 to 8, or to 6 with a free transition matrix.
    column
        A covariate of the switching. It is centred on its mean: the subject's or, under pooling, the study's.
        With a free transition matrix, "a + b" gives each of several covariates its own slopes.
    up, down
        The probability of leaving the lowest and the highest state. For the states between, they give the
        odds of any upward and of any downward transition.
    up_slope, down_slope
        The change in the log odds of a transition into a trial, per unit of that trial's `column`.
    leave
        Makes the transition matrix free. The probability of leaving each state, or its prior.
    concentration
        Makes the transition matrix free, with a symmetric Dirichlet prior on each row. With `leave`, that
        prior applies to the destinations alone. By default a row is Dirichlet with 9 for staying and 1 for
        each other state.
    start
        The first state. By default all are equally probable.
    session_jump
        The probability that the state is redrawn at a change of session. By default 1 with a free transition
        matrix, and otherwise 0.5.
    name
        The name of the chain in the results. Chains with different names are independent.
    """

    limits: ClassVar = {"up": (0.0, 1.0), "down": (0.0, 1.0)}

    count: int = 2
    column: str | None = None
    up: SettingValue | None = None
    down: SettingValue | None = None
    up_slope: SettingValue | None = None
    down_slope: SettingValue | None = None
    name: str = field(default="state", kw_only=True)
    leave: SettingValue | None = field(default=None, kw_only=True)
    concentration: float | None = field(default=None, kw_only=True)
    session_jump: float | None = field(default=None, kw_only=True)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.session_jump is not None:
            super().__post_init__()
        if not (isinstance(self.count, Integral) and 2 <= self.count <= MAX_STATES):
            raise InputError(f"HiddenStates needs 2 to {MAX_STATES} states; got `count={self.count!r}`.")
        if self.bounds is not None or self.start not in (None, *range(self.count)):
            raise InputError(
                f"HiddenStates has no bounds, and starts in a state from 0 to {self.count - 1} or at random. "
                "Set a parameter's values in the states with .values(...)."
            )
        if self.column is None and (self.up_slope, self.down_slope) != (None, None):
            raise InputError("HiddenStates has a slope but no column. Name one with `column`.")
        if self.is_free and self.is_directional:
            raise InputError(
                "HiddenStates takes either `leave` and `concentration`, for a free transition matrix, or "
                "`up`, `down` and their slopes."
            )
        concentration = self.concentration
        if not (concentration is None or (isinstance(concentration, Real) and 0 < concentration < math.inf)):
            raise InputError(f"`concentration` must be a number above 0; got {concentration!r}.")

    @property
    def is_free(self) -> bool:
        """Whether an argument asks for a free transition matrix."""
        return (self.leave, self.concentration) != (None, None)

    @property
    def is_directional(self) -> bool:
        """Whether an argument asks for shared odds of upward and of downward transitions."""
        return (self.up, self.down, self.up_slope, self.down_slope) != (None,) * 4

    def values(self, *values: SettingValue) -> StateDependentValues:
        """Return a parameter's term with a number or prior for each state, or with one prior for all."""
        return StateDependentValues(self, values)

    @property
    def precedence(self) -> int:
        return DEFAULT_INTERCEPT

    def bind(self, scope: BindingContext) -> TrialExpression:
        return StateDependentValues(self, ()).bind(scope)

    def declare_states(
        self, scope: BindingContext, *, is_free: bool = True
    ) -> tuple[TrialExpression, list[BindingContext]]:
        """Declare the chain unless the model has it, and return its node and the context of each state.

        With `is_free`, a new chain has a free transition matrix unless it `is_directional`.
        """
        if self.name not in scope.latent_paths:
            chain_scope = scope.for_owner(self.name)
            is_free = is_free and not self.is_directional
            path = self._build_free_path(chain_scope) if is_free else self.build_latent_path(chain_scope)
            state = declare_latent_path(path, scope)
            for k in range(self.count):
                scope.components[f"{self.name}[{k}]"] = TrialExpression.combine(
                    lambda states, k=k: (states == k).astype(float), state
                )
        path = scope.latent_paths[self.name]
        kernel = path.transition
        if (kernel.description if isinstance(kernel, MarkovChain) else kernel) != self:
            raise InputError(f"Two different paths are named {self.name!r}. Give each its own `name`.")
        return path.expression, [
            scope.for_level(*format_state_level(self.name, k)) for k in range(self.count)
        ]

    def default(self, setting: str, parameter: Parameter) -> SettingValue:
        return DEFAULT_SWITCH_PRIOR

    def build_state_space(self, scope: BindingContext) -> StateSpace:
        uniform_prior = Uniform(-0.5, self.count - 0.5)
        start = uniform_prior if self.start is None else self.start
        return StateSpace((0.0, self.count - 1.0), start, uniform_prior, state_count=self.count)

    def build_latent_path(self, scope: BindingContext) -> LatentPath:
        if self.is_free:
            return self._build_free_path(scope)
        settings = {
            setting: scope.declare_attribute(
                setting,
                _get_or_default(getattr(self, setting), DEFAULT_SWITCH_PRIOR),
                limits,
                role="transition",
            ).name
            for setting, limits in self.limits.items()
        }
        path = self._assemble_path(scope, self, settings, default_session_jump=0.5)
        if self.column is None:
            return path
        covariate = bind_switching_covariate(self.column, scope)
        scope.reference_points.update(dict.fromkeys(settings.values(), covariate.reference_point))
        slopes = {
            setting: scope.declare_attribute(
                setting, _get_or_default(getattr(self, setting), covariate.slope_prior), role="transition"
            ).name
            for setting in ("up_slope", "down_slope")
        }
        return replace(path, settings=settings | slopes, context=covariate.values)

    def _build_free_path(self, scope: BindingContext) -> LatentPath:
        """Declare each row by stick breaking, under which a Dirichlet has independent beta priors."""
        count = self.count
        if count > MAX_FREE_STATES:
            raise InputError(
                f"A free transition matrix has at most {MAX_FREE_STATES} states; got `count={count}`."
            )
        columns = [] if self.column is None else split_summands(self.column)
        covariates = [bind_switching_covariate(column, scope) for column in columns]
        centre = {key: value for covariate in covariates for key, value in covariate.reference_point.items()}
        concentration = self.concentration or DEFAULT_CONCENTRATION
        stay_concentration = self.concentration or DEFAULT_STAY_CONCENTRATION
        leave = _get_or_default(self.leave, Beta((count - 1) * concentration, stay_concentration))
        rows = [scope.for_level(self.name, str(origin)) for origin in range(count)]

        def declare_probability(origin: int, attribute: str, value: SettingValue) -> str:
            name = rows[origin].declare_attribute(attribute, value, (0.0, 1.0), role="transition").name
            scope.reference_points[name] = centre
            return name

        leave_names = tuple(declare_probability(origin, "leave", leave) for origin in range(count))
        priors = tuple(Beta(concentration, later * concentration) for later in range(count - 2, 0, -1))
        destination_names = tuple(
            tuple(
                declare_probability(origin, f"to_{rank + (rank >= origin)}", prior)
                for rank, prior in enumerate(priors)
            )
            for origin in range(count)
        )
        slope_names = {
            (origin, destination): tuple(
                rows[origin]
                .declare_attribute(f"to_{destination}:{term.column}", term.slope_prior, role="transition")
                .name
                for term in covariates
            )
            for origin, destination in permutations(range(count), 2)
            if covariates
        }
        values = np.column_stack([term.values for term in covariates] or [np.zeros(len(scope.trials))])
        distinct_values, context = np.unique(values, axis=0, return_inverse=True)
        kernel = MarkovChain(self, leave_names, destination_names, priors, slope_names, distinct_values)
        groups = [leave_names, *destination_names, *slope_names.values()]
        settings = {name: name for group in groups for name in group}
        path = self._assemble_path(scope, kernel, settings, default_session_jump=1.0)
        return replace(path, context=context.ravel().astype(float)) if covariates else path

    def _assemble_path(
        self,
        scope: BindingContext,
        kernel: DiscreteKernel,
        settings: dict[str, str],
        default_session_jump: float,
    ) -> LatentPath:
        step_counts = np.diff(scope.trials["trial"], prepend=scope.trials["trial"][0] - 1)
        resets = _get_or_default(self.session_jump, default_session_jump) * scope.trials.session_starts()
        return LatentPath(
            scope.name, None, kernel, self.build_state_space(scope), settings, step_counts, resets
        )

    def compute_base_probabilities(self, settings: Arrays) -> Array:
        directions = np.sign(np.arange(self.count) - np.arange(self.count)[:, None])
        odds = (directions == 0).astype(float)
        for setting, mask in (("up", directions > 0), ("down", directions < 0)):
            log_odds = special.logit(settings[setting])
            fractions = mask / np.maximum(mask.sum(axis=1, keepdims=True), 1)
            odds = odds + np.exp(np.minimum(log_odds, MAX_LOG_ODDS))[..., None, None] * fractions
        return odds / odds.sum(axis=-1, keepdims=True)

    def get_slope_settings(self) -> Mapping[tuple[int, int], tuple[str, ...]]:
        entries = () if self.column is None else permutations(range(self.count), 2)
        return {entry: ("up_slope" if entry[0] < entry[1] else "down_slope",) for entry in entries}

    def get_covariates(self, context: Array) -> Array:
        return context[None]

    def map_settings(self, order: Sequence[int]) -> dict[str, str] | None:
        if list(order) == sorted(order):
            return {}
        if list(order) != sorted(order, reverse=True):
            return None
        slopes = {} if self.column is None else {"up_slope": "down_slope", "down_slope": "up_slope"}
        return {"up": "down", "down": "up"} | slopes


def _get_or_default[T](value: T | None, default: T) -> T:
    return default if value is None else value


@dataclass(frozen=True)
class StateDependentValues(Term):
    """One parameter's `values` in the hidden `states`. `HiddenStates.values` creates it."""

    states: HiddenStates
    values: tuple[SettingValue, ...]

    def __post_init__(self) -> None:
        is_single_prior = len(self.values) == 1 and isinstance(self.values[0], Prior)
        if len(self.values) not in (0, self.states.count) and not is_single_prior:
            raise InputError(
                f"Give a value for each of the {self.states.count} states, or one prior for all."
            )

    @property
    def is_path(self) -> bool:
        return True

    @property
    def precedence(self) -> int:
        return EXPLICIT_INTERCEPT if self.values else DEFAULT_INTERCEPT

    def bind(self, scope: BindingContext) -> TrialExpression:
        is_first_use = self.states.name not in scope.latent_paths
        state, state_scopes = self.states.declare_states(scope, is_free=self.states.is_free)
        if is_first_use and len(self.values) <= 1:
            values = self._declare_ordered_values(scope, state_scopes)
        else:
            state_values = (
                self.values if len(self.values) > 1 else (self.values or (None,)) * len(state_scopes)
            )
            values = [
                state_scope.declare_constant(state_values[k], is_reference=k == 0)
                for k, state_scope in enumerate(state_scopes)
            ]
        scope.components.update(zip((state_scope.name for state_scope in state_scopes), values, strict=True))
        return SelectionNode(state, tuple(values))

    def _declare_ordered_values(
        self, scope: BindingContext, state_scopes: list[BindingContext]
    ) -> list[TrialExpression]:
        """Declare the lowest value and positive gaps, whose priors approximate sorted independent draws."""
        parameter = scope.parameter
        if self.values and isinstance(self.values[0], Prior):
            parameter = replace(parameter, prior=self.values[0])
        support = parameter.constant_prior.support
        # Blom's approximation of the first order statistic.
        lowest_mean = float(parameter.constant_prior.quantile(0.625 / (len(state_scopes) + 0.25)))
        lowest = Normal(lowest_mean, parameter.prior_scale)
        is_difference = scope.has_path and not self.values
        lowest_prior = None if is_difference else lowest.within(*support)
        values: list[TrialExpression] = [state_scopes[0].declare_constant(lowest_prior, is_reference=True)]
        gap_prior = HalfNormal(2 * math.sqrt(2) * parameter.prior_scale / len(state_scopes))
        for state_scope in state_scopes[1:]:
            values.append(SumNode((values[-1], state_scope.declare_attribute("rise", gap_prior, role="gap"))))
        return values
