"""Detecting damage in a fit of format 1, which has no checksum, from the values that it stores twice."""

import hashlib
import json
import mmap
import re
import struct
from typing import Any, BinaryIO

import h5py
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trialwise.arrays import Array

# The order of `estimates` along its second dimension.
_MEAN_INDEX, _SD_INDEX, _FILTERED_INDEX, _PREDICTED_INDEX, _FIRST_QUANTILE_INDEX = range(5)
# By Chebyshev's inequality, a draw lies this many SDs from the mean with a probability of at most 1%.
_MAX_DISTANCE = 10
_RELATIVE_MARGIN = 0.05
_MIN_ZERO_RUN = 8
# An HDF5 global heap and each object in it have a header of 16 bytes, which ends in a size.
_HEAP_SIGNATURE = b"GCOL\x01\0\0\0"
_HEAP_HEADER = struct.Struct("<H6xQ")


def verify_format_1(file: h5py.File, raw: BinaryIO) -> None:
    """Raise `ValueError` if redundant values in `file`, whose bytes are `raw`, disagree.

    The formulas repeat those of release 0.1.0, and must not follow later changes to the engines.
    """
    _verify_heaps(raw)
    record, provenance, contents, trials, _ = (
        json.loads(file.attrs[name]) for name in ("record", "provenance", "contents", "trials", "design")
    )
    with np.errstate(all="ignore"):
        _verify_record(record, provenance)
        _verify_trials(file, record, provenance, trials)
        _verify_data_digest(record, trials)
        _verify_static_parameters(file, record, contents)
        for name, estimates in zip(contents["series"], file["trialwise/estimates"][()], strict=True):
            if name in contents["paths"]:
                path = file["posterior"][contents["paths"][name]][0]
                _verify_path(name, estimates, path.reshape(len(path), -1), record["engine"], contents)
            else:
                _verify_probability(name, estimates)


def _require_consistent(consistent: Any, description: str) -> None:
    if not consistent:
        raise ValueError(f"{description} is inconsistent with the rest of the file.")


def _require_close(actual: Any, expected: Any, description: str, tolerance: float = 1e-9) -> None:
    scale = np.max(np.abs(expected), initial=0, where=np.isfinite(expected))
    _require_consistent(
        np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True), description
    )


def _verify_record(record: dict[str, Any], provenance: dict[str, Any]) -> None:
    fingerprint = record["fingerprint"]
    model_digest = hashlib.sha256(json.dumps(provenance["model"]).encode()).hexdigest()[:16]
    _require_consistent(fingerprint["model"] == model_digest, "The model")
    _require_consistent(fingerprint["seed"] == str(provenance["seed"]), "The seed")
    if record["engine"] != "neural":
        _require_consistent(record["log_evidence"] == record["log_probability"], "The log evidence")


def _verify_trials(
    file: h5py.File, record: dict[str, Any], provenance: dict[str, Any], trials: dict[str, Any]
) -> None:
    frame = {column["name"]: column["values"] for column in trials["frame"]}
    _require_consistent(set(frame["subject"]) == {record["subject"]}, "The subject")
    _require_consistent(np.array_equal(file["posterior/trial"], frame["trial"]), "The trial number")
    # A user-defined observation model may store transformed outcomes under these names.
    if "component" in provenance["model"]["fields"]["observation"]:
        outcome = provenance["model"]["fields"]["observation"]["fields"].get("outcome")
        for name in ({"rt", "correct", "choice"} - {outcome}) & frame.keys():
            _require_close(file["observed_data"][name][()], np.array(frame[name], dtype=float), name)


def _verify_static_parameters(file: h5py.File, record: dict[str, Any], contents: dict[str, Any]) -> None:
    *columns, log_prior, log_proposal, log_likelihood = file["trialwise/weighted_draws"][()]
    log_weights = log_prior + log_likelihood - log_proposal
    all_weights = np.exp(log_weights - log_weights.max())
    all_weights /= all_weights.sum()
    for (name, summary), column in zip(contents["parameters"].items(), columns, strict=True):
        order = np.argsort(column)
        order = order[all_weights[order] > 0]
        values, weights = column[order], all_weights[order]
        mean = weights @ values
        _require_close([mean, np.sqrt(weights @ (values - mean) ** 2)], summary[:2], name)
        # The order of tied values, which depends on the processor, changes the interpolated quantiles.
        if np.diff(values).all():
            quantiles = np.interp(contents["levels"], np.cumsum(weights) - weights / 2, values)
            _require_close(quantiles, summary[2:], name, 1e-6)
        if record["engine"] == "laplace":
            draws = file["posterior"][contents["statics"][name]][0]
            ordered = np.sort(column)
            upper = np.searchsorted(ordered, draws).clip(max=len(ordered) - 1)
            distance = np.minimum(np.abs(ordered[upper] - draws), np.abs(ordered[upper - 1] - draws))
            _require_consistent((distance <= 1e-9 * np.abs(draws)).all(), f"A draw of {name!r}")


def _verify_path(name: str, estimates: Array, path: Array, engine: str, contents: dict[str, Any]) -> None:
    description = f"The summary of {name!r}"
    if name in contents["parameters"] and engine != "neural":
        mean, sd, *quantiles = contents["parameters"][name]
        _require_close(estimates, np.array([mean, sd, mean, mean, *quantiles])[:, None], description)
        return
    path = path.astype(float)
    if engine == "laplace":
        mean = path.mean(axis=0)
        statistics = [mean, path.std(axis=0), mean, mean, *np.quantile(path, contents["levels"], axis=0)]
        # A value beyond the range of single precision is finite only in the summary.
        expected = np.where(np.isinf(path).any(axis=0), estimates, statistics)
        _require_close(estimates, expected, description, 1e-6)
        return
    # The other engines compute summaries that are better than the draws', and only roughly equal to them.
    mean, sd = estimates[_MEAN_INDEX], estimates[_SD_INDEX]
    low, high = path.min(axis=0), path.max(axis=0)
    margin = _MAX_DISTANCE * sd + (high - low) + _RELATIVE_MARGIN * np.fmax(np.abs(low), np.abs(high)) + 1e-6
    _require_consistent(not ((sd < 0) | (mean < low - margin) | (mean > high + margin)).any(), description)
    _require_consistent(
        not (np.diff(estimates[_FIRST_QUANTILE_INDEX:], axis=0) < -1e-6 * np.abs(high) - 1e-9).any(),
        description,
    )
    # A zeroed block of a file passes those tests where it misses the means.
    if (low > 0).all():
        is_zero = estimates[[_MEAN_INDEX, _FILTERED_INDEX, _PREDICTED_INDEX, -1]] == 0
        is_zero = np.vstack([is_zero, (sd == 0) & (high - low > 1e-3 * high)])
        if is_zero.shape[1] >= _MIN_ZERO_RUN and high.max() > 1 + 1e-6:  # a probability may underflow to 0
            _require_consistent(
                not sliding_window_view(is_zero, _MIN_ZERO_RUN, axis=1).all(axis=2).any(), description
            )


def _verify_probability(name: str, estimates: Array) -> None:
    """A series without draws is a probability, of which only the mean is defined."""
    mean, others = estimates[_MEAN_INDEX], estimates[_SD_INDEX:]
    _require_consistent(not ((mean < -1e-3) | (mean > 1 + 1e-3)).any(), f"The probability {name!r}")
    _require_consistent(np.isnan(others).all() or not np.isnan(others).any(), f"The probability {name!r}")


def _verify_heaps(raw: BinaryIO) -> None:
    """HDF5 loops forever on a zeroed object header in a global heap, which holds the attributes' text."""
    with mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        start = contents.find(_HEAP_SIGNATURE, 0)
        while start >= 0:
            end = start + _HEAP_HEADER.unpack_from(contents, start)[1]
            _require_consistent(start < end <= len(contents), "The size of a heap")
            offset = start + _HEAP_HEADER.size
            while offset + _HEAP_HEADER.size <= end:
                index, size = _HEAP_HEADER.unpack_from(contents, offset)
                _require_consistent(index or size, "An object of a heap")
                # Object 0 is the free space, whose size includes its header. Others are padded to 8 bytes.
                offset += _HEAP_HEADER.size + (size + 7) // 8 * 8 if index else size
            start = contents.find(_HEAP_SIGNATURE, end)


def _verify_data_digest(record: dict[str, Any], trials: dict[str, Any]) -> None:
    """Recompute the fingerprint of the trials, unless JSON may have changed the type of a value in it."""
    columns = [*trials["frame"], *trials["table"]]
    if trials["coding"]["deadline"] is not None or not all(map(_is_exact_in_json, columns)):
        return
    roles = {name: tuple(trials[name]) for name in ("conditions", "options", "rewards")}
    coding = trials["coding"] | {"levels": tuple(trials["coding"]["levels"])}
    digest = hashlib.sha256(repr(roles | {"coding": coding}).encode())
    filled_columns = [column for column in trials["table"] if set(column["values"]) != {None}]
    for table in (trials["frame"], filled_columns):
        for column in sorted(table, key=lambda column: str(column["name"])):
            dtype = column["type"]
            values = [np.nan if cell is None else cell for cell in column["values"]]
            if dtype == "int64" and max(map(abs, values)) < 2**53:
                dtype = "float64"
            digest.update(repr((column["name"], dtype, {})).encode())
            is_text = dtype in ("object", "str")
            digest.update(repr(values).encode() if is_text else np.array(values, dtype).tobytes())
    _require_consistent(digest.hexdigest()[:16] == record["fingerprint"]["data"], "The digest of the trials")


def _is_exact_in_json(column: dict[str, Any]) -> bool:
    """None and NaN were both stored as null in an object column, and a date as text."""
    if column["type"] == "object":
        return all(isinstance(cell, str) and not re.match(r"\d+[-:]\d", cell) for cell in column["values"])
    return column["type"] in ("float64", "int64", "bool", "str")
