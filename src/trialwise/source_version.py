"""Identifying the package's source: two commits may carry one version number."""

import hashlib
from functools import cache
from pathlib import Path

import trialwise

PACKAGE_DIRECTORY = Path(__file__).parent


@cache
def get_source_version() -> str:
    """Return the version and a digest of the source, as in "0.1.0+d00a9971".

    The digest is the same on every platform, whichever line endings Git has checked out.
    """
    paths = {path.relative_to(PACKAGE_DIRECTORY).as_posix(): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    digest = hashlib.sha256()
    for name, path in sorted(paths.items()):
        digest.update(f"{name}\0{path.read_text(encoding='utf-8')}\0".encode())
    return f"{trialwise.__version__}+{digest.hexdigest()[:8]}"
