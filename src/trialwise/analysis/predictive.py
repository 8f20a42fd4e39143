"""Predictive checks: statistics of the data, beside the same statistics of simulations."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from trialwise.analysis.conditions import GroupingColumns, iterate_condition_masks
from trialwise.analysis.draw_summaries import (
    QuantityDraws,
    compute_nan_mean,
    compute_nan_quantiles,
    divide_or_nan,
)
from trialwise.analysis.measures import (
    BINARY_MEASURES,
    compute_measures,
    compute_observed_measures,
    get_primary_measure_names,
)
from trialwise.arrays import Array, split_draws
from trialwise.data.trials import Trials
from trialwise.dynamics.core.expressions import Latents
from trialwise.errors import InputError
from trialwise.models import simulation
from trialwise.models.binding import BoundModel

QUANTILE_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
QUANTILE_LEVELS_BY_NAME = {f"q{round(100 * level)}": level for level in QUANTILE_LEVELS}
RT_BIN_COUNT = 5
# A response that was given on fewer trials has no quantiles.
MIN_QUANTILE_RESPONSES = 5
# A moving average clips response times to this minimum, in seconds, before taking logarithms.
MIN_RT = 1e-3
RESIDUAL_DRAW_COUNT = 50
RESIDUAL_REPLICATE_COUNT = 8
NULL_SAMPLE_SIZE = 1000


def take_draws(latents: Latents, count: int) -> Latents:
    """Return the first `count` joint draws, cycling if there are fewer."""
    return latents.take_draws(np.arange(count))


def _compute_named_quantiles(values: Array) -> dict[str, Array]:
    return dict(zip(QUANTILE_LEVELS_BY_NAME, compute_nan_quantiles(values, QUANTILE_LEVELS).T, strict=True))


@dataclass(frozen=True, eq=False)
class Replicates:
    """Each measure with shape (1 + draw, trial): the data in row 0, then simulations of the same trials."""

    trials: Trials
    measures: dict[str, Array]

    @staticmethod
    def from_model(
        bound: BoundModel, latents: Latents | None, draw_count: int, rng: np.random.Generator
    ) -> Replicates:
        """Simulate once per joint draw in `latents`, or from the prior if `latents` is None."""
        if latents is None:
            simulated_data = simulation.simulate_from_prior(bound, rng, draw_count)
        else:
            simulated_data = simulation.simulate_responses(
                bound, take_draws(latents, draw_count), rng, draw_count
            )
        simulated = compute_measures(bound, simulated_data.outcomes)
        return Replicates(
            bound.trials,
            {
                name: np.vstack([data, simulated[name]])
                for name, data in compute_observed_measures(bound).items()
            },
        )

    def compute_condition_statistics(self, by: GroupingColumns = None) -> QuantityDraws:
        """Compute, per level of `by`, quantiles of continuous measures and means of binary ones."""

        def iterate_entries() -> Iterator[tuple[tuple, Array]]:
            for condition, level, mask in iterate_condition_masks(self.trials, by):
                for name, values in self.measures.items():
                    if name in BINARY_MEASURES:
                        yield (condition, level, name, "mean"), compute_nan_mean(values[:, mask])
                    else:
                        for statistic, quantiles in _compute_named_quantiles(values[:, mask]).items():
                            yield (condition, level, name, statistic), quantiles

        return QuantityDraws.from_entries(
            ("condition", "level", "measure", "statistic"), iterate_entries()
        ).split_observed()

    def compute_quantile_probability(self, by: GroupingColumns = None) -> QuantityDraws:
        """Compute, per level of `by` and response, the response's proportion and RT quantiles."""
        rts, responses, binary_measure = self._require_rts_and_responses("A quantile-probability plot")
        response_labels = {1: binary_measure, 0: "error" if binary_measure == "correct" else "lower"}

        def iterate_entries() -> Iterator[tuple[tuple, Array]]:
            for condition, level, mask in iterate_condition_masks(self.trials, by):
                for code, response in response_labels.items():
                    is_response = responses[:, mask] == code
                    if is_response[0].sum() < MIN_QUANTILE_RESPONSES:
                        continue
                    key = condition, level, response
                    yield (
                        (*key, "share"),
                        divide_or_nan(is_response.sum(axis=1), np.isfinite(responses[:, mask]).sum(axis=1)),
                    )
                    response_rts = np.where(is_response, rts[:, mask], np.nan)
                    for statistic, quantiles in _compute_named_quantiles(response_rts).items():
                        yield (*key, statistic), quantiles

        return QuantityDraws.from_entries(
            ("condition", "level", "response", "statistic"), iterate_entries()
        ).split_observed()

    def compute_conditional_accuracy(self, by: GroupingColumns = None) -> QuantityDraws:
        """Compute, per level of `by`, the median RT and the accuracy in each RT quantile bin."""
        rts, responses, binary_measure = self._require_rts_and_responses("A conditional-accuracy plot")

        def iterate_entries() -> Iterator[tuple[tuple, Array]]:
            for condition, level, mask in iterate_condition_masks(self.trials, by):
                level_rts = rts[:, mask]
                level_responses = responses[:, mask]
                response_counts = np.isfinite(level_rts).sum(axis=1, keepdims=True)
                if response_counts[0, 0] < RT_BIN_COUNT:
                    continue
                bins = (
                    RT_BIN_COUNT * level_rts.argsort(axis=1).argsort(axis=1) // np.maximum(response_counts, 1)
                )
                medians = compute_nan_quantiles(
                    level_rts, [(index + 0.5) / RT_BIN_COUNT for index in range(RT_BIN_COUNT)]
                )
                for index in range(RT_BIN_COUNT):
                    yield (condition, level, index + 1, "rt"), medians[:, index]
                    yield (
                        (condition, level, index + 1, binary_measure),
                        compute_nan_mean(np.where(bins == index, level_responses, np.nan)),
                    )

        return QuantityDraws.from_entries(
            ("condition", "level", "bin", "measure"), iterate_entries()
        ).split_observed()

    def compute_delta_function(self, by: GroupingColumns = None) -> QuantityDraws:
        """Compute, per quantile of the correct RTs, the difference between two levels and their mean.

        Each level of `by` is compared with the first. By default, incongruent trials are compared with
        congruent ones if the trials have congruency.
        """
        if "rt" not in self.measures:
            raise InputError("A delta plot needs a model of response times. Use check_conditions().")
        rts = np.where(self.measures.get("correct", 1) == 1, self.measures["rt"], np.nan)
        masks: Iterable[tuple[str, str, Array]] = iterate_condition_masks(self.trials, by)
        if by is None and "congruent" in self.trials:
            masks = [
                ("congruency", level, self.trials["congruent"] == code)
                for level, code in (("congruent", 1), ("incongruent", 0))
            ]

        def iterate_entries() -> Iterator[tuple[tuple, Array]]:
            references: dict[str, tuple[str, dict[str, Array]]] = {}
            for condition, level, mask in masks:
                if not mask.any():
                    continue
                quantiles = _compute_named_quantiles(rts[:, mask])
                reference_level, reference = references.setdefault(condition, (level, quantiles))
                if level == reference_level or np.isfinite(rts[0, mask]).sum() < MIN_QUANTILE_RESPONSES:
                    continue
                for statistic, values in quantiles.items():
                    key = condition, f"{level} - {reference_level}", statistic
                    yield (*key, "rt"), (values + reference[statistic]) / 2
                    yield (*key, "delta"), values - reference[statistic]

        return QuantityDraws.from_entries(
            ("condition", "level", "statistic", "measure"), iterate_entries()
        ).split_observed()

    def compute_moving_averages(self, window: int, stride: int = 1) -> QuantityDraws:
        """Compute centred means over `window` trials, at every `stride`-th trial number.

        The mean of response times is geometric, which limits the effect of outliers.
        """
        trial_numbers = self.trials["trial"]
        centres = trial_numbers[trial_numbers % stride == 0]
        start, stop = (np.searchsorted(trial_numbers, centres - window // 2 + shift) for shift in (0, window))

        def sum_windows(values: Array) -> Array:
            sums = np.pad(np.nancumsum(values, axis=1), [(0, 0), (1, 0)])
            return sums[:, stop] - sums[:, start]

        averages = []
        for name, values in self.measures.items():
            scaled = np.log(np.maximum(values, MIN_RT)) if name == "rt" else values
            average = divide_or_nan(sum_windows(scaled), sum_windows(~np.isnan(values)))
            averages.append(np.exp(average) if name == "rt" else average)
        keys = pd.MultiIndex.from_product([list(self.measures), centres], names=["measure", "trial"])
        return QuantityDraws(keys.to_frame(index=False), np.hstack(averages)).split_observed()

    def _require_rts_and_responses(self, check_name: str) -> tuple[Array, Array, str]:
        continuous_measure, binary_measure = get_primary_measure_names(self.measures)
        if continuous_measure != "rt" or binary_measure is None:
            raise InputError(
                f"{check_name} needs a model of both responses and times. Use check_conditions()."
            )
        return self.measures[continuous_measure], self.measures[binary_measure], binary_measure


def simulate_statistics(
    bound: BoundModel,
    latents: Latents | None,
    draw_count: int,
    rng: np.random.Generator,
    compute_statistics: Callable[[Replicates], dict[str, QuantityDraws]],
) -> dict[str, QuantityDraws]:
    """Named statistics of `draw_count` replicates, which are simulated in batches of bounded size."""
    return stack_batches(
        compute_statistics(
            Replicates.from_model(bound, latents and latents.take_draws(indices), len(indices), rng)
        )
        for indices in split_draws(draw_count, len(bound.trials))
    )


def stack_batches(batches: Iterable[dict[str, QuantityDraws]]) -> dict[str, QuantityDraws]:
    """Join the named statistics of several batches of replicates of the same data."""
    batch_list = list(batches)
    return {
        name: replace(draws, values=np.vstack([batch[name].values for batch in batch_list]))
        for name, draws in batch_list[0].items()
    }


def compute_residual_autocorrelation(
    bound: BoundModel, latents: Latents, lags: int, rng: np.random.Generator
) -> QuantityDraws:
    """Compute the residuals' autocorrelation at lags 1 to `lags`, for each joint posterior draw.

    A residual is the outcome's rank among simulations of the same trial. Under a correct model, a joint
    posterior draw is distributed like the true parameters, so its residuals are uncorrelated (Johnson, 2007);
    those of the posterior mean are not. A further simulated data set gives the null distribution.
    """
    batches = [
        _correlate_residuals(bound, latents.take_draws(indices), len(indices), lags, rng)
        for indices in split_draws(RESIDUAL_DRAW_COUNT, len(bound.trials))
    ]
    keys = batches[0][0]
    observed, simulated = np.hstack([correlations for _, correlations in batches])
    table = pd.DataFrame(keys, columns=["measure", "lag"])
    # The null distribution is the same at every lag, so each measure's simulations are pooled over lags.
    null_draws = np.empty((NULL_SAMPLE_SIZE, len(keys)))
    for indices in table.groupby("measure").indices.values():
        null_draws[:, indices] = np.resize(simulated[:, indices].T, len(null_draws))[:, None]
    return QuantityDraws(table, null_draws, np.resize(observed, null_draws.shape))


def _correlate_residuals(
    bound: BoundModel, latents: Latents, draw_count: int, lags: int, rng: np.random.Generator
) -> tuple[list[tuple[str, int]], Array]:
    """Each (measure, lag), and its autocorrelation as (data or simulation, draw, key)."""
    shape = draw_count, len(bound.trials)
    parameters = {
        name: np.broadcast_to(value, shape) for name, value in bound.evaluate_parameters(latents).items()
    }
    inputs = bound.model.observation.inputs(bound.trials)

    def simulate_measures() -> dict[str, Array]:
        return compute_measures(bound, simulation.sample_outcomes(bound, inputs, parameters, latents, rng)[0])

    data = compute_observed_measures(bound)
    null_data = simulate_measures()
    residuals = {name: np.zeros((2, *shape)) for name in data}
    for _ in range(RESIDUAL_REPLICATE_COUNT):
        for name, simulated in simulate_measures().items():
            residuals[name][0] += np.nan_to_num(np.sign(data[name] - simulated))
            residuals[name][1] += np.nan_to_num(np.sign(null_data[name] - simulated))
    # Offsetting each session by more than `lags` excludes pairs of trials from different sessions.
    trial_numbers = bound.trials["trial"] + (lags + 1) * np.cumsum(bound.trials.session_starts())
    keys, columns = [], []
    for name, values in residuals.items():
        is_present = ~np.isnan(np.stack(np.broadcast_arrays(data[name], null_data[name])))
        values = np.where(
            is_present, values - compute_nan_mean(np.where(is_present, values, np.nan))[..., None], 0
        )
        variance = np.maximum(np.square(values).sum(axis=2), 1e-12)
        for lag in range(1, lags + 1):
            _, later, earlier = np.intersect1d(trial_numbers, trial_numbers + lag, True, return_indices=True)
            if len(later):
                keys.append((name, lag))
                columns.append(np.einsum("kdt,kdt->kd", values[..., later], values[..., earlier]) / variance)
    return keys, np.stack(columns, axis=-1) if columns else np.zeros((2, 1, 0))
