"""The summary of a study, as sentences. A `describe_` function returns "" if its check was not run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialwise.analysis.forecast_scores import compute_group_scores, compute_subject_scores
from trialwise.analysis.group import GroupComparison
from trialwise.analysis.predictive import QUANTILE_LEVELS_BY_NAME
from trialwise.data.cells import format_values
from trialwise.report.contents import ReportContents
from trialwise.report.effects import describe_effects
from trialwise.report.population import PopulationSummary, format_bayes_factor

# The protected exceedance probability at which a model is reported as the most frequent in the population.
MIN_PROTECTED_EXCEEDANCE = 0.95
# Below this Bayes factor, the second-best model is reported as not ruled out.
MIN_DECISIVE_BAYES_FACTOR = 20
# Under a correct model, at most about 10% of the statistics lie outside their 90% interval.
MAX_OUTSIDE_FRACTION = 0.25
_MEASURE_LABELS = {"rt": "response times", "correct": "accuracy", "upper": "choices"}


class Finding(NamedTuple):
    """One entry of the summary: its `topic`, a paragraph of `text`, and a list of `details` under it."""

    topic: str
    text: str
    details: Sequence[str] = ()


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 trial" or "1,200 trials"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_probability(value: float) -> str:
    return "above 0.99" if value > 0.99 else f"{value:.2f}"


def list_model_findings(
    evidence: pd.DataFrame,
    group: GroupComparison | None,
    population: PopulationSummary | None,
    effects: pd.DataFrame,
) -> list[Finding]:
    """Return the findings that need no check. The arguments are as in `ReportContents`."""
    if population:
        findings = [
            Finding("Model comparison", population.describe_model_comparison()),
            Finding("Bayes factors", population.describe_terms()),
            Finding("Largest effects", *population.describe_effects()),
            Finding("Correlations", population.describe_correlations()),
        ]
    else:
        findings = [
            Finding("Model comparison", describe_model_comparison(evidence, group)),
            Finding("Largest effects", *describe_effects(effects, evidence["subject"].nunique())),
        ]
    return [finding for finding in findings if finding.text]


def list_findings(contents: ReportContents) -> list[Finding]:
    """Return the findings of the fits, and of each check that was run."""
    change = describe_change_test(contents.change) + describe_ignored_conditions(contents)
    findings = [
        *list_model_findings(contents.evidence, contents.group, contents.population, contents.effects),
        Finding("Change over trials", change if contents.can_change else ""),
        Finding("Posterior predictive check", describe_misfit(contents.checks)),
        Finding("Out-of-sample forecasts", describe_forecasts(contents.predictions)),
        Finding("Warnings", describe_warnings(contents)),
    ]
    return [finding for finding in findings if finding.text]


def describe_change_test(table: pd.DataFrame) -> str:
    """Summarize the permutation test from the columns subject and changed (NA if untested)."""
    tested = table.dropna(subset="changed")
    if tested.empty:
        return (
            "The permutation test was not run. A higher marginal likelihood than a stationary model's is "
            "not by itself evidence of change."
        )
    changed_count = int(tested["changed"].sum())
    unchanged_subjects = tested.loc[~tested["changed"].astype(bool), "subject"]
    if not changed_count:
        scope = " in any subject" if len(tested) > 1 else ""
        text = f"The permutation test gives no evidence that the parameters changed{scope}."
    else:
        scope = {1: "", 2: " in both subjects"}.get(changed_count, f" in all {changed_count:,} subjects")
        if len(unchanged_subjects):
            scope = f" in {changed_count:,} of {len(tested):,} subjects"
        text = (
            f"The parameters changed{scope}: in a permutation test, the Bayes factor for the observed trial "
            "order against permuted orders exceeds 150."
        )
        if len(unchanged_subjects):
            text += f" There is no evidence of change in {format_values(unchanged_subjects)}."
    if untested_count := len(table) - len(tested):
        text += f" {format_count(untested_count, 'subject')} could not be tested."
    return text


def describe_ignored_conditions(contents: ReportContents) -> str:
    """Name the conditions that a model with change omits: their blocks count as change for that model."""
    changed_fits = contents.change.loc[contents.change["changed"].fillna(False), ["subject", "model"]]
    flags = contents.flags.astype(object).merge(changed_fits.astype(object))
    names = flags.loc[flags["flag"] == "ignored-condition", "about"].unique()
    if not len(names):
        return ""
    return f" The tested model omits {format_values(names)}, so the change may be an effect of the design."


def describe_model_comparison(evidence: pd.DataFrame, group: GroupComparison | None) -> str:
    """Name the most probable model of one subject, or the most frequent model of a `group`."""
    if evidence["model"].nunique() == 1:
        return ""
    ranked = evidence.dropna(subset="probability").sort_values("probability", ascending=False, kind="stable")
    if ranked.empty:
        return "No subject has a fit of every model, so the models cannot be compared."
    if group is not None:
        return _describe_group_comparison(
            group.models, ranked.drop_duplicates("subject")["model"].value_counts()
        )
    # Small probabilities underflow to ties.
    ranked = ranked.sort_values("log_evidence", ascending=False, kind="stable")
    best, second = ranked.iloc[0], ranked.iloc[1]
    text = (
        f"{best['model']} has the highest posterior model probability "
        f"({_format_probability(best['probability'])})."
    )
    if pd.notna(lead := best["log_evidence"] - second["log_evidence"]):
        text += f" Its Bayes factor against {second['model']} is {format_bayes_factor(lead)}."
    if MIN_DECISIVE_BAYES_FACTOR * second["probability"] > best["probability"]:
        text += f" That does not rule out {second['model']} ({second['probability']:.2f})."
    return text


def _describe_group_comparison(models: pd.DataFrame, win_counts: pd.Series) -> str:
    best = models.sort_values("protected_exceedance").iloc[-1]
    exceedance = best["protected_exceedance"]
    total = win_counts.sum()
    if len(win_counts) == 1:
        scope = "both" if total == 2 else f"all {total:,}"
        text = f"{win_counts.index[0]} is the most probable model for {scope} subjects."
    else:
        counts = ", ".join(f"{model} for {count:,}" for model, count in win_counts.items())
        text = f"Of {total:,} subjects, the most probable model is {counts}."
    probability = f"protected exceedance probability is {_format_probability(exceedance)}"
    if exceedance >= MIN_PROTECTED_EXCEEDANCE:
        return f"{text} Random-effects model selection favours {best['model']}, whose {probability}."
    return (
        f"{text} Random-effects model selection is inconclusive for the population: the highest "
        f"{probability}, for {best['model']}."
    )


def _is_outside_interval(table: pd.DataFrame) -> pd.Series:
    return (table["observed"] < table["q05"]) | (table["observed"] > table["q95"])


def describe_misfit(checks: dict[str, pd.DataFrame]) -> str:
    """Summarize the predictive checks "conditions" and, if present, "residuals"."""
    if "conditions" not in checks:
        return ""
    table = checks["conditions"]
    is_outside = _is_outside_interval(table)
    sentences = [
        "The simulations broadly reproduce the data."
        if is_outside.mean() <= MAX_OUTSIDE_FRACTION
        else "The simulations deviate from the data.",
        f"The 90% predictive intervals cover {(~is_outside).sum():,} of "
        f"{format_count(len(table), 'summary statistic')}.",
    ]
    if is_outside.any():
        # Dividing by the interval's width makes different measures comparable.
        distances = (table["observed"] - table["median"]).abs() / (table["q95"] - table["q05"] + 1e-9)
        sentences.append(_describe_largest_misfit(table.loc[distances[is_outside].idxmax()]))
    if "residuals" in checks:
        residuals = checks["residuals"]
        outside_fractions = _is_outside_interval(residuals).groupby(residuals["measure"]).mean()
        measures = outside_fractions.index[outside_fractions > MAX_OUTSIDE_FRACTION]
        if labels := [_MEASURE_LABELS.get(measure, str(measure)) for measure in measures]:
            sentences.append(f"The residuals of {' and '.join(labels)} are autocorrelated.")
    return " ".join(sentences)


def _describe_largest_misfit(row: pd.Series) -> str:
    statistic = _MEASURE_LABELS.get(row["measure"], row["measure"])
    if level := QUANTILE_LEVELS_BY_NAME.get(row["statistic"]):
        statistic = f"the {level:.0%} quantile of {statistic}"
    if row["condition"] != "all":
        statistic += f" where {row['condition']} is {row['level']}"
    unit = " s" if row["measure"] == "rt" else ""
    return (
        f"The largest discrepancy is in {statistic}: {row['observed']:.3g}{unit} observed, "
        f"{row['median']:.3g}{unit} predicted."
    )


def describe_forecasts(predictions: pd.DataFrame | None) -> str:
    """Name the model with the highest mean log density, its coverage, and its lead in nats per trial."""
    if predictions is None:
        return ""
    scores = compute_group_scores(compute_subject_scores(predictions)).dropna(subset="log_density")
    if scores.empty:
        return ""
    best, *others = scores.sort_values("log_density", ascending=False).itertuples()
    coverage = f"90% predictive intervals cover {best.coverage_90:.0%} of the outcomes"
    if not others:
        return f"The {coverage}."
    second, worst = others[0], others[-1]
    text = (
        f"{best.model} has the highest mean log predictive density, and its {coverage}. "
        f"It exceeds {second.model} by {second.behind_best:.3f} per trial"
    )
    if not np.isnan(second.error):
        text += f" (standard error {second.error:.3f})"
    if worst is not second:
        text += f", and {worst.model} by {worst.behind_best:.3f}"
    return f"{text}."


def describe_warnings(contents: ReportContents) -> str:
    """Count the flags and failed fits, and mention skipped checks."""
    sentences = []
    if contents.population and (warning := contents.population.describe_flags()):
        sentences.append(warning)
    if len(contents.flags):
        subject_counts = contents.flags.groupby("flag", sort=False)["subject"].nunique()
        flags = ", ".join(
            f"{name} ({format_count(count, 'subject')})" for name, count in subject_counts.items()
        )
        sentences.append(f"Flags were raised: {flags}. See Flags for their remedies.")
    if len(contents.failures):
        sentences.append(f"{format_count(len(contents.failures), 'fit')} failed or did not finish.")
    if contents.notes:
        sentences.append("Some checks were skipped.")
    return " ".join(sentences) or "No flag was raised."
