"""The result of evaluating a trained network, and its acceptance criteria."""

import os
from dataclasses import dataclass
from typing import Any

import pandas as pd

from trialwise.data.cells import format_values
from trialwise.storage.store import ResultStore

ASSESSMENT_TABLE_FILES = {name: f"{name}.csv" for name in ("recovery", "exact", "confusion", "calibration")}
NOMINAL_COVERAGE = 0.9
# Coverage may deviate by the tolerance plus this many standard errors.
_COVERAGE_TOLERANCE = 0.03
_COVERAGE_STANDARD_ERRORS = 3
# A distance of 0.66 posterior SDs between the means raises the RMSE by a factor of 1.2.
_MAX_RMSE_RATIO = 1.2
_MAX_MEAN_DISTANCE = 0.66
_MAX_CALIBRATION_ERROR = 0.03
_CALIBRATION_SIGNIFICANCE_LEVEL = 0.01
_UNINFORMATIVE_RMSE_RATIO = 0.9  # Relative to the prior SD.


@dataclass(frozen=True, repr=False)
class Assessment:
    """The evaluation of a network on fresh simulations, which `train` returns.

    Attributes
    ----------
    history : dict
        The training's duration, steps, trial count, seed, version and device.
    trials : int
        The number of trials in each simulated dataset.
    recovery : pandas.DataFrame
        For each model and parameter: the `rmse` of the posterior mean, the `prior_sd`, and the `coverage` of
        the 90% interval.
    exact : pandas.DataFrame
        For the datasets that an exact engine fitted within the time budget: both engines' RMSE, and the
        `distance` between their means in exact posterior SDs.
    confusion : pandas.DataFrame
        How often each model was chosen on each model's data.
    calibration : pandas.DataFrame
        The expected calibration error of each model's probability.
    """

    history: dict[str, Any]
    trials: int
    recovery: pd.DataFrame
    exact: pd.DataFrame
    confusion: pd.DataFrame
    calibration: pd.DataFrame

    @property
    def problems(self) -> list[str]:
        """One sentence for each check that failed by more than sampling error explains."""
        recovery, exact, calibration = self.recovery, self.exact, self.calibration
        tolerance = _COVERAGE_TOLERANCE + _COVERAGE_STANDARD_ERRORS * recovery["coverage_error"]
        has_wrong_coverage = (recovery["coverage"] - NOMINAL_COVERAGE).abs() > tolerance
        has_large_rmse = exact["rmse"] > _MAX_RMSE_RATIO * exact["exact_rmse"]
        is_distant = exact["distance"] > _MAX_MEAN_DISTANCE
        has_large_ece = calibration["ece"] > _MAX_CALIBRATION_ERROR
        is_significant = calibration["p_value"] < _CALIBRATION_SIGNIFICANCE_LEVEL
        messages = []
        for row in recovery[has_wrong_coverage].itertuples():
            messages.append(f"90% intervals of {row.parameter} in {row.model} cover {row.coverage:.0%}.")
        for row in exact[has_large_rmse & is_distant].itertuples():
            ratio = row.rmse / row.exact_rmse
            messages.append(
                f"The error of {row.parameter} in {row.model} is {ratio:.2f} times the exact one."
            )
        for row in calibration[has_large_ece & is_significant].itertuples():
            messages.append(f"The probability of {row.model} has a calibration error of {row.ece:.3f}.")
        return messages

    def __repr__(self) -> str:
        history = self.history
        matrix = self.confusion.pivot_table("share", "model", "chosen", sort=False).rename_axis(columns=None)
        tables = {
            f"Recovery, on fresh simulations of {self.trials:,} trials": self.recovery,
            "Beside the exact engine (distance: between the means, in exact posterior SDs)": self.exact,
            "Which model came first, on each model's data": matrix.reset_index(allow_duplicates=True),
            "Calibration of the model probabilities": self.calibration,
        }
        sections = [
            f"Trained for {history['seconds'] / 60:.1f} minutes on {history['trials']:,} trials "
            f"({history['device']})."
        ]
        for title, table in tables.items():
            if len(table):
                sections.append(f"{title}\n{table.to_string(index=False, float_format='{:.3f}'.format)}")
        return "\n\n".join([*sections, self._format_verdict()])

    def _format_verdict(self) -> str:
        lines = ["Verdict: no check failed."]
        if problems := self.problems:
            lines = ["Verdict: train longer. Run it again with more `minutes`.", *problems]
        is_uninformative = self.recovery["rmse"] > _UNINFORMATIVE_RMSE_RATIO * self.recovery["prior_sd"]
        names = [f"{row.parameter} in {row.model}" for row in self.recovery[is_uninformative].itertuples()]
        if names:
            lines.append(
                f"Hardly better than the prior: {format_values(names)}. "
                "Either such data say little about them, or the network needs more `minutes`."
            )
        return "\n  ".join(lines)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write the four tables as CSV files.

        Parameters
        ----------
        out : path
            The output directory.
        """
        store = ResultStore(out, "network")
        store.require_writable(ASSESSMENT_TABLE_FILES.values())
        for attribute, file_name in ASSESSMENT_TABLE_FILES.items():
            store.write_table(file_name, getattr(self, attribute))
