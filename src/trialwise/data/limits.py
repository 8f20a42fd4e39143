"""Limits on the size of the input. docs/data.md states them."""

MAX_BYTES = 1_000_000_000
MAX_ROWS = 20_000_000
MAX_SUBJECTS = 100_000
MAX_TRIALS = 200_000
