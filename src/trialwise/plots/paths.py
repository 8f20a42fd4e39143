"""One subject's trajectories: a panel for each parameter, with each model's mean and one credible band."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trialwise.arrays import Array
from trialwise.data.cells import format_values
from trialwise.errors import InputError
from trialwise.plots.condition_shading import LEGEND_LABEL_LENGTH, ConditionShading
from trialwise.plots.sheet import add_legend, band, format_axis_label, line
from trialwise.plots.style import (
    BAND_ALPHA,
    DPI,
    FONT_SIZE,
    INK,
    NotebookFigure,
    apply_axes_style,
    colour,
    escape_label,
    get_state_colour,
)
from trialwise.results.posterior import Trajectory
from trialwise.results.record import FitSummary

MAX_PANELS = 8
MAX_CONDITIONS = 4
MAX_LABEL_LENGTH = 22
STATE_ALPHA = 0.7
BACKGROUND_ALPHA = 0.3
DEFAULT_TAIL_PROBABILITY = 0.05
# A condition with shorter runs, on average, would obscure the trajectories as their background.
MIN_BACKGROUND_RUN_LENGTH = 5
# A trajectory longer than this is drawn as points if its mean absolute step exceeds this fraction of its SD.
HIGH_FREQUENCY_TRIAL_COUNT = 100
HIGH_FREQUENCY_STEP_RATIO = 0.4
FULL_SIZE_POINT_COUNT = 2000
# The relative variation that rounding gives a constant's mean.
ROUNDING_TOLERANCE = 1e-6
MIN_COLLINEAR_CORRELATION = 0.9999

# In inches. A fixed layout renders several times faster than one that measures its labels.
FIGURE_WIDTH = 10.0
PANEL_HEIGHT = 1.5
PANEL_GAP = 0.18
STRIP_HEIGHT = 0.22
LEFT_MARGIN = 0.85
RIGHT_MARGIN = 2.2
TOP_MARGIN = 0.45
BOTTOM_MARGIN = 0.5
LEGEND_LINE_HEIGHT = 0.175


def plot_paths(
    fits: Sequence[FitSummary], parameters: Sequence[str] | None = None, truth: pd.DataFrame | None = None
) -> Figure:
    """Plot each model's smoothed means over trials, with the most probable model's credible band.

    Parameters
    ----------
    fits : sequence of FitSummary
        Fits of one subject.
    parameters : sequence of str, optional
        The trajectories to plot. By default, every coefficient that changes, and others up to
        `MAX_PANELS`, with the constants last.
    truth : DataFrame, optional
        Columns subject and trial, and a column of true values for each parameter.

    Returns
    -------
    Figure

    Raises
    ------
    InputError
        If no fit has one of `parameters`.
    """
    trials = fits[0].trials
    subject = fits[0].record.subject
    best_index = int(np.argmax(np.nan_to_num([fit.record.log_probability for fit in fits], nan=-np.inf)))
    best_fit = fits[best_index]
    names = _select_panel_names(best_fit, fits, parameters)
    # Where coefficients switch, one panel holds the probabilities of all states of the most probable model.
    ranked_fits = sorted(fits, key=lambda fit: -fit.record.log_probability)
    state_fit = next((fit for fit in ranked_fits if fit.state_series and fit.coefficient_series), None)
    chains = state_fit.state_series if state_fit and not parameters else {}
    names = list(dict.fromkeys([*chains, *names]))
    shadings = {
        condition: ConditionShading.from_trials(trials, condition)
        for condition in trials.conditions[:MAX_CONDITIONS]
    }
    header_height = TOP_MARGIN + STRIP_HEIGHT * len(shadings)
    tail = _select_tail_probability(best_fit.levels)
    handles = [
        line(_format_model_label(fit, fits), colour(index), lw=1.8 if fit is best_fit else 0.9)
        for index, fit in enumerate(fits)
    ]
    handles.append(band(f"{100 - 200 * tail:.4g}% credible band", colour(best_index)))
    if truth is not None:
        truth = truth[truth["subject"].astype(str) == subject]
        handles.append(line("true value", INK, lw=0.9))
    handles += [handle for shading in shadings.values() for handle in shading.legend_handles]
    legend_line_count = sum(len(str(handle.get_label()).splitlines()) for handle in handles)
    legend_line_count += 2 * sum(map(len, chains.values()))
    panels_height = len(names) * (PANEL_HEIGHT + PANEL_GAP) - PANEL_GAP + BOTTOM_MARGIN
    figure_height = header_height + max(panels_height, (legend_line_count + 1) * LEGEND_LINE_HEIGHT)
    figure = NotebookFigure((FIGURE_WIDTH, figure_height), DPI, facecolor="white")

    def add_axes(top_offset: float, height: float) -> Axes:
        rectangle = (
            LEFT_MARGIN / FIGURE_WIDTH,
            1 - (top_offset + height) / figure_height,
            1 - (LEFT_MARGIN + RIGHT_MARGIN) / FIGURE_WIDTH,
            height / figure_height,
        )
        return figure.add_axes(rectangle, xlim=(trials["trial"][0] - 0.5, trials["trial"][-1] + 0.5))

    for index, (condition, shading) in enumerate(shadings.items()):
        strip = add_axes(TOP_MARGIN + index * STRIP_HEIGHT - 0.05, STRIP_HEIGHT - 0.07)
        strip.set_axis_off()
        shading.draw(strip)
        strip.text(
            1.01,
            0.5,
            escape_label(condition, LEGEND_LABEL_LENGTH),
            size=FONT_SIZE - 1,
            va="center",
            transform=strip.transAxes,
        )
    max_run_count = len(trials) / MIN_BACKGROUND_RUN_LENGTH
    background = next((shading for shading in shadings.values() if len(shading.spans) <= max_run_count), None)
    for row, name in enumerate(names):
        axes = add_axes(header_height + row * (PANEL_HEIGHT + PANEL_GAP), PANEL_HEIGHT)
        if background is not None:
            background.draw(axes, alpha=BACKGROUND_ALPHA)
        if state_fit and name in chains:
            handles += _plot_state_probabilities(axes, state_fit, chains[name])
            _label_axes(axes, f"P({name})", is_last_row=row == len(names) - 1)
            continue
        banded_fit = next(fit for fit in (best_fit, *fits) if name in fit.series_names)
        for index, fit in enumerate(fits):
            if name not in fit.series_names:
                continue
            band_indices = None
            if fit is banded_fit:
                band_indices = [fit.levels.index(tail), fit.levels.index(round(1 - tail, 8))]
            _plot_trajectory(axes, trials["trial"], fit.trajectories[name], colour(index), band_indices)
        if truth is not None and name in truth:
            axes.plot(truth["trial"], truth[name], color=INK, lw=0.9, zorder=4)
        _label_axes(axes, name, is_last_row=row == len(names) - 1)
    title = f"Subject {escape_label(subject, 80)}"
    figure.text(LEFT_MARGIN / FIGURE_WIDTH, 1 - 0.25 / figure_height, title, size=FONT_SIZE + 2)
    anchor = (1 - (RIGHT_MARGIN - 0.05) / FIGURE_WIDTH, 1 - (header_height - 0.05) / figure_height)
    add_legend(figure, handles, loc="upper left", bbox_to_anchor=anchor)
    return figure


def _select_tail_probability(levels: Sequence[float]) -> float:
    """Use the widest interval that the fit stores, if it is wider than the default."""
    return min(levels[0], DEFAULT_TAIL_PROBABILITY) if len(levels) > 3 else DEFAULT_TAIL_PROBABILITY


def _select_panel_names(
    best_fit: FitSummary, fits: Sequence[FitSummary], requested: Sequence[str] | None
) -> list[str]:
    available = list(dict.fromkeys(name for fit in (best_fit, *fits) for name in fit.series_names))
    if requested:
        if unknown := [name for name in requested if name not in available]:
            raise InputError(
                f"There is no path named {unknown[0]!r}. Choose from {format_values(available, 30)}."
            )
        return list(requested)
    parameters = dict.fromkeys(name for fit in (best_fit, *fits) for name in fit.observation_parameter_names)
    best_trajectories = best_fit.trajectories
    best_varying = list_varying_series(best_fit)
    # Components are the other trajectories, such as beliefs and the paths of single conditions.
    components = [
        name
        for name in best_varying
        if name not in parameters and np.isfinite(best_trajectories[name].sd).all()
    ]
    time_varying = {name for fit in fits for name in list_varying_series(fit)}
    coefficients = [
        name for fit in (best_fit, *fits) for name in fit.coefficient_series if name in time_varying
    ]
    if coefficients:
        components = [name for name in components if not _is_state_series(name, best_fit)]
    names = list(dict.fromkeys(coefficients))
    panel_count = max(MAX_PANELS, len(names))
    for name in sorted(parameters, key=lambda name: name not in best_varying):
        if name not in time_varying:
            continue
        # A parameter that alternates with a condition is preceded by its low-frequency components.
        if name in best_trajectories and _is_high_frequency(best_trajectories[name]):
            slow_components = [
                component
                for component in components
                if component in best_fit.component_series[name]
                and not _is_high_frequency(best_trajectories[component])
            ]
            names += slow_components[:MAX_CONDITIONS]
        names.append(name)
    learner_outputs = {name for outputs in best_fit.learner_series.values() for name in outputs.values()}
    for name in components:
        # A learner reports one belief in several forms.
        shown = [best_trajectories[other] for other in names if other in best_varying]
        if name not in learner_outputs or not any(
            _is_collinear(best_trajectories[name], other) for other in shown
        ):
            names.append(name)
    constants = [name for name in best_fit.observation_parameter_names if name in available]
    return list(dict.fromkeys([*names, *constants]))[:panel_count]


def list_varying_series(fit: FitSummary) -> list[str]:
    """Return the trajectories of `fit` whose posterior mean differs between trials."""
    # The probability that a trial was a lapse has no SD, and is no parameter's trajectory.
    trajectories = {name: path for name, path in fit.trajectories.items() if np.isfinite(path.sd).any()}
    means = {name: path.mean[np.isfinite(path.mean)] for name, path in trajectories.items()}
    return [name for name, mean in means.items() if not np.allclose(mean, mean[:1], ROUNDING_TOLERANCE, 0)]


def _is_collinear(first: Trajectory, second: Trajectory) -> bool:
    return bool(abs(pd.Series(first.mean).corr(pd.Series(second.mean))) > MIN_COLLINEAR_CORRELATION)


def _is_state_series(name: str, fit: FitSummary) -> bool:
    return any(name in (chain, *series) for chain, series in fit.state_series.items())


def _plot_state_probabilities(axes: Axes, fit: FitSummary, names: list[str]) -> list[Artist]:
    """Stack the probabilities of the states `names`, and return their legend handles."""
    colours = [get_state_colour(index) for index in range(len(names))]
    probabilities = [fit.trajectories[name].mean for name in names]
    axes.stackplot(fit.trials["trial"], probabilities, colors=colours, lw=0, alpha=STATE_ALPHA)
    axes.set_ylim(0, 1)
    return [
        line(
            escape_label(f"{name}, {fit.record.model}", LEGEND_LABEL_LENGTH, 2),
            state_colour,
            lw=6,
            alpha=STATE_ALPHA,
        )
        for name, state_colour in zip(names, colours, strict=True)
    ]


def _is_high_frequency(trajectory: Trajectory) -> bool:
    """Return whether consecutive trials differ nearly as much as arbitrary pairs do."""
    mean = trajectory.mean[np.isfinite(trajectory.mean)]
    if len(mean) <= HIGH_FREQUENCY_TRIAL_COUNT or np.ptp(mean) == 0:
        return False
    return bool(np.abs(np.diff(mean)).mean() > HIGH_FREQUENCY_STEP_RATIO * mean.std())


def _format_model_label(fit: FitSummary, fits: Sequence[FitSummary]) -> str:
    log_probabilities = np.array([other.record.log_probability for other in fits])
    if len(fits) == 1 or np.isnan(log_probabilities).any():
        return escape_label(fit.record.model, LEGEND_LABEL_LENGTH, 2)
    probability = np.exp(fit.record.log_probability - np.logaddexp.reduce(log_probabilities))
    return escape_label(f"{fit.record.model} ({probability:.0%})", LEGEND_LABEL_LENGTH, 2)


def _plot_trajectory(
    axes: Axes, trial: Array, trajectory: Trajectory, line_colour: str, band_indices: list[int] | None
) -> None:
    """Plot the mean, and the band between the two rows of quantiles at `band_indices`."""
    as_points = _is_high_frequency(trajectory)  # a line would fill the panel
    if band_indices:
        low, high = trajectory.quantiles[band_indices]
        axes.fill_between(
            trial,
            low,
            high,
            step="mid" if as_points else None,
            color=line_colour,
            alpha=BAND_ALPHA,
            lw=0,
            zorder=2,
        )
        (mean_line,) = axes.plot(trial, trajectory.mean, color=line_colour, lw=1.4, zorder=3.5)
    else:
        (mean_line,) = axes.plot(trial, trajectory.mean, color=line_colour, lw=0.8, zorder=3)
    if as_points:
        # Points lie below the other models' lines, and shrink in a long series.
        size = (3.5 if band_indices else 2) * min(max(FULL_SIZE_POINT_COUNT / len(trial), 0.2), 1) ** 0.5
        mean_line.set(ls="", marker=".", ms=size, mew=0, zorder=mean_line.get_zorder() - 0.9)


def _label_axes(axes: Axes, name: str, is_last_row: bool) -> None:
    apply_axes_style(axes)
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.ticklabel_format(axis="y", useOffset=False)
    text = escape_label(format_axis_label(name), MAX_LABEL_LENGTH, 2)
    axes.set_ylabel(text, size=FONT_SIZE)
    axes.yaxis.set_label_coords(-0.07 if "\n" in text else -0.08, 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(8 if is_last_row else 1, integer=True))
    if is_last_row:
        axes.set_xlabel("trial", size=FONT_SIZE)
    else:
        axes.xaxis.set_visible(False)
