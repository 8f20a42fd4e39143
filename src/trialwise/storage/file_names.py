"""File names from subjects' and models' names, which may be any text."""

import hashlib
import re

_SAFE_NAME_PATTERN = re.compile(r"[a-z0-9]+([._-][a-z0-9]+)*")
_WINDOWS_DEVICE_PATTERN = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?")
_MAX_NAME_LENGTH = 60


def make_file_stem(*names: str) -> str:
    """Return a portable file stem. Distinct `names` give distinct stems, also on a case-insensitive disk."""
    return "__".join(map(_sanitize_name, names))


def _sanitize_name(name: str) -> str:
    if (
        _SAFE_NAME_PATTERN.fullmatch(name)
        and not _WINDOWS_DEVICE_PATTERN.fullmatch(name)
        and len(name) <= _MAX_NAME_LENGTH
    ):
        return name
    readable = "-".join(re.findall(r"[A-Za-z0-9]+", name))[:_MAX_NAME_LENGTH] or "x"
    return f"{readable}+{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:12]}"
