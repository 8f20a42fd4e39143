"""Detection of datasets outside the training distribution, where a network's output is unreliable."""

from collections.abc import Sequence

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.engines.neural.layout import NetworkDataset, NetworkLayout, OutcomeEncoding
from trialwise.engines.neural.network import Network
from trialwise.engines.neural.simulator import MAX_SEQUENCE_LENGTH, MIN_SEQUENCE_LENGTH
from trialwise.errors import InputError
from trialwise.results.flags import Flag

# For `compute_ood_score`. About 1% of simulations exceed the first, and none in thousands the second.
OOD_WARNING_THRESHOLD = 2.3
OOD_ERROR_THRESHOLD = 4.5
_PRIOR_TAIL_SCORE = 2.3  # The normal score beyond which 1% of a prior lies.
_MIN_SCORED_TRIAL_COUNT = MIN_SEQUENCE_LENGTH // 2
# The range of channel means is these quantiles over the simulations, without the shortest ones.
_MEAN_RANGE_LEVELS = (0.001, 0.999)
_SHORT_DATASET_FRACTION = 0.25
_MEAN_MARGIN_STANDARD_ERRORS = 2
# A covariate may lie this many training ranges from the middle of the training range.
_MAX_COVARIATE_DISTANCE = 1.5
_COVARIANCE_REGULARIZATION = 0.01  # As a fraction of the mean eigenvalue.
_EXACT_ENGINE_HINT = "fit with an exact engine, or train a network with these data as `design`"


def compute_reference_statistics(network: Network, datasets: Sequence[NetworkDataset]) -> dict[str, Array]:
    """Summarize the training distribution from fresh simulations.

    Returns
    -------
    dict of str to array
        "means" and "covariates" are (2, column) ranges of the channel means and of the covariates. "centre"
        and "whitening" define the Mahalanobis distance of the trunk's summary. "trend" and "scatter" are the
        coefficients and the residual SD of the regression of its logarithm on the number of trials.
    """
    channels = [_encode_observed_outcomes(network.layout, dataset) for dataset in datasets]
    usable = [k for k, rows in enumerate(channels) if len(rows) >= _MIN_SCORED_TRIAL_COUNT]
    trial_counts = np.array([len(channels[k]) for k in usable])
    means = np.array([channels[k].mean(axis=0) for k in usable])
    summaries = np.concatenate([network.encode_datasets([datasets[k]])[1].summary for k in usable])
    summaries = summaries.astype(float)
    covariates = np.concatenate([datasets[k].covariates for k in usable])
    is_long = trial_counts >= np.quantile(trial_counts, _SHORT_DATASET_FRACTION)

    # The covariance is estimated from one half, and the distribution of distances from the held-out half.
    variances, directions = np.linalg.eigh(np.cov(summaries[::2].T))
    statistics = {
        "means": np.quantile(means[is_long], _MEAN_RANGE_LEVELS, axis=0),
        "covariates": np.array([covariates.min(axis=0), covariates.max(axis=0)]),
        "centre": summaries[::2].mean(axis=0),
        "whitening": directions / np.sqrt(variances + _COVARIANCE_REGULARIZATION * variances.mean()),
    }
    log_distances = _compute_log_mahalanobis_distance(statistics, summaries[1::2])
    regressors = _build_length_regressors(trial_counts[1::2])
    statistics["trend"] = np.linalg.lstsq(regressors, log_distances)[0]
    statistics["scatter"] = np.std(log_distances - regressors @ statistics["trend"], keepdims=True)
    return statistics


def _encode_observed_outcomes(layout: NetworkLayout, dataset: NetworkDataset) -> Array:
    channels = layout.encode_outcomes(dataset.outcomes)
    return channels[~np.isnan(channels[:, 0])]


def _compute_log_mahalanobis_distance(statistics: Arrays, summaries: Array) -> Array:
    return np.log(np.linalg.norm((summaries - statistics["centre"]) @ statistics["whitening"], axis=1))


def _build_length_regressors(trial_counts: Array) -> Array:
    """Return an intercept and 1 / sqrt(trial count), because summaries of short datasets vary more."""
    return np.column_stack([np.ones(len(trial_counts)), trial_counts**-0.5])


def validate_training_range(network: Network, dataset: NetworkDataset) -> None:
    """Raise InputError if the length, mean outcomes or covariates lie outside the training range."""
    channels = _encode_observed_outcomes(network.layout, dataset)
    trial_count, scored_count = len(dataset.covariates), len(channels)
    if (
        not MIN_SEQUENCE_LENGTH <= trial_count <= MAX_SEQUENCE_LENGTH
        or scored_count < _MIN_SCORED_TRIAL_COUNT
    ):
        raise InputError(
            f"A network takes {MIN_SEQUENCE_LENGTH} to {MAX_SEQUENCE_LENGTH:,} trials, at least "
            f"{_MIN_SCORED_TRIAL_COUNT} of them scored, and there are {trial_count:,} with {scored_count:,} "
            "scored. Fit with an exact engine, or select trials with `where`."
        )
    first_channel = 0
    for encoding in network.layout.outcomes:
        columns = slice(first_channel, first_channel + encoding.channel_count)
        _validate_levels(encoding, dataset.outcomes[encoding.name])
        _validate_channel_means(
            encoding, channels[:, columns], network.reference_statistics["means"][:, columns]
        )
        first_channel = columns.stop
    _validate_covariates(network, dataset.covariates)


def _validate_levels(encoding: OutcomeEncoding, values: Array) -> None:
    if encoding.kind != "levels":
        return
    unknown_levels = np.setdiff1d(values[~np.isnan(values)], encoding.levels)
    if unknown_levels.size:
        raise InputError(
            f"{encoding.name} is {unknown_levels[0]:g} on some trials, a value that occurred in no training "
            "simulation. Check its coding."
        )


def _validate_channel_means(encoding: OutcomeEncoding, channels: Array, mean_ranges: Array) -> None:
    margin = _MEAN_MARGIN_STANDARD_ERRORS / np.sqrt(len(channels))  # Channels have an SD of about 1.
    for k, (mean, low, high) in enumerate(zip(channels.mean(axis=0), *mean_ranges, strict=True)):
        if not (mean < low - margin or mean > high + margin):
            continue
        if encoding.kind == "levels":
            quantity = f"The fraction of trials whose {encoding.name} is {encoding.indicator_levels[k]:g}"
            condition = "the coding is not reversed"
        else:
            quantity = f"The typical {encoding.name}"
            condition = "the units are right"
        raise InputError(
            f"{quantity} is {encoding.decode_mean(mean):.3g}, and the network was trained on "
            f"{encoding.decode_mean(low):.3g} to {encoding.decode_mean(high):.3g}. "
            f"Check that {condition}. If so, {_EXACT_ENGINE_HINT}."
        )


def _validate_covariates(network: Network, covariates: Array) -> None:
    lows, highs = network.reference_statistics["covariates"]
    for names, column, low, high in zip(network.layout.covariates, covariates.T, lows, highs, strict=True):
        if high > low and np.abs(column - (low + high) / 2).max() > _MAX_COVARIATE_DISTANCE * (high - low):
            raise InputError(
                f"The column {names[0]!r} ranges from {column.min():.3g} to {column.max():.3g}, "
                f"and the network was trained on {low:.3g} to {high:.3g}. "
                f"Check its units. If they are right, {_EXACT_ENGINE_HINT}."
            )


def compute_ood_score(network: Network, dataset: NetworkDataset, summary: Array) -> float:
    """Return the z-score of the (1, feature) summary's log distance, among simulations of that length."""
    statistics = network.reference_statistics
    scored_count = len(_encode_observed_outcomes(network.layout, dataset))
    expected = _build_length_regressors(np.array([scored_count])) @ statistics["trend"]
    actual = _compute_log_mahalanobis_distance(statistics, summary)
    return float(((actual - expected) / statistics["scatter"])[0])


def check_ood_score(score: float) -> list[Flag]:
    """Return a flag above OOD_WARNING_THRESHOLD, and raise InputError above OOD_ERROR_THRESHOLD."""
    detail = f"These data lie {score:.1f} SDs outside the network's training data"
    if score > OOD_ERROR_THRESHOLD:
        raise InputError(
            f"{detail}; the limit is {OOD_ERROR_THRESHOLD}. Check their units and coding. If those are "
            f"right, {_EXACT_ENGINE_HINT}."
        )
    return [Flag("unfamiliar", "", f"{detail}.")] if score > OOD_WARNING_THRESHOLD else []


def check_prior_tails(names: Sequence[str], scores: Array) -> list[Flag]:
    """Flag the static parameters whose (static, draw) normal scores have a mean in the prior's tails."""
    detail = "lies in the outer 1% of its prior. Few training simulations did, so it may be understated."
    return [
        Flag("unfamiliar", name, f"{name} {detail}")
        for name, mean in zip(names, scores.mean(axis=1), strict=True)
        if abs(mean) > _PRIOR_TAIL_SCORE
    ]
