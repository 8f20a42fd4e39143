"""A path whose first value is a static parameter, so that pooling can model it."""

from dataclasses import dataclass, replace

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.expressions import DataNode, SumNode, TrialExpression
from trialwise.dynamics.core.links import apply_inverse_link, apply_link
from trialwise.dynamics.core.terms import Term
from trialwise.dynamics.core.transition import Transition
from trialwise.priors import Prior


@dataclass(frozen=True)
class PooledStart(Term):
    """The path `transition`, shifted on the parameter's link scale so that it begins at `<name>.start`.

    That static parameter has the prior of the path's first value. The latent path begins at its median.
    """

    transition: Transition

    @staticmethod
    def supports(transition: Transition) -> bool:
        """Return whether an unknown first value sets the level of `transition`, as it does for a walk."""
        has_unknown_start = transition.start is None or isinstance(transition.start, Prior)
        return has_unknown_start and "sigma" in transition.limits and "mean" not in transition.limits

    @property
    def is_path(self) -> bool:
        return True

    def bind(self, scope: BindingContext) -> TrialExpression:
        space = self.transition.build_state_space(scope)
        start = scope.declare_attribute("start", space.start)
        median = float(space.landing.quantile(0.5))
        path = replace(self.transition, start=median).bind(scope)
        # Inside a sum that has a link, the path is on that scale already.
        link = scope.parameter.link if scope.link == "identity" else "identity"
        if link == "identity":  # engines recognise a sum as affine in the path
            return SumNode((path, start, DataNode(np.array([-median]))))
        origin = apply_link(link, median)

        def shift_path(values: Array, starts: Array) -> Array:
            return apply_inverse_link(link, apply_link(link, values) - origin + apply_link(link, starts))

        return TrialExpression.combine(shift_path, path, start)
