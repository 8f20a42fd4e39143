"""The model that each pooled subject is fitted with: its formulas without their population-level parts."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import chain
from typing import Any

from pandas.api.types import is_bool_dtype, is_numeric_dtype

from trialwise.data.cells import convert_to_text
from trialwise.data.expressions import find_column, find_referenced_columns
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import build_covariate_table
from trialwise.dynamics.core.terms import Sum
from trialwise.dynamics.core.transition import Transition
from trialwise.dynamics.predictors.by_condition import By
from trialwise.dynamics.predictors.mixed_formula import (
    FormulaTerm,
    MixedFormula,
    format_terms,
    parse_mixed_formula,
)
from trialwise.dynamics.predictors.pooled_start import PooledStart
from trialwise.dynamics.predictors.regression import Modulated, Regression
from trialwise.dynamics.predictors.smooth_basis import SMOOTH_FUNCTION
from trialwise.errors import InputError
from trialwise.models.model import Model

# Maps a subject's regression, and the formula that it came from, to the term that the model contains.
type RegressionWrapper = Callable[[Regression, MixedFormula], Regression]


@dataclass(frozen=True)
class FormulaRoles:
    """What the data imply about a model's formulas. Fits store it, and its texts are never evaluated.

    Attributes
    ----------
    between_factors
        The factors that are constant within every subject.
    categorical_factors
        The categorical ones among the other factors.
    settings
        The left-hand sides that are no parameter of the observation model, such as "learner.rate".
    """

    between_factors: tuple[str, ...] = ()
    categorical_factors: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()

    @staticmethod
    def from_trials(model: Model, trials: Trials, time_scale: float) -> FormulaRoles:
        """Classify the factors of the formulas of `model`, from the `trials` of all subjects.

        Raises `InputError` if the formula of a setting has a within-subject term.
        """
        formulas = [parse_mixed_formula(regression.formula) for regression in iterate_regressions(model)]
        if not formulas:
            return FormulaRoles()
        table = build_covariate_table(trials)
        terms = [term for formula in formulas for term in (*formula.terms, *formula.random_terms)]
        between_factors, categorical_factors = [], []
        for factor in dict.fromkeys(factor for term in terms for factor in term):
            columns = find_referenced_columns(table.columns, factor)
            if columns and all(is_constant_within_subjects(trials, table[name]) for name in columns):
                between_factors.append(factor)
            elif factor.startswith("C(") or (
                (name := find_column(table.columns, factor.strip("`"))) is not None
                and not (is_numeric_dtype(table[name]) or is_bool_dtype(table[name]))
            ):
                categorical_factors.append(factor)
        declared = model.observation.parameters(next(trials.by_subject())[1], time_scale)
        settings = {
            name: parse_mixed_formula(description.formula)
            for name, description in model.parameters.items()
            if name not in declared and isinstance(description, Regression)
        }
        roles = FormulaRoles(tuple(between_factors), tuple(categorical_factors), tuple(settings))
        for name, formula in settings.items():
            if roles.format_subject_formula(formula) != "1":
                raise InputError(
                    f"{type(model.observation).__name__} has no parameter {name!r}; its parameters are "
                    f"{', '.join(declared)}. The formula of another static parameter, such as a learner's "
                    f"rate, may only have between-subject columns; got {formula.text!r}."
                )
        return roles

    def split_term(self, term: FormulaTerm) -> tuple[FormulaTerm, FormulaTerm]:
        """Return the within-subject and the between-subject factors of `term`."""
        between = tuple(factor for factor in term if factor in self.between_factors)
        return tuple(factor for factor in term if factor not in between), between

    def needs_pooled_level(self, formula: MixedFormula) -> bool:
        """Return whether `formula` has a between-subject main effect, or a smooth to add to a level."""
        has_smooth = any(
            factor.startswith(f"{SMOOTH_FUNCTION}(") for term in formula.terms for factor in term
        )
        return has_smooth or any(
            between and not within for within, between in map(self.split_term, formula.terms)
        )

    def is_mixed(self, formula: MixedFormula) -> bool:
        """Return whether `formula` has a clause or a between-subject factor."""
        return bool(formula.clauses) or any(self.split_term(term)[1] for term in formula.terms)

    def format_subject_formula(self, formula: MixedFormula) -> str:
        """Return the formula of one subject's coefficients."""
        if not self.is_mixed(formula):
            return formula.text
        terms = [self.split_term(term)[0] for term in (*formula.terms, *formula.random_terms)]
        has_cell_means = any(term and set(term) <= set(self.categorical_factors) for term in terms)
        if has_cell_means and () not in formula.terms:  # they span the intercept
            terms = [term for term in terms if term]
        return format_terms(terms)


def is_constant_within_subjects(trials: Trials, column: Any) -> bool:
    """Return whether no subject has two values of `column`. Blank cells are no values."""
    values = column.set_axis(trials["subject"])
    if not is_numeric_dtype(values):
        values = values.astype(object).where(convert_to_text(column) != "")
    return bool(values.groupby(level=0).nunique().max() <= 1)


def iterate_regressions(value: Any) -> Iterator[Regression]:
    """Yield the regressions in a model, or in any part of one."""
    if isinstance(value, Regression):
        yield value
    for child in _get_children(value).values():
        yield from iterate_regressions(child)


def _get_children(value: Any) -> Mapping[Any, Any]:
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _map_children(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return `value` with `function` applied to its children, or `value` itself if none changes."""
    children = _get_children(value)
    changes = {key: mapped for key, child in children.items() if (mapped := function(child)) is not child}
    if not changes:
        return value
    if isinstance(value, Mapping):
        return {**children, **changes}
    if isinstance(value, tuple | list):
        return type(value)({**children, **changes}.values())
    changed = copy(value)  # `replace` needs a constructor that takes the fields, which Model's does not
    vars(changed).update(changes)
    return changed


def _pool_starts(description: Any) -> Any:
    """Return `description` with a static first value for each of the parameter's own walks."""
    match description:
        case Transition() if PooledStart.supports(description):
            return PooledStart(description)
        case Sum() | By() | Modulated() | tuple() | dict():
            return _map_children(description, _pool_starts)
    return description


def split_model(
    model: Model, roles: FormulaRoles, wrap_regression: RegressionWrapper | None = None
) -> tuple[Model, dict[str, MixedFormula]]:
    """Remove the between-subject factors and the random-effects clauses from the formulas of `model`.

    Returns
    -------
    subject_model : Model
        The model of one subject. A walk whose formula needs a pooled level has a static first value.
    removed_formulas : dict of str to MixedFormula
        By left-hand side, the formulas that leave a subject no regression.
    """

    def needs_level(description: Any) -> bool:
        return isinstance(description, Regression) and roles.needs_pooled_level(
            parse_mixed_formula(description.formula)
        )

    def rewrite(value: Any) -> Any:
        if isinstance(value, Regression):
            formula = parse_mixed_formula(value.formula)
            within, between = zip(*map(roles.split_term, [(), *formula.terms]), strict=True)
            # With their own first values, a factor's contrasts would depend on the order of its levels.
            if any(between) and set(roles.categorical_factors).isdisjoint(chain(*within)):
                value = replace(value, coefficients=_pool_starts(value.coefficients))
            regression = replace(_map_children(value, rewrite), formula=roles.format_subject_formula(formula))
            return wrap_regression(regression, formula) if wrap_regression else regression
        match value:
            case Modulated(regression=regression) if needs_level(regression):
                value = _pool_starts(value)
            case Sum(terms=terms) if any(map(needs_level, terms)):
                value = _pool_starts(value)
        return _map_children(value, rewrite)

    descriptions: dict[str, Any] = {**model.parameters, "lapse": model.lapse}
    removed_formulas = {}
    for name, description in list(descriptions.items()):
        if name in roles.settings and isinstance(description, Regression):
            removed_formulas[name] = parse_mixed_formula(description.formula)
            del descriptions[name]
        elif isinstance(description, Modulated):
            formula = parse_mixed_formula(description.regression.formula)
            if roles.is_mixed(formula) and roles.format_subject_formula(formula) == "1":
                removed_formulas[name] = formula
                baseline = description.baseline
                descriptions[name] = (
                    _pool_starts(baseline) if needs_level(description.regression) else baseline
                )
    subject_model = Model(model.observation, **descriptions)
    return rewrite(subject_model).with_design_state(model.design_state), removed_formulas
