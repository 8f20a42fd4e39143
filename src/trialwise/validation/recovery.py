"""Tables of calibration, parameter recovery and model recovery, from many simulated data sets.

The arguments `estimates`, `paths` and `evidence` have the columns of `replication.TABLE_COLUMNS`, and
`model`, the simulated model. `evidence` also has `dataset` and `probability`.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.validation import ranks
from trialwise.validation.replication import DATA_QUANTITY, INTERVAL_LEVELS

# The probability that a correct engine fails any of one run's checks of ranks.
FALSE_ALARM_RATE = 0.01
# With fewer data sets even a badly wrong engine would pass.
MIN_DATASETS = 20
PROBABILITY_BIN_COUNT = 10
_NULL_SIMULATION_COUNT = 999
_NORMAL_QUANTILE_975 = 1.96
ALL_TRIALS_QUANTITY = "all trials"
_QUANTITY_COLUMNS = ["model", "parameter", "quantity"]


def tabulate_rank_calibration(estimates: pd.DataFrame) -> pd.DataFrame:
    """Test each quantity's ranks for uniformity, at `FALSE_ALARM_RATE` over the number of quantities."""
    groups = estimates.groupby(_QUANTITY_COLUMNS, sort=False)["rank"]
    rows = [
        (*key, len(rank), rank.mean(), ranks.compute_uniformity_p_value(rank.to_numpy()))
        for key, rank in groups
    ]
    table = pd.DataFrame(rows, columns=[*_QUANTITY_COLUMNS, "datasets", "mean_rank", "p_value"])
    table["level"] = FALSE_ALARM_RATE / max(len(table), 1)
    passes = (table["p_value"] >= table["level"]).astype("boolean")
    return table.assign(calibrated=passes.mask(passes & (table["datasets"] < MIN_DATASETS)))


def tabulate_rank_ecdf(estimates: pd.DataFrame, level: float) -> pd.DataFrame:
    """Return each quantity's ECDF of ranks, and the simultaneous band at the significance `level`."""
    rows = []
    for key, rank in estimates.groupby(_QUANTITY_COLUMNS, sort=False)["rank"]:
        fractions = np.array(
            [ranks.compute_ecdf_counts(rank.to_numpy()), *ranks.compute_ecdf_band(len(rank), level)]
        ) / len(rank)
        rows += [(*key, *values) for values in zip(ranks.ECDF_POINTS, *fractions, strict=True)]
    return pd.DataFrame(rows, columns=[*_QUANTITY_COLUMNS, "rank", "ecdf", "lower", "upper"])


def tabulate_parameter_recovery(estimates: pd.DataFrame, paths: pd.DataFrame) -> pd.DataFrame:
    """Compare posterior means with true values: across data sets, and for "all trials" along each path."""
    rows = []
    for key, group in estimates[estimates["quantity"] != DATA_QUANTITY].groupby(
        _QUANTITY_COLUMNS, sort=False
    ):
        truth, mean = group["truth"].to_numpy(), group["mean"].to_numpy()
        varies = len(group) > 2 and np.ptp(truth) > 0 and np.ptp(mean) > 0
        correlation = np.corrcoef(truth, mean)[0, 1] if varies else np.nan
        errors = mean - truth
        coverage = _compute_mean_and_sem(group["rank"].between(*INTERVAL_LEVELS))
        rows.append((*key, len(group), correlation, errors.mean(), _compute_rms(errors), *coverage))
    for key, group in paths.groupby(["model", "parameter"], sort=False):
        correlation = group["correlation"].dropna().median()
        rmse = _compute_rms(group["rmse"].to_numpy())
        coverage = _compute_mean_and_sem(group["coverage"])
        rows.append((*key, ALL_TRIALS_QUANTITY, len(group), correlation, np.nan, rmse, *coverage))
    columns = [*_QUANTITY_COLUMNS, "datasets", "correlation", "bias", "rmse", "coverage", "coverage_error"]
    table = pd.DataFrame(rows, columns=columns)
    order = table.groupby(["model", "parameter"], sort=False).ngroup()
    return table.iloc[np.argsort(order, kind="stable")].reset_index(drop=True)


def _compute_rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _compute_mean_and_sem(values: pd.Series) -> tuple[float, float]:
    return values.mean(), values.astype(float).sem()


def _pivot_model_probabilities(evidence: pd.DataFrame, models: Sequence[str]) -> tuple[Array, Array]:
    """Return each data set's true model as an index, and the (data set, model) probabilities."""
    wide = evidence.pivot(index=["model", "dataset"], columns="fitted", values="probability")
    wide = wide.reindex(columns=models).dropna()
    return pd.Index(models).get_indexer(wide.index.get_level_values("model")), wide.to_numpy(dtype=float)


def tabulate_confusion(evidence: pd.DataFrame, models: Sequence[str]) -> pd.DataFrame:
    """Count how often each model was the most probable on each model's data.

    `low` and `high` are Wilson's 95% interval of `share`. `share_of_wins` is the inverse matrix:
    of the data sets on which `chosen` was the most probable, the fraction that came from `model`.
    """
    true_indices, probabilities = _pivot_model_probabilities(evidence, models)
    count, probability_sum = np.zeros((2, len(models), len(models)))
    np.add.at(count, (true_indices, probabilities.argmax(axis=1)), 1)
    np.add.at(probability_sum, true_indices, probabilities)
    size = count.sum(axis=1, keepdims=True)
    z = _NORMAL_QUANTILE_975
    with np.errstate(invalid="ignore"):
        centre = (count + z**2 / 2) / (size + z**2)
        half_width = z * np.sqrt(count * (size - count) / size + z**2 / 4) / (size + z**2)
        columns = {"count": count.astype(int), "share": count / size}
        columns |= {"low": np.maximum(centre - half_width, 0), "high": np.minimum(centre + half_width, 1)}
        columns |= {"mean_probability": probability_sum / size, "share_of_wins": count / count.sum(axis=0)}
    table = pd.MultiIndex.from_product([models, models]).to_frame(index=False, name=["model", "chosen"])
    return table.assign(**{name: values.ravel() for name, values in columns.items()})


def _bin_probabilities(probability: Array) -> Array:
    return np.minimum(probability * PROBABILITY_BIN_COUNT, PROBABILITY_BIN_COUNT - 1).astype(int)


def tabulate_reliability(evidence: pd.DataFrame, models: Sequence[str]) -> pd.DataFrame:
    """Return calibration curves: for each bin of a model's probability, how often it was the true model."""
    true_indices, probabilities = _pivot_model_probabilities(evidence, models)
    rows = []
    for model_index, model in enumerate(models):
        bins = _bin_probabilities(probabilities[:, model_index])
        for bin_index in np.unique(bins):
            in_bin = bins == bin_index
            low, high = bin_index / PROBABILITY_BIN_COUNT, (bin_index + 1) / PROBABILITY_BIN_COUNT
            frequency = np.mean(true_indices[in_bin] == model_index)
            rows.append(
                (model, low, high, in_bin.sum(), probabilities[in_bin, model_index].mean(), frequency)
            )
    return pd.DataFrame(rows, columns=["model", "low", "high", "datasets", "probability", "frequency"])


def tabulate_calibration_error(evidence: pd.DataFrame, models: Sequence[str]) -> pd.DataFrame:
    """Return the expected calibration error (ECE) of each model's probability.

    Chance alone makes it large when data sets are few. So the true models are also drawn from the
    probabilities themselves, which gives the error's median under perfect calibration, and a p-value.
    """
    true_indices, probabilities = _pivot_model_probabilities(evidence, models)
    rng = np.random.default_rng(0)
    rows = []
    for model_index, model in enumerate(models if len(true_indices) else ()):
        probability = probabilities[:, model_index]
        bins = _bin_probabilities(probability)
        expected = np.bincount(bins, probability, PROBABILITY_BIN_COUNT)
        indicators = [true_indices == model_index] + [
            rng.random(len(true_indices)) < probability for _ in range(_NULL_SIMULATION_COUNT)
        ]
        errors = np.array(
            [
                np.abs(np.bincount(bins[indicator], minlength=PROBABILITY_BIN_COUNT) - expected).sum()
                for indicator in indicators
            ]
        ) / len(true_indices)
        rows.append(
            (model, len(true_indices), errors[0], np.median(errors[1:]), np.mean(errors >= errors[0] - 1e-12))
        )
    return pd.DataFrame(rows, columns=["model", "datasets", "ece", "ece_by_chance", "p_value"])
