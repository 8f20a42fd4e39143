"""Reference points: the subject-specific levels, centres and scales that a static parameter is measured at.

Without pooling each subject is coded alone. Tables compare these points between subjects, and add them to a
parameter's name where they differ.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.cells import format_cell
from trialwise.dynamics.core.covariates import compute_covariate_scale, find_covariate_origin

# By label, such as "mean(x)": the value, and the distance within which another subject's counts as equal.
type ReferencePoint = dict[str, tuple[float | str, float]]

# In SDs of the covariate. Samples of one distribution differ by less.
TOLERANCE_IN_SDS = 0.25


def build_mean_reference(name: str, values: Array) -> ReferencePoint:
    """Return the reference point at the mean of the covariate `name`, whose values are (trial,)."""
    return {f"mean({name})": (float(values.mean()), TOLERANCE_IN_SDS * float(values.std()))}


def build_level_average_reference(name: str, levels: Iterable[object]) -> ReferencePoint:
    """Return the reference point at the unweighted mean over the `levels` of the factor `name`."""
    return {name: (f"mean({', '.join(map(format_cell, levels))})", 0.0)}


def get_factor_name(expression: str) -> str:
    """Return the name of a formula's factor: x for C(x, ...), and otherwise `expression` itself."""
    return re.sub(r"^C\((\w+)(,.*)?\)$", r"\1", expression)


def find_reference_level(state: Any) -> str | None:
    """Return the level for which all contrasts of formulaic's `state` are 0, if there is one."""
    coding = np.asarray(state.contrasts.get_coding_matrix(state.levels, reduced_rank=True))
    indices = np.flatnonzero(~coding.any(axis=1))
    return format_cell(state.levels[indices[0]]) if indices.size else None


def find_reference_points(
    spec: Any, factors: Mapping[str, Array], columns: pd.DataFrame
) -> tuple[list[ReferencePoint], ReferencePoint]:
    """Find where a regression's coefficients are measured.

    Parameters
    ----------
    spec
        formulaic's model spec.
    factors
        Each factor's level indices (trial,) or numeric columns (trial, column).
    columns
        The formula's input columns on the same trials.

    Returns
    -------
    points : list of ReferencePoint
        One for each coefficient.
    centre : ReferencePoint
        That of a path that is added to the regression.
    """
    zero_points: dict[str, ReferencePoint] = {}  # at which a factor's columns are 0
    unit_points: dict[str, ReferencePoint] = {}  # on which its coefficients' units depend
    centre: ReferencePoint = {}
    for factor, variables in spec.factor_variables.items():
        name = factor.expr
        zero_points[name], unit_points[name] = _build_transform_references(name, spec, columns, variables)
        if state := spec.factor_contrasts.get(factor):
            average = build_level_average_reference(get_factor_name(name), state.levels)
            centre |= average
            if (reference := find_reference_level(state)) is not None:
                zero_points[name] |= dict.fromkeys(average, (reference, 0.0))
            else:
                zero_points[name] |= average
                unit_points[name] |= average
        elif zero_points[name]:
            centre |= zero_points[name]
        if name in factors and factors[name].shape[1:] == (1,):
            values = factors[name][:, 0]
            centre[name] = (
                find_covariate_origin(values),
                TOLERANCE_IN_SDS * compute_covariate_scale(values) / 2,
            )
    scoped_terms = [scoped_factors.factors for term in spec.structure for scoped_factors in term.scoped_terms]
    points = []
    for term in spec.structure:
        term_factors = {factor.expr for factor in term.term.factors} & factors.keys()
        point = {key: value for name in sorted(term_factors) for key, value in unit_points[name].items()}
        for scoped_factors in scoped_terms:
            # Lower-order coefficients hold where the other factors of an interaction are 0.
            coded_factors = {
                scoped.factor.expr
                for scoped in scoped_factors
                if scoped.reduced or factors[scoped.factor.expr].ndim == 2
            }
            if term_factors <= {scoped.factor.expr for scoped in scoped_factors}:
                point |= {
                    key: value
                    for name in sorted(coded_factors - term_factors)
                    for key, value in zero_points[name].items()
                }
        points += [point] * len(term.columns)
    return points, centre


def _build_transform_references(
    name: str, spec: Any, columns: pd.DataFrame, variables: Iterable[str]
) -> tuple[ReferencePoint, ReferencePoint]:
    """Summarise a stateful transform's zero and unit by the distribution of the columns that it reads."""
    states = [state for expression, state in spec.transform_state.items() if expression in name and state]
    zero: ReferencePoint = {}
    unit: ReferencePoint = {}
    for variable in sorted(set(variables) & set(columns.select_dtypes(["number", "bool"]))):
        values = columns[variable].to_numpy(dtype=float)
        mean = build_mean_reference(variable, values)
        sd = float(values.std())
        for state in states:
            zero |= mean
            if "center" not in state:  # polynomials and splines
                unit |= mean
            if "center" not in state or state["scale"] is not None:
                unit[f"sd({variable})"] = (sd, TOLERANCE_IN_SDS * sd)
            if "norms2" in state:  # poly() scales its columns to unit length
                unit["trials"] = (float(len(values)), TOLERANCE_IN_SDS * len(values))
    return zero, unit
