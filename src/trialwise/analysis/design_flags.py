"""Flags for mismatches between a model and the experimental design, which need no fit."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special

from trialwise.analysis.conditions import (
    encode_condition_levels,
    find_usable_conditions,
    get_regressors,
    get_stratum_codes,
)
from trialwise.analysis.measures import BINARY_MEASURES, compute_observed_measures
from trialwise.analysis.time_dependence import DERIVED_TIME_COLUMNS, is_time_column
from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.dynamics.core.design_columns import SourceColumn
from trialwise.models.binding import BoundModel
from trialwise.results.flags import Flag

# The fraction of a regressor's variance that time may explain. For a single switch half way, it is 0.75.
MAX_EXPLAINED_VARIANCE = 0.5
# An omitted condition is flagged if its effect has at most this p-value, and at least this size in SDs.
SIGNIFICANCE_LEVEL = 0.001
MIN_EFFECT_SIZE = 0.1
MIN_TRIALS = 10
# The polynomial trend over runs of a condition gains one degree per this many runs.
RUNS_PER_TREND_DEGREE = 6
MAX_TREND_DEGREE = 3

_MEASURE_DESCRIPTIONS = {"rt": "response times", "correct": "accuracy", "upper": "choices"}
_TIME_NAME_PATTERN = re.compile(
    r"(t|time|trial|block|run|session|day)s?[ ._]?(n|no|nr|num|number|index)?", re.I
)


def find_design_flags(bound: BoundModel) -> list[Flag]:
    """Return the flags `confounded` and `ignored-condition`, where they apply."""
    return [*_flag_confounded_regressors(bound), *_flag_ignored_conditions(bound)]


def _encode_one_hot(codes: Array) -> Array:
    return (codes[:, None] == np.unique(codes)).astype(float)


def _compute_residuals(values: Array, predictors: Array) -> Array:
    matrix = np.column_stack([np.ones(len(values)), predictors])
    return values - matrix @ np.linalg.lstsq(matrix, values)[0]


def _is_explicit_time_column(trials: Trials, name: str) -> bool:
    """Return whether the column `name` is time itself. A dose that increases over trials is not."""
    if name in DERIVED_TIME_COLUMNS:
        return True
    return bool(name in trials.table and _TIME_NAME_PATTERN.fullmatch(name) and is_time_column(trials, name))


def _flag_confounded_regressors(bound: BoundModel) -> Iterator[Flag]:
    trials = bound.trials
    scored = bound.likelihood.scored
    time_predictors = {
        "session": _encode_one_hot(np.cumsum(trials.session_starts())[scored]),
        "trial number": trials["trial"][scored].astype(float),
    }
    for name, values in get_regressors(bound).items():
        values = values[scored]
        metadata = bound.design_columns[name]
        is_time = all(_is_explicit_time_column(trials, source.name) for source in metadata.sources)
        if is_time or not np.ptp(values) > 0:
            continue
        columns = _encode_one_hot(values) if metadata.kind == "level_codes" else values[:, None]
        explained_fractions = {
            time_name: float(
                np.max(1 - _compute_residuals(columns, predictors).var(axis=0) / columns.var(axis=0))
            )
            for time_name, predictors in time_predictors.items()
        }
        time_name = max(explained_fractions, key=explained_fractions.__getitem__)
        if explained_fractions[time_name] > MAX_EXPLAINED_VARIANCE:
            yield Flag(
                "confounded",
                name,
                f"The {time_name} explains {explained_fractions[time_name]:.0%} of the variance of {name}.",
            )


def _flag_ignored_conditions(bound: BoundModel) -> Iterator[Flag]:
    if not bound.trials.conditions:
        return
    strata = get_stratum_codes(bound)
    measures = compute_observed_measures(bound)
    codes_by_condition = {
        condition: encode_condition_levels(bound.trials, condition)[0]
        for condition in find_usable_conditions(bound.trials)[0]
    }
    sources = {source for column in bound.design_columns.values() for source in column.sources}
    for condition, codes in codes_by_condition.items():
        if SourceColumn(condition) in sources or pd.Series(codes).groupby(strata).nunique().max() == 1:
            continue
        # Regress out the other conditions, except those that are nearly collinear with this one.
        indicators = _encode_one_hot(codes)
        other_indicators = [_encode_one_hot(other) for other in codes_by_condition.values()]
        other_indicators = [
            other
            for other in other_indicators
            if _compute_residuals(indicators, other).var() > MAX_EXPLAINED_VARIANCE * indicators.var()
        ]
        covariates = np.column_stack(
            [np.zeros(len(codes)), *get_regressors(bound).values(), *other_indicators]
        )
        affected_measures = []
        for name, (values,) in measures.items():
            is_valid = np.isfinite(values) & (codes >= 0)
            if is_valid.sum() < MIN_TRIALS or not np.ptp(values[is_valid]):
                continue
            scores = (
                values[is_valid] if name in BINARY_MEASURES else pd.Series(values[is_valid]).rank().to_numpy()
            )
            residuals = pd.Series(_compute_residuals(scores / scores.std(), covariates[is_valid]))
            residuals -= residuals.groupby(strata[is_valid]).transform("mean")
            effect_size, p_value = _estimate_condition_effect(residuals.to_numpy(), codes[is_valid])
            if p_value < SIGNIFICANCE_LEVEL and effect_size > MIN_EFFECT_SIZE:
                affected_measures.append(_MEASURE_DESCRIPTIONS.get(name, name))
        if affected_measures:
            detail = (
                f"{condition} affects {' and '.join(affected_measures)}, and the model is not told of it."
            )
            yield Flag("ignored-condition", condition, detail)


def _estimate_condition_effect(values: Array, codes: Array) -> tuple[float, float]:
    """The SD of the levels' effects beyond a slow trend, and its p-value.

    The units of this analysis of variance are runs of one level, as trials of a block are not independent.
    """
    run_indices = np.cumsum(np.diff(codes, prepend=-1) != 0) - 1
    lengths = np.bincount(run_indices)
    level_indicators = _encode_one_hot(codes[np.cumsum(lengths) - 1])
    root_lengths = np.sqrt(lengths)
    degree = min(len(lengths) // RUNS_PER_TREND_DEGREE, MAX_TREND_DEGREE)
    trend = np.polynomial.legendre.legvander(np.linspace(-1, 1, len(lengths)), degree)
    target = np.bincount(run_indices, values) / root_lengths
    residual_sums, ranks = [], []
    for matrix in (
        trend * root_lengths[:, None],
        np.hstack([trend, level_indicators]) * root_lengths[:, None],
    ):
        coefficients, _, rank, _ = np.linalg.lstsq(matrix, target)
        residual_sums.append(np.square(target - matrix @ coefficients).sum())
        ranks.append(int(rank))
    explained_sum = max(residual_sums[0] - residual_sums[1], 0)
    effect_df = ranks[1] - ranks[0]
    residual_df = len(lengths) - ranks[1]
    if effect_df < 1 or residual_df < 2:
        return 0.0, 1.0
    f_statistic = explained_sum / effect_df / max(residual_sums[1] / residual_df, 1e-300)
    return float(np.sqrt(explained_sum / len(values))), float(
        special.fdtrc(effect_df, residual_df, f_statistic)
    )
