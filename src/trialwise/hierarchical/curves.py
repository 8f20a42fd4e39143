"""The population's curves for the smooths of a model: one for each group, and their differences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data import limits
from trialwise.data.cells import convert_to_text
from trialwise.dynamics.predictors.smooth_basis import find_smooth_columns
from trialwise.hierarchical.population_design import PopulationDesign
from trialwise.hierarchical.population_table import QuantityEvaluator
from trialwise.hierarchical.quantities import CellMean
from trialwise.hierarchical.specification import HierarchicalPosterior
from trialwise.hierarchical.structure import BoundRegression, FormulaTarget, ModelStructure
from trialwise.results.population_curves import SUMMARY_COLUMNS

MAX_NODES = 200
_MAX_CONDITIONS = 1024
# With more groups, each is compared with the reference only.
_MAX_PAIRWISE_GROUPS = 6
_ALL_SUBJECTS_LABEL = "all"


@dataclass(frozen=True, eq=False)
class _Axis:
    """The (node,) `positions` at which a curve is reported, and the `values` of its column there."""

    name: str
    positions: Array
    values: Array
    is_counter: bool


def summarize_curves(design: PopulationDesign, posterior: HierarchicalPosterior) -> list[dict[str, Any]]:
    """Return a `StoredCurve`, without its "model", for each smooth's groups and their differences.

    A curve is that of the median subject. Under a log link, the mean over subjects would rise at both ends,
    where the prior lets their deviations grow.
    """
    evaluator = QuantityEvaluator(
        design, replace(posterior, covariances=np.zeros_like(posterior.covariances))
    )
    curves = []
    for target in design.mixed_model.structure.targets:
        if (regression := target.regression) is None or not regression.design.prior.penalties:
            continue
        smooths = _find_smooth_interactions(regression)
        for column, interacting_columns in smooths.items():
            axis = _build_axis(regression, column)
            draws = {}
            for levels, cells in _iterate_cells(design, target, column, axis, interacting_columns):
                draws[levels] = np.array([evaluator.evaluate_quantity(cell) for cell in cells])
                parameter = cells[0].of
            if not draws:
                continue
            if len(smooths) > 1:
                parameter += f" ~ s({regression.pooled_design.formula.restore_column_names(column)})"
            curves += [
                {
                    "group": group,
                    "parameter": parameter,
                    "covariate": axis.name,
                    "is_difference": is_difference,
                    "is_counter": axis.is_counter,
                    "trial": axis.positions.tolist(),
                    **_summarize_draws(values),
                }
                for group, is_difference, values in _iterate_comparisons(draws)
            ]
    return curves


def _find_smooth_interactions(regression: BoundRegression) -> dict[str, set[str]]:
    """Return, for each column inside an s(), the columns of the terms that contain that smooth."""
    spec, columns = regression.pooled_design.spec, set(regression.pooled_design.columns)
    calls = find_smooth_columns(spec)
    interactions: dict[str, set[str]] = {}
    for term, variables in spec.term_variables.items():
        for factor in (factor for factor in term.factors if factor.expr in calls):
            for column in sorted(columns.intersection(spec.factor_variables[factor])):
                interactions.setdefault(column, set()).update(columns.intersection(variables) - {column})
    return interactions


def _build_axis(regression: BoundRegression, column: str) -> _Axis:
    """Return the trial numbers if they determine `column` monotonically, and otherwise its own values."""
    pooled = regression.pooled_design
    pairs = pd.DataFrame({"trial": pooled.trial_numbers, "value": pooled.columns[column].astype(float)})
    pairs = pairs.drop_duplicates().sort_values("trial")
    steps = np.diff(pairs["value"])
    if pairs["trial"].is_unique and ((steps > 0).all() or (steps < 0).all()):
        name, positions, values = "trial", pairs["trial"].to_numpy(), pairs["value"].to_numpy()
    else:
        name = pooled.formula.restore_column_names(column)
        positions = values = np.unique(pairs["value"])
    if len(positions) <= MAX_NODES:
        return _Axis(name, positions, values, is_counter=False)
    # The nodes are denser towards both ends, where the basis resolves more detail.
    nodes = positions[0] + np.ptp(positions) * (1 - np.cos(np.linspace(0, np.pi, MAX_NODES))) / 2
    is_counter = bool((positions % 1 == 0).all() and np.ptp(positions) <= limits.MAX_TRIALS)
    if is_counter:
        nodes = np.unique(np.rint(nodes))
    return _Axis(name, nodes, np.interp(nodes, positions, values), is_counter)


def _iterate_cells(
    design: PopulationDesign, target: FormulaTarget, column: str, axis: _Axis, interacting_columns: set[str]
) -> Iterator[tuple[tuple[str, ...], list[CellMean]]]:
    """Yield the levels of each group and interacting condition, with its cell at each node of `axis`.

    The regressors are averaged over the other conditions, with the other covariates at their means.
    """
    structure, regression = design.mixed_model.structure, target.regression
    assert regression is not None
    template, selection = _build_cell_template(structure, target, regression)
    grid, condition_columns = regression.build_condition_grid(_MAX_CONDITIONS)
    if not len(grid):
        return
    rows = grid.loc[grid.index.repeat(len(axis.values))].assign(**{column: np.tile(axis.values, len(grid))})
    weights = regression.compute_regressors(rows.reset_index(drop=True)) @ selection
    weights = weights.reshape(len(grid), len(axis.values), -1)
    labels = [convert_to_text(grid[name]) for name in condition_columns if name in interacting_columns]
    conditions = [tuple(label[index] for label in labels) for index in range(len(grid))]
    groupings = design.mixed_model.find_groupings(target.names)
    for levels in product(*(factor.levels for factor in groupings)):
        pairs = zip(groupings, levels, strict=True)
        values = {factor.name: factor.encode_level(level) for factor, level in pairs}
        for condition in dict.fromkeys(conditions):
            mean_weights = weights[[other == condition for other in conditions]].mean(axis=0)
            yield (*levels, *condition), [replace(template, values=values, weights=w) for w in mean_weights]


def _build_cell_template(
    structure: ModelStructure, target: FormulaTarget, regression: BoundRegression
) -> tuple[CellMean, Array]:
    """Return a curve's link and baseline, and the (coefficient, static parameter) map of its regressors.

    A parameter without one pooled level, as under hidden states, has only the regression's contribution.
    """
    identity = np.eye(len(structure.records))
    selection = np.array([identity[structure.get_indices(n)].sum(axis=0) for n in target.statics.values()])
    expression = structure.expressions.get(target.name)
    other_names = structure.records.keys() - set(target.names)
    has_level = (
        expression is not None
        and all(len(names) == 1 for names in target.statics.values())
        and all(structure.records[name].role == "transition" for name in expression.statics & other_names)
    )
    name, link, bounds = target.name, regression.scope.link, regression.scope.parameter.bounds
    baseline = next((name for name in target.names if structure.records[name].scale != link), None)
    if not has_level:
        name, link, bounds, baseline = f"{name}[regression]", "identity", (-np.inf, np.inf), None
        if target.has_external_intercept:
            selection[0] = 0
    template = CellMean(
        name, "cell", name, values={}, weights=selection[0], link=link, bounds=bounds, baseline=baseline
    )
    return template, selection


def _iterate_comparisons(draws: dict[tuple[str, ...], Array]) -> Iterator[tuple[str, bool, Array]]:
    """Yield the label, whether it is a difference, and the (node, draw) values of each curve.

    Two groups are compared if they differ in exactly one factor.
    """
    labels = {levels: ", ".join(levels) or _ALL_SUBJECTS_LABEL for levels in draws}
    for levels, values in draws.items():
        yield labels[levels], False, values
    for first, second in combinations(draws, 2):
        is_selected = len(draws) <= _MAX_PAIRWISE_GROUPS or first == next(iter(draws))
        if is_selected and sum(left != right for left, right in zip(first, second, strict=True)) == 1:
            yield f"{labels[first]} - {labels[second]}", True, draws[first] - draws[second]


def _summarize_draws(draws: Array) -> dict[str, list[float]]:
    summaries = np.vstack([draws.mean(axis=1), draws.std(axis=1), np.quantile(draws, [0.05, 0.95], axis=1)])
    return dict(zip(SUMMARY_COLUMNS, summaries.tolist(), strict=True))
