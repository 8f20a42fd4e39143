"""The declaration of one parameter of an observation model or a learner."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from trialwise.errors import InputError
from trialwise.priors import Prior

type Link = Literal["identity", "log", "logit"]

# The probabilities at one SD below and above the mean of a normal distribution.
_ONE_SD_PROBABILITIES = [0.1587, 0.8413]
# The distance that is kept from an open end of a parameter's domain.
_OPEN_END_MARGIN = 1e-9


class Bindable(ABC):
    """The part of `Term` that declarations and the binding context use. Both are imported by `Term`."""

    @abstractmethod
    def bind(self, scope: Any) -> Any:
        """Return the `TrialExpression` of this term in the `BindingContext` `scope`."""

    def get_default_link(self, parameter: Parameter) -> Link | None:
        """Return the link that this term requests for `parameter`, or None for no preference."""
        return None

    def declare_as_setting(self, scope: Any, name: str, limits: tuple[float, float]) -> Any:
        """Return the `StaticNode` that stands for the setting or loading `name`, which lies in `limits`."""
        raise InputError(f"{name} must be a number, a prior or a shared constant; got {self!r}.")


@dataclass(frozen=True)
class Parameter:
    """A parameter's range, and the defaults of the terms that describe it.

    Parameters
    ----------
    prior
        The prior of a constant, of a path's first value, and of the value after a jump.
    bounds
        The range that values are clipped to, unless a path sets its own.
    possible
        The domain on which the density is defined. No bounds may exceed it.
    open_ends
        Whether the domain excludes the ends of `possible`, as it excludes a threshold of 0.
    settings
        Default priors of transition settings, by name ("sigma", "jump", "alpha").
    link
        The default link of a regression.
    geometric
        Whether a grid needs denser nodes at low values.
    value
        The fixed value or the term in a model that does not mention the parameter. With None, the parameter
        is a constant with the prior `prior`.
    """

    prior: Prior
    bounds: tuple[float, float] = (-math.inf, math.inf)
    possible: tuple[float, float] = (-math.inf, math.inf)
    open_ends: bool = False
    settings: Mapping[str, Prior] = field(default_factory=dict)
    link: Link = "identity"
    geometric: bool = False
    value: float | Bindable | None = None

    @property
    def constant_prior(self) -> Prior:
        """`prior`, truncated to `bounds`."""
        return self.prior.within(*self.bounds)

    @property
    def prior_scale(self) -> float:
        """Half the width of the central 68% interval of `constant_prior`."""
        low, high = self.constant_prior.quantile(_ONE_SD_PROBABILITIES)
        return float(high - low) / 2

    @property
    def limits(self) -> tuple[float, float]:
        """The minimum and maximum value that the parameter may take."""
        low, high = self.possible
        return (low + _OPEN_END_MARGIN, high - _OPEN_END_MARGIN) if self.open_ends else (low, high)
