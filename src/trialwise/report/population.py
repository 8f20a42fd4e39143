"""The pooled result as the terminal and the report present it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from trialwise.models.notation import format_number
from trialwise.report.effects import MAX_NAMED_EFFECTS, format_estimate

# The log of a Bayes factor of 20, which also decides between one subject's models.
MIN_DECISIVE_LOG_BAYES_FACTOR = math.log(20)
# A decisive log Bayes factor also exceeds this many numerical errors.
MIN_DECISIVE_ERRORS = 2
MAX_LISTED_TERMS = 8
MAX_LISTED_CORRELATIONS = 10
_MAX_NAMED_CORRELATIONS = 3
_VERDICTS = ("Evidence for an effect", "Evidence against an effect", "Inconclusive")
# Larger Bayes factors are written as powers of 10.
_MAX_PLAIN_BAYES_FACTOR = 1000


@dataclass(frozen=True, eq=False)
class PopulationSummary:
    """The tables `population` and `evidence` of a pooled study, and the manifest's `options`.

    The selections of rows are for the model with the highest pooled evidence.
    """

    population: pd.DataFrame
    evidence: pd.DataFrame
    options: dict[str, Any]

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """`evidence` from the best model to the worst, with the column `behind_best`."""
        ranking = self.evidence.sort_values("log_evidence", ascending=False, kind="stable")
        ranking.insert(3, "behind_best", ranking["log_evidence"].max() - ranking["log_evidence"])
        return ranking

    @property
    def best_model(self) -> str:
        return self.ranking["model"].iloc[0]

    @cached_property
    def _rows(self) -> pd.DataFrame:
        return self.population[self.population["model"] == self.best_model]

    def _select_kinds(self, *kinds: str) -> pd.DataFrame:
        return self._rows[self._rows["kind"].isin(kinds)]

    @property
    def terms(self) -> pd.DataFrame:
        return self._select_kinds("term")

    @property
    def effects(self) -> pd.DataFrame:
        """Contrasts, slopes, and the means that are tested against 0."""
        rows = self._select_kinds("mean", "contrast", "slope")
        return rows[(rows["kind"] != "mean") | rows["log_bayes_factor"].notna()]

    @property
    def parameters(self) -> pd.DataFrame:
        """The other means, the SDs between subjects and the roughness of smooths."""
        return self._select_kinds("mean", "spread", "roughness").drop(self.effects.index, errors="ignore")

    @property
    def cells(self) -> pd.DataFrame:
        return self._select_kinds("cell")

    @property
    def correlations(self) -> pd.DataFrame:
        """The `MAX_LISTED_CORRELATIONS` correlations that are most clearly not 0, in that order."""
        rows = self._select_kinds("correlation")
        return rows.loc[(rows["mean"] / rows["sd"]).abs().nlargest(MAX_LISTED_CORRELATIONS).index]

    @property
    def omitted_correlation_count(self) -> int:
        return len(self._select_kinds("correlation")) - len(self.correlations)

    def describe_model_comparison(self) -> str:
        """Name the model with the highest pooled evidence and its lead, or return "" for a single model."""
        if len(self.ranking) < 2:
            return ""
        best, second = self.ranking.iloc[0], self.ranking.iloc[1]
        lead, error = second["behind_best"], math.hypot(best["error"], second["error"])
        text = (
            f"{best['model']} has the highest marginal likelihood for the {best['subjects']:,} subjects "
            f"together. Its log Bayes factor against {second['model']} is {lead:,.1f} (numerical standard "
            f"error {error:.1f})."
        )
        return text if _is_decisive(lead, error) else f"{text} That does not rule out {second['model']}."

    def describe_terms(self) -> str:
        """Sort the terms by whether their Bayes factors decide for an effect, against one, or neither."""
        groups: dict[str, list[str]] = {verdict: [] for verdict in _VERDICTS}
        for_effect, against_effect, inconclusive = _VERDICTS
        terms = self.terms.sort_values("log_bayes_factor", key=abs, ascending=False, kind="stable")
        for name, value, error in terms[
            ["parameter", "log_bayes_factor", "log_bayes_factor_error"]
        ].to_numpy():
            verdict = for_effect if value > 0 else against_effect
            label = f"{name.removeprefix('term(').removesuffix(')')} ({value:z,.1f})"
            groups[verdict if _is_decisive(abs(value), error) else inconclusive].append(label)
        sentences = [f"{verdict}: {_join_labels(labels)}." for verdict, labels in groups.items() if labels]
        if not sentences:
            return ""
        scope = f" under {self.best_model}" if len(self.evidence) > 1 else ""
        return " ".join([*sentences, f"The numbers are natural log Bayes factors{scope}."])

    def describe_effects(self) -> tuple[str, list[str]]:
        """Return an introduction, and a sentence for each effect with the largest |mean / SD|."""
        rows = self.effects.loc[
            (self.effects["mean"] / self.effects["sd"]).abs().nlargest(MAX_NAMED_EFFECTS).index
        ]
        sentences = [f"{row['parameter']}: {format_estimate(row)}." for _, row in rows.iterrows()]
        return "Posterior means in the population, with 90% credible intervals." * bool(sentences), sentences

    def describe_correlations(self) -> str:
        """Name the clearest correlations whose 90% interval excludes 0, or return "" if none is inferred."""
        if (rows := self.correlations).empty:
            return ""
        sentences = [
            f"{row.parameter} is {row.mean:.2f} (90% credible interval {row.q05:.2f} to {row.q95:.2f})."
            for row in rows[(rows["q05"] > 0) | (rows["q95"] < 0)].head(_MAX_NAMED_CORRELATIONS).itertuples()
        ]
        return " ".join(sentences) or "No correlation has a 90% credible interval that excludes 0."

    def describe_flags(self) -> str:
        """Warn of the models whose hierarchical fit is flagged, or return ""."""
        if not (models := self.evidence.loc[self.evidence["flags"] != "", "model"].tolist()):
            return ""
        return (
            f"The pooled result of {', '.join(models)} is flagged inaccurate: differences within twice "
            "its numerical standard errors are inconclusive."
        )

    def describe_method(self) -> str:
        """Describe the hierarchy, for the methods paragraph."""
        sentences = ["Static parameters were pooled over subjects in a hierarchical model."]
        if "correlations" in self.options:  # earlier releases recorded only `between`
            dependence = "correlated" if self.options["correlations"] else "independent"
            sentences.append(
                f"Subjects' deviations were normal on each parameter's link scale, and {dependence}."
            )
            sentences.append(
                "By default, population means and effects had normal priors with the SD of the parameter's "
                "own prior, and SDs between subjects half-normal priors with half that scale."
            )
        if between := self.options["between"]:
            sentences.append(f"Every population mean depended on {', '.join(between)}.")
        for model, formulas in self.options.get("formulas", {}).items():
            sentences += [f"The mixed-model formulas of {model} were {'; '.join(formulas)}."] * bool(formulas)
        if priors := self.options.get("population_priors"):
            listed = "; ".join(f"{prior} for {name}" for name, prior in priors.items())
            sentences.append(f"The population's default priors were replaced by {listed}.")
        if len(self.terms):
            sentences.append(
                "An effect's Bayes factor compared the model with one in which its population mean was 0, "
                "and individual differences were kept."
            )
        return " ".join(sentences)


def format_bayes_factor(log_bayes_factor: float) -> str:
    """Return the Bayes factor whose natural logarithm is `log_bayes_factor`, which is at least 0."""
    if log_bayes_factor < math.log(_MAX_PLAIN_BAYES_FACTOR):
        return format_number(math.exp(log_bayes_factor), 2)
    return f"above 10^{math.floor(log_bayes_factor / math.log(10))}"


def _is_decisive(log_bayes_factor: float, error: float) -> bool:
    return log_bayes_factor >= max(MIN_DECISIVE_LOG_BAYES_FACTOR, MIN_DECISIVE_ERRORS * error)


def _join_labels(labels: list[str]) -> str:
    omitted_count = len(labels) - MAX_LISTED_TERMS
    return "; ".join(labels[:MAX_LISTED_TERMS]) + (f"; and {omitted_count} more" if omitted_count > 0 else "")
