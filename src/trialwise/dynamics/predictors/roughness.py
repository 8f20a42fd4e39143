"""The roughness of a smooth: the SD that its penalised coefficients share."""

import numpy as np

from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.expressions import FunctionNode, LinearPredictorNode, SumNode, TrialExpression
from trialwise.priors import HalfNormal

# The scale of the roughness's half-normal prior, in SDs of the parameter's prior.
_RELATIVE_ROUGHNESS_SCALE = 0.5


def get_penalized_coefficient_sd(scope: BindingContext) -> float:
    """Return the prior SD of a penalised coefficient.

    Under pooling the population infers the roughness, so a subject's is fixed at the scale of its prior.
    Otherwise the coefficients are standard normal, and `apply_roughness` multiplies them by it.
    """
    return _get_roughness_scale(scope) if scope.design_state.is_pooled else 1.0


def _get_roughness_scale(scope: BindingContext) -> float:
    return _RELATIVE_ROUGHNESS_SCALE * scope.parameter.prior_scale


def apply_roughness(scope: BindingContext, predictor: LinearPredictorNode) -> TrialExpression:
    """Declare `<smooth>.roughness` for each smooth of `predictor`, and scale its penalised columns by it."""
    penalties = [scope.static_parameters[name].penalty for name in predictor.names]
    if scope.design_state.is_pooled or not any(penalties):
        return predictor
    summands: list[TrialExpression] = []
    for penalty in dict.fromkeys(penalties):
        indices = [index for index, other in enumerate(penalties) if other == penalty]
        summand: TrialExpression = LinearPredictorNode(
            tuple(predictor.names[index] for index in indices), predictor.matrix[indices]
        )
        if penalty is not None:
            attribute = f"{penalty.removeprefix(f'{scope.name}.')}.roughness"
            prior = HalfNormal(_get_roughness_scale(scope))
            roughness = scope.declare_attribute(attribute, prior, (0, np.inf), role="roughness")
            summand = FunctionNode(np.multiply, (roughness, summand))
        summands.append(summand)
    return SumNode(tuple(summands))
