"""`Validation`: the tables, figures and text summary of a simulation study."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise.data.cells import format_values
from trialwise.errors import InputError
from trialwise.validation import recovery
from trialwise.validation.directory import VALIDATION_TABLE_FILES, ValidationDirectory
from trialwise.validation.replication import (
    DATA_QUANTITY,
    PATH_MEAN_QUANTITY,
    SINGLE_TRIAL_QUANTITY,
    TABLE_COLUMNS,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A model counts as recovered if it is selected for this fraction of its own data sets.
MIN_RECOVERY_RATE = 0.8
# A lower bound on the Bonferroni-corrected significance level of the test of model probabilities.
_MIN_SIGNIFICANCE_LEVEL = 0.001
_MAX_LISTED_FAILURES = 5


class Validation:
    """The result of `validate`. In every table, `model` is the simulated model.

    Ranks and model probabilities can be tested only if the true values came from the prior. After a
    simulation at fitted values, `calibration`, `ecdf`, `reliability` and `calibration_error` are empty.

    Attributes
    ----------
    models : list of str
        The names of the models.
    is_from_fits : bool
        Whether the true values were fitted values.
    estimates, paths, evidence : DataFrame
        The rows of each data set, which the other tables summarize.
    failures : DataFrame
        `model, dataset, message`, for each data set without a result.
    """

    def __init__(self, directory: ValidationDirectory) -> None:
        self._directory = directory
        self.models = directory.models
        self.is_from_fits = directory.at_fits
        rows: dict[str, list[Any]] = {name: [] for name in TABLE_COLUMNS}
        missing = []
        for key in directory.iterate_dataset_keys():
            if (result := directory.load_result(key)) is None:
                failure = directory.failures.get(key)
                missing.append((*key, failure.message if failure else "Not finished. Run it again."))
                continue
            for name, dataset_rows in result.items():
                rows[name] += [(*key, *row) for row in dataset_rows]
        self.estimates, self.paths, evidence = (
            pd.DataFrame(rows[name], columns=["model", "dataset", *columns])
            for name, columns in TABLE_COLUMNS.items()
        )
        column_index = list(evidence).index("log_probability")
        scores = evidence.pop("log_probability").to_numpy(dtype=float).reshape(-1, len(self.models))
        with np.errstate(invalid="ignore"):
            probabilities = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        evidence.insert(column_index, "probability", probabilities.ravel())
        self.evidence = evidence
        self.failures = pd.DataFrame(missing, columns=["model", "dataset", "message"])

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> Validation:
        """Load the finished data sets from `folder`, which is the `out` of `validate`."""
        return Validation(ValidationDirectory.from_directory(Path(folder).expanduser()))

    @property
    def _prior_row_slice(self) -> slice:
        return slice(0 if self.is_from_fits else None)

    @cached_property
    def calibration(self) -> pd.DataFrame:
        """`model, parameter, quantity, datasets, mean_rank, p_value, level, calibrated`."""
        return recovery.tabulate_rank_calibration(self.estimates[self._prior_row_slice])

    @cached_property
    def ecdf(self) -> pd.DataFrame:
        """`model, parameter, quantity, rank, ecdf, lower, upper`."""
        return recovery.tabulate_rank_ecdf(
            self.estimates[self._prior_row_slice], self.calibration["level"].max()
        )

    @property
    def calibrated(self) -> bool | None:
        """Whether every quantity's ranks pass the uniformity test; None if the test does not apply."""
        passes = self.calibration["calibrated"]
        if not passes.all():
            return False
        return None if passes.hasnans or passes.empty else True

    @cached_property
    def recovery(self) -> pd.DataFrame:
        """`model, parameter, quantity, datasets, correlation, bias, rmse, coverage, coverage_error`."""
        return recovery.tabulate_parameter_recovery(self.estimates, self.paths)

    @property
    def _compared_models(self) -> list[str]:
        return self.models if len(self.models) > 1 else []

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """`model, chosen, count, share, low, high, mean_probability, share_of_wins`."""
        return recovery.tabulate_confusion(self.evidence, self.models)[: len(self._compared_models) ** 2]

    @cached_property
    def reliability(self) -> pd.DataFrame:
        """`model, low, high, datasets, probability, frequency`: calibration curves of model probabilities."""
        return recovery.tabulate_reliability(self.evidence[self._prior_row_slice], self._compared_models)

    @cached_property
    def calibration_error(self) -> pd.DataFrame:
        """`model, datasets, ece, ece_by_chance, p_value`."""
        return recovery.tabulate_calibration_error(
            self.evidence[self._prior_row_slice], self._compared_models
        )

    def _select_model_rows(self, table: pd.DataFrame, model: str | None) -> pd.DataFrame:
        if model is None and len(self.models) == 1:
            model = self.models[0]
        if model not in self.models:
            raise InputError(f"`model` must be one of {format_values(self.models)}; got {model!r}.")
        rows = table[table["model"] == model]
        if rows.empty:
            raise InputError(
                f"There is nothing to plot: {model!r} has no free parameter or no finished data set."
            )
        return rows

    def plot_calibration(self, model: str | None = None) -> Figure:
        """Plot each quantity's rank ECDF against the uniform distribution, with its confidence band.

        Parameters
        ----------
        model : str, optional
            The simulated model. Required if there are several.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from trialwise.plots.validation import plot_ranks

        if self.is_from_fits:
            raise InputError(
                "Ranks are uniform only for a truth drawn from the prior. Validate without `fits`."
            )
        return plot_ranks(
            self._select_model_rows(self.ecdf, model), self._select_model_rows(self.calibration, model)
        )

    def plot_recovery(self, model: str | None = None) -> Figure:
        """Plot the posterior means and 90% intervals against the true values.

        Parameters
        ----------
        model : str, optional
            The simulated model. Required if there are several.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from trialwise.plots.validation import plot_recovery

        return plot_recovery(
            self._select_model_rows(self.estimates, model), self._select_model_rows(self.recovery, model)
        )

    def plot_confusion(self) -> Figure:
        """Plot the confusion matrix and the calibration curves of the model probabilities."""
        from trialwise.plots.validation import plot_confusion

        if not self.confusion["count"].any():
            raise InputError("Model recovery needs finished data sets of two or more models.")
        return plot_confusion(self.confusion, self.reliability, self.calibration_error)

    def write(self) -> None:
        """Write the tables and figures to the validation's directory."""
        from trialwise.plots.style import encode_png

        directory = self._directory
        store = directory.store
        for name, file_name in VALIDATION_TABLE_FILES.items():
            if len(table := getattr(self, name)):
                store.write_table(file_name, table)
            else:
                store.delete_files([file_name])
        for model in self.recovery["model"].unique():
            store.write_bytes(
                directory.get_figure_path("recovery", model), encode_png(self.plot_recovery(model))
            )
            if not self.is_from_fits:
                figure = self.plot_calibration(model)
                store.write_bytes(directory.get_figure_path("calibration", model), encode_png(figure))
        if self.confusion["count"].any():
            store.write_bytes(directory.get_figure_path("confusion"), encode_png(self.plot_confusion()))

    def __repr__(self) -> str:
        finished_count = len(self.evidence) // len(self.models)
        origin = "fitted values" if self.is_from_fits else "the priors"
        parts = [
            f"{finished_count:,} data sets, simulated from {origin} of {format_values(self.models)}.",
            _format_calibration(self),
            _format_recovery(self.recovery),
            _format_confusion(self.confusion, self.calibration_error),
            _format_failures(self.failures),
        ]
        return "\n\n".join(filter(None, parts))


def _format_table(table: pd.DataFrame) -> str:
    return table.to_string(index=False, float_format="{:.3g}".format, na_rep="-")


def _format_calibration(result: Validation) -> str:
    table = result.calibration
    if result.is_from_fits:
        return "Calibration is not judged, because the true values did not come from the priors."
    if result.calibrated is None:
        if table.empty:
            return ""
        return f"Calibration is not judged: it needs {recovery.MIN_DATASETS} data sets of each model."
    if result.calibrated:
        detectable_error = (result.ecdf["upper"] - result.ecdf["rank"]).max()
        return (
            f"Calibration passes for all {len(table)} quantities. This many data sets would show a posterior "
            f"probability that is off by about {detectable_error:.2f}."
        )
    failed = table[~table["calibrated"].fillna(True)]
    remedy = "try a smaller `accuracy` or another `engine`."
    if (result.evidence["engine"] == "neural").all():
        remedy = "train for longer, or use an exact engine."
        if (failed["quantity"] == DATA_QUANTITY).all():
            remedy += "\nEach parameter passes alone. A network's joint draws fit the data less closely."
    return (
        f"Calibration FAILS for {len(failed)} of {len(table)} quantities. Do not trust their intervals; "
        f"{remedy}\n"
        f"{_format_table(failed.drop(columns=['level', 'calibrated']))}"
    )


def _format_recovery(table: pd.DataFrame) -> str:
    listed = table[~table["quantity"].isin([SINGLE_TRIAL_QUANTITY, PATH_MEAN_QUANTITY, DATA_QUANTITY])]
    listed = listed[["model", "parameter", "quantity", "correlation", "rmse", "coverage"]]
    title = "Parameter recovery (posterior means against the truth; coverage of 90% intervals)"
    return f"{title}\n{_format_table(listed.round({'correlation': 2, 'coverage': 2}))}" if len(listed) else ""


def _format_confusion(confusion: pd.DataFrame, errors: pd.DataFrame) -> str:
    if not confusion["count"].any():
        return ""
    lines = ["Model recovery (how often each model came first on its own data, with a 95% interval)"]
    for model, rows in confusion.dropna(subset="share").groupby("model", sort=False):
        correct = rows[rows["chosen"] == model].iloc[0]
        others = rows[rows["chosen"] != model]
        confused = others.loc[others["count"].idxmax()]
        line = f"  {model}: {correct['share']:.0%} ({correct['low']:.0%} to {correct['high']:.0%})"
        if confused["count"]:
            line += f"; taken for {confused['chosen']} in {confused['share']:.0%}"
        lines.append(line)
    lines.append(_format_recovery_conclusion(confusion[confusion["model"] == confusion["chosen"]]))
    if len(errors):
        values = ", ".join(
            f"{row.model} {row.ece:.3f} ({row.ece_by_chance:.3f})" for row in errors.itertuples()
        )
        lines.append(f"Expected calibration error of model probabilities (and by chance): {values}.")
        level = max(recovery.FALSE_ALARM_RATE / len(errors), _MIN_SIGNIFICANCE_LEVEL)
        miscalibrated = errors[errors["p_value"] <= level]
        if len(miscalibrated):
            lines.append(f"The probabilities of {format_values(miscalibrated['model'])} are NOT calibrated.")
    return "\n".join(lines)


def _format_recovery_conclusion(diagonal: pd.DataFrame) -> str:
    """Compare the intervals on the confusion matrix's `diagonal` with `MIN_RECOVERY_RATE`."""
    threshold = f"{MIN_RECOVERY_RATE:.0%} of the time"
    if (diagonal["low"] >= MIN_RECOVERY_RATE).all():
        return f"This design tells the models apart: each comes first at least {threshold}."
    unrecovered = diagonal[diagonal["high"] < MIN_RECOVERY_RATE]
    if len(unrecovered):
        return (
            f"For a single subject, this design recognises {format_values(unrecovered['model'])} less than "
            f"{threshold}. Use more trials, or compare the models across a group."
        )
    return f"More data sets are needed to say whether each is recognised {threshold}."


def _format_failures(failures: pd.DataFrame) -> str:
    lines = [
        f"  {row.model}, data set {row.dataset}: {row.message}"
        for row in failures.head(_MAX_LISTED_FAILURES).itertuples()
    ]
    return "\n".join([f"Data sets that are left out: {len(failures):,}.", *lines]) if lines else ""
