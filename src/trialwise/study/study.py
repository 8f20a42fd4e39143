"""`Study`: several models fitted to several subjects, and `load`."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise.analysis.leave_one_out import LOO_COLUMNS, compute_loo, compute_loo_log_likelihood
from trialwise.data.cells import convert_to_floats, format_values
from trialwise.data.expressions import evaluate_expression
from trialwise.data.read import read
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.execution.workers import TaskRunner
from trialwise.models.resolution import ModelSpecs, resolve_models
from trialwise.report.population import PopulationSummary
from trialwise.storage.store import ResultStore
from trialwise.storage.study_directory import copy_check_results, copy_fits, read_study_directory
from trialwise.study.check_outputs import REPORT_FILE, list_check_outputs, write_check_outputs
from trialwise.study.check_result import Forecast
from trialwise.study.checks import ModelChecksMixin
from trialwise.study.forecast_results import ForecastConfig
from trialwise.study.html_summary import format_study_title, render_study_html
from trialwise.study.outputs import list_outputs, write_outputs
from trialwise.study.prediction import DEFAULT_PREDICTION_DRAWS, predict_trials
from trialwise.study.stored_study import StoredStudy
from trialwise.study.supplied_trials import SuppliedTrials
from trialwise.study.text_summary import format_study_summary

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

# An estimate for one fit, which only decides whether to start a process pool.
_OUTPUT_CPU_SECONDS = 0.2

# Approximate CPU time of checking and plotting one fit. It only decides whether to start a pool.
_REPORT_CPU_SECONDS_PER_FIT = 1.0

# IPython computes a text form beside the HTML, and that of a large study reads many files.
_MAX_FITS_IN_IPYTHON_TEXT = 200


class Study(StoredStudy, ModelChecksMixin):
    """The result of `fit` and `load`. `study[subject, model]` is one Fit, and iteration yields them all.

    The fits stay on disk, so a study of any size takes little memory.

    Attributes
    ----------
    subjects, models : list of str
        The names, in the order of the tables.
    folder : Path
        The directory that contains the fits.
    """

    def __repr__(self) -> str:
        return f"{self.manifest.reading}\n\n{format_study_summary(self)}".lstrip()

    def _repr_html_(self) -> str:
        return render_study_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        is_large = len(self.subjects) * len(self.models) > _MAX_FITS_IN_IPYTHON_TEXT
        printer.text(f"{format_study_title(self)}; print it for a summary." if is_large else repr(self))

    def plot(self, subject: Any, truth: pd.DataFrame | None = None) -> Figure:
        """Plot one subject's parameters over trials, under every model.

        Parameters
        ----------
        subject : str or int
            The subject's ID.
        truth : DataFrame, optional
            A table from `simulate`, whose true values are plotted too.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from trialwise.plots.paths import plot_paths

        # Indexing raises the error for a subject who has no fit.
        fits = self.fits(str(subject)) or [self[subject, self.models[0]]]
        return plot_paths([fit.summary for fit in fits], truth=truth)

    def plot_evidence(self) -> Figure:
        """Plot each subject's model probabilities, and each log evidence relative to their best model's."""
        from trialwise.plots.comparison import plot_evidence

        return plot_evidence(self.evidence, "The models, subject by subject")

    def plot_population(self, model: str | None = None) -> Figure:
        """After pooling: plot the population's effects and correlations, with their 90% intervals.

        Parameters
        ----------
        model : str, optional
            Default: the model with the highest pooled evidence.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from trialwise.plots.forest import plot_forest

        summary = self._summarize_population(model)
        return plot_forest(
            summary.effects, summary.correlations, f"The population under {summary.best_model}"
        )

    def plot_population_trajectories(self) -> Figure:
        """After pooling a formula with s(): plot `population_trajectories`, with their 90% bands."""
        from trialwise.plots.population import plot_population_curves

        self._require_pooling()
        if not (curves := self.manifest.pooling.get("curves")):
            raise InputError("No model has a smooth. Add one with `formulas`, as in 'threshold ~ s(trial)'.")
        return plot_population_curves(curves)

    def estimate_contrast(self, expression: str, model: str | None = None) -> pd.Series:
        """After pooling: summarise the posterior of a function of the rows of `population`.

        Parameters
        ----------
        expression : str
            Arithmetic on the rows' names in backticks, as in "`drift[E=speed]` - `drift[E=neutral]`".
        model : str, optional
            Default: the model with the highest pooled evidence.

        Returns
        -------
        pandas.Series
            `mean`, `sd`, `q05`, `q95` and `p_positive`.
        """
        from trialwise.hierarchical.population_table import summarize_draws

        draws = self._read_population_draws(self._summarize_population(model).best_model).quantities
        values = convert_to_floats(evaluate_expression(draws, expression))
        if not np.isfinite(values).all():
            raise InputError(f"`expression` must give a finite number for every draw; got {expression!r}.")
        return pd.Series(summarize_draws(values), name=expression)

    def to_datatree(self, model: str | None = None) -> xr.DataTree:
        """After pooling: return one model's hierarchy in ArviZ's layout.

        Parameters
        ----------
        model : str, optional
            Default: the model with the highest pooled evidence.

        Returns
        -------
        xarray.DataTree
            The group `posterior` has each row of `population` with the dimensions (chain, draw), and each
            static parameter as "<name>|subject" with (chain, draw, subject). `observed_data` and
            `constant_data` have all subjects' trials.
        """
        from trialwise.study.arviz_export import build_population_datatree

        summary = self._summarize_population(model)
        fits = [self[subject, summary.best_model] for subject in self.manifest.pooling["subjects"]]
        draws = self._read_population_draws(summary.best_model, subjects=True)
        return build_population_datatree(draws, fits, float(summary.ranking["log_evidence"].iloc[0]))

    def _summarize_population(self, model: str | None) -> PopulationSummary:
        evidence = self.population_evidence
        if model is not None:
            if model not in evidence["model"].tolist():
                raise InputError(
                    f"The study pooled no model {model!r}. It has {format_values(evidence['model'])}."
                )
            evidence = evidence[evidence["model"] == model]
        return PopulationSummary(self.population, evidence, self.manifest.pooling)

    def predict(
        self,
        design: Any = None,
        draws: int = DEFAULT_PREDICTION_DRAWS,
        *,
        model: str | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Simulate new trials from each subject's posterior; see `Fit.predict`.

        Parameters
        ----------
        design : Trials, path or DataFrame, optional
            The new trials, with the columns that the model reads. Default: the fitted trials.
            With a column `subject`, each subject gets their own rows, and otherwise all of them.
        draws : int
            The number of simulations, each from one joint draw of the posterior.
        model : str, optional
            Default: each subject's most probable model.
        seed : int

        Returns
        -------
        pandas.DataFrame
            `subject`, `model`, `draw`, `trial`, the design's columns, the outcomes and the parameters.
        """
        return predict_trials(self.chosen(model), self.subjects, design, draws, seed)

    @cached_property
    def loo(self) -> pd.DataFrame:
        """Each fit's leave-one-out score by Pareto-smoothed importance sampling, with its diagnostics.

        The columns are `subject, model, elpd_loo, se, p_loo, pareto_k, unreliable_trials, trials`. `pareto_k`
        is the largest of any trial, and a trial is unreliable above 0.7. A fit without a density is empty.
        """
        rows: list[dict[str, Any]] = []
        for fit in self:
            rows.append({"subject": fit.subject, "model": fit.name})
            if fit.has_density:
                rows[-1] |= compute_loo(compute_loo_log_likelihood(fit.bound, fit.latents, fit.draw_count))
        return pd.DataFrame(rows, columns=["subject", "model", *LOO_COLUMNS])

    def forecast(
        self, trials: int, ahead: int = 1, *, jobs: int | None = None, progress: bool = True
    ) -> Forecast:
        """Forecast each subject's last trials from the earlier ones, under every model.

        The results are stored with the fits, and `save` and `report` then include them.

        Parameters
        ----------
        trials : int
            The number of trials to forecast.
        ahead : int
            Each forecast uses the data up to this many trials earlier.
        jobs : int, optional
            The number of processes. Default: one for each core.
        progress : bool
            Whether to show progress on standard error.

        Returns
        -------
        Forecast
        """
        config = ForecastConfig(trials, ahead)
        result = self._run_forecast(
            self.__iter__, config, include_file=self.has_several_files, jobs=jobs, progress=progress
        )
        config.save_forecast_config(ResultStore(self.folder, "study"))
        return result

    def report(
        self,
        *,
        forecast: int | None = None,
        ahead: int = 1,
        shuffle: bool = True,
        jobs: int | None = None,
        scheduler: Any = None,
        progress: bool = True,
    ) -> Path:
        """Run the checks, and write their tables and report.html in `folder`.

        Parameters
        ----------
        forecast : int, optional
            The number of last trials to forecast. Default: as last requested for this study, if ever.
        ahead : int
            Each forecast uses the data up to this many trials earlier.
        shuffle : bool
            Whether to run the permutation test of change.
        jobs : int, optional
            The number of processes. Default: one for each core.
        scheduler : str or Dask client or cluster, optional
            Run the checks on this cluster.
        progress : bool
            Whether to show progress on standard error.

        Returns
        -------
        Path
            The path of report.html.
        """
        config = ForecastConfig.from_arguments(forecast, ahead)
        cpu_seconds = _REPORT_CPU_SECONDS_PER_FIT * (len(self) if config else len(self.subjects))
        store = ResultStore(self.folder, "study")
        with store.lock(), TaskRunner(jobs, scheduler, seconds=cpu_seconds, show_progress=progress) as runner:
            write_check_outputs(
                self, store, runner, shuffle=shuffle, report=True, forecast_config=config, only_exact=False
            )
        return self.folder / REPORT_FILE

    def save(
        self,
        out: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        pictures: bool = True,
        shuffle: bool = True,
        report: bool = True,
    ) -> None:
        """Write the fits, tables, figures and report, as `trialwise fit` does.

        Parameters
        ----------
        out : path
            The output directory.
        overwrite : bool
            Whether to delete another run's results in `out`. Otherwise they raise `InputError`.
        pictures : bool
            Whether to write a figure for each subject.
        shuffle : bool
            Whether to run the permutation test of change.
        report : bool
            Whether to write report.html.
        """
        store = ResultStore(out, "study")
        outputs = list_outputs(
            store,
            self.subjects,
            len(self.models),
            pool=bool(self.manifest.pooling),
            cues=any(len(record.cues) > 1 for record in self.records.values()),
            pictures=pictures,
        )
        has_forecast = ForecastConfig.load_forecast_config(self.folder) is not None
        outputs += list_check_outputs(shuffle=shuffle, report=report, forecast=has_forecast)
        with store.lock(), TaskRunner(seconds=_OUTPUT_CPU_SECONDS * len(self)) as runner:
            is_same_directory = self.folder.exists() and store.directory.samefile(self.folder)
            if is_same_directory:  # `overwrite` must not delete the pooled fits that are being saved
                store.require_writable(outputs)
            else:
                copy_fits(self.folder, self.manifest, self.records, store, outputs, overwrite=overwrite)
            write_outputs(self, store, runner, pictures=pictures)
            write_check_outputs(self, store, runner, shuffle=shuffle, report=report)
            if not is_same_directory:
                copy_check_results(self.folder, store)


def load(
    folder: str | os.PathLike[str], models: ModelSpecs | None = None, *, trials: Trials | Any = None
) -> Study:
    """Load the study that `fit` or `Study.save` wrote. No code in the files is run.

    Parameters
    ----------
    folder : path
        The study's directory.
    models : optional
        The fitted models that contain user-defined components, under their original names, in any form that
        `fit` takes. Simulation requires them; tables, draws and figures do not.
    trials : optional
        The fitted data, in any form that `fit` takes. Fits store only the columns that were used, and this
        supplies the others to the checks.

    Returns
    -------
    Study

    Raises
    ------
    InputError
        If `folder` contains no fits, or corrupt or incomparable ones.
    """
    directory = Path(folder).expanduser()
    manifest, records = read_study_directory(directory)
    supplied_models = {} if models is None else resolve_models(models)
    if unknown := supplied_models.keys() - set(manifest.models):
        raise InputError(
            f"{directory} has no model named {min(unknown)!r}. It has {format_values(manifest.models)}."
        )
    supplied_trials = None
    if trials is not None:
        supplied_trials = SuppliedTrials(trials if isinstance(trials, Trials) else read(trials))
    return Study(directory, manifest, records, supplied_models, trials=supplied_trials)
