"""From a trial's `file` and `row` to its location in the user's input."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pandas as pd

from trialwise.arrays import Array


@dataclass(frozen=True, eq=False)
class RowNumbering:
    """Describes the data rows of one file as the user sees them, such as "line 42".

    Attributes
    ----------
    prefix, suffix
        The text before and after the number.
    numbers
        The number of the first row if the rows are consecutive, or else each row's number by its index.
    """

    prefix: str
    numbers: int | pd.Series
    suffix: str = ""

    def describe_row(self, row: int) -> str:
        """Return the location of the data row with index `row`."""
        number = self.numbers[row] if isinstance(self.numbers, pd.Series) else self.numbers + row
        return f"{self.prefix} {number}{self.suffix}"

    def select_rows(self, rows: Array) -> RowNumbering:
        """Return the numbering of the rows with the distinct indices `rows`."""
        if not isinstance(self.numbers, pd.Series):
            return self
        return replace(self, numbers=self.numbers.reindex(rows, fill_value=0))


INDEX_NUMBERING = RowNumbering("row", 0, " (counting from 0)")


@dataclass(frozen=True, eq=False)
class RowLocator:
    """The `numberings` of the input files, by name. A data frame has the name ""."""

    numberings: Mapping[str, RowNumbering] = field(default_factory=dict)

    def describe_row(self, file: str, row: int) -> str:
        """Return the location of the data row with index `row` in `file`."""
        return self.numberings.get(file, INDEX_NUMBERING).describe_row(row)

    def select_rows(self, frame: pd.DataFrame) -> RowLocator:
        """Return the locator of the `file` and `row` columns of `frame` alone."""
        if not self.numberings or "file" not in frame:
            return RowLocator()
        rows_by_file = frame.groupby("file", sort=False)["row"].unique()
        return RowLocator(
            {
                str(file): self.numberings.get(str(file), INDEX_NUMBERING).select_rows(rows)
                for file, rows in rows_by_file.items()
            }
        )
