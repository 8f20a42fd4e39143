"""Regression: a parameter as a weighted sum of covariates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import get_args

import numpy as np

from trialwise.arrays import Array
from trialwise.data.cells import format_values
from trialwise.data.tokens import tokenize
from trialwise.dynamics.core.binding_context import BindingContext, SettingValue
from trialwise.dynamics.core.covariates import compute_covariate_scale, get_training_mask
from trialwise.dynamics.core.expressions import TrialExpression
from trialwise.dynamics.core.links import apply_inverse_link, apply_link
from trialwise.dynamics.core.parameter import Link, Parameter
from trialwise.dynamics.core.terms import NO_INTERCEPT, ParameterSpec, Term
from trialwise.dynamics.core.transition import Transition
from trialwise.dynamics.predictors.constant_coefficients import bind_constant_coefficients
from trialwise.dynamics.predictors.design_matrix import (
    INTERCEPT,
    MAX_COEFFICIENTS,
    DesignMatrix,
    build_design_matrix,
)
from trialwise.dynamics.predictors.effect_prior import EffectPrior
from trialwise.dynamics.predictors.lagged_columns import add_simulated_history
from trialwise.dynamics.predictors.varying_coefficients import CoefficientBinder
from trialwise.dynamics.transitions.hidden_states import HiddenStates
from trialwise.errors import InputError
from trialwise.priors import Prior


@dataclass(frozen=True)
class Regression(Term):
    """A linear predictor: link(parameter) = intercept + coefficients * covariates.

    Parameters
    ----------
    formula
        The part to the right of "~", such as "C(difficulty) + theta". It is code, which is executed when the
        model is bound to trials. The intercept is the value where every covariate is 0. Under pooling it may
        have between-subject columns, and clauses such as (1 | subject).
    link
        "identity", "log" or "logit". The default is log for a positive parameter, logit for a proportion, and
        otherwise the identity.
    priors
        A number or a prior for individual coefficients, by name and on the link's scale. By default the mean
        over each factor's levels has the parameter's prior, and the effects are normal with mean 0 and
        exchangeable over levels: a typical change in a covariate shifts the parameter by about its prior SD.
        For a coefficient that changes, it is the prior of the first value or of each state's value.
    coefficients
        How the coefficients change over trials, on the link's scale: one description for all of them, or a
        dictionary by the name of a coefficient ("Intercept", "x") or of a factor. Others are constant. Each
        coefficient has its own path and settings, except that one `HiddenStates` switches all together.
    """

    formula: str
    link: Link | None = None
    priors: Mapping[str, SettingValue] = field(default_factory=dict, hash=False)
    coefficients: ParameterSpec | Mapping[str, ParameterSpec] | None = field(
        default=None, hash=False, metadata={"omit_default": True}
    )

    def __post_init__(self) -> None:
        if not (isinstance(self.formula, str) and self.formula.strip()):
            raise InputError(f'`formula` must be a string, such as "C(condition)"; got {self.formula!r}.')
        links = get_args(Link.__value__)
        if self.link not in (None, *links):
            raise InputError(f"`link` must be one of {', '.join(links)}; got {self.link!r}.")
        for description in self.coefficient_descriptions:
            if not isinstance(description, Real | Prior | Term):
                raise InputError(
                    "`coefficients` must be a number, a prior or a term, such as RandomWalk(), or a "
                    f"dictionary of those; got {description!r}."
                )

    @property
    def coefficient_descriptions(self) -> list[ParameterSpec]:
        """The descriptions in `coefficients`."""
        if isinstance(self.coefficients, Mapping):
            return list(self.coefficients.values())
        return [] if self.coefficients is None else [self.coefficients]

    @property
    def is_path(self) -> bool:
        return any(
            isinstance(description, Term) and description.is_path
            for description in self.coefficient_descriptions
        )

    @property
    def precedence(self) -> int:
        return NO_INTERCEPT

    def get_default_link(self, parameter: Parameter) -> Link:
        return self.link or parameter.link

    def bind(self, scope: BindingContext) -> TrialExpression:
        has_lags = any(token.text == "lag" for token in tokenize(self.formula))
        trials = scope.get_history_trials() if has_lags and scope.get_history_trials else scope.trials
        design = build_design_matrix(self.formula, trials, scope.design_state, intercept=scope.has_path)
        if scope.design_state.is_legacy:
            design = _convert_to_legacy(design, get_training_mask(scope.trials))
        columns = dict(zip(design.names, design.matrix.T, strict=True))
        if scope.has_path:
            del columns[INTERCEPT]
            scope.centres[scope.name] = scope.centres.get(scope.name, {}) | design.centre
        descriptions = self._describe_coefficients(scope, design, list(columns))
        for name, metadata in zip(design.names, design.columns, strict=True):
            if name in columns:
                scope.register_design_column(name, columns[name], metadata)
        if any(isinstance(description, Term) for description in descriptions.values()):
            names = self.coefficients.keys() if isinstance(self.coefficients, Mapping) else ()
            named_coefficients = frozenset(names).difference(column.term for column in design.columns)
            expression, coefficients = CoefficientBinder(
                scope, design, descriptions, named_coefficients
            ).bind()
        else:
            matrix = np.array(list(columns.values()))
            if scope.has_path and columns:
                matrix = matrix - design.prior.centres.T
            expression, coefficients = bind_constant_coefficients(
                scope, design, design.prior, descriptions, matrix
            )
        if scope.simulates_history:
            expression = add_simulated_history(expression, design, coefficients)
        return scope.register_component("regression", expression) if scope.is_summand else expression

    def _describe_coefficients(
        self, scope: BindingContext, design: DesignMatrix, names: list[str]
    ) -> dict[str, ParameterSpec | None]:
        """Return the description of each coefficient in `names`, or None for the default constant."""
        terms = {name: column.term for name, column in zip(design.names, design.columns, strict=True)}
        by_name = self.coefficients if isinstance(self.coefficients, Mapping) else {}
        known_keys = {*names, *(terms[name] for name in names)}
        unknown_names = [name for name in self.priors if name not in names]
        if unknown_names := unknown_names + [key for key in by_name if key not in known_keys]:
            raise InputError(
                f"{scope.name} has no coefficient {unknown_names[0]!r} for subject "
                f"{scope.trials.subjects[0]}. "
                f"Its coefficients are {format_values(names, MAX_COEFFICIENTS) or 'none'}."
            )
        default = None if isinstance(self.coefficients, Mapping) else self.coefficients
        descriptions = {name: by_name.get(name, by_name.get(terms[name], default)) for name in names}
        for name, prior in self.priors.items():
            descriptions[name] = _apply_prior(descriptions[name], prior, f"{scope.name}.{name}")
        return descriptions


def _apply_prior(description: ParameterSpec | None, prior: SettingValue, name: str) -> ParameterSpec:
    """Combine the entries of `coefficients` and `priors` for the coefficient `name`."""
    if not isinstance(description, Term):
        return prior
    if isinstance(description, HiddenStates):
        return description.values(prior) if isinstance(prior, Prior) else prior
    if isinstance(description, Transition) and description.start is None:
        return replace(description, start=prior)
    raise InputError(f"{name} has a prior in both `priors` and `coefficients`. Keep one.")


def _convert_to_legacy(design: DesignMatrix, training_mask: Array) -> DesignMatrix:
    """Return the design of `DesignState` version 1, which stored draws are bound with."""
    matrix = design.matrix.copy()
    sds = []
    for name, column in zip(design.names, matrix.T, strict=True):
        if name not in design.baselines:
            if design.baselines:
                column -= np.clip(0, np.nanmin(column[training_mask]), np.nanmax(column[training_mask]))
            sds.append(
                1
                / (
                    compute_covariate_scale(column[training_mask])
                    or abs(np.nanmax(column[training_mask]))
                    or 1
                )
            )
    prior = EffectPrior(np.diag(sds), np.zeros((len(design.baselines), len(sds))), tuple(range(len(sds))))
    return replace(design, matrix=matrix, prior=prior, reference_points={}, centre={})


@dataclass(frozen=True)
class Modulated(Term):
    """link(parameter) = link(`baseline`) + a regression without its intercept.

    Unlike a sum, this keeps `baseline` in the parameter's units. With all effects at 0 it equals the model
    that `baseline` describes, so comparing the two tests only the covariates.

    Parameters
    ----------
    baseline
        A number, a prior or a term.
    regression
        The covariates and the link.
    """

    baseline: ParameterSpec
    regression: Regression

    @property
    def is_path(self) -> bool:
        return self.regression.is_path or (isinstance(self.baseline, Term) and self.baseline.is_path)

    def bind(self, scope: BindingContext) -> TrialExpression:
        parameter = scope.parameter
        link = self.regression.get_default_link(parameter)
        if isinstance(self.baseline, Term):
            baseline = scope.bind_parameter(parameter, self.baseline)
            scope.register_component("baseline", baseline)
        else:
            baseline = scope.declare_attribute("baseline", self.baseline, parameter.bounds)
        effects = self.regression.bind(
            replace(scope.for_link(parameter, link), has_path=True, is_summand=True)
        )
        return TrialExpression.combine(
            lambda base, effect: apply_inverse_link(link, apply_link(link, base) + effect), baseline, effects
        )
