"""Writing a study's tables and figures, one subject at a time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import pandas as pd

from trialwise.execution.failure import TaskFailure
from trialwise.execution.workers import TaskRunner
from trialwise.results.record import FitSummary
from trialwise.storage.csv_encoding import encode_csv
from trialwise.storage.parameter_names import qualify_names
from trialwise.storage.store import OutputPath, ResultStore
from trialwise.storage.study_directory import (
    POPULATION_FILES,
    STATE_CHECK_KINDS,
    get_check_figure_path,
    get_figure_path,
    get_observer_figure_path,
)
from trialwise.storage.tables import build_correlation_table, build_parameter_table, build_trajectory_table
from trialwise.study.state_outputs import write_state_outputs
from trialwise.study.stored_study import StoredStudy

type _TableBuilder = Callable[[list[FitSummary]], pd.DataFrame]


@dataclass(frozen=True)
class _SubjectOutputs:
    """One subject's CSV header and rows by file name, and their PNG figures."""

    tables: dict[str, tuple[bytes, bytes]]
    paths_figure: bytes | None = None
    observer_figure: bytes | None = None


def list_outputs(
    store: ResultStore, subjects: Sequence[str], model_count: int, *, pool: bool, cues: bool, pictures: bool
) -> list[OutputPath]:
    """Return the files that `write_outputs` may write, so that a run can check them before it fits.

    `pool`, `cues` and `pictures` say whether the study is pooled, has cues, and gets figures.
    """
    names: list[OutputPath] = ["evidence.csv", "parameters.csv", "trajectories.csv", "correlations.csv"]
    names += [f"{kind}.csv" for kind in STATE_CHECK_KINDS]
    if model_count > 1:
        names.append("group.csv")
    if pool:
        names += POPULATION_FILES
    if cues:
        names += ["cues.csv", "cue_agreement.csv"]
    if cues and pictures:
        names.append("cue_agreement.png")
    if pictures:
        for subject in subjects:
            names.append(get_figure_path(store.directory, subject))
            names.append(get_observer_figure_path(store.directory, subject))
            names += [get_check_figure_path(store.directory, kind, subject) for kind in STATE_CHECK_KINDS]
    return names


def write_outputs(study: StoredStudy, store: ResultStore, runner: TaskRunner, *, pictures: bool) -> None:
    """Write the tables of `study` to `store` and, if `pictures`, its figures. `runner` renders them."""
    store.write_table("evidence.csv", study.evidence)
    if len(study.models) > 1 and len(study.comparable):
        group = study.group()
        store.write_table("group.csv", group.models.assign(omnibus_risk=group.omnibus_risk))
    if study.manifest.pooling:
        store.write_table("population.csv", study.population)
        store.write_table("population_evidence.csv", study.population_evidence)
    if "keys" in study.manifest.pooling:  # earlier releases stored no draws
        store.write_table("population_draws.csv", study.population_draws)
    if study.manifest.pooling.get("curves"):
        _write_curve_outputs(study, store, pictures)
    if len(study.cues):
        _write_cue_outputs(study, store, pictures)
    _write_subject_outputs(study, store, runner, pictures)
    write_state_outputs(study, store, pictures)


def _write_curve_outputs(study: StoredStudy, store: ResultStore, pictures: bool) -> None:
    store.write_table("population_trajectories.csv", study.population_trajectories)
    if pictures:
        from trialwise.plots.population import plot_population_curves
        from trialwise.plots.style import encode_png

        figure = plot_population_curves(study.manifest.pooling["curves"])
        store.write_bytes("population_trajectories.png", encode_png(figure))


def _write_cue_outputs(study: StoredStudy, store: ResultStore, pictures: bool) -> None:
    store.write_table("cues.csv", study.cues)
    store.write_table("cue_agreement.csv", study.cue_agreement)
    if pictures:
        from trialwise.plots.observer import plot_cues
        from trialwise.plots.style import encode_png

        store.write_bytes("cue_agreement.png", encode_png(plot_cues(study.cue_estimates)))


def _write_subject_outputs(
    study: StoredStudy, store: ResultStore, runner: TaskRunner, pictures: bool
) -> None:
    builders: dict[str, _TableBuilder] = {
        "parameters.csv": partial(
            build_parameter_table,
            include_file=study.has_several_files,
            qualified_names=qualify_names(study.records.values()),
        ),
        "trajectories.csv": partial(build_trajectory_table, include_file=study.has_several_files),
    }
    if "free_energy" in study.evidence:
        builders["correlations.csv"] = build_correlation_table
    render = partial(_render_subject_outputs, builders=builders, pictures=pictures)
    subject_count = len({subject for subject, _ in study.records})
    with ExitStack() as stack:
        files = {name: stack.enter_context(store.open(name)) for name in builders}
        for summaries, result in runner.map(
            render, study.summaries(), subject_count, "Writing", ordered=True
        ):
            subject = summaries[0].record.subject
            if isinstance(result, TaskFailure):
                raise result.to_exception(
                    f"The fits are saved, but the outputs for subject {subject} are not"
                )
            for name, (header, rows) in result.tables.items():
                files[name].write(rows if files[name].tell() else header + rows)
            if result.paths_figure:
                store.write_bytes(get_figure_path(store.directory, subject), result.paths_figure)
            if result.observer_figure:
                store.write_bytes(get_observer_figure_path(store.directory, subject), result.observer_figure)


def _render_subject_outputs(
    summaries: list[FitSummary], builders: Mapping[str, _TableBuilder], pictures: bool
) -> _SubjectOutputs:
    """Encode one subject's rows and figures, in a worker."""
    tables = {}
    for name, build_table in builders.items():
        header, *chunks = encode_csv(build_table(summaries))
        tables[name] = header, b"".join(chunks)
    if not pictures:
        return _SubjectOutputs(tables)
    from trialwise.plots.observer import find_observer_name, plot_observer
    from trialwise.plots.paths import plot_paths
    from trialwise.plots.style import encode_png

    observer_figure = None
    if observers := list(filter(find_observer_name, summaries)):
        best = max(observers, key=lambda summary: summary.record.log_probability)
        observer_figure = encode_png(plot_observer(best))
    return _SubjectOutputs(tables, encode_png(plot_paths(summaries)), observer_figure)
