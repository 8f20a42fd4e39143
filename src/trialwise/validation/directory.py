"""A validation's output directory: one small file for each finished data set, so that a run can resume."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trialwise.errors import InputError
from trialwise.execution.failure import TaskFailure
from trialwise.storage.documents import make_corruption_error, read_document
from trialwise.storage.file_names import make_file_stem
from trialwise.storage.store import ResultStore, describe_difference
from trialwise.validation.replication import RowsByTable

type DatasetKey = tuple[str, int]  # the simulated model, and the data set's number from 1

VALIDATION_MANIFEST_FILE = "validation.json"
# Each table's file, by its name in a Validation. `fit` writes none of them, so both can share a directory.
VALIDATION_TABLE_FILES = {
    "estimates": "recovery_estimates.csv",
    "paths": "recovery_paths.csv",
    "evidence": "recovery_evidence.csv",
    "failures": "recovery_failures.csv",
    "recovery": "recovery.csv",
    "calibration": "calibration.csv",
    "ecdf": "calibration_ecdf.csv",
    "confusion": "confusion.csv",
    "reliability": "reliability.csv",
    "calibration_error": "calibration_error.csv",
}


@dataclass
class ValidationDirectory:
    """The stored state of one validation. Its fields, but `store` and `failures`, are the manifest's.

    Attributes
    ----------
    store : ResultStore
    models : list of str
    datasets : int
        The number of data sets of each model.
    at_fits : bool
        Whether the true values come from fits, and not from the prior.
    fingerprint : dict of str to str
        Digests of everything that a data set's results depend on, which excludes `datasets`.
    failures : dict
        The data sets that failed in this run.
    """

    store: ResultStore
    models: list[str]
    datasets: int
    at_fits: bool
    fingerprint: dict[str, str]
    failures: dict[DatasetKey, TaskFailure] = field(default_factory=dict)

    @staticmethod
    def from_directory(directory: Path) -> ValidationDirectory:
        """Read the manifest in `directory`. Raises `InputError` if it is missing or corrupt."""
        path = directory / VALIDATION_MANIFEST_FILE
        if not path.is_file():
            raise InputError(f"{directory} holds no validation. Give the output directory of a validation.")
        try:
            return ValidationDirectory(ResultStore(directory, "validation"), **read_document(path))
        except TypeError:
            raise make_corruption_error(path) from None

    def iterate_dataset_keys(self) -> Iterator[DatasetKey]:
        """Yield the keys with the models interleaved, so that an interrupted run is balanced."""
        return ((model, number) for number in range(1, self.datasets + 1) for model in self.models)

    def _get_dataset_path(self, key: DatasetKey) -> Path:
        return self.store.directory / "datasets" / f"{make_file_stem(key[0], str(key[1]))}.json"

    def get_figure_path(self, kind: str, *model: str) -> Path:
        return self.store.directory / f"{make_file_stem(kind, *model)}.png"

    def load_result(self, key: DatasetKey) -> RowsByTable | None:
        """Return the stored rows, or None if the file is missing, corrupt or from another run."""
        return self.store.read_result(self._get_dataset_path(key), self.fingerprint)

    def record_result(self, key: DatasetKey, rows: RowsByTable | TaskFailure) -> None:
        """Store the rows of one data set, or add its failure to `failures`."""
        if isinstance(rows, TaskFailure):
            self.failures[key] = rows
        else:
            self.store.write_result(self._get_dataset_path(key), self.fingerprint, rows)

    def _list_output_paths(self) -> list[Path]:
        figure_paths = [
            self.get_figure_path(kind, model) for kind in ("calibration", "recovery") for model in self.models
        ]
        return [
            *(self.store.directory / name for name in VALIDATION_TABLE_FILES.values()),
            *figure_paths,
            self.get_figure_path("confusion"),
        ]

    def prepare_directory(self, overwrite: bool) -> None:
        """Write the manifest. Another run's results raise `InputError`, unless `overwrite` deletes them."""
        store = self.store
        previous = None
        if (store.directory / VALIDATION_MANIFEST_FILE).exists():
            previous = ValidationDirectory.from_directory(store.directory)
        conflicts = {}
        if previous is None:
            # Data sets carry their fingerprint, so those of this run are reusable without the manifest.
            stale_paths = [
                self._get_dataset_path(key)
                for key in self.iterate_dataset_keys()
                if self.load_result(key) is None
            ]
            if len(stale_paths) == self.datasets * len(self.models):
                stale_paths += self._list_output_paths()
            conflicts = {
                path: f"{path.name} from another run" for path in stale_paths if store.owns_file(path)
            }
        elif difference := describe_difference(previous.fingerprint, self.fingerprint):
            stale_paths = [*previous._list_output_paths(), *store.directory.glob("datasets/*__*.json")]
            conflicts = {
                path: f"a validation that differs in its {difference}"
                for path in stale_paths
                if store.owns_file(path)
            }
        outputs = [
            store.directory / VALIDATION_MANIFEST_FILE,
            *self._list_output_paths(),
            *map(self._get_dataset_path, self.iterate_dataset_keys()),
        ]
        store.prepare_outputs(outputs, conflicts, overwrite=overwrite)
        fields = {name: getattr(self, name) for name in ("models", "datasets", "at_fits", "fingerprint")}
        store.write_document(VALIDATION_MANIFEST_FILE, fields, durable=True)
