"""The arrays of a network that are computed once before training, and are not trained.

=============  ==============================  ==========================================================
Stored name    Shape                           Meaning
=============  ==============================  ==========================================================
slots          (3, axis)                       Lower bound, upper bound, and 1 for a discrete axis
covariates     ()                              The number of leading features that are covariates
has_axis       (model, axis)                   1 where the model has the latent axis
has_static     (model, static)                 1 where the model has the static parameter
has_series     (model, series)                 1 where the series depends on a latent axis of the model
centre         (feature,)                      Mean of each raw feature
spread         (feature,)                      Scale of each raw feature
guess          (1 + feature, axis)             Ridge regression of the latent axes on the features
unit           (axis,)                         Its residual SD
causal_guess   (1 + causal feature, series)    Ridge regression of the series on the causal features
causal_unit    (series,)                       Its residual SD
stays          (model, axis)                   1 where the axis can repeat its previous value exactly
=============  ==============================  ==========================================================
"""

from collections.abc import Mapping, Sequence

import numpy as np

from trialwise.arrays import Array
from trialwise.engines.neural.encoder import standardize_features
from trialwise.engines.neural.layout import AxisSpec, NetworkLayout, list_path_dependent_series
from trialwise.engines.neural.simulator import TrainingExample
from trialwise.models.binding import BoundModel

_MIN_FEATURE_SD = 1e-6
# The scale of a covariate is at least this fraction of its range, so that a rare indicator stays moderate.
_MIN_COVARIATE_SCALE = 0.25
# Very small steps sometimes round to 0, so a lower frequency of repeated values is ignored.
_MIN_REPEAT_FREQUENCY = 0.005
_RIDGE_PENALTY_PER_TRIAL = 1e-3
_MIN_RESIDUAL_SD_RATIO = 1e-3


def compute_fixed_arrays(
    layout: NetworkLayout, models: Mapping[str, BoundModel], examples: Sequence[TrainingExample]
) -> dict[str, Array]:
    """Return the float32 arrays of the table above, from the models and an initial sample of `examples`."""
    arrays = _build_structure_arrays(layout, list(models.values()))
    raw_features, causal_count, start_mask = layout.compute_features([e.dataset for e in examples])
    arrays["centre"] = np.nanmean(raw_features, axis=0, dtype=float)
    arrays["spread"] = _compute_feature_scales(raw_features, len(layout.covariates))

    features = np.column_stack([np.ones(len(raw_features)), standardize_features(raw_features, arrays)])
    model_indices = np.concatenate([np.full(e.trial_count, e.model_index) for e in examples])
    paths = np.concatenate([example.latent_paths for example in examples], axis=1)
    series = np.concatenate([example.series_values for example in examples], axis=1)
    arrays["guess"], arrays["unit"] = _fit_ridge_regression(
        features, paths, arrays["has_axis"][model_indices]
    )
    arrays["causal_guess"], arrays["causal_unit"] = _fit_ridge_regression(
        features[:, : causal_count + 1], series, arrays["has_series"][model_indices]
    )

    low, high, _ = arrays["slots"].astype(np.float32)[:, :, None]
    is_repeat = (paths == np.roll(paths, 1, axis=1)) & (low < paths) & (paths < high) & ~start_mask
    frequencies = np.array([is_repeat[:, model_indices == k].mean(axis=1) for k in range(len(models))])
    arrays["stays"] = frequencies > _MIN_REPEAT_FREQUENCY
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def _build_structure_arrays(layout: NetworkLayout, models: Sequence[BoundModel]) -> dict[str, Array]:
    has_axis, has_static, has_series = [], [], []
    for bound in models:
        specs = [AxisSpec.from_latent_path(path) for path in bound.latent_paths.values()]
        series_names = list_path_dependent_series(bound)
        has_axis.append([spec in specs for spec in layout.axes])
        has_static.append([name in bound.priors for name in layout.statics])
        has_series.append([name in series_names for name in layout.series])
    return {
        "slots": np.array([(spec.low, spec.high, spec.is_discrete) for spec in layout.axes]).reshape(-1, 3).T,
        "covariates": np.array(len(layout.covariates)),
        "has_axis": np.array(has_axis),
        "has_static": np.array(has_static),
        "has_series": np.array(has_series),
    }


def _compute_feature_scales(raw_features: Array, covariate_count: int) -> Array:
    sds = np.nanstd(raw_features, axis=0, dtype=float)
    scales = np.where(sds > _MIN_FEATURE_SD, sds, 1)
    covariate_ranges = np.ptp(raw_features[:, :covariate_count], axis=0)
    scales[:covariate_count] = np.maximum(scales[:covariate_count], _MIN_COVARIATE_SCALE * covariate_ranges)
    return scales


def _fit_ridge_regression(features: Array, targets: Array, trial_mask: Array) -> tuple[Array, Array]:
    """Return (feature, target) coefficients and residual SDs, using the trials in each target's mask."""
    coefficients = np.zeros((features.shape[1], len(targets)))
    residual_sds = np.ones(len(targets))
    for k, target in enumerate(targets):
        x, y = features[trial_mask[:, k]], target[trial_mask[:, k]]
        penalties = np.full(x.shape[1], _RIDGE_PENALTY_PER_TRIAL * len(x))
        penalties[0] = 0  # The intercept is not penalized.
        coefficients[:, k] = np.linalg.solve(x.T @ x + np.diag(penalties), x.T @ y)
        residual_sds[k] = max(np.std(y - x @ coefficients[:, k]), _MIN_RESIDUAL_SD_RATIO * np.std(y), 1e-12)
    return coefficients, residual_sds
