"""Recognising fits and documents, which identify themselves.

Fits may be gathered from several runs, and a damaged fit or result is computed again, so their ownership
cannot rest on the ledger alone.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import h5py

from trialwise.errors import InputError
from trialwise.storage import documents, fit_file
from trialwise.storage.checksums import read_trailer
from trialwise.storage.file_names import make_file_stem
from trialwise.storage.ledger import LedgerEntry

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_RESULT_SIGNATURES = (documents.DOCUMENT_SIGNATURE, b'{"run": ')  # the second is a data set's in format 1
_FIT_PATTERNS = ("fits/*.nc", "pooled/fits/*.nc")
_RESULT_PATTERNS = ("checks/**/*.json", "datasets/*.json", "studies/*.json")
_MANIFEST_FILES = ("study.json", "validation.json")


def is_self_identifying(directory: Path, name: str, entries: Collection[LedgerEntry]) -> bool:
    """Return whether a file that matches none of its ledger `entries` is trialwise's nonetheless.

    An unreadable fit or result is damaged if it has its recorded size or still starts as trialwise's files
    do. Otherwise the user has edited or replaced it.
    """
    path = directory / name
    has_recorded_size = any(entry.size == path.stat().st_size for entry in entries)
    if any(Path(name).full_match(pattern) for pattern in _FIT_PATTERNS):
        try:
            record = fit_file.read_record(path)
        except fit_file.CorruptFitError:
            return has_recorded_size or (
                _starts_with(path, _HDF5_SIGNATURE) and not _was_saved_by_other_software(path)
            )
        except InputError:
            return False
        return not entries and path.stem == make_file_stem(record.subject, record.model)
    if any(Path(name).full_match(pattern) for pattern in _RESULT_PATTERNS):
        return has_recorded_size or any(_starts_with(path, signature) for signature in _RESULT_SIGNATURES)
    if name in _MANIFEST_FILES and not entries:
        with suppress(InputError):
            documents.read_document(path)
            return True
    return False


def _starts_with(path: Path, signature: bytes) -> bool:
    """A file that was truncated inside its signature counts too."""
    with path.open("rb") as file:
        return signature.startswith(file.read(len(signature)))


def _was_saved_by_other_software(path: Path) -> bool:
    """Corruption leaves a fit's trailer, and truncation an unreadable file. Saving with HDF5 does neither."""
    with suppress(OSError, RuntimeError), path.open("rb") as raw:
        if not read_trailer(raw):
            h5py.File(raw, "r").close()
            return True
    return False
