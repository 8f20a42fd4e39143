"""The picklable record of a task that raised."""

import re
import traceback
from dataclasses import dataclass

from trialwise.errors import FitError, InputError

# The directories of the file names in a traceback.
_DIRECTORY_PATTERN = re.compile(r'(?<=File ")[^"\n]*[/\\]')


@dataclass(frozen=True)
class TaskFailure:
    """Why one task gave no result.

    Attributes
    ----------
    message : str
    is_input_error : bool
        Whether the task raised `InputError`.
    trace : str
        The traceback of an unexpected exception; empty for `InputError` and `FitError`.
    """

    message: str
    is_input_error: bool = False
    trace: str = ""

    @staticmethod
    def from_exception(error: Exception) -> TaskFailure:
        """Return the record of `error`."""
        if isinstance(error, InputError | FitError):
            return TaskFailure(str(error), isinstance(error, InputError))
        # The traceback is stored with the results, and directory names often contain the user's name.
        trace = _DIRECTORY_PATTERN.sub("", "".join(traceback.format_exception(error)))
        return TaskFailure(f"{type(error).__name__}: {error}", trace=trace)

    def to_exception(self, context: str) -> Exception:
        """Return the `InputError` or `FitError` to raise, with `context` before the message."""
        error_type = InputError if self.is_input_error else FitError
        error = error_type(f"{context}: {self.message}")
        if self.trace:
            error.add_note(self.trace)
        return error
