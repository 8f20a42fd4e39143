"""One subject's part of the report: the default checks of their best model, and their images."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from trialwise.analysis import conditions, predictive, trajectories
from trialwise.analysis.draw_summaries import QuantityDraws
from trialwise.arrays import Arrays
from trialwise.data.trials import Trials
from trialwise.dynamics.core.expressions import Latents
from trialwise.errors import InputError
from trialwise.models.binding import bind_model
from trialwise.models.model import Model
from trialwise.models.pickling import PickledByValue
from trialwise.results.record import FitSummary, Provenance
from trialwise.seeding import derive_rng
from trialwise.study.check_result import CHECK_TITLES, plot_check
from trialwise.study.checks import (
    DEFAULT_CHECK_DRAWS,
    DEFAULT_LAGS,
    DEFAULT_TRIALS_AFTER_EVENT,
    DEFAULT_TRIALS_BEFORE_EVENT,
    DEFAULT_WINDOW,
)
from trialwise.study.forecast_results import ForecastResults
from trialwise.study.state_tables import build_default_tables, select_state_fit
from trialwise.study.stored_study import StoredStudy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# For all subjects' images. Base64 adds a third, which keeps the page under 20 MB.
TOTAL_IMAGE_BYTE_BUDGET = 11_000_000
# A subject gets as many images as have this many bytes each, and at least one.
MIN_IMAGE_BYTES = 60_000
MAX_SERIES_POINTS = 1000
# A condition is blocked, and its changes are events, if its mean run has this many trials.
MIN_BLOCK_LENGTH = 10
MAX_EVENT_CONDITIONS = 2


class CheckKey(NamedTuple):
    """A key of `CHECK_TITLES` and, for "events", the condition whose changes are the events."""

    kind: str
    condition: str | None = None

    @property
    def label(self) -> str:
        """The check's name in the report."""
        return self.kind if self.condition is None else f"{self.kind} {self.condition}"


@dataclass(frozen=True)
class SubjectCheckTask:
    """The input of `run_subject_checks`.

    Attributes
    ----------
    summaries
        All of the subject's fits.
    best_summary, provenance, model, latents, paths
        The fit of the most probable model. `model` and `latents` are None if that fit is inert.
    trial_stride
        The distance between the points of the moving averages, in trials.
    image_byte_budget
        The total size of the subject's images; 0 for no images.
    predictions
        The subject's rows of predictions.csv, if there are any.
    state_tables
        The occupancy and psychometric curves of the most probable model that has them, by kind of check.
    is_only_subject
        Whether the report's averaged checks are this subject's, so that their section need not repeat them.
    """

    summaries: list[FitSummary]
    best_summary: FitSummary
    provenance: Provenance
    model: PickledByValue[Model] | None
    latents: Latents | None
    paths: Arrays
    trial_stride: int
    image_byte_budget: int
    predictions: pd.DataFrame | None
    state_tables: dict[str, pd.DataFrame]
    is_only_subject: bool


@dataclass(frozen=True)
class SubjectCheckResult:
    """Each check's draws, pairs of a description and a WebP image, and notes on skipped checks."""

    draws: dict[CheckKey, QuantityDraws]
    images: list[tuple[str, bytes]]
    notes: list[str]


def iterate_check_tasks(
    study: StoredStudy, subject_count: int, max_plotted_subjects: int, forecasts: ForecastResults | None
) -> Iterator[SubjectCheckTask]:
    """Yield a task for each of the `subject_count` subjects. The first `max_plotted_subjects` get images."""
    image_byte_budget = TOTAL_IMAGE_BYTE_BUDGET // min(subject_count, max_plotted_subjects)
    trial_stride = 0
    for index, ranked_fits in enumerate(study.rank_fits()):
        best = ranked_fits[0]
        if not trial_stride:  # the subjects share one stride, so that their series can be averaged
            trial_stride = math.ceil(best.summary.trials["trial"][-1] / MAX_SERIES_POINTS)
        fits = study.fits(best.subject)
        draw_count = min(best.draw_count, DEFAULT_CHECK_DRAWS)  # a long series has fewer, which are reused
        predictions = []
        if forecasts:
            predictions = list(ForecastResults(fits.__iter__, forecasts.config).iterate_tables())
        yield SubjectCheckTask(
            summaries=[fit.summary for fit in fits],
            best_summary=best.summary,
            provenance=best.provenance,
            model=None if best.is_inert else PickledByValue(best.model),
            latents=None if best.is_inert else predictive.take_draws(best.latents, draw_count),
            paths={
                name: best.posterior.paths[name][:DEFAULT_CHECK_DRAWS].copy()
                for name in best.summary.observation_parameter_names
            },
            trial_stride=trial_stride,
            image_byte_budget=image_byte_budget if index < max_plotted_subjects else 0,
            predictions=pd.concat(predictions) if predictions else None,
            state_tables=build_default_tables(select_state_fit(ranked_fits)),
            is_only_subject=subject_count == 1,
        )


def run_subject_checks(task: SubjectCheckTask) -> SubjectCheckResult:
    """Run the report's checks for one subject, and render their images."""
    trials = task.best_summary.trials
    model_name = task.best_summary.record.model
    names, notes = conditions.find_usable_conditions(trials)
    notes = [f"A condition is omitted from the checks. {note}" for note in notes]
    draws = {
        CheckKey("means"): trajectories.compute_condition_means(trials, task.paths, None),
        CheckKey("contrasts"): trajectories.compute_condition_contrasts(trials, task.paths, None),
    }
    blocked_names = [name for name in names if _is_blocked_condition(trials, name)]
    for name in blocked_names[:MAX_EVENT_CONDITIONS]:
        draws[CheckKey("events", name)] = trajectories.compute_event_aligned_means(
            trials, task.paths, name, DEFAULT_TRIALS_BEFORE_EVENT, DEFAULT_TRIALS_AFTER_EVENT, relative=True
        )
    if task.model is None or task.latents is None:
        notes.append(
            f"Model {model_name!r} contains user code, so it was not simulated. Supply it with --model."
        )
    else:
        try:
            draws |= _run_predictive_checks(task, task.model.value, task.latents)
        except InputError as error:
            notes.append(f"Model {model_name!r} could not be simulated: {error}")
    images = _render_images(task, draws.get(CheckKey("series"))) if task.image_byte_budget else []
    return SubjectCheckResult(draws, images, notes)


def _is_blocked_condition(trials: Trials, name: str) -> bool:
    change_count = int(np.count_nonzero(np.diff(conditions.encode_condition_levels(trials, name)[0])))
    return 0 < change_count < len(trials) / MIN_BLOCK_LENGTH


def _run_predictive_checks(
    task: SubjectCheckTask, model: Model, latents: Latents
) -> dict[CheckKey, QuantityDraws]:
    record = task.best_summary.record
    bound = bind_model(model, task.best_summary.trials, task.provenance.time_scale)
    simulation_rng = derive_rng(task.provenance.seed, record.subject, record.model, "simulation")
    residual_rng = derive_rng(task.provenance.seed, record.subject, record.model, "residuals")

    def compute_statistics(replicates: predictive.Replicates) -> dict[str, QuantityDraws]:
        statistics = {
            "conditions": replicates.compute_condition_statistics(),
            "series": replicates.compute_moving_averages(
                DEFAULT_WINDOW * task.trial_stride, task.trial_stride
            ),
        }
        with suppress(InputError):  # these two need both times and responses
            statistics["quantile_probability"] = replicates.compute_quantile_probability()
            statistics["conditional_accuracy"] = replicates.compute_conditional_accuracy()
        if "congruent" in bound.trials and "rt" in replicates.measures:
            statistics["delta_plot"] = replicates.compute_delta_function()
        return statistics

    statistics = predictive.simulate_statistics(
        bound, latents, DEFAULT_CHECK_DRAWS, simulation_rng, compute_statistics
    )
    statistics["residuals"] = predictive.compute_residual_autocorrelation(
        bound, latents, DEFAULT_LAGS, residual_rng
    )
    return {CheckKey(kind): statistics[kind] for kind in CHECK_TITLES if kind in statistics}


def _render_images(task: SubjectCheckTask, series: QuantityDraws | None) -> list[tuple[str, bytes]]:
    from trialwise.plots.observer import find_observer_name, plot_observer
    from trialwise.plots.paths import list_varying_series, plot_paths
    from trialwise.report.images import encode_webp

    plot_functions: dict[str, Callable[[], Figure]] = {}
    if any(map(list_varying_series, task.summaries)):
        plot_functions["Each parameter over trials, under each model"] = partial(plot_paths, task.summaries)
    for kind, table in reversed(task.state_tables.items()):
        title = f"{CHECK_TITLES[kind]}: {table['model'].iloc[0]}"
        plot_functions[title] = partial(plot_check, kind, table, title)
    if series is not None and not task.is_only_subject:
        title = f"Responses over trials, with the posterior predictions of {task.best_summary.record.model}"
        plot_functions[title] = partial(plot_check, "series", series.summarize(), title)
    if task.predictions is not None:
        plot_functions["Forecasts"] = partial(
            plot_check, "forecasts", task.predictions, "Forecasts of the last trials"
        )
    if find_observer_name(task.best_summary):
        plot_functions["The observer's beliefs"] = partial(plot_observer, task.best_summary)
    descriptions = list(plot_functions)[: max(task.image_byte_budget // MIN_IMAGE_BYTES, 1)]
    return [
        (description, encode_webp(plot_functions[description](), task.image_byte_budget // len(descriptions)))
        for description in descriptions
    ]
