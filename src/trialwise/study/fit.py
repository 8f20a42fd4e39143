"""`Fit`: one model's fit to one subject."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pandas as pd

from trialwise.errors import InputError
from trialwise.models.statement import build_model_statement
from trialwise.notebook_html import Table, render_html
from trialwise.study.check_result import Forecast
from trialwise.study.checks import ModelChecksMixin
from trialwise.study.forecast_results import ForecastConfig
from trialwise.study.prediction import DEFAULT_PREDICTION_DRAWS, predict_trials
from trialwise.study.stored_fit import StoredFit

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


class Fit(StoredFit, ModelChecksMixin):
    """One model's fit to one subject, as `study[subject, model]` returns it.

    Each part is read from the fit's file on first access. Analyses use `bound`, `posterior` and `latents`.

    Attributes
    ----------
    subject, name, engine : str
        The names of the subject, the model and the engine.
    log_evidence, error : float
        The log marginal likelihood and its standard error, in nats. NaN for the neural engine.
    flags : tuple of Flag
        The warnings about this fit.
    """

    def _format_title(self) -> str:
        if self.record.has_evidence:
            evidence = f"log evidence {self.log_evidence:.2f} ± {self.error:.2f}"
        else:
            evidence = "it gives model probabilities, and no evidence"
        return f"Fit of {self.name} to subject {self.subject} by the {self.engine} engine: {evidence}"

    def __repr__(self) -> str:
        lines = [self._format_title()]
        table = self.parameters.drop(columns=["subject", "model"])
        if len(table):
            lines.append(table.to_string(index=False, float_format="{:.3f}".format))
        lines += [f"{flag}: {flag.detail} {flag.remedy}" for flag in self.flags]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        flags = [(str(flag), flag.detail, flag.remedy) for flag in self.flags]
        blocks: list[str | Table] = [
            Table("Posterior of the static parameters", self.parameters.drop(columns=["subject", "model"])),
            Table("Flags", pd.DataFrame(flags, columns=["flag", "detail", "remedy"])),
        ]
        with suppress(InputError):  # a fit that was loaded without its user-defined code has no `bound`
            statement = build_model_statement(self.bound)
            equations = pd.DataFrame([*statement.equations, *statement.priors], columns=["formula", "note"])
            blocks += [Table("Model and priors", equations), " ".join(statement.conventions)]
        return render_html(self._format_title(), blocks)

    def plot(self, parameters: str | list[str] | None = None, truth: pd.DataFrame | None = None) -> Figure:
        """Plot the parameters over trials, with their credible bands.

        Parameters
        ----------
        parameters : str or list of str, optional
            The parameters to plot, one in each panel.
        truth : DataFrame, optional
            A table from `simulate`, whose true values are plotted too.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from trialwise.plots.paths import plot_paths

        return plot_paths([self.summary], [parameters] if isinstance(parameters, str) else parameters, truth)

    def plot_observer(self) -> Figure:
        """Plot an observer's beliefs over trials and, for a timed decision, loss and risk within a trial."""
        from trialwise.plots.observer import plot_observer

        return plot_observer(self.summary)

    def chosen(self, model: str | None = None) -> Iterator[Fit]:
        """Return an iterator over this fit alone. `model` must be None or this fit's `name`."""
        if model not in (None, self.name):
            raise InputError(
                f"`model` must be {self.name!r} for this fit; got {model!r}. Use the study instead."
            )
        return iter([self])

    def forecast(self, trials: int, ahead: int = 1) -> Forecast:
        """Forecast the last trials from the earlier ones. The result is stored with the fit.

        Parameters
        ----------
        trials : int
            The number of trials to forecast.
        ahead : int
            Each forecast uses the data up to this many trials earlier.

        Returns
        -------
        Forecast
        """
        config = ForecastConfig(trials, ahead)
        include_file = len(self.record.files) > 1
        return self._run_forecast(self.chosen, config, include_file=include_file, jobs=1, progress=False)

    def predict(
        self, design: Any = None, draws: int = DEFAULT_PREDICTION_DRAWS, *, seed: int = 0
    ) -> pd.DataFrame:
        """Simulate new trials from the posterior.

        A path has its posterior value at the design's trial numbers, and moves on beyond the fitted trials.

        Parameters
        ----------
        design : Trials, path or DataFrame, optional
            The new trials, with the columns that the model reads. Default: the fitted trials.
        draws : int
            The number of simulations, each from one joint draw of the posterior.
        seed : int

        Returns
        -------
        pandas.DataFrame
            `subject`, `model`, `draw`, `trial`, the design's columns, the outcomes and the parameters.
        """
        return predict_trials([self], [self.subject], design, draws, seed)

    def to_datatree(self) -> xr.DataTree:
        """Return the fit in ArviZ's layout, as one chain in which repeated draws are adjacent.

        Returns
        -------
        xarray.DataTree
            The groups `posterior`, `posterior_predictive`, `observed_data`, `constant_data` and
            `log_likelihood`. The last has shape (chain, draw, scored trial): the joint log density of
            response and time, given the static parameters and the paths. A group is absent if the fit is
            inert, or the model has no sampler or density for it.
        """
        from trialwise.study.arviz_export import build_datatree

        return build_datatree(self)
