"""Rendering of a report's contents as HTML. Jinja autoescapes all user text."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from trialwise.analysis.forecast_scores import compute_group_scores, compute_subject_scores
from trialwise.data.cells import format_values
from trialwise.models.statement import build_model_statement
from trialwise.plots.comparison import plot_change, plot_evidence
from trialwise.plots.forecasts import plot_calibration
from trialwise.plots.forest import plot_forest
from trialwise.plots.population import plot_population_curves
from trialwise.report import findings, methods
from trialwise.report.contents import ReportContents, SubjectSection
from trialwise.report.images import encode_webp

# Beyond these limits, the page refers to the CSV files.
MAX_REPORT_SUBJECTS = 200
MAX_TABLE_ROWS = 200
MAX_LISTED_SUBJECTS = 14
MAX_EVENT_FIGURES = 2


@dataclass(frozen=True)
class FormattedTable:
    """A table's cells as text. `is_numeric` marks the columns that are aligned right."""

    header: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]
    omitted_row_count: int


def format_table(frame: pd.DataFrame, digits: int = 2, *, keep_header: bool = False) -> FormattedTable:
    """Format the first `MAX_TABLE_ROWS` rows of `frame`, with `digits` decimals.

    Underscores in the header become spaces unless `keep_header`, which is for user-defined names.
    """

    def format_cell(value: Any) -> str:
        if pd.isna(value):
            return "–"
        if pd.api.types.is_bool(value):
            return "yes" if value else "no"
        return f"{value:z,.{digits}f}".replace("-", "−") if isinstance(value, float) else str(value)

    return FormattedTable(
        [str(name) if keep_header else str(name).replace("_", " ") for name in frame],
        [list(map(format_cell, row)) for row in frame.head(MAX_TABLE_ROWS).astype(object).to_numpy()],
        [pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes],
        max(len(frame) - MAX_TABLE_ROWS, 0),
    )


def _encode_data_uri(image: bytes) -> str:
    return "data:image/webp;base64," + base64.b64encode(image).decode()


def _embed_figure(figure: Figure) -> dict[str, Any]:
    return {
        "width_inches": figure.get_figwidth(),
        "alt": figure.texts[0].get_text(),
        "source": _encode_data_uri(encode_webp(figure)),
    }


def _iterate_figures(contents: ReportContents, event_checks: list[str]) -> Iterator[tuple[str, Figure]]:
    """Create the named figures one at a time, so that each can be freed once it is encoded."""
    if (population := contents.population) and len(population.effects) + len(population.correlations):
        title = f"Population effects under {population.best_model}"
        yield "forest", plot_forest(population.effects, population.correlations, title)
    if population:
        curves = [c for c in population.options.get("curves", ()) if c["model"] == population.best_model]
        if curves:
            yield "curves", plot_population_curves(curves)
    for name, table in contents.checks.items():
        if name in event_checks or not (name == "contrasts" or "event" in table):
            yield name, contents.plot_check_table(name, table)
    if contents.evidence["model"].nunique() > 1 and contents.evidence["probability"].notna().any():
        yield "evidence", plot_evidence(contents.evidence, "Model comparison by subject")
    if contents.can_change and contents.change["changed"].notna().any():
        yield "change", plot_change(contents.change, "Permutation test of change")
    if contents.predictions is not None:
        yield "calibration", plot_calibration(contents.predictions, "Calibration of the forecasts")


def _format_evidence_table(evidence: pd.DataFrame, has_evidence: bool) -> FormattedTable:
    """Pivot to (subject, model): log evidence if `has_evidence`, and otherwise probabilities."""
    values = evidence.pivot(
        index="subject", columns="model", values="log_evidence" if has_evidence else "probability"
    )
    values = values.loc[evidence["subject"].unique(), evidence["model"].unique()].astype(float)
    return format_table(values.reset_index(allow_duplicates=True), 1 if has_evidence else 3, keep_header=True)


def _format_contrast_table(rows: pd.DataFrame | None) -> FormattedTable | None:
    if rows is None:
        return None
    titles = {"mean": "difference", "q05": "5%", "q95": "95%", "p_positive": "P(> 0)"}
    table = rows[["parameter", "condition", "level", "reference", *titles]]
    return format_table(table.rename(columns=titles), 3)


def _format_estimate_table(rows: pd.DataFrame, extra_columns: dict[str, pd.Series]) -> FormattedTable:
    """Format the columns parameter, mean, sd, q05, q95 and scale, followed by `extra_columns`.

    The estimates get 3 significant digits, since their units differ widely.
    """
    columns = {"parameter": rows["parameter"]}
    for name, title in {"mean": "mean", "sd": "SD", "q05": "5%", "q95": "95%"}.items():
        columns[title] = rows[name].map(_format_significant_digits, na_action="ignore")
    columns |= {"scale": rows["scale"].replace("identity", "natural"), **extra_columns}
    table = format_table(pd.DataFrame(columns), 1)
    return replace(table, is_numeric=[name not in ("parameter", "scale", "model") for name in columns])


def _format_significant_digits(value: float) -> str:
    return (f"{value:#.3g}" if abs(value) < 99.95 else f"{value:,.0f}").replace("-", "−")


def _format_population_table(rows: pd.DataFrame) -> FormattedTable:
    bayes_factors = {"log Bayes factor": rows["log_bayes_factor"], "error": rows["log_bayes_factor_error"]}
    return _format_estimate_table(rows, bayes_factors if rows["log_bayes_factor"].notna().any() else {})


def _format_effect_table(rows: pd.DataFrame) -> FormattedTable:
    columns = {
        name: rows[name] for name in ("subjects", "positive", "negative") if rows["subjects"].max() > 1
    }
    if rows["model"].any():
        columns["model"] = rows["model"].replace("", "most probable")
    return _format_estimate_table(rows.assign(parameter=rows["label"]), columns)


def _iterate_flag_sections(flags: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for name, flag_rows in flags.groupby("flag", sort=False):
        rows = []
        for about, occurrences in flag_rows.groupby("about", sort=False):
            first = occurrences.iloc[0]
            detail = first["detail"]
            if len(occurrences) > 1:
                detail = f"Subject {first['subject']}, {first['model']}: {detail}"
            models = format_values(occurrences["model"].unique())
            subjects = format_values(occurrences["subject"].unique(), MAX_LISTED_SUBJECTS)
            rows.append((about or None, models, subjects, detail))
        table = pd.DataFrame(rows, columns=["about", "models", "subjects", "detail"])
        yield {"name": name, "remedy": flag_rows["remedy"].iloc[0], "table": format_table(table)}


def _format_parameter_table(section: SubjectSection) -> FormattedTable:
    # The mean and the SD precede the quantiles.
    interval_indices = [2 + section.levels.index(level) for level in (0.05, 0.95)]
    rows = [
        (name, *values[:2], *(values[index] for index in interval_indices), section.scales.get(name))
        for name, values in section.parameters.items()
    ]
    columns = ["parameter", "mean", "sd", "q05", "q95", "scale"]
    return _format_estimate_table(pd.DataFrame(rows, columns=columns), {})


def render_report(contents: ReportContents) -> Iterator[str]:
    """Render the report.

    Parameters
    ----------
    contents : ReportContents

    Returns
    -------
    iterator of str
        Consecutive chunks of the HTML document.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trialwise.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_table=format_table,
        encode_data_uri=_encode_data_uri,
        format_parameter_table=_format_parameter_table,
        format_population_table=_format_population_table,
        build_model_statement=build_model_statement,
        format_effect_table=_format_effect_table,
        format_count=findings.format_count,
        format_values=format_values,
    )
    has_evidence = bool(contents.evidence["log_evidence"].notna().any())
    event_checks = [name for name, table in contents.checks.items() if "event" in table][:MAX_EVENT_FIGURES]
    tested = contents.change.dropna(subset="changed")
    forecast_scores = None
    if contents.predictions is not None:
        forecast_scores = compute_group_scores(compute_subject_scores(contents.predictions))
        forecast_scores = forecast_scores.dropna(axis=1, how="all")
    return environment.get_template("page.html").generate(
        **vars(contents),
        findings=findings.list_findings(contents),
        evidence_table=_format_evidence_table(contents.evidence, has_evidence),
        has_evidence=has_evidence,
        figures={name: _embed_figure(figure) for name, figure in _iterate_figures(contents, event_checks)},
        event_checks=event_checks,
        contrasts=_format_contrast_table(contents.contrasts),
        forecasts=forecast_scores,
        changed_by_subject=dict(tested[["subject", "changed"]].to_numpy()),
        flag_sections=list(_iterate_flag_sections(contents.flags)),
        methods_paragraph=methods.format_methods_paragraph(contents),
        versions=methods.format_library_versions(),
    )
