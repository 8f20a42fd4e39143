"""From a formula and one subject's trials to a validated design matrix."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import format_cell, format_values
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import (
    BETWEEN_SUBJECT_HINT,
    get_likelihood_mask,
    get_training_mask,
    raise_for_invalid_trials,
)
from trialwise.dynamics.core.design_columns import DesignColumn, FactorCoding
from trialwise.dynamics.core.design_state import DesignState
from trialwise.dynamics.core.reference_points import (
    ReferencePoint,
    find_reference_level,
    find_reference_points,
    get_factor_name,
)
from trialwise.dynamics.predictors.effect_prior import RELATIVE_TOLERANCE, EffectPrior
from trialwise.dynamics.predictors.formula_parser import ParsedFormula, parse_formula
from trialwise.dynamics.predictors.smooth_basis import (
    find_smooth_columns,
    find_unpenalized_columns,
    get_formula_context,
)
from trialwise.errors import InputError

INTERCEPT = "Intercept"
MAX_COEFFICIENTS = 40
# In a linear dependency among unit columns, a smaller weight is rounding error.
_MIN_DEPENDENCY_WEIGHT = 1e-6


@dataclass(frozen=True)
class DesignMatrix:
    """The regressors of one formula for one subject.

    Attributes
    ----------
    names
        The coefficients' names.
    columns
        The metadata of each coefficient's column.
    matrix
        (trial, coefficient), with NaN where an unscored trial lacks a covariate.
    baselines
        The names of the columns that sum to 1: the intercept, or else a mean for each level.
    prior
        The default prior of the other coefficients.
    formula, spec, inputs
        The arguments with which `evaluate_spec` gives `matrix`.
    reference_points, centre
        Where each coefficient, and a path that is added to the regression, is measured. They are empty if
        all subjects share one coding.
    """

    names: list[str]
    columns: list[DesignColumn]
    matrix: Array
    baselines: list[str]
    prior: EffectPrior
    formula: ParsedFormula
    spec: Any
    inputs: pd.DataFrame
    reference_points: dict[str, ReferencePoint] = field(default_factory=dict)
    centre: ReferencePoint = field(default_factory=dict)


def build_design_matrix(
    formula: str, trials: Trials, state: DesignState, *, intercept: bool = False
) -> DesignMatrix:
    """Evaluate a formula on one subject's trials.

    Parameters
    ----------
    formula
        The right-hand side of a formula.
    trials
        One subject's trials.
    state
        The study-wide coding, if subjects are pooled.
    intercept
        Whether to add an intercept even if `formula` has none.

    Returns
    -------
    DesignMatrix

    Raises
    ------
    InputError
        If the formula cannot be evaluated, or its matrix is rank-deficient or not finite.
    """
    parse = partial(parse_formula, formula, coerces_fills=state.coerces_fills)
    parsed, columns = parse(trials)
    if intercept:
        parsed = replace(parsed, text=f"{parsed.text} + 1")
    shared = state.get_shared(
        f"formula {formula}, intercept {intercept}",
        trials,
        lambda subject_trials: parse(subject_trials)[1],
        partial(_compute_shared_state, parsed),
    )
    if shared is not None:
        spec, matrix = evaluate_spec(parsed, columns, _restore_spec(parsed, shared))
        _raise_for_non_finite_rows(matrix, trials, parsed)
        prior = EffectPrior(**shared["prior"])
        return DesignMatrix(
            shared["names"],
            _describe_columns(spec, parsed),
            matrix,
            shared["baselines"],
            prior,
            parsed,
            spec,
            columns,
        )
    training_mask = get_training_mask(trials)
    spec, matrix, factors = materialize_formula(parsed, columns, training_mask)
    error_prefix = f"For subject {trials.subjects[0]}, {parsed.error_label}"
    if not state.is_legacy:
        _raise_for_empty_terms(spec, parsed, error_prefix)
    names = _name_coefficients(spec, parsed, error_prefix)
    _raise_for_non_finite_rows(matrix, trials, parsed)
    row_mask = training_mask & ~np.isnan(matrix[:, 0])
    baselines, prior = _derive_prior(matrix[row_mask], names, spec, factors, parsed, error_prefix)
    points, centre = find_reference_points(spec, factors, columns[row_mask])

    def restore_labels(point: ReferencePoint) -> ReferencePoint:
        return {parsed.restore_column_names(label): value for label, value in point.items()}

    return DesignMatrix(
        names,
        _describe_columns(spec, parsed),
        matrix,
        baselines,
        prior,
        parsed,
        spec,
        columns,
        reference_points=dict(zip(names, map(restore_labels, points), strict=True)),
        centre=restore_labels(centre),
    )


def _describe_columns(spec: Any, formula: ParsedFormula) -> list[DesignColumn]:
    """Return the metadata of each column of formulaic's `spec`."""
    columns = []
    for term in spec.structure:
        expressions = [factor.expr for factor in term.term.factors]
        label = formula.restore_column_names(":".join(map(get_factor_name, expressions)))
        sources = formula.find_sources(" ".join(expressions))
        # Each scoped term is one coding of the term's factors, and has a block of columns.
        blocks = [_describe_factors(spec, scoped_term, formula) for scoped_term in term.scoped_terms]
        contrast_count = sum(count for _, count in blocks)
        for factors, count in blocks:
            if count:
                column = DesignColumn("regressor", label if term.term.degree else INTERCEPT, sources, factors)
                columns += [column] * (len(term.columns) * count // contrast_count)
    return columns


def _describe_factors(
    spec: Any, scoped_term: Any, formula: ParsedFormula
) -> tuple[tuple[FactorCoding, ...], int]:
    """Return the coding of each categorical factor, and the product of their numbers of contrasts."""
    codings, contrast_counts = [], []
    for scoped in scoped_term.factors:
        if state := spec.factor_contrasts.get(scoped.factor.factor):
            name = formula.restore_column_names(get_factor_name(scoped.factor.expr))
            reference = find_reference_level(state) if scoped.reduced else None
            codings.append(FactorCoding(name, tuple(map(format_cell, state.levels)), reference))
            contrasts = state.contrasts.get_coding_column_names(state.levels, reduced_rank=scoped.reduced)
            contrast_counts.append(len(contrasts))
    return tuple(codings), math.prod(contrast_counts)


def _compute_shared_state(formula: ParsedFormula, subject_columns: list[pd.DataFrame]) -> dict[str, Any]:
    """Code all subjects' columns together, and return that coding as data that a fit can store."""
    columns = pd.concat(subject_columns, ignore_index=True)
    spec, matrix, factors = materialize_formula(formula, columns, np.ones(len(columns), dtype=bool))
    error_prefix = f"Across all subjects, {formula.error_label}"
    _raise_for_empty_terms(spec, formula, error_prefix)
    names = _name_coefficients(spec, formula, error_prefix)
    baselines, prior = _derive_prior(_drop_missing_rows(matrix), names, spec, factors, formula, error_prefix)
    shared = {
        "names": names,
        "baselines": baselines,
        "prior": vars(prior),
        "transforms": spec.transform_state,
        "levels": {factor.expr: list(state.levels) for factor, state in spec.factor_contrasts.items()},
    }
    restored_spec = _restore_spec(formula, shared)
    subject_matrices = [evaluate_spec(formula, table, restored_spec)[1] for table in subject_columns]
    if not np.allclose(np.vstack(subject_matrices), matrix, rtol=1e-9, atol=1e-12, equal_nan=True):
        raise InputError(
            f"{error_prefix} gives other values than within each subject, so its coefficients cannot be "
            "pooled. Use center() or scale(), or compute the column before fitting."
        )
    unpenalized = find_unpenalized_columns(spec)
    is_estimable = np.any(
        [_find_independent_columns(_drop_missing_rows(rows)[:, unpenalized]) for rows in subject_matrices],
        axis=0,
    )
    if not is_estimable.all():
        raise InputError(
            f"In {formula.error_label}, {names[unpenalized[is_estimable.argmin()]]} cannot be estimated "
            f"within any subject. {BETWEEN_SUBJECT_HINT}"
        )
    return shared


def _drop_missing_rows(matrix: Array) -> Array:
    return matrix[~np.isnan(matrix[:, 0])]


def _restore_spec(formula: ParsedFormula, shared: dict[str, Any]) -> Any:
    from formulaic import Formula, ModelSpec
    from formulaic.parser.types import Factor

    encoders = {
        name: (Factor.Kind.CATEGORICAL, {"categories": levels}) for name, levels in shared["levels"].items()
    }
    transforms = copy.deepcopy(shared["transforms"])  # formulaic mutates its state
    return ModelSpec(formula=Formula(formula.text), transform_state=transforms, encoder_state=encoders)


def _name_coefficients(spec: Any, formula: ParsedFormula, error_prefix: str) -> list[str]:
    names = [formula.restore_column_names(_format_coefficient_name(name, spec)) for name in spec.column_names]
    if not 0 < len(names) <= MAX_COEFFICIENTS:
        raise InputError(
            f"{error_prefix} has {len(names)} coefficients; it may have 1 to {MAX_COEFFICIENTS}. "
            "A column of text, or one inside C(), takes one for each of its values, and each curve of "
            "s(column, k=12) takes k."
        )
    return names


def _format_coefficient_name(name: str, spec: Any) -> str:
    """Write C(x)[T.b] as x[b vs a], so that subjects with different reference levels get different names."""
    for factor, state in spec.factor_contrasts.items():
        factor_name = get_factor_name(str(factor))
        coded_levels = state.contrasts.get_coding_column_names(state.levels, reduced_rank=True)
        reference = format_cell(next((level for level in state.levels if level not in coded_levels), ""))
        for level in state.levels:
            name = name.replace(f"{factor}[T.{level}]", f"{factor_name}[{format_cell(level)} vs {reference}]")
            name = name.replace(f"{factor}[{level}]", f"{factor_name}[{format_cell(level)}]")
        name = name.replace(f"{factor}[", f"{factor_name}[")
    return name


def _derive_prior(
    matrix: Array,
    names: list[str],
    spec: Any,
    factors: dict[str, Array],
    formula: ParsedFormula,
    error_prefix: str,
) -> tuple[list[str], EffectPrior]:
    """Return the baselines and the prior of the other coefficients. Raises if `matrix` is rank-deficient."""
    unpenalized = find_unpenalized_columns(spec)  # the penalty identifies the others
    _raise_for_rank_deficiency(matrix[:, unpenalized], [names[index] for index in unpenalized], error_prefix)
    baseline_indices = _find_baseline_indices(matrix, spec)
    prior = EffectPrior.from_design(matrix, baseline_indices, spec, factors)
    penalties = {formula.restore_column_names(call): indices for call, indices in prior.penalties.items()}
    return [names[index] for index in baseline_indices], replace(prior, penalties=penalties)


def _raise_for_non_finite_rows(matrix: Array, trials: Trials, formula: ParsedFormula) -> None:
    raise_for_invalid_trials(
        trials,
        np.isnan(matrix[:, 0]) & get_likelihood_mask(trials),
        lambda _: (
            f"{formula.error_label} gives no finite number. Look for the logarithm of 0 or less, or a "
            "division by 0."
        ),
    )


def _raise_for_empty_terms(spec: Any, formula: ParsedFormula, error_prefix: str) -> None:
    """Raise for a factor with one level: it has no contrasts, so formulaic gives its terms no columns."""
    constant_factors = {
        factor.expr for factor, state in spec.factor_contrasts.items() if len(state.levels) < 2
    }
    for term in spec.structure:
        for scoped in (scoped for scoped_term in term.scoped_terms for scoped in scoped_term.factors):
            if scoped.reduced and scoped.factor.expr in constant_factors:
                term_name = formula.restore_column_names(str(term.term))
                factor_name = formula.restore_column_names(scoped.factor.expr)
                raise InputError(
                    f"{error_prefix} has the term {term_name}, and {factor_name} has only one level, so its "
                    f"effect cannot be estimated. {BETWEEN_SUBJECT_HINT}"
                )


@contextmanager
def _translate_formula_errors(formula: ParsedFormula) -> Iterator[None]:
    from formulaic.errors import DataMismatchWarning

    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)  # formulaic would code unlisted levels as 0
            yield
    except Exception as error:  # a formula is code, and may raise any exception
        cause = formula.restore_column_names(str(error).splitlines()[0])
        raise InputError(f"Cannot use {formula.error_label}: {cause}") from None


def _select_complete_rows(columns: pd.DataFrame) -> pd.DataFrame:
    columns = columns[columns.notna().all(axis=1).to_numpy()]
    for name in columns.select_dtypes("category"):
        columns = columns.assign(**{name: columns[name].cat.remove_unused_categories()})
    return columns


def _expand_rows(table: Any, row_count: int) -> Array:
    """Return formulaic's `table` on all rows, with NaN in each row that it dropped or that is not finite."""
    matrix = np.full((row_count, table.shape[1]), np.nan)
    matrix[table.index] = table.to_numpy(dtype=float)
    matrix[~np.isfinite(matrix).all(axis=1)] = np.nan
    return matrix


def evaluate_spec(formula: ParsedFormula, columns: pd.DataFrame, spec: Any) -> tuple[Any, Array]:
    """Return `spec` with the structure that formulaic derived, and its (row, coefficient) matrix."""
    with _translate_formula_errors(formula):
        table = spec.get_model_matrix(_select_complete_rows(columns), context=get_formula_context())
        return table.model_spec, _expand_rows(table, len(columns))


def materialize_formula(
    formula: ParsedFormula, columns: pd.DataFrame, training_mask: Array
) -> tuple[Any, Array, dict[str, Array]]:
    """Learn levels, and stateful transforms such as scale(), from the rows in `training_mask`.

    Returns formulaic's spec, the matrix on all rows, and each factor's values on the finite training rows:
    level indices (row,) or numbers (row, column).
    """
    import formulaic

    complete_rows = _select_complete_rows(columns)
    training_rows = complete_rows[training_mask[complete_rows.index]]
    with _translate_formula_errors(formula):
        terms = formulaic.Formula(formula.text)
        if not isinstance(terms, formulaic.SimpleFormula):
            raise ValueError("give only the part to the right of '~', with no '|'.")
        spec = formulaic.ModelSpec(formula=terms)
        materializer = spec.get_materializer(training_rows, context=get_formula_context())
        table: Any = materializer.get_model_matrix(spec)
        spec = table.model_spec
        find_smooth_columns(spec)  # raises for an invalid use of s()
    if training_mask.all():
        matrix = _expand_rows(table, len(columns))
    else:
        _, matrix = evaluate_spec(formula, columns, spec)
    is_finite = np.isfinite(matrix[training_rows.index]).all(axis=1)
    factors = {}
    for name, evaluated in materializer.factor_cache.items():
        values = evaluated.values.__wrapped__
        if state := spec.factor_contrasts.get(evaluated.factor):
            factors[name] = pd.Index(state.levels).get_indexer(pd.Index(values))[is_finite]
        elif evaluated.metadata.kind.value == "numerical":
            numbers = pd.DataFrame(values if isinstance(values, dict) else np.asarray(values))
            factors[name] = numbers.to_numpy(dtype=float)[is_finite]
    return spec, matrix, factors


def _find_baseline_indices(matrix: Array, spec: Any) -> list[int]:
    """Return the columns of the first term that consists of indicators that sum to 1, if there is one."""
    for indices in spec.term_indices.values():
        block = matrix[:, indices]
        if np.isin(block, (0, 1)).all() and (block.sum(axis=1) == 1).all():
            return list(indices)
    return []


def _find_independent_columns(matrix: Array) -> Array:
    """Return for each column whether it is linearly independent of the columns before it."""
    basis = np.empty((len(matrix), 0))
    is_independent = []
    for column in matrix.T:
        residual = column - basis @ (basis.T @ column)
        residual -= basis @ (basis.T @ residual)  # one pass of Gram-Schmidt loses orthogonality
        norm = np.linalg.norm(residual)
        is_independent.append(norm > RELATIVE_TOLERANCE * np.linalg.norm(column))
        if is_independent[-1]:
            basis = np.column_stack([basis, residual / norm])
    return np.array(is_independent)


def _raise_for_rank_deficiency(matrix: Array, names: list[str], error_prefix: str) -> None:
    norms = np.linalg.norm(matrix, axis=0)
    if not norms.all():
        raise InputError(
            f"{error_prefix} has the term {names[norms.argmin()]}, which is 0 on every trial, as it is for a "
            "condition or a combination that never occurred. Simplify the formula, or leave out the subject. "
            + BETWEEN_SUBJECT_HINT
        )
    is_independent = _find_independent_columns(matrix)
    if is_independent.all():
        return
    unit_columns = matrix / norms
    dependent_index = int(is_independent.argmin())
    weights = np.linalg.lstsq(unit_columns[:, :dependent_index], unit_columns[:, dependent_index])[0]
    predictors = [names[index] for index in np.flatnonzero(np.abs(weights) > _MIN_DEPENDENCY_WEIGHT)]
    cause = (
        "never varies" if predictors == [INTERCEPT] else f"follows exactly from {format_values(predictors)}"
    )
    raise InputError(
        f"{error_prefix} is rank-deficient: {names[dependent_index]} {cause}, so its effect cannot be "
        f"estimated. Drop it from the formula. {BETWEEN_SUBJECT_HINT}"
    )
