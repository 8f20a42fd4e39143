"""One reader for each file format. Each turns a file's bytes into its tables, by name."""

import bz2
import gzip
import io
import lzma
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import IO, Any

import numpy as np
import pandas as pd

from trialwise.data import limits
from trialwise.data.reading.delimited import read_delimited
from trialwise.data.reading.json_records import JSON_START, read_json
from trialwise.data.reading.tables import (
    RawTable,
    convert_grid,
    validate_byte_count,
    validate_row_count,
)
from trialwise.data.row_locator import INDEX_NUMBERING
from trialwise.errors import InputError

type Tables = dict[str, RawTable]

ARCHIVE_SUFFIXES = (".zip", ".jrzip")
UTF_8 = "UTF-8"
_ENCODINGS = {"utf_8": UTF_8, "utf_16": "UTF-16", "cp1252": "Windows-1252"}
_BINARY_SAMPLE_LENGTH = 16  # a binary file has a null character this early
_E_PRIME_EXPORT = (
    "Open the .edat file (or a merged .emrg file) in E-DataAid, choose File > Export and "
    '"StatView and SPSS", and read the exported text.'
)
_MATLAB_EXPORT = 'In MATLAB, save the trials with writetable(trials, "trials.csv"), and read that file.'


def _read_text(data: bytes, title: str) -> Tables:
    import charset_normalizer

    # The library's ranking prefers cp1252 for some valid UTF-8 ("Jürgen"), so take the first that decodes.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=list(_ENCODINGS), threshold=np.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: list(_ENCODINGS).index(match.encoding), default=None)
    text = str(match).removeprefix("\ufeff")
    if match is None or "\0" in text[:_BINARY_SAMPLE_LENGTH]:
        raise InputError(f'{title} is not UTF-8, UTF-16 or Windows-1252 text. Save it again as "CSV UTF-8".')
    if text.lstrip().startswith("*** Header Start ***"):
        raise InputError(f"{title} is E-Prime's log of a session, not a table of trials. {_E_PRIME_EXPORT}")
    is_json = JSON_START.match(text) or get_format_suffix(title) in (".json", ".jsonl")  # JATOS writes .txt
    table = read_json(text, title) if is_json else read_delimited(text, title)
    return {"": replace(table, encoding=_ENCODINGS[match.encoding])}


def _read_workbook(data: bytes, title: str) -> Tables:
    from python_calamine import CalamineWorkbook, CellError

    workbook, tables = CalamineWorkbook.from_filelike(io.BytesIO(data)), {}
    for name in workbook.sheet_names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        grid = pd.DataFrame(sheet.to_python(skip_empty_area=False, preserve_errors=True), dtype=object)
        # As in CSV, #VALUE! is text and not a blank.
        grid = grid.map(lambda cell: cell.value if isinstance(cell, CellError) else cell)
        tables[name] = convert_grid(grid, "sheet")
    return tables


def _read_parquet(data: bytes, title: str) -> Tables:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(io.BytesIO(data)) as file:
        validate_row_count(file.metadata.num_rows)
        return {"": RawTable(file.read().to_pandas(), INDEX_NUMBERING)}


def _read_spss(data: bytes, title: str) -> Tables:
    import pyreadstat

    return {"": RawTable(pyreadstat.read_sav(io.BytesIO(data))[0])}


def _read_r(data: bytes, title: str) -> Tables:
    """Convert only the data frames: rdata cannot convert every function or model in a workspace."""
    from rdata import conversion, parser

    def construct_frame(columns: Any, attributes: Mapping[str, Any]) -> Any:
        frame = conversion.DEFAULT_CLASS_MAP["data.frame"](dict(_split_matrices(columns)), attributes)
        return frame.where(frame.notna())  # R's NA is a signalling NaN, on which NumPy warns

    is_workspace = get_format_suffix(title) != ".rds"
    parsed = parser.parse_data(data, extension=".rda" if is_workspace else ".rds")
    converter = conversion.SimpleConverter(
        {**conversion.DEFAULT_CLASS_MAP, "data.frame": construct_frame},
        default_encoding=parsed.extra.encoding or "utf-8",
    )
    objects, node = {} if is_workspace else {"": parsed.object}, parsed.object
    while is_workspace and node.info.type is parser.RObjectType.LIST and node.tag:
        objects[converter.convert(node.tag)], node = node.value
    return {
        name: RawTable(converter.convert(item))
        for name, item in objects.items()
        if item.info.type is parser.RObjectType.VEC
        and item.info.object
        and "data.frame" in conversion.convert_attrs(item, converter.convert)["class"]
    }


def _split_matrices(columns: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield vectors only. R's scale() stores a matrix of one column in a data frame."""
    for name, values in columns.items():
        if getattr(values, "ndim", 1) != 2:
            yield name, values
            continue
        for index, column in enumerate(np.asanyarray(values).T, start=1):
            yield name if values.shape[1] == 1 else f"{name}.{index}", column


def _read_matlab(data: bytes, title: str) -> Tables:
    import scipy.io

    if scipy.io.matlab.matfile_version(io.BytesIO(data))[0] == 2:
        raise InputError(f"{title} is in MATLAB's format 7.3, which cannot be read. {_MATLAB_EXPORT}")
    variables = scipy.io.loadmat(io.BytesIO(data), simplify_cells=True)
    tables = dict(
        _find_matlab_tables(
            "", {name: value for name, value in variables.items() if not name.startswith("__")}
        )
    )
    if not tables and "__function_workspace__" in variables:
        raise InputError(f"{title} holds a MATLAB table or object, which cannot be read. {_MATLAB_EXPORT}")
    return tables


def _find_matlab_tables(name: str, value: Any) -> Iterator[tuple[str, RawTable]]:
    """Yield each struct array, each matrix, and each struct's vectors of one length with its scalars."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        yield name, RawTable(pd.DataFrame(value, dtype=object).map(_replace_empty_array))
    elif isinstance(value, np.ndarray) and value.ndim == 2:
        yield name, convert_grid(pd.DataFrame(value).map(_replace_empty_array), "matrix")
    elif isinstance(value, dict):
        scalars = {key: item for key, item in value.items() if np.isscalar(item)}
        vectors: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, item in value.items():
            if isinstance(item, np.ndarray) and item.ndim == 1 and len(item) > 1 and not item.dtype.names:
                vectors[len(item)][key] = list(map(_replace_empty_array, item))
            else:
                yield from _find_matlab_tables(f"{name}.{key}".removeprefix("."), item)
        for columns in vectors.values():
            table_name = name if name and len(vectors) == 1 else f"{name}.{next(iter(columns))}"
            yield table_name.removeprefix("."), RawTable(pd.DataFrame(columns | scalars))


def _replace_empty_array(cell: Any) -> Any:
    return "" if isinstance(cell, np.ndarray) and not cell.size else cell


def _raise_for_e_prime_binary(data: bytes, title: str) -> Tables:
    raise InputError(f"{title} is in E-Prime's own format, which only E-Prime reads. {_E_PRIME_EXPORT}")


_READERS: dict[str, Callable[[bytes, str], Tables]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".dat", ".iqdat", ".json", ".jsonl"], _read_text),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], _read_workbook),
    **dict.fromkeys([".parquet", ".pq"], _read_parquet),
    **dict.fromkeys([".rds", ".rda", ".rdata"], _read_r),
    **dict.fromkeys([".sav", ".zsav"], _read_spss),
    ".mat": _read_matlab,
}
DATA_SUFFIXES = tuple(_READERS)
_READERS |= {
    f".{kind}{version}": _raise_for_e_prime_binary for kind in ("edat", "emrg") for version in ("", "2", "3")
}
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def get_format_suffix(name: str) -> str:
    """Return the suffix that names the format: ".csv" for trials.csv.gz."""
    path = PurePath(name.lower())
    return path.with_suffix("").suffix if path.suffix in _DECOMPRESSORS else path.suffix


def is_text_table(path: PurePath) -> bool:
    """Whether a file of this name is read as uncompressed delimited text."""
    suffix = path.suffix.lower()
    is_other = suffix in (".json", ".jsonl", *_DECOMPRESSORS, *ARCHIVE_SUFFIXES)
    return not is_other and _READERS.get(suffix, _read_text) is _read_text


def read_file(open_file: Callable[[], IO[bytes]], title: str) -> tuple[Tables, int]:
    """Return a file's tables and its uncompressed size in bytes. `title` is its path."""
    try:
        with open_file() as file, warnings.catch_warnings(action="ignore"):
            decompress = _DECOMPRESSORS.get(PurePath(title).suffix.lower())
            data = decompress(file).read(limits.MAX_BYTES + 1) if decompress else file.read()
            validate_byte_count(len(data))
            return _READERS.get(get_format_suffix(title), _read_text)(data, title), len(data)
    except InputError, MemoryError:
        raise
    except Exception as error:  # every library has its own errors for a damaged file
        raise InputError(f"{title} cannot be read ({error}). Check the file, or export it again.") from error
