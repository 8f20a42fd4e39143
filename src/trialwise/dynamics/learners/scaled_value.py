"""A learner's output, converted to the units of a parameter."""

from dataclasses import dataclass

from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.expressions import FunctionNode, TrialExpression
from trialwise.dynamics.core.parameter import Link, Parameter
from trialwise.dynamics.core.terms import ParameterSpec, Term
from trialwise.dynamics.learners.base import Learner, LearnerSum
from trialwise.dynamics.learners.binding import declare_setting
from trialwise.priors import HalfNormal, Normal


@dataclass(frozen=True)
class ScaledValue(Term):
    """`base` + `gain` * an output of a learner.

    `base` and `gain` are named after the learner, so all parameters that use that learner share them.

    Parameters
    ----------
    learner
        A learner, or a sum of learners.
    output
        The name of the output; by default the learner's first.
    gain
        In the parameter's units per unit of reward. The default prior is scaled to the range of the rewards.
    base
        The value at an output of 0.
    """

    learner: Learner | LearnerSum
    output: str | None = None
    gain: ParameterSpec | None = None
    base: ParameterSpec = 0.0

    def bind(self, scope: BindingContext) -> TrialExpression:
        value = (self.learner if self.output is None else self.learner[self.output]).bind(scope)
        default_gain = float(
            f"{scope.parameter.prior_scale / self.learner.get_value_range(scope.trials):.3g}"
        )
        gain = Parameter(
            Normal(default_gain, 2 * default_gain), settings={"sigma": HalfNormal(0.1 * default_gain)}
        )
        base_node = declare_setting(scope, f"{self.learner.name}.base", scope.parameter, self.base)
        gain_node = declare_setting(scope, f"{self.learner.name}.gain", gain, self.gain)
        return FunctionNode(lambda base, gain, value: base + gain * value, (base_node, gain_node, value))

    def get_default_link(self, parameter: Parameter) -> Link | None:
        return self.learner.get_default_link(parameter)
