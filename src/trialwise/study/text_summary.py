"""The plain-text summary that `print(study)` and the command line show."""

import textwrap
from functools import partial

import pandas as pd

from trialwise.analysis.forecast_scores import compute_group_scores, compute_subject_scores
from trialwise.data.cells import format_values
from trialwise.report import findings
from trialwise.report.population import PopulationSummary
from trialwise.study.forecast_results import ForecastConfig, ForecastResults
from trialwise.study.permutation_results import PermutationTestResults
from trialwise.study.stored_study import StoredStudy, reuse_recent_fits
from trialwise.study.subject_effects import build_effect_table, has_time_varying_model

MAX_LISTED_SUBJECTS = 20
MAX_LISTED_FAILURES = 10
MAX_POPULATION_ROWS = 40
# Contrasts need every subject's draws, so for a larger study only the report computes them.
MAX_CONTRAST_SUBJECTS = 100
LINE_WIDTH = 100


def format_study_summary(study: StoredStudy) -> str:
    """Return the findings, tables, stored checks, flags and failures of `study`. Nothing is fitted."""
    has_group = len(study.models) > 1 and study.comparable["subject"].nunique() > 1
    group = study.group() if has_group else None
    population = None
    if study.manifest.pooling:
        population = PopulationSummary(study.population, study.population_evidence, study.manifest.pooling)
    with reuse_recent_fits(study):
        effects = build_effect_table(study, reads_draws=len(study.subjects) <= MAX_CONTRAST_SUBJECTS)
        change_test = _format_change_test(study)
    sections = [
        *map(_format_finding, findings.list_model_findings(study.evidence, group, population, effects)),
        _format_population(population) if population else "",
        _format_evidence(study),
        "" if group is None else repr(group),
        _format_cues(study),
        change_test,
        _format_forecasts(study),
        _format_flags(study.flags),
        _format_failures(study.failures),
    ]
    return "\n\n".join(filter(None, sections))


def _format_finding(finding: findings.Finding) -> str:
    fill = partial(textwrap.fill, width=LINE_WIDTH, break_on_hyphens=False)
    items = [fill(item, initial_indent="  ", subsequent_indent="    ") for item in finding.details]
    # An ASCII minus sign can be copied into a program, and any console can print it.
    return "\n".join([fill(f"{finding.topic}. {finding.text}"), *items]).replace("−", "-")


def _format_evidence(study: StoredStudy) -> str:
    listed = study.subjects[:MAX_LISTED_SUBJECTS]
    evidence = study.evidence[study.evidence["subject"].isin(listed)]
    has_evidence = any(record.has_evidence for record in study.records.values())
    values = evidence.pivot(
        index="subject", columns="model", values="log_evidence" if has_evidence else "probability"
    )
    values = values.loc[listed, study.models].rename_axis(columns=None)
    table = values.map(("{:.1f}" if has_evidence else "{:.3f}").format, na_action="ignore").fillna("-")
    if len(study.models) > 1:
        ranked = evidence.dropna(subset="probability").sort_values("probability", ascending=False)
        best = ranked.drop_duplicates("subject").set_index("subject")
        labels = best["model"] + best["probability"].map(" ({:.2f})".format).astype(str)
        table.insert(
            len(study.models), "best (probability)", labels.reindex(listed).fillna("-"), allow_duplicates=True
        )
    title = "Posterior model probabilities"
    if has_evidence:
        max_error = study.evidence["error"].max()
        title = f"Log marginal likelihood (higher is better; standard errors up to {max_error:.2f})"
    if study.manifest.pooling:
        title = f"Without pooling. {title}"
    omitted_count = len(study.subjects) - len(listed)
    text = table.reset_index(allow_duplicates=True).to_string(index=False)
    return f"{title}\n{text}" + (f"\n... and {omitted_count:,} more subjects" if omitted_count else "")


def _format_population(summary: PopulationSummary) -> str:
    sections = [textwrap.fill(warning, LINE_WIDTH)] if (warning := summary.describe_flags()) else []
    ranking = summary.ranking.drop(columns=["behind_best"] if len(summary.ranking) == 1 else [])
    sections.append(
        f"Pooled log marginal likelihood\n{ranking.to_string(index=False, float_format='{:.2f}'.format)}"
    )
    tables = {
        "effects": summary.effects,
        "cell means": summary.cells,
        "means and SDs between subjects": summary.parameters,
        "correlations between subjects": summary.correlations,
    }
    for title, rows in tables.items():
        if len(rows):
            omitted_count = summary.omitted_correlation_count if title.startswith("correlations") else 0
            text = _format_population_rows(rows, omitted_count)
            sections.append(f"Population under {summary.best_model}: {title}\n{text}")
    return "\n\n".join(sections)


def _format_population_rows(rows: pd.DataFrame, omitted_count: int) -> str:
    omitted_count += max(len(rows) - MAX_POPULATION_ROWS, 0)
    rows = rows.head(MAX_POPULATION_ROWS)
    table = rows[["mean", "sd", "q05", "q95"]].map("{:.3g}".format)
    if (rows["scale"] != "identity").any():
        table["scale"] = rows["scale"].fillna("-")
    if rows["log_bayes_factor"].notna().any():
        pairs = rows[["log_bayes_factor", "log_bayes_factor_error"]].to_numpy()
        table["log_bayes_factor"] = [f"{value:z.1f} ± {error:.1f}" for value, error in pairs]
    text = table.set_axis(rows["parameter"].tolist()).to_string()
    return text + (f"\n... and {omitted_count:,} more in population.csv" if omitted_count else "")


def _format_cues(study: StoredStudy) -> str:
    if study.cues.empty:
        return ""
    listed = study.cues[study.cues["subject"].isin(study.subjects[:MAX_LISTED_SUBJECTS])]
    table = listed.pivot_table("log_evidence", "subject", ["model", "cue"], sort=False)
    agreement = study.cue_agreement.to_string(index=False, float_format="{:.2f}".format, na_rep="-")
    evidence = table.to_string(float_format="{:.1f}".format, na_rep="-")
    return (
        f"Log marginal likelihood by cue\n{evidence}\n\nAgreement of the estimates across cues\n{agreement}"
    )


def _format_change_test(study: StoredStudy) -> str:
    permutation_tests = PermutationTestResults(study.rank_fits)
    table = permutation_tests.build_table()
    if not has_time_varying_model(study, table):
        return ""
    text = findings.describe_change_test(table)
    if table["changed"].isna().all():
        text += " `trialwise report DIR` runs the test, as does study.check_change() in Python."
        if any(not record.has_evidence for record in study.records.values()):
            text += " It needs an exact engine, and so a model with a density."
    if permutation_tests.has_legacy_results():
        text += " That is the less reliable test of release 0.1.0; `trialwise report DIR` repeats it."
    return _format_finding(findings.Finding("Change over trials", text))


def _format_forecasts(study: StoredStudy) -> str:
    config = ForecastConfig.load_forecast_config(study.folder)
    if config is None:
        return ""
    tables = ForecastResults(study.__iter__, config).iterate_tables()
    subject_scores = [compute_subject_scores(table) for table in tables]
    if not subject_scores:
        return ""
    group_scores = compute_group_scores(pd.concat(subject_scores))
    text = group_scores.to_string(index=False, float_format="{:.3f}".format, na_rep="-")
    return f"{config.title} (log predictive density per trial; higher is better)\n{text}"


def _format_flags(flags: pd.DataFrame) -> str:
    lines = []
    for name, flag_rows in flags.groupby("flag", sort=False):
        lines.append(f"{name}: {flag_rows['remedy'].iloc[0]}")
        for model, rows in flag_rows.groupby("model", sort=False):
            subjects = rows["subject"].unique()
            if len(rows) == 1:
                lines.append(f"  {model}, subject {subjects[0]}: {rows['detail'].iloc[0]}")
                continue
            noun = "subject" if len(subjects) == 1 else "subjects"
            line = f"  {model}, {noun} {format_values(subjects)}"
            about = ", ".join(filter(None, rows["about"].unique()))
            lines.append(f"{line}: {about}" if about else line)
    return "\n".join(["Flags", *lines]) if lines else ""


def _format_failures(failures: pd.DataFrame) -> str:
    lines = [
        f"  {failure.model}, subject {failure.subject}: {failure.message}"
        for failure in failures.head(MAX_LISTED_FAILURES).itertuples()
    ]
    title = f"Failed fits: {len(failures):,}. Their subjects are left out of the group comparison."
    return "\n".join([title, *lines]) if lines else ""
