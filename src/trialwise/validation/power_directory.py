"""A power analysis's output directory: one small file for each finished study, so that a run can resume."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from trialwise.storage.documents import read_document
from trialwise.storage.store import ResultStore, describe_difference

POWER_TABLE_FILE = "power.csv"
POWER_STUDIES_FILE = "power_studies.csv"
POWER_TRUTH_FILE = "power_truth.csv"
POWER_FIGURE_FILE = "power.png"
_MANIFEST_FILE = "power.json"
_DERIVED_FILES = (POWER_TABLE_FILE, POWER_STUDIES_FILE, POWER_TRUTH_FILE, POWER_FIGURE_FILE)
_STUDY_DIRECTORY = "studies"


class StudyKey(NamedTuple):
    """A simulated study's size, and its number from 1."""

    subjects: int
    trials: int
    study: int


@dataclass(frozen=True)
class PowerDirectory:
    """The stored studies in `store`. `fingerprint` has digests of all that they depend on but their keys."""

    store: ResultStore
    fingerprint: dict[str, str]

    def _get_study_path(self, key: StudyKey) -> str:
        return f"{_STUDY_DIRECTORY}/{key.subjects}x{key.trials}-{key.study}.json"

    def load_study(self, key: StudyKey) -> dict[str, Any] | None:
        """Return the stored result, or None if its file is missing, corrupt or from another run."""
        return self.store.read_result(self._get_study_path(key), self.fingerprint)

    def save_study(self, key: StudyKey, result: dict[str, Any]) -> None:
        self.store.write_result(self._get_study_path(key), self.fingerprint, result)

    def prepare_directory(self, missing_keys: Collection[StudyKey], overwrite: bool) -> None:
        """Write the manifest. Another run's results raise `InputError`, unless `overwrite` deletes them."""
        store = self.store
        conflicts = {}
        previous = self.fingerprint
        if store.owns_file(_MANIFEST_FILE):
            previous = read_document(store.directory / _MANIFEST_FILE)["fingerprint"]
        if difference := describe_difference(previous, self.fingerprint):
            studies = filter(store.owns_file, store.directory.glob(f"{_STUDY_DIRECTORY}/*.json"))
            conflicts = dict.fromkeys(studies, f"a power analysis that differs in its {difference}")
        outputs = [_MANIFEST_FILE, *_DERIVED_FILES, *map(self._get_study_path, missing_keys)]
        store.prepare_outputs(outputs, conflicts, _DERIVED_FILES if conflicts else (), overwrite=overwrite)
        store.write_document(_MANIFEST_FILE, {"fingerprint": self.fingerprint}, durable=True)
