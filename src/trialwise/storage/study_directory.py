"""The layout of a study's directory, and which of its files a new run may reuse or replace."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from trialwise.errors import InputError
from trialwise.results.record import FitRecord
from trialwise.storage import fit_file
from trialwise.storage.documents import make_corruption_error, read_document
from trialwise.storage.file_names import make_file_stem
from trialwise.storage.population_file import read_population_tables
from trialwise.storage.store import OutputPath, ResultStore, describe_difference

type FitKey = tuple[str, str]  # subject, model

STUDY_MANIFEST_FILE = "study.json"
# The results of checks that refit: one subdirectory for each kind, with one file for each fit.
CHECKS_DIRECTORY = "checks"
FORECAST_CONFIG_FILE = f"{CHECKS_DIRECTORY}/forecast.json"  # the forecasts that the study's outputs hold
POPULATION_FILES = (
    *(f"{name}.csv" for name in ("population", "population_evidence", "population_draws")),
    "population_trajectories.csv",
    "population_trajectories.png",
)
# The checks that have a table `<kind>.csv`, and figures in `pictures/<kind>`.
STATE_CHECK_KINDS = ("occupancy", "psychometric")
# Computed from the fits, and therefore stale when a fit changes.
DERIVED_FILES = (
    *(f"{name}.csv" for name in ("evidence", "trajectories", "parameters", "group")),
    *(f"{name}.csv" for name in ("predictions", "change", "correlations", "cues", "cue_agreement")),
    *POPULATION_FILES,
    *(f"{kind}.csv" for kind in STATE_CHECK_KINDS),
    "cue_agreement.png",
    "report.html",
)


@dataclass(frozen=True)
class StudyManifest:
    """The study-level data in study.json. The field names are stored.

    Attributes
    ----------
    subjects, models
        The names, in the order of the tables.
    reading
        A description of how the trials were coded.
    failures
        The "subject", "model", "message" and "trace" of each failed fit.
    pooling
        The results of the hierarchical fit; empty if there is none.
    row_counts
        The number of data rows of each input file, or under "" of the only table.
    """

    subjects: list[str]
    models: list[str]
    reading: str = ""
    failures: list[dict[str, str]] = field(default_factory=list)
    pooling: dict[str, Any] = field(default_factory=dict)
    row_counts: dict[str, int] = field(default_factory=dict)

    def write(self, store: ResultStore) -> None:
        """Write the manifest to `store`."""
        store.write_document(STUDY_MANIFEST_FILE, asdict(self), durable=True)

    @staticmethod
    def read(directory: Path) -> StudyManifest:
        """Return the manifest in `directory`, or an empty one if there is none."""
        if not (path := directory / STUDY_MANIFEST_FILE).exists():
            return StudyManifest([], [])
        try:
            return StudyManifest(**read_document(path))
        except TypeError:
            raise make_corruption_error(path) from None


def get_fit_path(directory: Path, subject: str, model: str) -> Path:
    """Return the path of the fit to `subject` alone."""
    return directory / "fits" / f"{make_file_stem(subject, model)}.nc"


def get_pooled_fit_path(directory: Path, subject: str, model: str) -> Path:
    """Return the path of the fit under the population's prior."""
    return get_fit_path(directory / "pooled", subject, model)


def get_population_path(directory: Path, model: str) -> Path:
    """Return the path of a model's population draws."""
    return directory / "pooled" / "populations" / f"{make_file_stem(model)}.nc"


def _list_pooled_files(directory: Path) -> list[Path]:
    return [*directory.glob("pooled/populations/*.nc"), *list_fit_files(directory / "pooled")]


def get_figure_path(directory: Path, subject: str) -> Path:
    """Return the path of the figure of a subject's trajectories."""
    return directory / "pictures" / f"{make_file_stem(subject)}.png"


def get_observer_figure_path(directory: Path, subject: str) -> Path:
    """Return the path of the figure of a subject's observer."""
    return directory / "pictures" / "observer" / f"{make_file_stem(subject)}.png"


def get_check_figure_path(directory: Path, kind: str, subject: str) -> Path:
    """Return the path of a subject's figure of one of `STATE_CHECK_KINDS`."""
    return directory / "pictures" / kind / f"{make_file_stem(subject)}.png"


def get_check_result_path(directory: Path, subdirectory: str, subject: str, model: str) -> Path:
    """Return the path of one fit's stored check result. `subdirectory` names the kind of check."""
    return directory / CHECKS_DIRECTORY / subdirectory / f"{make_file_stem(subject, model)}.json"


def list_fit_files(directory: Path) -> list[Path]:
    """Return the sorted fit files in `directory`, without hidden files."""
    return sorted(path for path in directory.glob("fits/*.nc") if not path.name.startswith("."))


def read_study_directory(directory: Path) -> tuple[StudyManifest, dict[FitKey, FitRecord]]:
    """Verify the fits in `directory`, and return their manifest and records.

    The manifest also lists subjects and models whose fits were copied in from other runs.

    Raises
    ------
    InputError
        If there is no fit, a file is corrupt or misnamed, or a subject's fits have different data.
    """
    records = {}
    for path in list_fit_files(directory):
        record = fit_file.read_record(path)
        if path != (expected := get_fit_path(directory, record.subject, record.model)):
            raise InputError(f"{path} is a renamed or copied fit. Name it {expected.name}, or move it away.")
        records[record.subject, record.model] = record
    if not records:
        raise InputError(
            f"{directory} holds no fits. Give the output directory of a fit, which contains fits/."
        )
    manifest = StudyManifest.read(directory)
    _require_comparable_fits(directory, records.values())
    subjects = dict.fromkeys([*manifest.subjects, *(subject for subject, _ in records)])
    models = dict.fromkeys([*manifest.models, *(model for _, model in records)])
    return replace(manifest, subjects=list(subjects), models=list(models)), records


def copy_fits(
    source: Path,
    manifest: StudyManifest,
    records: Mapping[FitKey, FitRecord],
    store: ResultStore,
    outputs: Iterable[OutputPath],
    *,
    overwrite: bool,
) -> None:
    """Copy the fits and manifest of the study in `source` to `store`.

    `outputs` and `overwrite` are as in `prepare_study_directory`.
    """
    requested = {key: record.fingerprint for key, record in records.items()}
    reusable = prepare_study_directory(
        store, requested, manifest.pooling or None, outputs, overwrite=overwrite
    )
    pooled_subjects = set(manifest.pooling.get("subjects", ()))
    for key, record in records.items():
        paths = [] if key in reusable else [get_fit_path(source, *key)]
        if record.subject in pooled_subjects:
            paths.append(get_pooled_fit_path(source, *key))
        for path in paths:
            with fit_file.open_fit(path, record.fingerprint):
                store.write_bytes(path.relative_to(source), path.read_bytes(), durable=True)
    for model, population_key in manifest.pooling.get("keys", {}).items():
        read_population_tables(path := get_population_path(source, model), population_key)
        store.write_bytes(path.relative_to(source), path.read_bytes(), durable=True)
    manifest.write(store)


def copy_check_results(source: Path, store: ResultStore) -> None:
    """Copy the stored check results of the study in `source` to `store`."""
    for path in source.glob(f"{CHECKS_DIRECTORY}/**/*.json"):
        with suppress(InputError):  # a result that is not copied is computed again
            store.write_document(path.relative_to(source), read_document(path))


def prepare_study_directory(
    store: ResultStore,
    requested: Mapping[FitKey, dict[str, str]],
    pooling_options: Mapping[str, Any] | None,
    outputs: Iterable[OutputPath],
    *,
    overwrite: bool,
) -> dict[FitKey, FitRecord]:
    """Return the stored fits that a run can reuse. Other results stop it, unless `overwrite`.

    Parameters
    ----------
    requested
        The fingerprint of each fit of the run.
    pooling_options
        The run's options as in `StudyManifest.pooling`, or None if it does not pool.
    outputs
        The tables and figures that the run may write.
    """
    directory = store.directory
    reusable, conflicts, stale_subjects = _classify_fits(store, requested)
    obsolete: list[OutputPath] = []
    # The tables beside a damaged fit of this run are this run's.
    if not any(get_fit_path(directory, *key).exists() for key in requested):
        conflicts |= {
            directory / name: f"{name} from another run" for name in DERIVED_FILES if store.owns_file(name)
        }
    if conflicts:
        stems = {path.stem for path in conflicts}
        obsolete += [*DERIVED_FILES, FORECAST_CONFIG_FILE, *_list_pooled_files(directory)]
        obsolete += [path for path in directory.glob(f"{CHECKS_DIRECTORY}/*/*.json") if path.stem in stems]
        for subject in stale_subjects:
            obsolete += [get_figure_path(directory, subject), get_observer_figure_path(directory, subject)]
            obsolete += [get_check_figure_path(directory, kind, subject) for kind in STATE_CHECK_KINDS]
    pooling = {}
    with suppress(InputError):  # `store.prepare_outputs` rejects an unreadable manifest
        pooling = StudyManifest.read(directory).pooling
    if overwrite:
        obsolete += _list_pooled_files(directory)
    if pooling and ((difference := _describe_pooling_difference(pooling, pooling_options)) or overwrite):
        # The manifest is deleted with the pooled fits that it lists. The unpooled fits stay reusable.
        conflicts[directory / STUDY_MANIFEST_FILE] = f"the results of {difference}"
        obsolete += POPULATION_FILES
    fits = [get_fit_path(directory, *key) for key in requested if key not in reusable]
    if pooling_options is not None:
        fits += [get_pooled_fit_path(directory, *key) for key in requested]
        fits += {get_population_path(directory, model) for _, model in requested}
    store.prepare_outputs([STUDY_MANIFEST_FILE, *fits, *outputs], conflicts, obsolete, overwrite=overwrite)
    return reusable


def _describe_pooling_difference(stored: Mapping[str, Any], requested: Mapping[str, Any] | None) -> str:
    """Describe the `stored` pooling by an option that `requested` changes, or return "" if there is none."""
    if requested is None:
        return "`pool=True`"
    for name in ("between", "correlations", "population_priors"):
        if stored.get(name) != requested.get(name):
            is_default = stored.get(name, True) in (True, [], {})
            option = f"with the default `{name}`" if is_default else f"`{name}={stored[name]!r}`"
            return f"`pool=True` {option}"
    for model, formulas in stored.get("formulas", {}).items():
        if requested.get("formulas", {}).get(model, formulas) != formulas:
            return (
                f"`pool=True` in which {model!r} has other formulas ({'; '.join(formulas) or 'none mixed'})"
            )
    return ""


def _require_comparable_fits(directory: Path, records: Iterable[FitRecord]) -> None:
    """Raise `InputError` if fits that were gathered from several runs differ in a subject's data."""
    first_by_subject: dict[str, FitRecord] = {}
    for record in records:
        first = first_by_subject.setdefault(record.subject, record)
        if first.scored != record.scored or first.fingerprint["data"] != record.fingerprint["data"]:
            raise InputError(
                f"In {directory}, {first.model!r} and {record.model!r} were fitted to different data of "
                f"subject {record.subject!r}, so they cannot be compared. Keep them in separate directories."
            )


def _classify_fits(
    store: ResultStore, requested: Mapping[FitKey, dict[str, str]]
) -> tuple[dict[FitKey, FitRecord], dict[Path, str], set[str]]:
    """Return the reusable fits, a description of each conflicting file, and the subjects of stale fits."""
    reusable = {}
    conflicts = {}
    stale_subjects = set()
    expected_paths = {get_fit_path(store.directory, *key) for key in requested}
    for path in list_fit_files(store.directory):
        try:
            record = fit_file.read_record(path)
        except InputError as error:
            # A damaged file holds no result, so its fit is computed again.
            if not isinstance(error, fit_file.CorruptFitError) or path not in expected_paths:
                conflicts[path] = f"the file {path.name}, which this version cannot read"
            continue
        key = record.subject, record.model
        if path == get_fit_path(store.directory, *key) and record.fingerprint == requested.get(key):
            reusable[key] = record
            continue
        description = f"a fit of {record.model!r} to subject {record.subject!r}"
        if key in requested:
            description += f" that differs in its {describe_difference(record.fingerprint, requested[key])}"
        else:
            description += ", which this run leaves out"
        conflicts[path] = description
        stale_subjects.add(record.subject)
    return reusable, conflicts, stale_subjects
