"""The order in which a table's groups become panels, colours and ticks."""

from typing import Any

import pandas as pd


def get_ordered_levels(column: pd.Series) -> list[Any]:
    """Return the distinct values: ascending if all are numeric, and otherwise by first appearance.

    A table over subjects lists numeric levels out of order if the first subject lacks some.
    """
    levels = pd.Series(column.unique())
    numbers = pd.to_numeric(levels, errors="coerce")
    return list(levels if numbers.hasnans else levels.iloc[numbers.argsort()])


def split_groups(
    table: pd.DataFrame, column: str, max_count: int | None = None
) -> list[tuple[Any, pd.DataFrame]]:
    """Return (level, rows) for the first `max_count` levels of `column`, as `get_ordered_levels` sorts."""
    groups = dict(iter(table.groupby(column, sort=False)))
    return [(level, groups[level]) for level in get_ordered_levels(table[column])[:max_count]]
