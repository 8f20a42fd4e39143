"""One subject's trials and design arrays as netCDF variables, and their digest."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import h5py
import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.data.trials import Coding, Trials
from trialwise.storage.netcdf import Variable, Variables

_MAX_NAME_LENGTH = 60
_DIGEST_LENGTH = 16


def encode_trials(trials: Trials) -> tuple[dict[str, Any], dict[str, Variables]]:
    """Return the JSON description of `trials`, and the groups "trials" and "columns" with the values."""
    description: dict[str, Any] = _get_roles(trials) | {"choice_column": trials.choice_column}
    groups: dict[str, Variables] = {}
    for group_name, table in {"trials": trials.frame, "columns": trials.table}.items():
        variables: Variables = {}
        description[group_name] = []
        # Only the trial number may be the coordinate of the dimension `trial`.
        reserved = () if table is trials.frame else ("trial",)
        for name, column in table.items():
            variable_name = _make_identifier(str(name), [*variables, *reserved])
            variables[variable_name], encoding = _encode_column(column, variable_name)
            entry = {"name": name, "variable": variable_name, "type": column.dtype.name, "encoding": encoding}
            description[group_name].append(entry | _get_categories(column))
        groups[group_name] = variables
    return description, groups


def decode_trials(description: Mapping[str, Any], file: h5py.File) -> Trials:
    """Return the trials that `encode_trials` stored as `description` and the groups of `file`."""
    fields = dict(description)
    frame = _decode_group(file, "trials", fields.pop("trials"))
    table = _decode_group(file, "columns", fields.pop("columns"))
    return build_trials(frame, table, fields)


def build_trials(frame: list[dict[str, Any]], table: list[dict[str, Any]], fields: dict[str, Any]) -> Trials:
    """Build Trials from columns, each with a "name", "type" and "values", and the other JSON `fields`."""
    coded = _build_table(frame)
    fields = _convert_lists(fields) | {"coding": _decode_coding(fields["coding"])}
    return Trials(coded, _build_table(table).reindex(coded.index), **fields)


def encode_design(design: Mapping[str, Array], trial_count: int) -> Variables:
    """Return one variable for each design array. The original name is in the attribute `long_name`."""
    variables: Variables = {}
    for name, values in design.items():
        variable_name = _make_identifier(name, [*variables, "trial"])
        dimensions = tuple(
            "trial" if (index, size) == (0, trial_count) else f"{variable_name}.{index}"
            for index, size in enumerate(values.shape)
        )
        variables[variable_name] = Variable(dimensions, values, {"long_name": name}, compressible=True)
    return variables


def compute_trials_digest(trials: Trials) -> str:
    """Return a digest that is equal only for trials that every model treats as identical."""
    parts = _get_roles(trials), compute_table_digest(trials.frame), compute_table_digest(trials.table)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGEST_LENGTH]


def compute_table_digest(table: pd.DataFrame) -> str:
    """Return a digest of one subject's columns that does not depend on other subjects.

    Another subject's blank cell turns a column of integers into floats, and another's file may add a column.
    """
    digest = hashlib.sha256()
    for name, column in sorted(table.items(), key=lambda item: str(item[0])):
        if not column.count():
            continue
        if column.dtype == np.int64 and np.abs(column.to_numpy()).max() < 2**53:
            column = column.astype(float)
        values = column.to_numpy()
        digest.update(repr((name, column.dtype.name, _get_categories(column))).encode())
        # NaN has many bit patterns.
        if values.dtype.kind == "f":
            values = np.where(np.isnan(values), np.nan, values)
        digest.update(repr(values.tolist()).encode() if values.dtype == object else values.tobytes())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _get_roles(trials: Trials) -> dict[str, Any]:
    roles = {name: getattr(trials, name) for name in ("conditions", "options", "rewards")}
    return roles | {"coding": _encode_coding(trials.coding)}


def _encode_coding(coding: Coding) -> dict[str, Any]:
    """Optional fields are omitted unless set, so they change no other digest. JSON has no infinity."""
    fields: dict[str, Any] = {"kind": coding.kind, "levels": coding.levels, "deadline": coding.deadline}
    if coding.go_nogo:
        fields["go_nogo"] = True
    if coding.truncation:
        fields["truncation"] = [limit if math.isfinite(limit) else None for limit in coding.truncation]
    return fields


def _decode_coding(fields: dict[str, Any]) -> Coding:
    if "truncation" in fields:
        low, high = fields["truncation"]
        fields = fields | {"truncation": (low, high or math.inf)}
    return Coding(**_convert_lists(fields))


def _convert_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _get_categories(column: pd.Series) -> dict[str, Any]:
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return {}
    return {"categories": column.dtype.categories.tolist(), "ordered": bool(column.dtype.ordered)}


def _make_identifier(name: str, existing: Collection[str]) -> str:
    """Return a name that is valid in netCDF and R, and is not in `existing`."""
    identifier = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:_MAX_NAME_LENGTH]
    if not identifier[:1].isalpha():
        identifier = f"X{identifier}"
    candidates = (identifier, *(f"{identifier}_{number}" for number in range(1, len(existing) + 1)))
    return next(candidate for candidate in candidates if candidate not in existing)


def _iterate_cells(column: pd.Series) -> Iterator[Any]:
    return (None if missing else cell for cell, missing in zip(column.tolist(), column.isna(), strict=True))


def _encode_column(column: pd.Series, variable_name: str) -> tuple[Variable, str]:
    """Return a variable and its encoding: "number", "text" (empty where missing), or else "json"."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        values = column.to_numpy(dtype=np.int8 if column.dtype.kind == "b" else None)
        return Variable(("trial",), values, compressible=True), "number"
    cells = list(_iterate_cells(column))
    if all(cell is None or (isinstance(cell, str) and cell and cell.isprintable()) for cell in cells):
        encoding = "text"
        texts = [cell or "" for cell in cells]
    else:
        encoding = "json"
        texts = [json.dumps(cell, default=str) for cell in cells]
    # Character arrays compress, and variable-length strings do not.
    characters = np.array([text.encode() for text in texts])[:, None].view("S1")
    dimensions = ("trial", f"{variable_name}.length")
    return Variable(dimensions, characters, {"_Encoding": "utf-8"}, compressible=True), encoding


def _decode_group(file: h5py.File, group: str, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        entry | {"values": _decode_column(file[group][entry["variable"]][()], entry)} for entry in entries
    ]


def _decode_column(values: Array, entry: Mapping[str, Any]) -> Array | list[Any]:
    if entry["encoding"] == "number":
        return values
    texts = values.view(f"S{values.shape[1]}")[:, 0].tolist()
    decode = json.loads if entry["encoding"] == "json" else bytes.decode
    cells = {text: decode(text) if text else None for text in set(texts)}
    return [cells[text] for text in texts]


def _build_table(columns: list[dict[str, Any]]) -> pd.DataFrame:
    def build_series(column: dict[str, Any]) -> pd.Series:
        dtype = column["type"]
        values = column["values"]
        if dtype == "category":
            dtype = pd.CategoricalDtype(column["categories"], column["ordered"])
        if isinstance(values, list):
            values = [np.nan if value is None else value for value in values]
        return pd.Series(values, dtype=dtype)

    return pd.DataFrame({column["name"]: build_series(column) for column in columns})
