"""The summary of a study that a notebook displays. It uses the records alone, and opens no fit's file."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from trialwise.notebook_html import MAX_ROWS, Table, format_count, render_html
from trialwise.report.population import PopulationSummary
from trialwise.results.flags import REMEDIES
from trialwise.storage.tables import build_evidence_table
from trialwise.study.stored_study import StoredStudy

_POPULATION_COLUMNS = ["parameter", "mean", "sd", "q05", "q95", "scale"]


def format_study_title(study: StoredStudy) -> str:
    """Return one line with the numbers of subjects and models."""
    kind = "Pooled study" if study.manifest.pooling else "Study"
    subjects, models = format_count(len(study.subjects), "subject"), format_count(len(study.models), "model")
    return f"{kind} of {subjects} and {models}"


def render_study_html(study: StoredStudy) -> str:
    """Return the pooled result, if there is one, and then the evidence, flags and failures."""
    failure_count = len(study.subjects) * len(study.models) - len(study)
    blocks = [
        *_summarize_population(study),
        _tabulate_evidence(study),
        _tabulate_flags(study),
        f"{format_count(failure_count, 'fit')} failed; see study.failures." if failure_count else "",
        "print(study) adds the coding of the data, the group comparison and the stored checks.",
    ]
    return render_html(format_study_title(study), blocks)


def _summarize_population(study: StoredStudy) -> Iterator[str | Table]:
    if not study.manifest.pooling:
        return
    summary = PopulationSummary(study.population, study.population_evidence, study.manifest.pooling)
    yield from (summary.describe_model_comparison(), summary.describe_terms(), summary.describe_flags())
    yield Table("Pooled log evidence (higher is better)", summary.ranking[["model", "log_evidence", "error"]])
    scope = f"under {summary.best_model}"
    yield Table(f"Population effects {scope}", summary.effects[[*_POPULATION_COLUMNS, "log_bayes_factor"]])
    yield Table(f"Population means and SDs {scope}", summary.parameters[_POPULATION_COLUMNS])


def _tabulate_evidence(study: StoredStudy) -> Table:
    subjects = study.subjects[:MAX_ROWS]
    evidence = build_evidence_table(subjects, study.models, study.records, include_file=False)
    has_evidence = all(record.has_evidence for record in study.records.values())
    values = evidence.pivot(
        index="subject", columns="model", values="log_evidence" if has_evidence else "probability"
    )
    parts = [values.loc[subjects, study.models]]
    if len(study.models) > 1:
        ranked = evidence.dropna(subset="probability").sort_values("probability", ascending=False)
        best = ranked.drop_duplicates("subject").set_index("subject").reindex(subjects)
        parts.insert(0, best[["model", "probability"]].rename(columns={"model": "best model"}))
    caption = "Log evidence (higher is better)" if has_evidence else "Model probabilities"
    table = pd.concat(parts, axis="columns").rename_axis("subject").reset_index(allow_duplicates=True)
    return Table(f"{caption}, each subject fitted alone", table, len(study.subjects))


def _tabulate_flags(study: StoredStudy) -> Table:
    fit_counts = Counter(
        name
        for record in study.records.values()
        for name in dict.fromkeys(flag.name for flag in record.flags)
    )
    rows = [(name, count, REMEDIES[name]) for name, count in fit_counts.most_common()]
    return Table("Flags (details in study.flags)", pd.DataFrame(rows, columns=["flag", "fits", "remedy"]))
