"""Reading errors that say, as data, which options resolve them."""

from typing import Any

from trialwise.errors import InputError

type Options = dict[str, Any]
"""Keyword arguments of `read`."""


class ReadError(InputError):
    """Data that can be read with further options.

    `remedies` has one set of options for each plausible reading; each resolves this fault alone.
    `solutions` has the complete sets of options that were tried and read the data.
    """

    def __init__(self, message: str, *remedies: Options) -> None:
        super().__init__(message)
        self.remedies = remedies
        self.solutions: list[Options] = []


class NoTableError(InputError):
    """A file without rows. Among other files it is skipped, with a note."""
