"""The between-subject factors of a hierarchical model, their coding and their interactions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import convert_to_floats, convert_to_text, format_cell, format_values
from trialwise.data.expressions import find_column, find_referenced_columns, require_column
from trialwise.data.levels import encode_levels
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import build_covariate_table, compute_covariate_scale
from trialwise.dynamics.core.reference_points import find_reference_level, get_factor_name
from trialwise.dynamics.predictors.design_matrix import materialize_formula
from trialwise.dynamics.predictors.effect_prior import EffectPrior
from trialwise.dynamics.predictors.formula_parser import parse_formula
from trialwise.dynamics.predictors.smooth_basis import find_smooth_columns
from trialwise.errors import InputError

MAX_EFFECTS = 10
# A slope is a central difference over this many scale units of its covariate.
_SLOPE_STEP = 0.01
_MAX_LISTED_VALUES = 3

# Values of some factors by name, each a row like those of `BetweenFactor.values`. Others are at their means.
type FactorValues = Mapping[str, Array]
# A weighted sum of population means, such as the difference between two groups.
type Contrast = list[tuple[float, FactorValues]]


@dataclass(frozen=True, eq=False)
class BetweenFactor:
    """A grouping or a covariate that has one value for each subject.

    Attributes
    ----------
    name : str
    values : ndarray of shape (subject, column)
        A covariate's values, or indicators of all levels but the first.
    labels : tuple of str
        The name of each column's effect.
    basis : ndarray of shape (column, column)
        Maps `values` to codes whose effects have independent priors, whatever the labels and units.
    levels : tuple of str
        The reference level and then the others; empty for a covariate.
    """

    name: str
    values: Array
    labels: tuple[str, ...]
    basis: Array
    levels: tuple[str, ...] = ()

    @staticmethod
    def from_labels(name: str, labels: Array, reference: str | None = None) -> BetweenFactor:
        """Return the grouping with (subject,) `labels`. The default `reference` is the first level."""
        levels = sorted(encode_levels(pd.Series(labels)).levels, key=lambda level: level != reference)
        if len(levels) < 2:
            raise InputError(f"{name}: every subject has the value {levels[0]}, so nothing can be compared.")
        return BetweenFactor(
            name,
            np.column_stack([labels == level for level in levels[1:]]).astype(float),
            tuple(f"{name}[{level} vs {levels[0]}]" for level in levels[1:]),
            EffectPrior.from_levels(len(levels)).root,
            tuple(levels),
        )

    @staticmethod
    def from_numbers(name: str, values: Array) -> BetweenFactor:
        """Return the covariate with (subject, column) `values`."""
        scales = np.array([compute_covariate_scale(column) for column in values.T])
        if not scales.all():
            raise InputError(f"{name} is the same for every subject, so nothing can be compared.")
        labels = [name] if len(scales) == 1 else [f"{name}[{k}]" for k in range(1, len(scales) + 1)]
        return BetweenFactor(name, values, tuple(labels), np.diag(1 / scales))

    @property
    def mean(self) -> Array:
        return self.values.mean(axis=0)

    def encode_level(self, level: str) -> Array:
        """Return the row of `values` of a subject in the group `level`."""
        return (np.array(self.levels[1:]) == level).astype(float)

    def iterate_contrasts(self) -> Iterator[tuple[str, Contrast]]:
        """Yield each group's difference from the reference, or each slope at the covariate's mean."""
        for index, (label, unit) in enumerate(zip(self.labels, np.eye(len(self.labels)), strict=True)):
            step = 1.0 if self.levels else _SLOPE_STEP / self.basis[index, index]
            low = 0 * unit if self.levels else self.mean - step / 2 * unit
            yield label, [(1 / step, {self.name: low + step * unit}), (-1 / step, {self.name: low})]


@dataclass(frozen=True)
class BetweenTerm:
    """A product of `factors`; the intercept has none. Those not named in `uncentred` have a mean of 0."""

    factors: tuple[BetweenFactor, ...] = ()
    uncentred: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return ":".join(factor.name for factor in self.factors)

    def encode_values(self, values: FactorValues) -> Array:
        """Return the (code,) regressors at `values`."""
        codes = [
            (values.get(factor.name, factor.mean) - factor.mean * (factor.name not in self.uncentred))
            @ factor.basis
            for factor in self.factors
        ]
        return reduce(np.kron, codes, np.ones(1))

    def encode_subjects(self, subject_count: int) -> Array:
        """Return the (subject, code) regressors."""
        codes = np.ones((subject_count, 1))
        for factor in self.factors:
            centred = factor.values - factor.mean * (factor.name not in self.uncentred)
            codes = (codes[:, :, None] * (centred @ factor.basis)[:, None]).reshape(subject_count, -1)
        return codes

    def iterate_contrasts(self) -> Iterator[tuple[str, Contrast]]:
        """Yield each effect of the term. That of an interaction is a difference of differences."""
        for parts in product(*(factor.iterate_contrasts() for factor in self.factors)):
            contrast: Contrast = [(1.0, {})]
            for _, factor_contrast in parts:
                contrast = [
                    (weight * factor_weight, {**values, **factor_values})
                    for weight, values in contrast
                    for factor_weight, factor_values in factor_contrast
                ]
            yield ":".join(label for label, _ in parts), contrast


def read_between_column(trials: Trials, text: str, subjects: Sequence[str]) -> BetweenFactor:
    """Read the column or "C(column)" `text`. Text and two distinct values define groups, and other numbers
    a slope.

    Raises
    ------
    InputError
        If the column does not have one value for each of `subjects`.
    """
    table = build_covariate_table(trials)
    categorical_match = re.fullmatch(r"C\((.+)\)", text.strip()) if text not in table else None
    name = require_column(
        table.columns, (categorical_match[1].strip() if categorical_match else text).strip("`")
    )
    values = _select_subject_values(trials, table[name], subjects)
    labels, numbers = convert_to_text(values), convert_to_floats(values)
    is_text = ~np.isfinite(numbers)
    if categorical_match or len(set(labels)) <= 2 or is_text.all():
        return BetweenFactor.from_labels(name, labels)
    if is_text.any():
        index = int(is_text.argmax())
        raise InputError(
            f"{name}: some values are numbers, and subject {subjects[index]} has {labels[index]!r}. "
            f"Correct it, or write C({name}) to make each value a group."
        )
    return BetweenFactor.from_numbers(name, numbers[:, None])


def read_between_factor(trials: Trials, text: str, subjects: Sequence[str]) -> BetweenFactor:
    """Evaluate the formula's factor `text`, such as "group" or "log(age)", once for each of `subjects`."""
    table = build_covariate_table(trials)
    if find_column(table.columns, re.sub(r"^C\((.+)\)$", r"\1", text).strip("`")):
        return read_between_column(trials, text, subjects)
    columns = {
        name: _select_subject_values(trials, table[name], subjects)
        for name in find_referenced_columns(table.columns, text)
    }
    rows = trials.frame.groupby("subject").indices
    first_trials = trials.take(np.array([rows[subject][0] for subject in subjects]))
    parsed, sources = parse_formula(text, replace(first_trials, table=pd.DataFrame(columns)))
    spec, matrix, factors = materialize_formula(parsed, sources, np.ones(len(subjects), dtype=bool))
    if find_smooth_columns(spec):
        raise InputError(f"{text} needs a column that changes within subjects. Use poly() or bs() instead.")
    if (is_invalid := np.isnan(matrix[:, 0])).any():
        raise InputError(f"{text} gives no finite number for subject {subjects[int(is_invalid.argmax())]}.")
    ((expression, values),) = factors.items()
    name = parsed.restore_column_names(get_factor_name(expression))
    for state in spec.factor_contrasts.values():
        labels = np.array([format_cell(level) for level in state.levels], dtype=object)[values]
        return BetweenFactor.from_labels(name, labels, find_reference_level(state))
    return BetweenFactor.from_numbers(name, values)


def _select_subject_values(trials: Trials, column: pd.Series, subjects: Sequence[str]) -> pd.Series:
    """Return each subject's value of `column`, which may be blank on some of their trials."""
    text = convert_to_text(column)
    rows_by_subject = trials.frame.groupby("subject").indices
    first_rows = []
    for subject in subjects:
        rows = rows_by_subject[subject]
        rows = rows[text[rows] != ""]
        if not len(rows):
            raise InputError(
                f"{column.name}: subject {subject} has no value. Fill it in, or exclude the subject with "
                "`where`."
            )
        if len(distinct_values := dict.fromkeys(text[rows])) > 1:
            raise InputError(
                f"{column.name}: it changes within subject {subject} "
                f"({format_values(distinct_values, _MAX_LISTED_VALUES)}). For a within-subject condition, "
                f'use `formulas`, as in "drift ~ {column.name}".'
            )
        first_rows.append(rows[0])
    return column.iloc[first_rows].reset_index(drop=True)


def require_estimable(terms: Sequence[BetweenTerm], subject_count: int) -> None:
    """Raise `InputError` unless the subjects identify the effects of `terms`, and their own variation."""
    effect_names = [label for term in terms for label, _ in term.iterate_contrasts()]
    listed_names = format_values(effect_names, _MAX_LISTED_VALUES)
    if len(effect_names) > MAX_EFFECTS:
        raise InputError(
            f"A parameter has {len(effect_names)} between-subject effects ({listed_names}), and the maximum "
            f"is {MAX_EFFECTS}."
        )
    if subject_count < len(effect_names) + 2:
        effects = f" with {format_values(effect_names)}" if effect_names else ""
        raise InputError(
            f"Pooling{effects} needs at least {len(effect_names) + 2} subjects, to estimate how they vary; "
            f"got {subject_count}."
        )
    matrix = np.ones((subject_count, 1))
    for index, term in enumerate(terms):
        matrix = np.hstack([matrix, term.encode_subjects(subject_count)])
        if np.linalg.matrix_rank(matrix, rtol=1e-8) < matrix.shape[1]:
            others = format_values([other.name for other in terms[:index]]) or "its other columns"
            raise InputError(
                f"The between-subject design is rank-deficient: {term.name} is collinear with {others}, so "
                f"its effect is not identified. {_describe_small_cell(term)}Drop one of the terms."
            )


def _describe_small_cell(term: BetweenTerm) -> str:
    """Name a combination of groups that has too few subjects for the interaction `term`, if there is one."""
    groupings = [factor for factor in term.factors if factor.levels]
    if not groupings:
        return ""
    required_count = 1 if len(groupings) == len(term.factors) else 2
    for name, values in iterate_groups(groupings):
        is_member = [(factor.values == values[factor.name]).all(axis=1) for factor in groupings]
        if (count := int(np.all(is_member, axis=0).sum())) < required_count:
            return f"The group {name} has {count} subject{'' if count == 1 else 's'}. "
    return ""


def iterate_groups(groupings: Sequence[BetweenFactor]) -> Iterator[tuple[str, FactorValues]]:
    """Yield the name, such as "group=old, site=2", and the values of each combination of levels."""
    for levels in product(*(factor.levels for factor in groupings)):
        pairs = list(zip(groupings, levels, strict=True))
        yield (
            ", ".join(f"{factor.name}={level}" for factor, level in pairs),
            {factor.name: factor.encode_level(level) for factor, level in pairs},
        )
