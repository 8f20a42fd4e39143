"""The file format of networks and checkpoints: a NumPy archive of array groups and versioned JSON."""

import json
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.errors import InputError
from trialwise.storage.migrations import migrate_component_names
from trialwise.storage.store import ResultStore

ARCHIVE_FORMAT_VERSION = 2


def write_archive(path: Path, metadata: Mapping[str, Any], **groups: Arrays) -> None:
    """Write `metadata` as JSON, and each array under the key "group/name", atomically."""
    encoded_metadata = json.dumps({"version": ARCHIVE_FORMAT_VERSION, **metadata}).encode()
    arrays: dict[str, Any] = {
        f"{group}/{name}": array for group in groups for name, array in groups[group].items()
    }
    with ResultStore(path.parent, "network").open(path.name) as file:
        np.savez(file, about=np.frombuffer(encoded_metadata, np.uint8), **arrays)


def read_archive(path: Path, remedy: str) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    """Return the metadata and the array groups.

    Raises
    ------
    InputError
        If a checksum fails or the format is unsupported. The message ends with `remedy`.
    """
    groups: dict[str, dict[str, Array]] = defaultdict(dict)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            metadata = json.loads(archive["about"].tobytes())
            version = metadata.pop("version")
            for key in archive:
                group, _, name = key.partition("/")
                groups[group][name] = archive[key]
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or was not written by trialwise ({error}). {remedy}") from error
    if version == 1:
        return migrate_component_names(metadata), groups
    if version != ARCHIVE_FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this trialwise reads format {ARCHIVE_FORMAT_VERSION}. {remedy}"
        )
    return metadata, groups
