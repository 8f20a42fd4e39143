"""The quantities that population.csv reports, each as a function of a mixed model's unknowns."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Literal

import numpy as np
from scipy import linalg

from trialwise.arrays import Array
from trialwise.dynamics.core.parameter import Link
from trialwise.dynamics.core.static_parameters import format_name
from trialwise.dynamics.predictors.design_matrix import INTERCEPT
from trialwise.hierarchical.between_subjects import Contrast, FactorValues, iterate_groups
from trialwise.hierarchical.mixed_model import MixedModel
from trialwise.hierarchical.structure import MAX_CELLS, FormulaTarget, ModelStructure
from trialwise.hierarchical.subspaces import find_nonzero_rows, is_in_span, orthonormalize
from trialwise.priors import Normal

type Kind = Literal["mean", "spread", "contrast", "slope", "term", "roughness", "correlation", "cell"]

# For static parameters with these roles, 0 means no effect. A baseline's 0 is an arbitrary value.
_EFFECT_ROLES = ("coefficient", "difference", "loading")


@dataclass(frozen=True, eq=False)
class Quantity:
    """One row of population.csv: its columns `parameter`, `kind`, `of` and `scale`.

    Attributes
    ----------
    matrix : ndarray of shape (row, effect) or None
        The linear function of the effects that gives the quantity on the scale of its coordinate's link.
    null_values : float or ndarray of shape (row,)
        The value of `matrix` @ effects at which the quantity is 0 on that scale.
    is_tested : bool
        Whether it has a Bayes factor, against that value.
    """

    name: str
    kind: Kind
    of: str
    scale: Link = "identity"
    matrix: Array | None = field(default=None, kw_only=True)
    null_values: Array | float = field(default=0.0, kw_only=True)
    is_tested: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class MeanContrast(Quantity):
    """The weighted sum `contrast` of the population means of the static parameter `of`."""

    contrast: Contrast


@dataclass(frozen=True, eq=False)
class Spread(Quantity):
    """The SD between subjects of the static parameter `of`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Correlation(Quantity):
    """The correlation between subjects of the static parameters at `indices`."""

    indices: tuple[int, int]


@dataclass(frozen=True, eq=False)
class TermSize(Quantity):
    """The root mean square of `matrix` @ effects - `null_values`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SmoothSd(Quantity):
    """`unit` times the SD that the effects at `effect_indices`, or else one block of deviations, share."""

    unit: float
    effect_indices: tuple[int, ...] = ()
    block_index: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class CellMean(Quantity):
    """The population mean of a regression's parameter in one cell, in the parameter's own units.

    Attributes
    ----------
    values : FactorValues
        The between-subject group.
    weights : ndarray of shape (static parameter,)
        The regressors of the within-subject condition.
    link, bounds
        The regression's link, and the parameter's bounds on that scale.
    baseline : str or None
        A static parameter in the parameter's own units, to which `link` is applied first.
    """

    values: FactorValues
    weights: Array
    link: Link
    bounds: tuple[float, float]
    baseline: str | None


@dataclass(frozen=True, eq=False)
class _WithinTerm:
    """The (row, coordinate) contrasts of the term `label` of `parameter`; "" labels its level."""

    parameter: str
    label: str
    rows: Array
    scale: Link


def list_quantities(model: MixedModel) -> list[Quantity]:
    """Return the rows of population.csv, in order."""
    return [
        *_iterate_parameter_rows(model),
        *_iterate_smooth_rows(model),
        *_iterate_term_rows(model),
        *_iterate_correlations(model),
        *_iterate_cells(model),
    ]


def _list_baseline_names(structure: ModelStructure) -> set[str]:
    return {
        name
        for target in structure.targets
        if not target.has_external_intercept
        for baseline in target.baselines
        for name in target.statics[baseline]
    }


def _iterate_parameter_rows(model: MixedModel) -> Iterator[Quantity]:
    structure = model.structure
    matrix, offset = structure.linear_map
    baselines = _list_baseline_names(structure)
    mean_design = model.build_design({})
    has_mean = model.find_affected(mean_design)
    loadings = np.hstack([matrix[:, :0], *(block.loadings for block in model.deviation_blocks)])
    varies = model.find_affected(loadings)
    contrasts = [
        (
            label,
            contrast,
            sum(weight * model.build_design(values) for weight, values in contrast),
            all(factor.levels for factor in group.term.factors),
            model.find_affected(group.directions),
        )
        for group in model.effect_groups[1:]
        for label, contrast in group.term.iterate_contrasts()
    ]
    for index, (name, record) in enumerate(structure.records.items()):
        if record.penalty:
            continue
        prior = structure.priors[name]
        is_centred = record.role != "value" and isinstance(prior, Normal) and prior.mean == 0
        is_effect = (record.role in _EFFECT_ROLES or is_centred) and name not in baselines
        is_effect &= structure.space.scales[name].link == "identity"
        row = matrix[[index]]
        yield MeanContrast(
            name,
            "mean",
            name,
            record.scale,
            matrix=row @ mean_design if has_mean[index] else None,
            null_values=-offset[index],
            is_tested=bool(is_effect and has_mean[index]),
            contrast=[(1.0, {})],
        )
        if varies[index]:
            yield Spread(f"sd({name})", "spread", name, record.scale)
        for label, contrast, design, is_categorical, is_affected in contrasts:
            if is_affected[index]:
                yield MeanContrast(
                    f"{name} ~ {label}",
                    "contrast" if is_categorical else "slope",
                    name,
                    record.scale,
                    matrix=row @ design,
                    is_tested=True,
                    contrast=contrast,
                )


def _iterate_smooth_rows(model: MixedModel) -> Iterator[Quantity]:
    structure = model.structure
    records = list(structure.records.values())
    for penalty in dict.fromkeys(filter(None, (record.penalty for record in records))):
        indices = [index for index, record in enumerate(records) if record.penalty == penalty]
        first = records[indices[0]]
        unit = structure.space.scales[first.name].unit
        for group in model.effect_groups:
            if effects := tuple(group.indices[:, find_nonzero_rows(group.directions[indices].T)].flat):
                name = f"roughness({' ~ '.join(filter(None, [penalty, group.term.name]))})"
                yield SmoothSd(name, "roughness", penalty, first.scale, unit=unit, effect_indices=effects)
        for index, block in enumerate(model.deviation_blocks):
            if block.loadings[indices].any():
                yield SmoothSd(f"sd({penalty})", "spread", penalty, first.scale, unit=unit, block_index=index)
                break


def _iterate_term_rows(model: MixedModel) -> Iterator[Quantity]:
    """Yield each product of a within-subject and a between-subject term that the model has."""
    within_terms = list(_iterate_within_terms(model.structure))
    null_point = np.array([-scale.centre / scale.unit for scale in model.structure.space.scales.values()])
    quantities = {}
    for group_index, group in enumerate(model.effect_groups):
        covered = np.empty((group.directions.shape[1], 0))
        # An interaction moves its lower-order terms too, if they are measured away from a covariate's 0.
        for term_index, term in reversed(list(enumerate(within_terms))):
            rows = term.rows @ group.directions
            size = np.linalg.norm(term.rows, 2)
            if is_in_span(rows.T / size, covered):
                continue
            covered = np.hstack([covered, rows.T / size])
            if not (label := ":".join(filter(None, [term.label, group.term.name]))):
                continue
            # A formula may have fewer effects than the term has contrasts.
            basis = orthonormalize(rows / size).T
            matrix = np.zeros((len(group.indices) * len(basis), model.effect_count))
            matrix[:, group.indices.ravel()] = np.kron(np.eye(len(group.indices)), basis @ rows)
            quantities[term.parameter, group_index, term_index] = TermSize(
                f"term({term.parameter} ~ {label})",
                "term",
                term.parameter,
                term.scale,
                matrix=matrix,
                null_values=0.0 if group.term.factors else basis @ term.rows @ null_point,
                is_tested=True,
            )
    parameters = [term.parameter for term in within_terms]
    for key in sorted(quantities, key=lambda key: (parameters.index(key[0]), *key[1:])):
        yield quantities[key]


def _get_link_scale(structure: ModelStructure, name: str) -> Link:
    """Return the scale on which the effects on the static parameter `name` add up."""
    scale = structure.records[name].scale
    return structure.space.scales[name].link if scale == "identity" else scale


def _iterate_within_terms(structure: ModelStructure) -> Iterator[_WithinTerm]:
    """Partition the coordinates into terms, with each parameter's lower-order terms first."""
    units = np.array([scale.unit for scale in structure.space.scales.values()])
    identity = np.eye(len(units))
    # By parameter and label: levels that are compared with each other, and effects with their units.
    level_sets: dict[tuple[str, str], list[str]] = defaultdict(list)
    effect_sets: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for target in structure.targets:
        if (regression := target.regression) is None:
            continue
        for column, (coefficient, names) in zip(
            regression.design.columns, target.statics.items(), strict=True
        ):
            if coefficient not in target.baselines:
                for name in names:
                    is_default = coefficient not in regression.regression.priors
                    effect_sets[target.name, column.term][name] = (
                        regression.scope.parameter.prior_scale
                        if is_default
                        else structure.space.scales[name].unit
                    )
            elif not target.has_external_intercept and names:
                level_sets[target.name, "" if coefficient == INTERCEPT else column.term] += names
    assigned = {name for names in (*level_sets.values(), *effect_sets.values()) for name in names}
    chains = {name for expression in structure.expressions.values() for name in expression.latent_paths}
    for name, record in structure.records.items():
        if name in assigned:
            continue
        if record.levels and record.attribute is None and record.levels[-1].column not in chains:
            key = format_name(record.owner, record.levels[:-1]), record.levels[-1].column
            if record.role == "difference":
                effect_sets[key][name] = structure.space.scales[name].unit
            else:
                level_sets[key].append(name)
        else:
            level_sets[name, ""].append(name)
    for (parameter, label), names in level_sets.items():
        indices = structure.get_indices(names)
        rows = identity[indices] * units
        scale = _get_link_scale(structure, names[0])
        yield _WithinTerm(parameter, "", rows.mean(axis=0, keepdims=True), scale)
        # Levels whose priors have different links have no linear contrasts.
        links = {
            (item.link, item.origin, item.width) for item in map(structure.space.scales.get, names) if item
        }
        if len(names) > 1 and len(links) == 1:
            yield _WithinTerm(parameter, label, math.sqrt(2) * linalg.helmert(len(names)) @ rows, scale)
    # A main effect shifts all static parameters that set the level, so it is named after their owner.
    for target in structure.targets:
        names = target.statics[INTERCEPT] if target.has_external_intercept else []
        if names and structure.pooled_model.roles.needs_pooled_level(target.formula):
            rows = (identity[structure.get_indices(names)] * units).mean(axis=0, keepdims=True)
            yield _WithinTerm(target.name, "", rows, _get_link_scale(structure, names[0]))
    for (parameter, label), effect_units in effect_sets.items():
        if all(structure.space.scales[name].link == "identity" for name in effect_units):
            rows = identity[structure.get_indices(effect_units)] * np.array([*effect_units.values()])[:, None]
            yield _WithinTerm(parameter, label, rows, structure.records[next(iter(effect_units))].scale)


def _iterate_correlations(model: MixedModel) -> Iterator[Quantity]:
    """Yield the pairs of static parameters whose correlation the model infers."""
    records = list(model.structure.records.values())
    blocks = [block for block in model.deviation_blocks if block.is_correlated]
    groups = np.array([block.correlation_group for block in blocks for _ in block.loadings.T])
    is_loaded = np.array([model.find_affected(row[:, None]) for block in blocks for row in block.loadings.T])
    indices = [index for index, record in enumerate(records) if blocks and not record.penalty]
    for first, second in combinations(indices, 2):
        shared_groups = set(groups[is_loaded[:, first]]) & set(groups[is_loaded[:, second]])
        if any(
            is_loaded[groups == group][:, [first, second]].any(axis=1).sum() > 1 for group in shared_groups
        ):
            pair = f"{records[first].name}, {records[second].name}"
            yield Correlation(f"cor({pair})", "correlation", pair, indices=(first, second))


def _iterate_cells(model: MixedModel) -> Iterator[Quantity]:
    """Yield each regression's parameter in each cell, and each other static parameter in each group."""
    summarized: set[str] = set()
    for target in model.structure.targets:
        if cells := _list_regression_cells(model, target):
            summarized.update(name for baseline in target.baselines for name in target.statics[baseline])
            yield from cells
    for name, record in model.structure.records.items():
        if name in summarized or record.penalty or not (groupings := model.find_groupings([name])):
            continue
        if len(groups := list(iterate_groups(groupings))) <= MAX_CELLS:
            for label, values in groups:
                yield MeanContrast(f"{name}[{label}]", "cell", name, record.scale, contrast=[(1.0, values)])


def _list_regression_cells(model: MixedModel, target: FormulaTarget) -> list[CellMean]:
    """Return no cells unless the parameter is a function of the regression's coefficients alone."""
    structure, regression = model.structure, target.regression
    expression = structure.expressions.get(target.name)
    if regression is None or expression is None or expression.latent_paths:
        return []
    if expression.statics != set(target.names) or any(len(names) != 1 for names in target.statics.values()):
        return []
    conditions, regressors = regression.build_cells()
    groups = list(iterate_groups(model.find_groupings(target.names)))
    if not 1 < len(conditions) * len(groups) <= MAX_CELLS:
        return []
    link = regression.scope.link
    baseline = next((name for name in target.names if structure.records[name].scale != link), None)
    weights = regressors @ np.eye(len(structure.records))[structure.get_indices(target.names)]
    return [
        CellMean(
            f"{target.name}[{', '.join(filter(None, [condition, group]))}]",
            "cell",
            target.name,
            values=values,
            weights=row,
            link=link,
            bounds=regression.scope.parameter.bounds,
            baseline=baseline,
        )
        for group, values in groups
        for condition, row in zip(conditions, weights, strict=True)
    ]
