"""A latent path or a constant that several parameters depend on."""

from dataclasses import dataclass, replace
from numbers import Real

from trialwise.dynamics.core.binding_context import UNBOUNDED, BindingContext, SettingValue
from trialwise.dynamics.core.expressions import StaticNode, TrialExpression
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.terms import EXPLICIT_INTERCEPT, NO_INTERCEPT, Scaled, Term
from trialwise.dynamics.core.transition import Transition, declare_latent_path
from trialwise.errors import InputError
from trialwise.priors import Normal, Prior


@dataclass(frozen=True)
class Shared(Term):
    """A named path or constant that several parameters read, each with its own offset and loading.

    A shared constant may also stand for a loading, a coefficient or a transition's setting.

    Parameters
    ----------
    name
        Its name in the results, and the prefix of a path's settings.
    transition
        A constant's prior or value, or a path's transition model. A path is dimensionless: by default it
        starts from Normal(0, 1), and its bounds are -6 and 6.
    """

    name: str
    transition: Transition | SettingValue

    def __post_init__(self) -> None:
        if not isinstance(self.transition, Transition | Prior | Real):
            raise InputError(
                f"Shared({self.name!r}) needs a prior, a number or a transition; got {self.transition!r}."
            )

    @property
    def is_path(self) -> bool:
        return isinstance(self.transition, Transition)

    @property
    def precedence(self) -> int:
        # A path is dimensionless, so a regression beside it keeps its intercept.
        return NO_INTERCEPT if self.is_path else EXPLICIT_INTERCEPT

    def __mul__(self, other: SettingValue | Term) -> Term:
        return Scaled(other, self) if isinstance(other, Term) and not self.is_path else Scaled(self, other)

    def bind(self, scope: BindingContext) -> TrialExpression:
        if not isinstance(self.transition, Transition):
            return self.declare_as_setting(scope, scope.name, UNBOUNDED)
        path = scope.latent_paths.get(self.name)
        if self.name in scope.statics or (path and path.transition != self.transition):
            raise InputError(f"Two different paths are named {self.name!r}. Give each a name of its own.")
        path_scope = replace(scope.for_owner(self.name), parameter=Parameter(Normal(0, 1)))
        return declare_latent_path(replace(self.transition.build_latent_path(path_scope), owner=None), scope)

    def declare_as_setting(self, scope: BindingContext, name: str, limits: tuple[float, float]) -> StaticNode:
        value = self.transition
        if isinstance(value, Transition):
            return super().declare_as_setting(scope, name, limits)
        if self.name in scope.latent_paths:
            raise InputError(f"A path and a constant are both named {self.name!r}. Give each its own name.")
        low, high = value.support if isinstance(value, Prior) else (value, value)
        if low < limits[0] or high > limits[1]:
            raise InputError(
                f"{name} must lie between {limits[0]:g} and {limits[1]:g}, and the shared constant "
                f"{self.name!r} is {value!r}. Give it a prior or value within those limits."
            )
        return scope.for_owner(self.name).declare_static(self.name, value)
