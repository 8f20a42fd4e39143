"""Where results are kept when there is no output directory."""

import shutil
import tempfile
import weakref
from pathlib import Path


class ManagedTemporaryDirectory:
    """A temporary directory that is deleted with the last reference to it.

    `tempfile.TemporaryDirectory` would issue a ResourceWarning at that point.
    """

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="trialwise-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
