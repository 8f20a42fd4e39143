"""The record of which files trialwise wrote in a directory, and with what contents."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

METADATA_DIRECTORY = ".trialwise"


class LedgerEntry(NamedTuple):
    """`name` is a POSIX path relative to the directory, and `owner` the kind of result that holds it."""

    name: str
    owner: str
    sha256: str
    size: int


def make_entry(name: str, owner: str, contents_path: Path) -> LedgerEntry:
    """Return the entry for the file `name`, with the digest and size of the file at `contents_path`."""
    with contents_path.open("rb") as file:
        return LedgerEntry(name, owner, hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


class Ledger:
    """An append-only file of JSON lines, shared by all processes that write to `directory`.

    An entry is appended before its file is renamed into position. After a kill between the two steps, the
    earlier contents are therefore still on record.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / METADATA_DIRECTORY / "files.jsonl"
        self._entries: dict[str, set[LedgerEntry]] = {}
        self._loaded_state: tuple[int, int] | None = None

    def get_entries(self, name: str) -> set[LedgerEntry]:
        """Return the recorded versions of the file `name`."""
        self._reload_if_changed()
        return self._entries.get(name, set())

    def list_names(self) -> list[str]:
        """Return the names of all recorded files."""
        self._reload_if_changed()
        return list(self._entries)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other writers during `append` and the rename that follows it, or during `compact`."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._path.with_suffix(".lock"), mode=0o666):
            yield

    def append(self, entries: Iterable[LedgerEntry], *, durable: bool) -> None:
        """Record `entries`. If `durable`, flush them to the disk."""
        self._reload_if_changed()
        added = [entry for entry in entries if entry not in self._entries.get(entry.name, ())]
        with self._path.open("ab") as file:
            # The leading newline ends a line that a kill or a full disk has truncated.
            file.write(b"\n" + _encode_entries(added) if added else b"")
            if durable:
                file.flush()
                os.fsync(file.fileno())
        self._index_entries(added)
        self._loaded_state = self._get_file_state()

    def compact(self) -> None:
        """Sort the entries, and drop those of deleted files and of replaced contents."""
        self._reload_if_changed()
        current: list[LedgerEntry] = []
        for name, entries in self._entries.items():
            if (path := self._directory / name).is_file():
                sha256 = make_entry(name, "", path).sha256 if len(entries) > 1 else None
                current += [entry for entry in entries if entry.sha256 == sha256] or entries
        temporary = self._path.with_suffix(".partial")
        with temporary.open("wb") as file:
            file.write(_encode_entries(sorted(current)))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self._path)

    def _get_file_state(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = self._path.stat()
            return status.st_size, status.st_mtime_ns
        return None

    def _reload_if_changed(self) -> None:
        if (state := self._get_file_state()) == self._loaded_state:
            return
        self._entries = {}
        self._loaded_state = state
        for line in self._path.read_bytes().splitlines() if state else ():
            # Without its entry, a file counts as the user's, which loses nothing.
            with suppress(ValueError, TypeError):
                name, owner, sha256, size = json.loads(line)
                self._index_entries([LedgerEntry(str(name), str(owner), str(sha256), int(size))])

    def _index_entries(self, entries: Iterable[LedgerEntry]) -> None:
        for entry in entries:
            self._entries.setdefault(entry.name, set()).add(entry)


def _encode_entries(entries: Iterable[LedgerEntry]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()
