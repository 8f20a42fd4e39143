"""The result of a check: a tidy table, its average over subjects, and their figure."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise.analysis import forecast_scores
from trialwise.analysis.draw_summaries import GroupMeanAccumulator, QuantityDraws
from trialwise.data.cells import format_values
from trialwise.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHECK_TITLES = {
    "conditions": "Responses by condition",
    "quantile_probability": "Quantile-probability plot",
    "conditional_accuracy": "Conditional accuracy function",
    "delta_plot": "Delta plot",
    "series": "Responses over trials",
    "residuals": "Residual autocorrelation",
    "means": "Parameters by condition",
    "contrasts": "Contrasts between conditions",
    "jumps": "Probability of a jump",
    "events": "Parameters around events",
    "occupancy": "State occupancy",
    "psychometric": "Psychometric curves",
    "change": "Permutation test of change",
}
_MAX_PRINTED_ROWS = 40


def plot_check(kind: str, table: pd.DataFrame, title: str) -> Figure:
    """Plot the `table` of a check. `kind` is a key of `CHECK_TITLES`, or "forecasts"."""
    # Matplotlib is slow to import, and most checks are never plotted.
    from trialwise.plots import comparison, forecasts, predictive, states, trajectory_summaries

    plot_functions: dict[str, Callable[[pd.DataFrame, str], Figure]] = {
        "conditions": predictive.plot_conditions,
        "quantile_probability": predictive.plot_quantile_probability,
        "conditional_accuracy": predictive.plot_conditional_accuracy,
        "delta_plot": predictive.plot_delta_function,
        "series": predictive.plot_series,
        "residuals": predictive.plot_autocorrelation,
        "means": trajectory_summaries.plot_means,
        "contrasts": trajectory_summaries.plot_contrasts,
        "jumps": trajectory_summaries.plot_jumps,
        "events": trajectory_summaries.plot_events,
        "occupancy": states.plot_state_occupancy,
        "psychometric": states.plot_psychometric_curves,
        "change": comparison.plot_change,
        "forecasts": forecasts.plot_forecasts,
    }
    return plot_functions[kind](table, title)


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """The result of a check on a Fit or a Study.

    Attributes
    ----------
    table : DataFrame
        The rows of every subject, with the columns `subject` and `model` first.
    group : DataFrame or None
        The average over subjects, if there are several.
    title : str
        The heading of the printed table and the figure.
    draw : callable
        The function that plots a table under a title.
    """

    table: pd.DataFrame
    group: pd.DataFrame | None
    title: str
    draw: Callable[[pd.DataFrame, str], Figure]

    def plot(self, subject: Any = None) -> Figure:
        """Plot the check.

        Parameters
        ----------
        subject : str or int, optional
            The subject to plot. Default: the average over subjects.

        Returns
        -------
        matplotlib.figure.Figure
        """
        if subject is None and self.group is not None:
            return self._plot_group(self.group)
        rows = self.table if subject is None else self._select_subject_rows(str(subject))
        title = self.title
        if rows["subject"].nunique() == 1:
            title += f": subject {rows['subject'].iloc[0]}"
            if rows["model"].nunique() == 1:
                title += f", {rows['model'].iloc[0]}"
        return self.draw(rows, title)

    def _plot_group(self, group: pd.DataFrame) -> Figure:
        return self.draw(group, f"{self.title}: mean of {self.table['subject'].nunique():,} subjects")

    def _select_subject_rows(self, subject: str) -> pd.DataFrame:
        rows = self.table[self.table["subject"] == subject]
        if rows.empty:
            subjects = format_values(self.table["subject"].unique())
            raise InputError(f"There is no subject {subject!r}. Choose `subject` from {subjects}.")
        return rows

    def __repr__(self) -> str:
        table = self.table if self.group is None else self.group
        title = self.title if self.group is None else f"{self.title}, over subjects"
        text = table.to_string(index=False, max_rows=_MAX_PRINTED_ROWS, float_format="{:.3f}".format)
        return f"{title}\n{text}"


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Check):
    """Out-of-sample forecasts. `table` has the rows of predictions.csv, and `group` the mean `scores`."""

    @cached_property
    def scores(self) -> pd.DataFrame:
        """For each subject and model: the mean log density, and the coverage of 50% and 90% intervals."""
        return forecast_scores.compute_subject_scores(self.table)

    @cached_property
    def calibration(self) -> pd.DataFrame:
        """For each model, the number of outcomes in each decile of their forecast distributions."""
        return forecast_scores.compute_pit_histogram(self.table)

    def plot_calibration(self) -> Figure:
        """Plot the histogram in `calibration`, which is flat for calibrated forecasts."""
        from trialwise.plots.forecasts import plot_calibration

        return plot_calibration(self.table, "Calibration of the forecasts")

    def _plot_group(self, group: pd.DataFrame) -> Figure:
        return self.plot_calibration()

    def __repr__(self) -> str:
        table = self.scores if self.group is None else self.group
        return f"{self.title}\n{table.to_string(index=False, float_format='{:.3f}'.format)}"


def aggregate_check_results(
    kind: str,
    results: Iterable[tuple[str, str, QuantityDraws]],
    empty_message: str | None = None,
    prior: bool = False,
) -> Check:
    """Summarize each subject's draws and their average over subjects.

    Parameters
    ----------
    kind : str
        A key of `CHECK_TITLES`.
    results : iterable of (subject, model, QuantityDraws)
        The draws of the checked quantities.
    empty_message : str, optional
        The message of the `InputError` that is raised if no subject has any quantity.
    prior : bool
        Whether the draws were simulated from the priors, which the title then says.
    """
    tables = []
    accumulator = GroupMeanAccumulator()
    for subject, model, draws in results:
        if len(draws.keys):
            tables.append(add_subject_and_model_columns(draws.summarize(), subject, model))
            accumulator.add_subject(draws)
    if not tables:
        raise InputError(empty_message or "There are too few responses for this check. Use fewer conditions.")
    group = accumulator.summarize(np.random.default_rng(0)) if len(tables) > 1 else None
    title = f"{CHECK_TITLES[kind]}, from the priors" if prior else CHECK_TITLES[kind]
    return Check(pd.concat(tables, ignore_index=True), group, title, partial(plot_check, kind))


def add_subject_and_model_columns(table: pd.DataFrame, subject: str, model: str) -> pd.DataFrame:
    """Return `table` with `subject` and `model` as its first columns."""
    return table.assign(subject=subject, model=model)[["subject", "model", *table]]
