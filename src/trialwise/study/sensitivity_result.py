"""The result of `sensitivity`: its tables, figure and text summary."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from trialwise.data.cells import format_values
from trialwise.errors import InputError
from trialwise.storage.store import ResultStore

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from trialwise.analysis.group import GroupComparison

# A posterior mean that shifts by more posterior SDs than this is reported as dependent on the prior.
LARGE_SHIFT_THRESHOLD = 0.5
_MAX_LISTED_PRIORS = 8
_TABLE_FILES = {name: f"sensitivity_{name}.csv" for name in ("evidence", "ranking", "parameters", "priors")}
_FIGURE_FILE = "sensitivity.png"


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """Evidence and posterior summaries under scaled priors. A `factor` of 1 is the original fit.

    Attributes
    ----------
    evidence : pandas.DataFrame
        `subject, model, factor, log_evidence, error, probability, method`.
    parameters : pandas.DataFrame
        `subject, model, factor, parameter, kind, mean, sd, q05, q95, shift`. `shift` is the change of the
        mean, in SDs of the original posterior; for a path, the root mean square over trials.
    priors : pandas.DataFrame
        `subject, model, factor, parameter, prior, changed`.
    start_prior_names : frozenset of str
        The values of `priors["parameter"]` that are the first value of a latent path.
    """

    evidence: pd.DataFrame
    parameters: pd.DataFrame
    priors: pd.DataFrame
    start_prior_names: frozenset[str] = frozenset()

    @cached_property
    def _comparable_evidence(self) -> pd.DataFrame:
        """The subjects who have every model under every factor, so that factors differ in nothing else."""
        table = self.evidence
        return table[table["probability"].notna().groupby(table["subject"]).transform("all")]

    @cached_property
    def _best_model_index(self) -> pd.Series:
        """The row label of the most probable model, for each subject and factor."""
        return self._comparable_evidence.groupby(["subject", "factor"])["probability"].idxmax()

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """`factor, model, best_for, mean_probability, mean_log_evidence`."""
        table = self._comparable_evidence
        return (
            table.assign(best=table.index.isin(self._best_model_index))
            .groupby(["factor", "model"], sort=False)
            .agg(
                best_for=("best", "sum"),
                mean_probability=("probability", "mean"),
                mean_log_evidence=("log_evidence", "mean"),
            )
            .reset_index()
            .sort_values("factor", kind="stable", ignore_index=True)
        )

    def group(self, factor: float, **options: Any) -> GroupComparison:
        """Compare the models across subjects, under the priors of one factor.

        Parameters
        ----------
        factor : float
            One of the factors in `ranking`.
        **options
            As for `Study.group`.

        Returns
        -------
        GroupComparison
        """
        from trialwise.analysis.group import compare

        has_factor = self._comparable_evidence["factor"] == factor
        if not has_factor.any():
            raise InputError(f"There is no evidence at `factor={factor!r}`. `ranking` lists the factors.")
        return compare(self._comparable_evidence[has_factor], **options)

    def plot(self) -> Figure:
        """Return a figure of the model probabilities and the posterior means against the factor."""
        from trialwise.plots.sensitivity import plot_sensitivity

        return plot_sensitivity(
            self._comparable_evidence, self.parameters, self._describe_changes(), LARGE_SHIFT_THRESHOLD
        )

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write `sensitivity_<table>.csv` and `sensitivity.png` into the directory `out`."""
        from trialwise.plots.style import encode_png

        store = ResultStore(out, "sensitivity")
        store.require_writable([*_TABLE_FILES.values(), _FIGURE_FILE])
        for attribute, file_name in _TABLE_FILES.items():
            store.write_table(file_name, getattr(self, attribute))
        store.write_bytes(_FIGURE_FILE, encode_png(self.plot()))

    def __repr__(self) -> str:
        methods = self.evidence.loc[self.evidence["factor"] != 1, "method"].value_counts()
        method_counts = ", ".join(f"{count} {method}" for method, count in methods.items())
        sections = [self._describe_changes()]
        if self.ranking["model"].nunique() > 1:
            sections.append(self._format_ranking())
        return "\n\n".join([*sections, self._format_large_shifts(), f"Answers: {method_counts}."])

    def _describe_changes(self) -> str:
        changed = self.priors.loc[self.priors["changed"], "parameter"].unique()
        text = f"Changed: the priors of {format_values(changed, _MAX_LISTED_PRIORS)}."
        if self.start_prior_names.intersection(changed):
            return f"{text} Paths' starts changed too, and their bounds did not."
        if self.start_prior_names:
            return f"{text} Paths' starts, landings and bounds did not change."
        return text

    def _format_ranking(self) -> str:
        ranking = self.ranking
        cells = [f"{row.mean_probability:.2f} ({row.best_for})" for row in ranking.itertuples()]
        table = ranking.assign(cell=cells).pivot(index="factor", columns="model", values="cell")
        table = table[ranking["model"].unique()].rename_axis(columns=None).reset_index(allow_duplicates=True)
        best_rows = self._comparable_evidence.loc[self._best_model_index]
        is_sensitive = best_rows.groupby("subject")["model"].nunique() > 1
        return (
            "Mean model probability (and the subjects for whom it is best)\n"
            f"{table.to_string(index=False)}\n"
            f"The best model depends on the priors for {is_sensitive.sum()} of {len(is_sensitive)} subjects."
        )

    def _format_large_shifts(self) -> str:
        shifts = self.parameters.assign(shift=self.parameters["shift"].abs())
        median_shifts = shifts.groupby(["model", "parameter", "factor"], sort=False)["shift"].median()
        max_shifts = median_shifts.groupby(["model", "parameter"], sort=False).max()
        large_shifts = max_shifts[max_shifts > LARGE_SHIFT_THRESHOLD].reset_index()
        heading = f"Means that move by over {LARGE_SHIFT_THRESHOLD} posterior SDs in the median subject:"
        if large_shifts.empty:
            return f"{heading} none."
        lines = [
            f"  {model}: " + ", ".join(f"{row.parameter} ({row.shift:.1f})" for row in rows.itertuples())
            for model, rows in large_shifts.groupby("model", sort=False)
        ]
        return "\n".join([heading, *lines])
