"""The fits that a request requires, validated before any of them starts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from trialwise.analysis.data_flags import find_response_flags, validate_row_order
from trialwise.data.diagnostics import find_data_warnings
from trialwise.data.expressions import require_column
from trialwise.data.trials import Trials
from trialwise.execution.failure import TaskFailure
from trialwise.fitting.admission import admit_models
from trialwise.fitting.settings import FitSettings
from trialwise.fitting.task import FitTask, format_fit_label
from trialwise.models.binding import BoundModel
from trialwise.models.model import Model
from trialwise.models.pickling import PickledByValue
from trialwise.models.recording import RECORDING_COLUMNS, clear_recording
from trialwise.models.serialization import serialize_model
from trialwise.models.shared_design import serialize_design_state
from trialwise.models.used_columns import find_used_columns, select_columns
from trialwise.results.flags import Flag
from trialwise.seeding import compute_json_digest, derive_rng
from trialwise.source_version import get_source_version
from trialwise.storage.bids_events import find_event_columns
from trialwise.storage.study_directory import FitKey
from trialwise.storage.trial_encoding import compute_table_digest, compute_trials_digest
from trialwise.workflows.subject_fit import SubjectFitJob

# Approximate CPU time of a fit's flags and encoding. It only decides whether to start a process pool.
_OVERHEAD_CPU_SECONDS = 0.1


@dataclass
class FitPlan:
    """Every subject and model of a study. Raises `InputError` if some model fits no subject.

    Attributes
    ----------
    trials : Trials
    models : dict of str to Model
    settings : FitSettings
    extra_columns : sequence of str
        Columns to store with the fits although no model uses them.
    fingerprints : dict
        For each fit that can run, the digests of everything that its result depends on.
    rejected_fits : dict
        For each other fit, the reason.
    estimated_cpu_seconds : float
        The approximate CPU time of all fits.
    """

    trials: Trials
    models: dict[str, Model]
    settings: FitSettings
    extra_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.fingerprints: dict[FitKey, dict[str, str]] = {}
        self.rejected_fits: dict[FitKey, TaskFailure] = {}
        self.estimated_cpu_seconds = 0.0
        self._data_flags: dict[FitKey, tuple[Flag, ...]] = {}
        data_flags = _find_data_flags(self.trials)
        self._serialized_models = {name: serialize_model(model) for name, model in self.models.items()}
        self._stored_columns = self._find_stored_columns()
        model_digests = {name: self._compute_model_digest(name) for name in self.models}
        for subject, trials in self.iterate_subjects():
            data_fingerprint = _compute_data_fingerprint(trials)
            settings_fingerprint = _compute_settings_fingerprint(self.settings, len(trials))
            for name, bound in self._admit_models(subject, trials).items():
                self._data_flags[subject, name] = (*data_flags.get(subject, ()), *find_response_flags(bound))
                self.fingerprints[subject, name] = {
                    **data_fingerprint,
                    "model": model_digests[name],
                    **settings_fingerprint,
                    "columns": compute_table_digest(select_columns(trials, self._stored_columns[name]).table),
                }
        admitted_names = {name for _, name in self.fingerprints}
        for (_, name), failure in self.rejected_fits.items():
            if name not in admitted_names:
                raise failure.to_exception(f"Model {name!r}")

    def iterate_subjects(self) -> Iterator[tuple[str, Trials]]:
        """Yield each subject with their trials as they are fitted."""
        for subject, trials in self.trials.by_subject():
            yield subject, self.settings.annotate_trials(trials, self.models.values())

    def iterate_jobs(self, keys: Collection[FitKey], *stream: str) -> Iterator[SubjectFitJob]:
        """Yield the job of each (subject, model name) in `keys`. `stream` selects other random numbers."""
        settings = self.settings
        pickled_models = {name: PickledByValue(model) for name, model in self.models.items()}
        for subject, trials in self.iterate_subjects():
            for name in self.models:
                if (subject, name) not in keys:
                    continue
                task = FitTask(
                    pickled_models[name],
                    select_columns(trials, self._stored_columns[name]),
                    settings.time_scale,
                    settings.engine,
                    settings.resolve_options(len(trials)),
                    derive_rng(settings.seed, subject, name, *stream),
                    format_fit_label(subject, name, *stream),
                )
                yield SubjectFitJob(
                    subject,
                    name,
                    task,
                    settings,
                    self._serialized_models[name],
                    self.fingerprints[subject, name],
                    self._data_flags[subject, name],
                )

    def _find_stored_columns(self) -> dict[str, set[str]]:
        """Return the columns stored with each model. Adding a model to a study must not change them."""
        extra_columns = {require_column(self.trials.table.columns, name) for name in self.extra_columns}
        extra_columns |= find_event_columns(self.trials.table)
        columns = {
            name: extra_columns | find_used_columns(model, (trials for _, trials in self.trials.by_subject()))
            for name, model in self.models.items()
        }
        if self.settings.engine.reads_all_model_columns:
            return dict.fromkeys(columns, set().union(*columns.values()))
        return columns

    def _compute_model_digest(self, name: str) -> str:
        digest = compute_json_digest(self._serialized_models[name])
        design_state = self.models[name].design_state
        if design_state.shared:
            return compute_json_digest([digest, serialize_design_state(design_state)])
        return digest

    def _admit_models(self, subject: str, trials: Trials) -> dict[str, BoundModel]:
        """Return the models that can be fitted to `subject`, and add the others to `rejected_fits`."""
        settings = self.settings
        admission = admit_models(
            self.models, trials, settings.time_scale, settings.engine, f"subject {subject}"
        )
        errors, admitted = dict(admission.errors), {}
        for name, bound in admission.bound_models.items():
            try:
                validate_row_order(bound)
            except Exception as error:
                errors[name] = error
            else:
                admitted[name] = bound
        for name in self.models:
            if name in errors:
                self.rejected_fits[subject, name] = TaskFailure.from_exception(errors[name])
        self.estimated_cpu_seconds += admission.estimated_cpu_seconds + _OVERHEAD_CPU_SECONDS * len(admitted)
        return admitted


def _compute_settings_fingerprint(settings: FitSettings, trial_count: int) -> dict[str, str]:
    resolved_options = vars(settings.resolve_options(trial_count))
    options = (settings.engine.name, settings.engine.fingerprint, resolved_options, settings.time_scale)
    return {
        "seed": str(settings.seed),
        "options": compute_json_digest(serialize_model(options)),
        "version": get_source_version(),
    }


def _compute_data_fingerprint(trials: Trials) -> dict[str, str]:
    fingerprint = {"data": compute_trials_digest(select_columns(clear_recording(trials), ()))}
    if recording := {name: trials[name].tolist() for name in RECORDING_COLUMNS if name in trials}:
        fingerprint["recording"] = compute_json_digest(recording)
    return fingerprint


def _find_data_flags(trials: Trials) -> dict[str, list[Flag]]:
    """Return the warnings of `trialwise check` by subject. They need every subject and column."""
    flags: dict[str, list[Flag]] = {}
    for warning in find_data_warnings(trials):
        flag = Flag(warning.flag, warning.about, warning.stored_text or warning.text)
        for subject in warning.subjects:
            flags.setdefault(subject, []).append(flag)
    return flags
