"""Adding regressions to a model, for the `formulas` argument."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from trialwise._arguments import convert_to_list
from trialwise.dynamics.core.terms import ParameterSpec, Term
from trialwise.dynamics.learners.base import Learner
from trialwise.dynamics.learners.scaled_value import ScaledValue
from trialwise.dynamics.predictors.regression import Modulated, Regression
from trialwise.dynamics.transitions.hidden_states import HiddenStates, StateDependentValues
from trialwise.dynamics.transitions.switching_covariates import expand_formula_terms
from trialwise.errors import InputError
from trialwise.models.model import Model
from trialwise.observations.base import ObservationModel

_SCALED_VALUE_SETTINGS = ("gain", "base")


def with_formulas(model: Model, formulas: str | Sequence[str]) -> Model:
    """Add regressions to a model.

    Parameters
    ----------
    model
        The model. A parameter's existing description replaces the intercept, and keeps its units. If it is
        a `Regression` with `coefficients`, the covariates join its formula.
    formulas
        One or several "parameter ~ covariates". For hidden states, "state ~ column" makes the switching
        probabilities depend on that column. A learner's setting is named as in the results: "learner.rate".

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If a formula is incomplete, or a parameter has two.
    """
    right_sides: dict[str, str] = {}
    for formula in convert_to_list(formulas):
        name, _, covariates = (side.strip() for side in formula.partition("~"))
        if not (name and covariates):
            raise InputError(
                f"The formula {formula!r} needs a parameter, '~' and covariates, as in 'drift ~ C(cue)'."
            )
        if name in right_sides:
            raise InputError(
                f"{name} has two formulas. Join them: '{name} ~ {right_sides[name]} + {covariates}'."
            )
        right_sides[name] = covariates
    model, learner_settings = _apply_learner_formulas(model, right_sides)
    columns = _translate_switching_formulas(model, right_sides)
    descriptions = {
        name: _apply_switching_formulas(description, columns)
        for name, description in model.parameters.items()
    }
    for name, covariates in right_sides.items():
        if name not in columns.keys() | learner_settings:
            description = model.lapse if name == "lapse" else descriptions.get(name)
            descriptions[name] = _add_covariates(description, covariates)
    return model.replace(**descriptions)


def _add_covariates(description: ParameterSpec | None, covariates: str) -> ParameterSpec:
    if description is None:
        return Regression(covariates)
    if isinstance(description, Regression) and description.coefficients is not None:
        has_covariates = description.formula.strip() != "1"
        return replace(
            description, formula=f"{description.formula} + {covariates}" if has_covariates else covariates
        )
    return Modulated(description, Regression(covariates))


def _apply_learner_formulas(model: Model, right_sides: dict[str, str]) -> tuple[Model, set[str]]:
    """Add the formulas of learners' settings. Return the model, and the names of those settings."""
    applied_names: set[str] = set()

    def apply_formulas(component: Any) -> Any:
        if isinstance(component, tuple):
            return tuple(map(apply_formulas, component))
        if isinstance(component, Mapping):
            return {key: apply_formulas(value) for key, value in component.items()}
        if not (isinstance(component, Term | ObservationModel) and is_dataclass(component)):
            return component
        values = {field.name: getattr(component, field.name) for field in fields(component) if field.init}
        updated = apply_formulas(values)
        for name, setting in _list_learner_settings(component).items():
            if name in right_sides:
                updated[setting] = _add_covariates(updated[setting], right_sides[name])
                applied_names.add(name)
        return replace(component, **updated)

    if not any("." in name for name in right_sides):
        return model, applied_names
    result = Model(apply_formulas(model.observation), lapse=model.lapse, **apply_formulas(model.parameters))
    return result.with_design_state(model.design_state), applied_names


def _list_learner_settings(component: Term | ObservationModel) -> dict[str, str]:
    """Map the reported names of `component`'s settings, such as "learner.rate", to its fields."""
    if isinstance(component, ScaledValue):
        return {f"{component.learner.name}.{setting}": setting for setting in _SCALED_VALUE_SETTINGS}
    if not isinstance(component, Learner):
        return {}
    settings = {field.name for field in fields(component)} - {field.name for field in fields(Learner)}
    return {
        f"{component.name}.{setting}": setting
        for setting in settings
        if not isinstance(getattr(component, setting), bool | str | tuple)
    }


def _list_chains(description: ParameterSpec) -> list[HiddenStates]:
    if isinstance(description, Regression):
        return [chain for part in description.coefficient_descriptions for chain in _list_chains(part)]
    states = description.states if isinstance(description, StateDependentValues) else description
    return [states] if isinstance(states, HiddenStates) else []


def _translate_switching_formulas(model: Model, right_sides: dict[str, str]) -> dict[str, str]:
    """Return the `column` of each chain that `right_sides` names."""
    is_free: dict[str, bool] = {}
    for description in model.parameters.values():
        for chain in _list_chains(description):
            is_free_here = chain.is_free or (isinstance(description, Regression) and not chain.is_directional)
            is_free[chain.name] = is_free.get(chain.name, False) or is_free_here
    columns = {}
    for name in is_free.keys() & right_sides.keys():
        terms = expand_formula_terms(right_sides[name])
        if not terms:
            raise InputError(f"The formula of {name} has no covariate. Give one, or omit the formula.")
        if len(terms) > 1 and not is_free[name]:
            raise InputError(
                f"The formula of {name} has {len(terms)} terms, and a chain with `up` and `down` takes one. "
                f"For one covariate that combines them, write '{name} ~ ({right_sides[name]})'. For a slope "
                "of each, use a free transition matrix, as in HiddenStates(2, leave=Beta(1, 9))."
            )
        columns[name] = " + ".join(terms)
    return columns


def _apply_switching_formulas(description: ParameterSpec, columns: dict[str, str]) -> ParameterSpec:
    """Return `description` with the `column` of each chain that `columns` names."""
    match description:
        case HiddenStates(name=name) if name in columns:
            return replace(description, column=columns[name])
        case StateDependentValues(states=states) if states.name in columns:
            return replace(description, states=replace(states, column=columns[states.name]))
        case Regression(coefficients=Mapping() as by_name):
            parts = {name: _apply_switching_formulas(part, columns) for name, part in by_name.items()}
            return replace(description, coefficients=parts)
        case Regression(coefficients=Term() as term):
            return replace(description, coefficients=_apply_switching_formulas(term, columns))
    return description
