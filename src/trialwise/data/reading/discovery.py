"""From paths, directories and archives to the data files, in order."""

import glob
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from trialwise.data.cells import format_values
from trialwise.data.reading.chronology import order_paths
from trialwise.data.reading.formats import ARCHIVE_SUFFIXES, DATA_SUFFIXES, get_format_suffix
from trialwise.data.reading.shell import quote_argument
from trialwise.data.reading.tables import validate_byte_count
from trialwise.errors import InputError

type InputPath = Path | zipfile.Path

_BIDS_FILE = re.compile(r"(sub-[^_]+)_.*(events|beh)\.(tsv|TSV)$")
_BIDS_DIRECTORY = re.compile(r"(sub|ses)-.*|func|beh|i?eeg|meg|nirs|pet|motion")
_JATOS_DIRECTORY = re.compile(r"study_result_\d+|comp-result_\d+")
# Beside other tables, these are usually the experiment's own state or a backup.
_SECONDARY_SUFFIXES = (".mat", ".sav", ".zsav", ".gz", ".bz2", ".xz")


def find_files(sources: Sequence[str | os.PathLike[str]]) -> tuple[list[InputPath], list[str]]:
    """Return each data file once, and notes on the files that were skipped."""
    paths: list[Path] = []
    for source in sources:
        path = Path(source).expanduser()
        # PowerShell, cmd.exe and Python leave wildcards to the program.
        matches = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path)))]
        if not matches:
            raise InputError(f"There is no file or directory {path}.")
        paths += matches
    files: dict[str, InputPath] = {}
    notes: list[str] = []
    for path in order_paths(paths):
        for file in _expand_path(path, notes):
            files.setdefault(os.path.realpath(str(file)), file)
    validate_byte_count(sum(map(_get_size, files.values())))
    return list(files.values()), notes


def get_subject_from_path(path: PurePath) -> str | None:
    """Return the subject that a BIDS or JATOS path names."""
    if match := _BIDS_FILE.match(path.name):
        return match[1]
    directories = [part for part in path.parts[-3:-1] if _JATOS_DIRECTORY.fullmatch(part)]
    return directories[0] if len(directories) == 2 else None


def get_disk_path(file: InputPath) -> str:
    """Return the absolute path of a file, or of the archive that holds it."""
    return os.path.abspath(file if isinstance(file, Path) else str(file.root.filename))


def _get_size(file: InputPath) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size


def _expand_path(path: Path, notes: list[str]) -> list[InputPath]:
    if path.is_dir():
        return _find_directory_files(path, notes)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Save the data to a file, and name that.")
    if path.suffix.lower() not in ARCHIVE_SUFFIXES:
        return [path]
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} cannot be read as a ZIP archive. Download it again.")
    directory = zipfile.Path(path)
    # An archive usually wraps its files in one directory.
    while len(children := _list_directory(directory)) == 1 and children[0].is_dir():
        directory = children[0]
    return _find_directory_files(directory, notes)


def _list_directory[T: (Path, zipfile.Path)](directory: T) -> list[T]:
    hidden = (".", "~$", "readme", "__macosx")
    return [path for path in directory.iterdir() if not path.name.lower().startswith(hidden)]


def _walk_directories(directory: InputPath, pattern: re.Pattern[str]) -> Iterator[InputPath]:
    """Yield the files of a directory, and of the subdirectories whose names match `pattern`."""
    for path in _list_directory(directory):  # type: ignore[type-var]
        if not path.is_dir():
            yield path
        elif pattern.fullmatch(path.name):
            yield from _walk_directories(path, pattern)


def _find_directory_files(directory: InputPath, notes: list[str]) -> list[InputPath]:
    """Return a BIDS data set's events files, a JATOS export's results, or else the directory's data files."""
    # Other directories of a BIDS data set, such as derivatives, hold copies.
    if files := [
        path for path in _walk_directories(directory, _BIDS_DIRECTORY) if _BIDS_FILE.match(path.name)
    ]:
        if len(tasks := {task for path in files for task in re.findall(r"_task-([^_]+)", path.name)}) > 1:
            raise InputError(
                f"The directory {directory} holds the tasks {format_values(sorted(tasks))}. "
                "Name one task's files."
            )
        return order_paths(sorted(files, key=str))
    files = list(_walk_directories(directory, _JATOS_DIRECTORY))
    results = [
        path for path in files if path.name == "data.txt" and get_subject_from_path(PurePath(str(path)))
    ]
    files = results or [path for path in files if get_format_suffix(path.name) in DATA_SUFFIXES]
    if not files:
        raise InputError(f"The directory {directory} holds no data file ({', '.join(DATA_SUFFIXES)}).")
    secondary = sorted(path.name for path in files if path.suffix.lower() in _SECONDARY_SUFFIXES)
    if 0 < len(secondary) < len(files):
        files = [path for path in files if path.suffix.lower() not in _SECONDARY_SUFFIXES]
        notes.append(f"Skipped files of another format: {format_values(secondary)}.")
    if len(suffixes := {path.suffix.lower() for path in files}) > 1:
        pattern = quote_argument(PurePath(str(directory), "*" + min(suffixes)).as_posix())
        remedy = "Name" if isinstance(directory, Path) else "Extract the archive and name"
        raise InputError(
            f"The directory {directory} holds several kinds of file ({format_values(sorted(suffixes))}), "
            f"which may be the same trials twice. {remedy} the files, as in {pattern}."
        )
    return order_paths(sorted(files, key=str))
