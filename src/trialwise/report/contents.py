"""The inputs of a report."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from trialwise.analysis.group import GroupComparison
from trialwise.engines.options import InferenceOptions
from trialwise.models.binding import BoundModel, bind_model
from trialwise.report.population import PopulationSummary
from trialwise.results.record import FitRecord, Provenance

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class SubjectSection:
    """One subject's section of the report.

    Attributes
    ----------
    record : FitRecord
        The record of the subject's most probable model.
    parameters : dict
        For each of that model's static parameters: the mean, the SD, and then the quantiles at `levels`.
    levels : tuple of float
    scales : dict
        The scale of each of `parameters`, if it was stored.
    images : list of (str, bytes)
        The alternative text and WebP data of each figure.
    """

    record: FitRecord
    parameters: dict[str, list[float]]
    levels: tuple[float, ...]
    scales: dict[str, str]
    images: list[tuple[str, bytes]]


@dataclass(frozen=True)
class ModelMethodInfo:
    """One model, as fitted to the first subject. `bound` is None if its user code is not loaded."""

    record: FitRecord
    provenance: Provenance
    options: InferenceOptions
    bound: BoundModel | None

    @cached_property
    def follows_time_scale(self) -> bool:
        """Whether a prior depends on the time scale, as published and user-defined priors do not.

        False if the model is not loaded.
        """
        if (bound := self.bound) is None:
            return False
        rescaled = bind_model(bound.model, bound.trials, 2 * bound.time_scale)
        has_lapse_times = bound.has_lapses and bound.model.observation.timed
        return has_lapse_times or _format_prior_settings(rescaled) != _format_prior_settings(bound)


def _format_prior_settings(bound: BoundModel) -> str:
    return repr((bound.priors, bound.fixed_values, [path.space for path in bound.latent_paths.values()]))


@dataclass(frozen=True)
class ReportContents:
    """The tables and images of a report.

    Attributes
    ----------
    files : list of str
        The names of the data files.
    coding_description : str
        How the columns were interpreted, with one statement per line.
    data_summary, change : DataFrame
        One row per subject: descriptive statistics, and the result of the permutation test.
    evidence, flags, failures : DataFrame
        As the attributes of `Study`.
    group : GroupComparison or None
        None unless there are several models and several subjects.
    population : PopulationSummary or None
        The result of a hierarchical fit.
    effects : DataFrame
        The result of `average_effects`.
    can_change : bool
        Whether any model's parameters can change over time.
    checks : dict of DataFrame
        Each check's table, averaged over subjects.
    plot_check_table : callable
        Plots one (name, table) item of `checks`.
    forecast_title : str
    predictions : DataFrame or None
        Columns subject, model, log_density and pit, with one row per forecast.
    notes : list of str
        The reasons for skipped checks.
    subjects : list of SubjectSection
    methods : list of ModelMethodInfo
    likelihood_keys : frozenset of str
        The distinct values of `FitRecord.scored`.
    occupancy : DataFrame or None
        Each subject's fraction of trials in each hidden state.
    """

    files: list[str]
    coding_description: str
    data_summary: pd.DataFrame
    evidence: pd.DataFrame
    group: GroupComparison | None
    population: PopulationSummary | None
    change: pd.DataFrame
    effects: pd.DataFrame
    can_change: bool
    checks: dict[str, pd.DataFrame]
    plot_check_table: Callable[[str, pd.DataFrame], Figure]
    forecast_title: str
    predictions: pd.DataFrame | None
    flags: pd.DataFrame
    failures: pd.DataFrame
    notes: list[str]
    subjects: list[SubjectSection]
    methods: list[ModelMethodInfo]
    likelihood_keys: frozenset[str] = frozenset()
    occupancy: pd.DataFrame | None = None

    @property
    def contrasts(self) -> pd.DataFrame | None:
        """The contrasts against each condition's first level, or None without contrasts."""
        if (rows := self.checks.get("contrasts")) is None:
            return None
        return rows[rows["reference"] == rows.groupby("condition")["reference"].transform("first")]
