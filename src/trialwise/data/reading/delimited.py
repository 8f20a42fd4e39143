"""Delimited text. CleverCSV detects the separator and PyArrow parses; this module finds the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from trialwise.arrays import Array
from trialwise.data import limits
from trialwise.data.cells import parse_number
from trialwise.data.reading.tables import (
    HEADER_SEARCH_ROWS,
    MAX_FOOTER_ROWS,
    SUMMARY_LABEL,
    RawTable,
    find_header,
    validate_row_count,
)
from trialwise.data.row_locator import RowNumbering
from trialwise.errors import InputError

type Record = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""

_WHITE_SPACE = " "
_END_OF_TEXT = "\0end"


@dataclass(frozen=True)
class Layout:
    """`separator` is a space for any run of white space. `header_line_count` lines precede the data."""

    separator: str
    names: list[str]
    header_line_count: int


def read_delimited(text: str, title: str) -> RawTable:
    """Read the cells as text. Raises `InputError` for a row with too few or too many cells."""
    data = text.replace("\r\n", "\n").replace("\r", "\n").encode()
    sample = list(islice(_iterate_lines(data), HEADER_SEARCH_ROWS))
    if not "".join(sample).strip():
        return RawTable(pd.DataFrame())
    layout = _detect_layout(sample, _detect_separator(sample, title))
    body = b"".join(data.split(b"\n", layout.header_line_count)[layout.header_line_count :]).rstrip(b"\n")
    if not body:
        return RawTable(pd.DataFrame())
    first_line, line_count = layout.header_line_count + 1, body.count(b"\n") + 1
    if _is_standard_csv(body, layout):
        with suppress(pa.ArrowInvalid):  # _standardize names the line, or finds that it is a note
            cells = _parse(body, layout.separator, layout.names)
            if len(cells) == line_count:
                return RawTable(cells, RowNumbering("line", first_line))
    body, line_numbers, footer_count = _standardize(body, layout, title)
    cells = _parse(body, ",", layout.names) if body else pd.DataFrame()
    return RawTable(cells, RowNumbering("line", pd.Series(line_numbers)), footer_count=footer_count)


def _iterate_lines(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8")


def _blank_comment(line: str) -> str:
    """fast-dm allows a comment on any line. The space tells it from a colour, such as #ff0000."""
    return "\n" if line.split(maxsplit=1)[:1] == ["#"] else line


def _iterate_records(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[Record]:
    """Yield each record that is not an empty line."""
    if separator == _WHITE_SPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    else:
        padding = " \t\n".replace(separator, "")
        lines = (line if line.strip(padding) else "" for line in lines)
    csv.field_size_limit(limits.MAX_BYTES)  # jsPsych puts whole recordings in one cell
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_number = first_line
    for cells in reader:
        if cells:
            yield line_number, cells
        line_number = first_line + reader.line_num


def _detect_separator(lines: list[str], title: str) -> str:
    # Only the table's shape matters. Long cells and many lines would make detection slow.
    text = re.sub(r'(?:"[^"]*")+|[\'~\\\0]', "x", "".join(lines))
    shape = [line for line in re.sub(r" *([,;|\t]) *", r"\1", text).splitlines() if line]
    if not re.search(r"[\t;| ]", text):  # only a comma is possible, and CleverCSV is slow to import
        return ","
    import clevercsv

    dialect = clevercsv.Detector().detect("\n".join(shape[:4] + shape[4:][-12:]), delimiters="\t;,| ")
    separator = (dialect and dialect.delimiter) or ","
    is_fast_dm = title.lower().endswith(".dat") or re.match(r"#.*\b(RESPONSE|TIME)\b", lines[0])
    return _WHITE_SPACE if is_fast_dm and separator == "\t" else separator


def _detect_layout(lines: list[str], separator: str) -> Layout:
    if separator == _WHITE_SPACE:
        start = next((index for index, line in enumerate(lines) if _blank_comment(line).strip()), len(lines))
        lines = [*lines[:start], *map(_blank_comment, lines[start:])]
    records = list(_iterate_records(lines, separator))
    rows = [[cell.strip() for cell in cells] for _, cells in records]
    # fast-dm and NumPy write the header as a comment.
    for index in range(next((index for index, cells in enumerate(rows) if not cells[0].startswith("#")), 0)):
        first = rows[index][0].lstrip("# ")
        rows[index] = [first, *rows[index][1:]] if first or separator != _WHITE_SPACE else rows[index][1:]
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    max_width = width if separator == _WHITE_SPACE else np.inf  # between spaces, a title has many cells
    header = find_header([cells if len(cells) <= max_width else [] for cells in rows])
    while header is not None and header + 1 < len(rows) and find_header(rows[header:][1::-1]) == 0:
        # The next row has as many words. This one is a title if it is a comment or precedes an empty line.
        line, next_line = records[header][0], records[header + 1][0]
        if separator != _WHITE_SPACE or not (lines[line - 1].startswith("#") or next_line > line + 1):
            break
        header += 1
    if header is None:
        start, names = next(index for index, cells in enumerate(rows) if len(cells) == width), [""] * width
    else:
        start, names = header + 1, rows[header]
    data = rows[start:]
    if len(names) == 1:
        separator = ";"  # in a table of one column, a comma is decimal
    elif data and len(names) == width - 1:
        # Either every line ends in a separator, or R wrote row names without a column name.
        if not any(cells[-1] for cells in data if len(cells) == width):
            names = [*names, ""]
        elif all(cells[0].isdigit() for cells in data) and len({cells[0] for cells in data}) == len(data):
            names = ["", *names]
    return Layout(separator, names, records[start][0] - 1 if data else len(lines))


def _is_standard_csv(body: bytes, layout: Layout) -> bool:
    """Whether PyArrow splits the cells correctly. It has no padded quotes, and accepts an unclosed one."""
    if layout.separator == _WHITE_SPACE or len(layout.names) == 1:
        return False
    if b'"' not in body:
        return True
    has_padded_quotes = f'{layout.separator} "'.encode() in body or b'  "' in body
    return not has_padded_quotes and body.count(b'"') % 2 == 0


def _parse(body: bytes, separator: str, names: list[str]) -> pd.DataFrame:
    keys = list(map(str, range(len(names))))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body + b"\n"),
        # A row must not span two blocks, and a cell may be of any size.
        pyarrow.csv.ReadOptions(
            column_names=keys, use_threads=False, block_size=min(len(body) + 1, 2**31 - 1)
        ),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    )
    validate_row_count(len(table))
    return table.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow")).set_axis(names, axis=1)


def _standardize(body: bytes, layout: Layout, title: str) -> tuple[bytes, Array, int]:
    """Rewrite the rows as standard CSV. Return it, each row's line number, and the count of final notes."""
    lines = _iterate_lines(body + b"\n")
    if layout.separator == _WHITE_SPACE:
        lines = map(_blank_comment, lines)
    width = len(layout.names)
    # A header that ends in a separator names no further column.
    min_width = max((index + 1 for index, name in enumerate(layout.names) if name), default=width)
    output = io.TextIOWrapper(buffer := io.BytesIO(), encoding="utf-8", newline="")
    writer = csv.writer(output)
    line_numbers: list[int] = []
    first_cells: set[str] = set()
    footer: list[Record] = []
    records = _iterate_records(chain(lines, [_END_OF_TEXT]), layout.separator, layout.header_line_count + 1)
    for line_number, cells in records:
        if cells == [_END_OF_TEXT]:
            break
        if cells[-1].endswith(_END_OF_TEXT):
            raise InputError(f"{title}, line {line_number}: a quotation mark is never closed. Close it.")
        if len(cells) > width:
            raise _make_width_error(title, layout, (line_number, cells))
        is_blank = not "".join(cells).strip()
        if footer or (len(cells) < min_width and not is_blank):
            footer.append((line_number, cells))
            if len(footer) > MAX_FOOTER_ROWS or not (is_blank or _is_note(cells, first_cells)):
                raise _make_width_error(title, layout, footer[0])
        first_cells.add(cells[0])
        line_numbers.append(line_number)
        writer.writerow(cells + [""] * (width - len(cells)))
    output.flush()
    return buffer.getvalue(), np.array(line_numbers), len(footer)


def _is_note(cells: list[str], first_cells: set[str]) -> bool:
    """Whether a final row is a note or a summary. A truncated trial starts as other trials do."""
    text = cells[0].strip()
    if not np.isnan(parse_number(text)) or any(cell.strip().startswith(text) for cell in first_cells):
        return False
    return not any(cells[1:]) or bool(SUMMARY_LABEL.fullmatch(text))


def _make_width_error(title: str, layout: Layout, record: Record) -> InputError:
    line_number, cells = record
    if len(cells) > len(layout.names):
        remedy = f"Name every column, and put quotes round a cell that holds {layout.separator!r}."
    elif layout.separator == _WHITE_SPACE:
        remedy = "Between spaces no cell can be empty: write NA there."
    else:
        remedy = "The row is truncated, or a cell is missing. Complete the row, or delete it."
    return InputError(
        f"{title}, line {line_number}: {len(cells)} cells under {len(layout.names)} column names. {remedy}"
    )
