"""The static parameters of a pooled model, and those that each of its formulas acts on."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_text, format_values
from trialwise.data.expressions import find_column
from trialwise.data.levels import encode_levels
from trialwise.data.trials import Trials
from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.expressions import TrialExpression
from trialwise.dynamics.core.static_parameters import Level, StaticParameter, format_name
from trialwise.dynamics.predictors.design_matrix import (
    INTERCEPT,
    DesignMatrix,
    build_design_matrix,
    evaluate_spec,
    materialize_formula,
)
from trialwise.dynamics.predictors.formula_parser import ParsedFormula, parse_formula
from trialwise.dynamics.predictors.mixed_formula import (
    FormulaTerm,
    MixedFormula,
    format_terms,
    parse_mixed_formula,
)
from trialwise.dynamics.predictors.regression import Regression
from trialwise.errors import InputError
from trialwise.hierarchical.coordinates import CoordinateSpace
from trialwise.hierarchical.design import StaticParameterSpec, collect_transforms, select_common_priors
from trialwise.hierarchical.subspaces import TOLERANCE, orthonormalize
from trialwise.models.binding import bind_model
from trialwise.models.model import Model
from trialwise.models.shared_design import attach_shared_design_state
from trialwise.models.subject_model import (
    FormulaRoles,
    is_constant_within_subjects,
    iterate_regressions,
    split_model,
)
from trialwise.priors import Prior

MAX_CELLS = 64
# A column with more values is a covariate of the cells, even if a formula derives a factor from it.
_MAX_CELL_LEVELS = 40
# In order of precedence: the attributes of the static parameters that set a parameter's overall level.
_LEVEL_ATTRIBUTES = ("offset", "baseline", "start", "mean")


@dataclass(frozen=True, eq=False)
class PooledModel:
    """The user's `model`, the `roles` of its formulas' factors, and the `subject_model` that is fitted."""

    model: Model
    roles: FormulaRoles
    subject_model: Model

    @staticmethod
    def from_model(model: Model, trials: Trials, time_scale: float) -> PooledModel:
        """Split `model`, and code its covariates from the `trials` of all subjects.

        Raises
        ------
        InputError
            If a clause is not about subjects, or the model can be bound to no subject.
        """
        roles = FormulaRoles.from_trials(model, trials, time_scale)
        formulas = [parse_mixed_formula(regression.formula) for regression in iterate_regressions(model)]
        for formula in formulas:
            _validate_clauses(formula, roles, trials)
        is_split = roles.settings or any(roles.is_mixed(f) or roles.needs_pooled_level(f) for f in formulas)
        subjects = [subject_trials for _, subject_trials in trials.by_subject()]
        subject_model = attach_shared_design_state(
            split_model(model, roles)[0], subjects, time_scale, roles if is_split else None
        )
        return PooledModel(model, roles, subject_model)


def _validate_clauses(formula: MixedFormula, roles: FormulaRoles, trials: Trials) -> None:
    for clause in formula.clauses:
        if not _identifies_subjects(clause.grouping.strip("`"), trials):
            raise InputError(
                f"In the formula {formula.text!r}, {clause.grouping} is not the column of subjects. Random "
                "effects of items, sites or other groupings are not supported, because subjects are "
                "integrated independently. Write (... | subject), and enter a few items or sites as a fixed "
                "effect, with C(column)."
            )
    for term in formula.random_terms:
        if between := roles.split_term(term)[1]:
            raise InputError(
                f"In the formula {formula.text!r}, {between[0]} is constant within subjects, so its effect "
                "cannot vary between them. Move it out of the parentheses."
            )


def _identifies_subjects(name: str, trials: Trials) -> bool:
    if (column := find_column(trials.table.columns, name)) is None or name == "subject":
        return name == "subject"
    values = trials.table[column]
    return is_constant_within_subjects(trials, values) and values.nunique() == len(trials.subjects)


class PooledDesign(NamedTuple):
    """A `formula` on all subjects' complete rows: its input columns, and formulaic's spec and matrix."""

    formula: ParsedFormula
    columns: pd.DataFrame
    spec: Any
    matrix: Array
    trial_numbers: Array


@dataclass(frozen=True, eq=False)
class BoundRegression:
    """A subject's `regression` as it was bound in `scope`, and the user's `formula` that it came from."""

    regression: Regression
    formula: MixedFormula
    scope: BindingContext
    subjects: Sequence[Trials]

    @cached_property
    def design(self) -> DesignMatrix:
        scope = self.scope
        return build_design_matrix(
            self.regression.formula, scope.trials, scope.design_state, intercept=scope.has_path
        )

    @cached_property
    def pooled_design(self) -> PooledDesign:
        text = self.regression.formula + (" + 1" if self.scope.has_path else "")
        parsed = [parse_formula(text, trials) for trials in self.subjects]
        columns = pd.concat([table for _, table in parsed], ignore_index=True)
        spec, matrix, _ = materialize_formula(parsed[0][0], columns, np.ones(len(columns), dtype=bool))
        is_complete = ~np.isnan(matrix[:, 0])
        columns = columns[is_complete].reset_index(drop=True)
        trial_numbers = np.concatenate([trials["trial"] for trials in self.subjects])
        return PooledDesign(parsed[0][0], columns, spec, matrix[is_complete], trial_numbers[is_complete])

    def _centre_columns(self, matrix: Array) -> Array:
        """Beside a path or a baseline, which takes the intercept's column, the effects are centred."""
        return matrix - np.append(0, self.design.prior.centres) if self.scope.has_path else matrix

    def find_span(self, terms: Sequence[FormulaTerm]) -> Array:
        """Return the (coefficient, direction) combinations of coefficients that `terms` stand for."""
        if not terms:
            return np.empty((len(self.design.names), 0))
        if not any(terms) and self.design.baselines:
            return np.isin(self.design.names, self.design.baselines)[:, None].astype(float)
        parsed, columns, _, matrix, _ = self.pooled_design
        placeholders = {source: name for name, source in parsed.sources.items()}
        part = parse_formula(format_terms(terms), self.subjects[0])[0]
        part_columns = columns[[placeholders[source] for source in part.sources.values()]]
        targets = materialize_formula(
            part, part_columns.set_axis(list(part.sources), axis=1), np.ones(len(columns), dtype=bool)
        )[1]
        matrix = self._centre_columns(matrix)
        norms = np.linalg.norm(matrix, axis=0)
        targets = targets / np.linalg.norm(targets, axis=0)
        weights = np.linalg.lstsq(matrix / norms, targets)[0]
        if np.linalg.norm(matrix / norms @ weights - targets) > TOLERANCE:
            raise InputError(
                f"In the formula {self.formula.text!r}, {format_terms(terms)} is not part of a subject's "
                f"regression, {self.regression.formula}. Add it to the other terms."
            )
        return np.where(np.abs(weights) > TOLERANCE, weights, 0) / norms[:, None]

    def build_cells(self) -> tuple[list[str], Array]:
        """Return the name and the regressors of each combination of conditions, at the covariates' means."""
        grid, conditions = self.build_condition_grid(MAX_CELLS)
        if not len(grid):
            return [], np.empty((0, len(self.design.names)))
        restore_names = self.pooled_design.formula.restore_column_names
        labels = [f"{restore_names(name)}=" + convert_to_text(grid[name]) for name in conditions]
        names = [", ".join(label[k] for label in labels) for k in range(len(grid))]
        return names, self.compute_regressors(grid)

    def compute_regressors(self, rows: pd.DataFrame) -> Array:
        """Return the (row, coefficient) regressors for `rows` of the formula's input columns."""
        parsed, _, spec, *_ = self.pooled_design
        return self._centre_columns(evaluate_spec(parsed, rows, spec)[1])

    def build_condition_grid(self, max_rows: int) -> tuple[pd.DataFrame, list[str]]:
        """Return the input columns for each combination of conditions, and the names of the conditions.

        Covariates are at their means. The grid is empty if it would exceed `max_rows`.
        """
        _, columns, spec, *_ = self.pooled_design
        categorical = {name for factor in spec.factor_contrasts for name in spec.factor_variables[factor]}
        rows, means = {}, {}
        for name, values in columns.items():
            level_count = values.nunique()
            if level_count == 2 or (name in categorical and level_count <= _MAX_CELL_LEVELS):
                codes = encode_levels(values, use_category_order=True).codes
                rows[name] = np.unique(codes, return_index=True)[1]
            else:
                means[name] = values.mean()
        if (cell_count := math.prod(map(len, rows.values()))) > max_rows:
            return pd.DataFrame(), []
        indices = np.array(list(product(*rows.values())), dtype=int)
        conditions = {name: columns[name].iloc[indices[:, k]].array for k, name in enumerate(rows)}
        return pd.DataFrame(conditions | means, index=range(cell_count)), list(map(str, rows))


@dataclass(frozen=True, kw_only=True)
class _RecordingRegression(Regression):
    """A regression that adds itself to `bindings` when it is first bound under a name."""

    source: MixedFormula = field(compare=False)
    bindings: dict[tuple[str, str], tuple[Regression, MixedFormula, BindingContext]] = field(compare=False)

    def bind(self, scope: BindingContext) -> TrialExpression:
        self.bindings.setdefault((scope.name, self.source.text), (self, self.source, scope))
        return super().bind(scope)


@dataclass(frozen=True, eq=False)
class FormulaTarget:
    """The static parameters that the formula of the parameter `name` acts on.

    Attributes
    ----------
    name : str
    formula : MixedFormula
    regression : BoundRegression or None
        None if the formula leaves a subject no regression.
    statics : dict of str to list of str
        For each coefficient, its static parameter. An intercept that other terms replace has those that set
        the parameter's level. A path has its first value if that is pooled, and a fixed coefficient none.
    """

    name: str
    formula: MixedFormula
    regression: BoundRegression | None
    statics: dict[str, list[str]]

    @property
    def names(self) -> list[str]:
        return [name for names in self.statics.values() for name in names]

    @property
    def baselines(self) -> list[str]:
        """The coefficients whose columns sum to 1."""
        return self.regression.design.baselines if self.regression else [INTERCEPT]

    @property
    def has_external_intercept(self) -> bool:
        return self.regression is None or self.regression.scope.has_path

    def find_span(self, terms: Sequence[FormulaTerm]) -> Array:
        """Return the (coefficient, direction) combinations of `statics` that within-subject `terms` span."""
        return self.regression.find_span(terms) if self.regression else np.ones((1, min(len(terms), 1)))


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """All subjects' inferred static parameters under one model, and the formulas' targets among them.

    Attributes
    ----------
    pooled_model : PooledModel
    space : CoordinateSpace
    priors, records : dict
        Each static parameter's common prior and its metadata, in the order of the coordinates.
    targets : list of FormulaTarget
    expressions : dict of str to TrialExpression
        The parameters and components, as bound to one subject.
    """

    pooled_model: PooledModel
    space: CoordinateSpace
    priors: dict[str, Prior]
    records: dict[str, StaticParameter]
    targets: list[FormulaTarget]
    expressions: dict[str, TrialExpression]

    @staticmethod
    def from_subjects(
        pooled_model: PooledModel, subjects: Iterable[Trials], time_scale: float | None
    ) -> ModelStructure:
        """Bind the model to the trials of all `subjects`, as they are fitted.

        Raises
        ------
        InputError
            If there is nothing to pool, or a parameter has different meanings between subjects.
        """
        bindings: dict[tuple[str, str], tuple[Regression, MixedFormula, BindingContext]] = {}

        def record_regression(regression: Regression, formula: MixedFormula) -> Regression:
            settings = {item.name: getattr(regression, item.name) for item in fields(Regression)}
            return _RecordingRegression(**settings, source=formula, bindings=bindings)

        model, removed_formulas = split_model(pooled_model.model, pooled_model.roles, record_regression)
        model = model.with_design_state(pooled_model.subject_model.design_state)
        subjects = list(subjects)
        specs = {}
        all_records: dict[str, StaticParameter] = {}
        expressions: dict[str, TrialExpression] = {}
        for trials in subjects:
            bound = bind_model(model, trials, time_scale)
            specs[trials.subjects[0]] = StaticParameterSpec.from_bound_model(bound)
            all_records |= bound.static_parameters
            expressions |= bound.reported_expressions
        priors = select_common_priors(specs)
        records = {name: all_records[name] for name in priors}
        regressions = [BoundRegression(*binding, subjects) for binding in bindings.values()]
        targets = [target for item in regressions for target in _build_targets(item, regressions, records)]
        for name, formula in removed_formulas.items():
            level = [name] if name in records else _find_level_statics(name, regressions, records)
            if not level and name in pooled_model.roles.settings:
                raise InputError(
                    f"the formula of {name} names no parameter. The inferred static parameters are "
                    f"{format_values(records, 30)}."
                )
            targets.append(FormulaTarget(name, formula, None, {INTERCEPT: level}))
        space = CoordinateSpace.from_priors(priors, collect_transforms(specs))
        return ModelStructure(pooled_model, space, priors, records, targets, expressions)

    @cached_property
    def linear_map(self) -> tuple[Array, Array]:
        """The result of `CoordinateSpace.compute_linear_map`."""
        return self.space.compute_linear_map()

    def list_mixed_formulas(self) -> list[str]:
        """Return the formulas that have a between-subject factor or a clause, with their left-hand sides."""
        is_mixed = self.pooled_model.roles.is_mixed
        return [
            f"{target.name} ~ {target.formula.text}" for target in self.targets if is_mixed(target.formula)
        ]

    def get_indices(self, names: Iterable[str]) -> list[int]:
        """Return the indices of the coordinates `names`."""
        return [self.space.names.index(name) for name in names]

    def convert_span(self, target: FormulaTarget, span: Array) -> Array:
        """Return the (coordinate, direction) basis that corresponds to a result of `target.find_span`."""
        shifts = np.zeros((len(self.records), span.shape[1]))
        for names, row in zip(target.statics.values(), span, strict=True):
            shifts[self.get_indices(names)] = row
        directions = np.linalg.solve(self.linear_map[0], shifts)
        lengths = np.linalg.norm(directions, axis=0)
        return orthonormalize(directions[:, lengths > 0] / lengths[lengths > 0])


def is_part_of(record: StaticParameter, name: str) -> bool:
    """Return whether `record` belongs to the parameter `name`, or to one of its levels."""
    return any(format_name(record.owner, record.levels[:n]) == name for n in range(len(record.levels) + 1))


def _build_targets(
    regression: BoundRegression, regressions: Sequence[BoundRegression], records: dict[str, StaticParameter]
) -> list[FormulaTarget]:
    """Return one target, or one for each hidden state that has its own coefficients."""
    scope, names = regression.scope, regression.design.names
    own_names = [name for name in names if not (scope.has_path and name == INTERCEPT)]
    by_levels: dict[tuple[Level, ...], dict[str, list[str]]] = defaultdict(dict)
    for record in records.values():
        if record.role == "coefficient" and record.attribute in own_names and is_part_of(record, scope.name):
            by_levels[record.levels][record.attribute] = [record.name]
    common = by_levels.pop(scope.levels, {})
    starts = {record.owner: record.name for record in records.values() if record.attribute == "start"}
    common |= {name: [starts[owner]] for name in own_names if (owner := f"{scope.name}.{name}") in starts}
    if scope.has_path:
        common[INTERCEPT] = _find_level_statics(scope.name, regressions, records)
    return [
        FormulaTarget(
            format_name(scope.owner, levels),
            regression.formula,
            regression,
            {name: (common | statics).get(name, []) for name in names},
        )
        for levels, statics in (by_levels or {scope.levels: {}}).items()
    ]


def _find_level_statics(
    name: str, regressions: Sequence[BoundRegression], records: dict[str, StaticParameter]
) -> list[str]:
    """Return the static parameters whose common shift moves the parameter `name` on every trial."""
    baselines = {
        f"{item.scope.name}.{baseline}"
        for item in regressions
        if not item.scope.has_path
        for baseline in item.design.baselines
    }
    by_levels = defaultdict(list)
    for record in records.values():
        if is_part_of(record, name):
            by_levels[record.levels].append(record)
    statics = []
    for group in by_levels.values():
        candidates = (
            *(
                [r for r in group if r.attribute == key and r.role != "coefficient"]
                for key in _LEVEL_ATTRIBUTES
            ),
            [record for record in group if record.name in baselines],
            [record for record in group if record.role == "value"],
        )
        statics += [record.name for record in next(filter(None, candidates), [])]
    return statics
