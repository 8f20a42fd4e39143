"""The context in which terms are bound to trials and declare their unknowns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal

import numpy as np

from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.dynamics.core.design_columns import DesignColumn
from trialwise.dynamics.core.design_state import DesignState
from trialwise.dynamics.core.expressions import InverseLinkNode, StaticNode, TrialExpression
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.core.linear_transform import LinearTransform
from trialwise.dynamics.core.links import apply_inverse_link, convert_to_link_scale
from trialwise.dynamics.core.parameter import Bindable, Link, Parameter
from trialwise.dynamics.core.reference_points import ReferencePoint
from trialwise.dynamics.core.static_parameters import Level, Role, StaticParameter, format_name
from trialwise.errors import InputError
from trialwise.priors import Normal, Prior

type SettingValue = float | Prior

UNBOUNDED = (-math.inf, math.inf)
_LINK_SCALE_ROLES = ("value", "difference", "gap", "coefficient", "loading")
_LINK_SCALE_SETTINGS = ("sigma", "mean")


@dataclass(frozen=True)
class BindingContext:
    """The inputs of `Term.bind`, and the collections to which it adds its declarations.

    All contexts of one model share the collections, from `statics` to `centres`.

    Attributes
    ----------
    trials, time_scale
        One subject's trials, and their typical response time in seconds.
    owner, parameter
        The name and declaration of the parameter that is being bound, on the scale of its link.
    link
        That link.
    levels
        The conditions to which the current term is restricted, outermost first.
    setting_levels
        Those of `levels` that have separate transition settings.
    has_path
        Whether another term, usually a latent path, replaces the current term's intercept.
    is_summand
        Whether the parameter has another predictor or path.
    coding
        The observation model's response coding.
    design_state
        The coding of covariates that is stored or shared between subjects.
    get_history_trials
        Returns the trials that lags read: `trials` or, for a design, those with placeholder outcomes.
    simulates_history
        Whether a simulation will replace the lagged outcomes by its own.
    statics, static_parameters
        Each static parameter's fixed value or prior, and its metadata.
    latent_paths
        The latent paths by name.
    components
        Further expressions to report, such as one predictor's contribution.
    design, design_columns
        The (trial,) arrays computed from the data, which a stored fit keeps, and their metadata.
    learners
        Each learner's `BoundLearner`, in dependency order. Only `dynamics.learners` writes and reads them.
    transforms
        The linear maps that correlate some of `statics`.
    reference_points
        The covariate values at which each static parameter is defined.
    centres
        The covariate values at which each parameter's path or constant applies once its effects are centred.
    """

    trials: Trials
    time_scale: float
    owner: str
    parameter: Parameter
    link: Link = "identity"
    levels: tuple[Level, ...] = ()
    setting_levels: tuple[Level, ...] = ()
    has_path: bool = False
    is_summand: bool = False
    coding: Literal["accuracy", "choice"] | None = None
    design_state: DesignState = field(default_factory=DesignState)
    get_history_trials: Callable[[], Trials] | None = None
    simulates_history: bool = False
    statics: dict[str, SettingValue] = field(default_factory=dict)
    static_parameters: dict[str, StaticParameter] = field(default_factory=dict)
    latent_paths: dict[str, LatentPath] = field(default_factory=dict)
    components: dict[str, TrialExpression] = field(default_factory=dict)
    design: dict[str, Array] = field(default_factory=dict)
    design_columns: dict[str, DesignColumn] = field(default_factory=dict)
    learners: dict[str, Any] = field(default_factory=dict)
    transforms: list[LinearTransform] = field(default_factory=list)
    reference_points: dict[str, ReferencePoint] = field(default_factory=dict)
    centres: dict[str, ReferencePoint] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The reported name of what is being bound, such as "drift" or "drift[easy]"."""
        return format_name(self.owner, self.levels)

    def for_owner(self, owner: str) -> BindingContext:
        """Return the context of the parameter, shared path or hidden chain `owner`."""
        return replace(self, owner=owner, link="identity", levels=(), setting_levels=())

    def for_link(self, parameter: Parameter, link: Link) -> BindingContext:
        """Return the context in which terms describe `parameter` on the scale of `link`."""
        scale = self.link if link == "identity" else link
        return replace(self, parameter=convert_to_link_scale(parameter, link), link=scale)

    def for_level(self, column: str, label: str, *, share_settings: bool = False) -> BindingContext:
        """Return the context of one level of `column`.

        With `share_settings=True`, its paths share their transition settings with the other levels' paths.
        """
        levels = (*self.levels, Level(column, label))
        return replace(self, levels=levels, setting_levels=self.setting_levels if share_settings else levels)

    def declare_static(
        self,
        name: str,
        value: SettingValue,
        limits: tuple[float, float] = UNBOUNDED,
        *,
        role: Role = "value",
        attribute: str | None = None,
    ) -> StaticNode:
        """Declare a static parameter of the current owner and levels, and return its node.

        Parameters
        ----------
        name
            Its name in results. Declaring a name again with the same `value` gives the same parameter.
        value
            A prior, which is truncated to `limits`, or a fixed value within them.
        limits, role, attribute
            See `StaticParameter`.
        """
        low, high = limits
        if isinstance(value, Prior):
            try:
                value = value.within(low, high)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        elif not (isinstance(value, Real) and math.isfinite(value) and low <= value <= high):
            raise InputError(f"{name} must be a prior or a number from {low:g} to {high:g}, not {value!r}.")
        if self.statics.setdefault(name, value) != value:
            raise InputError(f"{name} is described twice, as {self.statics[name]} and as {value}. Keep one.")
        scale = self.link if role in _LINK_SCALE_ROLES or attribute in _LINK_SCALE_SETTINGS else "identity"
        record = StaticParameter(name, self.owner or name, role, attribute, self.levels, limits, scale=scale)
        self.static_parameters.setdefault(name, record)
        return StaticNode(name)

    def declare_attribute(
        self,
        attribute: str,
        value: SettingValue | Bindable,
        limits: tuple[float, float] = UNBOUNDED,
        *,
        role: Role = "value",
    ) -> StaticNode:
        """Declare the static parameter `<name>.<attribute>`. See `declare_static`."""
        name = format_name(self.owner, self.levels, attribute)
        if isinstance(value, Bindable):
            # `bind_parameter` clips a parameter's value, so a shared one needs no limits.
            return value.declare_as_setting(self, name, UNBOUNDED if role == "value" else limits)
        return self.declare_static(name, value, limits, role=role, attribute=attribute)

    def declare_constant(
        self, value: SettingValue | Bindable | None, *, is_reference: bool = False
    ) -> StaticNode:
        """Declare the parameter's value at the current level. None selects the default prior.

        Beside a path it is a difference instead, which defaults to 0 if `is_reference`.
        """
        if isinstance(value, Bindable):
            return value.declare_as_setting(self, self.name, UNBOUNDED)
        if not self.has_path:
            value = self.parameter.constant_prior if value is None else value
            return self.declare_static(self.name, value, self.parameter.bounds)
        if value is None:
            value = 0.0 if is_reference else Normal(0, self.parameter.prior_scale)
        return self.declare_static(self.name, value, role="difference")

    def register_component(self, label: str, expression: TrialExpression) -> TrialExpression:
        """Report `expression` as the trajectory `<name>[<label>]`, and return it."""
        if self.components.setdefault(f"{self.name}[{label}]", expression) is not expression:
            raise InputError(f"{self.name} has two parts named {label!r}. Join them into one.")
        return expression

    def register_design_column(self, label: str, values: Array, column: DesignColumn) -> None:
        """Add the (trial,) `values` to the design as `<name>.<label>`, with the metadata `column`."""
        self.design[f"{self.name}.{label}"] = values
        self.design_columns[f"{self.name}.{label}"] = column

    def bind_parameter(
        self, parameter: Parameter, description: SettingValue | Bindable | None
    ) -> TrialExpression:
        """Bind `description` as the value of `parameter`, under the current name.

        A term is mapped through its inverse link and clipped to the bounds. None selects the default.
        """
        if description is None:
            description = parameter.constant_prior if parameter.value is None else parameter.value
        if not isinstance(description, Bindable):
            return self.declare_static(self.name, description, parameter.limits)
        link = description.get_default_link(parameter) or "identity"
        expression = description.bind(
            replace(self.for_link(parameter, link), has_path=False, is_summand=False)
        )
        for centred_name, centre in self.centres.items():
            for record in self.static_parameters.values():
                if record.is_value_of(centred_name):
                    self.reference_points.setdefault(record.name, centre)
        low, high = parameter.bounds
        for path in map(self.latent_paths.__getitem__, expression.latent_paths):
            if path.owner == self.name:  # a path's bounds may be wider than the parameter's default bounds
                path_low, path_high = apply_inverse_link(link, np.array(path.space.bounds))
                low, high = min(low, path_low), max(high, path_high)
        return InverseLinkNode(expression, link, (low, high))
