"""Each subject's regression coefficients and contrasts between conditions, from stored fits."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from trialwise.analysis import trajectories
from trialwise.analysis.conditions import find_usable_conditions
from trialwise.analysis.draw_summaries import QuantityDraws
from trialwise.analysis.time_dependence import has_time_varying_parameters
from trialwise.dynamics.core.static_parameters import StaticParameter
from trialwise.dynamics.learners.binding import LearnerOutputNode
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.report.effects import EFFECT_COLUMNS, average_effects
from trialwise.storage.parameter_names import qualify_names
from trialwise.study.stored_fit import StoredFit
from trialwise.study.stored_study import StoredStudy

_STATISTICS = ["mean", "sd", "q05", "q95"]


def has_time_varying_model(study: StoredStudy, change: pd.DataFrame) -> bool:
    """Return whether any model can change over time, given the rows `change` of change.csv.

    A model whose code is not loaded is assumed to.
    """
    if change["shuffles"].any():
        return True
    first_fits = filter(None, (next(study.chosen(model), None) for model in study.models))
    return any(fit.is_inert or has_time_varying_parameters(fit.bound) for fit in first_fits)


def build_effect_table(study: StoredStudy, *, reads_draws: bool = True) -> pd.DataFrame:
    """Return the `average_effects` of `study`. A pooled study has none, as its subjects are dependent.

    Coefficients come from one model, the most probable that has any, so that no subject is selected by their
    effect. Contrasts come from each subject's most probable model. They, and the means of time-varying
    coefficients, are omitted unless `reads_draws`.
    """
    rows: list[tuple] = []
    if not study.manifest.pooling:
        totals = study.comparable.groupby("model")["probability"].sum()
        models = sorted(study.models, key=lambda model: -totals.get(model, 0))
        tables = (list(_iterate_coefficients(study, model, reads_draws)) for model in models)
        rows = next(filter(None, tables), [])
        for fit in study.chosen() if reads_draws else ():
            with suppress(InputError):  # a condition that cannot be grouped by has no contrasts
                rows += () if fit.is_inert else _iterate_contrasts(fit)
    return average_effects(
        pd.DataFrame(rows, columns=EFFECT_COLUMNS).astype(dict.fromkeys(_STATISTICS, float))
    )


def _iterate_coefficients(study: StoredStudy, model: str, reads_draws: bool) -> Iterator[tuple]:
    qualified_names = qualify_names(study.records.values())
    model_label = model if len(study.models) > 1 else ""
    bound = None
    for fit in study.chosen(model):
        if fit.is_inert:
            return
        summary = fit.summary
        # Binding is slow, so it is repeated only for a subject with other levels.
        if bound is None or summary.parameters.keys() - bound.static_parameters.keys():
            bound = fit.bound
        if not bound.design_columns:
            return
        indices = [0, 1, *(2 + summary.levels.index(level) for level in (0.05, 0.95))]
        for name, values in summary.parameters.items():
            record = bound.static_parameters.get(name)
            if record and not record.penalty and _is_effect(bound, _get_design_name(record)):
                label = f"Coefficient {qualified_names.get((fit.subject, model, name), name)}"
                yield fit.subject, model_label, name, label, record.scale, *np.take(values, indices)
        for name in summary.coefficient_series if reads_draws else ():
            is_path = name in fit.posterior.paths and name not in summary.parameters
            if is_path and _is_effect(bound, name) and not summary.state_series:
                entry = (name,), fit.posterior.paths[name].mean(axis=1, dtype=float)
                statistics = QuantityDraws.from_entries(["name"], [entry]).summarize().loc[0, _STATISTICS]
                scale = _get_path_scale(bound, name)
                yield (
                    fit.subject,
                    model_label,
                    name,
                    f"Coefficient {name}, mean over trials",
                    scale,
                    *statistics,
                )


def _get_path_scale(bound: BoundModel, name: str) -> str:
    scales = {record.scale for record in bound.static_parameters.values() if record.owner == name}
    return next(iter(scales - {"identity"}), "identity")


def _get_design_name(record: StaticParameter) -> str:
    """Return the key in `BoundModel.design` that a coefficient would have. States share their regressors."""
    return f"{record.owner}.{record.attribute}" if record.role == "coefficient" else ""


def _is_effect(bound: BoundModel, design_name: str) -> bool:
    """Return whether the regressor's coefficient is a slope or a contrast, and no intercept or cell mean."""
    column = bound.design_columns.get(design_name)
    if column is None or not column.sources:
        return False
    has_own_levels = column.factors and all(factor.reference is None for factor in column.factors)
    return not (has_own_levels and np.isin(np.nan_to_num(bound.design[design_name]), (0, 1)).all())


def _list_contrast_columns(bound: BoundModel, parameter: str, conditions: list[str]) -> list[str]:
    """Return the columns on which `parameter` can depend other than through an effect's coefficient.

    A contrast on any other column would only reflect how the covariates are balanced over its levels.
    """
    node = bound.parameters[parameter]
    records = [bound.static_parameters[name] for name in sorted(node.statics)]
    is_free = node.latent_paths or any(isinstance(part, LearnerOutputNode) for part in node.iterate_nodes())
    columns = dict.fromkeys(conditions if is_free else ())
    level_columns = {column.term for column in bound.design_columns.values() if column.kind == "level_codes"}
    for record in records:
        columns |= {level.column: None for level in record.levels if level.column in level_columns}
    for record in records:
        column = bound.design_columns.get(_get_design_name(record))
        for source in column.sources if column else ():
            if _is_effect(bound, _get_design_name(record)):
                columns.pop(source.name, None)
            elif source.name in conditions:
                columns[source.name] = None
    return list(columns)


def _iterate_contrasts(fit: StoredFit) -> Iterator[tuple]:
    # With changing coefficients, a parameter's mean in a condition mostly reflects the covariates there.
    conditions = [] if fit.summary.coefficient_series else find_usable_conditions(fit.trials)[0]
    for parameter in fit.summary.observation_parameter_names:
        if not (columns := _list_contrast_columns(fit.bound, parameter, conditions)):
            continue
        paths = {parameter: fit.posterior.paths[parameter]}
        table = trajectories.compute_condition_contrasts(fit.trials, paths, columns).summarize()
        is_baseline = table["reference"] == table.groupby("condition")["reference"].transform("first")
        for _, row in table[is_baseline].iterrows():
            label = f"Difference in {parameter} ({row['condition']} {row['level']} minus {row['reference']})"
            yield fit.subject, "", f"{parameter} by {row['condition']}", label, "identity", *row[_STATISTICS]
