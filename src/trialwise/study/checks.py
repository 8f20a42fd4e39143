"""The checks that a Fit and a Study share. Each returns a table and its figure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from trialwise._arguments import validate_integer
from trialwise.analysis import forecast_scores, predictive, trajectories
from trialwise.analysis.conditions import GroupingColumns
from trialwise.analysis.draw_summaries import QuantityDraws
from trialwise.arrays import Array
from trialwise.data.cells import format_values
from trialwise.errors import InputError, MissingColumnError
from trialwise.execution.workers import TaskRunner
from trialwise.seeding import derive_rng
from trialwise.study.check_result import (
    CHECK_TITLES,
    Check,
    Forecast,
    add_subject_and_model_columns,
    aggregate_check_results,
    plot_check,
)
from trialwise.study.derived_results import DerivedResults
from trialwise.study.forecast_results import ForecastConfig, ForecastResults
from trialwise.study.permutation_results import PermutationTestResults
from trialwise.study.state_tables import (
    build_curve_table,
    compute_occupancy_draws,
    has_hidden_states,
    select_state_fit,
)
from trialwise.study.stored_fit import StoredFit

DEFAULT_CHECK_DRAWS = 200
DEFAULT_WINDOW = 21
DEFAULT_LAGS = 20
DEFAULT_TRIALS_BEFORE_EVENT = 10
DEFAULT_TRIALS_AFTER_EVENT = 20
MIN_CHECK_DRAWS = 10
MAX_CHECK_DRAWS = 100_000
MAX_WINDOW = 100_000
MAX_LAG = 1000  # in trials, for autocorrelations and around events
_MAX_LISTED_PATHS = 30

type ParameterNames = str | Sequence[str] | None


class ModelChecksMixin(ABC):
    """Posterior predictive checks, summaries of the paths, and the test of change.

    The table of a predictive check ends in `observed`, the simulations' `median, q05, q95`, and `p_higher`:
    the fraction of simulations above the data. Times are in seconds.
    """

    @abstractmethod
    def chosen(self, model: str | None = None) -> Iterator[StoredFit]:
        """Yield one fit for each subject: of `model` or, by default, of their most probable model."""

    def rank_fits(self, model: str | None = None) -> Iterator[Sequence[StoredFit]]:
        """Yield each subject's fits by decreasing model probability; with `model`, only that fit."""
        return ([fit] for fit in self.chosen(model))

    def check_conditions(
        self,
        by: GroupingColumns = None,
        *,
        model: str | None = None,
        prior: bool = False,
        draws: int = DEFAULT_CHECK_DRAWS,
    ) -> Check:
        """Compare response time quantiles and accuracy in each condition with simulations.

        Parameters
        ----------
        by : str or sequence of str, optional
            The columns or expressions that define the conditions. Default: the `condition` given to `read`.
        model : str, optional
            The model to check. Default: each subject's most probable model.
        prior : bool
            Whether to simulate from the priors instead of the posterior.
        draws : int
            The number of simulated data sets.

        Returns
        -------
        Check
            One row for each subject, condition level and statistic.
        """
        return self._run_predictive_check(
            "conditions", lambda replicates: replicates.compute_condition_statistics(by), model, prior, draws
        )

    def check_quantile_probability(
        self,
        by: GroupingColumns = None,
        *,
        model: str | None = None,
        prior: bool = False,
        draws: int = DEFAULT_CHECK_DRAWS,
    ) -> Check:
        """Compare the time quantiles and proportions of correct responses and errors with simulations.

        Parameters
        ----------
        by : str or sequence of str, optional
            The columns or expressions that define the conditions. Default: the `condition` given to `read`.
        model : str, optional
            The model to check. Default: each subject's most probable model.
        prior : bool
            Whether to simulate from the priors instead of the posterior.
        draws : int
            The number of simulated data sets.

        Returns
        -------
        Check
            Its figure is a quantile-probability plot.
        """
        return self._run_predictive_check(
            "quantile_probability",
            lambda replicates: replicates.compute_quantile_probability(by),
            model,
            prior,
            draws,
        )

    def check_conditional_accuracy(
        self,
        by: GroupingColumns = None,
        *,
        model: str | None = None,
        prior: bool = False,
        draws: int = DEFAULT_CHECK_DRAWS,
    ) -> Check:
        """Compare accuracy in each quintile of the response times with simulations.

        Parameters
        ----------
        by : str or sequence of str, optional
            The columns or expressions that define the conditions. Default: the `condition` given to `read`.
        model : str, optional
            The model to check. Default: each subject's most probable model.
        prior : bool
            Whether to simulate from the priors instead of the posterior.
        draws : int
            The number of simulated data sets.

        Returns
        -------
        Check
            Its figure is the conditional accuracy function.
        """
        return self._run_predictive_check(
            "conditional_accuracy",
            lambda replicates: replicates.compute_conditional_accuracy(by),
            model,
            prior,
            draws,
        )

    def check_delta_plot(
        self,
        by: GroupingColumns = None,
        *,
        model: str | None = None,
        prior: bool = False,
        draws: int = DEFAULT_CHECK_DRAWS,
    ) -> Check:
        """Compare a condition's effect on each quantile of the correct response times with simulations.

        Parameters
        ----------
        by : str or sequence of str, optional
            The columns or expressions whose levels are compared with their first. Default: incongruent
            minus congruent trials, or else the `condition` given to `read`.
        model : str, optional
            The model to check. Default: each subject's most probable model.
        prior : bool
            Whether to simulate from the priors instead of the posterior.
        draws : int
            The number of simulated data sets.

        Returns
        -------
        Check
            Its figure is a delta plot.
        """
        return self._run_predictive_check(
            "delta_plot",
            lambda replicates: replicates.compute_delta_function(by),
            model,
            prior,
            draws,
            "A delta plot needs a condition with correct responses at two levels. Name one with `by`.",
        )

    def check_series(
        self,
        window: int = DEFAULT_WINDOW,
        *,
        model: str | None = None,
        prior: bool = False,
        draws: int = DEFAULT_CHECK_DRAWS,
    ) -> Check:
        """Compare moving averages of response time and accuracy with simulations.

        Parameters
        ----------
        window : int
            The width of the moving window, in trials.
        model : str, optional
            The model to check. Default: each subject's most probable model.
        prior : bool
            Whether to simulate from the priors instead of the posterior.
        draws : int
            The number of simulated data sets.

        Returns
        -------
        Check
            One row for each subject, statistic and trial.
        """
        window = validate_integer("window", window, 1, MAX_WINDOW)
        return self._run_predictive_check(
            "series", lambda replicates: replicates.compute_moving_averages(window), model, prior, draws
        )

    def check_residuals(self, lags: int = DEFAULT_LAGS, *, model: str | None = None) -> Check:
        """Compute the autocorrelation of the residuals, given joint draws of paths and static parameters.

        Parameters
        ----------
        lags : int
            The largest lag, in trials.
        model : str, optional
            The model to check. Default: each subject's most probable model.

        Returns
        -------
        Check
            Observed and simulated autocorrelations at each lag.
        """
        lags = validate_integer("lags", lags, 1, MAX_LAG)
        return self._run_check(
            "residuals",
            lambda fit: predictive.compute_residual_autocorrelation(
                fit.bound, fit.latents, lags, _derive_fit_rng(fit, "residuals")
            ),
            model,
        )

    def check_change(
        self, *, model: str | None = None, jobs: int | None = None, progress: bool = True
    ) -> Check:
        """Test for change: compare the evidence for the real trial order with that for permuted orders.

        The results are stored with the fits.

        Parameters
        ----------
        model : str, optional
            The model to test. Default: each subject's most probable model that can change over time.
        jobs : int, optional
            The number of processes. Default: one for each core.
        progress : bool
            Whether to show progress on standard error.

        Returns
        -------
        Check
            Its table has the rows of change.csv.
        """
        results = PermutationTestResults(partial(self.rank_fits, model))
        with _create_task_runner(results, jobs, progress) as runner:
            results.compute_missing_results(runner)
        results.raise_or_warn_on_failures()
        return Check(results.build_table(), None, CHECK_TITLES["change"], partial(plot_check, "change"))

    def path_means(
        self, by: GroupingColumns = None, parameters: ParameterNames = None, *, model: str | None = None
    ) -> Check:
        """Compute each parameter's mean over the trials of each condition.

        Parameters
        ----------
        by : str or sequence of str, optional
            The columns or expressions that define the conditions. Default: the `condition` given to `read`.
        parameters : str or sequence of str, optional
            The paths to summarize. Default: the parameters of the observation model.
        model : str, optional
            The model to check. Default: each subject's most probable model.

        Returns
        -------
        Check
            Posterior summaries for each subject, condition level and parameter.
        """
        return self._run_check(
            "means",
            lambda fit: trajectories.compute_condition_means(fit.trials, _select_paths(fit, parameters), by),
            model,
        )

    def path_contrasts(
        self, by: GroupingColumns = None, parameters: ParameterNames = None, *, model: str | None = None
    ) -> Check:
        """Compute the difference in `path_means` for each pair of levels of a condition.

        Parameters
        ----------
        by : str or sequence of str, optional
            The columns or expressions that define the conditions. Default: the `condition` given to `read`.
        parameters : str or sequence of str, optional
            The paths to summarize. Default: the parameters of the observation model.
        model : str, optional
            The model to check. Default: each subject's most probable model.

        Returns
        -------
        Check
            Posterior summaries of the mean at `level` minus the mean at `reference`.
        """
        empty_message = "No subject has two levels of the condition. `by` must vary within subjects."
        return self._run_check(
            "contrasts",
            lambda fit: trajectories.compute_condition_contrasts(
                fit.trials, _select_paths(fit, parameters), by
            ),
            model,
            empty_message,
        )

    def path_events(
        self,
        event: str,
        parameters: ParameterNames = None,
        *,
        before: int = DEFAULT_TRIALS_BEFORE_EVENT,
        after: int = DEFAULT_TRIALS_AFTER_EVENT,
        relative: bool = False,
        model: str | None = None,
    ) -> Check:
        """Align the paths to events, and average over the events.

        Parameters
        ----------
        event : str
            A column, each of whose changes is an event, or an expression that is true at events.
        parameters : str or sequence of str, optional
            The paths to summarize. Default: the parameters of the observation model.
        before, after : int
            The number of trials on each side of an event.
        relative : bool
            Whether to subtract the mean over the trials before each event.
        model : str, optional
            The model to check. Default: each subject's most probable model.

        Returns
        -------
        Check
            Posterior summaries for each subject, parameter and offset from the event.
        """
        before = validate_integer("before", before, 1 if relative else 0, MAX_LAG)
        after = validate_integer("after", after, 0, MAX_LAG)
        empty_message = (
            f"`event={event!r}` marks no event. Give a column that changes, "
            "or an expression that is sometimes true."
        )
        return self._run_check(
            "events",
            lambda fit: trajectories.compute_event_aligned_means(
                fit.trials, _select_paths(fit, parameters), event, before, after, relative
            ),
            model,
            empty_message,
        )

    def path_jumps(
        self, size: float | Mapping[str, float] | None = None, *, model: str | None = None
    ) -> Check:
        """Compute the posterior probability that each latent path jumped on each trial.

        Parameters
        ----------
        size : float or mapping of str to float, optional
            The smallest step that counts as a jump, in the parameter's units; a mapping gives one for each
            parameter. Default: the transition's own jumps or, if it has none, a change of state or a step
            of more than half the SD of the initial distribution.
        model : str, optional
            The model to check. Default: each subject's most probable model.

        Returns
        -------
        Check
            One row for each subject, parameter and trial.
        """
        tables = [
            add_subject_and_model_columns(
                trajectories.compute_jump_table(fit.bound, fit.posterior, size), fit.subject, fit.name
            )
            for fit in self.chosen(model)
            if fit.bound.latent_paths
        ]
        if not tables:
            raise InputError("Only latent paths jump, and this model has none. Choose another `model`.")
        table = pd.concat(tables, ignore_index=True)
        group = table.groupby(["parameter", "trial"], sort=False)["probability"].agg(
            subjects="size", probability="mean"
        )
        return Check(
            table,
            group.reset_index() if len(tables) > 1 else None,
            CHECK_TITLES["jumps"],
            partial(plot_check, "jumps"),
        )

    def state_occupancy(self, by: GroupingColumns = None, *, model: str | None = None) -> Check:
        """Compute the fraction of the scored trials in each hidden state, overall and in each condition.

        Parameters
        ----------
        by : str or sequence of str, optional
            The columns or expressions that define the conditions. Default: the `condition` given to `read`.
        model : str, optional
            The model to check. Default: each subject's most probable model that has hidden states.

        Returns
        -------
        Check
            Posterior summaries for each subject, state and condition level.
        """
        fits = filter(has_hidden_states, map(select_state_fit, self.rank_fits(model)))
        results = ((fit.subject, fit.name, compute_occupancy_draws(fit, by)) for fit in fits)
        with _explain_missing_columns():
            check = aggregate_check_results(
                "occupancy", results, "The model has no hidden states. Choose another `model`."
            )
        group = None if check.group is None else check.group.drop(columns="p_positive")
        return replace(check, table=check.table.drop(columns="p_positive"), group=group)

    def psychometric_curves(self, by: GroupingColumns = None, *, model: str | None = None) -> Check:
        """Compare the proportion of upper responses with simulations, along a column and in each state.

        Parameters
        ----------
        by : str or sequence of str, optional
            The columns or expressions to plot against, such as "s1 - s2". Default: the model's regressors.
        model : str, optional
            The model to check. Default: each subject's most probable model that has hidden states, or else
            their most probable model, which gets one curve.

        Returns
        -------
        Check
            One row for each subject, state, column and level or quantile bin.
        """
        with _explain_missing_columns():
            tables = [build_curve_table(select_state_fit(fits), by) for fits in self.rank_fits(model)]
        table = pd.concat(tables, ignore_index=True)
        if table.empty:
            raise InputError("No level has enough trials for a curve. Name a coarser column with `by`.")
        groups = table.groupby(["state", "column", "level", "response"], sort=False)
        group = groups[["value", "observed", "median"]].mean().assign(subjects=groups.size()).reset_index()
        plot = partial(plot_check, "psychometric")
        return Check(table, group if len(tables) > 1 else None, CHECK_TITLES["psychometric"], plot)

    def _run_forecast(
        self,
        fits: Callable[[], Iterator[StoredFit]],
        config: ForecastConfig,
        *,
        include_file: bool,
        jobs: int | None,
        progress: bool,
    ) -> Forecast:
        forecasts = ForecastResults(fits, config)
        with _create_task_runner(forecasts, jobs, progress) as runner:
            forecasts.compute_missing_results(runner)
        forecasts.raise_or_warn_on_failures()
        table = pd.concat(forecasts.iterate_tables(include_file=include_file), ignore_index=True)
        group = None
        if table["subject"].nunique() > 1:
            group = forecast_scores.compute_group_scores(forecast_scores.compute_subject_scores(table))
        return Forecast(table, group, config.title, partial(plot_check, "forecasts"))

    def _run_predictive_check(
        self,
        kind: str,
        statistic: Callable[[predictive.Replicates], QuantityDraws],
        model: str | None,
        prior: bool,
        draws: int,
        empty_message: str | None = None,
    ) -> Check:
        draws = validate_integer("draws", draws, MIN_CHECK_DRAWS, MAX_CHECK_DRAWS)

        def simulate_fit(fit: StoredFit) -> QuantityDraws:
            latents = None if prior else fit.latents
            bound = replace(fit.bound, trials=fit.trials)  # `by` may name a column that the fit lacks
            return predictive.simulate_statistics(
                bound,
                latents,
                draws,
                _derive_fit_rng(fit, "simulation"),
                lambda batch: {kind: statistic(batch)},
            )[kind]

        return self._run_check(kind, simulate_fit, model, empty_message, prior)

    def _run_check(
        self,
        kind: str,
        compute_draws: Callable[[StoredFit], QuantityDraws],
        model: str | None,
        empty_message: str | None = None,
        prior: bool = False,
    ) -> Check:
        results = ((fit.subject, fit.name, compute_draws(fit)) for fit in self.chosen(model))
        with _explain_missing_columns():
            return aggregate_check_results(kind, results, empty_message, prior)


@contextmanager
def _explain_missing_columns() -> Iterator[None]:
    try:
        yield
    except MissingColumnError as error:
        raise MissingColumnError(
            f"{error} Stored fits hold only the columns that were used. Supply the others with "
            "tw.load(folder, trials=tw.read(...)), or fit with `keep`."
        ) from None


def _derive_fit_rng(fit: StoredFit, purpose: str) -> np.random.Generator:
    return derive_rng(fit.provenance.seed, fit.subject, fit.name, purpose)


def _select_paths(fit: StoredFit, names: ParameterNames) -> dict[str, Array]:
    """Return the (draw, trial) paths with `names` or, by default, those of the observation model."""
    paths = fit.posterior.paths
    if names is None:
        names = fit.summary.observation_parameter_names
    elif isinstance(names, str):
        names = [names]
    if unknown := [name for name in names if name not in paths]:
        raise InputError(
            f"Model {fit.name!r} has no path named {unknown[0]!r}. "
            f"Choose `parameters` from {format_values(paths, _MAX_LISTED_PATHS)}."
        )
    return {name: paths[name] for name in names}


def _create_task_runner(results: DerivedResults, jobs: int | None, progress: bool) -> TaskRunner:
    missing_count = sum(result is None for _, result in results.iterate_results())
    cpu_seconds = results.estimate_cpu_seconds()
    return TaskRunner(jobs, seconds=cpu_seconds, show_progress=progress and missing_count > 1)
