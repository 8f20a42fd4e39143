"""Versioned JSON documents with a checksum: manifests, check results and validation data sets."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trialwise.errors import InputError

# Independent of the fit file's format.
DOCUMENT_FORMAT_VERSION = 2
DOCUMENT_SIGNATURE = b'{"trialwise_format": '


def encode_document(fields: Mapping[str, Any]) -> bytes:
    """Return `fields` as JSON, preceded by the format version and a checksum."""
    # The round trip gives the checksum the values that a reader parses. A network gives float32.
    parsed = json.loads(json.dumps(fields, default=float))
    return json.dumps(
        {"trialwise_format": DOCUMENT_FORMAT_VERSION, "checksum": _compute_checksum(parsed), **parsed}
    ).encode()


def read_document(path: Path) -> dict[str, Any]:
    """Return the fields of the document at `path`, migrated to the current format.

    Raises
    ------
    InputError
        If the file is unreadable, fails its checksum or has an unknown format.
    """
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("trialwise_format", None)
        checksum = fields.pop("checksum", None)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError, TypeError, AttributeError:
        raise make_corruption_error(path) from None
    if version == DOCUMENT_FORMAT_VERSION and checksum == _compute_checksum(fields):
        return fields
    if checksum is None and version == 1:  # the same fields, without a checksum
        return fields
    if checksum is None and version is None and "run" in fields:  # a validation data set of format 1
        return {"fingerprint": fields.pop("run"), "result": fields}
    if isinstance(version, int) and version > DOCUMENT_FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this trialwise reads formats "
            f"1 to {DOCUMENT_FORMAT_VERSION}. Upgrade trialwise."
        )
    raise make_corruption_error(path)


def make_corruption_error(path: Path) -> InputError:
    """Return the error for a document at `path` that cannot be parsed or verified."""
    return InputError(
        f"{path} is damaged, was edited, or was not written by trialwise. Restore it, or move it away and "
        "run the command that wrote it again."
    )


def _compute_checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
