"""A separate constant, path or predictor for each level of a condition."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from trialwise.arrays import Array
from trialwise.data.cells import format_cell, format_values
from trialwise.data.levels import sort_levels
from trialwise.dynamics.core.binding_context import BindingContext, SettingValue
from trialwise.dynamics.core.covariates import (
    BETWEEN_SUBJECT_HINT,
    find_source_columns,
    read_categorical_covariate,
)
from trialwise.dynamics.core.design_columns import DesignColumn, FactorCoding
from trialwise.dynamics.core.expressions import DataNode, FunctionNode, SelectionNode, TrialExpression
from trialwise.dynamics.core.parameter import Link, Parameter
from trialwise.dynamics.core.reference_points import ReferencePoint, build_level_average_reference
from trialwise.dynamics.core.terms import ParameterSpec, Sum, Term
from trialwise.dynamics.predictors.effect_prior import EffectPrior, declare_coefficients
from trialwise.errors import InputError

MAX_LEVELS = 40


@dataclass(frozen=True)
class By(Term):
    """A separate constant, path or predictor for each level of a column, reported as parameter[level].

    Parameters
    ----------
    column
        A column's name or an expression, with at most 40 levels.
    description
        A number, a prior or a term, or a dictionary with one for each level. The default is a constant with
        the parameter's prior or, if added to a path, a difference from the first level.
    moves
        Whether a level's path takes a step on every trial ("always") or only on that level's trials ("own").
    share
        Whether the levels' paths share their transition settings, such as the step size.
    """

    column: str
    description: ParameterSpec | Mapping[str, ParameterSpec] | None = field(default=None, hash=False)
    moves: Literal["always", "own"] = "always"
    share: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise InputError(f"By: `column` must be the name of a column; got {self.column!r}.")
        if self.moves not in ("always", "own"):
            raise InputError(f"By: `moves` must be 'always' or 'own'; got {self.moves!r}.")
        if isinstance(self.description, Mapping):
            object.__setattr__(
                self, "description", {format_cell(label): value for label, value in self.description.items()}
            )

    @property
    def _combined_terms(self) -> Sum:
        descriptions = (
            self.description.values() if isinstance(self.description, Mapping) else [self.description]
        )
        return Sum(tuple(term for term in descriptions if isinstance(term, Term)))

    @property
    def is_path(self) -> bool:
        return self._combined_terms.is_path

    @property
    def precedence(self) -> int:
        if self.description is None:
            return 1
        return self._combined_terms.precedence if self._combined_terms.terms else 2

    def get_default_link(self, parameter: Parameter) -> Link | None:
        return self._combined_terms.get_default_link(parameter)

    def bind(self, scope: BindingContext) -> TrialExpression:
        codes, levels = read_categorical_covariate(scope.trials, self.column, f"By in {scope.name}")
        is_contrast = scope.has_path and self.description is None and not scope.design_state.is_legacy
        if is_contrast:
            codes, levels = self._encode_contrast_levels(scope, codes, levels)
        if len(levels) > MAX_LEVELS:
            raise InputError(
                f"By({self.column!r}) would give {scope.name} {len(levels)} levels, and the maximum is "
                f"{MAX_LEVELS}. For a numeric covariate, use Regression."
            )
        coding = FactorCoding(self.column, tuple(levels), reference=levels[0] if is_contrast else None)
        sources = find_source_columns(scope.trials, self.column)
        scope.register_design_column(
            self.column, codes, DesignColumn("level_codes", self.column, sources, (coding,))
        )
        if is_contrast:
            return self._bind_contrasts(scope, codes, levels)
        branches = [
            self._bind_level(scope, level, codes == code, code == 0) for code, level in enumerate(levels)
        ]
        return SelectionNode(DataNode(codes), tuple(branches))

    def _encode_contrast_levels(
        self, scope: BindingContext, codes: Array, levels: list[str]
    ) -> tuple[Array, list[str]]:
        """Recode to the levels of all subjects under pooling, so that all have the same first level."""

        def combine(subject_levels: list[list[str]]) -> list[str]:
            if max(map(len, subject_levels)) < 2:
                raise InputError(
                    f"By({self.column!r}) has one level in every subject. {BETWEEN_SUBJECT_HINT}"
                )
            return sort_levels(set().union(*subject_levels))

        shared = scope.design_state.get_shared(
            f"levels {self.column}",
            scope.trials,
            lambda subject_trials: read_categorical_covariate(subject_trials, self.column, "By")[1],
            combine,
        )
        if shared is not None:
            if unknown_levels := [level for level in levels if level not in shared]:
                raise InputError(f"By({self.column!r}) was fitted without the level {unknown_levels[0]!r}.")
            return np.array([*map(shared.index, levels), -1])[codes], shared
        if len(levels) < 2:
            raise InputError(
                f"For subject {scope.trials.subjects[0]}, By({self.column!r}) has only one level, so its "
                f"effect on {scope.name} cannot be estimated. {BETWEEN_SUBJECT_HINT}"
            )
        reference: ReferencePoint = {self.column: (levels[0], 0.0)}
        scope.reference_points.update({f"{scope.name}[{level}]": reference for level in levels})
        average = build_level_average_reference(self.column, levels)
        scope.centres[scope.name] = scope.centres.get(scope.name, {}) | average
        return codes, levels

    def _bind_contrasts(self, scope: BindingContext, codes: Array, levels: list[str]) -> TrialExpression:
        """Bind differences from the first level, centred so that the path is the mean over levels."""
        scopes = {f"{scope.name}[{level}]": scope.for_level(self.column, level) for level in levels}
        names = list(scopes)

        def declare(name: str, value: SettingValue) -> TrialExpression:
            scope.components[name] = scopes[name].declare_static(name, value, role="difference")
            return scope.components[name]

        declare(names[0], 0.0)
        declare_coefficients(scope, names[1:], [], EffectPrior.from_levels(len(levels)), {}, declare)
        differences = tuple(scope.components[name] for name in names)
        return FunctionNode(
            lambda selected, *values: selected - sum(values) / len(values),
            (SelectionNode(DataNode(codes), differences), *differences),
        )

    def _bind_level(
        self, scope: BindingContext, level: str, level_mask: Array, is_reference: bool
    ) -> TrialExpression:
        name = f"{scope.name}[{level}]"
        description = self.description
        share_settings = self.share
        if isinstance(description, Mapping):
            if level not in description:
                raise InputError(
                    f"By({self.column!r}) describes {format_values(description)}, and subject "
                    f"{scope.trials.subjects[0]} also saw {level!r}. Describe that level too."
                )
            description = description[level]
            share_settings = False
        level_scope = scope.for_level(self.column, level, share_settings=share_settings)
        if not isinstance(description, Term):
            scope.components[name] = level_scope.declare_constant(description, is_reference=is_reference)
            return scope.components[name]
        other_columns = set(scope.design_columns)
        expression = description.bind(level_scope)
        coefficient_names = scope.design_columns.keys() - other_columns
        for path in [
            path for path in scope.latent_paths.values() if path.owner in (name, *coefficient_names)
        ]:
            step_counts = (
                path.step_counts if self.moves == "always" else np.minimum(path.step_counts, 1) * level_mask
            )
            owner = scope.name if path.owner == name else path.owner
            scope.latent_paths[path.name] = replace(path, owner=owner, step_counts=step_counts)
        scope.components[name] = expression
        return expression
