"""Figures of a Bayesian observer: its beliefs over trials, and its loss and risk within a trial."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trialwise.arrays import Array
from trialwise.errors import InputError
from trialwise.observations import timed_decision
from trialwise.plots.sheet import create_panel_grid, label_panel, shade
from trialwise.plots.style import (
    DPI,
    FONT_SIZE,
    INK,
    MUTED_COLOUR,
    NotebookFigure,
    apply_axes_style,
    colour,
    escape_label,
)
from trialwise.results.record import FitSummary

BELIEF_LABELS = {
    "prediction": "prediction",
    "prediction_error": "prediction error",
    "association": "association\n(log odds)",
    "uncertainty": "uncertainty\n(variance)",
    "log_volatility": "log volatility",
}
MAX_CUES = 6
# The time axis ends at this multiple of the optimal decision time for a prediction error of 1.
TIME_AXIS_FACTOR = 1.4
_TIMED_DECISION_PARAMETERS = {"prediction", "recognition", "time_cost", "sensitivity"}


def find_observer_name(fit: FitSummary) -> str | None:
    """Return the name of the first learner in `fit` that has the output "association", or None."""
    return next((name for name, outputs in fit.learner_series.items() if "association" in outputs), None)


def plot_observer(fit: FitSummary) -> Figure:
    """Plot the posterior mean and 90% band of each belief, and for a timed decision its loss and risk.

    Parameters
    ----------
    fit : FitSummary

    Returns
    -------
    Figure

    Raises
    ------
    InputError
        If the model has no observer.
    """
    observer = find_observer_name(fit)
    if observer is None:
        raise InputError(f"The model {fit.record.model!r} has no observer, and so no beliefs to draw.")
    series_names = fit.learner_series[observer]
    beliefs = [belief for belief in BELIEF_LABELS if belief in series_names]
    is_timed = _TIMED_DECISION_PARAMETERS.issubset(fit.observation_parameter_names)
    figure = NotebookFigure((12 if is_timed else 9, 7.5), DPI, facecolor="white")
    margins = {"top": 0.9, "bottom": 0.07}
    belief_grid = figure.add_gridspec(
        len(beliefs), 1, left=0.09, right=0.65 if is_timed else 0.98, hspace=0.12, **margins
    )
    for row, belief in enumerate(beliefs):
        axes = figure.add_subplot(belief_grid[row])
        _plot_belief(axes, fit, series_names[belief], as_points=belief == "prediction_error")
        _label_axes(axes, "trial", BELIEF_LABELS[belief])
        axes.xaxis.set_visible(row == len(beliefs) - 1)
        if row == 0:
            _plot_stimuli(axes, fit)
    if is_timed:
        decision_grid = figure.add_gridspec(3, 1, left=0.72, right=0.98, hspace=0.5, **margins)
        _plot_loss_and_risk(fit, *(figure.add_subplot(decision_grid[row]) for row in range(3)))
    title = f"Subject {escape_label(fit.record.subject)}, {escape_label(fit.record.model)}"
    figure.text(0.09, 0.96, title, size=FONT_SIZE + 2)
    return figure


def _label_axes(axes: Axes, x_label: str, y_label: str, title: str = "") -> None:
    apply_axes_style(axes)
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.set_xlabel(x_label, size=FONT_SIZE)
    axes.set_ylabel(y_label, size=FONT_SIZE)
    axes.set_title(title, size=FONT_SIZE, loc="left", y=1)


def _plot_belief(axes: Axes, fit: FitSummary, name: str, as_points: bool) -> None:
    trials = fit.trials
    trajectory = fit.trajectories[name]
    low, high = (trajectory.quantiles[fit.levels.index(level)] for level in (0.05, 0.95))
    cues = trials["cue"] if "cue" in trials else np.full(len(trials), "")
    for index, cue in enumerate(np.unique(cues)[:MAX_CUES]):
        mask = cues == cue
        trial = trials["trial"][mask]
        if as_points:
            # A single line broken by NaN renders faster than a collection of segments.
            intervals = np.column_stack([low[mask], high[mask], np.full(len(trial), np.nan)]).ravel()
            axes.plot(trial.repeat(3), intervals, color=colour(index), alpha=0.3, lw=0.8)
        else:
            shade(axes, trial, low[mask], high[mask], colour(index))
        label = f"cue {escape_label(cue, 16)}" if cue else "mean and 90% credible band"
        style = "." if as_points else "-"
        axes.plot(trial, trajectory.mean[mask], style, color=colour(index), lw=1, ms=2, label=label)
    axes.set_xlim(trials["trial"][0] - 0.5, trials["trial"][-1] + 0.5)


def _plot_stimuli(axes: Axes, fit: FitSummary) -> None:
    trials = fit.trials
    if "stimulus" in trials:
        upper_level = escape_label((trials.coding.levels or ("0", "1"))[1], 16)
        label = "stimulus" if upper_level == "1" else f"stimulus (1 = {upper_level})"
        axes.plot(trials["trial"], trials["stimulus"], "|", color=MUTED_COLOUR, ms=4, mew=0.6, label=label)
    axes.legend(
        loc="lower left", bbox_to_anchor=(0, 0.98), ncols=MAX_CUES + 1, frameon=False, fontsize=FONT_SIZE - 1
    )


def _plot_loss_and_risk(fit: FitSummary, loss_axes: Axes, risk_axes: Axes, surface_axes: Axes) -> None:
    """Evaluate both at the posterior medians, for an unambiguous stimulus of category 1."""
    medians = {
        name: fit.trajectories[name].quantiles[fit.levels.index(0.5)]
        for name in fit.observation_parameter_names
    }
    time_cost = np.median(medians["time_cost"])
    sensitivity = np.median(medians["sensitivity"])

    def build_parameters(prediction_error: Array) -> dict[str, Array]:
        return {
            "time_cost": time_cost,
            "sensitivity": sensitivity,
            "prediction": 1 - prediction_error,
            "recognition": np.array(1.0),
        }

    max_optimal_time = float(timed_decision.compute_optimal_time(1.0, build_parameters(np.array(1.0))))
    max_time = max(TIME_AXIS_FACTOR * max_optimal_time, 1 / sensitivity)
    time = np.linspace(0, max_time, 150)
    for choice, style, label in ((1.0, "-", "correct choice"), (0.0, "--", "error")):
        loss = timed_decision.compute_loss(np.array(choice), np.array(1.0), time, time_cost)
        loss_axes.plot(time, loss, style, color=INK, lw=1, label=label)
    loss_axes.legend(frameon=False, fontsize=FONT_SIZE - 1, loc="center right")
    _label_axes(loss_axes, "decision time (s)", "loss (errors)", f"A second costs {time_cost:.2g} errors")

    small_error, large_error = np.quantile(
        np.abs(medians["recognition"] - medians["prediction"]), [0.05, 0.95]
    )
    _plot_risk_curves(risk_axes, time, build_parameters(small_error), "expected stimulus", colour(2))
    _plot_risk_curves(risk_axes, time, build_parameters(large_error), "surprising stimulus", colour(3))
    risk_axes.legend(frameon=False, fontsize=FONT_SIZE - 1, loc="center right")
    _label_axes(
        risk_axes, "decision time (s)", "posterior risk", "Risk of each choice, with the optimal time"
    )

    prediction_errors = np.linspace(0.005, 1, 100)
    risk = timed_decision.compute_posterior_risk(1.0, time, build_parameters(prediction_errors[:, None]))
    optimal_times = timed_decision.compute_optimal_time(1.0, build_parameters(prediction_errors))
    surface_axes.imshow(np.log(risk), "Greys", origin="lower", aspect="auto", extent=(0, max_time, 0, 1))
    surface_axes.plot(optimal_times, prediction_errors, color=colour(1), lw=1.5)
    _label_axes(
        surface_axes, "decision time (s)", "prediction error", "Log risk (darker is higher) and optimal time"
    )


def _plot_risk_curves(
    axes: Axes, time: Array, parameters: dict[str, Array], label: str, line_colour: str
) -> None:
    """Plot the risk of choices 1 (solid) and 0 (dashed), and mark the minimum of choice 1."""
    optimal_time = timed_decision.compute_optimal_time(1.0, parameters)
    correct_risk = timed_decision.compute_posterior_risk(1.0, time, parameters)
    error_risk = timed_decision.compute_posterior_risk(0.0, time, parameters)
    min_risk = timed_decision.compute_posterior_risk(1.0, optimal_time, parameters)
    axes.plot(time, correct_risk, color=line_colour, lw=1.2, label=label)
    axes.plot(time, error_risk, "--", color=line_colour, lw=0.8)
    axes.plot(optimal_time, min_risk, "o", color=line_colour, ms=4)


def plot_cues(estimates: pd.DataFrame) -> Figure:
    """Plot each subject's estimate under the second cue against that under the first, ± 1 posterior SD.

    Parameters
    ----------
    estimates : DataFrame
        Columns model, parameter, subject, cue, estimate, sd and log (whether the scale is logarithmic).

    Returns
    -------
    Figure
        A panel for each model and parameter.
    """
    groups = list(estimates.groupby(["model", "parameter"], sort=False))
    figure, panels = create_panel_grid(len(groups), "Agreement across cues", "One point for each subject")
    for axes, ((model, parameter), rows) in zip(panels, groups, strict=True):
        by_subject = rows.pivot(index="subject", columns="cue", values=["estimate", "sd"])
        means = by_subject["estimate"]
        sds = by_subject["sd"]
        x_cue, y_cue = means.columns[:2]
        axes.errorbar(
            means[x_cue], means[y_cue], sds[y_cue], sds[x_cue], "o", color=colour(0), ms=3, elinewidth=0.5
        )
        centre = means[x_cue].mean()
        axes.axline((centre, centre), slope=1, color=MUTED_COLOUR, lw=0.8)
        prefix = "log " if rows["log"].iloc[0] else ""
        title = f"{escape_label(model, 28)}\n{prefix}{escape_label(parameter, 24)}"
        label_panel(axes, title, f"cue {escape_label(x_cue, 20)}", f"cue {escape_label(y_cue, 20)}")
    return figure
