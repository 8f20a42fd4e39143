"""Draws of named quantities, their tidy summaries, and their average over subjects."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialwise.arrays import Array

# The approximate total number of Student draws behind an interval of a population mean.
STUDENT_DRAW_COUNT = 4000


def divide_or_nan(total: Array, count: Array) -> Array:
    """Return `total / count`, or NaN where `count` is 0."""
    return np.where(count > 0, total, np.nan) / np.maximum(count, 1)


def compute_nan_mean(values: Array, axis: int = -1) -> Array:
    """Like `np.nanmean`, without its warning for a slice that is all NaN."""
    return divide_or_nan(np.nansum(values, axis=axis), np.count_nonzero(~np.isnan(values), axis=axis))


def compute_nan_quantiles(values: Array, levels: Sequence[float]) -> Array:
    """Return (row, level) quantiles of each row, ignoring NaN. `np.nanquantile` loops in Python."""
    if not values.shape[1]:
        return np.full((len(values), len(levels)), np.nan)
    sorted_values = np.sort(values, axis=1)
    positions = np.maximum(np.count_nonzero(~np.isnan(values), axis=1) - 1, 0)[:, None] * np.array(levels)
    low, high = (
        np.take_along_axis(sorted_values, rounding(positions).astype(int), 1)
        for rounding in (np.floor, np.ceil)
    )
    return low + positions % 1 * (high - low)


@dataclass(frozen=True, eq=False)
class QuantityDraws:
    """Draws of several quantities.

    Attributes
    ----------
    keys : DataFrame
        One row per quantity, which identifies it.
    values : Array, shape (draw, quantity)
        Posterior draws or, in a predictive check, simulated statistics.
    observed : Array, shape (1 or draw, quantity), or None
        In a predictive check, the statistics of the data.
    """

    keys: pd.DataFrame
    values: Array
    observed: Array | None = None

    @staticmethod
    def from_entries(columns: Sequence[str], entries: Iterable[tuple[tuple, Array]]) -> QuantityDraws:
        """Build from (key, draws) pairs, where a key has a value for each of `columns`."""
        entry_list = list(entries)
        values = np.column_stack([draws for _, draws in entry_list]) if entry_list else np.zeros((1, 0))
        return QuantityDraws(pd.DataFrame([key for key, _ in entry_list], columns=list(columns)), values)

    def split_observed(self) -> QuantityDraws:
        """Move the first draw to `observed`, and drop the quantities for which it is NaN."""
        is_observed = ~np.isnan(self.values[0])
        return QuantityDraws(
            self.keys[is_observed].reset_index(drop=True),
            self.values[1:, is_observed],
            self.values[:1, is_observed],
        )

    def summarize(self) -> pd.DataFrame:
        """Return `keys` with the columns median, q05 and q95.

        A predictive check adds observed and p_higher; posterior draws add mean, sd and p_positive.
        """
        values = self.values
        median, low, high = compute_nan_quantiles(values.T, (0.5, 0.05, 0.95)).T
        quantiles = {"median": median, "q05": low, "q95": high}
        exceedance = compute_nan_mean(
            (1 + np.sign(values - (0 if self.observed is None else self.observed))) / 2, 0
        )
        if self.observed is not None:
            return self.keys.assign(
                observed=compute_nan_mean(self.observed, 0), **quantiles, p_higher=exceedance
            )
        mean = compute_nan_mean(values, 0)
        sd = np.sqrt(compute_nan_mean(np.square(values - mean), 0))
        return self.keys.assign(mean=mean, sd=sd, **quantiles, p_positive=exceedance)


class GroupMeanAccumulator:
    """The mean over subjects of each draw, in memory that is independent of the subject count."""

    def __init__(self) -> None:
        self._key_indices: dict[tuple, int] = {}
        self._columns: list[str] = []
        self._is_check = False
        # The count, sum and sum of squares of the values, and the sum of the observed values.
        self._sums = np.zeros((4, 0, 0))
        self._subject_counts = np.zeros(0, dtype=int)

    def add_subject(self, draws: QuantityDraws) -> None:
        """Add one subject's draws, cycled or truncated to the first subject's draw count."""
        self._columns, self._is_check = list(draws.keys), draws.observed is not None
        keys = draws.keys.itertuples(index=False, name=None)
        indices = [self._key_indices.setdefault(key, len(self._key_indices)) for key in keys]
        if not indices:
            return
        draw_count = self._sums.shape[1] or len(draws.values)
        new_key_count = len(self._key_indices) - len(self._subject_counts)
        self._sums = np.pad(self._sums, [(0, 0), (0, draw_count - self._sums.shape[1]), (0, new_key_count)])
        self._subject_counts = np.pad(self._subject_counts, (0, new_key_count))
        values, observed = (
            array[np.arange(draw_count) % len(array)].astype(float)
            for array in (draws.values, np.zeros((1, 1)) if draws.observed is None else draws.observed)
        )
        is_present = ~np.isnan(values + observed)
        for total, term in zip(self._sums, (is_present, values, values**2, observed), strict=True):
            total[:, indices] += np.where(is_present, term, 0)
        self._subject_counts[indices] += 1

    def summarize(self, rng: np.random.Generator) -> pd.DataFrame:
        """Summarize the sample mean of a predictive check, or the population mean of posterior draws.

        Given one joint draw, the population mean has a Student distribution, so its draws include both the
        between-subject and the posterior variance. Its interval is NaN where only one subject has a value.
        """
        keys = pd.DataFrame(list(self._key_indices), columns=self._columns).assign(
            subjects=self._subject_counts
        )
        if not len(keys):
            return keys
        count, total, sum_of_squares, observed = self._sums
        mean = divide_or_nan(total, count)
        if self._is_check:
            return QuantityDraws(keys, mean, divide_or_nan(observed, count)).summarize()
        standard_error = np.sqrt(
            divide_or_nan(np.maximum(sum_of_squares - total * mean, 0), count * (count - 1))
        )
        # Several Student draws per joint draw reduce the Monte Carlo error of the quantiles.
        t_draws = rng.standard_t(
            np.maximum(count - 1, 1), (max(STUDENT_DRAW_COUNT // len(count), 1), *count.shape)
        )
        table = QuantityDraws(keys, (mean + standard_error * t_draws).reshape(-1, len(keys))).summarize()
        sd = np.sqrt(
            compute_nan_mean(standard_error**2, 0)
            + compute_nan_mean(np.square(mean - compute_nan_mean(mean, 0)), 0)
        )
        return table.assign(mean=compute_nan_mean(mean, 0), sd=sd)
