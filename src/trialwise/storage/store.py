"""`ResultStore`: the only code that writes, replaces or deletes a file in an output directory."""

import os
import secrets
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

import filelock
import pandas as pd

from trialwise.errors import InputError
from trialwise.storage.csv_encoding import encode_csv
from trialwise.storage.documents import encode_document, read_document
from trialwise.storage.format_1_detection import find_format_1_outputs, is_format_1_output
from trialwise.storage.ledger import METADATA_DIRECTORY, Ledger, make_entry
from trialwise.storage.signatures import is_self_identifying

type Owner = Literal[
    "study", "validation", "network", "sensitivity", "group", "simulation", "power", "export"
]
type OutputPath = str | Path  # relative to the store's directory, or an absolute path inside it
type Fingerprint = Mapping[str, str]  # a digest of each input that a result depends on

_MAX_LISTED_FILES = 5


def describe_difference(stored: Fingerprint, requested: Fingerprint) -> str:
    """Return the parts in which two fingerprints differ, as in "data and seed"."""
    return " and ".join(part for part in {**requested, **stored} if stored.get(part) != requested.get(part))


class ResultStore:
    """The files of one kind of result in a directory.

    The store replaces or deletes a file only if it wrote that file for the same `owner`, the contents have
    not changed since, and the file is none of the `inputs`. Every write is atomic.

    Parameters
    ----------
    directory
        The output directory. It is created by the first write.
    owner
        The kind of result. A study cannot replace a simulated table of the same name, for example.
    inputs
        The files that the run has read.
    """

    def __init__(
        self, directory: str | os.PathLike[str], owner: Owner, inputs: Iterable[OutputPath] = ()
    ) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self.owner = owner
        self._input_file_ids = {_get_file_id(Path(path).expanduser()) for path in inputs} - {None}
        self._ledger = Ledger(self.directory)
        self._has_written = False

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory against other runs. The system releases it if this process is killed."""
        path = self.directory / METADATA_DIRECTORY / "run.lock"
        lock = filelock.FileLock(path, timeout=0, mode=0o666)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing to {self.directory}. Wait for it, or choose another `out`."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.directory}: {error.strerror}. `out` must be a writable directory."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # the next run repeats this
                self._clean_up()
            lock.release()
            with suppress(OSError):
                if list(path.parent.iterdir()) in ([], [path]):  # a rejected run leaves no file
                    path.unlink(missing_ok=True)
                    path.parent.rmdir()

    def owns_file(self, name: OutputPath) -> bool:
        """Return whether `name` exists, and this store may replace or delete it."""
        path = self.directory / name
        if path.is_symlink() or not path.is_file() or _get_file_id(path) in self._input_file_ids:
            return False
        relative_name = self._get_relative_name(name)
        with suppress(OSError):  # an unreadable file cannot be identified
            entries = self._ledger.get_entries(relative_name)
            if entries and make_entry(relative_name, self.owner, path) in entries:
                return True
            if any(entry.owner == self.owner for entry in entries) and path.stat().st_size == 0:
                return True  # a power cut came before the contents reached the disk
            return is_self_identifying(self.directory, relative_name, entries) or (
                not entries and is_format_1_output(self.directory, relative_name, self.owner)
            )
        return False

    def require_writable(self, names: Iterable[OutputPath]) -> None:
        """Raise InputError if any of `names` is a file that this store does not own."""
        paths = [self.directory / name for name in names]
        for directory in {parent for path in paths for parent in path.parents}:
            if os.path.lexists(directory) and not directory.is_dir():
                raise InputError(f"Cannot write to {directory}: it is not a directory. Choose another `out`.")
        blocked = [
            path for path in dict.fromkeys(paths) if os.path.lexists(path) and not self.owns_file(path)
        ]
        if not blocked:
            return
        first, *others = blocked
        message = (
            f"Cannot write {first}: {self._describe_write_conflict(first)}. Move or rename it, or choose "
            "another `out`. trialwise only ever replaces its own unchanged results."
        )
        if others:
            listed = ", ".join(map(self._get_relative_name, others[:_MAX_LISTED_FILES]))
            ending = ", ..." if len(others) > _MAX_LISTED_FILES else "."
            message += f" Other conflicting files: {listed}{ending}"
        raise InputError(message)

    def prepare_outputs(
        self,
        outputs: Iterable[OutputPath],
        conflicts: Mapping[Path, str],
        obsolete: Iterable[OutputPath] = (),
        *,
        overwrite: bool,
    ) -> None:
        """Refuse a run before it changes anything, or delete the results that it supersedes.

        Parameters
        ----------
        outputs
            The files that the run may write.
        conflicts
            Another run's results, each with a description. They are deleted if `overwrite`, and otherwise
            stop the run.
        obsolete
            Files derived from `conflicts`. Those that the store owns are deleted with them.
        """
        self.require_writable([*outputs, *conflicts])
        if conflicts and not overwrite:
            raise InputError(
                f"{self.directory} holds {next(iter(conflicts.values()))}. Nothing was changed. Choose "
                "another `out`, or pass `overwrite=True` to delete the earlier results."
            )
        # In this order, no table outlives the results behind it if the run is interrupted.
        self.delete_files([*obsolete, *conflicts])

    def delete_files(self, names: Iterable[OutputPath]) -> None:
        """Delete those of `names` that the store owns."""
        for path in [self.directory / name for name in names if self.owns_file(name)]:
            with _translate_os_error(path):
                path.unlink(missing_ok=True)

    @contextmanager
    def open(self, name: OutputPath, *, durable: bool = False) -> Iterator[BinaryIO]:
        """Yield a file that replaces `name` if the block succeeds. If `durable`, it survives a power cut."""
        path = self.directory / name
        self.require_writable([path])
        # Beside the target, the file inherits the directory's permissions. On Windows, one that is made in
        # a private temporary directory stays private after the rename.
        temporary = path.with_name(self._get_temporary_name(secrets.token_hex(4)))
        try:
            with _translate_os_error(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with temporary.open("xb") as file:
                    yield file
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                self._commit_file(temporary, path, durable)
        finally:
            with suppress(OSError):
                temporary.unlink()

    def write_bytes(self, name: OutputPath, contents: bytes, *, durable: bool = False) -> None:
        """Replace the file `name` by `contents`."""
        with self.open(name, durable=durable) as file:
            file.write(contents)

    def write_table(self, name: OutputPath, frames: pd.DataFrame | Iterable[pd.DataFrame]) -> None:
        """Write a table, or a stream of tables with the same columns, as the CSV file `name`."""
        with self.open(name) as file:
            file.writelines(encode_csv(frames))

    def write_document(self, name: OutputPath, fields: Mapping[str, Any], *, durable: bool = False) -> None:
        """Write `fields` as the checksummed JSON document `name`."""
        self.write_bytes(name, encode_document(fields), durable=durable)

    def write_result(self, name: OutputPath, fingerprint: Fingerprint, result: Mapping[str, Any]) -> None:
        """Store the JSON data `result`, which `read_result` returns only for the same `fingerprint`."""
        self.write_document(name, {"fingerprint": fingerprint, "result": result})

    def read_result(self, name: OutputPath, fingerprint: Fingerprint) -> dict[str, Any] | None:
        """Return a stored result, or None if it is missing, damaged or has another `fingerprint`."""
        with suppress(InputError):
            fields = read_document(self.directory / name)
            if fields.get("fingerprint") == fingerprint:
                return fields.get("result")
        return None

    def _commit_file(self, temporary: Path, path: Path, durable: bool) -> None:
        entries = [make_entry(self._get_relative_name(path), self.owner, temporary)]
        if not self._has_written:
            entries += [
                make_entry(name, self.owner, self.directory / name)
                for name in find_format_1_outputs(self.directory, self.owner)
                if not self._ledger.get_entries(name)
            ]
        with self._ledger.lock():
            self.require_writable([path])  # the user may have saved it in the meantime
            self._ledger.append(entries, durable=durable)
            self._has_written = True
            temporary.replace(path)

    def _clean_up(self) -> None:
        """Compact the ledger, and delete the temporary files of killed runs."""
        if not self._has_written:
            return
        with self._ledger.lock():
            self._ledger.compact()
        for directory in {(self.directory / name).parent for name in self._ledger.list_names()}:
            for path in directory.glob(self._get_temporary_name("*")):
                path.unlink()

    def _describe_write_conflict(self, path: Path) -> str:
        owners = {entry.owner for entry in self._ledger.get_entries(self._get_relative_name(path))}
        if _get_file_id(path) in self._input_file_ids:
            return "it is an input of this run"
        if path.is_symlink() or not path.is_file():
            return "it is a directory, a link or a device"
        if self.owner in owners:
            return "it has changed since trialwise wrote it"
        if owners:
            return f"it belongs to another kind of result ({min(owners)})"
        return "trialwise has no record of writing the file that is there"

    def _get_relative_name(self, name: OutputPath) -> str:
        return (self.directory / name).relative_to(self.directory).as_posix()

    def _get_temporary_name(self, token: str) -> str:
        return f".trialwise-{self.owner}-{token}.partial"


def _get_file_id(path: Path) -> Hashable:
    """Return what identifies a file under any spelling of its path, or None if it is missing."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino or path.resolve()  # some network drives number every file 0
    return None


@contextmanager
def _translate_os_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Check that its directory is writable and has "
            "free space, and that no other program has the file open."
        ) from error
