"""The criterion of a power analysis, and its tables."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from trialwise.errors import InputError

DEFAULT_INTERVAL = 0.95
# Beyond these, a study's draws cannot resolve the interval's ends.
_INTERVAL_RANGE = (0.5, 0.99)


@dataclass(frozen=True)
class DetectionCriterion:
    """An effect is detected if its Bayes factor exceeds `bayes_factor`, or else if `interval` excludes 0."""

    interval: float
    bayes_factor: float | None

    @staticmethod
    def from_arguments(interval: float | None, bayes_factor: float | None) -> DetectionCriterion:
        """Validate the arguments of `estimate_power`."""
        if interval is not None and bayes_factor is not None:
            raise InputError("`interval` and `bayes_factor` are two criteria of detection. Give one.")
        low, high = _INTERVAL_RANGE
        if interval is not None and not (isinstance(interval, Real) and low <= interval <= high):
            raise InputError(f"`interval` must be a probability from {low} to {high}; got {interval!r}.")
        if bayes_factor is not None and not (isinstance(bayes_factor, Real) and 1 <= bayes_factor < math.inf):
            raise InputError(f"`bayes_factor` must be at least 1, such as 10; got {bayes_factor!r}.")
        return DetectionCriterion(interval or DEFAULT_INTERVAL, bayes_factor)

    def __str__(self) -> str:
        if self.bayes_factor is None:
            return f"the {100 * self.interval:g}% credible interval excludes 0"
        return f"the Bayes factor exceeds {self.bayes_factor:g}"

    def detect_effects(self, studies: pd.DataFrame) -> pd.Series:
        """Return whether each row of power_studies.csv meets the criterion."""
        if self.bayes_factor is None:
            return (studies["p_positive"] - 0.5).abs() > self.interval / 2
        return studies["log_bayes_factor"] > math.log(self.bayes_factor)


def tabulate_power(studies: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of power.csv, from those of power_studies.csv."""
    detections = studies.groupby(["subjects", "trials", "effect"], sort=False)["detected"]
    # Half a detection and half a miss are added, so that the error is above 0 at a power of 0 or 1.
    smoothed = (detections.sum() + 0.5) / (detections.size() + 1)
    errors = np.sqrt(smoothed * (1 - smoothed) / detections.size())
    return pd.DataFrame({"power": detections.mean(), "error": errors}).reset_index()
