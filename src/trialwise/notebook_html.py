"""The HTML that objects display in a notebook. All text is escaped, and every part has a bounded size."""

from collections.abc import Iterable
from html import escape
from numbers import Real
from typing import NamedTuple

import pandas as pd

MAX_ROWS = 20
MAX_COLUMNS = 12
MAX_CELL_LENGTH = 300
MAX_PARAGRAPH_LENGTH = 1000
_MIN_FIXED_POINT_MAGNITUDE = 99.9


class Table(NamedTuple):
    """A table, without its index. `row_count` is its full length, if `frame` has only the first rows."""

    caption: str
    frame: pd.DataFrame
    row_count: int = 0


def render_html(title: str, blocks: Iterable[str | Table]) -> str:
    """Return `title`, and then each of `blocks` that is not empty as a paragraph or a table."""
    parts = [f"<p><strong>{_render_text(title, MAX_CELL_LENGTH)}</strong></p>"]
    for block in blocks:
        if isinstance(block, Table):
            parts.append(_render_table(block))
        elif block:
            parts.append(f"<p>{_render_text(block, MAX_PARAGRAPH_LENGTH)}</p>")
    return f"<div>{''.join(parts)}</div>"


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _render_table(table: Table) -> str:
    if table.frame.empty:
        return ""
    shown = table.frame.iloc[:MAX_ROWS, :MAX_COLUMNS]
    omitted_counts = {
        "more row": max(table.row_count, len(table.frame)) - len(shown),
        "more column": table.frame.shape[1] - shown.shape[1],
    }
    omitted = " and ".join(format_count(count, noun) for noun, count in omitted_counts.items() if count)
    alignments = ["right" if pd.api.types.is_numeric_dtype(dtype) else "left" for dtype in shown.dtypes]

    def render_row(tag: str, values: Iterable[object]) -> str:
        cells = (
            f'<{tag} style="text-align:{alignment}">{_render_cell(value)}</{tag}>'
            for value, alignment in zip(values, alignments, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(render_row("td", row) for row in shown.itertuples(index=False, name=None))
    return (
        f"<p><em>{_render_text(table.caption, MAX_CELL_LENGTH)}</em></p>"
        f'<table class="dataframe"><thead>{render_row("th", shown.columns)}</thead>'
        f"<tbody>{body}</tbody></table>" + (f"<p>… and {omitted}</p>" if omitted else "")
    )


def _render_cell(value: object) -> str:
    if pd.isna(value):
        return ""
    if not isinstance(value, Real):
        return _render_text(str(value), MAX_CELL_LENGTH)
    if not isinstance(value, float):
        return f"{value:,}"
    return format(value, "z,.1f" if abs(value) >= _MIN_FIXED_POINT_MAGNITUDE else "z#.3g")


def _render_text(text: str, max_length: int) -> str:
    markup = escape(text if len(text) <= max_length else text[: max_length - 1] + "…")
    # Every TeX delimiter has one of these characters. MathJax always skips <code>, whereas the class
    # that it ignores depends on its version and the front end's configuration.
    return f"<code>{markup}</code>" if "$" in text or "\\" in text else markup
