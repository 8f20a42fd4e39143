"""Regression coefficients that are static parameters."""

from collections.abc import Mapping

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.binding_context import BindingContext, SettingValue
from trialwise.dynamics.core.expressions import LinearPredictorNode, StaticNode, TrialExpression
from trialwise.dynamics.core.terms import ParameterSpec, Term
from trialwise.dynamics.predictors.design_matrix import DesignMatrix
from trialwise.dynamics.predictors.effect_prior import EffectPrior, declare_coefficients
from trialwise.dynamics.predictors.roughness import apply_roughness

type Coefficients = dict[str, TrialExpression]


def bind_constant_coefficients(
    scope: BindingContext,
    design: DesignMatrix,
    prior: EffectPrior,
    values: Mapping[str, ParameterSpec | None],
    columns: Array,
) -> tuple[TrialExpression, Coefficients]:
    """Declare some coefficients of `design` as `<scope.name>.<coefficient>`.

    Parameters
    ----------
    scope, design
        The context of the parameter, and its regressors.
    prior
        The default joint prior of the effects among `values`.
    values
        Each coefficient's number or prior, or None for the default.
    columns
        (coefficient, trial) regressors, in the order of `values`.

    Returns
    -------
    predictor : TrialExpression
    coefficients : dict of str to TrialExpression
    """
    attributes = {f"{scope.name}.{name}": name for name in values}
    baselines = [static_name for static_name, name in attributes.items() if name in design.baselines]
    overrides = {
        static_name: value
        for static_name, value in zip(attributes, values.values(), strict=True)
        if not (value is None or isinstance(value, Term))
    }

    def declare(static_name: str, value: SettingValue) -> None:
        scope.declare_attribute(attributes[static_name], value, role="coefficient")

    declare_coefficients(scope, list(attributes), baselines, prior, overrides, declare)
    for static_name, name in attributes.items():
        scope.reference_points[static_name] = design.reference_points.get(name, {})
    coefficients = {
        name: apply_roughness(scope, LinearPredictorNode((static_name,), np.ones((1, 1))))
        if scope.static_parameters[static_name].penalty
        else StaticNode(static_name)
        for static_name, name in attributes.items()
    }
    return apply_roughness(scope, LinearPredictorNode(tuple(attributes), columns)), coefficients
